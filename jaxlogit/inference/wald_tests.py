"""Joint tests of terms and of contrasts, under the fit's own covariance."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.inference import splines, wald
from jaxlogit.inference.bias import REDUCED, for_inference
from jaxlogit.inference.effects.contrasts import as_estimand
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.likelihood.deviance import require_ratio_tests
from jaxlogit.inference.likelihood.ratio_tests import allows_zero, linear_tests, term_hypotheses
from jaxlogit.inference.sandwich_floor import lacks_floor, with_floor
from jaxlogit.inference.smooths import tested_wiggles
from jaxlogit.names import listing
from jaxlogit.runtime.precision import in_float64


def term_tests(fitted: Fitted, method: str | None) -> pd.DataFrame:
    hypotheses, fitted = term_hypotheses(fitted), _tested(fitted, method)

    def test(rows: np.ndarray) -> tuple:
        if rows[:, fitted.on_bound].any() or not allows_zero(fitted, rows):
            return (np.nan, len(rows), np.nan, np.nan)[: len(_columns(fitted))]
        return _test(fitted, rows @ fitted.estimate.coef, rows)

    tests = [test(rows) for rows in hypotheses.values()]
    return pd.DataFrame(tests, pd.Index(list(hypotheses)), _columns(fitted))


@in_float64
def joint_tests_of(
    fitted: Fitted,
    terms: list[str],
    method: str | None = None,
    joined: Mapping[str, list[str]] | None = None,
) -> pd.DataFrame:
    """As `term_tests`, for these terms. A penalised fit has none.

    `joined` lists the terms behind any name that stands for several.
    """
    terms = terms if fitted.estimate.root is not None else []
    is_plain = method is not None and (fitted.estimate.may_be_biased or REDUCED in fitted.cache)
    method, prefix = ("wald", "plain ") if is_plain else (None, "")

    def find(term: str) -> np.ndarray:
        members = (joined or {}).get(term, [term])
        if not any(_combinations(fitted, member) for member in members):
            return np.full(len(_columns(fitted)), np.nan)
        return joint_test(fitted, members, method).to_numpy()

    # They are kept, since a saved model may have too little to find their df again.
    tests = [fitted.cached(f"{prefix}joint test of {term}", partial(find, term)) for term in terms]
    return pd.DataFrame(tests, pd.Index(terms, name="term"), _columns(fitted), copy=True)


@in_float64
def nonlinearity_p(fitted: Fitted, term: str, method: str | None = None) -> float:
    """The test that a spline or a polynomial is a straight line. NaN for any other term."""
    model, bends = fitted.model, splines.bends(fitted.model).get(term)
    if bends is None or fitted.estimate.root is None or lacks_floor(fitted):
        return np.nan
    if bends[:, fitted.estimate.aliased | model.fixed_columns].any():
        return np.nan
    is_plain = method is not None and (fitted.estimate.may_be_biased or REDUCED in fitted.cache)

    def find() -> float:
        rows, tested = model.on_each_predictor(bends), _tested(fitted, method and "wald")
        is_pool_of_firth = fitted.estimate.n_imputations and model.penalty_note is not None
        if model.is_firth or is_pool_of_firth:
            return _penalised_ratio_p(fitted, rows)
        test = wald.joint_test(tested.estimate, tested.root, rows @ tested.estimate.coef, rows)
        return float(with_floor(test, [fitted], rows).p)

    return fitted.cached(f"{'plain ' * is_plain}non-linearity of {term}", find)


def _penalised_ratio_p(fitted: Fitted, rows: np.ndarray) -> float:
    """Wald's test would find the bend that Firth's penalty makes where risks are near 0 or 1."""
    try:
        require_ratio_tests(fitted)
        return float(linear_tests(fitted, {"": rows})["p"].item())
    except DataError:  # as with robust errors, or without the rows
        return np.nan


def joint_test(fitted: Fitted, what: Any, method: str | None) -> pd.Series:
    own, fitted = fitted, _tested(fitted, method)
    if isinstance(what, str | list | tuple):
        parts = [what] if isinstance(what, str) else what
        what = dict(enumerate(each for part in parts for each in _combinations(fitted, part)))
        if parts and not what:
            raise DataError(f"Every column of {listing(parts)} is redundant, so there is no test.")
    values, slopes = as_estimand(fitted, what)[0].linearised(fitted.estimate.coef)
    test = wald.joint_test(fitted.estimate, fitted.root, values, slopes)
    if method is None and _is_of_straightness(fitted, values, slopes):
        test = with_floor(test, [own], slopes)
    return pd.Series(test[: len(_columns(fitted))], _columns(fitted), float)


def _is_of_straightness(fitted: Fitted, values: np.ndarray, slopes: np.ndarray) -> bool:
    """Whether a hypothesis is that of `nonlinearity_p`, spelled out by a user."""
    model, rank = fitted.model, np.linalg.matrix_rank
    if not (np.isfinite(slopes).all() and np.allclose(values, slopes @ fitted.estimate.coef)):
        return False
    every = map(model.on_each_predictor, splines.bends(model).values())
    return any(len(rows) == len(slopes) == rank(np.vstack([rows, slopes])) for rows in every)


def _tested(fitted: Fitted, method: str | None) -> Fitted:
    if method not in (None, "wald"):
        raise DataError(f"method must be None or 'wald', not {method!r}. See lr_tests() too.")
    return for_inference(fitted) if method is None else fitted


def _combinations(fitted: Fitted, part: Any) -> list[Any]:
    """A term's name stands for each of its coefficients, which a redundant column lacks."""
    model = fitted.model
    if not isinstance(part, str):
        return [part]
    if part not in model.design.terms:
        return [{part: 1}]
    columns = np.isin(np.arange(model.width), model.design.terms[part])
    chosen = model.by_reported(columns & ~fitted.estimate.aliased & ~model.wiggly_columns)
    return [{model.labels[j]: 1} for j in np.flatnonzero(chosen)] + [
        {model.design.names[j]: row[j] for j in np.flatnonzero(row)}
        for row in tested_wiggles(model, part)
    ]


def _test(fitted: Fitted, values: np.ndarray, slopes: np.ndarray) -> tuple:
    return wald.joint_test(fitted.estimate, fitted.root, values, slopes)[: len(_columns(fitted))]


def _columns(fitted: Fitted) -> pd.Index:
    return pd.Index(wald.JointTest._fields[: 3 + (fitted.estimate.satterthwaite is not None)])
