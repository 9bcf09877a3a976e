"""Turns the integers in a word into floats with fewer instructions than two shifts and a cast."""

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import vector

from mlirpipe.cpu.machines.dots import TABLE_LANES, cast_bits, looked_up
from mlirpipe.index_ir.emitter import Emitter, lane_of
from mlirpipe.index_ir.expr import Apply, Constant, Expr
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import binary, create

_TOP_BYTE = 2.0**24


def _field(expr: Expr) -> tuple[Expr, int, int] | None:
    """The word, the first bit and the width of a signed field that `expr` has as an f32."""
    match expr:
        case Apply("arith.sitofp", (Apply("arith.shrsi", (shifted, Constant(int(right)))),), "f32"):
            match shifted:
                case Apply("arith.shli", (word, Constant(int(left))), "i32") if 0 <= left <= right:
                    return (word, right - left, 32 - right) if lane_of(word.axes) else None
    return None


def unpacked(emitter: Emitter, expr: Expr, has_tables: bool) -> ir.Value | None:
    """The value of `expr`, if it is a nibble as a float, or a multiply-add with a byte."""
    if has_tables and (field := _field(expr)) and field[2] == 4:
        words = emitter.value(field[0])
        return _looked_up(words, field[1]) if words.type.shape == [TABLE_LANES] else None
    if not isinstance(expr, Apply) or expr.name != "math.fma":
        return None
    factor, weight, total = expr.operands
    field = _field(weight)
    if not field or field[2] != 8 or field[1] % 8 or lane_of(factor.axes):
        return None
    # One shuffle moves the byte to the top of its lane, which keeps its sign but multiplies it by
    # 2^24. The other factor, which all columns share, is divided by that.
    lane, octets = lane_of(weight.axes), cast_bits(emitter.value(field[0]), "i8")
    count = octets.type.shape[0]
    places = [n - 3 + field[1] // 8 if n % 4 == 3 else count for n in range(count)]
    on_top = cast_bits(vector.shuffle(octets, builder.constant(octets.type, 0), places), "i32")
    large = create("arith.sitofp", builder.like(on_top.type, "f32"), [on_top])
    if (key := ("small", factor, large.type)) not in emitter.known:
        emitter.known[key] = binary("arith.mulf", emitter.vector(factor, lane), 1 / _TOP_BYTE)
    return create("math.fma", large.type, [emitter.known[key], large, emitter.vector(total, lane)])


def _looked_up(words: ir.Value, first_bit: int) -> ir.Value:
    kind = builder.like(words.type, "f32")
    values = ((np.arange(TABLE_LANES) + 8) % 16 - 8).astype(np.float32)
    table = create("arith.constant", kind, value=ir.DenseElementsAttr.get(values, type=kind))
    return looked_up(table, binary("arith.shrui", words, first_bit))
