"""One data-sheet GPU for each architecture: limits to compile within, speeds to estimate with."""

from dataclasses import dataclass

from mlirpipe.errors import InputError
from mlirpipe.rounding import ceil_div, round_up

WARP_SIZE = 32
WARPGROUP_SIZE = 4 * WARP_SIZE
REGISTERS_PER_MULTIPROCESSOR = 65536
SECTOR_BYTES = 32
"""Global memory moves in aligned sectors of this size."""

CACHE_BYTES_PER_CLOCK = 48
"""From the L2 cache to one multiprocessor: a round figure, for all architectures."""

_KIB = 1024
_MMA_SYNC_SHARE = 0.63
"""Of an H100's peak, which takes `wgmma`: Luo et al., arXiv 2402.13499."""


@dataclass(frozen=True)
class GpuSpec:
    arch: str
    name: str
    multiprocessors: int
    clock_hz: float
    memory_bytes_per_second: float
    fma_per_clock: int
    """f32 multiply-adds of one multiprocessor."""
    tensor_fma_per_clock: int
    """Dense f16 multiply-adds, with f32 accumulation, of one multiprocessor."""
    shared_kib: int
    """Of one multiprocessor. The driver keeps 1 KiB of it for each block."""
    resident_threads: int
    resident_blocks: int
    cache_mib: int

    @property
    def cache_bytes(self) -> int:
        return self.cache_mib * _KIB * _KIB

    @property
    def capability(self) -> int:
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    def runs_on(self, capability: int) -> bool:
        """The instructions of an architecture that ends in `a` are gone again in the next."""
        return capability == self.capability or (
            capability > self.capability and self.arch[-1] != "a"
        )

    @property
    def mma_sync_fma_per_clock(self) -> float:
        """Hopper and Blackwell reach their peak only with instructions of their own."""
        if self.capability not in (90, 100):
            return self.tensor_fma_per_clock
        return SPECS["sm_90"].tensor_fma_per_clock * _MMA_SYNC_SHARE

    @property
    def shared_bytes(self) -> int:
        return self.shared_kib * _KIB

    @property
    def block_shared_bytes(self) -> int:
        return self.shared_bytes - _KIB

    def blocks_per_multiprocessor(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many blocks are resident at once; 0 if even one does not fit."""
        warps = ceil_div(threads, WARP_SIZE)
        warp_registers = round_up(registers, 8) * WARP_SIZE
        return min(
            self.resident_blocks,
            self.resident_threads // (warps * WARP_SIZE),
            REGISTERS_PER_MULTIPROCESSOR // max(warps * warp_registers, 1),
            self.shared_bytes // (shared_bytes + _KIB),
        )


SPECS = {
    spec.arch: spec
    for spec in (
        GpuSpec("sm_80", "A100 SXM 80 GB", 108, 1.41e9, 2039e9, 64, 1024, 164, 2048, 32, 40),
        GpuSpec("sm_86", "RTX 3090", 82, 1.695e9, 936e9, 128, 256, 100, 1536, 16, 6),
        GpuSpec("sm_87", "Jetson AGX Orin", 16, 1.3e9, 204.8e9, 128, 1024, 164, 1536, 16, 4),
        GpuSpec("sm_89", "RTX 4090", 128, 2.52e9, 1008e9, 128, 256, 100, 1536, 24, 72),
        GpuSpec("sm_90", "H100 SXM", 132, 1.83e9, 3350e9, 128, 2048, 228, 2048, 32, 50),
        GpuSpec("sm_90a", "H100 SXM", 132, 1.83e9, 3350e9, 128, 2048, 228, 2048, 32, 50),
        GpuSpec("sm_100", "B200", 148, 1.86e9, 7700e9, 128, 4096, 228, 2048, 32, 126),
        GpuSpec("sm_120", "RTX 5090", 170, 2.41e9, 1792e9, 128, 256, 100, 1536, 24, 96),
    )
}


def spec_of(arch: str) -> GpuSpec:
    if arch not in SPECS:
        raise InputError(f"unknown GPU architecture {arch!r}: choose one of {', '.join(SPECS)}")
    return SPECS[arch]


def nearest_known(arch: str) -> str:
    """The newest architecture in the table whose PTX a GPU of `arch` can run."""
    capability = int(arch.removeprefix("sm_"))
    older = [spec for spec in SPECS.values() if spec.runs_on(capability)]
    if not older:
        raise InputError(f"this GPU is {arch}, and mlirpipe needs sm_80 or later")
    return older[-1].arch
