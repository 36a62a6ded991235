"""The likelihood-ratio test between two fits, and the checks that one is nested in the other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc

from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import chosen_columns, offset_of, weights_of, with_intercept
from jaxlogit.data.grouping import is_same_grouping
from jaxlogit.data.sets import by_factor
from jaxlogit.errors import DataError
from jaxlogit.families.lookup import is_same_loss
from jaxlogit.fitting import rank
from jaxlogit.inference.covariance.between_groups import FewGroups
from jaxlogit.inference.covariance.dispersion import Dispersion
from jaxlogit.inference.covariance.kinds import OVERDISPERSED
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.likelihood.deviance import require_ratio_tests
from jaxlogit.inference.likelihood.skovgaard import ADJUSTED, adjusted_rise, needs_adjusting
from jaxlogit.runtime.memory import require_memory


def compare(first: Fitted, second: Fitted) -> pd.Series:
    small, large = sorted((first, second), key=_n_parameters)
    for fitted in (small, large):
        # The smaller model may be overdispersed only for want of the terms that are tested.
        is_excused = fitted is small and fitted.estimate.cov_kind == OVERDISPERSED
        require_ratio_tests(fitted, robust_too=not is_excused)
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
    names = small.model.layout.names
    if not (a.group is None or b.group is None):
        names = _by_grouping(small, a, large, b)
        if len({each.model.family.structure.nodes for each in (small, large)}) > 1:
            raise DataError(
                "The fits use different quadratures. Give both the same nodes=, or none."
            )
    if not is_same_loss(small.model.family, large.model.family):
        raise DataError("The fits use different losses, so neither is nested in the other.")
    if not np.array_equal(_data(small, a), _data(large, b)):
        raise DataError("The fits' losses read different columns, so neither is nested.")
    df = _n_parameters(large) - _n_parameters(small)
    a, a_intercept, few = _parts(small, a, names)
    b, b_intercept, many = _parts(large, b, large.model.layout.names)
    is_inside, is_on_bound = _against_bounds(small, names, large)
    smooths, all_smooths = ({s.term for s in each.model.smooths} for each in (small, large))
    is_inside &= smooths <= all_smooths
    is_on_bound |= smooths < all_smooths
    if not (df and is_inside and _spans(b, b_intercept, a, a_intercept) and _holds(many, few)):
        raise DataError(
            "The fits are not nested, or use different rows: one must have all that the other "
            "has, and more. Compare other fits to the same rows by their AIC."
        )
    rise = large.estimate.total * (small.estimate.mean_loss - large.estimate.mean_loss)
    chi2 = max(2 * (rise + small.model.cost_of_wiggles - large.model.cost_of_wiggles), 0)
    test, source = pd.Series({"chi2": chi2, "df": df, "p": np.nan}), large.estimate.satterthwaite
    if needs_adjusting(large):
        test[ADJUSTED] = chi2 = adjusted_rise(large.optimum, _embedded(small, large), df)
    n_terms = df - (_n_estimated(many) - _n_estimated(few)) - len(all_smooths - smooths)
    corrected, denominator = chi2, np.inf
    if isinstance(source, Dispersion) and all_smooths:
        raise DataError(
            "With overdispersion, smooths have no likelihood to compare. Use wald_tests(), or "
            "compare fits that have ns(x, df=4) in place of s(x)."
        )
    if isinstance(source, Dispersion):
        terms = _dropped(large, with_intercept(a.X, a_intercept), n_terms)
        contrasts = np.vstack([terms, _freed(large, few)])
        corrected, denominator = chi2 / source.inflation(contrasts), source.test.df
    elif isinstance(source, FewGroups) and n_terms:
        contrasts = _dropped(large, with_intercept(a.X, a_intercept), n_terms)
        if n_terms == df:
            test["p"], test["denominator_df"] = source.ratio_test(contrasts, chi2)
            return test
        # Without random effects in the smaller model, every row is independent and χ² holds.
        if small.model.family.structure.effects:
            corrected = source.as_chi2(contrasts, chi2, _wald(large, small, contrasts))

    def tail(q: int) -> float:
        if q == 0:
            return float(chi2 < 1e-8)
        is_scaled = np.isfinite(denominator)
        return fdtrc(q, denominator, corrected / q) if is_scaled else chdtrc(q, corrected)

    # A true value on a bound is estimated there half of the time (Self and Liang, 1987).
    test["p"] = (tail(df) + tail(df - 1)) / 2 if is_on_bound else tail(df)
    if np.isfinite(denominator):
        test["denominator_df"] = denominator
    return test


def _n_parameters(fitted: Fitted) -> int:
    """A smooth's wiggles are integrated out, as random effects are, and leave only their scale."""
    model = fitted.model
    wiggles = model.by_coefficient(model.wiggly_columns) & ~model.is_fixed
    return fitted.estimate.n_free - int(wiggles.sum()) + len(model.smooths)


def _by_grouping(small: Fitted, a: Block, large: Fitted, b: Block) -> Sequence[str]:
    """The small model's coefficients, with each factor named as the large one names its groups."""

    def groups(fitted: Fitted, block: Block) -> dict[str, Any]:
        names = [factor.name for factor in fitted.model.family.structure.grouping] or [""]
        return {name: rows.group for name, rows in zip(names, by_factor(block), strict=True)}

    many, endings = groups(large, b), {}
    for name, own in groups(small, a).items():
        same = next((other for other in many if is_same_grouping(own, many[other])), None)
        if same is None:
            raise DataError("The fits group their rows differently, so neither is nested.")
        endings[f"|{name})"] = f"|{same})"

    def renamed(term: str) -> str:
        ending = next((each for each in endings if term.endswith(each)), None)
        return term if ending is None else term.removesuffix(ending) + endings[ending]

    return [renamed(term) for term in small.model.layout.names]


def _freed(large: Fitted, few: dict[str, tuple]) -> np.ndarray:
    """A contrast for each parameter that only the large model estimates."""
    model, estimated = large.model, [name for name, (value, _) in few.items() if np.isnan(value)]
    is_new = model.is_special & ~model.is_fixed & ~np.isin(model.layout.names, estimated)
    return np.eye(model.size)[is_new]


def _embedded(small: Fitted, large: Fitted) -> np.ndarray:
    """θ at which the large model has the small one's linear predictors."""
    model, (a, b) = large.model, (each.rows("Comparing fits") for each in (small, large))
    layout, aliased, null = model.layout, large.estimate.aliased, large.estimate.null
    wanted = small.model.predictors(a.X, small.estimate.coef, a.offset)
    wanted = wanted - model.predictors(b.X, np.nan_to_num(model.fixed), b.offset)
    columns = np.unique(layout.columns[~model.is_fixed])
    X = with_intercept(b.X, model.intercept)[:, columns]
    sizes, table = np.maximum(np.linalg.norm(X, axis=0), 1e-300), np.zeros(layout.places.shape)
    table[:, columns] = np.linalg.lstsq(X / sizes, wanted.T, rcond=1e-13)[0].T / sizes
    # The other columns take over the part of the redundant ones.
    table -= (null @ np.linalg.solve(null[aliased], table[:, aliased].T)).T
    coef, used = np.zeros(model.size), layout.places >= 0
    coef[layout.places[used]] = (table * layout.signs[layout.places])[used]
    return large.optimum.problem.start_at(coef)


def _data(fitted: Fitted, block: Block) -> np.ndarray:
    """The columns that the loss takes as they stand."""
    n_data = fitted.model.layout.n_data
    return block.X[:, -n_data:] if n_data else np.zeros(0)


def _against_bounds(small: Fitted, names: Sequence[str], large: Fitted) -> tuple[bool, bool]:
    """Whether the small model keeps within the large one's bounds, and is held on one of them."""
    layout, is_inside, is_on_bound = large.model.layout, True, False
    for place, (lower, upper) in zip(layout.bounded, layout.bounds, strict=True):
        name, least, most = layout.names[place], 0.0, 0.0
        if name in names:
            own = names.index(name)
            least, most = small.model.bounds[own]
            if small.is_fixed[own]:
                least = most = small.model.fixed[own]
        if not large.model.is_fixed[place]:
            # A parameter that a loss lacks may stand at any default.
            is_inside &= large.model.is_special[place] or lower <= least <= most <= upper
            is_on_bound |= least == most and least in (lower, upper)
    return bool(is_inside), bool(is_on_bound)


def _n_estimated(others: dict[str, tuple]) -> int:
    return sum(bool(np.isnan(value)) for value, _ in others.values())


def _dropped(large: Fitted, kept: np.ndarray, count: int) -> np.ndarray:
    """That many contrasts of the formula's terms, which leaving only `kept` holds still."""
    free, X, sizes = _free_columns(large)
    kept = kept / np.maximum(np.linalg.norm(kept, axis=0), 1e-300)
    axes = np.linalg.svd(np.linalg.lstsq(X, kept, rcond=1e-15)[0])[0]
    contrasts = np.zeros((count, large.model.size))
    contrasts[:, free] = axes[:, len(axes) - count :].T * sizes
    return contrasts


def _wald(large: Fitted, small: Fitted, contrasts: np.ndarray) -> float:
    """Wald's statistic that the contrasts have the values at which the small model holds them."""

    def fixed_part(fitted: Fitted) -> np.ndarray:
        block = fitted.rows("Comparing fits")
        return fitted.model.predictors(block.X, fitted.estimate.coef, block.offset)[0]

    free, X, sizes = _free_columns(large)
    moves = np.linalg.lstsq(X, fixed_part(large) - fixed_part(small), rcond=1e-15)[0] / sizes
    whitened = np.linalg.lstsq(contrasts @ large.root.T, contrasts[:, free] @ moves)[0]
    return float(whitened @ whitened)


def _free_columns(fitted: Fitted) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The places of the formula's estimated terms, their columns at length 1, and the lengths."""
    model, n_main = fitted.model, fitted.model.family.n_main
    is_left_out = fitted.estimate.aliased | model.wiggly_columns
    free = np.flatnonzero(~(model.is_fixed[:n_main] | is_left_out[:n_main]))
    X = with_intercept(fitted.rows("Comparing fits").X, model.intercept)[:, free]
    sizes = np.linalg.norm(X, axis=0)
    return free, X / sizes, sizes


def _holds(large: dict[str, tuple], small: dict[str, tuple]) -> bool:
    """Whether the large model's other coefficients can take every value of the small one's."""
    same = all(k in large and np.allclose(large[k][1], column) for k, (_, column) in small.items())
    return same and all(np.isnan(v) or v == small.get(k, (0,))[0] for k, (v, _) in large.items())


def _observations(block: Block) -> np.ndarray:
    trials = block.size if block.trials is None else block.trials
    return np.stack(
        [block.y, np.ones(len(block.y)) if trials is None else trials, weights_of(block)]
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


def _parts(
    fitted: Fitted, block: Block, names: Sequence[str]
) -> tuple[Block, bool, dict[str, tuple]]:
    """The formula's own free columns, with the fixed ones as an offset, and whether they have an
    intercept. Then each other coefficient's fixed value or NaN, and its column."""
    model, columns = fitted.model, fitted.model.layout.columns

    def values(chosen: Any) -> np.ndarray:
        return chosen_columns(block.X, model.intercept, np.isin(range(model.width), chosen))

    special = np.flatnonzero(model.is_special).tolist()
    others = {names[i]: (model.fixed[i], values(columns[i])) for i in special}
    held = model.is_fixed & ~model.is_special
    offset = values(columns[held]) @ model.fixed[held] + offset_of(block)
    is_slope = (columns >= model.intercept) & (columns < model.family.n_main)
    slopes = np.unique(columns[is_slope & ~held & ~model.wiggly_columns[columns]])
    intercept = model.intercept and 0 not in columns[held]
    return block._replace(X=block.X[:, slopes - model.intercept], offset=offset), intercept, others
