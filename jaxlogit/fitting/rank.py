"""Which columns the ones before them already span."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import Blocks, chosen_columns, chunks, spaced_rows, weights_of

EPS = float(np.finfo(float).eps)


@dataclass(frozen=True)
class Leveller:
    """Brings every row to a similar size. That changes neither rank nor separation, and it keeps
    one far outlier from hiding what the other rows say."""

    intercept: bool
    columns: np.ndarray
    center: np.ndarray
    typical: np.ndarray

    @classmethod
    def of(cls, blocks: Blocks, intercept: bool, columns: np.ndarray) -> "Leveller":
        sample = chosen_columns(sample_rows(blocks, 255).X, intercept, columns)
        center = np.zeros(sample.shape[1])
        if intercept and columns[0]:
            center[1:] = middle(sample)[1:]
        distances = np.sort(np.abs(sample - center), axis=0)
        median_nonzero = len(sample) - 1 - np.count_nonzero(distances, axis=0) // 2
        typical = distances[median_nonzero, np.arange(len(center))]
        for block in chunks(blocks) if not typical.all() else ():
            largest = np.abs(chosen_columns(block.X, intercept, columns) - center).max(0, initial=0)
            typical = np.where(typical > 0, typical, largest)
        return cls(intercept, columns, center, np.where(typical > 0, typical, 1))

    def __call__(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The levelled rows (zero where the weight is), and the factor that each was given."""
        rows = (chosen_columns(block.X, self.intercept, self.columns) - self.center) / self.typical
        factor = (weights_of(block) > 0) / np.abs(rows).max(axis=1, initial=1)
        return rows * factor[:, None], factor

    def to_user(self) -> np.ndarray:
        """The matrix from coefficients of levelled columns to coefficients of the columns."""
        matrix = np.diag(1 / self.typical)
        matrix[:1] -= self.center / self.typical
        return matrix


@dataclass(frozen=True)
class Span:
    leveller: Leveller
    kept: np.ndarray  # among the leveller's columns
    triangle: np.ndarray  # R of the kept columns
    null: np.ndarray  # for each other column, a combination that is zero in every row
    magnitude: np.ndarray  # the norm of each column before centring, which sets its rounding error


def span(blocks: Blocks, intercept: bool, columns: np.ndarray) -> Span:
    leveller = Leveller.of(blocks, intercept, columns)
    p = len(leveller.center)
    squares = np.zeros(p)

    def levelled() -> Iterator[np.ndarray]:
        for block in chunks(blocks):
            rows, factor = leveller(block)
            uncentered = rows + np.outer(factor, leveller.center / leveller.typical)
            squares[:] += np.einsum("ij,ij->j", uncentered, uncentered)
            yield rows

    R = triangle(levelled(), p)
    magnitude = np.sqrt(squares)
    kept, null = independent(R, 1e-14 * magnitude + 1e-12 * np.linalg.norm(R, axis=0))
    return Span(
        leveller, kept, R if kept.all() else triangle([R[:, kept]], kept.sum()), null, magnitude
    )


def null_space(blocks: Blocks, intercept: bool, columns: np.ndarray) -> np.ndarray:
    """For each redundant one of these columns, a combination that is zero in every row."""
    found = span(blocks, intercept, columns)
    exact = np.where(np.abs(found.null) > 1e-9 * np.abs(found.null).max(axis=0), found.null, 0)
    to_user, null = found.leveller.to_user(), np.zeros((len(columns), exact.shape[1]))
    combined = to_user @ exact
    null[columns] = combined * (np.abs(combined) > 1e-9 * np.abs(to_user) @ np.abs(exact))
    return null


def triangle(pieces: Iterable[np.ndarray], width: int) -> np.ndarray:
    """R of the QR decomposition of all the pieces stacked, holding one at a time."""
    R = np.zeros((width, width))
    for piece in pieces:
        R = np.asarray(np.linalg.qr(np.vstack([piece, R]), mode="r"))
    return R


def independent(matrix: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keep each column unless it is a combination of earlier ones, to within their `noise`."""
    p = matrix.shape[1]
    kept, rank = np.zeros(p, bool), 0
    units, recipes, null = np.zeros((p, len(matrix))), np.zeros((p, p)), []
    for j in range(p):
        rest, recipe = matrix[:, j], np.eye(1, p, j)[0]
        for _ in range(2):  # Gram–Schmidt needs a second pass to be accurate
            shares = units[:rank] @ rest
            rest, recipe = rest - shares @ units[:rank], recipe - shares @ recipes[:rank]
        length = np.sqrt(rest @ rest)
        if length > np.abs(recipe) @ noise:
            kept[j], units[rank], recipes[rank] = True, rest / length, recipe / length
            rank += 1
        else:
            null.append(recipe)
    return kept, np.reshape(null, (p - rank, p)).T


def sample_rows(blocks: Blocks, size: int) -> Block:
    return next(rows for block in blocks if len((rows := spaced_rows(block, size)).y))


def middle(sample: np.ndarray) -> np.ndarray:
    """A median of each column. Unlike the mean it ignores outliers, and keeps ties exact."""
    return np.partition(sample, len(sample) // 2, axis=0)[len(sample) // 2]
