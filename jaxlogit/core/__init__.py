"""Pure JAX, for use inside `jit`, `vmap` and `grad`. It follows the dtype of its inputs."""

from jaxlogit.core.drivers import Solution, Trace
from jaxlogit.core.functions import gradient, hessian, objective, solve, trace
from jaxlogit.core.status import Status

__all__ = ["Solution", "Status", "Trace", "gradient", "hessian", "objective", "solve", "trace"]
