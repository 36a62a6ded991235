"""What was asked for, and the combinations that are refused before any file is read."""

import math
import os
from collections.abc import Mapping
from typing import Any

from jaxlogit.cli import declarations
from jaxlogit.cli.streams import decoded


class UsageError(Exception):
    """The options contradict each other, or one of them would have no effect."""


class Invocation:
    """The records of one command. An option that the command does not take has its default."""

    def __init__(self, parsed: Mapping[str, Any]) -> None:
        self.source = declarations.SourceOptions(parsed)
        self.intervals = declarations.IntervalOptions(parsed)
        self.terms = declarations.TermOptions(parsed)
        self.effects = declarations.EffectOptions(parsed)
        self.likelihood = declarations.LikelihoodOptions(parsed)
        self.sampling = declarations.SamplingOptions(parsed)
        self.penalty = declarations.PenaltyOptions(parsed)
        self.solver = declarations.SolverOptions(parsed)
        self.output = declarations.OutputOptions(parsed)
        self.reading = declarations.ReadingOptions(parsed)
        _check_model(self)
        _check_intervals(self)
        _check_effects(self)
        _check_outputs(self)

    @property
    def units(self) -> list[tuple[str, float]]:
        """Each term of --per, with its number of units."""
        usage = "--per takes a term and a number other than zero, as in --per age=10"
        return [name_and_number(text, usage, may_be_zero=False) for text in self.terms.per]


def name_and_number(text: str, usage: str, may_be_zero: bool) -> tuple[str, float]:
    """The two sides of a setting such as age=10."""
    name, _, written = decoded(text).rpartition("=")
    try:
        size = float(written)
    except ValueError:
        size = math.nan
    is_valid = math.isfinite(size) and (size != 0 or may_be_zero)
    _refuse(not (name.strip() and is_valid), f"{usage}, not {text!r}.")
    return name.strip(), size


def _refuse(wrong: object, message: str) -> None:
    if wrong:
        raise UsageError(message)


def _check_model(asked: Invocation) -> None:
    source, sampling, penalty = asked.source, asked.sampling, asked.penalty
    _refuse(
        source.model is None and "~" in source.file[1:] and "~" not in (source.formula or ""),
        "The file comes first, and then the formula in quotes.",
    )
    _refuse(
        source.name and not len(set(source.name)) == len(source.name) == len(source.formulas),
        "Give each formula its own --name, in the same order, or give none.",
    )
    _refuse(
        source.formulas and asked.intervals.bootstrap and asked.intervals.fit_method,
        "With --bootstrap the table has only the bootstrap's intervals. Leave out --interval.",
    )
    shrinks = penalty.penalty in ("l1", "l2", "elasticnet")
    if not shrinks:
        _refuse(penalty.alpha is not None, "--alpha needs --penalty l1, l2 or elasticnet.")
        _refuse(penalty.standardize, "--standardize needs --penalty l1, l2 or elasticnet.")
    _refuse(
        shrinks and penalty.alpha is None,
        f"--penalty {penalty.penalty} needs its strength, as in --alpha 0.01.",
    )
    _refuse(not 0 <= (penalty.alpha or 0) < math.inf, "--alpha must be finite and not negative.")
    _refuse(penalty.prior and penalty.penalty, "Give only one of --prior and --penalty.")
    _refuse("prior_scale" in penalty.given and not penalty.prior, "--prior-scale needs --prior.")
    _refuse(not 0 < penalty.prior_scale < math.inf, "--prior-scale must be finite and positive.")
    if "l1_ratio" in penalty.given:
        _refuse(penalty.penalty != "elasticnet", "--l1-ratio needs --penalty elasticnet.")
        _refuse(not 0 <= penalty.l1_ratio <= 1, "--l1-ratio must be between 0 and 1.")
    _refuse(
        (sampling.weights, sampling.freq_weights, sampling.sampling_weights).count(None) < 2,
        "Give only one of --weights, --freq-weights and --sampling-weights.",
    )
    _refuse(
        penalty.is_shrunk and sampling.cov,
        "A penalised fit has no valid standard errors. Leave out --cov, and use --bootstrap 2000.",
    )
    _refuse(
        penalty.is_shrunk and sampling.cluster and not asked.intervals.bootstrap,
        "With this penalty, --cluster affects only the bootstrap. Add --bootstrap 2000.",
    )


def _check_intervals(asked: Invocation) -> None:
    intervals, sampling, penalty = asked.intervals, asked.sampling, asked.penalty
    _refuse(not 0 < intervals.level < 1, "--level must be between 0 and 1, as in --level 0.95.")
    _refuse(
        set(intervals.interval) - {intervals.fit_method, intervals.bootstrap_method},
        "--interval takes one of wald and profile, and one of bca, percentile, basic and debiased.",
    )
    if not intervals.bootstrap:
        _refuse("seed" in intervals.given, "--seed needs --bootstrap N.")
        method = intervals.bootstrap_method
        _refuse(method, f"--interval {method} needs --bootstrap N.")
    _refuse(
        sampling.strata and not (intervals.bootstrap or sampling.is_survey),
        "--strata needs --bootstrap N or, for a survey, --sampling-weights, --cluster, --fpc or "
        "--cov survey.",
    )
    if penalty.is_shrunk:
        _refuse(
            intervals.fit_method
            or (not intervals.bootstrap and ("level" in intervals.given or asked.output.plot)),
            "A penalised fit has intervals, for --interval, --level or --plot, only from the "
            "bootstrap: use --bootstrap 2000.",
        )
    _refuse(
        intervals.bootstrap_method == "debiased" and not penalty.is_shrunk,
        "--interval debiased needs --penalty l1, l2 or elasticnet.",
    )
    _refuse(
        penalty.penalty == "firth" and intervals.bootstrap and not intervals.bootstrap_method,
        "The bootstrap of a Firth fit does not cover. Leave out --bootstrap for profile intervals, "
        "or add --interval percentile for the spread of the resamples.",
    )
    robust = {
        "--cluster": bool(sampling.cluster),
        "--fpc": sampling.fpc is not None,
        "--sampling-weights": sampling.sampling_weights is not None,
        f"--cov {sampling.cov}": sampling.cov not in (None, "model"),
    }
    for name in (name for name, given in robust.items() if given):
        _refuse(
            intervals.fit_method == "profile",
            f"Profile intervals would ignore {name}. Use --interval wald.",
        )
        _refuse(
            penalty.penalty == "firth",
            f"--penalty firth is not valid with {name}. Leave one out. For separated data, merge "
            "rare categories.",
        )


def _check_effects(asked: Invocation) -> None:
    effects, intervals = asked.effects, asked.intervals
    _refuse(effects.against is not None and not effects.of, "--against needs --of COLUMN.")
    _refuse(
        effects.by and not effects.has_intervals, "--by needs --of, --risks or --marginal-effects."
    )
    _refuse(effects.at and not (effects.of or effects.risks), "--at needs --of or --risks.")
    _refuse(any("=" not in text for text in effects.at), "--at takes values, as in --at age=20,30.")
    _refuse(
        asked.source.imputation
        and (intervals.bootstrap or intervals.fit_method == "profile" or asked.penalty.is_shrunk),
        "--imputation pools Wald errors. Leave out --bootstrap, --interval profile and --alpha.",
    )
    tests = (effects.checks, effects.tests, asked.likelihood.parallel_tests, effects.joint_test)
    count = sum(map(bool, (*tests, effects.of, effects.risks, effects.marginal_effects)))
    _refuse(
        count and asked.output.format == "csv" and (count > 1 or asked.output.predict),
        "--format csv holds one table, so give one of --checks, --tests, --joint-test, --of, "
        "--risks, --marginal-effects and --predict. Or use --format json.",
    )


def _check_outputs(asked: Invocation) -> None:
    output, terms = asked.output, asked.terms
    _refuse(
        asked.units and asked.likelihood.loss in ("probit", "cloglog", "ordinal_probit"),
        f"--per scales odds ratios, which --loss {asked.likelihood.loss} does not have.",
    )
    for text in terms.label:
        _refuse(
            "=" not in text, f"--label takes a name and its text, as in lwt=Weight, not {text!r}."
        )
    _refuse(
        terms.label
        and output.format in ("csv", "json")
        and not (output.plot or output.residual_plot),
        f"--format {output.format} keeps the model's own names. Leave out --label.",
    )
    if output.residual_plot is not None:
        others = (os.path.realpath(name) for name in (output.plot, output.save) if name)
        _refuse(
            os.path.realpath(output.residual_plot) in others,
            "--residual-plot names the same file as --plot or --save. Choose another name.",
        )
        _refuse(
            asked.source.imputation or asked.likelihood.loss == "conditional",
            "--residual-plot needs each row's own risk, so neither --imputation nor matched sets.",
        )
    if output.save is not None:
        _refuse(output.save == "-", "--save needs the name of a file.")
        _refuse(
            output.plot and os.path.realpath(output.plot) == os.path.realpath(output.save),
            "--save and --plot name the same file. Choose another name for one.",
        )
    _refuse(output.save_groups and output.save is None, "--save-groups needs --save FILE.")
    predicts = output.predict is not None or asked.source.model is not None
    for name in ("population", "keep", "intervals"):
        _refuse(getattr(output, name) and not predicts, f"--{name} needs --predict NEW.")
    if "threshold" in output.given:
        _refuse(not predicts, "--threshold needs --predict NEW.")
        _refuse(
            asked.likelihood.loss.startswith(("softmax", "ordinal")),
            "--threshold is for an outcome with two values.",
        )
        _refuse(not 0 <= output.threshold <= 1, "--threshold must be between 0 and 1.")
    _refuse(
        asked.source.file == output.predict == "-",
        "Standard input can be the data or the --predict file, but not both.",
    )
    if output.predict is not None and output.format == "csv" and output.plot is None:
        given = asked.intervals.given | terms.given | asked.sampling.given
        saved = () if output.save else ("cov", "cluster")
        limits = () if output.intervals else ("bootstrap", "interval", "level", *saved)
        for name in (*limits, "per", "term"):
            _refuse(
                name in given,
                f"--format csv with --predict holds only the predictions, which --{name} does not "
                "change. Leave it out, or use --format json for both.",
            )
