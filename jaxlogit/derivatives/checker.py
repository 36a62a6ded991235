"""Hand-written derivatives against autodiff, and both against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlogit.derivatives.check_report import DerivativeReport, tabulate
from jaxlogit.derivatives.comparison import Comparison, Place, judge
from jaxlogit.derivatives.coordinates import WrongShape
from jaxlogit.derivatives.differences import EPSILON, bending_distance, slopes
from jaxlogit.derivatives.explanations import explain
from jaxlogit.derivatives.subject import Subject
from jaxlogit.errors import DataError

TOLERANCE = 1e-6
FLOAT32_TOLERANCE = 1e-4


def check_derivatives(
    function: Callable[[Any], Any],
    at: Any,
    *,
    gradient: Callable[[Any], Any] | None = None,
    hessian: Callable[[Any], Any] | None = None,
) -> DerivativeReport:
    """Compare hand-written derivatives with autodiff, and both with finite differences.

    `at` is a number, an array or a pytree, such as a dict or an Equinox module. `function` maps
    it to one number, in `jax.numpy`. `gradient` and `hessian` take the same argument, may use
    NumPy, and return what `jax.grad` and `jax.hessian` would. With neither, autodiff is checked.
    The comparison is made at `at`, at zero and further out, and the report explains what differs.

    >>> import jax.numpy as jnp
    >>> import jaxlogit as jl
    >>> report = jl.check_derivatives(jnp.cos, 1.0, gradient=np.sin)
    >>> report.ok
    False
    >>> print(report.problems[0])
    The hand gradient has its sign flipped...
    """
    for name, given in (("function", function), ("gradient", gradient), ("hessian", hessian)):
        if not callable(given) and (given is not None or name == "function"):
            raise DataError(f"{name} must be a function, so that it can be tried at other points.")
    with np.errstate(all="ignore"):  # overflow is looked for on purpose, and reported
        subject = Subject(function, at, gradient, hessian)
        probe = _Probe(subject)
        findings = {"gradient": judge(probe.compare(order=1))}
        if hessian is not None or gradient is None:
            findings["Hessian"] = judge(probe.compare(order=2), findings["gradient"])
        problems, notes = explain(findings, subject, probe.is_unbounded())
        return DerivativeReport(tabulate(findings, subject.labels), problems, notes)


class _Probe:
    """Where to look. Distances follow the function's own scale in each coordinate."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        at, zero = subject.at, np.zeros_like(subject.at)
        self.origin = zero if np.isfinite(subject.value(zero)) else at
        # Uneven, so that no symmetry hides a mistake, and away from zero as seen from `at`.
        rng = np.random.default_rng(0)
        signs = np.where(at != 0, np.sign(at), rng.choice([-1.0, 1.0], at.size))
        self.lengths = np.array(
            [
                bending_distance(subject.value, self.origin, axis, default=max(abs(start), 1.0))
                for axis, start in zip(np.diag(signs), at, strict=True)
            ]
        )
        direction = signs * self.lengths * rng.uniform(0.5, 1.0, at.size)
        # One stride moves the scores of a logistic loss by about 1.
        self.stride = direction * bending_distance(subject.value, self.origin, direction, 1.0)
        self.points = {
            Place.GIVEN: at,
            Place.ZERO: zero,
            Place.NEAR_ZERO: 0.7 * self.stride,
            Place.FURTHER: at + 5 * self.stride,
            Place.OPPOSITE: -at - 4 * self.stride,
        }
        if not subject.has_formula:
            self.points[Place.FAR] = at + 2000 * self.stride  # exp overflows at 710
        if not at.any():
            del self.points[Place.ZERO]

    def compare(self, order: int) -> list[Comparison]:
        subject = self.subject
        autodiff = subject.gradient if order == 1 else subject.hessian
        below = subject.value if order == 1 else subject.gradient  # whose slopes estimate it
        central_size = self._size(autodiff, self.origin)
        comparisons = []
        for place, point in self.points.items():
            try:
                hand, wrong_shape = subject.by_hand(point, order), None
            except WrongShape as error:
                hand, wrong_shape = None, str(error)
            coarse = subject.uses_float32 or (hand is not None and hand.dtype == np.float32)
            # Deep in a tail a derivative is all but zero, and its last digits do not matter.
            size = self._size(autodiff, point) + (1e-2 if coarse else 1e-4) * central_size
            rounding = 100 * EPSILON * np.abs(_finite(below(point)))[..., None] / self.lengths
            comparisons.append(
                Comparison(
                    place,
                    point,
                    float(subject.value(point)),
                    None if hand is None else hand.astype(float),
                    autodiff(point),
                    slopes(below, point, self.lengths),
                    tolerance=(FLOAT32_TOLERANCE if coarse else TOLERANCE) * size + rounding,
                    wrong_shape=wrong_shape,
                )
            )
        return comparisons

    def _size(self, derivative: Callable[..., np.ndarray], point: np.ndarray) -> np.ndarray:
        """How large each entry is around a point. At an optimum, its value there is no guide."""
        nearby = [derivative(point + k * self.stride) for k in (-0.5, 0, 0.5)]
        size = np.abs(_finite(np.array(nearby))).max(axis=0)
        if size.ndim == 2:  # terms as large as this cancel between uncorrelated columns
            root = np.sqrt(np.diag(size))
            size = np.maximum(size, np.outer(root, root))
        return size

    def is_unbounded(self) -> bool:
        """Whether it seems to run off both down and up. A loss or a log-likelihood does not."""
        axes = np.vstack([self.stride, np.diag(self.lengths)])
        values = np.array(
            [
                [self.subject.value(self.origin + distance * ray) for distance in (4, 8, 16)]
                for ray in (*axes, *-axes)
            ]
        )
        first, second = np.diff(values).T
        runs_off = second / first > 1.5  # along a straight line it is 2
        falls, rises = (second < 0) & (values[:, -1] < 0), second > 0
        return bool((runs_off & falls).any() and (runs_off & rises).any())


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0.0)
