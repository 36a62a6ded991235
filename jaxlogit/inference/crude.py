"""Crude models: some of a fit's terms alone, on the same rows and fitted in the same way."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlogit.data.chunks import single_trials
from jaxlogit.data.formulas.design import FormulaDesign
from jaxlogit.data.further import MultiPredictorDesign, further_of, main_design
from jaxlogit.fitting.problem import set_up
from jaxlogit.fitting.solve import solve
from jaxlogit.fitting.specification import specify
from jaxlogit.inference.fitted import Fitted


def crude_terms(design: FormulaDesign, term: str) -> tuple[str, ...]:
    """The term, with those that it has no meaning without: x with I(x**2), or a * b for a.

    There are none where an interaction lacks its main effects, as its columns then lean on others.
    """
    read = {each: set(columns) for each, columns in design.variables.items()}
    wanted = set().union(*(own for own in read.values() if own >= read[term]))
    terms = tuple(each for each, own in read.items() if own <= wanted)
    return terms if all(design.parts[each] & {*terms} for each in terms) else ()


def crude_fit(fitted: Fitted, terms: tuple[str, ...]) -> Fitted:
    """From the whole model's own columns, so that rows, levels and knots stay the same."""
    block, whole = fitted.rows("The table"), fitted.model
    main: Any = main_design(whole.design)
    if len(terms) == len(main.terms):
        return fitted
    positions = [j for term in terms for j in main.terms[term]]
    design: Any = _narrowed(main, terms)
    if further := further_of(whole.design):
        design = MultiPredictorDesign(design, further)
        positions += range(whole.family.n_main, whole.width)
    blocks = (block._replace(X=block.X[:, np.array(positions) - whole.intercept]),)
    data = replace(fitted.dataset("The table"), design=design, blocks=blocks, formula=None)
    problem = set_up(specify(data, whole.family, whole.penalty), single_trials(blocks))
    return Fitted.checked(solve(problem), data, fitted.estimate.kind_for_refits)


def _narrowed(design: FormulaDesign, terms: tuple[str, ...]) -> FormulaDesign:
    old = [*range(design.intercept), *(j for term in terms for j in design.terms[term])]
    place = {j: new for new, j in enumerate(old)}
    products, start = [], int(design.intercept)
    for product in design.products:
        if start in place:
            products.append(product)
        start += math.prod(len(design.factors[i].suffixes(reduced)) for i, reduced in product)
    used = sorted({i for product in products for i, _ in product})
    return replace(
        design,
        names=tuple(design.names[j] for j in old),
        terms={term: tuple(place[j] for j in design.terms[term]) for term in terms},
        variables={term: design.variables[term] for term in terms},
        parts={term: design.parts[term] for term in terms},
        factors=tuple(design.factors[i] for i in used),
        products=tuple(tuple((used.index(i), cut) for i, cut in each) for each in products),
    )
