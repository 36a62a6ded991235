"""A function's rows, read from its program, and the information matrices that are built on them.

Those matrices are sums over rows, which the function's value alone does not show. They only serve
to name a mistake, and only when they match it, so a program that is misread costs just the name.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np


class RowTerms(NamedTuple):
    """The function is `multiple` times the sum of the rows' losses, and perhaps a penalty."""

    n_rows: int
    multiple: float
    expand: Callable[[np.ndarray], Any]  # the losses, their gradients, and the penalty's Hessian

    def informations(self, point: np.ndarray) -> tuple[list[tuple[str, np.ndarray]], np.ndarray]:
        """Each matrix by name, on the function's own scale, and the Hessian of any penalty."""
        losses, scores, penalty = map(np.asarray, self.expand(point))
        # A log-likelihood's rows are minus their losses.
        sign = 1.0 if losses.sum() > 0 else -1.0
        losses = sign * losses

        def over(divisors: Any) -> np.ndarray:
            weights = np.nan_to_num(sign * self.multiple / divisors, posinf=0, neginf=0)
            return (scores.T * weights) @ scores

        return [
            ("outer product", over(1.0)),
            # An outcome of probability q = exp(−loss) has the information ∇q·∇qᵀ / (q(1 − q)).
            ("Fisher", over(np.expm1(losses))),
            (
                "Fisher",
                over(np.expm1(self.n_rows * losses) / self.n_rows),
            ),  # if each row holds a 1/m
            # The loss r²/2 has the gradient r·∇r, and Gauss and Newton keep ∇r·∇rᵀ.
            ("Gauss-Newton", over(2 * losses)),
        ], penalty


def row_terms(function: Callable[[Any], Any], at: np.ndarray) -> RowTerms | None:
    """The terms of the longest sums that the program reduces to one number, if it has any."""
    try:
        with jax.disable_jit():  # which brings the sums inside jitted functions into view
            closed = jax.make_jaxpr(lambda x: function(x))(at)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return None
    program, sums = closed.jaxpr, _sums(closed.jaxpr)
    if not sums:
        return None
    n_rows = max(map(_length, sums))
    sums = [each for each in sums if _length(each) == n_rows]

    def run(changed: Any, constants: list[Any], x: Any) -> Any:
        whole = jax.extend.core.ClosedJaxpr(changed, [*closed.consts, *constants])
        return jax.extend.core.jaxpr_as_fun(whole)(x)

    def terms(each: Any, x: Any) -> jax.Array:
        factors = [run(program.replace(outvars=[operand]), [], x)[0] for operand in each.invars]
        return jnp.prod(jnp.array([f.reshape(n_rows, -1) for f in factors]), axis=0).sum(axis=1)

    # The same program, given its sums. Its slopes in them are their factors, such as −1/m.
    outer = program.replace(
        constvars=[*program.constvars, *(each.outvars[0] for each in sums)],
        eqns=[step for step in program.eqns if not any(step is each for each in sums)],
    )
    totals = [jnp.ones(each.outvars[0].aval.shape, each.outvars[0].aval.dtype) for each in sums]
    slopes = jax.grad(lambda totals: run(outer, totals, at)[0])(totals)
    factors = [float(slope.sum()) for slope in slopes]
    multiple = max(map(abs, factors))
    if not 0 < multiple < np.inf:
        return None

    def losses(x: Any) -> Any:
        return sum(c / multiple * terms(each, x) for c, each in zip(factors, sums, strict=True))

    def penalty(x: Any) -> Any:
        return run(outer, totals, x)[0]

    def expand(x: Any) -> tuple[Any, Any, Any]:
        # Reverse mode twice gives the forward derivative, which a custom_vjp rule would refuse.
        values, pull_back = jax.vjp(losses, x)
        push = jax.vjp(lambda weights: pull_back(weights)[0], values)[1]
        (scores,) = jax.vmap(push, out_axes=1)(jnp.eye(len(x), dtype=x.dtype))
        return values, scores, jax.hessian(penalty)(x)

    return RowTerms(n_rows, multiple, jax.jit(expand))


def _sums(program: Any) -> list[Any]:
    """Its sums and inner products that give one number, and that depend on its argument."""
    varying, sums = set(map(id, program.invars)), []
    for step in program.eqns:
        if not varying.isdisjoint(map(id, step.invars)):
            varying.update(map(id, step.outvars))
            is_sum = step.primitive.name in ("reduce_sum", "dot_general")
            if is_sum and _is_one_float(step.outvars[0].aval) and step.invars[0].aval.size > 1:
                sums.append(step)
    return sums


def _is_one_float(kind: Any) -> bool:
    return kind.size == 1 and jnp.issubdtype(kind.dtype, jnp.floating)


def _length(step: Any) -> int:
    """Of the first axis that is summed."""
    return next(size for size in step.invars[0].aval.shape if size > 1)
