"""Several classes, each with a linear predictor. They are reported against a reference class."""

from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.blocks import Block
from jaxlogit.families.family import Family


class Softmax(Family):
    has_event = False

    def _anchored(self) -> np.ndarray:
        return np.arange(self.n_outcomes) == 0

    def encode(self, codes: np.ndarray) -> np.ndarray:
        return (codes[..., None, :] == np.arange(self.n_outcomes)[:, None]).astype(float)

    def without(self, block: Block, beaten: np.ndarray) -> Block:
        return block._replace(offset=-1e4 * beaten)

    def coef_shape(self, width: int) -> tuple[int, ...]:
        return (width, self.n_outcomes)

    @property
    def events(self) -> list[int]:
        return self.order

    def log_odds_of(self, columns: np.ndarray) -> tuple[np.ndarray, pd.Index | None]:
        return self.reporting, pd.Index(list(self.outcome.labels[1:]), name="class")

    def coef_index(self, names: tuple[str, ...]) -> pd.Index:
        levels = [list(self.outcome.labels[1:]), list(names)]
        return pd.MultiIndex.from_product(levels, names=["class", "term"])

    def labelled(self, values: np.ndarray, names: tuple[str, ...], title: str) -> Any:
        classes = pd.Index(list(self.outcome.labels[1:]))
        return pd.DataFrame(values.reshape(len(classes), -1).T, pd.Index(list(names)), classes)

    def by_event(self, index: pd.Index, first: bool) -> pd.Index:
        levels, names, step = [list(self.classes), index], ["class", index.name], 1 if first else -1
        return pd.MultiIndex.from_product(levels[::step], names=names[::step])

    def probabilities(self, chances: np.ndarray, index: pd.Index) -> Any:
        return pd.DataFrame(chances[self.order].T, index, pd.Index(self.classes))

    def choose(self, probabilities: np.ndarray, threshold: float) -> np.ndarray:
        return probabilities.argmax(axis=1)

    def describe(self, totals: np.ndarray, has_trials: bool, by_weight: bool) -> str:
        name, labels = self.outcome.name, self.outcome.labels
        return f"Outcome: {name}, {len(labels)} classes against the reference {labels[0]}"
