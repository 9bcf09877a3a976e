"""The index IR's reader, made to go on where a size has no symbol, as counting flops must."""

import contextlib
import re
from collections.abc import Sequence

from torch_mlir import ir

from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar, symbols
from mlirpipe.index_ir.attributes import UnreadableError, affine_index
from mlirpipe.index_ir.expr import Expr
from mlirpipe.index_ir.index import Index
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.shapes import as_sizes
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.sizes import Size, largest, smallest, symbol, value_of

_FIRST_UNKNOWN = 1_000_000
"""Unknowns are numbered from here, so that none is taken for a function's own symbol."""
_EXTREMES = {"affine.min": smallest, "affine.max": largest}


class LenientReader(Reader):
    """Reads only sizes. Each that it cannot trace to a symbol becomes a new one, an unknown."""

    def __init__(self) -> None:
        super().__init__()
        self.names: dict[int, str] = {}
        """Each unknown's name, by its number. `arg0_dim1` is dimension 1 of argument 0."""
        self.arguments: dict[int, tuple[ir.BlockArgument, int | None]] = {}
        """For the unknowns that stand for a function's argument, or for one of its dims."""
        self._functions: set[ir.Operation] = set()

    def number(self, value: ir.Value) -> Size:
        return self.index(value).offset

    def extents(self, value: ir.Value) -> list[Size]:
        if not isinstance(value.type, ir.ShapedType):
            return []
        if not value.type.has_rank:
            return [self.size(value, 0).offset]
        return [n if n >= 0 else self.size(value, d).offset for d, n in enumerate(value.type.shape)]

    def applied(self, mapping: ir.AffineMap, operands: Sequence[ir.Value]) -> list[Size]:
        inputs, dims = list(map(self.index, operands)), mapping.n_dims
        return as_sizes([affine_index(e, inputs[:dims], inputs[dims:]) for e in mapping.results])

    def passed(self, call: ir.Operation, callee: ir.Operation) -> list[Size]:
        """The values of the callee's symbols."""
        first = len(call.operands) - len(symbols.size_arguments(callee))
        return list(map(self.number, list(call.operands)[first:]))

    def bind(self, value: ir.Value, size: Size) -> None:
        self.scalars[value] = scalar.position(ix.constant(size))

    def unknown(self, value: ir.Value, dim: int | None = None) -> Size:
        number, name = _FIRST_UNKNOWN + len(self.names), f"size{len(self.names)}"
        if _function_taking(value):
            name = f"arg{value.arg_number}" + ("" if dim is None else f"_dim{dim}")
            self.arguments[number] = value, dim
        self.names[number] = name
        return symbol(number)

    def spelled(self, size: Size) -> str:
        return re.sub(r"\bs(\d+)", lambda name: self.names.get(int(name[1]), name[0]), str(size))

    def scalar(self, value: ir.Value) -> Expr:
        self._bind_function_of(value)
        if not isinstance(value.type, ir.IndexType):
            return super().scalar(value)
        if value not in self.scalars:
            try:
                if extreme := _EXTREMES.get(getattr(value.owner, "name", "")):
                    parts = self.applied(value.owner.attributes["map"].value, value.owner.operands)
                    self.bind(value, extreme(*parts))
                as_sizes([scalar.as_index(super().scalar(value))])
            except (UnreadableError, RecursionError):
                self.bind(value, self.unknown(value))
        return self.scalars[value]

    def index(self, value: ir.Value) -> Index:
        with contextlib.suppress(UnreadableError):
            if not (index := super().index(value)).terms:
                return index
        self.bind(value, self.unknown(value))
        return super().index(value)

    def size(self, value: ir.Value, dim: int) -> Index:
        self._bind_function_of(value)
        if value not in self.shapes:
            with contextlib.suppress(UnreadableError, RecursionError):
                if getattr(value.owner, "name", "") == "func.call":
                    self.shapes[value] = list(map(ix.constant, self._returned(value)))
                if value.type.has_rank:
                    return super().size(value, dim)
            declared = value.type.shape if value.type.has_rank else [-1]
            sizes = (n if n >= 0 else self.unknown(value, d) for d, n in enumerate(declared))
            self.shapes[value] = list(map(ix.constant, sizes))
        return self.shapes[value][dim]

    def tensor(self, value: ir.Value) -> Tensor:
        raise UnreadableError("a size that depends on data is an unknown")

    def _bind_function_of(self, value: ir.Value) -> None:
        if (function := _function_taking(value)) and function not in self._functions:
            self._functions.add(function)
            self.bind_sizes(function)

    def _returned(self, value: ir.OpResult) -> list[Size]:
        call = value.owner.operation
        module = symbols.enclosing_function(call).parent
        callee = ir.SymbolTable(module)[call.attributes["callee"].value].operation
        marks = symbols.result_attributes(callee)[value.result_number]
        return [
            value_of(n, self.passed(call, callee)) for n in symbols.marked_shape(value.type, marks)
        ]


def _function_taking(value: ir.Value) -> ir.Operation | None:
    owner = value.owner.owner.operation if isinstance(value.owner, ir.Block) else None
    return owner if owner is not None and owner.name == "func.func" else None
