"""--plot: checked before the fit, and drawn after it."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxlogit.cli.destinations import require_writable
from jaxlogit.cli.request import Request, UsageError
from jaxlogit.errors import DataError

_FORMATS = ("png", "svg", "pdf", "eps", "jpg", "jpeg", "tif", "tiff")


def check_plot(request: Request) -> None:
    if request.plot is None:
        return
    path = Path(os.path.expanduser(request.plot))
    require_writable(request, "--plot", request.plot)
    if path.suffix[1:].lower() not in _FORMATS:
        raise UsageError(f"--plot needs a name that ends in one of .{', .'.join(_FORMATS)}.")
    if request.loss in ("probit", "cloglog"):
        raise UsageError(f"--plot draws odds ratios, which --loss {request.loss} does not have.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise UsageError("--plot needs matplotlib: python -m pip install matplotlib") from None


def draw(request: Request, result: Any, per: Mapping[str, float], wording: dict[str, Any]) -> None:
    from jaxlogit.plots.intervals import forest

    _pyplot()
    methods: dict[str, Any] = {"method": request.fit_method}
    if request.bootstrap:
        methods = {"method": request.bootstrap_method, "fit_method": request.fit_method}
    ax = forest(result, level=request.confidence, per=per or None, **methods, **wording)
    _save(ax.figure, request)


def draw_evaluation(request: Request, result: Any) -> None:
    from jaxlogit.evaluation.thresholds import decision_curve, roc
    from jaxlogit.plots.evaluation import calibration

    figure, axes = _pyplot().subplots(1, 3, figsize=(12.5, 4.2), layout="constrained")
    for plot, ax in zip((calibration, roc, decision_curve), axes, strict=True):
        plot(result, ax=ax)
    _save(figure, request)


def _pyplot() -> Any:
    import matplotlib

    matplotlib.use("agg")  # needs no display
    from matplotlib import pyplot

    return pyplot


def _save(figure: Any, request: Request) -> None:
    path = Path(os.path.expanduser(str(request.plot)))
    picture = io.BytesIO()  # A failure to draw leaves an earlier plot as it was.
    figure.savefig(picture, format=path.suffix[1:].lower(), dpi=200, bbox_inches="tight")
    _pyplot().close(figure)
    try:
        path.write_bytes(picture.getvalue())
    except OSError as error:
        raise DataError(f"Cannot write the --plot file {path}: {error.strerror}.") from None
