"""The commands and their help."""

from enum import Enum
from typing import Annotated, Any

import typer

from jaxlogit import __version__
from jaxlogit.cli import declarations as o
from jaxlogit.cli.destinations import require_writable
from jaxlogit.cli.drawing import check_plot
from jaxlogit.cli.invocation import Invocation
from jaxlogit.cli.startup import load_library
from jaxlogit.cli.streams import write

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        write(f"jaxlogit {__version__}\n", as_file=False)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Logistic regression, with a fast bootstrap.

    \b
    Examples:
      jaxlogit fit births.csv "low ~ age + race + smoke" --bootstrap 2000
      jaxlogit table births.csv "low ~ age + race + smoke" --format markdown
      jaxlogit fit --help
    """


@app.command()
def fit(
    context: typer.Context,
    file: o.File,
    formula: o.Formula,
    bootstrap: o.Bootstrap = None,
    seed: o.Seed = None,
    interval: o.Interval = None,
    level: o.Level = None,
    per: o.Per = None,
    label: o.Label = None,
    term: o.Term = None,
    tests: o.Tests = False,
    joint_test: o.JointTest = None,
    of: o.Of = None,
    against: o.Against = None,
    risks: o.Risks = None,
    by: o.By = None,
    at: o.At = None,
    imputation: o.Imputation = None,
    loss: o.Loss = o.Losses.logistic,
    levels: o.Levels = None,
    nonparallel: o.Nonparallel = None,
    parallel_tests: o.ParallelTests = False,
    within: o.Within = None,
    nodes: o.Nodes = None,
    fixed: o.Fixed = None,
    event: o.Event = None,
    reference: o.Reference = None,
    trials: o.Trials = None,
    offset: o.Offset = None,
    freq_weights: o.FreqWeights = None,
    weights: o.Weights = None,
    sampling_weights: o.SamplingWeights = None,
    cluster: o.Cluster = None,
    strata: o.Strata = None,
    fpc: o.Fpc = None,
    subset: o.Subset = None,
    cov: o.Cov = None,
    penalty: o.Penalty = None,
    alpha: o.Alpha = None,
    l1_ratio: o.L1Ratio = None,
    standardize: o.Standardize = False,
    max_steps: o.MaxSteps = None,
    format: o.Format = o.Formats.text,
    plot: o.Plot = None,
    save: o.Save = None,
    predict: o.Predict = None,
    population: o.Population = False,
    threshold: o.Threshold = None,
    decimal: o.Decimal = None,
    separator: o.Separator = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    missing: o.Missing = None,
) -> None:
    """Fit a model, and print its odds ratios with their intervals.

    \b
    Examples:
      jaxlogit fit births.csv "low ~ age + race + smoke" --bootstrap 2000
      jaxlogit fit births.csv "low ~ lwt + smoke" --per lwt=10 --interval profile
      jaxlogit fit trial.xlsx "status ~ dose" --event cured --penalty firth
      jaxlogit fit births.csv "low ~ age" --predict new.csv --format csv
    """
    asked = _start(**locals())
    from jaxlogit.cli.running import run_fit

    run_fit(asked)


@app.command()
def table(
    context: typer.Context,
    file: o.File,
    formula: o.Formula,
    interval: o.TableInterval = None,
    level: o.Level = None,
    per: o.Per = None,
    label: o.Label = None,
    term: o.Term = None,
    loss: o.TableLoss = o.TableLosses.logistic,
    levels: o.Levels = None,
    within: o.Within = None,
    event: o.Event = None,
    trials: o.Trials = None,
    offset: o.Offset = None,
    freq_weights: o.FreqWeights = None,
    weights: o.Weights = None,
    sampling_weights: o.SamplingWeights = None,
    cluster: o.Cluster = None,
    strata: o.Strata = None,
    fpc: o.Fpc = None,
    subset: o.Subset = None,
    cov: o.Cov = None,
    penalty: o.TablePenalty = None,
    format: o.Format = o.Formats.text,
    decimal: o.Decimal = None,
    separator: o.Separator = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    missing: o.Missing = None,
) -> None:
    """Print crude and adjusted odds ratios side by side.

    \b
    Examples:
      jaxlogit table births.csv "low ~ lwt + race + smoke" --per lwt=10
      jaxlogit table births.csv "low ~ lwt + race + smoke" --format latex > table.tex
    """
    asked = _start(**locals())
    from jaxlogit.cli.running import run_table

    run_table(asked)


@app.command()
def many(
    context: typer.Context,
    file: o.File,
    formula: o.Formula,
    groups: o.Groups,
    level: o.Level = None,
    loss: o.Loss = o.Losses.logistic,
    event: o.Event = None,
    reference: o.Reference = None,
    trials: o.Trials = None,
    offset: o.Offset = None,
    freq_weights: o.FreqWeights = None,
    format: o.Format = o.Formats.text,
    decimal: o.Decimal = None,
    separator: o.Separator = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    missing: o.Missing = None,
) -> None:
    """Fit the model to each group of rows, with intervals and p-values.

    \b
    Example:
      jaxlogit many births.csv "low ~ smoke + lwt" race --format csv
    """
    asked = _start(**locals())
    from jaxlogit.cli.running import run_many

    run_many(asked)


@app.command()
def predict(
    context: typer.Context,
    model: o.Model,
    file: o.File,
    threshold: o.Threshold = None,
    population: o.Population = False,
    format: o.Format = o.Formats.text,
    decimal: o.Decimal = None,
    separator: o.Separator = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    missing: o.Missing = None,
) -> None:
    """Predict the outcome for each row of a file, from a saved model.

    \b
    Examples:
      jaxlogit fit births.csv "low ~ age + race + smoke" --save model.json
      jaxlogit predict model.json new.csv --threshold 0.3 --format csv
    """
    asked = _start(**locals())
    from jaxlogit.cli.running import run_predict

    run_predict(asked)


@app.command()
def evaluate(
    context: typer.Context,
    model: o.Model,
    file: o.File,
    outcome: o.Outcome = None,
    freq_weights: o.FreqWeights = None,
    level: o.Level = None,
    format: o.Format = o.Formats.text,
    plot: o.EvaluationPlot = None,
    decimal: o.Decimal = None,
    separator: o.Separator = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    missing: o.Missing = None,
) -> None:
    """Score a saved model's predictions against the outcomes in a file.

    \b
    Examples:
      jaxlogit fit train.csv "low ~ age + race + smoke" --save model.json
      jaxlogit evaluate model.json test.csv --plot curves.png
    """
    asked = _start(**locals())
    from jaxlogit.cli.running import run_evaluate

    run_evaluate(asked)


def _start(context: typer.Context, **given: Any) -> Invocation:
    asked = Invocation(
        **{name: _plain(value) for name, value in given.items() if value is not None}
    )
    check_plot(asked)
    if asked.save is not None:
        require_writable(asked, "--save", asked.save)
    if context.obj:  # The process is the command's own.
        load_library()
    return asked


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_plain, value))
    return value.value if isinstance(value, Enum) else value
