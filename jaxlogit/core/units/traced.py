"""Each kernel's summed loss in `jax.numpy`, for a sampler to compile and differentiate."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlogit.core import linear
from jaxlogit.core.autodiff import row_derivatives
from jaxlogit.core.losses import Loss
from jaxlogit.core.matrix import product
from jaxlogit.core.units.designs import UnitDesigns
from jaxlogit.core.units.quadrature import LEAST_CURVATURE, AdaptiveQuadrature, rule
from jaxlogit.core.units.rows import Rows

_MOST_MODE_STEPS = 200
_TRACED_STEPS = 2  # from a mode, these give it its first three derivatives in the coefficients


def of_rows(rows: Rows, loss: Loss, coef: Array) -> Array:
    return row_derivatives(loss, rows.predictors(coef), rows.y, 0).value @ rows.weights


def of_designs(units: UnitDesigns, coef: Array) -> Array:
    total = jnp.zeros(())
    for run in units.runs:
        z = jnp.einsum("p,kpn->kn", coef[run.places], run.jacobian) + run.offset
        losses = row_derivatives(run.loss, z, run.y, 0).value
        total += run.for_each_unit(losses) @ units.weights[run.units]
    return total


def of_groups(units: AdaptiveQuadrature, b: Array, L: Array) -> Array:
    """The same nodes as `quadrature` places, with autodiff through their movement."""
    parts = units.parts
    X, Z, y, offset, rows = (
        jnp.concatenate([getattr(part, name) for part in parts])
        for name in ("X", "Z", "y", "offset", "rows")
    )
    group = jnp.concatenate([part.group + part.units.start for part in parts])
    repeats, n_groups = jnp.asarray(units.repeats)[rows], len(units.weights)
    fixed, loadings = product(X, b) + offset, product(Z, L)

    def total(values: Array) -> Array:
        return jax.ops.segment_sum(values, group, n_groups, indices_are_sorted=True)

    def newton(modes: Array, fixed: Array, loadings: Array) -> tuple[Array, Array]:
        """Each group's step towards the mode of its effects, and C with C·Cᵀ their covariance."""
        z = fixed + jnp.vecdot(loadings, modes[group])
        _, residuals, weights = row_derivatives(units.loss, z[None], y[None])
        slopes = total((repeats * residuals[0])[:, None] * loadings) + modes
        products = loadings[:, :, None] * loadings[:, None]
        M = total((repeats * weights[0, 0])[:, None, None] * products) + jnp.eye(len(L))
        if len(L) == 1:
            C = jnp.maximum(M, LEAST_CURVATURE) ** -0.5
        else:
            C = jnp.linalg.inv(jnp.linalg.cholesky(M)).mT
        return -jnp.einsum("gac,gbc,gb->ga", C, C, slopes), C

    still = jax.lax.stop_gradient((fixed, loadings))

    def damped(state: tuple) -> tuple:
        """A step that would move some z by m is cut to log(1 + m), which cannot overshoot."""
        modes, _, n_steps = state
        step, _ = newton(modes, *still)
        moves = jax.ops.segment_max(abs(jnp.vecdot(still[1], step[group])), group, n_groups) + 1e-30
        return modes + step * (jnp.log1p(moves) / moves)[:, None], moves.max(), n_steps + 1

    start = jnp.zeros((n_groups, len(L))), jnp.inf, 0
    modes, *_ = jax.lax.while_loop(
        lambda state: (state[1] > 1e-6) & (state[2] < _MOST_MODE_STEPS), damped, start
    )
    for _ in range(_TRACED_STEPS):
        modes += newton(modes, fixed, loadings)[0]
    _, C = newton(modes, fixed, loadings)

    t, log_weights = rule(units.nodes, len(L))
    u = modes[:, :, None] + C @ t[1:]
    z = fixed[:, None] + jnp.einsum("na,nak->nk", loadings, u[group])
    losses = jax.vmap(lambda z: row_derivatives(units.loss, z[None], y[None], 0).value, 1, 1)(z)
    logs = log_weights - total(repeats[:, None] * losses) - jnp.sum(u**2, axis=1) / 2
    return -jax.nn.logsumexp(logs, axis=1).sum() - jnp.log(linear.diagonal(C)).sum()
