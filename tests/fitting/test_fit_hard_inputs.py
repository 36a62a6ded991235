"""Each hard kind of input, on each route that a fit can take, and the invariances of theory."""

import numpy as np
import pandas as pd
import pytest
from fitting.hard_inputs import FINITE, SEPARATED, exact, ordinary, sloping_offset, year_cubic
from scipy import sparse
from sklearn.datasets import load_iris
from support import simulate, textbook_newton

import jaxlogit as jl

LOSSES = ["logistic", "probit", "cloglog"]
COPIES = 1100  # enough for the rows to stay on the host, and for a sample to be fitted first


def routes(X, y, per_row, loss):
    yield 1, X, y, per_row
    if loss == "logistic":
        yield 1, sparse.csr_array(X), y, per_row
        repeated = {role: np.repeat(values, COPIES) for role, values in per_row.items()}
        yield COPIES, np.repeat(X, COPIES, axis=0), np.repeat(y, COPIES), repeated


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", FINITE)
def test_finite_estimates_are_right(kind, loss):
    X, y, per_row = kind(np.random.default_rng(LOSSES.index(loss)))
    coef, se = exact(X, y, jl.fit(X, y, loss=loss, **per_row).coef, loss, **per_row)
    for copies, *data, options in routes(X, y, per_row, loss):
        fit = jl.fit(*data, loss=loss, **options)
        np.testing.assert_allclose(fit.coef, coef, rtol=1e-6)
        np.testing.assert_allclose(fit.se * np.sqrt(copies), se, rtol=1e-6)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", SEPARATED)
def test_separation_is_found_and_named(kind, loss):
    X, y, per_row, terms = kind(np.random.default_rng(LOSSES.index(loss)))
    for _, *data, options in routes(X, y, per_row, loss):
        with pytest.raises(jl.SeparationError) as error:
            jl.fit(*data, loss=loss, **options)
        assert error.value.terms == terms


def test_an_offset_is_a_fixed_coefficient():
    X, y, _ = sloping_offset(np.random.default_rng(0))
    free = jl.fit(X, y, loss="cloglog").coef
    shifted = jl.fit(X, y, loss="cloglog", offset=500 + 3000 * X[:, 0]).coef
    np.testing.assert_allclose(shifted + np.array([500, 3000, 0, 0]), free, rtol=1e-7)


def test_separation_in_softmax():
    X, y = load_iris(return_X_y=True)
    with pytest.raises(jl.SeparationError) as error:
        jl.fit(X, y, loss="softmax", reference=1)
    assert error.value.terms == [f"0:{name}" for name in ["Intercept", "x0", "x1", "x2", "x3"]]


@pytest.mark.parametrize("penalty", [jl.L1, jl.L2])
def test_only_unpenalised_columns_can_separate(penalty):
    X, y, _ = ordinary(np.random.default_rng(0))
    X[:, 1] = y * (np.arange(len(y)) < 20)
    with pytest.raises(jl.SeparationError) as error:
        jl.fit(X, y, penalty=penalty([0.1, 0, 0.1]))
    assert error.value.terms == ["x1"]
    assert 0 < jl.fit(X, y, penalty=penalty([0, 0.01, 0])).coef["x1"] < 10


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "redundant",
    [
        lambda a, b: 0 * a,
        lambda a, b: 0 * a + 0.1,
        lambda a, b: a,
        lambda a, b: 1 - b,
        lambda a, b: 0.1 * a - 1e3 * b / 3 + 7,
    ],
    ids=["zero", "constant", "duplicate", "dummy trap", "combination"],
)
@pytest.mark.parametrize("origin", [0, 1.7e9])
def test_the_later_redundant_column_is_nan(redundant, storage, origin):
    X, y = simulate(200, 2)
    a, b = np.round(1000 * X[:, 0]), (X[:, 1] > 0) * 1.0
    with pytest.warns(UserWarning, match=r"Redundant.*x2"):
        fit = jl.fit(storage(np.c_[a + origin, b, redundant(a + origin, b)]), y)
    coef, se = textbook_newton(np.c_[a, b], y)
    np.testing.assert_allclose(fit.coef, [coef[0] - origin * coef[1], *coef[1:], np.nan], rtol=1e-8)
    np.testing.assert_allclose(fit.se.iloc[1:], [*se[1:], np.nan], rtol=1e-7)


def test_an_empty_interaction_cell_is_nan():
    cells = pd.DataFrame({"a": [*"ppq"], "b": [*"uvu"], "ill": [1, 2, 3], "n": 4})
    with pytest.warns(UserWarning, match=r"a\[T.q\]:b\[T.v\]"):
        fit = jl.fit("ill ~ a * b", cells, trials="n")
    np.testing.assert_allclose(fit.coef, np.log([1 / 3, 9, 3, np.nan]), rtol=1e-9)


def test_firth_on_raw_powers_equals_firth_on_centred_ones():
    X, y, _ = year_cubic(np.random.default_rng(0))
    centred = (X[:, :1] - 2010) ** [1, 2, 3]
    raw, tame = (jl.fit(A, y, penalty=jl.Firth()) for A in (X, centred))
    assert raw.coef["x2"] == pytest.approx(tame.coef["x2"], rel=1e-6)
    assert raw.se["x2"] == pytest.approx(tame.se["x2"], rel=1e-6)


@pytest.mark.parametrize("loss", ["logistic", "probit"])
@pytest.mark.parametrize("seed", range(5))
def test_invariances(seed, loss):
    rng, (X, y) = np.random.default_rng(seed), simulate(80, 3, seed)
    fit = jl.fit(X, y, loss=loss)
    coef, se = fit.coef.to_numpy(), fit.se.to_numpy()

    def check(other, coef, se):
        np.testing.assert_allclose(other.coef, coef, rtol=1e-7)
        np.testing.assert_allclose(other.se.iloc[1:], se[1:], rtol=1e-7)

    shift, factor = 1e5 * rng.normal(size=3), np.r_[1, 10 ** rng.uniform(-9, 9, 3)]
    order, counts = rng.permutation(80), rng.integers(4, size=80)
    check(jl.fit(X + shift, y, loss=loss), np.r_[coef[0] - shift @ coef[1:], coef[1:]], se)
    check(jl.fit(X * factor[1:], y, loss=loss), coef / factor, se / factor)
    check(jl.fit(X[order], y[order], loss=loss), coef, se)
    check(jl.fit(X, y, loss=loss, event=0), -coef, se)
    for cov in ("model", "HC3"):
        repeated = jl.fit(np.repeat(X, counts, axis=0), np.repeat(y, counts), loss=loss, cov=cov)
        weighted = jl.fit(X, y, loss=loss, cov=cov, freq_weights=counts)
        check(weighted, repeated.coef, repeated.se.to_numpy())
        assert weighted.bic == pytest.approx(repeated.bic, rel=1e-10)


@pytest.mark.parametrize("kind", [ordinary, year_cubic])
def test_softmax_of_two_classes_is_logistic(kind):
    X, y, _ = kind(np.random.default_rng(0))
    two, binary = jl.fit(X, y, loss="softmax"), jl.fit(X, y)
    np.testing.assert_allclose(two.coef.squeeze(), binary.coef, rtol=1e-7)
    np.testing.assert_allclose(two.se.squeeze(), binary.se, rtol=1e-7)


@pytest.mark.parametrize("penalty", [None, jl.L1(0.02, standardize=True)])
def test_the_reference_class_changes_no_probability(penalty):
    X, y = simulate(150, 3)
    y[X[:, 0] + np.sin(np.arange(150)) > 0.8] = 2
    first, other = (jl.fit(X, y, loss="softmax", penalty=penalty, reference=k) for k in (0, 2))
    np.testing.assert_allclose(first.predict_proba(X), other.predict_proba(X), rtol=1e-8)
