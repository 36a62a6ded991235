"""The covariance of the estimate, from the model or by the sandwich.

It is kept as a square root, whose rows are each shaped as the coefficients. The variance of a
prediction or a contrast is then a sum of squares, and loses nothing to cancellation between nearly
collinear columns.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, cast

import numpy as np

from jaxlogit.core import linear
from jaxlogit.core.control import each
from jaxlogit.core.likelihood import expected_information, row_information
from jaxlogit.core.objective import Objective
from jaxlogit.core.solvers import newton
from jaxlogit.core.solvers.bordered import Bordered
from jaxlogit.core.solvers.curvature import exceeds, restrict
from jaxlogit.data.blocks import Block, Sample, Strata
from jaxlogit.data.chunks import Lazily, chunks, split_trials, sum_by
from jaxlogit.errors import DataError
from jaxlogit.families.family import Family
from jaxlogit.fitting import rank
from jaxlogit.fitting.basis import Basis
from jaxlogit.fitting.factored import Factored
from jaxlogit.fitting.solve import WELL_CONDITIONED, Solved
from jaxlogit.inference.covariance import leverage
from jaxlogit.inference.covariance.satterthwaite import Satterthwaite
from jaxlogit.inference.covariance.units import Units, copies_of, units_of

KINDS = ("model", "HC0", "HC1", "HC2", "HC3", *leverage.POWERS)
_KEPT_ENTRIES = 1 << 24  # between passes over clusters. More are computed again for each

Observations = Iterable[tuple[Block, np.ndarray]]  # chunks of single trials, and each row's copies


def model_root(family: Family, objective: Objective, end: newton.State) -> np.ndarray:
    """A with AᵀA the inverse information over θ: the bread. It has a row for each free entry."""
    free, theta = objective.free, end.coef
    if isinstance(end.here.hessian, Bordered):
        (rows,) = objective.blocks
        W = rows.weights * row_information(objective.loss, rows.predictors(theta))[0, 0]
        if family.has_expected_information:
            matrix = cast(Factored, rows.X).bordered(W).restricted(free)
            if exceeds(matrix, WELL_CONDITIONED * matrix.norm()):
                root = matrix.cholesky().inverse_factor()
                return root if free.all() else root[free]
        end = end._replace(here=end.here._replace(hessian=np.asarray(end.here.hessian)))
    if family.has_expected_information and (objective.penalty is not None or not family.has_odds):
        information = expected_information(objective, theta)
    else:
        information = end.here.hessian * each(each(objective.total))
    # The solve vouches only for the observed curvature, and the expected one can be far flatter.
    if family.has_expected_information and not family.has_odds and theta.ndim == 1:
        inner = information[np.ix_(free, free)]
        if np.linalg.cond(inner) > 1 / WELL_CONDITIONED:
            root = np.zeros((len(inner), len(free)))
            triangle = rank.triangle(_weighted_rows(objective, theta), len(inner))
            root[:, free] = np.linalg.inv(triangle).T
            return root
    return linear.inverse_root(restrict(information, free)).mT[..., free, :]


def _weighted_rows(objective: Objective, theta: np.ndarray) -> Iterator[np.ndarray]:
    """√W·X, the heaviest rows first, in which order QR keeps the digits of the light ones."""
    for rows in objective.blocks:
        W = rows.weights * row_information(objective.loss, rows.predictors(theta))[0, 0]
        columns = rows.X.times(np.eye(len(theta))[objective.free])
        yield (np.sqrt(W) * columns).T[np.argsort(-W)]


def sandwich_root(
    family: Family,
    basis: Basis,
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
        units = units_of(family, basis, theta, bread, block, copies_of(block, is_sampled))
        scores, copies = units.scores, units.copies
        if kind in ("HC2", "HC3"):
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
    problem, family, basis = solved.problem, solved.problem.model.family, solved.problem.basis
    bread = axes = model_root(family, problem.objective, solved.end)

    def along(axes: np.ndarray) -> Iterable[Units]:
        return _each(lambda part: units_of(family, basis, solved.theta, axes, *part), rows)

    k, power, back = len(bread), leverage.POWERS[kind], bread
    if not family.has_expected_information:
        # Units that curve downwards have no leverage, so the others' information is whitened anew.
        total = sum(chunk.information() for chunk in along(bread))
        lower = np.linalg.cholesky(total)
        axes, back = np.linalg.solve(lower, bread), lower.T @ bread
    units = along(axes)
    if n_clusters is None:
        found = leverage.adjust_units(units, power, strata)
    else:
        small = problem.n_rows * k * (1 + family.n_predictors) <= _KEPT_ENTRIES
        units = list(units) if small else units
        found = leverage.adjust_clusters(units, n_clusters, k, power, strata)
    back = solved.tangent.to_user(back)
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


def observations(blocks: Iterable[Block], is_sampled: bool, n_predictors: int) -> Observations:
    def of_chunk(block: Block) -> tuple[Block, np.ndarray]:
        rows, source, trials = split_trials(block)
        return rows, copies_of(block, is_sampled)[source] * trials

    parts = _each(of_chunk, Lazily(lambda b: chunks(b, n_predictors=n_predictors**2), blocks))
    return Lazily(lambda parts: (part for part in parts if len(part[1])), parts)


def _each(function: Callable, items: Iterable) -> Iterable:
    return Lazily(lambda source: map(function, source), items)


def _root(meat: np.ndarray) -> np.ndarray:
    sizes, axes = np.linalg.eigh(meat)
    return (axes * np.sqrt(np.maximum(sizes, 0))[..., None, :]).mT
