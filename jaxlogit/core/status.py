"""How a solver ended. Compiled code cannot raise, so it returns one of these codes."""

import enum

import numpy as np

from jaxlogit.core.control import Array, choose


class Status(enum.IntEnum):
    CONVERGED = 0
    MAX_STEPS = 1
    SINGULAR = 2
    STALLED = 3
    NOT_FINITE = 4
    # The next two take an exact test outside compiled code: only batches of fits report them.
    SEPARATED = 5
    RANK_DEFICIENT = 6
    KINK = 7  # in a penalty that was given as a function

    @property
    def advice(self) -> str:
        """What happened, and what to try."""
        return _ADVICE[self]


RUNNING = -1


def first_that_holds(*endings: tuple[Array, Status]) -> Array:
    """The status beside the first true condition, or else RUNNING."""
    status = np.int32(RUNNING)
    for happened, ending in reversed(endings):
        status = choose(happened, np.int32(ending), status)
    return status


_ADVICE = {
    Status.CONVERGED: "The solver converged.",
    Status.MAX_STEPS: (
        "The solver ran out of steps. Raise max_steps or, with an optax optimizer, change the "
        "learning rate. If the coefficients keep growing, add a penalty."
    ),
    Status.SINGULAR: (
        "The Hessian is not positive definite, so the minimum is not unique or not finite. "
        "Remove columns that are nearly redundant, or add an L2 penalty."
    ),
    Status.STALLED: (
        "No step lowers the objective. A custom loss or penalty must be smooth: "
        "jl.check_derivatives finds kinks and overflow."
    ),
    Status.NOT_FINITE: (
        "The objective or its derivatives became NaN or infinite. Check a custom loss for "
        "overflow, start nearer zero, or lower the learning rate. In jl.core, NaN in the data, "
        "a negative weight or alpha and an outcome outside [0, 1] end this way too."
    ),
    Status.SEPARATED: "No finite estimate exists. Use jl.Firth() or jl.L2(alpha).",
    Status.RANK_DEFICIENT: "The rows do not determine every coefficient.",
    Status.KINK: (
        "The penalty has a kink where the solver stopped, as abs, a norm, a maximum and MCP do, "
        "and a penalty that is a function must be smooth. Round the kink off: write abs(u) as "
        "jnp.sqrt(u**2 + 1e-8), a norm as jnp.sqrt(jnp.sum(u**2) + 1e-8), and a maximum of u as "
        "jax.nn.logsumexp(1e4 * u) / 1e4. For exact zeros use jl.L1, whose alpha may differ by "
        "term: MCP and SCAD are loops of such lassos."
    ),
}
