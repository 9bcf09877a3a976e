"""Conversions that LLVM leaves to a C compiler's runtime library, which we do not link."""

import functools

from llvmlite import ir

_I16, _I32, _F32, _F64 = ir.IntType(16), ir.IntType(32), ir.FloatType(), ir.DoubleType()
_QUIET_BF16_NAN = 0x7FC0
_F16_INFINITY, _QUIET_F16_NAN, _F32_INFINITY = 0x7C00, 0x7E00, 0x7F800000
_EXTRA_DIGITS, _EXTRA_BIAS = 13, 112 << 23
"""What an f32 has more than an f16: bits of its fraction, and the bias of its exponent."""
_LEAST_NORMAL_F16, _LEAST_OVERFLOW = 0x38800000, 0x477FF000
"""2^-14 and 65520, as the bits of an f32."""
_ONE_HALF = 0x3F000000
"""The bits of 0.5, whose last digit is worth as much as the least f16."""


@functools.cache
def narrowing_helpers() -> str:
    """LLVM IR of the helpers. A bf16 is returned in the register that an f16 is returned in.

    f64 is narrowed through f32, as eager does.
    """
    module = ir.Module()

    def define(name: str, source: ir.Type) -> tuple[ir.IRBuilder, ir.Value]:
        function = ir.Function(module, ir.FunctionType(ir.HalfType(), [source]), name)
        code, (value,) = ir.IRBuilder(function.append_basic_block()), function.args
        if source == _F32:
            return code, value
        # Through memory, or LLVM would merge the two steps into a call of this function.
        cell = code.alloca(_F32)
        code.store_atomic(code.fptrunc(value, _F32), cell, "seq_cst", 4)
        return code, code.load_atomic(cell, "seq_cst", 4)

    # These two are called only where the CPU has no instruction for f16.
    code, single = define("__truncsfhf2", _F32)
    code.ret(code.bitcast(_narrowed(code, code.bitcast(single, _I32)), ir.HalfType()))
    extend = ir.Function(module, ir.FunctionType(_F32, [ir.HalfType()]), "__extendhfsf2")
    code = ir.IRBuilder(extend.append_basic_block())
    code.ret(code.bitcast(_widened(code, code.bitcast(extend.args[0], _I16)), _F32))
    code, single = define("__truncdfhf2", _F64)
    code.ret(code.fptrunc(single, ir.HalfType()))
    for name, source in (("__truncsfbf2", _F32), ("__truncdfbf2", _F64)):
        code, single = define(name, source)
        bits = code.bitcast(single, _I32)
        to_even = code.add(code.and_(code.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
        rounded = code.trunc(code.lshr(code.add(bits, to_even), _I32(16)), _I16)
        is_nan = code.fcmp_unordered("uno", single, single)
        code.ret(code.bitcast(code.select(is_nan, _I16(_QUIET_BF16_NAN), rounded), ir.HalfType()))
    return str(module)


def _narrowed(code: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """The bits of the f16 that is nearest to the f32 with these `bits`."""
    size = code.and_(bits, _I32(0x7FFFFFFF))
    is_odd = code.and_(code.lshr(size, _I32(_EXTRA_DIGITS)), _I32(1))
    to_even = code.add(is_odd, _I32((1 << _EXTRA_DIGITS - 1) - 1 - _EXTRA_BIAS))
    result = code.lshr(code.add(size, to_even), _I32(_EXTRA_DIGITS))
    aligned = code.bitcast(code.fadd(code.bitcast(size, _F32), _F32(0.5)), _I32)
    for test, limit, special in (
        ("<", _LEAST_NORMAL_F16, code.sub(aligned, _I32(_ONE_HALF))),
        (">=", _LEAST_OVERFLOW, _I32(_F16_INFINITY)),
        (">", _F32_INFINITY, _I32(_QUIET_F16_NAN)),
    ):
        result = code.select(code.icmp_unsigned(test, size, _I32(limit)), special, result)
    return code.trunc(code.or_(result, code.lshr(code.xor(bits, size), _I32(16))), _I16)


def _widened(code: ir.IRBuilder, half: ir.Value) -> ir.Value:
    """The bits of the f32 that equals the f16 with the bits `half`."""
    size = code.and_(bits := code.zext(half, _I32), _I32(0x7FFF))
    moved = code.shl(size, _I32(_EXTRA_DIGITS))
    result = code.add(moved, _I32(_EXTRA_BIAS))
    denormal = code.bitcast(code.fmul(code.uitofp(size, _F32), _F32(2.0**-24)), _I32)
    for test, limit, special in (
        ("<", 1 << 10, denormal),
        (">=", _F16_INFINITY, code.or_(moved, _I32(_F32_INFINITY))),
    ):
        result = code.select(code.icmp_unsigned(test, size, _I32(limit)), special, result)
    return code.or_(result, code.shl(code.xor(bits, size), _I32(16)))
