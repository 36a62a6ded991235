"""`Fit`: a fitted model, and all that can be asked of it."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api.bootstrap import Bootstrap
from jaxlogit.api.diagnostics import Influence
from jaxlogit.api.effects import Effects
from jaxlogit.errors import DataError
from jaxlogit.evaluation import optimism
from jaxlogit.inference import density, prediction, splines, wald_tests
from jaxlogit.inference.effects.source import Source
from jaxlogit.inference.effects.tables import warn_of_impossible_risks
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.influence import row_influence
from jaxlogit.inference.likelihood import deviance, nesting, ratio_tests
from jaxlogit.inference.own_intervals import OwnIntervals, coefficient_p_values
from jaxlogit.inference.resamples import plans
from jaxlogit.reports.checks import Checks, check
from jaxlogit.reports.estimates import Estimates
from jaxlogit.reports.report import Report
from jaxlogit.reports.summary import summarise
from jaxlogit.runtime.precision import in_float64
from jaxlogit.storage import saving


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Effects, tag="fit"):
    """The immutable result of `jl.fit`."""

    @property
    def coef(self) -> Any:
        """A Series by term. For softmax, a table of terms × classes, against the reference."""
        return self._fitted.labelled(self._fitted.coef, "coef")

    @property
    def se(self) -> Any:
        """Standard errors, shaped as `coef`."""
        return self._fitted.labelled(self._fitted.se, "se")

    @property
    def df(self) -> Any:
        """The degrees of freedom of each error, shaped as `coef`: infinite for the normal."""
        fitted = self._fitted
        return fitted.labelled(fitted.df + 0 * fitted.se, "df")

    @property
    def edf(self) -> pd.Series:
        """The effective degrees of freedom of each s(x): 1 for a straight line."""
        edf = {smooth.term: smooth.edf for smooth in self._fitted.model.smooths}
        return pd.Series(edf, dtype=float, name="edf")

    @property
    def cov(self) -> pd.DataFrame:
        fitted = self._fitted
        root = fitted.model.reported(fitted.root) + 0 * fitted.se
        return pd.DataFrame(root.T @ root, fitted.model.index, fitted.model.index)

    @property
    @in_float64
    def p_values(self) -> Any:
        """By Wald's test or, with Firth's penalty, by the penalised likelihood ratio."""
        return self._fitted.labelled(coefficient_p_values(self._fitted), "p")

    @property
    def n_rows(self) -> int:
        """The rows that were used."""
        return self._fitted.estimate.sample.n_rows

    @property
    def n_dropped(self) -> int:
        """The rows that were left out for a missing value."""
        return self._fitted.estimate.sample.n_dropped

    @property
    def n_steps(self) -> int:
        """The solver's steps on all the rows, after any head start from a sample of them."""
        return self._fitted.estimate.n_steps

    @property
    def classes(self) -> tuple[Any, ...]:
        """(non-event, event), or the softmax classes in the order of `predict_proba`."""
        return self._fitted.model.family.classes

    @property
    def loglik(self) -> float:
        """The log-likelihood at the estimate, without any penalty or prior."""
        return deviance.loglik(self._fitted)

    @functools.cached_property
    @in_float64
    def log_density(self) -> Callable[[Any], Any]:
        """The log-likelihood plus any log prior, as a JAX function of an array shaped as `coef`.

        It is −inf outside any bounds. `jit`, `grad` and `vmap` work on it, with or without x64.
        """
        return density.log_density(self._fitted)

    @property
    def deviance(self) -> float:
        return deviance.deviance(self._fitted)

    @property
    @in_float64
    def null_deviance(self) -> float:
        return deviance.null_deviance(self._fitted)

    @property
    def aic(self) -> float:
        return deviance.criterion(self._fitted, "AIC")

    @property
    def bic(self) -> float:
        return deviance.criterion(self._fitted, "BIC")

    def conf_int(
        self, method: str | None = None, level: float = 0.95, *, terms: Any = None
    ) -> Estimates:
        """Intervals for the coefficients, or for some `terms`: "wald" or "profile".

        The default is the profile for a Firth fit and for a bounded parameter, and otherwise Wald.
        If `coef` is biased by over half an error, the default is about the bias-reduced estimate.
        """
        return self._limits(method, level, terms)

    @property
    def random_effects(self) -> pd.DataFrame:
        """For each group, the mode of its effects given its rows, and their errors."""
        return prediction.random_effects(self._fitted)

    @property
    def icc(self) -> float:
        """The intraclass correlation: the random effects' share of the latent variance."""
        return prediction.intraclass_correlation(self._fitted)

    @in_float64
    def summary(
        self,
        method: str | None = None,
        level: float = 0.95,
        per: Mapping[str, float] | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        terms: str | Sequence[str] | None = None,
    ) -> Report:
        """A report to print, or to show in a notebook. Its numbers are in `.table`.

        `labels` renames columns, terms and levels. `terms` chooses and orders the rows.
        """
        return summarise(self._fitted, method, level, per, labels, terms)

    @in_float64
    def predict_proba(
        self, new: Any = None, *, offset: Any = None, population: bool = False
    ) -> Any:
        """The probability of the event for each new row, by default the fitted ones.

        For softmax or levels, a table with a column for each. For a count or another number, its
        mean. For a conditional model, the row's share of its set. An incomplete row gives NaN.

        With random effects, a fitted group has its own. A new group gets the mean over the
        population, and with `population` every row does.
        """
        fitted, family = self._fitted, self._fitted.model.family
        X, offset, index = prediction.new_rows(self._fitted, new, offset)
        groups = prediction.known_groups(fitted, new, population)
        if family.predicts_by_group:
            logs = prediction.logs_by_group(fitted, new, X, offset)
        else:
            logs = prediction.predicted_logs(fitted, X, offset, groups)
        means = family.means(logs)
        warn_of_impossible_risks(means[-1], family)
        return family.probabilities(means, index)

    def predict(
        self,
        new: Any = None,
        threshold: float = 0.5,
        *,
        offset: Any = None,
        population: bool = False,
    ) -> np.ndarray:
        """The event's label where its probability is at least `threshold`, and else the other.

        For softmax, the most probable class. An incomplete row gives None.
        """
        family = self._fitted.model.family
        if family.outcome.is_number:
            raise DataError(
                "This outcome is a number, with no labels. predict_proba gives its mean."
            )
        # Infinity is the threshold that `jl.evaluate` gives for "never predict the event".
        valid = np.asarray(threshold).dtype.kind in "iuf" and (
            0 <= threshold <= 1 or threshold == np.inf
        )
        if not valid or not (family.has_event or threshold == 0.5):
            raise DataError("threshold must be a probability, and is only for a binary outcome.")
        p = np.asarray(self.predict_proba(new, offset=offset, population=population))
        labels = pd.Index(self.classes).to_numpy()[family.choose(p, threshold)]
        unknown = np.isnan(p if p.ndim == 1 else p[:, 0])
        return np.where(unknown, np.array(None), labels.astype(object)) if unknown.any() else labels

    @in_float64
    def bootstrap(
        self,
        n_resamples: int | None = None,
        *,
        seed: int = 0,
        indices: Any = None,
        kind: str | None = None,
        strata: Any = None,
        cluster: Any = None,
        batch_size: int | None = None,
        devices: Sequence[Any] | None = None,
    ) -> Bootstrap["Fit"]:
        """Refit `n_resamples` resamples (2000 by default), each to 1e-4 standard errors.

        indices: your own resamples, as positions among the fitted rows (resamples × rows).
        kind: "cases" draws rows, "parametric" draws outcomes, "bayesian" draws Dirichlet weights.
            The default is "cases" or, with several grouping factors, "parametric".
        strata: a column or array. Each stratum keeps its size.
        cluster: columns or an array. Whole clusters are drawn: by default, those of the fit.
        batch_size, devices: how many resamples to solve at once, and where. Neither changes them.
        """
        fitted = self._fitted
        if indices is None:
            count = 2000 if n_resamples is None else n_resamples
            plan = plans.drawn(fitted, count, seed, kind, strata, cluster)
        else:
            plans.require_only_indices(n_resamples, seed, kind, strata, cluster)
            plan = plans.given(fitted.rows("The bootstrap"), indices)
        refits = plans.run(fitted, plan, batch_size, devices)
        return Bootstrap(fitted, self, plan.group, refits, plan.scheme, plan.recipe)

    @in_float64
    def lr_tests(self) -> pd.DataFrame:
        """A likelihood-ratio test for each term that no interaction contains, as R's drop1.

        With many terms for the number of rows, `p` is that of `adjusted_chi2`.
        """
        return ratio_tests.term_tests(self._fitted)

    @in_float64
    def wald_tests(self, method: str | None = None) -> pd.DataFrame:
        """A Wald test for each term of `lr_tests`. It holds with clusters and weights too.

        The `statistic` is χ² on `df`. Where the fit's own `df` is finite, `p` comes from an F with
        `denominator_df`. method="wald" tests `coef` itself, even if that is biased.
        """
        return wald_tests.term_tests(self._fitted, method)

    @in_float64
    def joint_test(self, what: Any, method: str | None = None) -> pd.Series:
        """Wald's test that several values are all zero, with the figures of `wald_tests`.

        what: anything that `contrast` takes, or a list of terms, coefficients and combinations.
        """
        return wald_tests.joint_test(self._fitted, what, method)

    @in_float64
    def parallel_tests(self) -> pd.DataFrame:
        """For each term of an ordinal model, the likelihood-ratio test that one slope serves."""
        return ratio_tests.parallel_tests(self._fitted)

    @in_float64
    def compare(self, other: "Fit") -> pd.Series:
        """The likelihood-ratio test between this fit and a nested one, on the same rows."""
        if not isinstance(other, Fit):
            raise DataError(f"compare() needs another fit, not a {type(other).__name__}.")
        return nesting.compare(self._fitted, other._fitted)

    @in_float64
    def checks(
        self, *, labels: Mapping[str, str] | None = None, terms: str | Sequence[str] | None = None
    ) -> Checks:
        """A report on the fit: R², goodness of fit, collinearity, linearity and influential rows.

        It says what looks wrong and what to try. `labels` and `terms` are those of `summary`.
        """
        return check(self._fitted, self._members, labels, terms)

    @property
    def knots(self) -> dict[str, tuple[float, ...]]:
        """Of each spline. The first and the last are its boundary knots."""
        return splines.knots(self._fitted.model.design)

    @in_float64
    def influence(self, *, leave_one_out: bool = False) -> Influence:
        """Leverage, residuals, Cook's distance, and each row's effect on each coefficient."""
        return Influence(*row_influence(self._fitted, leave_one_out))

    @in_float64
    def validate(
        self, n_resamples: int = 500, *, seed: int = 0, strata: Any = None
    ) -> pd.DataFrame:
        """AUC, Brier score and calibration slope, corrected on rows that refits have not seen."""
        return optimism.validate(self._fitted, n_resamples, seed, strata)

    def save(self, path: str | os.PathLike[str], *, groups: bool = False) -> None:
        """Write the model as JSON, without any of its rows. `jl.load` reads it.

        groups: also write each group's label and random effects, which may identify people.
        """
        self.summary()  # leaves in the cache whatever it needs from the rows
        saving.save(self._fitted, path, groups)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @property
    def _source(self) -> Source:
        return OwnIntervals(self._fitted)

    @property
    def _members(self) -> tuple[Fitted, ...]:
        """The fits that hold its rows: this one, unless it is pooled."""
        return (self._fitted,)


def load(path: str | os.PathLike[str], *, loss: Any = None, mean: Any = None) -> Fit:
    """The model that `Fit.save` wrote. It has no rows, and no code from the file is run.

    loss, mean: any functions of your own that the model was fitted with.
    """
    fit = Fit(saving.load(path, loss, mean))
    with saving.faults_blamed_on(path):
        fit.summary()  # reads nearly every part, so that a fault shows now
    return fit
