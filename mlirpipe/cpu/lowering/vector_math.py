"""f32 math functions as vector arithmetic. Others are left to libm, one lane at a time.

The coefficients minimise the greatest relative error, which is about 3e-7 with rounding.
"""

import math
from collections.abc import Callable, Sequence

from torch_mlir import ir

from mlirpipe.cpu.lowering import wide_math
from mlirpipe.cpu.lowering.float_ops import (
    OEQ,
    OGT,
    OLT,
    ULT,
    bitcast,
    clamped,
    fma,
    polynomial,
    where,
)
from mlirpipe.errors import CompileError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.mlir.builder import binary, compare, constant, create, like, select
from mlirpipe.mlir.context import walk
from mlirpipe.schedule.transform_ops import transform_op

_LN2_HIGH = 0.693359375
"""Most of ln 2, in so few bits that its product with an exponent is exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS, _BIAS = 23, 127

_EXP = (1.0, 1.0, 0.5, 0.166665734, 0.0416665501, 0.00836377387, 0.00139269266)
_ERF = (
    (1.12837911, 0.193546295, 0.0531019159, 0.00388339837, 0.000284567417, 1.98677662e-06),
    (1.0, 0.504858494, 0.115350515, 0.0152073596, 0.00118558493, 3.74201954e-05),
)
_TANH = (
    (1.0, 0.133810252, 0.00349558773, 2.06090772e-05, 1.33546543e-08),
    (1.0, 0.467143416, 0.0258769803, 0.000328563416, 7.77655487e-07),
)


def _exp(x: ir.Value) -> ir.Value:
    """2^n * e^r with x = n ln 2 + r. 2^n is applied in halves, to reach denormals and overflow."""
    vanishes = -104.0
    # Lanes that vanish compute e^0, because making a denormal is very slow on some processors.
    safe = where(x, OLT, vanishes, 0.0, x)
    safe = where(safe, OGT, 89.0, 89.0, safe)
    result, exponents = _exp_in_parts(safe, 2 * _BIAS)
    first = binary("arith.shrui", exponents, 1)
    result = _scaled(_scaled(result, first), binary("arith.subi", exponents, first))
    return where(x, OLT, vanishes, 0.0, result)


def exp_up_to_one(x: ir.Value) -> ir.Value:
    """A quicker e^x for an x that is not positive. A denormal result may come out as zero."""
    vanishes = -_BIAS * math.log(2)  # The exponent's bits are then those of zero.
    return _scaled(*_exp_in_parts(where(x, OLT, vanishes, vanishes, x), _BIAS))


def _exp_in_parts(x: ir.Value, bias: int) -> tuple[ir.Value, ir.Value]:
    """For x = n ln 2 + r: e^r, and an integer whose low bits are n + `bias`."""
    rounder = 1.5 * 2**_MANTISSA_BITS + bias
    shifted = fma(x, 1 / math.log(2), rounder)
    n = binary("arith.subf", shifted, rounder)
    return polynomial(fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x)), _EXP), bitcast(shifted, "i32")


def _scaled(x: ir.Value, exponent: ir.Value) -> ir.Value:
    return binary("arith.mulf", x, bitcast(binary("arith.shli", exponent, _MANTISSA_BITS), "f32"))


def _sigmoidal(x: ir.Value, limit: float, fit: tuple[Sequence[float], ...]) -> ir.Value:
    """x P(x^2) / Q(x^2), which is exactly 1 from `limit` on."""
    x = clamped(x, limit)
    square = binary("arith.mulf", x, x)
    numerator = binary("arith.mulf", x, polynomial(square, fit[0]))
    return clamped(binary("arith.divf", numerator, polynomial(square, fit[1])), 1.0)


def _log(x: ir.Value) -> ir.Value:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)) with x = 2^n m, and m between sqrt(1/2) and sqrt(2)."""
    is_denormal = compare("arith.cmpf", OLT, x, 2.0 ** (1 - _BIAS))
    bits = bitcast(select(is_denormal, binary("arith.mulf", x, 2.0**_MANTISSA_BITS), x), "i32")
    root_of_half = 0x3F3504F3
    exponent = binary("arith.shrsi", binary("arith.subi", bits, root_of_half), _MANTISSA_BITS)
    m = bitcast(binary("arith.subi", bits, binary("arith.shli", exponent, _MANTISSA_BITS)), "f32")
    n = create("arith.sitofp", x.type, [exponent])
    n = select(is_denormal, binary("arith.subf", n, float(_MANTISSA_BITS)), n)
    s = binary("arith.divf", binary("arith.subf", m, 1.0), binary("arith.addf", m, 1.0))
    series = polynomial(binary("arith.mulf", s, s), [2 / k for k in (1, 3, 5, 7, 9)])
    result = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, binary("arith.mulf", s, series)))
    result = where(x, OEQ, math.inf, math.inf, where(x, OEQ, 0.0, -math.inf, result))
    return where(x, ULT, 0.0, math.nan, result)


def _expm1(x: ir.Value) -> ir.Value:
    """e^x - 1, by Taylor's series near zero, where subtracting 1 would cancel."""
    series = binary("arith.mulf", x, polynomial(x, [1 / math.factorial(k) for k in range(1, 10)]))
    is_small = compare("arith.cmpf", OLT, create("math.absf", x.type, [x]), 0.6)
    return select(is_small, series, binary("arith.subf", _exp(x), 1.0))


def _log1p(x: ir.Value) -> ir.Value:
    """The logarithm of the rounded sum, corrected by what the rounding lost."""
    total = binary("arith.addf", x, 1.0)
    lost = binary("arith.divf", binary("arith.subf", x, binary("arith.subf", total, 1.0)), total)
    correction = select(compare("arith.cmpf", OEQ, lost, lost), lost, constant(x.type, 0.0))
    result = binary("arith.addf", _log(total), correction)
    return select(compare("arith.cmpf", OEQ, total, 1.0), x, result)


_APPROXIMATIONS: dict[str, Callable[..., ir.Value]] = {
    **wide_math.FUNCTIONS,
    "math.expm1": _expm1,
    "math.log1p": _log1p,
    "math.exp": _exp,
    "math.log": _log,
    "math.erf": lambda x: _sigmoidal(x, 4.0, _ERF),
    "math.tanh": lambda x: _sigmoidal(x, 9.0, _TANH),
}


def approximate_math(root: ir.OpView | ir.Operation) -> None:
    for op in walk(root, *_APPROXIMATIONS):
        if op.result.type == like(op.result.type, "f32"):
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(_APPROXIMATIONS[op.name](*op.operands))
            op.erase()


@transform_op("flush_denormals", consumes=False, keeps_handles=True)
def flush_denormals(kernel: ir.Operation) -> None:
    """Let a CPU kernel round denormal results to zero. The caller's mode does not change.

    A peaked softmax makes many, and some processors take a hundred cycles for each.
    """
    if kernel.name != "func.func":
        raise CompileError(f"mlirpipe.flush_denormals needs a func.func, not {kernel.name}")
    kernel.attributes[attrs.FLUSHES] = ir.UnitAttr.get()
