"""How much better a fit is than the null model, which has none of its slopes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from jaxlogit.errors import DataError
from jaxlogit.inference import wald
from jaxlogit.inference.bias import for_inference
from jaxlogit.inference.checks import A_CHECK
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.likelihood import deviance
from jaxlogit.inference.likelihood.ratio_tests import linear_tests
from jaxlogit.inference.likelihood.restricted import restricted_fits
from jaxlogit.inference.likelihood.skovgaard import needs_adjusting
from jaxlogit.inference.sandwich_floor import with_floor
from jaxlogit.inference.smooths import tested_wiggles


class Figure(NamedTuple):
    value: float
    df: float = np.nan
    p: float = np.nan


def has_ratio_tests(fitted: Fitted) -> bool:
    """Whether the rise in deviance can test its slopes. If not, Wald's test does."""
    structure = fitted.model.family.structure
    if structure.parameters or structure.bounds:
        return False  # without the slopes, a parameter such as a ceiling may have no meaning
    if fitted.model.prior is not None:
        return False
    try:
        deviance.require_ratio_tests(fitted)
    except DataError:
        return False
    return True


def has_plain_ratio_tests(fitted: Fitted) -> bool:
    """Whether a rise in deviance follows its χ² as it stands, with no correction."""
    is_plain = fitted.model.is_loss_alone and fitted.estimate.satterthwaite is None
    return is_plain and has_ratio_tests(fitted) and not needs_adjusting(fitted)


def ratio_test(chi2: float, df: int) -> Figure:
    chi2 = max(float(chi2), 0)
    return Figure(chi2, df, chdtrc(df, chi2))


def columns_test(
    fitted: Fitted, columns: np.ndarray, by_ratio: bool, floored_by: Sequence[Fitted] = ()
) -> Figure:
    """That the coefficients of the marked columns are all zero.

    `floored_by` are the fits whose rows put a floor under a robust variance, if it needs one.
    """
    rows = _hypothesis(fitted, columns)
    if by_ratio:
        return Figure(*linear_tests(fitted, {"": rows}).loc["", ["chi2", "df", "p"]])
    if fitted.estimate.root is None:
        raise DataError("A penalised fit has no valid tests.")
    if rows[:, fitted.on_bound].any():
        raise DataError("A slope is on its bound, and so has no error.")
    tested = for_inference(fitted)
    found = wald.joint_test(tested.estimate, tested.root, rows @ tested.estimate.coef, rows)
    if np.isnan(found.p):
        raise DataError("Too few clusters or rows inform so many coefficients.")
    if floored_by:
        found = with_floor(found, floored_by, rows)
    return Figure(found.statistic, found.df, found.p)


def overall_test(fitted: Fitted) -> Figure:
    slopes = _slopes(fitted)
    if has_plain_ratio_tests(fitted):  # then it seldom needs a refit
        return ratio_test(_gain(fitted), len(_hypothesis(fitted, slopes)))
    return columns_test(fitted, slopes, has_ratio_tests(fitted))


def mcfadden(fitted: Fitted) -> Figure:
    """The share of the null model's log-likelihood that the slopes remove."""
    gain, null = _gain_and_null(fitted)
    return Figure(gain / null)


def nagelkerke(fitted: Fitted) -> Figure:
    """Cox and Snell's R², as a share of the most that it can be."""
    if fitted.model.family.structure.within:
        raise DataError("It takes the rows as independent, and these come in groups.")
    gain, null = _gain_and_null(fitted)
    n = fitted.estimate.total
    return Figure(np.expm1(-gain / n) / np.expm1(-null / n))


def has_baseline(fitted: Fitted) -> bool:
    """Whether an intercept is fitted or, as in matched sets, conditioned away."""
    return fitted.model.intercept or fitted.model.family.predicts_by_group


def _gain_and_null(fitted: Fitted) -> tuple[float, float]:
    """The fall in deviance, and −2 times the null model's log-likelihood.

    That is of single trials, so R² is the same however they are grouped into rows.
    """
    family = fitted.model.family
    if not (family.is_likelihood or (family.constants and fitted.is_likelihood)):
        raise DataError(
            "This fit's errors do not rest on a likelihood of events, classes or counts."
        )
    if family.structure.effects or family.structure.parameters or family.structure.bounds:
        raise DataError("With random effects, parameters or bounds there is no one null model.")
    if not has_baseline(fitted):
        raise DataError("Without an intercept, the null model is so poor that it would flatter.")
    gain, loss = _gain(fitted), fitted.estimate.mean_loss * fitted.estimate.total
    return gain, gain + 2 * (-deviance.loglik(fitted) if family.constants else loss)


def _gain(fitted: Fitted) -> float:
    model, rows = fitted.model, _hypothesis(fitted, _slopes(fitted))
    if model.family.has_null_model(model.has_offset):
        return deviance.null_deviance(fitted) - deviance.deviance(fitted)
    if not model.is_loss_alone:
        raise DataError("With a penalty, a prior or a smooth, this model has no null deviance.")

    def by_refit() -> float:
        (rise,), _ = restricted_fits(fitted.solution(A_CHECK), [rows])
        if np.isnan(rise):
            raise DataError("The null model did not converge.")
        return float(rise)

    return fitted.cached("rise to the null model", by_refit)


def _slopes(fitted: Fitted) -> np.ndarray:
    columns = np.arange(fitted.model.width)
    return (columns >= fitted.model.intercept) & (columns < fitted.model.family.n_main)


def _hypothesis(fitted: Fitted, columns: np.ndarray) -> np.ndarray:
    """A contrast for each estimated coefficient of those columns. A smooth has fewer."""
    model = fitted.model
    is_plain = columns & ~fitted.estimate.aliased & ~model.wiggly_columns
    wiggles = [
        model.on_each_predictor(tested_wiggles(model, smooth.term))
        for smooth in model.smooths
        if columns[smooth.wiggles].all()
    ]
    rows = np.vstack([model.functionals[model.by_reported(is_plain) & ~fitted.is_fixed], *wiggles])
    if not len(rows):
        raise DataError("The model has no slope to test.")
    return rows
