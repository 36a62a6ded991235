import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxlogit.data.prepare import prepare
from jaxlogit.errors import DataError, DataWarning
from jaxlogit.files.parquet import ParquetFiles


@pytest.fixture
def frame():
    rng, n = np.random.default_rng(0), 300
    frame = pd.DataFrame(
        {
            "y": rng.choice(["no", "yes", "YES"], n),
            "x": np.sort(rng.gamma(2, size=n)),  # sorted, so that no chunk resembles the whole
            "count": pd.array(rng.integers(0, 3, n)),
            "flag": pd.array(rng.random(n) < 0.5),
            "arm": rng.choice(["b", "c"], n),
            "dose": pd.Categorical(rng.choice(["low", "high"], n), ["none", "low", "high"]),
            "site": rng.integers(0, 40, n),
            "w": rng.random(n),
        }
    )
    frame.loc[295:, "arm"] = "a"  # the reference level comes only in the last chunk
    frame.loc[:49, "x"] = np.nan  # and the first chunk has no complete row
    frame.loc[[70, 200], ["count", "flag"]] = None
    return frame


@pytest.fixture
def folder(frame, tmp_path):
    for i, part in enumerate([frame[:130], frame[130:140], frame[140:]]):
        part.to_parquet(tmp_path / f"part{i}.parquet", row_group_size=70, index=True)
    (tmp_path / "_SUCCESS").touch()
    return tmp_path


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ .",
        "y ~ arm * dose + C(count) + flag:np.log(x) + I(arm == 'a'):x",
        "y ~ center(x) + scale(count) + poly(x, 3) + bs(x, df=5) + cr(x, df=4)",
        "I(x > x.median()) ~ I(count - count.mean()) + lower(y)",
    ],
)
def test_a_stream_equals_the_same_rows_in_memory(frame, folder, formula):
    options = {"sampling_weights": "w", "cluster": "site"}
    with pytest.warns(DataWarning, match="52 of 300"):
        expected = prepare(formula, frame, **options)
    with pytest.warns(DataWarning, match="52 of 300"):
        streamed = prepare(formula, ParquetFiles(folder, chunk_rows=50), **options)
    assert streamed.frame is None
    assert streamed.design.names == expected.design.names
    assert streamed.design.levels == expected.design.levels
    assert streamed.outcome == expected.outcome
    assert (streamed.n_rows, streamed.n_clusters) == (248, expected.n_clusters)
    assert_array_equal(streamed.kept, expected.kept)
    for stream in (streamed.blocks, streamed.blocks, pickle.loads(pickle.dumps(streamed)).blocks):
        blocks = list(stream)
        assert len(stream) == 5
        assert [len(block.y) for block in blocks] == [49, 50, 50, 49, 50]
        for field in ("X", "y", "weights", "cluster"):
            joined = np.concatenate([getattr(block, field) for block in blocks])
            assert_allclose(joined, getattr(expected.blocks[0], field), atol=1e-13)


def test_ways_to_name_the_files(folder):
    files = sorted(folder.glob("*.parquet"))
    for source in (folder, str(folder), str(folder / "part*.parquet"), ParquetFiles(files)):
        assert prepare("y ~ arm", source).n_rows == 300
    assert prepare("y ~ arm", files[0]).n_rows == 130


def test_directories_of_a_partitioned_table_are_a_column(frame, tmp_path):
    frame[["y", "w", "arm"]].to_parquet(tmp_path / "table", partition_cols=["arm"])
    dataset = prepare("y ~ .", ParquetFiles(tmp_path / "table", chunk_rows=64))
    assert dataset.design.names == ("Intercept", "w", "arm[T.b]", "arm[T.c]")
    totals = sum(block.X.sum(axis=0) for block in dataset.blocks)
    assert_allclose(totals, [frame.w.sum(), sum(frame.arm == "b"), sum(frame.arm == "c")])


def test_a_large_row_group_is_not_read_whole(tmp_path):
    x = np.random.default_rng(0).random(2_000_000)
    pq.write_table(pa.table({"y": x < 0.5, "x": x}), tmp_path / "a.parquet", row_group_size=len(x))
    before = pa.total_allocated_bytes()
    dataset = prepare("y ~ x", ParquetFiles(tmp_path))
    assert max(pa.total_allocated_bytes() - before for _ in dataset.blocks) < x.nbytes / 2


def test_bad_sources_name_their_cause(frame, folder):
    with pytest.raises(DataError, match="No Parquet files"):
        ParquetFiles(folder / "absent*.parquet")
    with pytest.raises(DataError, match="cannot be read as Parquet"):
        ParquetFiles(folder / "_SUCCESS")
    with pytest.raises(DataError, match="chunk_rows"):
        ParquetFiles(folder, chunk_rows=0)
    with pytest.raises(DataError, match="read_table"):
        prepare("y ~ arm", "table.csv")
    with pytest.raises(DataError, match="offset must name one column"):
        prepare("y ~ arm", folder, offset=np.zeros(300))

    dataset = prepare("y ~ w", ParquetFiles(folder, chunk_rows=50))
    frame[["y", "site"]].astype(str).to_parquet(folder / "part1.parquet")
    with pytest.raises(DataError, match=r"part1.parquet has changed"):
        list(dataset.blocks)
    with pytest.raises(DataError, match=r"part1.parquet has no column 'w'"):
        prepare("y ~ w", folder)
    with pytest.raises(DataError, match=r"disagree.*site"):
        prepare("y ~ site", folder)
