"""A function's rows, read from its program, and the information matrices that are built on them.

Those matrices are sums over rows, which the function's value alone does not show. They only serve
to name a mistake, and only when they match it, so a program that is misread costs just the name.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

_MOST_VECTORS = 6  # of data, since each pair is tried as the counts of successes and failures


class RowTerms(NamedTuple):
    """The function is `multiple` times the sum of the rows' losses, and perhaps a penalty."""

    n_rows: int
    multiple: float
    vectors: np.ndarray  # its constants with a value for each row, such as outcomes and weights
    # From a point and those vectors: the losses, their gradients, and the Hessians of the whole
    # function and of its penalty.
    expand: Callable[[np.ndarray, np.ndarray], Any]

    def informations(self, point: np.ndarray) -> tuple[list[tuple[str, np.ndarray]], np.ndarray]:
        """Each matrix by name, on the function's own scale, and the Hessian of any penalty."""
        losses, scores, _, penalty = map(np.asarray, self.expand(point, self.vectors))
        # A log-likelihood's rows are minus their losses.
        sign = 1.0 if losses.sum() > 0 else -1.0
        losses = sign * losses

        def over(divisors: Any) -> np.ndarray:
            weights = np.nan_to_num(sign * self.multiple / divisors, posinf=0, neginf=0)
            return (scores.T * weights) @ scores

        # The loss r²/2 has the gradient r·∇r, and Gauss and Newton keep ∇r·∇rᵀ.
        found = [("outer product", over(1.0)), ("Gauss-Newton", over(2 * losses))]
        found += [("outer product", over(weights)) for weights in self.vectors]
        # An event of probability q = exp(−loss) has the information ∇q·∇qᵀ / (q(1 − q)).
        for weights in (1.0, 1 / self.n_rows, *self.vectors):
            found.append(("Fisher", over(weights * np.expm1(losses / weights))))
        for move in self._moves_of_an_outcome():
            found.append(("Fisher", self._hessian_at_the_means(point, scores, move) - penalty))
        return found, penalty

    def _moves_of_an_outcome(self) -> list[np.ndarray]:
        """How the vectors would change if it rose by 1. One of them may count the failures."""
        each = np.eye(len(self.vectors))[:, :, None]
        return [*each, *(up - down for up, down in itertools.combinations(each, 2))]

    def _hessian_at_the_means(self, point: Any, scores: np.ndarray, move: np.ndarray) -> np.ndarray:
        """In a generalised linear model, the score and the Hessian are linear in the outcome.

        So the expected Hessian is that at the outcome's mean, which is where the score is zero.
        """
        slopes = np.asarray(self.expand(point, self.vectors + move)[1]) - scores
        residuals = np.nan_to_num(np.vecdot(scores, slopes) / np.vecdot(slopes, slopes))
        return np.asarray(self.expand(point, self.vectors - move * residuals)[2])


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

    places = _places_of_data(program, n_rows)[:_MOST_VECTORS]
    data = np.array([np.ravel(closed.consts[i]) for i in places], float).reshape(-1, n_rows)

    def run(changed: Any, x: Any, vectors: Any, totals: Sequence[Any] = ()) -> Any:
        constants = list(closed.consts)
        for i, vector in zip(places, vectors, strict=True):
            kind = constants[i].dtype if _is_float(constants[i]) else float
            constants[i] = vector.reshape(constants[i].shape).astype(kind)
        whole = jax.extend.core.ClosedJaxpr(changed, [*constants, *totals])
        return jax.extend.core.jaxpr_as_fun(whole)(x)[0]

    def terms(each: Any, x: Any, vectors: Any) -> jax.Array:
        factors = [run(program.replace(outvars=[operand]), x, vectors) for operand in each.invars]
        return jnp.prod(jnp.array([f.reshape(n_rows, -1) for f in factors]), axis=0).sum(axis=1)

    # The same program, given its sums. Its slopes in them are their factors, such as −1/m.
    outer = program.replace(
        constvars=[*program.constvars, *(each.outvars[0] for each in sums)],
        eqns=[step for step in program.eqns if not any(step is each for each in sums)],
    )
    totals = [jnp.ones(each.outvars[0].aval.shape, each.outvars[0].aval.dtype) for each in sums]
    slopes = jax.grad(lambda totals: run(outer, at, data, totals))(totals)
    factors = [float(slope.sum()) for slope in slopes]
    multiple = max(map(abs, factors))
    if not 0 < multiple < np.inf:
        return None

    def expand(x: Any, vectors: Any) -> tuple[Any, Any, Any, Any]:
        def losses(x: Any) -> Any:
            parts = [terms(each, x, vectors) for each in sums]
            return jnp.array(factors) / multiple @ jnp.array(parts)

        # Reverse mode twice gives the forward derivative, which a custom_vjp rule would refuse.
        values, pull_back = jax.vjp(losses, x)
        push = jax.vjp(lambda weights: pull_back(weights)[0], values)[1]
        (scores,) = jax.vmap(push, out_axes=1)(jnp.eye(len(x), dtype=x.dtype))
        hessian = jax.hessian(lambda x: run(program, x, vectors))(x)
        return values, scores, hessian, jax.hessian(lambda x: run(outer, x, data, totals))(x)

    return RowTerms(n_rows, multiple, data, jax.jit(expand))


def _places_of_data(program: Any, n_rows: int) -> list[int]:
    """Its constants with a value for each row: floats, or integers that it only reads as floats."""
    steps = [step for step in program.eqns if not _makes_a_float(step)]
    read_as_is = {id(operand) for step in steps for operand in step.invars}
    return [
        i
        for i, each in enumerate(program.constvars)
        if each.aval.size == n_rows and (_is_float(each.aval) or id(each) not in read_as_is)
    ]


def _makes_a_float(step: Any) -> bool:
    return step.primitive.name == "convert_element_type" and _is_float(step.outvars[0].aval)


def _sums(program: Any) -> list[Any]:
    """Its sums and inner products that give one number, and that depend on its argument."""
    varying, sums = set(map(id, program.invars)), []
    for step in program.eqns:
        if not varying.isdisjoint(map(id, step.invars)):
            varying.update(map(id, step.outvars))
            is_sum = step.primitive.name in ("reduce_sum", "dot_general")
            if not is_sum or step.invars[0].aval.size <= 1:
                continue
            if step.outvars[0].aval.size == 1 and _is_float(step.outvars[0].aval):
                sums.append(step)
    return sums


def _is_float(kind: Any) -> bool:
    return jnp.issubdtype(kind.dtype, jnp.floating)


def _length(step: Any) -> int:
    """Of the first axis that is summed."""
    return next(size for size in step.invars[0].aval.shape if size > 1)
