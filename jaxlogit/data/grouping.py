"""The grouping factors of a formula's random terms: each row's group, and the groups' labels."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxlogit.data.blocks import Dataset, GroupingFactor
from jaxlogit.data.crossed import pasted
from jaxlogit.data.formulas.learning import RandomTerm
from jaxlogit.data.frames import column_of
from jaxlogit.data.further import Further, with_further
from jaxlogit.data.known_groups import group_positions
from jaxlogit.data.responses import coded_groups
from jaxlogit.errors import DataError


def with_random_terms(dataset: Dataset, terms: Sequence[RandomTerm]) -> Dataset:
    """The first factor is the one for quadrature: that with slopes, or else with most groups."""
    if dataset.frame is None:
        raise DataError("Random effects need the rows in memory. Read the files into one table.")
    if sum(term.has_slopes for term in terms) > 1:
        raise DataError(
            "Only one grouping factor can have random slopes. Keep those that matter most, and "
            "give the others an intercept alone, as in (1 | group)."
        )
    coded = [(term, *_coded(dataset.frame, term.factor.columns)) for term in terms]
    coded.sort(key=lambda each: (not each[0].has_slopes, -len(each[2])))
    for (a, a_codes, _), (b, b_codes, _) in itertools.combinations(coded, 2):
        if is_same_grouping(a_codes, b_codes):
            raise DataError(
                f"{a.factor.name} and {b.factor.name} make the same groups, so their variances "
                "cannot be told apart. Keep one term, with all its effects, as in (1 + x | group)."
            )

    (first, *others), codes, labels = zip(*coded, strict=True)
    further = Further.random(first.design, first.factor.name)
    further += tuple(Further((f"sd(Intercept|{term.factor.name})",)) for term in others)
    (block,), other_groups = dataset.blocks, np.column_stack(codes[1:]) if others else None
    dataset = replace(
        dataset,
        blocks=(block._replace(group=codes[0], other_groups=other_groups),),
        within=first.factor.name,
        factors=tuple(term.factor for term in (first, *others)),
        groups=labels[0],
        other_labels=labels[1:],
    )
    return with_further(dataset, further)


def is_same_grouping(a: np.ndarray, b: np.ndarray) -> bool:
    return a.max() == b.max() == pasted([a, b]).max()


def _coded(frame: pd.DataFrame, columns: Sequence[str]) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Each row's group, and each group's label, which for several columns is a tuple."""
    each = [coded_groups(column_of(frame, name), f"The group {name!r}") for name in columns]
    if len(each) == 1:
        return each[0][0], tuple(each[0][1].tolist())
    codes = pasted([own for own, _ in each])
    one_row_each = np.unique(codes, return_index=True)[1]
    parts = (labels[own[one_row_each]].tolist() for own, labels in each)
    return codes, tuple(zip(*parts, strict=True))


def labels_by_column(factor: GroupingFactor, labels: Sequence[Any]) -> dict[str, Sequence[Any]]:
    """Each group's value in each of the factor's columns."""
    parts = [labels] if len(factor.columns) == 1 else zip(*labels, strict=True)
    return dict(zip(factor.columns, parts, strict=True))


def fitted_groups(rows: pd.DataFrame, factor: GroupingFactor, labels: Sequence[Any]) -> np.ndarray:
    """Each new row's position among a factor's `labels`, or −1 if its group is new or missing."""
    fitted, new = [], []
    for name, own in labels_by_column(factor, labels).items():
        distinct = {label: code for code, label in enumerate(dict.fromkeys(own))}
        codes, seen = pd.factorize(column_of(rows, name))
        fitted.append([distinct[label] for label in own])
        new.append(np.array([*group_positions(name, list(distinct), seen.tolist()), -1])[codes])
    return pd.MultiIndex.from_arrays(fitted).get_indexer(pd.MultiIndex.from_arrays(new))
