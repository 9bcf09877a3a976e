"""PT2E's quantising ops, and ATen's products of int8. torchao's own ops are composite already."""

from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # It defines the ops.
from torch import Tensor

from mlirpipe.import_.decompositions.table import decomposes, widen
from mlirpipe.import_.linalg.primitives import Number, aten, cast

ops = torch.ops.quantized_decomposed


def _number(value: Tensor | Number) -> Tensor | Number:
    """What eager reads with `item()`, as an operand of f32 arithmetic."""
    return cast(value.reshape([]), torch.float32) if isinstance(value, Tensor) else value


def _along(values: Tensor, dim: int, like: Tensor) -> Tensor:
    return values.reshape([-1] + [1] * (like.dim() - 1 - dim % like.dim()))


def _dequantized(codes: Tensor, scale: Any, zero: Any, dtype: torch.dtype | None) -> Tensor:
    scale, zero = (cast(x, torch.float32) if isinstance(x, Tensor) else x for x in (scale, zero))
    steps = cast(codes, torch.float32)
    return cast((steps if zero is None else steps - zero) * scale, dtype or torch.float32)


@decomposes(ops.quantize_per_tensor)
def quantize_per_tensor(
    tensor: Tensor, scale: Any, zero: Any, low: Any, high: Any, dtype: torch.dtype
) -> Tensor:
    inverse = 1.0 / (scale.double() if isinstance(scale, Tensor) else scale)
    steps = (widen(tensor) * _number(inverse)).round() + _number(zero)
    return cast(steps.clamp(_number(low), _number(high)), dtype)


@decomposes(ops.dequantize_per_tensor)
def dequantize_per_tensor(
    codes: Tensor, scale: Any, zero: Any, *_range: Any, out_dtype: torch.dtype | None = None
) -> Tensor:
    return _dequantized(codes, _number(scale), _number(zero), out_dtype)


@decomposes(ops.quantize_per_channel)
def quantize_per_channel(
    tensor: Tensor, scales: Tensor, zeros: Tensor, dim: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    steps = (widen(tensor) * (1.0 / _along(scales, dim, tensor))).round()
    return cast((steps + _along(zeros, dim, tensor)).clamp(low, high), dtype)


@decomposes(ops.dequantize_per_channel)
def dequantize_per_channel(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    dim: int,
    *_range: Any,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    zeros = None if zeros is None else _along(zeros, dim, codes)
    return _dequantized(codes, _along(scales, dim, codes), zeros, out_dtype)


@decomposes(ops.dequantize_per_channel_group)
def dequantize_per_channel_group(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    _low: int,
    _high: int,
    _dtype: torch.dtype,
    group: int = 128,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    groups = codes.reshape(-1, min(group, codes.shape[-1]))
    zeros = None if zeros is None else zeros.reshape(-1, 1)
    return _dequantized(groups, scales.reshape(-1, 1), zeros, dtype).reshape(codes.shape)


@decomposes(ops.choose_qparams.tensor)
def choose_qparams(
    tensor: Tensor, low: int, high: int, eps: float, _dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    # Rows first, which threads can share.
    least, most = tensor.amin(-1).amin().clamp(max=0), tensor.amax(-1).amax().clamp(min=0)
    scale = ((most - least) / float(high - low)).float().clamp(min=eps)
    zero = (low - (least / scale).round().int()).clamp(low, high)
    return scale.double().reshape(1), zero.long().reshape(1)


@decomposes(aten._int_mm.default)
def int_mm(left: Tensor, right: Tensor) -> Tensor:
    return cast(left, torch.int32) @ cast(right, torch.int32)


@decomposes(aten._weight_int8pack_mm.default)
def weight_int8pack_mm(tensor: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return cast(widen(tensor) @ cast(codes, torch.float32).t() * widen(scales), tensor.dtype)
