"""A pickle and a JSON model of every kind still give the answers that they gave when written."""

import json
import lzma
import pickle
import re
from pathlib import Path

import likelihoods
import numpy as np
import pytest
import support
from numpy.testing import assert_allclose, assert_array_equal
from stored.questions import KEPT, READ, SOLVED, labels, lay_out, new_rows, numbers

import jaxlogit as jl

pytestmark = pytest.mark.filterwarnings("ignore::jaxlogit.DataWarning")


def unpacked(name):
    return lzma.decompress((Path(__file__).parent / name).read_bytes())


STORED = pickle.loads(unpacked("format_2_every_kind.pickle.xz"))
ENTRIES = STORED["entries"]
MODELS = json.loads(unpacked("model_1_every_kind.json.xz"))
# Ratios of 1.000 [1.000, 1.000] have gained digits, and the powers of a column have lost theirs.
for entry in (
    each[name] for each in (ENTRIES, MODELS) for name in ("timestamps", "powers of a year")
):
    entry["printed"] = re.sub(r"(?m)^((?:stamp|year) .*?)\S+ +\[.*\]$", r"\1", entry["printed"])
FUNCTIONS = vars(likelihoods) | {"cauchit": support.cauchit, "focal": jl.losses.focal(2)}
# Opening these is mostly compiling their losses.
SLOW = re.compile(
    "probit|cloglog|custom|focal|smoothing|parameter|loss of|beta|numeric|density|within|mixed|"
    "conditional|ordinal|risk ratios|firth|estimator|profiled counts|bootstrap: (fixed|lasso)",
    re.IGNORECASE,
)


@pytest.fixture(autouse=True)
def beside_the_parquet_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out(STORED["parquet"])


def figures(text):
    return set(re.findall(r"-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?", text))


def assert_reads_as_before(result, questions, entry, new):
    for question, expected in entry["read"].items():
        answer = questions[question](result, new)
        if question == "wald tests":  # counts have gained a line for each redundant term
            answer = answer[(answer["df"] > 0) | answer.index.isin(expected["labels"][0])]
        assert labels(answer) == expected["labels"], question
        assert_allclose(numbers(answer), expected["numbers"], 1e-9, 1e-14, err_msg=question)
    assert figures(entry["printed"]) <= figures(str(result))


def standard_errors(name, question):
    """For answers that are held to a thousandth of one: refits, and those from quadrature."""
    entry = ENTRIES[name]
    expected = entry["solved"][question]
    finite, names = np.ma.masked_invalid(expected["numbers"]), expected["labels"]
    if question == "refits":
        own = entry["read"].get("se")
        if own is not None and own["numbers"].ndim == 1:
            return np.nan_to_num(own["numbers"])
        return np.sqrt(finite.var(axis=0).mean())  # the refits are too few to give each its own
    if "mixed" not in name:
        return None
    if question == "lr tests":
        return 1.0  # no χ² has a smaller deviation
    if names[1:] and "lower" in names[1]:
        lower, upper = (finite[:, [names[1].index(side)]] for side in ("lower", "upper"))
        return ((upper - lower) / 4).filled(0)
    return None


def assert_solves_as_before(result, name):
    entry = ENTRIES[name]
    for question, expected in entry["solved"].items():
        answer = SOLVED[entry["kind"]][question](result, new_rows(entry))
        assert labels(answer) == expected["labels"], question
        found, values = numbers(answer), expected["numbers"]
        errors = standard_errors(name, question)
        if errors is None:
            assert_allclose(found, values, 1e-6, 1e-9, err_msg=question)
        else:
            is_close = np.isclose(found, values, 1e-6, 1e-3 * errors + 1e-9, equal_nan=True)
            assert_array_equal(found[~is_close], values[~is_close], question)


def check_pickle(name):
    entry = ENTRIES[name]
    opened = pickle.loads(entry["pickle"])
    for result in (opened, pickle.loads(pickle.dumps(opened))):
        assert entry["kind"] in (type(result).__name__, "option")
        assert_reads_as_before(result, READ.get(entry["kind"]), entry, new_rows(entry))
        assert_solves_as_before(result, name)


def check_model(name):
    model, new = MODELS[name], new_rows(ENTRIES[name])
    functions = {key: FUNCTIONS[each] for key, each in model["functions"].items()}
    Path("old.json").write_text(model["file"], "utf-8")
    opened = jl.load("old.json", **functions)
    opened.save("new.json", groups="random effects" in model["read"])
    for fit in (opened, jl.load("new.json", **functions)):
        assert_reads_as_before(fit, READ["Fit"] | KEPT, model, new)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow if SLOW.search(name) else ()) for name in ENTRIES],
)
def test_it_opens_whole_and_can_be_stored_again(name, resamples_of_version_0_2):
    if name in ("summary", "table", "risks", "influence", "derivatives"):
        support.skip_before_pandas_3()
    check_pickle(name)
    if name in MODELS:  # in the same test, while its loss is still compiled
        check_model(name)
