"""What a fit found, with no rows."""

from dataclasses import dataclass

import numpy as np

from jaxlogit.data.blocks import Dataset, Sample
from jaxlogit.data.chunks import chunks
from jaxlogit.fitting import rank
from jaxlogit.fitting.joint import JointProblem
from jaxlogit.fitting.problem import Problem
from jaxlogit.fitting.solve import Solved, expand_at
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
        problem, end, _ = solved
        family, basis, root, mean_loss = problem.model.family, problem.basis, None, end.here.value
        satterthwaite = None
        if cov_kind in leverage.POWERS:
            is_sampled = data.weight_kind == "sampling"
            rows = sandwich.observations(data.blocks, is_sampled, family.n_predictors)
            design = (data.n_clusters, cov_kind, data.strata)
            root, _, satterthwaite = sandwich.corrected(solved, rows, *design)
        elif cov_kind is not None:
            root = sandwich.model_root(family, problem.objective, end)
            if cov_kind != "model":
                arguments = (chunks(data.blocks), end.coef, root, cov_kind, data.sample)
                root = sandwich.sandwich_root(family, basis, *arguments)
            root = solved.tangent.to_user(root)
            if cov_kind == "model" and data.groups:
                satterthwaite = BetweenGroups.of(solved, root)
        if problem.model.penalty is not None:
            mean_loss = expand_at(problem.objective._replace(penalty=None), end.coef, 0).value
        counts = (int(problem.free.sum()), float(mean_loss), int(end.n_steps), problem.outcomes)
        columns = (problem.aliased, _null(problem))
        coef = np.where(np.isnan(fixed := problem.model.fixed), solved.coef, fixed)
        return cls(coef, root, cov_kind, *columns, *counts, data.sample, satterthwaite)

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


def _null(problem: Problem) -> np.ndarray:
    model = problem.model
    if isinstance(problem, JointProblem):
        return problem.basis.null
    if not problem.aliased.any():
        return np.zeros((model.width, 0))
    return rank.null_space(problem.blocks, model.intercept, model.unpenalised)
