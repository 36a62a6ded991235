"""What a file says reaches the model: no level merges, and no row is lost or added silently."""

import io
import pickle
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
from numpy.testing import assert_allclose

import jaxlogit as jl
from jaxlogit.data.known_groups import group_positions
from jaxlogit.data.prepare import prepare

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
    new = f"id,a\n1,{codes.split()[1]}\n"
    assert_allclose(fit.predict_proba(read(new, text="a")), 2 / 20)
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


def test_a_long_file_of_unlabelled_subtotals_is_refused():
    runs = (f"a,{i},{i % 7}\nb,3,5\n,{i + 3},{i % 7 + 5}\n" for i in range(1, 700))
    with pytest.raises(jl.DataError, match=r"Row 4 .* totals"):
        read("arm,k,n\n" + "".join(runs))


def test_subtotals_whose_only_label_is_a_gap_among_numbers_are_refused():
    with pytest.raises(jl.DataError, match=r"Row 4 .* totals"):
        read("dose,run,k,n\n1,1,1,10\n1,2,2,12\n1,,3,22\n5,1,4,9\n5,2,3,8\n5,,7,17\n")


def test_unquoted_row_names_are_told_from_a_comma_in_every_row():
    assert read("a,b\n1,no,0.5\n2,yes,1.5\n")["b"].tolist() == [0.5, 1.5]
    for cell in ("0,5", "1,234.5", "Lee, Ann"):
        with pytest.raises(jl.DataError, match="has 3 cells"):
            read(f"a,b\n1,{cell}\n2,{cell}\n")


def with_strays(numbers, stray, count, n_rows=2000):
    cells = [*np.resize(numbers, n_rows), *[stray] * count]
    return read("a,y\n" + "".join(f"{cell},{i % 7 % 2}\n" for i, cell in enumerate(cells)))


@pytest.mark.parametrize("mark, count", [("-", 6), ("unknown", 150)])
def test_doubtful_marks_among_few_distinct_measurements_are_gaps(mark, count):
    with pytest.warns(jl.DataWarning, match=mark):
        fit = jl.fit("y ~ a", with_strays(np.arange(30, 50) / 10, mark, count))
    assert (len(fit.coef), fit.n_dropped) == (2, count)


@pytest.mark.parametrize("numbers, count", [(range(18, 36), 20), (range(5), 6)])
def test_a_word_is_rare_for_the_size_of_its_table(numbers, count):
    with pytest.raises(jl.DataError, match=r"n\.d\."):
        jl.fit("y ~ a", with_strays(numbers, "n.d.", count))


def test_a_saved_index_is_no_predictor_after_a_merge():
    table = read(BIRTHS[["low", "age"]].to_csv()).merge(pd.DataFrame({"low": [0, 1]}))
    assert jl.fit("low ~ .", table).coef.index.tolist() == ["Intercept", "age"]


@pytest.mark.parametrize(
    "text",
    [
        "race,sex,k,n\na,M,3,10\na,F,4,12\nb,M,5,20\nb,F,6,22\na,ALL,7,22\nb,ALL,11,42\n",
        "state,k,n\nUnited States,16,75\nIowa,3,20\nOhio,5,25\nUtah,8,30\n",
        "a,b,c,d,e,f,k\n" + "".join(f"x,x,x,x,x,{r}\n" for r in ("p,1", "q,4", "Total,5", "r,2")),
    ],
)
def test_totals_away_from_their_rows_are_refused(text):
    with pytest.raises(jl.DataError, match="totals"):
        read(text)


@pytest.mark.parametrize(
    "rows",
    [
        [f"{level},{i % 2}" for i in range(20) for level in (1, 2, "Average", 4, 5)],
        [f"{'total hip replacement' * (i == 3)},{11 * i + 5}" for i in range(9)],
        [f"Total,\nPartial,{i}" for i in range(9)],
    ],
)
def test_words_for_totals_can_be_data(rows):
    text = "\n".join(["a,b", *rows])
    assert len(read(text)) == text.count("\n")


def test_row_names_over_text_keep_their_header():
    table = read(",sex,out\nAnn,F,died\nBob,M,lived\nCid,M,lived\n")
    assert table["out"].tolist() == ["died", "lived", "lived"]


def test_a_short_header_without_quotes_is_pointed_out():
    with pytest.warns(jl.DataWarning, match="one name short"):
        assert read("age;y\n1;30;0\n2;40;1\n3;50;1\n")["age"].tolist() == [30, 40, 50]


def test_text_terms_and_levels_match_in_new_rows():
    fit = jl.fit('y ~ I(a.str.startswith("25"))', table_of(["250.1", "250.2", "V1", "401"]))
    with pytest.raises(jl.DataError, match="text='a'"):
        fit.predict_proba(read("a\n250.1\n401\n"))
    assert_allclose(fit.predict_proba(read("a\n250.1\n401\n", text="a")), [3 / 40, 7 / 40])
    regions = table_of(["north", "EU"]).replace("north", "NA")
    found = jl.fit("y ~ a", regions).predict_proba(read("a,b\nNA,1\nEU,1\n", missing=[]))
    assert_allclose(found, [1 / 20, 2 / 20])


def test_rs_labels_and_membership():
    plain = jl.fit("low ~ I(race != 'other') + I(age > 20)", BIRTHS)
    terms = "I(race %in% c('white', 'black')) + factor(old, levels=c(0, 1), labels=c('a', 'b'))"
    fit = jl.fit(f"low ~ {terms}", BIRTHS.assign(old=(BIRTHS.age > 20) * 1))
    assert_allclose(fit.coef, plain.coef)
    assert fit.coef.index[-1].endswith("[T.b]") and len(fit.risks("old").risks) == 2


STEPS = {
    "merge": lambda table: table.merge(pd.DataFrame({"y": [0, 1], "z": 1})),
    "concat": lambda table: pd.concat([table[:30], table[30:]], ignore_index=True),
    "shuffle": lambda table: table.sample(frac=1, random_state=0).reset_index(drop=True),
    "pickle": lambda table: pickle.loads(pickle.dumps(table)),
    "parquet": lambda table: read(table.to_parquet()),
    "polars": lambda table: pl.from_pandas(table),
}


@pytest.mark.parametrize("step", STEPS)
def test_codes_stay_apart_whatever_is_done_to_the_table(step):
    table = STEPS[step](table_of(["250.1", "250.10", "250.2"]))
    assert prepare("y ~ C(a)", table).design.levels == {"a": ("250.1", "250.10", "250.2")}
    assert prepare("y ~ 1", table, cluster="a").n_clusters == 3


def test_a_measurement_with_two_spellings_is_numbers_in_any_of_its_rows():
    table = table_of(["0.5", "0.50", "2", ""]).dropna()
    for rows in (table, table[table.a != "0.50"], STEPS["merge"](table)):
        expected = np.where(rows.a == "2", 2, 0.5)
        assert_allclose(prepare("y ~ a + log(a)", rows).blocks[0].X.T, [expected, np.log(expected)])
        assert_allclose(prepare(rows[["a"]], rows.y).blocks[0].X[:, 0], expected)
    fit = pickle.loads(pickle.dumps(jl.fit("y ~ a", table, subset="a < 3")))
    assert_allclose(fit.predict_proba(table.iloc[1]), 3 / 40)
    plain = jl.fit("y ~ a", table.astype(float))
    assert_allclose(fit.risks("a", values=[1, 2]).risks, plain.risks("a", values=[1, 2]).risks)


def test_a_code_is_chosen_by_its_text():
    table = table_of(["250.1", "250.10", "250.2"])
    assert prepare("y ~ I(a == '250.10')", table).blocks[0].X.sum() == 20
    assert jl.fit("y ~ 1", table, subset="a != '250.10'").n_rows == 40


def test_an_outcome_of_one_and_one_point_zero_is_binary():
    assert prepare("y ~ x", read("x,y\n1,0\n2,1\n3,1.0\n")).blocks[0].y.tolist() == [0, 1, 1]


@pytest.mark.parametrize("cells", ["0.0 -0.0 1.0", "0.10 0.20 0.10", "0.1 0.10000000000000001"])
def test_numbers_as_programs_write_them_stay_floats(cells):
    assert table_of(cells.split()).a.dtype == float


def test_the_text_option():
    table = read("a;b;c\n007;1,234;1\nNA;2,345;2\n", text=["a", "b"])
    assert table.fillna("").to_dict("list") == {
        "a": ["007", ""],
        "b": ["1,234", "2,345"],
        "c": [1, 2],
    }
    with pytest.raises(jl.DataError, match="no column 'z'"):
        read("a\n1\n", text="z")


@pytest.mark.parametrize(
    ("codes", "labels", "levels", "is_ordered"),
    [
        ([1, 2, 3, 4], {1: "low", 4: "high"}, "low 2 3 high", True),
        ([0, 1, 2, 3], {3: "3+"}, "0 1 2 3+", True),
        ([1, 2, 3, 9], {1: "low", 3: "high", 9: "unsure"}, "low 2 high unsure", False),
    ],
)
def test_a_partly_labelled_scale_keeps_the_order_of_its_codes(codes, labels, levels, is_ordered):
    frame = pd.DataFrame({"a": codes[::-1] * 10})
    column = read(saved(lambda file: frame.to_stata(file, value_labels={"a": labels})))["a"]
    assert (column.cat.categories.tolist(), column.cat.ordered) == (levels.split(), is_ordered)


def test_rs_x_is_row_numbers_only_where_it_numbers_the_rows():
    rows = BIRTHS[["low", "age"]]
    numbered = rows.set_axis(range(1, 190)).reset_index(names="X")
    for table in (numbered, numbered[::2], numbered.sort_values("age")):
        assert prepare("low ~ .", table).design.names == ("Intercept", "age")
    for table in (numbered.assign(X=rows.age // 2), numbered[["X", "low"]], numbered[::20]):
        assert "X" in prepare("low ~ .", table).design.names


@pytest.mark.parametrize(
    "rows",
    [
        "A,2,20 B,5,20 C,9,21 North,16,61 D,3,20 E,8,20",
        "North,16,61 A,2,20 B,5,20 C,9,21 South,11,45 D,3,20 E,8,25",
    ],
)
def test_a_subtotal_within_the_table_is_refused_under_any_label(rows):
    with pytest.raises(jl.DataError, match="totals"):
        read("site,dead,n\n" + rows.replace(" ", "\n"))


@pytest.mark.parametrize("separator", ["\t", ",", " "])
def test_a_short_header_over_measurements_is_pointed_out(separator):
    with pytest.warns(jl.DataWarning, match="one name short"):
        read("age,y\n31,70.5,1\n45,82.5,0\n52,64.5,1\n".replace(",", separator))


def test_a_first_header_row_that_is_left_out_is_pointed_out():
    with pytest.warns(jl.DataWarning, match="Row 1 .* two header rows"):
        read("Papers,,,,Age\nA,B,C,D,Years\nA,,C,D,30\nA,B,C,D,41\n")


def test_a_code_that_came_as_a_number_is_not_silently_a_text_level():
    fit = jl.fit("y ~ a", table_of(["250.1", "250.2", "V10"]))
    with pytest.warns(jl.DataWarning, match=r"may have been '250\.10'.*text='a'"):
        assert_allclose(fit.predict_proba(read("a\n250.10\n")), 1 / 20)
    with pytest.raises(jl.DataError, match="has not seen"):
        fit.predict_proba(read("a\n250.10\n", text="a"))
    with pytest.warns(jl.DataWarning, match="final zeros"):
        assert group_positions("a", ["V10", "250.1"], [250.1, 3.5]) == [1, -1]


def test_a_group_is_known_under_other_accents_spaces_and_precision():
    with pytest.warns(jl.DataWarning, match="Took"):
        assert group_positions("a", ["Bern", "Z\u00fcrich  1"], ["Zu\u0308rich 1"]) == [1]
    assert group_positions("a", np.float32([0.1, 2.1]).tolist(), [2.1, 2.2]) == [1, -1]


def test_a_label_that_is_a_number_in_one_file_and_text_in_another_is_not_two():
    joined = pd.concat([table_of(["1", "2"]), table_of(["1", "2", "3b"])])
    for formula, options in (("y ~ C(a)", {}), ("y ~ 1", {"cluster": "a"})):
        with pytest.raises(jl.DataError, match="both 1 and the text '1'"):
            jl.fit(formula, joined, **options)


@pytest.mark.parametrize("names", [",{i}", "{i}", "{k},{i}"])
def test_row_names_of_any_layout_are_no_predictors_after_a_merge(names):
    rows = BIRTHS[["low", "age"]].itertuples()
    lines = (f"{names.format(i=i, k=i % 5)},{y},{x}" for i, y, x in rows)
    table = read("\n".join(["," * names.count(",") + ",low,age", *lines]))
    merged = pd.DataFrame({"low": [0, 1]}).merge(table)
    assert prepare("low ~ .", merged).design.names == ("Intercept", "age")


def test_a_dot_that_takes_in_row_numbers_says_so():
    rows = BIRTHS[["low", "age"]].sample(frac=1, random_state=0)
    table = read(saved(rows.rename_axis("case").to_parquet))
    merged = table.merge(pd.DataFrame({"low": [0, 1]}))
    with pytest.warns(jl.DataWarning, match="'- case'"):
        prepare("low ~ .", merged)
    assert prepare("low ~ . - case", merged).design.names == ("Intercept", "age")
    assert "case" in prepare("low ~ . + case", merged).design.names


@pytest.mark.parametrize("form", [pd.Series, pd.DataFrame, pl.DataFrame, np.array, list])
@pytest.mark.parametrize("subset", [None, np.arange(189) > 0])
def test_long_integers_are_not_rounded_without_a_formula(form, subset):
    times = (17 * 10**17 + BIRTHS.age).tolist()
    with pytest.raises(jl.DataError, match=f"Subtract {17 * 10**17 + 14}"):
        jl.fit(form(times), BIRTHS.low.to_numpy(), subset=subset)


@pytest.mark.parametrize(
    ("last", "is_text"), [("1,500", False), ("1,5", True), ("01,500", True), ("NA", False)]
)
def test_one_second_spelling_is_found_at_the_end_of_a_long_column(last, is_text):
    numbers = np.arange(70_000) % 2000 / 1000
    cells = "".join(f"a;{number:.3f}\n" for number in numbers).replace(".", ",")
    column = read(f"site;dose\n{cells}a;{last}\n")["dose"]
    assert (column.dtype == object) == is_text
    assert_allclose(column.astype(float), [*numbers, np.nan if last == "NA" else 1.5])


def test_negative_numbers_are_read_or_their_form_is_named():
    assert read("a,b\n\uff0d\uff11.5,1\n2,0\n")["a"].tolist() == [-1.5, 2]
    for form in ("({:.1f})", "{:.1f}-"):
        cells = [form.format(k / 10) for k in range(1, 31)] + ["0.5", "1.5"]
        with pytest.raises(jl.DataError, match="Write a negative number"):
            jl.fit("y ~ a", table_of(cells))


def test_long_identifiers_beside_the_predictors_can_be_clusters():
    X = BIRTHS[["age"]].assign(id=10**18 + np.arange(189) // 3)
    assert prepare(X, BIRTHS.low, cluster="id").n_clusters == 63
