"""Every older stored format, turned into today's as it is read.

Pickles of format 2 and JSON models of version 1 are tagged records, some of which have changed.

Pickles of format 1 name each class by the module that it lived in at the time, as did those of the
smaller results until format 3. Those modules are supplied here, on demand, so that plain
`pickle.load` opens such a file. Their classes take the old state and turn into today's.

This module is imported with the package, so it loads nothing heavy until it is needed.
"""

import dataclasses
import functools
import importlib
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from typing import Any

# By tag: the fields of format 2 that are gone, and those that have another name.
_RETIRED = {
    "fitted": {"solved"},
    "model": {"as_wide"},
    "structure": {"columns", "intercept", "n_main"},
}
_RENAMED = {"fitted": ("figures", "cache"), "limit": ("heading", "direction_in_span")}

# Where the contents of each module went. None: its classes survive only as their attributes.
_MOVED = {
    "api.estimands": "api.effects",
    "api.report": "reports.report",
    "data.arrays": "data.matrices",
    "data.dataset": "data.blocks",
    "data.design": "data.formulas.design",
    "data.expressions": "data.formulas.expressions",
    "data.factors": "data.formulas.factors",
    "data.files": "files.reading",
    "data.formula_data": "data.formulas.learning",
    "data.labels": "data.levels",
    "data.parquet": "files.parquet",
    "data.response": "data.responses",
    "data.tables": "data.complete_rows",
    "derivatives.report": "derivatives.check_report",
    "evaluation.result": "evaluation.evaluation",
    "inference.basis": None,
    "inference.estimate": None,
    "inference.limits": None,
    "inference.rank": None,
    "inference.refit": None,
    "inference.resampling": "inference.resamples.schemes",
    "inference.rows": "data.chunks",
    "inference.separation": None,
    "inference.setup": None,
    "model": "api",
    "model.bootstrap": "api.bootstrap",
    "model.diagnostics": "api.diagnostics",
    "model.effects": "api.effects",
    "model.fitted": None,
    "model.fitting": "api.fit",
    "model.many": "api.fit_many",
    "model.path": "api.fit_path",
    "model.report": "reports.report",
    "model.result": "api.result",
}


def earlier_forms(forms: Mapping[str, Any]) -> dict[str, Any]:
    """Today's forms, changed to read format 2. They pass over the solver's state, which it held."""
    changed = {tag: forms[tag]._replace(retired=_RETIRED[tag]) for tag in _RETIRED.keys() & forms}
    for tag, (old, new) in _RENAMED.items():
        if tag in forms:
            changed[tag] = _renaming(changed.get(tag, forms[tag]), old, new)
    family = forms["family"]
    changed["family"] = family._replace(build=functools.partial(_family, family.build))
    return {**forms, **changed}


def _renaming(form: Any, old: str, new: str) -> Any:
    def build(**parts: Any) -> Any:
        return form.build(**{new if name == old else name: part for name, part in parts.items()})

    return form._replace(build=build, names=form.names | {old})


def _family(
    build: Any, loss: Any, outcome: Any, traits: dict, values: Any, mean: Any = None
) -> Any:
    """Only some families had a structure, among their traits."""
    import numpy as np

    from jaxlogit.families.family import Structure
    from jaxlogit.families.lookup import name_of

    traits = dict(traits)
    structure = traits.pop("structure", None)
    if structure is not None:
        values = None if name_of(loss) else values  # a built-in loss was tried too, in its own way
        del traits["is_convex"], traits["is_monotone"]  # they were never looked into
        is_simple = not (structure.parameters or structure.within or structure.takes_trials)
        if is_simple and not outcome.is_number and values is not None:
            values = np.vstack([values[0] * np.nan, values])  # it was tried only for events
    return build(loss, outcome, structure or Structure(), traits, values, mean)


class _Fields(tuple):
    """A NamedTuple of the time, as its values."""

    def __new__(cls, *values: Any) -> "_Fields":
        return super().__new__(cls, values)


class _RetiredModules:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith("jaxlogit.") and name.removeprefix("jaxlogit.") in _MOVED:
            loader: Any = self
            return ModuleSpec(name, loader, is_package=name == "jaxlogit.model")
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        module.__getattr__ = functools.partial(_find, module.__name__.removeprefix("jaxlogit."))


def install() -> None:
    sys.meta_path.append(_RetiredModules())


@functools.cache
def _find(module: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if (module, name) == ("model.fitted", "_load"):
        return _fitted
    if module in ("inference.estimate", "inference.basis"):
        return _Fields
    if (home := _MOVED[module]) is None:
        return SimpleNamespace
    found = getattr(importlib.import_module(f"jaxlogit.{home}"), name)
    return _turning_into(found) if dataclasses.is_dataclass(found) else found


def _turning_into(kind: Any) -> type:
    """Through the constructor, so that newer fields get their defaults and caches are dropped."""

    class Old:
        def __setstate__(self, state: dict[str, Any]) -> None:
            if "_refits" in state:
                state = state | {"_refits": _refits(state["_refits"], state["_fitted"].model)}
            names = state.keys() & {field.name for field in dataclasses.fields(kind)}
            vars(self).update(vars(kind(**{name: state[name] for name in names})))
            self.__class__ = kind

    return Old


def _order(model: Any) -> Any:
    """Coefficients went column after column, and now go predictor after predictor."""
    import numpy as np

    return np.arange(model.size).reshape(model.width, -1).T.ravel()


def _fitted(version: int, state: dict[str, Any]) -> Any:
    from jaxlogit.runtime.precision import in_float64

    return in_float64(_convert)(**state)


def _convert(dataset: Any, found: tuple, loss: Any, penalty: Any, root: Any, **kept: Any) -> Any:
    """The estimate was held in the solver's coordinates, with the rest of its state."""
    import numpy as np

    from jaxlogit.families.lookup import family_of
    from jaxlogit.fitting.basis import Scaling
    from jaxlogit.fitting.conditioning import null_space
    from jaxlogit.fitting.specification import specify
    from jaxlogit.inference.estimates import Estimate
    from jaxlogit.inference.fitted import Fitted

    setup, theta, _, _, _, n_steps, _ = found
    model = specify(dataset, family_of(loss), penalty)
    (is_intercept, *scaled), order = setup.basis, _order(model)
    to_user = Scaling((0,) if is_intercept[0] else (), *scaled).to_user
    estimate = Estimate(
        coef=to_user(np.ravel(theta)[order]),
        root=None if root is None else to_user(np.asarray(root)[order].T.copy()),
        aliased=setup.aliased,
        n_free=int(np.sum(setup.free)),
        n_steps=int(n_steps),
        outcomes=setup.outcomes,
        sample=dataset.sample,
        null=null_space(model, setup.blocks, setup.aliased),
        **kept,
    )
    return Fitted(model, estimate, dataset)


def _refits(old: Any, model: Any) -> Any:
    from jaxlogit.fitting.limits import Recession
    from jaxlogit.fitting.refit import Refits

    order, by_coefficient = _order(model), ("finite", "direction", "flat", "rounding", "to_user")

    def limit(was: Any) -> Recession:
        parts = {name: getattr(was, name)[order] for name in by_coefficient}
        cone = {"null": was.cone.null, "tolerance": was.cone.tolerance}
        return Recession(**parts, **cone, edges=was.edges, direction_in_span=was.heading)

    finite = old.finite.reshape(len(old.status), -1)[:, order]
    return Refits(finite, old.status, {i: limit(was) for i, was in old.limits.items()})
