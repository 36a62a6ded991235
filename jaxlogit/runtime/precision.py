"""float64 for the length of one call, so that no global setting of JAX changes."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.custom_batching
import jax.export
import jax.numpy as jnp

from jaxlogit.runtime.devices import pinned_to_host
from jaxlogit.runtime.forks import refuse_forked_jax
from jaxlogit.runtime.progress import sign_of_life

P = ParamSpec("P")
R = TypeVar("R")


def in_float64(function: Callable[P, R]) -> Callable[P, R]:
    """The function must return NumPy or pandas: outside, JAX arrays fall back to float32.

    Every call that computes passes through here, so this is also where small work is kept on a CPU,
    and where a long call shows progress.
    """

    @functools.wraps(function)
    def scoped(*args: P.args, **kwargs: P.kwargs) -> R:
        refuse_forked_jax()
        with (
            jax.enable_x64(True),
            jax.numpy_rank_promotion("allow"),
            pinned_to_host(),
            sign_of_life(),
        ):
            return function(*args, **kwargs)

    return scoped


def with_float64_inside(
    function: Callable[[jax.Array], jax.Array], jacobian: Callable = jax.jacrev
) -> Callable[[jax.Array], jax.Array]:
    """For a function of one vector that a user will trace, in whatever precision JAX then has.

    JAX would differentiate and lower it after a scope of float64 had closed. So it is exported as
    a finished program, and each derivative that is asked for becomes one more.
    """

    function = jax.jit(function)  # and so it is traced only once

    @functools.cache
    @in_float64
    def program(shape: tuple[int, ...], dtype: Any) -> Callable[[jax.Array], jax.Array]:
        widened = jax.jit(lambda x: function(x.astype(float)).astype(dtype))
        platforms = sorted({"cpu", jax.export.default_export_platform()})
        return jax.export.export(widened, platforms=platforms)(
            jax.ShapeDtypeStruct(shape, dtype)
        ).call

    @functools.cache
    def with_slopes() -> Callable[[jax.Array], jax.Array]:
        return with_float64_inside(
            lambda x: jnp.concatenate([function(x)[..., None], jacobian(function)(x)], axis=-1),
            jax.jacfwd,
        )

    @jax.custom_jvp
    @jax.custom_batching.sequential_vmap
    def sealed(x: jax.Array) -> jax.Array:
        return program(x.shape, x.dtype)(x)

    @sealed.defjvp
    def along(points: tuple, steps: tuple) -> tuple[jax.Array, jax.Array]:
        both = with_slopes()(*points)
        return both[..., 0], jnp.matmul(both[..., 1:], steps[0], precision="highest")

    return jax.jit(sealed)
