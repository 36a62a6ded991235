"""`fit`: from a formula or arrays to a `Fit`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxlogit.api import options
from jaxlogit.api.result import Fit
from jaxlogit.api.structure import Likelihood
from jaxlogit.core.drivers import Solver
from jaxlogit.core.penalties import Shrinkage
from jaxlogit.core.status import Status
from jaxlogit.data.blocks import Dataset
from jaxlogit.data.chunks import single_trials
from jaxlogit.data.survey import prepare_survey
from jaxlogit.data.suspects import cause_of_separation, separating_values
from jaxlogit.errors import ConvergenceError, DataError, SeparationError, warn
from jaxlogit.families.joint import Joint
from jaxlogit.fitting import hessian_free
from jaxlogit.fitting.divergence import diverging
from jaxlogit.fitting.joint import JointProblem, set_up_any
from jaxlogit.fitting.limits import Recession
from jaxlogit.fitting.model import Model
from jaxlogit.fitting.solve import Solved, solve
from jaxlogit.fitting.specification import specify
from jaxlogit.inference.covariance.kinds import covariance_kind
from jaxlogit.inference.estimates import Estimate
from jaxlogit.inference.fitted import Fitted
from jaxlogit.names import listing
from jaxlogit.runtime.precision import in_float64


@options.explaining_habits
@in_float64
def fit(
    model: Any,
    data: Any,
    *,
    loss: Any = "logistic",
    penalty: Any = None,
    intercept: bool = True,
    parameters: Mapping[str, Any] | None = None,
    within: Any = None,
    fixed: Mapping[str, float] | None = None,
    mean: Any = None,
    levels: Sequence[Any] | None = None,
    nonparallel: Sequence[str] | None = None,
    nodes: int | None = None,
    event: Any = None,
    reference: Any = None,
    trials: Any = None,
    offset: Any = None,
    freq_weights: Any = None,
    sampling_weights: Any = None,
    cov: str | None = None,
    cluster: Any = None,
    strata: Any = None,
    fpc: Any = None,
    subset: Any = None,
    solver: Any = "newton",
    max_steps: int | None = None,
    tol: float | None = None,
    init: Any = None,
    batch_size: int | None = None,
    seed: int = 0,
    devices: Sequence[Any] | None = None,
) -> Fit:
    """Fit a model: `fit(formula, table)` or `fit(X, y)`. Per-row values are arrays or column names.

    loss: "logistic", "softmax", "probit", "cloglog", "poisson", "ordinal", "ordinal_probit",
        "conditional", or a JAX function (z, y) -> scalar. "(1 | group)" adds random effects.
    parameters: further keywords of that function, each a formula or a `Parameter`.
    within: the groups whose rows the loss takes together, such as matched sets.
    fixed: values at which to hold coefficients. mean: a function of z, if the loss implies none.
    levels, nonparallel: an ordinal outcome's order; the terms with a slope for each threshold.
    nodes: of the quadrature for each random effect. By default, as many as it takes.
    penalty: `L2`, `L1`, `ElasticNet`, `Firth` (or "firth"), or a smooth JAX function of coef.
    event, reference: the outcome that counts as 1; the class that softmax is reported against.
    trials: how many trials each row has. The outcome then counts the successes.
    freq_weights: the same as repeating rows. sampling_weights: survey weights.
    cov: "model", "HC0" to "HC3", "CR2" (the default with cluster or sampling_weights), "CR3", or
        "survey" (the default with strata or fpc), which is that of R's svyglm.
    cluster: the groups whose rows are correlated. Several columns together make one label.
    strata, fpc: a survey's strata, and the size of each one's population or its sampled share.
    subset: the rows to fit, as "age >= 18" or a mask. The others stay in a survey's design.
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
    likelihood = Likelihood(loss, mean, parameters, fixed, within, levels, nonparallel, nodes)
    is_newton = isinstance(solver, str) and devices is None
    dataset = prepare_survey(
        model,
        data,
        strata,
        fpc,
        subset,
        cov == "survey",
        intercept=intercept,
        event=event,
        reference=reference,
        trials=trials,
        offset=offset,
        freq_weights=freq_weights,
        sampling_weights=sampling_weights,
        cluster=cluster,
        **likelihood.reading(is_newton and isinstance(penalty, Shrinkage | None)),
    )
    specified = specify(dataset, likelihood.family(dataset), penalty)
    kind = covariance_kind(cov, specified, dataset)
    method = Solver(solver, batch_size, max_steps, tol, seed)
    options.check_solver(method, specified, dataset)
    if devices is not None:
        options.check_devices(devices, specified, dataset)
    start = options.initial_coef(init, specified, dataset)
    blocks = single_trials(dataset.blocks)
    solved = None if devices else hessian_free.solve(specified, blocks, method, start)
    solved = solved or solve(set_up_any(specified, blocks), method, start, devices=devices)
    return finish(dataset, solved, kind)


def finish(dataset: Dataset, solved: Solved, cov_kind: str | None) -> Fit:
    require_estimate(dataset, solved)
    model, aliased = solved.problem.model, solved.problem.aliased
    if aliased.any():
        names = list(itertools.compress(model.design.names, aliased))
        warn(f"Redundant given the columns before them, and so reported as NaN: {listing(names)}.")
    problem, figures = solved.problem, {}
    if isinstance(problem, JointProblem):
        (units,), at = problem.objective.blocks, (solved.theta, solved.coef, problem.basis.mixing)
        figures = problem.family.figures(units, *at, dataset)
    return Fit(Fitted(model, Estimate.of(solved, dataset, cov_kind), dataset, solved, figures))


def require_estimate(dataset: Dataset, solved: Solved) -> None:
    model = solved.problem.model
    if solved.cone is not None:
        terms = list(
            itertools.compress(model.labels, model.reported(diverging(model, solved.cone) * 1.0))
        )
        if isinstance(solved.cone, Recession):
            raise _without_limit(model, solved.cone, terms, separating_values(dataset, terms))
        remedy = cause_of_separation(dataset, terms) or separating_values(dataset, terms) + (
            "Fit with penalty=jl.Firth() or penalty=jl.L2(alpha), or merge rare categories."
        )
        raise SeparationError(
            f"The data are separated: some rows' outcomes are predicted perfectly, so there is no "
            f"finite estimate for {listing(terms, limit=12)}. {remedy}",
            terms,
        )
    if solved.status == Status.NOT_FINITE and model.family.layout and not solved.end.n_steps:
        raise ConvergenceError(
            "The loss or its derivatives are NaN or infinite at the start. Check that it is finite "
            "for every row's outcome, and check any init= and fixed=: thresholds must be in order."
        )
    if solved.status != Status.CONVERGED:
        raise ConvergenceError(
            f"The fit did not converge in {solved.end.n_steps:,} steps. {solved.status.advice}"
        )


def _without_limit(model: Model, limit: Recession, terms: list[str], cause: str) -> Exception:
    is_main = model.is_effect | np.isin(model.labels, ["Intercept"])
    is_own = isinstance(model.family, Joint) and model.family.structure.parameters
    endless = (
        f"loss keeps falling as {listing(terms, limit=12)} {'grow' if terms[1:] else 'grows'} "
        "without end, so there is no finite estimate."
    )
    if terms and is_own and not np.isin(model.labels, terms)[is_main].any():
        return SeparationError(
            f"The {endless} "
            "A simpler model may fit as well: leave it out, hold it with fixed=, or bound it.",
            terms,
        )
    if terms:
        return SeparationError(
            f"The data are separated: the {endless} "
            f"{cause}Fit with penalty=jl.L2(alpha), merge rare categories, or use fixed= or "
            "bounds.",
            terms,
        )
    names = [model.labels[j] for j in np.unique(np.nonzero(np.abs(limit.flat) > limit.rounding)[0])]
    return DataError(
        f"The data cannot tell apart the values of {listing(names)}: "
        "they can change with no change in the loss. Leave one out, or hold it with fixed=."
    )
