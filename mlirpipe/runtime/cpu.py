"""Runs a plan on the CPU as one native call."""

import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch

from mlirpipe.errors import InputError
from mlirpipe.runtime import cpu_team
from mlirpipe.runtime import cpu_workers as workers
from mlirpipe.runtime.memory import allocate
from mlirpipe.runtime.plan import CPU_ENTRY, Plan, Tensors
from mlirpipe.runtime.rounding import round_up
from mlirpipe.runtime.sizes import Size, evaluator, is_static, value_of

_PAGE = 4096
SERIAL_BYTES = 128 << 10
"""A plan that touches no more runs on the calling thread. ATen's grain is this much float32."""
SERIAL_FLOPS = 1 << 17
"""Unless it computes more than this, which takes a core a few microseconds."""


class CpuExecutor:
    def __init__(self, plan: Plan) -> None:
        present = llvm.get_host_cpu_features()
        if missing := [feature for feature in plan.features if not present.get(feature)]:
            raise InputError(
                f"the program was built for a CPU with {', '.join(missing)}, which this one lacks"
            )
        self.plan = plan
        team = cpu_team.team()
        self._kernels = {name: team.load(kernel.code) for name, kernel in plan.kernels.items()}
        self._idle: list[_Frame] = []
        self._memories = _shared_memories()

    def run(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()) -> None:
        self._run(inputs, outputs, sizes, 0)

    def time_steps(
        self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()
    ) -> list[float]:
        starts = _first_rows(self.plan)
        clock = np.zeros(starts[-1] + 1)
        self._run(inputs, outputs, sizes, clock.ctypes.data)
        return np.diff(clock[starts]).tolist()

    def private_frame(self) -> "_Frame":
        """For a plan of fixed sizes: tables that lack only the caller's tensors."""
        frame = _Frame(self.plan, self._kernels)
        frame.prepare((), memory := _Memory())
        frame.owned = memory, self._kernels
        return frame

    def _run(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int], clock: int) -> None:
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = _Frame(self.plan, self._kernels)
        try:
            memory = self._memories.pop()
        except IndexError:
            memory = _Memory()
        try:
            frame.run(inputs, outputs, sizes, memory, clock)
        finally:
            self._idle.append(frame)
            self._memories.append(memory)


class _Memory:
    """The arena of one call at a time, then its threads' scratch memory and counters.

    It is kept between calls, because fresh pages cost a fault each.
    """

    def __init__(self) -> None:
        self.bytes, self.nbytes, self.address = allocate(0), 0, 0

    def grow(self, nbytes: int) -> None:
        """With room to spare, as sizes often rise step by step. Untouched pages cost nothing."""
        self.nbytes = nbytes + nbytes // 4
        self.bytes = allocate(self.nbytes + _PAGE)
        self.address = round_up(self.bytes.data_ptr(), _PAGE)


class _Memories(list[_Memory]):
    """Those that are idle. All executors share them, and they go with the last one."""


_memories: weakref.WeakValueDictionary[None, _Memories] = weakref.WeakValueDictionary()


def _shared_memories() -> _Memories:
    return _memories.setdefault(None, _Memories())


class _Frame:
    """The tables of one call at a time."""

    def __init__(self, plan: Plan, kernels: dict[str, llvm.ResourceTracker]) -> None:
        self.team, self.plan = cpu_team.team(), plan
        self.status = np.zeros(len(plan.steps), np.int32)
        self.all_clear = self.status.tobytes()
        self.has_checks = any(kernel.checks for kernel in plan.kernels.values())
        count = sum(len(step.slots) + 1 + len(step.sizes) for step in plan.steps)
        self.table, self.in_arena = np.zeros(count, np.int64), np.zeros(count, np.int64)
        self.given: dict[str, list[tuple[int, int]]] = {"input": [], "output": []}
        """Which pointers change with each call, and to which of the caller's tensors."""
        words: list[Size] = []
        starts, numbers = _first_rows(plan), itertools.count()
        job = [starts[-1], *[0] * (workers.FIRST_ROW - 1)]
        for number, step in enumerate(plan.steps):
            code, table = kernels[step.kernel][CPU_ENTRY], self.table[len(words) :].ctypes.data
            phases, earlier = plan.kernels[step.kernel].phases, max(0, number - step.overlaps)
            for phase, chunks in enumerate(phases):
                follows = starts[number] + phase if phase else starts[earlier]
                job += [code, table, phase, chunks, follows]
            job += [] if phases else [code, table, next(numbers), 0, starts[number]]
            for slot in step.slots:
                if slot.space in self.given:
                    self.given[slot.space].append((len(words), slot.position))
                self.in_arena[len(words)] = slot.space == "arena"
                is_weight = slot.space == "weight"
                words.append(plan.weights[slot.position].data_ptr() if is_weight else slot.position)
            words += [self.status[number:].ctypes.data, *step.sizes]
        self.counter_bytes = workers.counter_bytes(starts[-1], next(numbers))
        # Layers repeat, so few of the words that depend on the sizes are distinct.
        varying = {word: n for n, word in enumerate({w: 0 for w in words if not is_static(w)}, 1)}
        self.fixed = np.array([word if is_static(word) else 0 for word in words], np.int64)
        self.which = np.array([varying.get(word, 0) for word in words], np.intp)
        self.evaluate: Any = evaluator([[0, *varying], *_needs(plan)])
        self.owned: Any = None
        """What a frame that outlives its executor must keep alive."""
        self.sizes: Sequence[int] | None = None
        self.placed: tuple[int, int] | None = None
        """The arena's address and the number of threads that the tables are filled in for."""
        job_words = np.array(job, np.int64)
        self.job_address = job_words.ctypes.data
        # Memoryviews, since indexing an ndarray is much slower once kernels have flushed the cache.
        self.job, self.cells = job_words.data, self.table.data

    def prepare(self, sizes: Sequence[int], memory: _Memory) -> int:
        """Returns the number of threads to run on."""
        if sizes != self.sizes:
            self._resize(sizes)
        threads = 1 if self.is_small else torch.get_num_threads()
        needed = self.arena_bytes + (threads + 1) * (self.scratch_bytes + self.counter_bytes)
        if needed > memory.nbytes:
            memory.grow(needed)
        if self.placed != (memory.address, threads):
            self._place(memory.address, threads)
        return threads

    def run(
        self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int], memory: _Memory, clock: int
    ) -> None:
        threads = self.prepare(sizes, memory)
        for space, tensors in (("input", inputs), ("output", outputs)):
            for cell, position in self.given[space]:
                tensor = tensors[position]
                # Kernels may read from an empty tensor what they then do not use.
                is_empty = sizes and not tensor.numel()
                self.cells[cell] = memory.address if is_empty else tensor.data_ptr()
        self.job[workers.CLOCK] = clock
        self.team.run(self.job_address, threads)
        if self.has_checks:
            self.check()

    def check(self) -> None:
        # `any()` takes tens of microseconds once kernels have flushed the cache.
        if self.status.tobytes() != self.all_clear:
            words = self.status.tolist()
            self.status[:] = 0
            self.plan.raise_failed_check(words)

    def _resize(self, sizes: Sequence[int]) -> None:
        self.values, arena, scratch, flops, nbytes = self.evaluate(sizes)
        self.arena_bytes, self.scratch_bytes = (round_up(max(n), _PAGE) for n in (arena, scratch))
        # Whether waking other threads would cost about as much as they could save.
        self.is_small = flops <= SERIAL_FLOPS and nbytes <= SERIAL_BYTES
        self.sizes, self.placed = sizes[:], None

    def _place(self, arena: int, threads: int) -> None:
        self.table[:] = self.fixed + np.array(self.values)[self.which] + self.in_arena * arena
        self.job[workers.COUNTERS] = arena + self.arena_bytes + threads * self.scratch_bytes
        self.job[workers.COUNTER_BYTES] = (threads + 1) * self.counter_bytes
        self.job[workers.SCRATCH] = arena + self.arena_bytes
        self.job[workers.SCRATCH_STRIDE] = self.scratch_bytes
        self.placed = arena, threads


def _first_rows(plan: Plan) -> list[int]:
    """Of each step in the job, and then the number of rows."""
    counts = (len(plan.kernels[step.kernel].phases) or 1 for step in plan.steps)
    return list(itertools.accumulate(counts, initial=0))


def _needs(plan: Plan) -> tuple[list[Size], list[Size], Size, Size]:
    """The bytes that must fit in the arena and in a thread's scratch; the flops; the traffic."""
    slots = Counter(slot.nbytes for step in plan.steps for slot in step.slots)
    given = {s.nbytes for step in plan.steps for s in step.slots if s.space in ("input", "output")}
    # An empty tensor is read from the arena. Its slot has a `max` for each size that can be 0.
    may_be_empty = [nbytes for nbytes in given if "max" in str(nbytes)]
    calls = {(step.kernel, step.sizes) for step in plan.steps}
    scratch = {value_of(plan.kernels[name].thread_scratch_bytes, sizes) for name, sizes in calls}
    flops = Counter(step.flops or 0 for step in plan.steps)
    totals = (sum(size * count for size, count in each.items()) for each in (flops, slots))
    return [plan.arena_bytes, *may_be_empty], [0, *scratch], next(totals), next(totals)
