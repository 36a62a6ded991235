"""Files as people save them give the clean table, or a message that names the cause."""

import datetime
import gzip
import io
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from jaxlogit import DataError, read_table

CLEAN = "y,dose,city\n1,0.5,Zürich\n0,12.25,São Paulo\n1,-3.0,None\n"
EXPECTED = {"y": [1, 0, 1], "dose": [0.5, 12.25, -3.0], "city": ["Zürich", "São Paulo", "None"]}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
DATASETS = Path(__file__).parents[2] / "jaxlogit" / "datasets"


def read(content, **options):
    content = content.encode() if isinstance(content, str) else content
    return read_table(io.BytesIO(content), **options)


def cells(column):
    return [None if pd.isna(value) else value for value in column]


def read_column(values, **options):
    return cells(read("k;x\n" + "".join(f"a;{value}\n" for value in values), **options)["x"])


def workbook(**sheets):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        page = book.create_sheet(title)
        for row in rows:
            page.append(row)
    book.save(buffer)
    return buffer.getvalue()


SAVED_FORMS = {
    "clean": CLEAN,
    "semicolons": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "code page": GERMAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "full-width digits": CLEAN.replace("12.25", "１２．２５"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n  \n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "title": "Trial 7\n" + CLEAN,
    "title with a comma": "Trial 7, final\n" + CLEAN,
    "padded title": "Trial 7;;\nExported;2024\n\n" + GERMAN,
    "comment": "# Trial 7, final, checked\n" + CLEAN,
    "footnote": CLEAN + "\nSource: registry\n",
    "sep line": "sep=;\r\n" + GERMAN,
    "spaces": CLEAN.replace(",", " , ").replace("Zürich", '"Zürich" '),
    "aligned": " y   dose  city\n 1   0.50  Zürich\n 0  12.25  São Paulo\n 1  -3.00  None\n",
    "quoted with spaces": 'y dose city\n1 0.5 "Zürich"\n0 12.25 "São Paulo"\n1 -3 "None"\n',
    "joined files": CLEAN.replace("0,12", "y,dose,city\n0,12"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_forms_give_the_clean_table(form):
    table = read(SAVED_FORMS[form])
    assert table.to_dict("list") == EXPECTED
    assert list(table.dtypes[:2]) == [np.int64, np.float64]


@pytest.mark.parametrize("path", sorted(DATASETS.glob("*.csv")), ids=lambda path: path.stem)
def test_clean_files_match_pandas(path):
    pd.testing.assert_frame_equal(read_table(path).reset_index(drop=True), pd.read_csv(path))


def test_index_is_the_line_in_the_file():
    assert list(read('sep=,\nTitle\n\ny,note\n1,"two\nlines"\n\n0,b\n').index) == [5, 8]


def test_symbols_in_utf8_are_not_taken_for_a_code_page():
    assert read_column(["≥65", "<65", "≥65", "€"]) == ["≥65", "<65", "≥65", "€"]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["1", "NA", "", "n/a", ".", "-", "#N/A", "None", "2"], [1, *[None] * 7, 2]),
        (["None", "Mild", "NA", ".", "-", "unknown"], ["None", "Mild", None, None, "-", "unknown"]),
        (["+", "-", "NA"], ["+", "-", None]),
        (["NA", ""], [None, None]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "0.5"], [1234, 0.5]),
        (["1.234", "1.234.567"], [1234, 1234567]),
        (["1.234,5", "1 234,5", "1'234", "−2", "+1e3"], [1234.5, 1234.5, 1234, -2, 1000]),
        (["1.5", "2,5"], [1.5, 2.5]),
        (["12,5 %", "7%"], [12.5, 7]),
        (["$1,200.50", "-$3"], [1200.5, -3]),
        (["01", "02", "10"], [1, 2, 10]),
        (["0x1F", "0x20"], ["0x1F", "0x20"]),
        (["007", "7"], ["007", "7"]),
        (["9007199254740993", "9007199254740992"], ["9007199254740993", "9007199254740992"]),
        (["1,5", "about 12", "2,25", "#DIV/0!"], ["1,5", "about 12", "2,25", "#DIV/0!"]),
        (["1,234", "2,345", "lost"], ["1,234", "2,345", "lost"]),
        (["=1+1", "__import__('os')"], ["=1+1", "__import__('os')"]),
        (["'t Zand", "'s Gravenhage", "O'Neil"], ["'t Zand", "'s Gravenhage", "O'Neil"]),
    ],
)
def test_cells(written, expected):
    assert read_column(written) == expected


def test_other_columns_or_a_comma_separator_settle_the_decimal_mark():
    assert cells(read("a;b\n1.234;0,5\n")["a"]) == [1234]
    assert cells(read("a,b\n1.234,5\n")["a"]) == [1.234]


def test_options_settle_ambiguity():
    assert read_column(["1,234"], decimal=",") == [1.234]
    assert read_column(["1,234"], decimal=".") == [1234]
    assert read_column(["NA", "EU", "-999"], missing=["-999"]) == ["NA", "EU", None]
    assert read("a  b \n 1 2\n", separator="space").to_dict("list") == {"a": [1], "b": [2]}
    assert cells(read("a,b\n1,Łódź\n".encode("cp1250"), encoding="cp1250")["b"]) == ["Łódź"]


@pytest.mark.parametrize(
    ("content", "names", "n_rows"),
    [
        (",y,x\n0,1,a\n1,0,b\n", ["column_1", "y", "x"], 2),
        ("site,2019,2020\na,5,7\nb,6,1\n", ["site", "2019", "2020"], 2),
        ("Exported,today\n\ny,x\n1,2\n0,3\n", ["y", "x"], 2),
        ("y,x\n\nyes,a\nno,b\n", ["y", "x"], 2),
        ("y,x\nkg,cm\n1,2\n0,3\n", ["y", "x"], 3),
        ("y\n1\n0\n", ["y"], 2),
        ("y,a,b,c,d\n1,2,,,\n0,3,,,\n", ["y", "a", "b", "c", "d"], 2),
        ("hip,age\npartial,60\npartial,71\ntotal,66\n", ["hip", "age"], 3),
        ("y,x\n1,1\n1,2\n1,1\n3,4\n", ["y", "x"], 4),
    ],
)
def test_layouts(content, names, n_rows):
    table = read(content)
    assert (list(table.columns), len(table)) == (names, n_rows)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a;b\n1;1,234\n", {}, r"'b', row 2: '1,234' could be 1234.*--decimal"),
        ("a\tb\n1\t2\n1\t1.234\n", {}, r"'b', row 3: '1.234' could be 1234"),
        ("a;b\n1;0.5\n", {"decimal": ","}, r"'b', row 2: '0.5' is not a number"),
        ("y,x\n1,2\n0,3\nTotal,5\n", {}, "Row 4 .* totals"),
        ("k,y,x\na,1,2\nb,0,3\nMean,,2.5\n\nSource: us\n", {}, "Row 4 .* totals"),
        ("k,y,x\na,1,2\nb,1,3\nc,1,4\n,3,9\n", {}, "Row 5 .* totals"),
        ("a,b\n1,2\n3,4,5\n6,7\n", {}, "Row 3 .* 3 cells.* has 2"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", {}, "Row 3 .* 2 cells.* has 3"),
        ('a,b\n1,x\n2,"y\n3,z\n', {}, "Row 3 .* quote"),
        ("1,20,x\n0,31,y\n1,25,x\n", {}, "Row 1 .* where the column names should be"),
        ("a:b\n1:2\n3:4\n", {}, "--separator"),
        ("", {}, "empty"),
        (",,\n,,\n", {}, "empty"),
        ("a,b\n", {}, "no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", {}, "not a CSV"),
        ('[{"a": 1, "b": 2}]', {}, "JSON"),
        (gzip.compress(b"a,b\n1,2\n", mtime=0), {}, "compressed"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0", {}, r"damaged.*\.xlsx"),
        (b"PK\x03\x04\0\0", {}, "damaged"),
        (b"PAR1\0\0", {}, "as a Parquet file"),
        (CLEAN, {"sheet": "a"}, "sheet option does not apply"),
        (CLEAN, {"decimal": ";"}, "decimal option must be"),
        (CLEAN, {"separator": "::"}, "one character"),
        (CLEAN, {"encoding": "elvish"}, "Unknown encoding"),
        (CLEAN, {"encoding": "ascii"}, "as ascii"),
    ],
)
def test_refusals_name_the_cause(content, options, message):
    with pytest.raises(DataError, match=message):
        read(content, **options)


def test_sources(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode("utf-16"))))
    assert read_table("-").to_dict("list") == EXPECTED
    for source, message in [
        (tmp_path / "absent.csv", "no file"),
        (tmp_path, "Cannot open"),
        ("https://example.invalid/a.csv", "Only local files"),
        (io.StringIO(CLEAN), "binary mode"),
    ]:
        with pytest.raises(DataError, match=message):
            read_table(source)


def test_excel_sheet_with_a_title_and_notes():
    header = [None, "x", "typed", "ok", "day"]
    first = [None, 1.234, "0,5", True, datetime.datetime(2024, 5, 1)]
    rows = [["Trial 7"], [], header, first, [], [None, 2.345, 1.125, False, "NA"]]
    table = read(workbook(notes=[["Read me first"]], data=rows))
    assert list(table.index) == [4, 6]
    assert {name: cells(column) for name, column in table.items()} == {
        "x": [1.234, 2.345],
        "typed": [0.5, 1.125],
        "ok": ["TRUE", "FALSE"],
        "day": ["2024-05-01", None],
    }


def test_stored_numbers_do_not_settle_text_in_a_sheet():
    content = workbook(data=[["x"], [0.5], ["1,234"]])
    with pytest.raises(DataError, match="could be 1234"):
        read(content)
    assert cells(read(content, decimal=",")["x"]) == [0.5, 1.234]


def test_excel_sheet_choice():
    content = workbook(men=[["x"], [1]], women=[["x"], [2]])
    assert cells(read(content, sheet="Women")["x"]) == cells(read(content, sheet=3)["x"]) == [2]
    for options, message in [
        ({}, "'men', 'women'.*--sheet"),
        ({"sheet": "all"}, "no sheet 'all'.*'women'"),
        ({"sheet": 1}, "empty"),
        ({"separator": ";"}, "does not apply to Excel"),
    ]:
        with pytest.raises(DataError, match=message):
            read(content, **options)


@pytest.mark.parametrize(
    ("writer", "options"),
    [("to_parquet", {}), ("to_stata", {"version": 114}), ("to_stata", {"version": 118})],
)
def test_typed_formats_keep_their_types(writer, options):
    grade = pd.Categorical(["low", "high"], categories=["low", "high"])
    frame = pd.DataFrame({"id": ["007", "8"], "x": [1.234, 2.0], "g": grade, "t": [" a", ""]})
    buffer = io.BytesIO()
    getattr(frame.set_index("id"), writer)(buffer, **options)
    table = read(buffer.getvalue())
    assert list(table.index) == [1, 2]
    assert [cells(table[n]) for n in ["id", "x", "t"]] == [["007", "8"], [1.234, 2], ["a", None]]
    assert list(table["g"].cat.categories) == ["low", "high"]
    with pytest.raises(DataError, match="decimal option does not apply"):
        read(buffer.getvalue(), decimal=",")


@pytest.mark.parametrize("missing", [-99, -99.0, "-99", [-99], ["-99,0"], np.array([-99, 7])])
def test_numeric_marks_match_by_value(missing):
    written = ["1,5", "-99", "-99.0", "-99,0", "−99", "-99,000", "-9,9e1", "99"]
    assert read_column(written, missing=missing) == [1.5, *[None] * 6, 99]
    assert read_column(["a", "-99.0", "b"], missing=missing) == ["a", None, "b"]
    assert read_column(["5%", "-99.0", "-99%"], missing=missing) == [5, None, None]
    assert cells(read(workbook(a=[["x"], [-99.0], [0.5]]), missing=missing)["x"]) == [None, 0.5]


def test_marks_do_not_match_other_numbers():
    assert read_column(["999.000", "0,5", "999"], missing=999) == [999000, 0.5, None]
    assert read_column(["0", "00", "1"], missing="00") == [0, None, 1]
    assert read_column(["9.0", "9"], missing=9) == [None, None]
    with pytest.raises(DataError, match="text or numbers"):
        read(CLEAN, missing=[None])


def saved(frame, writer, **options):
    buffer = io.BytesIO()
    getattr(frame, writer)(buffer, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("writer", ["to_parquet", "to_stata"])
def test_marks_in_typed_formats(writer):
    columns = {"n": [1, -99], "x": np.float32([2, 99.9]), "t": ["a", "-99.0"]}
    frame = pd.DataFrame(columns | {"g": pd.Categorical(["b", "Refused"])})
    table = read(saved(frame, writer), missing=["-99", 99.9, "Refused"])
    assert [cells(table[name]) for name in frame] == [[v, None] for v in (1, 2, "a", "b")]
    assert list(table["g"].cat.categories) == ["b"]


@pytest.mark.parametrize("dtype", [int, float])
def test_partly_labelled_stata_column_is_not_a_factor(dtype):
    frame = pd.DataFrame({"age": [41, 99, 35], "kids": [0, 1, 2], "sex": [1, 99, 2]}, dtype=dtype)
    refused = {99: "Refused"}
    labels = {"age": refused, "kids": refused, "sex": {1: "m", 2: "f"} | refused}
    content = saved(frame, "to_stata", value_labels=labels)
    table = read(content)
    assert table["age"].dtype == object and cells(table["age"]) == ["41", "Refused", "35"]
    assert table["kids"].dtype.kind in "if"
    for missing in (["99"], 99, ["Refused"]):
        table = read(content, missing=missing)
        assert table["age"].dtype == float and cells(table["age"]) == [41, None, 35]
        assert list(table["sex"].cat.categories) == ["m", "f"]


GROUPS = "grp,cases,n\nA,10,100\nB,20,100\nC,30,100\nD,25,100\n"


@pytest.mark.parametrize(
    "content",
    [
        *(f"{GROUPS}{label},85,390\n" for label in ["All", "Overall", "All groups", "Combined"]),
        GROUPS + "Springfield,85,400\n",
        GROUPS.replace("A,", "All,85,400\nA,"),
        GROUPS.replace("C,", "Subtotal,30,200\nC,"),
        GROUPS.replace("C,", ",30,200\nC,") + ",55,200\n",
        "grp,cases,n\nA,10,100\nB,20,100\nAll,30,200\n",
        "grp,cases,n\nA,12,100\nB,20,90\nSpringfield,32,190\n",
    ],
)
def test_totals_under_other_labels(content):
    with pytest.raises(DataError, match=r"totals.*If it is a real observation"):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        GROUPS + "Combined,40,100\n",
        GROUPS + "E,85,100\n",
        GROUPS.replace("D,", "Springfield,85,400\nD,"),
        "id,y,x\na,1,0\nb,0,1\nc,0,0\nAll,1,1\n",
        "id,y,x\na,1,1\nb,1,0\nc,1,1\nd,0,1\ne,3,3\n",
        "grp,dose,n\nA,10,100\nB,20,200\nC,30,300\n",
    ],
)
def test_rows_that_only_resemble_totals(content):
    assert len(read(content)) == content.count("\n") - 1


@pytest.mark.parametrize(
    ("number_format", "expected"),
    [
        ("0%", [20, 7, 100, 12.345]),
        ("0.0%;[Red]-0.0%", [20, 7, 100, 12.345]),
        ('0.0"%"', [0.2, 0.07, 1, 0.12345]),
        (r"0.0\%", [0.2, 0.07, 1, 0.12345]),
    ],
)
def test_percentages_in_a_sheet_read_as_shown(number_format, expected):
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    page = book.worksheets[0]
    for row, value in enumerate(["x", 0.2, 0.07, None, 1, 0.12345], 1):
        page.cell(row, 1, value).number_format = number_format
    book.save(buffer)
    assert cells(read(buffer.getvalue())["x"]) == expected


def test_not_applicable_in_any_letter_case():
    assert read_column(["1", "N/a", "n/A", "#n/a", "N.a."]) == [1, *[None] * 4]
    assert read_column(["Na", "K", "N/a"]) == ["Na", "K", None]


def test_single_quotes_between_spaces(tmp_path):
    (path := tmp_path / "towns.txt").write_text("y town x\n1 'New York' 2\n0 'San Jose' 3\n")
    table = read_table(path, separator="space")
    assert table.to_dict("list") == {"y": [1, 0], "town": ["New York", "San Jose"], "x": [2, 3]}
    assert read_table(path).equals(table)


def test_a_long_file_is_read_in_order_with_or_without_odd_rows():
    rows = pd.DataFrame({"id": np.arange(400_000), "x": np.arange(400_000) % 977 / 8})
    clean = rows.to_csv(index=False).encode()
    assert len(clean) > 5e6  # long enough for threads, which cannot number odd rows
    for content, first_line in ((clean, 2), (b"Trial 7\n" + clean + b"\nSource: none\n", 3)):
        table = read_table(io.BytesIO(content))
        np.testing.assert_array_equal(table, rows)
        assert table.index[[0, -1]].tolist() == [first_line, first_line + 399_999]
