"""Translates the sympy expressions of a trace into our sizes, and finds where each comes from."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from mlirpipe.import_.sizes.sym_numbers import SYM_TYPES, from_torch, sizes_in, to_torch
from mlirpipe.import_.sizes.symbols import DEPENDS_ON_DATA, Symbols, Unsupported
from mlirpipe.runtime.program.program import Source
from mlirpipe.sizes import TYPICAL, Size, Symbol, Symbolic, symbols_in, terms_of


def _chain(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": _chain(operator.add),
    "Mul": _chain(operator.mul),
    "Max": _chain(torch.sym_max),
    "Min": _chain(torch.sym_min),
    "And": _chain(operator.and_),
    "Or": _chain(operator.or_),
    "Not": torch.sym_not,
    "Abs": abs,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["Pow", "PowByNatural", "FloatPow"], operator.pow),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], operator.truediv),
    "ToFloat": torch.sym_float,
    "OpaqueUnaryFn_sqrt": torch._sym_sqrt,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "TruncToInt": math.trunc,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
}
"""By the name of sympy's class."""

_NO_BOUND = 1 << 62


class TracedSizes:
    """The sizes of one trace, with those of its branches and loop bodies."""

    def __init__(self, is_fixed: bool = False) -> None:
        self.symbols, self.is_fixed = Symbols(), is_fixed
        """With `is_fixed`, the inputs' sizes are those of the examples."""
        self._numbers: dict[sympy.Basic, Any] = {}
        self._environment: Any = None

    def name_inputs(self, values: Sequence[Any], examples: Sequence[Any]) -> None:
        """Give the symbols of the traced inputs `values` numbers, in the order that they appear."""
        pairs = list(zip(values, examples or [None] * len(values), strict=True))
        sizes = [
            (size, None if example is None else example.shape[dim], True)
            for value, example in pairs
            if isinstance(value, torch.Tensor) and not value.is_nested
            for dim, size in enumerate(value.shape)
        ]
        sizes += [(value, example, False) for value, example in pairs]
        traced = [item for item in sizes if isinstance(item[0], torch.SymInt)]
        for size, example, is_dim in sorted(traced, key=lambda s: not s[0].node.expr.is_Symbol):
            self._environment = size.node.shape_env
            self._name_input(size.node.expr, size.node.hint if example is None else example, is_dim)

    def _name_input(self, expr: sympy.Expr, size: int | None, is_dim: bool) -> None:
        if (
            len(unknown := expr.free_symbols - self._numbers.keys()) != 1
            or len(expr.free_symbols) > 1
        ):
            return
        (name,) = unknown
        if not (scale := expr.diff(name)).is_Integer:
            return
        value = TYPICAL if size is None else int((size - expr.subs(name, 0)) // scale)
        is_backed = name in self._environment.backed_var_to_val
        is_positive = (is_dim and is_backed) or self._environment.var_to_range[name].lower >= 1
        number: Size = value
        if value < 0:
            number = -self.symbols.new(-value)
        elif value > 0 and is_positive:
            number = value if self.is_fixed else self.symbols.new(value)
        elif not self.is_fixed:
            number = self.symbols.new(value + 1) - 1
        self._numbers[name] = to_torch(number, self.symbols)

    def copy_guards(self, least: int) -> None:
        """Require what the trace has assumed, but for lower bounds under `least`."""
        if self._environment is None or self.is_fixed:
            return
        for name, number in list(self._numbers.items()):
            bounds = self._environment.var_to_range[name]
            if bounds.lower >= least:
                bool(number >= int(bounds.lower))
            if bounds.upper < _NO_BOUND:
                bool(number <= int(bounds.upper))
        replacements = self._environment.replacements
        named = self._numbers.keys() | replacements.keys()
        conditions = [self._environment.replace(guard.expr) for guard in self._environment.guards]
        # With the plain ones known, most that offer alternatives need no guard.
        for condition in sorted(conditions, key=lambda c: isinstance(c, sympy.Or)):
            if condition.free_symbols & named:
                self._require(condition)
        self._numbers = {name: n for name, n in self._numbers.items() if name.is_Symbol}

    def number(self, value: Any) -> Any:
        """A traced number as a `Size` or a `Formula`. Raises `Unsupported`."""
        if not isinstance(value, SYM_TYPES):
            return value
        self._environment = value.node.shape_env
        return from_torch(self._translate(value.node.expr))

    def size(self, value: Any) -> Size:
        """As `number`, and what cannot be computed gets a symbol that an op's result will give."""
        try:
            return self.number(value)
        except Unsupported:
            expr = value.node.expr
            unknown = expr.free_symbols - self._numbers.keys()
            name = unknown.pop() if len(unknown) == 1 and expr.is_polynomial() else expr
            if name is not expr and self._environment.bound_sympy(name).lower < 0:
                raise
            fresh = self.symbols.new(TYPICAL + 1, from_data=True) - 1
            self._numbers[name] = to_torch(fresh, self.symbols)
            return self.number(value)

    def is_size(self, value: Any) -> bool:
        """Whether a traced number is an int that is never negative."""
        if not isinstance(value, torch.SymInt):
            return False
        return bool(value.node.shape_env.bound_sympy(value.node.expr).lower >= 0)

    def stride(self, value: Any) -> Size:
        """Strides only say how to lay tensors out, so the example's may stand in."""
        try:
            return self.number(value)
        except Unsupported:
            return value.node.hint or TYPICAL

    def _require(self, condition: sympy.Basic) -> None:
        # Other symbols are strides, or belong to tensors that the graph does not take.
        hints = self._environment.backed_var_to_val
        others = condition.free_symbols - self._numbers.keys()
        if not others <= hints.keys():
            return
        condition = condition.xreplace({name: hints[name] for name in others})
        try:
            bool(self._translate(condition))
        except Unsupported:
            for name in condition.free_symbols:
                size = from_torch(self._numbers[name])
                self.symbols.are_equal(size, self.symbols.example(size))

    def _translate(self, expr: sympy.Basic) -> Any:
        if expr not in self._numbers:
            if expr.is_Integer or expr.is_Float:
                return int(expr) if expr.is_Integer else float(expr)
            if isinstance(expr, sympy.logic.boolalg.BooleanAtom):
                return bool(expr)
            if (operation := _OPERATIONS.get(type(expr).__name__)) is None:
                raise Unsupported(DEPENDS_ON_DATA)
            self._numbers[expr] = operation(*map(self._translate, expr.args))
        return self._numbers[expr]


def numbers_in(*values: Any) -> set[int]:
    """The symbols of these sizes and formulas."""
    return set(symbols_in(*(size for value in values for size in sizes_in(value))))


def sources_of(sizes: Sequence[tuple[int | None, Size]], register: int, bound: set[int]) -> Any:
    """A source for each symbol that one of `sizes`, given by dim, tells. `bound` gains those."""
    found = []
    for dim, size in sizes:
        terms = dict(terms_of(size)) if isinstance(size, Symbolic) else {}
        offset = terms.pop((), 0)
        match list(terms.items()):
            case [((Symbol(number),), scale)] if number not in bound:
                bound.add(number)
                found.append(Source(number, register, dim, scale, offset))
    return found
