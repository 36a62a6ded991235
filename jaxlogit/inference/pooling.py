"""One estimate from the fits to several imputed copies of a data set."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxlogit.data.chunks import spaced_rows, with_intercept
from jaxlogit.data.further import further_of, main_design
from jaxlogit.errors import DataError
from jaxlogit.families.lookup import is_same_loss
from jaxlogit.inference import wald
from jaxlogit.inference.bias import REDUCED, for_inference
from jaxlogit.inference.covariance import imputations
from jaxlogit.inference.covariance.imputations import BarnardRubin, Degrees
from jaxlogit.inference.covariance.kinds import OVERDISPERSED
from jaxlogit.inference.effects.estimands import Estimand
from jaxlogit.inference.estimates import Estimate
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.own_intervals import OwnIntervals
from jaxlogit.inference.smooths import with_pooled_smooths


@dataclass(frozen=True, eq=False)
class PooledIntervals(OwnIntervals):
    members: tuple[Fitted, ...]

    @property
    def with_rows(self) -> Fitted:
        return self.members[0]

    def infer_mean(
        self, build: Callable[[Fitted], Estimand], method: str | None, level: float, rows_vary: bool
    ) -> pd.DataFrame:
        """Each imputation has its own rows to average over, so the means themselves are pooled."""
        tables = [
            OwnIntervals(each).infer_mean(build, method or "wald", level, rows_vary)
            for each in self.members
        ]
        source = self.fitted.estimate.satterthwaite
        assert isinstance(source, BarnardRubin)
        values, errors = (
            np.array([table[name] for table in tables]) for name in ("estimate", "se")
        )
        between = np.sum(imputations.between_root(values) ** 2, axis=0)
        value, se = values.mean(axis=0), np.sqrt(np.mean(errors**2, axis=0) + between)
        complete = np.mean([np.asarray(t.get("df", source.residual_df)) for t in tables], axis=0)
        df = imputations.pooled_df(between / np.maximum(se**2, 1e-300), len(tables), complete)
        return pd.DataFrame(wald.figures(value, se, df, level) | {"df": df})


def pooled(members: list[Fitted]) -> Fitted:
    for number, other in enumerate(members[1:], 2):
        if difference := _difference(members[0], other):
            raise DataError(f"Fits 1 and {number} cannot be pooled: {difference}")
    model = with_pooled_smooths([each.model for each in members])
    centres, cache = list(map(for_inference, members)), {}
    if any(centre is not member for centre, member in zip(centres, members, strict=True)):
        cache[REDUCED] = _pooled_estimate(centres)
    if model.is_firth:  # only its Wald errors are pooled
        model = replace(model, penalty=None, penalty_note="Firth")
    return Fitted(model, _pooled_estimate(members), cache=cache)


def _pooled_estimate(members: list[Fitted]) -> Estimate:
    first, estimates = members[0].estimate, [member.estimate for member in members]
    coefs = np.array([each.coef for each in estimates])
    # On its bound, a parameter has no Wald error in that copy, and so no pooled one.
    has_error = ~np.any([each.on_bound for each in members], axis=0)
    within = np.linalg.qr(np.vstack([each.root for each in members]), "r") / np.sqrt(len(members))
    within, between = within * has_error, imputations.between_root(coefs) * has_error
    sources = tuple(s for e in estimates if isinstance(s := e.satterthwaite, Degrees))
    is_overdispersed = any(each.cov_kind == OVERDISPERSED for each in estimates)
    count = first.sample.n_rows if first.sample.weight_kind == "sampling" else first.total
    return replace(
        first,
        cov_kind=OVERDISPERSED if is_overdispersed else first.cov_kind,
        may_be_biased=False,
        coef=coefs.mean(axis=0),
        root=np.vstack([within, between]),
        outcomes=np.mean([each.outcomes for each in estimates], axis=0),
        satterthwaite=BarnardRubin(within, between, max(count - first.n_free, 1.0), sources),
    )


def _difference(one: Fitted, other: Fitted) -> str | None:
    a, b = one.model, other.model
    if a.labels != b.labels or not np.array_equal(one.estimate.aliased, other.estimate.aliased):
        return "their coefficients differ. Use one formula, and the same levels in every copy."

    def options(fitted: Fitted) -> tuple:
        model, estimate = fitted.model, fitted.estimate
        family = (model.family.name, model.family.outcome, model.penalty_note, model.has_offset)
        kind = "model" if estimate.cov_kind == OVERDISPERSED else estimate.kind_for_refits
        sampling = kind, estimate.sample.weight_kind
        structure = model.family.structure
        limits = model.family.fixed.tobytes(), model.bounds.tobytes()
        prior = model.prior and str(model.prior.values)
        return *family, prior, *limits, *sampling, structure.within, structure.information

    clusters = [each.estimate.sample.n_clusters for each in (one, other)]
    is_reclustered = clusters[0] != clusters[1] and not one.estimate.sample.n_outside
    is_alike = a.family.given == b.family.given or is_same_loss(a.family, b.family)
    if options(one) != options(other) or is_reclustered or not is_alike:
        return (
            "their outcomes, losses, penalties, priors, fixed values, weights, groups or errors "
            "differ. Fit all in one way."
        )
    sizes = [each.estimate.sample.n_rows + each.estimate.sample.n_outside for each in (one, other)]
    if sizes[0] != sizes[1]:
        return (
            f"they have {sizes[0]:,} and {sizes[1]:,} complete rows. Fit only the imputed copies, "
            "and choose rows with subset=."
        )
    if not _has_same_columns(one, other):
        return (
            "their coefficients mean different things, since knots, centres or scales were learned "
            "from imputed values. Fix them, as in ns(x, knots=[…], Boundary_knots=[…]) "
            "or I(x - 50)."
        )
    return None


def _has_same_columns(one: Fitted, other: Fitted) -> bool:
    if one.model.formula is None:
        return True
    if one.data is None or one.data.frame is None:
        return _learned(one.model.design) == _learned(other.model.design)
    block = one.rows("Pooling")
    some = spaced_rows(block._replace(y=np.arange(len(block.y))), 1000)
    try:
        X = other.model.design.matrix(one.data.frame.iloc[some.y])
    except DataError:
        return False
    return np.allclose(with_intercept(X, False), with_intercept(some.X, False), 1e-9, 1e-12)


def _learned(design: Any) -> list[str]:
    """What its transforms took from the rows, to ten digits."""
    parts = main_design(design), *(each.design for each in further_of(design))
    with np.printoptions(precision=10, threshold=sys.maxsize):
        states = [
            factor.expression.learned for part in parts for factor in getattr(part, "factors", ())
        ]
        return [str(np.array(leaf, ndmin=1)) for leaf in jax.tree.leaves(states)]
