"""What a kernel did, counted as a profiler would."""

from dataclasses import dataclass, fields

import numpy as np

from mlirpipe.runtime.gpu.specs import SECTOR_BYTES, WARP_SIZE

BANKS = 32
BANK_BYTES = 4
INACTIVE = -1
"""The address of a lane that takes no part in an access."""


@dataclass
class Counts:
    """An instruction counts once for each warp that runs it."""

    instructions: int = 0
    fma_instructions: int = 0
    mma_instructions: int = 0
    mma_flops: int = 0
    """Done on tensor cores, padding included."""
    wgmma_instructions: int = 0
    """Those of `mma_instructions` that are `wgmma`."""
    wgmma_flops: int = 0
    """Their flops, counted twice in tf32, which runs at half the rate."""
    bulk_copies: int = 0
    barriers: int = 0
    """Once for each block."""
    global_requests: int = 0
    async_requests: int = 0
    """Those of them that are `cp.async`, for which a warp does not stop."""
    async_waits: float = 0
    """Each `cp.async.wait_group N` counts 1 / (N + 1): the share of a latency that it exposes."""
    sectors: int = 0
    """The 32-byte sectors that each load or store of a warp touches, added up."""
    minimum_sectors: int = 0
    """The same if every request were packed into as few sectors as its bytes need."""
    footprint_sectors: int = 0
    """Distinct sectors that a launch reads or writes: what perfect caches would still move."""
    shared_wavefronts: int = 0
    """Passes through the banks of shared memory, conflicts included."""
    bank_conflicts: int = 0
    """Passes beyond the one that each access needs anyway."""

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def scaled(self, factor: float) -> "Counts":
        return Counts(*(round(getattr(self, f.name) * factor) for f in fields(self)))


def _firsts(ordered: np.ndarray) -> np.ndarray:
    """Marks the first of each run of equal values along the last axis, inactive lanes aside."""
    first = ordered != INACTIVE
    first[..., 1:] &= ordered[..., 1:] != ordered[..., :-1]
    return first


def sectors(addresses: np.ndarray, size: int) -> tuple[int, int, int]:
    """Requests, sectors and minimum sectors of an access whose last axis is a warp's lanes."""
    ordered = np.sort(addresses, axis=-1)
    needed = (size * _firsts(ordered).sum(axis=-1) + SECTOR_BYTES - 1) // SECTOR_BYTES
    touched = np.count_nonzero(_firsts(ordered // SECTOR_BYTES))
    return int(np.count_nonzero(needed)), int(touched), int(needed.sum())


def wavefronts(addresses: np.ndarray, size: int) -> tuple[int, int]:
    """Passes and conflicts of an access to shared memory.

    A pass serves one word from each bank to any number of lanes. Wide accesses go in phases of 128
    bytes: half a warp at a time for 8 bytes, a quarter for 16.
    """
    unit = max(size, BANK_BYTES)
    lanes = BANKS * BANK_BYTES // unit
    assert lanes <= WARP_SIZE
    phases = np.sort((addresses // unit).reshape(-1, lanes), axis=-1)
    slots = np.arange(len(phases))[:, None] * lanes + phases % lanes
    queues = np.bincount(slots[_firsts(phases)], minlength=phases.size).reshape(phases.shape)
    passes = queues.max(axis=-1)
    return int(passes.sum()), int(passes.sum() - np.count_nonzero(passes))
