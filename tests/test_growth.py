"""Memory follows the job, and long work shows that it goes on."""

import io
import sys
import threading
import tracemalloc

import jax
import likelihoods
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import brentq
from scipy.special import gammaln, softmax

import jaxlogit as jl
from jaxlogit.runtime import progress

# For each stratum: unexposed controls, unexposed cases, exposed controls and exposed cases.
CELLS = np.array([[3, 1, 2, 2], [4, 1, 3, 2]])


def conditional_fit(cells, **options):
    table = pd.DataFrame({"s": np.arange(cells.size) // 4, "n": cells.ravel()})
    table = table.assign(x=table.index // 2 % 2, y=table.index % 2)
    options = {"loss": "conditional"} | options
    return jl.fit("y ~ x", table, within="s", freq_weights="n", **options)


def hypergeometric_fit(cells):
    """The conditional log odds ratio and its error, by summing over every table."""

    def excess_and_variance(slope):
        found = np.zeros(2)
        for a, b, c, d in cells:
            moved = np.arange(-min(a, d), min(b, c) + 1)
            ways = sum(gammaln(n + 1) for n in (a + moved, b - moved, c - moved, d + moved))
            chances = softmax(slope * moved - ways)
            mean = chances @ moved
            found += mean, chances @ (moved - mean) ** 2
        return found

    slope = brentq(lambda slope: excess_and_variance(slope)[0], -9, 9, xtol=1e-13)
    return slope, excess_and_variance(slope)[1] ** -0.5


@pytest.mark.parametrize(
    "cells",
    [
        CELLS * 3000,
        CELLS * 7,
        np.array([[90_000, 2, 400, 3], [5, 700, 1, 900]]),
        np.array([[90_000, 1, 400, 0], [70_000, 0, 300, 1]]),
        pytest.param(np.vstack([CELLS, CELLS * 50]), marks=pytest.mark.slow),
    ],
    ids=["large", "medium", "lopsided", "one case", "listed and counted"],
)
def test_a_stratified_table_has_the_exact_conditional_estimate(cells):
    fit = conditional_fit(cells)
    assert [fit.coef["x"], fit.se["x"]] == pytest.approx(hypergeometric_fit(cells), rel=1e-7)


def test_a_huge_table_has_the_unconditional_estimate():
    fit = conditional_fit(CELLS[:1] * 10**12)
    error = np.sum(1e-12 / CELLS[0]) ** 0.5
    assert [fit.coef["x"], fit.se["x"]] == pytest.approx([np.log(3), error], rel=1e-6, abs=0)


@pytest.mark.slow
def test_large_sets_of_single_rows_have_the_exact_conditional_estimate():
    people = np.repeat(np.arange(8), 150 * CELLS.ravel())
    fit = jl.fit((people // 2 % 2)[:, None], people % 2, loss="conditional", within=people // 4)
    assert [*fit.coef, *fit.se] == pytest.approx(hypergeometric_fit(150 * CELLS), rel=1e-7)


def test_a_group_loss_refuses_weights_that_it_cannot_list():
    with pytest.raises(jl.DataError, match="argument named trials"):
        conditional_fit(CELLS * 10**12, loss=lambda z, y: jax.vmap(jl.losses.logistic)(z, y).sum())


@pytest.mark.slow
def test_its_advice_to_take_trials_works():
    table = pd.DataFrame({"s": 0, "x": [0, 1], "k": [1e8, 2e8], "n": 4e8})

    def loss(z, y, trials):
        return jax.vmap(likelihoods.binomial)(z, y, trials).sum()

    fit = jl.fit("k ~ x", table, loss=loss, within="s", trials="n", cov="model")
    assert fit.coef["x"] == pytest.approx(np.log(3))


@pytest.mark.parametrize("cov", ["model", "HC0"])
def test_a_softmax_of_many_classes_holds_no_matrix_for_each_row(cov):
    """With one binary column the model is saturated, so its estimates are the table's own."""
    counts = np.random.default_rng(0).integers(10, 40, (2, 60))
    x, y = np.divmod(np.repeat(np.arange(120), counts.ravel()), 60)
    tracemalloc.start()
    fit = jl.fit(x[:, None], y, loss="softmax", cov=cov)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(y) * 60**2 / 2
    log_odds, variances = (
        np.log(counts[:, 1:] / counts[:, :1]),
        1 / counts[:, 1:] + 1 / counts[:, :1],
    )
    np.testing.assert_allclose(fit.coef.iloc[1], log_odds[1] - log_odds[0], atol=1e-8)
    np.testing.assert_allclose(fit.se.iloc[1], variances.sum(axis=0) ** 0.5, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"cov": "CR2"}, {"penalty": jl.L2(0.01)}, {"penalty": jl.L1(0.003)}], ids=str
)
def test_the_closed_form_curvature_is_that_of_autodiff(options, monkeypatch):
    X, y = (
        np.random.default_rng(0).normal(size=(700, 20 if "penalty" in options else 2)),
        np.arange(700) % 14,
    )
    found = jl.fit(X, y, loss="softmax", **options)
    monkeypatch.setattr("jaxlogit.core.curvature.MOST_HELD_WHOLE", 100)
    expected = jl.fit(X, y, loss="softmax", **options)
    np.testing.assert_allclose(found.coef, expected.coef, atol=1e-6)
    if "cov" in options:
        np.testing.assert_allclose(found.se, expected.se, rtol=1e-7)


def test_chunks_that_lack_an_ordinal_level_have_robust_errors():
    x, y = np.random.default_rng(0).normal(size=(1500, 1)), np.arange(1500) // 30
    order = np.argsort(np.arange(1500) % 30)
    by_level, mixed = (
        jl.fit(x[rows], y[rows], loss="ordinal", cov="CR2") for rows in (slice(None), order)
    )
    np.testing.assert_allclose(by_level.se, mixed.se, rtol=1e-6)


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_bar = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "Working" in text:
            self.has_bar.set()
        return super().write(text)


def test_only_a_long_call_shows_that_it_is_working(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "NOTICEABLE", 600)
    births = jl.datasets.birthwt()
    jl.fit("low ~ age", births)
    assert not terminal.getvalue()

    def waiting_for_a_bar(z, y):
        assert terminal.has_bar.wait(30)
        return jl.losses.logistic(z, y)

    monkeypatch.setattr(progress, "NOTICEABLE", 0)
    jl.fit_many("low ~ age", births, by="smoke", loss=waiting_for_a_bar)
    assert "Fitting" in terminal.getvalue() and sys.stderr is terminal
