"""Likelihood-ratio tests of a fit's coefficients and terms."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from jaxlogit.errors import warn
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import solve, standing_at
from jaxlogit.inference.covariance.between_groups import FewGroups
from jaxlogit.inference.covariance.dispersion import Dispersion
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.likelihood.deviance import require_ratio_tests
from jaxlogit.inference.likelihood.nesting import compare
from jaxlogit.inference.likelihood.restricted import restricted_fits
from jaxlogit.inference.likelihood.skovgaard import ADJUSTED, adjusted_rise, needs_adjusting
from jaxlogit.inference.smooths import tested_wiggles
from jaxlogit.names import listing


def coefficient_tests(fitted: Fitted) -> np.ndarray:
    """The p-value of a likelihood-ratio test for each coefficient."""

    def find() -> np.ndarray:
        present = ~np.isnan(fitted.nan_if_aliased) & ~fitted.is_fixed
        p = np.full(len(present), np.nan)
        p[present] = single_tests(fitted, fitted.model.functionals[present])
        return p

    return fitted.cached("likelihood ratios", find).copy()


def single_tests(fitted: Fitted, contrasts: np.ndarray) -> np.ndarray:
    """The p-value that each one is zero."""
    hypotheses, dispersion = list(contrasts[:, None]), fitted.estimate.dispersion
    rises, _ = _restricted(fitted, hypotheses)
    if dispersion is None:
        return chdtrc(1, rises)
    return np.array(
        [dispersion.ratio_test(*pair)[0] for pair in zip(hypotheses, rises, strict=True)]
    )


def term_hypotheses(fitted: Fitted) -> dict[str, np.ndarray]:
    """For each term that no interaction contains, the contrasts that are zero without it."""
    model, design, null_space = fitted.model, fitted.model.design, fitted.estimate.null
    parts = design.parts
    terms = [term for term in parts if not any(parts[term] < other for other in parts.values())]
    hypotheses = {}
    for term in terms:
        # Only what the other terms cannot stand in for is tested.
        columns = [j for j in design.terms[term] if not model.wiggly_columns[j]]
        null = null_space[columns] / np.abs(null_space).max(axis=0, initial=1e-300)
        axes = np.linalg.svd(null)[0] if null.any() else np.eye(len(columns))
        rows = np.zeros((len(columns), len(design.names)))
        rows[:, columns] = axes.T
        rows = rows[np.linalg.matrix_rank(null) if null.any() else 0 :]
        rows = model.on_each_predictor(np.vstack([rows, tested_wiggles(model, term)]))
        # In a table of slopes, a term that is wholly redundant keeps its line, with no df.
        if len(rows) or (model.layout.is_table and not model.fixed_columns[columns].all()):
            hypotheses[term] = rows
    return hypotheses


def term_tests(fitted: Fitted) -> pd.DataFrame:
    require_ratio_tests(fitted)
    by_term = term_hypotheses(fitted)
    bounded = [term for term, rows in by_term.items() if rows[:, fitted.model.layout.bounded].any()]
    table = linear_tests(fitted, {k: rows for k, rows in by_term.items() if k not in bounded})
    for term in bounded:
        table.loc[term] = _bounded_test(fitted, by_term[term])
    return table.loc[list(by_term)].astype({"df": int})


def allows_zero(fitted: Fitted, contrasts: np.ndarray) -> bool:
    """Whether the bounds of their coefficients do. If not, there is nothing to test."""
    layout = fitted.model.layout
    lower, upper = layout.bounds[contrasts[:, layout.bounded].any(axis=0)].T
    return bool(np.all((lower <= 0) & (upper >= 0)))


def _bounded_test(fitted: Fitted, contrasts: np.ndarray) -> pd.Series:
    """As `compare` with the fit that holds the term at zero, which allows for the bound."""
    if not allows_zero(fitted, contrasts):
        return pd.Series({"df": len(contrasts)})
    model, is_held = fitted.model, contrasts.any(axis=0)
    zeros = dict.fromkeys(np.array(model.layout.names)[is_held].tolist(), 0.0)
    problem = set_up(replace(model, family=model.family.with_fixed(zeros)), fitted.problem.blocks)
    solved = solve(problem, init=np.where(is_held, 0, fitted.estimate.coef))
    if solved.status:
        warn(f"The fit without {listing(list(zeros))} did not converge, so its test is NaN.")
        return pd.Series({"df": len(contrasts)})
    return compare(fitted, Fitted.of(solved, fitted.dataset("A likelihood-ratio test"), "model"))


def linear_tests(fitted: Fitted, by_term: dict[str, np.ndarray]) -> pd.DataFrame:
    terms, hypotheses = list(by_term), list(by_term.values())
    df = np.array([len(rows) for rows in hypotheses], int)
    chi2, points = _restricted(fitted, hypotheses)
    chi2 = chi2 * (df > 0)
    table = pd.DataFrame({"chi2": chi2, "df": df, "p": np.nan}, pd.Index(terms))
    if needs_adjusting(fitted):
        chi2 = [adjusted_rise(fitted.optimum, *pair) for pair in zip(points, df, strict=True)]
        table[ADJUSTED] = chi2
    table["p"] = np.where(df > 0, chdtrc(df, chi2), np.nan)
    if isinstance(source := fitted.estimate.satterthwaite, FewGroups | Dispersion):
        tests = [
            source.ratio_test(rows, rise) if len(rows) else (np.nan, np.nan)
            for rows, rise in zip(hypotheses, chi2, strict=True)
        ]
        table[["p", "denominator_df"]] = np.reshape(tests, (-1, 2))
    return table


def parallel_tests(fitted: Fitted) -> pd.DataFrame:
    model, tests = fitted.model, {}
    families = {
        term: model.family.with_free_slopes([j for j in columns if not model.wiggly_columns[j]])
        for term, columns in {"": (), **model.design.terms}.items()
    }
    require_ratio_tests(fitted)
    solved, adjusted, is_adjusted = fitted.solution("parallel_tests()"), {}, needs_adjusting(fitted)
    for term, family in families.items():
        wider = replace(model, family=family)
        if wider.size > model.size:
            problem = set_up(wider, solved.problem.blocks)
            start, places = np.zeros(wider.size), wider.layout.places
            start[places] = model.layout.by_predictor(solved.coef) * wider.layout.signs[places]
            found = solve(problem, init=start)
            rise = 2 * problem.total * (solved.end.here.value - found.end.here.value)
            df = int(problem.free.sum()) - fitted.estimate.n_free
            tests[term] = (np.nan if found.status else max(rise, 0), df)
            if is_adjusted and not found.status:
                there = standing_at(found.problem, found.coef)
                adjusted[term] = adjusted_rise(there, there.problem.start_at(start), df)
    table = pd.DataFrame(list(tests.values()), pd.Index(list(tests)), pd.Index(["chi2", "df"]))
    if failed := [term for term, (chi2, _) in tests.items() if np.isnan(chi2)]:
        warn(f"With slopes for each threshold, the data are separated by {listing(failed)}: NaN.")
    chi2 = pd.Series(adjusted, table.index, float) if is_adjusted else table["chi2"]
    table["p"] = chdtrc(table["df"].to_numpy(float), chi2.to_numpy(float))
    return table.assign(**{ADJUSTED: chi2}) if is_adjusted else table


def _restricted(fitted: Fitted, hypotheses: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    if not hypotheses:
        return np.zeros(0), np.zeros(0)
    rises, points = restricted_fits(fitted.solution("A likelihood-ratio test"), hypotheses)
    if np.isnan(rises).any():
        warn("A fit without one of the terms failed, so its test is NaN. Use wald_tests() for it.")
    return rises, points
