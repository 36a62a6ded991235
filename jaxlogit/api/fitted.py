"""The numbers behind a `Fit`, and their translation into the user's names."""

import functools
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api import options
from jaxlogit.data.blocks import Block, Dataset
from jaxlogit.data.frames import COPY_BELOW_CELLS
from jaxlogit.errors import DataError
from jaxlogit.families.custom import traits_of
from jaxlogit.fitting import rank
from jaxlogit.fitting.model import Specification, against_reference
from jaxlogit.fitting.solve import Estimate, approximate_at
from jaxlogit.inference import covariance
from jaxlogit.runtime.precision import in_float64

PICKLE_FORMAT = 1


@dataclass(frozen=True, eq=False)
class Fitted:
    dataset: Dataset
    found: Estimate
    loss: Any  # as the user gave them
    penalty: Any
    cov_kind: str | None
    root: np.ndarray | None  # of the covariance of θ
    mean_loss: float

    @classmethod
    def of(
        cls, dataset: Dataset, found: Estimate, loss: Any, penalty: Any, kind: str | None
    ) -> "Fitted":
        root = None
        if kind == "model":
            root = covariance.model_root(found)
        elif kind is not None:
            root = covariance.sandwich_root(found, dataset, kind)
        mean_loss = found.value if found.setup.spec.penalty is None else _mean_loss(found)
        return cls(dataset, found, loss, penalty, kind, root, mean_loss)

    def __reduce__(self) -> tuple:
        # A traced function cannot be stored, so the user's own is, and is traced again on loading.
        bare = self.found._replace(setup=replace(self.found.setup, spec=None))
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return _load, (PICKLE_FORMAT, state | {"found": bare})

    @property
    def spec(self) -> Specification:
        return self.found.setup.spec

    @functools.cached_property
    def coef(self) -> np.ndarray:
        return self.found.coef

    @property
    def class_order(self) -> list[int]:
        """Positions in `Outcome.labels`, in the classes' own order whatever the reference."""
        outcome = self.dataset.outcome
        others = list(range(1, len(outcome.labels)))
        return [*others[: outcome.reference_place], 0, *others[outcome.reference_place :]]

    def reported(self, coef: Any) -> Any:
        return against_reference(coef, self.spec.n_classes)

    def by_reported(self, by_column: np.ndarray) -> np.ndarray:
        return np.tile(by_column, (self.spec.n_classes or 2) - 1)

    @property
    def blank(self) -> np.ndarray:
        """Zero for each reported coefficient, or NaN where its column is redundant."""
        return self.by_reported(np.where(self.found.setup.aliased, np.nan, 0))

    @property
    def labels(self) -> list[str]:
        names, classes = self.dataset.design.names, self.dataset.outcome.labels[1:]
        if self.spec.n_classes is None:
            return list(names)
        return [f"{label}:{name}" for label in classes for name in names]

    @functools.cached_property
    def index(self) -> pd.Index:
        return coefficient_index(self.dataset)

    def labelled(self, values: np.ndarray, name: str) -> Any:
        """A Series by term or, for softmax, a table of terms × classes."""
        if self.spec.n_classes is None:
            return pd.Series(values + self.blank, self.index.view(), name=name, copy=False)
        names, classes = list(self.dataset.design.names), list(self.dataset.outcome.labels[1:])
        table = (values + self.blank).reshape(len(classes), -1).T
        return pd.DataFrame(table, pd.Index(names), pd.Index(classes))

    @functools.cached_property
    def to_user(self) -> np.ndarray:
        return self.found.setup.basis.matrix(self.spec.n_classes)

    @functools.cached_property
    def functionals(self) -> np.ndarray:
        """Each reported coefficient as a linear function (row) of the flattened coefficients."""
        size = self.coef.size
        return self.reported(np.eye(size).reshape(size, *self.coef.shape)).T

    def errors(self, functionals: np.ndarray | None = None) -> np.ndarray:
        """Standard errors of linear functions of the coefficients, by default the reported ones."""
        return np.linalg.norm(self.spread(functionals), axis=-1)

    def spread(self, functionals: np.ndarray | None = None) -> np.ndarray:
        if self.root is None:
            raise DataError(
                "A penalised fit has no valid Wald errors, intervals or p-values. "
                "Use the bootstrap: fit.bootstrap(1000).conf_int()."
            )
        functionals = self.functionals if functionals is None else functionals
        return functionals @ (self.to_user @ self.root)

    @functools.cached_property
    def null(self) -> np.ndarray:
        """For each redundant column, a combination of the columns that is zero in every row."""
        spec, setup = self.spec, self.found.setup
        null = np.zeros((len(setup.aliased), 0))
        if setup.aliased.any():
            span = rank.span(setup.blocks, spec.intercept, spec.unpenalised)
            exact = np.where(np.abs(span.null) > 1e-9 * np.abs(span.null).max(axis=0), span.null, 0)
            to_user = span.leveller.to_user()
            combined = to_user @ exact
            null = np.zeros((len(setup.aliased), exact.shape[1]))
            null[spec.unpenalised] = combined * (
                np.abs(combined) > 1e-9 * np.abs(to_user) @ np.abs(exact)
            )
        return null

    def is_estimable(self, rows: np.ndarray) -> np.ndarray:
        """Whether row·coef is the same whichever of the redundant columns is left out."""
        return ~np.any(np.abs(rows @ self.null) > 1e-7 * np.abs(rows) @ np.abs(self.null), axis=-1)

    def rows(self, what: str) -> Block:
        """The data again, for work that needs more than the estimate."""
        options.require_in_memory(self.dataset, what)
        self.require_unchanged()
        return next(iter(self.dataset.blocks))

    def require_unchanged(self) -> None:
        """A large X is the caller's own memory, and a stream is the caller's own files."""
        setup = self.found.setup
        if setup.can_compile and setup.block.X.size < COPY_BELOW_CELLS:
            return
        afresh = self.found._replace(setup=replace(setup))  # without any copy that it has cached
        if not abs(_mean_loss(afresh) - self.mean_loss) <= 1e-10 * abs(self.mean_loss):
            raise DataError("The data have changed since this model was fitted. Fit it again.")


def coefficient_index(dataset: Dataset) -> pd.Index:
    names, classes = list(dataset.design.names), list(dataset.outcome.labels[1:])
    if not dataset.outcome.multiclass:
        return _term_index(dataset.design.names)
    return pd.MultiIndex.from_product([classes, names], names=["class", "term"])


@functools.lru_cache(8)
def _term_index(names: tuple[str, ...]) -> pd.Index:
    """Building one takes a fifth as long as a small fit. Users only ever get views of it."""
    return pd.Index(list(names))


def _mean_loss(found: Estimate) -> float:
    return float(approximate_at(found.setup, found.theta, order=0, penalised=False).value)


@in_float64
def _load(version: int, state: dict[str, Any]) -> Fitted:
    if version != PICKLE_FORMAT:
        raise DataError("This fit was stored by a newer jaxlogit. Upgrade to open it.")
    found = state["found"]
    spec = options.specify(state["dataset"], traits_of(state["loss"]), state["penalty"])
    return Fitted(**state | {"found": found._replace(setup=replace(found.setup, spec=spec))})
