"""Plots: checked before the fit, and drawn after it."""

import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxlogit.cli.destinations import require_writable
from jaxlogit.cli.invocation import Invocation, UsageError
from jaxlogit.errors import DataError, warn

if TYPE_CHECKING:  # The options are checked before pandas is loaded.
    from jaxlogit.reports.report import Report

_FORMATS = ("png", "svg", "pdf", "eps", "jpg", "jpeg", "tif", "tiff")
_MOST_PANELS = 24


def check_plot(asked: Invocation) -> None:
    output, loss = asked.output, asked.likelihood.loss
    draws_ratios = output.plot and not (asked.effects.has_intervals or asked.source.formulas)
    if draws_ratios and loss in ("probit", "cloglog", "ordinal_probit"):
        raise UsageError(f"--plot draws odds ratios, which --loss {loss} does not have.")
    for flag, plot in (("--plot", output.plot), ("--residual-plot", output.residual_plot)):
        if plot is not None:
            _require_drawable(asked, flag, plot)


def _require_drawable(asked: Invocation, flag: str, plot: str) -> None:
    require_writable(asked, flag, plot)
    if Path(plot).suffix[1:].lower() not in _FORMATS:
        raise UsageError(f"{flag} needs a name that ends in one of .{', .'.join(_FORMATS)}.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UsageError(f"{flag} needs matplotlib: python -m pip install matplotlib") from None


def draw_residuals(asked: Invocation, fit: Any, wording: dict[str, Any]) -> None:
    """Against the prediction and each numeric predictor. Several classes get a row each."""
    from jaxlogit.inference.effects.counterfactuals import FittedRows
    from jaxlogit.plots.residuals import residuals
    from jaxlogit.reports.labels import Labels

    model = fit._fitted.model
    terms = list(model.design.terms)
    shown = (terms[j] for j in Labels(model).chosen(terms, wording["terms"]))
    read = dict.fromkeys(name for term in shown for name in model.design.variables[term])
    # Where the model has a coefficient for each level, their residuals are zero.
    columns = [None, *filter(FittedRows(fit._fitted, "--residual-plot").is_continuous, read)]
    outcomes = [None] if model.family.has_event else fit.classes
    panels = [(outcome, column) for outcome in outcomes for column in columns][:_MOST_PANELS]
    if len(panels) < len(outcomes) * len(columns):
        warn(
            f"--residual-plot draws only its first {_MOST_PANELS} panels. Choose some with --term."
        )
    width = min(len(columns), 3 if model.family.has_event else 6)
    height = -(-len(panels) // width)
    figure = _pyplot().figure(figsize=(4.4 * width, 3.4 * height), layout="constrained")
    for place, (outcome, column) in enumerate(panels, 1):
        ax = figure.add_subplot(height, width, place)
        options = {"level": asked.intervals.level, "labels": wording["labels"]}
        residuals(fit, column, outcome=outcome, ax=ax, **options)
    _save(figure, asked, "--residual-plot")


def draw(asked: Invocation, result: Any, per: Mapping[str, float], wording: dict[str, Any]) -> None:
    from jaxlogit.plots.forest_plot import forest

    _pyplot()
    intervals = asked.intervals
    methods: dict[str, Any] = {"method": intervals.fit_method}
    if intervals.bootstrap:
        methods = {"method": intervals.bootstrap_method, "fit_method": intervals.fit_method}
    ax = forest(result, level=intervals.level, per=per or None, **methods, **wording)
    _save(ax.figure, asked)


def draw_reports(asked: Invocation, reports: Iterable["Report"]) -> None:
    """A forest plot of each one that has intervals."""
    from jaxlogit.plots.forest_plot import forest, size_of

    drawn = {report: size_of(report.chart) for report in reports if report.chart}
    widths, heights = zip(*drawn.values(), strict=True)
    size = max(widths), min(sum(heights), 100)
    figure, axes = _pyplot().subplots(
        len(drawn), figsize=size, height_ratios=heights, layout="constrained", squeeze=False
    )
    for report, ax in zip(drawn, axes[:, 0], strict=True):
        forest(report, ax=ax)
    _save(figure, asked)


def draw_evaluation(asked: Invocation, results: list[Any]) -> None:
    """The model's curves, with those of any --compare model."""
    from jaxlogit.plots.performance import calibration, decision_curve, roc

    labels = [asked.source.model, asked.source.compare] if len(results) > 1 else [None]
    figure, axes = _pyplot().subplots(1, 3, figsize=(12.5, 4.2), layout="constrained")
    for plot, ax in zip((calibration, roc, decision_curve), axes, strict=True):
        for result, label in zip(results, labels, strict=True):
            plot(result, label=label, ax=ax)
    _save(figure, asked)


def _pyplot() -> Any:
    import matplotlib

    matplotlib.use("agg")  # needs no display
    from matplotlib import pyplot

    return pyplot


def _save(figure: Any, asked: Invocation, flag: str = "--plot") -> None:
    name = asked.output.plot if flag == "--plot" else asked.output.residual_plot
    path = Path(os.path.expanduser(str(name)))
    picture = io.BytesIO()  # A failure to draw leaves an earlier plot as it was.
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=200, bbox_inches="tight")
    _pyplot().close(figure)
    try:
        path.write_bytes(picture.getvalue())
    except OSError as error:
        raise DataError(f"Cannot write the {flag} file {path}: {error.strerror}.") from None
