"""Errors name their cause, and never advise another model."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxlogit as jl

BIRTHS = jl.datasets.birthwt()
ROWS = np.arange(32)
TUMOURS = pd.DataFrame({"stage": ROWS // 8 + 1, "arm": ["a", "b"] * 16, "size": ROWS * 7 % 11})
TUMOURS = TUMOURS.assign(
    y=(ROWS >= 8) & (ROWS % 3 == 0), n=2, grade=np.where(ROWS < 8, 0, ROWS % 3)
)


@pytest.mark.parametrize(
    ("formula", "options", "cause"),
    [
        ("y ~ C(stage) + size", {}, "stage 1 has 0 events in 8 rows. Fit with penalty"),
        ("y ~ C(stage) * arm", {"event": False}, "stage 1 has 8 events in 8 rows"),
        ("y ~ relevel(stage, 2)", {"trials": "n"}, "stage 1 has 0 events in 16 trials"),
        (
            "I(y & ((arm == 'a') | (stage > 2))) ~ I(stage > 2) * arm",
            {},
            "False with arm 'b' has 0",
        ),
        ("big ~ arm + size", {}, "size is 7 or more in every event, and 6 or less"),
        ("grade ~ C(stage)", {"loss": "softmax"}, "stage 1 has only 0 in 8 rows"),
        ("grade ~ C(stage)", {"loss": "ordinal"}, "stage 1 has only 0 in 8 rows"),
        ("y ~ C(stage) + (1 | size)", {}, "stage 1 has 0 events in 8 rows"),
    ],
)
def test_separation_names_a_simple_cause(formula, options, cause):
    with pytest.raises(jl.SeparationError, match=cause):
        jl.fit(formula, TUMOURS.assign(big=TUMOURS["size"] > 6), **options)


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
def test_separation_in_an_array(kind):
    with pytest.raises(jl.SeparationError, match="x1 1 has 0 events in 8 rows"):
        jl.fit(kind(np.column_stack([TUMOURS["size"], ROWS < 8])), TUMOURS["y"])


@pytest.mark.parametrize("function", [jl.fit, jl.fit_path, jl.fit_many, jl.odds_ratio_table])
def test_weights_names_the_two_kinds(function):
    with pytest.raises(jl.DataError, match=r"freq_weights=.*sampling_weights="):
        function("low ~ age", BIRTHS, weights="lwt")


def test_firth_by_name_adds_a_half_to_each_cell():
    fit = jl.fit("low ~ smoke", BIRTHS, penalty="firth")
    assert fit.coef["smoke"] == pytest.approx(np.log(30.5 * 86.5 / (44.5 * 29.5)))


@pytest.mark.parametrize(
    ("loss", "meant"),
    [("log", None), ("loglog", None), ("tobit", None), ("logit", "logistic"), ("probt", "probit")],
)
def test_a_suggested_loss_is_the_same_model(loss, meant):
    with pytest.raises(jl.DataError) as caught:
        jl.fit("low ~ age", BIRTHS, loss=loss)
    assert str(caught.value).partition("Did you mean ")[2] == (f"{meant!r}?" if meant else "")


def test_a_suggested_function_is_the_same_model():
    with pytest.raises(jl.DataError, match=r"no function 'lag'\. They"):
        jl.fit("low ~ lag(age)", BIRTHS)
