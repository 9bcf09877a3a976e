"""Runs a plan one kernel at a time, for tools that look at each."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch.autograd import profiler

from mlirpipe.runtime.gpu.switching import by_sizes
from mlirpipe.runtime.program.plan import Executor, Plan, Slot, Step
from mlirpipe.runtime.torch.adapter import as_tensor
from mlirpipe.runtime.torch.executor import CpuExecutor
from mlirpipe.runtime.torch.specs import allocate
from mlirpipe.sizes import value_of

Tensors = Sequence[torch.Tensor]


class ReadyStep(NamedTuple):
    """A step with its operands, whose contents are valid until the next one runs."""

    step: Step
    reads: Tensors
    writes: Tensors
    executor: Executor
    sizes: Sequence[int] = ()

    def run(self) -> None:
        self.executor.run(self.reads, self.writes, self.sizes)


class Stepper:
    """It has one arena, so it serves one call at a time."""

    def __init__(
        self, plan: Plan, executor_for: Callable[[Plan], Executor], device: torch.device
    ) -> None:
        self._steps_at = by_sizes(
            plan, lambda plan: [(step, executor_for(_alone(plan, step))) for step in plan.steps]
        )
        self._arena_bytes, self._device = plan.arena_bytes, device
        self._arena = allocate(0).to(device)
        self._weights = [as_tensor(weight).to(device) for weight in plan.weights]

    def steps(
        self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()
    ) -> Iterator[ReadyStep]:
        """The caller runs each step before it asks for the next."""
        if (needed := value_of(self._arena_bytes, sizes)) > len(self._arena):
            self._arena = allocate(needed).to(self._device)
        given = {"input": inputs, "output": outputs, "weight": self._weights}

        def memory(slot: Slot) -> torch.Tensor:
            if slot.space != "arena":
                return given[slot.space][slot.position]
            start = value_of(slot.position, sizes)
            return self._arena[start : start + value_of(slot.nbytes, sizes)]

        for step, executor in self._steps_at(sizes):
            reads, writes = [*map(memory, step.reads)], [*map(memory, step.writes)]
            yield ReadyStep(step, reads, writes, executor, sizes)


class SpannedExecutor:
    """Runs a CPU plan under `torch.profiler`, with a span for each kernel."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._idle = plan, list[Stepper]()
        self.time_steps = CpuExecutor(plan).time_steps

    def run(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()) -> None:
        try:
            stepper = self._idle.pop()
        except IndexError:
            stepper = Stepper(self._plan, CpuExecutor, torch.device("cpu"))
        for ready in stepper.steps(inputs, outputs, sizes):
            with profiler_span(ready.step):
                ready.run()
        self._idle.append(stepper)


def profiler_span(step: Step) -> AbstractContextManager[object]:
    if not profiler._is_profiler_enabled:
        return nullcontext()
    scope = next(iter(step.scopes), "") or "(model)"
    return profiler.record_function(f"mlirpipe::{scope} [{step.kernel}]")


def _alone(plan: Plan, step: Step) -> Plan:
    """A plan of one step, whose every operand comes from the caller."""
    reads = tuple(Slot("input", n, slot.nbytes) for n, slot in enumerate(step.reads))
    writes = tuple(Slot("output", n, slot.nbytes) for n, slot in enumerate(step.writes))
    return dataclasses.replace(
        plan,
        kernels={step.kernel: plan.kernels[step.kernel]},
        steps=(dataclasses.replace(step, reads=reads, writes=writes),),
        weights=(),
        arena_bytes=0,
    )
