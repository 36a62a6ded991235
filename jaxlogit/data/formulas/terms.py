"""The algebra of terms: how + - * / : ** and brackets expand, in formulaic's order."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxlogit.errors import DataError

MAX_TERMS = 50_000  # the Hessian of so many would take 20 GB

# Each term's factors in order, by the set of them as bits.
Terms = dict[int, tuple[str, ...]]

STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_PIECE = re.compile(rf"\s*(?:(?P<word>[\w.]+)|{STRING}|%in%|\*\*|\S)")


def tokens_of(text: str) -> Iterator[str]:
    """Operators, brackets and operands. A call or a {...} is one operand, whatever it holds."""
    depth, start = 0, 0
    for piece in _PIECE.finditer(text):
        sign, follows = piece[0].strip(), text[piece.end() : piece.end() + 1]
        is_inside = depth > 0 or start < piece.start()
        depth += (sign == "{" or (is_inside and sign in "([")) - (depth > 0 and sign in ")]}")
        is_operand = piece["word"] not in (None, ".", "in") or (is_inside and sign in ")]")
        if not depth and not (is_operand and follows and follows in "([."):
            yield text[start : piece.end()].strip()
            start = piece.end()
    if depth:
        raise SyntaxError("a bracket is not closed.")


class Expansion:
    """One side of a formula, by recursive descent. `factor` checks an operand and names it."""

    def __init__(
        self, tokens: Iterable[str], dot: Sequence[str], factor: Callable[[str], str]
    ) -> None:
        self.source, self.dot, self.factor = [*tokens, ""], dot, factor
        self.tokens = self.source[::-1]  # those that are left, with the next one last
        self.bits: dict[str, int] = {}
        # As in R, a 0 or a 1 sets the intercept of the whole model, in whatever brackets it stands.
        self.intercept, self.adds = True, True

    def terms(self, intercept: bool) -> list[tuple[str, ...]]:
        """Main effects first, and then interactions by their order."""
        self.intercept = intercept
        terms = self._sum()
        if self.tokens[-1]:
            raise SyntaxError(f"{self.tokens[-1]} is out of place.")
        return [()] * self.intercept + sorted(terms.values(), key=len)

    def _take(self, *signs: str) -> str:
        return self.tokens.pop() if self.tokens[-1] in signs else ""

    def _sum(self) -> Terms:
        terms: Terms = {}
        around = self.adds
        while True:
            adds = True
            while sign := self._take("+", "-"):
                adds ^= sign == "-"
            self.adds = adds == around
            if number := self._take("0", "1"):
                self.intercept = self.adds == (number == "1")
            elif adds:
                for key, term in self._product().items():
                    terms.setdefault(key, term)
            else:
                for key, term in self._product().items():
                    _refuse_subtracted_offset(term[0])
                    terms.pop(key, None)
            if self.tokens[-1] not in ("+", "-"):
                self.adds = around
                return terms

    def _product(self) -> Terms:
        terms = self._nesting()
        while sign := self._take("*", "/"):
            other = self._nesting()
            if sign == "*":
                terms = _union(terms, other, _cross(terms, other))
            else:
                terms = _union(terms, _within(other, terms))
        return terms

    def _nesting(self) -> Terms:
        terms = self._interaction()
        while sign := self._take("%in%", "in"):
            outer = self._interaction()
            terms = _union(outer if sign == "in" else {}, _within(terms, outer))
        return terms

    def _interaction(self) -> Terms:
        terms = self._power()
        while self._take(":"):
            terms = _cross(terms, self._power())
        return terms

    def _power(self) -> Terms:
        n_left, is_dot, terms = len(self.tokens), "." in self.tokens[-2:], self._operand()
        if not self._take("**", "^"):
            return terms
        written = " ".join(self.source[-n_left : -len(self.tokens) - 1])
        power, base = self.tokens.pop(), terms
        if len(base) == 1 and not is_dot:
            raise _power_error(written.replace("( ", "(").replace(" )", ")"), power)
        if not power.isdecimal() or not int(power):
            raise SyntaxError("a power must be a whole number from 1 up.")
        for _ in range(min(int(power), len(base) + 1) - 1):  # higher powers add nothing
            terms = _cross(terms, base)
        return terms

    def _operand(self) -> Terms:
        if opening := self._take("(", "["):
            terms = self._sum()
            if not self._take(")" if opening == "(" else "]"):
                raise SyntaxError("a bracket is not closed, or an operator is missing.")
            return terms
        if self.tokens[-1] in ("0", "1"):
            raise SyntaxError(f"{self.tokens[-1]} can only be added or subtracted.")
        if not re.match(r"[\w.{]", self.tokens[-1]):
            raise SyntaxError(f"a term is missing before {self.tokens[-1] or 'the end'}.")
        names = self.dot if self._take(".") else [self.factor(self.tokens.pop())]
        return {self.bits.setdefault(name, 1 << len(self.bits)): (name,) for name in names}


def _union(*parts: Terms) -> Terms:
    terms: Terms = {}
    for part in parts:
        terms |= {key: term for key, term in part.items() if key not in terms}
    return terms


def _cross(left: Terms, right: Terms) -> Terms:
    terms: Terms = {}
    for a, first in left.items():
        for b, second in right.items():
            if a | b not in terms:
                terms[a | b] = tuple(dict.fromkeys(first + second))
        if len(terms) > max(MAX_TERMS, len(left), len(right)):
            raise DataError(
                f"The formula expands to more than {MAX_TERMS:,} terms. "
                "Cross fewer variables, or use a lower power."
            )
    return terms


def _within(inner: Terms, outer: Terms) -> Terms:
    """Each inner term, crossed with all the factors of the outer ones."""
    common: Terms = {0: ()}
    for key, term in outer.items():
        common = _cross(common, {key: term})
    return _cross(common, inner)


def _refuse_subtracted_offset(factor: str) -> None:
    if factor.startswith("offset("):
        raise DataError(
            f"A minus sign removes a term, so it cannot subtract {factor}. "
            f"Write + offset(-{factor.removeprefix('offset')})."
        )


def _power_error(base: str, power: str) -> DataError:
    base = base.strip("()") if re.fullmatch(r"\(\w+\)", base) else base
    power = power if re.fullmatch(r"[\w.]+", power) else "p"  # the start of -1 or (1 / 2)
    return DataError(
        f"{base}^{power} is not a power in a formula, where ^ and ** cross terms. "
        f"Write I({base}**{power}) or poly({base}, {power})."
    )
