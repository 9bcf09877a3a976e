"""Global and local memory, and the checks on every access to them and to shared memory.

All share one range of addresses, whose high bits say which buffer an address points into. An
overrun thus never lands in a neighbour. Data goes in and out as bytes, `[block, thread, byte]`.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.runtime.gpu.driver import Buffer
from mlirpipe.runtime.gpu.emulator import counts, races
from mlirpipe.runtime.gpu.emulator.ptx import Fault
from mlirpipe.runtime.gpu.emulator.threads import Threads
from mlirpipe.runtime.gpu.specs import SECTOR_BYTES

if TYPE_CHECKING:
    from mlirpipe.runtime.gpu.emulator.shared import SharedMemory

BUFFER_SHIFT = 40
LOCAL_BASE = 1 << BUFFER_SHIFT
FIRST_GLOBAL = 2


def check_range(threads: Threads, offset: np.ndarray, size: int, limit: int, name: str) -> None:
    inside = (offset >= 0) & (offset <= limit - size)
    problem = f"is out of bounds: {size} bytes at offset {{}} of {name}, which has {limit}"
    threads.require(inside, problem, offset)
    problem = f"is misaligned: {size} bytes at offset {{}} of {name}"
    threads.require(offset & (size - 1) == 0, problem, offset)


def active(threads: Threads, *values: np.ndarray) -> list[np.ndarray]:
    """The values of the active threads, flat and in the same order."""
    mask, *spread = np.broadcast_arrays(threads.mask, *values)
    return [value.ravel() if threads.all_active else value[mask] for value in spread]


def gather(threads: Threads, data: np.ndarray, offset: np.ndarray, size: int) -> np.ndarray:
    rows = offset // size if threads.all_active else np.where(threads.mask, offset // size, 0)
    return data[: len(data) // size * size].reshape(-1, size).take(rows, axis=0)


def scatter(threads: Threads, data: np.ndarray, offset: np.ndarray, value: np.ndarray) -> None:
    size = value.shape[-1]
    rows, items = active(threads, offset // size, value.view(f"V{size}")[..., 0])
    in_units(data, size)[rows] = items


def in_units(data: np.ndarray, size: int) -> np.ndarray:
    return data[: len(data) // size * size].view(f"V{size}")


def cells_of(offsets: np.ndarray, size: int, cell_bytes: int) -> np.ndarray:
    return (offsets // cell_bytes)[:, None] + np.arange(max(size // cell_bytes, 1))


def accessors(
    threads: Threads, block: np.ndarray | int, offset: np.ndarray
) -> tuple[np.ndarray, races.Accessors]:
    """The offsets of the active threads, flat, and who they are."""
    ordering, warps = threads.ordering, threads.warp_ids
    clocks = ordering.clocks
    stamps = races.stamp(block, ordering.epochs[:, warps[0]], warps, threads.symbols["%laneid"])
    starts = (np.arange(len(clocks))[:, None] * clocks.shape[1] + warps) * clocks[0, 0].size
    offsets, stamps, starts = active(threads, offset, stamps, starts)
    return offsets, races.Accessors(stamps[:, None], starts[:, None], clocks)


def report_race(
    threads: Threads, rivals: np.ndarray, who: races.Accessors, offsets: np.ndarray, name: str
) -> None:
    if not rivals.any():
        return
    access, cell = np.argwhere(rivals)[0]
    mine, warps = int(who.stamps[access, 0]), threads.warp_mask.shape[1]
    raise Fault(
        f"race on {name} at offset {offsets[access]} between {races.name_thread(mine)} "
        f"and {races.describe(int(rivals[access, cell]), mine, warps)}"
    )


@dataclass
class GlobalBuffer:
    """One argument of a launch, or one constant of its module."""

    name: str
    data: np.ndarray
    writable: bool
    cell_bytes: int
    """The narrowest store in the kernel: races need no finer record."""
    source: Buffer | None = None

    @cached_property
    def history(self) -> races.History:
        return races.History(ceil_div(len(self.data), self.cell_bytes))

    @cached_property
    def touched_sectors(self) -> np.ndarray:
        return np.zeros(ceil_div(len(self.data), SECTOR_BYTES), bool)


class GlobalMemory:
    def __init__(self, threads: Threads, buffers: list[GlobalBuffer]) -> None:
        self._threads, self._buffers = threads, buffers

    def load(self, address: np.ndarray, size: int) -> np.ndarray:
        threads, mask = self._threads, self._threads.mask
        result = None
        for buffer, offset, users in self._resolve(address):
            threads.activate(users)
            self._check(buffer, offset, size, "read")
            part = gather(threads, buffer.data, offset, size)
            result = part if result is None else np.where(users[..., None], part, result)
        threads.activate(mask)
        assert result is not None
        return result

    def store(self, address: np.ndarray, value: np.ndarray, is_volatile: bool = False) -> None:
        threads, mask = self._threads, self._threads.mask
        for buffer, offset, users in self._resolve(address):
            threads.activate(users)
            self._check(
                buffer, offset, value.shape[-1], "update_atomically" if is_volatile else "write"
            )
            scatter(threads, buffer.data, offset, value)
        threads.activate(mask)

    def locate_atomic(self, address: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The bytes that an atomic instruction updates, and each thread's offset in them."""
        (buffer, offset, _), *others = self._resolve(address)
        if others:
            raise Fault("the emulator cannot update two buffers in one atomic instruction")
        self._check(buffer, offset, size, "update_atomically")
        return buffer.data, offset

    def _resolve(self, address: np.ndarray) -> list[tuple[GlobalBuffer, np.ndarray, np.ndarray]]:
        """Each buffer addressed, the offsets in it, and the mask of the threads that chose it."""
        threads = self._threads
        number = (address + (1 << BUFFER_SHIFT - 1)) >> BUFFER_SHIFT
        (used,) = active(threads, number)
        first, last = int(used.min()), int(used.max())
        if first < FIRST_GLOBAL or last >= FIRST_GLOBAL + len(self._buffers):
            known = (number >= FIRST_GLOBAL) & (number < FIRST_GLOBAL + len(self._buffers))
            threads.require(known, "is out of bounds: address {:#x} is in no buffer", address)
        return [
            (
                self._buffers[chosen - FIRST_GLOBAL],
                address - (chosen << BUFFER_SHIFT),
                threads.mask if first == last else threads.mask & (number == chosen),
            )
            for chosen in ([first] if first == last else np.unique(used).tolist())
        ]

    def _check(self, buffer: GlobalBuffer, offset: np.ndarray, size: int, action: str) -> None:
        threads = self._threads
        check_range(threads, offset, size, len(buffer.data), buffer.name)
        self._count(buffer, offset, size)
        if not buffer.writable:
            threads.require(np.array([[action == "read"]]), f"writes the read-only {buffer.name}")
            return
        offsets, who = accessors(threads, threads.block_ids, offset)
        self._record(buffer, offsets, size, action, who)

    def _record(
        self,
        buffer: GlobalBuffer,
        offsets: np.ndarray,
        size: int,
        action: str,
        who: races.Accessors,
    ) -> None:
        rivals = getattr(buffer.history, action)(cells_of(offsets, size, buffer.cell_bytes), who)
        report_race(self._threads, rivals, who, offsets, buffer.name)

    def locate_bulk(
        self, source: Buffer, offsets: np.ndarray, inside: np.ndarray, size: int, action: str
    ) -> np.ndarray:
        """The bytes that one thread of each block copies `offsets[block]` of, where `inside`."""
        threads = self._threads
        buffer = next(each for each in self._buffers if each.source == source)
        if action == "write" and not buffer.writable:
            raise Fault(f"writes the read-only {buffer.name}")
        used = offsets[inside]
        buffer.touched_sectors[used // SECTOR_BYTES] = True
        threads.counts.sectors += sum(
            len(np.unique(own[mask] // SECTOR_BYTES))
            for own, mask in zip(offsets, inside, strict=True)
        )
        threads.counts.minimum_sectors += ceil_div(len(used) * size, SECTOR_BYTES)
        if buffer.writable:
            blocks, who = accessors(threads, threads.block_ids, np.arange(len(inside))[:, None])
            each = np.searchsorted(blocks, np.nonzero(inside)[0])
            who = races.Accessors(who.stamps[each], who.clock_starts[each], who.clocks)
            self._record(buffer, used, size, action, who)
        return buffer.data

    def _count(self, buffer: GlobalBuffer, offset: np.ndarray, size: int) -> None:
        threads = self._threads
        buffer.touched_sectors[active(threads, offset)[0] // SECTOR_BYTES] = True
        lanes = lanes_of(threads, offset)
        requests, moved, minimum = counts.sectors(lanes, size)
        blocks = threads.shape[0] // len(lanes)
        threads.counts.global_requests += requests * blocks
        threads.counts.sectors += moved * blocks
        threads.counts.minimum_sectors += minimum * blocks


def lanes_of(threads: Threads, offset: np.ndarray) -> np.ndarray:
    marked = offset if threads.all_active else np.where(threads.mask, offset, counts.INACTIVE)
    return threads.by_warp(marked, counts.INACTIVE)


class LocalMemory:
    """Each thread's own stack, which libdevice uses for the sine of a large angle."""

    def __init__(self, threads: Threads, nbytes: int) -> None:
        self._threads, self._nbytes = threads, nbytes
        stride = round_up(nbytes, 16)
        self._starts = np.arange(np.prod(threads.shape)).reshape(threads.shape) * stride
        self._data = np.zeros(self._starts.size * stride, np.uint8)

    def load(self, address: np.ndarray, size: int) -> np.ndarray:
        return gather(self._threads, self._data, self._place(address, size), size)

    def store(self, address: np.ndarray, value: np.ndarray) -> None:
        scatter(self._threads, self._data, self._place(address, value.shape[-1]), value)

    def _place(self, address: np.ndarray, size: int) -> np.ndarray:
        offset = np.where(address >> BUFFER_SHIFT - 1, address - LOCAL_BASE, address)  # Or 32 bits.
        check_range(self._threads, offset, size, self._nbytes, "local memory")
        return offset + self._starts


@dataclass
class Memory:
    global_: GlobalMemory
    shared: "SharedMemory"
    local: LocalMemory

    def space(
        self, name: str | None, threads: Threads, address: np.ndarray
    ) -> "GlobalMemory | SharedMemory | LocalMemory":
        """The space that an instruction names, or else the one that its address points into."""
        if name is None:
            number = int(active(threads, address)[0][0]) >> BUFFER_SHIFT
            name = {0: "shared", 1: "local"}.get(number, "global")
        if name.startswith("shared"):
            return self.shared
        return self.local if name == "local" else self.global_
