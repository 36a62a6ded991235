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
from jaxlogit.inference.effects.subgroups import Setting, curves, entangled, levels_of
from jaxlogit.names import listing, nearest

_BASIS = re.compile(r"(?<![\w.])(?:(?:s|bs|ns|cr|cs|cc)|(poly))\(")
_SAME_LEVEL = {"0": "False", "1": "True", "False": "0", "True": "1"}
_WRAPPED = re.compile(r"(?:I|C|factor)\((.*?)(?:, (?:contr\.|Treatment|levels=).*)?\)")


class Column(NamedTuple):
    term: str
    label: str
    is_basis: bool = False  # of a spline or another curve, and so with no meaning alone
    factors: tuple[Factor, ...] = ()  # those that it compares across: two or more in a product
    which: str = ""  # of its term's columns, in words


class Names:
    """`given` renames data columns, and their levels as in "race[white]"."""

    def __init__(self, given: Mapping[str, str] | None = None) -> None:
        if given is not None and not isinstance(given, Mapping):
            raise DataError(f"labels maps names to text, as in {{'lwt': 'Weight'}}, not {given!r}.")
        self.given, self.known = dict(given or {}), {}
        self._variables: dict[str, str] = {}  # by factor: the column that it recodes
        self._titles: dict[str, str] = {}  # by factor

    def variable(self, name: str) -> str:
        return self._named(name, name)

    def level(self, name: str, level: Any) -> str:
        """Of a data column, or of a factor such as C(x)."""
        column, text = self._variables.get(name, name), str(level)
        if isinstance(level, float):
            text = text.removesuffix(".0") if level.is_integer() else f"{level:.6g}"
        for spelling in (_SAME_LEVEL.get(text, text), text, level):  # The last one given wins.
            text = self._named(f"{column}[{spelling}]", text)
        return text

    def setting(self, values: Setting) -> str:
        """As in "race = white, age = 30"."""
        return ", ".join(
            f"{self._titles.get(name) or self.variable(name)} = {self.level(name, value)}"
            for name, value in values
        )

    def _named(self, name: str, default: str) -> str:
        self.known[name] = None
        return str(self.given.get(name, default))


class Labels(Names):
    """`given` may rename a model's terms and coefficients too.

    A name that the model lacks is refused, unless they are `shared` with other results.
    """

    def __init__(
        self, model: Model, given: Mapping[str, str] | None = None, shared: bool = False
    ) -> None:
        super().__init__(given)
        design, outcome = model.design, model.family.outcome.name
        self.design, self.known = design, dict.fromkeys(design.names)
        self.outcome, self._ratio = self.variable(outcome), model.family.ratio
        self.joined: dict[str, list[str]] = {}  # terms that make one curve, by their joint name
        self.flags: dict[str, tuple[str, str]] = {}  # 0/1 terms, if their two levels are named
        for term in design.terms if self.given else ():
            for pair in (("0", "1"), ("False", "True")):
                if any(f"{term}[{level}]" in self.given for level in pair):
                    self.flags[term] = pair
        self.terms = {term: self._named(term, term) for term in design.terms}
        self.columns = {name: Column(name, self._named(name, name)) for name in design.names}
        for term in (term for term in self.flags if term in self.columns):
            self.columns[term] = Column(term, f"{self.variable(term)}: {self._compared(term)}")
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
        if not shared:
            require_known(self.given, self.known, "labels")

    def of(self, key: Any, per: Mapping[str, float] | None = None) -> str:
        """For a coefficient or a term, or for (class, coefficient), with any unit."""
        *classes, name = key if isinstance(key, tuple) else [key]
        label = self.columns[name].label if name in self.columns else self.terms.get(name, name)
        return ": ".join(map(str, [*classes, label])) + self.unit(name, per)

    def unit(self, name: str, per: Mapping[str, float] | None) -> str:
        """A product keeps its own, and so must say it if one of its factors has another."""
        factors = self.columns[name].factors if name in self.columns else ()
        if per and (name in per or any(factor.expression.name in per for factor in factors)):
            return f" (per {per.get(name, 1):g})"
        return ""

    def of_ratio(
        self, key: Any, per: Mapping[str, float] | None = None, is_log: bool = False
    ) -> str:
        """`of`, with what an interaction makes of the coefficient's meaning."""
        return ", ".join(filter(None, [self.of(key, per), self.qualifier(key, is_log)]))

    def qualifier(self, key: Any, is_log: bool = False) -> str:
        """Whether a coefficient compares ratios, and where it holds if that is not everywhere."""
        column = self.columns.get(key[-1] if isinstance(key, tuple) else key)
        if column is None or column.is_basis or not column.factors:
            return ""
        own, words = {factor.expression.name for factor in column.factors}, []
        if len(own) > 1 and self._ratio:
            compared = "ratio of " * (len(own) - 1) + f"{self._ratio.replace('_', ' ')}s"
            words.append(f"log of a {compared}" if is_log else compared)
        words.append(self.where(column.term))
        read = {name for factor in column.factors for name in factor.expression.columns}
        if sharing := [name for name, columns in self._mixtures if read < columns]:
            words.append(f"with {' and '.join(self._titles[name] for name in sharing)} fixed")
        return " ".join(filter(None, words))

    def where(self, term: str) -> str:
        """Where a term's coefficients hold, if an interaction contains it."""
        members = self.members(term)
        crossed = {
            part for m in members for each in self.crossings(m) for part in self._parts[each]
        }
        others = sorted(crossed.difference(*(self._parts.get(m, ()) for m in members)))
        return "at " + ", ".join(map(self._at_zero, others)) if others else ""

    def of_test(self, term: str) -> str:
        return ", ".join(filter(None, [self.terms[term], self.where(term)]))

    @functools.cached_property
    def entangled(self) -> set[str]:
        """The factors that cannot change alone."""
        return entangled(self.factors.values())

    @functools.cached_property
    def factors(self) -> dict[str, Factor]:
        """The formula's own, by name."""
        factors = getattr(main_design(self.design), "factors", ())
        return {factor.expression.name: factor for factor in factors}

    def crossings(self, term: str) -> list[str]:
        """The formula's interactions that have all of a term's factors. It may be one itself."""
        own = self._parts.get(term)
        if not own:
            return []
        return [each for each in self._products.get(min(own), ()) if self._parts[each] >= own]

    @functools.cached_property
    def _parts(self) -> Mapping[str, frozenset[str]]:
        return main_design(self.design).parts if self.factors else {}

    @functools.cached_property
    def _products(self) -> dict[str, list[str]]:
        """The interactions that each factor is in."""
        found: dict[str, list[str]] = {}
        for term, parts in self._parts.items():
            for name in parts if len(parts) > 1 else ():
                found.setdefault(name, []).append(term)
        return found

    @functools.cached_property
    def _mixtures(self) -> list[tuple[str, set[str]]]:
        """The factors that read several columns, as I(age * smoke) does."""
        read = ((name, set(factor.expression.columns)) for name, factor in self.factors.items())
        return [(name, columns) for name, columns in read if len(columns) > 1]

    def _at_zero(self, name: str) -> str:
        """Where a factor's columns are zero."""
        factor = self.factors[name]
        if not isinstance(factor, CategoryFactor) or has_reference(factor):
            return self.setting(((name, levels_of(factor)[0]),))
        return f"contrasts of {self._titles[name]} = 0"

    def members(self, term: str) -> list[str]:
        """The design's own terms behind one of `term_of`."""
        return self.joined.get(term, [term])

    def term_of(self, key: Any) -> str:
        name = key[-1] if isinstance(key, tuple) else key
        return self.columns[name].term if name in self.columns else name

    def is_basis(self, key: Any) -> bool:
        return self.term_of(key) in self.bases

    @functools.cached_property
    def bases(self) -> list[str]:
        """The terms that hold a spline or another curve."""
        return list(dict.fromkeys(each.term for each in self.columns.values() if each.is_basis))

    def chosen(self, keys: Sequence[Any], terms: str | Sequence[str] | None) -> list[int]:
        """The positions among `keys` (see `of`) of these terms, coefficients or data columns."""
        if terms is None:
            return list(range(len(keys)))
        places, terms = self.places(keys), listed_terms(terms)
        require_known(terms, places, "terms")
        return list(dict.fromkeys(j for term in terms for j in places[term]))

    def places(self, keys: Sequence[Any]) -> dict[str, list[int]]:
        """The positions among `keys` that each name would choose."""
        places: dict[str, list[int]] = {}
        for j, key in enumerate(keys):
            name, term = key[-1] if isinstance(key, tuple) else key, self.term_of(key)
            members = self.members(term)
            read = self.design.variables.get(members[0], ())
            for each in dict.fromkeys([term, *members, name, *(read if len(read) == 1 else ())]):
                places.setdefault(each, []).append(j)
        return places

    def _describe_special(self, name: str, j: int) -> None:
        column = self.design.names[j]
        own = self.columns[column]
        threshold = name.removesuffix(f":{column}")  # alone, or with a slope of its own
        text = own.label if name == column else name
        text = text if threshold == name else f"{threshold}: {own.label}"
        term = next((term for term, places in self.design.terms.items() if j in places), name)
        term = own.term if own.term in self.joined else term
        self.columns[name] = own._replace(term=term, label=self._named(name, text))

    def _describe(self, design: FormulaDesign, prefix: str) -> None:
        self._variables |= {factor.expression.name: _variable(factor) for factor in design.factors}
        titles = {factor.expression.name: self._title(factor) for factor in design.factors}
        self._titles |= titles
        term_of = {j: term for term, positions in design.terms.items() for j in positions}
        for j, parts in enumerate(design.multiplied(), design.intercept):
            name, term = prefix + design.names[j], prefix + term_of[j]
            factors, start = [part[0] for part in parts], prefix + " " * bool(prefix)
            own = [titles[factor.expression.name] for factor in factors]
            if j == design.terms[term_of[j]][-1]:  # The last column has all of the term's factors.
                self.terms[term] = self._named(term, start + " × ".join(own))
            pattern = "{}: {}" if len(parts) == 1 else "{} ({})"
            levels = [self._part(*part) for part in parts]
            texts = [
                pattern.format(title, level) if level else title
                for title, level in zip(own, levels, strict=True)
            ]
            is_basis = any(_BASIS.search(factor.expression.code) for factor in factors)
            is_basis = is_basis and not all(isinstance(f, CategoryFactor) for f in factors)
            label = start + " × ".join(texts)
            # A flag's coefficient has its column's name, whose label is in the text already.
            label = label if name in self.flags else self._named(name, label)
            # A category with a column for every level says where the others act, and no more.
            compared = [f for f, _, is_reduced in parts if is_reduced or not f.spans_intercept]
            which = " × ".join(filter(None, levels))
            self.columns[name] = Column(term, label, is_basis, (*compared,) * (not prefix), which)
        self._join_curves(design, prefix)

    def _join_curves(self, design: FormulaDesign, prefix: str) -> None:
        """Make x and I(x**2) one term, as a spline is, and likewise their products with another."""
        columns, groups = curves(design), {}
        for term, parts in design.parts.items() if columns else ():
            if parts & columns.keys():
                titles = [
                    f"{self.variable(columns[name])} (curve)" if name in columns else title
                    for name, title in self._titles.items()
                    if name in parts
                ]
                groups.setdefault(frozenset(titles), (titles, []))[1].append(term)
        for titles, terms in groups.values():
            whole = " + ".join(prefix + term for term in terms)
            self.joined[whole] = [prefix + term for term in terms]
            text = prefix + " " * bool(prefix) + " × ".join(dict.fromkeys(titles))
            self.terms[whole] = self._named(whole, text)
            for name in (prefix + design.names[j] for term in terms for j in design.terms[term]):
                self.columns[name] = self.columns[name]._replace(term=whole, is_basis=True)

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
        """Which of a factor's columns this is, if that needs saying."""
        if not suffix:
            name = factor.expression.name
            return self._compared(name) if name in self.flags else ""
        if isinstance(factor, BooleanFactor):
            return suffix[1:-1]
        if isinstance(factor, CategoryFactor):
            level, named = suffix[1:-1], functools.partial(self.level, factor.expression.name)
            if is_reduced and level.startswith("T."):
                return f"{named(level[2:])} against {named(factor.reference)}"
            return named(level)
        return "linear part" if suffix == "[linear]" else f"column {suffix[1:-1]}"

    def _compared(self, flag: str) -> str:
        no, yes = (self.level(flag, level) for level in self.flags[flag])
        return f"{yes} against {no}"


def has_reference(factor: Factor) -> bool:
    """Whether each of its columns compares a level with one reference, as by default."""
    if not isinstance(factor, CategoryFactor):
        return False
    return list(factor.suffixes(True)) == [f"[T.{level}]" for level in levels_of(factor)[1:]]


def listed_terms(terms: str | Sequence[str]) -> list[str]:
    listed = [terms] if isinstance(terms, str) else list(terms)
    if not listed:
        raise DataError("terms is empty. Name at least one, or leave it out.")
    return listed


def _variable(factor: Factor) -> str:
    """The column that a factor recodes, such as x in C(x) and bs(x, df=4), or else its name."""
    expression = factor.expression
    recoded = re.match(r"(?:s|bs|ns|cr|cs|cc|poly|cut|(?:\w+\()+?cut)\((\w+)[,)]", expression.code)
    column = expression.aliases.get(recoded[1]) if recoded else expression.category_column
    return expression.name if column is None else column


def require_known(names: Any, known: Mapping[str, Any], option: str) -> None:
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
