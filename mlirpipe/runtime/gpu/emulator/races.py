"""Finds data races: two threads touch the same memory, one writes, and nothing orders them.

Running in lockstep would hide them, since it always gives one order. So each cell of memory keeps
a stamp of who last wrote it and of who has read it, and a race is found whatever the values are.
A stamp holds a block, an epoch, an agent (see `ordering`) and a lane.
"""

from typing import NamedTuple

import numpy as np

from mlirpipe.runtime.gpu.specs import WARP_SIZE

_LANE_BITS, _AGENT_BITS, _EPOCH_BITS = 6, 8, 21
_EPOCH_SHIFT = _LANE_BITS + _AGENT_BITS
_BLOCK_SHIFT = _EPOCH_SHIFT + _EPOCH_BITS
WHOLE_WARP = (1 << _LANE_BITS) - 1
"""As a lane: several of them."""
ASYNC_PROXY = WHOLE_WARP - 1
"""As a lane: the copy engine or the tensor cores, to which no thread's own writes are known."""
_SEVERAL_BLOCKS = np.iinfo(np.int64).max
_ATOMIC = _SEVERAL_BLOCKS - 1
_NOBODY = 0

Numbers = np.ndarray | int


def stamp(block: Numbers, epoch: Numbers, agent: Numbers, lane: Numbers) -> np.ndarray:
    return np.asarray(
        (block + 1) << _BLOCK_SHIFT | epoch << _EPOCH_SHIFT | agent << _LANE_BITS | lane
    )


def _agent(stamps: Numbers) -> np.ndarray:
    return np.asarray(stamps >> _LANE_BITS & (1 << _AGENT_BITS) - 1)


def name_thread(mine: int) -> str:
    warp, lane = _agent(mine), mine & WHOLE_WARP
    return f"thread {warp * WARP_SIZE + lane}" if lane < WARP_SIZE else f"warp {warp}"


def describe(other: int, mine: int, warps: int) -> str:
    if other == _ATOMIC:
        return "an atomic update"
    if other == _SEVERAL_BLOCKS:
        return "other blocks"
    if _agent(other) >= warps:
        return "a bulk copy whose mbarrier it has not waited for"
    if other >> _BLOCK_SHIFT != mine >> _BLOCK_SHIFT:
        return f"{name_thread(other)} of block {(other >> _BLOCK_SHIFT) - 1}"
    is_async = mine & WHOLE_WARP == ASYNC_PROXY
    return f"{name_thread(other)}, with no {'proxy fence and ' * is_async}barrier between"


class Accessors(NamedTuple):
    """Who makes each of several accesses. Both arrays have a row for each, and one column."""

    stamps: np.ndarray
    clock_starts: np.ndarray
    """Where in `clocks` its own begins."""
    clocks: np.ndarray

    def as_lane(self, lane: int) -> "Accessors":
        return self._replace(stamps=self.stamps & ~WHOLE_WARP | lane)

    def rivals(self, earlier: np.ndarray) -> np.ndarray:
        """The earlier stamps that nothing orders before these accesses, and 0 for the rest."""
        if not earlier.any():
            return earlier
        difference = earlier ^ self.stamps
        seen = self.clocks.take(self.clock_starts + _agent(earlier), mode="clip")
        unseen = (earlier >> _EPOCH_SHIFT & (1 << _EPOCH_BITS) - 1) > seen
        other_thread = difference & (1 << _EPOCH_SHIFT) - 1 != 0
        return np.where((difference >> _BLOCK_SHIFT != 0) | unseen & other_thread, earlier, _NOBODY)


def _first_of(*candidates: np.ndarray) -> np.ndarray:
    return next((rivals for rivals in candidates if rivals.any()), candidates[0])


class History:
    """The accesses to one buffer. Each method returns, for each access, a rival's stamp or 0."""

    def __init__(self, cells: int) -> None:
        self.writers = np.zeros(cells, np.int64)
        self._readers: dict[int, np.ndarray] = {}
        """By warp: its latest read of each cell."""
        self._has_atomics = False
        # Most reads are never followed by a write, so they are entered only when one comes.
        self._new_reads: list[tuple[np.ndarray, np.ndarray]] = []

    def read(self, cells: np.ndarray, who: Accessors) -> np.ndarray:
        self.note_read(cells, who)
        return who.rivals(self.writers[cells])

    def note_read(self, cells: np.ndarray, who: Accessors) -> None:
        self._new_reads.append((cells, who.stamps))

    def write(self, cells: np.ndarray, who: Accessors, agree: bool = False) -> np.ndarray:
        """With `agree`, threads that write one cell all write the same, which does no harm."""
        earlier = who.rivals(self.writers[cells]), *self._rival_readers(cells, who)
        self.writers[cells] = who.stamps
        # Of two threads that write a cell in one instruction, one finds the other's stamp.
        latest = self.writers[cells]
        return _first_of(*earlier, np.where(agree | (latest == who.stamps), _NOBODY, latest))

    def update_atomically(self, cells: np.ndarray, who: Accessors) -> np.ndarray:
        writers = self.writers[cells]
        earlier = who.rivals(np.where(writers == _ATOMIC, _NOBODY, writers))
        self.writers[cells], self._has_atomics = _ATOMIC, True
        return _first_of(earlier, *self._rival_readers(cells, who))

    def settle(self) -> None:
        """For memory that one block owns: a barrier has ended every read and atomic update."""
        self._new_reads.clear()
        self._readers.clear()
        if self._has_atomics:
            self.writers[self.writers == _ATOMIC] = 1 << _BLOCK_SHIFT

    def repeat(self, times: int) -> None:
        """Make `times` copies of the buffer, end to end."""
        self._enter_reads()
        self.writers = np.tile(self.writers, times)
        self._readers = {warp: np.tile(own, times) for warp, own in self._readers.items()}

    def _rival_readers(self, cells: np.ndarray, who: Accessors) -> list[np.ndarray]:
        self._enter_reads()
        return [who.rivals(own[cells]) for own in self._readers.values()]

    def _enter_reads(self) -> None:
        for cells, stamps in self._new_reads:
            warps = _agent(stamps[:, 0])
            for warp in np.unique(warps).tolist():
                if warp not in self._readers:
                    self._readers[warp] = np.zeros(len(self.writers), np.int64)
                _enter(self._readers[warp], cells[warps == warp], stamps[warps == warp])
        self._new_reads.clear()


def _enter(readers: np.ndarray, cells: np.ndarray, stamps: np.ndarray) -> None:
    """Note reads by one warp. Another lane's read in the same epoch makes them the whole warp's."""
    stamps = np.broadcast_to(stamps, cells.shape)
    earlier = readers[cells]
    readers[cells] = stamps
    for others in (earlier, readers[cells]):
        difference = others ^ stamps
        shared = (difference != 0) & (difference >> _LANE_BITS == 0)
        readers[cells[shared]] |= WHOLE_WARP
        readers[cells[(others != _NOBODY) & (difference >> _BLOCK_SHIFT != 0)]] = _SEVERAL_BLOCKS
