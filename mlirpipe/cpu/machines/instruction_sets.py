"""What the compiler knows of each architecture, apart from its dot instructions."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import llvm

from mlirpipe.runtime.cpu.architectures import AARCH64, TILE_FEATURES, X86_64

_MXCSR_FLUSH_TO_ZERO, _FPCR_FLUSH_TO_ZERO = 1 << 15, 1 << 24


class Vectors(NamedTuple):
    """A file of vector registers. Where it has no masked loads, LLVM tests and loads each lane."""

    feature: str
    """The feature that brings it. The last of an instruction set needs none."""
    nbytes: int
    registers: int
    load: tuple[str, str]
    """A load as inline assembly, and its constraints."""
    looks_up_nibbles: bool = False
    by_lane: bool = False
    """Whether an FMA takes a factor from a lane, so that an f32 needs no broadcast."""


class Level(NamedTuple):
    features: tuple[str, ...]
    tuned_for: str


@dataclass(frozen=True)
class InstructionSet:
    levels: dict[str, Level]
    general: tuple[str, ...]
    """The features that any kernel may use, if the host has them."""
    vectors: tuple[Vectors, ...]
    """The widest first."""
    fma: str
    """The feature that brings fused multiply-adds."""
    busy_sums: int
    """Enough independent FMAs to keep every pipe of any of its processors busy."""
    flushing_denormals: Callable[[], AbstractContextManager[None]]
    """Ops created inside round denormal results to zero. The thread's mode is then put back."""


@contextmanager
def _flushing_by_mxcsr() -> Iterator[None]:
    i32 = ir.IntegerType.get_signless(32)
    cell = llvm.alloca(llvm.PointerType.get(), llvm.mlir_constant(ir.IntegerAttr.get(i32, 1)), i32)
    llvm.call_intrinsic(None, "llvm.x86.sse.stmxcsr", [cell], [], [])
    old = llvm.load(i32, cell)

    def set_mode(mode: ir.Value) -> None:
        llvm.store(mode, cell)
        llvm.call_intrinsic(None, "llvm.x86.sse.ldmxcsr", [cell], [], [])

    set_mode(llvm.or_(old, llvm.mlir_constant(ir.IntegerAttr.get(i32, _MXCSR_FLUSH_TO_ZERO))))
    yield
    set_mode(old)


@contextmanager
def _flushing_by_fpcr() -> Iterator[None]:
    """This also takes denormal operands for zero."""
    i64 = ir.IntegerType.get_signless(64)
    old = llvm.call_intrinsic(i64, "llvm.aarch64.get.fpcr", [], [], [])
    flushing = llvm.or_(old, llvm.mlir_constant(ir.IntegerAttr.get(i64, _FPCR_FLUSH_TO_ZERO)))
    llvm.call_intrinsic(None, "llvm.aarch64.set.fpcr", [flushing], [], [])
    yield
    llvm.call_intrinsic(None, "llvm.aarch64.set.fpcr", [old], [], [])


_SSE = ("sse3", "ssse3", "sse4.1", "sse4.2")
_AVX2 = (*_SSE, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_AMX = (*_AVX512, "avx512vnni", "avx512bf16", *TILE_FEATURES)

INSTRUCTION_SETS = {
    X86_64: InstructionSet(
        levels={
            "x86-64-v2": Level(_SSE, "x86-64-v2"),
            "x86-64-v3": Level(_AVX2, "x86-64-v3"),
            "x86-64-v4": Level(_AVX512, "x86-64-v4"),
            "x86-64-v4-amx": Level(_AMX, "sapphirerapids"),
        },
        general=_AVX512,
        vectors=(
            Vectors("avx512f", 64, 32, ("vmovups ($1), $0", "=v,r"), looks_up_nibbles=True),
            Vectors("avx", 32, 16, ("vmovups ($1), $0", "=v,r")),
            Vectors("", 16, 16, ("movups ($1), $0", "=v,r")),
        ),
        fma="fma",
        busy_sums=12,
        flushing_denormals=_flushing_by_mxcsr,
    ),
    AARCH64: InstructionSet(
        levels={
            "armv8.2-a": Level(("neon", "dotprod"), "neoverse-n1"),
            "armv8.6-a": Level(("neon", "dotprod", "i8mm", "bf16"), "neoverse-v1"),
        },
        general=("neon",),
        vectors=(Vectors("", 16, 32, ("ldr ${0:q}, [$1]", "=w,r"), by_lane=True),),
        fma="neon",
        busy_sums=24,
        flushing_denormals=_flushing_by_fpcr,
    ),
}
