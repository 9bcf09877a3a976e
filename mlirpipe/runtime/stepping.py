"""Runs a plan one kernel at a time, for tools that look at each."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch.autograd import profiler

from mlirpipe.runtime.memory import allocate
from mlirpipe.runtime.plan import Executor, Plan, Slot, Step

Tensors = Sequence[torch.Tensor]


class ReadyStep(NamedTuple):
    """A step with its operands, whose contents are valid until the next one runs."""

    step: Step
    reads: Tensors
    writes: Tensors
    executor: Executor

    def run(self) -> None:
        self.executor.run(self.reads, self.writes)


class Stepper:
    """It has one arena, so it serves one call at a time."""

    def __init__(
        self, plan: Plan, executor_for: Callable[[Plan], Executor], device: torch.device
    ) -> None:
        self._steps = [(step, executor_for(_alone(plan, step))) for step in plan.steps]
        arena = allocate(plan.arena_bytes).to(device)
        self._own: dict[Slot, torch.Tensor] = {}
        for slot in {slot for step in plan.steps for slot in step.slots}:
            if slot.space == "arena":
                self._own[slot] = arena[slot.position : slot.position + slot.nbytes]
            elif slot.space == "weight":
                self._own[slot] = plan.weights[slot.position].to(device)

    def steps(self, inputs: Tensors, outputs: Tensors) -> Iterator[ReadyStep]:
        """The caller runs each step before it asks for the next."""

        def memory(slot: Slot) -> torch.Tensor:
            if slot in self._own:
                return self._own[slot]
            return (inputs if slot.space == "input" else outputs)[slot.position]

        for step, executor in self._steps:
            yield ReadyStep(step, [*map(memory, step.reads)], [*map(memory, step.writes)], executor)


def visible_to_profiler(
    plan: Plan, executor_for: Callable[[Plan], Executor]
) -> Callable[[Tensors, Tensors], None]:
    """Runs `plan`: in one native call, but under `torch.profiler` with a span for each kernel."""
    run_whole = executor_for(plan).run
    if plan.target != "cpu":  # The CUDA launcher is in Python, and makes its own spans.
        return run_whole
    idle: list[Stepper] = []

    def run(inputs: Tensors, outputs: Tensors) -> None:
        if not profiler._is_profiler_enabled:
            return run_whole(inputs, outputs)
        try:
            stepper = idle.pop()
        except IndexError:
            stepper = Stepper(plan, executor_for, torch.device("cpu"))
        for ready in stepper.steps(inputs, outputs):
            with profiler_span(ready.step):
                ready.run()
        idle.append(stepper)

    return run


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
