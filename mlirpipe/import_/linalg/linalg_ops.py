"""Primitives built straight in linalg, because Torch-MLIR's lowering differs from eager's result.

It drops NaN from `maximum`, treats uint8 as signed, adds an index result to `amax`, and reads
indices without the bounds that eager checks. Each function takes the result's `Result` first.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch_mlir import ir
from torch_mlir.dialects import arith, linalg, scf, tensor

from mlirpipe.import_.linalg.element_types import (
    UNSIGNED,
    element_attribute,
    element_type,
    static_sizes,
    tensor_type,
)
from mlirpipe.index_ir.attributes import ADDS
from mlirpipe.runtime.torch import training

_LARGE_PRIME = 2**31 - 1

Extent: TypeAlias = "int | ir.Value"
"""A size, or the `index` value that holds it."""


class Result(NamedTuple):
    shape: Sequence[Extent]
    dtype: torch.dtype


def full(result: Result, number: float) -> ir.Value:
    if result.shape:
        return _filled(result, number)
    kind = tensor_type((), result.dtype)
    splat = ir.DenseElementsAttr.get_splat(kind, element_attribute(number, result.dtype))
    return arith.ConstantOp(kind, splat).result


def literal(result: Result, numbers: Sequence[float]) -> ir.Value:
    kind = tensor_type(result.shape, result.dtype)
    elements = [element_attribute(number, result.dtype) for number in numbers]
    return arith.ConstantOp(kind, ir.DenseElementsAttr.get(elements, kind)).result


def iota(result: Result) -> ir.Value:
    return _pointwise(result, [], lambda: arith.index_cast(element_type(result.dtype), _index(0)))


def size_value(result: Result, size: ir.Value) -> ir.Value:
    return _pointwise(result, [], lambda: arith.index_cast(element_type(result.dtype), size))


def reshape(result: Result, source: ir.Value) -> ir.Value:
    """A collapse to the coarsest shape that both sides refine, then an expansion."""
    kind = tensor_type(result.shape, result.dtype)
    shapes = _with_one_unknown(source.type.shape, kind.shape)
    if shapes is None:
        # Upstream composes a collapse with an expansion by their types, which then say too little.
        sizes = [_index_value(size) for size in result.shape]
        shape_type = ir.RankedTensorType.get([len(sizes)], ir.IndexType.get())
        return tensor.reshape(kind, source, tensor.from_elements(shape_type, sizes))
    before, after = _groups(*shapes)
    groups = [[result.shape[dim] for dim in group] for group in after]
    common = [None if _dynamic(group) else math.prod(group) for group in groups]
    if len(common) != source.type.rank:
        source = tensor.CollapseShapeOp(tensor_type(common, result.dtype), source, before).result
    if len(common) == len(result.shape):
        return source
    sizes = _dynamic(result.shape)
    return tensor.ExpandShapeOp(kind, source, after, sizes, static_sizes(result.shape)).result


def retyped(result: Result, source: ir.Value) -> ir.Value:
    """Under a guard, a decomposition may know a size that the graph has a symbol for."""
    return create("tensor.cast", tensor_type(result.shape, result.dtype), source)


def broadcast(result: Result, source: ir.Value) -> ir.Value:
    return _pointwise(result, [source], lambda item: item)


def extract_slice(
    result: Result, source: ir.Value, starts: Sequence[Extent], steps: Sequence[int]
) -> ir.Value:
    kind = tensor_type(result.shape, result.dtype)
    return tensor.ExtractSliceOp(kind, source, *_box(starts, result.shape, steps)).result


def insert_slice(
    _result: Result,
    target: ir.Value,
    source: ir.Value,
    starts: Sequence[Extent],
    sizes: Sequence[Extent],
    steps: Sequence[int],
) -> ir.Value:
    return tensor.InsertSliceOp(source, target, *_box(starts, sizes, steps)).result


def scatter(
    _result: Result,
    target: ir.Value,
    source: ir.Value,
    places: ir.Value,
    dims: Sequence[int],
    adds: bool,
) -> ir.Value:
    """`places` ends in a coordinate for each of `dims`. Of writes to one place, the last wins."""
    op = tensor.ScatterOp(target.type, source, target, places, list(dims), unique=True)
    if adds:
        op.attributes[ADDS] = ir.UnitAttr.get()
    return op.result


def dropout_mask(result: Result, positions: ir.Value, seed: ir.Value, least: int) -> ir.Value:
    """As `training.dropout_mask`. It is one op, so that each reader computes it for itself."""

    def word(number: int) -> ir.Value:
        return _constant(number, torch.int64)

    def body(position: ir.Value, start: ir.Value) -> ir.Value:
        bits = arith.addi(arith.muli(position, word(training.SPLITMIX_STEP)), start)
        for shift, factor in training.SPLITMIX_ROUNDS:
            bits = arith.muli(arith.xori(bits, arith.shrui(bits, word(shift))), word(factor))
        drawn = arith.shrui(bits, word(64 - training.DRAWN_BITS))
        return arith.cmpi(arith.CmpIPredicate.uge, drawn, word(least))

    return _pointwise(result, [positions, seed], body)


def pad(
    result: Result, source: ir.Value, low: list[Extent], high: list[Extent], number: float
) -> ir.Value:
    filler, kind = _constant(number, result.dtype), tensor_type(result.shape, result.dtype)
    op = tensor.PadOp(kind, source, *map(_dynamic, (low, high)), *map(static_sizes, (low, high)))
    with ir.InsertionPoint(op.region.blocks.append(*[ir.IndexType.get()] * len(low))):
        tensor.YieldOp(filler)
    return op.result


def scalar_op(result: Result, name: str, *operands: ir.Value) -> ir.Value:
    """The arith or math op `name`, applied to each element."""
    kind = element_type(result.dtype)
    return _pointwise(result, operands, lambda *items: create(name, kind, *items))


def cast(result: Result, source: ir.Value, source_dtype: torch.dtype) -> ir.Value:
    return _pointwise(result, [source], lambda item: _convert(item, source_dtype, result.dtype))


def checked(result: Result, source: ir.Value, condition: ir.Value, message: str) -> ir.Value:
    def body(item: ir.Value, holds: ir.Value) -> ir.Value:
        _assert(holds, message)
        return item

    return _pointwise(result, [source, condition], body)


def lookup(
    result: Result, source: ir.Value, coordinates: Sequence[ir.Value | int], check: str
) -> ir.Value:
    sizes = [
        arith.index_cast(element_type(torch.int64), tensor.dim(source, _index_value(dim)))
        if source.type.is_dynamic_dim(dim)
        else size
        for dim, size in enumerate(source.type.shape)
    ]

    def body(*items: ir.Value) -> ir.Value:
        supply = iter(items)
        indices = [
            _index(coordinate) if isinstance(coordinate, int) else within(next(supply), size)
            for coordinate, size in zip(coordinates, sizes, strict=True)
        ]
        return tensor.extract(source, indices)

    def within(item: ir.Value, size: Extent) -> ir.Value:
        if check:
            limit = _constant(size, torch.int64) if isinstance(size, int) else size
            # Compared as unsigned, a negative index is too large.
            _assert(arith.cmpi(arith.CmpIPredicate.ult, item, limit), check)
        return arith.index_cast(ir.IndexType.get(), item)

    return _pointwise(result, [item for item in coordinates if not isinstance(item, int)], body)


def reduce(
    result: Result, source: ir.Value, dims: Sequence[int], combiner: str, identity: float
) -> ir.Value:
    """Reduce `dims`, which stay in the result with size 1."""
    loops = _loops(source.type.rank)
    kept = [ir.AffineConstantExpr.get(0) if dim in dims else loop for dim, loop in enumerate(loops)]
    return _generic(
        [(source, loops), (_filled(result, identity), kept)],
        [dim in dims for dim in range(len(loops))],
        lambda item, total: create(combiner, item.type, item, total),
    )


def integer_product(result: Result, left: ir.Value, right: ir.Value) -> ir.Value:
    """`mm` or `bmm` with sums of the result's own width, which Torch-MLIR would make 64 bits."""
    *batch, row, column, k = loops = _loops(len(result.shape) + 1)
    return _generic(
        [(left, [*batch, row, k]), (right, [*batch, k, column]), (_filled(result, 0), loops[:-1])],
        [loop is k for loop in loops],
        lambda one, other, total: arith.addi(total, arith.muli(one, other)),
    )


def grouped_convolution(
    result: Result,
    image: ir.Value,
    weight: ir.Value,
    strides: Sequence[int],
    dilations: Sequence[int],
) -> ir.Value:
    """[batch, groups, channels, ...] by [groups, features, channels, ...], with no padding."""
    rank = len(result.shape)
    loops = _loops(rank + 1 + len(strides))
    (batch, group, feature, *places), (channel, *taps) = loops[:rank], loops[rank:]
    steps = zip(places, strides, taps, dilations, strict=True)
    read = [place * stride + tap * dilation for place, stride, tap, dilation in steps]
    operands = [(image, [batch, group, channel, *read]), (weight, [group, feature, channel, *taps])]
    return _generic(
        [*operands, (_filled(result, 0), loops[:rank])],
        [dim >= rank for dim in range(len(loops))],
        lambda one, other, total: arith.addf(total, arith.mulf(one, other)),
    )


def running_totals(result: Result, source: ir.Value, combiner: str, identity: float) -> ir.Value:
    """Scan each row of a matrix, one element at a time. As in eager, float totals are f64."""
    wide = torch.float64 if combiner in ("arith.addf", "arith.mulf") else result.dtype
    rows, length = result.shape
    empty = tensor.empty(list(result.shape), element_type(result.dtype))
    each_row = scf.ForallOp([0], [rows], [1], [empty])
    with ir.InsertionPoint(each_row.body):
        row, totals = each_row.body.arguments
        box = _box([row, 0], [1, length], [1, 1])
        line = tensor.extract_slice(tensor_type([length], result.dtype), totals, *box)
        loop = scf.ForOp(*map(_index_value, (0, length, 1)), [line, _constant(identity, wide)])
        with ir.InsertionPoint(loop.body):
            position, (line, total) = loop.induction_variable, loop.inner_iter_args
            item = tensor.extract(source, [row, position])
            item = _convert(item, result.dtype, wide) if wide != result.dtype else item
            total = create(combiner, total.type, total, item)
            item = _convert(total, wide, result.dtype) if wide != result.dtype else total
            scf.yield_([tensor.insert(item, line, [position]), total])
        with ir.InsertionPoint(each_row.terminator().block):
            tensor.parallel_insert_slice(loop.results[0], totals, *box)
    return each_row.results[0]


def pool(
    result: Result,
    source: ir.Value,
    window: Sequence[Extent],
    strides: Sequence[int],
    dilations: Sequence[int],
    combiner: str,
    identity: float,
) -> ir.Value:
    """Reduce each window of the last dimensions of `source`, which is already padded."""
    rank = len(result.shape)
    loops = _loops(rank + len(window))
    leading, outer, inner = loops[: rank - len(window)], loops[:rank], loops[rank:]
    steps = zip(outer[len(leading) :], strides, inner, dilations, strict=True)
    read = leading + [place * stride + tap * dilation for place, stride, tap, dilation in steps]
    # As in linalg's named pooling ops, an operand that is never read gives the window its size.
    extent = tensor.empty(list(window), element_type(result.dtype))
    return _generic(
        [(source, read), (extent, inner), (_filled(result, identity), outer)],
        [dim >= rank for dim in range(len(loops))],
        lambda item, _, total: create(combiner, item.type, item, total),
    )


def _with_one_unknown(left: list[int], right: list[int]) -> tuple[list[int], list[int]] | None:
    """Both shapes for a large value of their one dynamic size; None if either has more."""
    unknown = ir.ShapedType.get_dynamic_size()
    if unknown not in left + right:
        return left, right
    if left.count(unknown) != 1 or right.count(unknown) != 1:
        return None
    known = [math.prod(size for size in shape if size != unknown) for shape in (left, right)]
    total = math.prod(known) * _LARGE_PRIME
    pairs = zip((left, right), known, strict=True)
    left, right = ([total // rest if n == unknown else n for n in shape] for shape, rest in pairs)
    return left, right


def _dynamic(sizes: Sequence[Extent]) -> list[ir.Value]:
    return [size for size in sizes if not isinstance(size, int)]


def _box(*parts: Sequence[Extent]) -> list[Any]:
    """Offsets, sizes and strides, as the builders of slices take them."""
    return [*map(_dynamic, parts), *map(static_sizes, parts)]


def _index_value(size: Extent) -> ir.Value:
    return arith.constant(ir.IndexType.get(), size) if isinstance(size, int) else size


def _groups(left: Sequence[int], right: Sequence[int]) -> tuple[list[list[int]], list[list[int]]]:
    """Split two shapes into the shortest runs of dimensions that have equal products."""

    def products(shape: Sequence[int]) -> list[int]:
        return [math.prod(shape[: dim + 1]) for dim in range(len(shape))]

    cuts = sorted(set(products(left)) & set(products(right)) - {1})
    if left and right and not cuts:
        cuts = [1]

    def runs(shape: Sequence[int]) -> list[list[int]]:
        bounds = zip([0, *cuts], cuts, strict=False)
        sizes = list(enumerate(products(shape)))
        return [[dim for dim, size in sizes if low < size <= high] for low, high in bounds]

    return runs(left), runs(right)


def _convert(item: ir.Value, source: torch.dtype, dtype: torch.dtype) -> ir.Value:
    kind = element_type(dtype)
    if source.is_floating_point and source.itemsize < 4 and dtype != torch.float32:
        return _convert(_convert(item, source, torch.float32), torch.float32, dtype)
    if dtype.is_floating_point and dtype.itemsize < 4 and source != torch.float32:
        return _convert(_convert(item, source, torch.float32), torch.float32, dtype)
    if dtype == torch.bool and source.is_floating_point:
        return arith.cmpf(arith.CmpFPredicate.UNE, item, _constant(0, source))
    if dtype == torch.bool:
        return arith.cmpi(arith.CmpIPredicate.ne, item, _constant(0, source))
    if source.is_floating_point and dtype.is_floating_point:
        return create(
            "arith.extf" if dtype.itemsize > source.itemsize else "arith.truncf", kind, item
        )
    if source.is_floating_point:
        # Eager reaches the narrow integers through a wide one, so -1.0 becomes 255 as a uint8.
        wide = torch.int64 if dtype == torch.int64 else torch.int32
        return _convert(arith.fptosi(element_type(wide), item), wide, dtype)
    if dtype.is_floating_point:
        return create("arith.uitofp" if source in UNSIGNED else "arith.sitofp", kind, item)
    if kind.width > item.type.width:
        return create("arith.extui" if source in UNSIGNED else "arith.extsi", kind, item)
    return item if kind.width == item.type.width else arith.trunci(kind, item)


def _pointwise(
    result: Result, operands: Sequence[ir.Value], body: Callable[..., ir.Value]
) -> ir.Value:
    loops = _loops(len(result.shape))

    extents = static_sizes(result.shape)

    def indices(operand: ir.Value) -> list[ir.AffineExpr]:
        skipped = len(loops) - operand.type.rank
        return [
            loops[dim] if size != 1 or extents[dim] == 1 else ir.AffineConstantExpr.get(0)
            for dim, size in enumerate(operand.type.shape, skipped)
        ]

    output = tensor.empty(list(result.shape), element_type(result.dtype))
    accesses = [*((operand, indices(operand)) for operand in operands), (output, loops)]
    return _generic(accesses, [False] * len(loops), lambda *items: body(*items[:-1]))


def _generic(
    accesses: Sequence[tuple[ir.Value, list[ir.AffineExpr]]],
    reduced: Sequence[bool],
    body: Callable[..., ir.Value],
) -> ir.Value:
    """A linalg.generic. The last of `accesses` is its output."""
    *inputs, output = (operand for operand, _ in accesses)
    maps = [ir.AffineMap.get(len(reduced), 0, indices) for _, indices in accesses]
    kinds = [linalg.IteratorType.reduction if r else linalg.IteratorType.parallel for r in reduced]
    op = linalg.GenericOp([output.type], inputs, [output], maps, kinds)
    block = op.regions[0].blocks.append(*(operand.type.element_type for operand, _ in accesses))
    with ir.InsertionPoint(block):
        linalg.YieldOp([body(*block.arguments)])
    return op.results[0]


def _filled(result: Result, number: float) -> ir.Value:
    output = tensor.empty(list(result.shape), element_type(result.dtype))
    op = linalg.FillOp([output.type], [_constant(number, result.dtype)], [output])
    linalg.fill_builtin_region(op.operation)
    return op.results[0]


def _loops(count: int) -> list[ir.AffineExpr]:
    return [ir.AffineDimExpr.get(dim) for dim in range(count)]


def _index(dim: int) -> ir.Value:
    return linalg.IndexOp(dim).result


def _constant(number: float, dtype: torch.dtype) -> ir.Value:
    return arith.ConstantOp(element_type(dtype), element_attribute(number, dtype)).result


def create(name: str, kind: ir.Type, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return ir.Operation.create(name, [kind], list(operands), attributes).result


def _assert(condition: ir.Value, message: str) -> None:
    ir.Operation.create("cf.assert", [], [condition], {"msg": ir.StringAttr.get(message)})
