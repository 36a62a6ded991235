import csv
import io
from html.parser import HTMLParser

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from jaxlogit.reports.report import Report, number

LABELS = [
    "<script>alert(1)</script>",
    "a|b",
    "**bold** _it_ `code`",
    "[link](x) ![image](y)",
    "&amp; $5 and $6",
    "back\\|slash\\",
    "≥65",
]


def report_of(label):
    table = pd.DataFrame({"x": [-0.123456789012]}, pd.Index([label], name="term"))
    return Report(table, (f"About {label}",), (("term", "x"), (label, "-0.1")), (f"On {label}",))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.cells, self.in_cell = set(), [], False
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag == "td":
            self.cells.append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell &= tag != "td"

    def handle_data(self, data):
        if self.in_cell:
            self.cells[-1] += data


@pytest.mark.parametrize("label", LABELS)
def test_labels_survive_html_and_markdown_as_text(label):
    report = report_of(label)
    for html in (report.to_html(), MarkdownIt().enable("table").render(report.to_markdown())):
        page = Page(html)
        assert page.cells == [label, "-0.1"]
        assert page.tags <= {"div", "p", "span", "table", "thead", "tbody", "tr", "th", "td"}


@pytest.mark.parametrize(
    ("label", "escaped"),
    [
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("5% & $1_a#", r"5\% \& \$1\_a\#"),
        ("[a]--b", "{[}a{]}-{}-b"),
    ],
)
def test_latex_escapes(label, escaped):
    assert f"\n{escaped} & -0.1 \\\\\n" in report_of(label).to_latex()


@pytest.mark.parametrize(
    ("label", "written"),
    [
        ("=1+1", "'=1+1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ("-x", "'-x"),
        ("-007", "-007"),
        ("-2+3", "'-2+3"),
        ("10\xa0mg", "10\xa0mg"),
        ("\xa0=1", "'\xa0=1"),
        ("a;=1+1", "a;'=1+1"),
        ("\t=1", "\\t=1"),
        ('a, "b" = c', 'a, "b" = c'),
    ],
)
def test_csv_holds_no_formula_and_every_digit(label, written):
    rows = list(csv.reader(io.StringIO(report_of(label).to_csv())))
    assert rows == [["term", "x"], [written, "-0.123456789012"]]


def test_control_characters_are_spelled_out_in_every_format():
    report = report_of("a\x1b[2J\nb\u202e")
    assert r"a\x1b[2J\nb\u202e" in str(report)
    for text in (report.to_html(), report.to_markdown(), report.to_latex(), report.to_csv()):
        assert not {"\x1b", "\u202e"} & set(text)


def test_wide_letters_keep_the_columns_aligned():
    report = Report(pd.DataFrame(), (), (("term", "x"), ("年齢", "1"), ("e\u0301", "2")))
    assert str(report).splitlines()[2:] == ["年齢  1", "e\u0301     2"]


def test_small_numbers_never_look_like_zero():
    assert [number(x, 2) for x in (0.004, -1e-9, 0.5)] == ["0.004", "-1.00e-09", "0.50"]
