"""Fox and Monette's (1992) generalised variance inflation factors, as R's car::vif."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.inference.checks import A_CHECK
from jaxlogit.inference.checks.null_model import has_baseline
from jaxlogit.inference.covariance.sandwich import root_at
from jaxlogit.inference.fitted import Fitted

LARGE_VIF = 10  # for each coefficient: its error is then over three times what it need be


def variance_inflation(members: Sequence[Fitted]) -> pd.DataFrame:
    """For each term: its `df`, its `gvif`, and the factor by which that widens its errors.

    `collinear_with` names the term that is most to blame for a large one. For several imputed
    copies, the factors are their geometric means. A smooth's `df` are its effective ones.
    """
    model, first = members[0].model, members[0]
    if not has_baseline(first):
        raise DataError("Without an intercept, the columns' means would pass for collinearity.")
    if first.estimate.root is None:
        raise DataError("A penalty holds the variances down, however collinear the terms are.")
    is_slope = model.is_effect & ~np.isnan(first.nan_if_aliased)
    is_slope &= ~np.any([each.is_held for each in members], axis=0)
    columns = model.by_reported(np.arange(model.width))[is_slope]
    places = {term: np.isin(columns, own) for term, own in model.design.terms.items()}
    places = {term: own for term, own in places.items() if own.any()}
    if not places:
        raise DataError("The model has no slope to test.")

    roots = [np.asarray(np.linalg.qr(_model_root(each)[:, is_slope], "r")) for each in members]
    inverses = [np.linalg.inv(root).T for root in roots]  # roots of the slopes' information
    logs = [
        [_log_volume(root[:, own]) + _log_volume(inverse[:, own]) for own in places.values()]
        for root, inverse in zip(roots, inverses, strict=True)
    ]
    logs = np.maximum(np.mean(logs, axis=0), 0)
    effective = {smooth.term: smooth.edf for smooth in model.smooths}
    df = np.array([effective.get(term, own.sum()) for term, own in places.items()])
    partners = [
        _partner(term, places, model.design.variables, inverses[0]) if is_large else None
        for term, is_large in zip(places, logs > df * np.log(LARGE_VIF), strict=True)
    ]
    with np.errstate(over="ignore"):
        table = {"df": df, "gvif": np.exp(logs), "se_inflation": np.exp(logs / df / 2)}
    return pd.DataFrame(table | {"collinear_with": partners}, pd.Index(list(places)))


def _model_root(fitted: Fitted) -> np.ndarray:
    """Of the model's own covariance. A robust one is noisy, and singular with few clusters."""
    root = fitted.root
    if fitted.estimate.cov_kind != "model":
        fitted.dataset(A_CHECK)
        solved = fitted.solved or fitted.optimum
        root = solved.changes(root_at(solved))
    return fitted.model.reported(root)


def _partner(term: str, places: dict, variables: Mapping, columns: np.ndarray) -> str | None:
    """The term that is most like this one, unless only its own powers and products are.

    Those say where a column's zero lies, and do no harm: centring it changes no prediction.
    """
    strangers = [other for other in places if not {*variables[other]} & {*variables[term]}]
    if not strangers:
        return None
    own, others = places[term], np.any([places[other] for other in strangers], axis=0)

    def log_inflation(by: np.ndarray) -> float:
        apart = _log_volume(columns[:, own]) + _log_volume(columns[:, by])
        return apart - _log_volume(columns[:, own | by])

    has_kin = len(strangers) < len(places) - 1
    if has_kin and log_inflation(others) < own.sum() * np.log(LARGE_VIF):
        return None
    return max(strangers, key=lambda other: log_inflation(places[other]))


def _log_volume(columns: np.ndarray) -> float:
    """The log-determinant of their Gram matrix, which is never formed."""
    return float(2 * np.log(np.abs(np.diag(np.linalg.qr(columns, "r")))).sum())
