import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import expit
from support import textbook_newton

import jaxlogit as jl


@pytest.mark.parametrize("n_levels", [15, 150])
def test_levels_left_with_one_outcome_or_none(n_levels):
    rng, n = np.random.default_rng(0), 6 * n_levels
    data = pd.DataFrame({"x": rng.normal(size=n), "level": np.arange(n) // 6})
    data["y"] = np.where(np.arange(n) % 6 < 2, np.arange(n) % 2, rng.random(n) < expit(data.x))
    indices = rng.integers(0, n, (12, n))
    indices[0] = np.where(indices[0] < 6, 1, indices[0])  # the reference is left with events
    indices[1] = np.where(indices[1] // 6 == 3, 0, indices[1])  # a level is lost
    draws = jl.fit("y ~ x + C(level)", data).bootstrap(indices=indices).coef.to_numpy()

    for draw, rows in zip(draws, indices, strict=True):
        share = data.iloc[rows].groupby("level").y.mean().reindex(range(n_levels)).to_numpy()
        mixed = np.flatnonzero((share > 0) & (share < 1))
        kept = data.iloc[rows].query("level in @mixed")
        X = np.column_stack([kept.x, kept.level.to_numpy()[:, None] == mixed[1:]])
        coef, se = textbook_newton(X, kept.y.to_numpy())
        logits = np.where(np.isnan(share), np.nan, np.where(share == 1, np.inf, -np.inf))
        logits[mixed] = coef[0] + np.append(0, coef[2:])
        with np.errstate(invalid="ignore"):
            expected = [logits[0], coef[1], *(logits[1:] - logits[0])]
        assert draw == approx(expected, abs=1e-4 * se.min(), nan_ok=True)
