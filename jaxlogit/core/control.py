"""Loops and branches that work both compiled and from Python.

Data in a JAX array is solved in one compiled program. Sparse and streamed data cannot enter one,
so the very same solver then runs a step at a time.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp

T = TypeVar("T")


def repeat(running: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """`while running(state): state = step(state)`."""
    if isinstance(running(state), jax.core.Tracer):
        return jax.lax.while_loop(running, step, state)
    while running(state):
        state = step(state)
    return state


def either(condition: Any, usual: Callable[..., T], rare: Callable[..., T], *arguments: Any) -> T:
    """`(usual if condition else rare)(*arguments)`.

    Under vmap, `lax.cond` always runs both branches. A loop runs only if some member needs it.
    """
    if not isinstance(condition, jax.core.Tracer):
        return (usual if condition else rare)(*arguments)

    def once(state: tuple[Any, T]) -> tuple[Any, T]:
        # Tied to the state, or the compiler would move the work out of the loop.
        return True, rare(*jax.lax.optimization_barrier((arguments, state[0]))[0])

    return repeat(lambda state: ~state[0], once, (condition, usual(*arguments)))[1]


def choose(condition: Any, if_true: T, if_false: T) -> T:
    """`if_true if condition else if_false`, for whole pytrees."""
    if isinstance(condition, jax.core.Tracer):
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
    return if_true if condition else if_false
