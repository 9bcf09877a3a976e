"""f32 math functions as vector arithmetic. Others are left to libm, one lane at a time.

The coefficients minimise the greatest relative error, which is about 3e-7 with rounding.
"""

import math
from collections.abc import Callable, Sequence

from torch_mlir import ir

from mlirpipe.mlir.builder import binary, compare, constant, create, like, select
from mlirpipe.mlir.context import walk

_OEQ, _OGT, _OLT, _ULT = 1, 2, 4, 11  # Predicates of arith.cmpf.
_LN2_HIGH, _LN2_LOW = (
    0.693359375,
    math.log(2) - 0.693359375,
)  # The first has few bits: n * it is exact.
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


def _fma(left: ir.Value, right: ir.Value | float, addend: ir.Value | float) -> ir.Value:
    parts = [v if isinstance(v, ir.Value) else constant(left.type, v) for v in (right, addend)]
    return create("math.fma", left.type, [left, *parts])


def _polynomial(x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    total = constant(x.type, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = _fma(total, x, coefficient)
    return total


def _where(x: ir.Value, predicate: int, limit: float, then: float, otherwise: ir.Value) -> ir.Value:
    return select(compare("arith.cmpf", predicate, x, limit), constant(x.type, then), otherwise)


def _clamped(x: ir.Value, limit: float) -> ir.Value:
    """Keeps NaN, and is two instructions, which `arith.maximumf` and `arith.minimumf` are not."""
    x = _where(x, _OLT, -limit, -limit, x)
    return _where(x, _OGT, limit, limit, x)


def _bitcast(x: ir.Value, dtype: str) -> ir.Value:
    return create("arith.bitcast", like(x.type, dtype), [x])


def _exp(x: ir.Value) -> ir.Value:
    """2^n * e^r with x = n ln 2 + r. 2^n is applied in halves, to reach denormals and overflow."""
    vanishes = -104.0
    # Lanes that vanish compute e^0, because making a denormal is very slow on some processors.
    safe = _where(x, _OLT, vanishes, 0.0, x)
    safe = _where(safe, _OGT, 89.0, 89.0, safe)
    rounder = 1.5 * 2**_MANTISSA_BITS + 2 * _BIAS
    shifted = _fma(safe, 1 / math.log(2), rounder)  # Its low bits are n + 2 * bias.
    n = binary("arith.subf", shifted, rounder)
    result = _polynomial(_fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, safe)), _EXP)
    exponents = _bitcast(shifted, "i32")
    first = binary("arith.shrui", exponents, 1)
    for half in (first, binary("arith.subi", exponents, first)):
        result = binary(
            "arith.mulf", result, _bitcast(binary("arith.shli", half, _MANTISSA_BITS), "f32")
        )
    return _where(x, _OLT, vanishes, 0.0, result)


def _sigmoidal(x: ir.Value, limit: float, fit: tuple[Sequence[float], ...]) -> ir.Value:
    """x P(x^2) / Q(x^2), which is exactly 1 from `limit` on."""
    x = _clamped(x, limit)
    square = binary("arith.mulf", x, x)
    numerator = binary("arith.mulf", x, _polynomial(square, fit[0]))
    return _clamped(binary("arith.divf", numerator, _polynomial(square, fit[1])), 1.0)


def _log(x: ir.Value) -> ir.Value:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)) with x = 2^n m, and m between sqrt(1/2) and sqrt(2)."""
    is_denormal = compare("arith.cmpf", _OLT, x, 2.0 ** (1 - _BIAS))
    bits = _bitcast(select(is_denormal, binary("arith.mulf", x, 2.0**_MANTISSA_BITS), x), "i32")
    root_of_half = 0x3F3504F3
    exponent = binary("arith.shrsi", binary("arith.subi", bits, root_of_half), _MANTISSA_BITS)
    m = _bitcast(binary("arith.subi", bits, binary("arith.shli", exponent, _MANTISSA_BITS)), "f32")
    n = create("arith.sitofp", x.type, [exponent])
    n = select(is_denormal, binary("arith.subf", n, float(_MANTISSA_BITS)), n)
    s = binary("arith.divf", binary("arith.subf", m, 1.0), binary("arith.addf", m, 1.0))
    series = _polynomial(binary("arith.mulf", s, s), [2 / k for k in (1, 3, 5, 7, 9)])
    result = _fma(n, _LN2_HIGH, _fma(n, _LN2_LOW, binary("arith.mulf", s, series)))
    result = _where(x, _OEQ, math.inf, math.inf, _where(x, _OEQ, 0.0, -math.inf, result))
    return _where(x, _ULT, 0.0, math.nan, result)


_APPROXIMATIONS: dict[str, Callable[[ir.Value], ir.Value]] = {
    "math.exp": _exp,
    "math.log": _log,
    "math.erf": lambda x: _sigmoidal(x, 4.0, _ERF),
    "math.tanh": lambda x: _sigmoidal(x, 9.0, _TANH),
}


def approximate_math(root: ir.OpView | ir.Operation) -> None:
    for op in walk(root, *_APPROXIMATIONS):
        if op.result.type == like(op.result.type, "f32"):
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(_APPROXIMATIONS[op.name](op.operands[0]))
            op.erase()
