"""From the pattern of a disagreement to its likely cause, in words."""

from collections.abc import Sequence

import numpy as np

from jaxlogit.derivatives.comparison import Comparison, Finding, Place, Verdict
from jaxlogit.derivatives.subject import Subject

_WHERE = {Place.GIVEN: "at the given point", Place.ZERO: "at zero"}
_WHERE |= {Place.OPPOSITE: "on the opposite side"}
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


def explain(
    findings: dict[str, list[Finding]], subject: Subject, lowest_value: float
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The problems, which fail the check, and the notes, which do not."""
    problems: list[str] = []
    notes: list[str] = []
    for name, found in findings.items():
        for verdict in Verdict:
            group = [finding for finding in found if finding.verdict is verdict]
            if not group or verdict in (Verdict.AGREE, Verdict.SKIPPED):
                continue
            comparisons = [finding.comparison for finding in group]
            if verdict is Verdict.HAND_DIFFERS:
                message = _mistake(name, found, subject.labels, lowest_value)
            elif verdict is Verdict.WRONG_SHAPE:
                message = _wrong_shape(name, comparisons[0], subject.shape)
            else:
                message = _MESSAGES[verdict].format(
                    name=name, where=_where(comparisons), support=_support(name, comparisons)
                )
            (problems if any(finding.fails for finding in group) else notes).append(message)
    return tuple(dict.fromkeys(problems)), tuple(dict.fromkeys(notes))


def _mistake(name: str, found: list[Finding], labels: Sequence[str], lowest_value: float) -> str:
    wrong = [f.comparison for f in found if f.verdict is Verdict.HAND_DIFFERS]
    right = [f.comparison for f in found if f.verdict is Verdict.AGREE]
    # Far out, a clip or an overflow would blur the pattern that the other points show.
    wrong = [c for c in wrong if c.place is not Place.FAR] or wrong
    sound = wrong + [c for c in right if c.place is not Place.FAR]
    entries = np.any([c.hand_errors for c in wrong], axis=0)

    factor = _common_factor(sound, np.ones_like(entries))
    if factor is not None:
        return _describe_factor(name, factor)
    if any(c.place is Place.NEAR_ZERO for c in right) and all(
        c.place is not Place.ZERO and c.point.any() for c in wrong
    ):
        return (
            f"The hand {name} is right near zero but differs from autodiff {_where(wrong)}. "
            "Either the function or the formula has a clip, an added epsilon or a branch that "
            "the other lacks."
        )
    ridge = _ridge_term(sound)
    if ridge is not None:
        term = "the point" if name == "gradient" else "the identity"
        return (
            f"The hand {name} differs from autodiff by {ridge:.6g} times {term}: an L2 penalty is "
            "missing from the formula or from the function, or has another strength."
        )
    message = _describe_entries(name, sound, entries, labels) or (
        f"The hand {name} differs from autodiff {_where(wrong)}, and not by a sign or a constant "
        "factor. It is not the derivative of this function, but the mistake may be in either."
    )
    if lowest_value < 0 and (entries.sum() > 1 or entries.size == 1):
        message += (
            f" If the function is meant as a loss, suspect the function: it is negative in places "
            f"(down to {lowest_value:.3g}), which a negative log-probability never is, and may be "
            "unbounded below. Check the sign of each term: (1 − y)·log(1 − p), "
            "not (y − 1)·log(1 − p)."
        )
    return message


def _multiple(
    targets: np.ndarray, bases: np.ndarray, tolerances: np.ndarray, scaled: bool
) -> float | None:
    """The c for which targets = c·bases, if there is one. `scaled` scales the tolerances by c."""
    clearest = np.argmax(np.nan_to_num(np.abs(bases) / tolerances))
    c = targets.flat[clearest] / bases.flat[clearest]
    allowed = 2 * tolerances * (abs(c) if scaled else 1)
    return float(c) if (np.abs(targets - c * bases) <= allowed).all() else None


def _common_factor(comparisons: list[Comparison], entries: np.ndarray) -> float | None:
    return _multiple(
        np.array([np.asarray(c.hand)[entries] for c in comparisons]),
        np.array([c.autodiff[entries] for c in comparisons]),
        np.array([c.tolerance[entries] for c in comparisons]),
        scaled=True,
    )


def _ridge_term(comparisons: list[Comparison]) -> float | None:
    if len(comparisons) < 3:  # too few points would fit by chance
        return None
    return _multiple(
        np.array([np.asarray(c.hand) - c.autodiff for c in comparisons]),
        np.array([c.point if c.autodiff.ndim == 1 else np.eye(c.point.size) for c in comparisons]),
        np.array([c.tolerance for c in comparisons]),
        scaled=False,
    )


def _describe_factor(name: str, factor: float) -> str:
    if factor == 0:
        return f"The hand {name} is zero at every point, and autodiff's is not."
    if np.isclose(factor, -1, rtol=1e-5):
        example = "Xᵀ(p − y)/m, not Xᵀ(y − p)/m" if name == "gradient" else "XᵀWX/m, not −XᵀWX/m"
        return (
            f"The hand {name} has its sign flipped. A log-likelihood and a loss have opposite "
            f"signs: the {name} of the logistic loss is {example}."
        )
    message = f"The hand {name} is off by a constant factor: it is {factor:.6g} times autodiff's."
    size = max(abs(factor), 1 / abs(factor))
    if size > 1.5 and np.isclose(size, round(size), rtol=1e-5):
        m = round(size)
        cause = "a missing 1/m (a sum for a mean)" if abs(factor) > 1 else "an extra 1/m"
        message += f" If there are m = {m} rows, that is {cause}."
        if m == 2:
            message += " Otherwise look for the 2 that comes from a square."
    return message + (" Its sign is flipped as well." if factor < 0 else "")


def _describe_entries(
    name: str, comparisons: list[Comparison], entries: np.ndarray, labels: Sequence[str]
) -> str | None:
    """Name the wrong entries, if they are few enough to be a slip in part of the formula."""
    count = int(entries.sum())
    if entries.all() or count > max(2, entries.size // 2):
        return None
    names = [entry_name(index, labels) for index in np.argwhere(entries)[:6]]
    listed = ", ".join(names) + (" and more" if count > 6 else "")
    one, many = ("coordinate", "coordinates") if name == "gradient" else ("entry", "entries")
    which = f"one {one}" if count == 1 else f"{count} {many}"
    message = f"The hand {name} is wrong in {which} only: {listed}."
    factor = _common_factor(comparisons, entries)
    if factor is not None:
        message += f" There it is {factor + 0:.6g} times autodiff's."
    return message


def _wrong_shape(name: str, comparison: Comparison, shape: tuple[int, ...]) -> str:
    got, needed = np.shape(np.asarray(comparison.hand)), shape * comparison.autodiff.ndim
    if got == needed[::-1]:
        hint = "It looks transposed."
    elif np.prod(got) == np.prod(needed):
        hint = "The number of entries is right: reshape it."
    else:
        hint = "Look for a missing sum, or a column (m, 1) broadcast against a vector (m,)."
    return f"The hand {name} has the wrong shape: {got} instead of {needed}. {hint}"


def _support(name: str, comparisons: list[Comparison]) -> str:
    """What finite differences alone say of the hand derivative, where autodiff is of no use."""
    hands = [(c, c.hand) for c in comparisons if c.hand is not None]
    if any(c.overruled(hand).any() for c, hand in hands):
        return f" The hand {name} does not match finite differences there either."
    if hands and all(np.isfinite(hand + c.numeric.error).all() for c, hand in hands):
        return f" The hand {name} agrees with finite differences there."
    return ""


def _where(comparisons: list[Comparison]) -> str:
    *first, last = [_WHERE.get(c.place, str(c.place)) for c in comparisons]
    return f"{', '.join(first)} and {last}" if first else last


def entry_name(index: Sequence[int], labels: Sequence[str]) -> str:
    return f"[{', '.join(labels[position] for position in index)}]"
