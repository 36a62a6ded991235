"""Each option's name, type and help."""

from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option


def _one_of(text: str) -> Any:
    return Option(help=text, case_sensitive=False)


def _interval(text: str) -> Any:
    return Option("--interval", "--method", metavar="METHOD", help=text, case_sensitive=False)


def _column(text: str) -> Any:
    return Option(metavar="COLUMN", help=text)


Formats = StrEnum("Formats", "text json csv markdown latex html")
Losses = StrEnum(
    "Losses", "logistic softmax probit cloglog poisson ordinal ordinal_probit conditional"
)
TableLosses = StrEnum("TableLosses", "logistic ordinal conditional")
Penalties = StrEnum("Penalties", "l1 l2 elasticnet firth")
TablePenalties = StrEnum("TablePenalties", "firth")
Intervals = StrEnum("Intervals", "wald profile percentile basic bca debiased")
TableIntervals = StrEnum("TableIntervals", "wald profile")
Covariances = StrEnum(
    "Covariances",
    {
        "model": "model",
        "HC0": "HC0",
        "HC1": "HC1",
        "HC2": "HC2",
        "HC3": "HC3",
        "CR2": "CR2",
        "CR3": "CR3",
        "survey": "survey",
    },
)

File = Annotated[
    str,
    Argument(metavar="FILE", help="Text, Excel, Parquet, Stata, SPSS or SAS; - is standard input."),
]
Formula = Annotated[str, Argument(metavar="FORMULA", help='In quotes, as in "low ~ age + race".')]
Model = Annotated[str, Argument(metavar="MODEL", help="A file that jaxlogit fit --save wrote.")]

Loss = Annotated[
    Losses,
    _one_of(
        "The model: softmax for several classes, ordinal for ordered ones, conditional for matched "
        "sets, poisson for risk ratios. (1 | group) in the formula adds random effects."
    ),
]
TableLoss = Annotated[
    TableLosses, _one_of("ordinal for ordered classes, conditional for matched sets.")
]
Levels = Annotated[
    list[str] | None,
    Option(
        metavar="A,B,C", help="An ordinal outcome's values, lowest first. Or repeat it for each."
    ),
]
Nonparallel = Annotated[
    list[str] | None,
    Option(metavar="TERM", help="Give this term a slope for each threshold. May be repeated."),
]
ParallelTests = Annotated[
    bool, Option("--parallel-tests", help="Test each term of an ordinal model for one slope.")
]
Within = Annotated[str | None, _column("The matched sets of --loss conditional.")]
Nodes = Annotated[
    int | None,
    Option(metavar="N", min=1, help="Of the quadrature; 1 is Laplace. Default: as many as needed."),
]
Fixed = Annotated[
    list[str] | None, Option(metavar="TERM=VALUE", help="Hold a coefficient. May be repeated.")
]
Population = Annotated[
    bool, Option("--population", help="Predict the population's mean, even in a fitted group.")
]
Event = Annotated[
    str | None,
    Option(metavar="LABEL", help="The outcome that counts as the event. Default: 1, true or yes."),
]
Reference = Annotated[
    str | None, Option(metavar="LABEL", help="The class that softmax compares the others with.")
]
Trials = Annotated[str | None, _column("Trials in each row. The outcome then counts the events.")]
Offset = Annotated[str | None, _column("Added to the linear predictor, with coefficient 1.")]
FreqWeights = Annotated[str | None, _column("Frequency weights: the same as repeating rows.")]
Weights = Annotated[
    str | None, _column("Short for --freq-weights, for whole counts. Not for survey weights.")
]
SamplingWeights = Annotated[
    str | None, _column("Survey or inverse-probability weights, with robust errors.")
]
Cluster = Annotated[
    list[str] | None,
    _column(
        "Groups of correlated rows, such as sites. Repeat it for one label from several columns."
    ),
]
Cov = Annotated[
    Covariances | None,
    _one_of("The errors. Default with clusters or survey weights: CR2; with strata: survey."),
]

Penalty = Annotated[Penalties | None, _one_of("firth gives finite estimates for separated data.")]
TablePenalty = Annotated[TablePenalties | None, _one_of("Finite estimates for separated data.")]
Alpha = Annotated[float | None, Option(metavar="A", help="The strength of l1, l2 or elasticnet.")]
L1Ratio = Annotated[
    float | None, Option(metavar="R", help="The share of l1 in elasticnet. Default: 0.5.")
]
Standardize = Annotated[
    bool, Option("--standardize", help="Penalise each slope per standard deviation of its column.")
]
MaxSteps = Annotated[int | None, Option(metavar="N", min=1, help="A limit on the solver's steps.")]

Interval = Annotated[
    list[Intervals] | None,
    _interval(
        "For the fit: wald (the default) or profile (the default with firth). For the bootstrap: "
        "bca (the default), percentile, basic, or debiased (the default with a penalty). "
        "Give it twice to choose both."
    ),
]
TableInterval = Annotated[
    list[TableIntervals] | None,
    _interval("wald (the default) or profile (the default with firth)."),
]
Level = Annotated[float | None, Option(metavar="P", help="The confidence level. Default: 0.95.")]
Per = Annotated[
    list[str] | None,
    Option(metavar="TERM=UNITS", help="An odds ratio for several units. May be repeated."),
]
Label = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=TEXT",
        help="Rename a column, a term or a level such as race[white]. May be repeated.",
    ),
]
Term = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Show only this term or column. May be repeated."),
]
Outcome = Annotated[str | None, _column("What happened. Default: the model's own outcome.")]
EvaluationPlot = Annotated[
    str | None,
    Option(
        metavar="FILE", help="Save the calibration, ROC and decision curves as .png, .svg or .pdf."
    ),
]
Bootstrap = Annotated[
    int | None, Option(metavar="N", min=1, help="Add intervals from N resamples, such as 2000.")
]
Seed = Annotated[int | None, Option(metavar="N", min=0, help="Fixes the resamples. Default: 0.")]
Strata = Annotated[
    str | None,
    _column("A survey's strata. Without weights, clusters or --fpc, only the bootstrap uses them."),
]
Fpc = Annotated[str | None, _column("The units in each stratum's population, or the share drawn.")]
Subset = Annotated[
    str | None,
    Option(
        metavar="CONDITION", help='The rows to fit, as in "age >= 18". Others stay in a survey.'
    ),
]
Imputation = Annotated[str | None, _column("Numbers the stacked copies of imputed data, to pool.")]
Groups = Annotated[str, Argument(metavar="COLUMN", help="Each of its groups gets a fit.")]

Tests = Annotated[bool, Option("--tests", help="Add a Wald test of each term.")]
JointTest = Annotated[
    list[str] | None, Option(metavar="TERM", help="Repeat it to test several terms together.")
]
Of = Annotated[str | None, _column("Add its odds ratios, through interactions and splines.")]
Against = Annotated[str | None, Option(metavar="VALUE", help="The reference value of --of.")]
Risks = Annotated[
    list[str] | None, _column("Add risks at its values, with their ratios. May be repeated.")
]
By = Annotated[list[str] | None, _column("Subgroups for --of and --risks. May be repeated.")]
At = Annotated[
    list[str] | None,
    Option(metavar="COLUMN=VALUES", help="Values for --of, --by or --risks, as in age=20,30."),
]

Format = Annotated[Formats, _one_of("How the results are written to standard output.")]
Plot = Annotated[
    str | None, Option(metavar="FILE", help="Save a forest plot as .png, .svg or .pdf.")
]
Save = Annotated[
    str | None, Option(metavar="FILE", help="Save the model as JSON, for jaxlogit predict.")
]
Predict = Annotated[
    str | None, Option(metavar="NEW", help="Predict the outcome for each row of this file.")
]
Threshold = Annotated[
    float | None,
    Option(metavar="P", help="Predict the event from this probability up. Default: 0.5."),
]

Decimal = Annotated[str | None, Option(metavar="MARK", help='The decimal mark, "." or ",".')]
Separator = Annotated[
    str | None, Option(metavar="CHAR", help='The character between cells, "tab" or "space".')
]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The text encoding, such as cp1250.")]
Sheet = Annotated[
    str | None, Option(metavar="NAME", help="An Excel sheet's name, or its position from 1.")
]
Missing = Annotated[
    list[str] | None,
    Option(metavar="MARK", help="A missing value, in place of the usual marks. May be repeated."),
]
