"""`fit_many`: thousands of separate fits in one call."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxlogit.api import options
from jaxlogit.api.structure import Likelihood
from jaxlogit.checks import require_level
from jaxlogit.data import frames
from jaxlogit.data import matrices as arrays
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.chunks import require_dense, take, weights_of
from jaxlogit.data.per_row import column_values
from jaxlogit.data.prepare import prepare
from jaxlogit.errors import DataError, warn
from jaxlogit.families.lookup import require_simple
from jaxlogit.fitting.method import is_too_wide
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.specification import specify
from jaxlogit.inference import wald
from jaxlogit.inference.covariance.kinds import covariance_kind
from jaxlogit.inference.resamples.plans import count_endings
from jaxlogit.inference.stacked import solve_stacked
from jaxlogit.inference.stacked_profiles import firth_figures
from jaxlogit.reports.estimates import Caption, Estimates
from jaxlogit.reports.labels import Labels
from jaxlogit.runtime.precision import in_float64
from jaxlogit.runtime.progress import progress
from jaxlogit.runtime.threads import batches, in_threads
from jaxlogit.storage import Stored


@dataclass(frozen=True, eq=False, repr=False)
class Fits(Stored, tag="fits"):
    """A row for each fit. Separated and rank-deficient ones are marked as in a bootstrap."""

    coef: pd.DataFrame
    status: pd.Series
    _se: pd.DataFrame | None
    _df: np.ndarray | float = np.inf
    _has_odds: np.ndarray | None = None  # for each column
    _is_firth: bool = False
    # For each batch with coefficients that Firth's profile serves: members, which ones, and rows.
    _profiled: tuple[tuple[np.ndarray, np.ndarray, Block], ...] = ()
    _model: Model | None = None  # if there are any

    @property
    def se(self) -> pd.DataFrame:
        if self._se is None:
            raise DataError("A penalised fit has no valid Wald errors. Bootstrap it with jl.fit.")
        return self._se

    @property
    def p_values(self) -> pd.DataFrame:
        """Shaped as `coef`. `methods` says which test gave each."""
        self._require_method(None)
        coef = self.coef.to_numpy()
        p = wald.p_values(coef, self.se.to_numpy(), np.asarray(self._df))
        return self._table(self._with_profiles(np.stack([coef, p], axis=-1), None)[..., 1])

    @property
    def methods(self) -> pd.DataFrame:
        """What gives each p-value and default interval: "wald", or "firth" for Firth's profile."""
        is_profiled = np.zeros(self.coef.shape, bool)
        for numbers, chosen, _ in self._profiled:
            is_profiled[numbers] = chosen
        return self._table(np.where(is_profiled, "firth", "wald"))

    def conf_int(self, method: str | None = None, level: float = 0.95) -> Estimates:
        """The result's `["lower"]` and `["upper"]` are each shaped as `coef`.

        By default they are as `methods` says. With "wald", they are all Wald's.
        """
        centres, lower, upper = self._intervals(method, level)
        caption = Caption("Coefficients", level, centres=centres)
        return caption(pd.concat({"lower": lower, "upper": upper}, axis=1))

    def odds_ratios(self, method: str | None = None, level: float = 0.95) -> Estimates:
        """As `conf_int`, with an `["odds_ratio"]` too, and without the intercept or splines.

        Where the limits are Firth's, so is the odds ratio.
        """
        if self._has_odds is None or not self._has_odds.any():
            raise DataError("These fits have no slopes that are log-odds. Use conf_int().")
        logs = dict(
            zip(("odds_ratio", "lower", "upper"), self._intervals(method, level), strict=True)
        )
        with np.errstate(over="ignore"):
            ratios = {k: np.exp(v.loc[:, self._has_odds]) for k, v in logs.items()}
        return Caption("Odds ratios", level)(pd.concat(ratios, axis=1))

    def _intervals(self, method: str | None, level: float) -> list[pd.DataFrame]:
        """The estimates, and their lower and upper limits."""
        self._require_method(method)
        require_level(level)
        coef = self.coef.to_numpy()
        limits = wald.limits(coef, self.se.to_numpy(), np.asarray(self._df), level)
        figures = np.concatenate([coef[..., None], limits], axis=-1)
        if method is None:
            figures = self._with_profiles(figures, float(level))
        return [self._table(figures[..., j]) for j in range(3)]

    def _with_profiles(self, figures: np.ndarray, level: float | None) -> np.ndarray:
        """Wald's figures, replaced where they should be by those of `firth_figures`."""
        if level not in self._found:
            self._found[level] = self._follow_profiles(level)
        for (numbers, chosen, _), found in zip(self._profiled, self._found[level], strict=True):
            figures[numbers] = np.where(chosen[..., None], found, figures[numbers])
        return figures

    @functools.cached_property
    def _found(self) -> dict[float | None, list[np.ndarray]]:
        return {}

    @in_float64
    def _follow_profiles(self, level: float | None) -> list[np.ndarray]:
        def of_batch(batch: tuple[np.ndarray, np.ndarray, Block]) -> np.ndarray:
            _, chosen, rows = batch
            X = np.broadcast_to(rows.X, (len(chosen), *rows.X.shape[1:]))
            return firth_figures(cast(Model, self._model), rows._replace(X=X), chosen, level)

        found, failed = [], 0
        count = sum(len(numbers) for numbers, _, _ in self._profiled)
        with progress(count, "Following profiles", at_once=False) as advance:
            results = in_threads(of_batch, self._profiled)
            for (_, chosen, _), figures in zip(self._profiled, results, strict=True):
                found.append(figures)
                failed += int(np.isnan(figures[chosen]).any(axis=-1).sum())
                advance(len(figures))
        if failed:
            warn(f"Firth's profile could not be followed for {failed:,} coefficients, left as NaN.")
        return found

    def _table(self, values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(values, self.coef.index, self.coef.columns)

    def _require_method(self, method: str | None) -> None:
        if method not in (None, "wald"):
            raise DataError(
                f"fit_many gives its default intervals or 'wald', not {method!r}. "
                "Use jl.fit for those."
            )
        if method is None and self._is_firth and self._model is None:
            raise DataError(
                "A Firth fit takes its intervals and p-values from the profile, and these fits "
                "were stored without their rows. Fit them again, or ask for conf_int('wald')."
            )

    @property
    def counts(self) -> dict[str, int]:
        return count_endings(self.status.to_numpy())

    def __repr__(self) -> str:
        endings = ", ".join(
            f"{n:,} {name.replace('_', '-')}" for name, n in self.counts.items() if n
        )
        if count := sum(int(chosen.sum()) for _, chosen, _ in self._profiled):
            endings += f". Firth's profile gives {count:,} of the p-values and intervals"
        return f"{len(self.coef):,} fits: {endings}\n\n{self.coef!r}"


@options.explaining_habits
@in_float64
def fit_many(
    model: Any,
    data: Any,
    *,
    by: Any = None,
    loss: Any = "logistic",
    penalty: Any = None,
    intercept: bool = True,
    fixed: Mapping[str, float] | None = None,
    event: Any = None,
    reference: Any = None,
    trials: Any = None,
    offset: Any = None,
    freq_weights: Any = None,
) -> Fits:
    """Fit the same model to many data sets. The keywords are those of `jl.fit`.

    Either X, y or any per-row array has a leading axis of fits, or `by` names the column (or gives
    the array) whose groups are fitted separately. Groups share one design: its levels and
    transforms are learned from all the rows.

    >>> import jaxlogit as jl
    >>> jl.fit_many("low ~ smoke", jl.datasets.birthwt(), by="race").coef["smoke"].round(2)
    race
    black    1.19
    other    0.22
    white    1.75
    Name: smoke, dtype: float64
    """
    require_simple(loss)
    likelihood = Likelihood(loss, fixed=fixed)
    labels = {"intercept": intercept, "event": event, "reference": reference}
    labels |= likelihood.reading(sparse=False, random=False)
    per_row = {"trials": trials, "offset": offset, "freq_weights": freq_weights}
    if by is None:
        dataset, index, members = _stacked(model, data, labels, per_row)
    else:
        dataset, index, members = _grouped(model, data, by, labels | per_row)
    specified = specify(dataset, likelihood.family(dataset), penalty)
    if specified.smooths:
        raise DataError("fit_many takes no s(). Call jl.fit for each, or use ns(x, df=4).")
    if is_too_wide(specified):
        raise DataError("fit_many takes at most 1,500 coefficients. Call jl.fit for each.")

    if specified.is_firth and not specified.family.is_likelihood:
        raise DataError("Firth's penalty needs cov='model' with this loss. Call jl.fit for each.")

    columns = specified.index
    coef, se, df = np.empty((3, len(index), len(columns)))
    status = np.empty(len(index), np.int8)
    profiled = []
    kind = covariance_kind(None, specified, dataset)
    solved = in_threads(lambda member: _solve(specified, kind, *member), members)
    with progress(len(index), "Fitting") as advance:
        for numbers, results, to_profile in solved:
            coef[numbers], se[numbers], df[numbers], status[numbers] = results
            profiled += to_profile
            advance(len(numbers))
    if failed := count_endings(status)["failed"]:
        warn(f"{failed:,} of {len(index):,} fits did not converge, and are NaN.")
    errors = None if specified.is_shrunk else pd.DataFrame(se, index, columns)
    names = Labels(specified)
    is_slope = specified.is_effect & [not names.is_basis(key) for key in columns]
    tables = pd.DataFrame(coef, index, columns), pd.Series(status, index, name="status"), errors
    df = np.inf if np.isinf(df).all() else df
    has_odds, kept = is_slope & specified.family.has_odds, profiled or specified.is_firth
    return Fits(
        *tables, df, has_odds, specified.is_firth, tuple(profiled), specified if kept else None
    )


def _solve(
    model: Model, kind: str | None, numbers: np.ndarray, gather: Callable[[], Block]
) -> tuple:
    """A batch's results, and what to keep of it so that its profiles can wait to be asked for."""
    batch = gather()
    *results, is_doubtful = solve_stacked(model, batch, kind)
    if not len(some := np.flatnonzero(is_doubtful.any(axis=1))):
        return numbers, results, []
    rows = take(batch, some)
    if (rows.X[0] == rows.X).all():  # many outcomes on one X need only one copy of it
        rows = rows._replace(X=rows.X[:1].copy())
    return numbers, results, [(numbers[some], is_doubtful[some], rows)]


def _in_batches(numbers: np.ndarray, cells: int) -> Iterator[np.ndarray]:
    return (numbers[some] for some in batches(len(numbers), 8.0 * cells, 2**23))


def _stacked(X: Any, y: Any, labels: dict, per_row: dict) -> tuple[Dataset, pd.Index, Iterator]:
    if isinstance(X, str):
        raise DataError("With a formula, say which column holds the groups: by='site'.")
    given = {
        role: arrays.as_array(v, role) for role, v in {"y": y, **per_row}.items() if v is not None
    }
    names = tuple(frames.as_pandas(X).columns) if frames.is_frame(X) else None
    X = arrays.as_array(X, "X")
    shapes = {"X": X.shape[:-1], **{role: values.shape for role, values in given.items()}}
    shape = max(shapes.values(), key=len)
    if len(shape) != 2 or any(own not in (shape, shape[1:]) for own in shapes.values()):
        found = ", ".join(f"{role} {own}" for role, own in (shapes | {"X": X.shape}).items())
        raise DataError(
            "X must be (fits, rows, columns) or (rows, columns), and the others (fits, rows) or "
            f"(rows,), with an axis of fits on at least one. The shapes are {found}."
        )
    if not all(shape):
        raise DataError(f"There are no fits, or they have no rows: the shape is {shape}.")
    X = arrays.as_matrix(X.reshape(int(np.prod(X.shape[:-1])), X.shape[-1])).reshape(X.shape)
    flat: dict[str, Any] = {
        role: np.broadcast_to(values, shape).ravel() for role, values in given.items()
    }
    outcomes = flat.pop("y")
    dataset = prepare(
        np.empty((len(outcomes), 0)), outcomes, **labels | {"intercept": True}, **flat
    )
    dataset = replace(dataset, design=arrays.ArrayDesign(X.shape[-1], labels["intercept"], names))
    block: Block = next(iter(dataset.blocks))
    stack = Block._make(
        None if part is None else part.reshape(shape) for part in block._replace(X=None)
    )
    stack = stack._replace(X=np.broadcast_to(X, (*shape, X.shape[-1])))

    def members() -> Iterator:
        for numbers in _in_batches(np.arange(shape[0]), shape[1] * len(dataset.design.names)):
            yield numbers, functools.partial(take, stack, numbers)

    return dataset, pd.RangeIndex(shape[0]), members()


def _grouped(model: Any, data: Any, by: Any, keywords: dict) -> tuple[Dataset, pd.Index, Iterator]:
    dataset = prepare(model, data, also_required=[by] if isinstance(by, str) else [], **keywords)
    require_dense(dataset, "fit_many")
    block: Block = next(iter(dataset.blocks))
    codes, names = pd.factorize(
        column_values(by, dataset.frame, dataset.n_rows, "by", kept=dataset.kept), sort=True
    )
    order, sizes = np.argsort(codes, kind="stable"), np.bincount(codes)
    starts, weights = np.cumsum(sizes) - sizes, weights_of(block)
    lengths = np.ceil(1.5 ** np.ceil(np.log(sizes) / np.log(1.5)))  # similar groups share a batch

    def gather(numbers: np.ndarray) -> Block:
        places = np.arange(sizes[numbers].max())
        rows = order[starts[numbers, None] + np.minimum(places, sizes[numbers, None] - 1)]
        return take(block, rows)._replace(weights=weights[rows] * (places < sizes[numbers, None]))

    def members() -> Iterator:
        for length in np.unique(lengths):
            for numbers in _in_batches(
                np.flatnonzero(lengths == length), length * len(dataset.design.names)
            ):
                yield numbers, functools.partial(gather, numbers)

    return dataset, pd.Index(names, name=by if isinstance(by, str) else None), members()
