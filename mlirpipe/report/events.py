"""Times each kernel and each fallback op of a program."""

import dataclasses
import functools
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from mlirpipe.errors import OutOfRangeError
from mlirpipe.runtime.calls.entry import Entry, ExecutorFor
from mlirpipe.runtime.program.binding import sizes_for
from mlirpipe.runtime.program.plan import Executor, Plan, Step
from mlirpipe.runtime.program.program import CallOp, Program
from mlirpipe.runtime.torch.adapter import TORCH
from mlirpipe.sizes import value_of

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 1.0, 5, 200
_SAMPLED_ABOVE_FLOPS, _SAMPLED_BLOCKS = 1e9, 4

Tensors = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Event:
    """One call of a kernel, or of an op that PyTorch runs."""

    name: str
    scopes: tuple[str, ...]
    """The scopes of its ops. The first does most of its work."""
    seconds: float
    flops: int | None
    bytes: int
    plan: Plan | None = field(default=None, repr=False)
    """None for what PyTorch runs."""
    weight_bytes: int = 0
    """The part of `bytes` that is weights."""
    counts: dict[str, int] = field(default_factory=dict)
    """What the emulator and the assembler say of a GPU kernel."""
    sizes: Sequence[int] = ()
    """The values of its plan's symbols."""
    limits: dict[str, float] = field(default_factory=dict)
    """The least seconds that it needs for each of "compute", "memory" and "cache"."""
    precision: str | None = None
    """Of its products: a float type or a kind of `quantize`. None if it has none, or no linalg."""
    int8_saving: float = 0.0
    """The seconds that its flops and bytes say int8 would save, if its products are f32."""
    reduced_flops: tuple[int, ...] = ()
    """As in its `Step`."""
    glue: str | None = None
    """For PyTorch's work between kernels that is no fallback: a "view", a "copy" or a "number"."""

    @property
    def is_fallback(self) -> bool:
        return self.plan is None and self.glue is None

    @property
    def scope(self) -> str:
        return self.scopes[0] if self.scopes else ""


def measure(
    program: Program, executor_for: Callable[[Plan], Executor], inputs: Tensors
) -> list[Event]:
    """The events of one call, each with its median time over about a second of calls."""
    recorder = _timing_recorder(program, executor_for)
    recorder.record(inputs)
    runs: list[dict[Hashable, Event]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(runs) < _FEWEST_RUNS or (len(runs) < _MOST_RUNS and time.perf_counter() < deadline):
        runs.append(recorder.record(inputs))
    # A branch on random numbers may take another path each time, so positions would not match.
    samples: dict[Hashable, list[float]] = defaultdict(list)
    for run in runs:
        for key, event in run.items():
            samples[key].append(event.seconds)
    return [
        dataclasses.replace(event, seconds=statistics.median(samples[key]))
        for key, event in runs[0].items()
    ]


def kernel_timer(
    program: Program, executor_for: Callable[[Plan], Executor]
) -> Callable[[Tensors], list[Event]]:
    """A function that gives the events of one call, for timing several programs in turns."""
    recorder = _timing_recorder(program, executor_for)
    return lambda inputs: list(recorder.record(inputs).values())


def _timing_recorder(program: Program, executor_for: Callable[[Plan], Executor]) -> "_Recorder":
    return _Recorder(program, lambda plan: _timer(plan, executor_for(plan)))


def estimate(program: Program, inputs: Tensors) -> list[Event]:
    """The events of one call in the emulator. A large program runs only a sample of its blocks."""
    summary = program.summary.at(sizes_for(program, inputs) or program.example_sizes)
    flops = sum(record.flops or 0 for record in summary.records)
    # Sampling leaves values unwritten, and neither PyTorch's ops nor checks may depend on those.
    may_sample = flops > _SAMPLED_ABOVE_FLOPS and not program.summary.fallbacks

    def run(blocks: int | None) -> list[Event]:
        recorder = _Recorder(program, lambda plan: _estimator(plan, blocks))
        return list(recorder.record(inputs).values())

    try:
        return run(_SAMPLED_BLOCKS if may_sample else None)
    except OutOfRangeError:
        if not may_sample:
            raise
        return run(None)


_Observer = Callable[[Tensors, Tensors, Sequence[int]], list[Event]]
"""Runs a plan, and returns an event for each step."""


def _timer(plan: Plan, executor: Executor) -> _Observer:
    untimed = functools.cache(lambda *sizes: [_kernel_event(plan, s, sizes) for s in plan.steps])

    def run(inputs: Tensors, outputs: Tensors, sizes: Sequence[int]) -> list[Event]:
        times = zip(untimed(*sizes), executor.time_steps(inputs, outputs, sizes), strict=True)
        return [dataclasses.replace(event, seconds=seconds) for event, seconds in times]

    return run


def _estimator(plan: Plan, sampled_blocks: int | None) -> _Observer:
    def event(step: Step, report: Any, sizes: Sequence[int]) -> Event:
        resources = {"registers": report.registers, "spill_bytes": report.spill_bytes}
        return dataclasses.replace(
            _kernel_event(plan, step, sizes),
            seconds=report.estimated_seconds,
            counts=dataclasses.asdict(report.counts) | resources,
        )

    from mlirpipe.runtime.gpu.executors import emulate_steps

    def run(inputs: Tensors, outputs: Tensors, sizes: Sequence[int]) -> list[Event]:
        reports = emulate_steps(plan, inputs, outputs, sampled_blocks, sizes)
        return [event(*pair, sizes) for pair in zip(plan.steps, reports, strict=True)]

    return run


def _kernel_event(plan: Plan, step: Step, sizes: Sequence[int]) -> Event:
    code = plan.kernels[step.kernel]
    results = step.writes[: len(step.writes) - len(code.workspace_bytes)]
    written = sum(value_of(slot.nbytes, sizes) for slot in results)
    read = [(slot.space, value_of(slot.nbytes, sizes)) for slot in step.reads]
    if not results:  # An update writes as much as it reads, into its first operand.
        read = read[1:]
        written = sum(nbytes for _, nbytes in read)
    # A kernel that checks indices looks rows up, and reads no more of a table than it writes.
    read = [(space, min(nbytes, written) if code.checks else nbytes) for space, nbytes in read]
    weights = sum(nbytes for space, nbytes in read if space == "weight")
    moved = written + sum(nbytes for _, nbytes in read)
    flops = value_of(step.flops, sizes)
    reduced = tuple(value_of(count, sizes) for count in step.reduced_flops)
    return Event(
        step.kernel,
        step.scopes,
        0.0,
        flops,
        moved,
        plan,
        weights,
        sizes=sizes,
        reduced_flops=reduced,
    )


class _Recorder(Entry):
    """Runs a program on copies of whatever it writes to, and keeps the events."""

    def __init__(self, program: Program, observer_for: Callable[[Plan], _Observer]) -> None:
        self._events: dict[Hashable, Event] = {}
        self._visits: Counter[Hashable] = Counter()
        self._seconds_in_plans = 0.0
        self._observer_for = observer_for
        self._on_gpu = any(spec and spec.device != "cpu" for spec in program.inputs)
        super().__init__(_with_own_state(program), TORCH, self._observed, checks_strides=False)

    def record(self, inputs: Tensors) -> dict[Hashable, Event]:
        self._events, self._visits = {}, Counter()
        written = self.program.written_inputs
        self.run([x.clone() if n in written else x for n, x in enumerate(inputs)])
        return self._events

    def _add(self, place: Hashable, event: Event) -> None:
        self._visits[place] += 1
        self._events[place, self._visits[place]] = event

    def _clock(self) -> float:
        """A clock that stops while a plan runs, so a branch or loop is not charged for its body."""
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - self._seconds_in_plans

    def _observed(self, plan: Plan) -> Any:
        observe = self._observer_for(plan)

        def run(inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()) -> None:
            start = self._clock()
            for position, event in enumerate(observe(inputs, outputs, sizes)):
                self._add((id(plan), position), event)
            self._seconds_in_plans += self._clock() - start

        return SimpleNamespace(run=run)

    def _function(self, call: CallOp) -> tuple[Callable[[tuple[Any, ...]], Any], list[Any]]:
        (function, operands), record = super()._function(call), call.record
        if call.operator.name.endswith(":getitem"):
            return function, operands
        scopes, flops = ((record.scope,), record.flops) if record else ((), 0)
        name = record.op if record else call.operator.name  # A `view` may be run as a `reshape`.

        def timed(given: tuple[Any, ...]) -> Any:
            start = self._clock()
            result = function(given[:-1])
            seconds, moved = self._clock() - start, _bytes_moved(given, result)
            has_tensors = any(map(torch.is_tensor, tree_leaves(result)))
            glue = None if record else "number" if not has_tensors else "copy" if moved else "view"
            self._add(id(call), Event(name, scopes, seconds, given[-1], moved, glue=glue))
            return result

        return timed, [*operands, flops]


def _bytes_moved(operands: Any, result: Any) -> int:
    def tensors(value: Any) -> list[torch.Tensor]:
        leaves = (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
        return [leaf for leaf in leaves if leaf.layout == torch.strided]

    read, results = tensors(operands), tensors(result)
    sources = {tensor.untyped_storage().data_ptr() for tensor in read}
    is_view = all(tensor.untyped_storage().data_ptr() in sources for tensor in results)
    return 0 if is_view else sum(tensor.nbytes for tensor in read + results)


def observed(program: Program, executor_for: ExecutorFor) -> Entry:
    """An entry that hands each plan to an executor, and updates copies of the program's state."""
    return Entry(_with_own_state(program), TORCH, executor_for, checks_strides=False)


def _with_own_state(program: Program) -> Program:
    copies = {n: TORCH.constant(program.constants[n]).clone() for n in program.state}
    return dataclasses.replace(program, constants=program.constants | copies)
