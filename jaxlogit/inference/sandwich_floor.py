"""A floor under the robust variance of a curve's bends.

Where the risk is near 0 or 1, a spline can bend until it fits the few rows there. Their residuals
then vanish, and the sandwich's variance with them: with a strong term, a 5% test of a true straight
line rejects 25%. The variance that the model gives to independent rows does not collapse so.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import chdtrc

from jaxlogit.inference.covariance.sandwich import observations, root_at
from jaxlogit.inference.covariance.units import units_of
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.wald import JointTest


def lacks_floor(fitted: Fitted) -> bool:
    """Whether it needs one, and its loss does not say how much the outcomes should vary."""
    has_variance = fitted.is_likelihood or fitted.model.family.has_residuals
    return _may_collapse(fitted) and not has_variance


def _may_collapse(fitted: Fitted) -> bool:
    """Whether its errors come from a sandwich alone, and its outcomes are discrete."""
    estimate, family = fitted.estimate, fitted.model.family
    is_robust = estimate.cov_kind not in (None, "model") and estimate.dispersion is None
    return is_robust and (family.has_residuals or not family.outcome.is_number)


def with_floor(test: JointTest, members: Sequence[Fitted], rows: np.ndarray) -> JointTest:
    """The less significant of this test of those contrasts, and the test for independent rows.

    `members` are the fit, or its imputed copies. Without their rows, the test stands as it is.
    """
    first = members[0]
    if not _may_collapse(first) or lacks_floor(first) or first.data is None:
        return test
    values = np.mean([rows @ each.estimate.coef for each in members], axis=0)
    covariance = np.mean([_if_independent(each, rows) for each in members], axis=0)
    errors = np.sqrt(np.diag(covariance))
    z, correlations = values / errors, covariance / np.outer(errors, errors)
    chi2 = float(z @ np.linalg.lstsq(correlations, z)[0])
    p = chdtrc(test.df, chi2)
    return JointTest(chi2, test.df, p, np.inf) if p > test.p else test


def _if_independent(fitted: Fitted, rows: np.ndarray) -> np.ndarray:
    """The contrasts' covariance. A sampling weight enters a row's share of it twice."""
    data, family = fitted.dataset("A test of non-linearity"), fitted.model.family
    solved, is_sampled = fitted.solved or fitted.optimum, data.weight_kind == "sampling"
    bread = root_at(solved)
    root = rows @ solved.changes(bread).T
    if not is_sampled:
        return root @ root.T
    parts = (
        units_of(family, solved.problem.units, solved.theta, root @ bread, *part)
        for part in observations(data.blocks, is_sampled, family.n_predictors)
    )
    return np.sum([units.information(units.weights) for units in parts], axis=0)
