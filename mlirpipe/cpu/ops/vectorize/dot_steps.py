"""Finds the sums in which one dot instruction can do all the products of a word of weights."""

from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import vector

from mlirpipe.cpu.machines import dots
from mlirpipe.cpu.machines.dots import Dot
from mlirpipe.cpu.ops.vectorize.memory import MemoryEmitter
from mlirpipe.index_ir import integers, scalar
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.emitter import Lane, lane_of
from mlirpipe.index_ir.expr import Accumulator, Apply, Constant, Expr, Load, Reduce, find
from mlirpipe.index_ir.index import Axis, Index, constant, extent
from mlirpipe.index_ir.integers import WORD_BITS, with_number
from mlirpipe.mlir import builder
from mlirpipe.rounding import ceil_div

DOT = "mlirpipe.dot"
"""`Apply(DOT, (total, left, right))` on words, of which the left has the unsigned bytes.

Its detail is the name of the instruction. With two pairs of words, the left ones are below 16, and
the total is two halves of 16 bits. That is for instructions that are not fused.
"""
SIGNED_DOT = "mlirpipe.signed_dot"
"""`Apply(SIGNED_DOT, (total, weights, inputs))` on words of signed bytes."""
HALVES = "mlirpipe.sum_of_halves"
"""`Apply(HALVES, (total,))` adds those halves."""
_MOST_WORDS_IN_HALVES = 4
"""Each word adds four products of at most 15 * 128 to a half."""
WORD_AT = "mlirpipe.word_at"
"""`Apply(WORD_AT, (load,))` is the 32 bits that start at a load's element."""
OF_PAIR = "mlirpipe.word_of_pair"
"""`Apply(OF_PAIR, (load,), detail=n)` is the word that lies n after a load's, in a pair of them."""
HIGH_NIBBLES = int.from_bytes(b"\xf0" * 4, signed=True)
_MOST_NIBBLES = 1 << 16
"""The longest sum of int4 that fits an i32, given that each is multiplied as 16 times itself."""
EMITTERS: dict[str, Any] = {
    DOT: dots.add_products,
    SIGNED_DOT: dots.add_signed_products,
    HALVES: dots.sum_of_halves,
}


def with_dots(element: Expr, dot: Dot, across: Axis) -> Expr:
    """`element` with `dot` in the sums that suit it. `across` will run along the lanes."""

    def change(node: Expr) -> Expr | None:
        return _by_words(node, dot, across) if isinstance(node, Reduce) else None

    return scalar.rewrite(element, {}, change)


def products_in(update: Expr) -> list[tuple[Expr, Expr]]:
    """The inputs and the weights of each fused dot instruction in one step of a sum, in order."""
    found = list[tuple[Expr, Expr]]()
    while isinstance(update, Apply) and update.name in (DOT, SIGNED_DOT):
        total, left, right = update.operands
        found.insert(0, (left, right) if update.name == DOT else (right, left))
        update = total
    return found


def _by_words(reduction: Reduce, dot: Dot, across: Axis) -> Expr | None:
    (*outer, last), name = reduction.over, DOT
    any_width = (4, 8) if extent(reduction.over) <= _MOST_NIBBLES else (8,)
    match reduction.combining:
        case ("arith.addi", Apply("arith.muli", (Apply("arith.extui", (inputs,)), weights))):
            widths, is_signed = any_width, False
        case ("arith.addi", Apply("arith.muli", (Apply("arith.extsi", (inputs,)), unsigned))):
            match unsigned:
                case Apply("arith.addi", (weights, Constant(8 | 128 as half))):
                    widths, is_signed = (int(half).bit_length(),), True
                case weights if dot.of_signed:
                    widths, is_signed, name = any_width, False, SIGNED_DOT
                case weights if dot.sign and integers.bounds(inputs) == integers.SYMMETRIC_BYTE:
                    widths, is_signed = (8,), False
                    name = SIGNED_DOT
                case _:
                    return None
        case ("arith.addf", Apply("arith.mulf", (Apply("arith.extf", (inputs,)), weights))):
            widths, is_signed = (16,), False
        case _:
            return None
    is_flipped = False
    match inputs:
        case Apply("arith.xori", (unflipped, Constant(-128))):
            inputs, is_flipped = unflipped, True
    if name == DOT and not dot.intrinsic:
        return None
    if not isinstance(inputs, Load) or inputs.dtype != dot.dtype or across in inputs.axes:
        return None
    word = next(reversed(find(weights, Load)), None)  # Any before it pick from a stack.
    if word is None or word.dtype != "i32" or inputs.address.stride(last) != 1:
        return None
    bits = next((n for n in widths if _is_same(weights, integers.field_of(word, last.index, n))), 0)
    if not bits:
        return None
    count = WORD_BITS // bits
    if last.extent < count or (last.extent % count and bits < 16):
        return None
    is_paired = bool(dot.matrix) and not is_signed and _is_in_pairs(word, last, count)
    span = count * (1 + is_paired)
    step, within = Axis(ceil_div(last.extent, span)), Axis(count)
    over = (*outer, step) if step.extent > 1 or not outer else tuple(outer)
    first = step.index * span if step in over else constant(0)
    word = scalar.rewrite(word, {last: first + within.index})
    if within in word.axes or not (is_signed or reduction.inits[0] is scalar.zero(reduction.dtype)):
        return None
    runs = [_run(inputs, last, first + start) for start in range(0, span, 4 // BYTES[dot.dtype])]
    runs = [_in_each_byte("xori", run, 0x80) for run in runs] if is_flipped else runs

    def add(total: Expr, *words: Expr) -> Expr:
        return Apply(name, (total, *words), total.dtype, dot.name, reduction.origin)

    def summed(update: Expr) -> Expr:
        return Reduce(over, reduction.inits, (update,), reduction.origin)

    total: Expr = Accumulator(0, reduction.dtype)
    if is_signed and bits == 8:
        return summed(add(total, _in_each_byte("xori", word, 0x80), runs[0]))
    if is_signed:
        word = _in_each_byte("xori", word, 0x88)
        low, high = (_in_each_byte("andi", w, 0x0F) for w in (word, with_number("shrui", word, 4)))
        if dot.is_fused or extent(over) > _MOST_WORDS_IN_HALVES:
            return summed(add(add(total, low, runs[0]), high, runs[1]))
        step_of_halves = add(total, low, runs[0], high, runs[1])
        halves = Reduce(over, (scalar.zero("i32"),), (step_of_halves,), reduction.origin)
        whole = Apply(HALVES, (halves,), "i32", dot.name, reduction.origin)
        return scalar.binary("arith.addi", whole, reduction.inits[0], reduction.origin)
    words = (
        [Apply(OF_PAIR, (word,), "i32", n, reduction.origin) for n in (0, 1)]
        if is_paired
        else [word]
    )
    parts = [words]
    if bits == 4:  # A nibble keeps its sign at the top of its byte, as 16 times itself.
        parts = [[with_number("shli", each, 4) for each in words], words]
        parts = [[_in_each_byte("andi", each, 0xF0) for each in part] for part in parts]
    for n, part in enumerate(parts):
        for run, each in zip(runs[n :: len(parts)], part, strict=True):
            total = add(total, run, each) if name == DOT else add(total, each, run)
    return with_number("shrsi", summed(total), 4) if bits == 4 else summed(total)


def _is_in_pairs(word: Load, k: Axis, count: int) -> bool:
    """Whether each even word along `k`, of `count` numbers, lies just before the next one."""
    if k.extent % (2 * count):
        return False
    start = Axis(k.extent // (2 * count)).index * (2 * count)
    one, other = (word.address.substitute({k: start + n}) for n in (0, count))
    return other - one == constant(1)


def _run(inputs: Load, k: Axis, start: Index) -> Expr:
    """The word of inputs from `start`. The last of an odd number of bf16 is paired with zero."""
    last = k.extent - 4 // BYTES[inputs.dtype]
    word = word_at(scalar.rewrite(inputs, {k: start.at_most(last)}))
    return scalar.select(scalar.guard(start * -1 + last), word, with_number("shrui", word, 16))


def word_at(load: Expr) -> Expr:
    return scalar.apply(WORD_AT, (load,), "i32")


def _in_each_byte(name: str, word: Expr, byte: int) -> Expr:
    return with_number(name, word, int.from_bytes(bytes([byte] * 4), signed=True))


def _is_same(one: Expr, other: Expr) -> bool:
    """Whether two expressions are equal apart from their source locations."""
    if isinstance(one, Apply) and isinstance(other, Apply) and one.name == other.name:
        return all(map(_is_same, one.operands, other.operands))
    return one is other


def emit_word_at(emitter: MemoryEmitter, expr: Apply) -> ir.Value:
    (first,) = expr.operands
    assert isinstance(first, Load)
    kind = ir.VectorType.get([4 // BYTES[first.dtype]], builder.element_type(first.dtype))
    run = emitter.read_contiguous(first.tensor, first.address, kind)
    return vector.extract(dots.cast_bits(run, "i32"), [], [0])


def emit_dot(emitter: MemoryEmitter, expr: Apply) -> ir.Value:
    lane = lane_of(expr.axes) or Lane(1)
    operands = (emitter.vector(operand, lane) for operand in expr.operands)
    result = EMITTERS[expr.name](dots.named(str(expr.detail)), *operands)
    return result if lane.extent > 1 else vector.extract(result, [], [0])
