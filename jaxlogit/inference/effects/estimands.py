"""Estimands: functions of the coefficients that each give a vector.

Autodiff is applied to one row's z, and the chain rule goes on through X outside JAX.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxlogit.core.curvature import MOST_HELD_WHOLE
from jaxlogit.families.group_means import GroupMeans
from jaxlogit.fitting.limits import Recession
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.refit import Refits
from jaxlogit.inference.effects import many_classes
from jaxlogit.inference.effects.counterfactuals import Scenario
from jaxlogit.runtime.threads import batches, in_threads
from jaxlogit.runtime.tiles import SHORT, by_row, compiled, pad


class Estimand(Protocol):
    def values(self, coefs: np.ndarray, /) -> np.ndarray:
        """For a batch of coefficients."""
        ...

    def linearised(self, coef: np.ndarray, /) -> tuple[np.ndarray, np.ndarray]:
        """The values at one point, and their Jacobian."""
        ...


Shares = Callable[[range], np.ndarray]  # the fitted rows' weights in the numbered resamples


class Linear(NamedTuple):
    functionals: np.ndarray

    def values(self, coefs: np.ndarray) -> np.ndarray:
        return coefs @ self.functionals.T

    def linearised(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.functionals @ coef, self.functionals


class Custom(NamedTuple):
    """A user's JAX function, which is compiled for their number of coefficients."""

    function: Partial

    def values(self, coefs: np.ndarray) -> np.ndarray:
        kernel, starts = (
            compiled(_for_each, self.function, coefs.shape[1]),
            range(0, len(coefs), 256),
        )
        return np.concatenate([kernel(pad(coefs[i : i + 256], 256, 0)) for i in starts])[
            : len(coefs)
        ]

    def linearised(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        value, jacobian = compiled(_with_jacobian, self.function, len(coef))(coef)
        return np.asarray(value), np.asarray(jacobian)


class PredictedLogOdds(NamedTuple):
    """Of each row, and within it of each reported outcome."""

    model: Model
    X: np.ndarray  # with a column for each coefficient of a predictor
    offset: Any

    def values(self, coefs: np.ndarray) -> np.ndarray:
        def of_batch(some: slice) -> np.ndarray:
            logs = self.model.family.log_chances(
                _predictors(self.model, self.X, coefs[some], self.offset)
            )
            return _log_odds(logs, self.model.family.events)[0].mT.reshape(len(logs), -1)

        return _in_batches(of_batch, coefs, len(self.X))

    def linearised(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        family, z = self.model.family, _predictors(self.model, self.X, coef, self.offset)
        logs, slopes = family.through_link(_with_jacobian, z, 1)
        values, shares = _log_odds(logs, family.events)
        slopes = np.where(np.isfinite(logs)[:, None], slopes, 0)
        slopes = np.einsum("ecn,ckn->nek", shares, slopes, optimize=len(z) > MOST_HELD_WHOLE)
        jacobian = self.model.layout.from_predictors(slopes[..., None] * self.X[:, None, None])
        return values.T.ravel(), jacobian.reshape(values.size, -1)


class LogOddsInGroups(NamedTuple):
    """As `PredictedLogOdds`, where a row's prediction depends on the others in its group."""

    model: Model
    X: np.ndarray
    offset: Any
    groups: np.ndarray

    def values(self, coefs: np.ndarray) -> np.ndarray:
        means = GroupMeans(self.model.family, self.groups)

        def of_batch(some: slice) -> np.ndarray:
            logs = means.log_chances(_predictors(self.model, self.X, coefs[some], self.offset))
            return _log_odds(logs, means.family.events)[0].mT.reshape(len(logs), -1)

        return _in_batches(of_batch, coefs, len(self.X))

    def linearised(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means, layout = GroupMeans(self.model.family, self.groups), self.model.layout
        z = _predictors(self.model, self.X, coef, self.offset)
        values, shares = _log_odds(means.log_chances(z), means.family.events)
        changes = means.changes(z, layout.by_predictor(np.eye(len(coef))) @ self.X.T)
        return values.T.ravel(), np.einsum("ecn,jcn->nej", shares, changes).reshape(values.size, -1)


class Predictors(NamedTuple):
    """Each row's z, where there is only one."""

    model: Model
    X: np.ndarray
    offset: Any

    def values(self, coefs: np.ndarray) -> np.ndarray:
        return _predictors(self.model, self.X, coefs, self.offset)[..., 0, :]

    def linearised(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.values(coef), self.model.layout.from_predictors(self.X[:, None])


class StandardisedRisks(NamedTuple):
    """Each scenario's mean risk as log-odds, then log ratios and differences from the first."""

    model: Model
    scenarios: Sequence[Scenario]
    offset: Any
    shares: np.ndarray
    among: np.ndarray | None = None  # which of the fitted rows these are, if not all

    def values(self, coefs: np.ndarray, resampled: Shares | None = None) -> np.ndarray:
        def of_batch(some: slice) -> np.ndarray:
            shares = _shares(self, resampled, range(len(coefs))[some])[:, None]
            zs = self._each_z(coefs[some])
            means = [_log_mean(self.model.family.log_chances(z), shares)[0] for z in zs]
            return self._compared(np.stack(means, axis=-1))[0]

        return _in_batches(of_batch, coefs, len(self.shares if self.among is None else self.among))

    def with_row_effects(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        means, jacobians, parts = self._each_scenario(coef)
        effects = np.stack(parts, axis=1)
        effects -= self.shares
        return *self._compared(means, jacobians), self._compared(means, effects)[1]

    def linearised(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._compared(*self._each_scenario(coef)[:2])

    def _each_z(self, coefs: np.ndarray) -> Iterator[np.ndarray]:
        """Scenarios that share an X share its product too."""
        last, z = None, None
        for X, shifts, kinds in self.scenarios:
            if X is not last:
                last, z = X, _predictors(self.model, X, coefs, self.offset)
            yield z + _predictors(self.model, shifts, coefs).take(kinds, axis=-1)

    def _each_scenario(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray, tuple]:
        """The log-risks as outcomes × scenarios, their Jacobians, and each row's part in them."""
        found = map(self._log_risks_and_slopes, self._each_z(coef), self.scenarios)
        means, slopes, parts = zip(*found, strict=True)
        jacobians = [self.model.layout.from_predictors(by_column) for by_column in slopes]
        return np.stack(means, axis=-1), np.stack(jacobians, axis=1), parts

    def _log_risks_and_slopes(self, z: np.ndarray, scenario: Scenario) -> tuple[np.ndarray, ...]:
        matrices = scenario.X, scenario.indicators()
        if many_classes.is_large_softmax(self.model):
            logs = self.model.family.log_chances(z)
            (mean, parts), chances = _log_mean(logs, self.shares), np.exp(logs)
            sums = [many_classes.summed_log_slopes(parts, chances, X) for X in matrices]
        else:
            logs, slopes = self.model.family.through_link(_with_jacobian, z, 1)
            mean, parts = _log_mean(logs, self.shares)
            slopes = np.where(parts[:, None] > 0, parts[:, None] * slopes, 0)
            slopes = slopes.reshape(-1, z.shape[1])
            sums = [(slopes @ X).reshape(len(mean), len(z), -1) for X in matrices]
        by_column, by_kind = sums
        return mean, by_column + by_kind @ scenario.shifts, parts

    def _compared(self, logs: np.ndarray, slopes: Any = None) -> tuple[np.ndarray, Any]:
        """From the log-risks, as outcomes × scenarios, and any derivatives of those."""
        events = self.model.family.events
        (log_odds, shares), chosen = _log_odds(logs, events), logs[..., events, :]
        with np.errstate(invalid="ignore"):
            parts = [log_odds, *(a[..., 1:] - a[..., :1] for a in (chosen, np.exp(chosen)))]
        values = np.concatenate([part.reshape(*logs.shape[:-2], -1) for part in parts], axis=-1)
        if slopes is None:
            return values, None
        own = (slopes[events], np.exp(chosen)[..., None] * slopes[events])
        parts = [np.einsum("ecs,csj->esj", shares, slopes), *(a[:, 1:] - a[:, :1] for a in own)]
        return values, np.concatenate([part.reshape(-1, slopes.shape[-1]) for part in parts])


class MeanSlopes(NamedTuple):
    """The mean derivative of the probability, as the rows of X change at each of the `rates`."""

    model: Model
    X: Any  # dense or sparse
    rates: Sequence[Any]  # each shaped as X, dense or sparse, or one row that serves for all
    offset: Any
    shares: np.ndarray
    among: np.ndarray | None = None  # which of the fitted rows these are, if not all

    def values(self, coefs: np.ndarray, resampled: Shares | None = None) -> np.ndarray:
        def of_batch(some: slice) -> np.ndarray:
            shares = _shares(self, resampled, range(len(coefs))[some])[:, None]
            return np.hstack([np.vecdot(slopes, shares) for slopes in self._by_row(coefs[some])])

        return _in_batches(of_batch, coefs, len(self.shares if self.among is None else self.among))

    def _by_row(self, coefs: np.ndarray) -> Iterator[np.ndarray]:
        z, family = _predictors(self.model, self.X, coefs, self.offset), self.model.family
        slopes = family.through_link(_slopes, z, 1)[0][:, family.events]
        for rates in self.rates:
            yield np.sum(slopes * _predictors(self.model, rates, coefs)[:, None], axis=2)

    def linearised(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.with_row_effects(coef)[:2]

    def with_row_effects(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        model, z = self.model, _predictors(self.model, self.X, coef, self.offset)
        moves = np.empty((len(self.rates), *z.shape))
        for j, rates in enumerate(self.rates):
            moves[j] = _predictors(model, rates, coef)
        find = self._of_softmax if many_classes.is_large_softmax(model) else self._by_autodiff
        effects, jacobians = find(z, moves)
        values = (effects := effects.reshape(-1, len(self.shares))) @ self.shares
        jacobian = model.layout.from_predictors(jacobians.reshape(-1, len(z), model.width))
        return values, jacobian, (effects - values[:, None]) * self.shares

    def _of_softmax(self, z: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        chances, events = np.exp(self.model.family.log_chances(z)), self.model.family.events
        found = [
            many_classes.slopes_and_jacobian(chances, move, self.X, rates, self.shares)
            for move, rates in zip(moves, self.rates, strict=True)
        ]
        return np.array([own[events] for own, _ in found]), np.array([J[events] for _, J in found])

    def _by_autodiff(self, z: np.ndarray, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's slopes along each of the moves of z, and the derivatives of their means."""
        model, events, (K, n) = self.model, self.model.family.events, z.shape
        effects = np.empty((len(moves), len(events), n))
        jacobians = np.zeros((len(moves), len(events) * K, model.width))
        step = SHORT * max(2**22 // (SHORT * len(events) * K * (K + len(moves))), 1)
        for some in (slice(start, start + step) for start in range(0, n, step)):
            slopes, changes = self._slopes_and_changes(z[:, some], moves[..., some])
            by_z = changes * self.shares[some]
            effects[..., some] = np.einsum("ekn,rkn->ren", slopes, moves[..., some])
            jacobians += (by_z.reshape(-1, by_z.shape[-1]) @ self.X[some]).reshape(jacobians.shape)
            slopes = slopes.reshape(len(events) * K, -1) * self.shares[some]
            total = slopes.sum(axis=1, keepdims=True)
            for jacobian, rates in zip(jacobians, self.rates, strict=True):
                jacobian += total @ rates if rates.shape[0] == 1 else slopes @ rates[some]
        return effects, jacobians

    def _slopes_and_changes(self, z: np.ndarray, moves: np.ndarray) -> tuple[Any, Any]:
        """Each event's slopes in z, and how those change along each of the moves of z."""
        family, events = self.model.family, self.model.family.events
        if len(z) <= max(MOST_HELD_WHOLE, len(moves)):
            parts = family.through_link(_slopes_and_curvatures, z, 2)
            slopes, curvatures = (part[events] for part in parts)
            return slopes, np.einsum("ekmn,rkn->remn", curvatures, moves)
        # A row's curvatures would number the cube of the classes.
        along = [by_row(_slopes_along, family.link, z, move) for move in moves]
        return along[0][0][events], np.stack([changes[events] for _, changes in along])


Prediction = PredictedLogOdds | LogOddsInGroups | Predictors
RowMean = StandardisedRisks | MeanSlopes


def linearised(
    estimand: Estimand, coef: np.ndarray, rows_vary: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """With `rows_vary`, also how a mean moves with the log of each row's weight: rows × values."""
    if not rows_vary:
        return *estimand.linearised(coef), None
    assert isinstance(estimand, RowMean)
    values, jacobian, effects = estimand.with_row_effects(coef)
    return values, jacobian, _on_all_rows(estimand, effects.T)


def row_shares(estimand: Estimand) -> np.ndarray:
    assert isinstance(estimand, RowMean)
    return _on_all_rows(estimand, estimand.shares)


def _on_all_rows(mean: RowMean, values: np.ndarray) -> np.ndarray:
    if mean.among is None:
        return values
    whole = np.zeros((len(mean.among), *values.shape[1:]))
    whole[mean.among] = values
    return whole


def resampled_values(
    estimand: Estimand, refits: Refits, shares: Shares | None = None
) -> np.ndarray:
    """The estimand at each refit, or its limit where the refit has no finite estimate.

    With `shares`, a mean over the rows is taken over those of each resample.
    """
    if isinstance(estimand, Linear):
        return refits.linear(estimand.values)
    if shares is None or not isinstance(estimand, RowMean):
        values = np.array(estimand.values(refits.finite))
        for i, limit in refits.limits.items():
            values[i] = _limit_of(estimand, limit)
        return values
    values = estimand.values(refits.finite, shares)
    for i, limit in refits.limits.items():
        own = _shares(estimand, shares, range(i, i + 1))[0]
        values[i] = _limit_of(estimand._replace(shares=own), limit)
    return values


def _shares(mean: RowMean, resampled: Shares | None, numbers: range) -> np.ndarray:
    if resampled is None:
        return mean.shares[None]
    weights = resampled(numbers) if mean.among is None else resampled(numbers)[:, mean.among]
    with np.errstate(invalid="ignore"):
        return weights / weights.sum(axis=1, keepdims=True)


def _limit_of(estimand: Estimand, limit: Recession) -> np.ndarray:
    """NaN where the value depends on what the rows leave open."""
    with np.errstate(all="ignore"):
        slopes = np.nan_to_num(estimand.linearised(limit.far)[1], posinf=0, neginf=0)
        tendency = limit.limits_of(
            np.where(np.abs(slopes).max(axis=1, keepdims=True) > 1e-20, slopes, 0)
        )
        directions = np.stack([limit.direction, *limit.other_directions()])
        distances = [1e2, 1e4, 1e6] if limit.is_exact else [4, 16, 64]
        points = limit.finite + np.multiply.outer(distances, directions)
        values = estimand.values(points.reshape(-1, len(limit.finite)))
        near, further, furthest = values.reshape(3, len(directions), -1)
        first, second = np.abs(further - near), np.abs(furthest - further)
        stays = (first <= 1e-8 * (1 + np.abs(near))) | (tendency == 0) & (not limit.is_exact)
        settled = np.where(stays, near, furthest)
        grows = (tendency != 0) & (second > 0.05 * first + 1e-6)
        ends = np.where(grows, (furthest - further) * np.inf, settled)
    # A risk that has reached 0 or 1 has no slope left to show that another direction changes it.
    agree = np.isclose(ends, ends[0], rtol=1e-4, atol=1e-4).all(axis=0)
    return np.where(agree & ~np.isnan(tendency), ends[0], np.nan)


def _predictors(model: Model, X: Any, coefs: np.ndarray, offset: Any = None) -> np.ndarray:
    z = model.layout.multipliers(coefs).reshape(-1, model.width) @ X.T
    return model.with_offset(z.reshape(*coefs.shape[:-1], -1, X.shape[0]), offset)


def _in_batches(function: Any, coefs: np.ndarray, n_rows: int) -> np.ndarray:
    runs = batches(len(coefs), 64.0 * n_rows * coefs.shape[1] ** 0.5, 2**24)
    return np.concatenate(list(in_threads(function, runs)))


def _log_mean(logs: np.ndarray, weights: Any, axis: int = -1) -> tuple[np.ndarray, np.ndarray]:
    """log Σ weights·exp(logs), and each term's share of that sum, which is also its derivative."""
    with np.errstate(all="ignore"):
        top = np.max(logs, axis, keepdims=True, where=weights > 0, initial=-1e300)
        terms = weights * np.exp(np.minimum(logs - top, 0))
        total = terms.sum(axis, keepdims=True)
        return (top + np.log(total)).squeeze(axis), terms / total


def _log_odds(logs: np.ndarray, events: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Of each event against the other outcomes (the last axis but one), and its derivatives."""
    own = np.eye(logs.shape[-2])[events][:, :, None]
    spread = np.broadcast_to(
        logs[..., None, :, :], (*logs.shape[:-2], len(events), *logs.shape[-2:])
    )
    against, shares = _log_mean(spread, 1 - own, axis=-2)
    with np.errstate(invalid="ignore"):
        return logs[..., events, :] - against, own - shares


_for_each = jax.vmap(lambda function, coef: function(coef), (None, 0))


def _with_jacobian(function: Partial, at: Any) -> tuple:
    value = function(at)
    return value, (jax.jacrev if value.size < at.size else jax.jacfwd)(function)(at)


def _slopes(link: Partial, z: Any) -> tuple:
    return (jax.jacfwd(lambda z: jnp.exp(link(z)))(z),)


def _slopes_and_curvatures(link: Partial, z: Any) -> tuple:
    return (*_slopes(link, z), *jax.jacfwd(_slopes, 1)(link, z))


def _slopes_along(link: Partial, z: Any, move: Any) -> tuple:
    return jax.jvp(lambda z: _slopes(link, z)[0], (z,), (move,))
