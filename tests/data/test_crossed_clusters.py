"""Crossed clusters mean the same whether they are named or given as values."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxlogit as jl

RNG, ROWS = np.random.default_rng(0), np.arange(120)
DATA = pd.DataFrame(
    {"y": RNG.integers(0, 2, 120), "x": RNG.normal(size=120), "a": ROWS // 10, "b": ROWS % 10},
    index=ROWS + 7,
)
FORMS = {
    "series": [DATA.a, DATA.b],
    "lists": (DATA.a.astype(str).tolist(), DATA.b.tolist()),
    "frame": DATA[["a", "b"]],
    "polars": pl.from_pandas(DATA[["a", "b"]]),
    "matrix": DATA[["a", "b"]].to_numpy(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", [{}, {"subset": DATA.x > -1}, {"strata": DATA.a % 2}])
def test_values_give_the_errors_of_names(form, options):
    named = jl.fit("y ~ x", DATA, cluster=["a", "b"], **options).se
    for model in (("y ~ x", DATA), (DATA.x.to_numpy(), DATA.y)):
        assert_allclose(jl.fit(*model, cluster=FORMS[form], **options).se, named)


def test_names_and_values_mix_and_lose_their_incomplete_rows():
    gaps = DATA.assign(x=DATA.x.mask(ROWS % 7 == 0))
    with pytest.warns(jl.DataWarning, match="Dropped 18"):
        fit = jl.fit("y ~ x", gaps, cluster=["a", DATA.b])
    assert_allclose(fit.se, jl.fit("y ~ x", gaps.dropna(), cluster=["a", "b"]).se)
    with pytest.raises(jl.DataError, match="cross each other"):
        fit.bootstrap(5, cluster=FORMS["frame"])
    nested = fit.bootstrap(5, cluster=[DATA.a, DATA.a // 2])
    assert_allclose(nested.coef, fit.bootstrap(5, cluster=DATA.a // 2).coef)


@pytest.mark.parametrize(
    ("second", "cause"), [(ROWS[1:], "lengths differ"), (DATA.b[::-1], "index of cluster")]
)
def test_values_must_match_the_rows(second, cause):
    with pytest.raises(jl.DataError, match=cause):
        jl.fit("y ~ x", DATA, cluster=[DATA.a, second])
