"""A wide lasso, solved among the few columns that are in the model or near to entering it.

One gradient over all the columns then checks that the others belong at zero.
"""

import functools
from typing import Any, Protocol, cast

import numpy as np

from jaxlogit.core.control import choose, repeat
from jaxlogit.core.matrix import Dense, Matrix
from jaxlogit.core.objective import Objective, Rows, each_block, expand, with_blocks
from jaxlogit.core.penalties import Ridge
from jaxlogit.core.solvers import newton
from jaxlogit.core.solvers.matrix_free import TooManyProducts, expand_matrix_free
from jaxlogit.core.solvers.proximal import in_model
from jaxlogit.core.status import RUNNING, Status
from jaxlogit.runtime.threads import batches

_NEAR = 0.98  # of the gradient at which a coefficient leaves zero
_ROUGH = 0.1  # the tolerance while the columns are changing
_MOST_FORMED = 2500  # coefficients
_USUAL_PRODUCTS = 50  # for a step, unless the columns are nearly collinear


class Narrowable(Matrix, Protocol):
    def only(self, columns: np.ndarray, /) -> Matrix:
        """Some columns of X, in order, the first among them. A batch of choices gives a batch."""
        ...

    @property
    def work(self) -> float:
        """The cost of X·b for one column, in multiplications of dense arrays."""
        ...


def minimize(
    objective: Objective, coef: np.ndarray, max_steps: int, tolerance: Any
) -> newton.State:
    """As `newton.minimize`, but the result has no Hessian."""
    is_stiff = False

    n_rows = sum(rows.y.shape[-1] for rows in objective.blocks)

    def among(columns: np.ndarray, objective: Objective, coef: np.ndarray, *limits: Any) -> tuple:
        nonlocal is_stiff
        union, size = np.unique(columns), columns.shape[-1] * coef.shape[-1] // _width(objective)
        narrow, places = _narrowed(objective, union, coef.shape[-1])
        most = _products_to_a_hessian(objective, size, len(places), coef.size // coef.shape[-1])
        usual = _USUAL_PRODUCTS / (8 if limits[1] == _ROUGH and coef.ndim == 1 else 1)
        if most == np.inf or (most > usual and not is_stiff):
            try:
                evaluate = functools.partial(
                    expand_matrix_free, most=max(2 * most, _USUAL_PRODUCTS)
                )
                return _solved(narrow, coef, places, *limits, None, evaluate)
            except TooManyProducts:
                is_stiff = True
        if coef.ndim == 1:
            return _solved(narrow, coef, places, *limits)

        def formed(some: slice) -> tuple:
            """A Hessian's cost is quadratic in its columns, so each member has only its own."""
            own = np.searchsorted(union, columns[some])
            part, within = _narrowed(
                narrow.select(some), own[0] if len(own) == 1 else own, len(places)
            )
            return _solved(part, coef[some], places[within], *limits)

        parts = map(formed, batches(len(coef), 16 * size * (n_rows + 2 * size)))
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    def step(state: newton.State, objective: Objective) -> newton.State:
        columns, is_rough = _candidates(objective, state.point, state.here.gradient, n_rows)
        limits = max_steps - state.n_steps.min() - 1, _ROUGH if is_rough else tolerance
        point, outside, n_steps, status = among(columns, objective, state.point, *limits)

        here, n_steps = expand(objective, point, 1), state.n_steps + n_steps + 1
        wants_in = outside & objective.free & (abs(here.gradient) > objective.l1 * (1 + 1e-9))
        goes_on = (wants_in.any(axis=-1) | is_rough) & (status != Status.NOT_FINITE)
        unfinished = np.where(n_steps < max_steps, RUNNING, Status.MAX_STEPS).astype(np.int32)
        status = choose(goes_on, unfinished[()], status)
        return state._replace(point=point, here=here, n_steps=n_steps, status=status)

    with np.errstate(all="ignore"):
        start = newton.start(coef)._replace(here=expand(objective, coef, 1))
        return repeat(lambda state, _: state.status == RUNNING, step, start, objective)


def _width(objective: Objective) -> int:
    return next(iter(objective.blocks)).X.width


def _products_to_a_hessian(objective: Objective, size: int, shared: int, members: int) -> float:
    """How many products cost as much as to form and factor a Hessian of that size."""
    work = sum(cast(Narrowable, rows.X).work for rows in objective.blocks)
    # A product waits for memory and for Python, unless many members share it.
    product = 4 * work * shared * (1 + 8 / members) + 3e6 / members
    return size**2 * (work + 2 * size) / product if size <= _MOST_FORMED else np.inf


def _solved(narrow: Objective, coef: np.ndarray, places: np.ndarray, *options: Any) -> tuple:
    """The minimum as all the coefficients, which of those were left outside, and how it ended."""
    end = newton.minimize(narrow, _gather(coef, places), *options)
    point, outside = np.zeros_like(coef), np.ones(coef.shape, bool)
    places = np.broadcast_to(places, end.point.shape)
    np.put_along_axis(point, places, end.coef, -1)
    np.put_along_axis(outside, places, False, -1)
    return point, outside, end.n_steps, end.status


def _candidates(objective: Objective, coef: np.ndarray, gradient: np.ndarray, n_rows: int) -> tuple:
    """As many columns for each member, and whether so many want in that precision would be wasted.

    The model at most doubles, so that it seldom outgrows the rank of a wide X. A batch starts near
    its solutions, and needs less room.
    """
    l1, free, width = objective.l1, objective.free, _width(objective)

    def by_column(values: np.ndarray) -> np.ndarray:
        stack = values.reshape(*values.shape[:-1], -1, width)
        return stack[..., 0, :] if stack.shape[-2] == 1 else stack.max(axis=-2)

    pull = abs(gradient) / l1
    pull[in_model(coef, l1, free)] = np.inf
    pull = by_column(pull if free.all() else np.where(free, pull, 0))
    pull[..., 0] = np.inf  # it may be the intercept, which centres the others
    inside, wanting, near = ((pull >= least).sum(axis=-1) for least in (np.inf, 1.001, _NEAR))
    room = np.maximum(inside // coef.ndim, max(min(width, 4 * n_rows) // 64, 64))
    count = np.minimum(near, inside + room).max()
    is_rough = np.any(wanting > (count if coef.ndim > 1 else 1.02 * inside + 16))
    return np.sort(np.argpartition(pull, width - count)[..., width - count :]), bool(is_rough)


def _narrowed(objective: Objective, columns: np.ndarray, size: int) -> tuple[Objective, np.ndarray]:
    """The objective on some columns, or on each member's own, and their coefficients' places."""

    def only(rows: Rows) -> Rows:
        X = rows.X
        is_dense = isinstance(X, Dense)
        return rows._replace(
            X=Dense(X.columns[columns]) if is_dense else cast(Narrowable, X).only(columns)
        )

    places = np.concatenate([columns + k for k in range(0, size, _width(objective))], axis=-1)
    penalty = cast(Ridge | None, objective.penalty)
    narrow = objective._replace(
        blocks=with_blocks(objective.blocks, list(each_block(objective.blocks, only))),
        penalty=penalty and Ridge(_gather(penalty.strength, places)),
        **{name: _gather(getattr(objective, name), places) for name in ("free", "scale", "l1")},
    )
    return narrow, places


def _gather(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Along the last axis. Either may have a batch axis."""
    both = values.ndim == places.ndim == 2
    return np.take_along_axis(values, places, -1) if both else values[..., places]
