"""Standardised risks with their ratios and differences, apart or as one table."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from jaxlogit.reports.estimates import Caption, Estimates, Rows, check_labels
from jaxlogit.reports.report import Report, Reported, stacked
from jaxlogit.storage import Stored

_PARTS = ("risks", "ratios", "differences")


@dataclass(frozen=True, eq=False, repr=False)
class Risks(Reported, Stored, tag="risks"):
    """Risks if everyone had each level of the exposure, and comparisons with the first level."""

    risks: Estimates
    ratios: Estimates
    differences: Estimates
    _captions: tuple[Caption, ...] = (Caption(),) * 3

    def __post_init__(self) -> None:
        for name, caption in zip(_PARTS, self._captions, strict=True):
            if not isinstance(table := getattr(self, name), Estimates):  # as a pickle holds it
                object.__setattr__(self, name, caption(table))

    @property
    def _tables(self) -> dict[str, Estimates]:
        """By their names in CSV and JSON."""
        names = ("risks", "risk_ratios", "risk_differences")
        return {name: getattr(self, part) for name, part in zip(names, _PARTS, strict=True)}

    def report(self, labels: Mapping[str, str] | None = None) -> Report:
        """The three side by side. `labels` renames columns and levels."""
        risks, *compared = (Rows(table, labels) for table in self._tables.values())
        found = [dict(zip(map(str, rows.keys), rows.cells(), strict=True)) for rows in compared]
        cells = [(*risks.headers(), *(rows.title for rows in (risks, *compared)))]
        for key, words, figures in zip(risks.keys, risks.words(), risks.cells(), strict=True):
            cells.append((*words, figures, *(own.get(str(key), "reference") for own in found)))
        check_labels([risks])
        table, n_labels = stacked(self._tables), len(risks.names)
        return Report(table, (risks.heading(),), tuple(cells), (), n_labels, chart=risks.chart())

    def __repr__(self) -> str:
        return "\n\n".join(map(str, self._tables.values()))

    def _repr_html_(self) -> str:
        return "".join(pd.DataFrame(table).to_html() for table in self._tables.values())
