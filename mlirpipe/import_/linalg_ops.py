"""Primitives built straight in linalg, because Torch-MLIR's lowering differs from eager's result.

It drops NaN from `maximum`, treats uint8 as signed, adds an index result to `amax`, and reads
indices without the bounds that eager checks. Each function takes the result's `Spec` first.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch_mlir import ir
from torch_mlir.dialects import arith, linalg, tensor

from mlirpipe.import_.element_types import UNSIGNED, element_attribute, element_type, tensor_type


class Spec(Protocol):
    shape: tuple[int, ...]
    dtype: torch.dtype


def full(result: Spec, number: float) -> ir.Value:
    if result.shape:
        return _filled(result, number)
    kind = tensor_type((), result.dtype)
    splat = ir.DenseElementsAttr.get_splat(kind, element_attribute(number, result.dtype))
    return arith.ConstantOp(kind, splat).result


def literal(result: Spec, numbers: Sequence[float]) -> ir.Value:
    kind = tensor_type(result.shape, result.dtype)
    elements = [element_attribute(number, result.dtype) for number in numbers]
    return arith.ConstantOp(kind, ir.DenseElementsAttr.get(elements, kind)).result


def iota(result: Spec) -> ir.Value:
    return _pointwise(result, [], lambda: arith.index_cast(element_type(result.dtype), _index(0)))


def reshape(result: Spec, source: ir.Value) -> ir.Value:
    """A collapse to the coarsest shape that both sides refine, then an expansion."""
    before, after = _groups(source.type.shape, result.shape)
    sizes = torch.Size(result.shape)
    common = tuple(sizes[group[0] : group[-1] + 1].numel() for group in after)
    if len(common) != source.type.rank:
        source = tensor.CollapseShapeOp(tensor_type(common, result.dtype), source, before).result
    if len(common) == len(result.shape):
        return source
    kind = tensor_type(result.shape, result.dtype)
    return tensor.ExpandShapeOp(kind, source, after, [], list(result.shape)).result


def pad(result: Spec, source: ir.Value, low: list[int], number: float) -> ir.Value:
    sizes = zip(result.shape, source.type.shape, low, strict=True)
    high = [total - size - before for total, size, before in sizes]
    filler = _constant(number, result.dtype)
    op = tensor.PadOp(tensor_type(result.shape, result.dtype), source, [], [], low, high)
    with ir.InsertionPoint(op.region.blocks.append(*[ir.IndexType.get()] * len(low))):
        tensor.YieldOp(filler)
    return op.result


def scalar_op(result: Spec, name: str, *operands: ir.Value) -> ir.Value:
    """The arith or math op `name`, applied to each element."""
    kind = element_type(result.dtype)
    return _pointwise(result, operands, lambda *items: create(name, kind, *items))


def cast(result: Spec, source: ir.Value, source_dtype: torch.dtype) -> ir.Value:
    return _pointwise(result, [source], lambda item: _convert(item, source_dtype, result.dtype))


def checked(result: Spec, source: ir.Value, condition: ir.Value, message: str) -> ir.Value:
    def body(item: ir.Value, holds: ir.Value) -> ir.Value:
        _assert(holds, message)
        return item

    return _pointwise(result, [source, condition], body)


def lookup(
    result: Spec, source: ir.Value, coordinates: Sequence[ir.Value | int], check: str
) -> ir.Value:
    def body(*items: ir.Value) -> ir.Value:
        supply = iter(items)
        indices = [
            _index(coordinate) if isinstance(coordinate, int) else within(next(supply), size)
            for coordinate, size in zip(coordinates, source.type.shape, strict=True)
        ]
        return tensor.extract(source, indices)

    def within(item: ir.Value, size: int) -> ir.Value:
        if check:
            # Compared as unsigned, a negative index is too large.
            _assert(arith.cmpi(arith.CmpIPredicate.ult, item, _constant(size, torch.int64)), check)
        return arith.index_cast(ir.IndexType.get(), item)

    return _pointwise(result, [item for item in coordinates if not isinstance(item, int)], body)


def reduce(
    result: Spec, source: ir.Value, dims: Sequence[int], combiner: str, identity: float
) -> ir.Value:
    """Reduce `dims`, which stay in the result with size 1."""
    loops = _loops(source.type.rank)
    kept = [ir.AffineConstantExpr.get(0) if dim in dims else loop for dim, loop in enumerate(loops)]
    return _generic(
        [(source, loops), (_filled(result, identity), kept)],
        [dim in dims for dim in range(len(loops))],
        lambda item, total: create(combiner, item.type, item, total),
    )


def pool(
    result: Spec,
    source: ir.Value,
    window: Sequence[int],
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


def _groups(left: Sequence[int], right: Sequence[int]) -> tuple[list[list[int]], list[list[int]]]:
    """Split two shapes into the shortest runs of dimensions that have equal products."""

    def products(shape: Sequence[int]) -> list[int]:
        return [torch.Size(shape[: dim + 1]).numel() for dim in range(len(shape))]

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
    result: Spec, operands: Sequence[ir.Value], body: Callable[..., ir.Value]
) -> ir.Value:
    loops = _loops(len(result.shape))

    def broadcast(operand: ir.Value) -> list[ir.AffineExpr]:
        skipped = len(loops) - operand.type.rank
        return [
            loops[dim] if size == result.shape[dim] else ir.AffineConstantExpr.get(0)
            for dim, size in enumerate(operand.type.shape, skipped)
        ]

    output = tensor.empty(list(result.shape), element_type(result.dtype))
    accesses = [*((operand, broadcast(operand)) for operand in operands), (output, loops)]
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


def _filled(result: Spec, number: float) -> ir.Value:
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
