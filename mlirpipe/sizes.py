"""Sizes that are known only at run time, as polynomials in the symbols `s0`, `s1` and so on.

A size is an int or a `Symbolic`, and arithmetic mixes them. Every symbol is at least 1. As with
sets, comparisons are a partial order: `a < b` holds only if it does for all values of the symbols,
so `not a < b` is weaker than `a >= b`. `==` compares normal forms.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, overload

from mlirpipe.errors import InputError

Polynomial: TypeAlias = "int | Symbolic"
Size: TypeAlias = Any
"""A `Polynomial` that mypy takes on trust, for code that knows where a size must be an int."""
_Values: TypeAlias = "Sequence[Polynomial] | Mapping[int, Polynomial]"

TYPICAL = 128
"""What a heuristic takes a symbol to be."""
TYPICAL_SIDE = 224
"""What a heuristic takes a symbol to be if it is the side of an image."""


@dataclass(frozen=True)
class Symbol:
    number: int

    def __str__(self) -> str:
        return f"s{self.number}"


@dataclass(frozen=True)
class Floor:
    """`numerator // divisor`, for a positive divisor."""

    numerator: Polynomial
    divisor: Polynomial

    def __str__(self) -> str:
        return f"(({self.numerator})//({self.divisor}))"


@dataclass(frozen=True)
class Largest:
    parts: tuple[Polynomial, ...]

    def __str__(self) -> str:
        return f"max({', '.join(map(str, self.parts))})"


Atom = Symbol | Floor | Largest
Monomial = tuple[Atom, ...]
"""A product of atoms, sorted by their text."""


class Symbolic:
    """A sum of monomials with whole coefficients, which is not a constant. Immutable."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return parse, (str(self),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbolic) and self.terms == other.terms

    def __repr__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        products = [
            "*".join([str(c)] * (c != 1 or not monomial) + list(map(str, monomial)))
            for monomial, c in sorted(self.terms.items(), key=_rank, reverse=True)
        ]
        return " + ".join(products).replace("+ -", "- ")

    def _sympy_(self) -> Any:
        """How sympy reads it, when the two meet in a flop count."""
        import sympy

        names = {
            f"s{n}": sympy.Symbol(f"s{n}", integer=True, positive=True) for n in symbols_in(self)
        }
        return sympy.sympify(str(self), {"max": sympy.Max, **names})

    def __add__(self, other: Polynomial) -> Polynomial:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        if other == 0:
            return self
        return _sum([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Polynomial) -> Polynomial:
        if not isinstance(other, int | Symbolic):
            return NotImplemented
        if isinstance(other, int):
            return Symbolic({m: c * other for m, c in self.terms.items()}) if other else 0
        pairs = ((a, b) for a in self.terms.items() for b in terms_of(other).items())
        return _sum((tuple(sorted(a + b, key=str)), c * d) for (a, c), (b, d) in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Polynomial:
        return self * -1

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + other * -1

    def __rsub__(self, other: Polynomial) -> Polynomial:
        return -self + other

    def __floordiv__(self, divisor: Polynomial) -> Polynomial:
        return _floor(self, divisor)

    def __rfloordiv__(self, numerator: int) -> Polynomial:
        return _floor(numerator, self)

    def __mod__(self, divisor: Polynomial) -> Polynomial:
        return self - self // divisor * divisor

    def __rmod__(self, numerator: int) -> Polynomial:
        return numerator - numerator // self * self

    def __ge__(self, other: Polynomial) -> bool:
        return _is_at_least(self, other)

    def __le__(self, other: Polynomial) -> bool:
        return _is_at_least(other, self)

    def __gt__(self, other: Polynomial) -> bool:
        return self >= other + 1

    def __lt__(self, other: Polynomial) -> bool:
        return self <= other - 1


def symbol(number: int) -> Symbolic:
    return Symbolic({(Symbol(number),): 1})


def is_static(*sizes: Polynomial) -> bool:
    return Symbolic not in map(type, sizes)


def terms_of(size: Polynomial) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Symbolic) else {(): size} if size else {}


def constant_term(size: Polynomial) -> int:
    return size.terms.get((), 0) if isinstance(size, Symbolic) else size


def symbols_in(*sizes: Polynomial | Iterable[object] | None) -> list[int]:
    """The numbers of the symbols in `sizes`, in the order in which they are printed."""
    return list(dict.fromkeys(map(int, re.findall(r"s(\d+)", str(sizes)))))


def largest(*sizes: Polynomial) -> Polynomial:
    if is_static(*sizes):
        return max(sizes)
    kept: list[Polynomial] = []
    for size in sizes:
        if not any(size <= other for other in kept):
            kept = [*(other for other in kept if not other <= size), size]
    return kept[0] if len(kept) == 1 else Symbolic({(Largest(tuple(sorted(kept, key=str))),): 1})


def smallest(*sizes: Polynomial) -> Polynomial:
    return min(sizes) if is_static(*sizes) else -largest(*(-size for size in sizes))


def common_factor(left: Polynomial, right: Polynomial) -> Polynomial:
    """A positive size that divides both: the greatest, if they are ints or monomials."""
    if not isinstance(left, Symbolic) and not isinstance(right, Symbolic):
        return math.gcd(left, right)
    for one, other in ((left, right), (right, left)):
        if isinstance(one, Symbolic) and one > 0 and divided(other, one)[1] == 0:
            return one
    terms = [*terms_of(left).items(), *terms_of(right).items()]
    atoms = functools.reduce(operator.and_, (Counter(monomial) for monomial, _ in terms))
    factor = _sum([(tuple(atoms.elements()), math.gcd(*(c for _, c in terms)))])
    return factor if factor > 0 else math.gcd(*(c for _, c in terms))


def is_multiple(size: Polynomial, factor: Polynomial) -> bool:
    """Whether `size` is a multiple of `factor` for all values of the symbols."""
    if type(size) is int and type(factor) is int:
        return size % factor == 0
    return divided(size, factor)[1] == 0


def magnitude(size: Polynomial) -> int:
    """A bound on `abs(size)`, to tell whether it fits a type. Any symbol needs 64 bits."""
    return sum(abs(c) << (32 if monomial else 0) for monomial, c in terms_of(size).items())


@overload
def value_of(size: Polynomial, symbols: Sequence[int] | Mapping[int, int]) -> int: ...
@overload
def value_of(size: Polynomial | None, symbols: _Values) -> Size: ...
def value_of(size: Polynomial | None, symbols: _Values) -> Polynomial | None:
    """`size` with each symbol replaced, by a number or by another size. None stays None."""
    if not isinstance(size, Symbolic):
        return size

    def of_atom(atom: Atom) -> Polynomial:
        if isinstance(atom, Symbol):
            return symbols[atom.number]
        if isinstance(atom, Floor):
            return value_of(atom.numerator, symbols) // value_of(atom.divisor, symbols)
        return largest(*(value_of(part, symbols) for part in atom.parts))

    return sum(c * math.prod(map(of_atom, monomial)) for monomial, c in size.terms.items())


def typical(size: Polynomial, symbols: int = TYPICAL) -> int:
    """`size` at a typical value of each symbol, for heuristics that choose once for all sizes."""
    return (
        size if isinstance(size, int) else value_of(size, dict.fromkeys(symbols_in(size), symbols))
    )


def evaluator(sizes: Sequence[Polynomial]) -> Callable[[Sequence[int]], list[Any]]:
    """A quick function from the symbols' values to those of `sizes`."""
    text = re.sub(r"s(\d+)", r"s[\1]", repr(list(sizes)))
    return eval(f"lambda s: {text}", {"__builtins__": {"max": max}})


_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def parse(text: str) -> Any:
    """The inverse of `str`, for a size or a list of them."""

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() as number):
                return number
            case ast.Name(name) if re.fullmatch(r"s\d+", name):
                return symbol(int(name[1:]))
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](read(left), read(right))
            case ast.Call(ast.Name("max"), parts):
                return largest(*map(read, parts))
            case ast.List(items):
                return list(map(read, items))
        raise SyntaxError

    try:
        return read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ArithmeticError, TypeError, ValueError, IndexError):
        raise InputError(f"'{text}' is not a size, such as '2*s0 + 1'") from None


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    total: dict[Monomial, int] = {}
    for monomial, c in terms:
        total[monomial] = total.get(monomial, 0) + c
    total = {monomial: c for monomial, c in total.items() if c}
    return Symbolic(total) if any(total) else total.get((), 0)


def _rank(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    return len(term[0]), list(map(str, term[0]))


@functools.lru_cache(maxsize=1 << 14)
def divided(size: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """A quotient and a remainder, by long division of polynomials. For ints, it is `divmod`."""
    if not isinstance(size, Symbolic) and not isinstance(divisor, Symbolic):
        return divmod(size, divisor)
    leading, factor = max(terms_of(divisor).items(), key=_rank)
    quotient: Polynomial = 0
    remainder: Polynomial = 0
    while size != 0:
        monomial, c = term = max(terms_of(size).items(), key=_rank)
        if Counter(leading) <= Counter(monomial) and (c % factor == 0 or not monomial):
            part = _sum([(tuple((Counter(monomial) - Counter(leading)).elements()), c // factor)])
            quotient, size = quotient + part, size - part * divisor
            if monomial:
                continue
            term = (), constant_term(size)
        remainder, size = remainder + _sum([term]), size - _sum([term])
    return quotient, remainder


@functools.lru_cache(maxsize=1 << 14)
def _floor(size: Polynomial, divisor: Polynomial) -> Polynomial:
    quotient, rest = divided(size, divisor)
    if rest == 0 or 0 <= rest < divisor:
        return quotient
    if -divisor <= rest < 0:
        return quotient - 1
    if (factor := common_factor(rest, divisor)) != 1:
        return quotient + divided(rest, factor)[0] // divided(divisor, factor)[0]
    for monomial, c in terms_of(rest).items():
        if c == 1 and len(monomial) == 1 and isinstance(inner := monomial[0], Floor):
            others = rest - Symbolic({monomial: 1})
            return quotient + (inner.numerator + others * inner.divisor) // (
                inner.divisor * divisor
            )
    # Often only a guard keeps the divisor positive. Spelt so, it is positive wherever it is read.
    return quotient + Symbolic({(Floor(rest, largest(1, divisor)),): 1})


@functools.lru_cache(maxsize=1 << 14)
def _is_at_least(size: Polynomial, other: Polynomial) -> bool:
    return _is_never_negative(size - other)


@functools.lru_cache(maxsize=1 << 14)
def _is_never_negative(size: Polynomial) -> bool:
    """Whether `size >= 0` can be proved for all values of the symbols."""
    if isinstance(size, int):
        return size >= 0
    for monomial in size.terms:
        for atom in monomial:
            if isinstance(atom, Symbol):
                continue
            if any(other.count(atom) > 1 for other in size.terms):
                return False
            weight = sum(
                _sum([((*m[: m.index(atom)], *m[m.index(atom) + 1 :]), d)])
                for m, d in size.terms.items()
                if atom in m
            )
            return _holds_for_bounds(atom, weight, size - weight * Symbolic({(atom,): 1}))
    shifted = value_of(size, {number: symbol(number) + 1 for number in symbols_in(size)})
    return all(c >= 0 for c in terms_of(shifted).values())


def _holds_for_bounds(atom: Floor | Largest, weight: Polynomial, rest: Polynomial) -> bool:
    """Whether `weight * atom + rest` is never negative, judging by the bounds of `atom`."""
    grows = weight >= 0
    if not grows and not weight <= 0:
        return False
    if isinstance(atom, Largest):
        return (any if grows else all)(weight * part + rest >= 0 for part in atom.parts)
    least = atom.numerator - atom.divisor + 1
    # The whole is an integer, so it is enough that it is above -1.
    scaled = weight * (least if grows else atom.numerator) + rest * atom.divisor
    return scaled + atom.divisor > 0 or (grows and atom.numerator >= 0 and rest >= 0)
