"""An estimate of a launch's time, for ranking schedules. It has not been calibrated on hardware.

The busiest multiprocessor needs a number of clocks on each of its units, and the slowest unit
sets the time. With few resident warps, waiting for memory is not hidden and adds to that.
"""

import math
from collections.abc import Sequence

from mlirpipe.rounding import ceil_div
from mlirpipe.runtime.gpu.assembler import Resources
from mlirpipe.runtime.gpu.emulator.counts import Counts
from mlirpipe.runtime.gpu.specs import CACHE_BYTES_PER_CLOCK, SECTOR_BYTES, WARP_SIZE, GpuSpec
from mlirpipe.runtime.program.plan import Launch, LibraryCall
from mlirpipe.sizes import value_of

LAUNCH_SECONDS = 2e-6
SCHEDULERS = 4
"""In a multiprocessor; each issues one instruction of one warp per clock."""
MEMORY_LATENCY_CLOCKS = 400
REQUESTS_IN_FLIGHT = 4
"""That one warp overlaps."""
ISSUE_LATENCY_CLOCKS = 2
"""Between two instructions of one warp, on average."""
BARRIER_CLOCKS = 30
MMA_FMAS = 16 * 8 * 16
"""Of one f16 instruction. A tf32 one does half as many in the same time."""


def estimate_seconds(spec: GpuSpec, launch: Launch, counts: Counts, resources: Resources) -> float:
    blocks, threads = math.prod(launch.grid), math.prod(launch.block)
    shared = resources.static_shared_bytes + launch.dynamic_shared_bytes
    resident = spec.blocks_per_multiprocessor(threads, resources.registers, shared)
    if not resident:
        return math.inf
    busiest = ceil_div(blocks, spec.multiprocessors)
    mma_sync = counts.mma_instructions - counts.wgmma_instructions
    block_clocks = (
        max(
            counts.instructions / SCHEDULERS,
            counts.fma_instructions * WARP_SIZE / spec.fma_per_clock,
            mma_sync * MMA_FMAS / spec.mma_sync_fma_per_clock
            + counts.wgmma_flops / 2 / spec.tensor_fma_per_clock,
            counts.shared_wavefronts,
            counts.sectors * SECTOR_BYTES / CACHE_BYTES_PER_CLOCK,
        )
        / blocks
    )
    warps = blocks * ceil_div(threads, WARP_SIZE)
    blocking = (counts.global_requests - counts.async_requests) / warps
    latencies = math.ceil(blocking / REQUESTS_IN_FLIGHT) + counts.async_waits / warps
    waiting_clocks = (
        counts.instructions / warps * ISSUE_LATENCY_CLOCKS
        + latencies * MEMORY_LATENCY_CLOCKS
        + counts.barriers / blocks * BARRIER_CLOCKS
    )
    waves = ceil_div(busiest, resident)
    clocks = math.hypot(block_clocks * busiest, waiting_clocks * waves)
    memory_seconds = counts.footprint_sectors * SECTOR_BYTES / spec.memory_bytes_per_second
    # How often spilled registers are reloaded is unknown; their share of the registers stands in.
    spilling = 1 + resources.spill_bytes / (4 * resources.registers)
    return LAUNCH_SECONDS + max(clocks / spec.clock_hz, memory_seconds) * spilling


def estimate_library_seconds(spec: GpuSpec, call: LibraryCall, sizes: Sequence[int]) -> float:
    """cuBLAS cannot be emulated, so it is taken to run at the GPU's peak."""
    (_, left, _), (_, right, _), _ = call.operands
    half = spec.tensor_fma_per_clock
    rate = {"f16": half, "bf16": half, "tf32": half / 2}.get(call.dtype, spec.fma_per_clock)
    clocks = value_of(math.prod(left) * right[-1], sizes) / (rate * spec.multiprocessors)
    return LAUNCH_SECONDS + clocks / spec.clock_hz
