"""Users' functions as pytrees, so that what they close over is data and not compiled in."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.core
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array


@dataclass(frozen=True)
class _Program:
    """Equal when it computes the same thing, which is when compiled code may be reused."""

    origin: Any
    text: str
    embedded: tuple
    jaxpr: Any = field(compare=False)

    def __call__(self, constants: list[Array], *arguments: Array) -> Array:
        wanted = (variable.aval.dtype for variable in self.jaxpr.invars)
        cast = [jnp.asarray(a).astype(dtype) for a, dtype in zip(arguments, wanted, strict=True)]
        closed = jax.extend.core.ClosedJaxpr(self.jaxpr, constants)
        (result,) = jax.extend.core.jaxpr_as_fun(closed)(*cast)
        return result.astype(jnp.result_type(arguments[0]))


def as_pytree(function: Callable[..., Any], role: str, *examples: Any) -> Partial:
    """Trace `function` now, and lift out the arrays and tracers that it closes over.

    Derivatives then reach those values, and a global that has changed since the last call is seen.
    """
    # JAX caches traces by function, so a new lambda is what forces a fresh look.
    closed, result = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*examples)
    if getattr(result, "shape", None) != ():
        got = f"shape {result.shape}" if hasattr(result, "shape") else repr(result)
        raise TypeError(f"The {role} must return a scalar, but it returned {got}.")
    origin = getattr(function, "func", function)
    code, jaxpr = getattr(origin, "__code__", None), closed.jaxpr
    program = _Program(code, str(jaxpr), tuple(_embedded(jaxpr)), jaxpr)
    return Partial(program, list(closed.consts))


def _embedded(jaxpr: Any) -> Iterator[bytes | int]:
    """The arrays that a program's text leaves out, such as those that an inner `jit` holds."""
    for equation in jaxpr.eqns:
        values = [v.val for v in equation.invars if isinstance(v, jax.extend.core.Literal)]
        for parameter in jax.tree.leaves(equation.params):
            if hasattr(parameter, "eqns"):
                values += getattr(parameter, "consts", [])
                yield from _embedded(parameter)
        for value in values:
            yield id(value) if isinstance(value, jax.core.Tracer) else np.asarray(value).tobytes()
