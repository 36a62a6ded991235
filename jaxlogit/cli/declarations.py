"""Every option and argument, declared once, in the record in which it travels.

A new field of `LikelihoodOptions`, `SamplingOptions` or `SolverOptions` reaches `jl.fit` as the
keyword of the same name. If its metavar is COLUMN, it is first matched with the file's columns.
"""

from jaxlogit.cli.declaring import Record, option

COLUMN = "COLUMN"
_FIT_METHODS = ("wald", "profile")


class SourceOptions(Record):
    """The data and the model. Each command takes only some of these."""

    file: str = option(
        "Text, Excel, Parquet, Stata, SPSS or SAS; - is standard input.", "FILE", is_argument=True
    )
    formula: str | None = option(
        'In quotes, as in "low ~ age + race".', "FORMULA", is_argument=True
    )
    formulas: list[str] = option("One for each model, in quotes.", "FORMULA...", is_argument=True)
    name: list[str] = option("The heading of a model's column. Give one for each.", "TEXT")
    model: str | None = option("A file that jaxlogit fit --save wrote.", "MODEL", is_argument=True)
    groups: str | None = option("Each of its groups gets a fit.", COLUMN, is_argument=True)
    imputation: str | None = option("Numbers the stacked copies of imputed data, to pool.", COLUMN)
    outcome: str | None = option("What happened. Default: the model's own outcome.", COLUMN)
    compare: str | None = option("Another saved model. Add paired tests against it.", "OTHER")


class IntervalOptions(Record):
    bootstrap: int | None = option("Add intervals from N resamples, such as 2000.", "N", min=1)
    seed: int = option("Fixes the resamples.", "N", min=0, default=0)
    interval: list[str] = option(
        "For the fit: wald (the default) or profile (the default with firth). For the bootstrap: "
        "bca (the default), percentile, basic, or debiased (the default with a penalty). "
        "Give it twice to choose both.",
        "METHOD",
        choices="wald profile percentile basic bca debiased",
        alias="--method",
    )
    level: float = option("The confidence level.", "P", default=0.95)

    @property
    def fit_method(self) -> str | None:
        return next((name for name in self.interval if name in _FIT_METHODS), None)

    @property
    def bootstrap_method(self) -> str | None:
        return next((name for name in self.interval if name not in _FIT_METHODS), None)


class TermOptions(Record):
    per: list[str] = option("An odds ratio for several units. May be repeated.", "TERM=UNITS")
    label: list[str] = option(
        "Rename a column, a term or a level such as race[white]. May be repeated.", "NAME=TEXT"
    )
    term: list[str] = option("Show only this term or column. May be repeated.", "NAME")


class EffectOptions(Record):
    checks: bool = option("Add checks of the fit: R2, goodness of fit, VIF, linearity, influence.")
    tests: bool = option("Add a Wald test of each term.")
    joint_test: list[str] = option("Repeat it to test several terms together.", "TERM")
    of: str | None = option("Add its odds ratios, through interactions and splines.", COLUMN)
    against: str | None = option("The reference value of --of.", "VALUE")
    risks: list[str] = option(
        "Add risks at its values, with their ratios. May be repeated.", COLUMN
    )
    marginal_effects: bool = option("Add the mean change in probability with each column.")
    by: list[str] = option(
        "Subgroups for --of, --risks and --marginal-effects. May be repeated.", COLUMN
    )
    at: list[str] = option("Values for --of, --by or --risks, as in age=20,30.", "COLUMN=VALUES")

    @property
    def has_intervals(self) -> bool:
        """Whether a table was asked for that --plot then draws, in place of the model's own."""
        return bool(self.of or self.risks or self.marginal_effects)


class LikelihoodOptions(Record):
    loss: str = option(
        "The model: softmax for several classes, ordinal for ordered ones, conditional for matched "
        "sets, poisson for risk ratios. (1 | group) in the formula adds random effects.",
        choices="logistic softmax probit cloglog poisson ordinal ordinal_probit conditional",
        default="logistic",
    )
    levels: list[str] = option(
        "An ordinal outcome's values, lowest first. Or repeat it for each.", "A,B,C"
    )
    nonparallel: list[str] = option(
        "Give this term a slope for each threshold. May be repeated.", "TERM"
    )
    parallel_tests: bool = option("Test each term of an ordinal model for one slope.")
    within: str | None = option("The matched sets of --loss conditional.", COLUMN)
    nodes: int | None = option(
        "Of the quadrature; 1 is Laplace. Default: as many as needed.", "N", min=1
    )
    fixed: list[str] = option("Hold a coefficient. May be repeated.", "TERM=VALUE")
    bounds: list[str] = option(
        "Keep a coefficient in a range, as in age=0,inf. May be repeated.", "TERM=LOWER,UPPER"
    )
    likelihood: bool = option("Take --loss poisson for a likelihood, with its errors and an AIC.")
    information: str | None = option(
        "For probit and cloglog errors. Default: expected, as in R.", choices="expected observed"
    )
    event: str | None = option(
        "The outcome that counts as the event. Default: 1, true or yes.", "LABEL"
    )
    reference: str | None = option("The class that softmax compares the others with.", "LABEL")
    trials: str | None = option("Trials in each row. The outcome then counts the events.", COLUMN)
    offset: str | None = option("Added to the linear predictor, with coefficient 1.", COLUMN)


class SamplingOptions(Record):
    freq_weights: str | None = option("Frequency weights: the same as repeating rows.", COLUMN)
    weights: str | None = option(
        "Short for --freq-weights, for whole counts. Not for survey weights.", COLUMN
    )
    sampling_weights: str | None = option(
        "Survey or inverse-probability weights, with robust errors.", COLUMN
    )
    cluster: list[str] = option(
        "Groups of correlated rows, such as sites. Repeat it to allow for each; a:b pastes two.",
        COLUMN,
    )
    strata: str | None = option(
        "A survey's strata. Without weights, clusters or --fpc, only the bootstrap uses them.",
        COLUMN,
    )
    fpc: str | None = option("The units in each stratum's population, or the share drawn.", COLUMN)
    subset: str | None = option(
        'The rows to fit, as in "age >= 18". Others stay in a survey.', "CONDITION"
    )
    cov: str | None = option(
        "The errors. Default with clusters or survey weights: CR2; with strata: survey.",
        choices="model quasi HC0 HC1 HC2 HC3 CR2 CR3 survey",
    )

    @property
    def is_survey(self) -> bool:
        """Whether any strata are those of the design, and not only of the bootstrap."""
        return bool(self.sampling_weights or self.cluster or self.fpc or self.cov == "survey")


class PenaltyOptions(Record):
    penalty: str | None = option(
        "firth gives finite estimates for separated data.", choices="l1 l2 elasticnet firth"
    )
    alpha: float | None = option("The strength of l1, l2 or elasticnet.", "A")
    l1_ratio: float = option("The share of l1 in elasticnet.", "R", default=0.5)
    standardize: bool = option("Penalise each slope per standard deviation of its column.")
    prior: str | None = option(
        "For each slope, about zero. It gives finite estimates for separated data, with errors.",
        choices="normal cauchy",
    )
    prior_scale: float = option("The scale of --prior, per unit of a column.", "S", default=2.5)

    @property
    def is_shrunk(self) -> bool:
        return bool(self.alpha)


class SolverOptions(Record):
    max_steps: int | None = option("A limit on the solver's steps.", "N", min=1)


class OutputOptions(Record):
    format: str = option(
        "How the results are written to standard output.",
        choices="text json csv markdown latex html",
        default="text",
    )
    plot: str | None = option("Save a forest plot as .png, .svg or .pdf.", "FILE")
    residual_plot: str | None = option("Save binned residuals as .png, .svg or .pdf.", "FILE")
    save: str | None = option("Save the model as JSON, for jaxlogit predict.", "FILE")
    save_groups: bool = option("Save each group's label and random effects too.")
    predict: str | None = option("Predict the outcome for each row of this file.", "NEW")
    population: bool = option("Predict the population's mean, even in a fitted group.")
    threshold: float = option("Predict the event from this probability up.", "P", default=0.5)
    keep: list[str] = option(
        "Copy this column, such as an ID, into the predictions. May be repeated.", COLUMN
    )
    intervals: bool = option("Give each prediction its confidence interval.")


class ReadingOptions(Record):
    decimal: str | None = option('The decimal mark, "." or ",".', "MARK")
    separator: str | None = option('The character between cells, "tab" or "space".', "CHAR")
    encoding: str | None = option("The text encoding, such as cp1250.", "NAME")
    sheet: str | None = option("An Excel sheet's name, or its position from 1.", "NAME")
    missing: list[str] = option(
        "A missing value, in place of the usual marks. May be repeated.", "MARK"
    )
    text: list[str] = option("A column of codes, to keep as text. May be repeated.", "NAME")


class Variants(Record):
    """Options to which one command gives other choices or help. Their values travel as above."""

    interval: list[str] = option(
        "wald (the default) or profile (the default with firth).",
        "METHOD",
        choices="wald profile",
        alias="--method",
    )
    loss: str = option(
        "softmax for several classes, ordinal for ordered ones, conditional for matched sets, "
        "poisson for risk ratios.",
        choices="logistic softmax poisson ordinal conditional",
        default="logistic",
    )
    penalty: str | None = option("Finite estimates for separated data.", choices="firth")
    plot: str | None = option(
        "Save the calibration, ROC and decision curves as .png, .svg or .pdf.", "FILE"
    )
    threshold: float | None = option(
        "Add the sensitivity, specificity and predictive values at this probability.", "P"
    )


_RECORDS = [record for record in Record.__subclasses__() if record is not Variants]
DECLARED = {each.name: each for record in _RECORDS for each in record.options()}
FIT_KEYWORDS = [
    each.name
    for record in (LikelihoodOptions, SamplingOptions, SolverOptions)
    for each in record.options()
    if each.name not in ("parallel_tests", "weights")  # which `jl.fit` does not have
]
