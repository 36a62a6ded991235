"""Few groups, wide effects, and the groups of new rows and of saved models."""

import json

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from scipy.special import expit

import jaxlogit as jl
from jaxlogit.storage import saving

HERDS = jl.datasets.cbpp()
GRID = np.linspace(-9, 9, 20_001)
MASSES = stats.norm.pdf(GRID) / stats.norm.pdf(GRID).sum()


def by_herd(data=HERDS, **options):
    return jl.fit("incidence ~ period + (1 | herd)", data, trials="size", **options)


def test_large_groups_give_the_analysis_of_variance_of_their_logits():
    logits = np.array([-0.9, -0.3, -0.2, 0.3, 0.1, 0.4, 0.5, 1.1, 0.6])
    data = pd.DataFrame({"g": range(9), "arm": list("aaabbbccc"), "n": 200_000})
    data["k"] = np.round(data.n * expit(logits))
    fit, null = (jl.fit(f"k ~ {terms} + (1 | g)", data, trials="n") for terms in ("arm", "1"))
    tests = [fit.wald_tests().loc["arm"], fit.lr_tests().loc["arm"], fit.compare(null)]
    expected = stats.f_oneway(*logits.reshape(3, 3)).pvalue
    assert [test["p"] for test in tests] == approx([expected] * 3, rel=2e-3)
    plain = jl.fit("k ~ arm + (1 | g)", data, trials="n", cov="model")
    assert fit.se.iloc[1] / plain.se.iloc[1] == approx(np.sqrt(9 / 6))


def test_a_wide_effect_matches_a_plain_grid():
    counts = np.array([0] * 30 + [5] * 17 + [1, 2, 4])
    data = pd.DataFrame({"g": range(50), "k": counts, "n": 5})
    fit = jl.fit("k ~ 1 + (1 | g)", data, trials="n")

    def loglik(coef):
        chances = stats.binom.pmf(np.arange(6)[:, None], 5, expit(coef[0] + coef[1] * GRID))
        return np.log(chances @ MASSES)[counts].sum()

    coef = fit.coef.to_numpy()
    assert coef[1] > 15 and fit.loglik == approx(loglik(coef), abs=1e-3)
    for step in 0.01 * np.linalg.cholesky(fit.cov).T:
        assert loglik(coef + step) == approx(loglik(coef - step), abs=4e-5)
    mean = expit(coef[0] + coef[1] * GRID) @ MASSES
    assert fit.predict_proba(data[:1], population=True) == approx([mean], rel=1e-8)


@pytest.mark.slow
def test_laplace_has_no_maximum_where_every_group_has_a_threshold():
    rng, g = np.random.default_rng(4), np.repeat(np.arange(15), 8)
    x = rng.normal(size=len(g))
    data = pd.DataFrame({"y": x > rng.normal(size=15)[g], "x": x, "g": g})
    with pytest.raises(jl.SeparationError, match="within the groups"):
        jl.fit("y ~ x + (1 | g)", data, nodes=1)
    assert jl.fit("y ~ x + (1 | g)", data, penalty=jl.L2(0.01)).coef["x"] > 0
    assert jl.fit("y ~ x", data, cluster="g").coef["x"] > 0


def test_clustered_errors_ignore_the_order_of_rows():
    rng, g = np.random.default_rng(1), np.repeat(np.arange(60), 6)
    data = pd.DataFrame({"x": rng.normal(size=360), "g": g, "site": g // 2})
    data["y"] = rng.random(360) < expit(data.x + rng.normal(size=60)[g])
    a, b = (jl.fit("y ~ x + (1 | g)", d, cluster="site") for d in (data, data.sort_values("x")))
    assert [*a.se, *a.df] == approx([*b.se, *b.df], rel=1e-5)


def test_groups_match_in_other_spellings():
    expected = by_herd().predict_proba()
    assert by_herd().predict_proba(HERDS.astype({"herd": str})) == approx(expected)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(HERDS.herd, "D")
    dated = by_herd(HERDS.assign(herd=days))
    assert dated.predict_proba(HERDS.assign(herd=days.astype(str))) == approx(expected)
    with pytest.raises(jl.DataError, match="cannot be compared"):
        dated.predict_proba(HERDS.assign(herd=days.dt.strftime("%d/%m/%Y")))
    named = by_herd(HERDS.assign(herd=HERDS.herd.map("Farm {}".format)))
    with pytest.warns(jl.DataWarning, match="letter case"):
        found = named.predict_proba(HERDS.assign(herd=HERDS.herd.map("FARM {} ".format)))
    assert found == approx(expected)
    with pytest.raises(jl.DataError, match="'Herd'"):
        named.predict_proba(HERDS.rename(columns={"herd": "Herd"}))


def test_groups_are_saved_only_on_request(tmp_path):
    data, path = HERDS.assign(herd=HERDS.herd.map("Farm {}".format)), tmp_path / "model.json"
    fit = by_herd(data)
    fit.save(path)
    loaded = jl.load(path)
    assert "Farm" not in path.read_text() and str(loaded) == str(fit)
    with pytest.raises(jl.DataError, match="groups=True"):
        loaded.predict_proba(data)
    expected = fit.predict_proba(population=True)
    assert loaded.predict_proba(data, population=True) == approx(expected)
    fit.save(path, groups=True)
    assert jl.load(path).predict_proba(data) == approx(fit.predict_proba())


def test_bad_paths_and_edited_columns_are_data_errors(tmp_path):
    fit, path = jl.fit("incidence ~ period", HERDS, trials="size"), tmp_path / "model.json"
    (tmp_path / "loop").symlink_to("loop")
    for bad in (tmp_path / "loop", tmp_path / ("n" * 300), "~nobody_at_all/m.json", "a\0b"):
        for act in (fit.save, jl.load):
            with pytest.raises(jl.DataError):
                act(bad)
    fit.save(path)
    document = json.loads(path.read_text())
    document["model"]["design"]["products"].append([])
    path.write_text(json.dumps(document | {"sha256": saving._checksum(document)}))
    with pytest.raises(jl.DataError, match="damaged"):
        jl.load(path)


@pytest.mark.parametrize("group", ["factor(herd)", "C(herd)"])
def test_a_group_may_be_written_as_a_factor(group):
    herds = jl.datasets.cbpp()
    fit, plain = (
        jl.fit(f"incidence ~ 1 + (1 | {g})", herds, trials="size") for g in (group, "herd")
    )
    assert fit.loglik == plain.loglik
