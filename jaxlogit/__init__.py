"""Logistic regression on JAX: one loss, autodiff for the rest, and a fast bootstrap."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxlogit.errors import ConvergenceError, DataError, DataWarning, SeparationError
from jaxlogit.runtime import forks
from jaxlogit.storage import migration, registry
from jaxlogit.version import __version__ as __version__

migration.install()
forks.watch_forks()

# Each name is imported at its first use: JAX and pandas take seconds to load, which
# `jaxlogit --help` should not wait for, and matplotlib need not be installed.
_HOMES = {
    "L1": "core.penalties",
    "L2": "core.penalties",
    "Bootstrap": "api.bootstrap",
    "ElasticNet": "core.penalties",
    "Firth": "core.penalties",
    "Fit": "api.result",
    "Parameter": "core.parameters",
    "ParquetFiles": "files.parquet",
    "Status": "core.status",
    "bootstrap": "api.statistic",
    "check_derivatives": "api.tools",
    "evaluate": "api.tools",
    "fit": "api.fit",
    "fit_many": "api.fit_many",
    "fit_path": "api.fit_path",
    "load": "api.result",
    "model_table": "api.table",
    "odds_ratio_table": "api.table",
    "pool": "api.pool",
    "read_table": "files.reading",
}
registry.look_for_results_in([f"{__name__}.{home}" for home in _HOMES.values()])
_MODULES = {
    "closed_form": "derivatives.closed_form",
    "core": "core",
    "datasets": "datasets",
    "losses": "core.losses",
    "plots": "plots",
}

if TYPE_CHECKING:
    from jaxlogit import core, datasets
    from jaxlogit import plots as plots
    from jaxlogit.api.bootstrap import Bootstrap
    from jaxlogit.api.fit import fit
    from jaxlogit.api.fit_many import fit_many
    from jaxlogit.api.fit_path import fit_path
    from jaxlogit.api.pool import pool
    from jaxlogit.api.result import Fit, load
    from jaxlogit.api.statistic import bootstrap
    from jaxlogit.api.table import model_table, odds_ratio_table
    from jaxlogit.api.tools import check_derivatives, evaluate
    from jaxlogit.core import losses
    from jaxlogit.core.parameters import Parameter
    from jaxlogit.core.penalties import L1, L2, ElasticNet, Firth
    from jaxlogit.core.status import Status
    from jaxlogit.derivatives import closed_form
    from jaxlogit.files.parquet import ParquetFiles
    from jaxlogit.files.reading import read_table
else:  # Hidden from type checkers, which would otherwise accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            value = importlib.import_module(f"{__name__}.{_MODULES[name]}")
        elif name in _HOMES:
            value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


# Without `plots`, so that `import *` works where matplotlib is missing.
__all__ = [
    "L1",
    "L2",
    "Bootstrap",
    "ConvergenceError",
    "DataError",
    "DataWarning",
    "ElasticNet",
    "Firth",
    "Fit",
    "Parameter",
    "ParquetFiles",
    "SeparationError",
    "Status",
    "bootstrap",
    "check_derivatives",
    "closed_form",
    "core",
    "datasets",
    "evaluate",
    "fit",
    "fit_many",
    "fit_path",
    "load",
    "losses",
    "model_table",
    "odds_ratio_table",
    "pool",
    "read_table",
]
