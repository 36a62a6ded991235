"""The commands and their help."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer

from jaxlogit import __version__
from jaxlogit.cli import declarations as declared
from jaxlogit.cli.declaring import Declaration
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


def _command(*groups: list[Declaration]) -> Callable[[Callable[[Invocation], None]], Any]:
    """Make a command that takes these groups of options, which its help lists in this order."""
    parameters = [Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context)]
    parameters += [each.parameter() for group in groups for each in group]

    def register(run: Callable[[Invocation], None]) -> Any:
        def start(context: typer.Context, **parsed: Any) -> None:
            asked = Invocation(parsed)
            check_plot(asked)
            if asked.output.save is not None:
                require_writable(asked, "--save", asked.output.save)
            if context.obj:  # The process is the command's own.
                load_library()
            run(asked)

        # Typer finds a command's options in its signature.
        vars(start)["__signature__"] = Signature(parameters)
        return app.command(run.__name__, help=run.__doc__)(start)

    return register


@_command(
    declared.SourceOptions.options("file", "formula"),
    declared.IntervalOptions.options(),
    declared.TermOptions.options(),
    declared.EffectOptions.options(),
    declared.SourceOptions.options("imputation"),
    declared.LikelihoodOptions.options(),
    declared.SamplingOptions.options(),
    declared.PenaltyOptions.options(),
    declared.SolverOptions.options(),
    declared.OutputOptions.options(),
    declared.ReadingOptions.options(),
)
def fit(asked: Invocation) -> None:
    """Fit a model, and print its odds ratios with their intervals.

    \b
    Examples:
      jaxlogit fit births.csv "low ~ age + race + smoke" --bootstrap 2000
      jaxlogit fit births.csv "low ~ lwt + smoke" --per lwt=10 --interval profile
      jaxlogit fit trial.xlsx "status ~ dose" --event cured --penalty firth
      jaxlogit fit births.csv "low ~ age" --predict new.csv --format csv
    """
    from jaxlogit.cli.running import run_fit

    run_fit(asked)


@_command(
    declared.SourceOptions.options("file", "formula"),
    declared.Variants.options("interval"),
    declared.IntervalOptions.options("level"),
    declared.TermOptions.options(),
    declared.SourceOptions.options("imputation"),
    declared.Variants.options("loss"),
    declared.LikelihoodOptions.options(
        "levels", "within", "event", "reference", "trials", "offset"
    ),
    declared.SamplingOptions.options(),
    declared.Variants.options("penalty"),
    declared.OutputOptions.options("format", "plot"),
    declared.ReadingOptions.options(),
)
def table(asked: Invocation) -> None:
    """Print crude and adjusted odds ratios side by side.

    \b
    Examples:
      jaxlogit table births.csv "low ~ lwt + race + smoke" --per lwt=10
      jaxlogit table births.csv "low ~ lwt + race + smoke" --format latex > table.tex
    """
    from jaxlogit.cli.running import run_table

    run_table(asked)


@_command(
    declared.SourceOptions.options("file", "formulas", "name"),
    declared.IntervalOptions.options(),
    declared.TermOptions.options(),
    declared.SourceOptions.options("imputation"),
    declared.LikelihoodOptions.options(
        "loss", "levels", "within", "nodes", "likelihood", "event", "reference", "trials", "offset"
    ),
    declared.SamplingOptions.options(),
    declared.PenaltyOptions.options(),
    declared.OutputOptions.options("format", "plot"),
    declared.ReadingOptions.options(),
)
def models(asked: Invocation) -> None:
    """Print several models side by side, with N, events and AIC.

    \b
    Example:
      jaxlogit models births.csv "low ~ smoke" "low ~ smoke + age" --name Crude --name Adjusted
    """
    from jaxlogit.cli.running import run_models

    run_models(asked)


@_command(
    declared.SourceOptions.options("file", "formula", "groups"),
    declared.IntervalOptions.options("level"),
    declared.LikelihoodOptions.options("loss", "event", "reference", "trials", "offset"),
    declared.SamplingOptions.options("freq_weights"),
    declared.OutputOptions.options("format"),
    declared.ReadingOptions.options(),
)
def many(asked: Invocation) -> None:
    """Fit the model to each group of rows, with intervals and p-values.

    \b
    Example:
      jaxlogit many births.csv "low ~ smoke + lwt" race --format csv
    """
    from jaxlogit.cli.running import run_many

    run_many(asked)


@_command(
    declared.SourceOptions.options("model", "file"),
    declared.OutputOptions.options("keep", "intervals"),
    declared.IntervalOptions.options("level"),
    declared.OutputOptions.options("threshold", "population", "format"),
    declared.ReadingOptions.options(),
)
def predict(asked: Invocation) -> None:
    """Predict the outcome for each row of a file, from a saved model.

    \b
    Examples:
      jaxlogit fit births.csv "low ~ age + race + smoke" --save model.json
      jaxlogit predict model.json new.csv --threshold 0.3 --format csv
      jaxlogit predict model.json new.csv --keep id --intervals
    """
    from jaxlogit.cli.running import run_predict

    run_predict(asked)


@_command(
    declared.SourceOptions.options("model", "file", "outcome", "compare"),
    declared.Variants.options("threshold"),
    declared.SamplingOptions.options("freq_weights", "sampling_weights", "cluster"),
    declared.IntervalOptions.options("level"),
    declared.OutputOptions.options("population", "format"),
    declared.Variants.options("plot"),
    declared.ReadingOptions.options(),
)
def evaluate(asked: Invocation) -> None:
    """Score a saved model's predictions against the outcomes in a file.

    \b
    Examples:
      jaxlogit fit train.csv "low ~ age + race + smoke" --save model.json
      jaxlogit evaluate model.json test.csv --plot curves.png
      jaxlogit evaluate model.json test.csv --threshold 0.3 --compare smaller.json
    """
    from jaxlogit.cli.running import run_evaluate

    run_evaluate(asked)
