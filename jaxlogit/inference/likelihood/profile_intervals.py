"""Which coefficients and contrasts of a fit are profiled, and their intervals."""

import json

import numpy as np
from scipy.special import ndtri

from jaxlogit.errors import DataError, warn
from jaxlogit.inference.covariance.between_groups import FewGroups
from jaxlogit.inference.covariance.dispersion import Dispersion
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.likelihood.deviance import require_plain_likelihood
from jaxlogit.inference.likelihood.ratio_tests import single_tests
from jaxlogit.inference.likelihood.stand_in import quick_limits
from jaxlogit.names import listing

_PROFILE = "A profile interval, unlike method='wald',"


def profiled(fitted: Fitted) -> np.ndarray:
    """The coefficients whose default interval is the profile."""
    model, estimate = fitted.model, fitted.estimate
    is_bounded = np.asarray(np.isfinite(model.bounds).any(axis=1))
    has_profile = estimate.cov_kind == "model" or estimate.dispersion is not None
    return model.is_firth | is_bounded & (has_profile and not estimate.n_imputations)


def profiled_limits(
    fitted: Fitted, level: float, chosen: np.ndarray, is_default: bool
) -> np.ndarray:
    require_plain_likelihood(fitted, "profile interval")
    model, name = fitted.model, f"profile {float(level)!r}"
    name += ", adjusted" * (is_default and isinstance(fitted.estimate.satterthwaite, FewGroups))
    limits, is_known = np.full((len(chosen), 2), np.nan), np.zeros(len(chosen), bool)
    for key, kept in fitted.cache.items():  # for all the coefficients, or for a list of them
        if (parts := key.partition(" of "))[0] == name:
            some = json.loads(parts[2]) if parts[2] else slice(None)
            limits[some], is_known[some] = kept, True
    present = ~np.isnan(fitted.nan_if_aliased) & ~fitted.is_fixed
    if new := np.flatnonzero(chosen & present & ~is_known).tolist():
        fitted.dataset(_PROFILE)
        rows = model.functionals[new]
        found = quick_limits(fitted, rows, _cutoffs(fitted, rows, level, is_default))
        limits[new] = np.clip(found, *model.bounds[new].T[..., None])
        fitted.cache[name if len(new) == len(chosen) else f"{name} of {new}"] = limits[new]
    if (failed := chosen & present & np.isnan(limits).any(axis=1)).any():
        _warn_of_failure(listing(list(map(str, model.index[failed]))))
    return limits[chosen]


def is_profiled(fitted: Fitted, rows: np.ndarray, method: str | None) -> bool:
    """By default, a contrast's interval agrees with that of the coefficients that it reads."""
    if method is not None or fitted.model.is_firth:
        return method != "wald"
    reads_profiled = rows[:, fitted.model.is_reported] @ profiled(fitted)
    return bool(_is_single(rows).all() and reads_profiled.all())


def profile_contrasts(
    fitted: Fitted, rows: np.ndarray, level: float, is_default: bool
) -> dict[str, np.ndarray]:
    require_plain_likelihood(fitted, "profile interval")
    fitted.dataset(_PROFILE)
    model = fitted.model
    p, is_bounded = np.full(len(rows), np.nan), rows[:, model.layout.bounded].any(axis=1)
    if (is_bounded & ~_is_single(rows)).any() or rows[:, model.is_fixed].any():
        raise DataError("A fixed or bounded parameter cannot be in a profiled sum. Use 'wald'.")
    limits = quick_limits(fitted, rows, _cutoffs(fitted, rows, level, is_default))
    if np.isnan(limits).any():
        _warn_of_failure("a contrast")
    if (tested := ~is_bounded & rows.any(axis=1)).any():
        p[tested] = single_tests(fitted, rows[tested])
    return {"lower": limits[:, 0], "upper": limits[:, 1], "p": p}


def _warn_of_failure(what: str) -> None:
    warn(
        f"The profile likelihood of {what} cannot be followed to its limit, which is NaN. "
        "Use the bootstrap for it."
    )


def _cutoffs(fitted: Fitted, rows: np.ndarray, level: float, is_default: bool) -> np.ndarray:
    """Those of χ². By default, a random effect's deviation allows for the number of groups."""
    cutoffs, source = np.full((len(rows), 2), ndtri((1 + level) / 2)), fitted.estimate.satterthwaite
    if is_default and isinstance(source, FewGroups):
        is_deviation = fitted.model.bounds[:, 0] == 0
        profiles, deviations = np.nonzero(rows[:, is_deviation])
        cutoffs[profiles] = source.cutoffs(level, int(is_deviation.sum()))[deviations]
    if isinstance(source, Dispersion):
        cutoffs[:] = source.cutoffs(rows, level)
    return cutoffs


def _is_single(rows: np.ndarray) -> np.ndarray:
    return (np.count_nonzero(rows, axis=1) == 1) & (rows.sum(axis=1) == 1)
