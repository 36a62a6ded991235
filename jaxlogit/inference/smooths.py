"""What bands, tests and pooling must know of a smooth, whose rows also chose its wiggliness."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxlogit.fitting.model import Model, Smooth

# The most that a band is widened. Allowing for all of the doubt would cover 98% where the truth is
# a line or a simple bend.
MOST_WIDENING = 1.15


def widened(model: Model, contrasts: np.ndarray, se: np.ndarray) -> np.ndarray:
    """The contrasts' errors, allowing for other wigglinesses than those that were chosen."""
    variances = se**2
    for smooth in model.smooths:
        places = model.places_of(smooth)
        variances = variances + np.sum((contrasts[:, places] @ smooth.doubt.T) ** 2, axis=1)
    return np.minimum(np.sqrt(variances), MOST_WIDENING * se) if model.smooths else se


def tested_wiggles(model: Model, term: str) -> np.ndarray:
    """For a smooth, the combinations of its wiggles' columns (rows) that its joint test takes.

    The others are nearly all prior, and would only add degrees of freedom. The count is Wood's
    (2013), rounded up, which makes up for having chosen the scale from the data.
    """
    smooth = next((each for each in model.smooths if each.term == term), None)
    if smooth is None:
        return np.zeros((0, model.width))
    rows = np.zeros((math.ceil(smooth.kept @ (2 - smooth.kept)), model.width))
    rows[:, smooth.wiggles] = smooth.axes[: len(rows)]
    return rows


def with_pooled_smooths(models: Sequence[Model]) -> Model:
    """The first model, with each smooth as flexible as it is on average in them all."""

    def pooled(*copies: Smooth) -> Smooth:
        mean = np.mean([each.axes.T * each.kept @ each.axes for each in copies], axis=0)
        kept, axes = np.linalg.eigh(mean)
        scale, edf = np.mean([[each.scale, each.edf] for each in copies], axis=0).tolist()
        return copies[0]._replace(scale=scale, axes=axes.T[::-1], kept=kept[::-1], edf=edf)

    return replace(models[0], smooths=tuple(map(pooled, *(model.smooths for model in models))))
