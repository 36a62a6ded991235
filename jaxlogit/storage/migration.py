"""Pickles of format 1, which name the modules that their classes then lived in."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from typing import Any

_MOVED = {
    "model": "api",
    "core.padding": "runtime.tiles",
    "core.drawing": "inference.sampler",
    "core.problem": "core.objective",
    "data.files": "files.reading",
    "data.cells": "files.cells",
    "data.gaps": "files.gaps",
    "data.totals": "files.totals",
    "data.typed_files": "files.typed",
    "data.parquet": "files.parquet",
    "data.names": "names",
    "data.progress": "runtime.progress",
    "data.limits": "runtime.memory",
    "data.dataset": "data.blocks",
    "data.arrays": "data.matrices",
    "data.labels": "data.levels",
    "data.tables": "data.complete_rows",
    "data.response": "data.responses",
    "data.rows": "data.per_row",
    "data.design": "data.formulas.design",
    "data.expressions": "data.formulas.expressions",
    "data.factors": "data.formulas.factors",
    "data.formula": "data.formulas.parsing",
    "data.formula_data": "data.formulas.learning",
    "data.transforms": "data.formulas.transforms",
    "inference.basis": "fitting.basis",
    "inference.batches": "runtime.threads",
    "inference.by_row": "fitting.by_row",
    "inference.conditioning": "fitting.conditioning",
    "inference.devices": "runtime.devices",
    "inference.estimate": "fitting.solve",
    "inference.folds": "fitting.folds",
    "inference.host": "fitting.host",
    "inference.limits": "fitting.divergence",
    "inference.losses": "families.custom",
    "inference.many": "fitting.many",
    "inference.path": "fitting.path",
    "inference.rank": "fitting.rank",
    "inference.refit": "fitting.refit",
    "inference.rows": "data.chunks",
    "inference.separation": "fitting.separation",
    "inference.setup": "fitting.problem",
    "inference.specification": "fitting.model",
    "inference.stragglers": "fitting.rescue",
    "inference.resampling": "inference.schemes",
    "model.bootstrap": "api.bootstrap",
    "model.classifier": "api.classifier",
    "model.contrasts": "api.contrasts",
    "model.counterfactuals": "api.counterfactuals",
    "model.diagnostics": "api.diagnostics",
    "model.effects": "api.estimands",
    "model.fitted": "api.fitted",
    "model.fitting": "api.fit",
    "model.likelihood": "api.likelihood_tests",
    "model.many": "api.fit_many",
    "model.options": "api.options",
    "model.path": "api.fit_path",
    "model.precision": "runtime.precision",
    "model.prediction": "api.prediction",
    "model.report": "api.report",
    "model.resamples": "api.resamples",
    "model.result": "api.result",
    "model.scales": "api.scales",
    "model.summary": "api.summary",
    "model.table": "api.table",
    "model.tools": "api.tools",
    "model.validation": "api.optimism",
}


class _RetiredModules:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith("jaxlogit.") and name.removeprefix("jaxlogit.") in _MOVED:
            return ModuleSpec(name, self, is_package=name == "jaxlogit.model")
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        home = importlib.import_module("jaxlogit." + _MOVED[module.__name__[9:]])
        module.__getattr__ = lambda name: getattr(home, name)


def install() -> None:
    sys.meta_path.append(_RetiredModules())
