"""Joint tests of terms and of contrasts, under the fit's own covariance."""

from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api.contrasts import as_estimand
from jaxlogit.api.fitted import Fitted
from jaxlogit.api.likelihood_tests import term_hypotheses
from jaxlogit.inference import wald


def term_tests(fitted: Fitted) -> pd.DataFrame:
    hypotheses = term_hypotheses(fitted)
    tests = [_test(fitted, rows @ fitted.estimate.coef, rows) for rows in hypotheses.values()]
    return pd.DataFrame(tests, pd.Index(list(hypotheses)), _columns(fitted))


def joint_test(fitted: Fitted, what: Any) -> pd.Series:
    if isinstance(what, str | list | tuple):
        parts = [what] if isinstance(what, str) else what
        what = dict(enumerate(each for part in parts for each in _combinations(fitted, part)))
    values, slopes = as_estimand(fitted, what)[0].linearised(fitted.estimate.coef)
    return pd.Series(_test(fitted, values, slopes), _columns(fitted), float)


def _combinations(fitted: Fitted, part: Any) -> list[Any]:
    """A term's name stands for each of its coefficients."""
    model = fitted.model
    if not isinstance(part, str):
        return [part]
    if part not in model.design.terms:
        return [{part: 1}]
    chosen = model.by_reported(np.isin(np.arange(model.width), model.design.terms[part]))
    return [{model.labels[j]: 1} for j in np.flatnonzero(chosen)]


def _test(fitted: Fitted, values: np.ndarray, slopes: np.ndarray) -> tuple:
    return wald.joint_test(fitted.estimate, fitted.root, values, slopes)[: len(_columns(fitted))]


def _columns(fitted: Fitted) -> pd.Index:
    return pd.Index(wald.JointTest._fields[: 3 + (fitted.estimate.satterthwaite is not None)])
