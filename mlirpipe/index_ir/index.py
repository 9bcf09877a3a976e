"""Integer index arithmetic that simplifies itself from the ranges of its variables."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mlirpipe.index_ir.caching import cached_property

if TYPE_CHECKING:
    from mlirpipe.index_ir.expr import Expr

LOWEST, HIGHEST = -(2**63), 2**63 - 1
_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop variable that runs from 0 to `extent - 1`."""

    extent: int
    serial: int = field(default_factory=lambda: next(_serials))

    @cached_property
    def index(self) -> Index:
        return constant(0) if self.extent == 1 else _single(self)

    def __repr__(self) -> str:
        return f"i{self.serial}<{self.extent}>"


@dataclass(frozen=True)
class Quotient:
    """`operand // divisor`, rounded down."""

    operand: Index
    divisor: int


@dataclass(frozen=True)
class Remainder:
    """`operand % divisor`, never negative."""

    operand: Index
    divisor: int


@dataclass(frozen=True)
class Clamp:
    operand: Index
    low: int
    high: int


@dataclass(frozen=True)
class Datum:
    """An i64 that is known only at run time, such as a token id."""

    value: Expr


Atom = Axis | Quotient | Remainder | Clamp | Datum


class Index:
    """`offset + sum(coefficient * atom)`. Immutable."""

    def __init__(self, terms: dict[Atom, int], offset: int) -> None:
        self.terms, self.offset = terms, offset

    @cached_property
    def _hash(self) -> int:
        return hash((frozenset(self.terms.items()), self.offset))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms
        )

    def __repr__(self) -> str:
        return " + ".join([*(f"{c}*{atom}" for atom, c in self.terms.items()), str(self.offset)])

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and greatest value that it can take, or a wider range."""
        low = high = self.offset
        for atom, coefficient in self.terms.items():
            ends = [coefficient * end for end in _atom_bounds(atom)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*map(atom_axes, self.terms))

    @cached_property
    def data(self) -> tuple[Expr, ...]:
        """The run-time values that it depends on."""
        return tuple(atom.value for atom in self.atoms() if isinstance(atom, Datum))

    @property
    def is_linear(self) -> bool:
        return all(isinstance(atom, Axis) for atom in self.terms)

    @property
    def as_axis(self) -> Axis | None:
        atom = self.as_atom
        return atom if isinstance(atom, Axis) else None

    @property
    def as_atom(self) -> Atom | None:
        if self.offset or len(self.terms) != 1:
            return None
        ((atom, coefficient),) = self.terms.items()
        return atom if coefficient == 1 else None

    def atoms(self) -> Iterable[Atom]:
        """Every atom, nested ones included."""
        for atom in self.terms:
            yield atom
            if isinstance(atom, Quotient | Remainder | Clamp):
                yield from atom.operand.atoms()

    def stride(self, axis: Axis) -> int | None:
        """What one step along `axis` adds, or None when that varies."""
        if any(atom is not axis and axis in atom_axes(atom) for atom in self.terms):
            return None
        return self.terms.get(axis, 0)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other) if other else self
        return weighted_sum([(self, 1), (other, 1)])

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return self if factor == 1 else weighted_sum([(self, factor)])

    def __floordiv__(self, divisor: int) -> Index:
        whole, rest = self._split(divisor)
        low, high = rest.bounds
        if low // divisor == high // divisor:
            return whole + low // divisor
        if factored := rest._factor(divisor):
            factor, upper, _ = factored
            return whole + upper // (divisor // factor)
        match rest.as_atom:
            case Quotient(operand, inner):
                return whole + operand // (inner * divisor)
            case Remainder(operand, inner) if inner % divisor == 0:
                return whole + operand // divisor % (inner // divisor)
        return whole + _single(Quotient(rest, divisor))

    def __mod__(self, divisor: int) -> Index:
        _, rest = self._split(divisor)
        low, high = rest.bounds
        if low // divisor == high // divisor:
            return rest - low // divisor * divisor
        if factored := rest._factor(divisor):
            factor, upper, lower = factored
            return upper % (divisor // factor) * factor + lower
        match rest.as_atom:
            case Remainder(operand, inner) if inner % divisor == 0:
                return operand % divisor
        return _single(Remainder(rest, divisor))

    def clamp(self, low: int, high: int) -> Index:
        least, most = self.bounds
        if low <= least and most <= high:
            return self
        if most <= low or low == high:
            return constant(low)
        if least >= high:
            return constant(high)
        atom = self.as_atom
        operand = atom.operand if isinstance(atom, Clamp) else self
        return _single(Clamp(operand, max(low, least), min(high, most)))

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """(whole, rest) such that self == whole * divisor + rest."""
        whole = {atom: c // divisor for atom, c in self.terms.items() if c % divisor == 0}
        rest = {atom: c for atom, c in self.terms.items() if c % divisor}
        return Index(whole, self.offset // divisor), Index(rest, self.offset % divisor)

    def _factor(self, divisor: int) -> tuple[int, Index, Index] | None:
        """(f, upper, lower) such that self == f * upper + lower, f | divisor and 0 <= lower < f."""
        for factor in sorted({math.gcd(c, divisor) for c in self.terms.values()} - {1})[::-1]:
            upper, lower = self._split(factor)
            if lower.bounds[0] >= 0 and lower.bounds[1] < factor:
                return factor, upper, lower
        return None

    def substitute(
        self, values: Mapping[Axis, Index], rewrite_datum: Callable[[Expr], Index] | None = None
    ) -> Index:
        if self.axes.isdisjoint(values) and not self.data:
            return self

        def replace(atom: Atom) -> Index:
            if isinstance(atom, Axis):
                return values.get(atom, atom.index)
            if isinstance(atom, Datum):
                return rewrite_datum(atom.value) if rewrite_datum else _single(atom)
            operand = atom.operand.substitute(values, rewrite_datum)
            if isinstance(atom, Clamp):
                return operand.clamp(atom.low, atom.high)
            return operand // atom.divisor if isinstance(atom, Quotient) else operand % atom.divisor

        parts = [(replace(atom), c) for atom, c in self.terms.items()]
        return _rejoined(weighted_sum(parts, self.offset))

    def evaluate(self, leaf: Callable[[Axis | Datum], Any]) -> Any:
        """Its value, where `leaf` gives an integer array for each axis and datum."""
        total = self.offset
        for atom, coefficient in self.terms.items():
            match atom:
                case Quotient(operand, divisor):
                    value = operand.evaluate(leaf) // divisor
                case Remainder(operand, divisor):
                    value = operand.evaluate(leaf) % divisor
                case Clamp(operand, low, high):
                    value = operand.evaluate(leaf).clip(low, high)
                case _:
                    value = leaf(atom)
            total = total + coefficient * value
        return total


def constant(value: int) -> Index:
    return Index({}, value)


def datum(value: Expr) -> Index:
    return _single(Datum(value))


def _single(atom: Atom) -> Index:
    return Index({atom: 1}, 0)


def atom_axes(atom: Atom) -> frozenset[Axis]:
    if isinstance(atom, Axis):
        return frozenset([atom])
    return atom.value.axes if isinstance(atom, Datum) else atom.operand.axes


def _atom_bounds(atom: Atom) -> tuple[int, int]:
    match atom:
        case Axis(extent):
            return 0, extent - 1
        case Quotient(operand, divisor):
            return operand.bounds[0] // divisor, operand.bounds[1] // divisor
        case Remainder(_, divisor):
            return 0, divisor - 1
        case Clamp(_, low, high):
            return low, high
    return LOWEST, HIGHEST


def weighted_sum(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
    terms: dict[Atom, int] = {}
    for index, weight in parts:
        offset += index.offset * weight
        for atom, coefficient in index.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient * weight
    return Index({atom: c for atom, c in terms.items() if c}, offset)


def minimum(left: Index, right: Index) -> Index:
    least, most = (min(ends) for ends in zip(left.bounds, right.bounds, strict=True))
    if not left.terms or not right.terms:
        return (left if left.terms else right if right.terms else constant(most)).clamp(least, most)
    return (left - (left - right).clamp(0, HIGHEST)).clamp(least, most)


def extent(axes: Iterable[Axis]) -> int:
    """The number of points in the space of `axes`."""
    return math.prod(axis.extent for axis in axes)


def row_major_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def linearize(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major position of `indices`. Undoes `delinearize`, so reshapes cancel."""
    return _rejoined(weighted_sum(zip(indices, row_major_strides(shape), strict=True)))


def _rejoined(total: Index) -> Index:
    """`total` with each `x // d * d + x % d` replaced by `x`."""
    for atom, weight in total.terms.items():
        if not isinstance(atom, Remainder):
            continue
        upper = atom.operand // atom.divisor * atom.divisor
        if all(total.terms.get(part) == c * weight for part, c in upper.terms.items()):
            return _rejoined(total + (atom.operand - upper - _single(atom)) * weight)
    return total


def delinearize(position: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The indices at a row-major `position`, which lies inside `shape`."""
    indices = []
    outermost = True
    for extent, stride in zip(shape, row_major_strides(shape), strict=True):
        if extent == 1:
            indices.append(constant(0))
            continue
        indices.append(position // stride if outermost else position // stride % extent)
        outermost = False
    return tuple(indices)
