"""An event or none, with one linear predictor."""

import functools
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import weights_of
from jaxlogit.families.family import Family


class Binary(Family):
    has_event = True

    def _anchored(self) -> np.ndarray:
        return np.zeros(1, bool)

    def encode(self, codes: np.ndarray) -> np.ndarray:
        return codes[..., None, :]

    def without(self, block: Block, beaten: np.ndarray) -> Block:
        return block._replace(weights=weights_of(block) * ~beaten.any(axis=1))

    def coef_shape(self, width: int) -> tuple[int, ...]:
        return (width,)

    @property
    def events(self) -> list[int]:
        return [1]

    def coef_index(self, names: tuple[str, ...]) -> pd.Index:
        return _term_index(names).view()

    def labelled(self, values: np.ndarray, names: tuple[str, ...], title: str) -> Any:
        return pd.Series(values, self.coef_index(names), name=title, copy=False)

    def by_event(self, index: pd.Index, first: bool) -> pd.Index:
        return index

    def probabilities(self, chances: np.ndarray, index: pd.Index) -> Any:
        return chances[1].copy()

    def choose(self, probabilities: np.ndarray, threshold: float) -> np.ndarray:
        return (probabilities >= threshold).astype(int)

    def describe(self, totals: np.ndarray, has_trials: bool, by_weight: bool) -> str:
        name, labels = self.outcome.name, self.outcome.labels
        event = f"successes in {name}" if has_trials else f"{name} = {labels[1]}"
        if by_weight:
            return f"Event: {event} ({totals[1] / totals.sum():.1%} by weight)"
        return f"Event: {event} ({totals[1]:,.10g} of {totals.sum():,.10g})"


@functools.lru_cache(8)
def _term_index(names: tuple[str, ...]) -> pd.Index:
    """Building one takes a fifth as long as a small fit. Users only ever get views of it."""
    return pd.Index(list(names))
