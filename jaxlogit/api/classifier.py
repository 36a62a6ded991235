"""A fit for prediction alone: it always gives coefficients, and says what is wrong with them."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxlogit.api import options
from jaxlogit.core import losses
from jaxlogit.core.penalties import L2, ElasticNet
from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Block, Dataset, Outcome
from jaxlogit.data.matrices import ArrayDesign, as_matrix
from jaxlogit.errors import DataError
from jaxlogit.families.custom import traits_of
from jaxlogit.fitting.by_row import log_chances
from jaxlogit.fitting.divergence import diverging
from jaxlogit.fitting.model import Solver
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import estimate
from jaxlogit.runtime.precision import in_float64


class Task(NamedTuple):
    X: Any
    y: np.ndarray  # class numbers from zero
    weights: np.ndarray
    n_classes: int
    intercept: bool
    loss: Any
    alpha: float
    l1_ratio: float


class Attempt(NamedTuple):
    coef: np.ndarray  # columns, the intercept first, × classes; one class stands for a pair
    status: Status
    n_steps: int
    diverging: np.ndarray  # for each column
    redundant: np.ndarray


@in_float64
def attempt(
    task: Task, method: Any, max_steps: int | None, tol: float | None, init: np.ndarray | None
) -> Attempt:
    """The best point that the solver reaches. `init` is shaped like `Attempt.coef`."""
    multiclass = task.n_classes > 2
    block = Block(as_matrix(task.X), task.y.astype(np.float64), weights=task.weights)
    outcome = Outcome("y", tuple(range(task.n_classes)), multiclass)
    dataset = Dataset(ArrayDesign(task.X.shape[1], task.intercept), outcome, (block,), len(task.y))

    traits = traits_of(task.loss)
    if is_logistic(task.loss):
        traits = traits_of("softmax" if multiclass else "logistic")
    elif multiclass:
        raise DataError(
            f"Only binary classification is supported with the {traits.name} loss, but y has "
            f"{task.n_classes} classes. Use loss='logistic', or OneVsRestClassifier."
        )
    penalty = ElasticNet(task.alpha, task.l1_ratio) if task.l1_ratio else L2(task.alpha)
    spec = options.specify(dataset, traits, penalty)
    options.check_solver(Solver(method), spec, dataset)
    start = None if init is None else init.reshape(spec.shape)
    solver = Solver(method, max_steps, tol)
    found = estimate(set_up(spec, dataset.blocks), solver, start)

    coef = np.array(found.coef).reshape(len(spec.unpenalised), -1)
    if multiclass:
        # A shift of all classes changes no probability, but it would change an L1 penalty.
        shiftable = spec.unpenalised | (task.l1_ratio == 0)
        coef[shiftable] -= coef[shiftable].mean(axis=1, keepdims=True)
    moves = np.zeros(coef.shape, bool) if found.cone is None else diverging(found.setup, found.cone)
    unbounded = np.asarray(moves.reshape(coef.shape).any(axis=1))
    return Attempt(coef, found.status, found.n_steps, unbounded, found.setup.aliased)


@in_float64
def log_probabilities(loss: Any, z: np.ndarray) -> np.ndarray:
    """Rows × classes. A loss that is not a likelihood has its z read as log-odds."""
    if z.ndim == 2:
        return special.log_softmax(z, axis=1)
    if is_logistic(loss):  # SciPy compiles nothing for a new number of rows
        return special.log_expit(np.column_stack([-z, z]))
    return np.array(log_chances(traits_of(loss), z))


def scores(loss: Any, z: np.ndarray) -> np.ndarray:
    """Positive where the event is the likelier outcome: z if that holds for z, else log-odds."""
    if z.ndim == 2 or is_logistic(loss):
        return z
    against, in_favour = log_probabilities(loss, np.zeros(1))[0]
    return z if abs(in_favour - against) < 1e-12 else np.diff(log_probabilities(loss, z))[:, 0]


def is_logistic(loss: Any) -> bool:
    """Whether this is the logistic loss, under its name for two classes or for more."""
    if isinstance(loss, str):
        return loss in ("logistic", "softmax")
    return loss is losses.logistic or loss is losses.softmax
