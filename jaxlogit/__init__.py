"""Logistic regression on JAX: one loss, autodiff for the rest, and a fast bootstrap."""

from jaxlogit import core, datasets
from jaxlogit.core import losses
from jaxlogit.core.penalties import L1, L2, ElasticNet, Firth
from jaxlogit.core.status import Status
from jaxlogit.data.files import read_table
from jaxlogit.data.parquet import ParquetFiles
from jaxlogit.derivatives import closed_form
from jaxlogit.errors import ConvergenceError, DataError, DataWarning, SeparationError
from jaxlogit.model.bootstrap import Bootstrap
from jaxlogit.model.fitting import fit
from jaxlogit.model.many import fit_many
from jaxlogit.model.path import fit_path
from jaxlogit.model.result import Fit
from jaxlogit.model.tools import check_derivatives, evaluate

__version__ = "0.1.0"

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
    "ParquetFiles",
    "SeparationError",
    "Status",
    "check_derivatives",
    "closed_form",
    "core",
    "datasets",
    "evaluate",
    "fit",
    "fit_many",
    "fit_path",
    "losses",
    "read_table",
]
