"""Users' functions as pytrees, so that what they close over is data and not compiled in."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.core
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial


@dataclass(frozen=True)
class _Program:
    """Equal when it computes the same thing, which is when compiled code may be reused."""

    origin: Any
    fingerprint: tuple
    jaxpr: Any = field(compare=False)

    def __call__(self, constants: list[Array], *arguments: Array) -> Array:
        wanted = (variable.aval.dtype for variable in self.jaxpr.invars)
        cast = [jnp.asarray(a).astype(dtype) for a, dtype in zip(arguments, wanted, strict=True)]
        closed = jax.extend.core.ClosedJaxpr(self.jaxpr, constants)
        (result,) = jax.extend.core.jaxpr_as_fun(closed)(*cast)
        return result.astype(jnp.result_type(arguments[0]))


def as_pytree(function: Callable[..., Any], role: str | None, *examples: Any) -> Partial:
    """Trace `function` now, and lift out the arrays and tracers that it closes over.

    Derivatives then reach those values, and a global that has changed since the last call is seen.
    A function with a `role`, as a loss or a penalty, must return a scalar.
    """
    # JAX caches traces by function, so a new lambda is what forces a fresh look.
    closed, result = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*examples)
    if role is not None and getattr(result, "shape", None) != ():
        got = f"shape {result.shape}" if hasattr(result, "shape") else repr(result)
        raise TypeError(f"The {role} must return a scalar, but it returned {got}.")
    origin = getattr(function, "func", function)
    code, jaxpr = getattr(origin, "__code__", None), closed.jaxpr
    program = _Program(code, (str(jaxpr), *_embedded(jaxpr)), jaxpr)
    # Tracing the rules takes far longer than a fit, and that of the built-in losses never changes.
    built_in = "_log1p_to_one|_log_normal_areas"
    if re.search(rf"custom_[jv]{{2}}p\w*\[(?!\s*name=({built_in})\b)", program.fingerprint[0]):
        rules = _derivative_rules(program, closed.consts, examples)
        program = replace(program, fingerprint=program.fingerprint + rules)
    # A copy, since the caller may change its own array while the result is still in use.
    constants = [np.array(c) if isinstance(c, np.ndarray) else c for c in closed.consts]
    return Partial(program, constants)


def _derivative_rules(program: _Program, constants: Any, examples: tuple) -> tuple:
    """A `custom_jvp` or `custom_vjp` rule shows only its name until it is put to use."""

    def slope(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda arguments: sum(map(jnp.sum, jax.grad(function)(arguments)))

    def curvature(constants: list[Array], arguments: tuple) -> Array:
        return slope(slope(lambda a: jnp.sum(program(constants, *a))))(arguments)

    closed = jax.make_jaxpr(curvature)(list(constants), examples)
    return (str(closed.jaxpr), *map(_content, closed.consts), *_embedded(closed.jaxpr))


def _embedded(jaxpr: Any) -> Iterator[bytes | int]:
    """The arrays that a program's text leaves out, such as those that an inner `jit` holds."""
    for equation in jaxpr.eqns:
        values = [v.val for v in equation.invars if isinstance(v, jax.extend.core.Literal)]
        for parameter in jax.tree.leaves(equation.params):
            if hasattr(parameter, "eqns"):
                values += getattr(parameter, "consts", [])
                yield from _embedded(parameter)
        yield from map(_content, values)


def _content(value: Any) -> bytes | int:
    return id(value) if isinstance(value, jax.core.Tracer) else np.asarray(value).tobytes()
