"""Every file that a release could write still opens, with the numbers that it had."""

import io
import lzma
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from likelihoods import lapsing
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit
from support import skip_before_pandas_3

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
OWN_LOSSES = {"parameter": lapsing}
CORRECTED = {"cluster", "strata"}  # the same resamples, but BCa now allows for small samples


@pytest.fixture(scope="module")
def stored():
    skip_before_pandas_3()
    with lzma.open(HERE / "format_1_every_kind.pickle.xz") as file:
        return pickle.load(file)


def still_prints(result, printed):
    """The wording and the columns may change, but the first figure of each line stays."""
    firsts = (re.search(r"-?\d+\.\d+\b(?!e)", line) for line in printed.splitlines())
    return {first[0] for first in firsts if first} <= set(re.findall(r"-?\d+\.\d+", str(result)))


def implied_mean(z):
    """The focal loss predicted the sigmoid, and now the mean at which its slope is zero."""
    slopes = [p**2 * (p - 2 * (1 - p) * np.log1p(-p)) for p in (expit(z), expit(-z))]
    return slopes[0] / sum(slopes)


def new_rows(name):
    extra = {"off": np.cos(np.arange(189)) / 3, "twice": 2 * BIRTHS.age}
    return NEW.get(name, BIRTHS.assign(**extra))[:5]


@pytest.mark.slow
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
            elif name == "focal" and key in ("proba", "fitted"):
                assert_allclose(ask(), implied_mean(logit(expected)), 1e-9)
            else:
                tolerance = 1e-6 if key == "lr" else 1e-9  # the tests are solved anew
                assert_allclose(ask(), expected, tolerance, 1e-14, err_msg=f"{name}: {key}")
        assert still_prints(fit, entry["outputs"]["summary"]), name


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


def test_other_results_print_the_figures_that_they_did(stored):
    for name, result in stored["others"].items():
        assert still_prints(result, stored["printed"][name]), name
        assert str(pickle.loads(pickle.dumps(result))) == str(result), name


@pytest.mark.parametrize(
    "name",
    [
        *("core.drivers.Solution", "core.drivers.Trace", "core.status.Status"),
        *("core.penalties.L1", "core.penalties.Firth", "core.losses._focal"),
        *("core.losses._label_smoothing", "errors.SeparationError", "data.parquet.ParquetFiles"),
    ],
)
def test_names_that_old_pickles_hold(name):
    module, _, attribute = f"jaxlogit.{name}".rpartition(".")
    assert pickle.Unpickler(io.BytesIO()).find_class(module, attribute).__name__ == attribute


@pytest.mark.slow
def test_a_new_process_needs_only_pickle():
    skip_before_pandas_3()
    code = (
        "import pickle, sys, jaxlogit.storage; assert not {'numpy', 'jax'} & set(sys.modules); "
        "print(pickle.load(open(sys.argv[1], 'rb'))['bootstrap'].n_resamples)"
    )
    command = [sys.executable, "-c", code, HERE / "format_1.pickle"]
    assert subprocess.check_output(command, text=True) == "200\n"


def test_format_2_keeps_its_numbers(resamples_of_version_0_2):
    stored = pickle.loads((HERE / "format_2.pickle").read_bytes())
    for name, result in stored["results"].items():
        assert still_prints(result, stored["printed"][name]), name
    assert_allclose(
        stored["results"]["transforms"].bootstrap(8).coef, stored["resamples"], atol=1e-3
    )
    for name, (data, expected) in stored["predictions"].items():
        loaded = jl.load(HERE / "model_1" / f"{name}.json", loss=OWN_LOSSES.get(name))
        assert still_prints(loaded, stored["printed"][name]), name
        for fit in () if expected is None else (stored["results"][name], loaded):
            assert_allclose(fit.predict_proba(pd.DataFrame(data)), expected, 1e-9, err_msg=name)
