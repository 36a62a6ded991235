"""From the verdicts at each point to problems and notes, in words."""

import numpy as np

from jaxlogit.derivatives.comparison import Comparison, Finding, Verdict, is_proven, where
from jaxlogit.derivatives.mistakes import Evidence, named_mistake, unnamed_mistake
from jaxlogit.derivatives.subject import Subject
from jaxlogit.names import listing

_STABLE = "jax.nn.log_sigmoid(z) and jax.nn.log_sigmoid(-z) give log p and log(1 − p) safely."

_MESSAGES = {
    Verdict.FUNCTION_NOT_FINITE: (
        "The function is not finite {where}, so nothing can be checked there. It overflows or "
        "leaves its domain: exp(z) overflows beyond z = 709, and 1 − sigmoid(z) rounds to 0 "
        "beyond z = 37. " + _STABLE
    ),
    Verdict.AUTODIFF_NOT_FINITE: (
        "Autodiff's {name} is not finite {where}, although the function is.{support} An "
        "intermediate value overflows or has an infinite slope, perhaps in the unused branch of "
        "a jnp.where, which autodiff also follows."
    ),
    Verdict.AUTODIFF_WRONG: (
        "Autodiff's {name} is wrong {where}: finite differences contradict it.{support} Autodiff "
        "follows how the function is spelled. At the kink of an abs, maximum, clip or where it "
        "picks a side, even if the kinks cancel in the sum. An overflow, a stop_gradient or a "
        "custom derivative rule can also mislead it."
    ),
    Verdict.KINK: (
        "There is a kink {where}: the slopes to the left and right differ, so no {name} exists "
        "there, and autodiff's value is only a convention."
    ),
    Verdict.NO_SLOPE: (
        "Neither autodiff nor finite differences find a finite {name} {where}. The function "
        "overflows nearby, turns vertical or reaches the edge of its domain."
    ),
    Verdict.HAND_NOT_FINITE: (
        "The hand {name} is not finite {where}, although autodiff's is. Look for an overflow or "
        "0/0, as in exp(z)/(1 + exp(z))."
    ),
    Verdict.NOISY: (
        "The function has lost too many digits {where} to tell the hand {name} from autodiff's; "
        "they agree elsewhere. Look for a subtraction such as 1 − sigmoid(z). " + _STABLE
    ),
}


# What the size of a number causes. It says nothing against a formula that is right elsewhere.
_OF_OVERFLOW = {
    Verdict.FUNCTION_NOT_FINITE,
    Verdict.AUTODIFF_NOT_FINITE,
    Verdict.NO_SLOPE,
    Verdict.HAND_NOT_FINITE,
    Verdict.NOISY,
}
_UNBOUNDED = (
    " If the function is meant as a loss, suspect the function: it is negative in places and "
    "keeps falling, which no negative log-probability does. Check the sign of each term: "
    "(1 − y)·log(1 − p), not (y − 1)·log(1 − p)."
)


def explain(
    findings: dict[str, list[Finding]], subject: Subject, is_unbounded: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The problems, which fail the check, and the notes, which do not."""
    problems: list[str] = []
    notes: list[str] = []
    was_judged = subject.has_formula and all(map(_was_judged, findings.values()))
    for name, found in findings.items():
        for verdict in Verdict:
            group = [finding for finding in found if finding.verdict is verdict]
            if not group or verdict in (Verdict.AGREE, Verdict.SKIPPED):
                continue
            comparisons = [finding.comparison for finding in group]
            if verdict is Verdict.HAND_DIFFERS:
                right = [f.comparison for f in found if f.verdict is Verdict.AGREE]
                message = _mistake(Evidence(name, subject, comparisons, right), is_unbounded)
            elif verdict is Verdict.WRONG_SHAPE:
                message = f"The hand {name} has the wrong shape: {comparisons[0].wrong_shape}"
            else:
                message = _MESSAGES[verdict].format(
                    name=name, where=where(comparisons), support=_support(name, comparisons)
                )
            if any(finding.fails for finding in group):
                problems.append(message)
            elif not (was_judged and verdict in _OF_OVERFLOW):
                notes.append(message)
    if held := subject.coordinates.held:
        notes.append(
            f"Held fixed and not checked: {listing(held)}. Only floats are differentiated, and "
            "only those for which the hand gradient is not None."
        )
    return tuple(dict.fromkeys(problems)), tuple(dict.fromkeys(notes))


def _was_judged(found: list[Finding]) -> bool:
    return is_proven(found) or any(finding.fails for finding in found)


def _mistake(evidence: Evidence, is_unbounded: bool) -> str:
    if named := named_mistake(evidence):
        return named
    entries = evidence.entries
    is_widespread = evidence.order == 1 and (entries.sum() > 1 or entries.size == 1)
    return unnamed_mistake(evidence) + (_UNBOUNDED if is_unbounded and is_widespread else "")


def _support(name: str, comparisons: list[Comparison]) -> str:
    """What finite differences alone say of the hand derivative, where autodiff is of no use."""
    hands = [(c, c.hand) for c in comparisons if c.hand is not None]
    if any(c.overruled(hand).any() for c, hand in hands):
        return f" The hand {name} does not match finite differences there either."
    if hands and all(np.isfinite(hand + c.numeric.error).all() for c, hand in hands):
        return f" The hand {name} agrees with finite differences there."
    return ""
