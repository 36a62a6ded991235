"""The events and totals among the rows that a line of a table describes."""

import functools
from typing import Any

import numpy as np

from jaxlogit.data.chunks import is_sparse, trials_of, weights_of
from jaxlogit.data.formulas.factors import BooleanFactor, CategoryFactor
from jaxlogit.data.further import main_design
from jaxlogit.inference.effects.counterfactuals import FittedRows
from jaxlogit.inference.fitted import Fitted
from jaxlogit.reports.lines import Line


class Counts:
    def __init__(self, fitted: Fitted) -> None:
        self.rows, self.model = FittedRows(fitted, "The table"), fitted.model
        self.design: Any = main_design(fitted.model.design)
        self.factors = {factor.expression.name: factor for factor in self.design.factors}
        self.is_sampled = fitted.estimate.sample.weight_kind == "sampling"
        self._values = functools.cache(lambda name: self.factors[name].values(self.rows.frame))

    def flags(self) -> dict[str, tuple[str, str]]:
        """The terms that are only ever 0 or 1, with the names of those two levels."""
        frame: Any = self.rows.frame
        found = {}
        for term in self.factors.keys() & self.design.terms.keys() & {*self.design.names}:
            if {*np.unique(self._column(term))} == {0, 1}:
                is_truth = term in frame and frame[term].dtype.kind == "b"
                found[term] = ("False", "True") if is_truth else ("0", "1")
        return found

    def of(self, line: Line) -> list[Any]:
        """The events, the total, and the weighted percentage with the event."""
        block, family = self.rows.block, self.model.family
        if (among := self._among(line)) is None:
            return [np.nan] * 3
        weights, trials, y = (
            np.broadcast_to(values, among.shape)[among]
            for values in (weights_of(block), trials_of(block), block.y)
        )
        events = y if family.n_outcomes == 2 else y * np.nan
        if line.outcome is not None:
            events = y == family.outcome.labels.index(line.outcome)
        counted = 1.0 * (weights > 0) if self.is_sampled else weights
        percent = 100 * (weights @ events) / total if (total := weights @ trials) else np.nan
        return [counted @ events, counted @ trials, percent]

    def _among(self, line: Line) -> np.ndarray | None:
        """None for a test, a product, or a line at one value of a continuous column."""
        if line.is_test or line.term not in self.factors:
            return None
        among, factor = np.ones(len(self.rows.weights), bool), self.factors[line.term]
        if isinstance(factor, CategoryFactor):
            among &= self._values(line.term) == [*map(str, factor.levels.labels)].index(line.level)
        elif line.level:
            among &= self._column(line.term) == (line.kind != "reference")
        for name, value in line.at:
            other = self.factors.get(name)
            if isinstance(other, CategoryFactor):
                among &= self._values(name) == other.levels.labels.index(value)
            elif isinstance(other, BooleanFactor):
                among &= self._values(name)[0] == value
            elif self.rows.is_continuous(name):
                return None
            else:
                among &= (self.rows.column(name) == value).to_numpy(bool, na_value=False)
        return among

    def _column(self, term: str) -> np.ndarray:
        X = self.rows.block.X[:, [self.design.terms[term][0] - self.design.intercept]]
        return (X.toarray() if is_sparse(X) else X)[:, 0]
