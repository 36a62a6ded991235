import io
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_array_equal

from jaxlogit.data.prepare import prepare
from jaxlogit.errors import DataError
from jaxlogit.runtime.memory import require_memory
from jaxlogit.runtime.progress import progress


def fit(right, x, **options):
    rows = np.arange(len(x))
    frame = pd.DataFrame({"y": rows % 2, "x": x}, index=rows + 2)
    return prepare(f"y ~ {right}", frame, **options)


@pytest.mark.parametrize("right", ["x", "C(x)", "I(x == 'yes')"])
def test_spellings_of_yes_and_no_are_one_label(right):
    dataset = fit(right, ["Yes", "no", "yes ", "NO", "Yes", "Y", "no"])
    assert dataset.design.levels == {"x": ("no", "Yes")}
    assert_array_equal(dataset.blocks[0].X[:, 0], [1, 0, 1, 0, 1, 1, 0])
    assert_array_equal(dataset.design.matrix({"x": [" YES", "nO"]}), [[1], [0]])


def test_spellings_merge_among_other_labels_and_in_outcomes():
    levels = fit("x", ["yes", "YES", "yes", "no", "None"]).design.levels
    assert levels == {"x": ("None", "no", "yes")}
    dataset = prepare([1, 2, 3, 4], ["true", "False", "TRUE ", "true"])
    assert dataset.outcome.labels == ("False", "true")
    assert_array_equal(dataset.blocks[0].y, [1, 0, 1, 1])


@pytest.mark.parametrize("other", ["male", "Male "])
@pytest.mark.parametrize("right", ["x", "I(x == 'Male')"])
def test_labels_that_nearly_match_are_refused(other, right):
    with pytest.raises(DataError, match=rf"'Male' and '{other}'.*lower\(x\).*C\(x\)"):
        fit(right, ["Male", other, "Female"])


def test_near_matches_can_be_kept_apart_or_merged():
    genotypes = ["AA", "Aa", "aa", "AA"]
    assert fit("C(x)", genotypes).design.levels == {"x": ("AA", "Aa", "aa")}
    assert fit("x", pd.Categorical(genotypes)).design.levels == {"x": ("AA", "Aa", "aa")}
    merged = fit("lower(x)", ["Male", "male ", "Female"])
    assert merged.design.names == ("Intercept", "lower(x)[T.male]")
    assert_array_equal(merged.design.matrix({"x": ["MALE", "female"]}), [[1], [0]])


@pytest.mark.parametrize("numbers", [["1", "2.5", "-3e2"], [1, 2.5, -300]])
@pytest.mark.parametrize("stray", ["about 12", "#DIV/0!"])
def test_stray_text_never_makes_a_category(numbers, stray):
    cells = [*numbers, stray]
    for right in ("x", "np.log(x)"):
        with pytest.raises(DataError, match=f"'x' is mostly numbers.*'{stray}' in row 5"):
            fit(right, cells)
    with pytest.raises(DataError, match="mostly numbers"):
        prepare({"x": cells}, [0, 1, 0, 1])
    if stray.startswith("#"):
        with pytest.raises(DataError, match="error value"):
            fit("C(x)", cells)
        return
    assert len(fit("C(x)", cells).design.names) == 4


@pytest.mark.parametrize("cells", [["1", "2", "3"], ["1,5", "2,5", "3,0"]])
def test_numbers_stored_as_text_are_refused(cells):
    with pytest.raises(DataError, match="numbers stored as text"):
        fit("x", cells)
    assert len(fit("x", pd.Categorical(cells)).design.names) == 3


def test_an_identifier_is_refused_but_a_grouped_table_is_not():
    names = [f"site {i}" for i in range(40)]
    with pytest.raises(DataError, match=r"40 different values in 40 rows.*identifier"):
        fit("x", names)
    for option in ("trials", "freq_weights"):
        assert len(fit("x", names, **{option: [10] * 40}).design.names) == 40


def test_what_cannot_fit_in_memory_is_refused_before_it_is_built(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8e9))
    require_memory(7e9, "the Hessian", "Use fewer columns.")
    with pytest.raises(DataError, match=r"The Hessian would need 9.0 GB.* 8.0 GB.*fewer columns"):
        require_memory(9e9, "the Hessian", "Use fewer columns.")
    rows = np.arange(2000)
    table = {"y": rows % 2, "a": rows % 1000, "b": rows // 2, "c": rows % 100}
    with pytest.raises(DataError, match="99,999,999 columns"):
        prepare("y ~ C(a) * C(b) * C(c)", table)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    with progress(10, "Counting") as advance:
        advance(10)
    assert ("Counting" in screen.getvalue()) == terminal
