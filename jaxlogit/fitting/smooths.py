"""The prior that a formula's s(x) puts on its model, and the models that can take one."""

from dataclasses import replace

import numpy as np

from jaxlogit.data.blocks import Dataset
from jaxlogit.data.further import further_of, main_design
from jaxlogit.errors import DataError
from jaxlogit.fitting.method import MOST_FORMED
from jaxlogit.fitting.model import Model, Prior, Smooth


def with_smooths(model: Model, dataset: Dataset) -> Model:
    """With precisions of 1 to start from, until `smoothing` has chosen the scales."""
    if any(getattr(each.design, "smooths", None) for each in further_of(model.design)):
        raise DataError("s() is only for the formula's own fixed terms. Here, use ns(x, df=4).")
    terms = getattr(main_design(model.design), "smooths", {})
    if not terms:
        return model
    smooths = tuple(Smooth(term, np.array(wiggles)) for term, wiggles in terms.items())
    model = replace(model, smooths=smooths)
    if obstacle := _obstacle(model, dataset):
        raise DataError(f"{smooths[0].term} {obstacle}, or use ns(x, df=4) in place of s(x).")
    prior = model.prior or Prior(np.zeros(model.width))
    return replace(model, prior=prior._replace(precisions=prior.precisions + model.wiggly_columns))


def _obstacle(model: Model, dataset: Dataset) -> str | None:
    """Why these smooths cannot be fitted, with a remedy."""
    family, layout = model.family, model.layout
    if model.penalty is not None:
        return "has its own penalty, and takes no other, nor a path. Fit without a penalty"
    if dataset.n_clusters or dataset.weight_kind == "sampling" or dataset.strata is not None:
        return (
            "chooses its wiggliness by a likelihood, which would ignore cluster, sampling_weights "
            "and a survey's design. For groups write (1 | group)"
        )
    if not (family.is_taken_for_likelihood or family.constants is not None):
        return "chooses its wiggliness by a likelihood. If the loss is one, pass likelihood=True"
    if model.size > MOST_FORMED:
        return (
            f"is for models of up to {MOST_FORMED:,} coefficients, and this has {model.size:,}. "
            "Lower k, write (1 | group) for a factor with many levels"
        )
    is_wiggle = model.by_coefficient(model.wiggly_columns)
    if is_wiggle.sum() > model.wiggly_columns.sum():
        return "has one curve, so it is neither for softmax nor nonparallel. Fit a binary outcome"
    if model.is_fixed[is_wiggle].any() or is_wiggle[layout.bounded].any():
        return "needs its wiggles to be free. Leave them out of fixed= and bounds="
    return None
