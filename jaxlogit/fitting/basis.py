"""The coordinates θ in which a fit is solved.

Raw timestamps and powers of a calendar year are ordinary input, and their Hessian has no correct
digits left. So the solver sees X·T, whose columns are centred, scaled and if need be orthogonal,
and the coefficients are T·θ. A bounded coefficient is instead a smooth function of coordinates that
may be any numbers, so that the solver needs no constraints.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogit.data.chunks import is_sparse
from jaxlogit.families.family import Family
from jaxlogit.runtime.tiles import by_row

_MARGIN = 0.1  # in θ. A bound is a stationary point, so a start keeps this far from one
_ON_BOUND = 1e-5  # in θ. An estimate this near a bound is on it


class Scaling(NamedTuple):
    """T, for one predictor. Fits that each have an X give `center` and `scale` a batch axis."""

    intercepts: tuple[int, ...]  # columns of ones. Each centres the columns up to the next
    center: np.ndarray
    scale: np.ndarray
    rotation: np.ndarray | None = None  # only for nearly collinear columns: it costs a Hessian

    @property
    def width(self) -> int:
        return self.scale.shape[-1]

    @property
    def needs_a_copy(self) -> bool:
        """Whether T, if applied to b and not to X, would cancel away the digits that it saves."""
        return self.rotation is not None or bool(np.any(np.abs(self.center) > 1e3 * self.scale))

    def only(self, columns: np.ndarray) -> "Scaling":
        """For some columns, in order and with no rotation."""
        intercepts = self.intercepts if len(columns) and columns[0] == 0 else ()
        return Scaling(intercepts, self.center[columns], self.scale[columns])

    def to_user(self, theta: np.ndarray) -> np.ndarray:
        """T·θ along the last axis. A batch of scalings goes with the first."""
        stack = theta.reshape(*self.scale.shape[:-1], -1, self.width)
        stack = stack if self.rotation is None else stack @ self.rotation.T
        stack = stack / self.scale[..., None, :]
        for run in self._runs():
            stack[..., run.start] -= np.vecdot(stack[..., run], self.center[..., None, run])
        return stack.reshape(theta.shape)

    def from_user(self, coef: np.ndarray) -> np.ndarray:
        stack = coef.reshape(*self.scale.shape[:-1], -1, self.width).copy()
        for run in self._runs():
            stack[..., run.start] += np.vecdot(stack[..., run], self.center[..., None, run])
        stack *= self.scale[..., None, :]
        stack = stack if self.rotation is None else np.linalg.solve(self.rotation, stack.T).T
        return stack.reshape(coef.shape)

    def matrix(self) -> np.ndarray:
        return self.to_user(_identity(self, self.width)).mT

    def columns(self, X: Any, out: np.ndarray | None = None) -> np.ndarray:
        """X·T, as dense columns × rows. Centring comes first, where it loses no digits."""
        first = self.width - X.shape[-1]
        full = np.empty((*self.scale.shape, X.shape[-2])) if out is None else out
        full[..., :first, :] = 1
        dense, slopes = X.toarray() if is_sparse(X) else X, full[..., first:, :]
        np.subtract(dense.mT, self.center[..., first:, None], out=slopes)
        slopes *= 1 / self.scale[..., first:, None]
        if self.rotation is not None:
            full[:] = self.rotation.T @ full
        return full

    def _runs(self) -> Iterator[slice]:
        return itertools.starmap(slice, itertools.pairwise([*self.intercepts, self.width]))


class Basis(NamedTuple):
    """From θ to all of a model's coefficients, and back. Any batch axis comes first."""

    family: Family
    scaling: Scaling

    @property
    def bounded(self) -> np.ndarray:
        return self.family.layout.bounded

    @property
    def natural(self) -> Partial:
        """The bounded coefficients, as a JAX function of their own coordinates."""
        return self.family.natural(self.scaling.matrix())

    def linear(self, theta: np.ndarray) -> np.ndarray:
        """T·θ, with the coordinates of the bounded coefficients left as they are."""
        coef = self.family.layout.mapped(self.scaling.to_user, theta)
        coef[..., self.bounded] = theta[..., self.bounded]
        return coef

    def matrix(self) -> np.ndarray:
        """Of `linear`."""
        return self.linear(_identity(self.scaling, len(self.family.layout.names))).mT

    def to_user(self, theta: np.ndarray) -> np.ndarray:
        coef = self.linear(theta)
        if len(self.bounded):
            values, slopes = self.curve(theta, 1)
            near = _ON_BOUND * np.linalg.norm(slopes, axis=-1) + 1e-15 * np.abs(values)
            for bound in self.family.layout.bounds.T:
                values = np.where(np.abs(values - bound) <= near, bound, values)
            coef[..., self.bounded] = np.where(self._is_undefined(values), 0, values)
        return coef

    def from_user(self, coef: np.ndarray, off_the_boundary: np.ndarray | None = None) -> np.ndarray:
        """`off_the_boundary` marks the coefficients that must start clear of their bounds."""
        linear = coef.copy()
        linear[..., self.bounded] = 0
        theta = self.family.layout.mapped(self.scaling.from_user, linear)
        if len(self.bounded):
            exact, clear = self._coordinates(coef[..., self.bounded])
            moves = off_the_boundary is not None and off_the_boundary[self.bounded]
            theta[..., self.bounded] = np.where(moves, clear, exact)
        return theta

    def off_the_boundary(self, theta: np.ndarray, free: np.ndarray) -> np.ndarray:
        """A start near θ, whose free coefficients are clear of their bounds."""
        if not len(self.bounded):
            return theta
        exact, clear = self._coordinates(self.curve(theta, 0)[0])
        moves = (np.abs(clear - exact).max(axis=-1, keepdims=True) > 1e-9) & free[self.bounded]
        moved = theta.copy()
        moved[..., self.bounded] = np.where(moves, clear, theta[..., self.bounded])
        return moved

    def curve(self, theta: np.ndarray, order: int = 2) -> tuple[np.ndarray, ...]:
        """The bounded coefficients, with `order` derivatives in their own coordinates."""
        own = np.atleast_2d(theta)[:, self.bounded].T
        if self.family.transformed:  # each has one coordinate, and there may be a hundred
            each = by_row(_with_own_derivatives, self.natural, own)[: order + 1]
            found = [_on_diagonal(part, k + 1) for k, part in enumerate(each)]
        else:
            found = by_row(_with_derivatives, self.natural, own)[: order + 1]
        parts = (np.moveaxis(a, -1, 0) for a in found)
        return tuple(parts if theta.ndim == 2 else (part[0] for part in parts))

    def changes(self, theta: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """How the coefficients move as θ does, along each of the directions (rows).

        A coefficient on its bound does not move, nor does one that it leaves undefined.
        """
        changes = self.linear(directions)
        if len(self.bounded):
            slopes, values = self.curve(theta, 1)[1], self.to_user(theta)[self.bounded]
            on_bound = (values[:, None] == self.family.layout.bounds).any(axis=1)
            is_still = on_bound | self._is_undefined(values) | (np.abs(slopes).max(axis=1) > 1e30)
            slopes = np.where(is_still[:, None], 0, slopes)
            changes[..., self.bounded] = directions[..., self.bounded] @ slopes.T
        return changes

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """∂coefficients/∂θ."""
        return self.changes(theta, np.eye(len(theta))).T

    def _is_undefined(self, values: np.ndarray) -> np.ndarray:
        """Of the bounded coefficients, as a correlation is beside a standard deviation of zero."""
        return (values == 0) @ self.family.scales_of_bounded().T > 0

    def _coordinates(self, natural: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of some values of the bounded coefficients: exactly, and clear of the bounds."""
        axes = self.scaling.matrix()
        return self.family.free(natural, axes, 0), self.family.free(natural, axes, _MARGIN)


def _identity(scaling: Scaling, size: int) -> np.ndarray:
    return np.broadcast_to(np.eye(size), (*scaling.scale.shape[:-1], size, size))


def _with_derivatives(natural: Partial, free: jax.Array) -> tuple:
    return natural(free), jax.jacfwd(natural)(free), jax.jacfwd(jax.jacfwd(natural))(free)


def _with_own_derivatives(natural: Partial, free: jax.Array) -> tuple:
    def slopes(free: jax.Array) -> jax.Array:
        return jax.jvp(natural, (free,), (jnp.ones_like(free),))[1]

    return natural(free), *jax.jvp(slopes, (free,), (jnp.ones_like(free),))


def _on_diagonal(values: np.ndarray, n_axes: int) -> np.ndarray:
    """The first axis, along the diagonal of that many."""
    full = np.zeros((len(values),) * n_axes + values.shape[1:])
    full[(np.arange(len(values)),) * n_axes] = values
    return full
