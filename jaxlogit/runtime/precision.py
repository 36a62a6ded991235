"""float64 for the length of one call, so that no global setting of JAX changes."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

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
