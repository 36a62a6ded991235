"""The covariance of the estimate, from the model or by the sandwich.

It is kept as a square root, whose rows are each shaped as the coefficients. The variance of a
prediction or a contrast is then a sum of squares, and loses nothing to cancellation between nearly
collinear columns.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxlogit.core.control import each
from jaxlogit.core.firth import Jeffreys
from jaxlogit.core.likelihood import expected_information, row_information
from jaxlogit.core.objective import Kernel, Objective
from jaxlogit.core.solvers import newton
from jaxlogit.core.solvers.bordered import Bordered
from jaxlogit.core.solvers.hessians import Formed, as_operator
from jaxlogit.core.units.rows import Rows
from jaxlogit.data.blocks import Block, Sample, Strata
from jaxlogit.data.chunks import Lazily, chunks, split_trials, sum_by
from jaxlogit.errors import DataError
from jaxlogit.families.family import Family
from jaxlogit.fitting import rank
from jaxlogit.fitting.proof import WELL_CONDITIONED
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.covariance import leverage
from jaxlogit.inference.covariance.satterthwaite import Satterthwaite
from jaxlogit.inference.covariance.units import Units, copies_of, units_of

KINDS = ("model", "quasi", "HC0", "HC1", "HC2", "HC3", *leverage.POWERS)
_KEPT_ENTRIES = 1 << 24  # between passes over clusters. More are computed again for each

Observations = Iterable[tuple[Block, np.ndarray]]  # chunks of single trials, and each row's copies


def model_root(family: Family, objective: Objective, end: newton.State) -> np.ndarray:
    """A with AᵀA the inverse information over θ: the bread. It has a row for each free entry.

    Under a prior it is Laplace's approximation: the inverse of the log posterior's own curvature.
    """
    free, theta, observed = objective.free, end.coef, as_operator(end.here.hessian)
    is_firth = isinstance(objective.penalty, Jeffreys)
    has_prior = objective.penalty is not None and not is_firth
    differs = family.uses_expected_information and family.shares_columns and not has_prior
    if not (differs or is_firth):
        information = jax.tree.map(lambda part: part * each(each(objective.total)), observed)
    elif isinstance(observed, Bordered):
        (rows,) = objective.blocks
        information = rows.X.bordered(_expected_weights(objective, rows, theta))
    else:
        information = Formed(expected_information(objective, theta))

    # The solve vouches only for the observed curvature, and the expected one can be far flatter.
    if differs and theta.ndim == 1 and free.any():
        least = WELL_CONDITIONED * information.among(free, fill=0).norm()
        if not information.among(free, fill=2 * least).exceeds(least):
            root = np.zeros((free.sum(), len(free)))
            triangle = rank.triangle(_weighted_rows(objective, theta), free.sum())
            root[:, free] = np.linalg.inv(triangle).T
            return root
    root = information.restrict(free).inverse_root()
    return root if free.all() else root[..., free, :]


def root_at(solved: Solved) -> np.ndarray:
    """`model_root` of a solution. This gives the expected information with any kernel."""
    problem, end, family = solved.problem, solved.end, solved.problem.model.family
    if family.uses_expected_information and not family.shares_columns and not problem.model.prior:
        model = replace(problem.model, family=family.with_expected_curvature())
        end = end._replace(here=replace(problem, model=model).expand(solved.theta))
    return model_root(family, problem.objective, end)


def prior_root(solved: Solved, bread: np.ndarray) -> np.ndarray:
    """Of a prior's information along the rows of `bread`, less any that is negative."""
    return _root(bread @ solved.prior_information @ bread.T)


def _expected_weights(objective: Objective, rows: Rows, theta: np.ndarray) -> np.ndarray:
    return rows.weights * row_information(objective.loss, rows.predictors(theta))[0, 0]


def _weighted_rows(objective: Objective, theta: np.ndarray) -> Iterator[np.ndarray]:
    """√W·X, the heaviest rows first, in which order QR keeps the digits of the light ones."""
    for rows in objective.blocks:
        W = _expected_weights(objective, rows, theta)
        columns = rows.X.times(np.eye(len(theta))[objective.free])
        yield (np.sqrt(W) * columns).T[np.argsort(-W)]


def sandwich_root(
    family: Family,
    kernel_of: Callable[[Block], Kernel],
    blocks: Iterable[Block],
    theta: np.ndarray,
    bread: np.ndarray,
    kind: str = "HC0",
    sample: Sample | None = None,
) -> np.ndarray:
    """As R's sandwich package: vcovHC, or vcovCL when the rows are clustered."""
    k, n = bread.shape[-2], 0.0
    is_sampled = sample is not None and sample.weight_kind == "sampling"
    meat, sums = np.zeros((k, k)), np.zeros(((sample and sample.n_clusters) or 0, k))
    present = np.zeros(len(sums))
    for block in blocks:
        copies, by_leverage = copies_of(block, is_sampled), kind in ("HC2", "HC3")
        units = units_of(family, kernel_of, theta, bread, block, copies, by_leverage)
        scores, copies = units.scores, units.copies
        if by_leverage:
            if np.any(units.leverage > 1 - 1e-9):
                raise DataError(f"A row has leverage 1, so {kind} is undefined. Use cov='HC1'.")
            scores = scores / (1 - units.leverage) ** (0.5 if kind == "HC2" else 1)
        n += copies.sum()
        if units.cluster is None:
            meat = meat + (scores * copies[..., None, :]) @ scores.mT
        else:
            sums += sum_by(units.cluster, (copies * scores).T, len(sums))
            present += np.bincount(units.cluster, copies, len(sums))

    if sample is not None and n <= k:
        raise DataError(f"Robust errors need more than {k} rows, one for each coefficient.")
    if len(sums):
        G = np.count_nonzero(present)
        if G < 2:
            raise DataError("Only one cluster has any weight. Clustered errors need at least two.")
        meat = sums.T @ sums * G / (G - 1) * ((n - 1) / (n - k) if kind == "HC1" else 1)
    elif kind == "HC1":
        meat *= n / (n - k)
    return _root(meat) @ bread


class Corrected(NamedTuple):
    """Covariance roots over the flat coefficients."""

    root: np.ndarray
    plain_root: np.ndarray  # of the sandwich with no correction at all
    satterthwaite: Satterthwaite


def corrected(
    solved: Solved, rows: Observations, n_clusters: int | None, kind: str, strata: Strata | None
) -> Corrected:
    """CR2, CR3 or a survey's. Without clusters, each observation is one."""
    problem, family = solved.problem, solved.problem.model.family
    bread = axes = root_at(solved)

    def along(axes: np.ndarray) -> Iterable[Units]:
        return _each(lambda part: units_of(family, problem.units, solved.theta, axes, *part), rows)

    k, power, back = len(bread), leverage.POWERS[kind], bread
    if not family.has_expected_information or family.structure.information == "observed":
        # Units that curve downwards have no leverage, so the others' information is whitened anew.
        total = sum(chunk.information() for chunk in along(bread))
        if problem.model.prior is not None:
            total = total + (own := prior_root(solved, bread)).T @ own
        lower = np.linalg.cholesky(total)
        axes, back = np.linalg.solve(lower, bread), lower.T @ bread
    units = along(axes)
    if n_clusters is None:
        found = leverage.adjust_units(units, power, strata)
    else:
        small = problem.n_rows * k * (1 + family.n_predictors) <= _KEPT_ENTRIES
        units = list(units) if small else units
        found = leverage.adjust_clusters(units, n_clusters, k, power, strata)
    back = solved.changes(back)
    root, plain_root = (_root(meat.matrix()) @ back for meat in (found.meat, found.plain_meat))
    satterthwaite = Satterthwaite.of(back, found.spectra, found.variance, power)
    if strata is not None:
        n, n_strata = found.meat.counts()
        if n <= n_strata:
            raise DataError(
                "The fitted rows lie in one cluster of each stratum, which leaves no degrees of "
                "freedom. Widen the subset, or merge strata."
            )
        # The leverages make up for the overall mean, and so do the strata's own factors.
        root = root * (1 - 1 / strata.sizes.sum()) ** power
        satterthwaite = satterthwaite._replace(design_df=float(n - n_strata), n_units=float(n))
    return Corrected(root, plain_root, satterthwaite)


def observations(
    blocks: Iterable[Block], is_sampled: bool, n_predictors: int, by_row: bool = False
) -> Observations:
    """Each trial is one, unless `by_row`."""

    def of_chunk(block: Block) -> tuple[Block, np.ndarray]:
        if by_row:
            return block, copies_of(block, is_sampled)
        rows, source, trials = split_trials(block)
        return rows, copies_of(block, is_sampled)[source] * trials

    parts = _each(of_chunk, Lazily(lambda b: chunks(b, n_predictors=n_predictors**2), blocks))
    return Lazily(lambda parts: (part for part in parts if len(part[1])), parts)


def _each(function: Callable, items: Iterable) -> Iterable:
    return Lazily(lambda source: map(function, source), items)


def root_of_larger(root: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Of a covariance that is as large as both in every direction. Both must be whitened."""
    excess = _root(other.mT @ other - root.mT @ root)  # its negative part is dropped
    return _root(root.mT @ root + excess.mT @ excess)


def _root(meat: np.ndarray) -> np.ndarray:
    sizes, axes = np.linalg.eigh(meat)
    return (axes * np.sqrt(np.maximum(sizes, 0))[..., None, :]).mT
