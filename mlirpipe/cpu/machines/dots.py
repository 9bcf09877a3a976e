"""The instructions that multiply the narrow numbers in each 32-bit lane, and add the products."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import llvm, vector

from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import binary, create


@dataclass(frozen=True)
class Dot:
    name: str
    """The value of the option `instruction` of `mlirpipe.multiply_words` that selects it."""
    dtype: str
    """`i8` is unsigned times signed bytes, added as i32. `bf16` is added as f32."""
    lanes: int
    features: tuple[str, ...]
    intrinsic: str
    """Empty if it has only `of_signed`."""
    of_bytes: str = ""
    """If it multiplies 16-bit numbers, the intrinsic that does bytes, whose sums saturate."""
    sign: str = ""
    """The intrinsic that gives bytes the signs of others, so `of_bytes` can take signed ones."""
    of_signed: str = ""
    """The intrinsic for two signed bytes."""
    to_bf16: str = ""
    """The intrinsic that rounds f32, and takes denormals for zero."""
    by_lane: bool = False
    """Whether one operand can be any lane of a register, so that one load serves four steps."""
    matrix: str = ""
    """The intrinsic that does two steps of `intrinsic` for two rows and two columns."""
    signed_matrix: str = ""
    """The same for `of_signed`."""
    in_tiles: bool = False
    """Whether it multiplies 16 rows by 16 words at once, in `tile_registers`."""

    @property
    def rate(self) -> int:
        """Its speed as a multiple of a plain dot's. Whole tiles are taken to need 16 cycles."""
        return 8 if self.in_tiles else 2 if self.matrix else 1

    @property
    def intrinsics(self) -> list[str]:
        """Those that may need features of their own."""
        names = self.intrinsic, self.of_signed, self.to_bf16, self.matrix, self.signed_matrix
        return list(filter(None, names))

    @property
    def is_fused(self) -> bool:
        """Whether it is one instruction, which needs no registers beyond its operands'."""
        return not self.of_bytes


DOTS = (
    Dot(
        "amx-int8",
        "i8",
        16,
        ("amx-tile", "amx-int8"),
        "x86.tdpbusd",
        of_signed="x86.tdpbssd",
        in_tiles=True,
    ),
    Dot("amx-bf16", "bf16", 16, ("amx-tile", "amx-bf16"), "x86.tdpbf16ps", in_tiles=True),
    Dot("vnni512", "i8", 16, ("avx512vnni",), "x86.avx512.vpdpbusd.512"),
    Dot("vnni256", "i8", 8, ("avx512vnni", "avx512vl"), "x86.avx512.vpdpbusd.256"),
    Dot("avxvnni", "i8", 8, ("avxvnni",), "x86.avx512.vpdpbusd.256"),
    Dot(
        "pmaddwd512",
        "i8",
        16,
        ("avx512bw",),
        "x86.avx512.pmaddw.d.512",
        "x86.avx512.pmaddubs.w.512",
    ),
    Dot(
        "pmaddwd256",
        "i8",
        8,
        ("avx2",),
        "x86.avx2.pmadd.wd",
        "x86.avx2.pmadd.ub.sw",
        "x86.avx2.psign.b",
    ),
    Dot(
        "pmaddwd128",
        "i8",
        4,
        ("ssse3",),
        "x86.sse2.pmadd.wd",
        "x86.ssse3.pmadd.ub.sw.128",
        "x86.ssse3.psign.b.128",
    ),
    Dot(
        "bf16x512",
        "bf16",
        16,
        ("avx512bf16",),
        "x86.avx512bf16.dpbf16ps.512",
        to_bf16="x86.avx512bf16.cvtneps2bf16.512",
    ),
    Dot(
        "smmla",
        "i8",
        4,
        ("dotprod", "i8mm"),
        "aarch64.neon.usdot",
        of_signed="aarch64.neon.sdot",
        by_lane=True,
        matrix="aarch64.neon.usmmla",
        signed_matrix="aarch64.neon.smmla",
    ),
    Dot("sdot", "i8", 4, ("dotprod",), "", of_signed="aarch64.neon.sdot", by_lane=True),
    Dot(
        "bfmmla",
        "bf16",
        4,
        ("bf16",),
        "aarch64.neon.bfdot",
        by_lane=True,
        matrix="aarch64.neon.bfmmla",
    ),
)
"""Every dot instruction that a schedule may use, the fastest first."""
_ANY_LANE = -1
"""In a shuffle, a lane whose value does not matter, and so costs no instruction."""
TABLE_LANES = 16
"""A vector of AVX-512 holds a float for every nibble."""
LOOK_UP = "x86.avx512.permvar.sf.512"


def named(name: str) -> Dot:
    return next(dot for dot in DOTS if dot.name == name)


def add_products(dot: Dot, total: ir.Value, *words: ir.Value) -> ir.Value:
    """`words` are one pair or two, as vectors of i32 with at most the instruction's lanes.

    The first of a pair has the unsigned bytes. Two pairs are for an instruction that is not fused:
    their products are added to the 16-bit halves of `total`, which must have room for them.
    """
    count, total = total.type.shape[0], _resized(total, dot.lanes)
    numbers = [cast_bits(_resized(word, dot.lanes), dot.dtype) for word in words]
    pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
    multiply = functools.partial(_call, dot.intrinsic, total.type)
    if dot.is_fused:
        # The operand that can be a lane is the last, and it is the first that callers broadcast.
        total = multiply(total, *numbers[:: -1 if dot.by_lane and dot.dtype == "bf16" else 1])
    elif len(pairs) == 1:
        total = binary("arith.addi", total, _by_halves(multiply, *pairs[0]))
    else:
        halves = cast_bits(total, "i16")
        for pair in pairs:
            halves = binary("arith.addi", halves, _call(dot.of_bytes, halves.type, *pair))
        total = cast_bits(halves, "i32")
    return _resized(total, count)


def add_signed_products(dot: Dot, total: ir.Value, weights: ir.Value, inputs: ir.Value) -> ir.Value:
    """Both have signed bytes. With `sign`, inputs take the weights' signs, so none may be -128."""
    left, right = (cast_bits(_resized(word, dot.lanes), "i8") for word in (weights, inputs))
    if dot.of_signed:
        whole = _resized(total, dot.lanes)
        return _resized(_call(dot.of_signed, whole.type, whole, left, right), total.type.shape[0])
    sizes, signed = create("math.absi", left.type, [left]), _call(dot.sign, left.type, right, left)
    halves = _call(dot.of_bytes, cast_bits(left, "i16").type, sizes, signed)
    sums = sum_of_halves(dot, cast_bits(halves, "i32"))
    return binary("arith.addi", total, _resized(sums, total.type.shape[0]))


def add_square(intrinsic: str, total: ir.Value, rows: ir.Value, columns: ir.Value) -> ir.Value:
    """`total` is 2 by 2. The others have two words for each of two rows or columns."""
    dtype = "bf16" if isinstance(total.type.element_type, ir.F32Type) else "i8"
    return _call(intrinsic, total.type, total, cast_bits(rows, dtype), cast_bits(columns, dtype))


def zip_halves(first: ir.Value, second: ir.Value, half: int) -> ir.Value:
    """That half of each vector of four. It turns two rows into two squares, and back."""
    return vector.shuffle(first, second, [2 * half + lane for lane in (0, 1, 4, 5)])


def sum_of_halves(dot: Dot, total: ir.Value) -> ir.Value:
    whole = _resized(total, dot.lanes)
    halves = cast_bits(whole, "i16")
    added = _call(dot.intrinsic, whole.type, halves, builder.constant(halves.type, 1))
    return _resized(added, total.type.shape[0])


def _by_halves(multiply: Callable[..., ir.Value], unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Multiplies even and odd bytes separately, in 16 bits, since `vpmaddubsw` would saturate."""
    unsigned, signed = cast_bits(unsigned, "i16"), cast_bits(signed, "i16")
    even_signed = binary("arith.shrsi", binary("arith.shli", signed, 8), 8)
    even = multiply(binary("arith.andi", unsigned, 0xFF), even_signed)
    odd = multiply(binary("arith.shrui", unsigned, 8), binary("arith.shrsi", signed, 8))
    return binary("arith.addi", even, odd)


def rounded_to_bf16(dot: Dot, floats: ir.Value) -> ir.Value | None:
    """By one instruction, which takes denormals for zero. None if it does not suit their type."""
    shape, lanes = getattr(floats.type, "shape", []), dot.lanes
    if not dot.to_bf16 or len(shape) != 1 or shape[0] > lanes:
        return None
    whole = _resized(floats, lanes)
    return _resized(_call(dot.to_bf16, builder.like(whole.type, "bf16"), whole), shape[0])


def looked_up(table: ir.Value, indices: ir.Value) -> ir.Value:
    """The floats of `table` at the low four bits of each index."""
    return _call(LOOK_UP, table.type, table, indices)


def _call(intrinsic: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    return llvm.call_intrinsic(result, f"llvm.{intrinsic}", operands, [], [])


def cast_bits(value: ir.Value, dtype: str) -> ir.Value:
    element = builder.element_type(dtype)
    count = value.type.shape[0] * value.type.element_type.width // element.width
    return create("vector.bitcast", ir.VectorType.get([count], element), [value])


def _resized(value: ir.Value, lanes: int) -> ir.Value:
    count = value.type.shape[0]
    if count == lanes:
        return value
    return vector.shuffle(
        value, value, [lane if lane < count else _ANY_LANE for lane in range(lanes)]
    )
