"""Checks and times the candidates of one kernel. This runs in a worker."""

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mlirpipe.compiler.building import BuiltKernel, KernelSource, parsed
from mlirpipe.errors import Error, OutOfRangeError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions
from mlirpipe.index_ir.evaluate import evaluate
from mlirpipe.index_ir.torch_ops import DTYPES
from mlirpipe.runtime.program.plan import ALIGNMENT, Executor, Plan, Slot, Step
from mlirpipe.runtime.torch.specs import allocate
from mlirpipe.schedule.target import Target
from mlirpipe.sizes import value_of
from mlirpipe.tuning.measuring import values
from mlirpipe.tuning.workers import faults
from mlirpipe.tuning.workers.faults import Fault

_ROUNDS = 3
_CLOSE_ROUNDS = 31
"""Rounds for a candidate that may be better than the default, if `_CLOSE_SECONDS` allow."""
_CLOSE_SECONDS = 0.25
_DOUBT, _HOPELESS = 0.08, 2.0
_PASS_SECONDS = 1e-3
_MOST_STEPS = 8
_MOST_COPIED_BYTES = 64 << 20
_NEARLY_ALL = 0.8
_LOOSEST = 0.05
"""The largest error ever accepted, even where the default schedule's own error is large."""


@dataclass(frozen=True)
class Workload:
    """A kernel, with the state of the caches in which its model calls it."""

    source: KernelSource
    default: BuiltKernel
    seconds: float
    """Roughly what the default takes."""
    cold_arguments: frozenset[int]
    """The arguments that no earlier kernel has just written, such as weights."""
    bytes_between_calls: int
    """How much else passes through the caches before the kernel reads them again."""


@dataclass(frozen=True)
class Checked:
    is_less_accurate: bool
    """Whether it rounds worse than the default does, though within the tolerance."""


@dataclass(frozen=True)
class Timing:
    seconds: float
    default_seconds: float
    checked: Checked | None = None


class Bench:
    def __init__(self, workload: Workload, target: Target) -> None:
        self.workload, self.target = workload, target
        with parsed(workload.source.text) as module:
            (kernel,) = functions.kernels(module)
            self.sizes = workload.source.sizes or ()
            self._argument_types, self.result_types = (
                [tensor.at_sizes(self.sizes) for tensor in each]
                for each in functions.signature(kernel)
            )
            is_opaque = attrs.OPAQUE in kernel.attributes or attrs.HAND_WRITTEN in kernel.attributes
        self.arguments, self._expected = self._operands(is_opaque)
        self.default = _Rig(self, workload.default, self.arguments)
        self._tolerance = values.tolerance([t.dtype for t in (*self.arguments, *self._expected)])

    def estimate(self, built: BuiltKernel) -> Timing:
        return Timing(_Rig(self, built, self.arguments).estimate(), self._default_estimate)

    def check(self, built: BuiltKernel) -> Checked | Fault:
        return self._check(_Rig(self, built, self.arguments))

    def measure(self, built: BuiltKernel) -> Timing | Fault:
        """Check its values, and then time it in turns with the default."""
        rig = _Rig(self, built, self.arguments)
        if isinstance(checked := self._check(rig), Fault):
            return checked
        times: dict[_Rig, list[float]] = {self.default: [], rig: []}
        ratios: list[float] = []
        started = time.perf_counter()
        while _needs_another_round(ratios, time.perf_counter() - started):
            for each in (self.default, rig) if len(ratios) % 2 else (rig, self.default):
                times[each].append(each.time())
            ratios.append(times[rig][-1] / times[self.default][-1])
        default = statistics.median(times[self.default])
        # On a busy machine, stalls of the default alone can make a median look like a gain.
        ratio = max(statistics.median(ratios), min(times[rig]) / min(times[self.default]))
        return Timing(ratio * default, default, checked)

    def _check(self, rig: "_Rig") -> Checked | Fault:
        error = rig.error(self._expected)
        if rig.wrote_outside():
            return Fault(faults.WRONG, "it writes outside its results")
        if error <= self._tolerance / 50:
            return Checked(is_less_accurate=False)
        if error <= self._tolerance or error <= min(4 * self._default_error, _LOOSEST):
            return Checked(is_less_accurate=error > 2 * self._default_error)
        also = "; so is the default" if self._default_error > _LOOSEST else ""
        return Fault(faults.WRONG, f"a result is off by {error:.2g} of its size{also}")

    @functools.cached_property
    def _default_error(self) -> float:
        return self.default.error(self._expected)

    @functools.cached_property
    def _default_estimate(self) -> float:
        return self.default.estimate()

    def _operands(self, is_opaque: bool) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The first random operands whose results are mostly finite, or else the last that ran."""
        found = None
        for arguments in values.random_operands(self._argument_types):
            with contextlib.suppress(OutOfRangeError, IndexError, RuntimeError):
                found = arguments, self._reference(arguments, is_opaque)
                if all(result.isfinite().float().mean() > 0.9 for result in found[1]):
                    break
        if found is None:
            raise Error("no random operands pass the kernel's checks")
        return found

    def _reference(self, arguments: list[torch.Tensor], is_opaque: bool) -> list[torch.Tensor]:
        # Torch cannot evaluate an opaque kernel, so there the default schedule is the reference.
        if is_opaque:
            return _Rig(self, self.workload.default, arguments).run()
        return [result.contiguous() for result in evaluate(self.workload.source.graph(), arguments)]


def _needs_another_round(ratios: Sequence[float], elapsed: float) -> bool:
    if len(ratios) < _ROUNDS:
        return len(ratios) < 2 or min(ratios) < _HOPELESS
    # The margin that excuses a slow candidate narrows with each round.
    is_close = statistics.median(ratios) < 1 + _DOUBT / len(ratios)
    return is_close and len(ratios) < _CLOSE_ROUNDS and elapsed < _CLOSE_SECONDS


class _Rig:
    """One build of the kernel with its buffers."""

    def __init__(self, bench: Bench, built: BuiltKernel, arguments: list[torch.Tensor]) -> None:
        self._bench, self._target, self._built = bench, bench.target, built
        packed = [
            evaluate(each.source.graph(), [arguments[i] for i in each.operands])[0]
            for each in built.prepared
        ]
        device = self._target.device
        self._inputs = [value.contiguous().to(device) for value in (*arguments, *packed)]
        workspace = (value_of(nbytes, bench.sizes) for nbytes in built.code.workspace_bytes)
        sizes = [*(result.nbytes for result in bench.result_types), *workspace]
        self._fenced = [allocate(nbytes + 2 * ALIGNMENT).to(device) for nbytes in sizes]
        self._outputs = [buffer[ALIGNMENT:-ALIGNMENT] for buffer in self._fenced]

    def run(self) -> list[torch.Tensor]:
        for buffer in self._fenced:
            buffer.fill_(values.POISON)
        self._target.executor(self._plan([{}])).run(self._inputs, self._outputs)
        results = zip(self._outputs, self._bench.result_types, strict=False)
        return [output.view(DTYPES[result.dtype]) for output, result in results]

    def error(self, expected: Sequence[torch.Tensor]) -> float:
        return values.worst_error(self.run(), expected)

    def wrote_outside(self) -> bool:
        fences = [part for b in self._fenced for part in (b[:ALIGNMENT], b[-ALIGNMENT:])]
        return any(bool((fence != values.POISON).any()) for fence in fences)

    def estimate(self) -> float:
        return self._target.estimate(self._plan([{}]), self._inputs, self._outputs)[0]

    def time(self) -> float:
        """Empty the caches as the rest of the model would, and call it on copies of its weights.

        The first call is not timed: it brings back the code and the activations.
        """
        executor, inputs = self._rotation
        _filler(self._target.device, self._bench.workload.bytes_between_calls).sum()
        return statistics.median(executor.time_steps(inputs, self._outputs)[1:]) or 1e-9

    @functools.cached_property
    def _rotation(self) -> tuple[Executor, list[torch.Tensor]]:
        workload, inputs = self._bench.workload, list(self._inputs)
        packed = range(len(self._bench.arguments), len(inputs))
        cold = [i for i in (*workload.cold_arguments, *packed) if i not in self._built.unread]
        cold_bytes = sum(inputs[position].nbytes for position in cold)
        steps = min(math.ceil(_PASS_SECONDS / workload.seconds), _MOST_STEPS)
        # Weights that overflow the caches need no flushing between calls.
        if cold_bytes >= _NEARLY_ALL * workload.bytes_between_calls:
            cold = []
        elif cold:
            steps = max(1, min(steps, _MOST_COPIED_BYTES // cold_bytes))
        moves: list[dict[int, int]] = [{}]
        for _ in range(steps):
            moves.append({position: len(inputs) + n for n, position in enumerate(cold)})
            inputs += [_copy(inputs[position]) for position in cold]
        return self._target.executor(self._plan(moves)), inputs

    def _plan(self, moves: Sequence[dict[int, int]]) -> Plan:
        """A plan that calls the kernel once for each of `moves`, which maps inputs to copies."""
        writes = tuple(Slot("output", i, len(output)) for i, output in enumerate(self._outputs))
        steps = []
        for moved in moves:
            reads = (Slot("input", moved.get(i, i), t.nbytes) for i, t in enumerate(self._inputs))
            steps.append(Step("candidate", tuple(reads), writes, sizes=self._bench.sizes))
        kernels = {"candidate": self._built.code}
        return Plan(self._target.name, self._target.features, kernels, tuple(steps), (), 0)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in the kind of memory, aligned and in huge pages, that holds a model's weights."""
    memory = allocate(tensor.nbytes).to(tensor.device)
    return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


@functools.lru_cache(maxsize=1)
def _filler(device: str, nbytes: int) -> torch.Tensor:
    return allocate(nbytes // 4 * 4).view(torch.float32).to(device).fill_(1.0)
