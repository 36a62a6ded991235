"""Pickles of format 1, which name each class by the module that it lived in at the time.

Those modules are supplied here, on demand, so that plain `pickle.load` opens such a file. Their
classes take the old state and turn into today's. This module itself imports nothing heavy.
"""

import dataclasses
import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from typing import Any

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
    "inference.basis": "fitting.basis",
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
    if module == "inference.estimate":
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
    import numpy as np

    from jaxlogit.core.objective import Quadratic
    from jaxlogit.core.solvers.newton import State
    from jaxlogit.families.lookup import family_of
    from jaxlogit.fitting.problem import Problem
    from jaxlogit.fitting.solve import Solved, expand_at
    from jaxlogit.fitting.specification import specify
    from jaxlogit.inference.estimates import Estimate
    from jaxlogit.inference.fitted import Fitted

    setup, theta, value, hessian, status, n_steps, _ = found
    model = specify(dataset, family_of(loss), penalty)
    order = _order(model)
    same = ("blocks", "basis", "aliased", "scale", "outcomes", "n_rows", "spread")
    parts = {name: getattr(setup, name) for name in same}
    problem = Problem(model, free=np.ravel(setup.free)[order], **parts)
    theta = np.ravel(theta)[order]
    if problem.is_in_memory:
        here = expand_at(problem.objective, theta, 1 if problem.is_matrix_free else 2)
    else:  # The files may be gone, and the model must open all the same.
        hessian = None if hessian is None else np.asarray(hessian)[np.ix_(order, order)]
        here = Quadratic(np.float64(value), 0 * theta, hessian)
    ending = np.float64(0), np.float64(1), np.int64(n_steps), np.int64(status)
    end = State(theta, here, 0 * theta, *ending)

    # With no penalty and no covariance to work out, no pass is made: their old numbers are kept.
    bare = dataclasses.replace(problem, model=dataclasses.replace(model, penalty=None))
    root = None if root is None else problem.basis.to_user(np.asarray(root)[order].T.copy())
    estimate = dataclasses.replace(Estimate.of(Solved(bare, end), dataset, None), root=root, **kept)
    return Fitted(model, estimate, dataset, Solved(problem, end))


def _refits(old: Any, model: Any) -> Any:
    from jaxlogit.fitting.limits import Recession
    from jaxlogit.fitting.refit import Refits

    order, by_coefficient = _order(model), ("finite", "direction", "flat", "rounding", "to_user")

    def limit(was: Any) -> Recession:
        parts = {name: getattr(was, name)[order] for name in by_coefficient}
        cone = {"null": was.cone.null, "tolerance": was.cone.tolerance}
        return Recession(**parts, **cone, edges=was.edges, heading=was.heading)

    finite = old.finite.reshape(len(old.status), -1)[:, order]
    return Refits(finite, old.status, {i: limit(was) for i, was in old.limits.items()})
