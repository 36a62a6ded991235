"""Whether each numeric term acts along a straight line, tested against ns(x, 3)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.data.chunks import is_sparse, single_trials, weights_of
from jaxlogit.data.formulas.splines import natural_knots
from jaxlogit.data.formulas.summaries import Repeated
from jaxlogit.data.further import MultiPredictorDesign, further_of, main_design
from jaxlogit.data.matrices import ArrayDesign, empty_matrix, require_room
from jaxlogit.errors import ConvergenceError, DataError
from jaxlogit.fitting import method
from jaxlogit.fitting.model import Prior
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import solve
from jaxlogit.fitting.specification import specify
from jaxlogit.inference import splines
from jaxlogit.inference.checks import A_CHECK
from jaxlogit.inference.checks.added_columns import falls_in_deviance
from jaxlogit.inference.checks.null_model import (
    Figure,
    columns_test,
    has_plain_ratio_tests,
    has_ratio_tests,
    ratio_test,
)
from jaxlogit.inference.covariance.between_groups import FEW_GROUPS
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.pooling import pooled
from jaxlogit.inference.sandwich_floor import lacks_floor


class Linearity(NamedTuple):
    tests: dict[str, Figure]  # by term
    left_out: dict[str, str]  # the reason, by term
    remedies: dict[str, str]  # what to write in a term's place, if it is not straight
    shared: tuple[str, ...] = ()  # the terms that got their splines in a refit with others


class _Curve(NamedTuple):
    column: int  # of X
    knots: np.ndarray
    has_three_values: bool  # too few to determine the spline
    has_usual_knots: bool  # those of ns(x, 3)


def linearity(members: Sequence[Fitted], terms: Sequence[str]) -> Linearity:
    """Of those `terms` that are numeric. Several imputed copies get one pooled test."""
    first = members[0]
    if not (columns := _single_columns(first, terms)):
        return Linearity({}, {}, {})
    if first.model.is_shrunk:
        raise DataError("A penalised fit has no valid tests.")
    if lacks_floor(first):
        raise DataError("This loss is no likelihood, and its sandwich would find false bends.")
    curves, left_out, size = _curves(first, columns), {}, first.model.size
    tests = _without_refits(first, curves) if len(members) == 1 else {}
    rest, n_rows = [term for term in curves if term not in tests], first.estimate.sample.n_rows
    at_once = method.curves_at_once(len(rest), n_rows, size, _rarest_share(first))
    batches = [rest[i : i + at_once] for i in range(0, len(rest), at_once)]
    if not method.can_refit_for_curves(len(batches), first.problem.n_rows, size):
        reason = f"It would take {len(batches):,} long refits. Choose some with terms=."
        if not tests:
            raise DataError(reason)
        left_out, batches = dict.fromkeys(rest, reason), []

    for batch in batches:
        try:
            refits = [_with_curves(each, [curves[term] for term in batch]) for each in members]
            wider = refits[0] if len(refits) == 1 else pooled(refits)
        except (DataError, ConvergenceError) as error:
            left_out |= dict.fromkeys(batch, str(error))
            continue
        pair_of = (np.arange(wider.model.width) - first.model.family.n_main) // 2
        for i, term in enumerate(batch):
            try:
                tests[term] = _test(first, wider, refits, pair_of == i, is_alone=len(batch) == 1)
            except DataError as error:
                left_out[term] = str(error)
    tests = {term: tests[term] for term in curves if term in tests}
    remedies = {term: _remedy(term, curves[term], first, len(members) > 1) for term in tests}
    shared = tuple(term for batch in batches if len(batch) > 1 for term in batch if term in tests)
    return Linearity(tests, left_out, remedies, shared)


def _test(
    fitted: Fitted, wider: Fitted, refits: list[Fitted], columns: np.ndarray, is_alone: bool
) -> Figure:
    """Of those columns of `wider`, which is the one refit or their pool. It may bend others too."""
    if wider.estimate.aliased[columns].all():
        raise DataError("The other terms can already bend it.")
    # After a shared refit the rows are many, so Wald's test is as good, and needs no other.
    by_ratio = is_alone and has_ratio_tests(wider)
    # With random effects, the two fits may differ in their quadrature too.
    if by_ratio and has_plain_ratio_tests(fitted) and not fitted.model.family.structure.effects:
        straight, curved = fitted.estimate, wider.estimate
        chi2 = 2 * straight.total * (straight.mean_loss - curved.mean_loss)
        return ratio_test(chi2, curved.n_free - straight.n_free)
    return columns_test(wider, columns, by_ratio, refits)


def _without_refits(fitted: Fitted, curves: dict[str, _Curve]) -> dict[str, Figure]:
    """The tests that a long table allows from the fit's own Hessian, if they need no correction."""
    model, X = fitted.model, fitted.rows(A_CHECK).X
    chosen = {term: curve for term, curve in curves.items() if not curve.has_three_values}
    has_one_predictor = model.family.has_leverages and model.is_convex
    is_dense = not (is_sparse(X) or fitted.problem.method.levels)
    is_long = X.shape[0] >= method.LEAST_ROWS_FOR_ADDED_COLUMNS
    if not (
        chosen and has_one_predictor and is_dense and is_long and has_plain_ratio_tests(fitted)
    ):
        return {}
    require_room(X.shape[0], X.shape[1] + 2 * len(chosen))
    columns = [curve.column for curve in chosen.values()]
    knots = np.array([curve.knots for curve in chosen.values()])
    with np.errstate(over="ignore", invalid="ignore"):  # a step that overshoots is abandoned
        falls = falls_in_deviance(
            fitted.solved or fitted.optimum, lambda X: _bent_columns(X.T[columns], knots)
        )
    found = zip(chosen, falls, strict=True)
    return {term: ratio_test(chi2, 2) for term, chi2 in found if not np.isnan(chi2)}


def _remedy(term: str, curve: _Curve, fitted: Fitted, is_pooled: bool) -> str:
    is_column = fitted.model.design.variables[term] == (term,)
    x = f"`{term}`" if is_column and not term.isidentifier() else term
    if curve.has_three_values:
        return f"C({x})"
    if is_pooled or not curve.has_usual_knots:  # each imputed copy would learn its own
        low, *inner, high = splines.as_text(curve.knots)
        return f"ns({x}, knots=[{', '.join(inner)}], Boundary_knots=[{low}, {high}])"
    return f"ns({x}, 3)"


def _single_columns(fitted: Fitted, terms: Sequence[str]) -> dict[str, int]:
    """The column of X of each term that has one slope, and is not half of x + I(x**2)."""
    design, found = main_design(fitted.model.design), {}
    parts, variables = design.parts, design.variables
    alone = [variables[term] for term in design.terms if len(parts[term]) == 1]
    for term in terms:
        j, *others = design.terms[term]
        is_estimated = not (fitted.estimate.aliased[j] or fitted.model.fixed_columns[j])
        is_only_form = len(parts[term]) == 1 and alone.count(variables[term]) == 1
        if is_estimated and is_only_form and not others:
            found[term] = j - design.intercept
    return found


def _curves(fitted: Fitted, columns: dict[str, int]) -> dict[str, _Curve]:
    """For the columns with over two values."""
    block, curves = fitted.rows(A_CHECK), {}
    X = block.X.tocsc() if is_sparse(block.X) else block.X
    used = slice(None) if block.weights is None else block.weights > 0
    is_repeated = fitted.estimate.sample.weight_kind == "frequency"
    for term, j in columns.items():
        x = _column(X, j)[used]
        inner = x[(x.min() < x) & (x < x.max())]
        if not len(inner):
            continue
        has_three_values = bool(inner.min() == inner.max())
        try:
            knots = _knots(x, weights_of(block)[used] if is_repeated else None)
            curves[term] = _Curve(j, knots, has_three_values, True)
        except ValueError:  # most rows are tied, as at a dose of zero
            curves[term] = _Curve(j, _knots(np.unique(x), None), has_three_values, False)
    return curves


def _knots(x: np.ndarray, counts: np.ndarray | None) -> np.ndarray:
    knots = np.array(natural_knots(Repeated(x, counts), 3, None, False, None))
    if len(set(knots)) < len(knots):
        raise ValueError("the knots are tied")
    return knots


def _column(X: Any, j: int) -> np.ndarray:
    return X[:, [j]].toarray().ravel() if is_sparse(X) else np.ascontiguousarray(X[:, j])


def _rarest_share(fitted: Fitted) -> float:
    totals = fitted.estimate.outcomes / fitted.estimate.total
    return float(min(abs(totals[1]), 1) if fitted.model.family.outcome.is_number else totals.min())


def _bent_columns(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """The two that, with x and a constant, span the natural cubic splines of four knots.

    Both arguments may have a first axis for several terms.
    """
    low, first, second, high = np.moveaxis(knots, -1, 0)[..., None]

    def cube(knot: np.ndarray) -> np.ndarray:
        beyond = np.maximum(x - knot, 0)
        return beyond * beyond * beyond * (1 / ((high - knot) * (high - low) ** 2))

    last = cube(second)
    return np.stack([cube(low) - last, cube(first) - last], axis=-2)


def _with_curves(fitted: Fitted, curves: list[_Curve]) -> Fitted:
    """The same fit with two more columns for each curve, which follow the formula's own.

    It has no user's prior: those columns would make up for what that shrinks, and pass for a bend.
    """
    model, block, n_added = fitted.model, fitted.rows(A_CHECK), 2 * len(curves)
    main, first, n_main = main_design(model.design), int(model.intercept), model.family.n_main
    names = (*main.names[first:], *(f"<curve {i}>" for i in range(n_added)))
    design = ArrayDesign(len(names), model.intercept, names)
    if further := further_of(model.design):
        design = MultiPredictorDesign(design, further)
    blocks = (block._replace(X=_widened(block.X, n_main - first, curves)),)
    data = replace(fitted.dataset(A_CHECK), design=design, blocks=blocks, formula=None)
    wider = specify(data, model.family, model.penalty)
    if model.prior is not None and model.smooths:  # each keeps its wiggliness
        precisions = np.insert(model.prior.precisions, n_main, np.zeros(n_added))
        wider = replace(wider, prior=Prior(precisions), smooths=model.smooths)

    own, start = model.layout.places, np.zeros(wider.size)
    moved = np.delete(wider.layout.places, slice(n_main, n_main + n_added), axis=1)
    start[moved[own >= 0]] = fitted.estimate.coef[own[own >= 0]]
    solved = solve(set_up(wider, single_trials(blocks)), init=start)
    if solved.status:
        how = "With a spline" + " and no prior" * model.has_prior_function
        raise DataError(f"{how} the model has no finite estimate, as in separated data.")
    kind = fitted.estimate.kind_for_refits
    if kind == "model" and model.has_prior_function and model.family.structure.effects:
        kind = FEW_GROUPS  # for which the prior had allowed
    return Fitted.of(solved, data, kind)


def _widened(X: Any, place: int, curves: list[_Curve]) -> Any:
    (n, width), n_added = X.shape, 2 * len(curves)
    require_room(n, n_added if is_sparse(X) else width + n_added)
    added = (bent for j, knots, *_ in curves for bent in _bent_columns(_column(X, j), knots))
    if is_sparse(X):
        from scipy import sparse

        return sparse.hstack([X, sparse.csr_array(np.column_stack(list(added)))], format="csr")
    wider = empty_matrix(n, width + n_added)
    wider[:, :place], wider[:, place + n_added :] = X[:, :place], X[:, place:]
    for j, column in enumerate(added, place):
        wider[:, j] = column
    return wider
