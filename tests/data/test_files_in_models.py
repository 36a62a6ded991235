"""What a file says reaches the model: no level merges, and no row is lost or added silently."""

import io
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from numpy.testing import assert_allclose

import jaxlogit as jl

BIRTHS = jl.datasets.birthwt()[["low", "age", "race"]]


def read(content, **options):
    content = content.encode() if isinstance(content, str) else content
    return jl.read_table(io.BytesIO(content), **options)


def table_of(levels, repeats=20):
    rows = (f"{level},{int(i <= k)}\n" for i in range(repeats) for k, level in enumerate(levels))
    return read("a,y\n" + "".join(rows))


def saved(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "levels",
    ["0 1 2 3+", "lowest 2 3 highest", "1 2 3a 3b", "- 1+ 2+", "None 1 2", "unknown 0 1"],
)
def test_well_filled_levels_are_a_category_and_match_in_a_file_to_predict(levels):
    levels = levels.split()
    fit = jl.fit("y ~ a", table_of(levels))
    assert (fit.n_dropped, len(fit.coef)) == (0, len(levels))
    for k, level in enumerate(levels):
        assert_allclose(fit.predict_proba(read(f"id,a\n7,{level}\n")), (k + 1) / 20)


def test_a_rare_word_among_numbers_is_named():
    with pytest.raises(jl.DataError, match="'lost' in row 8"):
        jl.fit("y ~ a", read("a,y\n" + "1,0\n2,1\n3,0\n" * 2 + "lost,1\n" + "1,1\n2,0\n" * 20))


def test_the_warning_names_the_mark():
    with pytest.warns(jl.DataWarning, match=r"'a' \(20, marked 'NA'\)"):
        jl.fit("y ~ a", table_of(["EU", "NA", "AS"]))


@pytest.mark.parametrize("codes", ["250.1 250.10 250.2", "7 07 8", "1e2 100 3"])
def test_cells_that_differ_are_two_codes_but_one_number(codes):
    table = table_of(codes.split())
    fit = jl.fit("y ~ C(a)", table)
    assert_allclose(fit.predict_proba(read(f"id,a\n1,{codes.split()[1]}\n")), 2 / 20)
    assert "3 clusters" in str(jl.fit("y ~ 1", table, cluster="a").summary())
    assert_allclose(jl.fit("y ~ a", table).predict_proba()[:3], [0.075, 0.075, 0.15])


@pytest.mark.parametrize("kind", [int, Decimal])
def test_long_identifiers_beside_a_gap_stay_apart(kind):
    ids = [None] + [kind(10**18 + i // 3) for i in range(1, 189)]
    table = pa.table({"id": ids, "low": BIRTHS.low})
    text = "id,low\n" + "".join(f"{i or ''},{y}\n" for i, y in zip(ids, BIRTHS.low, strict=True))
    for data in (table, read(text), read(saved(lambda file: pq.write_table(table, file)))):
        with pytest.warns(jl.DataWarning, match="Dropped 1"):
            assert "63 clusters" in str(jl.fit("low ~ 1", data, cluster="id").summary())


def test_faults_in_unused_columns_stop_nothing():
    untidy = BIRTHS.assign(a="x", b="y").rename(columns={"a": "note", "b": "note"})
    untidy.iloc[5, -1] = "long " * 400_000
    table = read(untidy.to_csv(index=False))
    assert_allclose(jl.fit("low ~ age", table).coef, jl.fit("low ~ age", BIRTHS).coef)
    with pytest.raises(jl.DataError, match="More than one column is named 'note'"):
        jl.fit("low ~ note", table)


def test_stata_with_a_shared_label_and_a_trailing_line_end():
    frame, labels = pd.DataFrame({"g": [1, 2, 3]}), {"g": {1: "other", 2: "other", 3: "a"}}
    content = saved(lambda file: frame.to_stata(file, version=114, value_labels=labels))
    assert read(content + b"\r\n")["g"].tolist() == ["other (1)", "other (2)", "a"]


def test_row_names_and_a_saved_index_are_no_predictors():
    rows = BIRTHS[["low", "age"]].sample(frac=1, random_state=0)
    from_r = '"low" "age"\n' + "".join(f'"{i}" {y} {x}\n' for i, y, x in rows.itertuples())
    named = rows.rename_axis("id").to_parquet
    for content in (rows.to_csv(), from_r, *map(saved, (rows.to_parquet, named, rows.to_stata))):
        assert_allclose(jl.fit("low ~ .", read(content)).coef, jl.fit("low ~ age", rows).coef)


def test_a_parquet_folder_loses_no_file_or_partition(tmp_path):
    for k, (race, rows) in enumerate(BIRTHS.groupby("race")):
        (folder := tmp_path / ("elsewhere" if k == 0 else f"all/race={race}")).mkdir(parents=True)
        rows.drop(columns="race").to_parquet(folder / ["a.parquet", "b.parq", "000"][k])
    (tmp_path / "all/race=black").symlink_to(tmp_path / "elsewhere")
    for source in ("all", "all/*/*"):
        fit = jl.fit("low ~ .", jl.ParquetFiles(tmp_path / source))
        assert_allclose(fit.coef, jl.fit("low ~ .", BIRTHS).coef)


def test_merged_cells_are_filled_and_unsaved_formulas_named():
    book = openpyxl.Workbook()
    page = book.worksheets[0]
    page.append(["site", "y", "twice"])
    for i, site in enumerate(["a", None, None, "b", None, None]):
        page.append([site, i % 2, f"=B{i + 2}*2"])
    page.merge_cells("A2:A4")
    page.merge_cells("A5:A7")
    table = read(saved(book.save))
    assert_allclose(jl.fit("y ~ site", table).predict_proba(), np.repeat([1 / 3, 2 / 3], 3))
    with pytest.raises(jl.DataError, match="open the workbook in Excel"):
        jl.fit("y ~ twice", table)


def test_spss_and_sas(tmp_path):
    coded = BIRTHS.assign(race=BIRTHS.race.map({"black": 1, "other": 2, "white": 3}))
    labels = {"race": {1: "black", 2: "other", 3: "white"}}
    pyreadstat.write_sav(coded, tmp_path / "a.sav", variable_value_labels=labels)
    pyreadstat.write_xport(BIRTHS, tmp_path / "a.xpt")
    for name in ("a.sav", "a.xpt"):
        fit = jl.fit("low ~ .", jl.read_table(tmp_path / name))
        pd.testing.assert_series_equal(fit.coef, jl.fit("low ~ .", BIRTHS).coef)


ANSWERS = "".join(f"{['Yes', 'No', 'No'][i % 3]},{['East', 'West'][i % 2]}\n" for i in range(30))


@pytest.mark.parametrize(
    ("content", "formula", "cause"),
    [
        ("Q1,Q2\nDid you vote?,Your region\n" + ANSWERS, "Q1 ~ Q2", "second header"),
        ("Survey of voters, wave one\nQ1,Q2\n" + ANSWERS, "Q1 ~ Q2", "title"),
        ("Births, Springfield, wave one\n" + BIRTHS.to_csv(index=False), "low ~ age", "title"),
        ("Q1,Q2\nYes,West.\n" + ANSWERS, "Q1 ~ Q2", "'West.'.*'West'"),
        ("Q1,Q2\nYes,Wset\n" + ANSWERS, "Q1 ~ Q2", "'Wset'.*mistyped 'West'"),
    ],
    ids=range(5),
)
def test_a_fault_in_the_table_is_named_as_the_cause(content, formula, cause):
    with pytest.raises((jl.DataError, jl.SeparationError), match=cause):
        jl.fit(formula, read(content))


def test_codes_stay_apart_in_a_column_that_was_renamed():
    table = table_of(["250.1", "250.10", "401.9"]).rename(columns=str.upper)
    assert len(jl.fit("Y ~ C(A)", table).coef) == len(jl.fit("Y ~ C(A)", table[::-1]).coef) == 3


def test_only_a_first_column_without_a_name_is_row_names():
    assert len(jl.fit("low ~ .", BIRTHS.rename(columns={"age": ""})).coef) == 4
    assert len(jl.fit("low ~ .", BIRTHS.reset_index(names="")).coef) == 4


@pytest.mark.parametrize("text", ["a   b\n--- ---\n1   2\n", "| a | b |\n|---|--:|\n| 1 | 2 |\n"])
def test_a_rule_under_the_header_is_no_row(text):
    assert read(text).to_dict("list") == {"a": [1], "b": [2]}


def test_subtotals_whose_only_label_is_a_gap_among_numbers_are_refused():
    with pytest.raises(jl.DataError, match=r"Row 4 .* totals"):
        read("dose,run,k,n\n1,1,1,10\n1,2,2,12\n1,,3,22\n5,1,4,9\n5,2,3,8\n5,,7,17\n")


def test_unquoted_row_names_are_told_from_a_comma_in_every_row():
    assert read("a,b\n1,no,0.5\n2,yes,1.5\n")["b"].tolist() == [0.5, 1.5]
    for cell in ("0,5", "1,234.5", "Lee, Ann"):
        with pytest.raises(jl.DataError, match="has 3 cells"):
            read(f"a,b\n1,{cell}\n2,{cell}\n")
