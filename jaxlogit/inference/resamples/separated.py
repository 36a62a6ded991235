"""The limit of any statistic, on a resample in which one of its fits is separated.

Such resamples are the most extreme ones, so leaving them out would cut off a tail. The statistic is
called again, and `jl.fit` then gives a point ever further along the direction of separation.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace

import numpy as np

from jaxlogit.data.blocks import Dataset
from jaxlogit.fitting.divergence import settle
from jaxlogit.fitting.limits import Recession
from jaxlogit.fitting.solved import Solved
from jaxlogit.inference.fitted import Fitted

_stage: ContextVar[int | None] = ContextVar("stage", default=None)  # which of the three distances


def limit_of(statistic: Callable[[], np.ndarray]) -> np.ndarray:
    """Each value's limit: a number, ±inf, or NaN if it neither settles nor runs off."""
    values = []
    with np.errstate(all="ignore"):
        for stage in range(3):
            token = _stage.set(stage)
            try:
                values.append(statistic())
            finally:
                _stage.reset(token)
        near, further, furthest = values
        first, second = further - near, furthest - further
        outcomes = [
            (np.isinf(furthest), furthest),
            (np.isclose(further, near, rtol=1e-6, atol=1e-12), near),
            (second / first > 2, second * np.inf),
            (np.abs(second / first) < 0.5, furthest),
        ]
    return np.select(*zip(*outcomes, strict=True), default=np.nan)


def stand_in(solved: Solved, data: Dataset) -> Fitted | None:
    """What a separated fit gives inside `limit_of`. Anywhere else, None."""
    stage, problem, limit = _stage.get(), solved.problem, solved.evidence
    if stage is None or limit is None or not problem.is_in_memory:
        return None
    if problem.model.can_separate:  # the solve stopped at the first proof, short of the limit
        found = limit if isinstance(limit, Recession) else None
        limit = settle(problem.model, problem.block, problem.aliased, found).limit
    if not isinstance(limit, Recession) or not limit.direction.any():
        return None
    size = problem.model.size
    distance = ((1e2, 1e4, 1e6) if limit.is_exact else (4, 16, 64))[stage]
    is_aliased = problem.aliased[problem.model.layout.columns]
    is_open = np.isnan(limit.limits_of(np.eye(size))) & ~is_aliased
    coef = np.where(is_open, np.nan, limit.finite + distance * limit.direction)
    fitted = Fitted.of(solved, data, None)
    # It has no errors, so a statistic that reads them is NaN.
    estimate = replace(fitted.estimate, coef=coef, root=np.full((1, size), np.nan))
    return replace(fitted, estimate=estimate)
