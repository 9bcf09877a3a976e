"""`torch.SymInt`, `SymFloat` and `SymBool` on our own sizes, for decompositions to compute with.

PyTorch's own keep sympy expressions, which are slow, and take every size to be at least 2. These
implement the same node protocol (`c10::SymNodeImpl`), and leave each question to `Symbols`.
"""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partialmethod
from typing import Any

import torch

from mlirpipe.import_.sizes.symbols import Symbols, Unsupported, equality
from mlirpipe.sizes import Size, Symbolic, largest, smallest

SYM_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)
_LONGEST_EXACT_FACTOR = 1 << 16
"""A size times a float of so few bits is exact in float64."""


@dataclass(frozen=True)
class Formula:
    """A float or a bool that Python computes from sizes."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"{self.function.__name__}{self.operands}"


def formula(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """A `Formula`, or its value if none of the operands varies."""
    varies = any(isinstance(operand, Formula | Symbolic) for operand in operands)
    return Formula(function, operands) if varies else function(*operands)


def sizes_in(value: Any) -> Iterator[Symbolic]:
    if isinstance(value, Formula):
        yield from (size for operand in value.operands for size in sizes_in(operand))
    elif isinstance(value, Symbolic):
        yield value


def evaluate(value: Any, of_size: Callable[[Symbolic], Any]) -> Any:
    if isinstance(value, Formula):
        return value.function(*(evaluate(operand, of_size) for operand in value.operands))
    return of_size(value) if isinstance(value, Symbolic) else value


def to_torch(value: Any, symbols: Symbols) -> Any:
    """A `Symbolic` or a `Formula` as PyTorch's number; anything else as it is."""
    if isinstance(value, Formula) and value.function is not operator.ge:
        return torch.SymFloat(_Float(symbols, value))
    return evaluate(value, lambda size: torch.SymInt(_Int(symbols, size)))


def from_torch(number: Any) -> Any:
    """The inverse of `to_torch`."""
    if not isinstance(number, SYM_TYPES):
        return number
    node = number.node
    if isinstance(node, _Bool):
        return formula(operator.ge, (node.value, 0))
    return node.value


def surely(condition: Any) -> bool:
    """Whether `condition` is known to hold for every size. It adds no guard."""
    return condition if isinstance(condition, bool) else condition.node.guard_or_false()


def likely(condition: Any) -> bool:
    """Whether `condition` holds for the example: for choosing among ways that are always right."""
    if isinstance(condition, bool):
        return condition
    return condition.node.symbols.example(condition.node.value) >= 0


def affordable(condition: Any) -> bool:
    """Whether sizes stay within a limit beyond which an op is better left to PyTorch."""
    if isinstance(condition, bool) or condition.node.symbols.may_fix:
        return bool(condition)
    return surely(condition)


class _Node:
    _hint = None

    def __init__(self, symbols: Symbols, value: Any) -> None:
        self.symbols, self.value = symbols, value

    def is_int(self) -> bool:
        return isinstance(self, _Int)

    def is_float(self) -> bool:
        return isinstance(self, _Float)

    def is_bool(self) -> bool:
        return isinstance(self, _Bool)

    def is_nested_int(self) -> bool:
        return False

    def is_constant(self) -> bool:
        return isinstance(self.value, int)

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def has_hint(self) -> bool:
        return not any(map(self.symbols.depends_on_data, sizes_in(self.value)))

    def wrap_int(self, number: Size) -> "_Int":
        return _Int(self.symbols, number)

    def wrap_float(self, number: float | Formula) -> "_Float":
        return _Float(self.symbols, number)

    def wrap_bool(self, truth: bool) -> "_Bool":
        return _Bool(self.symbols, truth - 1)

    def clone(self) -> "_Node":
        return self

    def _graph_repr(self) -> str:
        return repr(self.value)

    def _formula(self, function: Callable[..., Any], *others: "_Node") -> "_Float":
        return self.wrap_float(formula(function, tuple(n.value for n in (self, *others))))

    str = _graph_repr


class _Bool(_Node):
    """Its value is a margin: a size that is at least 0 exactly where the condition holds."""

    def __init__(self, symbols: Symbols, margin: Size, *text: Any) -> None:
        super().__init__(symbols, margin)
        self._text = text or (margin, ">= 0")

    def __str__(self) -> str:
        return " ".join(map(str, self._text))

    def sym_not(self) -> "_Bool":
        return _Bool(self.symbols, -self.value - 1, "not (", self, ")")

    def sym_and(self, other: "_Bool") -> "_Bool":
        return _Bool(self.symbols, smallest(self.value, other.value), self, "and", other)

    def sym_or(self, other: "_Bool") -> "_Bool":
        return _Bool(self.symbols, largest(self.value, other.value), "(", self, "or", other, ")")

    def guard_bool(self, *_place: Any) -> bool:
        return self.symbols.knows(self.value) or self.symbols.holds(self.value, str(self))

    def guard_or_false(self, *_place: Any) -> bool:
        return self.symbols.knows(self.value)

    def guard_or_true(self, *_place: Any) -> bool:
        return not self.symbols.knows(-self.value - 1)

    bool_ = expect_true = guard_size_oblivious = guard_bool
    statically_known_true = guard_or_false

    # PyTorch's Python helpers put their questions about a node's `expr` to its `shape_env`.
    expr = shape_env = property(lambda self: self)

    def evaluate_sym_node(self, _node: Any, size_oblivious: bool, fallback_value: bool) -> bool:
        return self.guard_or_true() if fallback_value else self.guard_or_false()

    def _maybe_evaluate_static(self, _expr: Any) -> bool | None:
        return True if self.guard_or_false() else None if self.guard_or_true() else False


class _Int(_Node):
    def _arithmetic(self, function: Callable[..., Size], *others: "_Int") -> "_Int":
        return self.wrap_int(function(self.value, *(other.value for other in others)))

    add = partialmethod(_arithmetic, operator.add)
    sub = partialmethod(_arithmetic, operator.sub)
    mul = partialmethod(_arithmetic, operator.mul)
    neg = partialmethod(_arithmetic, operator.neg)
    pos = floor = ceil = trunc = _Node.clone

    def int_floordiv(self, divisor: "_Int") -> "_Int":
        if divisor.gt(self.wrap_int(0)).guard_bool():
            return self.wrap_int(self.value // divisor.value)
        if not divisor.lt(self.wrap_int(0)).guard_bool():
            raise ZeroDivisionError("integer division by zero")
        return self.wrap_int(-self.value // -divisor.value)

    floordiv = int_floordiv

    def mod(self, divisor: "_Int") -> "_Int":
        return self.sub(self.int_floordiv(divisor).mul(divisor))

    def pow_by_natural(self, exponent: "_Int") -> "_Int":
        return self.wrap_int(math.prod([self.value] * exponent.int_()))

    def sym_max(self, other: "_Int") -> "_Int":
        return self.wrap_int(self.symbols.larger(self.value, other.value))

    def sym_min(self, other: "_Int") -> "_Int":
        return self.neg().sym_max(other.neg()).neg()

    def abs(self) -> "_Int":
        return self.sym_max(self.neg())

    def sym_sum(self, terms: "list[_Int]") -> "_Int":
        return self.wrap_int(sum(term.value for term in terms))

    def _compare(self, sign: str, margin: Callable[..., Size], other: "_Int") -> _Bool:
        return _Bool(self.symbols, margin(self.value, other.value), self.value, sign, other.value)

    ge = partialmethod(_compare, ">=", lambda a, b: a - b)
    gt = partialmethod(_compare, ">", lambda a, b: a - b - 1)
    le = partialmethod(_compare, "<=", lambda a, b: b - a)
    lt = partialmethod(_compare, "<", lambda a, b: b - a - 1)
    eq = partialmethod(_compare, "==", equality)
    ne = partialmethod(_compare, "!=", lambda a, b: -equality(a, b) - 1)

    def sym_float(self) -> "_Float":
        return self._formula(float)

    def int_truediv(self, divisor: "_Int") -> "_Float":
        return self._formula(operator.truediv, divisor)

    def guard_int(self, *_place: Any) -> int:
        return self.value if self.is_constant() else self.symbols.fixed(self.value)

    int_ = guard_int

    def maybe_as_int(self) -> int | None:
        return self.value if self.is_constant() else None

    def is_contiguous(self, *_layout: Any) -> _Bool:
        """Traced tensors have no layout, and always claim to be contiguous."""
        return self.wrap_bool(True)

    def is_channels_last_contiguous_2d(self, *_layout: Any) -> _Bool:
        return self.wrap_bool(False)

    is_non_overlapping_and_dense = is_contiguous
    is_channels_last_contiguous_3d = is_channels_last_contiguous_2d
    is_channels_last_strides_2d = is_channels_last_strides_3d = is_channels_last_contiguous_2d


class _Float(_Node):
    """Its value is a `Formula`, or a float if no size in it varies."""

    add = partialmethod(_Node._formula, operator.add)
    sub = partialmethod(_Node._formula, operator.sub)
    mul = partialmethod(_Node._formula, operator.mul)
    neg = partialmethod(_Node._formula, operator.neg)
    truediv = float_truediv = partialmethod(_Node._formula, operator.truediv)
    pow = float_pow = partialmethod(_Node._formula, operator.pow)
    sym_sqrt = partialmethod(_Node._formula, math.sqrt)
    sym_max = partialmethod(_Node._formula, max)
    sym_min = partialmethod(_Node._formula, min)
    pos = sym_float = _Node.clone

    def guard_float(self, *_place: Any) -> float:
        return evaluate(self.value, self.symbols.fixed)

    def _compare(self, name: str, other: "_Float") -> _Bool:
        try:
            (a, b), (c, d) = _exact_ratio(self.value), _exact_ratio(other.value)
        except Unsupported:
            return self.wrap_bool(getattr(operator, name)(self.guard_float(), other.guard_float()))
        return getattr(self.wrap_int(a * d), name)(self.wrap_int(c * b))

    ge, gt = partialmethod(_compare, "ge"), partialmethod(_compare, "gt")
    le, lt = partialmethod(_compare, "le"), partialmethod(_compare, "lt")
    eq, ne = partialmethod(_compare, "eq"), partialmethod(_compare, "ne")

    def floor(self) -> _Int:
        try:
            numerator, divisor = _exact_ratio(self.value, is_rounded=True)
        except Unsupported:
            return self.wrap_int(math.floor(self.guard_float()))
        return self.wrap_int(numerator // divisor)

    def ceil(self) -> _Int:
        return self.neg().floor().neg()

    def trunc(self) -> _Int:
        below = self.floor()
        return below if below.ge(self.wrap_int(0)).guard_bool() else self.ceil()

    sym_int = trunc


def _exact_ratio(value: Any, is_rounded: bool = False) -> tuple[Size, Size]:
    """A float as a numerator and a positive divisor, if Python computes it with no rounding.

    With `is_rounded`, a last division may round: that never crosses a whole number. A division by
    a power of two never rounds.
    """
    if isinstance(value, int | Symbolic):
        return value, 1
    if isinstance(value, float) and math.isfinite(value):
        if (ratio := Fraction(value)).denominator <= _LONGEST_EXACT_FACTOR:
            return ratio.numerator, ratio.denominator
    elif isinstance(value, Formula) and value.function in (float, operator.neg):
        numerator, divisor = _exact_ratio(value.operands[0], is_rounded)
        return (numerator if value.function is float else -numerator), divisor
    elif isinstance(value, Formula) and len(value.operands) == 2:
        if value.function is operator.truediv and value.operands[1] == 1:
            return _exact_ratio(value.operands[0], is_rounded)
        (a, b), (c, d) = map(_exact_ratio, value.operands)
        if value.function is operator.mul:
            return a * c, b * d
        if value.function in (operator.add, operator.sub):
            return value.function(a * d, c * b), b * d
        is_halving = isinstance(c, int) and c.bit_count() == 1
        if value.function is operator.truediv and (is_rounded or is_halving):
            if c > 0:
                return a * d, b * c
            if c < 0:
                return -a * d, -b * c
    raise Unsupported("it rounds a float that is computed from sizes")
