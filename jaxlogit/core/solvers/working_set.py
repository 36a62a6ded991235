"""A wide lasso, solved among the few columns that are in the model or near to entering it.

One gradient over all the columns then checks that the others belong at zero.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from jaxlogit.core.control import choose, repeat
from jaxlogit.core.matrix import Dense, Matrix
from jaxlogit.core.objective import Objective, each_block, expand, with_blocks
from jaxlogit.core.penalties import Ridge
from jaxlogit.core.solvers import newton
from jaxlogit.core.solvers.matrix_free import TooManyProducts, expand_matrix_free
from jaxlogit.core.status import RUNNING, Status
from jaxlogit.core.units.rows import Rows
from jaxlogit.runtime.threads import batches

_NEAR = 0.98  # of the gradient at which a coefficient leaves zero
_ROUGH = 0.1  # the tolerance while the columns are changing
_LEAST_ROOM = 64  # columns that may be added at once, however small the model


class Narrowable(Matrix, Protocol):
    def only(self, columns: np.ndarray, /) -> Matrix:
        """Some columns of X, in order, the first among them. A batch of choices gives a batch."""
        ...

    @property
    def work(self) -> float:
        """The cost of X·b for one column, in multiplications of dense arrays."""
        ...


class Narrowing(NamedTuple):
    """One solve among some columns, as far as the choice of its method depends on it."""

    size: int  # the coefficients of each member
    shared: int  # those of all the members together
    n_members: int
    work: float  # the cost of X·b for one column
    is_rough: bool
    is_stiff: bool  # whether conjugate gradients have run out before


Allowance = Callable[[Narrowing], float]  # of products. With none, the Hessian is formed


def minimize(
    objective: Objective, coef: np.ndarray, max_steps: int, tolerance: Any, allowance: Allowance
) -> newton.State:
    """Choose columns, solve among them, and repeat. The result has no Hessian."""
    solver = _AmongColumns(allowance, sum(rows.y.shape[-1] for rows in objective.blocks))

    def step(state: newton.State, objective: Objective) -> newton.State:
        columns, is_rough = _candidates(objective, state.point, state.here.gradient, solver.n_rows)
        stop = _Stop(max_steps - state.n_steps.min() - 1, _ROUGH if is_rough else tolerance)
        end = solver.solve(objective, columns, state.point, stop)

        here = expand(objective, end.coef, 1)
        n_steps = state.n_steps + end.n_steps + 1
        wants_in = end.outside & objective.free & (abs(here.gradient) > objective.l1 * (1 + 1e-9))
        goes_on = (wants_in.any(axis=-1) | is_rough) & (end.status != Status.NOT_FINITE)
        unfinished = np.where(n_steps < max_steps, RUNNING, Status.MAX_STEPS).astype(np.int32)
        status = choose(goes_on, unfinished[()], end.status)
        return state._replace(point=end.coef, here=here, n_steps=n_steps, status=status)

    with np.errstate(all="ignore"):
        start = newton.start(coef)._replace(here=expand(objective, coef, 1))
        return repeat(lambda state, _: state.status == RUNNING, step, start, objective)


class _Stop(NamedTuple):
    max_steps: int
    tolerance: Any


class _End(NamedTuple):
    coef: np.ndarray  # all of them, with zeros outside the chosen columns
    outside: np.ndarray
    n_steps: Any
    status: Any


@dataclass
class _AmongColumns:
    allowance: Allowance
    n_rows: int
    is_stiff: bool = False

    def solve(
        self, objective: Objective, columns: np.ndarray, coef: np.ndarray, stop: _Stop
    ) -> _End:
        """The minimum among `columns`, by conjugate gradients while they beat forming Hessians."""
        union = np.unique(columns)
        narrow, places = _narrowed(objective, union, coef.shape[-1])
        job = Narrowing(
            size=columns.shape[-1] * coef.shape[-1] // _width(objective),
            shared=len(places),
            n_members=coef.size // coef.shape[-1],
            work=sum(rows.X.work for rows in objective.blocks),
            is_rough=stop.tolerance == _ROUGH and coef.ndim == 1,
            is_stiff=self.is_stiff,
        )
        if most := self.allowance(job):
            evaluate = functools.partial(expand_matrix_free, most=most)
            try:
                return _solved(narrow, coef, places, stop, evaluate)
            except TooManyProducts:
                self.is_stiff = True
        if coef.ndim == 1:
            return _solved(narrow, coef, places, stop)

        # A Hessian's cost is quadratic in its columns, so each member has only its own.
        parts = []
        bytes_each = 16 * job.size * (self.n_rows + 2 * job.size)  # copies of its X and Hessian
        for some in batches(len(coef), bytes_each):
            own = np.searchsorted(union, columns[some])
            own = own[0] if len(own) == 1 else own
            part, within = _narrowed(narrow.select(some), own, len(places))
            parts.append(_solved(part, coef[some], places[within], stop))
        return _End(*map(np.concatenate, zip(*parts, strict=True)))


def _width(objective: Objective) -> int:
    return next(iter(objective.blocks)).X.width


def _solved(
    narrow: Objective,
    coef: np.ndarray,
    places: np.ndarray,
    stop: _Stop,
    evaluate: Callable = expand,
) -> _End:
    """Newton's method on a narrowed objective, whose coefficients are those at `places`."""
    end = newton.minimize(narrow, _gather(coef, places), *stop, evaluate=evaluate)
    point, outside = np.zeros_like(coef), np.ones(coef.shape, bool)
    places = np.broadcast_to(places, end.point.shape)
    np.put_along_axis(point, places, end.coef, -1)
    np.put_along_axis(outside, places, False, -1)
    return _End(point, outside, end.n_steps, end.status)


def _candidates(objective: Objective, coef: np.ndarray, gradient: np.ndarray, n_rows: int) -> tuple:
    """As many columns for each member, and whether so many want in that precision would be wasted.

    The model at most doubles, so that it seldom outgrows the rank of a wide X. A batch starts near
    its solutions, and needs less room.
    """
    l1, free, width = objective.l1, objective.free, _width(objective)

    def by_column(values: np.ndarray) -> np.ndarray:
        stack = values.reshape(*values.shape[:-1], -1, width)
        return stack[..., 0, :] if stack.shape[-2] == 1 else stack.max(axis=-2)

    pull = abs(gradient) / l1  # above 1, a coefficient wants to leave zero
    pull = pull if free.all() else np.where(free, pull, 0)
    pull[objective.moving(coef) | (coef != 0)] = np.inf  # a fixed coefficient acts, too
    pull = by_column(pull)
    pull[..., 0] = np.inf  # it may be the intercept, which centres the others
    inside, wanting, near = ((pull >= least).sum(axis=-1) for least in (np.inf, 1.001, _NEAR))
    room = np.maximum(inside // coef.ndim, max(min(width, 4 * n_rows) // 64, _LEAST_ROOM))
    count = np.minimum(near, inside + room).max()
    is_rough = np.any(wanting > (count if coef.ndim > 1 else 1.02 * inside + 16))
    return np.sort(np.argpartition(pull, width - count)[..., width - count :]), bool(is_rough)


def _narrowed(objective: Objective, columns: np.ndarray, size: int) -> tuple[Objective, np.ndarray]:
    """The objective on some columns, or on each member's own, and their coefficients' places."""

    def only(rows: Rows) -> Rows:
        if isinstance(rows.X, Dense):
            return rows._replace(X=Dense(rows.X.columns[columns]))
        return rows._replace(X=cast(Narrowable, rows.X).only(columns))

    places = np.concatenate([columns + k for k in range(0, size, _width(objective))], axis=-1)
    penalty = cast(Ridge | None, objective.penalty)
    narrow = objective._replace(
        blocks=with_blocks(objective.blocks, list(each_block(objective.blocks, only))),
        penalty=penalty and Ridge(_gather(penalty.strength, places)),
        free=_gather(objective.free, places),
        scale=_gather(objective.scale, places),
        l1=_gather(objective.l1, places),
    )
    return narrow, places


def _gather(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Along the last axis. Either may have a batch axis."""
    both = values.ndim == places.ndim == 2
    return np.take_along_axis(values, places, -1) if both else values[..., places]
