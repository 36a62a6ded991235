"""Loops and branches that work both in NumPy and under JAX's tracing.

Each solver is written once against these. `jl.core` traces it, and `vmap` gives it a batch.
`jl.fit` runs it in NumPy, where a batch is a leading axis, and nothing but the loss is compiled.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array = Any  # of NumPy or of JAX
T = TypeVar("T")

_HOST = (np.ndarray, np.generic)


def namespace(array: Array) -> Any:
    return np if isinstance(array, _HOST) else jnp


def repeat(running: Callable[..., Array], step: Callable[..., T], state: T, *fixed: Any) -> T:
    """`while running(state, *fixed): state = step(state, *fixed)`.

    Members of a NumPy batch leave it as they finish, so that they cost nothing more.
    """
    going = running(state, *fixed)
    if not isinstance(going, _HOST):
        return jax.lax.while_loop(lambda s: running(s, *fixed), lambda s: step(s, *fixed), state)
    while going.all() if going.ndim else going:
        state = step(state, *fixed)
        going = running(state, *fixed)
    if not (going.ndim and going.any()):
        return state
    rest = repeat(running, step, *(select(part, going) for part in (state, *fixed)))
    return jax.tree.map(lambda whole, part: replaced(whole, going, part), state, rest)


def only_if(condition: Array, change: Callable[[T], T], value: T) -> T:
    """`change(value)` if the condition holds, for costly work that is seldom needed.

    It must leave alone the members of a batch that do not need it. Under `vmap`, `lax.cond` would
    always run it, while a loop of at most one turn runs only if some member asks.
    """
    if isinstance(condition, _HOST):
        return change(value) if condition.any() else value
    _, value = jax.lax.while_loop(
        lambda state: state[0], lambda state: (~state[0], change(state[1])), (condition, value)
    )
    return value


def select(batch: T, members: Array) -> T:
    """Some members of a batch: of an object that can `select`, or else of each of its arrays."""
    own: Any = getattr(batch, "select", None)
    return own(members) if own else jax.tree.map(lambda array: array[members], batch)


def select_if_batched(array: Array, members: Array, ndim: int) -> Array:
    """An array with only its own `ndim` axes is shared by all the members."""
    return array[members] if np.ndim(array) > ndim else array


def replaced(whole: np.ndarray, members: Array, part: Array) -> np.ndarray:
    whole = np.array(whole)
    whole[members] = part
    return whole


def choose(condition: Array, if_true: T, if_false: T) -> T:
    """`if_true if condition else if_false`, for whole pytrees, and for each member of a batch."""
    if isinstance(condition, bool | np.bool_):
        return if_true if condition else if_false
    xp = namespace(condition)
    if xp is np and condition.all() and all(map(np.ndim, jax.tree.leaves(if_true))):
        return if_true

    def pick(a: Array, b: Array) -> Array:
        spare = max(getattr(a, "ndim", 0), getattr(b, "ndim", 0)) - condition.ndim
        return xp.where(condition.reshape(condition.shape + (1,) * spare), a, b)

    is_array = isinstance(if_true, _HOST)
    return pick(if_true, if_false) if is_array else jax.tree.map(pick, if_true, if_false)


def each(values: Array) -> Array:
    """A number for each member, ready to multiply that member's vector."""
    return values if isinstance(values, float) else values[..., None]


def dot(a: Array, b: Array) -> Array:
    """Along the last axis."""
    return np.vecdot(a, b) if isinstance(a, np.ndarray) else (a * b).sum(axis=-1)
