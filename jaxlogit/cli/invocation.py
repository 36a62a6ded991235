"""What was asked for, and the combinations that are refused before any file is read."""

import math
import os
from dataclasses import dataclass

from jaxlogit.cli.streams import decoded

_FIT_METHODS = ("wald", "profile")


class UsageError(Exception):
    """The options contradict each other, or one of them would have no effect."""


@dataclass(frozen=True)
class Invocation:
    """The options by name. None stands for one that was not given."""

    file: str
    formula: str = ""
    format: str = "text"
    loss: str = "logistic"
    levels: tuple[str, ...] = ()
    nonparallel: tuple[str, ...] = ()
    parallel_tests: bool = False
    within: str | None = None
    nodes: int | None = None
    fixed: tuple[str, ...] = ()
    population: bool = False
    event: str | None = None
    reference: str | None = None
    trials: str | None = None
    offset: str | None = None
    weights: str | None = None
    freq_weights: str | None = None
    sampling_weights: str | None = None
    cluster: tuple[str, ...] = ()
    cov: str | None = None
    penalty: str | None = None
    alpha: float | None = None
    l1_ratio: float | None = None
    standardize: bool = False
    max_steps: int | None = None
    interval: tuple[str, ...] = ()
    level: float | None = None
    per: tuple[str, ...] = ()
    label: tuple[str, ...] = ()
    term: tuple[str, ...] = ()
    outcome: str | None = None
    bootstrap: int | None = None
    seed: int | None = None
    strata: str | None = None
    fpc: str | None = None
    subset: str | None = None
    imputation: str | None = None
    groups: str | None = None
    tests: bool = False
    joint_test: tuple[str, ...] = ()
    of: str | None = None
    against: str | None = None
    risks: tuple[str, ...] = ()
    by: tuple[str, ...] = ()
    at: tuple[str, ...] = ()
    plot: str | None = None
    save: str | None = None
    model: str | None = None
    predict: str | None = None
    threshold: float | None = None
    decimal: str | None = None
    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _check_model(self)
        _check_intervals(self)
        _check_effects(self)
        _check_outputs(self)

    @property
    def is_shrunk(self) -> bool:
        return bool(self.alpha)

    @property
    def is_survey(self) -> bool:
        """Whether any strata are those of the design, and not only of the bootstrap."""
        return bool(self.sampling_weights or self.cluster or self.fpc or self.cov == "survey")

    @property
    def confidence(self) -> float:
        return 0.95 if self.level is None else self.level

    @property
    def fit_method(self) -> str | None:
        return next((name for name in self.interval if name in _FIT_METHODS), None)

    @property
    def bootstrap_method(self) -> str | None:
        return next((name for name in self.interval if name not in _FIT_METHODS), None)

    @property
    def units(self) -> list[tuple[str, float]]:
        usage = "--per takes a term and a number other than zero, as in --per age=10"
        return [_setting(text, usage, zero=False) for text in self.per]

    @property
    def held(self) -> list[tuple[str, float]]:
        usage = "--fixed takes a coefficient and a number, as in --fixed age=0"
        return [_setting(text, usage, zero=True) for text in self.fixed]


def _setting(text: str, usage: str, zero: bool) -> tuple[str, float]:
    name, _, written = decoded(text).rpartition("=")
    try:
        size = float(written)
    except ValueError:
        size = math.nan
    _refuse(
        not name.strip() or not math.isfinite(size) or not (size or zero),
        f"{usage}, not {text!r}.",
    )
    return name.strip(), size


def _refuse(wrong: object, message: str) -> None:
    if wrong:
        raise UsageError(message)


def _check_model(asked: Invocation) -> None:
    _refuse(
        asked.model is None and "~" in asked.file[1:] and "~" not in asked.formula,
        "The file comes first, and then the formula in quotes.",
    )
    shrinks = asked.penalty in ("l1", "l2", "elasticnet")
    for name, given in (("--alpha", asked.alpha is not None), ("--standardize", asked.standardize)):
        _refuse(given and not shrinks, f"{name} needs --penalty l1, l2 or elasticnet.")
    _refuse(
        shrinks and asked.alpha is None,
        f"--penalty {asked.penalty} needs its strength, as in --alpha 0.01.",
    )
    _refuse(not 0 <= (asked.alpha or 0) < math.inf, "--alpha must be finite and not negative.")
    if asked.l1_ratio is not None:
        _refuse(asked.penalty != "elasticnet", "--l1-ratio needs --penalty elasticnet.")
        _refuse(not 0 <= asked.l1_ratio <= 1, "--l1-ratio must be between 0 and 1.")
    _refuse(
        (asked.weights, asked.freq_weights, asked.sampling_weights).count(None) < 2,
        "Give only one of --weights, --freq-weights and --sampling-weights.",
    )
    _refuse(
        asked.is_shrunk and asked.cov,
        "A penalised fit has no valid standard errors. Leave out --cov, and use --bootstrap 2000.",
    )
    _refuse(
        asked.is_shrunk and asked.cluster and not asked.bootstrap,
        "With this penalty, --cluster affects only the bootstrap. Add --bootstrap 2000.",
    )


def _check_intervals(asked: Invocation) -> None:
    _refuse(not 0 < asked.confidence < 1, "--level must be between 0 and 1, as in --level 0.95.")
    _refuse(
        set(asked.interval) - {asked.fit_method, asked.bootstrap_method},
        "--interval takes one of wald and profile, and one of bca, percentile, basic and debiased.",
    )
    for name, value in (
        ("--seed", asked.seed),
        (f"--interval {asked.bootstrap_method}", asked.bootstrap_method),
    ):
        _refuse(value is not None and not asked.bootstrap, f"{name} needs --bootstrap N.")
    _refuse(
        asked.strata and not (asked.bootstrap or asked.is_survey),
        "--strata needs --bootstrap N or, for a survey, --sampling-weights, --cluster, --fpc or "
        "--cov survey.",
    )
    if asked.is_shrunk:
        _refuse(
            asked.fit_method or (not asked.bootstrap and (asked.level or asked.plot)),
            "A penalised fit has intervals, for --interval, --level or --plot, only from the "
            "bootstrap: use --bootstrap 2000.",
        )
    _refuse(
        asked.bootstrap_method == "debiased" and not asked.is_shrunk,
        "--interval debiased needs --penalty l1, l2 or elasticnet.",
    )
    _refuse(
        asked.penalty == "firth" and asked.bootstrap and not asked.bootstrap_method,
        "The bootstrap of a Firth fit does not cover. Leave out --bootstrap for profile intervals, "
        "or add --interval percentile for the spread of the resamples.",
    )
    robust = {
        "--cluster": bool(asked.cluster),
        "--fpc": asked.fpc is not None,
        "--sampling-weights": asked.sampling_weights is not None,
        f"--cov {asked.cov}": asked.cov not in (None, "model"),
    }
    for name in (name for name, given in robust.items() if given):
        _refuse(
            asked.fit_method == "profile",
            f"Profile intervals would ignore {name}. Use --interval wald.",
        )
        _refuse(
            asked.penalty == "firth",
            f"--penalty firth is not valid with {name}. Leave one out. For separated data, merge "
            "rare categories.",
        )


def _check_effects(asked: Invocation) -> None:
    _refuse(asked.against is not None and not asked.of, "--against needs --of COLUMN.")
    _refuse(
        (asked.by or asked.at) and not (asked.of or asked.risks),
        "--by and --at need --of or --risks.",
    )
    _refuse(any("=" not in text for text in asked.at), "--at takes values, as in --at age=20,30.")
    _refuse(
        asked.imputation and (asked.bootstrap or asked.fit_method == "profile" or asked.is_shrunk),
        "--imputation pools Wald errors. Leave out --bootstrap, --interval profile and --alpha.",
    )
    count = sum(
        map(bool, (asked.tests, asked.parallel_tests, asked.joint_test, asked.of, asked.risks))
    )
    _refuse(
        count and asked.format == "csv" and (count > 1 or asked.predict),
        "--format csv holds one table, so give one of --tests, --joint-test, --of, --risks and "
        "--predict. Or use --format json.",
    )


def _check_outputs(asked: Invocation) -> None:
    _refuse(
        asked.units and asked.loss in ("probit", "cloglog", "ordinal_probit"),
        f"--per scales odds ratios, which --loss {asked.loss} does not have.",
    )
    for text in asked.label:
        _refuse(
            "=" not in text, f"--label takes a name and its text, as in lwt=Weight, not {text!r}."
        )
    _refuse(
        asked.label and asked.format in ("csv", "json") and asked.plot is None,
        f"--format {asked.format} keeps the model's own names. Leave out --label.",
    )
    if asked.save is not None:
        _refuse(asked.save == "-", "--save needs the name of a file.")
        _refuse(
            asked.plot and os.path.realpath(asked.plot) == os.path.realpath(asked.save),
            "--save and --plot name the same file. Choose another name for one.",
        )
    _refuse(
        asked.population and asked.predict is asked.model is None,
        "--population needs --predict NEW.",
    )
    if asked.threshold is not None:
        _refuse(asked.predict is asked.model is None, "--threshold needs --predict NEW.")
        _refuse(
            asked.loss.startswith(("softmax", "ordinal")),
            "--threshold is for an outcome with two values.",
        )
        _refuse(not 0 <= asked.threshold <= 1, "--threshold must be between 0 and 1.")
    _refuse(
        asked.file == asked.predict == "-",
        "Standard input can be the data or the --predict file, but not both.",
    )
    if asked.predict is not None and asked.format == "csv" and asked.plot is None:
        saved = () if asked.save else ("cov", "cluster")
        for name in ("bootstrap", "interval", "level", "per", "term", *saved):
            _refuse(
                getattr(asked, name),
                f"--format csv with --predict holds only the predictions, which --{name} does not "
                "change. Leave it out, or use --format json for both.",
            )
