"""Finds data races: two threads touch the same memory, one writes, and no barrier lies between.

Running in lockstep would hide them, since it always gives one order. So each cell of memory keeps
a stamp of who last wrote it and of who has read it, and a race is found whatever the values are.
"""

import numpy as np

_THREAD_BITS = 11
_EPOCH_BITS = 21
_BLOCK_SHIFT = _THREAD_BITS + _EPOCH_BITS
_SEVERAL_THREADS = (1 << _THREAD_BITS) - 1
_SEVERAL_BLOCKS = np.iinfo(np.int64).max
_ATOMIC = _SEVERAL_BLOCKS - 1
_NOBODY = 0


def stamp(block: np.ndarray | int, barriers_passed: np.ndarray, thread: np.ndarray) -> np.ndarray:
    return (block + 1) << _BLOCK_SHIFT | barriers_passed << _THREAD_BITS | thread


def as_several_threads(stamps: np.ndarray) -> np.ndarray:
    return stamps | _SEVERAL_THREADS


def name_thread(mine: int) -> str:
    return f"thread {mine & _SEVERAL_THREADS}"


def describe(other: int, mine: int) -> str:
    if other == _ATOMIC:
        return "an atomic update"
    if other == _SEVERAL_BLOCKS:
        return "other blocks"
    thread = other & _SEVERAL_THREADS
    who = "other threads" if thread == _SEVERAL_THREADS else f"thread {thread}"
    if other >> _BLOCK_SHIFT == mine >> _BLOCK_SHIFT:
        return f"{who}, with no barrier between"
    return f"{who} of block {(other >> _BLOCK_SHIFT) - 1}"


def _rivals(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """The earlier stamps that nothing orders before the later ones, and 0 for the rest."""
    difference = earlier ^ later
    other_block = difference >> _BLOCK_SHIFT != 0
    other_thread_now = (difference != 0) & (difference >> _THREAD_BITS == 0)
    return np.where(other_block | other_thread_now, earlier, _NOBODY)


class History:
    """The accesses to one buffer. Each method returns, for each access, a rival's stamp or 0."""

    def __init__(self, cells: int) -> None:
        self.writers = np.zeros(cells, np.int64)
        self._readers = np.zeros(cells, np.int64)
        self._has_atomics = False
        # Most reads are never followed by a write, so they are entered only when one comes.
        self._new_reads: list[tuple[np.ndarray, np.ndarray]] = []

    def read(self, cells: np.ndarray, stamps: np.ndarray) -> np.ndarray:
        self._new_reads.append((cells, stamps))
        return _rivals(self.writers[cells], stamps)

    def write(self, cells: np.ndarray, stamps: np.ndarray) -> np.ndarray:
        self._enter_reads()
        earlier = _rivals(self.writers[cells], stamps)
        earlier = np.where(earlier, earlier, _rivals(self._readers[cells], stamps))
        self.writers[cells] = stamps
        # Of two threads that write a cell in one instruction, one finds the other's stamp.
        return np.where(earlier, earlier, _rivals(self.writers[cells], stamps))

    def update_atomically(self, cells: np.ndarray, stamps: np.ndarray) -> np.ndarray:
        self._enter_reads()
        writers = self.writers[cells]
        earlier = _rivals(np.where(writers == _ATOMIC, _NOBODY, writers), stamps)
        self.writers[cells], self._has_atomics = _ATOMIC, True
        return np.where(earlier, earlier, _rivals(self._readers[cells], stamps))

    def settle(self) -> None:
        """For memory that one block owns: a barrier has ended every read and atomic update."""
        self._new_reads.clear()
        if self._has_atomics:
            self.writers[self.writers == _ATOMIC] = 1 << _BLOCK_SHIFT

    def repeat(self, times: int) -> None:
        """Make `times` copies of the buffer, end to end."""
        self._enter_reads()
        self.writers, self._readers = np.tile(self.writers, times), np.tile(self._readers, times)

    def _enter_reads(self) -> None:
        for cells, stamps in self._new_reads:
            stamps = np.broadcast_to(stamps, cells.shape)
            earlier = _rivals(self._readers[cells], stamps)
            self._readers[cells] = stamps
            for others in (earlier, _rivals(self._readers[cells], stamps)):
                shared = others != _NOBODY
                crossing = shared & ((others ^ stamps) >> _BLOCK_SHIFT != 0)
                np.maximum.at(self._readers, cells[shared], as_several_threads(stamps[shared]))
                self._readers[cells[crossing]] = _SEVERAL_BLOCKS
        self._new_reads.clear()
