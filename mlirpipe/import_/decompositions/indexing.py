"""Gathers and scatters. Every index that comes from data is checked, as eager checks it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions

from mlirpipe.import_.decompositions.pointwise import as_tensor, common_dtype
from mlirpipe.import_.decompositions.reductions import PAIRWISE, combiner, reduce
from mlirpipe.import_.decompositions.table import axis, decomposes, widen, with_size
from mlirpipe.import_.decompositions.views import cat, flip, narrow
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.linalg.primitives import Number, aten
from mlirpipe.import_.sizes.sym_numbers import affordable, surely
from mlirpipe.import_.sizes.symbols import Unsupported

Indices = Sequence[Tensor | None]

_SCATTER_WORK = 1 << 24
FEW_UPDATES = 32
"""A scatter compares every place with every update. One of these limits must hold for it."""
_LANES, _CALL_WORK = 16, 1 << 17
"""The comparisons that cost as much as one element in PyTorch's kernel, and as a call of it."""
_REDUCTIONS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min", "mean": "sum"}


def _out_of_range(size: int) -> str:
    return "index out of range" + f" for a dimension of size {size}" * isinstance(size, int)


def _long(index: Tensor) -> Tensor:
    return p.cast(index, torch.int64)


def in_range(index: Tensor, size: int) -> Tensor:
    return p.checked(index, (index >= 0) & (index < size), _out_of_range(size))


def from_end(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, _long(index) + size, _long(index))


def select(tensor: Tensor, dim: int, index: Tensor, check: str) -> Tensor:
    """`tensor` with dimension `dim` replaced by the dimensions of `index`."""
    shape = with_size(tensor.shape, dim, *index.shape)
    placed = p.reshape(_long(index), [*index.shape] + [1] * (tensor.dim() - dim - 1))
    coordinates = [*range(dim), placed, *range(dim + index.dim(), len(shape))]
    return p.lookup(tensor, coordinates, shape, check)


@decomposes(aten.embedding)
def embedding(table: Tensor, index: Tensor, *_for_gradients: Any) -> Tensor:
    rows = f" of {table.shape[0]} rows" * isinstance(table.shape[0], int)
    return select(table, 0, index, f"index out of range for an embedding{rows}")


@decomposes(aten.index_select.default)
def index_select(tensor: Tensor, dim: int, index: Tensor) -> Tensor:
    if tensor.dim() == 0:
        return index_select(tensor[None], 0, index).squeeze(0)
    return select(tensor, axis(dim, tensor), index.flatten(), _out_of_range(tensor.shape[dim]))


@decomposes(aten.gather.default)
def gather(tensor: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if p.is_empty(index):
        return p.full(index.shape, 0, tensor.dtype)
    tensor, places = torch.atleast_1d(tensor), torch.atleast_1d(_long(index))
    coordinates = with_size(range(tensor.dim()), axis(dim, tensor), places)
    result = p.lookup(tensor, coordinates, places.shape, _out_of_range(tensor.shape[dim]))
    return p.reshape(result, index.shape)


@decomposes(aten.take)
def take(tensor: Tensor, index: Tensor) -> Tensor:
    size = tensor.numel()
    return select(tensor.flatten(), 0, from_end(index, size), _out_of_range(size))


def layout(indices: Indices) -> tuple[dict[int, Tensor], torch.Size, int]:
    """The index of each indexed dimension, their joint shape, and where it goes in the result."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("how many elements its mask picks depends on the data")
    adjacent = max(given) - min(given) + 1 == len(given)
    joint = torch.broadcast_shapes(*(index.shape for index in given.values()))
    return given, joint, min(given) if adjacent else 0


@decomposes(aten.index.Tensor)
def index(tensor: Tensor, indices: Indices, check: str = "index out of range") -> Tensor:
    given, joint, start = layout(indices)
    others = [dim for dim in range(tensor.dim()) if dim not in given]
    sizes = [tensor.shape[dim] for dim in others]
    coordinates: dict[int, Any] = {
        dim: place if place < start else place + len(joint) for place, dim in enumerate(others)
    }
    for dim, places in given.items():
        places = from_end(places, tensor.shape[dim])
        coordinates[dim] = p.reshape(places, [*places.shape] + [1] * (len(others) - start))
    ordered = [coordinates[dim] for dim in range(tensor.dim())]
    return p.lookup(tensor, ordered, [*sizes[:start], *joint, *sizes[start:]], check)


@decomposes(aten._unsafe_index.Tensor)
def trusted_index(tensor: Tensor, indices: Indices) -> Tensor:
    return index(tensor, indices, check="")


def _scatter(
    tensor: Tensor, dim: int, places: Tensor, updates: Tensor, how: str | None, keep: bool = True
) -> Tensor:
    """Write or reduce `updates` into `tensor` at `places` along `dim`, which broadcast to them.

    Each place looks through the updates for its own, so no two threads ever write one element.
    `keep` says whether the old value takes part in a reduction.
    """
    size, count, rank = tensor.shape[dim], updates.shape[dim], tensor.dim() + 1
    if p.is_empty(updates):
        return p.same(tensor)
    work = size * (updates if how else places).numel()
    limit = torch.sym_max(_SCATTER_WORK, FEW_UPDATES * tensor.numel())
    reason = f"PyTorch is faster at scattering {count} updates over {size} places"
    p.prefer_pytorch_unless(
        work <= _CALL_WORK + _LANES * (tensor.numel() + updates.numel()), reason
    )
    p.require(affordable(count <= FEW_UPDATES) or affordable(work <= limit), reason)
    hits = in_range(_long(places), size).unsqueeze(dim) == p.positions(size, dim, rank)

    def over_updates(kind: str, terms: Tensor) -> Tensor:
        chosen = torch.where(hits, terms, combiner(kind, terms.dtype)[1])
        return reduce(kind, chosen, [dim + 1]).squeeze(dim + 1)

    last = over_updates("max", p.positions(count, dim + 1, rank))
    if how is None:
        coordinates = with_size(range(tensor.dim()), dim, last.clamp(min=0))
        return torch.where(last >= 0, p.lookup(updates, coordinates, tensor.shape), tensor)
    kind, old = _REDUCTIONS.get(how, how), widen(tensor)
    new = over_updates(kind, widen(updates).unsqueeze(dim))
    if keep:
        new = PAIRWISE[kind](old, new)
    if how == "mean":
        terms = (hits.sum(dim + 1) + keep).clamp(min=1)
        new = new.div(terms, rounding_mode=None if tensor.is_floating_point() else "floor")
    return p.cast(new if keep else torch.where(last >= 0, new, old), tensor.dtype)


@decomposes(aten.scatter_reduce.two)
def scatter_reduce(
    tensor: Tensor,
    dim: int,
    places: Tensor,
    source: Tensor | Number,
    reduce: str | None = None,
    include_self: bool = True,
) -> Tensor:
    if p.is_empty(places):
        return p.same(tensor)
    target, places, dim = torch.atleast_1d(tensor), torch.atleast_1d(places), axis(dim, tensor)
    corner = [slice(size) for size in places.shape]
    updates = as_tensor(source, tensor.dtype)
    updates = updates[tuple(corner)] if updates.dim() else p.expand(updates, places.shape)
    # The indices may be smaller than the tensor in any dimension, and then only a corner changes.
    corner[dim] = slice(None)
    result = _scatter(target[tuple(corner)], dim, places, updates, reduce, include_self)
    for other in range(target.dim()):
        region = target[(slice(None),) * (other + 1) + tuple(corner[other + 1 :])]
        result = region.slice_scatter(result, other, 0, result.shape[other])
    return p.reshape(result, tensor.shape)


_scatters = aten.scatter
decomposes(_scatters.src, _scatters.value, _scatters.reduce, _scatters.value_reduce)(scatter_reduce)


@decomposes(aten.scatter_add.default)
def scatter_add(tensor: Tensor, dim: int, places: Tensor, source: Tensor) -> Tensor:
    return scatter_reduce(tensor, dim, places, source, "sum")


@decomposes(aten.index_reduce, aten.index_copy.default)
def index_reduce(
    tensor: Tensor,
    dim: int,
    places: Tensor,
    source: Tensor,
    how: str | None = None,
    include_self: bool = True,
) -> Tensor:
    target, dim = torch.atleast_1d(tensor), axis(dim, tensor)
    places = p.reshape(places, with_size([1] * target.dim(), dim, places.numel()))
    updates = p.reshape(source, with_size(target.shape, dim, places.numel()))
    return p.reshape(_scatter(target, dim, places, updates, how, include_self), tensor.shape)


@decomposes(aten.index_add.default)
def index_add(
    tensor: Tensor, dim: int, places: Tensor, source: Tensor, alpha: Number = 1
) -> Tensor:
    scaled = source if surely(alpha == 1) else source * as_tensor(alpha, source.dtype)
    return index_reduce(tensor, dim, places, scaled, "sum")


@decomposes(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(tensor: Tensor, dim: int, places: Tensor, value: Tensor | Number) -> Tensor:
    shape, dim = torch.atleast_1d(tensor).shape, axis(dim, tensor)
    source = p.expand(as_tensor(value, tensor.dtype), with_size(shape, dim, places.numel()))
    return index_reduce(tensor, dim, from_end(places, shape[dim]), source)


@decomposes(aten.index_put.default, aten._unsafe_index_put)
def index_put(tensor: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    values = p.cast(values, tensor.dtype)
    *skipped, mask = indices
    if mask is not None and mask.dtype == torch.bool and not any(i is not None for i in skipped):
        trailing = tensor.dim() - len(skipped) - mask.dim()
        if surely(values.numel() == 1) or values.dim() <= trailing:
            values = p.reshape(values, []) if surely(values.numel() == 1) else values
            mask = p.reshape(mask, [*mask.shape] + [1] * trailing)
            return torch.where(mask, tensor + values if accumulate else values, tensor)

    given, joint, start = layout(indices)
    others = [dim for dim in range(tensor.dim()) if dim not in given]
    order = [*others[:start], *given, *others[start:]]
    moved = tensor.permute(order)
    target = moved.flatten(start, start + len(given) - 1)
    places = p.full([], 0, torch.int64)
    for dim, along in given.items():
        size = tensor.shape[dim]
        places = places * size + in_range(from_end(along, size), size)
    places = p.reshape(places, with_size([1] * target.dim(), start, math.prod(joint)))
    updates = p.expand(values, with_size(target.shape, start, *joint))
    updates = p.reshape(updates, with_size(target.shape, start, math.prod(joint)))
    result = _scatter(target, start, places, updates, "sum" if accumulate else None)
    return p.reshape(result, moved.shape).permute([order.index(dim) for dim in range(len(order))])


@decomposes(aten.put)
def put(tensor: Tensor, places: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    result = index_put(tensor.flatten(), [places.flatten()], source.flatten(), accumulate)
    return p.reshape(result, tensor.shape)


@decomposes(aten.masked_scatter)
def masked_scatter(tensor: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    tensor, mask = torch.broadcast_tensors(tensor, mask)
    places = torch.where(mask, p.reshape(mask.flatten().cumsum(0), mask.shape) - 1, 0)
    taken = select(source.flatten(), 0, places, "masked_scatter's source has too few elements")
    return torch.where(mask, taken, tensor)


@decomposes(aten.one_hot)
def one_hot(classes: Tensor, count: int = -1) -> Tensor:
    if count < 0:
        raise Unsupported("its number of classes depends on the data")
    return _long(in_range(classes, count).unsqueeze(-1) == p.iota(count))


@decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    bounds: Tensor,
    values: Tensor | Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Eager's own bisection, step for step, so that NaN ends in the same place."""
    bounds = bounds if sorter is None else gather(bounds, -1, sorter)
    values = as_tensor(values, common_dtype(bounds, values))
    size = bounds.shape[-1]
    start, end = p.full(values.shape, 0, torch.int64), p.full(values.shape, size, torch.int64)
    for _ in range(size.bit_length()):
        middle = (start + end) >> 1
        coordinates = [*range(bounds.dim() - 1), middle.clamp(max=size - 1)]
        probe = p.lookup(bounds, coordinates, values.shape)
        lies_below = probe > values if right or side == "right" else probe >= values
        start = torch.where(~lies_below & (start < end), middle + 1, start)
        end = torch.where(lies_below, middle, end)
    return p.cast(start, torch.int32 if out_int32 else torch.int64)


@decomposes(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(values: Tensor | Number, bounds: Tensor, **options: Any) -> Tensor:
    return searchsorted(bounds, values, **options)


@decomposes(aten.isin.Tensor_Tensor)
def isin(
    items: Tensor, among: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    is_small = affordable(among.numel() <= FEW_UPDATES)
    if not (is_small or affordable(items.numel() * among.numel() <= _SCATTER_WORK)):
        raise Unsupported("PyTorch is faster at searching sets this large")
    found = (items.unsqueeze(-1) == among.flatten()).any(-1)
    return ~found if invert else found


@decomposes(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(tensor: Tensor, amounts: Sequence[int]) -> Tensor:
    """Whole rows are looked up and joined to their ends. PyTorch's form gathers each element."""
    if not all(isinstance(amount, int) and amount >= 0 for amount in amounts):
        return decompositions._reflection_pad(tensor, amounts)
    last = tensor.dim() - 1
    pairs = zip(amounts[::2], amounts[1::2], strict=True)
    for dim, (low, high) in zip(range(last, -1, -1), pairs, strict=False):
        size = tensor.shape[dim]
        p.require(max(low, high) < size, "it reflects more than it keeps")
        if dim == last:
            ends = narrow(tensor, dim, 1, low), narrow(tensor, dim, size - 1 - high, high)
            parts = [flip(ends[0], [dim]), tensor, flip(ends[1], [dim])]
        else:
            distance = torch.abs(p.iota(low + size + high) - low)
            from_end = (distance - (size - 1)).abs()
            parts = [select(part, dim, size - 1 - from_end, check="") for part in parts]
    return cat(parts, last)
