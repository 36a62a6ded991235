"""A model's terms and coefficients in words, as a paper names them."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxlogit.data.formulas.design import FormulaDesign
from jaxlogit.data.formulas.factors import BooleanFactor, CategoryFactor, Factor
from jaxlogit.data.further import further_of, main_design
from jaxlogit.errors import DataError
from jaxlogit.fitting.model import Model
from jaxlogit.names import listing, nearest

_BASIS = re.compile(r"(?<![\w.])(?:(?:s|bs|ns|cr|cs|cc)|(poly))\(")
_WRAPPED = re.compile(r"(?:I|C|factor)\((.*?)(?:, (?:contr\.|Treatment|levels=).*)?\)")


class Column(NamedTuple):
    term: str
    label: str
    is_basis: bool = False  # of a spline or a polynomial, and so with no meaning alone


class Labels:
    """`given` renames data columns, terms, coefficients, and levels as in "race[white]"."""

    def __init__(self, model: Model, given: Mapping[str, str] | None = None) -> None:
        design, outcome = model.design, model.family.outcome.name
        if given is not None and not isinstance(given, Mapping):
            raise DataError(f"labels maps names to text, as in {{'lwt': 'Weight'}}, not {given!r}.")
        self.design, self.given, self.known = design, dict(given or {}), dict.fromkeys(design.names)
        self.outcome = self.variable(outcome)
        self.terms = {term: self._named(term, term) for term in design.terms}
        self.columns = {name: Column(name, self._named(name, name)) for name in design.names}
        self._variables: dict[str, str] = {}
        predictors = [
            (each.design, f"{each.prefix}:") for each in further_of(design) if each.prefix
        ]
        for part, prefix in [(main_design(design), ""), *predictors]:
            if isinstance(part, FormulaDesign):
                self._describe(part, prefix)
        for i in np.flatnonzero(model.is_special):
            self._describe_special(model.layout.names[i], model.layout.columns[i])
        for name in itertools.chain(*design.variables.values() if given else ()):  # flags' levels
            self.known |= dict.fromkeys([name, *(f"{name}[{v}]" for v in (0, 1, False, True))])
        _require_known(self.given, self.known, "labels")

    def variable(self, name: str) -> str:
        return self._named(name, name)

    def level(self, name: str, level: Any) -> str:
        """Of a data column, or of a factor such as C(x)."""
        return self._named(f"{self._variables.get(name, name)}[{level}]", str(level))

    def of(self, key: Any, per: Mapping[str, float] | None = None) -> str:
        """For a coefficient or a term, or for (class, coefficient), with any unit."""
        *classes, name = key if isinstance(key, tuple) else [key]
        label = self.columns[name].label if name in self.columns else self.terms.get(name, name)
        unit = f" (per {per[name]:g})" if per and name in per else ""
        return ": ".join(map(str, [*classes, label])) + unit

    def term_of(self, key: Any) -> str:
        name = key[-1] if isinstance(key, tuple) else key
        return self.columns[name].term if name in self.columns else name

    def is_basis(self, key: Any) -> bool:
        return self.term_of(key) in self.bases

    @functools.cached_property
    def bases(self) -> list[str]:
        """The terms that hold a spline or a polynomial."""
        return list(dict.fromkeys(each.term for each in self.columns.values() if each.is_basis))

    def chosen(self, keys: Sequence[Any], terms: str | Sequence[str] | None) -> list[int]:
        """The positions among `keys` (see `of`) of these terms, coefficients or data columns."""
        if terms is None:
            return list(range(len(keys)))
        places: dict[str, list[int]] = {}
        for j, key in enumerate(keys):
            name, term = key[-1] if isinstance(key, tuple) else key, self.term_of(key)
            read = self.design.variables.get(term, ())
            for each in dict.fromkeys([term, name, *(read if len(read) == 1 else ())]):
                places.setdefault(each, []).append(j)
        terms = [terms] if isinstance(terms, str) else list(terms)
        if not terms:
            raise DataError("terms is empty. Name at least one, or leave it out.")
        _require_known(terms, places, "terms")
        return list(dict.fromkeys(j for term in terms for j in places[term]))

    def _named(self, name: str, default: str) -> str:
        self.known[name] = None
        return str(self.given.get(name, default))

    def _describe_special(self, name: str, j: int) -> None:
        column = self.design.names[j]
        own = self.columns[column]
        threshold = name.removesuffix(f":{column}")  # alone, or with a slope of its own
        text = own.label if name == column else name
        text = text if threshold == name else f"{threshold}: {own.label}"
        term = next((term for term, places in self.design.terms.items() if j in places), name)
        self.columns[name] = own._replace(term=term, label=self._named(name, text))

    def _describe(self, design: FormulaDesign, prefix: str) -> None:
        self._variables |= {factor.expression.name: _variable(factor) for factor in design.factors}
        titles = {factor.expression.name: self._title(factor) for factor in design.factors}
        term_of = {j: term for term, positions in design.terms.items() for j in positions}
        for j, parts in enumerate(design.multiplied(), design.intercept):
            name, term = prefix + design.names[j], prefix + term_of[j]
            factors, start = [part[0] for part in parts], prefix + " " * bool(prefix)
            own = [titles[factor.expression.name] for factor in factors]
            if j == design.terms[term_of[j]][-1]:  # The last column has all of the term's factors.
                self.terms[term] = self._named(term, start + " × ".join(own))
            pattern = "{}: {}" if len(parts) == 1 else "{} ({})"
            texts = [
                pattern.format(title, self._part(*part)) if part[1] else title
                for title, part in zip(own, parts, strict=True)
            ]
            is_basis = any(_BASIS.search(factor.expression.code) for factor in factors)
            is_basis = is_basis and not all(isinstance(f, CategoryFactor) for f in factors)
            self.columns[name] = Column(
                term, self._named(name, start + " × ".join(texts)), is_basis
            )

    def _title(self, factor: Factor) -> str:
        expression, variable = factor.expression, _variable(factor)
        if variable in expression.columns:
            title = self.variable(variable)
            if basis := _BASIS.match(expression.code):
                title += " (polynomial)" if basis[1] else " (spline)"
        else:
            wrapped = _WRAPPED.fullmatch(variable)
            title = wrapped[1] if wrapped else variable
            title = re.sub(
                r"`([^`]*)`|'[^']*'|[\w.]+",
                lambda word: str(self.given.get(word[1] or word[0], word[1] or word[0])),
                re.sub(r"\bnp\.", "", title),
            )
        return self._named(expression.name, title)

    def _part(self, factor: Factor, suffix: str, is_reduced: bool) -> str:
        """Which of a factor's columns this is."""
        if isinstance(factor, BooleanFactor):
            return suffix[1:-1]
        if isinstance(factor, CategoryFactor):
            level, named = suffix[1:-1], functools.partial(self.level, factor.expression.name)
            if is_reduced and level.startswith("T."):
                return f"{named(level[2:])} against {named(factor.reference)}"
            return named(level)
        return "linear part" if suffix == "[linear]" else f"column {suffix[1:-1]}"


def _variable(factor: Factor) -> str:
    """The column that a factor recodes, such as x in C(x) and bs(x, df=4), or else its name."""
    expression = factor.expression
    recoded = re.match(r"(?:s|bs|ns|cr|cs|cc|poly|cut|(?:\w+\()+?cut)\((\w+)[,)]", expression.code)
    column = expression.aliases.get(recoded[1]) if recoded else expression.category_column
    return expression.name if column is None else column


def _require_known(names: Any, known: Mapping[str, Any], option: str) -> None:
    for name in names:
        if name not in known:
            hint = nearest(name, known) or f" It has {listing(list(known), limit=12)}."
            raise DataError(f"{option} has {name!r}, which is not among these results.{hint}")


def chosen_coefficients(model: Model, terms: Any) -> np.ndarray:
    """Which reported coefficients belong to some terms, or have those names themselves."""
    chosen = np.full(np.count_nonzero(model.is_reported), terms is None)
    if terms is not None:
        chosen[Labels(model).chosen(list(model.index), terms)] = True
    return chosen
