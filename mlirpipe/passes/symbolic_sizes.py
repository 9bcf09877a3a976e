"""The value of an index or the size of a dimension, in IR at any stage.

Sizes are traced back to function arguments. Where those are marked with symbols, a size is one of
the runtime's. Otherwise it is a sympy expression, in which `arg0_dim1` is dimension 1 of argument
0. sympy is slow to import, so nothing here touches it before then.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch_mlir import ir

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import symbols
from mlirpipe.runtime.sizes import Symbolic, largest, smallest, symbol, value_of

Size = Any
"""An int, a `Symbolic` or a sympy expression."""

_SAME_VALUE = {"arith.index_cast", "arith.index_castui", "arith.extsi", "arith.trunci"}
_SAME_SHAPE = {"tensor.cast", "memref.cast", "bufferization.to_tensor", "bufferization.to_buffer"}
_ALLOCATIONS = {"tensor.empty", "tensor.generate", "memref.alloc", "memref.alloca"}
_INSERTS = {
    "tensor.insert",
    "tensor.insert_slice",
    "tensor.scatter",
    "bufferization.materialize_in_destination",
}
_LOOPS = {"scf.for", "affine.for", "scf.forall"}


def sympy() -> Any:
    import sympy

    return sympy


def is_plain(*sizes: Size) -> bool:
    """Whether none is of sympy."""
    return all(isinstance(size, int | Symbolic) for size in sizes)


def minimum(*sizes: Size) -> Size:
    return smallest(*sizes) if is_plain(*sizes) else sympy().Min(*sizes)


def maximum(*sizes: Size) -> Size:
    return largest(*sizes) if is_plain(*sizes) else sympy().Max(*sizes)


def ceil_div(size: Size, step: Size) -> Size:
    if is_plain(size, step):
        return -(-size // step)
    return size if step == 1 else sympy().ceiling(sympy().sympify(size) / step)


def simplest(size: Size) -> Size:
    return int(size) if getattr(size, "is_Integer", False) else size


_ARITHMETIC: dict[str, Callable[[Size, Size], Size]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": operator.floordiv,
    "arith.divui": operator.floordiv,
    "arith.floordivsi": operator.floordiv,
    "arith.ceildivsi": ceil_div,
    "arith.ceildivui": ceil_div,
    "arith.minsi": minimum,
    "arith.minui": minimum,
    "arith.maxsi": maximum,
    "arith.maxui": maximum,
}
# By `arith.cmpi` predicate. The unsigned ones are left out.
_COMPARISONS = ("Eq", "Ne", "Lt", "Le", "Gt", "Ge")
_AFFINE: dict[type, Callable[[Size, Size], Size]] = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: ceil_div,
}


class Sizes:
    """The sizes within one function."""

    def __init__(self) -> None:
        self._known: dict[tuple[ir.Value, int | None], Size] = {}
        self.arguments: dict[Size, tuple[int, int | None]] = {}
        """For each symbol that stands for an argument: its number, and which dimension if any."""

    def shape(self, value: ir.Value) -> list[Size]:
        kind = value.type
        if isinstance(kind, ir.UnrankedTensorType | ir.UnrankedMemRefType):
            return [self._symbol(value, 0)]
        if not isinstance(kind, ir.ShapedType):
            return []
        return [size if size >= 0 else self.of(value, dim) for dim, size in enumerate(kind.shape)]

    def elements(self, value: ir.Value) -> Size:
        return functools.reduce(operator.mul, self.shape(value), 1)

    def of(self, value: ir.Value, dim: int | None = None) -> Size:
        """The size of `value` along `dim`, or the integer that it holds if there is no `dim`."""
        # Followed in a loop: a model's chain of results and inits is deeper than Python's stack.
        while dim is not None and (value, dim) not in self._known:
            if getattr(value.type, "has_rank", False) and value.type.shape[dim] >= 0:
                return value.type.shape[dim]
            if (source := _shaped_like(value)) is None:
                break
            value = source
        if (value, dim) not in self._known:
            size = self._derive(value, dim) if isinstance(value, ir.OpResult) else None
            self._known[value, dim] = self._symbol(value, dim) if size is None else simplest(size)
        return self._known[value, dim]

    def variable(self, value: ir.Value) -> "Size | None":
        """The symbol for `value`, if any size has depended on it."""
        return self._known.get((value, None))

    def mixed(self, static: Sequence[int], dynamic: Sequence[ir.Value]) -> list[Size]:
        values = iter(dynamic)
        is_dynamic = ir.ShapedType.is_dynamic_size
        return [self.of(next(values)) if is_dynamic(size) else size for size in static]

    def apply(self, affine_map: ir.AffineMap, operands: Sequence[ir.Value]) -> list[Size]:
        inputs = [self.of(operand) for operand in operands]
        return [_evaluate(result, inputs, affine_map.n_dims) for result in affine_map.results]

    def passed(self, call: ir.Operation, callee: ir.Operation) -> list[Size]:
        """The values of the callee's symbols."""
        first = len(call.operands) - len(symbols.size_arguments(callee))
        return [self.of(value) for value in list(call.operands)[first:]]

    def _symbol(self, value: ir.Value, dim: int | None) -> Size:
        owner = value.owner.owner.operation if isinstance(value, ir.BlockArgument) else None
        argument = owner is not None and owner.name == "func.func"
        marks = symbols.argument_attributes(owner)[value.arg_number] if argument else {}
        if attrs.SIZE in marks:
            return symbol(symbols.size_arguments(owner).index(value))
        if attrs.SHAPE in marks and dim is not None:
            return symbols.marked_shape(value.type, marks)[dim]
        name = f"arg{value.arg_number}" if argument else f"size{len(self._known)}"
        name += f"_dim{dim}" if argument and dim is not None else ""
        unknown = sympy().Symbol(name, integer=True, nonnegative=True)
        if argument:
            self.arguments[unknown] = (value.arg_number, dim)
        return unknown

    def _derive(self, value: ir.OpResult, dim: int | None) -> "Size | None":
        op = value.owner.operation
        try:
            if op.name == "func.call" and dim is not None:
                return self._returned(op, value, dim)
            return self._integer(op) if dim is None else self._dimension(op, dim)
        except (ZeroDivisionError, RecursionError):
            return None

    def _returned(self, call: ir.Operation, value: ir.OpResult, dim: int) -> "Size | None":
        module = symbols.enclosing_function(call).parent
        callee = ir.SymbolTable(module)[call.attributes["callee"].value].operation
        marks = symbols.result_attributes(callee)[value.result_number]
        if attrs.SHAPE not in marks:
            return None
        return value_of(symbols.marked_shape(value.type, marks)[dim], self.passed(call, callee))

    def _integer(self, op: ir.Operation) -> "Size | None":
        if op.name in ("arith.constant", "index.constant"):
            return int(op.attributes["value"].value)
        if op.name in _SAME_VALUE:
            return self.of(op.operands[0])
        if op.name in _ARITHMETIC:
            return _ARITHMETIC[op.name](*map(self.of, op.operands))
        if op.name == "arith.select":
            holds = self._decide(op.operands[0])
            return None if holds is None else self.of(op.operands[1 if holds else 2])
        if op.name in ("tensor.dim", "memref.dim"):
            source, dim = op.operands[0], self.of(op.operands[1])
            valid = isinstance(dim, int) and source.type.has_rank and 0 <= dim < source.type.rank
            return self.of(source, dim) if valid else None
        if op.name in ("affine.apply", "affine.min", "affine.max"):
            results = self.apply(op.attributes["map"].value, op.operands)
            return (maximum if op.name == "affine.max" else minimum)(*results)
        return None

    def _decide(self, condition: ir.Value) -> bool | None:
        """Torch-MLIR asks of each size whether it is negative, which we know that it is not."""
        op = _definition(condition, "arith.cmpi")
        if op is None or op.attributes["predicate"].value >= len(_COMPARISONS):
            return None
        compare = getattr(sympy(), _COMPARISONS[op.attributes["predicate"].value])
        answer = compare(*(sympy().sympify(self.of(operand)) for operand in op.operands))
        return bool(answer) if answer in (True, False) else None

    def _dimension(self, op: ir.Operation, dim: int) -> "Size | None":
        view, result = op.opview, op.results[0].type
        if op.name in _ALLOCATIONS or op.name == "bufferization.alloc_tensor":
            return self.mixed(result.shape, op.operands)[dim] if _has_extents(op) else None
        if op.name in ("tensor.extract_slice", "memref.subview"):
            sizes = self.mixed(list(view.static_sizes), view.sizes)
            dynamic = [size for size, s in zip(sizes, view.static_sizes, strict=True) if s < 0]
            return dynamic[sum(size < 0 for size in result.shape[:dim])]
        if op.name in ("tensor.expand_shape", "memref.expand_shape"):
            return self.mixed(list(view.static_output_shape), view.output_shape)[dim]
        if op.name in ("tensor.collapse_shape", "memref.collapse_shape"):
            group = [self.of(op.operands[0], each.value) for each in view.reassociation[dim]]
            return functools.reduce(operator.mul, group)
        if op.name == "tensor.reshape":
            shape = _definition(view.shape, "tensor.from_elements")
            return None if shape is None else self.of(shape.operands[dim])
        if op.name == "tensor.pad":
            low = self.mixed(list(view.static_low), view.low)
            high = self.mixed(list(view.static_high), view.high)
            return low[dim] + self.of(view.source, dim) + high[dim]
        if op.name == "tensor.concat":
            sizes = [self.of(operand, dim) for operand in op.operands]
            return sum(sizes) if dim == view.dim.value else sizes[0]
        return None


def _definition(value: ir.Value, name: str) -> ir.Operation | None:
    found = isinstance(value, ir.OpResult) and value.owner.operation.name == name
    return value.owner.operation if found else None


def _has_extents(op: ir.Operation) -> bool:
    return all(isinstance(operand.type, ir.IndexType) for operand in op.operands)


def _shaped_like(value: ir.Value) -> ir.Value | None:
    """An earlier value that has the same shape as `value`."""
    if isinstance(value, ir.BlockArgument):
        loop = value.owner.owner.operation
        from_end = value.arg_number - len(value.owner.arguments)
        return loop.operands[from_end] if loop.name in _LOOPS else None
    op = value.owner.operation
    if op.name in _SAME_SHAPE or op.name.startswith(("arith.", "math.")):
        return op.operands[-1] if len(op.operands) else None
    if op.name in _INSERTS:
        return op.operands[1]
    if op.name in _LOOPS or (op.name.startswith("linalg.") and "pack" not in op.name):
        return op.operands[value.result_number - len(op.results)]
    return None


def _evaluate(expression: ir.AffineExpr, inputs: list[Size], dims: int) -> Size:
    if isinstance(expression, ir.AffineConstantExpr):
        return expression.value
    if isinstance(expression, ir.AffineDimExpr):
        return inputs[expression.position]
    if isinstance(expression, ir.AffineSymbolExpr):
        return inputs[dims + expression.position]
    sides = (_evaluate(side, inputs, dims) for side in (expression.lhs, expression.rhs))
    return _AFFINE[type(expression)](*sides)
