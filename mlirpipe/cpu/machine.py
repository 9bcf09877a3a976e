"""What schedules and the code generator know of a CPU."""

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from mlirpipe.cpu.dots import DOTS, Dot
from mlirpipe.errors import InputError

NATIVE = "native"

_SSE = ("sse3", "ssse3", "sse4.1", "sse4.2")
_AVX2 = (*_SSE, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_EXTRAS = sorted({feature for dot in DOTS for feature in dot.features}.difference(_AVX512))
LEVELS = {"x86-64-v2": _SSE, "x86-64-v3": _AVX2, "x86-64-v4": _AVX512}

# glibc's numbers for _SC_LEVEL1_DCACHE_SIZE and _SC_LEVEL2_CACHE_SIZE, which Python does not name.
_L1_SIZE, _L2_SIZE = 188, 191
_USUAL_L1, _USUAL_L2 = 32 << 10, 1 << 20


@dataclass(frozen=True)
class Machine:
    features: tuple[str, ...]
    tuned_for: str
    """LLVM's name of the processor whose latencies it should schedule for."""
    l1_bytes: int = _USUAL_L1
    l2_bytes: int = _USUAL_L2
    extras: tuple[str, ...] = ()
    """Features that only the kernels with a dot instruction use, and so require."""

    def speedup(self, dtype: str) -> float:
        """Products of `dtype` for each in f32, if a dot instruction issues as often as an FMA."""
        per_lane = 2 if dtype == "bf16" else 4
        rates = (
            per_lane * 4 * dot.lanes / self.vector_bytes for dot in self.dots(dtype) if dot.is_fused
        )
        return max(rates, default=1.0)

    def extras_in(self, llvm_ir: str) -> tuple[str, ...]:
        usable = [dot for dtype in ("i8", "bf16") for dot in self.dots(dtype)]
        used = {dot.intrinsic: dot for dot in reversed(usable) if dot.intrinsic in llvm_ir}
        return tuple(name for name in self.extras if any(name in d.features for d in used.values()))

    def dots(self, dtype: str) -> list[Dot]:
        """Its instructions for products of `dtype`, the fastest first."""
        present = {*self.features, *self.extras}
        return [dot for dot in DOTS if dot.dtype == dtype and present.issuperset(dot.features)]

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def registers(self) -> int:
        return 32 if "avx512f" in self.features else 16


@functools.cache
def machine_named(name: str) -> Machine:
    if name in LEVELS:
        return Machine(LEVELS[name], name)
    if name != NATIVE:
        raise InputError(f"unknown CPU '{name}': use {', '.join([NATIVE, *LEVELS])}")
    # Only these are used, so that saved code runs on as many other machines as it can.
    present = llvm.get_host_cpu_features()
    return Machine(
        tuple(feature for feature in _AVX512 if present.get(feature)),
        llvm.get_host_cpu_name(),
        os.sysconf(_L1_SIZE) or _USUAL_L1,
        os.sysconf(_L2_SIZE) or _USUAL_L2,
        tuple(feature for feature in _EXTRAS if present.get(feature)),
    )


@functools.cache
def host_model() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{found[1] if found else 'unknown'} ({llvm.get_host_cpu_name()})"
