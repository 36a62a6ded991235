"""Records as plain data and back, by tags that do not depend on where a class lives.

To store a new dataclass or NamedTuple, give it a tag in `WITHOUT_ROWS` or `FORMS`. A result that
users hold takes its tag as a `Stored` class. A new field needs only a default, which older files
then take. Any other change to a tag or a field needs an entry in `migration.py`.
"""

import contextlib
import dataclasses
import math
import pathlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxlogit.core import losses, penalties
from jaxlogit.core.parameters import Parameter
from jaxlogit.data import blocks, levels, responses
from jaxlogit.data.complete_rows import CompleteRows
from jaxlogit.data.formulas import design, expressions, factors, learning
from jaxlogit.data.further import Further, MultiPredictorDesign
from jaxlogit.data.loss_columns import LossColumn
from jaxlogit.data.matrices import ArrayDesign
from jaxlogit.families.bounds import BoundedTerm
from jaxlogit.families.family import Family, Structure
from jaxlogit.files import parquet
from jaxlogit.fitting.limits import Recession
from jaxlogit.fitting.model import CustomPenalty, Model, Prior, Smooth
from jaxlogit.fitting.refit import Refits
from jaxlogit.inference.covariance.between_groups import BetweenGroups, FewestGroups
from jaxlogit.inference.covariance.dispersion import Dispersion, PearsonTest
from jaxlogit.inference.covariance.imputations import BarnardRubin
from jaxlogit.inference.covariance.leverage import Spectra
from jaxlogit.inference.covariance.satterthwaite import Satterthwaite
from jaxlogit.inference.covariance.several_ways import FewestDegrees
from jaxlogit.inference.estimates import Estimate
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.resamples.plans import Recipe
from jaxlogit.inference.resamples.schemes import Population
from jaxlogit.runtime.precision import in_float64
from jaxlogit.storage import functions, registry, trimming
from jaxlogit.storage.values import VALUES, Form, form, newer


def record(
    kind: Any, parts: Callable = lambda value: value, build: Any = None, without: str = ""
) -> Form:
    """A dataclass or NamedTuple, field by field. `parts` may first replace it with another."""
    names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
    names = [name for name in names if name != without]

    def by_name(value: Any) -> dict[str, Any]:
        value = parts(value)
        return {name: getattr(value, name) for name in names}

    return Form(kind, by_name, build or kind, frozenset(names))


def _attributes(kind: type, built: type, *names: str) -> Form:
    def build(**parts: Any) -> Any:
        value = object.__new__(built)
        vars(value).update(parts)
        return value

    return Form(kind, lambda v: {name: getattr(v, name) for name in names}, build, frozenset(names))


# Our own functions that a record may hold.
FUNCTIONS: dict[str, Callable] = {
    "plain spelling": levels.plain,
    "spelling among truths": levels._spelling_among_truths,
    "spelling among others": levels._spelling_among_others,
    "conditional": losses.conditional,
    "squared_error": losses.squared_error,
    **losses.BY_NAME,
}
_FUNCTION_TAGS = {id(function): tag for tag, function in FUNCTIONS.items()}

# All that a JSON file may hold.
WITHOUT_ROWS: dict[str, Form] = VALUES | {
    "model": record(Model, functions.with_probed_penalty, functions.traced_model),
    "family": form(Family, functions.family_parts, functions.traced_family),
    "structure": record(Structure),
    "parameter": record(Parameter),
    "bounded term": record(BoundedTerm),
    "joint design": record(MultiPredictorDesign),
    "further": record(Further),
    "loss column": record(LossColumn),
    "between groups": record(BetweenGroups),
    "fewest groups": record(FewestGroups),
    "grouping factor": record(blocks.GroupingFactor),
    "outcome": record(blocks.Outcome),
    "l1": record(penalties.L1),
    "l2": record(penalties.L2),
    "elastic net": record(penalties.ElasticNet),
    "firth": record(penalties.Firth),
    "custom penalty": record(CustomPenalty),
    "smooth": record(Smooth),
    "prior": record(Prior, without="traced"),
    "array design": record(ArrayDesign),
    "formula design": record(design.FormulaDesign),
    "numeric factor": record(factors.NumericFactor),
    "boolean factor": record(factors.BooleanFactor),
    "category factor": record(factors.CategoryFactor),
    "coding": record(factors.Coding),
    "expression": record(expressions.Expression),
    "text column": record(expressions._Text),
    "levels": record(levels.Levels),
    "estimate": record(Estimate),
    "sample": record(blocks.Sample),
    "satterthwaite": record(Satterthwaite, Satterthwaite.without_rows),
    "pearson test": record(PearsonTest),
    "dispersion": record(Dispersion),
    "fewest degrees": record(FewestDegrees),
    "barnard rubin": record(BarnardRubin),
    "spectra": record(Spectra),
}

FORMS: dict[str, Form] = WITHOUT_ROWS | {
    "satterthwaite": record(Satterthwaite),
    "fitted": record(Fitted, trimming.only_what_is_read, without="solved"),
    "dataset": record(blocks.Dataset),
    "block": record(blocks.Block),
    "strata": record(blocks.Strata),
    "population": record(Population),
    "recipe": record(Recipe),
    "refits": record(Refits),
    "limit": record(Recession),
    "stream": record(learning.FormulaBlocks, trimming.bare_stream),
    "per row": record(learning._PerRow),
    "response": record(responses.Response),
    "request": record(responses.Request),
    "complete rows": _attributes(
        CompleteRows, trimming.RereadRows, "table", "chunk_sizes", "n_rows", "n_dropped", "kept"
    ),
    "parquet files": _attributes(
        parquet.ParquetFiles, parquet.ParquetFiles, "_files", "chunk_rows", "n_rows", "columns"
    ),
    "parquet file": record(parquet._File),
    "file path": form(pathlib.Path, lambda path: (str(path),), lambda text: pathlib.Path(text)),
}


def with_results() -> dict[str, Form]:
    return FORMS | {tag: record(kind) for tag, kind in registry.RESULTS.items()}


def _for_pickle(value: Any) -> Any:
    if type(value).__module__.startswith("jaxlogit."):
        raise TypeError(f"{type(value).__name__} needs a tag in jaxlogit.storage.records.")
    if isinstance(value, jax.stages.Wrapped):
        name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '')}"
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            return _ByName(name) if pkgutil.resolve_name(name) is value else value
    return value  # the user's own function or label


@dataclasses.dataclass
class _ByName:
    """A function under `jax.jit`, such as `jax.nn.sigmoid`, which pickle cannot find itself."""

    name: str

    def __reduce__(self) -> tuple:
        return pkgutil.resolve_name, (self.name,)


@in_float64
def flatten(root: Any, forms: Mapping[str, Form], foreign: Callable = _for_pickle) -> Any:
    """Lists, and dicts that each name their "type". `foreign` stores what has no form."""
    tags = {each.kind: tag for tag, each in forms.items()}
    done: dict[int, tuple] = {}  # what is shared stays so. Holding a value keeps its id its own

    def visit(value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (str, int, bool) or (kind is float and math.isfinite(value)):
            return value
        if kind is tuple:
            return list(map(visit, value))
        if isinstance(value, np.ndarray) and value.dtype.kind != "O" and foreign is _for_pickle:
            return np.asarray(value)
        if id(value) not in done:
            done[id(value)] = tagged(value), value
        return done[id(value)][0]

    def tagged(value: Any) -> Any:
        if id(value) in _FUNCTION_TAGS:
            return {"type": "function", "name": _FUNCTION_TAGS[id(value)]}
        tag = next((tags[kind] for kind in type(value).__mro__ if kind in tags), None)
        if tag is None:
            return foreign(value)
        return {"type": tag} | {k: visit(part) for k, part in forms[tag].parts(value).items()}

    return visit(root)


@in_float64
def rebuild(root: Any, forms: Mapping[str, Form], with_results: bool = False) -> Any:
    done: dict[int, Any] = {}

    def visit(plain: Any) -> Any:
        if type(plain) is list:
            return tuple(map(visit, plain))
        if type(plain) is not dict:
            return plain
        if id(plain) not in done:
            done[id(plain)] = built(**plain)
        return done[id(plain)]

    def built(type: str, **parts: Any) -> Any:
        if type == "function" and parts["name"] in FUNCTIONS:
            return FUNCTIONS[parts["name"]]
        form = forms.get(type)
        if form is None and with_results and (kind := registry.result_class(type)):
            form = record(kind)
        if form is None:
            raise newer(f"{type!r}")
        parts = {name: part for name, part in parts.items() if name not in form.retired}
        if unknown := sorted(parts.keys() - form.names):
            raise newer(f"{type}'s {unknown[0]!r}")
        return form.build(**{name: visit(part) for name, part in parts.items()})

    return visit(root)
