"""What schedules and the code generator know of a CPU."""

import contextlib
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from mlirpipe.cpu.machines.dots import DOTS, TO_BF16, Dot
from mlirpipe.errors import InputError

NATIVE = "native"

_SSE = ("sse3", "ssse3", "sse4.1", "sse4.2")
_AVX2 = (*_SSE, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
_EXTRAS = sorted({feature for dot in DOTS for feature in dot.features}.difference(_AVX512))
LEVELS = {"x86-64-v2": _SSE, "x86-64-v3": _AVX2, "x86-64-v4": _AVX512}

_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_USUAL_CACHE_BYTES = {1: 32 << 10, 2: 1 << 20, 3: 32 << 20}
_SYSCONF_NAMES = {1: 188, 2: 191}
"""glibc's numbers for the caches' sizes. Its L3 is a whole socket's, which no core may reach."""


@dataclass(frozen=True)
class Machine:
    features: tuple[str, ...]
    tuned_for: str
    """LLVM's name of the processor whose latencies it should schedule for."""
    l1_bytes: int = _USUAL_CACHE_BYTES[1]
    l2_bytes: int = _USUAL_CACHE_BYTES[2]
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
        needs = [*used.values(), *(self.dots("bf16") if TO_BF16 in llvm_ir else ())]
        return tuple(name for name in self.extras if any(name in dot.features for dot in needs))

    def dots(self, dtype: str) -> list[Dot]:
        """Its instructions for products of `dtype`, the fastest first."""
        present = {*self.features, *self.extras}
        return [dot for dot in DOTS if dot.dtype == dtype and present.issuperset(dot.features)]

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx" in self.features else 16

    @property
    def looks_up_nibbles(self) -> bool:
        """Whether one instruction picks from 16 floats, as `dots.looked_up` needs."""
        return "avx512f" in self.features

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
        host_cache_bytes()[1],
        host_cache_bytes()[2],
        tuple(feature for feature in _EXTRAS if present.get(feature)),
    )


def host_cache_bytes() -> dict[int, int]:
    """The size of each level of the first core's data caches.

    sysconf is for where Linux lists none. It describes the core on which the process started, so
    on a CPU with two kinds of core it can differ from one process to the next.
    """
    sizes = {}
    for cache in _CACHES.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            kind, level, size = ((cache / name).read_text() for name in ("type", "level", "size"))
            if kind.strip() != "Instruction":
                sizes[int(level)] = int(size.strip("K\n")) << 10
    for number, name in _SYSCONF_NAMES.items():
        with contextlib.suppress(OSError):
            sizes[number] = sizes.get(number) or os.sysconf(name)
    known = {level: size for level, size in sizes.items() if size > 0}
    return _USUAL_CACHE_BYTES | known


@functools.cache
def host_model() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{found[1] if found else 'unknown'} ({llvm.get_host_cpu_name()})"
