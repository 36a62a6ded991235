"""Every file that a release could write still opens, with the numbers that it had."""

import io
import lzma
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxlogit as jl

HERE = Path(__file__).parent
BIRTHS = jl.datasets.birthwt()
X = BIRTHS[["age", "lwt", "smoke"]].to_numpy(float)
NEW = {
    "arrays": X,
    "sparse": X,
    "trials": jl.datasets.esoph(),
    "firth": jl.datasets.endometrial(),
    "softmax": jl.datasets.housing(),
}
CORRECTED = {"cluster", "strata"}  # the same resamples, but BCa now allows for small samples


@pytest.fixture(scope="module")
def stored():
    with lzma.open(HERE / "format_1_every_kind.pickle.xz") as file:
        return pickle.load(file)


def new_rows(name):
    extra = {"off": np.cos(np.arange(189)) / 3, "twice": 2 * BIRTHS.age}
    return NEW.get(name, BIRTHS.assign(**extra))[:5]


def test_fits_of_every_kind_keep_their_numbers(stored):
    for name, entry in stored["fits"].items():
        fit = entry["fit"]
        assert type(fit) is jl.Fit
        questions = {
            "coef": lambda fit=fit: fit.coef,
            "cov": lambda fit=fit: fit.cov,
            "loglik": lambda fit=fit: fit.loglik,
            "proba": lambda fit=fit, name=name: fit.predict_proba(new_rows(name)),
        }
        if name != "stream":  # its file is not kept
            questions |= {"fitted": fit.predict_proba, "lr": fit.lr_tests}
        for key, ask in questions.items():
            expected = entry["outputs"][key]
            if isinstance(expected, str):
                with pytest.raises(jl.DataError):
                    ask()
            else:
                tolerance = 1e-6 if key == "lr" else 1e-9  # the tests are solved anew
                assert_allclose(ask(), expected, tolerance, 1e-14, err_msg=f"{name}: {key}")
        assert str(fit) == entry["outputs"]["summary"], name


def test_bootstraps_keep_their_separated_resamples(stored):
    assert stored["bootstraps"]["softmax"]["bootstrap"].counts["separated"]
    for name, entry in stored["bootstraps"].items():
        old, expected = entry["bootstrap"], entry["outputs"]
        for resamples in (old, pickle.loads(pickle.dumps(old))):
            assert type(resamples) is jl.Bootstrap
            assert_allclose(resamples.coef, expected["coef"], 1e-12, err_msg=name)
            assert_array_equal(resamples.status, expected["status"])
            assert_allclose(resamples.conf_int("percentile"), expected["percentile"], 1e-12)
            limits = resamples.conf_int("bca").to_numpy()
            if name in CORRECTED:
                assert (np.diff(limits) > np.diff(expected["bca"])).all(), name
            else:
                assert_allclose(limits, expected["bca"], 1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("name", "formula", "penalty"),
    [
        ("softmax ridge", "race ~ age + smoke", jl.L2(0.01)),
        ("softmax lasso", "race ~ age + smoke + ht", jl.L1(0.01)),
    ],
)
def test_an_old_fit_can_be_resampled_and_saved(stored, name, formula, penalty, tmp_path):
    old, new = stored["fits"][name]["fit"], jl.fit(formula, BIRTHS, loss="softmax", penalty=penalty)
    assert_allclose(old.bootstrap(16).coef, new.bootstrap(16).coef, atol=1e-3)
    old.save(tmp_path / "model.json")
    assert str(jl.load(tmp_path / "model.json")) == str(old)


def test_other_results_print_as_they_did(stored):
    for name, result in stored["others"].items():
        assert repr(result) == stored["printed"][name], name
        assert repr(pickle.loads(pickle.dumps(result))) == stored["printed"][name], name


@pytest.mark.parametrize(
    "name",
    [
        *("core.drivers.Solution", "core.drivers.Trace", "core.status.Status"),
        *("core.penalties.L1", "core.penalties.Firth", "core.losses._focal"),
        *("core.losses._label_smoothing", "errors.SeparationError", "data.parquet.ParquetFiles"),
        "derivatives.report.DerivativeReport",
    ],
)
def test_names_that_old_pickles_hold(name):
    module, _, attribute = f"jaxlogit.{name}".rpartition(".")
    assert pickle.Unpickler(io.BytesIO()).find_class(module, attribute).__name__ == attribute


def test_a_new_process_needs_only_pickle():
    code = (
        "import pickle, sys, jaxlogit.storage; assert not {'numpy', 'jax'} & set(sys.modules); "
        "print(pickle.load(open(sys.argv[1], 'rb'))['bootstrap'].n_resamples)"
    )
    command = [sys.executable, "-c", code, HERE / "format_1.pickle"]
    assert subprocess.check_output(command, text=True) == "200\n"


def test_format_2_and_json_keep_their_numbers():
    stored = pickle.loads((HERE / "format_2.pickle").read_bytes())
    assert {name: repr(result) for name, result in stored["results"].items()} == stored["printed"]
    fit, loaded = stored["results"]["transforms"], jl.load(HERE / "model_1.json")
    assert str(loaded) == stored["printed"]["transforms"]
    for model in (fit, loaded):
        assert_allclose(model.predict_interval(BIRTHS[:9]), stored["intervals"], 1e-9)
    assert_allclose(fit.bootstrap(8).coef, stored["resamples"], atol=1e-3)
