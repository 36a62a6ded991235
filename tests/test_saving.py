"""A model saved as JSON answers as the fit does, and a file can do nothing else."""

import datetime as dt
import hashlib
import io
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from support import cauchit, quartic

import jaxlogit as jl
from jaxlogit.cli import main

BIRTHS = jl.datasets.birthwt().assign(w=1 + np.arange(189) % 3, off=np.cos(np.arange(189)))
CSV = str(Path(jl.__file__).parent / "datasets" / "birthwt.csv")
FILE = Path("model.json")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reloaded(fit, **keywords):
    fit.save(FILE)
    json.loads(FILE.read_text(), parse_constant=pytest.fail)
    return jl.load(FILE, **keywords)


def rewrite(change):
    """As someone would who knows how the checksum is made."""
    document = json.loads(FILE.read_text())
    del document["sha256"]
    change(document)
    checksum = hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
    FILE.write_text(json.dumps(document | {"sha256": checksum}))


@pytest.mark.parametrize(
    "terms",
    [
        "bs(age, df=4) + poly(lwt, 2) + cr(ftv, df=3, constraints='center')",
        "scale(age) * smoke + center(np.log(lwt)) + I(ptl > ptl.mean()) + I(age**-2)",
        "C(race, contr.sum) + lower(race):smoke + I((race == 'black') * lwt)",
        "C(race, contr.treatment('white')) + C(ptl > 0, Helmert) + I(2**(age / 10))",
        "I(race.str.endswith('e')) + I(ftv.isin([1, 2]) * age) + np.where(age > 30, lwt, -1)",
        "bs(age, knots=np.quantile(age, [0.3, 0.6])) + I(lwt.clip(90, 200).astype(int) % 7)",
        "I((lwt - lwt.mean())**2) + np.maximum(age - 25, 0) + np.log(age.max() + 1 - age)",
        "ns(age, df=3) + ns(lwt, knots=c(110, 140)) + relevel(factor(race), ref='white')",
        "cut(age, c(-Inf, 20, 30, Inf), right=FALSE) + cut(lwt, 2) + offset(log(lwt) / 9)",
        "ifelse(race == 'black', age, 0) + pmin(lwt, 150) + poly(age, 2, raw=TRUE) + sqrt(ftv)",
    ],
)
@pytest.mark.filterwarnings("ignore::jaxlogit.DataWarning")
def test_learned_transforms_give_the_same_answers(terms):
    fit = jl.fit(f"low ~ {terms}", BIRTHS)
    loaded, new = reloaded(fit), BIRTHS[::-20]
    assert str(loaded) == str(fit)
    assert_frame_equal(loaded.conf_int("wald"), fit.conf_int("wald"), check_exact=True)
    assert_frame_equal(loaded.predict_interval(new), fit.predict_interval(new), rtol=1e-13)
    what = {fit.coef.index[1]: 1, "Intercept": -2}
    np.testing.assert_allclose(loaded.contrast(what), fit.contrast(what), 1e-13)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("low ~ age", {"loss": "probit", "offset": "off", "freq_weights": "w"}),
        ("low ~ age", {"loss": jl.losses.logistic, "cluster": "lwt"}),
        ("low ~ 0 + age", {"trials": "w"}),
        ("low ~ age + race", {"penalty": jl.ElasticNet({"race": 0.01}, 0.3)}),
        ("low ~ age", {"penalty": quartic}),
        ("race ~ age", {"loss": "softmax", "reference": "white"}),
    ],
)
def test_each_kind_of_model_can_be_saved_and_saved_again(formula, options):
    fit = jl.fit(formula, BIRTHS, **options)
    loaded = reloaded(reloaded(fit))
    assert str(loaded) == str(fit) and loaded.classes == fit.classes
    np.testing.assert_array_equal(loaded.predict_proba(BIRTHS), fit.predict_proba(BIRTHS))


@pytest.mark.parametrize(
    "labels",
    [
        [0.5, 2],
        ["é\n", 3],
        [(1, "a"), (2, "b")],
        [b"a", b"\xff"],
        [dt.date(2020, 1, 1), dt.date(2021, 1, 1)],
        list(pd.date_range("2020", periods=2, freq="6MS", tz="Europe/London")),
        list(pd.period_range("2020", periods=2, freq="Q")),
        list(pd.to_timedelta([1, 2], "D")),
        list(pd.IntervalIndex.from_breaks([0, 1.5, np.inf])),
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_labels_keep_their_type(labels):
    data = BIRTHS.assign(
        g=[labels[i] for i in BIRTHS.smoke], y=pd.Series([labels[i] for i in BIRTHS.low])
    )
    fit = jl.fit("y ~ C(g) + lwt", data, loss="softmax")
    loaded = reloaded(fit)
    assert str(loaded) == str(fit) and loaded.classes == fit.classes
    assert_frame_equal(loaded.predict_proba(data), fit.predict_proba(data))


def test_there_are_no_rows_and_what_needs_them_says_so():
    reloaded(jl.fit("low ~ age + smoke", pd.concat([BIRTHS] * 2, ignore_index=True)))
    size = FILE.stat().st_size
    loaded = reloaded(jl.fit("low ~ age + smoke", pd.concat([BIRTHS] * 20, ignore_index=True)))
    assert FILE.stat().st_size < size + 100  # for 3,400 more rows
    asks = [loaded.bootstrap, loaded.lr_tests, loaded.influence, loaded.validate]
    asks += [loaded.predict_proba, loaded.marginal_effects, lambda: loaded.risks("smoke")]
    for ask in [*asks, lambda: loaded.conf_int("profile"), lambda: loaded.compare(loaded)]:
        with pytest.raises(jl.DataError, match="needs the fitted rows"):
            ask()


def test_a_custom_loss_is_passed_and_checked():
    fit = jl.fit("low ~ age", BIRTHS, loss=cauchit)
    assert str(reloaded(fit, loss=lambda z, y: cauchit(z, y))) == str(fit)
    with pytest.raises(jl.DataError, match="loss=function"):
        jl.load(FILE)
    with pytest.raises(jl.DataError, match="other values"):
        jl.load(FILE, loss=jl.losses.probit)
    with pytest.raises(jl.DataError, match="Leave out loss"):
        reloaded(jl.fit("low ~ age", BIRTHS), loss=cauchit)


@pytest.mark.parametrize(
    "code",
    [
        "__import__('os').mkdir('made')",
        "np.save('made', X)",
        "np.load('made')",
        "X.to_csv('made')",
        "X.apply('to_csv', args=['made'])",
        "X.map(np.load)",
        "X.to_frame().eval('1')",
        "X.__class__",
        "bs.__globals__",
        "np.lib.npyio",
        "(lambda: X)()",
        "[x for x in X]",
        "f'{X}'",
        "'{0.__class__}'.format(X)",
        "X + 9**9**9",
        "X + int(X.round().values[0])**10000000000",
        "X + (1 << 10000000000)",
        "X + len('a' * 10000000000)",
        "X + len([0] * 10000000000)",
        "X.astype(str) * 10000000000",
        "X.astype('U1000000000')",
        "X + sum(range(10000000000))",
        "X + np.ones(10000000000)",
        "X.values[:, None] * X.values",
        "poly(X, 1000000000)",
        "bs(X, df=10**9)",
        "X + len(c(0) * 10000000000)",
        "X + len(factor(X) * 10000000000)",
        "sqrt(X, X)",
        "ifelse.__globals__",
        "c(np)[0]",
        "I(np).load('made')",
    ],
)
def test_code_in_a_file_is_refused(code):
    jl.fit("low ~ np.log(age)", BIRTHS).save(FILE)

    def change(document):
        expression = document["model"]["design"]["factors"][0]["expression"]
        expression["code"] = code.replace("X", expression["aliases"]["items"][0][0])

    rewrite(change)
    with pytest.raises(jl.DataError, match="a saved formula may not"):
        jl.load(FILE)
    assert os.listdir() == [FILE.name]


@pytest.mark.parametrize("disguise", ["as a column", "in an array"])
def test_code_cannot_be_disguised(disguise):
    jl.fit("low ~ np.log(age)", BIRTHS).save(FILE)

    def change(document):
        design = document["model"]["design"]
        expression = design["factors"][0]["expression"]
        expression["code"] = "np.save('made', 1)"
        if disguise == "as a column":
            expression["aliases"]["items"].append(["np.save", "age"])
        else:
            array = {"type": "array", "dtype": "object", "shape": [1]}
            design["factors"] = array | {"values": design["factors"]}

    rewrite(change)
    with pytest.raises(jl.DataError, match="a saved formula may not"):
        jl.load(FILE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=d["version"] + 1), "newer"),
        (lambda d: d["model"].update(later=1), "newer"),
        (lambda d: d["model"]["design"].update(type="later"), "newer"),
        (lambda d: d["model"]["family"].update(loss="later"), "newer"),
        (lambda d: d["estimate"].pop("coef"), "damaged"),
        (lambda d: d["estimate"]["coef"].update(shape=[1], values=[0]), "damaged"),
        (lambda d: d["estimate"]["root"].update(dtype="U1000000000"), "damaged"),
        (lambda d: d.update(model=3), "damaged"),
        (lambda d: d.pop("format"), "not a saved model"),
    ],
)
def test_a_newer_or_inconsistent_file_is_named(change, message):
    jl.fit("low ~ age", BIRTHS).save(FILE)
    rewrite(change)
    with pytest.raises(jl.DataError, match=message):
        jl.load(FILE)


def test_damage_is_found_and_reformatting_is_not_damage():
    fit = jl.fit("low ~ age", BIRTHS)
    fit.save(FILE)
    text = FILE.read_text()
    for damaged in (text[:-40], "", text.replace(repr(float(fit.coef["age"])), "0.25")):
        FILE.write_text(damaged)
        with pytest.raises(jl.DataError, match="damaged"):
            jl.load(FILE)
    FILE.write_text(json.dumps(json.loads(text), indent=4, sort_keys=True))
    assert str(jl.load(FILE)) == str(fit)


def test_a_file_from_before_a_field_was_added_takes_its_default():
    fit = jl.fit("low ~ age", BIRTHS)
    fit.save(FILE)
    rewrite(lambda document: document["model"].pop("offset_column"))
    assert str(jl.load(FILE)) == str(fit)


def test_a_failed_save_leaves_the_old_file(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    FILE.write_text("old")
    with pytest.raises(jl.DataError, match=r"uses age\.apply.*as a column"):
        jl.fit("low ~ I(age.apply(np.log))", BIRTHS).save(FILE)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(jl.DataError, match="No space"):
        jl.fit("low ~ age", BIRTHS).save(FILE)
    assert FILE.read_text() == "old" and os.listdir() == [FILE.name]


def test_the_command_line_saves_and_predicts(capsys):
    options = ["--threshold", "0.3", "--format", "csv"]
    assert main(["fit", CSV, "low ~ age + race", "--save", "m", "--predict", CSV, *options]) == 0
    expected = capsys.readouterr().out
    BIRTHS.rename(columns=str.upper).to_csv("new.csv", sep=";", index=False)
    assert main(["predict", "m", "new.csv", "--separator", ";", *options]) == 0
    assert capsys.readouterr() == (expected, "")
    assert main(["predict", "m", CSV, "--format", "json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["predictions"]) == 189
    assert main(["predict", CSV, "m"]) == 1 and "not a saved model" in capsys.readouterr().err
    assert main(["fit", "new.csv", "low ~ age", "--save", "./new.csv"]) == 2
    assert "would overwrite an input" in capsys.readouterr().err


@pytest.mark.parametrize("terms", ["age + bs(age, df=4)", "age + ns(age, 1)"])
def test_a_basis_with_redundant_columns_prints_and_saves(terms, tmp_path):
    births = jl.datasets.birthwt()
    with pytest.warns(jl.DataWarning, match="Redundant"):
        fit = jl.fit(f"low ~ {terms}", births)
    fit.save(tmp_path / "model.json")
    assert str(jl.load(tmp_path / "model.json")) == str(fit)
    assert list(fit.odds_ratios().index) == [terms]


def test_profiles_of_single_terms_are_kept_for_any_choice_of_them(tmp_path):
    fit, other = (jl.fit("low ~ age + lwt + smoke", jl.datasets.birthwt()) for _ in range(2))
    fit.conf_int("profile", terms="smoke"), fit.conf_int("profile", terms=["age", "smoke"])
    fit.save(tmp_path / "model.json")
    loaded, whole = jl.load(tmp_path / "model.json"), other.conf_int("profile")
    np.testing.assert_allclose(loaded.conf_int("profile", terms="age"), whole.loc[["age"]], 1e-6)
    with pytest.raises(jl.DataError, match="needs the fitted rows"):
        loaded.conf_int("profile", terms="lwt")
    np.testing.assert_allclose(fit.conf_int("profile"), whole, 1e-6)


def test_a_file_object_is_no_path():
    with pytest.raises(jl.DataError, match="path"):
        jl.load(io.StringIO())
