"""`Fit`: a fitted model, and all that can be asked of it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.api import diagnostics
from jaxlogit.api.bootstrap import Bootstrap
from jaxlogit.api.effects import Effects
from jaxlogit.checks import require_level
from jaxlogit.errors import DataError
from jaxlogit.evaluation import optimism as validation
from jaxlogit.inference import prediction, wald, wald_tests
from jaxlogit.inference.effects.estimands import Estimand, Linear, linearised, row_shares
from jaxlogit.inference.effects.row_means import with_sampled_rows
from jaxlogit.inference.effects.scales import labels
from jaxlogit.inference.likelihood import ratio_tests as likelihood
from jaxlogit.inference.resamples import plans
from jaxlogit.reports.report import Report
from jaxlogit.reports.summary import summarise
from jaxlogit.runtime.precision import in_float64


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Effects):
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
    def cov(self) -> pd.DataFrame:
        fitted = self._fitted
        root = fitted.model.reported(fitted.root) + 0 * fitted.se
        return pd.DataFrame(root.T @ root, fitted.model.index, fitted.model.index)

    @property
    @in_float64
    def p_values(self) -> Any:
        """By Wald's test or, with Firth's penalty, by the penalised likelihood ratio."""
        fitted = self._fitted
        if fitted.model.is_firth:
            return fitted.labelled(likelihood.coefficient_tests(fitted), "p")
        p = wald.p_values(fitted.coef, fitted.se, fitted.df)
        at_zero = (fitted.model.bounds[:, 0] < 0) & (fitted.model.bounds[:, 1] > 0)
        return fitted.labelled(np.where(at_zero, p, np.nan), "p")  # compare() tests a bound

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
        """The log-likelihood at the estimate, without any penalty."""
        return self._grouping[1] - self._summed_loss("log-likelihood")

    @property
    def deviance(self) -> float:
        return 2 * (self._summed_loss("deviance") - self._grouping[0])

    @property
    @in_float64
    def null_deviance(self) -> float:
        likelihood.require_likelihood(self._fitted, "deviance")
        return 2 * (likelihood.null_loss(self._fitted) - self._grouping[0])

    @property
    def aic(self) -> float:
        return self._criterion("AIC", 2)

    @property
    def bic(self) -> float:
        return self._criterion("BIC", np.log(self._grouping[2]))

    @in_float64
    def conf_int(
        self, method: str | None = None, level: float = 0.95, *, terms: Any = None
    ) -> pd.DataFrame:
        """Intervals for the coefficients, or for some `terms`: "wald" or "profile".

        The default is the profile for a Firth fit and for a bounded parameter, and otherwise Wald.
        """
        fitted, bounds = self._fitted, self._fitted.model.bounds
        if method not in (None, "wald", "profile"):
            raise DataError(
                f"method must be 'wald' or 'profile', not {method!r}. "
                "Percentile, basic and BCa intervals come from fit.bootstrap()."
            )
        require_level(level)
        chosen, limits = fitted.chosen(terms), bounds * np.nan
        profiled = chosen & (likelihood.profiled(fitted) if method is None else method == "profile")
        if (chosen & ~profiled).any():
            limits = np.clip(
                wald.limits(fitted.coef, fitted.se, fitted.df, level), *bounds.T[..., None]
            )
        if profiled.any():
            limits[profiled] = likelihood.profile_intervals(fitted, level, profiled, method is None)
        table = pd.DataFrame(limits, fitted.model.index, pd.Index(["lower", "upper"]))
        return table if terms is None else table.loc[chosen]

    @property
    def random_effects(self) -> pd.DataFrame:
        """For each group, the mode of its effects given its rows, and their errors."""
        return prediction.random_effects(self._fitted)

    @property
    def icc(self) -> float:
        """The intraclass correlation: the random effects' share of the latent variance."""
        return prediction.intraclass_correlation(self._fitted)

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
        return summarise(self, method, level, per, labels=labels, terms=terms)

    @in_float64
    def predict_proba(
        self, new: Any = None, *, offset: Any = None, population: bool = False
    ) -> Any:
        """The probability of the event for each new row, by default the fitted ones.

        For softmax or ordered levels, a table with a column for each. For a count or another
        number, its mean. An incomplete row gives NaN.

        With random effects, a fitted group has its own. A new group gets the mean over the
        population, and with `population` every row does.
        """
        fitted, family = self._fitted, self._fitted.model.family
        X, offset, index = prediction.new_rows(self._fitted, new, offset)
        groups = prediction.known_groups(fitted, new, population)
        logs = prediction.predicted_logs(fitted, X, offset, groups)
        return family.probabilities(family.means(logs), index)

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
        kind: str = "cases",
        strata: Any = None,
        cluster: Any = None,
        batch_size: int | None = None,
        devices: Sequence[Any] | None = None,
    ) -> Bootstrap:
        """Refit `n_resamples` resamples (2000 by default), each to 1e-4 standard errors.

        indices: your own resamples, as positions among the fitted rows (resamples × rows).
        kind: "cases" draws rows, "parametric" draws outcomes, "bayesian" draws Dirichlet weights.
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
        """A likelihood-ratio test for each term that no interaction contains, as R's drop1."""
        return likelihood.term_tests(self._fitted)

    @in_float64
    def wald_tests(self) -> pd.DataFrame:
        """A Wald test for each term of `lr_tests`. It holds with clusters and weights too.

        The `statistic` is χ² on `df`. Where the fit's own `df` is finite, `p` comes from an F with
        `denominator_df`.
        """
        return wald_tests.term_tests(self._fitted)

    @in_float64
    def joint_test(self, what: Any) -> pd.Series:
        """Wald's test that several values are all zero, with the figures of `wald_tests`.

        what: anything that `contrast` takes, or a list of terms, coefficients and combinations.
        """
        return wald_tests.joint_test(self._fitted, what)

    @in_float64
    def parallel_tests(self) -> pd.DataFrame:
        """For each term of an ordinal model, the likelihood-ratio test that one slope serves."""
        return likelihood.parallel_tests(self._fitted)

    @in_float64
    def compare(self, other: "Fit") -> pd.Series:
        """The likelihood-ratio test between this fit and a nested one, on the same rows."""
        if not isinstance(other, Fit):
            raise DataError(f"compare() needs another fit, not a {type(other).__name__}.")
        return likelihood.compare(self._fitted, other._fitted)

    @in_float64
    def influence(self, *, leave_one_out: bool = False) -> diagnostics.Influence:
        """Leverage, residuals, Cook's distance, and each row's effect on each coefficient."""
        return diagnostics.row_influence(self._fitted, leave_one_out)

    @in_float64
    def validate(
        self, n_resamples: int = 500, *, seed: int = 0, strata: Any = None
    ) -> pd.DataFrame:
        """AUC, Brier score and calibration slope, corrected for optimism by the bootstrap."""
        return validation.validate(self._fitted, n_resamples, seed, strata)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON, without any of its rows. `jl.load` reads it."""
        from jaxlogit.storage.saving import save

        save(self, path)

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _infer(
        self, estimand: Estimand, method: str | None, level: float, rows_vary: bool = False
    ) -> pd.DataFrame:
        fitted, estimate = self._fitted, self._fitted.estimate
        rows = estimand.functionals if isinstance(estimand, Linear) else None
        if method not in (None, "wald") and (method != "profile" or rows is None):
            raise DataError(
                f"A fit gives 'wald' intervals here, not {method!r}. A linear contrast has a "
                "'profile' too, and the others need fit.bootstrap()."
            )
        require_level(level)
        value, slopes, by_row = linearised(estimand, estimate.coef, rows_vary)
        se, df = np.linalg.norm(slopes @ fitted.root.T, axis=1), estimate.df(slopes)
        if by_row is not None:
            se, df = with_sampled_rows(
                se, df, by_row, row_shares(estimand), fitted.dataset("This mean")
            )
        # What rests only on parameters at their bounds is not known exactly: it has no Wald error.
        on_bound = fitted.is_held & np.isnan(fitted.model.fixed)
        is_blank = np.isnan(df) | (se == 0) & slopes[:, on_bound].any(axis=1)
        table = wald.figures(value, np.where(is_blank, np.nan, se), df, level)
        table["p"] = np.where(se == 0, np.nan, table["p"])  # what was fixed is not tested
        if rows is not None and likelihood.is_profiled(fitted, rows, method):
            table |= likelihood.profile_contrasts(fitted, rows, level, method is None)
        elif estimate.satterthwaite is not None:
            table["df"] = df
        return pd.DataFrame(np.column_stack([*table.values()]), columns=labels(*table), copy=False)

    @property
    def _grouping(self) -> list[float]:
        return likelihood.grouping_terms(self._fitted).tolist()

    def _summed_loss(self, what: str) -> float:
        likelihood.require_likelihood(self._fitted, what)
        return self._fitted.estimate.mean_loss * self._fitted.estimate.total

    def _criterion(self, name: str, price: float) -> float:
        likelihood.require_plain_likelihood(self._fitted, name, robust_too=False)
        return float(price * self._fitted.estimate.n_free - 2 * self.loglik)
