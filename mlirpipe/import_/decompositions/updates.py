"""Scatters that write one piece after another. In place, they cost only what they touch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from mlirpipe.import_.decompositions import indexing
from mlirpipe.import_.decompositions.pointwise import as_tensor
from mlirpipe.import_.decompositions.table import axis, with_size
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.linalg.primitives import Number, aten


def _scattered(tensor: Tensor, places: dict[int, Tensor], updates: Tensor) -> Tensor:
    """`places` has each update's coordinate, by dim. The first dims of `updates` list them."""
    if p.is_empty(updates):
        return p.same(tensor)
    joint = torch.broadcast_shapes(*(place.shape for place in places.values()))
    count = math.prod(joint)
    columns = [p.reshape(p.expand(place, joint), [count, 1]) for place in places.values()]
    piece = [1 if dim in places else size for dim, size in enumerate(tensor.shape)]
    p.require(all(tensor.shape[dim] > 0 for dim in places), "it writes a tensor with no elements")
    source = p.reshape(p.cast(updates, tensor.dtype), [count, *piece])
    arguments = (tensor, source, torch.cat(columns, 1), list(places))
    return p.emit(linalg_ops.scatter, *arguments, shape=tensor.shape, dtype=tensor.dtype)


def _checked(places: Tensor, size: int) -> Tensor:
    return indexing.in_range(p.cast(places, torch.int64), size)


def index_copy(tensor: Tensor, dim: int, places: Tensor, source: Tensor) -> Tensor:
    dim = axis(dim, tensor)
    source = p.reshape(source, with_size(tensor.shape, dim, places.numel()))
    return _scattered(tensor, {dim: _checked(places, tensor.shape[dim])}, source.movedim(dim, 0))


def index_put(
    tensor: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    if accumulate or any(index is not None and index.dtype == torch.bool for index in indices):
        return indexing.index_put(tensor, indices, values, accumulate)
    given, joint, start = indexing.layout(indices)
    others = [size for dim, size in enumerate(tensor.shape) if dim not in given]
    updates = p.expand(values, [*others[:start], *joint, *others[start:]])
    updates = updates.movedim(list(range(start, start + len(joint))), list(range(len(joint))))
    places = {
        dim: _checked(indexing.from_end(index, tensor.shape[dim]), tensor.shape[dim])
        for dim, index in given.items()
    }
    return _scattered(tensor, places, updates)


def scatter(tensor: Tensor, dim: int, index: Tensor, source: Tensor | Number) -> Tensor:
    if index.dim() != tensor.dim():
        return indexing.scatter_reduce(tensor, dim, index, source)
    dim, updates = axis(dim, tensor), as_tensor(source, tensor.dtype)
    corner = tuple(slice(size) for size in index.shape)
    updates = updates[corner] if updates.dim() else p.expand(updates, index.shape)
    places = {d: p.positions(size, d, index.dim()) for d, size in enumerate(index.shape)}
    return _scattered(tensor, places | {dim: _checked(index, tensor.shape[dim])}, updates)


SCATTERS: dict[OpOverload, Callable[..., Any]] = {
    aten.index_copy.default: index_copy,
    aten.index_put.default: index_put,
    aten.scatter.src: scatter,
    aten.scatter.value: scatter,
}
"""For targets with at least one dimension."""
