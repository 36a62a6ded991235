"""What the derivative checker returns, in a terminal and in a notebook."""

import html
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.derivatives.comparison import Finding, Verdict, entry_name
from jaxlogit.storage import Stored

_DIGITS = "{:.7g}"


@dataclass(frozen=True, eq=False, repr=False)
class DerivativeReport(Stored, tag="derivative report"):
    """`table` has a row for each derivative and point, showing the entry that agrees least.

    `problems` explains what failed. `notes` explains what could not be checked, or went wrong
    only at an extreme point, and does not count against `ok`.
    """

    table: pd.DataFrame
    problems: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        # Otherwise `assert check_derivatives(...)` would always pass.
        return self.ok

    def __repr__(self) -> str:
        table = self._shown().to_string(index=False, float_format=_DIGITS.format)
        paragraphs = [textwrap.fill(text, 96) for text in self._paragraphs()]
        return "\n\n".join([self._headline(), table, *paragraphs])

    def _repr_html_(self) -> str:
        table = self._shown().to_html(index=False, float_format=_DIGITS.format, border=0)
        paragraphs = "".join(f"<p>{html.escape(text)}</p>" for text in self._paragraphs())
        return f"<div><p><strong>{self._headline()}</strong></p>{table}{paragraphs}</div>"

    def _headline(self) -> str:
        return "Derivative check " + ("passed" if self.ok else "FAILED")

    def _shown(self) -> pd.DataFrame:
        return self.table.drop(columns="ok").dropna(axis="columns", how="all")

    def _paragraphs(self) -> list[str]:
        return [*self.problems, *(f"Note: {note}" for note in self.notes)]


def tabulate(findings: dict[str, list[Finding]], labels: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame(
        [_row(name, finding, labels) for name, found in findings.items() for finding in found]
    )


def _row(name: str, finding: Finding, labels: Sequence[str]) -> dict[str, Any]:
    comparison = finding.comparison
    autodiff, numeric, hand = comparison.autodiff, comparison.numeric, comparison.hand
    gap = autodiff - numeric.estimate
    if hand is None:
        hand = np.full(autodiff.shape, np.nan)
    elif finding.verdict is not Verdict.AUTODIFF_WRONG:
        gap = hand - autodiff
    if finding.verdict is Verdict.KINK:
        gap = numeric.jump
    worst = comparison.worst(gap)
    return {
        "derivative": name,
        "point": str(comparison.place),
        "entry": entry_name(worst, labels),
        "hand": hand[worst],
        "autodiff": autodiff[worst],
        "finite_difference": numeric.estimate[worst],
        "verdict": str(finding.verdict),
        "ok": not finding.fails,
    }
