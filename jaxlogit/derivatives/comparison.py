"""One derivative at one point, found in three ways, and which of them is the odd one out."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxlogit.derivatives.differences import Slopes

# Finite differences overrule a value only if it is this many of their own errors away.
MARGIN = 10


class Place(enum.StrEnum):
    GIVEN = "given"
    ZERO = "zero"
    NEAR_ZERO = "near zero"
    FURTHER = "further out"
    OPPOSITE = "opposite side"
    FAR = "far out"  # tried only on a function with no formula, for overflow


_WHERE = {Place.GIVEN: "at the given point", Place.ZERO: "at zero"}
_WHERE |= {Place.OPPOSITE: "on the opposite side"}


class Verdict(enum.StrEnum):
    AGREE = "agree"
    HAND_DIFFERS = "hand differs"
    HAND_NOT_FINITE = "hand not finite"
    WRONG_SHAPE = "wrong shape"
    AUTODIFF_WRONG = "autodiff wrong"
    AUTODIFF_NOT_FINITE = "autodiff not finite"
    FUNCTION_NOT_FINITE = "function not finite"
    KINK = "kink"
    NO_SLOPE = "no finite slope"
    NOISY = "function too noisy"
    SKIPPED = "skipped"


_CENTRAL = {Place.GIVEN, Place.ZERO, Place.NEAR_ZERO}

# Elsewhere a verdict is only a note: a right formula may overflow, and a good function may have a
# kink or an end to its domain, at a point that the caller never asked about.
_FAILS_AT = {
    Verdict.HAND_DIFFERS: set(Place),
    Verdict.WRONG_SHAPE: set(Place),
    Verdict.AUTODIFF_WRONG: set(Place) - {Place.FAR},
    Verdict.HAND_NOT_FINITE: _CENTRAL,
    Verdict.AUTODIFF_NOT_FINITE: _CENTRAL,
    Verdict.FUNCTION_NOT_FINITE: {Place.GIVEN},
    Verdict.KINK: {Place.GIVEN},
    Verdict.NO_SLOPE: {Place.GIVEN},
}


@dataclass(frozen=True)
class Comparison:
    """Arrays are over flattened coordinates: (n,) for a gradient, (n, n) for a Hessian."""

    place: Place
    point: np.ndarray
    value: float
    hand: np.ndarray | None
    autodiff: np.ndarray
    numeric: Slopes
    tolerance: np.ndarray  # for each entry, so that a small one cannot hide behind a large one
    wrong_shape: str | None = None  # how, if the formula's value could not be used

    @cached_property
    def hand_errors(self) -> np.ndarray:
        """Which entries of the hand derivative differ from autodiff."""
        if self.hand is None:
            return np.zeros(self.autodiff.shape, bool)
        return ~self.matches(self.hand, self.autodiff)

    def matches(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.abs(one - other) <= self.tolerance

    def worst(self, gap: np.ndarray) -> tuple[int, ...]:
        """The entry whose gap is largest for its own size, or the first that is NaN."""
        badness = np.where(gap == 0, 0, np.abs(gap) / self.tolerance)
        return tuple(map(int, np.unravel_index(np.argmax(badness), gap.shape)))

    def overruled(self, candidate: np.ndarray) -> np.ndarray:
        """Which entries the finite differences rule out."""
        distance = np.abs(candidate - self.numeric.estimate)
        return distance > MARGIN * self.numeric.error + self.tolerance

    def verdict(self) -> Verdict:
        if not np.isfinite(self.value):
            return Verdict.FUNCTION_NOT_FINITE
        if self.wrong_shape:
            return Verdict.WRONG_SHAPE
        if (np.abs(self.numeric.jump) > self.tolerance).any():
            return Verdict.KINK
        if not np.isfinite(self.autodiff).all():
            # Autodiff is at fault only if a slope exists, which it does not for √x at zero.
            settled = MARGIN * self.numeric.error <= np.abs(self.numeric.estimate) + self.tolerance
            return Verdict.AUTODIFF_NOT_FINITE if settled.all() else Verdict.NO_SLOPE
        # Among the many kinks of a ReLU network, only the tiniest step sees the slope at the point.
        is_confirmed = self.matches(self.autodiff, self.numeric.closest)
        if (self.overruled(self.autodiff) & ~is_confirmed).any():
            return Verdict.AUTODIFF_WRONG
        if self.hand is None:
            return Verdict.AGREE if np.isfinite(self.numeric.error).all() else Verdict.SKIPPED
        if not self.hand_errors.any():
            return Verdict.AGREE
        if not np.isfinite(self.hand).all():
            return Verdict.HAND_NOT_FINITE
        convicted = self.hand_errors & self.overruled(self.hand)
        return Verdict.HAND_DIFFERS if convicted.any() else Verdict.NOISY


@dataclass(frozen=True)
class Finding:
    comparison: Comparison
    verdict: Verdict

    @property
    def fails(self) -> bool:
        return self.comparison.place in _FAILS_AT.get(self.verdict, ())


def judge(comparisons: list[Comparison], gradient: list[Finding] | None = None) -> list[Finding]:
    """Verdicts on one derivative at every point. For a Hessian, pass those on the gradient."""
    findings = [Finding(comparison, comparison.verdict()) for comparison in comparisons]
    # Noise excuses a formula only if it has been seen to be right.
    verdicts = [finding.verdict for finding in findings]
    if not is_proven(findings) and not any(finding.fails for finding in findings):
        verdicts = [Verdict.HAND_DIFFERS if v is Verdict.NOISY else v for v in verdicts]
    if gradient is not None:
        verdicts = _given_gradient(verdicts, gradient)
    return [Finding(*pair) for pair in zip(comparisons, verdicts, strict=True)]


def is_proven(findings: list[Finding]) -> bool:
    """Zero and the given point, often an optimum, do not count: wrong formulas can agree there."""
    right_at = {f.comparison.place for f in findings if f.verdict is Verdict.AGREE}
    return bool(right_at - {Place.GIVEN, Place.ZERO, Place.FAR})


def _given_gradient(verdicts: list[Verdict], gradient: list[Finding]) -> list[Verdict]:
    """Both references for a Hessian derive from autodiff's gradient, and fall with it."""
    wrong_throughout = sum(finding.verdict is Verdict.AUTODIFF_WRONG for finding in gradient) > 2
    unsound = (Verdict.AUTODIFF_WRONG, Verdict.AUTODIFF_NOT_FINITE, Verdict.NOISY)
    return [
        Verdict.SKIPPED
        if wrong_throughout
        or below.verdict in (Verdict.KINK, Verdict.NO_SLOPE)
        or (verdict is Verdict.HAND_DIFFERS and below.verdict in unsound)
        else verdict
        for verdict, below in zip(verdicts, gradient, strict=True)
    ]


def where(comparisons: list[Comparison]) -> str:
    *first, last = [_WHERE.get(c.place, str(c.place)) for c in comparisons]
    return f"{', '.join(first)} and {last}" if first else last


def entry_name(index: Sequence[int], labels: Sequence[str]) -> str:
    return f"[{', '.join(labels[position] for position in index)}]"
