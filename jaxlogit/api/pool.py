"""`pool`: one answer from the fits to several imputed copies of a data set."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api.fitted import Fitted
from jaxlogit.api.result import Fit
from jaxlogit.data.chunks import spaced_rows
from jaxlogit.errors import DataError
from jaxlogit.inference import imputations, wald
from jaxlogit.inference.between_groups import BetweenGroups
from jaxlogit.inference.effects import Estimand
from jaxlogit.inference.imputations import BarnardRubin
from jaxlogit.inference.satterthwaite import Satterthwaite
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
    within = np.linalg.qr(np.vstack([each.root for each in members]), "r") / np.sqrt(len(fits))
    between = imputations.between_root(coefs)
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
        return *family, model.fixed.tobytes(), estimate.cov_kind, estimate.sample.weight_kind

    if options(one) != options(other):
        return (
            "their outcomes, losses, penalties, fixed values, weights or errors differ. "
            "Fit all in one way."
        )
    sizes = [each.estimate.sample.n_rows + each.estimate.sample.n_outside for each in (one, other)]
    if sizes[0] != sizes[1]:
        return (
            f"they have {sizes[0]:,} and {sizes[1]:,} complete rows. Fit only the imputed copies, "
            "and choose rows with subset=."
        )
    if one.data is None or one.data.frame is None or a.formula is None:
        return None
    block = one.rows("Pooling")
    some = spaced_rows(block._replace(y=np.arange(len(block.y))), 1000)
    try:
        is_alike = np.allclose(b.design.matrix(one.data.frame.iloc[some.y]), some.X, 1e-9, 1e-12)
    except DataError:
        is_alike = False
    if not is_alike:
        return (
            "their coefficients mean different things, since knots, centres or scales were learned "
            "from imputed values. Fix them, as in ns(x, knots=[…], Boundary_knots=[…]) "
            "or I(x - 50)."
        )
    return None
