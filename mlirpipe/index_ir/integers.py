"""The values that an integer expression can take, and integers packed into 32-bit words."""

from mlirpipe.index_ir import dtypes, scalar
from mlirpipe.index_ir.expr import Apply, Constant, Expr, Load
from mlirpipe.index_ir.index import Index
from mlirpipe.index_ir.tensor import Computed

Bounds = tuple[int, int]

WORD_BITS = 32
SYMMETRIC_BYTE = (-127, 127)
"""The bounds of a byte that can be negated."""
_DEEPEST = 12
"""How many ops deep `bounds` looks. A deeper search could take exponential time."""


def bounds(expr: Expr, depth: int = _DEEPEST) -> Bounds:
    """The least and greatest value, read as signed, or a wider range."""
    whole = dtypes.signed_range(expr.dtype)
    found = None
    match expr:
        case Constant(value) if expr.dtype != "i1":
            found = int(value), int(value)
        case Load(Computed() as tensor) if depth:
            found = bounds(tensor.body, depth - 1)
        case Load(tensor):
            found = tensor.bounds
        case Apply(name, operands) if depth and operands[-1].dtype not in dtypes.FLOATS:
            parts = [bounds(operand, depth - 1) for operand in operands[-2:]]
            found = _of_op(name.removeprefix("arith."), parts, dtypes.bits(operands[-1].dtype))
    return found if found and lies_within(found, whole) else whole


def _of_op(name: str, operands: list[Bounds], bits: int) -> Bounds | None:
    (low, high), (least, most) = operands[0], operands[-1]
    unsigned = (low, high) if low >= 0 else (0, 2**bits - 1)
    is_shift = least == most and 0 <= least < bits
    match name:
        case "extsi" | "trunci":
            return low, high
        case "extui":
            return unsigned
        case "addi":
            return low + least, high + most
        case "subi":
            return low - most, high - least
        case "andi" if max(low, least) >= 0:
            return 0, min(end for start, end in operands if start >= 0)
        case "shrsi" if is_shift:
            return low >> least, high >> least
        case "shrui" if is_shift:
            return unsigned[0] >> least, unsigned[1] >> least
        case "select":
            return min(low, least), max(high, most)
        case "maxsi":
            return max(low, least), max(high, most)
        case "minsi":
            return min(low, least), min(high, most)
    return None


def decided(expr: Expr) -> Expr | None:
    """The outcome of `<` or `>=`, if ranges settle it, as for a nibble that indexes 16 values."""
    tests = (scalar.SLT, scalar.ULT, scalar.SGE)
    if not isinstance(expr, Apply) or expr.name != "arith.cmpi" or expr.detail not in tests:
        return None
    (low, high), (least, most) = map(bounds, expr.operands)
    if (expr.detail == scalar.ULT and min(low, least) < 0) or not (high < least or low >= most):
        return None
    return scalar.TRUE if (high < least) != (expr.detail == scalar.SGE) else scalar.FALSE


def lies_within(inner: Bounds, outer: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def field_for(values: Bounds) -> tuple[int, int] | None:
    """(4 or 8 bits, offset) such that each value minus the offset is a signed integer that wide."""
    for bits in (4, 8):
        half = 2 ** (bits - 1)
        for offset in (0, half):
            if lies_within(values, (offset - half, offset + half - 1)):
                return bits, offset
    return None


def as_i32(value: Expr, is_signed: bool = True) -> Expr:
    """An integer as an i32, which must be able to hold it."""
    if isinstance(value, Constant):
        return Constant(
            value.value if is_signed else value.value % 2 ** dtypes.bits(value.dtype), "i32"
        )
    if value.dtype == "i32":
        return value
    if value.dtype != "i64":
        return scalar.apply("arith.extsi" if is_signed else "arith.extui", (value,), "i32")
    if isinstance(value, Apply) and value.name in ("arith.extsi", "arith.extui"):
        return as_i32(value.operands[0], value.name == "arith.extsi")
    return scalar.apply("arith.trunci", (value,), "i32")


def with_number(name: str, value: Expr, number: int) -> Expr:
    """`arith.<name>` of a value and a number. Adding 0, or shifting by it, is left out."""
    if number == 0 and name in ("addi", "subi", "shli", "shrsi"):
        return value
    return scalar.apply(f"arith.{name}", (value, Constant(number, value.dtype)), value.dtype)


def first_bit(position: Index, bits: int) -> Index:
    """The first bit, in its 32-bit word, of the number at `position` among those packed.

    Four in a row are in the four bytes, as dot instructions want them. So of eight nibbles, the
    first four are the low halves of the bytes.
    """
    if bits == 4:
        return position % 4 * 8 + position // 4 % 2 * 4
    return position % (WORD_BITS // bits) * bits


def in_place(value: Expr, position: Index, bits: int) -> Expr:
    """A word that holds only `value`, an i32 or a bf16, as the packed number at `position`."""
    if value.dtype == "bf16":
        value = as_i32(scalar.apply("arith.bitcast", (value,), "i16"))
    shift = scalar.position(first_bit(position, bits), "i32")
    return scalar.apply("arith.shli", (with_number("andi", value, 2**bits - 1), shift), "i32")


def pair_of_bf16(first: Expr, second: Expr) -> Expr:
    """The word that holds the upper halves of two f32."""
    low, high = (scalar.apply("arith.bitcast", (x,), "i32") for x in (first, second))
    halves = with_number("shrui", low, 16), with_number("andi", high, -(1 << 16))
    return scalar.apply("arith.ori", halves, "i32")


def field_of(word: Expr, position: Index, bits: int) -> Expr:
    """Unpack the number at `position` from its word: as an i32, or for 16 bits as an f32."""
    above = scalar.position(first_bit(position, bits) * -1 + (WORD_BITS - bits), "i32")
    on_top = scalar.apply("arith.shli", (word, above), "i32")
    if bits == 16:
        return scalar.apply("arith.bitcast", (with_number("andi", on_top, -(2**bits)),), "f32")
    return with_number("shrsi", on_top, WORD_BITS - bits)
