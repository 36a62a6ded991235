"""Each plot shows the numbers that the library reports, and survives being rendered."""

import io
import sys
from xml.etree import ElementTree

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import jaxlogit as jl
from jaxlogit import plots

MONEY = r"$5 or $\nonsense"  # not valid as mathematics, so rendering it as such would raise
BIRTHS = jl.datasets.birthwt()


@pytest.fixture
def ax():
    return Figure(layout="constrained").subplots()


@pytest.fixture(scope="module")
def fit():
    return jl.fit("low ~ age + lwt + race + smoke", BIRTHS)


@pytest.fixture(scope="module")
def awkward():
    """The bootstrap of a model with odd names, a rare column and a redundant one."""
    columns = {
        MONEY: BIRTHS["age"],
        "_lwt": BIRTHS["lwt"],
        "long name " * 30 + "end": BIRTHS["smoke"],
    }
    X = pd.DataFrame(columns).assign(rare=BIRTHS.index.isin([0, 1, 188]) * 1, copy=BIRTHS["smoke"])
    with pytest.warns(jl.DataWarning, match="copy"):
        return jl.fit(X, BIRTHS["low"]).bootstrap(100)


@pytest.fixture(scope="module")
def three_classes():
    y = np.arange(189) % 3
    X = np.random.default_rng(0).normal(size=(189, 2)) + np.array([[0, 0], [2, 0], [0, 2]])[y]
    return jl.fit(X, np.array(["_a", MONEY, "c"])[y], loss="softmax", reference="c"), X, y


@pytest.fixture(scope="module")
def evaluation():
    return jl.evaluate([0, 0, 1, 0, 1, 1, 0, 1], [0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.7, 0.9])


def rendered(ax):
    """The figure's text, as a reader sees it."""
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg, format="svg")
    return svg.getvalue()


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def ends(collection, axis):
    return np.array(collection.get_segments())[:, :, axis]


def test_forest_draws_the_odds_ratios(fit, ax):
    table = fit.odds_ratios(level=0.9, per={"lwt": 10})
    assert plots.forest(fit, level=0.9, per={"lwt": 10}, ax=ax) is ax
    assert ax.get_xscale() == "log"
    assert_allclose(ax.lines[-1].get_xdata(), table["odds_ratio"])
    assert_allclose(ends(ax.collections[0], 0), table[["lower", "upper"]])
    assert [label.get_text() for label in ax.get_yticklabels()][:2] == ["age", "lwt (per 10)"]
    assert "90% interval" in rendered(ax)


def test_forest_marks_infinite_and_missing_limits(awkward, ax):
    plots.forest(awkward, ax=ax)
    assert legend_of(ax) == ["Wald", "Bootstrap, BCa"]
    arrows = {line.get_marker(): line.get_xdata() for line in ax.lines}
    assert_allclose([*arrows["<"], *arrows[">"]], ax.get_xlim())
    text = rendered(ax)
    for expected in ("(0 to ∞)", "not estimable", f">{MONEY}<", ">_lwt<", "end<"):
        assert expected in text
    assert ax.get_position().width > 0.2


def test_a_new_figure_changes_no_setting(fit):
    plt.get_backend()  # pyplot chooses one on first use
    before = dict(matplotlib.rcParams)
    ax = plots.forest(fit)
    assert plt.fignum_exists(ax.figure.number)
    plt.close(ax.figure)
    assert dict(matplotlib.rcParams) == before


def test_without_matplotlib_the_message_names_it(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"pip install matplotlib$"):
        plots.forest(fit)


def test_the_histogram_accounts_for_every_resample(awkward, ax):
    draws = awkward.coef["rare"]
    plots.bootstrap_distribution(awkward, "rare", ax=ax)
    assert sum(bar.get_height() for bar in ax.patches) == np.isfinite(draws).sum()
    assert f"{np.isneginf(draws).sum()} at −∞, {np.isposinf(draws).sum()} at +∞" in ax.get_title()
    assert ax.lines[0].get_xdata()[0] == awkward.fit.coef["rare"]
    assert "−∞ to ∞" in rendered(ax)


def test_a_redundant_term_has_an_empty_histogram(awkward, ax):
    assert "100 undetermined" in rendered(plots.bootstrap_distribution(awkward, "copy", ax=ax))


def test_the_curve_holds_the_other_columns_as_its_title_says(fit, ax):
    plots.probability_curve(fit, "lwt", at={"smoke": 1}, ax=ax)
    assert ax.get_title() == "Held at age = 23, race = white, smoke = 1"
    x, p = ax.lines[0].get_data()
    table = fit.predict_interval(pd.DataFrame({"lwt": x, "age": 23, "race": "white", "smoke": 1}))
    assert (x[0], x[-1]) == (BIRTHS["lwt"].min(), BIRTHS["lwt"].max())
    assert_allclose(p, table["probability"])
    band = ax.collections[0].get_paths()[0].vertices
    assert_allclose(np.unique(band[band[:, 0] == x[100], 1]), table.loc[100, ["lower", "upper"]])


def rug_marks(ax):
    (rug,) = (each for each in ax.collections if each.get_gid() == "rug")
    return ends(rug, 0)[:, 0]


def test_the_rug_marks_the_rows_that_count_within_the_curve(ax):
    data = BIRTHS.assign(w=1 * (BIRTHS["smoke"] == 0), lwt=BIRTHS["lwt"].mask(BIRTHS["age"] == 20))
    fit = jl.fit("low ~ I(lwt.fillna(120)) + age", data, freq_weights="w")
    values = np.unique(data.query("w > 0")["lwt"].dropna())
    assert_array_equal(rug_marks(plots.probability_curve(fit, "lwt", ax=ax)), values)
    ax.clear()
    plots.odds_ratio_curve(fit, "lwt", at=[100, 150], ax=ax)
    assert_array_equal(rug_marks(ax), values[(values >= 100) & (values <= 150)])


@pytest.mark.parametrize("event", [True, False])
def test_the_axis_fits_extreme_risks_and_a_thinned_rug_keeps_its_outliers(ax, event):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": np.r_[rng.normal(size=4999), 6], "g": rng.integers(0, 2, 5000)})
    fit = jl.fit("y ~ x + g", data.assign(y=rng.random(5000) < 0.01 + 0.03 * data.g), event=event)
    marks = rug_marks(plots.probability_curve(fit, "x", at={"g": 1}, ax=ax))
    assert len(marks) < 1000 and (marks[0], marks[-1]) == (data.x.min(), 6)
    plots.probability_curve(fit, "x", at={"g": 0}, ax=ax)
    band = fit.predict_interval({"x": [data.x.min(), 6], "g": [1, 1]})
    low, high = ax.get_ylim()
    assert low < band["lower"].min() and band["upper"].max() < high < low + 0.2
    assert low < 0 if event else high > 1


def test_a_category_gets_a_point_for_each_level(fit, ax):
    plots.probability_curve(fit, "race", ax=ax)
    levels = [label.get_text() for label in ax.get_xticklabels()]
    table = fit.predict_interval(pd.DataFrame({"race": levels, "age": 23, "lwt": 121, "smoke": 0}))
    assert sorted(levels) == ["black", "other", "white"]
    assert_allclose(ends(ax.collections[0], 1), table[["lower", "upper"]])


def test_typical_values_count_weights_and_a_penalised_fit_has_no_band(ax):
    weights = np.where(BIRTHS["smoke"], 9, 1)
    options = {"freq_weights": weights, "offset": np.full(189, 0.5), "penalty": jl.L2(0.1)}
    fit = jl.fit("low ~ age + lwt + smoke", BIRTHS, **options)
    plots.probability_curve(fit, "age", rug=False, ax=ax)
    median = np.quantile(np.repeat(BIRTHS["lwt"], weights), 0.5, method="lower")
    assert ax.get_title() == f"Held at lwt = {median}, smoke = 1, offset = 0"
    assert not ax.collections


def boundaries(ax):
    contours = [each for each in ax.collections if getattr(each, "filled", None) is False]
    return [each.get_paths()[0].vertices for each in contours]


def test_a_curved_boundary_lies_at_the_threshold(ax):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(189, 2)), columns=["u", "v"])
    table["y"] = table["u"] ** 2 + table["v"] ** 2 + rng.logistic(0, 0.4, 189) < 1.5
    fit = jl.fit("y ~ u * v + I(u**2) + I(v**2)", table)
    edge = boundaries(plots.decision_boundary(fit, threshold=0.3, ax=ax))[0]
    assert_allclose(fit.predict_proba(pd.DataFrame(edge, columns=["u", "v"])), 0.3, atol=1e-3)
    assert_allclose(edge[0], edge[-1])  # a closed loop


def test_each_class_has_its_own_region_and_points(three_classes, ax):
    fit, X, y = three_classes
    plots.decision_boundary(fit, ax=ax)
    edges = boundaries(ax)
    points = [each for each in ax.collections if not hasattr(each, "filled")]
    for k, (label, edge, shown) in enumerate(zip(fit.classes, edges, points, strict=True)):
        assert_array_equal(shown.get_offsets(), X[np.array(["_a", MONEY, "c"])[y] == label])
        p = fit.predict_proba(edge).to_numpy()
        assert_allclose(p[:, k], np.delete(p, k, axis=1).max(axis=1), atol=0.01)
        assert f">{label}<" in rendered(ax)


def test_softmax_curves_and_forest(three_classes):
    fit, X, _ = three_classes
    left, right = Figure().subplots(1, 2)
    plots.probability_curve(fit, "x0", ax=left)
    rows = np.column_stack([left.lines[0].get_xdata(), np.full(200, np.median(X[:, 1]))])
    assert_allclose(
        np.transpose([line.get_ydata() for line in left.lines]), fit.predict_proba(rows)
    )
    assert ">_a: x1 (per 2)<" in rendered(plots.forest(fit, per={"x1": 2}, ax=right))


def test_calibration_shows_each_bin_with_its_interval(evaluation, ax):
    table = evaluation.calibration(3, "count")
    plots.calibration(evaluation, bins=3, strategy="count", ax=ax)
    assert_allclose(ax.lines[-1].get_xydata(), table[["predicted", "observed"]])
    assert_allclose(ends(ax.collections[0], 1), table[["lower", "upper"]])


@pytest.mark.parametrize("shift", [0, -4])
def test_calibration_is_a_smooth_curve_over_the_predictions(ax, shift):
    rng = np.random.default_rng(0)
    p = 1 / (1 + np.exp(-rng.normal(shift, 0.5, 3000)))
    result = jl.evaluate(y := rng.random(3000) < p, p)
    plots.calibration(result, ax=ax)
    assert_allclose(ax.lines[-1].get_xydata(), result.calibration_curve().iloc[:, :2])
    events, others = (
        abs(data.values - data.baseline).sum() for data in (s.get_data() for s in ax.patches)
    )
    assert events / (events + others) == pytest.approx(y.mean())
    assert p.max() < ax.get_xlim()[1] < 2 * p.max()


def test_decision_curves_share_the_two_defaults(evaluation, ax):
    for label in "ab":
        plots.decision_curve(evaluation, thresholds=[0.25, 0.5], label=label, ax=ax)
    assert legend_of(ax) == ["Treat all", "Treat none", "a", "b"]
    assert_allclose(ax.lines[-1].get_ydata(), [(4 - 2 / 3) / 8, (3 - 1) / 8])


def test_overlaid_curves_are_told_apart(fit, ax):
    for smoke in (0, 1):
        plots.probability_curve(fit, "lwt", at={"smoke": smoke}, labels={"smoke[0]": "no"}, ax=ax)
    assert legend_of(ax) == ["smoke = no", "smoke = 1"]
    assert ax.get_title() == "Held at age = 23, race = white"


def test_a_control_character_leaves_an_svg_valid():
    rows = BIRTHS.replace({"race": {"white": "wh\x01ite"}}).rename(columns={"age": "a\x1bge"})
    fit, axes = jl.fit("low ~ race + `a\x1bge`", rows), Figure().subplots(3)
    plots.forest(fit, ax=axes[0])
    plots.probability_curve(fit, "a\x1bge", label="\x00", ax=axes[1])
    plots.odds_ratio_curve(fit, "a\x1bge", by="race", ax=axes[2])
    assert r"wh\x01ite" in "".join(ElementTree.fromstring(rendered(axes[0])).itertext())


def test_roc_curves_share_a_legend(evaluation, ax):
    for label in ("_first", MONEY):
        plots.roc(evaluation, label=label, ax=ax)
    x, y = ax.lines[-1].get_data()
    assert np.trapezoid(y, x) == pytest.approx(evaluation.auc)
    assert ">_first: AUC 0.781<" in rendered(ax)
    assert f">{MONEY}: AUC 0.781<" in rendered(ax)


def test_precision_recall_is_a_staircase_above_the_share_of_events(evaluation, ax):
    chance, curve = plots.precision_recall(evaluation, ax=ax).lines
    assert chance.get_ydata()[0] == 0.5
    assert curve.get_drawstyle() == "steps-pre"
    assert_allclose(curve.get_xydata()[1:], evaluation.precision_recall()[["recall", "precision"]])


def test_a_path_and_its_cross_validation():
    X = BIRTHS[["age", "lwt", "ht"]].rename(columns={"ht": "_ht"})
    path = jl.fit_path(X, BIRTHS["low"], alphas=[0.02, 0.005, 0.001], cv=3)
    top, bottom = Figure().subplots(2)
    plots.penalty_path(path, n_labels=1, ax=top)
    assert legend_of(top) == ["_ht", f"Chosen: {path.alpha:.3g}"]
    assert len(top.lines) == 2 + 3  # zero, the chosen alpha and the slopes
    assert_allclose(top.lines[-2].get_ydata(), path.coef["_ht"])
    curve, best, simplest = plots.cross_validation(path, ax=bottom).lines
    assert_allclose(curve.get_xydata(), path.scores["mean"].reset_index())
    assert (best.get_xdata()[0], simplest.get_xdata()[0]) == (path.best_alpha, path.alpha_1se)


def test_convergence_is_measured_from_the_lowest_loss(ax):
    losses = {"_fast": [1.0, 0.6, 0.5], "slow": np.linspace(1, 0.75, 60), "wild": [1, 9, np.inf]}
    traces = {name: jl.core.Trace(None, np.array(loss)) for name, loss in losses.items()}
    fast, slow, _ = plots.convergence(traces, ax=ax).lines
    assert_allclose(fast.get_ydata(), [0.5, 0.1, np.finfo(float).eps / 2])
    assert slow.get_ydata()[-1] == 0.25
    assert legend_of(ax) == ["_fast", "slow", "wild (diverged)"]
    assert ">_fast<" in rendered(ax)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda fit: plots.forest(fit.wald_tests()), "no intervals"),
        (lambda fit: plots.forest(fit, method="bca"), "fit.bootstrap"),
        (lambda fit: plots.bootstrap_distribution(fit, "age"), "fit.bootstrap, not Fit"),
        (lambda fit: plots.roc(fit), "jl.evaluate"),
        (lambda fit: plots.penalty_path(fit), "jl.fit_path"),
        (lambda fit: plots.convergence({}), "Name each trace"),
        (lambda fit: plots.probability_curve(fit, "ht"), "no predictor 'ht'"),
        (lambda fit: plots.probability_curve(fit, "age", at={"age": 1}), "other predictors"),
        (lambda fit: plots.decision_boundary(fit), "Name two different predictors"),
        (lambda fit: plots.decision_boundary(fit, "age", "race"), "'race' is not continuous"),
        (lambda fit: plots.decision_boundary(fit, "age", "lwt", threshold=2), "threshold"),
    ],
)
def test_a_mistake_is_explained_and_leaves_no_figure(fit, draw, message):
    figures = plt.get_fignums()
    with pytest.raises(jl.DataError, match=message):
        draw(fit)
    assert plt.get_fignums() == figures


def test_a_forest_names_the_two_estimates_of_a_biased_fit(ax):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 20))
    fit = jl.fit(X, rng.logistic(size=150) < X[:, :4].sum(axis=1))
    plots.forest(fit.bootstrap(50), method="percentile", terms="x0", ax=ax)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "Bias-reduced estimate, Wald",
        "Maximum-likelihood estimate, bootstrap, percentile",
    ]
