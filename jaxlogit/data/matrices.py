"""Predictors that are numbers already: arrays, sparse matrices and all-numeric frames."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data import frames
from jaxlogit.errors import DataError
from jaxlogit.names import require_distinct
from jaxlogit.runtime.memory import require_memory

_SCAN_ENTRIES = 2**18


@dataclass(frozen=True)
class ArrayDesign:
    """Each column is a term. `columns` is None for an array, whose names are x0, x1, …"""

    width: int
    intercept: bool
    columns: tuple[str, ...] | None = None
    offset = None

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

    @cached_property
    def _names(self) -> tuple[str, ...]:
        columns = self.columns or tuple([f"x{j}" for j in range(self.width)])
        return ("Intercept", *columns) if self.intercept else columns

    @property
    def terms(self) -> Mapping[str, tuple[int, ...]]:
        return self._terms

    @cached_property
    def _terms(self) -> Mapping[str, tuple[int, ...]]:
        return {self.names[j]: (j,) for j in range(self.intercept, len(self.names))}

    @property
    def variables(self) -> Mapping[str, tuple[str, ...]]:
        return {name: (name,) for name in self.terms}

    @property
    def parts(self) -> Mapping[str, frozenset[str]]:
        return {name: frozenset([name]) for name in self.terms}

    @property
    def levels(self) -> Mapping[str, tuple[Any, ...]]:
        return {}

    def matrix(self, new: Any) -> Any:
        new = frames.as_rows(new, self.columns or ())
        if frames.is_frame(new):
            frame, names = frames.as_pandas(new), list(self.terms)
            if self.columns is not None or set(names) <= set(frame.columns):
                frames.require_columns(names, frame.columns, "the model")
                require_distinct(name for name in frame.columns if name in self.terms)
                frame = frame if frame.columns.tolist() == names else frame.loc[:, names]
            X = frame_matrix(frame)
        else:
            X = as_matrix(new)
        if X.shape[1] != self.width:
            hint = " Pass a single row as [row]." if X.shape == (self.width, 1) else ""
            raise DataError(
                f"The model was fitted to {self.width} columns, "
                f"but the new data has {X.shape[1]}.{hint}"
            )
        return X


def as_array(values: Any, what: str) -> np.ndarray:
    """`np.asarray`, without its habits of ignoring a mask and of turning a mixed list to text."""
    if type(values) is np.ndarray:
        return values
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise DataError(f"{what} is a masked array with masked values. Drop or fill those rows.")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DataError(f"The rows of {what} differ in length.") from error
    if array.dtype.kind == "U" and isinstance(values, (list, tuple)):
        return np.asarray(values, dtype=object)
    return array


def as_matrix(X: Any) -> Any:
    """Finite float64 rows × columns, dense or CSR. Only a large float64 input is shared."""
    sparse = sys.modules.get("scipy.sparse")  # whoever made a sparse matrix has imported it
    if sparse is not None and type(X) is not np.ndarray and sparse.issparse(X):
        return _as_csr(X)
    X = as_array(X, "X")
    if X.ndim == 1:
        X = X[:, None]
    if X.ndim != 2:
        raise DataError(f"X must have rows and columns, but its shape is {X.shape}.")
    if not np.can_cast(X.dtype, np.float64, "same_kind"):
        return frame_matrix(pd.DataFrame(X).add_prefix("x"))
    X = X.astype(np.float64, copy=X.size < frames.COPY_BELOW_ENTRIES)
    _require_finite(X)
    return X


def has_plain_numbers(frame: pd.DataFrame) -> bool:
    return all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in set(frame.dtypes))


def frame_matrix(frame: pd.DataFrame) -> np.ndarray:
    """A frame of numbers as a matrix: a view where pandas holds a large one in one piece."""
    if has_plain_numbers(frame):
        X = frame.to_numpy(np.float64, copy=bool(frame.size < frames.COPY_BELOW_ENTRIES))
        _require_finite(X, frame.columns.tolist(), frame.index)
        return X
    X = empty_matrix(*frame.shape)
    for j, (name, column) in enumerate(frame.items()):
        X[:, j] = frames.as_numbers(column, f"Column {name!r}")
    return X


def empty_matrix(n_rows: int, width: int) -> np.ndarray:
    """Room for a design that is filled a column at a time."""
    require_room(n_rows, width)
    return np.empty((n_rows, width), order="F")


def require_room(n_rows: int, width: int) -> None:
    require_memory(
        8 * n_rows * width,
        f"a design of {n_rows:,} rows and {width:,} columns",
        "Use fewer levels or interactions, a sparse X, or Parquet files read in chunks.",
    )


def _as_csr(X: Any) -> Any:
    from scipy.sparse import csr_array

    if X.dtype.kind == "c":
        raise DataError("X holds complex numbers. Use their real part or their modulus.")
    if X.ndim == 1:
        X = X.reshape((-1, 1))
    X = csr_array(X, dtype=np.float64, copy=X.nnz < frames.COPY_BELOW_ENTRIES)
    if not X.has_canonical_format:
        X = X.tocsc().tocsr()  # a sorted copy, sooner than by sorting
        X.sum_duplicates()
    if culprit := _first_not_finite(X.data[:, None]):
        entry = culprit[0]
        row = np.searchsorted(X.indptr, entry, side="right") - 1
        raise frames.not_finite(f"Column 'x{X.indices[entry]}'", X.data[entry], [row])
    return X


def _require_finite(X: np.ndarray, names: Sequence[str] = (), rows: Any = None) -> None:
    if culprit := _first_not_finite(X):
        i, j = culprit
        name = names[j] if names else f"x{j}"
        raise frames.not_finite(f"Column {name!r}", X[i, j], [i if rows is None else rows[i]])


def _first_not_finite(X: np.ndarray) -> tuple[int, int] | None:
    if X.flags.forc:
        cells = X.ravel("K")
        # One BLAS pass with no temporary. If it only overflowed, the scan below finds nothing.
        with np.errstate(all="ignore"):
            if cells @ cells < np.inf:
                return None
    step = max(1, _SCAN_ENTRIES // max(1, X.shape[1]))
    for start in range(0, len(X), step):
        finite = np.isfinite(X[start : start + step])
        if not finite.all():
            i, j = np.argwhere(~finite)[0]
            return start + int(i), int(j)
    return None
