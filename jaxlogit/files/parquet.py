"""Parquet files as a table that is read in chunks, for data larger than memory."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxlogit.errors import DataError
from jaxlogit.names import require_distinct
from jaxlogit.runtime.progress import progress

PathLike = str | os.PathLike[str]

_SUFFIXES = (".parquet", ".pq")
_BUFFER_BYTES = 2**20  # for each column; without a buffer, Arrow reads a whole row group at once


class _File(NamedTuple):
    path: Path
    n_rows: int
    columns: tuple[str, ...]
    partition: dict[str, Any]  # from directories such as year=2024
    version: tuple[int, int]


class ParquetFiles:
    """Data for a formula that stays on disk: a file, a directory, a glob, or a list of those.

    Each pass of a fit reads `chunk_rows` rows at a time, and the design is the one that the same
    rows would give in memory. A transform that learns from the data (`center`, `scale`, `poly`,
    `bs`, `cr`) loads its own column whole, once, and briefly needs from about 4 (`scale`) to
    20 (`bs`) times that column's memory. Messages number the rows from zero across all the files.
    """

    def __init__(self, paths: PathLike | Iterable[PathLike], chunk_rows: int = 2**16) -> None:
        if not hasattr(chunk_rows, "__index__") or chunk_rows < 1:
            raise DataError(f"chunk_rows must be a whole number from 1 up, not {chunk_rows!r}.")
        self.chunk_rows = int(chunk_rows)
        sources = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
        self._files = [file for source in sources for file in _find(source)]
        if not self._files:
            raise DataError("The list of Parquet files is empty.")
        self.n_rows = sum(file.n_rows for file in self._files)
        self.columns = list(dict.fromkeys(name for file in self._files for name in file.columns))

    @classmethod
    def from_path(cls, path: PathLike) -> "ParquetFiles":
        """A path given in place of data, which must plainly be Parquet."""
        if not (os.fspath(path).lower().endswith(_SUFFIXES) or os.path.isdir(path)):
            raise DataError(
                f"The data {os.fspath(path)!r} is not a data frame, a Parquet file or a directory. "
                "Read other files with jaxlogit.read_table first."
            )
        return cls(path)

    def __repr__(self) -> str:
        return f"<ParquetFiles: {self.n_rows:,} rows in {len(self._files):,} file(s)>"

    def chunks(self, columns: Sequence[str]) -> Iterator[pd.DataFrame]:
        """Frames of exactly `chunk_rows` rows but the last, so that a fit compiles few shapes."""
        for file in self._files:
            _require_readable(file, columns)
        start = 0
        with progress(self.n_rows, "Reading Parquet") as advance:
            for table in self._tables(columns):
                frame = table.to_pandas(split_blocks=True, ignore_metadata=True, use_threads=False)
                frame.index = pd.RangeIndex(start, start + len(table))
                start += len(table)
                yield frame
                advance(len(table))

    def _tables(self, columns: Sequence[str]) -> Iterator[Any]:
        waiting, n_waiting = [], 0
        for file in self._files:
            for table in _read(file, columns, self.chunk_rows):
                waiting.append(table)
                n_waiting += len(table)
                if n_waiting >= self.chunk_rows:
                    joined = _joined(waiting, file)
                    yield joined.slice(0, self.chunk_rows)
                    n_waiting -= self.chunk_rows
                    waiting = [joined.slice(self.chunk_rows)] if n_waiting else []
        if n_waiting:
            yield _joined(waiting, self._files[-1])


def _find(source: PathLike) -> list[_File]:
    path = Path(source).expanduser().absolute()
    if path.is_file():
        return [_describe(path, {})]
    if path.is_dir():
        paths = sorted(each for each in path.rglob("*") if _is_data(each, path))
        files = [_describe(*each) for each in zip(paths, _partitions(paths, path), strict=True)]
    else:
        matches = sorted(glob.glob(str(path), recursive=True))
        files = [_describe(Path(match), {}) for match in matches if os.path.isfile(match)]
    if not files:
        raise DataError(f"No Parquet files were found at {os.fspath(source)!r}.")
    return files


def _is_data(path: Path, root: Path) -> bool:
    hidden = any(part.startswith(("_", ".")) for part in path.relative_to(root).parts)
    return path.suffix.lower() in _SUFFIXES and not hidden and path.is_file()


def _partitions(paths: Sequence[Path], root: Path) -> list[dict[str, Any]]:
    """Each file's values of the columns that its directories stand for."""
    if not any("=" in str(path.parent.relative_to(root)) for path in paths):
        return [{} for _ in paths]
    import pyarrow.dataset as ds

    dataset = ds.dataset(list(map(str, paths)), partitioning="hive", partition_base_dir=str(root))
    return [ds.get_partition_keys(each.partition_expression) for each in dataset.get_fragments()]


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _describe(path: Path, partition: dict[str, Any]) -> _File:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            schema, n_rows = file.schema_arrow, file.metadata.num_rows
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{path} cannot be read as Parquet: {error}") from error
    require_distinct(schema.names)
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    partition = {name: value for name, value in partition.items() if name not in schema.names}
    columns = (*(name for name in schema.names if name not in index), *partition)
    return _File(path, n_rows, columns, partition, _version(path))


def _require_readable(file: _File, columns: Sequence[str]) -> None:
    if not file.path.is_file() or _version(file.path) != file.version:
        raise DataError(f"{file.path} has changed or gone since it was first read. Fit again.")
    if absent := [name for name in columns if name not in file.columns]:
        raise DataError(f"{file.path} has no column {absent[0]!r}, which other files have.")


def _read(file: _File, columns: Sequence[str], batch_rows: int) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    stored = [name for name in columns if name not in file.partition]
    try:
        with pq.ParquetFile(file.path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as reader:
            for batch in reader.iter_batches(batch_rows, columns=stored):
                table = pa.Table.from_batches([batch])
                for name, value in file.partition.items():
                    if name in columns:
                        table = table.append_column(name, pa.repeat(value, len(batch)))
                yield table
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{file.path} cannot be read as Parquet: {error}") from error


def _joined(tables: Sequence[Any], last: _File) -> Any:
    import pyarrow as pa

    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(
            f"The Parquet files up to {last.path} disagree on a column's type: {error}"
        ) from error
