"""`LogisticRegression`, a drop-in for scikit-learn's."""

import warnings
from numbers import Integral, Real
from typing import Any, Self, cast

import numpy as np
from scipy import sparse

from jaxlogit.api import classifier
from jaxlogit.core.status import Status
from jaxlogit.errors import DataError, warn
from jaxlogit.names import listing
from jaxlogit.storage.functions import probe

try:
    from joblib import wrap_non_picklable_objects
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "jaxlogit.sklearn needs scikit-learn 1.8 or later: pip install -U scikit-learn"
    ) from error

__all__ = ["LogisticRegression"]

# Apart from liblinear's penalty on the intercept, these differ only in their way to one optimum.
_SOLVERS = ("newton", "lbfgs", "liblinear", "newton-cg", "newton-cholesky", "sag", "saga")
_PENALTIES = ("deprecated", "l1", "l2", "elasticnet", None)
_FULL_PRECISION = 1e-4


class LogisticRegression(ClassifierMixin, BaseEstimator):
    """Minimises C·Σ weight·loss + l1_ratio·‖b‖₁ + (1 − l1_ratio)/2·‖b‖², as scikit-learn does.

    The arguments and fitted attributes are scikit-learn's, with these differences:

    loss: "logistic" (softmax for more than two classes) or, for two classes, "probit", "cloglog"
        or a JAX function (z, y) -> scalar.
    solver: "newton" or an optax optimizer. scikit-learn's names all run Newton's method, and
        "liblinear" penalises the intercept as it does there.
    tol: the solver stops at a relative step of tol². The default already gives full precision.
    max_iter: None allows 200 of Newton's steps or 20,000 of an optax optimizer's.
    dual, n_jobs, random_state, verbose: accepted, and without effect on the optimum.

    >>> model = LogisticRegression(C=np.inf).fit([[0], [0], [1], [1], [1]], [0, 1, 0, 1, 1])
    >>> np.exp(model.coef_).round(6)
    array([[2.]])
    """

    def __init__(
        self,
        penalty: str | None = "deprecated",
        *,
        C: float = 1.0,
        l1_ratio: float | None = 0.0,
        loss: Any = "logistic",
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: Any = "newton",
        max_iter: int | None = None,
        tol: float = _FULL_PRECISION,
        warm_start: bool = False,
        intercept_scaling: float = 1,
        dual: bool = False,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.penalty = penalty
        self.C = C
        self.l1_ratio = l1_ratio
        self.loss = loss
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.solver = solver
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.intercept_scaling = intercept_scaling
        self.dual = dual
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Warns with `ConvergenceWarning` if the data are separated or the solver stops early."""
        _check_arguments(self)
        C, l1_ratio = self._penalty()
        is_plain = _is_plain(X) and type(y) is np.ndarray and y.shape == X.shape[:1]
        is_plain = is_plain and y.dtype.kind in "biuf" and bool(np.isin(y, range(10)).all())
        options: Any = {"accept_sparse": "csr", "dtype": np.float64, "skip_check_array": is_plain}
        X, y = validate_data(self, X, cast(Any, y), **options)
        if not is_plain:
            check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        weights = _row_weights(sample_weight, self.class_weight, classes, codes)

        is_newton, is_liblinear = isinstance(self.solver, str), self.solver == "liblinear"
        if sparse.issparse(X) and not is_newton:
            raise DataError("An optax solver needs a dense X. For sparse X, use solver='newton'.")
        if is_liblinear and len(classes) > 2:
            raise DataError(
                "solver='liblinear' has no multiclass model. Leave out solver for softmax, or use "
                "OneVsRestClassifier."
            )
        # liblinear's intercept is the penalised coefficient of a constant column.
        as_column = is_liblinear and self.fit_intercept
        unit = self.intercept_scaling if as_column else 1
        X = _with_constant(X, unit) if as_column else X
        free_intercept, alpha = bool(self.fit_intercept and not as_column), 1 / C / weights.sum()
        found = classifier.attempt(
            classifier.Task(
                X, codes, weights, len(classes), free_intercept, self.loss, alpha, l1_ratio
            ),
            "newton" if is_newton else self.solver,
            self.max_iter,
            None if self.tol <= _FULL_PRECISION else min(self.tol, 0.5) ** 2,
            self._start(X.shape[1] - as_column, len(classes), unit),
        )

        coef = found.coef
        self.classes_ = classes
        self.coef_: Any = coef[int(self.fit_intercept) :].T.copy()
        self.intercept_ = coef[0] * unit if self.fit_intercept else np.zeros(coef.shape[1])
        self.n_iter_ = np.array([found.n_steps], np.int32)
        if not isinstance(self.loss, str):
            self._loss_values = probe(self.loss)
        self._warn_of(found)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """X·coef + intercept. A lopsided loss such as cloglog gives the log-odds instead, so that
        the sign is still the predicted class."""
        return classifier.scores(self._fitted_loss(), self._linear(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        z = self.decision_function(X)
        return np.asarray(self.classes_)[(z > 0).astype(int) if z.ndim == 1 else z.argmax(axis=1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Rows × classes, in the order of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Accurate too where the probability itself rounds to 0 or 1."""
        return classifier.log_probabilities(self._fitted_loss(), self._linear(X))

    def sparsify(self) -> Self:
        """Store `coef_` as a sparse array."""
        check_is_fitted(self, "coef_")
        self.coef_ = sparse.csr_array(self.coef_)
        return self

    def densify(self) -> Self:
        """Store `coef_` as a NumPy array again."""
        check_is_fitted(self, "coef_")
        self.coef_ = _dense(self.coef_)
        return self

    def __sklearn_tags__(self) -> Any:
        tags: Any = super().__sklearn_tags__()
        tags.input_tags.sparse = isinstance(self.solver, str)
        is_softmax = classifier.is_logistic(self.loss) and self.solver != "liblinear"
        tags.classifier_tags.multi_class = is_softmax
        return tags

    def __getstate__(self) -> dict[str, Any]:
        # optax optimizers and lambdas are closures, which pickle refuses and cloudpickle stores.
        state = cast("dict[str, Any]", super().__getstate__()).copy()
        for name in ("loss", "solver"):
            if not isinstance(state[name], str):
                state[name] = wrap_non_picklable_objects(state[name], keep_wrapper=False)
        return state

    def _fitted_loss(self) -> Any:
        """The loss is traced for each prediction, and what it closes over may have changed."""
        if not isinstance(self.loss, str) and hasattr(self, "_loss_values"):
            probe(self.loss, self._loss_values)
        return self.loss

    def _penalty(self) -> tuple[float, float]:
        """C and l1_ratio. The older `penalty` overrules them, as it does in scikit-learn."""
        C, given = float(self.C), float(self.l1_ratio or 0)
        if self.penalty == "elasticnet" and self.l1_ratio is None:
            raise DataError("penalty='elasticnet' needs an l1_ratio between 0 and 1.")
        l1_ratio = {"l1": 1.0, "l2": 0.0, None: 0.0}.get(self.penalty, given)
        if given not in (0, l1_ratio) or (self.penalty is None and C not in (1, np.inf)):
            message = f"penalty={self.penalty!r} overrules C or l1_ratio. Leave out penalty."
            warnings.warn(message, UserWarning, stacklevel=3)
        return np.inf if self.penalty is None else C, l1_ratio

    def _start(self, n_features: int, n_classes: int, unit: float) -> np.ndarray | None:
        if not (self.warm_start and hasattr(self, "coef_")):
            return None
        coef, shape = _dense(self.coef_), (n_classes if n_classes > 2 else 1, n_features)
        if coef.shape != shape or not np.isfinite(coef).all():
            raise DataError(
                f"warm_start needs a finite coef_ of shape {shape} for these features and classes, "
                f"but its shape is {coef.shape}. Fit once with warm_start=False."
            )
        intercept = np.broadcast_to(getattr(self, "intercept_", 0.0), shape[:1]) / unit
        return np.vstack([intercept, coef.T]) if self.fit_intercept else coef.T

    def _linear(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "coef_")
        X = validate_data(self, X, accept_sparse="csr", reset=False, skip_check_array=_is_plain(X))
        z = np.asarray(X @ np.atleast_2d(_dense(self.coef_)).T + self.intercept_)
        return z[:, 0] if z.shape[1] == 1 else z

    def _warn_of(self, found: classifier.Attempt) -> None:
        def named(columns: np.ndarray) -> str:
            first, names = int(self.fit_intercept), getattr(self, "feature_names_in_", None)
            features = np.flatnonzero(columns[first:])
            shown = [f"x{j}" if names is None else str(names[j]) for j in features]
            return listing(shown, limit=12) or "the intercept"

        if found.redundant.any():
            warn(f"Redundant given the other columns, and so set to 0: {named(found.redundant)}.")
        if found.status == Status.CONVERGED:
            return
        if found.status == Status.SEPARATED:
            message = (
                f"The data are separated, so there is no finite estimate for "
                f"{named(found.diverging)}. The model predicts, but the size of those coefficients "
                "means nothing. Use a finite C, and give every class some weight."
            )
        else:
            advice = found.status.advice.replace("max_steps", "max_iter")
            message = f"The fit did not converge in {found.n_steps:,} steps. {advice}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


def _is_plain(X: Any) -> bool:
    """Small, and sure to pass scikit-learn's checks, which would take as long as its fit."""
    is_matrix = type(X) is np.ndarray and X.dtype == np.float64 and X.ndim == 2
    return is_matrix and 0 < X.size < 100_000 and bool(np.isfinite(X).all())


def _check_arguments(model: LogisticRegression) -> None:
    def require(name: str, wanted: str, kind: Any, holds: Any = lambda value: True) -> None:
        value = getattr(model, name)
        if not (isinstance(value, kind) and (value is None or holds(value))):
            raise DataError(f"{name} must be {wanted}, not {value!r}.")

    require("C", "above 0, or np.inf for no penalty", Real, lambda C: C > 0)
    require("l1_ratio", "between 0 and 1", Real | None, lambda ratio: 0 <= ratio <= 1)
    require("tol", "a number, 0 or more", Real, lambda tol: tol >= 0)
    require("max_iter", "a whole number, 0 or more", Integral | None, lambda n: n >= 0)
    require("intercept_scaling", "finite and above 0", Real, lambda unit: 0 < unit < np.inf)
    require("penalty", f"one of {listing(_PENALTIES[1:])}", str | None, _PENALTIES.__contains__)
    for name in ("fit_intercept", "warm_start", "dual"):
        require(name, "True or False", bool | np.bool_)
    if not isinstance(model.class_weight, dict):
        require("class_weight", "a dict, 'balanced' or None", str | None, "balanced".__eq__)
    if not (hasattr(model.solver, "init") and hasattr(model.solver, "update")):
        wanted = f"an optax optimizer such as optax.adam(0.05), or one of {listing(_SOLVERS)}"
        require("solver", wanted, str, _SOLVERS.__contains__)


def _row_weights(
    sample_weight: Any, class_weight: Any, classes: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    weights = np.ones(len(codes))
    if sample_weight is not None:
        given = weights * sample_weight if isinstance(sample_weight, Real) else sample_weight
        weights = check_array(given, ensure_2d=False, input_name="sample_weight").astype(np.float64)
    if weights.shape != codes.shape:
        raise DataError(f"sample_weight must have shape {codes.shape}, not {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise DataError("sample_weight must have no negative weight, and cannot be all zero.")
    if class_weight is not None:
        with np.errstate(divide="ignore"):  # "balanced" divides by each class's weight
            by_class = compute_class_weight(
                class_weight, classes=classes, y=classes[codes], sample_weight=weights
            )
        weights *= np.where(weights > 0, by_class[codes], 0)
        if not np.all(np.isfinite(weights) & (weights >= 0)):
            raise DataError(f"class_weight must be finite and not negative, not {class_weight!r}.")
    present = classes[np.bincount(codes, weights) > 0].tolist()
    if len(present) < 2:
        found = f"only one class, {present[0]!r}" if present else "none"
        raise DataError(f"A fit needs two or more classes of positive weight, but y has {found}.")
    return weights


def _with_constant(X: Any, value: float) -> Any:
    column = np.full((X.shape[0], 1), float(value))
    if sparse.issparse(X):
        return sparse.hstack([sparse.csr_array(column), X], format="csr")
    return np.hstack([column, X])


def _dense(coef: Any) -> np.ndarray:
    return coef.toarray() if sparse.issparse(coef) else np.asarray(coef, np.float64)
