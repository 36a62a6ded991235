"""Effects with their intervals, labelled and on the scale that users read."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.chunks import as_stored, with_intercept
from jaxlogit.errors import DataError, warn
from jaxlogit.families.family import Family, text_index
from jaxlogit.fitting.model import Model
from jaxlogit.inference import prediction, wald
from jaxlogit.inference.effects import estimands, scales
from jaxlogit.inference.effects.counterfactuals import FittedRows, Undetermined, compact, grid
from jaxlogit.inference.effects.odds_by_value import Comparisons
from jaxlogit.inference.effects.source import Source
from jaxlogit.inference.effects.subgroups import MOST_LINES, Setting
from jaxlogit.inference.fitted import Fitted
from jaxlogit.runtime.threads import batches


def coefficient_ratios(
    source: Source, method: str | None, level: float, per: Any, chosen: np.ndarray
) -> pd.DataFrame:
    """exp(coefficient), for the chosen ones among the formula's slopes."""
    fitted, model = source.fitted, source.fitted.model
    chosen, limits = chosen & model.is_effect, np.full((len(chosen), 2), np.nan)
    limits[chosen] = source.limits(method, level, chosen)
    table = pd.DataFrame(np.column_stack([source.centre(method).coef, limits]), model.index)
    table = scales.exponentiate(fitted, table, per).loc[chosen[model.is_effect]]
    table.iloc[:, 1:] = np.sort(table.iloc[:, 1:], axis=1)  # for negative units
    return table.set_axis([model.family.ratio, "lower", "upper"], axis=1)


def ratios_by_value(
    source: Source, found: Comparisons, method: str | None, level: float
) -> pd.DataFrame:
    model, (differences, index, reference) = source.fitted.model, found
    rows, outcomes = on_outcomes(model, differences)
    count = len(rows) // len(differences)
    is_same = np.tile(~differences.any(axis=1), count)
    is_known = np.tile(source.fitted.estimate.is_estimable(differences), count)
    if not len(asked := np.flatnonzero(is_known & ~is_same)):
        raise DataError("No value differs from the reference in a way that the data can tell.")
    table = source.infer(estimands.Linear(rows[asked]), method, level)
    table = table.set_axis(asked).reindex(range(len(is_same)))
    table.loc[is_same, ["estimate", "se", "lower", "upper"]] = 0.0
    if outcomes is not None:
        index = _expanded(
            pd.MultiIndex.from_product([outcomes, range(len(index))], names=[outcomes.name, None]),
            index,
        )
    return scales.from_log_scale(table.set_axis(index), str(model.family.ratio)).assign(
        reference=reference
    )


def interaction_tests(fitted: Fitted, found: Comparisons) -> pd.DataFrame | None:
    """For each column of `by`, Wald's test that the ratios are the same at all of its values."""
    differences, index, _ = found
    if index.nlevels == 1 or fitted.estimate.root is None:
        return None
    known = fitted.estimate.is_estimable(differences)
    differences, keys, tests = differences[known], index[known].to_frame(index=False), {}
    for name in (name for name in index.names[:-1] if 1 < keys[name].nunique() <= MOST_LINES):
        alike = [keys[other] for other in index.names if other != name]
        firsts = pd.Series(range(len(keys))).groupby(alike, dropna=False).transform("first")
        base = differences[firsts.to_numpy()]
        changes = np.where(np.isclose(differences, base, 1e-9, 0), 0, differences - base)
        rows = on_outcomes(fitted.model, changes)[0] * ~fitted.model.is_fixed
        tests[name] = wald.JointTest(np.nan, 0, np.nan, np.nan)
        if len(rows := rows[rows.any(axis=1)]):
            values = rows @ fitted.estimate.coef
            tests[name] = wald.joint_test(fitted.estimate, fitted.root, values, rows)
    return pd.DataFrame(list(tests.values()), pd.Index(list(tests), name="by")) if tests else None


def risks(
    source: Source,
    exposure: Any,
    values: Any,
    by: Any,
    method: str | None,
    level: float,
    rows_vary: bool,
) -> tuple[list[pd.DataFrame], Setting]:
    """The risk under each setting of the exposure, ratios and differences; and their reference."""
    rows, family = FittedRows(source.with_rows, "risks()"), source.fitted.model.family
    _require_positive_mean(family)
    settings = rows.exposures(exposure, values)

    def of_subgroup(label: Any) -> list[pd.DataFrame]:
        def infer(some: list[dict]) -> pd.DataFrame:
            build = functools.partial(_risks, by, label, some)
            return source.infer_mean(build, method, level, rows_vary)

        return _at_settings(rows, settings, infer)

    means, ratios, differences = _by_subgroup(rows, by, of_subgroup)
    found = [
        _as_means(means, "risk", family),
        scales.from_log_scale(ratios, "risk_ratio"),
        differences.rename(columns={"estimate": "risk_difference"}),
    ]
    return found, tuple(settings[:1].to_frame().to_dict("records")[0].items())


def _at_settings(
    rows: FittedRows, settings: pd.Index, infer: Callable[[list[dict]], pd.DataFrame]
) -> list[pd.DataFrame]:
    """The three parts of `StandardisedRisks`, each with its labels."""
    family, n_events = rows.model.family, len(rows.model.family.events)
    first, *others = settings.to_frame().to_dict("records")
    own_entries = rows.block.X.size if rows.kinds(list(first)) is None else 0
    bytes_each = 8.0 * (own_entries + 12 * family.n_outcomes * len(rows.weights))
    # Each batch is compared with the first setting, so memory does not grow with them.
    found, n_found = [], 0
    of_risks, of_ratios, of_differences = [], [], []  # places in `found`, as events × settings
    for some in batches(len(others), bytes_each, 2**28):
        found.append(infer([first, *others[some]]))
        places = n_found + np.arange(len(found[-1]))
        own, compared = np.split(places, [n_events * (1 + len(others[some]))])
        of_risks.append(own.reshape(n_events, -1)[:, 1 if n_found else 0 :])
        ratios, differences = compared.reshape(2, n_events, -1)
        of_ratios.append(ratios)
        of_differences.append(differences)
        n_found += len(places)

    def gathered(places: list[np.ndarray], names: pd.Index) -> pd.DataFrame:
        index = _expanded(family.by_event(pd.RangeIndex(len(names)), first=True), names)
        return everything.iloc[np.hstack(places).ravel()].set_axis(index)

    everything = pd.concat(found)
    compared = [gathered(places, settings[1:]) for places in (of_ratios, of_differences)]
    return [gathered(of_risks, settings), *compared]


def marginal_effects(
    source: Source, columns: Any, by: Any, method: str | None, level: float, rows_vary: bool
) -> tuple[pd.DataFrame, dict[str, tuple[str, Any, Any]]]:
    """The table and, for each of its lines that is no slope, the column and the two levels."""
    rows, family = FittedRows(source.with_rows, "marginal_effects()"), source.fitted.model.family
    _require_positive_mean(family)
    asked = [columns] if isinstance(columns, str) else rows.names if columns is None else columns
    as_data = [c.name for c in family.structure.data if c.is_predictor]
    if columns is not None and (given := [name for name in asked if name in as_data]):
        raise DataError(f"The loss takes {given[0]!r} as data, with no slope. Use risks().")
    asked = [name for name in dict.fromkeys(asked) if name not in as_data]
    if columns is None:  # Within one of its own levels, a category has no effect to show.
        dividing = [
            each for each in (by if isinstance(by, list | tuple) else [by]) if isinstance(each, str)
        ]
        asked = [
            name for name in asked if name not in dividing or rows.is_continuous(name)
        ] or asked
    slopes = [name for name in asked if rows.is_continuous(name)]
    levels = {name: rows.levels_of(name) for name in asked if name not in slopes}
    lines = {name: _effect_names(name, levels.get(name), rows.model) for name in asked}
    names = [line for own in lines.values() for line in own]
    if not names:
        raise DataError("Marginal effects need a predictor that varies.")
    index = family.by_event(text_index(tuple(names)), first=False)
    index = index.swaplevel() if isinstance(index, pd.MultiIndex) else index
    n_events = len(family.events)

    def places(own: list[str]) -> np.ndarray:
        """In the table, as lines × events."""
        return n_events * pd.Index(names).get_indexer(own)[:, None] + np.arange(n_events)

    def of_subgroup(label: Any) -> list[pd.DataFrame]:
        def infer(estimand: Callable, chosen: Any) -> pd.DataFrame:
            build = functools.partial(estimand, by, label, chosen)
            return source.infer_mean(build, method, level, rows_vary)

        parts = [infer(_slopes, slopes).set_axis(places(slopes).ravel())] if slopes else []
        for name in (name for name in levels if lines[name]):
            settings = grid({name: levels[name]})
            try:
                differences = _at_settings(rows, settings, functools.partial(infer, _risks))[2]
            except Undetermined as error:  # One such column need not cost the others theirs.
                if columns is not None or len(asked) == 1:
                    raise
                warn(f"{error} Its marginal effects are NaN.")
            else:
                parts.append(differences.set_axis(places(lines[name]).T.ravel()))
        if not parts:
            raise DataError("No column can change alone, so there are no marginal effects.")
        table = pd.concat(parts).reindex(range(len(index)))
        table.index, table.columns = index, text_index(("effect", *table.columns[1:]))
        return [table]

    compared = {
        line: (name, value, own[0])
        for name, own in levels.items()
        for line, value in zip(lines[name], own[1:], strict=True)
    }
    return _by_subgroup(rows, by, of_subgroup)[0], compared


def _effect_names(column: str, levels: list[Any] | None, model: Model) -> list[str]:
    """As coefficients are named: by the column alone, unless it is a category."""
    if levels is None or (list(levels) == [0, 1] and column not in model.design.levels):
        return [column]
    return [f"{column}[T.{level}]" for level in levels[1:]]


def predictions(
    source: Source, new: Any, offset: Any, method: str | None, level: float
) -> pd.DataFrame:
    model, n_events = source.fitted.model, len(source.fitted.model.family.events)
    X, offset, index = prediction.new_rows(source.fitted, new, offset)
    offset = np.zeros(X.shape[0]) if offset is None else offset
    is_known = ~np.isnan(X.sum(axis=1) + offset)
    tables, family, groups = [], model.family, np.arange(len(is_known))
    if family.predicts_by_group:
        groups = prediction.row_groups(source.fitted, new, is_known)
        is_known = groups >= 0
    if not len(known := np.flatnonzero(is_known)):
        raise DataError("There is no complete row to give an interval for.")
    known = known[np.argsort(groups[known], kind="stable")]
    # A mean that stops short of 0 or 1 is far from linear in its own log-odds.
    by_z = family.n_predictors == 1 and family.scale == "odds" and not family.has_odds
    by_z &= family.mean_range not in (None, (0, 1)) or not family.is_likelihood
    by_z &= family.has_event and not family.predicts_by_group
    parts = batches(len(known), 8.0 * n_events * source.numbers_for_each_value, 2**26)
    starts = np.searchsorted(groups[known], groups[known[[part.start for part in parts]]])
    for some in np.split(known, np.unique(starts)[1:]):  # no group is split
        rows = with_intercept(X[some], model.intercept), offset[some]
        estimand: estimands.Estimand = estimands.PredictedLogOdds(model, *rows)
        if family.predicts_by_group:
            estimand = estimands.LogOddsInGroups(model, *rows, groups[some])
        tables.append(source.infer(estimand, method, level))
        if by_z:
            z = source.infer(estimands.Predictors(model, *rows), method, level)[["lower", "upper"]]
            logs = family.log_chances(np.clip(z.to_numpy().T[:, None], -1e6, 1e6))
            tables[-1][["lower", "upper"]] = np.sort(logs[:, 1] - logs[:, 0], axis=0).T
    places = (n_events * known[:, None] + np.arange(n_events)).ravel()
    table = pd.concat(tables).set_axis(places).reindex(range(n_events * len(is_known)))
    table = table.set_axis(model.family.by_event(index, first=False))
    return _as_means(table, "probability", family)


def _as_means(table: pd.DataFrame, name: str, family: Family) -> pd.DataFrame:
    table = scales.to_mean(table, name, family)
    warn_of_impossible_risks(table.iloc[:, 0].to_numpy(), family)
    return table


def warn_of_impossible_risks(means: np.ndarray, family: Family) -> None:
    """A log or identity link does not keep the mean of a binary outcome between 0 and 1."""
    if family.scale == "odds" or family.outcome.is_number:
        return
    if len(outside := means[np.abs(means - 0.5) > 0.5 + 1e-6]):
        worst = outside[np.abs(outside - 0.5).argmax()]
        warn(
            f"{len(outside):,} of these {means.size:,} risks are outside 0 to 1, as far as "
            f"{worst:.3g}: the {family.name} model does not hold there, nor do comparisons with "
            "them. Fit the logistic model, whose risks() gives risk ratios too."
        )


def _require_positive_mean(family: Family) -> None:
    if family.scale == "identity":
        raise DataError("This mean can be negative, so it is no risk. Use contrast() on the terms.")


def on_outcomes(model: Model, differences: np.ndarray) -> tuple[np.ndarray, pd.Index | None]:
    """The change in each log-odds from some changes of the columns, and whose log-odds they are."""
    predictors, outcomes = model.family.log_odds_of(np.asarray(differences.any(axis=0)))
    rows = model.layout.from_predictors(predictors[:, None, :, None] * differences[:, None, :])
    return rows.reshape(-1, model.size), outcomes


def _risks(by: Any, label: Any, settings: list[dict], fitted: Fitted) -> estimands.Estimand:
    rows = FittedRows(fitted, "risks()").within(by, label)
    scenarios = rows.scenarios(settings)
    return estimands.StandardisedRisks(rows.model, scenarios, rows.offset, rows.shares, rows.among)


def _slopes(by: Any, label: Any, columns: Sequence[str], fitted: Fitted) -> estimands.Estimand:
    everyone = FittedRows(fitted, "marginal_effects()")
    rows = everyone.within(by, label)
    X, rates = as_stored(rows.block.X, rows.model.intercept), []
    for own in map(everyone.rates, columns):
        rates.append(compact(own if by is None or own.shape[0] == 1 else own[rows.among]))
    return estimands.MeanSlopes(rows.model, X, rates, rows.offset, rows.shares, rows.among)


def _by_subgroup(
    rows: FittedRows, by: Any, find: Callable[[Any], list[pd.DataFrame]]
) -> list[pd.DataFrame]:
    """Each of the tables that `find` gives, with the subgroups' labels as its first levels."""
    if by is None:
        return find(None)
    labels = rows.subgroups(by)[1]
    found = zip(*map(find, labels), strict=True)
    return [pd.concat(tables, keys=list(labels), names=labels.names) for tables in found]


def _expanded(positions: pd.Index, index: pd.Index) -> pd.Index:
    """`positions`, whose last level counts along `index`, with that level's own labels."""
    chosen = index[np.array(positions.get_level_values(-1), int)]
    if positions.nlevels == 1:
        return chosen
    parts = [positions.to_frame(index=False).iloc[:, :-1], chosen.to_frame(index=False)]
    return pd.MultiIndex.from_frame(pd.concat(parts, axis=1))
