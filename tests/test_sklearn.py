"""The estimator against a tightly converged scikit-learn, and inside that library's tools."""

import importlib
import pickle
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import linear_model
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxlogit as jl
from jaxlogit.sklearn import LogisticRegression

pytestmark = pytest.mark.filterwarnings(
    "error::sklearn.exceptions.ConvergenceWarning", "error::jaxlogit.DataWarning"
)

# One shape throughout, since each new one compiles.
rng = np.random.default_rng(0)
X = rng.normal(size=(120, 4)) * [1, 2, 0.5, 1] + [0, 1, 0, -1]
UTILITY = X @ [[0, 1, -1], [0, 0.3, 0.5], [0, -1, 0], [0, 0, 0]] + rng.gumbel(size=(120, 3))
Y = {2: UTILITY[:, :2].argmax(axis=1), 3: UTILITY.argmax(axis=1)}
WEIGHTS = rng.uniform(0.2, 3, 120) * (np.arange(120) % 10 > 0)
FRAME = pd.DataFrame(X, columns=["age", "dose", "mass", "noise"])


def reference(**arguments):
    solver = "saga" if arguments.get("l1_ratio") else "newton-cg"
    tight = {"solver": solver, "tol": 1e-12, "max_iter": 100_000, "random_state": 0}
    return linear_model.LogisticRegression(**tight | arguments)


def assert_agree(ours, theirs, X=X):
    for name in ("coef_", "intercept_"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), 0, 1e-6, strict=True)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), 0, 1e-6, strict=True)
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert ours.n_iter_.shape == theirs.n_iter_.shape


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"C": 0.01},
        {"C": 1e9},
        {"C": 1e20},
        {"C": np.inf},
        {"C": 0.2, "l1_ratio": 1},
        {"C": 0.2, "l1_ratio": 0.5},
        {"fit_intercept": False},
        {"class_weight": "balanced"},
        {"class_weight": {0: 3.0, 1: 0.5}},
    ],
    ids=str,
)
def test_agrees_with_scikit_learn(arguments, weights, n_classes):
    ours = LogisticRegression(**arguments).fit(X, Y[n_classes], weights)
    theirs = reference(**arguments).fit(X, Y[n_classes], weights)
    assert_agree(ours, theirs)
    assert_array_equal(ours.coef_ == 0, theirs.coef_ == 0)


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_matrix])
def test_liblinear_penalises_the_intercept(form):
    arguments = {"solver": "liblinear", "C": 0.1, "intercept_scaling": 2, "dual": True}
    ours = LogisticRegression(**arguments).fit(form(X), Y[2])
    assert_agree(ours, reference(**arguments).fit(X, Y[2]))


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ({"penalty": None, "solver": "lbfgs"}, {"C": np.inf}),
        ({"penalty": "l1", "solver": "saga", "random_state": 3}, {"l1_ratio": 1}),
        ({"penalty": "elasticnet", "l1_ratio": 0.3, "n_jobs": -1}, {"l1_ratio": 0.3}),
        ({"penalty": "l2", "l1_ratio": None, "tol": 0, "max_iter": 10**10}, {}),
    ],
    ids=str,
)
def test_older_arguments_keep_their_meaning(older, newer):
    assert_agree(LogisticRegression(**older).fit(X, Y[2]), reference(**newer).fit(X, Y[2]))


def test_a_penalty_that_contradicts_l1_ratio_warns():
    with pytest.warns(UserWarning, match="overrules"):
        model = LogisticRegression("l2", l1_ratio=0.5).fit(X, Y[2])
    assert_agree(model, reference().fit(X, Y[2]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"C": 0}, "C must be above 0"),
        ({"C": np.nan}, "C must be above 0"),
        ({"l1_ratio": 2}, "between 0 and 1"),
        ({"max_iter": 1.5}, "whole number"),
        ({"fit_intercept": "no"}, "True or False"),
        ({"penalty": "none"}, "penalty must be one of"),
        ({"penalty": "elasticnet", "l1_ratio": None}, "needs an l1_ratio"),
        ({"class_weight": "auto"}, "'balanced'"),
        ({"class_weight": {0: -1}}, "not negative"),
        ({"class_weight": {0: 0, 1: 0}}, "only one class, 2"),
        ({"solver": "adam"}, r"optax.adam\(0.05\)"),
        ({"solver": "liblinear"}, "no multiclass model"),
        ({"solver": optax.lbfgs(), "l1_ratio": 1}, "needs solver='newton'"),
        ({"loss": "probit"}, "Only binary"),
        ({"loss": "logit"}, "loss must be"),
    ],
)
def test_refusals_name_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**arguments).fit(X, Y[3])


@pytest.mark.parametrize(
    ("n_classes", "arguments"), [(2, {"l1_ratio": 1}), (3, {"C": np.inf}), (3, {"C": 1e20})]
)
def test_sparse_input(n_classes, arguments):
    S = sparse.csr_array(X * (np.abs(X) > 0.5))
    ours = LogisticRegression(**arguments).fit(S, Y[n_classes])
    assert_agree(ours, reference(**arguments).fit(S.toarray(), Y[n_classes]), S)


def test_wide_sparse_input_is_never_densified():
    S = sparse.random_array((2000, 20_000), density=5e-4, rng=0, format="csr")
    y = S @ np.random.default_rng(1).normal(size=20_000) > 0
    tracemalloc.start()
    try:
        ours = LogisticRegression().fit(S, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2000 * 20_000 * 8 / 5
    assert_agree(ours, reference().fit(S, y), S)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_separated_data_warn_and_still_predict(n_classes):
    frame = FRAME.assign(noise=1.0 * (Y[n_classes] == 1) * (np.arange(120) < 30))
    with pytest.warns(ConvergenceWarning, match=r"separated.* for 'noise'\.") as caught:
        model = LogisticRegression(C=np.inf).fit(frame, Y[n_classes])
    assert caught[0].filename == __file__
    rest = frame["noise"] == 0
    assert_allclose(model.predict_proba(frame[~rest])[:, 1], 1, 0, 1e-6)
    limit = reference(C=np.inf).fit(X[rest, :3], Y[n_classes][rest])
    assert_allclose(model.predict_proba(frame[rest]), limit.predict_proba(X[rest, :3]), 0, 1e-6)


def test_complete_separation_names_an_array_column():
    with pytest.warns(ConvergenceWarning, match="'x0'"):
        model = LogisticRegression(C=np.inf).fit(X, X[:, 0] > 0)
    assert model.score(X, X[:, 0] > 0) == 1
    assert np.isfinite(model.predict_log_proba(X)).all()


def test_a_class_without_weight_is_never_predicted():
    kept = Y[3] != 0
    with pytest.warns(ConvergenceWarning, match="the intercept"):
        model = LogisticRegression(class_weight="balanced").fit(X, Y[3], 1.0 * kept)
    assert_allclose(model.predict_proba(X)[:, 0], 0, 0, 1e-6)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_redundant_columns_get_zero(n_classes):
    frame = FRAME.assign(noise=FRAME["age"] - 2 * FRAME["dose"])
    with pytest.warns(jl.DataWarning, match="'noise'"):
        model = LogisticRegression(C=np.inf).fit(frame, Y[n_classes])
    expected = reference(C=np.inf).fit(X[:, :3], Y[n_classes]).coef_
    assert_allclose(model.coef_, np.pad(expected, [(0, 0), (0, 1)]), 0, 1e-6)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_max_iter_warns_and_warm_start_carries_on(n_classes):
    model = LogisticRegression(max_iter=1, warm_start=True)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model.fit(X, Y[n_classes])
    assert model.n_iter_ == [1]
    model.set_params(max_iter=100).fit(X, Y[n_classes])
    assert_agree(model, reference().fit(X, Y[n_classes]))
    assert model.fit(X, Y[n_classes]).n_iter_ == [0]
    with pytest.raises(ValueError, match="warm_start"):
        model.fit(X[:, :2], Y[n_classes])


def test_a_loose_tol_saves_steps():
    loose, tight = (LogisticRegression(tol=tol).fit(X, Y[2]) for tol in (0.1, 1e-4))
    assert loose.n_iter_ < tight.n_iter_


@pytest.mark.parametrize(("solver", "n_classes"), [(optax.lbfgs(), 3), (optax.adam(0.05), 2)])
def test_optax_solvers_survive_clone_and_pickle(solver, n_classes):
    model = clone(pickle.loads(pickle.dumps(LogisticRegression(solver=solver))))
    model = pickle.loads(pickle.dumps(model.fit(X, Y[n_classes])))
    assert_agree(model, reference().fit(X, Y[n_classes]))
    with pytest.raises(ValueError, match="sparse"):
        model.fit(sparse.csr_array(X), Y[n_classes])


@pytest.mark.parametrize(("loss", "link"), [("probit", "Probit"), ("cloglog", "CLogLog")])
def test_other_links_agree_with_statsmodels(loss, link):
    family = sm.families.Binomial(getattr(sm.families.links, link)())
    expected = sm.GLM(Y[2], sm.add_constant(X), family).fit(tol=1e-12, tol_criterion="params")
    model = LogisticRegression(C=np.inf, loss=loss).fit(X, Y[2])
    assert_allclose(np.append(model.intercept_, model.coef_), expected.params, 0, 1e-6)
    assert_allclose(model.predict_proba(X)[:, 1], expected.fittedvalues, 0, 1e-6)
    assert_array_equal(model.predict(X), expected.fittedvalues > 0.5)
    assert_array_equal(model.decision_function(X) > 0, expected.fittedvalues > 0.5)


def test_a_lambda_loss_survives_pickle():
    model = LogisticRegression(loss=lambda z, y: 2 * (jax.nn.softplus(z) - y * z)).fit(X, Y[2])
    assert_agree(pickle.loads(pickle.dumps(model)), reference(C=2).fit(X, Y[2]))


def test_prediction_uses_the_coefficients_as_they_stand():
    model = LogisticRegression().fit(X, Y[2])
    model.coef_[:] = [1, 0, 0, 0]
    model.intercept_ = np.array([-900.0])
    assert_allclose(model.predict_log_proba(X)[:, 1], X[:, 0] - 900)
    model.intercept_ = np.zeros(1)
    assert_allclose(model.sparsify().predict_proba(X)[:, 1], special.expit(X[:, 0]))


def test_a_fitted_estimator_holds_only_small_numpy_results():
    model = LogisticRegression().fit(FRAME, np.array(["no", "yes"])[Y[2]])
    learnt = {k: v for k, v in vars(model).items() if k not in model.get_params()}
    assert learnt.pop("n_features_in_") == 4
    assert set(learnt) == {"classes_", "coef_", "intercept_", "n_iter_", "feature_names_in_"}
    assert all(type(value) is np.ndarray and value.size <= 4 for value in learnt.values())
    assert_array_equal(model.feature_names_in_, FRAME.columns)
    assert jnp.zeros(1).dtype == np.float32


@pytest.mark.slow
def test_pipeline_in_a_parallel_grid_search():
    def search(model, n_jobs):
        grid = {"logisticregression__C": [0.01, 1]}
        pipeline = make_pipeline(StandardScaler(), model)
        return GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss", n_jobs=n_jobs)

    ours = search(LogisticRegression(), 2).fit(FRAME, Y[2]).cv_results_
    theirs = search(reference(), 1).fit(FRAME, Y[2]).cv_results_
    assert_allclose(ours["mean_test_score"], theirs["mean_test_score"], 0, 1e-6)


def test_calibration():
    ours, theirs = (
        CalibratedClassifierCV(model, cv=2).fit(X, Y[3]).predict_proba(X)
        for model in (LogisticRegression(), reference())
    )
    assert_allclose(ours, theirs, 0, 1e-6)


def test_missing_scikit_learn_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    monkeypatch.delitem(sys.modules, "jaxlogit.sklearn")
    with pytest.raises(ImportError, match=r"pip install -U scikit-learn$"):
        importlib.import_module("jaxlogit.sklearn")


def test_check_estimator():
    results = check_estimator(LogisticRegression(), on_fail=None, on_skip=None)
    failures = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert not failures


@pytest.mark.parametrize("kind", ["wide", "sparse", "classes", "collinear"])
def test_a_large_ridge_fit_is_exact_without_its_hessian(kind):
    rng = np.random.default_rng(0)
    n, p, n_classes = (3000, 30, 4) if kind == "classes" else (1200, 150, 2)
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < (0.1 if kind == "sparse" else 1))
    if kind == "collinear":
        X = np.cumsum(np.cumsum(X, axis=1), axis=1) / 100
    y = np.argmax(X[:, :n_classes] + rng.gumbel(size=(n, n_classes)), axis=1)
    weights = rng.integers(0, 3, n)
    found = LogisticRegression().fit(sparse.csr_array(X) if kind == "sparse" else X, y, weights)
    exact = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y, weights)
    np.testing.assert_allclose(found.coef_, exact.coef_, atol=1e-6)
    np.testing.assert_allclose(found.intercept_, exact.intercept_, atol=1e-6)
