"""Softmax and the normalisations, in the plain forms that the compiler fuses by row."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mlirpipe.import_.decompositions.reductions import accurate_sum, mean_over, reduce
from mlirpipe.import_.decompositions.table import axis, decomposes, widen
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.linalg.primitives import aten
from mlirpipe.import_.sizes.sym_numbers import surely
from mlirpipe.import_.sizes.symbols import Unsupported
from mlirpipe.sizes import is_static

_BAND_SIZES = range(128, 2048)
_MANY_GROUPS, _LARGE_GROUP = 64, 1 << 16


def _shifted(tensor: Tensor, dim: int) -> tuple[Tensor, Tensor, list[int]]:
    dims = [axis(dim, tensor)] if tensor.dim() else []
    wide = widen(tensor)
    peak = reduce("max", wide, dims)
    return wide - peak, peak, dims


@decomposes(aten._softmax)
def softmax(tensor: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    shifted, _, dims = _shifted(tensor, dim)
    weights = shifted.exp()
    result = weights / accurate_sum(weights, dims)
    return result if half_to_float else p.cast(result, tensor.dtype)


@decomposes(aten._log_softmax)
def log_softmax(tensor: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    shifted, peak, dims = _shifted(tensor, dim)
    # A second reader of `shifted` would have it stored, which a loss over a vocabulary must avoid.
    result = (0 - accurate_sum(shifted.exp(), dims).log()) - (peak - widen(tensor))
    return result if half_to_float else p.cast(result, tensor.dtype)


def _moments(wide: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The centred values, their mean and their variance."""
    centre = mean_over(wide, dims)
    centred = wide - centre
    return centred, centre, mean_over(centred * centred, dims)


def _affine(wide: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    wide = wide if weight is None else wide * p.cast(weight, wide.dtype)
    return wide if bias is None else wide + p.cast(bias, wide.dtype)


def _by_channel(tensor: Tensor | None, like: Tensor) -> Any:
    """A vector as it broadcasts along dimension 1 of `like`."""
    return None if tensor is None else p.reshape(tensor, [tensor.numel()] + [1] * (like.dim() - 2))


def _trailing(tensor: Tensor, shape: Sequence[int]) -> list[int]:
    return list(range(tensor.dim() - len(shape), tensor.dim()))


@decomposes(aten.native_layer_norm)
def layer_norm(
    tensor: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    centred, centre, variance = _moments(widen(tensor), _trailing(tensor, shape))
    scale = (variance + eps).rsqrt()
    return p.cast(_affine(centred * scale, weight, bias), tensor.dtype), centre, scale


@decomposes(aten.rms_norm)
def rms_norm(
    tensor: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    wide = widen(tensor)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = (mean_over(wide * wide, _trailing(tensor, shape)) + eps).rsqrt()
    return p.cast(_affine(wide * scale, weight, None), tensor.dtype)


@decomposes(aten.native_group_norm)
def group_norm(
    tensor: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    wide, members = widen(tensor), [batch, groups, channels // groups]
    if groups < channels and (band := _band_of(tensor)):
        # A band of each channel has its own moments, which suits channels first and last alike.
        _, *parts = _moments(p.reshape(wide, [batch, channels, area // band, band]), [3])
        centres, spreads = (p.reshape(each, [*members, area // band]) for each in parts)
        _, centre, between = _moments(centres, [2, 3])
        scale = (between + mean_over(spreads, [2, 3]) + eps).rsqrt()
        shape = [batch, channels] + [1] * (tensor.dim() - 2)
        offset, gain = (p.reshape(p.expand(x, [*members, 1]), shape) for x in (centre, scale))
        gain = _affine(gain, _by_channel(weight, tensor), None)
        result = _affine(wide - offset, gain, _by_channel(bias, tensor))
    else:
        centred, centre, variance = _moments(p.reshape(wide, [*members, area]), [2, 3])
        scale = (variance + eps).rsqrt()
        normal = p.reshape(centred * scale, tensor.shape)
        result = _affine(normal, _by_channel(weight, tensor), _by_channel(bias, tensor))
    return p.cast(result, tensor.dtype), centre.squeeze((2, 3)), scale.squeeze((2, 3))


def _group_norm_by_rows(
    tensor: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    """One kernel, in which a GPU's block takes a whole group. A few large ones get bands."""
    count = channels // groups * area
    if surely(batch * groups < _MANY_GROUPS) and surely(count > _LARGE_GROUP):
        return group_norm(tensor, weight, bias, batch, channels, area, groups, eps)
    wide = p.reshape(widen(tensor), [batch, groups, channels // groups, *tensor.shape[2:]])
    dims = list(range(2, wide.dim()))
    centre = reduce("sum", wide, dims) / count
    centred = wide - centre
    scale = (reduce("sum", centred * centred, dims) / count + eps).rsqrt()
    normal = p.reshape(centred * scale, tensor.shape)
    result = _affine(normal, _by_channel(weight, tensor), _by_channel(bias, tensor))
    return p.cast(result, tensor.dtype), centre.squeeze(dims), scale.squeeze(dims)


def _whole_group_norm_by_rows(
    tensor: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    batch, channels, *sides = tensor.shape
    sizes = batch, channels, math.prod(sides), groups
    return _group_norm_by_rows(tensor, weight, bias, *sizes, eps)[0]


GPU_NORMS = {
    aten.native_group_norm.default: _group_norm_by_rows,
    aten.group_norm.default: _whole_group_norm_by_rows,
}


def _band_of(images: Tensor) -> int:
    """The pixels in some whole lines of an image, or 0 if no such band has a useful size."""
    if images.dim() < 4 or not is_static(*p.sizes_of(images.shape[-2:])):
        return 0
    height, width = map(int, images.shape[-2:])
    sizes = (lines * width for lines in range(1, height + 1) if height % lines == 0)
    return next((size for size in sizes if size in _BAND_SIZES), 0)


@decomposes(aten._native_batch_norm_legit_no_training)
def frozen_batch_norm(
    tensor: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """The scale and shift depend on the weights alone, so they can be folded."""
    wide = widen(tensor)
    scale = _affine(torch.rsqrt(p.cast(variance, wide.dtype) + eps), weight, None)
    shift = _affine(-p.cast(mean, wide.dtype) * scale, None, bias)
    result = wide * _by_channel(scale, tensor) + _by_channel(shift, tensor)
    nothing = p.full([0], 0, tensor.dtype)
    return p.cast(result, tensor.dtype), nothing, nothing


@decomposes(aten._native_batch_norm_legit_functional)
def batch_norm_with_update(
    tensor: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """Also returns the new running statistics, if there are any."""
    if not training:
        results = frozen_batch_norm(tensor, weight, bias, mean, variance, momentum, eps)
        return *results, p.same(mean), p.same(variance)
    centred, centre, spread = _moments(widen(tensor), [0, *range(2, tensor.dim())])
    scale = (spread + eps).rsqrt()
    result = _affine(centred * scale, _by_channel(weight, tensor), _by_channel(bias, tensor))
    results = (p.cast(result, tensor.dtype), centre.flatten(), scale.flatten())
    if mean is None:
        return results
    count = tensor.numel() // tensor.shape[1]
    updates = ((mean, centre), (variance, spread * count / (count - 1)))
    # Tracing takes the new statistics to be wide, and narrows them with an op of its own.
    return *results, *(
        widen(old) * (1 - momentum) + new.flatten() * momentum for old, new in updates
    )


@decomposes(aten.native_batch_norm)
def batch_norm(
    tensor: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: float
) -> tuple[Tensor, ...]:
    if training and mean is not None:
        raise Unsupported("it updates its running statistics in place")
    return batch_norm_with_update(tensor, weight, bias, mean, variance, training, *rest)[:3]


@decomposes(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    tensor: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    return batch_norm(tensor, weight, bias, None, None, *rest)


@decomposes(aten.batch_norm)
def batch_norm_result(*args: Any) -> Tensor:
    """The last argument only says whether cuDNN may be used."""
    return batch_norm(*args[:-1])[0]
