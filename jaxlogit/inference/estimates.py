"""What a fit found, with no rows."""

from dataclasses import dataclass

import numpy as np

from jaxlogit.core.objective import expand_at
from jaxlogit.data.blocks import Dataset, Sample
from jaxlogit.data.chunks import trials_of, weighted_total, weights_of
from jaxlogit.fitting.conditioning import null_space
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.covariance.between_groups import FEW_GROUPS, FewGroups
from jaxlogit.inference.covariance.dispersion import Dispersion
from jaxlogit.inference.covariance.imputations import BarnardRubin, Degrees
from jaxlogit.inference.covariance.kinds import OVERDISPERSED, UNLESS_OVERDISPERSED, Covariance

LARGE_BIAS = 0.5  # in standard errors. Past it, a 95% Wald interval covers less than 92%
# With more coefficients, and fewer observations for each, a 5% test of ten of them rejects over 7%.
_FEW_COEFFICIENTS, _AMPLE_OBSERVATIONS = 10, 15


@dataclass(frozen=True, eq=False)
class Estimate:
    coef: np.ndarray  # flat, with zero for a redundant column
    root: np.ndarray | None  # rootᵀ·root is their covariance, if they have a valid one
    cov_kind: str | None
    aliased: np.ndarray  # the redundant columns
    null: np.ndarray  # for each of those, a combination of the columns that is zero in every row
    n_free: int
    mean_loss: float  # without any penalty or prior
    n_steps: int
    outcomes: np.ndarray  # the total weight of each
    sample: Sample
    satterthwaite: Degrees | BarnardRubin | None = None  # None: the normal
    may_be_biased: bool = False  # by `LARGE_BIAS`
    n_effective: float | None = None  # under a prior, how many coefficients the rows determine

    @classmethod
    def of(cls, solved: Solved, data: Dataset, bread: np.ndarray, found: Covariance) -> "Estimate":
        problem, end, model = solved.problem, solved.end, solved.problem.model
        cov_kind, root, satterthwaite, _ = found
        mean_loss = end.here.value
        if not model.is_loss_alone:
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
            may_be_biased=_may_be_biased(model, data, bread),
            n_effective=None if model.prior is None else solved.effective_size,
        )

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        """Of each row's variance: infinite for the normal, and NaN if it has no valid error."""
        if self.satterthwaite is None:
            return np.full(len(contrasts), np.inf)
        return self.satterthwaite.df(contrasts)

    @property
    def kind_for_refits(self) -> str | None:
        """What to ask for, to get a covariance like this one."""
        if self.cov_kind == OVERDISPERSED:
            return UNLESS_OVERDISPERSED
        return FEW_GROUPS if isinstance(self.satterthwaite, FewGroups) else self.cov_kind

    @property
    def n_imputations(self) -> int:
        """Zero, unless it was pooled."""
        source = self.satterthwaite
        return len(source.between) if isinstance(source, BarnardRubin) else 0

    @property
    def dispersion(self) -> Dispersion | None:
        return self.satterthwaite if isinstance(self.satterthwaite, Dispersion) else None

    @property
    def total(self) -> float:
        return float(self.outcomes.sum())

    @property
    def is_crowded(self) -> bool:
        """Whether it has many coefficients for its observations."""
        return self.n_free > max(_FEW_COEFFICIENTS, self.total / _AMPLE_OBSERVATIONS)

    def is_estimable(self, rows: np.ndarray) -> np.ndarray:
        """Whether row·coef is the same whichever of the redundant columns is left out."""
        return ~np.any(np.abs(rows @ self.null) > 1e-7 * abs(rows) @ np.abs(self.null), axis=-1)


def weight_inflation(data: Dataset) -> float:
    """The factor by which sampling weights make the score's variance exceed the information."""
    if data.weight_kind != "sampling":
        return 1.0
    total = squares = 0.0
    for block in data.blocks:
        total += weighted_total(block, trials_of(block))
        squares += weighted_total(block, trials_of(block) * weights_of(block))
    return float(squares / total)


def _may_be_biased(model: Model, data: Dataset, bread: np.ndarray) -> bool:
    family = model.family
    is_plain = (
        model.is_loss_alone and not family.structure.effects and not family.structure.parameters
    )
    if not (is_plain and family.is_likelihood and family.is_convex) or family.outcome.is_number:
        return False
    return bool(bias_may_be_large(bread, weight_inflation(data)))


def bias_may_be_large(bread: np.ndarray, inflation: float = 1) -> np.ndarray:
    """Whether the bias is worth a pass over the rows, from a bound that needs none.

    In standard errors it is at most ½·√(k·v), for k coefficients and a variance v of each row's z.
    The solver's columns have a size near 1, so v is about the trace of the covariance.
    """
    variance = inflation * np.einsum("...ij,...ij->...", bread, bread)
    return np.sqrt(bread.shape[-2] * variance) / 2 > LARGE_BIAS / 2
