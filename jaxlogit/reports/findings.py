"""What the checks of a fit mean, in words: what looks wrong, and what to try."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from jaxlogit.data.formulas.design import FormulaDesign
from jaxlogit.data.further import main_design
from jaxlogit.inference.checks.collinearity import LARGE_VIF
from jaxlogit.inference.checks.linearity import Linearity
from jaxlogit.inference.checks.null_model import Figure
from jaxlogit.inference.checks.residuals import GoodnessOfFit
from jaxlogit.inference.covariance.kinds import OVERDISPERSED
from jaxlogit.inference.fitted import Fitted
from jaxlogit.names import listing
from jaxlogit.reports.labels import Labels

_FALSE_ALARMS = 0.05  # the chance that some test finds fault with a correct model
_FALSE_OUTLIERS = 0.01  # the chance that some row of counts seems out of line
# In standard errors. The only event of a rare level moves its coefficient by up to √2 of them.
_LARGE_SHIFT = 1.5


@dataclass(frozen=True, eq=False)
class Evidence:
    """What each check found, or None if it was left out."""

    fitted: Fitted
    named: Labels
    terms: list[str]  # those that were asked for
    groups: GoodnessOfFit | None
    dispersion: Figure | None
    inflation: pd.DataFrame | None
    lines: Linearity
    rows: pd.DataFrame | None

    @property
    def n_tests(self) -> int:
        return len(self.lines.tests) + (self.groups is not None) + (self.dispersion is not None)

    @property
    def cutoff(self) -> float:
        """Bonferroni's, so that many terms raise no more false alarms than a few."""
        return _FALSE_ALARMS / max(self.n_tests, 1)

    def findings(self) -> tuple[str, ...]:
        """A wrong row comes first, since it can cause any of the others."""
        return (
            *self._of_rows(),
            *self._of_curves(),
            *self._of_dispersion(),
            *self._of_groups(),
            *self._of_redundancy(),
            *self._of_collinearity(),
        )

    def all_clear(self) -> str:
        """What to say if there is no finding."""
        if self.n_tests or self.inflation is not None or self.rows is not None:
            return "Nothing looks wrong in the checks that were made."
        return "None of the checks that could find a fault applies to this fit."

    def remarks(self) -> Iterator[str]:
        """Why a figure that may alarm is no finding, and how some were found."""
        if self.n_tests > 1:
            yield (
                f"With {self.n_tests:,} tests of fit, some small p-values are chance: only one "
                f"below {self.cutoff:.2g} counts as a finding."
            )
        if self.groups and np.isnan(self.groups.test.p):
            yield "Hosmer-Lemeshow has no p: its size comes from groups that expect too few events."
        if self.inflation is not None:
            large = self.inflation.loc[self.inflation["se_inflation"] ** 2 > LARGE_VIF]
            if large["collinear_with"].isna().any():
                yield "A large GVIF from a column's own powers or interactions does no harm."
        if shared := self.lines.shared:
            yield (
                f"Linearity of {listing(shared, self.named.of)}: with so many rows, these are "
                "Wald's tests, from a refit in which several of them bend at once."
            )
        if self.fitted.model.has_prior_function:
            yield "The prior enters Wald's test and the GVIF. Linearity is tested without it."
        if count := self.fitted.estimate.n_imputations:
            yield f"Tests are pooled over {count:,} imputations. R-squared and GVIF are means."

    def _of_rows(self) -> Iterator[str]:
        if (rows := self.rows) is None:
            return
        estimate, is_large = self.fitted.estimate, rows["shift"].abs() > _LARGE_SHIFT
        if estimate.sample.has_trials or self.fitted.model.family.outcome.is_number:
            # In a short table of counts every row weighs much, so it must be out of line too.
            spread = np.sqrt(estimate.dispersion.test.factor) if estimate.dispersion else 1
            far = -ndtri(_FALSE_OUTLIERS / 2 / estimate.sample.n_rows)
            is_large &= rows["residual"] > spread * far
        for row, name, shift in rows.loc[is_large, ["coefficient", "shift"]].itertuples():
            yield (
                f"Row {row} alone moves {self.named.of(name)} by about {abs(shift):.1f} standard "
                "errors. Check its values, and see whether your conclusions hold without it."
            )

    def _of_curves(self) -> Iterator[str]:
        design = main_design(self.fitted.model.design)
        has_formula = isinstance(design, FormulaDesign) and design.from_formula
        for term, test in sorted(self.lines.tests.items(), key=lambda pair: pair[1].p):
            if test.p < self.cutoff:
                name, curve = self.named.of(term), self.lines.remedies[term]
                is_crossed = sum(term in parts for parts in design.parts.values()) > 1
                advice = f"Try {curve} in its place" + ", in its interactions too" * is_crossed
                advice = advice if has_formula else f"Try a formula with {curve}"
                yield f"The effect of {name} is not a straight line ({_p(test.p)}). {advice}."

    def _of_dispersion(self) -> Iterator[str]:
        found, kind = self.dispersion, self.fitted.estimate.cov_kind
        advice = "The errors already allow for it."
        if found is None and kind == OVERDISPERSED:  # the fit's own test, as within groups
            yield f"The counts vary more than binomial ones would. {advice}"
        elif found is not None and found.p < self.cutoff:
            advice = "The errors are too small. Try cov='quasi'." if kind == "model" else advice
            yield (
                f"The counts vary {found.value:.2f} times as much as the model says "
                f"({_p(found.p)}): that is overdispersion, which a missing term can cause. {advice}"
            )

    def _of_groups(self) -> Iterator[str]:
        found = self.groups
        if found is not None and found.test.p < self.cutoff and found.merged_p < self.cutoff:
            yield (
                f"The predictions do not match the outcomes (Hosmer-Lemeshow, {_p(found.test.p)}): "
                f"in the worst group, the model expects {found.expected:.1%} and finds "
                f"{found.observed:.1%}. Look for a curve with plots.residuals, or try an "
                "interaction or another link."
            )

    def _of_redundancy(self) -> Iterator[str]:
        columns, aliased = self.fitted.model.design.terms, self.fitted.estimate.aliased
        if redundant := [term for term in self.terms if aliased[list(columns[term])].all()]:
            yield (
                f"Redundant, and so with no estimate: {listing(redundant, self.named.of)}. "
                "Leave such a term out."
            )

    def _of_collinearity(self) -> Iterator[str]:
        if self.inflation is None:
            return
        large = self.inflation.loc[self.inflation.index.isin(self.terms)].dropna()
        large, told = large.sort_values("se_inflation", ascending=False), set()
        for term, factor, other in large[["se_inflation", "collinear_with"]].itertuples():
            if term not in told:
                told |= {term, other}
                yield (
                    f"{self.named.of(term)} is collinear with other terms, most of all "
                    f"{self.named.of(other)}, so its errors are {factor:.1f} times as wide as they "
                    "would be. Predictions do not suffer. If you need its own effect, drop one of "
                    "them or combine them."
                )


def _p(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
