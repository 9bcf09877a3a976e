"""Floating-point instructions and conversions.

Each is computed in f64, with the error of that result where it matters, and rounded once to the
instruction's type. The `.approx` ones are therefore more accurate here than on a GPU.
"""

from collections.abc import Callable

import numpy as np

from mlirpipe.runtime.gpu.emulator.ptx import Fault, Instruction, Operand
from mlirpipe.runtime.gpu.emulator.threads import Threads, dtype_of, executes

FLOAT_TYPES = {"f16", "bf16", "f16x2", "bf16x2", "tf32", "f32", "f32x2", "f64"}
TF32_BITS = np.uint32(0xFFFFE000)
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _minimum(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A NaN loses to a number, and -0 is less than +0."""
    return np.where(
        (left == right) & np.signbit(left),
        left,
        np.where(left == right, right, np.fmin(left, right)),
    )


_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda left, right, addend: left * right + addend,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "min": _minimum,
    "max": lambda left, right: -_minimum(-left, -right),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def decode(bits: np.ndarray, ptx_type: str) -> np.ndarray:
    """Numbers, in f32 or f64, from the bits of a float type."""
    if ptx_type == "bf16":
        return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if ptx_type == "tf32":
        return (bits.view(np.uint32) & TF32_BITS).view(np.float32)
    return bits.view(np.float16).astype(np.float32) if ptx_type == "f16" else bits


def encode(value: np.ndarray, ptx_type: str, rounding: str | None = None) -> np.ndarray:
    """`value` rounded to a float type; to the nearest, with ties to even, unless told otherwise."""
    if ptx_type == "bf16":
        bits = value.astype(np.float32).view(np.uint32)
        rounded = bits if rounding == "rz" else bits + (0x7FFF + (bits >> 16 & 1))
        return np.where(np.isnan(value), 0x7FFF, rounded >> 16).astype(np.uint16)
    if ptx_type == "tf32":  # `.rna`: ties go away from zero
        bits = value.astype(np.float32).view(np.uint32)
        return np.where(np.isfinite(value), (bits + 0x1000) & TF32_BITS, bits)
    nearest = value.astype(dtype_of(ptx_type))
    return _redirect(nearest, value - nearest, rounding) if rounding else nearest


def _redirect(nearest: np.ndarray, error: np.ndarray, rounding: str | None) -> np.ndarray:
    """Step to the next float where rounding to nearest went the way that `rounding` forbids."""
    if rounding not in ("rm", "rp", "rz"):
        return nearest
    goal = {"rm": -np.inf, "rp": np.inf, "rz": 0.0}[rounding]
    overshot = np.sign(error) * np.sign(goal - nearest) > 0
    return np.where(overshot, np.nextafter(nearest, nearest.dtype.type(goal)), nearest)


def read_numbers(threads: Threads, operand: Operand, ptx_type: str) -> list[np.ndarray]:
    """One number, or the low and the high half of a packed pair."""
    bits = threads.read(operand, ptx_type)
    if not ptx_type.endswith("x2"):
        return [decode(bits, ptx_type)]
    size = bits.itemsize // 2
    halves = ((bits >> shift).astype(f"u{size}") for shift in (0, 8 * size))
    return [decode(half.view(dtype_of(ptx_type[:-2])), ptx_type[:-2]) for half in halves]


def _write_numbers(threads: Threads, instruction: Instruction, numbers: list[np.ndarray]) -> None:
    ptx_type = instruction.types[0]
    rounding = instruction.which("rm", "rp", "rz")
    if "sat" in instruction.modifiers:
        numbers = [np.fmin(np.fmax(number, 0), 1) for number in numbers]
    if "relu" in instruction.modifiers:
        numbers = [np.maximum(number, 0) for number in numbers]
    numbers = [_flushed(number, instruction) for number in numbers]
    value, *high = [encode(number, ptx_type.removesuffix("x2"), rounding) for number in numbers]
    if high:
        pairs = np.stack(np.broadcast_arrays(value, *high), axis=-1)
        value = pairs.view(dtype_of(ptx_type))[..., 0]
    threads.write(instruction.operands[0], value)


def _flushed(number: np.ndarray, instruction: Instruction) -> np.ndarray:
    if "ftz" not in instruction.modifiers or instruction.type != "f32":
        return number
    return np.where(np.abs(number) < np.finfo(np.float32).tiny, number * 0, number)


def compute(threads: Threads, instruction: Instruction) -> None:
    """Any instruction that computes floats from floats."""
    opcode = "fma" if instruction.opcode == "mad" else instruction.opcode
    if opcode == "fma":
        threads.counts.fma_instructions += threads.active_warps
    if opcode == "fma" and instruction.modifiers == ["rn", "f32"]:
        # The same as below, without the detours: models spend most of their time here.
        left, right, addend = threads.sources(instruction)
        total = left.astype(np.float64) * right + addend
        threads.write(instruction.operands[0], total.astype(np.float32))
        return
    # With two types, as in `add.f32.f16`, the first is that of the result and the last operand.
    *first, last = instruction.operands[1:]
    operands = [read_numbers(threads, operand, instruction.type) for operand in first]
    operands.append(read_numbers(threads, last, instruction.types[0]))
    results = []
    for numbers in zip(*operands, strict=True):
        wide = [_flushed(number, instruction).astype(np.float64) for number in numbers]
        result = _OPERATIONS[opcode](*wide)
        if "NaN" in instruction.modifiers:
            result = np.where(np.isnan(wide[0]) | np.isnan(wide[1]), np.nan, result)
        if instruction.type == "f64" and opcode in ("add", "fma"):
            result = _exact_f64(wide, result, instruction.which("rm", "rp", "rz"))
        results.append(result)
    _write_numbers(threads, instruction, results)


def _exact_f64(operands: list[np.ndarray], plain: np.ndarray, rounding: str | None) -> np.ndarray:
    """An f64 sum or multiply-add with one rounding, on which libdevice's f64 functions depend."""
    *factors, addend = operands
    product, product_error = _two_product(*factors) if len(factors) == 2 else (factors[0], 0.0)
    total, sum_error = _two_sum(product, addend)
    result, error = _two_sum(total, sum_error + product_error)
    usable = np.isfinite(result) & (result != 0)
    return np.where(usable, _redirect(result, error, rounding), plain)


def _two_sum(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Knuth's: the rounded sum, and exactly what the rounding lost."""
    total = left + right
    from_right = total - left
    return total, (left - (total - from_right)) + (right - from_right)


def _two_product(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Dekker's: the rounded product, and exactly what the rounding lost."""

    def halves(value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scaled = value * (2**27 + 1)
        high = scaled - (scaled - value)
        return high, value - high

    (left_high, left_low), (right_high, right_low) = halves(left), halves(right)
    product = left * right
    error = left_high * right_high - product + left_high * right_low + left_low * right_high
    return product, error + left_low * right_low


for _opcode in ("fma", "copysign", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh"):
    executes(_opcode)(compute)


@executes("testp")
def classify(threads: Threads, instruction: Instruction) -> None:
    tests = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}
    if instruction.modifiers[0] not in tests:
        raise Fault("the emulator does not know this class of float")
    (value,) = threads.sources(instruction)
    threads.write(instruction.operands[0], tests[instruction.modifiers[0]](value))


@executes("cvt")
def convert(threads: Threads, instruction: Instruction) -> None:
    result_type, source_type = instruction.types
    target, *sources = instruction.operands
    # A packed result lists its high half first.
    values = [decode(threads.read(source, source_type), source_type) for source in sources[::-1]]
    if to_integer := instruction.which(*_TO_INTEGER):
        values = [_TO_INTEGER[to_integer](value) for value in values]
    if result_type in FLOAT_TYPES:
        _write_numbers(threads, instruction, values)
    elif source_type in FLOAT_TYPES or "sat" in instruction.modifiers:
        threads.write(target, _saturate(values[0], dtype_of(result_type)))
    else:
        threads.write(target, values[0].astype(dtype_of(result_type)))


def _saturate(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = np.iinfo(dtype)
    wide = np.nan_to_num(value.astype(np.float64))
    inside = np.where(wide <= limits.min, dtype.type(limits.min), wide.astype(dtype))
    return np.where(wide >= limits.max, dtype.type(limits.max), inside)
