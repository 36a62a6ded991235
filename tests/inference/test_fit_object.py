"""A fit as a value: stored, shared and printed."""

import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from support import BIRTHWT, HERE, R, assert_matches, simulate

import jaxlogit as jl

SMALL = "low ~ age + lwt + smoke"


def own_logistic(z, y):
    return jnp.logaddexp(0, z) - y * z


@pytest.mark.parametrize(
    "options",
    [{}, {"loss": own_logistic}, {"solver": optax.lbfgs()}, {"penalty": jl.L2({"age": 0.1})}],
    ids=["plain", "custom loss", "optax", "L2"],
)
def test_a_pickled_fit_works_as_before(births, options):
    fit = jl.fit("low ~ age + scale(lwt) + smoke", births, **options)
    loaded = pickle.loads(pickle.dumps(fit))
    assert str(loaded) == str(fit)
    np.testing.assert_array_equal(loaded.predict_proba(births[:9]), fit.predict_proba(births[:9]))


def test_a_pickled_bootstrap_works_as_before(birth_bootstrap):
    loaded = pickle.loads(pickle.dumps(birth_bootstrap))
    np.testing.assert_array_equal(loaded.conf_int("bca"), birth_bootstrap.conf_int("bca"))
    np.testing.assert_array_equal(
        loaded.fit.bootstrap(256).coef, birth_bootstrap.fit.bootstrap(256).coef
    )


@pytest.mark.parametrize("version", [1])
def test_every_stored_format_opens_whole(births, version):
    stored = pickle.loads((HERE / "stored" / f"format_{version}.pickle").read_bytes())
    resamples, fit = stored["bootstrap"], stored["bootstrap"].fit
    assert_matches(fit.coef, R["birthwt"]["coef"])
    assert_matches(fit.se, R["birthwt"]["se"])
    assert "200 resamples" in str(resamples.summary("bca"))
    np.testing.assert_allclose(fit.lr_tests(), jl.fit(BIRTHWT, births).lr_tests(), 1e-6)

    formula = "low ~ bs(age, df=3) + scale(lwt) + I(race == 'black')"
    again = jl.fit(formula, births, loss="probit", penalty=jl.L2(0.01))
    np.testing.assert_allclose(
        stored["transforms"].predict_proba(births[:9]), again.predict_proba(births[:9]), 1e-6
    )
    X = births[["age", "lwt"]].to_numpy()
    again = jl.fit(X, births.race, loss="softmax")
    np.testing.assert_allclose(stored["arrays"].predict_proba(X), again.predict_proba(X), 1e-6)
    np.testing.assert_allclose(stored["arrays"].se, again.se, 1e-6)


def test_nothing_that_the_caller_holds_can_change_a_fit(births):
    data = births.copy()
    fit = jl.fit(BIRTHWT, data)
    resampled = fit.bootstrap(256)
    before = str(resampled), str(fit.risks("smoke"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.coef = 0
    for table in (fit.coef, fit.se, fit.cov, resampled.coef, fit.conf_int()):
        table.iloc[0] = 99
        table.index.name = "changed"
    resampled.status[:] = 5
    data.loc[:, "lwt"] = 0
    assert (str(resampled), str(fit.risks("smoke"))) == before
    assert fit.coef.index.name is None


def test_changes_to_a_large_shared_array_are_noticed():
    X, y = simulate(700_000, 3)
    fit = jl.fit(X, y)
    fit.predict_proba()
    X[:, 0] = 0
    for each in (fit, pickle.loads(pickle.dumps(fit))):
        with pytest.raises(jl.DataError, match="changed"):
            each.predict_proba()


def test_a_large_table_can_be_edited_after_a_formula_has_read_it():
    X, y = simulate(700_000, 3)
    data = pd.DataFrame(np.column_stack([X, y, 1 + y, X[:, 0]]), columns=list("abcywo"))
    fit = jl.fit("y ~ a + b + c", data, freq_weights="w", offset="o")
    before = fit.predict_proba(), fit.lr_tests()
    data.iloc[:, :] = 0.0
    assert np.array_equal(fit.predict_proba(), before[0])
    assert np.allclose(pickle.loads(pickle.dumps(fit)).lr_tests(), before[1])


def test_the_summary_names_the_event_the_rows_and_the_methods(births):
    with pytest.warns(UserWarning, match="missing"):
        fit = jl.fit(SMALL, births.assign(age=births["age"].mask(births.index < 2)), cluster="lwt")
    report = fit.summary(level=0.9, per={"lwt": 10})
    for words in ("low = 1 (59 of 187)", "2 dropped", "cluster-robust", "90% Wald", "lwt (per 10)"):
        assert words in str(report)
        assert words in report._repr_html_()
    expected = fit.odds_ratios(level=0.9, per={"lwt": 10})
    np.testing.assert_allclose(report.table.loc[expected.index, expected.columns], expected)


def test_the_summary_of_a_bootstrap_has_both_intervals(birth_bootstrap):
    table = birth_bootstrap.summary("bca").table.drop("Intercept")
    expected = birth_bootstrap.odds_ratios("bca")[["lower", "upper"]]
    np.testing.assert_allclose(table[["bootstrap_lower", "bootstrap_upper"]], expected)
    np.testing.assert_allclose(table["lower"], birth_bootstrap.fit.odds_ratios()["lower"])


def test_the_summary_shows_only_what_is_valid(births):
    assert list(jl.fit(SMALL, births, penalty=jl.L2(0.1)).summary().table) == ["coef", "odds_ratio"]
    cloglog = jl.fit(SMALL, births, loss="cloglog")
    assert "odds" not in str(cloglog)
    with pytest.raises(jl.DataError, match="no odds ratios"):
        cloglog.odds_ratios()


def test_labels_stay_text_in_html(births):
    fit = jl.fit(BIRTHWT, births.assign(race="<script>" + births["race"]))
    for shown in (fit, fit.risks("race")):
        assert "<script>" not in shown._repr_html_()
        assert "&lt;script&gt;" in shown._repr_html_()
