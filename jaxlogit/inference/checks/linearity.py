"""Whether each numeric term acts along a straight line, tested against ns(x, 3)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.data.blocks import Block
from jaxlogit.data.chunks import is_sparse, single_trials, spaced_rows, weights_of
from jaxlogit.data.formulas.splines import ns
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
from jaxlogit.inference.checks.null_model import Figure, columns_test, has_ratio_tests
from jaxlogit.inference.covariance.between_groups import FEW_GROUPS
from jaxlogit.inference.fitted import Fitted
from jaxlogit.inference.pooling import pooled

_ROWS_FOR_KNOTS = 20_000  # sorting more would take longer than the refit


class Linearity(NamedTuple):
    tests: dict[str, Figure]  # by term
    left_out: dict[str, str]  # the reason, by term
    remedies: dict[str, str]  # what to write in a term's place, if it is not straight
    at_once: int = 1  # how many terms got their splines in one refit


class _Curve(NamedTuple):
    column: int  # of X
    knots: np.ndarray
    n_values: int
    has_usual_knots: bool  # those of ns(x, 3)


def linearity(members: Sequence[Fitted], terms: Sequence[str]) -> Linearity:
    """Of those `terms` that are numeric. Several imputed copies get one pooled test."""
    first, tests = members[0], {}
    if not (columns := _single_columns(first, terms)):
        return Linearity({}, {}, {})
    if first.model.is_shrunk:
        raise DataError("A penalised fit has no valid tests.")
    curves, left_out = _curves(first, columns), {}
    at_once = method.curves_at_once(first.estimate.sample.n_rows, _rarest_share(first))
    batches = [list(curves)[i : i + at_once] for i in range(0, len(curves), at_once)]
    if not method.can_refit_for_curves(len(batches), first.problem.n_rows, first.model.size):
        raise DataError(f"It would take {len(batches):,} long refits. Choose some with terms=.")

    for batch in batches:
        try:
            refits = [_with_curves(each, [curves[term] for term in batch]) for each in members]
            wider = refits[0] if len(refits) == 1 else pooled(refits)
        except (DataError, ConvergenceError) as error:
            left_out |= dict.fromkeys(batch, str(error))
            continue
        # After a shared refit the rows are many, so Wald's test is as good, and needs no other.
        by_ratio = len(batch) == 1 and has_ratio_tests(wider)
        pair_of = (np.arange(wider.model.width) - first.model.family.n_main) // 2
        for i, term in enumerate(batch):
            try:
                if wider.estimate.aliased[pair_of == i].all():
                    raise DataError("The other terms can already bend it.")
                tests[term] = columns_test(wider, pair_of == i, by_ratio)
            except DataError as error:
                left_out[term] = str(error)
    remedies = {term: _remedy(term, curves[term], first, len(members) > 1) for term in tests}
    return Linearity(tests, left_out, remedies, max(map(len, batches), default=1))


def _remedy(term: str, curve: _Curve, fitted: Fitted, is_pooled: bool) -> str:
    is_column = fitted.model.design.variables[term] == (term,)
    x = f"`{term}`" if is_column and not term.isidentifier() else term
    if curve.n_values < len(curve.knots):  # too few to determine the spline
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
        x, counts = _column(X, j)[used], weights_of(block)[used]
        ends = [x.min(), x.max()]
        if not np.any((ends[0] < x) & (x < ends[1])):
            continue
        some = spaced_rows(Block(x[:, None], x, weights=counts), _ROWS_FOR_KNOTS)
        try:
            knots = _knots(some.y, some.weights if is_repeated else None, ends)
            curves[term] = _Curve(j, knots, len(np.unique(some.y)), True)
        except ValueError:  # most rows are tied, as at a dose of zero
            values = np.unique(x)
            curves[term] = _Curve(j, _knots(values, None, ends), len(values), False)
    return curves


def _knots(x: np.ndarray, counts: np.ndarray | None, ends: list[float]) -> np.ndarray:
    state = {}
    ns(x, 3, Boundary_knots=ends, _state=state, _counts=counts)
    if len(set(state["knots"])) < len(state["knots"]):
        raise ValueError("the knots are tied")
    return np.array(state["knots"])


def _column(X: Any, j: int) -> np.ndarray:
    return X[:, [j]].toarray().ravel() if is_sparse(X) else np.ascontiguousarray(X[:, j])


def _rarest_share(fitted: Fitted) -> float:
    totals = fitted.estimate.outcomes / fitted.estimate.total
    return float(min(abs(totals[1]), 1) if fitted.model.family.outcome.is_number else totals.min())


def _bent_columns(x: np.ndarray, knots: np.ndarray) -> list[np.ndarray]:
    """The two that, with x and a constant, span the natural cubic splines of four knots."""
    span = knots[-1] - knots[0]
    x, cubes = (x - knots[0]) / span, []
    for knot in (knots[:-1] - knots[0]) / span:
        beyond = np.maximum(x - knot, 0)
        cubes.append(beyond * beyond * beyond / (1 - knot))
    return [cubes[0] - cubes[2], cubes[1] - cubes[2]]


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
    if model.smooths and model.prior:  # they keep the wiggliness that they have
        precisions = np.insert(model.prior.precisions * model.wiggly_columns, n_main, [0] * n_added)
        wider = replace(wider, smooths=model.smooths, prior=Prior(precisions))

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
