"""The hard cases of the test suite, given to each library at its defaults and with no penalty.

A finite case is right when every coefficient is within 0.1% or a hundredth of a standard error. A
separated case is right when the library raises or warns of separation by name. A case with
redundant columns is right when the deviance is, and the library marks the redundancy or warns of
it. An error or any warning makes a wrong answer "flagged", not silent.
"""

import json
import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from sklearn.linear_model import LogisticRegression

import jaxlogit as jl
from benchmarks.problems import with_ones

FOLDER = Path(__file__).parents[1] / "tests" / "hard_cases"
PER_ROW = {"weights": "freq_weights", "trials": "trials", "offset": "offset"}


def parts(table):
    """X, y, weights and offset, with binomial counts as two weighted rows."""
    if "trials" in table:
        successes, failures = table.y, table.trials - table.y
        table = pd.concat(
            [table.assign(y=1, weights=successes), table.assign(y=0, weights=failures)]
        )
    X = table.drop(columns=["y", *PER_ROW], errors="ignore").to_numpy(float)
    per_row = (
        table[name].to_numpy(float) if name in table else None for name in ("weights", "offset")
    )
    return X, table.y.to_numpy(), *per_row


def is_multiclass(table):
    return not pd.api.types.is_numeric_dtype(table.y)


def by_jaxlogit(table):
    keywords = {keyword: column for column, keyword in PER_ROW.items() if column in table}
    loss = "softmax" if is_multiclass(table) else "logistic"
    return jl.fit("y ~ .", table, loss=loss, **keywords).coef.to_numpy()


def by_statsmodels(table):
    X, y, weights, offset = parts(table)
    if is_multiclass(table):
        return sm.MNLogit(pd.factorize(y, sort=True)[0], with_ones(X)).fit(disp=False).params
    return (
        sm.GLM(y, with_ones(X), sm.families.Binomial(), offset, freq_weights=weights).fit().params
    )


def by_sklearn(table):
    X, y, weights, offset = parts(table)
    if offset is not None:
        return None
    model = LogisticRegression(C=np.inf).fit(X, y, weights)
    coef = np.vstack([model.intercept_, model.coef_.T])
    return coef[:, 1:] - coef[:, :1] if is_multiclass(table) else coef[:, 0]


def by_glum(table):
    if is_multiclass(table):
        return None
    X, y, weights, offset = parts(table)
    model = GeneralizedLinearRegressor(family="binomial", alpha=0).fit(X, y, weights, offset)
    return np.append(model.intercept_, model.coef_)


def judge(library, table, expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            coef, said = library(table), []
        except Exception as error:
            coef, said = np.nan, [f"{type(error).__name__} {error}"]
    if coef is None:
        return "not supported"
    about_the_fit = (
        w for w in caught if not issubclass(w.category, DeprecationWarning | FutureWarning)
    )
    said += [
        f"{w.category.__name__} {w.message}"
        for w in about_the_fit
        if "penalty=None" not in str(w.message)
    ]
    if expected["outcome"] == "separated":
        right = any("separat" in text.lower() for text in said)
    elif expected["outcome"] == "aliased":
        named = any(re.search("redundant|singular|rank|collinear", text, re.I) for text in said)
        right = (
            named and np.ndim(coef) == 1 and np.isclose(deviance(table, coef), expected["deviance"])
        )
    else:
        shaped = pd.DataFrame if is_multiclass(table) else pd.Series
        truth, se = (shaped(expected[name]).to_numpy() for name in ("coef", "se"))
        right = np.all(np.abs(coef - truth) <= np.maximum(1e-3 * np.abs(truth), 1e-2 * se))
    return "right" if right else "wrong, flagged" if said else "silently wrong"


def deviance(table, coef):
    X, y, _, _ = parts(table)
    return 2 * np.logaddexp(0, (1 - 2 * y) * (with_ones(X) @ np.nan_to_num(coef))).sum()


def tally(library):
    cases = json.loads((FOLDER / "expected.json").read_text())
    verdicts = {
        name: judge(library, pd.read_csv(FOLDER / f"{name}.csv"), e) for name, e in cases.items()
    }
    counts = Counter(verdicts.values())
    silent = [
        name.rsplit("_", 1)[0] for name, verdict in verdicts.items() if verdict == "silently wrong"
    ]
    kinds = ("right", "wrong, flagged", "silently wrong", "not supported")
    return {kind: counts[kind] for kind in kinds} | {"the silent ones": ", ".join(silent)}


CASES = {
    "jaxlogit": lambda: tally(by_jaxlogit),
    "statsmodels": lambda: tally(by_statsmodels),
    "scikit-learn": lambda: tally(by_sklearn),
    "glum": lambda: tally(by_glum),
}
