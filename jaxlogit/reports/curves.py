"""What reports say of a model's splines."""

import numpy as np
import pandas as pd

from jaxlogit.inference import splines
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.wald_tests import nonlinearity_p
from jaxlogit.names import listing
from jaxlogit.reports.labels import Labels
from jaxlogit.reports.report import p_value


def with_nonlinearity(fitted: Fitted, tests: pd.DataFrame, method: str | None) -> pd.DataFrame:
    """A table by term, with the column `nonlinear_p` if any of those terms can bend."""
    bends = splines.bends(fitted.model)
    found = [nonlinearity_p(fitted, t, method) if t in bends else np.nan for t in tests.index]
    return tests if np.isnan(found).all() else tests.assign(nonlinear_p=found)


def nonlinear_p_values(tests: pd.DataFrame) -> dict[str, float]:
    """Those that `with_nonlinearity` found, by term."""
    return tests["nonlinear_p"].dropna().to_dict() if "nonlinear_p" in tests else {}


def describe_curves(fitted: Fitted, named: Labels, tests: pd.DataFrame) -> list[str]:
    """A line for each `nonlinear_p` of `tests`, and for the knots of each of its splines."""
    found = nonlinear_p_values(tests).items()
    kind = "penalised likelihood-ratio" if fitted.model.is_firth else "Wald"
    lines = [f"Non-linearity of {named.of(term)}: {kind} p {p_value(p)}" for term, p in found]
    return lines + describe_knots(fitted, named, list(tests.index))


def describe_knots(fitted: Fitted, named: Labels, terms: list[str]) -> list[str]:
    """Not of a smooth, whose penalty sets its shape."""
    shown = {*terms} - {smooth.term for smooth in fitted.model.smooths}
    return [
        f"Knots of {named.of(term)}: {listing(splines.as_text(knots), str, limit=12)}"
        for term, knots in splines.knots(fitted.model.design).items()
        if term in shown and len(knots) > 2
    ]
