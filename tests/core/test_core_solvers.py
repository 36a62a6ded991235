"""Newton's method and optax: the right estimate under each transformation, or an honest status."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.special import expit
from support import HERE, quick_first, simulate, textbook_newton

import jaxlogit as jl
from jaxlogit import Status, closed_form, core

pytestmark = pytest.mark.usefixtures("float64")
SLOPES, Y = simulate(60, 2)
X = np.column_stack([np.ones(60), SLOPES])
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, (3, 60))
EXACT = np.array([textbook_newton(SLOPES, Y, w)[0] for w in WEIGHTS])
SOLVERS = {
    "newton": "newton",
    "sgd": optax.sgd(1.0),
    "adam": optax.adam(0.05),
    "lbfgs": optax.lbfgs(),
    "chain": optax.chain(
        optax.clip_by_global_norm(0.1), optax.sgd(optax.linear_schedule(2.0, 0.5, 50), 0.5)
    ),
}


def plain_logistic(z, y):
    return jnp.log(1 + jnp.exp(z)) - y * z


@pytest.mark.parametrize(
    ("name", "dtype", "x64"),
    [(name, np.float64, True) for name in SOLVERS]
    + [
        pytest.param(name, np.float32, x64, marks=pytest.mark.slow)
        for name in ("newton", "adam", "lbfgs")
        for x64 in (False, True)
    ],
)
def test_jit_of_vmap_with_strict_promotion(name, dtype, x64):
    def solve(weights):
        return core.solve(X.astype(dtype), Y > 0, weights=weights, solver=SOLVERS[name])

    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        coef, status, _ = jax.device_get(jax.jit(jax.vmap(solve))(WEIGHTS.astype(dtype)))
    assert coef.dtype == dtype
    assert not status.any()
    power = 0.8 if name == "newton" else 0.45
    np.testing.assert_allclose(coef, EXACT, 0, 2 * np.finfo(dtype).eps ** power)


def hopeless():
    """Data sets of one shape that have no unique finite estimate."""
    x, rare = SLOPES[:, 0], np.arange(60) < 4

    def with_third(column):
        return np.column_stack([X[:, :2], column])

    cases = [(X, x > 0), (X * [1, 1000, 1], x > 0), (X + np.array([0, 300, 0]), x > 0)]
    for outcome in (0, 1):
        y = np.where(rare, outcome, Y)
        cases += [(with_third(column), y) for column in (rare, 1e4 * rare, x + rare, ~rare)]
        cases += [(X, np.full(60, outcome))]
    cases += [(with_third(c), Y) for c in (x, 0 * x, 0 * x + 0.3, 0.1 * x + 0.7, 1e3 - x / 3)]
    return (np.array(part, float) for part in zip(*cases, strict=True))


HOPELESS = {
    "logistic": {},
    "probit": {"loss": "probit"},
    "cloglog": {"loss": "cloglog"},
    "softmax": {"loss": "softmax", "init": np.zeros((3, 2), np.float32)},
    "squared_error": {"loss": jl.losses.squared_error},
    "plainly written": {"loss": plain_logistic},
    "l1 of zero": {"penalty": jl.L1(0.0)},
    "lbfgs": {"solver": SOLVERS["lbfgs"]},
    "adam": {"solver": optax.adam(3.0)},
}


@pytest.mark.parametrize("dtype", quick_first(np.float64, np.float32))
@pytest.mark.parametrize("name", quick_first(*HOPELESS))
def test_separated_or_collinear_data_never_converge(name, dtype):
    solve = jax.jit(lambda X, y: core.solve(X, y, max_steps=1000, **HOPELESS[name]).status)
    statuses = [int(solve(X.astype(dtype), y)) for X, y in zip(*hopeless(), strict=True)]
    assert Status.CONVERGED not in statuses, statuses


@pytest.mark.slow
def test_a_custom_loss_that_fits_every_row_exactly_converges():
    coef, status, _ = core.solve(X, expit(X @ EXACT[0]), loss=plain_logistic)
    assert status == Status.CONVERGED
    np.testing.assert_allclose(coef, EXACT[0], 1e-12)


@pytest.mark.slow
def test_one_separated_row_among_many_is_seen_in_float32():
    n = 200_000
    design = np.column_stack([np.ones(n), np.arange(n) == 0]).astype(np.float32)
    assert core.solve(design, np.arange(n) % 2, max_steps=6).status != Status.CONVERGED


def spoiled(values, bad):
    return np.concatenate([np.full_like(values[:1], bad), values[1:]])


@pytest.mark.parametrize("solver", ["newton", "sgd"])
@pytest.mark.slow
def test_impossible_input_is_not_finite(solver):
    good = {"X": X, "y": Y, "weights": WEIGHTS[0], "offset": np.zeros(60)}
    faults = [{key: spoiled(value, bad)} for key, value in good.items() for bad in (np.nan, np.inf)]
    faults += [{"weights": w} for w in (spoiled(WEIGHTS[0], -0.1), -WEIGHTS[0], 0 * Y)]
    faults += [{"y": 2 * Y - 1}, {"y": spoiled(Y, 2)}]
    for fault in faults:
        assert core.solve(**good | fault, solver=SOLVERS[solver]).status == Status.NOT_FINITE


def test_impossible_labels_and_strengths_give_nan():
    assert np.isnan(core.objective(np.zeros((3, 2)), X, spoiled(Y, 2), loss="softmax"))
    assert np.isnan(core.objective(np.zeros((3, 2)), X, np.ones((60, 2)), loss="softmax"))
    assert np.isnan(core.objective(np.ones(3), X, Y, penalty=jl.L2(-0.01)))


def test_init_and_max_steps():
    def solve(init, max_steps):
        return core.solve(X, Y, weights=WEIGHTS[0], init=init, max_steps=max_steps)

    assert solve(np.zeros(3), 1)[1:] == (Status.MAX_STEPS, 1)
    assert solve(EXACT[0], 50)[1:] == (Status.CONVERGED, 0)
    np.testing.assert_allclose(solve(np.array([300.0, -80, 500]), 200).coef, EXACT[0], 1e-12)


@pytest.mark.slow
def test_negative_curvature_still_leads_downhill_to_the_minimum():
    start, loss = np.array([3.0, 0, 0]), jl.losses.squared_error
    assert np.linalg.eigvalsh(jax.jit(lambda: core.hessian(start, X, Y, loss=loss))())[0] < 0
    path = core.trace(X, Y, loss=loss, init=start, steps=25)
    assert (np.diff(path.loss) <= 1e-15).all()
    p = expit(X @ np.asarray(path.coef[-1]))
    np.testing.assert_allclose(X.T @ ((p - Y) * p * (1 - p)), 0, atol=1e-10)
    assert path.loss[-1] < np.var(Y)


FINITE = ["timestamp", "year_poly", "col_scales", "newton_diverges", "far_outlier", "near_sep"]


@pytest.mark.parametrize("name", FINITE)
@pytest.mark.slow
def test_hard_cases(name):
    expected = json.loads((HERE / "hard_cases/expected.json").read_text())[f"{name}_a"]["coef"]
    frame = pd.read_csv(HERE / f"hard_cases/{name}_a.csv").assign(Intercept=1.0)
    padded = frame.reindex(range(90), fill_value=0)  # so that the cases share compiled code
    design, weights = padded[list(expected)].to_numpy(float), padded["Intercept"].to_numpy()
    coef, status, _ = core.solve(design, padded["y"].to_numpy(float), weights=weights)
    assert status == Status.CONVERGED
    np.testing.assert_allclose(coef, list(expected.values()), 1e-6)


@pytest.mark.slow
def test_a_raw_cubic_in_the_year_equals_the_centred_one():
    year = np.round(2005 + 5 * SLOPES[:, 0])
    centred, raw = (np.vander(t, 4, increasing=True) for t in (year - 2005, year))
    coef, status, _ = core.solve(raw, Y)
    assert status == Status.CONVERGED
    expected = centred @ textbook_newton(centred[:, 1:], Y)[0]
    np.testing.assert_allclose(raw @ np.asarray(coef), expected, 0, 1e-6)


def test_softmax_holds_the_first_class_and_counts_labels_under_jit():
    labels = np.arange(60) % 3
    coef, status, _ = jax.jit(lambda X: core.solve(X, labels, loss="softmax"))(X)
    assert status == Status.CONVERGED
    assert not coef[:, 0].any()
    np.testing.assert_allclose(closed_form.gradient(coef, X, labels), 0, atol=1e-14)


def test_firth_on_a_two_by_two_table_adds_a_half_to_each_cell():
    design, y = np.array([[1.0, 0], [1, 0], [1, 1], [1, 1]]), np.array([0.0, 1, 0, 1])
    coef, status, _ = core.solve(design, y, weights=np.array([6, 3, 0, 5]), penalty=jl.Firth())
    assert status == Status.CONVERGED
    np.testing.assert_allclose(coef, np.log([3.5 / 6.5, 5.5 / 0.5 * 6.5 / 3.5]), 1e-10)


def test_trace_reproduces_the_patients_example():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(2000), rng.normal(0, 1, 2000), rng.normal(0, 1, 2000)])
    y = rng.uniform(size=2000) < expit(design @ [-1, 0.8, -1.2])
    coef, loss = jax.device_get(core.trace(design, y, steps=8))
    np.testing.assert_allclose(coef[-1], [-1.00354556, 0.79156031, -1.21506914], 0, 1e-8)
    logliks = [-1386.2944, -1009.3351, -976.6892, -975.1331, -975.1277]
    np.testing.assert_allclose(-2000 * loss[:5], logliks, 0, 1e-4)
    steps = np.abs(np.diff(coef, axis=0)).max(axis=1)
    np.testing.assert_allclose(steps[:6], [0.769, 0.343, 0.0969, 6.14e-3, 2.26e-5, 3.06e-10], 3e-3)
    descent = np.asarray(core.trace(design, y, solver=optax.sgd(0.5), steps=400).coef)
    assert np.argmax(np.abs(descent - coef[-1]).max(axis=1) < 1e-6) == 352


def test_a_trace_stays_at_the_minimum_once_there():
    path = core.trace(X, Y, weights=WEIGHTS[0], solver=SOLVERS["lbfgs"], steps=150)
    np.testing.assert_allclose(path.coef[-1], EXACT[0], 1e-7)


def test_minibatches_reach_the_estimate_by_a_path_that_the_seed_fixes():
    options = {"weights": WEIGHTS[0], "solver": SOLVERS["sgd"], "batch_size": 16}
    first, again, other = (core.solve(X, Y, seed=seed, **options) for seed in (0, 0, 1))
    assert first.status == other.status == Status.CONVERGED
    np.testing.assert_allclose([first.coef, other.coef], [EXACT[0]] * 2, 0, 2e-7)
    np.testing.assert_array_equal(first.coef, again.coef)
    assert (first.coef != other.coef).any()
