"""Scatters that write or add one piece after another. In place, they cost only what they touch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from mlirpipe.import_.decompositions import indexing
from mlirpipe.import_.decompositions.pointwise import as_tensor
from mlirpipe.import_.decompositions.table import axis, widen, with_size
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.linalg.primitives import Number, aten


def _scattered(
    tensor: Tensor, places: dict[int, Tensor], updates: Tensor, adds: bool = False
) -> Tensor:
    """`places` has each update's coordinate, by dim. The first dims of `updates` list them."""
    if p.is_empty(updates):
        return p.same(tensor)
    joint = torch.broadcast_shapes(*(place.shape for place in places.values()))
    count = math.prod(joint)
    columns = [p.reshape(p.expand(place, joint), [count, 1]) for place in places.values()]
    piece = [1 if dim in places else size for dim, size in enumerate(tensor.shape)]
    p.require(all(tensor.shape[dim] > 0 for dim in places), "it writes a tensor with no elements")
    target = widen(tensor) if adds else tensor
    source = p.reshape(p.cast(updates, target.dtype), [count, *piece])
    arguments = (target, source, torch.cat(columns, 1), list(places), adds)
    result = p.emit(linalg_ops.scatter, *arguments, shape=target.shape, dtype=target.dtype)
    return p.cast(result, tensor.dtype)


def _checked(places: Tensor, size: int) -> Tensor:
    return indexing.in_range(p.cast(places, torch.int64), size)


def index_copy(
    tensor: Tensor, dim: int, places: Tensor, source: Tensor, adds: bool = False
) -> Tensor:
    dim = axis(dim, tensor)
    source = p.reshape(source, with_size(tensor.shape, dim, places.numel()))
    checked = _checked(places, tensor.shape[dim])
    return _scattered(tensor, {dim: checked}, source.movedim(dim, 0), adds)


def index_add(
    tensor: Tensor, dim: int, places: Tensor, source: Tensor, alpha: Number = 1
) -> Tensor:
    return index_copy(tensor, dim, places, widen(source) * alpha, adds=True)


def index_put(
    tensor: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    adds: bool = False,
) -> Tensor:
    has_mask = any(index is not None and index.dtype == torch.bool for index in indices)
    if has_mask or accumulate != adds:
        return indexing.index_put(tensor, indices, values, accumulate)
    given, joint, start = indexing.layout(indices)
    others = [size for dim, size in enumerate(tensor.shape) if dim not in given]
    updates = p.expand(values, [*others[:start], *joint, *others[start:]])
    updates = updates.movedim(list(range(start, start + len(joint))), list(range(len(joint))))
    places = {
        dim: _checked(indexing.from_end(index, tensor.shape[dim]), tensor.shape[dim])
        for dim, index in given.items()
    }
    return _scattered(tensor, places, updates, adds)


def scatter(
    tensor: Tensor, dim: int, index: Tensor, source: Tensor | Number, adds: bool = False
) -> Tensor:
    if index.dim() != tensor.dim():
        return indexing.scatter_reduce(tensor, dim, index, source, "sum" if adds else None)
    dim, updates = axis(dim, tensor), as_tensor(source, tensor.dtype)
    corner = tuple(slice(size) for size in index.shape)
    updates = updates[corner] if updates.dim() else p.expand(updates, index.shape)
    places = {d: p.positions(size, d, index.dim()) for d, size in enumerate(index.shape)}
    return _scattered(tensor, places | {dim: _checked(index, tensor.shape[dim])}, updates, adds)


def embedding_gradient(
    gradient: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    """The forward pass has checked the indices. Eager skips any that is out of range, as here."""
    given = p.cast(indices, torch.int64).flatten()
    terms = p.reshape(widen(gradient), [given.numel(), gradient.shape[-1]])
    places = given.clamp(0, rows - 1)
    is_used = (places == given) & (given != padding)
    if by_frequency:
        counts = _scattered(p.full([rows], 0, terms.dtype), {0: places}, is_used, adds=True)
        terms = terms / indexing.select(counts, 0, places, check="")[:, None]
    zeros = p.full([rows, terms.shape[1]], 0, terms.dtype)
    sums = _scattered(zeros, {0: places}, torch.where(is_used[:, None], terms, 0), adds=True)
    return p.cast(sums, gradient.dtype)


SCATTERS: dict[OpOverload, Callable[..., Any]] = {
    aten.index_copy.default: index_copy,
    aten.index_put.default: index_put,
    aten.scatter.src: scatter,
    aten.scatter.value: scatter,
}
"""For targets with at least one dimension."""

ATOMIC_SUMS: dict[OpOverload, Callable[..., Any]] = {
    aten.embedding_dense_backward.default: embedding_gradient,
    aten.index_add.default: index_add,
    aten.index_put.default: partial(index_put, adds=True),
    aten.scatter_add.default: partial(scatter, adds=True),
}
"""The same for floats on a GPU, which adds the pieces in any order."""
