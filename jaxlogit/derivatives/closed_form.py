"""The derivatives of logistic and softmax regression, worked out by hand in plain NumPy.

No solver uses these. They are what autodiff is compared with.

A row has the score z = x·b + offset, the probability p = σ(z) and the loss
−y·log p − (1 − y)·log(1 − p). Since σ′ = σ(1 − σ), nearly everything cancels:

    d loss / dz = p − y        d² loss / dz² = p(1 − p)

The chain rule adds a factor x for each derivative, and the mean over m rows gives

    gradient = Xᵀ(p − y) / m        Hessian = XᵀWX / m,  W = diag(p(1 − p))

One thing differs from the blackboard. At z = 40, p rounds to 1 and `1 - p` gives 0, where the
answer is 4e-18. So 1 − p is never found by subtraction: it is the probability of the other
outcomes, computed in its own right.
"""

import numpy as np
from numpy.typing import ArrayLike

from jaxlogit.errors import DataError

__all__ = ["gradient", "hessian", "softmax_gradient", "softmax_hessian"]


def gradient(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> np.ndarray:
    """Xᵀ(p − y)/m, where m is the total weight. A matrix `coef` means softmax.

    X is used as given, with no added intercept. y is 0, 1 or a proportion between them.

    >>> gradient([0, 0], X=[[1, 2], [1, 4]], y=[0, 1])
    array([ 0. , -0.5])
    """
    if np.ndim(coef) == 2:
        return softmax_gradient(coef, X, y, weights=weights, offset=offset)
    X, z, share = _rows(coef, X, weights, offset)
    y = _proportions(y, z)
    p, q = _sigmoid(z), _sigmoid(-z)
    residual = (1 - y) * p - y * q  # p − y, because p + q = 1
    return X.T @ (share * residual)


def hessian(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> np.ndarray:
    """XᵀWX/m with W = diag(p(1 − p)). A matrix `coef` means softmax.

    y has dropped out, and W is positive: the loss is convex whatever the outcomes are.

    >>> hessian([0, 0], X=[[1, 2], [1, 4]], y=[0, 1])
    array([[0.25, 0.75],
           [0.75, 2.5 ]])
    """
    if np.ndim(coef) == 2:
        return softmax_hessian(coef, X, y, weights=weights, offset=offset)
    X, z, share = _rows(coef, X, weights, offset)
    _proportions(y, z)
    p, q = _sigmoid(z), _sigmoid(-z)
    return (X.T * (share * p * q)) @ X


def softmax_gradient(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> np.ndarray:
    """Xᵀ(P − Y)/m, shaped like `coef`: columns of X by classes.

    y holds labels from 0, or one-hot rows. An offset is rows by classes.

    >>> softmax_gradient(np.zeros((1, 4)), X=[[1], [1]], y=[0, 3])
    array([[-0.25,  0.25,  0.25, -0.25]])
    """
    X, Z, share = _rows(coef, X, weights, offset)
    Y, P = _one_hot(y, Z), _softmax(Z)
    residual = _others(Y) * P - Y * _others(P)  # P − Y, because each row of both sums to 1
    return (X.T * share) @ residual


def softmax_hessian(
    coef: ArrayLike,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> np.ndarray:
    """One block XᵀWX/m for each pair of classes (k, l), with W = diag(Pₖ(δₖₗ − Pₗ)).

    The shape is (columns, classes, columns, classes), as from `jax.hessian`.

    >>> softmax_hessian(np.zeros((1, 2)), X=[[1], [1]], y=[0, 1])[0, :, 0, :]
    array([[ 0.25, -0.25],
           [-0.25,  0.25]])
    """
    X, Z, share = _rows(coef, X, weights, offset)
    _one_hot(y, Z)
    P = _softmax(Z)
    Q = _others(P)
    n_columns, n_classes = X.shape[1], P.shape[1]
    H = np.empty((n_columns, n_classes, n_columns, n_classes))
    for k, other in np.ndindex(n_classes, n_classes):
        w = P[:, k] * (Q[:, k] if k == other else -P[:, other])
        H[:, k, :, other] = (X.T * (share * w)) @ X
    return H


def _sigmoid(z: np.ndarray) -> np.ndarray:
    """1/(1 + e⁻ᶻ) or eᶻ/(1 + eᶻ), whichever cannot overflow."""
    small = np.exp(-np.abs(z))
    return np.where(z > 0, 1, small) / (1 + small)


def _softmax(Z: np.ndarray) -> np.ndarray:
    odds_against_winner = np.exp(Z - Z.max(axis=1, keepdims=True))
    return odds_against_winner / odds_against_winner.sum(axis=1, keepdims=True)


def _others(P: np.ndarray) -> np.ndarray:
    """1 − P, as the sum over the other classes."""
    return P @ (1 - np.eye(P.shape[1]))


# The rest checks shapes. Left to broadcast, a column of outcomes gives a wrong answer in silence.


def _rows(
    coef: ArrayLike, X: ArrayLike, weights: ArrayLike | None, offset: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """X, the scores, and each row's share of the total weight (1/m without weights)."""
    coef, X = np.asarray(coef, float), np.asarray(X, float)
    if X.ndim != 2 or coef.ndim not in (1, 2) or X.shape[1] != len(coef):
        raise DataError(
            f"X has shape {X.shape} and coef has shape {coef.shape}, but coef needs one row for "
            "each column of X. No intercept is added."
        )
    z = X @ coef
    if offset is not None:
        z = z + (_shaped("offset", offset, z.shape) if np.ndim(offset) else np.asarray(offset))
    weights = np.ones(len(X)) if weights is None else _shaped("weights", weights, (len(X),))
    if (weights < 0).any() or not weights.sum() > 0:
        raise DataError("There must be rows with positive weight, and no negative weight.")
    return X, z, weights / weights.sum()


def _shaped(name: str, values: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    values = np.asarray(values, float)
    if values.shape != shape:
        raise DataError(f"{name} has shape {values.shape}, but needs shape {shape}.")
    return values


def _proportions(y: ArrayLike, z: np.ndarray) -> np.ndarray:
    y = _shaped("y", y, z.shape)
    if not ((y >= 0) & (y <= 1)).all():
        raise DataError(f"y must lie between 0 and 1, but runs from {y.min():g} to {y.max():g}.")
    return y


def _one_hot(y: ArrayLike, Z: np.ndarray) -> np.ndarray:
    if Z.ndim != 2 or Z.shape[1] < 2:
        raise DataError(
            "Softmax needs a column of coef for each of two or more classes. "
            "The logistic formulas take coef as a flat vector."
        )
    if np.ndim(y) == 2:
        Y = _proportions(y, Z)
    else:
        Y = (_shaped("y", y, (len(Z),))[:, None] == np.arange(Z.shape[1])).astype(float)
    if not np.allclose(Y.sum(axis=1), 1):
        raise DataError(f"y must hold labels from 0 to {Z.shape[1] - 1}, or rows that sum to 1.")
    return Y
