import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from jaxlogit.data.prepare import prepare
from jaxlogit.errors import DataError

X = [1.0, 2.0, 3.0, 4.0]


@pytest.mark.parametrize(
    ("other", "event", "chosen"),
    [
        (0, 1, None),
        (-1, 1, None),
        (False, True, None),
        ("no", "YES", None),
        ("n", "Y", None),
        ("FALSE", "TRUE", None),
        ("control", "case", "case"),
        (1, 0, 0),
        (1, 2, "2"),
        (2, 1.5, "1.5"),
        (True, False, "False"),
        (True, False, "false"),
        ("Yes", "No", "no"),
    ],
)
@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.Categorical])
def test_the_event_is_coded_one(other, event, chosen, container):
    dataset = prepare(X, container([event, other, other, event]), event=chosen)
    assert dataset.outcome.labels == (other, event)
    assert [type(label) for label in dataset.outcome.labels] == [type(other), type(event)]
    assert_array_equal(dataset.blocks[0].y, [1, 0, 0, 1])


def test_classes_start_with_the_reference():
    y = ["mid", "low", "top", "low"]
    assert prepare(X, y, multiclass=True).outcome.labels == ("low", "mid", "top")
    dataset = prepare(X, y, multiclass=True, reference="top")
    assert dataset.outcome.labels == ("top", "low", "mid")
    assert_array_equal(dataset.blocks[0].y, [2, 1, 0, 1])
    declared = pd.Categorical(y, ["unused", "top", "mid", "low"])
    assert prepare(X, declared, multiclass=True).outcome.labels == ("top", "mid", "low")


def test_trials_may_be_zero():
    dataset = prepare(X, [0, 2, 0, 0.1 * 3 * 10], trials=[1, 5, 0, 3], offset=X)
    (block,) = dataset.blocks
    assert_array_equal(block.y, [0, 2, 0, 3])
    assert_array_equal(block.trials, [1, 5, 0, 3])
    assert_array_equal(block.offset, X)
    assert (dataset.has_trials, dataset.has_offset, dataset.offset_column) == (True, True, None)


BINARY, CLASSES, ONES = [0, 1, 0, 1], ["a", "b", "c", "a"], [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([1, 2, 1, 2], {}, "event=1 or event=2"),
        (["yes", "maybe"] * 2, {}, "either could be the event"),
        (["yes", "no", "yse", "yes"], {}, r"'yes' \(2\), 'no' \(1\), 'yse' \(1\).*loss=.softmax"),
        (CLASSES, {"event": "a"}, "softmax"),
        (["case", "Case", "control", "case"], {"event": "case"}, "letter case"),
        (["case", "control"] * 2, {"event": "cas"}, "Did you mean 'case'"),
        (np.ones(4), {}, "one class only"),
        (BINARY, {"freq_weights": [1, 0, 1, 0]}, "one class only.* 1 has zero weight"),
        (CLASSES, {"multiclass": True, "freq_weights": [1, 1, 0, 1]}, "'c' has zero weight"),
        (BINARY, {"reference": 0}, "reference= needs"),
        (CLASSES, {"multiclass": True, "event": "a"}, "no event"),
        (CLASSES, {"multiclass": True, "reference": "z"}, "reference='z' is not a value"),
        (CLASSES, {"multiclass": True, "offset": X}, "no offset"),
        (CLASSES, {"multiclass": True, "trials": ONES}, "no trials"),
        (BINARY, {"trials": ONES, "event": 1}, "leave out event"),
        ([0.5, 0, 1, 1], {"trials": [2] * 4}, "row 0 has 0.5.*proportion"),
        ([0, 3, 1, 1], {"trials": [2] * 4}, "between 0 and trials, but row 1 has 3"),
        (BINARY, {"trials": [1, 1.5, 1, 1]}, "whole numbers"),
        ([2, 1, 0, 1], {"trials": [2, 1, 0, 1]}, "one class only"),
        (BINARY, {"freq_weights": ONES, "sampling_weights": ONES}, "not both"),
        (BINARY, {"sampling_weights": [1, 1, -2, 1]}, "negative, but row 2 has -2"),
        (BINARY, {"freq_weights": [0] * 4}, "all zero"),
        (BINARY, {"freq_weights": [1, np.nan, 1, 1]}, "freq_weights has a missing value"),
        (BINARY, {"offset": [1, np.inf, 1, 1]}, "offset is infinite"),
        (BINARY, {"offset": [1, 2]}, "lengths differ"),
        (BINARY, {"cluster": ONES}, "at least two clusters"),
        (BINARY, {"cluster": [1, 1, 2, 2], "freq_weights": [1, 1, 0, 0]}, "at least two"),
        (BINARY, {"cluster": ["a", None, "b", "b"]}, "cluster has a missing value"),
        (pd.Series(BINARY), {"offset": pd.Series(X, [3, 2, 1, 0])}, "index of offset"),
    ],
)
def test_bad_outcomes_and_options_name_their_cause(y, options, message):
    with pytest.raises(DataError, match=message):
        prepare(X, y, **options)


def test_a_measurement_is_not_an_outcome():
    values = np.linspace(0, 1, 500)
    with pytest.raises(DataError, match=r"500 different values.* and 490 more"):
        prepare(values, values)
    with pytest.raises(DataError, match="not a category"):
        prepare(values, values, multiclass=True)
