"""The examples of the README and the manual run, and their links lead somewhere."""

import re
from pathlib import Path

import matplotlib
import pytest

import jaxlogit as jl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.S | re.M)


def name(page):
    return page.name


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=name
)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        lines_before = "\n" * text.count("\n", 0, example.start(1))
        exec(compile(lines_before + example[1], str(page), "exec"), namespace)


def links(page):
    """The file and the anchor, which may be empty, of each link within the repository."""
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.S)
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose)
    return [(page.parent / file if file else page, anchor) for file, anchor in found]


def anchors(page):
    """The anchors that GitHub makes from a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_files(page):
    assert [file for file, _ in links(page) if not file.exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_to_headings(page):
    to_headings = [(file, anchor) for file, anchor in links(page) if anchor]
    assert [f"{file.name}#{a}" for file, a in to_headings if a not in anchors(file)] == []


def test_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in readme] == []


def test_api_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = [*jl.__all__, *jl.core.__all__, *jl.losses.__all__, *dir(jl.Fit), *dir(jl.Bootstrap)]
    assert [
        n for n in names if not n.startswith("_") and not re.search(rf"\b{n}\b", reference)
    ] == []
