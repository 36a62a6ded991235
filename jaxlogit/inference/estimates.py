"""What a fit found, with no rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlogit.core.objective import expand_at
from jaxlogit.data.blocks import Dataset, Sample
from jaxlogit.data.chunks import chunks
from jaxlogit.fitting.conditioning import null_space
from jaxlogit.fitting.solve import Solved
from jaxlogit.inference.covariance import leverage, sandwich
from jaxlogit.inference.covariance.between_groups import BetweenGroups
from jaxlogit.inference.covariance.imputations import BarnardRubin
from jaxlogit.inference.covariance.satterthwaite import Satterthwaite


@dataclass(frozen=True, eq=False)
class Estimate:
    coef: np.ndarray  # flat, with zero for a redundant column
    root: np.ndarray | None  # rootᵀ·root is their covariance, if they have a valid one
    cov_kind: str | None
    aliased: np.ndarray  # the redundant columns
    null: np.ndarray  # for each of those, a combination of the columns that is zero in every row
    n_free: int
    mean_loss: float  # without any penalty
    n_steps: int
    outcomes: np.ndarray  # the total weight of each
    sample: Sample
    satterthwaite: Satterthwaite | BetweenGroups | BarnardRubin | None = None  # None: the normal

    @classmethod
    def of(cls, solved: Solved, data: Dataset, cov_kind: str | None) -> "Estimate":
        problem, end, model = solved.problem, solved.end, solved.problem.model
        root, satterthwaite = _covariance(solved, data, cov_kind)
        mean_loss = end.here.value
        if model.penalty is not None:
            mean_loss = expand_at(problem.objective._replace(penalty=None), end.coef, 0).value
        return cls(
            coef=np.where(model.is_fixed, model.fixed, solved.coef),
            root=None if root is None else np.ascontiguousarray(root),  # as a file gives it back
            cov_kind=cov_kind,
            aliased=problem.aliased,
            null=null_space(model, problem.blocks, problem.aliased),
            n_free=int(problem.free.sum()),
            mean_loss=float(mean_loss),
            n_steps=int(end.n_steps),
            outcomes=problem.outcomes,
            sample=data.sample,
            satterthwaite=satterthwaite,
        )

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        """Of each row's variance: infinite for the normal, and NaN if it has no valid error."""
        if self.satterthwaite is None:
            return np.full(len(contrasts), np.inf)
        return self.satterthwaite.df(contrasts)

    @property
    def n_imputations(self) -> int:
        """Zero, unless it was pooled."""
        source = self.satterthwaite
        return len(source.between) if isinstance(source, BarnardRubin) else 0

    @property
    def total(self) -> float:
        return float(self.outcomes.sum())

    def is_estimable(self, rows: np.ndarray) -> np.ndarray:
        """Whether row·coef is the same whichever of the redundant columns is left out."""
        return ~np.any(np.abs(rows @ self.null) > 1e-7 * abs(rows) @ np.abs(self.null), axis=-1)


def _covariance(solved: Solved, data: Dataset, kind: str | None) -> tuple[Any, Any]:
    """Its root, and the source of its degrees of freedom."""
    problem, family = solved.problem, solved.problem.model.family
    if kind is None:
        return None, None
    if not problem.free.any():
        return np.zeros((0, problem.model.size)), None
    if kind in leverage.POWERS:
        rows = sandwich.observations(
            data.blocks, data.weight_kind == "sampling", family.n_predictors
        )
        found = sandwich.corrected(solved, rows, data.n_clusters, kind, data.strata)
        return found.root, found.satterthwaite
    root = sandwich.model_root(family, problem.objective, solved.end)
    if kind != "model":
        at = (chunks(data.blocks), solved.theta, root)
        root = sandwich.sandwich_root(family, problem.units, *at, kind, data.sample)
    root = solved.changes(root)
    has_few_groups = kind == "model" and family.structure.effects
    return root, BetweenGroups.of(solved, root) if has_few_groups else None
