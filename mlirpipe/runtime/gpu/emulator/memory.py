"""Global, shared and local memory, and the checks on every access to them.

All share one range of addresses, whose high bits say which buffer an address points into. An
overrun thus never lands in a neighbour. Data goes in and out as bytes, `[block, thread, byte]`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mlirpipe.runtime.gpu.emulator import counts, races
from mlirpipe.runtime.gpu.emulator.ptx import Fault
from mlirpipe.runtime.gpu.emulator.threads import Threads
from mlirpipe.runtime.gpu.specs import SECTOR_BYTES
from mlirpipe.runtime.rounding import ceil_div, round_up

BUFFER_SHIFT = 40
LOCAL_BASE = 1 << BUFFER_SHIFT
FIRST_GLOBAL = 2


def _check_range(threads: Threads, offset: np.ndarray, size: int, limit: int, name: str) -> None:
    inside = (offset >= 0) & (offset <= limit - size)
    problem = f"is out of bounds: {size} bytes at offset {{}} of {name}, which has {limit}"
    threads.require(inside, problem, offset)
    problem = f"is misaligned: {size} bytes at offset {{}} of {name}"
    threads.require(offset & (size - 1) == 0, problem, offset)


def _active(threads: Threads, *values: np.ndarray) -> list[np.ndarray]:
    """The values of the active threads, flat and in the same order."""
    mask, *spread = np.broadcast_arrays(threads.mask, *values)
    return [value.ravel() if threads.all_active else value[mask] for value in spread]


def _gather(threads: Threads, data: np.ndarray, offset: np.ndarray, size: int) -> np.ndarray:
    rows = offset // size if threads.all_active else np.where(threads.mask, offset // size, 0)
    return data[: len(data) // size * size].reshape(-1, size).take(rows, axis=0)


def _scatter(threads: Threads, data: np.ndarray, offset: np.ndarray, value: np.ndarray) -> None:
    size = value.shape[-1]
    rows, items = _active(threads, offset // size, value.view(f"V{size}")[..., 0])
    data[: len(data) // size * size].view(f"V{size}")[rows] = items


def _cells(offsets: np.ndarray, size: int, cell_bytes: int) -> np.ndarray:
    return (offsets // cell_bytes)[:, None] + np.arange(max(size // cell_bytes, 1))


def _report_race(rivals: np.ndarray, stamps: np.ndarray, offsets: np.ndarray, name: str) -> None:
    if not rivals.any():
        return
    access, cell = np.argwhere(rivals)[0]
    mine = int(stamps[access, 0])
    raise Fault(
        f"race on {name} at offset {offsets[access]} between {races.name_thread(mine)} "
        f"and {races.describe(int(rivals[access, cell]), mine)}"
    )


@dataclass
class GlobalBuffer:
    """One argument of a launch, or one constant of its module."""

    name: str
    data: np.ndarray
    writable: bool
    cell_bytes: int
    """The narrowest store in the kernel: races need no finer record."""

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
            part = _gather(threads, buffer.data, offset, size)
            result = part if result is None else np.where(users[..., None], part, result)
        threads.activate(mask)
        assert result is not None
        return result

    def store(self, address: np.ndarray, value: np.ndarray) -> None:
        threads, mask = self._threads, self._threads.mask
        for buffer, offset, users in self._resolve(address):
            threads.activate(users)
            self._check(buffer, offset, value.shape[-1], "write")
            _scatter(threads, buffer.data, offset, value)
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
        (used,) = _active(threads, number)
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
        _check_range(threads, offset, size, len(buffer.data), buffer.name)
        self._count(buffer, offset, size)
        if not buffer.writable:
            threads.require(np.array([[action == "read"]]), f"writes the read-only {buffer.name}")
            return
        everyone = races.stamp(threads.block_ids, threads.barriers_passed, threads.thread_ids)
        offsets, stamps = _active(threads, offset, everyone)
        cells = _cells(offsets, size, buffer.cell_bytes)
        rivals = getattr(buffer.history, action)(cells, stamps[:, None])
        _report_race(rivals, stamps[:, None], offsets, buffer.name)

    def _count(self, buffer: GlobalBuffer, offset: np.ndarray, size: int) -> None:
        threads = self._threads
        buffer.touched_sectors[_active(threads, offset)[0] // SECTOR_BYTES] = True
        lanes = _lanes(threads, offset)
        requests, moved, minimum = counts.sectors(lanes, size)
        blocks = threads.shape[0] // len(lanes)
        threads.counts.global_requests += requests * blocks
        threads.counts.sectors += moved * blocks
        threads.counts.minimum_sectors += minimum * blocks


def _lanes(threads: Threads, offset: np.ndarray) -> np.ndarray:
    marked = offset if threads.all_active else np.where(threads.mask, offset, counts.INACTIVE)
    return threads.by_warp(marked, counts.INACTIVE)


@dataclass
class _Copy:
    """A `cp.async` that has been issued and not yet waited for."""

    address: np.ndarray
    size: int
    mask: np.ndarray
    group: np.ndarray


class SharedMemory:
    """The shared memory of each block.

    While all blocks use it alike, which is usual, the history of one stands for them all.
    """

    def __init__(self, threads: Threads, nbytes: int, cell_bytes: int) -> None:
        self._threads, self._nbytes, self._cell_bytes = threads, nbytes, cell_bytes
        self._stride = round_up(nbytes, 16)
        self._starts = np.arange(threads.shape[0])[:, None] * self._stride
        self._data = np.zeros(threads.shape[0] * self._stride, np.uint8)
        self._history = races.History(self._stride // cell_bytes)
        self._in_flight = np.zeros(self._stride // cell_bytes, bool)
        self._blocks_alike = True
        self._copies: list[_Copy] = []
        self._groups_committed = np.zeros((1, 1), np.int64)
        self._known_wavefronts: dict[tuple[bytes, int], tuple[int, int]] = {}

    def load(self, address: np.ndarray, size: int, shared_by_warp: bool = False) -> np.ndarray:
        """`shared_by_warp`: the data goes to other lanes than those that give the addresses."""
        offsets, cells, stamps = self._check(address, size)
        unwritten = self._history.writers[cells] == 0
        if unwritten.any():
            offset = offsets[unwritten.any(axis=1)][0] % self._stride
            raise Fault(f"reads shared memory at offset {offset}, which is uninitialised")
        readers = races.as_several_threads(stamps) if shared_by_warp else stamps
        self._report(self._history.read(cells, readers), stamps, offsets)
        return _gather(self._threads, self._data, address + self._starts, size)

    def store(self, address: np.ndarray, value: np.ndarray) -> None:
        offsets, cells, stamps = self._check(address, value.shape[-1])
        self._report(self._history.write(cells, stamps), stamps, offsets)
        _scatter(self._threads, self._data, address + self._starts, value)

    def locate_atomic(self, address: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        offsets, cells, stamps = self._check(address, size)
        self._report(self._history.update_atomically(cells, stamps), stamps, offsets)
        return self._data, address + self._starts

    def start_copy(self, address: np.ndarray, value: np.ndarray) -> None:
        """The bytes land at once, but nobody may touch them until their thread has waited."""
        self.store(address, value)
        copy = _Copy(address, value.shape[-1], self._threads.mask, self._groups_committed)
        self._copies.append(copy)
        cells = self._locate(address, copy.size)[1]
        self._in_flight[cells] = True

    def commit_copies(self) -> None:
        self._groups_committed = self._groups_committed + self._threads.mask

    def wait_for_copies(self, groups_left: int) -> None:
        threads, mask = self._threads, self._threads.mask
        for copy in self._copies:
            done = copy.mask & mask & (copy.group < self._groups_committed - groups_left)
            if not done.any():
                continue
            copy.mask = copy.mask & ~done
            threads.activate(done)
            _, cells, stamps = self._locate(copy.address, copy.size)
            self._in_flight[cells] = False
            # Other threads need a barrier after this moment, not after the copy's start.
            self._history.writers[cells] = stamps
        self._copies = [copy for copy in self._copies if copy.mask.any()]
        threads.activate(mask)

    def pass_barrier(self) -> None:
        if self._threads.all_active:
            self._history.settle()

    def _locate(self, address: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each active thread: its offset in the history, its cells, and its stamp."""
        threads = self._threads
        varies = max(len(address), len(threads.mask), len(threads.barriers_passed)) > 1
        if varies and self._blocks_alike:
            self._blocks_alike = False
            self._history.repeat(threads.shape[0])
            self._in_flight = np.tile(self._in_flight, threads.shape[0])
        everyone = races.stamp(0, threads.barriers_passed, threads.thread_ids)
        placed = address if self._blocks_alike else address + self._starts
        offsets, stamps = _active(threads, placed, everyone)
        return offsets, _cells(offsets, size, self._cell_bytes), stamps[:, None]

    def _check(self, address: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        _check_range(self._threads, address, size, self._nbytes, "shared memory")
        self._count(address, size)
        offsets, cells, stamps = self._locate(address, size)
        if self._copies and (busy := self._in_flight[cells]).any():
            offset = offsets[busy.any(axis=1)][0] % self._stride
            raise Fault(f"touches shared memory at offset {offset} during an unfinished cp.async")
        return offsets, cells, stamps

    def _report(self, rivals: np.ndarray, stamps: np.ndarray, offsets: np.ndarray) -> None:
        _report_race(rivals, stamps, offsets % self._stride, "shared memory")

    def _count(self, address: np.ndarray, size: int) -> None:
        lanes = _lanes(self._threads, address)
        key = (lanes.tobytes(), size)
        found = self._known_wavefronts.get(key) or counts.wavefronts(lanes, size)
        if len(lanes) == 1:
            self._known_wavefronts[key] = found
        blocks = self._threads.shape[0] // len(lanes)
        self._threads.counts.shared_wavefronts += found[0] * blocks
        self._threads.counts.bank_conflicts += found[1] * blocks


class LocalMemory:
    """Each thread's own stack, which libdevice uses for the sine of a large angle."""

    def __init__(self, threads: Threads, nbytes: int) -> None:
        self._threads, self._nbytes = threads, nbytes
        stride = round_up(nbytes, 16)
        self._starts = np.arange(np.prod(threads.shape)).reshape(threads.shape) * stride
        self._data = np.zeros(self._starts.size * stride, np.uint8)

    def load(self, address: np.ndarray, size: int) -> np.ndarray:
        return _gather(self._threads, self._data, self._place(address, size), size)

    def store(self, address: np.ndarray, value: np.ndarray) -> None:
        _scatter(self._threads, self._data, self._place(address, value.shape[-1]), value)

    def _place(self, address: np.ndarray, size: int) -> np.ndarray:
        _check_range(self._threads, address - LOCAL_BASE, size, self._nbytes, "local memory")
        return address - LOCAL_BASE + self._starts


@dataclass
class Memory:
    global_: GlobalMemory
    shared: SharedMemory
    local: LocalMemory

    def space(
        self, name: str | None, threads: Threads, address: np.ndarray
    ) -> GlobalMemory | SharedMemory | LocalMemory:
        """The space that an instruction names, or else the one that its address points into."""
        if name is None:
            number = int(_active(threads, address)[0][0]) >> BUFFER_SHIFT
            name = {0: "shared", 1: "local"}.get(number, "global")
        if name.startswith("shared"):
            return self.shared
        return self.local if name == "local" else self.global_
