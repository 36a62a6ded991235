"""The exact test for separation, and the coefficients that it sends to infinity.

Write aᵢ = ±xᵢ by the outcome (for softmax, one aᵢ for each rival class). The data are separated
when some direction d has every aᵢ·d ≥ 0 and not all zero (Albert and Anderson, 1984). Projecting
Σaᵢ onto that cone gives such a d if there is one, and zero otherwise. The projection is a
non-negative least-squares problem: unlike a linear program, it is accurate to rounding.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

# SciPy has no type stubs for these compiled functions.
from scipy.linalg import qr_delete, qr_insert  # pyright: ignore[reportAttributeAccessIssue]
from scipy.linalg.blas import dtrsv  # pyright: ignore[reportAttributeAccessIssue]

from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import Blocks, Lazily, chunks
from jaxlogit.fitting import rank

CLEAR = 30  # tolerances: a wider margin is a separated row


@dataclass
class Cone:
    """The directions in which the loss never rises, in orthonormal coordinates."""

    span: rank.Span
    n_outcomes: int
    whitening: np.ndarray
    tolerance: float  # margins below it are ties
    directions: list[np.ndarray] = field(default_factory=list)
    null: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))  # of the unseparated rows

    status = Status.SEPARATED  # if it has any directions

    def constraints(self, block: Block) -> np.ndarray:
        """The unit vectors aᵢ: rows × classes × coefficients, and zero for a row's own class."""
        rows = self.span.leveller(block)[0][:, self.span.kept] @ self.whitening
        rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), 1e-300)[:, None]
        classes = np.eye(self.n_outcomes)[:, 1:]
        contrasts = classes[block.y.astype(int), None] - classes
        return (rows[:, None, None, :] * contrasts[:, :, :, None]).reshape(*contrasts.shape[:2], -1)

    def is_separated(self, constraints: np.ndarray) -> np.ndarray:
        directions = np.reshape(self.directions, (len(self.directions), constraints.shape[-1]))
        return np.any(constraints @ directions.T > CLEAR * self.tolerance, axis=-1)

    @property
    def unbounded(self) -> np.ndarray:
        """Which of the coefficients of `to_user` have no finite estimate."""
        return is_unbounded(self.to_user(), self.null, self.tolerance)

    def to_user(self) -> np.ndarray:
        """The matrix to the coefficients of the tested columns, for each class but the first."""
        T = self.span.leveller.to_user()[:, self.span.kept] @ self.whitening
        return T if self.n_outcomes == 2 else np.kron(np.eye(self.n_outcomes - 1), T)


def find_cone(
    blocks: Blocks, intercept: bool, columns: np.ndarray, n_outcomes: int, search: bool = True
) -> Cone:
    """Test the given columns. The data are separated if the result has any `directions`.

    Without `search`, for a model that cannot diverge, only the rank is examined.
    """
    span = rank.span(blocks, intercept, columns)
    whitening = np.linalg.inv(span.triangle)
    amplification = np.abs(span.magnitude[span.kept, None] * whitening).max(initial=1)
    cone = Cone(span, n_outcomes, whitening, 1e-12 + 10 * rank.EPS * amplification)
    cone.null = np.zeros((len(whitening) * (n_outcomes - 1), 0))
    return _with_directions(cone, blocks) if search else cone


def _with_directions(cone: Cone, blocks: Blocks) -> Cone:
    n_outcomes, width = cone.n_outcomes, len(cone.whitening) * (cone.n_outcomes - 1)

    def constraints(blocks: Blocks) -> Iterator[np.ndarray]:
        for block in chunks(blocks, n_predictors=n_outcomes - 1):
            A = cone.constraints(block).reshape(len(block.y) * n_outcomes, width)
            yield A[A.any(axis=1)]

    held = isinstance(blocks, tuple) and len(blocks[0].y) * n_outcomes * width < 5e7
    pieces = list(constraints(blocks)) if held else Lazily(constraints, blocks)
    remaining = Lazily(lambda pieces: (A[~cone.is_separated(A)] for A in pieces), pieces)
    # The rows that one direction leaves on its boundary may be separated by another.
    while len(cone.directions) < width:
        direction = _separating_direction(
            list(remaining) if held else remaining, width, cone.tolerance
        )
        if direction is None:
            break
        cone.directions.append(direction)
    if cone.directions:
        cone.null = _null_space(remaining, width, cone.tolerance)
    return cone


def cone_of_single_classes(
    block: Block, intercept: bool, columns: np.ndarray, n_outcomes: int
) -> Cone:
    """The part of the cone in which one class at a time is separated from all the others.

    It takes a binary test for each class. Classes that are separated only together are missed.
    """
    cone = find_cone((block,), intercept, columns, n_outcomes, search=False)
    for k, moves in enumerate(np.eye(n_outcomes)):
        binary = Cone(cone.span, 2, cone.whitening, cone.tolerance)
        own = _with_directions(binary, (block._replace(y=1.0 * (block.y == k)),))
        if own.directions:
            against_reference = moves[1:] - moves[0]
            cone.directions.append(np.kron(against_reference, own.directions[0]))
            cone.null = np.hstack([cone.null, np.kron(against_reference[:, None], own.null)])
    return cone


def is_unbounded(functionals: np.ndarray, null: np.ndarray, tolerance: float) -> np.ndarray:
    """Whether each linear function of a cone's coordinates is unbounded on it."""
    along = np.linalg.norm(functionals @ null, axis=-1)
    return along > 3 * tolerance * np.linalg.norm(functionals, axis=-1)


def project(point: np.ndarray, rows: np.ndarray, tolerance: float) -> tuple[np.ndarray, float]:
    """The nearest d to `point` with rows·d ≥ 0, by Lawson and Hanson's active-set method, and the
    tolerance to which its margins are known.

    SciPy's `nnls` has no tolerance, so it takes rounding for overlap, and the tied rows that are
    usual here can make it return a wrong answer.
    """
    width, size = len(point), np.linalg.norm(point)
    Q, R, multipliers, nearest = np.eye(width), np.zeros((width, 0)), np.zeros(0), point
    for _ in range(100 * width):
        margins, length = rows @ nearest, np.linalg.norm(nearest)
        if length <= 30 * rank.EPS * size:
            break
        # Two rows that are nearly opposite fix d poorly, and then tied rows seem to be violated.
        blur = tolerance * max(1, 0.01 / np.abs(np.diag(R)).min(initial=1))
        if margins.min(initial=0) >= -blur * length:
            return nearest, blur
        Q, R = qr_insert(Q, R, rows[margins.argmin()], len(multipliers), "col", check_finite=False)
        multipliers = np.append(multipliers, 0)
        while len(multipliers):
            k = len(multipliers)
            wanted = dtrsv(R[:k], -point @ Q[:, :k])
            if wanted.min() > 0:
                multipliers = wanted
                break
            # Move towards the wanted multipliers until one reaches zero, and let that row go.
            falling = np.flatnonzero(wanted <= 0)
            room = multipliers[falling] / (multipliers - wanted + 1e-300)[falling]
            leaving = falling[room.argmin()]
            multipliers = np.delete(multipliers + room.min() * (wanted - multipliers), leaving)
            Q, R = qr_delete(Q, R, leaving, 1, "col", check_finite=False)
        unconstrained = Q[:, len(multipliers) :]
        nearest = unconstrained @ (point @ unconstrained)
    return np.zeros(width), tolerance


def _separating_direction(pieces: list | Lazily, width: int, tolerance: float) -> np.ndarray | None:
    """Only the most violated rows enter the projection, so the data need not fit in memory."""
    total = sum((A.sum(axis=0) for A in pieces), np.zeros(width))
    direction, blur, working, batch = total, tolerance, np.zeros((0, width)), max(200, 4 * width)
    while (length := np.linalg.norm(direction)) > tolerance:
        violated, widest = [], 0.0
        for A in pieces:
            margins = A @ direction / length
            widest = max(widest, margins.max(initial=0))
            if margins.min(initial=0) < -2 * blur:
                violated.append(A if len(A) <= batch else A[margins.argpartition(batch)[:batch]])
        if not violated:
            if widest <= CLEAR * blur:
                return None
            unit = direction / length
            return unit if blur == tolerance else _sharpened(pieces, unit, blur, tolerance)
        working = np.vstack([working, *violated])
        direction, blur = project(total, working, tolerance)
    return None


def _sharpened(
    pieces: list | Lazily, direction: np.ndarray, blur: float, tolerance: float
) -> np.ndarray | None:
    """All the tied rows together fix the direction well, or show that there is none."""
    null = _null_space(
        (A[A @ direction <= CLEAR * blur] for A in pieces), len(direction), tolerance
    )
    sharp = null @ (direction @ null)
    if (length := np.linalg.norm(sharp)) < 0.5:
        return None
    holds = all((A @ sharp).min(initial=0) >= -CLEAR * tolerance for A in pieces)
    return sharp / length if holds else None


def _null_space(pieces: Iterable[np.ndarray], width: int, tolerance: float) -> np.ndarray:
    _, sizes, axes = np.linalg.svd(rank.triangle(pieces, width))
    return axes[sizes <= 100 * tolerance * max(np.linalg.norm(sizes), 1)].T
