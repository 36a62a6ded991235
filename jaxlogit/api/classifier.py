"""A fit for prediction alone: it always gives coefficients, and says what is wrong with them."""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxlogit.api import options
from jaxlogit.core import losses
from jaxlogit.core.arguments import flatten
from jaxlogit.core.drivers import Solver
from jaxlogit.core.penalties import L2, ElasticNet
from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Block, Dataset, Outcome
from jaxlogit.data.matrices import ArrayDesign, as_matrix
from jaxlogit.errors import DataError
from jaxlogit.families.lookup import family_of, require_simple
from jaxlogit.fitting.divergence import diverging
from jaxlogit.fitting.solve import solve_model
from jaxlogit.fitting.specification import specify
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

    require_simple(task.loss)
    family = family_of(task.loss)
    if is_logistic(task.loss):
        family = family_of("softmax" if multiclass else "logistic")
    elif multiclass:
        raise DataError(
            f"Only binary classification is supported with the {family.name} loss, but y has "
            f"{task.n_classes} classes. Use loss='logistic', or OneVsRestClassifier."
        )
    penalty = ElasticNet(task.alpha, task.l1_ratio) if task.l1_ratio else L2(task.alpha)
    model = specify(dataset, family, penalty)
    options.check_solver(Solver(method), model, dataset)
    solver, start = Solver(method, None, max_steps, tol), None if init is None else flatten(init)
    solved = solve_model(model, dataset.blocks, solver, start, will_refit=False)

    coef = model.layout.by_predictor(solved.coef).T.copy()
    if multiclass:
        # A shift of all classes changes no probability, but it would change an L1 penalty.
        shiftable = model.unpenalised | (task.l1_ratio == 0)
        coef[shiftable] -= coef[shiftable].mean(axis=1, keepdims=True)
    moves = (
        np.zeros(model.size, bool) if solved.evidence is None else diverging(model, solved.evidence)
    )
    unbounded = np.asarray(model.layout.by_predictor(moves).any(axis=0))
    return Attempt(coef, solved.status, int(solved.end.n_steps), unbounded, solved.problem.aliased)


@in_float64
def log_probabilities(loss: Any, z: np.ndarray) -> np.ndarray:
    """Rows × classes. A custom loss gives the mean that it implies, kept between 0 and 1."""
    if z.ndim == 2:
        return special.log_softmax(z, axis=1)
    if is_logistic(loss):  # SciPy compiles nothing for a new number of rows
        return special.log_expit(np.column_stack([-z, z]))
    family = family_of(loss)
    logs = family.log_chances(z[None]).T.copy()
    if family.scale == "log":
        risks = np.exp(np.minimum(logs[:, 1], 0))
        return np.log(np.maximum(np.column_stack([1 - risks, risks]), 1e-300))
    return logs


@in_float64
def scores(loss: Any, z: np.ndarray) -> np.ndarray:
    """Positive where the event is the likelier outcome: z if that holds for z, else log-odds."""
    if z.ndim == 2 or is_logistic(loss) or not family_of(loss).has_mean:
        return z
    against, in_favour = log_probabilities(loss, np.zeros(1))[0]
    return z if abs(in_favour - against) < 1e-12 else np.diff(log_probabilities(loss, z))[:, 0]


def is_logistic(loss: Any) -> bool:
    """Whether this is the logistic loss, under its name for two classes or for more."""
    if isinstance(loss, str):
        return loss in ("logistic", "softmax")
    return loss is losses.logistic or loss is losses.softmax
