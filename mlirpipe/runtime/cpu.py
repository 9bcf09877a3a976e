"""Runs a plan on the CPU as one native call."""

from collections.abc import Sequence

import llvmlite.binding as llvm
import numpy as np
import torch

from mlirpipe.errors import InputError
from mlirpipe.runtime import cpu_team
from mlirpipe.runtime.memory import allocate
from mlirpipe.runtime.plan import CLAIMS_PER_THREAD, CPU_ENTRY, Plan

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

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        self._run(inputs, outputs, 0)

    def time_steps(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> list[float]:
        clock = np.zeros(len(self.plan.steps) + 1)
        self._run(inputs, outputs, clock.ctypes.data)
        return np.diff(clock).tolist()

    def _run(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], clock: int
    ) -> None:
        # Memory is kept between calls, because fresh pages cost a fault each.
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = _Frame(self.plan, self._kernels)
        try:
            frame.run(inputs, outputs, clock)
        finally:
            self._idle.append(frame)


def _is_small(plan: Plan) -> bool:
    """Whether waking other threads would cost about as much as they could save."""
    flops = sum(step.flops or 0 for step in plan.steps)
    nbytes = sum(slot.nbytes for step in plan.steps for slot in step.slots)
    return flops <= SERIAL_FLOPS and nbytes <= SERIAL_BYTES


class _Frame:
    """The memory and the tables of one call at a time."""

    def __init__(self, plan: Plan, kernels: dict[str, llvm.ResourceTracker]) -> None:
        self.team, self.is_small = cpu_team.team(), _is_small(plan)
        self.plan, self.arena = plan, allocate(plan.arena_bytes)
        self.status = np.zeros(len(plan.steps), np.int32)
        self.has_checks = any(kernel.checks for kernel in plan.kernels.values())
        self.pointers = np.zeros(sum(len(step.slots) + 1 for step in plan.steps), np.int64)
        most = max((kernel.thread_scratch_bytes for kernel in plan.kernels.values()), default=0)
        self.scratch_stride, self.threads = -(-most // _PAGE) * _PAGE, 0
        self.given: dict[str, list[tuple[int, int]]] = {"input": [], "output": []}
        """Which pointers change with each call, and to which of the caller's tensors."""
        job, cell = [len(plan.steps), 0, self.scratch_stride, 0, 0], 0
        for number, step in enumerate(plan.steps):
            job += [kernels[step.kernel][CPU_ENTRY], self.pointers[cell:].ctypes.data]
            for slot in step.slots:
                if slot.space == "arena":
                    self.pointers[cell] = self.arena.data_ptr() + slot.position
                elif slot.space == "weight":
                    self.pointers[cell] = plan.weights[slot.position].data_ptr()
                else:
                    self.given[slot.space].append((cell, slot.position))
                cell += 1
            self.pointers[cell] = self.status[number:].ctypes.data
            cell += 1
        words = np.array(job, np.int64)
        self.job_address = words.ctypes.data
        # Memoryviews, since indexing an ndarray is much slower once kernels have flushed the cache.
        self.job, self.cells = words.data, self.pointers.data

    def run(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], clock: int
    ) -> None:
        for space, tensors in (("input", inputs), ("output", outputs)):
            for cell, position in self.given[space]:
                self.cells[cell] = tensors[position].data_ptr()
        threads = 1 if self.is_small else torch.get_num_threads()
        if threads > self.threads:
            self._make_room_for(threads)
        self.claims[:] = bytes(len(self.claims))
        self.job[cpu_team.CLOCK] = clock
        self.team.run(self.job_address, threads)
        if self.has_checks and self.status.any():
            words = self.status.tolist()
            self.status[:] = 0
            self.plan.raise_failed_check(words)

    def _make_room_for(self, threads: int) -> None:
        self.threads, self.scratch = threads, allocate(threads * self.scratch_stride)
        claims = allocate(2 * threads * CLAIMS_PER_THREAD * 8)
        self.claims = claims.numpy().data
        self.job[cpu_team.SCRATCH] = self.scratch.data_ptr()
        self.job[cpu_team.CLAIMS] = claims.data_ptr()
