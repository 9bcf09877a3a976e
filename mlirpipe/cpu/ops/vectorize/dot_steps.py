"""Finds the sums in which one dot instruction can do all the products of a word of weights."""

from torch_mlir import ir
from torch_mlir.dialects import vector

from mlirpipe.cpu.machines.dots import DOTS, Dot, add_products, cast_bits
from mlirpipe.cpu.ops.vectorize.memory import MemoryEmitter
from mlirpipe.index_ir import integers, scalar
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.emitter import Lane, lane_of
from mlirpipe.index_ir.expr import Accumulator, Apply, Expr, Load, Reduce, find
from mlirpipe.index_ir.index import Axis, extent
from mlirpipe.index_ir.integers import WORD_BITS, with_number
from mlirpipe.mlir import builder

DOT = "mlirpipe.dot"
"""`Apply(DOT, (total, first input, word))`. Its detail is the name of the instruction."""
_HIGH_NIBBLES = 0xF0F0F0F0 - (1 << 32)
_MOST_NIBBLES = 1 << 16
"""The longest sum of int4 that fits an i32, given that each is multiplied as 16 times itself."""


def with_dots(element: Expr, dot: Dot, across: Axis) -> Expr:
    """`element` with `dot` in the sums that suit it. `across` will run along the lanes."""

    def change(node: Expr) -> Expr | None:
        return _by_words(node, dot, across) if isinstance(node, Reduce) else None

    return scalar.rewrite(element, {}, change)


def _by_words(reduction: Reduce, dot: Dot, across: Axis) -> Expr | None:
    *outer, last = reduction.over
    match reduction.combining:
        case ("arith.addi", Apply("arith.muli", (Apply("arith.extui", (inputs,)), weights))):
            widths = (4, 8) if extent(reduction.over) <= _MOST_NIBBLES else (8,)
        case ("arith.addf", Apply("arith.mulf", (Apply("arith.extf", (inputs,)), weights))):
            widths = (16,)
        case _:
            return None
    if not isinstance(inputs, Load) or inputs.dtype != dot.dtype or across in inputs.axes:
        return None
    word = next(iter(find(weights, Load)), None)
    if word is None or word.dtype != "i32" or inputs.address.stride(last) != 1:
        return None
    bits = next((n for n in widths if _is_same(weights, integers.field_of(word, last.index, n))), 0)
    if not bits or last.extent % (count := WORD_BITS // bits):
        return None
    step, within = Axis(last.extent // count), Axis(count)
    word = scalar.rewrite(word, {last: step.index * count + within.index})
    if within in word.axes or reduction.inits[0] is not scalar.zero(reduction.dtype):
        return None
    words = [word]
    if bits == 4:
        words = [
            with_number("andi", w, _HIGH_NIBBLES) for w in (with_number("shli", word, 4), word)
        ]
    total: Expr = Accumulator(0, reduction.dtype)
    for number, each in enumerate(words):
        first = scalar.rewrite(inputs, {last: step.index * count + 4 * number})
        total = Apply(DOT, (total, first, each), total.dtype, dot.name, reduction.origin)
    total = Reduce((*outer, step), reduction.inits, (total,), reduction.origin)
    return with_number("shrsi", total, 4) if bits == 4 else total


def _is_same(one: Expr, other: Expr) -> bool:
    """Whether two expressions are equal apart from their source locations."""
    if isinstance(one, Apply) and isinstance(other, Apply) and one.name == other.name:
        return all(map(_is_same, one.operands, other.operands))
    return one is other


def emit_dot(emitter: MemoryEmitter, expr: Apply) -> ir.Value:
    total, first, word = expr.operands
    assert isinstance(first, Load)
    lane = lane_of(word.axes) or Lane(1)
    if (key := (DOT, first)) not in emitter.known:
        kind = ir.VectorType.get([4 // BYTES[first.dtype]], builder.element_type(first.dtype))
        run = emitter.read_contiguous(first.tensor, first.address, kind)
        emitter.known[key] = vector.extract(cast_bits(run, "i32"), [], [0])
    dot = next(dot for dot in DOTS if dot.name == expr.detail)
    inputs = emitter.broadcast(emitter.known[key], lane)
    result = add_products(dot, emitter.vector(total, lane), inputs, emitter.vector(word, lane))
    return result if lane.extent > 1 else vector.extract(result, [], [0])
