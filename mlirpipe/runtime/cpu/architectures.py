"""All that the runtime knows of each architecture of CPU, and which one it is running on."""

import ctypes
import functools
import platform
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import llvmlite.binding as llvm

from mlirpipe.errors import InputError

HWCAP_WORDS = (16, 26)
"""Linux's `AT_HWCAP` and `AT_HWCAP2`, for `getauxval`."""
TILE_FEATURES = ("amx-tile", "amx-int8", "amx-bf16")
ASK_FOR_TILES = (158, 0x1023, 18)
"""The system call `arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)`. Linux kills a process
that uses AMX without it."""
XCR0_TILES = 0x60000


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str
    """As `uname -m` prints it."""
    level_prefix: str
    """How the names of its levels start, such as `x86-64-v3`."""
    plainest_cpu: str
    """LLVM's name of the processor that has none of the features."""
    feature_bits: tuple[dict[str, int], ...]
    """For each word that the native `has_features` reads, the bits that a feature needs."""
    spin_hint: str
    """LLVM IR that tells the core that its thread is only waiting."""

    @property
    def features(self) -> set[str]:
        return {name for bits in self.feature_bits for name in bits}

    def masks_for(self, features: Iterable[str]) -> list[int]:
        if unknown := (wanted := set(features)) - self.features:
            raise InputError(f"a library cannot test a CPU for {', '.join(sorted(unknown))}")
        return [sum(bits.get(name, 0) for name in wanted) for bits in self.feature_bits]

    def target_machine(self, features: Iterable[str] = (), level: int = 2) -> llvm.TargetMachine:
        """`level` is as for `-O`."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        if self is not host_architecture():  # This reads 9 MB more of LLVM.
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(f"{self.name}-unknown-linux-gnu").create_target_machine(
            cpu=self.plainest_cpu,
            features=",".join(f"+{feature}" for feature in features),
            opt=level,
            reloc="pic",
            codemodel="small",
        )


def _bits(positions: dict[str, int]) -> dict[str, int]:
    return {name: 1 << position for name, position in positions.items()}


X86_64 = Architecture(
    name="x86_64",
    level_prefix="x86-64",
    plainest_cpu="x86-64",
    feature_bits=(
        _bits(
            {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "avx": 28, "f16c": 29}
        ),
        _bits({"bmi": 3, "avx2": 5, "bmi2": 8})
        | _bits({"avx512f": 16, "avx512dq": 17, "avx512bw": 30, "avx512vl": 31}),
        _bits({"avx512vnni": 11}),
        _bits({"avxvnni": 4, "avx512bf16": 5}),
        {"avx": 0x6, "avx512f": 0xE0, "amx-tile": XCR0_TILES},
        _bits({"amx-bf16": 22, "amx-tile": 24, "amx-int8": 25}),
    ),
    spin_hint="call void @llvm.x86.sse2.pause()",
)
AARCH64 = Architecture(
    name="aarch64",
    level_prefix="armv",
    plainest_cpu="generic",
    feature_bits=(_bits({"neon": 1, "dotprod": 20}), _bits({"i8mm": 13, "bf16": 14})),
    # `yield` takes no time on a core that has one thread.
    spin_hint="call void @llvm.aarch64.isb(i32 15)",
)
_ALL = {each.name: each for each in (X86_64, AARCH64)}


def host_architecture() -> Architecture:
    return _ALL[platform.machine()]


def is_cpu_level(target: str) -> bool:
    """Whether a target's name is spelt as a level's. The compiler knows which there are."""
    return target.startswith(tuple(each.level_prefix for each in _ALL.values()))


def architecture_with(features: Iterable[str]) -> Architecture:
    """Code that names no features is the host's."""
    names = set(features)
    return next((each for each in _ALL.values() if names & each.features), host_architecture())


@functools.cache
def host_features() -> Mapping[str, bool]:
    if host_architecture() is X86_64:
        return llvm.get_host_cpu_features()
    # LLVM's own list leaves out Arm's dot instructions.
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    words = zip(map(getauxval, HWCAP_WORDS), AARCH64.feature_bits, strict=True)
    return {name: bool(word & bit) for word, bits in words for name, bit in bits.items()}


def require_features(features: Iterable[str], what: str = "the program") -> None:
    names, host = list(dict.fromkeys(features)), host_architecture()
    if (needed := architecture_with(names)) is not host:
        raise InputError(f"{what} was built for {needed.name}, and this is {host.name}")
    if missing := [name for name in names if not host_features().get(name)]:
        raise InputError(
            f"{what} was built for a CPU with {', '.join(missing)}, which this one lacks"
        )
    if "amx-tile" in names and not _may_use_tiles():
        raise InputError(f"{what} was built for AMX, which Linux does not let this process use")


@functools.cache
def _may_use_tiles() -> bool:
    """The permission holds for all of a process's threads, and for its forks."""
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, ASK_FOR_TILES)) == 0
