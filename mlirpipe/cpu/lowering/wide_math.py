"""f32 functions that are computed in f64 vectors, and so are nearly always correctly rounded.

That keeps results such as `2 ** 3` and `log10(1000)` exact. A vector with a rare operand, such as
an infinity or a huge angle, goes to libm.
"""

import functools
import math
from collections.abc import Callable

from torch_mlir import ir
from torch_mlir.dialects import scf

from mlirpipe.cpu.lowering.float_ops import (
    OEQ,
    OGT,
    OLT,
    UGE,
    bitcast,
    clamped,
    fma,
    polynomial,
    where,
)
from mlirpipe.index_ir import scalar
from mlirpipe.mlir.builder import any_lane, binary, compare, create, like, select

_MANTISSA_BITS, _BIAS = 52, 1023
_ROUNDER = 1.5 * 2**_MANTISSA_BITS
"""Adding this to an f64 leaves the nearest integer in the low bits of the sum."""
_ROOT_OF_HALF = 0x3FE6A09E667F3BCD
_HALF_PI_HIGH, _HALF_PI_LOW = 1.5707963267341256, 6.077100506506192e-11
"""Their sum is pi / 2. The high part has 33 bits, so its product with a small integer is exact."""
_LARGEST_ANGLE = 2.0**20
"""Up to this angle, the count of quarter turns times `_HALF_PI_HIGH` is exact."""
_ERFC = (
    *(-1.26556615419, 1.00154353814, 0.355926609061, 0.217605987117, -0.681973602284),
    *(1.59430450938, -3.43308518275, 4.11093283604, -2.70252407958, 0.939265145686),
    -0.136429602918,
)
"""The polynomial in `erfc`: a least-squares fit at Chebyshev's points, good to 1e-8."""
_REMAINDER = "arith.remf"

_add, _subtract, _multiply, _divide = (
    functools.partial(binary, f"arith.{name}f") for name in ("add", "sub", "mul", "div")
)


def _math(name: str, *operands: ir.Value) -> ir.Value:
    return create(f"math.{name}", operands[0].type, operands)


def _is(x: ir.Value, predicate: int, other: ir.Value | float) -> ir.Value:
    return compare("arith.cmpf", predicate, x, other)


def _exp(x: ir.Value) -> ir.Value:
    x = clamped(x, 120.0)  # Beyond this, the f32 is zero or infinite anyway.
    shifted = fma(x, 1 / math.log(2), _ROUNDER + _BIAS)
    rest = fma(_subtract(shifted, _ROUNDER + _BIAS), -math.log(2), x)
    scale = bitcast(binary("arith.shli", bitcast(shifted, "i64"), _MANTISSA_BITS), "f64")
    return _multiply(polynomial(rest, [1 / math.factorial(k) for k in range(10)]), scale)


def _log(x: ir.Value) -> ir.Value:
    """The logarithm of a positive, finite number."""
    bits = bitcast(x, "i64")
    from_one = binary("arith.addi", bits, (_BIAS << _MANTISSA_BITS) - _ROOT_OF_HALF)
    biased = binary("arith.shrui", from_one, _MANTISSA_BITS)
    exponent = binary("arith.shli", binary("arith.subi", biased, _BIAS), _MANTISSA_BITS)
    m = bitcast(binary("arith.subi", bits, exponent), "f64")
    # In the low bits of 2^52, an integer is a float already.
    n = bitcast(binary("arith.ori", biased, (_BIAS + _MANTISSA_BITS) << _MANTISSA_BITS), "f64")
    s = _divide(_subtract(m, 1.0), _add(m, 1.0))
    series = polynomial(_multiply(s, s), [2 / k for k in range(1, 15, 2)])
    return fma(_subtract(n, 2.0**_MANTISSA_BITS + _BIAS), math.log(2), _multiply(s, series))


def _log_to(base: float, x: ir.Value) -> ir.Value:
    result = where(x, OEQ, 0.0, -math.inf, _multiply(_log(x), 1 / math.log(base)))
    return where(x, OLT, 0.0, math.nan, result)


def _power(x: ir.Value, y: ir.Value) -> ir.Value:
    size = _math("absf", x)
    result = _exp(_multiply(y, where(size, OEQ, 0.0, -1e200, _log(size))))
    is_whole, is_even = (_is(n, OEQ, _math("roundeven", n)) for n in (y, _multiply(y, 0.5)))
    signed = select(is_even, result, _math("copysign", result, x))
    return select(is_whole, signed, where(x, OLT, 0.0, math.nan, result))


def _sine(x: ir.Value, quarter_turns: int = 0) -> ir.Value:
    shifted = fma(x, 2 / math.pi, _ROUNDER + quarter_turns)
    n = _subtract(shifted, _ROUNDER + quarter_turns)
    rest = fma(n, -_HALF_PI_LOW, fma(n, -_HALF_PI_HIGH, x))
    even, odd = (
        polynomial(_multiply(rest, rest), [(-1) ** k / math.factorial(2 * k + d) for k in range(6)])
        for d in (0, 1)
    )
    turns = bitcast(shifted, "i64")
    is_sine = compare("arith.cmpi", scalar.EQ, binary("arith.andi", turns, 1), 0)
    sign = binary("arith.shli", binary("arith.andi", turns, 2), 62)
    result = select(is_sine, _multiply(rest, odd), even)
    return bitcast(binary("arith.xori", bitcast(result, "i64"), sign), "f64")


def _angle(y: ir.Value, x: ir.Value) -> ir.Value:
    """`atan2`. Symmetry and a rotation by pi / 4 reduce it to a series for angles below pi / 8."""
    height, width = _math("absf", y), _math("absf", x)
    is_steep = _is(height, OGT, width)
    near, far = select(is_steep, width, height), select(is_steep, height, width)
    is_turned = _is(near, OGT, _multiply(far, math.tan(math.pi / 8)))
    t = _divide(
        select(is_turned, _subtract(near, far), near),
        select(is_turned, _add(near, far), where(far, OEQ, 0.0, 1.0, far)),
    )
    angle = _multiply(t, polynomial(_multiply(t, t), [(-1) ** k / (2 * k + 1) for k in range(11)]))
    angle = select(is_turned, _add(angle, math.pi / 4), angle)
    angle = select(is_steep, fma(angle, -1.0, math.pi / 2), angle)
    points_left = compare("arith.cmpi", scalar.SLT, bitcast(x, "i64"), 0)
    return _math("copysign", select(points_left, fma(angle, -1.0, math.pi), angle), y)


def _other_side(x: ir.Value) -> ir.Value:
    return _math("sqrt", fma(_multiply(x, -1.0), x, 1.0))


def _hyperbolic(x: ir.Value, sign: float) -> ir.Value:
    return fma(_exp(_multiply(x, -1.0)), sign / 2, _multiply(_exp(x), 0.5))


def _erfc(x: ir.Value) -> ir.Value:
    """t e^(P(t) - x^2) with t = 2 / (2 + |x|)."""
    size = _math("absf", clamped(x, 11.0))  # Beyond this, the f32 is 0 or 2.
    t = _divide(fma(size, 0.0, 2.0), _add(size, 2.0))
    result = _multiply(t, _exp(_subtract(polynomial(t, _ERFC), _multiply(x, x))))
    return select(_is(x, OLT, 0.0), fma(result, -1.0, 2.0), result)


def _asinh(x: ir.Value) -> ir.Value:
    size = _math("absf", x)
    result = _log(_add(size, _math("sqrt", fma(x, x, 1.0))))
    return select(_is(size, OLT, 1e-4), x, _math("copysign", result, x))


def _remainder(x: ir.Value, y: ir.Value) -> ir.Value:
    """The remainder of x / y, which is exact while the quotient has no more bits than an f32."""
    product = _multiply(_math("trunc", _divide(x, y)), y)
    return _math("copysign", _subtract(x, product), x)


def _through_f64(
    name: str, function: Callable[..., ir.Value], limit: float, *operands: ir.Value
) -> ir.Value:
    kind = operands[0].type
    rare = [_is(_math("absf", x), UGE, limit) for x in operands]
    if name == _REMAINDER:
        rare.append(_is(_math("absf", _divide(*operands)), UGE, 2.0**24))
    is_rare = functools.reduce(functools.partial(binary, "arith.ori"), rare)
    branch = scf.IfOp(any_lane(is_rare), [kind], has_else=True)
    with ir.InsertionPoint(branch.then_block):
        scf.yield_([create(name, kind, operands)])
    with ir.InsertionPoint(branch.else_block):
        wide = [create("arith.extf", like(kind, "f64"), [x]) for x in operands]
        scf.yield_([create("arith.truncf", kind, [function(*wide)])])
    return branch.result


_WITH_LIMITS: dict[str, tuple[Callable[..., ir.Value], float]] = {
    "sin": (lambda x: select(_is(x, OEQ, 0.0), x, _sine(x)), _LARGEST_ANGLE),
    "cos": (lambda x: _sine(x, 1), _LARGEST_ANGLE),
    "tan": (lambda x: select(_is(x, OEQ, 0.0), x, _divide(_sine(x), _sine(x, 1))), _LARGEST_ANGLE),
    "atan": (lambda x: _angle(x, fma(x, 0.0, 1.0)), math.inf),
    "atan2": (_angle, math.inf),
    "asin": (lambda x: _angle(x, _other_side(x)), math.inf),
    "acos": (lambda x: _angle(_other_side(x), x), math.inf),
    "sinh": (lambda x: select(_is(_math("absf", x), OLT, 1e-4), x, _hyperbolic(x, -1)), math.inf),
    "cosh": (lambda x: _hyperbolic(x, 1), math.inf),
    "exp2": (lambda x: _exp(_multiply(x, math.log(2))), math.inf),
    "log2": (functools.partial(_log_to, 2), math.inf),
    "log10": (functools.partial(_log_to, 10), math.inf),
    "powf": (_power, math.inf),
    "erfc": (_erfc, math.inf),
    "asinh": (_asinh, math.inf),
}
FUNCTIONS = {
    _REMAINDER: functools.partial(_through_f64, _REMAINDER, _remainder, math.inf),
    **{
        f"math.{n}": functools.partial(_through_f64, f"math.{n}", *way)
        for n, way in _WITH_LIMITS.items()
    },
}
