"""`odds_ratio_table`: from a formula to its crude and adjusted odds ratios."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxlogit.api import options
from jaxlogit.api.fit import fit
from jaxlogit.checks import require_choice, require_level
from jaxlogit.core.penalties import Firth
from jaxlogit.errors import DataError, SeparationError
from jaxlogit.fitting.specification import named_penalty
from jaxlogit.inference.effects.scales import checked_units
from jaxlogit.reports.odds_table import odds_table
from jaxlogit.reports.report import Report
from jaxlogit.runtime.precision import in_float64


@options.explaining_habits
def odds_ratio_table(
    formula: str,
    data: Any,
    *,
    per: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    terms: str | Sequence[str] | None = None,
    method: str | None = None,
    level: float = 0.95,
    penalty: Firth | str | None = None,
    loss: str = "logistic",
    within: Any = None,
    levels: Any = None,
    event: Any = None,
    trials: Any = None,
    offset: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    cov: str | None = None,
    cluster: Any = None,
    strata: Any = None,
    fpc: Any = None,
    subset: Any = None,
) -> Report:
    """Each term's odds ratio alone (crude) and in the whole model (adjusted), on the same rows.

    per: units for quantities, as in {"lwt": 10}.
    labels: other names for columns, terms and levels, as in {"race": "Race", "smoke[1]": "yes"}.
    terms: the terms or columns to show, in order. The others are still adjusted for.
    method: "wald", or "profile", which is the default with `penalty=Firth()`.
    loss: "logistic", "conditional" or "ordinal". Random effects stay in the crude models.
    The other keywords are those of `fit`, and apply to every model.

    A variable in an interaction, a spline or a polynomial has no single odds ratio. It is adjusted
    for, and its line has a joint test.

    >>> import jaxlogit as jl
    >>> report = jl.odds_ratio_table("low ~ lwt + smoke", jl.datasets.birthwt())
    >>> report.table.loc["smoke", ["events", "total", "crude_odds_ratio"]].round(2)
           events  total  crude_odds_ratio
    level
    0        29.0  115.0              1.00
    1        30.0   74.0              2.02
    """
    if not isinstance(formula, str):
        raise DataError("The table needs a formula first, as in ('y ~ age + sex', data).")
    if penalty is not None and not isinstance(named_penalty(penalty), Firth):
        raise DataError("The table takes no penalty but jl.Firth(): others have no valid errors.")
    if method is not None:
        require_choice(method, "method", ("wald", "profile"))
    require_choice(loss, "loss", ("logistic", "conditional", "ordinal"))
    require_level(level)
    try:
        whole = fit(
            formula,
            data,
            penalty=penalty,
            loss=loss,
            within=within,
            levels=levels,
            event=event,
            trials=trials,
            offset=offset,
            freq_weights=freq_weights,
            sampling_weights=sampling_weights,
            cov=cov,
            cluster=cluster,
            strata=strata,
            fpc=fpc,
            subset=subset,
        )
    except SeparationError as error:  # A crude model is separated only if the whole one is.
        message = str(error).replace(" or penalty=jl.L2(alpha)", "")
        raise SeparationError(message, error.terms) from None
    return in_float64(odds_table)(whole._fitted, checked_units(per), labels, terms, method, level)
