"""Which classic mistake a wrong formula makes. One is named only if it fits at every point."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxlogit.derivatives.comparison import Comparison, Place, entry_name, where
from jaxlogit.derivatives.subject import Subject

_IMPOSTORS = {
    "Fisher": (
        "is Fisher's expected information, and not the observed Hessian. They are equal for a "
        "canonical link, such as the logit, but others add a term in each row's residual y − p."
    ),
    "outer product": (
        "is the outer product of the rows' gradients (BHHH, or the empirical Fisher information), "
        "and not the observed Hessian. They agree only on average, at a true model's optimum."
    ),
    "Gauss-Newton": (
        "is the Gauss-Newton matrix JᵀJ, and not the observed Hessian. It leaves out each row's "
        "residual times the second derivative of that residual."
    ),
    "gradient squared": "is the outer product of the gradient with itself, not its derivative.",
    "diagonal": "is only the diagonal of the Hessian: every cross-derivative is zero in it.",
    "inverse": "is the inverse of the Hessian, as a covariance matrix is.",
}


@dataclass(frozen=True)
class Evidence:
    """The points where a hand derivative differs from autodiff's, and those where it agrees."""

    name: str
    subject: Subject
    wrong: list[Comparison]
    right: list[Comparison]

    @property
    def points(self) -> list[Comparison]:
        return self.wrong + self.right

    @cached_property
    def entries(self) -> np.ndarray:
        """Which are wrong anywhere."""
        return np.any([c.hand_errors for c in self.wrong], axis=0)

    @property
    def order(self) -> int:
        return self.entries.ndim

    def stacked(self, part: str) -> np.ndarray:
        """That attribute of the comparisons, with an axis of points first."""
        return np.array([getattr(c, part) for c in self.points])


def named_mistake(evidence: Evidence) -> str | None:
    tests = (_constant_factor, _permutation, _other_matrix, _penalty, _right_near_zero)
    return next(filter(None, (test(evidence) for test in tests)), None)


def unnamed_mistake(evidence: Evidence) -> str:
    """Where the formula is wrong, and by how much."""
    name, labels = evidence.name, evidence.subject.labels
    message = _few_entries(evidence) or (
        f"The hand {name} differs from autodiff {where(evidence.wrong)}, and not by a sign or a "
        "constant factor. The mistake may be in the formula or in the function."
    )
    c = evidence.wrong[0]
    hand = np.asarray(c.hand)
    worst = c.worst(hand - c.autodiff)
    message += (
        f" {where([c]).capitalize()} the worst entry is {entry_name(worst, labels)}: "
        f"{hand[worst]:.6g} by hand and {c.autodiff[worst]:.6g} by autodiff, "
        f"a difference of {hand[worst] - c.autodiff[worst]:.3g}."
    )
    if evidence.order == 2 and not c.matches(hand, hand.T).all():
        message += " It is not symmetric, though every Hessian is."
    return message


def _multiple(targets: np.ndarray, bases: np.ndarray, tolerances: np.ndarray) -> float | None:
    """The c for which targets = c·bases, if there is one. The tolerances are of the bases."""
    if not (np.abs(bases) > 100 * tolerances).any():  # anything is a multiple of rounding error
        return None
    c = _ratio(targets, bases, tolerances)
    return c if (np.abs(targets - c * bases) <= 2 * abs(c) * tolerances).all() else None


def _ratio(targets: np.ndarray, bases: np.ndarray, tolerances: np.ndarray) -> float:
    """At the entry where rounding matters least."""
    clearest = np.argmax(np.nan_to_num(np.abs(bases) / tolerances))
    return float(targets.flat[clearest] / bases.flat[clearest])


def _common_factor(evidence: Evidence, entries: Any = ...) -> float | None:
    parts = ("hand", "autodiff", "tolerance")
    return _multiple(*(evidence.stacked(part)[:, entries] for part in parts))


def _constant_factor(evidence: Evidence) -> str | None:
    name, factor = evidence.name, _common_factor(evidence)
    if factor is None:
        return None
    if factor == 0:
        return f"The hand {name} is zero at every point, and autodiff's is not."
    if np.isclose(factor, -1, rtol=1e-5):
        example = "Xᵀ(p − y)/m, not Xᵀ(y − p)/m" if name == "gradient" else "XᵀWX/m, not −XᵀWX/m"
        return (
            f"The hand {name} has its sign flipped. A log-likelihood and a loss have opposite "
            f"signs: the {name} of the logistic loss is {example}."
        )
    message = f"The hand {name} is off by a constant factor: it is {factor:.6g} times autodiff's."
    size, rows = max(abs(factor), 1 / abs(factor)), evidence.subject.rows
    m = round(size)
    if m > 2 and np.isclose(size, m, rtol=1e-5) and (rows is None or m >= rows.n_rows):
        cause = "a missing 1/m (a sum for a mean)" if abs(factor) > 1 else "an extra 1/m"
        message += f" If there are m = {m} rows, that is {cause}."
    elif np.isclose(size, 2, rtol=1e-5):
        message += " Look for the 2 that comes from a square."
    return message + (" Its sign is flipped as well." if factor < 0 else "")


def _other_matrix(evidence: Evidence) -> str | None:
    if evidence.order == 1 or len(evidence.points) < 3:  # too few points would fit by chance
        return None
    for kind, targets, bases, tolerances in _candidates(evidence):
        if factor := _multiple(targets, bases, tolerances):
            factor = 1 / factor if kind == "inverse" else factor
            message = f"The hand Hessian {_IMPOSTORS[kind]}"
            is_plain = np.isclose(factor, 1, rtol=1e-4)
            return message if is_plain else f"{message} It is also multiplied by {factor:.6g}."
    return None


def _candidates(evidence: Evidence) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
    """Each matrix that gets mistaken for the Hessian: by hand, as it is, and how near is equal."""
    hand, autodiff, tolerance = map(evidence.stacked, ("hand", "autodiff", "tolerance"))
    subject, points = evidence.subject, evidence.stacked("point")

    def near(matrices: np.ndarray) -> np.ndarray:
        """Deep in a tail a matrix is all but zero, so its size is taken where it is largest."""
        root = np.sqrt(np.abs(np.diagonal(matrices, 0, 1, 2)).max(axis=0))
        return (1e-4 if subject.uses_float32 else 1e-6) * np.outer(root, root)

    yield "diagonal", hand, autodiff * np.eye(subject.at.size), tolerance
    if np.isfinite(hand).all() and np.linalg.slogdet(hand).sign.all():
        yield "inverse", np.linalg.inv(hand), autodiff, tolerance
    squared = np.array([np.outer(g, g) for g in map(subject.gradient, points)])
    yield "gradient squared", hand, squared, near(squared)
    if subject.rows is not None:
        informations, penalties = zip(*map(subject.rows.informations, points), strict=True)
        for at_each_point in zip(*informations, strict=True):
            kinds, matrices = zip(*at_each_point, strict=True)
            yield kinds[0], hand - np.array(penalties), np.array(matrices), near(np.array(matrices))


def _permutation(evidence: Evidence) -> str | None:
    """The formula may only return its entries in another order, or also read the point in it."""
    subject, order = evidence.subject, evidence.order
    # Equal coordinates look the same in any order, so there both mistakes only move the entries.
    level = np.full(subject.at.size, np.abs(evidence.stacked("point")).max(axis=0).min() / 10)
    samples = [(np.asarray(subject.by_hand(level, order)), subject.autodiff(level, order))]
    samples += [(np.asarray(c.hand), c.autodiff) for c in evidence.wrong[-1:]]

    def fits(sources: np.ndarray, reads_it_too: bool) -> bool:
        back = np.argsort(sources)
        for c in evidence.points:
            hand = subject.by_hand(c.point[sources], order) if reads_it_too else c.hand
            if not c.matches(np.asarray(hand)[np.ix_(*[back] * order)], c.autodiff).all():
                return False
        return True

    for hand, autodiff in samples:
        sources = _ranked(autodiff)[np.argsort(_ranked(hand))]
        if fits(sources, True) or fits(sources, False):
            moved, labels = np.flatnonzero(sources != np.arange(len(sources))), subject.labels
            pairs = [f"[{labels[j]}] is the function's [{labels[sources[j]]}]" for j in moved]
            return (
                f"The hand {evidence.name} has its coordinates permuted: its {_some(pairs)}. "
                "Check the order of the columns, and of anything that is flattened or joined."
            )
    return None


def _ranked(derivative: np.ndarray) -> np.ndarray:
    """The coordinates in order of their own entries, with ties left in place despite rounding."""
    own = derivative if derivative.ndim == 1 else np.diag(derivative)
    return np.argsort(own.astype(np.float32), kind="stable")


def _penalty(evidence: Evidence) -> str | None:
    """It may leave out some coordinates, such as the intercept."""
    entries, points = evidence.entries, evidence.stacked("point")
    is_a_slip = entries.sum() == 1 and entries.size > 1
    if is_a_slip or len(points) < 2 or len(points) * entries.sum() < 3:
        return None
    gaps = evidence.stacked("hand") - evidence.stacked("autodiff")
    tolerance = evidence.stacked("tolerance")
    shapes = [("L2", "the point", points), ("L1", "the sign of the point", np.sign(points))]
    if evidence.order == 2:
        shapes = [("L2", "the identity", np.broadcast_to(np.eye(len(entries)), gaps.shape))]
    for kind, term, shape in shapes:
        strength = _ratio(gaps, shape * entries, tolerance)
        if (np.abs(gaps - strength * shape * entries) <= 2 * tolerance).all():
            spared = np.flatnonzero(~(entries if evidence.order == 1 else np.diag(entries)))
            names = [entry_name([j], evidence.subject.labels) for j in spared.tolist()]
            return (
                f"The hand {evidence.name} differs from autodiff by {strength:.6g} times {term}"
                f"{f', except in {_some(names)}' if names else ''}: an {kind} penalty is missing "
                "from the formula or from the function, or has another strength."
            )
    return None


def _right_near_zero(evidence: Evidence) -> str | None:
    is_right_near_zero = any(c.place is Place.NEAR_ZERO for c in evidence.right)
    if not is_right_near_zero or not all(c.point.any() for c in evidence.wrong):
        return None
    return (
        f"The hand {evidence.name} is right near zero but differs from autodiff "
        f"{where(evidence.wrong)}. Look for a clip, an added epsilon, a sign or a branch that only "
        "one of the function and the formula has."
    )


def _few_entries(evidence: Evidence) -> str | None:
    """Name the wrong entries, if they are few or alike: a slip in one part of the formula."""
    name, entries = evidence.name, evidence.entries
    count, factor = int(entries.sum()), _common_factor(evidence, entries)
    if entries.all() or (factor is None and count > max(2, entries.size // 2)):
        return None
    names = [entry_name(index, evidence.subject.labels) for index in np.argwhere(entries).tolist()]
    one, many = ("coordinate", "coordinates") if name == "gradient" else ("entry", "entries")
    which = f"one {one}" if count == 1 else f"{count} {many}"
    message = f"The hand {name} is wrong in {which} only: {_some(names)}."
    if factor is not None:
        message += f" There it is {factor + 0:.6g} times autodiff's."
    return message


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:6]) + (" and more" if len(items) > 6 else "")
