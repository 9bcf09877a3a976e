"""What schedules and the code generator know of a CPU."""

import contextlib
import functools
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from mlirpipe.cpu.machines.dots import DOTS, LOOK_UP, Dot
from mlirpipe.cpu.machines.instruction_sets import INSTRUCTION_SETS, InstructionSet, Vectors
from mlirpipe.errors import CompileError, InputError
from mlirpipe.runtime.cpu.architectures import (
    TILE_FEATURES,
    Architecture,
    architecture_with,
    host_architecture,
    host_features,
)

NATIVE = "native"

LEVELS = {name: level for each in INSTRUCTION_SETS.values() for name, level in each.levels.items()}
CPU_HELP = "native, or a level such as x86-64-v3 or armv8.2-a"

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

    @property
    def architecture(self) -> Architecture:
        return architecture_with(self.features)

    @property
    def instructions(self) -> InstructionSet:
        return INSTRUCTION_SETS[self.architecture]

    def speedup(self, dtype: str) -> float:
        """Products of `dtype` for each in f32, if a dot instruction issues as often as an FMA."""
        per_lane = 2 if dtype == "bf16" else 4
        fused = (dot for dot in self._usable if dot.dtype == dtype and dot.is_fused)
        rates = (per_lane * 4 * dot.lanes * dot.rate / self.vector_bytes for dot in fused)
        return max(rates, default=1.0)

    def extras_in(self, llvm_ir: str) -> tuple[str, ...]:
        dots = reversed(self._usable)
        used = {name: dot for dot in dots for name in dot.intrinsics if name in llvm_ir}
        return tuple(name for name in self.extras if any(name in d.features for d in used.values()))

    def require_instructions_in(self, llvm_ir: str) -> None:
        """LLVM would end the process at an instruction that the CPU lacks."""
        present = {name for dot in self._usable for name in dot.intrinsics}
        needs = {name: dot.features for dot in DOTS for name in dot.intrinsics}
        needs |= {} if self.looks_up_nibbles else {LOOK_UP: ("avx512f",)}
        for name, features in needs.items():
            if f"@llvm.{name}" in llvm_ir and name not in present:
                raise CompileError(f"llvm.{name} needs a target with {', '.join(features)}")

    def dots(self, dtype: str) -> list[Dot]:
        """Its instructions for products of `dtype` in vectors, the fastest first."""
        return [dot for dot in self._usable if dot.dtype == dtype and not dot.in_tiles]

    def tile_dot(self, dtype: str) -> Dot | None:
        return next((dot for dot in self._usable if dot.dtype == dtype and dot.in_tiles), None)

    @property
    def _usable(self) -> list[Dot]:
        return [dot for dot in DOTS if {*self.features, *self.extras}.issuperset(dot.features)]

    @functools.cached_property
    def vectors(self) -> Vectors:
        return next(v for v in self.instructions.vectors if v.feature in ("", *self.features))

    @property
    def has_fma(self) -> bool:
        return self.instructions.fma in self.features

    @property
    def vector_bytes(self) -> int:
        return self.vectors.nbytes

    @property
    def looks_up_nibbles(self) -> bool:
        """Whether one instruction picks from 16 floats, as `dots.looked_up` needs."""
        return self.vectors.looks_up_nibbles

    @property
    def registers(self) -> int:
        return self.vectors.registers


@functools.cache
def machine_named(name: str) -> Machine:
    if name in LEVELS:
        features, tuned_for = LEVELS[name]
        return Machine(features, tuned_for, extras=_extras_among(features))
    if name != NATIVE:
        raise InputError(f"unknown CPU '{name}': use {', '.join([NATIVE, *LEVELS])}")
    # Only these are used, so that saved code runs on as many other machines as it can.
    present = [feature for feature, is_there in host_features().items() if is_there]
    # AMX is left to the level that names it, until its code has run on hardware.
    present = [feature for feature in present if feature not in TILE_FEATURES]
    return Machine(
        tuple(
            feature
            for feature in INSTRUCTION_SETS[host_architecture()].general
            if feature in present
        ),
        llvm.get_host_cpu_name(),
        host_cache_bytes()[1],
        host_cache_bytes()[2],
        _extras_among(present),
    )


def _extras_among(features: Collection[str]) -> tuple[str, ...]:
    general = INSTRUCTION_SETS[architecture_with(features)].general
    of_dots = {feature for dot in DOTS for feature in dot.features}
    return tuple(sorted(of_dots.intersection(features).difference(general)))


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
    found = re.search(r"(?:model name|CPU part)\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{found[1] if found else 'unknown'} ({llvm.get_host_cpu_name()})"
