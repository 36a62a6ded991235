"""Where each entry of a model's flat vector of coefficients acts."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Layout:
    """Every method takes the coefficients as the last axis, after any batch."""

    names: tuple[str, ...]
    places: np.ndarray  # predictors × columns: the coefficient there, or −1
    signs: np.ndarray  # with which each coefficient acts
    segments: Sequence[np.ndarray]  # runs of columns. Each may be mixed with those before it
    bounded: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # nonlinear in θ
    bounds: np.ndarray = field(default_factory=lambda: np.zeros((0, 2)))  # of those
    second_stage: np.ndarray | None = None  # marks those that wait for the others to be fitted
    is_table: bool = False  # `places` counts up from zero, so that reshaping does all the work
    n_data: int = 0  # the last predictors, which are the last columns as they stand

    @classmethod
    def table(cls, columns: tuple[str, ...], n_predictors: int) -> "Layout":
        """A coefficient for each predictor and column."""
        places = np.arange(n_predictors * len(columns)).reshape(n_predictors, -1)
        return cls(columns * n_predictors, places, np.ones(places.size), [places[0]], is_table=True)

    @classmethod
    def in_turn(cls, columns: tuple[str, ...], widths: Sequence[int], **parts: Any) -> "Layout":
        """Each predictor takes the next of `widths` columns. Any that are left over are data."""
        size, predictor = sum(widths), np.repeat(np.arange(len(widths)), widths)
        n_data = len(columns) - size
        places = np.full((len(widths) + n_data, len(columns)), -1)
        places[predictor, np.arange(size)] = np.arange(size)
        return cls(columns[:size], places, np.ones(size), n_data=n_data, **parts)

    @functools.cached_property
    def columns(self) -> np.ndarray:
        """The column of each coefficient."""
        columns, used = np.empty(len(self.names), int), self.places >= 0
        columns[self.places[used]] = np.nonzero(used)[1]
        return columns

    def by_predictor(self, coef: Any) -> Any:
        """As predictors × columns."""
        if self.is_table:
            return coef.reshape(*coef.shape[:-1], *self.places.shape)
        return np.where(self.places < 0, 0, (coef * self.signs)[..., self.places])

    def multipliers(self, coef: np.ndarray) -> np.ndarray:
        """Of the columns, to give each predictor: `by_predictor`, and ones for the data."""
        slopes, last = self.by_predictor(coef), -1 - np.arange(self.n_data)
        if self.n_data:
            slopes[..., last, last] = 1
        return slopes

    def from_predictors(self, slopes: np.ndarray) -> np.ndarray:
        """The transpose: from derivatives by predictor and column to those by coefficient."""
        flat = slopes.reshape(*slopes.shape[:-2], -1)
        if self.is_table:
            return flat
        order = np.argsort(self.places.ravel(), kind="stable")
        starts = np.searchsorted(self.places.ravel()[order], np.arange(len(self.names)))
        return np.add.reduceat(flat[..., order], starts, axis=-1) * self.signs

    def mapped(self, change: Callable[[np.ndarray], np.ndarray], coef: np.ndarray) -> np.ndarray:
        """The coefficients after a linear `change` of every predictor's values by column."""
        if self.is_table:
            return change(self.by_predictor(coef)).reshape(coef.shape)
        changed = np.empty(coef.shape)
        for places in self.places:
            used, signs = places >= 0, self.signs[places]
            own = change(coef[..., None, places] * signs * used)[..., 0, :] * signs
            changed[..., places[used]] = own[..., used]
        return changed
