"""The course runs, and its stored outputs are fit to read without running it."""

import itertools
import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

pytestmark = pytest.mark.notebooks


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def n_pictures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def printed_numbers(notebook):
    """Those with a decimal point, which the prose quotes. A message may be reworded freely."""
    text = "".join(
        o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs(notebook)
    )
    return [float(number) for number in re.findall(r"-?\d+\.\d+(?:e[-+]\d+)?", text)]


def test_the_contents_list_every_notebook():
    listed = re.findall(r"\((\w+\.ipynb)\)", (FOLDER / "README.md").read_text(encoding="utf-8"))
    assert listed
    assert listed == [path.name for path in NOTEBOOKS]


def test_each_notebook_leads_to_the_next():
    for path, following in itertools.pairwise(NOTEBOOKS):
        assert f"]({following.name})" in nbformat.read(path, as_version=4).cells[-1].source


@every_notebook
def test_every_exercise_has_an_answer_that_prints_something(path):
    cells = nbformat.read(path, as_version=4).cells
    exercises = "".join(cell.source.partition("## Try it")[2] for cell in cells)
    answered = [
        number
        for cell, following in itertools.pairwise(cells)
        for number in re.findall(r"^\*\*(\d)\.\*\*", cell.source, re.M)
        if following.get("outputs")
    ]
    assert answered and answered == re.findall(r"^(\d)\. ", exercises, re.M)


@every_notebook
def test_stored_outputs_are_complete_small_and_clean(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert not [
        o for o in outputs(notebook) if o.output_type == "error" or o.get("name") == "stderr"
    ]
    assert not any("execution" in cell.metadata for cell in notebook.cells)
    assert path.stat().st_size < 400_000


@every_notebook
def test_running_it_prints_what_is_stored(path):
    stored, fresh = (nbformat.read(path, as_version=4) for _ in range(2))
    # A backend chosen for other tests would keep the pictures out of the notebook.
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    client = NotebookClient(fresh, timeout=600, resources={"metadata": {"path": FOLDER}})
    client.execute(env=environment)
    assert n_pictures(fresh) == n_pictures(stored) > 0
    assert printed_numbers(fresh) == pytest.approx(printed_numbers(stored), rel=1e-4)
