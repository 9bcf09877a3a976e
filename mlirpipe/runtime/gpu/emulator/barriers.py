"""Instructions that order threads: barriers, mbarriers and fences."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlirpipe.runtime.gpu.emulator.ptx import Fault, Instruction, Operand, is_barrier_of_a_part
from mlirpipe.runtime.gpu.emulator.threads import Threads, executes
from mlirpipe.runtime.gpu.specs import WARP_SIZE

MOST_MBARRIERS = 64
MBARRIER_BYTES = 8
_POLLING_INSTRUCTIONS = 2
"""A `try_wait` and its branch. They count once, however long the wait happens to be here."""


@dataclass
class MBarrier:
    """Each array is indexed by block, with one entry for all while the blocks are alike."""

    agent: int
    expected: np.ndarray
    missing: np.ndarray
    """The arrivals that this phase still needs."""
    missing_bytes: np.ndarray
    phases: np.ndarray
    """Completed since it was initialised."""
    epochs: np.ndarray
    """That of the current phase. It goes on counting if the mbarrier is initialised again."""
    signalled: np.ndarray
    """The clock of all that has arrived."""
    completed: np.ndarray
    """The same when the latest phase completed."""

    def update(self, arrivals: np.ndarray | int, nbytes: np.ndarray) -> None:
        self.missing, self.missing_bytes = self.missing - arrivals, self.missing_bytes + nbytes
        if (self.missing < 0).any():
            raise Fault("more threads arrive at an mbarrier than its phase expects")
        done = (self.missing == 0) & (self.missing_bytes == 0) & (self.expected > 0)
        if not done.any():
            return
        own = np.arange(self.signalled.shape[-1]) == self.agent
        clock = np.where(own, self.epochs[:, None, None], self.signalled)
        self.completed = np.where(done[:, None, None], clock, self.completed)
        self.missing = np.where(done, self.expected, self.missing)
        self.phases, self.epochs = self.phases + done, self.epochs + done


class Barriers:
    """What the threads of each block are waiting for."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self.stalled = np.zeros((1, 1), bool)
        """The threads that are waiting at a barrier."""
        self.is_polling = False
        """Set when an mbarrier was not ready, so that the machine turns to other threads."""
        self._arrived: dict[int, np.ndarray] = {}
        self._mbarriers: dict[int, MBarrier] = {}

    def arrive(self, number: int, count: int, waits: bool) -> None:
        threads = self._threads
        everyone = np.broadcast_to(threads.mask, (len(threads.mask), threads.shape[1]))
        arrived = self._arrived.get(number, False) | everyone
        if waits:
            self.stalled = self.stalled | threads.mask
        total = arrived.sum(axis=1, keepdims=True)
        if (total > count).any():
            raise Fault(f"more than {count} threads arrive at barrier {number}")
        passing = arrived & (total == count)
        self._arrived[number] = arrived & ~passing
        if passing.any():
            clock = threads.ordering.release(threads.warps_of(passing))
            threads.ordering.acquire(threads.warps_of(passing & self.stalled), clock)
            self.stalled = self.stalled & ~passing
            threads.counts.barriers += threads.count(passing.any(axis=1))

    def mbarriers_at(self, operand: Operand, is_new: bool = False) -> Iterator[MBarrier]:
        """Each that an active thread names, with only those threads active meanwhile."""
        threads, address = self._threads, self._threads.address(operand)
        for at in each_value(threads, address):
            place = np.array([[at]])
            if is_new:
                threads.memory.shared.store(place, np.zeros((1, 1, MBARRIER_BYTES), np.uint8))
                self._mbarriers[at] = self._mbarriers.get(at) or self._new()
            found = self._mbarriers.get(at)
            is_ready = found is not None and (is_new or found.expected[:, None] > 0)
            threads.require(np.asarray(is_ready), f"uses an uninitialised mbarrier at offset {at}")
            threads.memory.shared.require_initialised(place, MBARRIER_BYTES)
            assert found is not None
            yield found

    def _new(self) -> MBarrier:
        if len(self._mbarriers) == MOST_MBARRIERS:
            raise Fault(f"the emulator has room for {MOST_MBARRIERS} mbarriers")
        agent = self._threads.warp_mask.shape[1] + len(self._mbarriers)
        zero, clock = np.zeros(1, np.int64), self._threads.ordering.empty_clock()
        return MBarrier(agent, zero, zero, zero, zero, zero + 1, clock, clock)


def each_value(threads: Threads, values: np.ndarray) -> Iterator[int]:
    """The distinct values of the active threads, with only those active that hold each."""
    mask = threads.mask
    spread, where = np.broadcast_arrays(values, mask)
    for value in np.unique(spread[where]).tolist():
        threads.activate(mask & (values == value))
        yield value
    threads.activate(mask)


def total_by_block(threads: Threads, amounts: np.ndarray) -> np.ndarray:
    own = np.where(threads.mask, amounts.astype(np.int64), 0)
    totals = np.broadcast_to(own, (len(own), threads.shape[1])).sum(axis=1)
    return totals[:1] if (totals == totals[0]).all() else totals


@executes("bar", "barrier")
def barrier(threads: Threads, instruction: Instruction) -> None:
    ordering = threads.ordering
    if not instruction.which("sync", "arrive"):
        raise Fault("the emulator does not know this kind of barrier")
    if "warp" in instruction.modifiers:
        threads.require_whole(WARP_SIZE, "warp")
        ordering.synchronize_lanes(threads.warp_mask)
    elif is_barrier_of_a_part(instruction):
        number, *count = (threads.read(operand, "s32") for operand in instruction.operands)
        for size in each_value(threads, count[0] if count else np.array([[threads.shape[1]]])):
            for each in each_value(threads, number):
                threads.barriers.arrive(each, size, waits="sync" in instruction.modifiers)
    else:
        whole = np.asarray(threads.mask.all(axis=1, keepdims=True))
        threads.require(whole, "is at a divergent barrier: not all threads of its block reach it")
        ordering.acquire(threads.warp_mask, ordering.release(threads.warp_mask))
        threads.counts.barriers += threads.count(whole)
        threads.memory.shared.pass_barrier()


@executes("mbarrier")
def mbarrier(threads: Threads, instruction: Instruction) -> None:
    action = instruction.modifiers[0]
    if action in ("init", "inval"):
        address, count = (*instruction.operands, 0)[:2]
        for each in threads.barriers.mbarriers_at(address, is_new=action == "init"):
            here, expected = threads.mask.any(axis=1), threads.read(count, "s32")
            each.expected = np.where(here, total_by_block(threads, expected), each.expected)
            each.missing = np.where(here, each.expected, each.missing)
            each.phases, each.missing_bytes = each.phases * ~here, each.missing_bytes * ~here
    elif action == "arrive":
        _arrive(threads, instruction)
    elif instruction.modifiers[:2] == ["try_wait", "parity"]:
        _try_wait(threads, *instruction.operands[:3])
    else:
        raise Fault("the emulator does not know this use of an mbarrier")


def _arrive(threads: Threads, instruction: Instruction) -> None:
    """An arrival by any lane signals for its whole warp."""
    _state, address, amount = (*instruction.operands, 1)[:3]
    count, nbytes = (1, amount) if "expect_tx" in instruction.modifiers else (amount, 0)
    for each in threads.barriers.mbarriers_at(address):
        each.signalled = np.maximum(each.signalled, threads.ordering.release(threads.warp_mask))
        each.update(*(total_by_block(threads, threads.read(n, "s32")) for n in (count, nbytes)))


def _try_wait(threads: Threads, target: Operand, address: Operand, parity: Operand) -> None:
    results = np.zeros((1, 1), bool)
    for each in threads.barriers.mbarriers_at(address):
        ready = threads.mask & ((each.phases[:, None] ^ threads.read(parity, "s32")) & 1 == 1)
        ready = ready[:1] if (ready == ready[:1]).all() else ready
        threads.ordering.acquire(threads.warps_of(ready), each.completed)
        results = results | ready
    if polling := threads.count(threads.warps_of(threads.mask & ~results)):
        threads.barriers.is_polling = True
        threads.counts.instructions -= _POLLING_INSTRUCTIONS * polling
    threads.write(target, results)


@executes("fence")
def fence(threads: Threads, instruction: Instruction) -> None:
    if instruction.modifiers[:2] == ["proxy", "async"]:
        threads.ordering.fence_proxy(threads.warp_mask)
    elif "mbarrier_init" not in instruction.modifiers:  # That one concerns only other blocks.
        raise Fault("the emulator does not know this fence")
