"""`fit`: from a formula or arrays to a `Fit`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxlogit.api import options
from jaxlogit.api.result import Fit
from jaxlogit.api.structure import Likelihood
from jaxlogit.core.drivers import Solver
from jaxlogit.core.penalties import Shrinkage
from jaxlogit.data.chunks import single_trials
from jaxlogit.data.survey import prepare_survey
from jaxlogit.errors import DataError
from jaxlogit.fitting.modes import at_the_highest_mode
from jaxlogit.fitting.priors import with_prior
from jaxlogit.fitting.solve import solve_model
from jaxlogit.fitting.specification import specify
from jaxlogit.inference.covariance.kinds import covariance_kind, takes_whole_rows
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.resamples.separated import stand_in
from jaxlogit.runtime.precision import in_float64


@options.explaining_habits
@in_float64
def fit(
    model: Any,
    data: Any,
    *,
    loss: Any = "logistic",
    penalty: Any = None,
    prior: Any = None,
    intercept: bool = True,
    parameters: Mapping[str, Any] | None = None,
    columns: Sequence[str] | None = None,
    within: Any = None,
    fixed: Mapping[str, float] | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    mean: Any = None,
    likelihood: bool = False,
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
    information: str | None = None,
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
    columns: data for that function and for `mean`, by keyword. A label arrives as its code.
    within: the groups whose rows the loss takes together, such as matched sets.
    fixed, bounds: by coefficient, a value to hold it at, or the (lower, upper) to keep it within.
    mean: a function of z, if the loss implies none. With `within`, it takes a group.
    likelihood: says that the loss is a negative log density, which trying it cannot show.
    levels: the outcome's values in order, for an ordinal loss or your own, whose y is their index.
    nonparallel: the terms with a slope for each threshold of an ordinal outcome.
    nodes: of the quadrature for each random effect. By default, as many as it takes.
    penalty: `L2`, `L1`, `ElasticNet`, `Firth` (or "firth"), or a smooth JAX function of coef.
    prior: a JAX function from the coefficients, by name, to their log density. The estimate is
        then the posterior mode, and its errors are those of Laplace's approximation.
    event, reference: the outcome that counts as 1; the class that softmax is reported against.
    trials: how many trials each row has. The outcome then counts the successes.
    freq_weights: the same as repeating rows. sampling_weights: survey weights.
    cov: "model", "quasi", "HC0" to "HC3", "CR2" (the default with cluster or sampling_weights),
        "CR3", or "survey" (the default with strata or fpc), which is that of R's svyglm. With
        trials, the default allows for overdispersion if Pearson's test finds it.
    information: "expected" (the default for a binary loss of z alone, as in R) or "observed".
    cluster: the groups whose rows are correlated. A list allows for each of its columns, and "a:b"
        makes one label from two.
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
    asked = Likelihood(
        loss,
        mean,
        parameters,
        fixed,
        within,
        levels,
        nonparallel,
        nodes,
        columns=columns,
        bounds=bounds,
        is_declared=likelihood,
        information=information,
    )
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
        **asked.reading(is_newton and isinstance(penalty, Shrinkage | None)),
    )
    specified = with_prior(specify(dataset, asked.family(dataset), penalty), prior)
    kind = covariance_kind(cov, specified, dataset)
    if kind is None and information is not None:
        raise DataError("A penalised fit has no valid Wald errors. Leave out information=.")
    dataset = replace(dataset, by_row=True) if takes_whole_rows(cov, dataset) else dataset
    method = Solver(solver, batch_size, max_steps, tol, seed)
    options.check_solver(method, specified, dataset)
    if devices is not None:
        options.check_devices(devices, specified, dataset)
    start = options.initial_coef(init, specified)
    solved = solve_model(specified, single_trials(dataset.blocks), method, start, devices)
    solved = at_the_highest_mode(solved)
    return Fit(stand_in(solved, dataset) or Fitted.checked(solved, dataset, kind))
