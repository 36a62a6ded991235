"""What stands behind a `Fit`: a model, its estimate and, unless loaded or pooled, its rows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import require_dense, require_in_memory
from jaxlogit.data.frames import COPY_BELOW_ENTRIES
from jaxlogit.data.matrices import require_room
from jaxlogit.errors import DataError
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.solve import Solved, expand_at
from jaxlogit.inference.covariance.imputations import BarnardRubin
from jaxlogit.inference.estimates import Estimate
from jaxlogit.reports.labels import Labels
from jaxlogit.runtime.precision import in_float64

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Fitted:
    model: Model
    estimate: Estimate
    data: Dataset | None = None
    solved: Solved | None = None  # the same estimate, in the solver's coordinates for those rows
    figures: dict[str, Any] = field(default_factory=dict)  # found from the rows, and kept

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
    def is_held(self) -> Any:
        """Which coefficients are fixed, on a bound, or left undefined by one that is."""
        model, root = self.model, self.estimate.root
        if model.family.layout is None:
            return np.False_
        on_bound = (self.estimate.coef[:, None] == model.bounds).any(axis=1)
        is_still = root is not None and ~root.any(axis=0) & ~np.isnan(self.nan_if_aliased)
        return ~np.isnan(model.fixed) | on_bound | is_still

    @property
    def is_likelihood(self) -> bool:
        """Whether the loss shows that it is one, or cov="model" says so."""
        return self.model.family.is_likelihood or self.estimate.cov_kind == "model"

    def chosen(self, terms: Any) -> np.ndarray:
        """Which reported coefficients belong to some terms, or have those names themselves."""
        chosen = np.full(len(self.nan_if_aliased), terms is None)
        if terms is not None:
            chosen[Labels(self.model).chosen(list(self.model.index), terms)] = True
        return chosen

    @property
    def missing_information(self) -> np.ndarray:
        source = self.estimate.satterthwaite
        assert isinstance(source, BarnardRubin)
        share = source.missing_share(self.model.functionals)
        return share + (1 - share) * 2 / (self.df + 3)

    def labelled(self, values: np.ndarray, title: str) -> Any:
        return self.model.family.labelled(values, self.model.design.names, title)

    def figure(self, name: str, find: Callable[[], T]) -> T:
        if name not in self.figures:
            self.figures[name] = find()
        return self.figures[name]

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
        self._require_unchanged()
        return self.data

    def solution(self, what: str) -> Solved:
        self.dataset(what)
        assert self.solved is not None
        return self.solved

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
    def _require_unchanged(self) -> None:
        """A large X is the caller's own memory. Parquet files check themselves as they are read."""
        assert self.solved is not None
        problem, end, _ = self.solved
        if not problem.is_in_memory or problem.block.X.size < COPY_BELOW_ENTRIES:
            return
        afresh = replace(problem).objective  # without any copy that it has cached
        here = expand_at(afresh, end.point, 1)
        moved = np.abs(here.gradient - end.here.gradient).max() + abs(here.value - end.here.value)
        if not moved <= 1e-11 * abs(end.here.value):
            raise DataError("The data have changed since this model was fitted. Fit it again.")
