"""The algebra of terms: how + - * / : ** and brackets expand, in formulaic's order."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxlogit.errors import DataError

MAX_TERMS = 50_000  # the Hessian of so many would take 20 GB

# Each term's factors in order, by the set of them as bits. The intercept has none.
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
        self.tokens, self.dot, self.factor = [*tokens, ""][::-1], dot, factor
        self.bits: dict[str, int] = {}

    def terms(self, intercept: bool) -> list[tuple[str, ...]]:
        """Main effects first, and then interactions by their order."""
        terms = self._sum({0: ()} if intercept else {})
        if self.tokens[-1]:
            raise SyntaxError(f"{self.tokens[-1]} is out of place.")
        return sorted(terms.values(), key=len)

    def _take(self, *signs: str) -> str:
        return self.tokens.pop() if self.tokens[-1] in signs else ""

    def _sum(self, terms: Terms) -> Terms:
        while True:
            adds = True
            while sign := self._take("+", "-"):
                adds ^= sign == "-"
            if self._take("0"):
                adds, operand = not adds, {0: ()}
            else:
                operand = self._product()
            for key, term in operand.items():
                if adds:
                    terms.setdefault(key, term)
                else:
                    terms.pop(key, None)
            if self.tokens[-1] not in ("+", "-"):
                return terms

    def _product(self) -> Terms:
        terms = self._interaction()
        while sign := self._take("*", "/", "%in%", "in"):
            other = self._interaction()
            if sign == "*":
                terms = _union(terms, other, _cross(terms, other))
            else:
                outer, inner = (terms, other) if sign == "/" else (other, terms)
                common: Terms = {0: ()}
                for key, term in outer.items():
                    common = _cross(common, {key: term})
                terms = _union({} if sign == "%in%" else outer, _cross(common, inner))
        return terms

    def _interaction(self) -> Terms:
        terms = self._power()
        while self._take(":"):
            terms = _cross(terms, self._power())
        return terms

    def _power(self) -> Terms:
        is_dot, terms = "." in self.tokens[-2:], self._operand()
        if not self._take("**", "^"):
            return terms
        power, base = self.tokens.pop(), terms
        if len(base) == 1 and not is_dot:
            raise power_error(":".join(*base.values()), power)
        if not power.isdecimal() or not int(power):
            raise SyntaxError("a power must be a whole number from 1 up.")
        for _ in range(min(int(power), len(base) + 1) - 1):  # higher powers add nothing
            terms = _cross(terms, base)
        return terms

    def _operand(self) -> Terms:
        if opening := self._take("(", "["):
            terms = self._sum({})
            if not self._take(")" if opening == "(" else "]"):
                raise SyntaxError("a bracket is not closed, or an operator is missing.")
            return terms
        if self._take("1"):
            return {0: ()}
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


def power_error(base: str, power: str) -> DataError:
    return DataError(
        f"{base}^{power} is not a power in a formula, where ^ and ** cross terms. "
        f"Write I({base}**{power}) or poly({base}, {power})."
    )
