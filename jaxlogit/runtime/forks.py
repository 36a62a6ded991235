"""JAX's threads do not survive a fork, and a child that waited for them would wait for ever."""

import os
import sys

_inherited_jax = False


def watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)


def _note_fork() -> None:
    global _inherited_jax
    # JAX has no public way to ask whether it has started that does not also start it.
    bridge = sys.modules.get("jax._src.xla_bridge")
    _inherited_jax = bridge is not None and bool(getattr(bridge, "_backends", True))


def refuse_forked_jax() -> None:
    if _inherited_jax:
        raise RuntimeError(
            "This process was forked after JAX had started, so JAX cannot run in it. Start workers "
            "with multiprocessing.get_context('spawn'), or use threads or jl.fit_many."
        )
