"""`fit`: from a formula or arrays to a `Fit`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlogit.api import options
from jaxlogit.api.fitted import Fitted
from jaxlogit.api.result import Fit
from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Dataset
from jaxlogit.data.chunks import single_trials
from jaxlogit.data.prepare import prepare
from jaxlogit.errors import ConvergenceError, SeparationError, warn
from jaxlogit.families.custom import traits_of
from jaxlogit.fitting.divergence import diverging
from jaxlogit.fitting.model import Solver
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import Estimate, estimate
from jaxlogit.names import listing
from jaxlogit.runtime.precision import in_float64


@in_float64
def fit(
    model: Any,
    data: Any,
    *,
    loss: Any = "logistic",
    penalty: Any = None,
    intercept: bool = True,
    event: Any = None,
    reference: Any = None,
    trials: Any = None,
    offset: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    cov: str | None = None,
    cluster: Any = None,
    solver: Any = "newton",
    max_steps: int | None = None,
    tol: float | None = None,
    init: Any = None,
    batch_size: int | None = None,
    seed: int = 0,
    devices: Sequence[Any] | None = None,
) -> Fit:
    """Fit a model: `fit(formula, table)` or `fit(X, y)`. Per-row values are arrays or column names.

    loss: "logistic", "softmax", "probit", "cloglog", or a JAX function (z, y) -> scalar.
    penalty: `L2`, `L1`, `ElasticNet`, `Firth`, or a smooth JAX function coef -> scalar.
    event, reference: the outcome that counts as 1; the class that softmax is reported against.
    trials: how many trials each row has. The outcome then counts the successes.
    freq_weights: the same as repeating rows. sampling_weights: survey weights.
    cov, cluster: "model" or "HC0" to "HC3" errors; the groups whose rows are correlated.
    solver: "newton" or an optax optimizer, with `max_steps`, `tol` and `init`.
    batch_size, seed: minibatches for an optax optimizer.
    devices: JAX devices to share the rows between.

    Raises `DataError`, `SeparationError` or `ConvergenceError` sooner than give a wrong number.

    >>> import jaxlogit as jl
    >>> jl.fit("low ~ lwt + smoke", jl.datasets.birthwt()).odds_ratios(per={"lwt": 10}).round(2)
           odds_ratio  lower  upper
    lwt          0.88   0.78   0.99
    smoke        1.97   1.04   3.72
    """
    traits = traits_of(loss)
    dataset = prepare(
        model,
        data,
        intercept=intercept,
        multiclass=traits.is_softmax,
        event=event,
        reference=reference,
        trials=trials,
        offset=offset,
        freq_weights=freq_weights,
        sampling_weights=sampling_weights,
        cluster=cluster,
    )
    spec = options.specify(dataset, traits, penalty)
    kind = options.covariance_kind(cov, spec, dataset)
    method = Solver(solver, max_steps, tol, batch_size, seed)
    options.check_solver(method, spec, dataset)
    if devices is not None:
        options.check_devices(devices, spec, dataset)
    setup = set_up(spec, single_trials(dataset.blocks), devices)
    found = estimate(setup, method, options.initial_coef(init, spec, dataset))
    return finish(dataset, found, loss, penalty, kind)


def finish(dataset: Dataset, found: Estimate, loss: Any, penalty: Any, kind: str | None) -> Fit:
    require_estimate(dataset, found)
    if found.setup.aliased.any():
        names = [
            name for name, out in zip(dataset.design.names, found.setup.aliased, strict=True) if out
        ]
        warn(f"Redundant given the columns before them, and so reported as NaN: {listing(names)}.")
    return Fit(Fitted.of(dataset, found, loss, penalty, kind))


def require_estimate(dataset: Dataset, found: Estimate) -> None:
    if found.cone is not None:
        names, classes = dataset.design.names, dataset.outcome.labels
        terms = [
            names[place[0]] if len(place) == 1 else f"{classes[place[0]]}:{names[place[1]]}"
            for place in np.argwhere(diverging(found.setup, found.cone).T)
        ]
        raise SeparationError(
            f"The data are separated: some rows' outcomes are predicted perfectly, so there is no "
            f"finite estimate for {listing(terms, limit=12)}. Fit with penalty=jl.Firth() or "
            "penalty=jl.L2(alpha), or merge rare categories.",
            terms,
        )
    if found.status != Status.CONVERGED:
        raise ConvergenceError(
            f"The fit did not converge in {found.n_steps:,} steps. {found.status.advice}"
        )
