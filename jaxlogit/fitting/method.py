"""Which method fits a model: every rule and threshold, each with its reason.

All the methods reach the same estimate, so a rule changes only the time and the memory that it
takes. The gains were measured on two cores, by switching each route off.
"""

import enum
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.core.losses import LOGISTIC
from jaxlogit.core.penalties import Shrinkage
from jaxlogit.core.solvers.bordered import Split
from jaxlogit.core.solvers.working_set import Narrowing, Plan
from jaxlogit.data.chunks import Blocks, is_sparse, longest_run
from jaxlogit.fitting.model import Model
from jaxlogit.runtime.devices import chosen_accelerator
from jaxlogit.runtime.resources import n_workers

# How many of Newton's steps to take, and how small the last must be. Sizes are in units of z.
FIRST_STEPS = 30  # an ordinary fit is done by now, and a separated one should not run on
STEPS_BEFORE_CLASSES = 8  # with many classes, a test of each costs only a few steps
PATIENCE = 100  # by now, a loss that levels off has done so
CONFIRMED = 1e-7  # leaves standard errors right to seven digits
WITHOUT_ERRORS = 1e-6  # for a fit that has none. A last step leaves under a fiftieth of itself
QUADRATURE_ERROR = 1e-3  # in standard errors: the move at which more nodes are not worth having
SCALE_TOLERANCE = 0.01  # relative, of a smooth's scale. It moves predictions by about 0.01 errors
# Of two optimal scales this near in log-likelihood, the larger is taken, since its bands are the
# safer. mgcv, which descends from a wiggly start, mostly finds that one too.
NEAR_TIE = 3.0

# Under a prior. An exponential one on a standard deviation would have a kink at zero, often a mode.
DEVIATION_ROUNDING = 1e-3  # in units of z. With 1e-4, up to 8% of refits zigzag across it
LEAST_FALL = 1.6**2 / 2  # of the log posterior at a 95% limit. Less leaves over twice the tail
PRIOR_MATTERS = 0.05  # its change up to that limit. With less, the shape is the likelihood's own

MOST_FORMED = 1500  # penalised coefficients. The Hessian of more would take seconds to factor
MOST_MADE_DENSE = 2**24  # entries of a sparse X, which is 128 MB

_WORKING_SET_FROM = 256  # coefficients under L1. From here a working set is 2 to 6 times as fast
_SHORT_WORKING_SET_FROM = 50  # the same on few rows. It gains 1.5 to 6 times in paths and resamples
_MOST_FORMED_IN_SET = 2500  # coefficients, whose Hessian a stiff working set may fall back on
_USUAL_PRODUCTS = 50  # for a step of conjugate gradients, unless the columns are nearly collinear
_ROUGH_PRODUCTS = 2  # for a lasso's step while many columns want to enter
_DENSE_IN_SET = 2**19  # entries of a sparse X, whose Hessian BLAS forms sooner than SciPy does
_LEAST_MATRIX_FREE = 100  # coefficients of a ridge. A Hessian of fewer costs only a few passes
_TALL = 80  # rows for each coefficient, from which a head start leaves only one Hessian to form
_DEAR_HESSIAN = 2e7  # rows × coefficients², or about a millisecond. Less is not worth avoiding
_MOST_COPIED = 2**18  # entries of X. Centring more as they pass is 2.8 times as fast as a copy
_LEAST_BORDERED = 100  # levels of a factor. With thousands, a bordered Hessian gains 61 times
_MOST_COMPILED_CLASSES = 32
_LEAST_PURE = 10  # levels. Fewer are lost in few patterns, which the rescue remembers
_WORTH_MOVING = 2**30  # products in a pass. With fewer, the host is done before a GPU has compiled
_LEAST_SEEN = 1e-5  # below this share of a tolerance, steps are lost in rounding
_BATCH_BYTES = 2**25  # for one thread's batch of refits
_DEVICE_BYTES = 2**30  # and for a device's


class Route(enum.Enum):
    """How Newton's step is found."""

    FORMED = enum.auto()  # from the Hessian's Cholesky factor
    BORDERED = enum.auto()  # with a large factor's levels eliminated first
    MATRIX_FREE = enum.auto()  # by conjugate gradients
    WORKING_SET = enum.auto()  # among the few columns that a lasso keeps


class Method(NamedTuple):
    """The defaults are plain Newton's method, which suits every kernel."""

    route: Route = Route.FORMED
    levels: Split | None = None  # the columns of a bordered factor
    copies_columns: bool = True  # or else the rows stay where they are, and pass in chunks
    is_traceable: bool = False  # whether the solve can move to an accelerator
    can_rotate: bool = False  # whether the columns can be fitted anew to the rows' curvature
    tries_matrix_free: bool = False  # whether a ridge should first show if it needs a Hessian
    starts_at_discriminant: bool = False
    pilot_rows: int = 0  # of the sample that gives a head start
    uses_secants: bool = False  # whether BFGS, from a Hessian at hand, is quicker than forming more
    refits_in_tiles: bool = False  # whether resamples take their steps in float32

    @property
    def is_matrix_free(self) -> bool:
        """Whether the solver goes without the whole Hessian."""
        return self.route in (Route.MATRIX_FREE, Route.WORKING_SET)

    def rotated(self) -> "Method":
        """Once the columns are mixed, a factor's levels are no longer apart."""
        route = Route.FORMED if self.route is Route.BORDERED else self.route
        return self._replace(route=route, levels=None, starts_at_discriminant=False)


def choose(model: Model, blocks: Blocks, n_rows: int, is_mild_ridge: bool = False) -> Method:
    """The method for these rows. The first route that applies is taken:

    1. A lasso of over 1500 coefficients uses a working set. In memory so does one of over 256,
       or of over 50 if its rows are few.
    2. A ridge of over 1500 uses conjugate gradients, and so does one that `is_mild_ridge`: a
       first solve found that it needs few of them.
    3. A sparse X that is mostly one factor of 100 levels or more has a bordered Hessian.
    4. Any other Hessian is formed.
    """
    if not model.family.shares_columns:
        return Method()
    size, X = model.size, blocks[0].X if isinstance(blocks, tuple) else None
    is_dense = X is not None and not is_sparse(X)
    levels, route = None, Route.FORMED
    if model.has_l1 and size > (MOST_FORMED if X is None else _working_set_from(model, n_rows)):
        route = Route.WORKING_SET
    elif is_too_wide(model) or is_mild_ridge:
        route = Route.MATRIX_FREE
    elif X is not None and not is_dense and (levels := _large_factor(model, X)):
        route = Route.BORDERED

    is_formed, has_hessian = route is Route.FORMED, route in (Route.FORMED, Route.BORDERED)
    entries = n_rows * max(model.width, model.family.n_predictors)  # of X, or of z
    is_small = X is not None and entries <= _MOST_COPIED
    return Method(
        route,
        levels,
        copies_columns=is_formed and (is_small or model.is_firth),
        is_traceable=is_formed and is_dense and not has_many_classes(model),
        can_rotate=has_hessian,
        tries_matrix_free=X is not None and _may_need_no_hessian(model, X),
        starts_at_discriminant=is_formed and is_small and has_discriminant(model),
        # A sample says so little of a smooth's tails that a head start would lose time.
        pilot_rows=_pilot_rows(n_rows, size) if is_formed and not model.smooths else 0,
        uses_secants=has_hessian and _secants_pay(model, n_rows),
        refits_in_tiles=X is not None and _tiles_pay(model, X, route),
    )


def is_too_wide(model: Model) -> bool:
    """Whether its Hessian is never formed, if its kernel can do without one."""
    return model.size > MOST_FORMED and isinstance(model.penalty, Shrinkage)


def has_many_classes(model: Model) -> bool:
    """Whether to keep off compiled routes, which hold classes × classes numbers for each row."""
    return model.family.n_predictors > _MOST_COMPILED_CLASSES


def _working_set_from(model: Model, n_rows: int) -> int:
    """A small lasso keeps its Hessian for BFGS, or if only that can prove the minimum finite."""
    is_held = model.penalises_every_slope and model.is_convex
    needs_hessian = _secants_pay(model, n_rows) or not is_held
    return _WORKING_SET_FROM if needs_hessian else _SHORT_WORKING_SET_FROM


def _large_factor(model: Model, X: Any) -> Split | None:
    if model.family.n_predictors > 1 or not (model.is_loss_alone or model.is_ridge):
        return None
    is_level = np.zeros(model.width, bool)
    is_level[int(model.intercept) :][longest_run(X)] = True
    is_level[0] = False  # so that there is always another column
    return Split(is_level) if is_level.sum() >= max(_LEAST_BORDERED, model.width / 2) else None


def _may_need_no_hessian(model: Model, X: Any) -> bool:
    """A ridge has no covariance, and its penalty proves the minimum finite and unique.

    Conjugate gradients are then 3 to 8 times as fast on wide data. On tall data they are 1.5 to 6
    times as slow as a head start, which forms one Hessian.
    """
    if not (model.is_ridge and model.penalises_every_slope and model.is_convex):
        return False
    n_rows, size = X.shape[0], model.size
    is_tall = not is_sparse(X) and model.family.n_predictors == 1 and n_rows >= _TALL * size
    return size >= _LEAST_MATRIX_FREE and size**2 * (n_rows + size) >= _DEAR_HESSIAN and not is_tall


def has_discriminant(model: Model) -> bool:
    """Whether Fisher's discriminant is a start. It saves two of six steps, and gains 1.3 times."""
    is_logistic = model.family.loss is LOGISTIC and model.intercept and not model.has_offset
    return is_logistic and (model.is_loss_alone or model.is_ridge)


def _pilot_rows(n_rows: int, size: int) -> int:
    """On many rows a Hessian costs tens of gradients, and a head start halves the time."""
    sample = max(_TALL // 2 * size, min(n_rows // 32, 30_000))
    return sample if n_rows * size**2 >= _DEAR_HESSIAN and 2 * sample <= n_rows else 0


def _secants_pay(model: Model, n_rows: int) -> bool:
    """The one rule for BFGS: in paths, a lasso's resamples, a softmax ridge and profiles.

    It gains 1.3 to 3.7 times where a Hessian costs ten passes or more, and the rows are so many
    that the Hessian of a similar fit is near this one's. Firth's costs a gradient for each
    coefficient, however few the rows.
    """
    if model.is_firth:
        return model.size > 8
    is_dear = model.size >= 30 or n_rows * model.size**2 >= _DEAR_HESSIAN
    return is_dear and n_rows >= max(12 * model.size, 2000)


def _tiles_pay(model: Model, X: Any, route: Route) -> bool:
    """Float32 tiles are 2.5 to 7 times as fast as Newton's refits, where they apply.

    They need one smooth penalty or prior for every resample, and a dense copy of X. Their bound on
    the error needs a z whose unit is known, as that of log-odds and of a log mean are.
    """
    family, n_rows, size = model.family, X.shape[0], model.size
    has_unit = not family.outcome.is_number or family.is_log_linear or family.has_odds
    follows_weights = model.is_firth or model.is_standardised or model.penalises_by_trial
    if not has_unit or model.has_l1 or follows_weights:
        return False
    if is_too_wide(model) or has_many_classes(model) or model.is_fixed.all():
        return False
    if is_sparse(X):
        return route is Route.FORMED and n_rows * model.width <= MOST_MADE_DENSE
    # The Hessian of their last step, against a few dozen products.
    return route is Route.FORMED or size * (min(n_rows, 12 * size) + size) < 300 * n_rows


def accelerator(n_rows: int, size: int, n_vectors: int) -> list[Any] | None:
    """The GPU, if there is one and the work repays it: passes of X over so many vectors."""
    device = chosen_accelerator()
    return [device] if device and n_rows * size * n_vectors >= _WORTH_MOVING else None


def has_many_levels(n_levels: float) -> bool:
    """Whether resamples should drop their pure levels without a search, which gains 21 times."""
    return n_levels >= _LEAST_PURE


def screens_signs(n_functions: int, n_edges: int, n_dimensions: int) -> bool:
    """Whether to seek the limits of many functions at once. In 100 dimensions it gains 30 times."""
    return n_functions >= 4 and n_dimensions >= 12 and n_edges > 3 * n_dimensions


def bias_probes(n_rows: int, size: int) -> int:
    """How many directions the bias is summed over. Each costs two passes, so on much data a few
    random ones stand for all."""
    return size if n_rows * size <= 2e5 else min(size, 16)


def starts_blas_threads(n_rows: int, theta: np.ndarray) -> bool:
    """BLAS starts none for tiny products, and to limit them would take longer than the fit."""
    return n_rows * theta.size * theta.shape[-1] >= 2e5


# Mixed models

LEAST_STAND_IN = 5  # nodes. With 3, the Hessian at nodes held still can be a third out
STAND_IN_ERROR = 0.02  # in the deviance, which moves a 95% limit by 0.005 errors
MOST_TILTED = 1e-3  # from a stand-in's own maximum to the estimate, in units of z

# With several factors: how far a more exact integral may move any estimate, in standard errors.
LAPLACE_MAY_MOVE = 0.09
# The check of one factor at a time can be so many times too low. A design is hard if it has several
# further factors, a wide one or a partly nested one. Where that leaves a doubt, draws decide.
CHECK_MAY_MISS = 1.3
CHECK_OF_HARD_DESIGN_MAY_MISS = 10
WIDE_FOR_THE_CHECK = 2.0  # a standard deviation
SURELY_MOVES = 0.3  # standard errors, by that check
MOST_CHECKING_DRAWS = 400
NODES_MAY_MOVE = 0.01
LOGLIK_MAY_MOVE = 0.02  # so that two fits can be compared, though they took different rules
STEPS_BETWEEN_RULES = 15  # of BFGS, after which it is asked whether any rule could be enough
OUTER_NODES = (5, 9, 17, 33, 65)  # of nested quadrature. Each costs as much as Laplace's integral


def is_better_sparse(X: np.ndarray) -> bool:
    """Whether a dense X may hold a large factor, whose pure levels then show 8 times as fast."""
    return X.shape[1] >= _LEAST_BORDERED and int(np.count_nonzero(X)) < X.size / 5


def profiles_a_stand_in(model: Model, n_rows: int, nodes: int | None) -> bool:
    """It is 4 to 15 times as fast. With one factor and under 100,000 rows × nodes, there is no
    wait to save."""
    if nodes is None:
        return False
    structure = model.family.structure
    return structure.has_several_factors or n_rows * nodes**structure.effects >= 100_000


def series_reach(total_weight: float, by_secants: bool) -> tuple[float, float]:
    """How far a stand-in trusts a Taylor series: in standard errors, and in any one coordinate.

    The second is for a standard deviation near zero, whose likelihood goes as its fourth power.
    A Hessian from secants may be out by half, which over its reach is 0.001 of the deviance.
    """
    errors = 0.04 if by_secants else 0.3
    return errors, errors / total_weight**0.25


def deviation_reach(least: float, n_groups: int, total_weight: float) -> float:
    """The same for the random effects, whose `least` deviation may be near zero.

    Each group's likelihood bends over the size of that deviation or of the group's own error, even
    where the Hessian of them all is small. This leaves about 0.01 of the deviance.
    """
    return 0.2 * (least**2 + 4 * n_groups / total_weight) ** 0.5 / n_groups ** (1 / 3)


def quadrature_tolerance(
    model: Model, tolerance: float | None, total_weight: float
) -> float | None:
    """The rounding in Newton's step grows with the trials, but shows only beyond a billion.

    With several factors, the gradient is only as exact as their modes.
    """
    if model.family.structure.has_several_factors:
        return max(tolerance or 0, 1e-6)
    return max(tolerance or 0, 1e-17 * total_weight) if total_weight > 1e9 else tolerance


# Conjugate gradients


def ridge_allowance(model: Model, X: Any, will_refit: bool) -> float:
    """The products after which a step of a ridge's first solve gives up, and forms the Hessian.

    It is twice as many as cost the same. Batches get their Hessians for less.
    """
    hessian_cost = model.size**2 * (X.size / X.shape[1] + model.size)
    return (20 + hessian_cost / (8 * X.size + 1e6)) * (0.6 if will_refit else 1)


def working_set_plan(job: Narrowing) -> Plan:
    """The same for a lasso's step. There are none if the Hessian is cheaper from the start."""
    if job.size > _MOST_FORMED_IN_SET:
        return Plan(np.inf)
    # A product waits for memory and for Python, unless many members share it.
    product_cost = 4 * job.work * job.shared * (1 + 8 / job.n_members) + 1e6 / job.n_members
    densely = job.n_rows * job.shared <= _DENSE_IN_SET * min(job.n_members, 16)
    hessian_cost = job.size**2 * ((job.n_rows if densely else job.work) + 2 * job.size)
    products = hessian_cost / product_cost
    if products > (_ROUGH_PRODUCTS if job.is_rough else _USUAL_PRODUCTS) and not job.is_stiff:
        return Plan(max(2 * products, _USUAL_PRODUCTS))
    return Plan(0, densely)


def share_seen(strength: np.ndarray) -> float:
    """How much of the error a step of conjugate gradients is sure to show, under a ridge.

    Where only a faint penalty tells columns apart, a large error has a gradient too small to see.
    """
    return float(np.clip(1e3 * strength.min(initial=1, where=strength > 0), _LEAST_SEEN, 1))


def is_faint(strength: np.ndarray) -> bool:
    """Whether a ridge is too faint for conjugate gradients to know when they have arrived."""
    return share_seen(strength) <= _LEAST_SEEN


# Refits


def refit_tolerance(method: Method, standard_error: float, by_secants: bool) -> float | None:
    """The last step that leaves a refit within 1e-4 standard errors, whose usual size is given."""
    squared_away = rough_tolerance(standard_error)
    if by_secants:  # BFGS can leave ten times its last step, in a rare column
        return squared_away**2
    if method.is_matrix_free:  # a step leaves a fiftieth of itself
        return min(squared_away, 1e-5)
    return None if method.refits_in_tiles else squared_away  # what tiles leave over is hard


def rough_tolerance(standard_error: float) -> float:
    """A step of Newton's squares the error, so one of this size leaves 1e-4 standard errors."""
    return min(4e-3 * standard_error**0.5, 1e-3)


def deviance_tolerance(model: Model, total_weight: float) -> float | None:
    """Newton's quadratic misses the gain of its last step by the step's cube, for each row."""
    return (1e-9 / max(total_weight, 1)) ** (1 / 3) if model.is_convex else None


def secant_tolerance(total_weight: float, is_rough: bool) -> float:
    """The last step of BFGS in a profile. The deviance is missed by its square, for each row."""
    return ((1e-4 if is_rough else 1e-6) / max(total_weight, 1)) ** 0.5


def is_cheap_to_search(n_rows: int, size: int) -> bool:
    """Whether to try every limit of a profile from every other start, with no sign of a second
    optimum. That takes 30 times as long as the profile, and up to here about a second."""
    return n_rows * size**2 < 1e5


def profiles_by_chords(n_rows: int, size: int, nodes: int | None) -> bool:
    """Whether limits are first sought with the estimate's Hessian alone, which gains 1.5 to 20
    times. A mixed model has its stand-in."""
    return nodes is None and not is_cheap_to_search(n_rows, size)


def is_extreme_row(potential_leverages: np.ndarray) -> np.ndarray:
    """Whether each row weighs so much in Firth's penalty that other starts are tried."""
    usual = np.median(potential_leverages, axis=-1, keepdims=True)
    return potential_leverages > np.maximum(0.15, 3 * usual)


def path_tolerance(method: Method, is_fold: bool, by_secants: bool) -> float | None:
    """An error near 1e-6 serves for a fold's score, and the reported path gets 1e-10."""
    if by_secants:  # BFGS converges less sharply
        return 2e-5 if is_fold else 1e-7
    return 1e-3 if is_fold else None if method.is_matrix_free else 1e-5


def is_large_path(n_rows: int, size: int) -> bool:
    """Whether it pays to solve the folds less exactly than the path, in batches of their own."""
    return n_rows * size > 1e5


# Tests of linearity that all step by the fit's own Hessian are 2 to 50 times as fast as refits.
# With few rows that Hessian changes too much, and refits are quick. A strong bend may need one.
LEAST_ROWS_FOR_ADDED_COLUMNS, STEPS_FOR_ADDED_COLUMNS = 1000, 12
ADDED_COLUMNS_TOLERANCE = 1e-6  # the relative error of each χ²


def curves_at_once(n_terms: int, n_rows: int, size: int, rarest_share: float) -> int:
    """How many terms get their splines in one refit, when each is tested for linearity.

    One at a time is R's test, and takes a refit for each term. If that would take over a second or
    so they share a refit, as long as the rarest outcome has 50 rows for each added coefficient.
    """
    if n_rows < 20_000 and n_terms * n_rows * size < 2e6:
        return 1
    return int(np.clip(n_rows * rarest_share // 100, 1, 50))


def can_refit_for_curves(n_refits: int, n_rows: int, size: int) -> bool:
    """Whether that many refits take only a few times as long as the fit, or under a minute."""
    return n_refits <= 10 or n_refits * n_rows * size**2 < 3e10


def knot_spacing(method: Method) -> float:
    """The factor by which a penalty falls between the strengths that are solved in turn."""
    return 2 if method.route is Route.MATRIX_FREE else 4


def waits_for_others(n_weights: int) -> bool:
    """A step costs the same for a few small refits as for one, so those are solved together."""
    return n_weights < 8000


def newton_bytes(model: Model, method: Method, n_rows: int, numbers_held: int) -> float:
    """The memory for one member of a batch, whose kernel has its `numbers_held`."""
    size = model.size
    if method.levels:
        for_hessian = (n_rows + 8 * size) * len(method.levels.others)
    elif method.is_matrix_free:
        for_hessian = 24 * size  # the vectors of conjugate gradients
    elif model.is_firth:  # the information's derivative in each coefficient
        for_hessian = 3 * size * (n_rows * model.family.n_predictors**2 + size**2)
    else:
        for_hessian = 8 * size**2  # the Hessian, its factor and their copies
    return 8.0 * (numbers_held + for_hessian)


def batch_length(n_refits: int, bytes_each: float) -> int:
    """Of Newton's refits: an equal share for each thread, as far as memory allows."""
    return min(-(-n_refits // n_workers()), max(int(_BATCH_BYTES // bytes_each), 1))


def tiled_batch_length(n_refits: int, most: int, size: int, tile: int) -> int:
    """Up to `most`, in whole tiles where memory allows, and in as many rounds for every thread."""
    fitting = max(_BATCH_BYTES // _bytes_for_steps(size), 1)
    most = min(most, max(fitting, min(4 * fitting, tile)))  # a part-filled tile wastes time
    if most < tile:
        return most
    share = -(-n_refits // n_workers())
    rounds = -(-share // (most // tile * tile))
    return -(-share // (rounds * tile)) * tile


def device_batch_length(n_refits: int, n_rows: int, size: int) -> int:
    """Equal batches, as few as fit. A device holds every refit's picks, weights and tiles."""
    most = max(_DEVICE_BYTES // (32 * n_rows + _bytes_for_steps(size) + 100 * size**2), 1)
    return -(-n_refits // -(-n_refits // most))


def _bytes_for_steps(size: int) -> int:
    """A refit's Hessians, BFGS's history, and the derivatives of its sampled rows."""
    return 40 * size**2 + 20_000
