"""What the ops that only move data, and linalg's ops without a body, mean as index expressions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from torch_mlir import ir

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.expr import Expr, reduce
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.shapes import as_sizes, slice_operands
from mlirpipe.index_ir.tensor import Computed, Literal, Tensor, reshaped
from mlirpipe.mlir.context import body
from mlirpipe.mlir.locations import origin_of
from mlirpipe.sizes import Size, largest

if TYPE_CHECKING:
    from mlirpipe.index_ir.reader import Reader

Indices = tuple[Index, ...]


def clamped(tensor: Tensor, indices: Sequence[Index]) -> list[Index]:
    """`indices`, clamped into `tensor`. Even an empty one has memory for the element at 0."""
    pairs = zip(indices, tensor.shape, strict=True)
    return [
        i if i.bounds[0] >= 0 and i.bounds[1] < n else i.clamp(0, largest(0, n - 1))
        for i, n in pairs
    ]


def kept_dims(sizes: Sequence[Index], shape: Sequence[int]) -> list[int]:
    """The dims of a slice with these `sizes` that remain in its result, whose shape is `shape`."""
    if len(sizes) == len(shape):
        return list(range(len(shape)))  # Also a dynamic dim whose size turns out to be 1.
    kept: list[int] = []
    for dim, size in enumerate(sizes):
        is_unit = size == ix.constant(1)
        if len(kept) < len(shape) and (not is_unit or shape[len(kept)] == 1):
            kept.append(dim)
    return kept


def _result(reader: Reader, op: ir.Operation, element: Callable[[Indices], Expr]) -> Computed:
    return Computed.of(reader.shape(op.result), element, reader.origins(op))


def _padded(source: Tensor, indices: Sequence[Index], otherwise: Expr) -> Expr:
    """The element of `source` at `indices`, or `otherwise` where there is none."""
    present: Expr = scalar.TRUE
    for index, extent in zip(indices, source.shape, strict=True):
        present = scalar.both(present, scalar.inside(index, extent))
    return scalar.select(present, source.load(clamped(source, indices)), otherwise)


def _constant(reader: Reader, op: ir.Operation) -> Tensor:
    attrs.inline_resource(op)
    elements, dtype = op.attributes["value"], attrs.dtype_of(op.result.type.element_type)
    if not isinstance(elements, ir.DenseElementsAttr):
        raise UnreadableError("only dense constants are supported")
    if not elements.is_splat:
        return Literal(reader.shape(op.result), dtype, elements)
    value = attrs.constant_of(elements.get_splat_value(), dtype)
    return _result(reader, op, lambda _: value)


def _empty(reader: Reader, op: ir.Operation) -> Tensor:
    return _result(reader, op, lambda _: scalar.zero(attrs.dtype_of(op.result.type.element_type)))


def _splat(reader: Reader, op: ir.Operation) -> Tensor:
    return _result(reader, op, lambda _: reader.scalar(op.operands[0]))


def _generate(reader: Reader, op: ir.Operation) -> Tensor:
    return _result(reader, op, lambda indices: _region_value(reader, op, indices))


def _region_value(reader: Reader, op: ir.Operation, indices: Indices) -> Expr:
    return reader.yielded(body(op), list(map(scalar.position, indices)), origin_of(op))[0]


def _from_elements(reader: Reader, op: ir.Operation) -> Tensor:
    def element(indices: Indices) -> Expr:
        position = ix.linearize(indices, reader.shape(op.result))
        return _choose(position, [(i, reader.scalar(v)) for i, v in enumerate(op.operands)])

    return _result(reader, op, element)


def _choose(position: Index, pieces: list[tuple[Size, Expr]]) -> Expr:
    """The last piece that starts at or before `position`, found by bisection."""
    if len(pieces) == 1:
        return pieces[0][1]
    half = len(pieces) // 2
    later = scalar.guard(position - pieces[half][0])
    return scalar.select(later, _choose(position, pieces[half:]), _choose(position, pieces[:half]))


def _reshape(reader: Reader, op: ir.Operation) -> Tensor:
    source, shape = reader.tensor(op.operands[0]), reader.shape(op.result)
    reader.agree(source.size, math.prod(shape))
    return reshaped(source, shape, reader.origins(op))


def _cast(reader: Reader, op: ir.Operation) -> Tensor:
    source = reader.tensor(op.operands[0])
    for old, new in zip(source.shape, reader.shape(op.result), strict=True):
        reader.agree(old, new)
    return source


def _bitcast(reader: Reader, op: ir.Operation) -> Tensor:
    source, dtype = reader.tensor(op.operands[0]), attrs.dtype_of(op.result.type.element_type)
    return _result(reader, op, lambda at: scalar.apply("arith.bitcast", (source.load(at),), dtype))


def _extract_slice(reader: Reader, op: ir.Operation) -> Tensor:
    source = reader.tensor(op.operands[0])
    offsets, sizes = (slice_operands(reader, op, which) for which in ("offsets", "sizes"))
    strides = as_sizes(slice_operands(reader, op, "strides"))

    def element(indices: Indices) -> Expr:
        moved = list(offsets)
        for dim, index in zip(kept_dims(sizes, op.result.type.shape), indices, strict=True):
            moved[dim] += index * strides[dim]
        return source.load(reader.within(source, moved))

    return _result(reader, op, element)


def _insert_slice(reader: Reader, op: ir.Operation) -> Tensor:
    source, destination = reader.tensor(op.operands[0]), reader.tensor(op.operands[1])
    offsets = slice_operands(reader, op, "offsets")
    sizes, strides = (as_sizes(slice_operands(reader, op, w)) for w in ("sizes", "strides"))
    if not all(stride >= 1 for stride in strides):
        raise UnreadableError("tensor.insert_slice with a stride below 1 is not supported")
    reader.agree(source.size, math.prod(sizes))
    piece = reshaped(source, sizes, [])

    def element(indices: Indices) -> Expr:
        gaps = [index - offset for index, offset in zip(indices, offsets, strict=True)]
        on_grid: Expr = scalar.TRUE
        for gap, stride in zip(gaps, strides, strict=True):
            on_grid = scalar.both(on_grid, scalar.guard(gap % stride * -1))
        old = destination.load(indices)
        steps = [gap // stride for gap, stride in zip(gaps, strides, strict=True)]
        return scalar.select(on_grid, _padded(piece, steps, old), old)

    return _result(reader, op, element)


def _pad(reader: Reader, op: ir.Operation) -> Tensor:
    source, lows = reader.tensor(op.operands[0]), slice_operands(reader, op, "low")

    def element(indices: Indices) -> Expr:
        moved = [index - low for index, low in zip(indices, lows, strict=True)]
        return _padded(source, moved, _region_value(reader, op, indices))

    return _result(reader, op, element)


def concatenated(parts: Sequence[Tensor], dim: int, indices: Indices) -> Expr:
    pieces: list[tuple[Size, Expr]] = []
    start = 0
    for part in parts:
        moved = [index - start if d == dim else index for d, index in enumerate(indices)]
        pieces.append((start, part.load(clamped(part, moved))))
        start += part.shape[dim]
    return _choose(indices[dim], pieces)


def _concat(reader: Reader, op: ir.Operation) -> Tensor:
    parts = [reader.tensor(value) for value in op.operands]
    along = op.attributes["dim"].value
    for dim, size in enumerate(reader.shape(op.result)):
        for part in parts if dim != along else ():
            reader.agree(part.shape[dim], size)
    return _result(reader, op, lambda at: concatenated(parts, along, at))


def _softmax(reader: Reader, op: ir.Operation) -> Tensor:
    source, dim = reader.tensor(op.operands[0]), op.attributes["dimension"].value
    origin = origin_of(op)
    for given, written in zip(source.shape, reader.shape(op.result), strict=True):
        reader.agree(given, written)

    def along_dim(combiner: str, terms: Tensor) -> Callable[[Indices], Expr]:
        def element(row: Indices) -> Expr:
            axis = Axis(terms.shape[dim])
            term = terms.load([*row[:dim], axis.index, *row[dim:]])
            return reduce(combiner, [axis], term, origin) if axis.extent != 1 else term

        rows = Computed.of(terms.shape[:dim] + terms.shape[dim + 1 :], element, [origin])
        return lambda indices: rows.load(indices[:dim] + indices[dim + 1 :])

    row_max = along_dim("arith.maximumf", source)

    def exponential(indices: Indices) -> Expr:
        shifted = scalar.binary("arith.subf", source.load(indices), row_max(indices), origin)
        return scalar.apply("math.exp", (shifted,), source.dtype, origin=origin)

    weights = _result(reader, op, exponential)
    total = along_dim("arith.addf", weights)
    return _result(
        reader, op, lambda at: scalar.binary("arith.divf", weights.load(at), total(at), origin)
    )


def _packing(op: ir.Operation, rank: int) -> tuple[list[int], dict[int, int]]:
    """The order of the outer dims, and the tile size of each tiled dim in inner order."""
    tiles = list(op.attributes["static_inner_tiles"])
    if any(map(ir.ShapedType.is_dynamic_size, tiles)):
        raise UnreadableError(f"{op.name} with dynamic tiles is not supported")
    order = list(op.opview.outer_dims_perm or []) or list(range(rank))
    return order, dict(zip(op.attributes["inner_dims_pos"], tiles, strict=True))


def _pack(reader: Reader, op: ir.Operation) -> Tensor:
    source, padding = reader.tensor(op.operands[0]), op.opview.padding_value
    order, tiles = _packing(op, len(source.shape))
    fill = scalar.zero(source.dtype) if padding is None else reader.scalar(padding)

    def element(indices: Indices) -> Expr:
        moved = [indices[order.index(dim)] for dim in range(len(order))]
        for (dim, tile), inner in zip(tiles.items(), indices[len(order) :], strict=True):
            moved[dim] = moved[dim] * tile + inner
        return _padded(source, moved, fill)

    return _result(reader, op, element)


def _unpack(reader: Reader, op: ir.Operation) -> Tensor:
    source = reader.tensor(op.operands[0])
    order, tiles = _packing(op, op.result.type.rank)

    def element(indices: Indices) -> Expr:
        outer = [indices[dim] // tiles.get(dim, 1) for dim in order]
        return source.load([*outer, *(indices[dim] % tile for dim, tile in tiles.items())])

    return _result(reader, op, element)


READERS: dict[str, Callable[[Reader, ir.Operation], Tensor]] = {
    "arith.constant": _constant,
    "linalg.pack": _pack,
    "linalg.softmax": _softmax,
    "linalg.unpack": _unpack,
    "tensor.bitcast": _bitcast,
    "tensor.cast": _cast,
    "tensor.collapse_shape": _reshape,
    "tensor.concat": _concat,
    "tensor.empty": _empty,
    "tensor.expand_shape": _reshape,
    "tensor.extract_slice": _extract_slice,
    "tensor.from_elements": _from_elements,
    "tensor.generate": _generate,
    "tensor.insert_slice": _insert_slice,
    "tensor.pad": _pad,
    "tensor.reshape": _reshape,
    "tensor.splat": _splat,
}
