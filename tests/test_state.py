"""A fit holds what it needs, and nothing that its caller can still change."""

import copy
import io
import os
import pickle
import re
import subprocess
import sys

import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

import jaxlogit as jl
from jaxlogit.sklearn import LogisticRegression

BIRTHS, FORMULA = jl.datasets.birthwt(), "low ~ age + lwt + smoke"
STRENGTH = np.array([0.1])
PRIVATE = BIRTHS.assign(
    race=pd.Categorical(BIRTHS.race, ["white", "black", "other", "private-level"]),
    site=[f"private-{i % 20}" for i in range(189)],
    private_name=np.arange(189),
).set_axis([f"private-row-{i}" for i in range(189)])


def tilted(z, y):
    return jl.losses.logistic(z * (1 + STRENGTH[0]), y)


def ridge(coef):
    return jnp.sum(STRENGTH * coef[1:] ** 2)


class PlainOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.startswith("numpy") or (module, name) == ("jaxlogit.storage", "restore")
        return super().find_class(module, name)


def through_pickle(result):
    content = pickle.dumps(result)
    assert b"private" not in content
    return PlainOnly(io.BytesIO(content)).load()


@pytest.fixture
def strength():
    yield STRENGTH
    STRENGTH[:] = 0.1


def test_a_pickle_is_plain_and_holds_only_what_the_model_reads():
    fit = jl.fit("low ~ bs(age, df=3) + race + I(race == 'black'):lwt", PRIVATE, cluster="site")
    resamples, loaded = fit.bootstrap(20), through_pickle(fit)
    assert_array_equal(loaded.bootstrap(20).coef, resamples.coef)
    assert str(through_pickle(resamples).summary("bca")) == str(resamples.summary("bca"))
    assert_frame_equal(loaded.risks("race").risks, fit.risks("race").risks, check_exact=True)
    with pytest.raises(jl.DataError, match="Pass the values"):
        loaded.bootstrap(20, cluster="private_name")
    by_name = copy.deepcopy(fit).bootstrap(20, cluster="private_name").coef
    assert_array_equal(loaded.bootstrap(20, cluster=PRIVATE.private_name.to_numpy()).coef, by_name)


def test_paths_and_many_fits_are_plain_too(tmp_path):
    path = jl.fit_path(FORMULA, PRIVATE, alphas=3, groups="site")
    many = jl.fit_many("race ~ age", PRIVATE, by="smoke", loss="softmax")
    joblib.dump((path, many), tmp_path / "both")
    copies = [through_pickle((path, many)), copy.deepcopy((path, many))]
    for other_path, other_many in [*copies, joblib.load(tmp_path / "both", mmap_mode="r")]:
        assert_frame_equal(other_path.scores, path.scores, check_exact=True)
        assert_frame_equal(other_many.se, many.se, check_exact=True)
        assert (repr(other_path), repr(other_many)) == (repr(path), repr(many))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype("Int64"),
        lambda x: x.astype("boolean"),
        lambda x: x.astype("double[pyarrow]"),
        lambda x: x.map({0: "a", 1: "b"}).astype(object),
        lambda x: x.map({0: "a", 1: "b"}).astype("string"),
        lambda x: pd.cut(x, 2),
        lambda x: pd.to_datetime(200 * x, unit="D", utc=True).dt.tz_convert("Europe/Paris"),
    ],
)
def test_a_pickle_keeps_columns_of_any_type(convert):
    fit = jl.fit("low ~ C(g) + age", BIRTHS.assign(g=convert(BIRTHS.smoke)))
    assert_frame_equal(through_pickle(fit).marginal_effects(), fit.marginal_effects())


@pytest.mark.parametrize("chunk_rows", [100, 200])
def test_a_pickled_stream_holds_no_rows(tmp_path, chunk_rows):
    PRIVATE.assign(w=1234.5 + BIRTHS.ptl.to_numpy()).to_parquet(tmp_path / "rows.parquet")
    files = jl.ParquetFiles(tmp_path / "rows.parquet", chunk_rows)
    fit = jl.fit("low ~ scale(age) + race", files, cluster="site", offset="smoke", freq_weights="w")
    content = pickle.dumps(fit).replace(os.fsencode(tmp_path), b"")
    assert b"private" not in content and np.float64(1234.5).tobytes() not in content
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)  # the null deviance reads the file


@pytest.mark.parametrize("options", [{"loss": tilted}, {"penalty": ridge}])
def test_a_function_reads_a_global_that_changes(strength, options):
    fit = jl.fit(FORMULA, BIRTHS, **options)
    before = fit.bootstrap(8).coef
    assert_array_equal(pickle.loads(pickle.dumps(fit)).bootstrap(8).coef, before)
    strength[:] = 0.2
    assert_array_equal(fit.bootstrap(8).coef, before)
    with pytest.raises(jl.DataError, match="other values than when the model was fitted"):
        pickle.loads(pickle.dumps(fit))


def test_the_estimator_notices_that_its_loss_has_changed(strength):
    X = BIRTHS[["age", "lwt"]].to_numpy(float)
    model = LogisticRegression(loss=tilted).fit(X, BIRTHS.low)
    assert model.predict_proba(X).shape == (189, 2)
    strength[:] = 0.2
    with pytest.raises(jl.DataError, match="other values"):
        model.predict_proba(X)


def test_arrays_are_edited_later():
    X, y = np.array(BIRTHS[["age", "lwt"]], float), np.array(BIRTHS.low, float)
    weights, offset, groups = 1.0 + np.arange(189) % 3, np.cos(np.arange(189)), np.arange(189) % 30
    alpha, indices = np.array([0.1, 0.2]), np.random.default_rng(0).integers(0, 189, (20, 189))
    fit = jl.fit(X, y, freq_weights=weights, offset=offset, cluster=groups, penalty=jl.L2(alpha))
    resamples = fit.bootstrap(indices=indices)
    before = fit.bootstrap(8).coef, resamples.conf_int("bca")
    for array in (X, y, weights, offset, groups, alpha, indices):
        array.fill(1)
    assert_array_equal(pickle.loads(pickle.dumps(fit)).bootstrap(8).coef, before[0])
    assert_array_equal(resamples.conf_int("bca"), before[1])


@pytest.mark.parametrize("as_formula", [True, False])
def test_a_large_table_is_edited_through_numpy(as_formula):
    rng = np.random.default_rng(0)
    cells = rng.normal(size=(20_000, 101))
    cells[:, 0], cells[:, 3] = rng.logistic(size=20_000) < cells[:, 1], np.arange(20_000) % 4
    table = pd.DataFrame(cells, columns=["y", "a", "b", "site", *map(str, range(97))], copy=False)
    table["flag"] = np.arange(20_000) % 2  # so that X is a copy
    fit = jl.fit("y ~ a + b + flag", table) if as_formula else jl.fit(table, "y")
    risks, resamples = fit.risks("flag").risks, fit.bootstrap(2, strata="site").coef
    cells[:] = 0
    assert_frame_equal(fit.risks("flag").risks, risks)
    assert risks.index.dtype.kind == "i"
    assert_array_equal(fit.bootstrap(2, strata="site").coef, resamples)
    if as_formula:
        with pytest.raises(jl.DataError, match="Pass the values"):
            fit.bootstrap(2, strata="50")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_a_forked_worker_names_spawn():
    script = """
import multiprocessing, numpy as np, jaxlogit as jl
fit = jl.fit(np.arange(6.0), np.array([0, 1, 0, 1, 1, 0]))
for job in (fit.bootstrap, fit.predict_proba, fit.lr_tests, lambda: jl.fit([1, 2, 3], [0, 1, 0])):
    child = multiprocessing.get_context("fork").Process(target=job, daemon=True)
    child.start(); child.join(20); print(child.exitcode)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["1"] * 4 and done.stderr.count("get_context('spawn')") == 4


def test_nothing_that_is_stored_is_the_solvers(tmp_path):
    X = np.random.default_rng(0).normal(size=(189, 400))
    wide = jl.fit(X, BIRTHS.low, penalty=jl.L2(0.1))
    wide.save(tmp_path / "model.json")
    mixed = jl.fit("low ~ age + (1 | ftv)", BIRTHS)
    stored = pickle.dumps((wide, mixed.bootstrap(2))) + (tmp_path / "model.json").read_bytes()
    assert not re.findall(rb"solved|problem|hessian|newton|basis|scaling|as_wide|method", stored)
