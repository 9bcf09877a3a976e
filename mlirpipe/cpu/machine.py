"""What schedules and the code generator know of a CPU."""

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from mlirpipe.errors import InputError

NATIVE = "native"

_SSE = ("sse3", "ssse3", "sse4.1", "sse4.2")
_AVX2 = (*_SSE, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")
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
    )


@functools.cache
def host_model() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{found[1] if found else 'unknown'} ({llvm.get_host_cpu_name()})"
