"""Reductions and scans."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlirpipe.import_.decompositions.table import axis, decomposes, widen, with_size
from mlirpipe.import_.decompositions.views import narrow, pad_dimension
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.linalg.primitives import Number, aten
from mlirpipe.import_.sizes.sym_numbers import likely, surely

Dims = int | Sequence[int] | None

_COMBINERS = {
    "sum": ("arith.addf", "arith.addi"),
    "prod": ("arith.mulf", "arith.muli"),
    "max": ("arith.maximumf", "arith.maxsi"),
    "min": ("arith.minimumf", "arith.minsi"),
}
PAIRWISE = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}
_LONG_SUM = 16_384
"""Longer sums are cut into pieces, which threads can share, and then those are added up."""
_SUM_BLOCK = 1024
_SCAN_BLOCK = 16
_GPU_SCAN_LEVELS = 2
"""One thread waits for memory at each step, so it is left only one in 256 of the elements."""


def combiner(kind: str, dtype: torch.dtype) -> tuple[str, Number]:
    """The arith op that reduces a wide dtype, and the value that it starts from."""
    limits = (-math.inf, math.inf)
    if not dtype.is_floating_point:
        limits = (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    identities = {"sum": 0, "prod": 1, "max": limits[0], "min": limits[1]}
    return _COMBINERS[kind][not dtype.is_floating_point], identities[kind]


def reduce(kind: str, tensor: Tensor, dims: Sequence[int]) -> Tensor:
    """Reduce a wide tensor over `dims`, counted from the front, and keep them with size 1."""
    shape = [1 if dim in dims else size for dim, size in enumerate(tensor.shape)]
    op, identity = combiner(kind, tensor.dtype)
    if p.is_empty(tensor):
        return p.full(shape, identity, tensor.dtype)
    if p.same_shape(shape, tensor.shape):
        return p.same(tensor)
    call: Any = (linalg_ops.reduce, tensor, list(dims), op, identity)
    if kind == "sum" and tensor.is_floating_point():
        call = (aten.sum.dim_IntList, tensor, list(dims), True, None)
    return p.emit(*call, shape=shape, dtype=tensor.dtype, computes=True)


def _axes(tensor: Tensor, dims: Dims) -> list[int]:
    """No dimensions at all stands for every one."""
    listed = [dims] if isinstance(dims, int) else dims or range(tensor.dim())
    return sorted(axis(dim, tensor) for dim in listed if tensor.dim())


def _count(tensor: Tensor, dims: Sequence[int]) -> int:
    return math.prod(tensor.shape[dim] for dim in dims)


def _finish(kept: Tensor, dims: Sequence[int], keepdim: bool, dtype: torch.dtype) -> Tensor:
    return p.cast(kept if keepdim else kept.squeeze(dims), dtype)


def _in_blocks(tensor: Tensor, dim: int, length: int, filler: Number) -> Tensor:
    """With `dim` split into blocks of `length`, of which the last is filled up."""
    size = tensor.shape[dim]
    count = (size + length - 1) // length
    padded = pad_dimension(tensor, dim, 0, count * length - size, filler)
    return p.reshape(padded, with_size(tensor.shape, dim, count, length))


def accurate_sum(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    is_short = likely(_count(tensor, dims) <= _LONG_SUM)
    if is_short or not tensor.is_floating_point() or p.is_empty(tensor):
        return reduce("sum", tensor, dims)
    last = dims[-1]
    size = tensor.shape[last]
    if likely(size <= _LONG_SUM):
        return accurate_sum(reduce("sum", tensor, [last]), dims[:-1])
    lengths = range(_SUM_BLOCK, 4 * _SUM_BLOCK) if isinstance(size, int) else ()
    length = next((n for n in lengths if size % n == 0), _SUM_BLOCK)  # It then needs no padding.
    blocks = reduce("sum", _in_blocks(tensor, last, length, 0), [last + 1])
    return accurate_sum(blocks.squeeze(last + 1), dims)


def mean_over(tensor: Tensor, dims: Sequence[int]) -> Tensor:
    return accurate_sum(tensor, dims) / _count(tensor, dims)


def _total_dtype(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (tensor.dtype if tensor.is_floating_point() else torch.int64)


@decomposes(aten.sum.default, aten.sum.dim_IntList)
def total(tensor: Tensor, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    dtype, axes = _total_dtype(tensor, dtype), _axes(tensor, dims)
    return _finish(accurate_sum(widen(p.cast(tensor, dtype)), axes), axes, keepdim, dtype)


@decomposes(aten.prod.default, aten.prod.dim_int)
def product(tensor: Tensor, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    dtype, axes = _total_dtype(tensor, dtype), _axes(tensor, dims)
    return _finish(reduce("prod", widen(p.cast(tensor, dtype)), axes), axes, keepdim, dtype)


@decomposes(aten.mean.default, aten.mean.dim)
def mean(tensor: Tensor, dims: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    dtype, axes = dtype or tensor.dtype, _axes(tensor, dims)
    wide = p.cast(tensor, torch.promote_types(dtype, torch.float32))
    return _finish(mean_over(wide, axes), axes, keepdim, dtype)


@decomposes(aten.var_mean.correction)
def var_mean(
    tensor: Tensor, dims: Dims = None, *, correction: Number | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes, wide = _axes(tensor, dims), widen(tensor)
    centre = mean_over(wide, axes)
    centred = wide - centre
    # Taking the centred values' own mean out cancels the rounding error of the first mean.
    centred = centred - mean_over(centred, axes)
    freedom = torch.sym_max(_count(tensor, axes) - (1 if correction is None else correction), 0)
    variance = accurate_sum(centred * centred, axes) / freedom
    return _finish(variance, axes, keepdim, tensor.dtype), _finish(
        centre, axes, keepdim, tensor.dtype
    )


@decomposes(aten.var.correction)
def var(tensor: Tensor, dims: Dims = None, **options: Any) -> Tensor:
    return var_mean(tensor, dims, **options)[0]


@decomposes(aten.std_mean.correction)
def std_mean(tensor: Tensor, dims: Dims = None, **options: Any) -> tuple[Tensor, Tensor]:
    variance, centre = var_mean(widen(tensor), dims, **options)
    return p.cast(variance.sqrt(), tensor.dtype), p.cast(centre, tensor.dtype)


@decomposes(aten.std.correction)
def std(tensor: Tensor, dims: Dims = None, **options: Any) -> Tensor:
    return std_mean(tensor, dims, **options)[0]


def _extreme(kind: str, tensor: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    axes = _axes(tensor, dims)
    p.require(_count(tensor, axes) > 0, "it reads a tensor with no elements")
    return _finish(reduce(kind, widen(tensor), axes), axes, keepdim, tensor.dtype)


def _extreme_with_index(
    kind: str, tensor: Tensor, dim: int, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    """NaN beats every number, and of equal elements the first wins."""
    if tensor.dim() == 0:
        return p.same(tensor), p.full([], 0, torch.int64)
    dim, wide = axis(dim, tensor), widen(tensor)
    p.require(tensor.shape[dim] > 0, "it reads a tensor with no elements")
    best = reduce(kind, wide, [dim])
    index = first_true((wide == best) | wide.isnan(), dim)
    return _finish(best, [dim], keepdim, tensor.dtype), _finish(index, [dim], keepdim, torch.int64)


def first_true(mask: Tensor, dim: int) -> Tensor:
    """The first position along `dim`, which is kept, where `mask` holds; its size if none."""
    size = mask.shape[dim]
    return reduce("min", torch.where(mask, p.positions(size, dim, mask.dim()), size), [dim])


def _extreme_index(
    kind: str, tensor: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    if dim is not None:
        return _extreme_with_index(kind, tensor, dim, keepdim)[1]
    index = _extreme_with_index(kind, tensor.flatten(), 0)[1]
    return p.reshape(index, [1] * tensor.dim()) if keepdim else index


def _truth(kind: str, tensor: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    """`any` and `all`. Here an empty list of dimensions reduces none."""
    axes = [] if dims in ([], ()) else _axes(tensor, dims)
    kept = reduce(kind, widen(p.cast(tensor, torch.bool)), axes) > 0
    return _finish(kept, axes, keepdim, torch.uint8 if tensor.dtype == torch.uint8 else torch.bool)


def scan(kind: str, tensor: Tensor, dim: int, levels: int = 0) -> Tensor:
    """Running totals of a wide tensor: within short blocks, and then across the blocks' totals.

    A run-time size gets so many `levels` of blocks, and what is left is scanned in turn.
    """
    size = tensor.shape[dim]
    identity = combiner(kind, tensor.dtype)[1]
    if not isinstance(size, int) and not levels:
        return _scan_by_rows(kind, tensor, dim)
    if isinstance(size, int) and size <= _SCAN_BLOCK:
        rank = tensor.dim() + 1
        earlier = p.positions(size, dim + 1, rank) <= p.positions(size, dim, rank)
        terms = torch.where(earlier, tensor.unsqueeze(dim), identity)
        return reduce(kind, terms, [dim + 1]).squeeze(dim + 1)
    within = scan(kind, _in_blocks(tensor, dim, _SCAN_BLOCK, identity), dim + 1)
    if kind == "sum" and tensor.is_floating_point():
        within = p.cast(within, torch.float64)  # As eager's running total is.
    across = scan(kind, within.narrow(dim + 1, _SCAN_BLOCK - 1, 1), dim, levels - 1)
    totals = PAIRWISE[kind](pad_dimension(across, dim, 1, -1, identity), within)
    return narrow(p.cast(totals, tensor.dtype).flatten(dim, dim + 1), dim, 0, size)


def _scan_by_rows(kind: str, tensor: Tensor, dim: int) -> Tensor:
    moved = tensor.movedim(dim, -1)
    rows = p.reshape(moved, [math.prod(moved.shape[:-1]), moved.shape[-1]])
    arguments = (rows, *combiner(kind, tensor.dtype))
    totals = p.emit(linalg_ops.running_totals, *arguments, shape=rows.shape, dtype=rows.dtype)
    return p.reshape(totals, moved.shape).movedim(-1, dim)


def _cumulative(
    kind: str, tensor: Tensor, dim: int, dtype: torch.dtype | None = None, on_cpu: bool = False
) -> Tensor:
    dtype = _total_dtype(tensor, dtype)
    tensor = p.cast(tensor, dtype)
    if p.is_empty(tensor) or surely(tensor.numel() == 1):
        return tensor
    wide, dim = widen(tensor), axis(dim, tensor)
    # Blocks multiply the work, which pays only if vectors can run across the rows.
    if on_cpu and likely(_count(wide, range(dim + 1, wide.dim())) == 1):
        return p.cast(_scan_by_rows(kind, wide, dim), dtype)
    if kind == "prod" and wide.is_floating_point():
        wide = p.cast(wide, torch.float64)  # Eager's running product does not overflow either.
    return p.cast(scan(kind, wide, dim, 0 if on_cpu else _GPU_SCAN_LEVELS), dtype)


def _running_extreme(kind: str, tensor: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`cummax` and `cummin`. Here the last of equal elements wins."""
    if p.is_empty(tensor) or surely(tensor.numel() == 1):
        return p.same(tensor), p.full(tensor.shape, 0, torch.int64)
    dim, wide = axis(dim, tensor), widen(tensor)
    best = scan(kind, wide, dim)
    places = p.positions(tensor.shape[dim], dim, tensor.dim())
    index = scan("max", torch.where((wide == best) | wide.isnan(), places, 0), dim)
    return p.cast(best, tensor.dtype), index


for _kind in ("max", "min"):
    _packet = getattr(aten, _kind)
    decomposes(getattr(aten, f"a{_kind}"), _packet.default)(partial(_extreme, _kind))
    decomposes(_packet.dim)(partial(_extreme_with_index, _kind))
    decomposes(getattr(aten, f"arg{_kind}"))(partial(_extreme_index, _kind))
    decomposes(getattr(aten, f"cum{_kind}").default)(partial(_running_extreme, _kind))
decomposes(aten.any.default, aten.any.dim, aten.any.dims)(partial(_truth, "max"))
decomposes(aten.all.default, aten.all.dim, aten.all.dims)(partial(_truth, "min"))
_SCANS = {aten.cumsum.default: "sum", aten.cumprod.default: "prod"}
for _op, _kind in _SCANS.items():
    decomposes(_op)(partial(_cumulative, _kind))
CPU_SCANS = {op: partial(_cumulative, kind, on_cpu=True) for op, kind in _SCANS.items()}
