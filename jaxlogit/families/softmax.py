"""Several classes, each with a linear predictor. They are reported against a reference class."""

import functools
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import weighted_total
from jaxlogit.families.family import Family, text_index


class SeveralOutcomes(Family):
    """How any outcome with more than two values is shown: a probability for each."""

    has_event = False

    def totals(self, block: Block) -> np.ndarray:
        return np.stack([weighted_total(block, block.y == k) for k in range(self.n_outcomes)], -1)

    @property
    def events(self) -> list[int]:
        return self.order

    def by_event(self, index: pd.Index, first: bool) -> pd.Index:
        levels, names, step = [list(self.classes), index], ["class", index.name], 1 if first else -1
        return pd.MultiIndex.from_product(levels[::step], names=names[::step])

    def probabilities(self, chances: np.ndarray, index: pd.Index) -> Any:
        return pd.DataFrame(chances[self.order].T, index, pd.Index(self.classes))

    def choose(self, probabilities: np.ndarray, threshold: float) -> np.ndarray:
        return probabilities.argmax(axis=1)


class Softmax(SeveralOutcomes):
    @property
    def n_predictors(self) -> int:
        return self.n_outcomes

    @functools.cached_property
    def anchored(self) -> np.ndarray:
        return np.arange(self.n_outcomes) == 0

    def encode(self, codes: np.ndarray, size: np.ndarray | None = None) -> np.ndarray:
        return (codes[..., None, :] == np.arange(self.n_outcomes)[:, None]).astype(float)

    @property
    def coef_shape(self) -> tuple[int, ...]:
        return (len(self.design.names), self.n_outcomes)

    @property
    def index(self) -> pd.Index:
        levels = [list(self.outcome.labels[1:]), list(self.design.names)]
        return pd.MultiIndex.from_product(levels, names=["class", "term"])

    def labelled(self, values: np.ndarray, title: str) -> Any:
        terms, classes = text_index(self.design.names), pd.Index(list(self.outcome.labels[1:]))
        return pd.DataFrame(values.reshape(len(classes), -1).T, terms, classes)

    def without(self, block: Block, beaten: np.ndarray) -> Block:
        return block._replace(offset=-1e4 * beaten)

    def log_odds_of(self, columns: np.ndarray) -> tuple[np.ndarray, pd.Index | None]:
        return self.reporting, pd.Index(list(self.outcome.labels[1:]), name="class")

    def describe(self, totals: np.ndarray, has_trials: bool, by_weight: bool) -> str:
        name, labels = self.outcome.name, self.outcome.labels
        return f"Outcome: {name}, {len(labels)} classes against the reference {labels[0]}"
