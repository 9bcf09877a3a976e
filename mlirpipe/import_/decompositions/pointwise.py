"""Elementwise ops. Operands are promoted here, so a primitive sees a single, wide dtype."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from mlirpipe.import_.decompositions.table import decomposes, rounds_once
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg.element_types import compute_dtype
from mlirpipe.import_.linalg.primitives import (
    Number,
    aligned,
    aten,
    cast,
    checked,
    emit,
    full,
    same,
    value_of,
)
from mlirpipe.import_.sizes.sym_numbers import surely

Operand: TypeAlias = Tensor | Number


def common_dtype(*operands: Operand, to_float: bool = False) -> torch.dtype:
    kinds = ELEMENTWISE_TYPE_PROMOTION_KIND
    kind = kinds.INT_TO_FLOAT if to_float else kinds.DEFAULT
    return elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def as_tensor(operand: Operand, dtype: torch.dtype) -> Tensor:
    return cast(operand, dtype) if isinstance(operand, Tensor) else full([], operand, dtype)


def _promoted(*operands: Operand, to_float: bool = False) -> tuple[torch.dtype, list[Tensor]]:
    """The result's dtype, and the operands rounded to it and then widened."""
    dtype = common_dtype(*operands, to_float=to_float)
    return dtype, [cast(as_tensor(operand, dtype), compute_dtype(dtype)) for operand in operands]


def _scaling(left: Operand, right: Operand, to_float: bool) -> tuple[torch.dtype, list[Tensor]]:
    """As `_promoted`, except that eager does not round a scalar factor or divisor to a half."""
    dtype, operands = _promoted(left, right, to_float=to_float)
    if dtype.is_floating_point and (not isinstance(right, Tensor) or right.dim() == 0):
        operands[1] = as_tensor(right, compute_dtype(dtype))
    return dtype, operands


def _apply(op: Any, *operands: Any, dtype: torch.dtype | None = None) -> Tensor:
    """One primitive: an ATen op for Torch-MLIR, or the name of an arith or math op."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    operands = tuple(aligned(x, shape) if isinstance(x, Tensor) else x for x in operands)
    call = (linalg_ops.scalar_op, op) if isinstance(op, str) else (op,)
    return emit(*call, *operands, shape=shape, dtype=dtype or tensors[-1].dtype, computes=True)


def _float_function(op: Any, *operands: Operand) -> Tensor:
    dtype, wide = _promoted(*operands, to_float=True)
    return cast(_apply(op, *wide), dtype)


def _by_kind(float_op: Any, integer_op: Any, *operands: Operand) -> Tensor:
    dtype, wide = _promoted(*operands)
    op = float_op if dtype.is_floating_point else integer_op
    return cast(_apply(op, *wide) if op else wide[0], dtype)


def _compare(op: Any, left: Operand, right: Operand) -> Tensor:
    return _apply(op, *_promoted(left, right)[1], dtype=torch.bool)


def _bitwise(op: Any, left: Operand, right: Operand) -> Tensor:
    dtype = common_dtype(left, right)
    return _apply(op, as_tensor(left, dtype), as_tensor(right, dtype))


def _logical(op: Any, left: Tensor, right: Tensor) -> Tensor:
    return _apply(op, cast(left, torch.bool), cast(right, torch.bool))


for _name in (
    *("exp", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf"),
    *(
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
    ),
):
    _op = getattr(aten, _name).default
    decomposes(_op)(partial(_float_function, _op))
for _name in ("exp2", "erfc", "atan2"):
    decomposes(getattr(aten, _name).default)(partial(_float_function, f"math.{_name}"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _op = getattr(aten, _name)
    decomposes(_op.Tensor, _op.Scalar)(partial(_compare, _op.Tensor))
for _name in ("and", "or", "xor"):
    decomposes(getattr(aten, f"bitwise_{_name}"))(partial(_bitwise, f"arith.{_name}i"))
    decomposes(getattr(aten, f"logical_{_name}"))(partial(_logical, f"arith.{_name}i"))
for _op, _float_op, _integer_op in (
    (aten.floor.default, aten.floor.default, None),
    (aten.ceil.default, aten.ceil.default, None),
    (aten.round.default, "math.roundeven", None),
    (aten.trunc.default, "math.trunc", None),
    (aten.abs.default, aten.abs.default, "math.absi"),
    (aten.maximum.default, "arith.maximumf", "arith.maxsi"),
    (aten.minimum.default, "arith.minimumf", "arith.minsi"),
    (aten.fmax.default, "arith.maxnumf", "arith.maxsi"),
    (aten.fmin.default, "arith.minnumf", "arith.minsi"),
):
    decomposes(_op)(partial(_by_kind, _float_op, _integer_op))
decomposes(aten.copysign)(partial(_float_function, "math.copysign"))


def _add_or_subtract(op: Any, left: Operand, right: Operand, alpha: Number = 1) -> Tensor:
    dtype, (left, right) = _promoted(left, right)
    if not surely(alpha == 1):
        right = right * as_tensor(alpha, dtype)
    return cast(_apply(op, left, right, 1), dtype)


decomposes(aten.add.Tensor, aten.add.Scalar)(partial(_add_or_subtract, aten.add.Tensor))
decomposes(aten.sub.Tensor, aten.sub.Scalar)(partial(_add_or_subtract, aten.sub.Tensor))


@decomposes(aten.rsub)
def rsub(left: Tensor, right: Operand, alpha: Number = 1) -> Tensor:
    return _add_or_subtract(aten.sub.Tensor, right, left, alpha)


@decomposes(aten.mul.Tensor, aten.mul.Scalar)
def mul(left: Operand, right: Operand) -> Tensor:
    dtype, operands = _scaling(left, right, to_float=False)
    return cast(_apply(aten.mul.Tensor, *operands), dtype)


@decomposes(aten.neg.default)
def neg(tensor: Tensor) -> Tensor:
    return _by_kind(aten.neg.default, None, tensor) if tensor.is_floating_point() else 0 - tensor


@decomposes(aten.reciprocal.default)
def reciprocal(tensor: Tensor) -> Tensor:
    return _float_function(aten.div.Tensor, 1, tensor)


@decomposes(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(left: Operand, right: Operand, *, rounding_mode: str | None = None) -> Tensor:
    dtype, (left, right) = _scaling(left, right, to_float=rounding_mode is None)
    if not dtype.is_floating_point:
        return cast(_divide_integers(left, right, floor=rounding_mode == "floor"), dtype)
    quotient = _apply(aten.div.Tensor, left, right)
    if rounding_mode == "floor":
        return cast(_floor_divide_floats(left, right, quotient), dtype)
    return cast(quotient, dtype).trunc() if rounding_mode else cast(quotient, dtype)


decomposes(aten.floor_divide)(partial(div, rounding_mode="floor"))


def _known(tensor: Tensor) -> Number | None:
    value = value_of(tensor)
    return value.args[0] if value.op is linalg_ops.full else None


def _safe_divisor(divisor: Tensor) -> Tensor:
    """The processor traps on 0, and on -1 under the least integer. Both become 1."""
    if _known(divisor) not in (None, 0, -1):
        return divisor
    divisor = checked(divisor, divisor != 0, "integer division by zero")
    return torch.where((divisor == 0) | (divisor == -1), 1, divisor)


def _rounded_up(remainder: Tensor, divisor: Tensor) -> Tensor:
    """Where dividing towards zero gave more than the floor."""
    return (remainder != 0) & ((remainder < 0) != (divisor < 0))


def _divide_integers(left: Tensor, right: Tensor, floor: bool) -> Tensor:
    divisor = _safe_divisor(right)
    quotient = _apply("arith.divsi", left, divisor)
    if floor:
        quotient = quotient - cast(_rounded_up(left - quotient * divisor, divisor), left.dtype)
    return quotient if divisor is right else torch.where(right == -1, -left, quotient)


def _floor_divide_floats(left: Tensor, right: Tensor, quotient: Tensor) -> Tensor:
    """Python's algorithm. Flooring the rounded quotient would make 1 // 0.1 ten."""
    remainder = fmod(left, right)
    exact = (left - remainder) / right
    exact = torch.where(_rounded_up(remainder, right), exact - 1, exact)
    floor = exact.floor()
    floor = torch.where(exact - floor > 0.5, floor + 1, floor)
    floor = torch.where(exact == 0, torch.zeros_like(floor).copysign(quotient), floor)
    return torch.where(right == 0, quotient, floor)


@decomposes(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(left: Operand, right: Operand) -> Tensor:
    dtype, (left, right) = _promoted(left, right)
    if dtype.is_floating_point:
        return cast(_apply("arith.remf", left, right), dtype)
    return cast(_apply("arith.remsi", left, _safe_divisor(right)), dtype)


@decomposes(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(left: Operand, right: Operand) -> Tensor:
    dtype, (left, right) = _promoted(left, right)
    rest = fmod(left, right)
    return cast(torch.where(_rounded_up(rest, right), rest + right, rest), dtype)


_SIMPLE_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0: torch.ones_like,
    1: same,
    2: lambda base: base * base,
    3: lambda base: base * base * base,
    0.5: torch.sqrt,
    -0.5: torch.rsqrt,
    -1: torch.reciprocal,
    -2: lambda base: (base * base).reciprocal(),
}


@decomposes(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(base: Operand, exponent: Operand) -> Tensor:
    dtype, (wide_base, wide_exponent) = _promoted(base, exponent)
    is_simple = isinstance(exponent, Number) and exponent in _SIMPLE_POWERS
    # In float16 eager takes no square root, and so has another answer for minus infinity.
    if is_simple and not (dtype == torch.float16 and exponent % 1):
        return cast(_SIMPLE_POWERS[exponent](wide_base), dtype)
    if dtype.is_floating_point:
        return cast(_apply("math.powf", wide_base, wide_exponent), dtype)
    return cast(_integer_power(wide_base, wide_exponent, 8 * dtype.itemsize), dtype)


def _integer_power(base: Tensor, exponent: Tensor, bits: int) -> Tensor:
    known = _known(exponent)
    result, square = torch.ones_like(base), base
    for bit in range(bits if known is None else max(int(known).bit_length(), 1)):
        result = torch.where((exponent >> bit) & 1 != 0, result * square, result)
        square = square * square
    return torch.where((exponent < 0) & (base != 1) & (base != -1), 0, result)


def _shift(op: str, left: Operand, right: Operand) -> Tensor:
    """A shift by the whole width or more is undefined in LLVM. In eager it shifts all bits out."""
    dtype, (left, right) = _promoted(left, right)
    width = 8 * left.dtype.itemsize
    valid = (right >= 0) & (right < width)
    shifted = _apply(op, left, torch.where(valid, right, width - 1))
    return cast(torch.where(valid, shifted, 0) if op == "arith.shli" else shifted, dtype)


decomposes(aten.bitwise_left_shift, aten.__lshift__)(partial(_shift, "arith.shli"))
decomposes(aten.bitwise_right_shift, aten.__rshift__)(partial(_shift, "arith.shrsi"))


@decomposes(aten.bitwise_not)
def bitwise_not(tensor: Tensor) -> Tensor:
    return _apply("arith.xori", tensor, full([], -1, tensor.dtype))


@decomposes(aten.logical_not)
def logical_not(tensor: Tensor) -> Tensor:
    return bitwise_not(cast(tensor, torch.bool))


@decomposes(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def where(condition: Tensor, left: Operand, right: Operand) -> Tensor:
    dtype = common_dtype(left, right)
    choices = as_tensor(left, dtype), as_tensor(right, dtype)
    return _apply(aten.where.self, cast(condition, torch.bool), *choices)


@decomposes(aten.masked_fill)
def masked_fill(tensor: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(mask, as_tensor(value, tensor.dtype), tensor)


@decomposes(aten.clamp)
def clamp(tensor: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    dtype = common_dtype(tensor, *(bound for bound in (low, high) if bound is not None))
    result = cast(tensor, dtype)
    if low is not None:
        result = torch.maximum(result, as_tensor(low, dtype))
    return result if high is None else torch.minimum(result, as_tensor(high, dtype))


@decomposes(aten.relu)
def relu(tensor: Tensor) -> Tensor:
    return clamp(tensor, 0)


@decomposes(aten.hardtanh)
def hardtanh(tensor: Tensor, low: Number = -1, high: Number = 1) -> Tensor:
    return clamp(tensor, as_tensor(low, tensor.dtype), as_tensor(high, tensor.dtype))


@decomposes(aten.isnan)
def isnan(tensor: Tensor) -> Tensor:
    return tensor != tensor


@decomposes(aten.signbit)
def signbit(tensor: Tensor) -> Tensor:
    return (torch.ones_like(tensor).copysign(tensor) if tensor.is_floating_point() else tensor) < 0


@decomposes(aten.sign)
def sign(tensor: Tensor) -> Tensor:
    return cast(cast(tensor > 0, torch.int32) - cast(tensor < 0, torch.int32), tensor.dtype)


@decomposes(aten.sigmoid)
def sigmoid(tensor: Tensor) -> Tensor:
    dtype, (wide,) = _promoted(tensor, to_float=True)
    return cast(reciprocal(1 + torch.exp(-wide)), dtype)


@decomposes(aten.silu)
@rounds_once
def silu(tensor: Tensor) -> Tensor:
    return tensor / (1 + torch.exp(-tensor))


@decomposes(aten.gelu)
@rounds_once
def gelu(tensor: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return tensor * 0.5 * (1 + torch.erf(tensor * math.sqrt(0.5)))
    inner = math.sqrt(2 / math.pi) * (tensor + 0.044715 * tensor**3)
    return tensor * 0.5 * (1 + torch.tanh(inner))


@decomposes(aten.hypot.default)
def hypot(left: Tensor, right: Tensor) -> Tensor:
    """Scaled by the longer side, so that no square overflows."""
    dtype, sides = _promoted(left.abs(), right.abs())
    longer, shorter = torch.maximum(*sides), torch.minimum(*sides)
    result = torch.where(longer == 0, 0, longer * (1 + (shorter / longer) ** 2).sqrt())
    return cast(torch.where(left.isinf() | right.isinf(), math.inf, result), dtype)


@decomposes(aten.angle)
def angle(tensor: Tensor) -> Tensor:
    dtype, (wide,) = _promoted(tensor, to_float=True)
    return cast(torch.where(wide.isnan(), wide, cast(wide < 0, wide.dtype) * math.pi), dtype)
