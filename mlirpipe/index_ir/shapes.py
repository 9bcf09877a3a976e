"""Works out the size of a `?` dim from the op that makes the tensor or the buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch_mlir import ir

from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.index import Index
from mlirpipe.sizes import Size

if TYPE_CHECKING:
    from mlirpipe.index_ir.reader import Reader

_LOOPS = ("scf.for", "scf.forall", "affine.for")
_ALLOCATIONS = (
    "tensor.empty",
    "tensor.generate",
    "tensor.splat",
    "memref.alloc",
    "memref.alloca",
    "memref.view",
)
_LIKE_OPERAND = {
    **dict.fromkeys(("tensor.cast", "tensor.bitcast", "memref.cast"), 0),
    **dict.fromkeys(("bufferization.to_tensor", "bufferization.to_buffer"), 0),
    **dict.fromkeys(("tensor.insert", "tensor.insert_slice", "tensor.scatter"), 1),
    "vector.transfer_write": 1,
    **dict.fromkeys(
        ("linalg.pack", "linalg.unpack", "bufferization.materialize_in_destination"), 1
    ),
}


def mixed(reader: Reader, static: Sequence[int], dynamic: Sequence[ir.Value]) -> list[Index]:
    """A list that an op keeps as an attribute, with operands for what is not constant."""
    values = iter(dynamic)
    is_dynamic = ir.ShapedType.is_dynamic_size
    return [reader.index(next(values)) if is_dynamic(n) else ix.constant(n) for n in static]


def slice_operands(reader: Reader, op: ir.Operation, which: str) -> list[Index]:
    """The `offsets`, `sizes` or `strides` of a slice op, or `low` or `high` of a pad."""
    return mixed(reader, op.attributes[f"static_{which}"], getattr(op.opview, which))


def loop_bounds(reader: Reader, loop: ir.Operation) -> list[list[Index]]:
    """The lower bounds, the upper bounds and the steps of an `scf.for` or an `scf.forall`."""
    if loop.name == "scf.for":
        return [[reader.index(operand)] for operand in loop.operands[:3]]
    return [
        mixed(reader, loop.attributes[f"static{name}"], getattr(loop.opview, f"dynamic{name}"))
        for name in ("LowerBound", "UpperBound", "Step")
    ]


def as_sizes(indices: Sequence[Index]) -> list[Size]:
    if any(index.terms for index in indices):
        raise UnreadableError("a size or a stride that depends on data is not supported")
    return [index.offset for index in indices]


def is_only_a_shape(value: ir.Value) -> bool:
    """Whether it is a tensor of `index` that only reshapes read, as their results' sizes."""
    if not isinstance(value.type.element_type, ir.IndexType):
        return False
    return all((use.owner.name, use.operand_number) == ("tensor.reshape", 1) for use in value.uses)


def inferred_size(reader: Reader, value: ir.Value, dim: int) -> Index:
    if isinstance(value.owner, ir.Block):
        loop = value.owner.owner.operation
        if loop.name not in _LOOPS:
            raise UnreadableError(f"the size of {value.type} is not known")
        return reader.size(loop.operands[value.arg_number - len(value.owner.arguments)], dim)
    op, name = value.owner.operation, value.owner.operation.name
    dynamic = [d for d, size in enumerate(value.type.shape) if size < 0]
    if name in _LIKE_OPERAND:
        return reader.size(op.operands[_LIKE_OPERAND[name]], dim)
    if name in _LOOPS or name.startswith("linalg."):
        return reader.size(op.operands[value.result_number - len(op.results)], dim)
    if name.startswith(("arith.", "math.")):
        return reader.size(op.operands[-1], dim)
    if name in _ALLOCATIONS:
        return reader.index(op.operands[dynamic.index(dim) - len(dynamic)])
    match name.partition(".")[2]:
        case "extract_slice" | "subview" | "reinterpret_cast":
            return reader.index(op.opview.sizes[dynamic.index(dim)])
        case "expand_shape":
            return slice_operands(reader, op, "output_shape")[dim]
        case "collapse_shape":
            group = [reader.size(op.operands[0], d.value) for d in op.opview.reassociation[dim]]
            return ix.constant(math.prod(as_sizes(group)))
        case "reshape":
            shape = op.operands[1].owner
            if getattr(shape, "name", "") == "tensor.from_elements":
                return reader.index(shape.operands[dim])
        case "pad":
            low, high = (slice_operands(reader, op, side)[dim] for side in ("low", "high"))
            return low + reader.size(op.operands[0], dim) + high
        case "concat":
            parts = [reader.size(operand, dim) for operand in op.operands]
            return sum(parts[1:], parts[0]) if dim == op.attributes["dim"].value else parts[0]
    raise UnreadableError(f"the size of {value.type} is not known")
