import pickle
import subprocess
import sys
import tracemalloc
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from jaxlogit.data.per_row import column_values
from jaxlogit.data.prepare import prepare
from jaxlogit.errors import DataError

X = np.array([[1.0, 5.0], [2.0, 0.0], [3.0, 7.0], [4.0, 8.0]])
Y = np.array([0, 1, 0, 1])
FRAME = pd.DataFrame(X, columns=["a", "b"], index=[10, 11, 12, 13])


def with_cell(value):
    changed = X.astype(type(value) if isinstance(value, (float, complex)) else object)
    changed[2, 1] = value
    return changed


@pytest.mark.parametrize("convert", [np.array, np.ndarray.tolist, jnp.asarray, np.int8, np.object_])
def test_any_array_becomes_float64(convert):
    dataset = prepare(convert(X), convert(Y))
    (block,) = dataset.blocks
    assert block.X.dtype == block.y.dtype == np.float64
    assert_array_equal(block.X, X)
    assert_array_equal(block.y, Y)
    assert dataset.design.names == ("Intercept", "x0", "x1")
    assert dataset.design.terms == {"x0": (1,), "x1": (2,)}
    assert dataset.outcome.labels == (0, 1)


def test_a_vector_is_one_column_and_a_series_keeps_its_name():
    assert prepare(X[:, 0], Y, intercept=False).design.terms == {"x0": (0,)}
    assert prepare(FRAME["b"], Y[:, None]).design.names == ("Intercept", "b")


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, dict])
def test_any_frame_keeps_its_names_and_codes_its_text(convert):
    table = convert({"dose": [1, 2, 3, 4], "arm": ["b", "a", "c", "a"]})
    dataset = prepare(table, Y)
    assert dataset.design.names == ("Intercept", "dose", "arm[T.b]", "arm[T.c]")
    assert_array_equal(dataset.blocks[0].X, [[1, 1, 0], [2, 0, 0], [3, 0, 1], [4, 0, 0]])
    assert_array_equal(dataset.design.matrix(dataset.frame), dataset.blocks[0].X)
    assert_array_equal(dataset.design.matrix([[9, "c"]]), [[9, 0, 1]])
    with pytest.raises(DataError, match="'dose' has a missing value"):
        dataset.design.matrix({"dose": [np.nan], "arm": ["a"]})


@pytest.mark.parametrize(
    "column",
    [
        pd.array([1, 0, 0, 1], "Int64"),
        pd.array([1, 0, 0, 1], "Float32"),
        pd.array([True, False, False, True], "boolean"),
        pd.array([1, 0, 0, 1], "int32[pyarrow]"),
        np.array([True, False, False, True], object),
        np.array([1, 0.0, Decimal(0), True], object),
        [Decimal(1), Decimal(0), Decimal(0), Decimal(1)],
    ],
)
@pytest.mark.parametrize("formula", [False, True])
def test_numbers_in_any_dtype_are_one_column(column, formula):
    frame = pd.DataFrame({"v": column, "y": Y})
    dataset = prepare("y ~ v", frame) if formula else prepare(frame, "y")
    assert dataset.design.names == ("Intercept", "v")
    assert_array_equal(dataset.blocks[0].X, [[1], [0], [0], [1]])


def test_named_columns_leave_the_predictors():
    frame = FRAME.assign(y=Y, w=[1, 2, 3, 4], site=list("uuvv"), by=1)
    dataset = prepare(frame, "y", freq_weights="w", cluster="site", also_required=["by"])
    assert dataset.design.names == ("Intercept", "a", "b")
    assert_array_equal(dataset.blocks[0].weights, [1, 2, 3, 4])
    assert_array_equal(dataset.blocks[0].cluster, [0, 0, 1, 1])
    assert (dataset.weight_kind, dataset.n_clusters) == ("frequency", 2)
    assert list(dataset.frame) == list(frame)


def test_small_inputs_are_copied():
    frame, array, y, weights = FRAME.copy(), X.copy(), Y.astype(float), np.ones(4)
    plain, weighted = prepare(array, y), prepare(frame, y, sampling_weights=weights)
    frame.iloc[:] = array[:] = y[:] = weights[:] = 9
    for dataset in (plain, weighted):
        assert_array_equal(dataset.blocks[0].X, X)
        assert_array_equal(dataset.blocks[0].y, Y)
    assert_array_equal(weighted.blocks[0].weights, 1)
    assert_array_equal(weighted.frame, X)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("as_frame", [False, True])
def test_large_inputs_are_shared_with_no_temporary(order, as_frame):
    large, y = np.ones((4000, 1000), order=order), np.arange(4000) % 2
    given = pd.DataFrame(large, copy=False) if as_frame else large
    tracemalloc.start()
    dataset = prepare(given, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.shares_memory(dataset.blocks[0].X, large)
    assert peak < large.size / 2  # bytes: less than even a boolean for each cell


@pytest.mark.filterwarnings("error")
def test_huge_finite_values_are_no_false_alarm():
    assert prepare(X * 1e307, Y).n_rows == 4


@pytest.mark.parametrize("kind", [sparse.coo_matrix, sparse.csc_array, sparse.csr_array])
def test_sparse_stays_sparse(kind):
    dataset = prepare(kind(X.astype(int)), Y)
    for matrix in (dataset.blocks[0].X, dataset.design.matrix(kind(X))):
        assert isinstance(matrix, sparse.csr_array)
        assert matrix.dtype == np.float64
        assert_array_equal(matrix.toarray(), X)


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (with_cell(np.nan), Y, "'x1' has a missing value .* row 2"),
        (with_cell(-np.inf)[:, ::-1], Y, "'x0' is infinite .* row 2"),
        (with_cell(None), Y, "'x1' has a missing value .* row 2"),
        (with_cell("oops"), Y, "'x1' must hold numbers.* 'oops' in row 2"),
        (with_cell(1j), Y, "complex"),
        (sparse.csr_array(with_cell(np.inf)), Y, "'x1' is infinite .* row 2"),
        (FRAME.assign(b=[1, 2, np.nan, 3]), Y, "'b' has a missing value .* row 12"),
        (FRAME.assign(b=["u", "v", None, "u"]), Y, "'b' has a missing value .* row 12"),
        (FRAME.assign(b=pd.date_range("2020", periods=4)), Y, "'b' holds dates"),
        (np.ma.masked_greater(X, 7), Y, "masked"),
        (X, np.ma.masked_equal(Y, 1), "masked"),
        ([[1, 2], [3]], [0, 1], "differ in length"),
        (np.ones((4, 2, 2)), Y, "shape"),
        (X[:0], Y[:0], "no rows"),
        (X, Y[:3], "y has 3 values, but the data has 4 rows"),
        (X, np.eye(4), "one value for each row"),
        (X, None, "one value for each row"),
        (X, [0, 1, np.nan, 1], "missing value .* row 2"),
        (X, [0, 1, np.inf, 1], "infinite"),
        (X, "y", "not a data frame"),
        (FRAME, "y ~ a", "formula comes first"),
        (FRAME, pd.Series(Y), "index of y differs"),
        (FRAME.set_axis([1, "1"], axis=1), Y, "More than one column is named '1'"),
        (FRAME.assign(Intercept=1.0), Y, "intercept=False"),
        (FRAME.assign(y=Y), pd.Series(Y, FRAME.index, name="y"), "predict itself"),
    ],
)
def test_bad_input_names_its_cause(model, y, message):
    with pytest.raises(DataError, match=message):
        prepare(model, y)


def test_new_rows_are_matched_by_name_and_checked():
    design = pickle.loads(pickle.dumps(prepare(FRAME, Y))).design
    assert_array_equal(design.matrix(pl.DataFrame({"b": [1], "c": ["?"], "a": [2]})), [[2, 1]])
    assert_array_equal(design.matrix([[2, 1]]), [[2, 1]])
    for new, message in [
        (np.ones((1, 3)), "fitted to 2 columns"),
        ([1, 2], r"as \[row\]"),
        ([[1, np.nan]], "missing value"),
        ({"a": [1]}, "no column 'b'"),
        ({"a": [1], "b": ["2"]}, "must hold numbers"),
    ]:
        with pytest.raises(DataError, match=message):
            design.matrix(new)


def test_column_values_follow_the_rows_that_were_kept():
    kept = np.array([True, False, True, True])
    used = FRAME.loc[kept]
    for value in ("a", X[:, 0], FRAME["a"], used["a"], [1, 3, 4]):
        assert_array_equal(column_values(value, used, 3, "strata", kept=kept), [1, 3, 4])
    gaps = column_values([1, None], None, 2, "offset", numeric=True, allow_missing=True)
    assert_array_equal(gaps, [1, np.nan])
    with pytest.raises(DataError, match="strata has a missing value"):
        column_values(["u", None], None, 2, "strata")
    with pytest.raises(DataError, match="index of strata"):
        column_values(FRAME["a"].iloc[::-1], used, 3, "strata", kept=kept)


def test_arrays_load_no_formula_library():
    code = (
        "import sys; from jaxlogit.data.prepare import prepare; prepare([1, 2], [0, 1]);"
        "assert 'formulaic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
