"""Index arithmetic in 32 bits wherever its range allows: a GPU has no 64-bit integer unit."""

from torch_mlir import ir

from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.emitter import Emitter
from mlirpipe.index_ir.expr import Expr, Guard, Position
from mlirpipe.index_ir.index import Atom, Axis, Index
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import create
from mlirpipe.sizes import Size, constant_term, is_static


def dtype_for(index: Index) -> str:
    """A type that holds `index` and every partial sum of it."""
    if index.sizes:
        return "i64"
    parts = (Index({atom: c}, 0).bounds for atom, c in index.terms.items())
    largest = abs(index.offset) + sum(max(-low, high) for low, high in parts)
    return "i32" if largest < 2**31 else "i64"


def resized(value: ir.Value, dtype: str) -> ir.Value:
    wanted = builder.element_type(dtype)
    if value.type == wanted:
        return value
    if dtype == "index" or isinstance(value.type, ir.IndexType):
        return create("arith.index_cast", wanted, [value])
    return create(
        "arith.extsi" if wanted.width > value.type.width else "arith.trunci", wanted, [value]
    )


class IntegerEmitter(Emitter):
    """An emitter whose axes are bound to, and whose indices are, i32 or i64 values."""

    def bind(self, value: ir.Value, extent: Size) -> Index:
        """An index for a run-time value that lies below `extent`."""
        axis = Axis(extent)
        if extent != 1:
            self.known[axis] = resized(value, dtype_for(axis.index))
        return axis.index

    def emit(self, expr: Expr) -> ir.Value:
        match expr:
            case Position(index, dtype):
                return resized(self.index(index), dtype)
            case Guard(index):
                return builder.compare("arith.cmpi", scalar.SGE, self.index(index), 0)
        return super().emit(expr)

    def address(self, index: Index) -> ir.Value:
        """`index` as an MLIR `index`. Its constant is added last, to become a load's offset."""
        offset = constant_term(index.offset)
        if index == ix.constant(offset):
            return builder.index_constant(offset)
        key = ("address", index - offset)
        if key not in self.known:
            self.known[key] = resized(self.index(key[1]), "index")
        base = self.known[key]
        return builder.binary("arith.addi", base, offset) if offset else base

    def _operand(self, size: Size, dtype: str) -> ir.Value:
        if is_static(size):
            return builder.constant(builder.element_type(dtype), size)
        return resized(self.size(size), dtype)

    def _with_size(self, name: str, value: ir.Value, size: Size) -> ir.Value:
        dtype = str(value.type) if is_static(size) else "i64"
        return builder.binary(name, resized(value, dtype), self._operand(size, dtype))

    def _sum(self, index: Index) -> ir.Value:
        dtype = dtype_for(index)
        if not index.terms:
            return self._operand(index.offset, dtype)
        if index.offset:
            rest = resized(self.index(index - index.offset), dtype)
            return _without_wrapping("arith.addi", rest, self._operand(index.offset, dtype))
        # The newest axis is that of the innermost loop: the rest of the sum can leave that loop.
        last = max(
            index.terms, key=lambda atom: max((a.serial for a in ix.atom_axes(atom)), default=0)
        )
        coefficient = index.terms[last]
        if len(index.terms) > 1:
            term = Index({last: coefficient}, 0)
            parts = [resized(self.index(part), dtype) for part in (index - term, term)]
            return _without_wrapping("arith.addi", *parts)
        if coefficient == 1:
            return resized(self._integer_atom(last), dtype)
        single = resized(self.index(Index({last: 1}, 0)), dtype)
        return _without_wrapping("arith.muli", single, self._operand(coefficient, dtype))

    def _integer_atom(self, atom: Atom) -> ir.Value:
        if isinstance(atom, Axis):
            return self.known[atom]
        return self.value(atom.value) if isinstance(atom, ix.Datum) else self._atom(atom)


def _without_wrapping(name: str, left: ir.Value, right: ir.Value) -> ir.Value:
    flags = ir.Attribute.parse("#arith.overflow<nsw>")
    return create(name, left.type, [left, right], overflowFlags=flags)
