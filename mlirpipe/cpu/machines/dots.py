"""The instructions that multiply the narrow numbers in each 32-bit lane, and add the products."""

from collections.abc import Callable
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import llvm, vector

from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import binary, create


@dataclass(frozen=True)
class Dot:
    name: str
    """The value of the option `dot` of `mlirpipe.vectorize` that selects this instruction."""
    dtype: str
    """`i8` is unsigned times signed bytes, added as i32. `bf16` is added as f32."""
    lanes: int
    features: tuple[str, ...]
    intrinsic: str

    @property
    def is_fused(self) -> bool:
        """Whether it is one instruction, which needs no registers beyond its operands'."""
        return "pmadd" not in self.intrinsic


DOTS = (
    Dot("vnni512", "i8", 16, ("avx512vnni",), "avx512.vpdpbusd.512"),
    Dot("vnni256", "i8", 8, ("avx512vnni", "avx512vl"), "avx512.vpdpbusd.256"),
    Dot("avxvnni", "i8", 8, ("avxvnni",), "avx512.vpdpbusd.256"),
    Dot("pmaddwd512", "i8", 16, ("avx512bw",), "avx512.pmaddw.d.512"),
    Dot("pmaddwd256", "i8", 8, ("avx2",), "avx2.pmadd.wd"),
    Dot("pmaddwd128", "i8", 4, (), "sse2.pmadd.wd"),
    Dot("bf16x512", "bf16", 16, ("avx512bf16",), "avx512bf16.dpbf16ps.512"),
)
"""Every dot instruction that a schedule may use, the fastest first."""


def add_products(dot: Dot, total: ir.Value, inputs: ir.Value, weights: ir.Value) -> ir.Value:
    """`inputs` and `weights` are vectors of i32, with at most the instruction's lanes."""
    count = total.type.shape[0]
    total, inputs, weights = (_resized(value, dot.lanes) for value in (total, inputs, weights))

    def call(*operands: ir.Value) -> ir.Value:
        return llvm.call_intrinsic(total.type, f"llvm.x86.{dot.intrinsic}", operands, [], [])

    if dot.is_fused:
        total = call(total, cast_bits(inputs, dot.dtype), cast_bits(weights, dot.dtype))
    else:
        total = binary("arith.addi", total, _by_halves(call, inputs, weights))
    return _resized(total, count)


def _by_halves(multiply: Callable[..., ir.Value], inputs: ir.Value, weights: ir.Value) -> ir.Value:
    """Multiplies even and odd bytes separately, in 16 bits, since `vpmaddubsw` would saturate."""
    inputs, weights = cast_bits(inputs, "i16"), cast_bits(weights, "i16")
    even_weights = binary("arith.shrsi", binary("arith.shli", weights, 8), 8)
    even = multiply(binary("arith.andi", inputs, 0xFF), even_weights)
    odd = multiply(binary("arith.shrui", inputs, 8), binary("arith.shrsi", weights, 8))
    return binary("arith.addi", even, odd)


def cast_bits(value: ir.Value, dtype: str) -> ir.Value:
    element = builder.element_type(dtype)
    count = value.type.shape[0] * value.type.element_type.width // element.width
    return create("vector.bitcast", ir.VectorType.get([count], element), [value])


def _resized(value: ir.Value, lanes: int) -> ir.Value:
    count = value.type.shape[0]
    if count == lanes:
        return value
    return vector.shuffle(value, value, [min(lane, count - 1) for lane in range(lanes)])
