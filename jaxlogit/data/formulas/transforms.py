"""The functions that a formula can call: formulaic's, some of R's, and NumPy as `np`."""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxlogit.data.formulas import smooths, splines, summaries
from jaxlogit.data.levels import lower
from jaxlogit.errors import DataError


class Category(NamedTuple):
    """What `C(...)` returns. Coding waits until the levels of all rows are known."""

    data: Any
    contrasts: Any = None
    levels: Iterable[Any] | None = None
    spans_intercept: bool = True
    reference: Any = None


def factor(x: Any, levels: Iterable[Any] | None = None, labels: Any = None) -> Category:
    if labels is not None:
        if levels is None or len(levels := list(levels)) != len(labels):
            raise ValueError(
                "labels needs as many levels, as in levels=c(0, 1), labels=c('a', 'b')."
            )
        values = pd.Series(np.asarray(x), getattr(x, "index", None))
        if len(others := values.loc[~values.isin(levels)]):
            raise DataError(f"In factor(), {others.iloc[0]} is not among the levels.", others.index)
        x = values.map(dict(zip(levels, labels, strict=True))).to_numpy()
        levels = dict.fromkeys(labels)
    category = x if isinstance(x, Category) else Category(x)
    return category if levels is None else category._replace(levels=levels)


def relevel(x: Any, ref: Any) -> Category:
    return factor(x)._replace(reference=ref)


def cut(
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    *,
    _state: Any,
    _counts: Any = None,
) -> pd.Categorical:
    """R's intervals, with its labels. A number of `breaks` divides the fitted range equally."""
    rows, x = pd.Series(x).index, np.asarray(x, np.float64)
    if np.size(breaks) == 1 and not _state:
        if not 2 <= (count := int(np.ravel(breaks)[0])) <= 1000:
            raise ValueError("the number of intervals must be from 2 to 1,000.")
        _state["breaks"] = np.linspace(x.min(), x.max(), count + 1)
        _state["breaks"][[0, -1]] += np.array([-1, 1]) * np.ptp(x) / 1000
    breaks = np.sort(np.asarray(_state.get("breaks", breaks), np.float64))
    if len(np.unique(breaks)) < len(breaks):
        raise ValueError("the breaks must all differ.")
    if labels is None:
        spellings = ([f"{b:.{digits}g}" for b in breaks] for digits in range(dig_lab, dig_lab + 17))
        ends = [e.replace("inf", "Inf") for e in next(s for s in spellings if len({*s}) == len(s))]
        labels = [f"({a},{b}]" if right else f"[{a},{b})" for a, b in itertools.pairwise(ends)]
        if include_lowest:
            closed = 0 if right else -1
            labels[closed] = f"[{labels[closed][1:-1]}]"
    if np.size(labels) != len(breaks) - 1 or isinstance(labels, bool):
        raise ValueError(f"labels must name each of the {len(breaks) - 1} intervals.")
    codes = np.searchsorted(breaks, x, "left" if right else "right") - 1
    if include_lowest:
        codes[x == breaks[0 if right else -1]] = 0 if right else len(breaks) - 2
    if (outside := (codes < 0) | (codes == len(breaks) - 1)).any():
        raise DataError(
            f"In cut(), {x[outside][0]:g} lies in no interval. Widen the breaks, as with -Inf and "
            "Inf, or give include.lowest=TRUE.",
            rows[outside],
        )
    return pd.Categorical.from_codes(codes, pd.Index(labels), ordered=True)


_BUILT_IN = (abs, bool, float, int, len, list, max, min, range, round, str, sum)
_BARE = "log10 log2 log1p exp exp2 expm1 sqrt sin cos tan tanh floor sign trunc mean median"
_OWN: dict[str, Any] = {
    **{f.__name__: f for f in (*_BUILT_IN, lower, factor, relevel, cut)},
    **{f.__name__: f for f in (splines.bs, splines.ns, splines.poly, smooths.s)},
    **{"scale": summaries.scale, "standardize": summaries.standardize},
    "center": partial(summaries.scale, scale=False),
    **{name: partial(splines.cubic, name) for name in ("cr", "cs", "cc")},
    **{name: getattr(np, name) for name in _BARE.split()},
    **{"np": np, "TRUE": True, "FALSE": False, "Inf": np.inf, "C": Category, "as_factor": factor},
    **{"ceiling": np.ceil, "pmin": np.minimum, "pmax": np.maximum, "ifelse": np.where},
    "is_na": pd.isna,
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    "I": lambda x: x,
    "c": lambda *values: [each for v in values for each in (v if np.ndim(v) else [v])],
    "exp10": lambda x: np.power(10.0, x),  # formulaic's has base and power swapped
}
# Not lag, since each row is coded from its own values, nor hashed, which hides unseen levels.
FORMULAIC = {"contr", "Treatment", "Poly", "Sum", "Helmert", "Diff"}

NAMES = {*_OWN, *FORMULAIC}
CATEGORIES = ("C", "factor", "as_factor", "relevel", "lower")
STATEFUL = ("center", "scale", "standardize", "poly", "bs", "ns", "cr", "cs", "cc", "s", "cut")
RECODINGS = (*CATEGORIES, *STATEFUL)


def functions(names: Iterable[str]) -> dict[str, Any]:
    """Those of `names` that a formula can use. formulaic is slow to load, and seldom needed."""
    known = NAMES.intersection(names)
    if known <= _OWN.keys():
        return {name: _OWN[name] for name in known}
    from formulaic.transforms import TRANSFORMS

    return {name: _OWN[name] if name in _OWN else TRANSFORMS[name] for name in known}
