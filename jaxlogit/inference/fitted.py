"""What stands behind a `Fit`: a model, its estimate and, unless loaded or pooled, its rows."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import numpy as np

from jaxlogit.core.objective import expand_at
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import require_dense, require_in_memory, single_trials
from jaxlogit.data.formulas.design import FormulaDesign
from jaxlogit.data.frames import COPY_BELOW_ENTRIES
from jaxlogit.data.further import main_design
from jaxlogit.data.matrices import require_room
from jaxlogit.errors import DataError, warn
from jaxlogit.fitting.failures import require_estimate
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.modes import long_tailed
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.solve import set_up_again, standing_at
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.covariance.imputations import BarnardRubin
from jaxlogit.inference.covariance.kinds import bread_of, covariance
from jaxlogit.inference.estimates import Estimate
from jaxlogit.names import listing
from jaxlogit.runtime.precision import in_float64

T = TypeVar("T")

CHANGED = "data have changed"  # marks a fit that was stored after they had
WHOLE_ROWS = "whole rows"  # marks a fit whose sandwich took them, since they were overdispersed
LONG_TAILED = "long-tailed"  # names the coefficients for which Laplace's approximation is poor


@dataclass(frozen=True, eq=False)
class Fitted:
    model: Model
    estimate: Estimate
    data: Dataset | None = None
    cache: dict[str, Any] = field(default_factory=dict)  # found from the rows, and kept
    solved: Solved | None = None  # as the solver left it. It saves time, and is never stored

    @classmethod
    def of(cls, solved: Solved, data: Dataset, cov_kind: str | None) -> "Fitted":
        """From a solve that reached an estimate."""
        problem, model = solved.problem, solved.problem.model
        units = next(iter(problem.objective.blocks)) if model.family.structure.within else None
        cache = model.family.facts(units, solved.theta, problem.basis, data)
        bread = bread_of(solved, cov_kind)
        found = covariance(solved, data, cov_kind, bread)
        estimate = Estimate.of(solved, data, bread, found)
        if found.whole_rows is not None:
            data, cache[WHOLE_ROWS] = found.whole_rows, True
        data = data if estimate.dispersion is None else replace(data, by_row=True)
        return cls(model, estimate, data, cache, solved)

    @classmethod
    def checked(cls, solved: Solved, data: Dataset, cov_kind: str | None) -> "Fitted":
        """`of`, with an error if there is no estimate, and a warning of any redundant columns."""
        require_estimate(data, solved)
        fitted = cls.of(solved, data, cov_kind)
        if fitted.model.has_prior_function and (labels := long_tailed(solved)):
            fitted.cache[LONG_TAILED] = labels
        if solved.problem.aliased.any():
            warn(
                _describe_redundancy(
                    data.design.names, fitted.estimate, solved.problem.scaling.scale
                )
            )
        return fitted

    @functools.cached_property
    def nan_if_aliased(self) -> np.ndarray:
        """Zero for each reported coefficient, or NaN where its column is redundant."""
        return self.model.by_reported(np.where(self.estimate.aliased, np.nan, 0))

    @property
    def coef(self) -> np.ndarray:
        """As reported."""
        return self.model.reported(self.estimate.coef) + self.nan_if_aliased

    @property
    def root(self) -> np.ndarray:
        if self.estimate.root is None:
            raise DataError(
                "A penalised fit has no valid Wald errors, intervals or p-values. "
                "Use the bootstrap: fit.bootstrap(1000).conf_int()."
            )
        return self.estimate.root

    @functools.cached_property
    def df(self) -> np.ndarray:
        """Of each reported coefficient. NaN where it has no error."""
        if self.estimate.satterthwaite is None:
            return np.inf + self.nan_if_aliased
        return self.estimate.df(self.model.functionals) + self.nan_if_aliased

    @property
    def se(self) -> np.ndarray:
        reported = self.model.reported(self.root).T
        return np.where(
            np.isnan(self.df) | self.is_held, np.nan, np.sqrt(np.vecdot(reported, reported))
        )

    @functools.cached_property
    def on_bound(self) -> np.ndarray:
        """Which of the flat coefficients were estimated on a bound, or left undefined by one."""
        layout, root = self.model.layout, self.estimate.root
        is_still = (self.estimate.coef[layout.bounded, None] == layout.bounds).any(axis=1)
        if root is not None:
            is_aliased = self.estimate.aliased[layout.columns[layout.bounded]]
            is_still |= ~root[:, layout.bounded].any(axis=0) & ~is_aliased
        on_bound = np.zeros(self.model.size, bool)
        on_bound[layout.bounded] = is_still
        return on_bound & ~self.model.is_fixed

    @property
    def is_fixed(self) -> np.ndarray:
        """Of the reported coefficients."""
        return self.model.is_fixed[self.model.is_reported]

    @property
    def is_held(self) -> np.ndarray:
        """Which reported coefficients are fixed or on a bound, and so have no error."""
        return self.is_fixed | self.on_bound[self.model.is_reported]

    @property
    def is_likelihood(self) -> bool:
        """Whether the loss shows that it is one, or `likelihood` or `cov` says so."""
        is_by_model = self.estimate.cov_kind in ("model", "quasi")
        return self.model.family.is_taken_for_likelihood or is_by_model

    @property
    def missing_information(self) -> np.ndarray:
        source = self.estimate.satterthwaite
        assert isinstance(source, BarnardRubin)
        share = source.missing_share(self.model.functionals)
        return share + (1 - share) * 2 / (self.df + 3)

    def labelled(self, values: np.ndarray, title: str) -> Any:
        return self.model.family.labelled(values, title)

    def cached(self, name: str, find: Callable[[], T]) -> T:
        if name not in self.cache:
            self.cache[name] = find()
        return self.cache[name]

    def dataset(self, what: str) -> Dataset:
        """The data again, for work that needs more than the estimate."""
        if self.estimate.n_imputations:
            raise DataError(
                f"{what} needs one set of rows, and a pooled fit has several. Use its .fits."
            )
        if self.data is None:
            raise DataError(
                f"{what} needs the fitted rows, which a saved model does not hold. Fit it again, "
                "or keep the fit itself with pickle."
            )
        if self.data_have_changed():
            raise DataError("The data have changed since this model was fitted. Fit it again.")
        return self.data

    def solution(self, what: str) -> Solved:
        """`optimum`, once it is known that the rows are at hand."""
        self.dataset(what)
        return self.optimum

    @functools.cached_property
    def optimum(self) -> Solved:
        """The objective around the estimate, for work that starts from there.

        Even a new fit finds it from the coefficients, so that its pickle agrees to the last bit.
        """
        return standing_at(self.problem, self.estimate.coef)

    @functools.cached_property
    def problem(self) -> Problem:
        """The one that was solved, which a stored fit sets up again from its rows."""
        if self.solved is not None:
            return self.solved.problem
        blocks = single_trials(cast(Dataset, self.data).blocks)
        return set_up_again(self.model, blocks, self.cache.get("nodes"))

    def rows(self, what: str, dense: bool = False) -> Block:
        """All of them, in memory."""
        by_choice = getattr(self.model.design, "is_sparse", False)  # ours, and not the caller's
        if self.data is not None:
            check = require_dense if dense and not by_choice else require_in_memory
            check(self.data, what)
        block = next(iter(self.dataset(what).blocks))
        if dense and by_choice:
            require_room(*block.X.shape)
            return block._replace(X=block.X.toarray())
        return block

    @in_float64
    def data_have_changed(self) -> bool:
        """A large X is the caller's own memory, unless a formula built it.

        Parquet files check themselves as they are read.
        """
        if self.solved is None:
            return CHANGED in self.cache
        problem, end = self.solved.problem, self.solved.end
        if not problem.is_in_memory or problem.block.X.size < COPY_BELOW_ENTRIES:
            return False
        if isinstance(main_design(self.model.design), FormulaDesign):
            return False
        afresh = replace(problem).objective  # without any copy that it has cached
        here = expand_at(afresh, end.point, 1)
        moved = np.abs(here.gradient - end.here.gradient).max() + abs(here.value - end.here.value)
        return not moved <= 1e-11 * abs(end.here.value)


def _describe_redundancy(names: Sequence[str], estimate: Estimate, scales: np.ndarray) -> str:
    """The columns that are kept stand in for the redundant ones, which changes their meaning."""
    sizes = np.abs(estimate.null) * scales[:, None]
    is_tied = np.any(sizes > 1e-7 * sizes.max(axis=0), axis=1) & ~estimate.aliased
    redundant = listing(list(itertools.compress(names, estimate.aliased)))
    text = f"Redundant given the columns before them, and so reported as NaN: {redundant}."
    if tied := [name for name in itertools.compress(names, is_tied) if name != "Intercept"]:
        text += f" The data cannot tell their effects from those of {listing(tied)}."
    return text
