"""Shared memory, as threads reach it and as the copy engine and the tensor cores do."""

from collections.abc import Callable

import numpy as np

from mlirpipe.rounding import round_up
from mlirpipe.runtime.gpu.emulator import counts, memory, races
from mlirpipe.runtime.gpu.emulator.ordering import ASYNC
from mlirpipe.runtime.gpu.emulator.ptx import Fault
from mlirpipe.runtime.gpu.emulator.threads import Groups, Threads
from mlirpipe.runtime.gpu.specs import WARP_SIZE

CHUNK_BYTES = 16
"""What the async proxy moves and swizzles as one."""

_Located = tuple[np.ndarray, np.ndarray, races.Accessors]
"""For each access: its offset in the history, its cells, and who makes it."""


def swizzled(addresses: np.ndarray, swizzle_bytes: int) -> np.ndarray:
    """A chunk's place in its span of `swizzle_bytes` is xored with the number of its 128 bytes."""
    return addresses ^ (addresses >> 3 & max(swizzle_bytes - CHUNK_BYTES, 0))


class SharedMemory:
    """The shared memory of each block.

    While all blocks use it alike, which is usual, the history of one stands for them all.
    """

    def __init__(self, threads: Threads, nbytes: int, cell_bytes: int) -> None:
        self._threads, self._nbytes, self._cell_bytes = threads, nbytes, cell_bytes
        self._stride = round_up(nbytes, CHUNK_BYTES)
        self._starts = np.arange(threads.shape[0])[:, None] * self._stride
        self._data = np.zeros(threads.shape[0] * self._stride, np.uint8)
        self._history = races.History(self._stride // cell_bytes)
        self._in_flight = np.zeros(self._stride // cell_bytes, bool)
        self._blocks_alike = True
        self.copies, self.bulk_stores = Groups(threads), Groups(threads)
        self._known_wavefronts: dict[tuple[bytes, int], tuple[int, int]] = {}

    def load(self, address: np.ndarray, size: int, shared_by_warp: bool = False) -> np.ndarray:
        """`shared_by_warp`: the data goes to other lanes than those that give the addresses."""
        offsets, cells, who = self._check(address, size)
        self._require_written(offsets, cells)
        reader = who.as_lane(races.WHOLE_WARP) if shared_by_warp else who
        self._report(self._history.read(cells, reader), who, offsets)
        return memory.gather(self._threads, self._data, address + self._starts, size)

    def store(self, address: np.ndarray, value: np.ndarray, shared_by_warp: bool = False) -> None:
        offsets, cells, who = self._check(address, value.shape[-1])
        writer = who.as_lane(races.WHOLE_WARP) if shared_by_warp else who
        threads, placed = self._threads, address + self._starts
        memory.scatter(threads, self._data, placed, value)
        agree = False
        if len(np.unique(offsets)) < len(offsets):
            stored = memory.gather(threads, self._data, placed, value.shape[-1])
            agree = not (threads.mask & (stored != value).any(axis=-1)).any()
        self._report(self._history.write(cells, writer, agree), who, offsets)

    def locate_atomic(self, address: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        offsets, cells, who = self._check(address, size)
        self._report(self._history.update_atomically(cells, who), who, offsets)
        return self._data, address + self._starts

    def require_initialised(self, address: np.ndarray, size: int) -> None:
        """For an mbarrier, whose uses race only with its initialisation."""
        offsets, cells, who = self._locate(address, size)
        self._report(who.rivals(self._history.writers[cells]), who, offsets)

    def start_copy(self, address: np.ndarray, value: np.ndarray) -> None:
        """The bytes land at once, but nobody may touch them until their thread has waited."""
        size = value.shape[-1]

        def finish() -> None:
            _, cells, who = self._locate(address, size)
            self._in_flight[cells] = False
            # Other threads need a barrier after this moment, not after the copy's start.
            self._history.writers[cells] = who.stamps

        self.store(address, value)
        self.copies.issue(finish)
        cells = self._locate(address, size)[1]
        self._in_flight[cells] = True

    def pass_barrier(self) -> None:
        if self._threads.all_active:
            self._history.settle()

    # The async proxy. `chunks` are addresses, indexed by `[block, warp, chunk]`.

    def chunks_at(self, chunks: np.ndarray) -> np.ndarray:
        return self._data.reshape(-1, CHUNK_BYTES).take(
            (chunks + self._starts[..., None]) // CHUNK_BYTES, axis=0, mode="clip"
        )

    def start_reading(self, chunks: np.ndarray, reader: str) -> Callable[[], None]:
        """Each active warp starts a read, which lasts until it calls the returned function."""
        offsets, cells, who = self._check_chunks(chunks)
        self._require_written(offsets, cells)
        through_proxy = who.clock_starts + ASYNC * who.clocks.shape[-1]
        who = who._replace(clock_starts=through_proxy).as_lane(races.ASYNC_PROXY)
        self._report(who.rivals(self._history.writers[cells]), who, offsets)
        writers, were_alike = self._history.writers[cells], self._blocks_alike
        first_cells = cells

        def finish() -> None:
            offsets, cells, who = self._locate_chunks(chunks)
            before = np.zeros(len(self._history.writers), np.int64)
            before[first_cells] = writers
            earlier = before[cells % (self._stride // self._cell_bytes) if were_alike else cells]
            if (changed := self._history.writers[cells] != earlier).any():
                offset = offsets[changed.any(axis=1)][0] % self._stride
                raise Fault(f"shared memory at offset {offset} was written during {reader}")
            self._history.note_read(cells, who)

        return finish

    def write_in_bulk(
        self, chunks: np.ndarray, values: np.ndarray, agent: int, epochs: np.ndarray
    ) -> None:
        """By one thread of each block. Only who has seen that epoch of `agent` may touch them."""
        threads = self._threads
        if len(epochs) > 1:
            self._tell_blocks_apart()
        offsets, cells, who = self._check_chunks(chunks)
        lane = int(np.flatnonzero(threads.mask.any(axis=0))[0] % WARP_SIZE)
        self._report(self._history.write(cells, who.as_lane(lane)), who, offsets)
        block = offsets // self._stride if len(epochs) > 1 else np.zeros(1, int)
        self._history.writers[cells] = races.stamp(0, epochs[block], agent, 0)[:, None]
        blocks = np.broadcast_to(threads.mask.any(axis=1), threads.shape[:1])
        rows = (chunks[:, 0] + self._starts) // CHUNK_BYTES
        self._data.reshape(-1, CHUNK_BYTES)[rows[blocks]] = values[blocks]

    def _check_chunks(self, chunks: np.ndarray) -> _Located:
        outside = (chunks < 0) | (chunks > self._nbytes - CHUNK_BYTES)
        if (outside.any(axis=-1) & self._threads.warp_mask).any():
            raise Fault(f"is out of bounds of shared memory, which has {self._nbytes} bytes")
        located = self._locate_chunks(chunks)
        self._require_landed(*located[:2])
        return located

    def _locate_chunks(self, chunks: np.ndarray) -> _Located:
        threads, ordering = self._threads, self._threads.ordering
        self._compare_blocks(chunks)
        blocks = 1 if self._blocks_alike else threads.shape[0]
        shape = blocks, threads.warp_mask.shape[1]
        block, warp = np.nonzero(np.broadcast_to(threads.warp_mask, shape))
        count = chunks.shape[-1]
        offsets = np.broadcast_to(chunks, (*shape, count))[block, warp] + self._starts[block]
        epochs = np.broadcast_to(ordering.epochs, shape)[block, warp]
        stamps = races.stamp(0, epochs, warp, races.WHOLE_WARP)
        starts = (block % len(ordering.clocks) * shape[1] + warp) * ordering.clocks[0, 0].size
        stamps, starts = (each.repeat(count)[:, None] for each in (stamps, starts))
        who = races.Accessors(stamps, starts, ordering.clocks)
        return offsets.ravel(), memory.cells_of(offsets.ravel(), CHUNK_BYTES, self._cell_bytes), who

    # Checks

    def _compare_blocks(self, address: np.ndarray) -> None:
        threads, ordering = self._threads, self._threads.ordering
        if max(map(len, (address, threads.mask, ordering.epochs, ordering.clocks))) > 1:
            self._tell_blocks_apart()

    def _tell_blocks_apart(self) -> None:
        if self._blocks_alike:
            self._blocks_alike = False
            self._history.repeat(self._threads.shape[0])
            self._in_flight = np.tile(self._in_flight, self._threads.shape[0])

    def _locate(self, address: np.ndarray, size: int) -> _Located:
        self._compare_blocks(address)
        placed = address if self._blocks_alike else address + self._starts
        offsets, who = memory.accessors(self._threads, 0, placed)
        return offsets, memory.cells_of(offsets, size, self._cell_bytes), who

    def _check(self, address: np.ndarray, size: int) -> _Located:
        memory.check_range(self._threads, address, size, self._nbytes, "shared memory")
        self._count(address, size)
        located = self._locate(address, size)
        self._require_landed(*located[:2])
        return located

    def _require_landed(self, offsets: np.ndarray, cells: np.ndarray) -> None:
        if self.copies.pending and (busy := self._in_flight[cells]).any():
            offset = offsets[busy.any(axis=1)][0] % self._stride
            raise Fault(f"touches shared memory at offset {offset} during an unfinished cp.async")

    def _require_written(self, offsets: np.ndarray, cells: np.ndarray) -> None:
        if (unwritten := self._history.writers[cells] == 0).any():
            offset = offsets[unwritten.any(axis=1)][0] % self._stride
            raise Fault(f"reads shared memory at offset {offset}, which is uninitialised")

    def _report(self, rivals: np.ndarray, who: races.Accessors, offsets: np.ndarray) -> None:
        memory.report_race(self._threads, rivals, who, offsets % self._stride, "shared memory")

    def _count(self, address: np.ndarray, size: int) -> None:
        lanes = memory.lanes_of(self._threads, address)
        key = (lanes.tobytes(), size)
        found = self._known_wavefronts.get(key) or counts.wavefronts(lanes, size)
        if len(lanes) == 1:
            self._known_wavefronts[key] = found
        blocks = self._threads.shape[0] // len(lanes)
        self._threads.counts.shared_wavefronts += found[0] * blocks
        self._threads.counts.bank_conflicts += found[1] * blocks
