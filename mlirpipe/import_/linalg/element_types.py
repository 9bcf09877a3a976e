"""The dtypes that can be compiled, as MLIR spells them and as they are computed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch_mlir import ir

_INTEGER_BITS = {
    torch.bool: 1,
    torch.uint8: 8,
    torch.int8: 8,
    torch.int16: 16,
    torch.int32: 32,
    torch.int64: 64,
}
_FLOAT_TYPES = {
    torch.float16: ir.F16Type,
    torch.bfloat16: ir.BF16Type,
    torch.float32: ir.F32Type,
    torch.float64: ir.F64Type,
}
DTYPES = frozenset([*_INTEGER_BITS, *_FLOAT_TYPES])
UNSIGNED = frozenset([torch.bool, torch.uint8])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Narrow types are widened for arithmetic. Halves then round once, and no op is unsigned."""
    if dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


def element_type(dtype: torch.dtype) -> ir.Type:
    if dtype.is_floating_point:
        return _FLOAT_TYPES[dtype].get()
    return ir.IntegerType.get_signless(_INTEGER_BITS[dtype])


def static_sizes(sizes: Sequence[Any]) -> list[int]:
    """With MLIR's mark for each one that is not an int."""
    return [n if isinstance(n, int) else ir.ShapedType.get_dynamic_size() for n in sizes]


def tensor_type(shape: Sequence[Any], dtype: torch.dtype) -> ir.RankedTensorType:
    return ir.RankedTensorType.get(static_sizes(shape), element_type(dtype))


def torch_tensor_type(shape: Sequence[Any], dtype: torch.dtype) -> ir.Type:
    """The Torch dialect's type. It has no builder in the bindings, so it is parsed.

    uint8 passes for int8: Torch-MLIR only ever moves such data around.
    """
    sign = "" if dtype.is_floating_point or dtype == torch.bool else "s"
    sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in shape)
    return ir.Type.parse(f"!torch.vtensor<[{sizes}],{sign}{element_type(dtype)}>")


def element_attribute(number: float, dtype: torch.dtype) -> ir.Attribute:
    if dtype.is_floating_point:
        return ir.FloatAttr.get(element_type(dtype), float(number))
    if dtype == torch.bool:
        return ir.BoolAttr.get(bool(number))
    signed = number - 256 if dtype == torch.uint8 and number > 127 else number
    return ir.IntegerAttr.get(element_type(dtype), int(signed))
