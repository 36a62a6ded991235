"""Tables for a paper: crude beside adjusted odds ratios, and several models side by side."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxlogit.api import options
from jaxlogit.api.effects import Effects
from jaxlogit.api.fit import fit
from jaxlogit.checks import require_choice, require_level
from jaxlogit.core.penalties import Firth
from jaxlogit.data.frames import is_frame
from jaxlogit.errors import DataError, SeparationError
from jaxlogit.fitting.specification import named_penalty
from jaxlogit.inference.effects.scales import checked_units
from jaxlogit.reports.model_table import side_by_side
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
    reference: Any = None,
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

    data: a table, or a list of imputed copies of one, whose fits are pooled.
    per: units for quantities, as in {"lwt": 10}.
    labels: other names for columns, terms and levels, as in {"race": "Race", "smoke[1]": "yes"}.
    terms: the terms or columns to show, in order. The others are still adjusted for.
    method: "wald", or "profile", which is the default with `penalty=Firth()`.
    loss: "logistic", "conditional", "ordinal", "softmax", or "poisson" for risk or mean ratios.
        Random effects stay in the crude models.
    The other keywords are those of `fit`, and apply to every model.

    A term in an interaction has an odds ratio at each level of the other. A spline or a polynomial
    has none: it is adjusted for, and its line has a joint test.

    >>> import jaxlogit as jl
    >>> report = jl.odds_ratio_table("low ~ lwt + smoke", jl.datasets.birthwt())
    >>> report.table.loc["smoke", ["events", "total", "crude_odds_ratio"]].round(2)
           events  total  crude_odds_ratio
    level
    0        29.0  115.0              1.00
    1        30.0   74.0              2.02
    """
    if not isinstance(formula, str):
        raise DataError(
            "The table needs a formula first, as in ('y ~ age + sex', data), where data may be a "
            "list of imputed copies. For fits that you have already, use jl.model_table."
        )
    if penalty is not None and not isinstance(named_penalty(penalty), Firth):
        raise DataError("The table takes no penalty but jl.Firth(): others have no valid errors.")
    if method is not None:
        require_choice(method, "method", ("wald", "profile"))
    require_choice(loss, "loss", ("logistic", "conditional", "ordinal", "softmax", "poisson"))
    require_level(level)
    copies = _copies(data)
    if len(copies) > 1 and method == "profile":
        raise DataError("Imputations are pooled by their Wald errors. Leave out method='profile'.")

    def fit_to(rows: Any) -> Effects:
        return fit(
            formula,
            rows,
            penalty=penalty,
            loss=loss,
            within=within,
            levels=levels,
            event=event,
            reference=reference,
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

    try:
        fits = [fit_to(rows)._fitted for rows in copies]
    except SeparationError as error:  # A crude model is separated only if the whole one is.
        message = str(error).replace(" or penalty=jl.L2(alpha)", "")
        raise SeparationError(message.replace(" or a Cauchy prior=", ""), error.terms) from None
    return in_float64(odds_table)(fits, checked_units(per), labels, terms, method, level)


def _copies(data: Any) -> list[Any]:
    """The imputed copies of a table, or else the one table. A list of dicts may be its rows."""
    if isinstance(data, list | tuple | Iterator):
        data = list(data)
        if data and all(is_frame(each) and not isinstance(each, Mapping) for each in data):
            if len(data) == 1:
                raise DataError("Pooling needs two or more imputed copies, and there is one.")
            return data
    return [data]


@in_float64
def model_table(
    fits: Mapping[str, Any] | Sequence[Any],
    *,
    per: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    terms: str | Sequence[str] | None = None,
    method: str | None = None,
    level: float = 0.95,
) -> Report:
    """Several models side by side: a column of odds ratios for each, over its N, events and AIC.

    fits: fits, pooled fits or bootstraps, in a list or by name. A model that has no odds or risk
        ratios shows its coefficients, and a penalised fit has intervals only from its bootstrap.
    per, labels, terms: as in `odds_ratio_table`. Each name need be in only one of the models.
    method: for every model's intervals. By default each has its own.

    >>> import jaxlogit as jl
    >>> births = jl.datasets.birthwt()
    >>> crude, adjusted = jl.fit("low ~ smoke", births), jl.fit("low ~ smoke + race", births)
    >>> jl.model_table({"Crude": crude, "Adjusted": adjusted}).cells[1]
    ('smoke', '2.02 [1.08, 3.78]', '3.05 [1.48, 6.29]')
    """
    require_level(level)
    if isinstance(fits, list | tuple | Iterator):
        fits = {f"Model {number}": each for number, each in enumerate(fits, 1)}
    if not (isinstance(fits, Mapping) and fits):
        raise DataError("model_table takes a list of fits, or a dict such as {'Crude': fit}.")
    for name, each in fits.items():
        if not isinstance(each, Effects):
            raise DataError(
                f"{name!r} is a {type(each).__name__}, and not the result of jl.fit, jl.pool or "
                "fit.bootstrap. For a penalty path, pass its .fit."
            )
    sources = {str(name): each._source for name, each in fits.items()}
    if len(sources) < len(fits):
        raise DataError("Two of the models have the same name in print. Rename one.")
    return side_by_side(sources, checked_units(per), labels, terms, method, level)
