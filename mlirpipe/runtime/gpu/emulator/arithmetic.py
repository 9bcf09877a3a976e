"""Integer, bit, comparison and move instructions."""

from collections.abc import Callable

import numpy as np

from mlirpipe.runtime.gpu.emulator import floats
from mlirpipe.runtime.gpu.emulator.memory import LOCAL_BASE
from mlirpipe.runtime.gpu.emulator.ptx import TYPE_BYTES, Fault, Instruction, Register, leaves
from mlirpipe.runtime.gpu.emulator.threads import Threads, dtype_of, executes


def _truncating_divide(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    return (dividend - np.fmod(dividend, divisor)) // divisor


_SAME_TYPE: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "div": _truncating_divide,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
_COMPARISONS: dict[str, Callable[..., np.ndarray]] = {
    "eq": np.equal,
    "ne": lambda left, right: (left < right) | (left > right),
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "num": lambda left, right: ~(np.isnan(left) | np.isnan(right)),
    "nan": lambda left, right: np.isnan(left) | np.isnan(right),
}
_CARRY = "%carry"


@executes(*_SAME_TYPE)
def same_type(threads: Threads, instruction: Instruction) -> None:
    if instruction.type in floats.FLOAT_TYPES:
        floats.compute(threads, instruction)
    elif "cc" in instruction.modifiers:
        with_carry(threads, instruction)
    else:
        result = _SAME_TYPE[instruction.opcode](*threads.sources(instruction))
        threads.write(instruction.operands[0], result)


@executes("mul", "mad")
def multiply(threads: Threads, instruction: Instruction) -> None:
    if instruction.type in floats.FLOAT_TYPES:
        floats.compute(threads, instruction)
    elif "cc" in instruction.modifiers:
        with_carry(threads, instruction)
    else:
        product = _product(threads, instruction)
        if instruction.opcode == "mad":
            addend = threads.read(instruction.operands[3], f"b{8 * product.itemsize}")
            product = product + addend.view(product.dtype)
        threads.write(instruction.operands[0], product)


def _product(threads: Threads, instruction: Instruction) -> np.ndarray:
    left, right = (threads.read(o, instruction.type) for o in instruction.operands[1:3])
    if "lo" in instruction.modifiers:
        return left * right
    # Python's own integers serve as the 128-bit type.
    wide = object if left.itemsize == 8 else f"{left.dtype.kind}{2 * left.itemsize}"
    product = left.astype(wide) * right.astype(wide)
    if "wide" in instruction.modifiers:
        return product
    return (product >> 8 * left.itemsize).astype(left.dtype)


@executes("addc", "subc", "madc")
def with_carry(threads: Threads, instruction: Instruction) -> None:
    unsigned = f"u{8 * TYPE_BYTES[instruction.type]}"
    left, right = (threads.read(o, unsigned) for o in instruction.operands[-2:])
    if instruction.opcode.startswith("mad"):
        left = _product(threads, instruction).view(right.dtype)
    carry = threads.registers[_CARRY] if instruction.opcode.endswith("c") else 0
    sign = -1 if instruction.opcode.startswith("sub") else 1
    total = left.astype(object) + sign * (right.astype(object) + carry)
    result = total % 256**left.itemsize
    if "cc" in instruction.modifiers:
        threads.registers[_CARRY] = total != result
    threads.write(instruction.operands[0], result.astype(left.dtype))


@executes("shl", "shr")
def shift(threads: Threads, instruction: Instruction) -> None:
    target, source, amount = instruction.operands
    value = threads.read(source, instruction.type)
    # Both numpy and PTX shift everything out when the amount is the width or more.
    bits = np.minimum(threads.read(amount, "u32"), 8 * value.itemsize).astype(value.dtype)
    threads.write(target, value << bits if instruction.opcode == "shl" else value >> bits)


def _joined(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return high.astype(np.uint64) << 32 | low


@executes("shf")
def funnel_shift(threads: Threads, instruction: Instruction) -> None:
    low, high, amount = threads.sources(instruction)
    bits = np.minimum(amount, 32) if "clamp" in instruction.modifiers else amount & 31
    both = _joined(low, high)
    result = both << bits >> 32 if "l" in instruction.modifiers else both >> bits
    threads.write(instruction.operands[0], result.astype(np.uint32))


@executes("prmt")
def permute_bytes(threads: Threads, instruction: Instruction) -> None:
    if len(instruction.modifiers) > 1:
        raise Fault("the emulator knows only the default mode of prmt")
    low, high, selectors = threads.sources(instruction)
    both, result = _joined(low, high), np.zeros((1, 1), np.uint32)
    for position in range(4):
        selector = selectors >> 4 * position
        byte = (both >> 8 * (selector & 7) & 0xFF).astype(np.uint32)
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * position
    threads.write(instruction.operands[0], result)


@executes("bfe")
def extract_bits(threads: Threads, instruction: Instruction) -> None:
    target, source, *field = instruction.operands
    value = threads.read(source, instruction.type)
    start, length = ((threads.read(o, "u32") & 0xFF).astype(value.dtype) for o in field)
    spare = 8 * value.itemsize - np.minimum(length, 8 * value.itemsize)
    threads.write(target, value >> start << spare >> spare)


@executes("bfi")
def insert_bits(threads: Threads, instruction: Instruction) -> None:
    bits, base, start, length = threads.sources(instruction)
    field = (np.ones_like(length) << length) - 1 << start
    threads.write(instruction.operands[0], base & ~field | bits << start & field)


@executes("popc", "clz")
def count_bits(threads: Threads, instruction: Instruction) -> None:
    (value,) = threads.sources(instruction)
    if instruction.opcode == "clz":
        for distance in (1, 2, 4, 8, 16, 32):
            value = value | value >> distance
        value = ~value
    threads.write(instruction.operands[0], np.bitwise_count(value).astype(np.uint32))


@executes("setp")
def compare(threads: Threads, instruction: Instruction) -> None:
    targets, *sources = instruction.operands
    if len(sources) > 2:
        raise Fault("the emulator does not know setp with a third operand")
    name = instruction.modifiers[0]
    lefts, rights = (floats.read_numbers(threads, source, instruction.type) for source in sources)
    for target, left, right in zip(leaves(targets), lefts, rights, strict=True):
        if name in _COMPARISONS:
            threads.write(target, _COMPARISONS[name](left, right))
        else:  # `ltu` and its kind also hold for a NaN
            unordered = _COMPARISONS["nan"](left, right)
            threads.write(target, _COMPARISONS[name[:-1]](left, right) | unordered)


@executes("selp")
def select(threads: Threads, instruction: Instruction) -> None:
    target, *choices, condition = instruction.operands
    if_true, if_false = (threads.read(choice, instruction.type) for choice in choices)
    threads.write(target, np.where(threads.read(condition, "pred"), if_true, if_false))


@executes("mov", "cvta")
def move(threads: Threads, instruction: Instruction) -> None:
    """All spaces share one range of addresses here, so `cvta` only widens a local one."""
    target, source = instruction.operands
    bits = 8 * TYPE_BYTES[instruction.type]
    if instruction.modifiers[0] == "local":
        threads.write(target, threads.read(source, "u64") | np.uint64(LOCAL_BASE))
    elif isinstance(source, list):
        width, dtype = bits // len(source), dtype_of(instruction.type)
        parts = [threads.read(part, f"b{width}").astype(dtype) for part in source]
        threads.write(target, sum((p << i * width for i, p in enumerate(parts[1:], 1)), parts[0]))
    elif isinstance(target, list):
        width, value = bits // len(target), threads.read(source, instruction.type)
        for position, part in enumerate(target):
            threads.write(part, (value >> position * width).astype(dtype_of(f"b{width}")))
    elif isinstance(source, Register) and source.name in threads.in_flight:
        # The assembler gives both names one register, so the product is now in flight in both.
        assert isinstance(target, Register)
        in_flight, threads.in_flight = threads.in_flight, {}
        threads.write(target, threads.read(source, instruction.type))
        threads.in_flight = in_flight
        in_flight[target.name] = in_flight[source.name]
    else:
        threads.write(target, threads.read(source, instruction.type))
