"""Every resample against its exact refit, or against its limit where there is none."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.optimize import linprog
from scipy.special import expit
from support import simulate, textbook_newton

import jaxlogit as jl
from jaxlogit.core import Status
from jaxlogit.inference.resamples.schemes import with_replacement

# One shape and one batch size throughout, since each new one is compiled.
N, BATCH = 150, 8
INDICES = np.random.default_rng(0).integers(0, N, (BATCH, N))
inf, nan = np.inf, np.nan


def resample(fit, indices=INDICES):
    return fit.bootstrap(indices=np.resize(indices, (BATCH, N)), batch_size=BATCH)


def assert_exact(found, expected, se):
    assert np.max(np.abs(np.asarray(found) - expected) / np.asarray(se)) < 1e-4


@pytest.mark.parametrize(
    "case", ["plain", "heavy tails", "timestamps", "weights", "offset", "trials"]
)
def test_resamples_are_their_exact_refits(case):
    (X, y), rng = simulate(N, 3), np.random.default_rng(1)
    weights, offset, options, origin = np.ones(N), np.zeros(N), {}, np.zeros(3)
    if case == "heavy tails":
        X[:, 1] = rng.standard_cauchy(N)
    elif case == "timestamps":
        X[:, 0], origin[0] = np.round(1e4 * X[:, 0]), 1.7e9
    elif case == "weights":
        weights = options["sampling_weights"] = rng.lognormal(size=N)
    elif case == "offset":
        offset = options["offset"] = rng.normal(size=N)
    elif case == "trials":
        weights = options["trials"] = rng.integers(1, 9, N)
        y = np.where(np.arange(N) < 30, rng.binomial(weights, 0.5), y * weights)
    fit = jl.fit(X + origin, y, **options)
    shares = y / weights if case == "trials" else y
    exact = np.array([textbook_newton(X[i], shares[i], weights[i], offset[i])[0] for i in INDICES])
    exact[:, 0] -= exact[:, 1:] @ origin
    assert_exact(resample(fit).coef, exact, fit.se)


def test_rare_events_in_many_rows():
    # Most rows lend their full-data curvature to the last step, and some resamples have far less.
    rng = np.random.default_rng(3)
    X = rng.normal(size=(3000, 3))
    y = 1.0 * (rng.random(3000) < expit(X @ [0.5, -0.5, 0.3] + np.log(1e-3)))
    y[:2] = 1
    fit, indices = jl.fit(X, y), rng.integers(0, 3000, (80, 3000))
    found = fit.bootstrap(indices=indices, batch_size=BATCH)
    for i in np.flatnonzero(found.status == Status.CONVERGED):
        assert_exact(found.coef.iloc[i], jl.fit(X[indices[i]], y[indices[i]]).coef, fit.se)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "cloglog"},
        {"penalty": jl.L2(0.05)},
        {"penalty": jl.ElasticNet(0.02, standardize=True)},
        {"penalty": jl.Firth()},
    ],
    ids=["cloglog", "L2", "elastic net", "Firth"],
)
def test_other_losses_and_penalties(options):
    X, y = simulate(N, 3)
    exact = [jl.fit(X[i], y[i], **options).coef for i in INDICES]
    assert_exact(resample(jl.fit(X, y, **options)).coef, exact, 0.1)  # every error is above 0.1


@pytest.mark.parametrize("case", ["plain", "collinear", "sorted", "huge frequencies"])
def test_float32_loses_nothing(case):
    n = 40 if case == "huge frequencies" else 3000
    (X, y), rng, mixing = simulate(n, 4), np.random.default_rng(2), np.eye(4)
    weights = rng.integers(10**8, 10**9, n) if case == "huge frequencies" else np.ones(n, int)
    if case == "collinear":
        mixing[:2, 1] = 1, 1e-6
    elif case == "sorted":
        X, y = X[np.argsort(y)], np.sort(y)
    fit, indices = jl.fit(X @ mixing, y, freq_weights=weights), rng.integers(0, n, (40, n))
    if case == "huge frequencies":  # each count varies by a part in ten thousand
        found = fit.bootstrap(40)
        rows, weighting = found._group.rows, with_replacement(found._group, 0)
        exact = np.array([textbook_newton(rows.X, rows.y, w)[0] for w in weighting(range(40))])
    else:
        found = fit.bootstrap(indices=indices)
        exact = np.array([textbook_newton(X[i], y[i])[0] for i in indices])
    exact[:, 1:] = np.linalg.solve(mixing, exact[:, 1:].T).T
    assert_exact(found.coef, exact, fit.se)


def test_sparse_rows():
    X, y = simulate(N, 3)
    X[X < 0.3] = 0
    fit = jl.fit(sparse.csr_array(X), y)
    assert_exact(resample(fit).coef, [textbook_newton(X[i], y[i])[0] for i in INDICES], fit.se)


@pytest.fixture(scope="module")
def groups():
    """Levels a (the reference) and b are rare. Rows 0-3 are a, and rows 4-7 are b."""
    X, y = simulate(N, 1)
    y[:8] = [0, 1, 0, 1] * 2
    return pd.DataFrame({"y": y, "x": X[:, 0], "g": ["a"] * 4 + ["b"] * 4 + ["c"] * (N - 8)})


def without(*rows):
    return np.where(np.isin(np.arange(N), rows), N - 1, np.arange(N))


@pytest.mark.parametrize(
    "lost, status, intercept_b_c",
    [
        ((4, 6), Status.SEPARATED, [0, inf, 0]),
        ((5, 7), Status.SEPARATED, [0, -inf, 0]),
        ((0, 2), Status.SEPARATED, [inf, -inf, -inf]),
        ((0, 2, 4, 6), Status.SEPARATED, [inf, nan, -inf]),
        ((0, 2, 5, 7), Status.SEPARATED, [inf, -inf, -inf]),
        ((4, 5, 6, 7), Status.RANK_DEFICIENT, [0, nan, 0]),
        ((0, 1, 2, 3), Status.RANK_DEFICIENT, [nan, nan, nan]),
        ((0, 2, 4, 5, 6, 7), Status.SEPARATED, [inf, nan, -inf]),
    ],
)
def test_limits_of_separated_and_rank_deficient_resamples(groups, lost, status, intercept_b_c):
    found = resample(jl.fit("y ~ x + g", groups), without(*lost))
    assert found.status[0] == status
    coef = found.coef.iloc[0]
    marks = coef.drop("x").mask(np.isfinite, 0)
    np.testing.assert_array_equal(marks, intercept_b_c)

    # The slope comes from the levels that still have both outcomes.
    rows = groups.iloc[without(*lost)]
    rows = rows[rows.groupby("g")["y"].transform("nunique") == 2]
    X = np.column_stack([rows["x"], pd.get_dummies(rows["g"], drop_first=True)]).astype(float)
    exact, se = textbook_newton(X, rows["y"].to_numpy())
    assert_exact(coef["x"], exact[1], se[1])


def test_limits_under_complete_separation_agree_with_linear_programs():
    rng = np.random.default_rng(5)
    X = rng.normal(size=(N, 15))
    y = 1.0 * (rng.random(N) < expit(X @ np.linspace(-2, 2, 15)))
    found, signs = resample(jl.fit(X, y)), set()
    for i in np.flatnonzero(found.status == Status.SEPARATED)[:3]:
        edges = ((2 * y - 1)[:, None] * np.c_[np.ones(N), X])[np.unique(INDICES[i])]
        for axis, coef in zip(np.eye(16), found.coef.iloc[i], strict=True):
            falls, rises = (
                linprog(side * axis, -edges, np.zeros(len(edges)), bounds=(-1, 1)).fun < -1e-7
                for side in (1, -1)
            )
            np.testing.assert_equal(coef, nan if rises and falls else inf if rises else -inf)
            signs.add((rises, falls))
    assert len(signs) == 3


def test_a_resample_with_one_outcome_is_separated(groups):
    events = np.resize(np.flatnonzero(groups["y"]), N)
    for penalty in (None, jl.L2(0.05)):
        found = resample(jl.fit("y ~ x + g", groups, penalty=penalty), events)
        assert found.status[0] == Status.SEPARATED
        assert not np.isfinite(found.coef["Intercept"][0])


def test_firth_does_not_invent_a_lost_level(groups):
    found = resample(jl.fit("y ~ x + g", groups, penalty=jl.Firth()), without(4, 5, 6, 7))
    assert found.status[0] == Status.RANK_DEFICIENT
    assert found.coef.iloc[0].isna().tolist() == [False, False, True, False]


def test_softmax_resamples_and_lost_classes():
    X, y = simulate(N, 1)
    y[::3] = 2
    fit = jl.fit(X, y, loss="softmax")
    lacking = [np.resize(np.flatnonzero(y != k), N) for k in (2, 0)]
    found = resample(fit, [INDICES[0], *lacking])
    exact = jl.fit(X[INDICES[0]], y[INDICES[0]], loss="softmax").coef.to_numpy()
    assert_exact(found.coef.iloc[0], exact.T.ravel(), fit.se.to_numpy().T.ravel())
    assert found.status[:3].tolist() == [Status.CONVERGED, Status.SEPARATED, Status.SEPARATED]
    binary, se = textbook_newton(X[lacking[0]], y[lacking[0]])
    assert_exact(found.coef.iloc[1, :2], binary, se)
    np.testing.assert_array_equal(found.coef.iloc[1, 2:], [-inf, nan])
    np.testing.assert_array_equal(found.coef.iloc[2], [inf, nan, inf, nan])


def test_contrasts_and_risks_take_their_limits(groups):
    fit = jl.fit("y ~ x + g", groups)
    found = resample(fit, without(0, 2))  # level a has only events
    rows = groups.iloc[without(0, 2)].query("g != 'a'")
    (b, slope, c), _ = textbook_newton(np.c_[rows["x"], rows["g"] == "c"], rows["y"].to_numpy())
    contrasts = {"c - b": {"g[T.c]": 1, "g[T.b]": -1}, "b": {"g[T.b]": 1}}
    assert found.contrast(contrasts, method="percentile")["upper"].tolist() == pytest.approx(
        [c, -inf]
    )
    risk_b, risk_c = (expit(z + slope * groups["x"]).mean() for z in (b, b + c))
    plain = {"method": "percentile", "fixed_covariates": True}
    risks = found.risks("g", **plain)
    assert risks.risks["lower"].tolist() == pytest.approx([1, risk_b, risk_c])
    assert risks.ratios["lower"].tolist() == pytest.approx([risk_b, risk_c])

    risks = resample(fit, without(1, 3)).risks("g", **plain)  # and here it has none
    assert risks.risks["upper"]["a"] == 0
    assert risks.ratios["lower"].tolist() == [inf, inf]

    risks = resample(fit, without(4, 5, 6, 7)).risks("g").risks
    assert risks["n_resamples"].tolist() == [BATCH, 0, BATCH]


def test_a_risk_that_depends_on_the_direction_of_separation_is_left_out():
    X, y = simulate(N, 3)
    X[:, 1:] = 0
    X[:4, 1], X[4:8, 2], y[:8] = 1, 1, [0, 1, 0, 1] * 2
    fit = jl.fit(X, y)
    # One dummy goes to +inf and the other to −inf, and no row has both to say which is faster.
    found = resample(fit, without(0, 2, 5, 7))
    assert found.risks(fit.coef.index[2]).risks["n_resamples"].tolist() == [BATCH, 0]
    # When both go the same way, there is no doubt.
    found = resample(fit, without(0, 2, 4, 6))
    assert found.risks(fit.coef.index[2]).risks["lower"][1.0] == 1


def test_the_summary_counts_what_is_infinite_or_left_out(groups):
    indices = [without(4, 6), without(4, 5, 6, 7), *map(without, [0, 1, 4, 5, 6, 7])]
    found = resample(jl.fit("y ~ x + g", groups), indices)
    assert found.counts == {"converged": 6, "separated": 1, "rank_deficient": 1, "failed": 0}
    assert found.conf_int().loc["g[T.b]", "upper"] == inf
    assert found.conf_int("basic").loc["g[T.b]", "lower"] == -inf
    text = " ".join(str(found.summary()).split())
    assert "1 separated, 1 rank-deficient" in text
    assert "counted in the tails: g[T.b] (1)" in text
    assert "left out: g[T.b] (1)" in text


def test_a_redundant_column_stays_blank():
    X, y = simulate(N, 2)
    with pytest.warns(UserWarning, match="Redundant"):
        fit = jl.fit(np.c_[X, X.sum(axis=1)], y)
    found = resample(fit)
    assert not found.status.any()
    assert_exact(found.coef.iloc[:, :3], [textbook_newton(X[i], y[i])[0] for i in INDICES], 0.1)
    assert found.conf_int("bca").isna().all(axis=1).tolist() == [False, False, False, True]


def errors_of_refits(fit, X, y, weights, count, bend=lambda coef: (0, 0)):
    """Newton's step from each resample, in standard errors. `bend` differentiates a penalty."""
    indices = np.random.default_rng(2).integers(0, len(y), (count, len(y)))
    found, A = fit.bootstrap(indices=indices), np.c_[np.ones(len(y)), X]
    coefs, steps = found.coef.to_numpy(), []
    for rows, coef in zip(indices, coefs, strict=True):
        shares = np.bincount(rows, weights[rows], len(y)) / weights[rows].sum()
        odds = np.exp(A @ coef.reshape(-1, A.shape[1]).T)
        chances = odds / (1 + odds.sum(axis=1, keepdims=True))
        classes = np.eye(chances.shape[1] + 1)[y.astype(int), 1:]
        W = chances[:, :, None] * (np.eye(chances.shape[1]) - chances[:, None])
        hessian = np.einsum("nkl,ni,nj->kilj", W, A * shares[:, None], A, optimize=True)
        slope, curvature = bend(coef)
        gradient = ((chances - classes).T * shares @ A).ravel() + slope
        steps.append(np.linalg.solve(hessian.reshape(len(coef), -1) + curvature, gradient))
    return np.abs(steps) / coefs.std(axis=0)


def test_weights_too_small_for_float32():
    X, y = simulate(600, 3)
    weights = 1e-36 * np.random.default_rng(0).lognormal(size=600)
    assert errors_of_refits(jl.fit(X, y, sampling_weights=weights), X, y, weights, 40).max() < 1e-4


@pytest.mark.slow
def test_a_rare_class_does_not_loosen_the_refits():
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(8000, 3)), rng.integers(0, 3, 8000)
    y[:15] = 3
    assert errors_of_refits(jl.fit(X, y, loss="softmax"), X, y, np.ones(8000), 256).max() < 1e-4


@pytest.mark.slow
def test_a_penalty_that_bends_sharply():
    def bend(coef):
        size = np.sqrt(coef**2 + 1e-4)
        return 0.05 * coef / size, np.diag(0.05 * 1e-4 / size**3)

    X, y = simulate(300, 4)
    fit = jl.fit(X, y, penalty=lambda coef: 0.05 * ((coef**2 + 1e-4) ** 0.5).sum())
    assert errors_of_refits(fit, X, y, np.ones(300), 200, bend).max() < 1e-4


def test_a_resample_that_its_unpenalised_column_separates_despite_an_offset():
    X, _ = simulate(N, 2)
    y = 1.0 * (X[:, 0] > 0)
    y[:2] = 1 - y[:2]
    fit = jl.fit(X, y, penalty=jl.L2([0, 0.1]), offset=X[:, 1])
    found = resample(fit, without(0, 1))
    assert (found.status == Status.SEPARATED).all()
    assert found.coef.iloc[0, 1:].tolist() == [inf, pytest.approx(0, abs=1e-9)]
