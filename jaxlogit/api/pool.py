"""`pool`: one answer from the fits to several imputed copies of a data set."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxlogit.api.result import Fit
from jaxlogit.data.chunks import spaced_rows, with_intercept
from jaxlogit.data.further import MultiPredictorDesign
from jaxlogit.errors import DataError
from jaxlogit.families.family import Family
from jaxlogit.families.joint import Joint
from jaxlogit.inference import wald
from jaxlogit.inference.covariance import imputations
from jaxlogit.inference.covariance.between_groups import BetweenGroups
from jaxlogit.inference.covariance.imputations import BarnardRubin
from jaxlogit.inference.covariance.satterthwaite import Satterthwaite
from jaxlogit.inference.effects.estimands import Estimand
from jaxlogit.inference.fitted import Fitted
from jaxlogit.runtime.precision import in_float64


@dataclass(frozen=True, eq=False, repr=False)
class Pooled(Fit):
    """The result of `jl.pool`. It answers as a fit does, but has no likelihood and no bootstrap."""

    fits: tuple[Fit, ...]

    @property
    def missing_information(self) -> Any:
        """The fraction of each coefficient's information that the missing values lose."""
        return self._fitted.labelled(self._fitted.missing_information, "missing_information")

    @property
    def _with_rows(self) -> Fitted:
        return self.fits[0]._fitted

    def _infer_mean(
        self, build: Callable[[Fitted], Estimand], method: str | None, level: float, rows_vary: bool
    ) -> pd.DataFrame:
        """Each imputation has its own rows to average over, so the means themselves are pooled."""
        tables = [fit._infer_mean(build, method or "wald", level, rows_vary) for fit in self.fits]
        source = self._fitted.estimate.satterthwaite
        assert isinstance(source, BarnardRubin)
        values, errors = (
            np.array([table[name] for table in tables]) for name in ("estimate", "se")
        )
        between = np.sum(imputations.between_root(values) ** 2, axis=0)
        value, se = values.mean(axis=0), np.sqrt(np.mean(errors**2, axis=0) + between)
        complete = np.mean([np.asarray(t.get("df", source.residual_df)) for t in tables], axis=0)
        df = imputations.pooled_df(between / np.maximum(se**2, 1e-300), len(tables), complete)
        return pd.DataFrame(wald.figures(value, se, df, level) | {"df": df})


@in_float64
def pool(fits: Iterable[Fit]) -> Pooled:
    """Combine the fits of one model to each imputed data set, by Rubin's rules."""
    fits = tuple(fits) if isinstance(fits, Iterable) else ()
    if len(fits) < 2 or any(type(fit) is not Fit for fit in fits):
        raise DataError("pool() needs a list of two or more results of jl.fit, one an imputation.")
    members = [fit._fitted for fit in fits]
    for number, other in enumerate(members[1:], 2):
        if difference := _difference(members[0], other):
            raise DataError(f"Fits 1 and {number} cannot be pooled: {difference}")
    model, first, estimates = members[0].model, members[0].estimate, [m.estimate for m in members]
    coefs = np.array([each.coef for each in estimates])
    # On its bound, a parameter has no Wald error in that copy, and so no pooled one.
    has_error = ~np.any([each.is_held for each in members], axis=0)
    within = np.linalg.qr(np.vstack([each.root for each in members]), "r") / np.sqrt(len(fits))
    within, between = within * has_error, imputations.between_root(coefs) * has_error
    sources = tuple(
        s for e in estimates if isinstance(s := e.satterthwaite, Satterthwaite | BetweenGroups)
    )
    count = first.sample.n_rows if first.sample.weight_kind == "sampling" else first.total
    estimate = replace(
        first,
        coef=coefs.mean(axis=0),
        root=np.vstack([within, between]),
        outcomes=np.mean([each.outcomes for each in estimates], axis=0),
        satterthwaite=BarnardRubin(within, between, max(count - first.n_free, 1.0), sources),
    )
    if model.is_firth:  # only its Wald errors are pooled
        model = replace(model, penalty=None, penalty_note="Firth")
    return Pooled(Fitted(model, estimate), fits)


def _difference(one: Fitted, other: Fitted) -> str | None:
    a, b = one.model, other.model
    if a.labels != b.labels or not np.array_equal(one.estimate.aliased, other.estimate.aliased):
        return "their coefficients differ. Use one formula, and the same levels in every copy."

    def options(fitted: Fitted) -> tuple:
        model, estimate = fitted.model, fitted.estimate
        family = (model.family.name, model.family.outcome, model.penalty_note, model.has_offset)
        sampling = estimate.cov_kind, estimate.sample.weight_kind
        within = model.family.structure.within if isinstance(model.family, Joint) else None
        return *family, model.fixed.tobytes(), *sampling, within

    clusters = [each.estimate.sample.n_clusters for each in (one, other)]
    is_reclustered = clusters[0] != clusters[1] and not one.estimate.sample.n_outside
    if options(one) != options(other) or is_reclustered or not _is_alike(a.family, b.family):
        return (
            "their outcomes, losses, penalties, fixed values, weights, groups or errors differ. "
            "Fit all in one way."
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


def _is_alike(a: Family, b: Family) -> bool:
    """Whether the losses are, which may be functions with one name."""
    z = np.linspace(-2, 2, 5)
    return a.given == b.given or np.allclose(a.probe(z), b.probe(z), equal_nan=True)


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
    if isinstance(design, MultiPredictorDesign):
        parts = design.main, *(each.design for each in design.further)
        return [each for part in parts for each in _learned(part)]
    with np.printoptions(precision=10, threshold=sys.maxsize):
        states = [factor.expression.learned for factor in getattr(design, "factors", ())]
        return [str(np.array(leaf, ndmin=1)) for leaf in jax.tree.leaves(states)]
