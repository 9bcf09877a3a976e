"""Pooling in one, two and three dimensions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlirpipe.import_.decompositions.reductions import combiner, mean_over, reduce
from mlirpipe.import_.decompositions.table import decomposes, per_dimension, widen
from mlirpipe.import_.decompositions.views import pad
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.linalg.primitives import aten
from mlirpipe.sizes import is_static


@dataclass(frozen=True)
class _Slide:
    """How a window moves along one dimension."""

    size: int
    taps: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def reach(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def count(self) -> int:
        room = self.size + 2 * self.padding - self.reach
        if not self.ceil_mode:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        # The last window must start inside the input or its leading padding.
        return torch.sym_min(count, -(-(self.size + self.padding) // self.stride))

    @property
    def overhang(self) -> int:
        end = (self.count - 1) * self.stride + self.reach - self.size - self.padding
        # More padding than the last window reads does no harm, and keeps the amount fixed.
        most = self.padding + (self.stride - 1) * self.ceil_mode
        return max(end, 0) if isinstance(end, int) else most

    def starts(self) -> Tensor:
        return p.iota(self.count) * self.stride - self.padding

    def places(self) -> Tensor:
        """The position of each tap of each window. Those in the padding are out of range."""
        return self.starts()[:, None] + p.iota(self.taps) * self.dilation


def _slides(
    rank: int,
    tensor: Tensor,
    window: Sequence[int],
    strides: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilations: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[_Slide]:
    columns = (
        per_dimension(item, rank) for item in (window, strides or window, padding, dilations)
    )
    rows = zip(tensor.shape[-rank:], *columns, [ceil_mode] * rank, strict=True)
    return [_Slide(*row) for row in rows]


def _pool(kind: str, wide: Tensor, slides: list[_Slide]) -> Tensor:
    op, identity = combiner(kind, wide.dtype)
    amounts = [amount for slide in reversed(slides) for amount in (slide.padding, slide.overhang)]
    shape = [*wide.shape[: -len(slides)], *(slide.count for slide in slides)]
    p.require(all(slide.count > 0 for slide in slides), "its window is larger than its input")
    window = [slide.taps for slide in slides]
    steps = [int(slide.stride) for slide in slides], [int(slide.dilation) for slide in slides]
    arguments = (pad(wide, amounts, identity), window, *steps, op, identity)
    return p.emit(linalg_ops.pool, *arguments, shape=shape, dtype=wide.dtype, computes=True)


def _windows(tensor: Tensor, places: list[Tensor], valid: list[Tensor]) -> tuple[Tensor, ...]:
    """Every window laid out as [..., *windows, *taps]: elements, validity and flat positions.

    `places` and `valid` have a [windows, taps] table for each pooled dimension.
    """
    rank = len(places)
    coordinates: list[Any] = list(range(tensor.dim() - rank))
    inside, flat = p.full([], True, torch.bool), p.full([], 0, torch.int64)
    for dim, size in enumerate(tensor.shape[-rank:]):
        shape = [1] * (2 * rank)
        shape[dim], shape[rank + dim] = places[dim].shape
        coordinates.append(p.reshape(places[dim], shape).clamp(0, size - 1))
        inside, flat = inside & p.reshape(valid[dim], shape), flat * size + coordinates[-1]
    return p.lookup(tensor, coordinates, [*tensor.shape[:-rank], *flat.shape]), inside, flat


def _max_with_index(wide: Tensor, places: list[Tensor], valid: list[Tensor]) -> tuple[Tensor, ...]:
    """Eager keeps the first of equal maxima, but the last NaN."""
    items, inside, flat = _windows(wide, places, valid)
    taps = list(range(wide.dim(), items.dim()))
    best = reduce("max", torch.where(inside, items, combiner("max", wide.dtype)[1]), taps)
    index = reduce("min", torch.where(inside & (items == best), flat, wide.numel()), taps)
    if wide.is_floating_point():
        last_nan = reduce("max", torch.where(inside & items.isnan(), flat, 0), taps)
        index = torch.where(best.isnan(), last_nan, index)
    return best.squeeze(taps), index.squeeze(taps)


def _max_pool(rank: int, tensor: Tensor, *geometry: Any) -> Tensor:
    return p.cast(_pool("max", widen(tensor), _slides(rank, tensor, *geometry)), tensor.dtype)


def _max_pool_with_indices(rank: int, tensor: Tensor, *geometry: Any) -> tuple[Tensor, Tensor]:
    slides = _slides(rank, tensor, *geometry)
    places = [slide.places() for slide in slides]
    valid = [(at >= 0) & (at < slide.size) for at, slide in zip(places, slides, strict=True)]
    return _max_pool(rank, tensor, *geometry), _max_with_index(widen(tensor), places, valid)[1]


def _covering_windows(slides: list[_Slide]) -> tuple[list[Tensor], list[Tensor]]:
    """For each element of the input, the windows whose reach it lies in."""
    places, valid = [], []
    for slide in slides:
        padded = p.iota(slide.size)[:, None] + slide.padding
        windows = padded // slide.stride - p.iota(-(-slide.reach // slide.stride))
        reached = padded - windows * slide.stride < slide.reach
        places.append(windows)
        valid.append(reached & (windows >= 0) & (windows < slide.count))
    return places, valid


def _max_pool_backward(rank: int, gradient: Tensor, tensor: Tensor, *rest: Any) -> Tensor:
    *geometry, indices = rest
    windows = _covering_windows(_slides(rank, tensor, *geometry))
    return _collect_as_maximum(gradient, tensor, indices, *windows)


def _collect_as_maximum(
    gradient: Tensor, tensor: Tensor, indices: Tensor, places: list[Tensor], valid: list[Tensor]
) -> Tensor:
    """Each element collects from those of its windows in which it was the maximum."""
    rank = len(places)
    shares, inside, _ = _windows(widen(gradient), places, valid)
    sizes = tensor.shape[-rank:]
    own = p.reshape(p.iota(math.prod(sizes)), [*sizes] + [1] * rank)
    won = inside & (_windows(indices, places, valid)[0] == own)
    return p.cast(torch.where(won, shares, 0).sum(list(range(-rank, 0))), tensor.dtype)


def _window_sizes(slides: list[_Slide], count_include_pad: bool) -> Tensor | int:
    """What each window is divided by: a plain number unless those at the borders differ."""
    divisor: Any = 1
    for dim, slide in enumerate(slides):
        margin = slide.padding if count_include_pad else 0
        if slide.padding <= margin and slide.overhang <= margin:
            divisor = divisor * slide.taps
            continue
        starts = slide.starts()
        counted = (starts + slide.taps).clamp(max=slide.size + margin) - starts.clamp(min=-margin)
        divisor = divisor * p.reshape(counted, [slide.count] + [1] * (len(slides) - 1 - dim))
    return divisor


def _average_pool(
    rank: int,
    tensor: Tensor,
    window: Sequence[int],
    strides: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    slides = _slides(rank, tensor, window, strides, padding, (1,), ceil_mode)
    divisor = divisor_override or _window_sizes(slides, count_include_pad)
    rounding = None if tensor.is_floating_point() else "trunc"
    sums = _pool("sum", widen(tensor), slides)
    return p.cast(sums.div(divisor, rounding_mode=rounding), tensor.dtype)


def _average_pool_backward(
    rank: int,
    gradient: Tensor,
    tensor: Tensor,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    slides = _slides(rank, tensor, window, strides, padding, (1,), ceil_mode)
    each = widen(gradient) / (divisor_override or _window_sizes(slides, count_include_pad))
    shares, inside, _ = _windows(each, *_covering_windows(slides))
    return p.cast(torch.where(inside, shares, 0).sum(list(range(-rank, 0))), tensor.dtype)


def _adaptive_windows(tensor: Tensor, counts: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
    places, valid = [], []
    for size, count in zip(tensor.shape[-len(counts) :], counts, strict=True):
        taps = size // count + 2
        if is_static(*p.sizes_of([size, count])):
            taps = max(-(-(n + 1) * size // count) - n * size // count for n in range(count))
        index = p.iota(count)[:, None]
        places.append(index * size // count + p.iota(taps))
        valid.append(places[-1] * count < (index + 1) * size)
    return places, valid


def _adaptive_average_pool(rank: int, tensor: Tensor, counts: Sequence[int]) -> Tensor:
    counts, sizes = per_dimension(counts, rank), tensor.shape[-rank:]
    if 0 in p.sizes_of(counts):
        return p.full([*tensor.shape[:-rank], *counts], 0, tensor.dtype)
    if set(p.sizes_of(counts)) == {1}:
        return p.cast(mean_over(widen(tensor), range(tensor.dim())[-rank:]), tensor.dtype)
    window = [size // count for size, count in zip(sizes, counts, strict=True)]
    covered = [taps * count for taps, count in zip(window, counts, strict=True)]
    if is_static(*p.sizes_of(window)) and p.same_shape(covered, sizes):
        return _average_pool(rank, tensor, window)
    items, inside, _ = _windows(widen(tensor), *_adaptive_windows(tensor, counts))
    taps = list(range(-rank, 0))
    return p.cast(torch.where(inside, items, 0).sum(taps) / inside.sum(taps), tensor.dtype)


def _adaptive_max_pool(rank: int, tensor: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    windows = _adaptive_windows(tensor, per_dimension(counts, rank))
    best, index = _max_with_index(widen(tensor), *windows)
    return p.cast(best, tensor.dtype), index


def _adaptive_average_pool_backward(rank: int, gradient: Tensor, tensor: Tensor) -> Tensor:
    """The windows that an element lies in are its own window, in a pool that goes the other way."""
    counts, each = gradient.shape[-rank:], widen(gradient)
    for dim, valid in enumerate(_adaptive_windows(tensor, counts)[1]):
        each = each / p.reshape(valid.sum(1), [counts[dim]] + [1] * (rank - 1 - dim))
    shares, inside, _ = _windows(each, *_adaptive_windows(gradient, tensor.shape[-rank:]))
    return p.cast(torch.where(inside, shares, 0).sum(list(range(-rank, 0))), tensor.dtype)


def _adaptive_max_pool_backward(
    rank: int, gradient: Tensor, tensor: Tensor, indices: Tensor
) -> Tensor:
    windows = _adaptive_windows(gradient, tensor.shape[-rank:])
    return _collect_as_maximum(gradient, tensor, indices, *windows)


for _rank in (1, 2, 3):
    for _name, _function in (
        ("max_pool{}d", _max_pool),
        ("max_pool{}d_with_indices", _max_pool_with_indices),
        ("max_pool{}d_with_indices_backward", _max_pool_backward),
        ("avg_pool{}d", _average_pool),
        ("avg_pool{}d_backward", _average_pool_backward),
        ("adaptive_avg_pool{}d", _adaptive_average_pool),
        ("_adaptive_avg_pool{}d", _adaptive_average_pool),
        ("_adaptive_avg_pool{}d_backward", _adaptive_average_pool_backward),
        ("adaptive_max_pool{}d", _adaptive_max_pool),
        ("adaptive_max_pool{}d_backward", _adaptive_max_pool_backward),
    ):
        if hasattr(aten, _name.format(_rank)):
            decomposes(getattr(aten, _name.format(_rank)))(partial(_function, _rank))
