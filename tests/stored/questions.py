"""What each stored result is asked, when it is written and whenever it is opened.

The stored answers go by these names, so a question may be added but never changed.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd

import jaxlogit as jl

PARQUET = Path("rows.parquet")

# Answers that a file holds, or that are arithmetic on what it holds. `new` is a few rows.
READ = {
    "Fit": {
        "coef": lambda fit, new: fit.coef,
        "se": lambda fit, new: fit.se,
        "df": lambda fit, new: fit.df,
        "p values": lambda fit, new: fit.p_values,
        "cov": lambda fit, new: fit.cov.iloc[:3],
        "likelihood": lambda fit, new: [fit.loglik, fit.deviance, fit.aic, fit.bic],
        "null deviance": lambda fit, new: fit.null_deviance,
        "rows": lambda fit, new: [fit.n_rows, fit.n_dropped],
        "wald": lambda fit, new: fit.conf_int("wald"),
        "predictions": lambda fit, new: fit.predict_proba(new),
        "prediction intervals": lambda fit, new: fit.predict_interval(new),
        "population intervals": lambda fit, new: fit.predict_interval(new, population=True),
        "wald tests": lambda fit, new: fit.wald_tests(),
        "random effects": lambda fit, new: fit.random_effects,
    },
    "Bootstrap": {
        "coef": lambda resamples, new: resamples.coef,
        "status": lambda resamples, new: resamples.status,
        "estimate": lambda resamples, new: resamples.fit.coef,
        "percentile": lambda resamples, new: resamples.conf_int("percentile"),
    },
    "Path": {
        "coef": lambda path, new: path.coef,
        "scores": lambda path, new: path.scores,
        "alpha": lambda path, new: path.alpha,
        "predictions": lambda path, new: path.fit.predict_proba(new),
    },
    "Fits": {
        "coef": lambda fits, new: fits.coef,
        "status": lambda fits, new: fits.status,
        "wald": lambda fits, new: fits.conf_int("wald"),
    },
    "Resampled": {
        "values": lambda resampled, new: resampled.values,
        "bca": lambda resampled, new: resampled.conf_int(),
    },
    "Report": {"table": lambda report, new: report.table},
    "Risks": {
        "risks": lambda risks, new: risks.risks,
        "ratios": lambda risks, new: risks.ratios,
        "differences": lambda risks, new: risks.differences,
    },
    "Influence": {
        "table": lambda influence, new: influence.table,
        "leave one out": lambda influence, new: influence.leave_one_out,
    },
    "Evaluation": {
        "table": lambda scores, new: scores.table,
        "roc": lambda scores, new: scores.roc(),
    },
    "DerivativeReport": {"table": lambda report, new: report.table},
    "LogisticRegression": {
        "coef": lambda model, new: model.coef_,
        "predictions": lambda model, new: model.predict_proba(new),
    },
}
READ["Pooled"] = READ["Fit"] | {"missing": lambda pooled, new: pooled.missing_information}

# Answers that need the rows again, or a new fit.
SOLVED = {
    "Fit": {
        "fitted": lambda fit, new: fit.predict_proba()[:20],
        "refits": lambda fit, new: fit.bootstrap(4).coef,
        "lr tests": lambda fit, new: fit.lr_tests()["chi2"],
        "profile": lambda fit, new: fit.conf_int("profile", 0.9, terms=["x"]),
        "default intervals": lambda fit, new: fit.conf_int(),
        "risks": lambda fit, new: fit.risks("arm").risks,
        "influence": lambda fit, new: fit.influence().effects[:5],
    },
    "Pooled": {"risks": lambda pooled, new: pooled.risks("arm").risks},
    "Bootstrap": {
        "bca": lambda resamples, new: resamples.conf_int("bca"),
        "risks": lambda resamples, new: resamples.risks("arm", method="percentile").risks,
    },
    "Path": {"refits": lambda path, new: path.fit.bootstrap(4).coef},
    "LogisticRegression": {
        "refit": lambda model, new: model.fit(new, np.arange(len(new)) % 2).predict_proba(new)
    },
    "ParquetFiles": {"fit": lambda files, new: jl.fit("y ~ x + u", files).coef},
    "option": {"fit": lambda option, new: jl.fit("yl ~ x + u", new, **option).coef},
}

# What a JSON model gives, if it was asked for before saving.
KEPT = {
    "profile": lambda fit, new: fit.conf_int("profile"),
    "profile of x": lambda fit, new: fit.conf_int("profile", terms=["x"]),
    "default intervals": lambda fit, new: fit.conf_int(),
}


def numbers(answer):
    if isinstance(answer, pd.DataFrame):
        answer = answer.select_dtypes(["number", "bool"])
    return np.array(answer, float)


def labels(answer):
    axes = answer.axes if isinstance(answer, pd.Series | pd.DataFrame) else []
    return [[str(label) for label in axis] for axis in axes]


def new_rows(entry):
    return pd.DataFrame(entry["new"]) if isinstance(entry["new"], dict) else entry["new"]


def lay_out(parquet):
    """Write the streamed fits' file. They know it by its size and its time."""
    PARQUET.write_bytes(parquet)
    os.utime(PARQUET, (1_700_000_000, 1_700_000_000))
