"""Conversions that LLVM leaves to a C compiler's runtime library, which we do not link."""

import functools

from llvmlite import ir

_I16, _I32, _F32, _F64 = ir.IntType(16), ir.IntType(32), ir.FloatType(), ir.DoubleType()
_QUIET_BF16_NAN = 0x7FC0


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
