"""Ops that make, copy or rearrange tensors without arithmetic."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import infer_size

from mlirpipe.import_.decompositions.pointwise import as_tensor, common_dtype
from mlirpipe.import_.decompositions.table import axis, decomposes, with_size
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.linalg.primitives import Number, aten
from mlirpipe.import_.sizes.sym_numbers import surely
from mlirpipe.import_.sizes.symbols import Unsupported

prims = torch.ops.prims
_MANY_PARTS = 64
"""A kernel finds the part for each tile by bisection, which with more costs more than the copy."""
_BEYOND_ANY_SIZE = 1 << 62
"""As the end of `x[1:]` is in a trace."""


@decomposes(
    aten.alias, aten.detach, aten.detach_copy, aten.clone, aten.lift_fresh, aten.lift_fresh_copy
)
def identity(tensor: Tensor, **_layout: Any) -> Tensor:
    return p.same(tensor)


@decomposes(aten._to_copy, prims.convert_element_type)
def convert(tensor: Tensor, dtype: torch.dtype | None = None, **_layout: Any) -> Tensor:
    return p.cast(tensor, dtype or tensor.dtype)


@decomposes(aten.copy.default)
def copy(target: Tensor, source: Tensor | Number, non_blocking: bool = False) -> Tensor:
    return p.expand(as_tensor(source, target.dtype), target.shape)


decomposes(aten.fill)(copy)


@decomposes(aten.view.default, aten._unsafe_view, aten.reshape.default, aten._reshape_alias)
def reshape(tensor: Tensor, shape: Sequence[int], _strides: Any = None) -> Tensor:
    return p.reshape(tensor, infer_size(shape, tensor.numel()))


@decomposes(aten.view.dtype)
def reinterpret(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize != tensor.dtype.itemsize or torch.bool in (dtype, tensor.dtype):
        raise Unsupported("it reinterprets elements as ones of another size")
    return p.emit(linalg_ops.scalar_op, "arith.bitcast", tensor, shape=tensor.shape, dtype=dtype)


@decomposes(aten.unsqueeze)
def unsqueeze(tensor: Tensor, dim: int) -> Tensor:
    dim %= tensor.dim() + 1
    return p.reshape(tensor, [*tensor.shape[:dim], 1, *tensor.shape[dim:]])


@decomposes(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, prims.squeeze)
def squeeze(tensor: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    listed = range(tensor.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    dropped = {axis(dim, tensor) for dim in listed}
    sizes = enumerate(tensor.shape)
    return p.reshape(tensor, [size for dim, size in sizes if dim not in dropped or size != 1])


@decomposes(aten.permute)
def permute(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    order = [axis(dim, tensor) for dim in dims]
    shape = [tensor.shape[dim] for dim in order]
    moved = [dim for dim in order if not surely(tensor.shape[dim] == 1)]
    if moved == sorted(moved):
        return p.reshape(tensor, shape)
    return p.emit(aten.permute.default, tensor, order, shape=shape, dtype=tensor.dtype)


@decomposes(aten.transpose.int)
def transpose(tensor: Tensor, first: int, second: int) -> Tensor:
    first, second = axis(first, tensor), axis(second, tensor)
    swap = {first: second, second: first}
    return permute(tensor, [swap.get(dim, dim) for dim in range(tensor.dim())])


@decomposes(aten.t)
def transpose_matrix(tensor: Tensor) -> Tensor:
    return transpose(tensor, 0, -1)


@decomposes(aten.expand)
def expand(tensor: Tensor, sizes: Sequence[int], *, implicit: bool = False) -> Tensor:
    shape = [
        tensor.shape[dim] if size == -1 else size for dim, size in enumerate(sizes, -len(sizes))
    ]
    return p.expand(tensor, shape)


@decomposes(aten.repeat)
def repeat(tensor: Tensor, repeats: Sequence[int]) -> Tensor:
    sizes = [1] * (len(repeats) - tensor.dim()) + list(tensor.shape)
    pairs = list(zip(repeats, sizes, strict=True))
    spaced = p.reshape(tensor, [item for size in sizes for item in (1, size)])
    tiled = p.expand(spaced, [item for pair in pairs for item in pair])
    return p.reshape(tiled, [count * size for count, size in pairs])


@decomposes(aten.repeat_interleave.self_int)
def repeat_interleave(tensor: Tensor, count: int, dim: int | None = None, **_size: Any) -> Tensor:
    tensor, dim = (tensor.flatten(), 0) if dim is None else (tensor, axis(dim, tensor))
    size = tensor.shape[dim]
    copies = p.expand(unsqueeze(tensor, dim + 1), with_size(tensor.shape, dim, size, count))
    return p.reshape(copies, with_size(tensor.shape, dim, size * count))


def slice_bounds(size: int, start: int | None, end: int | None, step: int) -> tuple[int, int]:
    """The first position that a slice takes, and how many it takes."""

    def clamped(place: int) -> int:
        if isinstance(place, int) and abs(place) >= _BEYOND_ANY_SIZE:
            return size if place > 0 else 0
        return torch.sym_min(place, size) if place >= 0 else torch.sym_max(place + size, 0)

    first, last = clamped(0 if start is None else start), size if end is None else clamped(end)
    return first, (torch.sym_max(last - first, 0) + step - 1) // step


def _position(index: int, size: int) -> int:
    index = index if index >= 0 else index + size
    p.require(index >= 0 and index < size, "its index is out of range")
    return index


def narrow(tensor: Tensor, dim: int, first: int, count: int, step: int = 1) -> Tensor:
    if surely(count == tensor.shape[dim]):
        return p.same(tensor)
    starts = with_size([0] * tensor.dim(), dim, first)
    steps = with_size([1] * tensor.dim(), dim, 1 if surely(count == 1) else int(step))
    shape = with_size(tensor.shape, dim, count)
    return p.emit(linalg_ops.extract_slice, tensor, starts, steps, shape=shape, dtype=tensor.dtype)


@decomposes(aten.slice.Tensor)
def take_slice(
    tensor: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    dim = axis(dim, tensor)
    return narrow(tensor, dim, *slice_bounds(tensor.shape[dim], start, end, step), step)


@decomposes(aten.select.int)
def select(tensor: Tensor, dim: int, index: int) -> Tensor:
    dim = axis(dim, tensor)
    taken = narrow(tensor, dim, _position(index, tensor.shape[dim]), 1)
    return p.reshape(taken, with_size(tensor.shape, dim))


@decomposes(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def split_with_sizes(tensor: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    starts = [sum(sizes[:index]) for index in range(len(sizes) + 1)]
    p.require(starts[-1] == tensor.shape[dim] and all(size >= 0 for size in sizes))
    return [narrow(tensor, axis(dim, tensor), *part) for part in zip(starts, sizes, strict=False)]


@decomposes(aten.unsafe_split.Tensor)
def split_apart(tensor: Tensor, size: int, dim: int = 0) -> list[Tensor]:
    """Its callers write to each part, and promise not to read the whole again."""
    return [p.same(part) for part in tensor.split(size, dim)]


@decomposes(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    dtype = tensors[0].dtype
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    # A 1-D empty tensor may be joined to one of any shape.
    shaped = [tensor for tensor in tensors if not p.same_shape(tensor.shape, [0])] or tensors
    dim = axis(dim, shaped[0])
    shape = with_size(shaped[0].shape, dim, sum(tensor.shape[dim] for tensor in shaped))
    parts = [p.cast(tensor, dtype) for tensor in shaped if not p.is_empty(tensor)]
    p.require(all(with_size(x.shape, dim) == with_size(shape, dim) for x in parts))
    if len(parts) == 1:
        return parts[0]
    reason = f"PyTorch is faster at joining {len(parts)} tensors"
    p.prefer_pytorch_unless(len(parts) <= _MANY_PARTS, reason)
    return p.emit(aten.cat.default, parts, dim, shape=shape, dtype=dtype)


@decomposes(aten.constant_pad_nd)
def pad(tensor: Tensor, amounts: Sequence[int], value: Number = 0) -> Tensor:
    """`amounts` holds a pair for each dimension, from the last. A negative one crops."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    pairs = [(0, 0)] * (tensor.dim() - len(pairs)) + pairs[::-1]
    shape = [size + low + high for size, (low, high) in zip(tensor.shape, pairs, strict=True)]
    for dim, (low, high) in enumerate(pairs):
        end = torch.sym_max(tensor.shape[dim] + torch.sym_min(high, 0), 0)
        tensor = take_slice(tensor, dim, torch.sym_max(-low, 0), end)
    if p.is_empty(tensor):
        return p.full(shape, value, tensor.dtype)
    if p.same_shape(tensor.shape, shape):
        return p.same(tensor)
    lows = [torch.sym_max(low, 0) for low, _ in pairs]
    highs = [total - size - low for total, size, low in zip(shape, tensor.shape, lows, strict=True)]
    arguments = (tensor, lows, highs, p.as_element(value, tensor.dtype))
    return p.emit(linalg_ops.pad, *arguments, shape=shape, dtype=tensor.dtype)


def pad_dimension(tensor: Tensor, dim: int, low: int, high: int, value: Number = 0) -> Tensor:
    return pad(tensor, [0, 0] * (tensor.dim() - 1 - axis(dim, tensor)) + [low, high], value)


@decomposes(aten.slice_scatter)
def slice_scatter(
    tensor: Tensor,
    source: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    dim = axis(dim, tensor)
    first, count = slice_bounds(tensor.shape[dim], start, end, step)
    if surely(count == 0):
        return p.same(tensor)
    source = p.expand(p.cast(source, tensor.dtype), with_size(tensor.shape, dim, count))
    if surely(count == tensor.shape[dim]):
        return source
    starts = with_size([0] * tensor.dim(), dim, first)
    return inserted(tensor, source, starts, with_size([1] * tensor.dim(), dim, int(step)))


def inserted(tensor: Tensor, source: Tensor, starts: list[int], steps: list[int]) -> Tensor:
    """`tensor` with `source`, which has the same rank, written from `starts` on."""
    arguments = (tensor, source, starts, list(source.shape), steps)
    return p.emit(linalg_ops.insert_slice, *arguments, shape=tensor.shape, dtype=tensor.dtype)


@decomposes(aten.select_scatter)
def select_scatter(tensor: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    dim, index = axis(dim, tensor), _position(index, tensor.shape[dim])
    source = p.expand(source, with_size(tensor.shape, dim))
    return slice_scatter(tensor, unsqueeze(source, dim), dim, index, index + 1)


@decomposes(aten.diagonal_scatter)
def diagonal_scatter(
    tensor: Tensor, source: Tensor, offset: int = 0, first: int = 0, second: int = 1
) -> Tensor:
    if p.is_empty(source):
        return p.same(tensor)
    moved = tensor.movedim((first, second), (-2, -1))
    rows, columns = moved.shape[-2:]
    start = max(-offset, 0)
    by_row = pad(p.cast(source, tensor.dtype), [start, rows - start - source.shape[-1]])
    on_diagonal = p.iota(columns) - p.iota(rows)[:, None] == offset
    return torch.where(on_diagonal, by_row[..., None], moved).movedim((-2, -1), (first, second))


@decomposes(aten.pad)
def pad_in_mode(
    tensor: Tensor, amounts: Sequence[int], mode: str = "constant", *value: Any
) -> Tensor:
    if mode != "circular":
        return aten.pad.default.decompose(tensor, amounts, mode, *value)
    for back, (low, high) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        middle = pad_dimension(tensor, -back, min(low, 0), min(high, 0))
        size, low, high = middle.shape[-back], max(low, 0), max(high, 0)
        if max(low, high) > size:
            raise Unsupported("it wraps around more than it keeps")
        ends = take_slice(middle, -back, size - low), take_slice(middle, -back, 0, high)
        tensor = cat([ends[0], middle, ends[1]], -back)
    return tensor


@decomposes(aten.flip)
def flip(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = [axis(dim, tensor) for dim in dims if tensor.dim()]
    flipped = sorted(dim for dim in flipped if not surely(tensor.shape[dim] <= 1))
    if not flipped:
        return p.same(tensor)
    return p.emit(aten.flip.default, tensor, flipped, shape=tensor.shape, dtype=tensor.dtype)


@decomposes(aten.as_strided)
def as_strided(
    tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Tensor:
    """Only for decompositions: they take strides from traced tensors, which are contiguous."""
    place: Tensor = p.full([], offset or 0, torch.int64)
    for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        place = place + p.positions(size, dim, len(shape)) * stride
    return p.lookup(tensor.flatten(), [place], shape)


@decomposes(aten.full.default)
def full(shape: Sequence[int], value: Number, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return p.full(shape, value, dtype or common_dtype(value))


@decomposes(aten.scalar_tensor)
def scalar_tensor(value: Number, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return p.full([], value, dtype or torch.get_default_dtype())


@decomposes(aten.empty.memory_format, aten.empty_strided, aten.empty_permuted)
def empty(
    shape: Sequence[int], *_layout: Any, dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    return p.full(shape, 0, dtype or torch.get_default_dtype())


@decomposes(aten.full_like)
def full_like(tensor: Tensor, value: Number, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return p.full(tensor.shape, value, dtype or tensor.dtype)


@decomposes(aten.zeros_like, aten.empty_like, aten.zero)
def zeros_like(tensor: Tensor, **options: Any) -> Tensor:
    return full_like(tensor, 0, **options)


@decomposes(aten.ones_like)
def ones_like(tensor: Tensor, **options: Any) -> Tensor:
    return full_like(tensor, 1, **options)


@decomposes(aten.arange)
def arange(*bounds: Number, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    steps: Tensor = p.iota(torch.sym_max(math.ceil((end - start) / step), 0))
    if dtype is not None and not dtype.is_floating_point:  # Eager then counts in whole steps.
        start, step = torch.sym_int(start), torch.sym_int(step)
    elif any(isinstance(bound, float | torch.SymFloat) for bound in bounds):
        steps = p.cast(steps, torch.float64)
    steps = steps if surely(step == 1) else steps * step
    return p.cast(steps if surely(start == 0) else steps + start, dtype or common_dtype(*bounds))


@decomposes(prims.iota)
def iota(length: int, *, start: int, step: int, dtype: torch.dtype, **_: Any) -> Tensor:
    return arange(start, start + length * step, step, dtype=dtype)
