"""Parquet files as a table that is read in chunks, for data larger than memory."""

import contextlib
import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from jaxlogit.errors import DataError
from jaxlogit.names import require_distinct
from jaxlogit.runtime.progress import progress

PathLike = str | os.PathLike[str]

_SUFFIXES = (".parquet", ".pq", ".parq", ".pqt")
_BUFFER_BYTES = 2**20  # for each column; without a buffer, Arrow reads a whole row group at once


class _File(NamedTuple):
    path: Path
    n_rows: int
    columns: tuple[str, ...]
    partition: dict[str, Any]  # from directories such as year=2024
    version: tuple[int, int]
    row_names: Sequence[str] = ()  # the columns that pandas saved its index in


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
        if not sources:
            raise DataError("The list of Parquet files is empty.")
        roots = {path: root for source in sources for path, root in _find(source).items()}
        # A link can lead to a file a second time, which must not count its rows twice.
        firsts = set({path.resolve(): path for path in reversed(roots)}.values())
        roots = {path: root for path, root in roots.items() if path in firsts}
        self._files = list(map(_describe, roots, _partitions(roots)))
        self.n_rows = sum(file.n_rows for file in self._files)
        self.columns = list(dict.fromkeys(name for file in self._files for name in file.columns))

    @property
    def row_names(self) -> list[str]:
        return [name for file in self._files for name in file.row_names]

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
                frame = from_arrow(table, split_blocks=True)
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


def from_arrow(table: Any, split_blocks: bool = False) -> pd.DataFrame:
    """`to_pandas`, but long integers beside a gap do not become floats, where they would merge."""
    numbered = table.rename_columns(list(map(str, range(table.num_columns))))  # names may repeat
    frame = numbered.to_pandas(split_blocks=split_blocks, ignore_metadata=True, use_threads=False)
    nullable = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    for j, column in enumerate(table.columns):
        if column.null_count and column.type in nullable and frame[str(j)].abs().max() >= 2**53:
            frame[str(j)] = column.to_pandas(types_mapper=nullable.get)
    frame.columns = table.column_names
    return frame


def saved_index(schema: Any) -> list[str]:
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in index if name in schema.names]


def _find(source: PathLike) -> dict[Path, Path]:
    """Each file, and the folder below which directories such as year=2024 are columns."""
    path = Path(source).expanduser().absolute()
    if path.exists():
        root, matches = path if path.is_dir() else path.parent, [path]
    else:
        root = next((folder for folder in path.parents if not glob.has_magic(str(folder))), path)
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))
        matches = [each for each in matches if not _is_hidden(each.relative_to(root).parts)]
    files = [path] if path.is_file() else [file for each in matches for file in _walk(each, ())]
    if not files:
        raise DataError(f"No Parquet files were found at {os.fspath(source)!r}.")
    return dict.fromkeys(files, root)


def _is_hidden(names: Iterable[str]) -> bool:
    """Writers keep their logs and unfinished files under such names."""
    return any(name.startswith(("_", ".")) and "=" not in name for name in names)


def _walk(path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """The Parquet files at `path`, known by their first bytes, and through links too."""
    if path.is_dir():
        if (real := path.resolve()) not in above:
            for child in sorted(path.iterdir()):
                yield from () if _is_hidden([child.name]) else _walk(child, (*above, real))
        return
    try:
        with path.open("rb") as file:
            if path.suffix.lower() in _SUFFIXES or file.read(4) == b"PAR1":
                yield path
    except OSError as error:
        raise DataError(f"Cannot open {path}: {error.strerror}.") from None


def _partitions(roots: dict[Path, Path]) -> list[dict[str, Any]]:
    """Each file's values of the columns that its directories stand for."""
    base = Path(os.path.commonpath(list(roots.values())))
    if not any("=" in str(path.parent.relative_to(base)) for path in roots):
        return [{} for _ in roots]
    import pyarrow.dataset as ds

    def keys(partitioning: Any) -> list[dict[str, Any]]:
        found = ds.dataset(
            [*map(str, roots)], partitioning=partitioning, partition_base_dir=str(base)
        )
        return [ds.get_partition_keys(each.partition_expression) for each in found.get_fragments()]

    try:
        typed = keys("hive")
        names = list(dict.fromkeys(name for each in typed for name in each))
        texts = keys(ds.partitioning(pa.schema([(n, pa.string()) for n in names]), flavor="hive"))
    except pa.ArrowException as error:
        raise DataError(f"The files under {base} cannot be read as Parquet: {error}") from error
    for name in names:  # site=07 and site=7 are two sites
        if len({each.get(name) for each in typed}) < len({each.get(name) for each in texts}):
            typed = [a | {name: b.get(name)} for a, b in zip(typed, texts, strict=True)]
    return typed


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as reader:
            yield reader
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{path} cannot be read as Parquet: {error}") from error


def _describe(path: Path, partition: dict[str, Any]) -> _File:
    with _opened(path) as reader:
        schema, n_rows = reader.schema_arrow, reader.metadata.num_rows
    partition = {name: value for name, value in partition.items() if name not in schema.names}
    columns = (*schema.names, *partition)
    return _File(path, n_rows, columns, partition, _version(path), saved_index(schema))


def _require_readable(file: _File, columns: Sequence[str]) -> None:
    if not file.path.is_file() or _version(file.path) != file.version:
        raise DataError(f"{file.path} has changed or gone since it was first read. Fit again.")
    if absent := [name for name in columns if name not in file.columns]:
        raise DataError(f"{file.path} has no column {absent[0]!r}, which other files have.")
    require_distinct(name for name in file.columns if name in columns)


def _read(file: _File, columns: Sequence[str], batch_rows: int) -> Iterator[Any]:
    stored = [name for name in columns if name not in file.partition]
    with _opened(file.path) as reader:
        for batch in reader.iter_batches(batch_rows, columns=stored):
            table = pa.Table.from_batches([batch])
            for name, value in file.partition.items():
                if name in columns:
                    table = table.append_column(name, pa.repeat(value, len(batch)))
            yield table


def _joined(tables: Sequence[Any], last: _File) -> Any:
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(
            f"The Parquet files up to {last.path} disagree on a column's type: {error}"
        ) from error
