"""Integer index arithmetic that simplifies itself from the ranges of its variables.

Every number here is a `Size`. A comparison of sizes is true only where it can be proved, so each
test below asks for what makes a simplification safe.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mlirpipe.index_ir.caching import cached_property
from mlirpipe.sizes import (
    Size,
    Symbolic,
    common_factor,
    divided,
    is_multiple,
    is_static,
    largest,
    magnitude,
    smallest,
    typical,
)

if TYPE_CHECKING:
    from mlirpipe.index_ir.expr import Expr

LOWEST, HIGHEST = -(2**63), 2**63 - 1
_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop variable that runs from 0 to `extent - 1`."""

    extent: Size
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
    divisor: Size


@dataclass(frozen=True)
class Remainder:
    """`operand % divisor`, never negative."""

    operand: Index
    divisor: Size


@dataclass(frozen=True)
class Clamp:
    operand: Index
    low: Size
    high: Size


@dataclass(frozen=True)
class Datum:
    """An i64 that is known only at run time, such as a token id."""

    value: Expr


Atom = Axis | Quotient | Remainder | Clamp | Datum


class Index:
    """`offset + sum(coefficient * atom)`. Immutable."""

    def __init__(self, terms: dict[Atom, Size], offset: Size) -> None:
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
    def bounds(self) -> tuple[Size, Size]:
        """The least and greatest value that it can take, or a wider range."""
        low = high = self.offset
        for atom, coefficient in self.terms.items():
            least, most = (coefficient * end for end in _atom_bounds(atom))
            if coefficient >= 0:
                low, high = low + least, high + most
            else:
                ends = (
                    (most, least)
                    if coefficient <= 0
                    else (smallest(least, most), largest(least, most))
                )
                low, high = low + ends[0], high + ends[1]
        return low, high

    @property
    def magnitude(self) -> int:
        """A bound on its absolute value."""
        return max(map(magnitude, self.bounds))

    @cached_property
    def sizes(self) -> frozenset[Symbolic]:
        """The run-time sizes in it, apart from those behind a datum."""
        found = [self.offset, *self.terms.values()]
        for atom in self.terms:
            match atom:
                case Axis(extent):
                    found.append(extent)
                case Quotient(operand, divisor) | Remainder(operand, divisor):
                    found += [divisor, *operand.sizes]
                case Clamp(operand, low, high):
                    found += [low, high, *operand.sizes]
        return frozenset(size for size in found if isinstance(size, Symbolic))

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

    def stride(self, axis: Axis) -> Size | None:
        """What one step along `axis` adds, or None when that varies."""
        if any(atom is not axis and axis in atom_axes(atom) for atom in self.terms):
            return None
        return self.terms.get(axis, 0)

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.offset + other) if other else self
        return weighted_sum([(self, 1), (other, 1)])

    def __sub__(self, other: Index | Size) -> Index:
        return self + other * -1

    def __mul__(self, factor: Size) -> Index:
        return self if factor == 1 else weighted_sum([(self, factor)])

    def __floordiv__(self, divisor: Size) -> Index:
        whole, rest = self._split(divisor)
        if (known := rest._known_quotient(divisor)) is not None:
            return whole + known
        if factored := rest._factor(divisor):
            factor, upper, _ = factored
            return whole + upper // (divisor // factor)
        match rest.as_atom:
            case Quotient(operand, inner):
                return whole + operand // (inner * divisor)
            case Remainder(operand, inner) if is_multiple(inner, divisor):
                return whole + operand // divisor % (inner // divisor)
        return whole + _single(Quotient(rest, divisor))

    def __mod__(self, divisor: Size) -> Index:
        _, rest = self._split(divisor)
        if (known := rest._known_quotient(divisor)) is not None:
            return rest - known * divisor
        if factored := rest._factor(divisor):
            factor, upper, lower = factored
            return upper % (divisor // factor) * factor + lower
        match rest.as_atom:
            case Remainder(operand, inner) if is_multiple(inner, divisor):
                return operand % divisor
        return _single(Remainder(rest, divisor))

    def _known_quotient(self, divisor: Size) -> Size | None:
        """`self // divisor`, if that is the same at every point."""
        low, high = self.bounds
        if not self.terms:
            return low // divisor
        guess = typical(low) // max(1, typical(divisor))
        return guess if guess * divisor <= low and high < (guess + 1) * divisor else None

    def clamp(self, low: Size, high: Size) -> Index:
        least, most = self.bounds
        if low <= least and most <= high:
            return self
        if most <= low or low == high:
            return constant(low)
        if least >= high:
            return constant(high)
        if not self.terms:
            raised = least if low == LOWEST else largest(least, low)
            return constant(raised if high == HIGHEST else smallest(raised, high))
        low, high = least if low <= least <= high else low, most if low <= most <= high else high
        atom = self.as_atom
        is_tighter = isinstance(atom, Clamp) and least <= low and high <= most
        return _single(Clamp(atom.operand if is_tighter else self, low, high))  # type: ignore[union-attr]

    def at_least(self, low: Size) -> Index:
        most = self.bounds[1]
        return self.clamp(low, max(low, most) if is_static(low, most) else HIGHEST)

    def at_most(self, high: Size) -> Index:
        least = self.bounds[0]
        if is_static(least, high) or least <= high:
            return self.clamp(smallest(least, high), high)
        return self if self.bounds[1] <= high else self.clamp(LOWEST, high)

    def _split(self, divisor: Size) -> tuple[Index, Index]:
        """(whole, rest) such that self == whole * divisor + rest."""
        whole = {a: c // divisor for a, c in self.terms.items() if is_multiple(c, divisor)}
        rest = {atom: c for atom, c in self.terms.items() if atom not in whole}
        quotient, remainder = divided(self.offset, divisor)
        return Index(whole, quotient), Index(rest, remainder)

    def _factor(self, divisor: Size) -> tuple[Size, Index, Index] | None:
        """(f, upper, lower) such that self == f * upper + lower, f | divisor and 0 <= lower < f."""
        factors = dict.fromkeys(common_factor(c, divisor) for c in self.terms.values())
        for factor in sorted(factors, key=typical, reverse=True):
            upper, lower = self._split(factor)
            if factor != 1 and lower.bounds[0] >= 0 and lower.bounds[1] < factor:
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


def constant(value: Size) -> Index:
    return Index({}, value)


def datum(value: Expr) -> Index:
    return _single(Datum(value))


def _single(atom: Atom) -> Index:
    return Index({atom: 1}, 0)


def atom_axes(atom: Atom) -> frozenset[Axis]:
    if isinstance(atom, Axis):
        return frozenset([atom])
    return atom.value.axes if isinstance(atom, Datum) else atom.operand.axes


def _atom_bounds(atom: Atom) -> tuple[Size, Size]:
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


def weighted_sum(parts: Iterable[tuple[Index, Size]], offset: Size = 0) -> Index:
    terms: dict[Atom, Size] = {}
    for index, weight in parts:
        offset += index.offset * weight
        for atom, coefficient in index.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient * weight
    return Index({atom: c for atom, c in terms.items() if c}, offset)


def minimum(left: Index, right: Index) -> Index:
    if not left.terms or not right.terms:
        return right.at_most(left.offset) if right.terms else left.at_most(right.offset)
    least, most = (smallest(*ends) for ends in zip(left.bounds, right.bounds, strict=True))
    return (left - (left - right).clamp(0, HIGHEST)).clamp(least, most)


def tile_size(left: Index, most: Size) -> Index:
    """`left.at_most(most)`, which keeps a static limit even if a run-time size never reaches it."""
    size = left.at_most(most)
    if is_static(most) and not is_static(size.bounds[1]):
        return _single(Clamp(size, size.bounds[0], most))
    return size


def differ_by_numbers(indices: Sequence[Index]) -> bool:
    """Whether `indices` differ only by constants, and so can be sorted."""
    gaps = [index - indices[0] for index in indices]
    return not any(gap.terms or gap.sizes for gap in gaps)


def extent(axes: Iterable[Axis]) -> Size:
    """The number of points in the space of `axes`."""
    return math.prod(axis.extent for axis in axes)


def row_major_strides(shape: Sequence[Size]) -> list[Size]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def linearize(indices: Sequence[Index], shape: Sequence[Size]) -> Index:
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


def delinearize(position: Index, shape: Sequence[Size]) -> tuple[Index, ...]:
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


def point_at(axes: Sequence[Axis], position: Index) -> dict[Axis, Index]:
    """The index along each of `axes` at a row-major `position`."""
    return dict(zip(axes, delinearize(position, [axis.extent for axis in axes]), strict=True))
