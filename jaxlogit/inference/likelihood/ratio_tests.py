"""Likelihood figures and tests of a fit."""

import json
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd
from scipy.special import chdtrc, ndtri, xlogy

from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import Lazily, single_trials, weights_of, with_intercept
from jaxlogit.errors import ConvergenceError, DataError, warn
from jaxlogit.families.family import Family
from jaxlogit.families.joint import Joint
from jaxlogit.fitting import by_row, rank
from jaxlogit.fitting.joint import set_up_any
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import expand_at, solve
from jaxlogit.inference.covariance.between_groups import BetweenGroups
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.likelihood import profile
from jaxlogit.names import listing
from jaxlogit.runtime.memory import require_memory


def require_likelihood(fitted: Fitted, what: str) -> None:
    if fitted.estimate.n_imputations:
        raise DataError(f"A pooled fit has no {what}. Use wald_tests() or joint_test().")
    if not fitted.is_likelihood:
        raise DataError(
            f"There is no {what}: the loss is not a likelihood, since exp(−loss) does not sum to 1 "
            "over the outcomes. Use Wald or bootstrap intervals or, if it is a density or lacks "
            "only a constant, say so with cov='model'."
        )


def require_plain_likelihood(fitted: Fitted, what: str, robust_too: bool = True) -> None:
    require_likelihood(fitted, what)
    if fitted.model.is_shrunk:
        raise DataError(f"A penalised fit has no valid {what}. Use the bootstrap, or jl.fit_path.")
    if fitted.estimate.sample.weight_kind == "sampling" or (
        robust_too and fitted.estimate.cov_kind != "model"
    ):
        raise DataError(
            f"There is no {what} for a fit with robust errors, clusters or sampling_weights, "
            "since it would ignore them. Use wald_tests(), or Wald or bootstrap intervals."
        )


def grouping_terms(fitted: Fitted) -> np.ndarray:
    """The saturated model's loss, the constant of the log-likelihood, and the n of the BIC."""
    constants = fitted.model.family.constants if fitted.is_likelihood else None
    if not (fitted.estimate.sample.has_trials or constants):
        return np.array([0, 0, fitted.estimate.total])

    def of_block(block: Block) -> np.ndarray:
        if constants:
            (rows,) = single_trials((block,))
            return np.vstack([constants(rows.y), np.ones(len(rows.y))]) @ weights_of(rows)
        assert block.trials is not None
        parts = [by_row.saturated_loss(block), by_row.log_combinations(block), block.trials > 0]
        return np.array(parts) @ weights_of(block)

    return fitted.figure(
        "grouping",
        lambda: np.sum(list(map(of_block, fitted.dataset("The deviance").blocks)), axis=0),
    )


def has_null_model(fitted: Fitted) -> bool:
    model = fitted.model
    is_simple = model.intercept and not model.has_offset and not model.family.has_event
    return model.family.layout is None or is_simple


def null_loss(fitted: Fitted) -> float:
    """The summed loss with only the intercept and the offset."""
    model, totals = fitted.model, fitted.estimate.outcomes
    if not has_null_model(fitted):
        raise DataError("This model has no null deviance. Fit the null model, and use compare().")
    if model.intercept and not model.has_offset and model.family.is_likelihood:
        return -float(np.sum(xlogy(totals, totals / totals.sum())))
    return fitted.figure("null loss", lambda: _fitted_null_loss(fitted))


def _fitted_null_loss(fitted: Fitted) -> float:
    model, problem = fitted.model, fitted.solution("The null deviance").problem
    if not model.intercept:
        objective = problem.objective._replace(penalty=None)
        return float(expand_at(objective, np.zeros(model.size), 0).value * problem.total)
    bare = Lazily(
        lambda blocks: (b._replace(X=np.empty((len(b.y), 0))) for b in blocks), problem.blocks
    )
    blocks = tuple(bare) if problem.is_in_memory else bare
    solved = solve(set_up(replace(model, penalty=None, unpenalised=np.ones(1, bool)), blocks))
    if solved.status:
        raise ConvergenceError(f"The null model did not converge. {solved.status.advice}")
    return float(solved.end.here.value * problem.total)


def profiled(fitted: Fitted) -> np.ndarray:
    """The coefficients whose default interval is the profile."""
    model, estimate = fitted.model, fitted.estimate
    is_bounded = np.asarray(np.isfinite(model.bounds).any(axis=1))
    return model.is_firth | is_bounded & (
        estimate.cov_kind == "model" and not estimate.n_imputations
    )


def profile_intervals(
    fitted: Fitted, level: float, chosen: np.ndarray, is_default: bool
) -> np.ndarray:
    require_plain_likelihood(fitted, "profile interval")
    model, name = fitted.model, f"profile {float(level)!r}"
    name += ", adjusted" * (is_default and isinstance(fitted.estimate.satterthwaite, BetweenGroups))
    limits = np.full((len(chosen), 2), np.nan)
    for key, kept in fitted.figures.items():  # for all the coefficients, or for a list of them
        if (parts := key.partition(" of "))[0] == name:
            limits[json.loads(parts[2]) if parts[2] else slice(None)] = kept
    present = ~np.isnan(fitted.nan_if_aliased) & np.isnan(model.fixed[: len(chosen)])
    if new := np.flatnonzero(chosen & present & np.isnan(limits[:, 0])).tolist():
        solved = fitted.solution("A profile interval, unlike method='wald',")
        rows = model.functionals[new]
        moves = profile.profile_limits(solved, rows, _cutoffs(fitted, rows, level, is_default))
        limits[new] = np.clip(moves + fitted.coef[new, None], *model.bounds[new].T[..., None])
        fitted.figures[name if len(new) == len(chosen) else f"{name} of {new}"] = limits[new]
    return limits[chosen]


def is_profiled(fitted: Fitted, rows: np.ndarray, method: str | None) -> bool:
    """By default, a contrast's interval agrees with that of the coefficients that it reads."""
    if method is not None or fitted.model.family.layout is None:
        return method == "profile" or (method is None and fitted.model.is_firth)
    return bool(_is_single(rows).all() and (rows @ profiled(fitted)).all())


def profile_contrasts(
    fitted: Fitted, rows: np.ndarray, level: float, is_default: bool
) -> dict[str, np.ndarray]:
    require_plain_likelihood(fitted, "profile interval")
    solved, model = fitted.solution("A profile interval, unlike method='wald',"), fitted.model
    layout, p = model.family.layout, np.full(len(rows), np.nan)
    is_bounded = rows[:, [] if layout is None else layout.bounded].any(axis=1)
    if (is_bounded & ~_is_single(rows)).any() or rows[:, ~np.isnan(model.fixed)].any():
        raise DataError("A fixed or bounded parameter cannot be in a profiled sum. Use 'wald'.")
    limits = (rows @ fitted.estimate.coef)[:, None] + profile.profile_limits(
        solved, rows, _cutoffs(fitted, rows, level, is_default)
    )
    if (tested := ~is_bounded & rows.any(axis=1)).any():
        p[tested] = chdtrc(1, _ratios(fitted, list(rows[tested, None])))
    return {"lower": limits[:, 0], "upper": limits[:, 1], "p": p}


def _cutoffs(fitted: Fitted, rows: np.ndarray, level: float, is_default: bool) -> np.ndarray:
    """Those of χ². By default, a random effect's deviation allows for the number of groups."""
    cutoffs, source = np.full((len(rows), 2), ndtri((1 + level) / 2)), fitted.estimate.satterthwaite
    if is_default and isinstance(source, BetweenGroups):
        is_deviation = fitted.model.bounds[:, 0] == 0
        cutoffs[rows[:, is_deviation].any(axis=1)] = source.cutoffs(level, int(is_deviation.sum()))
    return cutoffs


def _is_single(rows: np.ndarray) -> np.ndarray:
    return (np.count_nonzero(rows, axis=1) == 1) & (rows.sum(axis=1) == 1)


def coefficient_tests(fitted: Fitted) -> np.ndarray:
    """The p-value of a likelihood-ratio test for each coefficient."""

    def find() -> np.ndarray:
        p, present = fitted.nan_if_aliased.copy(), ~np.isnan(fitted.nan_if_aliased)
        p[present] = chdtrc(1, _ratios(fitted, list(fitted.model.functionals[present, None, :])))
        return p

    return fitted.figure("likelihood ratios", find).copy()


def term_hypotheses(fitted: Fitted) -> dict[str, np.ndarray]:
    """For each term that no interaction contains, the contrasts that are zero without it."""
    design, null_space = fitted.model.design, fitted.estimate.null
    parts = design.parts
    terms = [term for term in parts if not any(parts[term] < other for other in parts.values())]
    hypotheses = {}
    for term in terms:
        # Only what the other terms cannot stand in for is tested.
        columns = list(design.terms[term])
        null = null_space[columns] / np.abs(null_space).max(axis=0, initial=1e-300)
        axes = np.linalg.svd(null)[0] if null.any() else np.eye(len(columns))
        rows = np.zeros((len(columns), len(design.names)))
        rows[:, columns] = axes.T
        rows = rows[np.linalg.matrix_rank(null) if null.any() else 0 :]
        hypotheses[term] = fitted.model.on_each_predictor(rows)
    is_plain = fitted.model.family.layout is None
    return {term: rows for term, rows in hypotheses.items() if len(rows) or is_plain}


def term_tests(fitted: Fitted) -> pd.DataFrame:
    require_plain_likelihood(fitted, "likelihood-ratio test")
    by_term = term_hypotheses(fitted)
    terms, hypotheses = list(by_term), list(by_term.values())
    df = np.array([len(rows) for rows in hypotheses], int)
    chi2 = _ratios(fitted, hypotheses) * (df > 0) if terms else np.zeros(0)
    p = np.where(df > 0, chdtrc(df, chi2), np.nan)
    return pd.DataFrame({"chi2": chi2, "df": df, "p": p}, pd.Index(terms))


def parallel_tests(fitted: Fitted) -> pd.DataFrame:
    model, tests = fitted.model, {}
    families = {
        k: model.family.with_free_slopes(v) for k, v in {"": (), **model.design.terms}.items()
    }
    require_plain_likelihood(fitted, "likelihood-ratio test")
    solved = fitted.solution("parallel_tests()")
    for term, family in families.items():
        wider = replace(model, family=family)
        if wider.size > model.size:
            problem = set_up_any(wider, solved.problem.blocks)
            start, cells = np.zeros(wider.size), family.layout.places  # pyright: ignore
            start[cells] = model.by_predictor(solved.coef) * family.layout.signs[cells]  # pyright: ignore
            found = solve(problem, init=start)
            rise = 2 * problem.total * (solved.end.here.value - found.end.here.value)
            df = int(problem.free.sum()) - fitted.estimate.n_free
            tests[term] = (np.nan if found.status else max(rise, 0), df)
    table = pd.DataFrame(list(tests.values()), pd.Index(list(tests)), pd.Index(["chi2", "df"]))
    if failed := [term for term, (chi2, _) in tests.items() if np.isnan(chi2)]:
        warn(f"With slopes for each threshold, the data are separated by {listing(failed)}: NaN.")
    return table.assign(p=chdtrc(table["df"].to_numpy(float), table["chi2"].to_numpy(float)))


def compare(first: Fitted, second: Fitted) -> pd.Series:
    small, large = sorted((first, second), key=lambda fitted: fitted.estimate.n_free)
    for fitted in (small, large):
        require_plain_likelihood(fitted, "likelihood-ratio test")
        if fitted.model.is_firth:
            raise DataError(
                "Two Firth fits have different penalties. Use lr_tests() of the larger."
            )
    a, b = small.rows("Comparing fits"), large.rows("Comparing fits")
    if not np.array_equal(_observations(a), _observations(b)):
        raise DataError(
            f"The fits use different rows or outcomes ({len(a.y):,} and {len(b.y):,} rows). "
            "If values are missing, fit both to the rows that are complete for the larger model."
        )
    if not (a.group is None or b.group is None):
        if not np.array_equal(a.group, b.group):
            raise DataError("The fits group their rows differently, so neither is nested.")
        if len({cast(Joint, each.model.family).structure.nodes for each in (small, large)}) > 1:
            raise DataError(
                "The fits use different quadratures. Give both the same nodes=, or none."
            )
    if not _same_loss(small.model.family, large.model.family):
        raise DataError("The fits use different losses, so neither is nested in the other.")
    df = large.estimate.n_free - small.estimate.n_free
    (a, a_intercept, few), (b, b_intercept, many) = _parts(small, a), _parts(large, b)
    if df == 0 or not (_spans(b, b_intercept, a, a_intercept) and _holds(many, few)):
        raise DataError(
            "The fits are not nested, or use different rows: one must have all that the other "
            "has, and more. Compare other fits to the same rows by their AIC."
        )
    chi2 = max(2 * large.estimate.total * (small.estimate.mean_loss - large.estimate.mean_loss), 0)
    p = chdtrc(df, chi2)
    # A true value on a bound is estimated there half of the time (Self and Liang, 1987).
    bounds = dict(zip(large.model.labels, large.model.bounds.tolist(), strict=True))
    if any(np.isnan(v) and few.get(k, (0,))[0] in bounds[k] for k, (v, _) in many.items()):
        p = (p + (chdtrc(df - 1, chi2) if df > 1 else chi2 < 1e-8)) / 2
    return pd.Series({"chi2": chi2, "df": df, "p": p})


def _parts(fitted: Fitted, block: Block) -> tuple[Block, bool, dict[str, tuple]]:
    """The formula's own free columns, with the fixed ones as an offset, and whether they have an
    intercept. Then each other coefficient's fixed value or NaN, and its column."""
    model, layout = fitted.model, fitted.model.family.layout
    if layout is None:
        return block, model.intercept, {}
    X, fixed, columns = with_intercept(block.X, model.intercept), model.fixed, layout.columns
    is_main = model.is_effect | (columns < model.intercept)
    is_alone = is_main & (np.bincount(columns)[columns] == 1)
    others = {layout.names[i]: (fixed[i], X[:, columns[i]]) for i in np.flatnonzero(~is_alone)}
    held = is_alone & ~np.isnan(fixed)
    offset = X[:, columns[held]] @ fixed[held] + (0 if block.offset is None else block.offset)
    free = np.unique(columns[is_main & ~held])
    intercept = model.intercept and 0 not in columns[held]
    return block._replace(X=X[:, free[free >= model.intercept]], offset=offset), intercept, others


def _holds(large: dict[str, tuple], small: dict[str, tuple]) -> bool:
    """Whether the large model's other coefficients can take every value of the small one's."""
    same = all(k in large and np.allclose(large[k][1], column) for k, (_, column) in small.items())
    return same and all(np.isnan(v) or v == small.get(k, (0,))[0] for k, (v, _) in large.items())


def _observations(block: Block) -> np.ndarray:
    trials = block.size if block.trials is None else block.trials
    return np.stack(
        [block.y, np.ones(len(block.y)) if trials is None else trials, weights_of(block)]
    )


def _same_loss(a: Family, b: Family) -> bool:
    if a.layout is not None or b.layout is not None:
        z = np.linspace(-2, 2, 5)
        return a.given == b.given and (
            isinstance(a.given, str)
            or a.layout is None
            or b.layout is None
            or np.allclose(a.probe(z), b.probe(z))
        )
    probe = np.sin(np.arange(5.0 * a.n_predictors)).reshape(-1, 5) * 2
    return a.n_predictors == b.n_predictors and np.allclose(
        a.log_chances(probe), b.log_chances(probe)
    )


def _spans(large: Block, intercept: bool, small: Block, small_intercept: bool) -> bool:
    """Whether the large model's columns can give every linear predictor of the small one."""
    n, width = large.X.shape
    require_memory(16.0 * n * (width + small.X.shape[1]), "comparing fits", "Use lr_tests().")
    first, second = (np.zeros(n) if b.offset is None else b.offset for b in (small, large))
    own, others = with_intercept(large.X, False), with_intercept(small.X, small_intercept)
    both = np.column_stack([own, others, first - second])
    columns = np.ones(both.shape[1] + intercept, bool)
    return (
        not rank.span((large._replace(X=both),), intercept, columns).kept[width + intercept :].any()
    )


def _ratios(fitted: Fitted, hypotheses: list[np.ndarray]) -> np.ndarray:
    return profile.likelihood_ratios(fitted.solution("A likelihood-ratio test"), hypotheses)
