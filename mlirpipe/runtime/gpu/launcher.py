"""The CUDA launcher: runs a plan on a GPU, or on the emulator behind the same calls."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.autograd import profiler

from mlirpipe.errors import InputError
from mlirpipe.runtime.gpu import limits
from mlirpipe.runtime.gpu.driver import DeviceError, Driver, Function
from mlirpipe.runtime.gpu.limits import POINTER_ALIGNMENT
from mlirpipe.runtime.gpu.replay import LoadedPlan, Replay
from mlirpipe.runtime.program.plan import KernelCode, Plan
from mlirpipe.runtime.torch.adapter import as_tensor

Tensors = Sequence[torch.Tensor]

_KEPT_REPLAYS = 64
"""For each plan. Each holds a CUDA graph for one stream and one set of sizes."""


@dataclass
class _Weight:
    on_host: torch.Tensor
    """Kept so that its address, by which the copy is found, is given to no other tensor."""
    on_device: torch.Tensor


class _Arena:
    """All the plans on a stream share one, since the stream runs them in turn."""

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.RLock()
        self._memory = torch.empty(0, dtype=torch.uint8, device=device)

    def at_least(self, nbytes: int) -> torch.Tensor:
        if self._memory.nbytes < nbytes:
            self._memory = self._memory.new_empty(0)  # So that the two never exist together.
            with torch.inference_mode(False):
                self._memory = self._memory.new_empty(nbytes)
        return self._memory


_weights: WeakValueDictionary[tuple[Any, ...], _Weight] = WeakValueDictionary()
_arenas: WeakValueDictionary[tuple[Driver, int], _Arena] = WeakValueDictionary()
_captured: set["CudaExecutor"] = set()
"""Never dropped: nothing says when the last graph that reads their weights has gone."""
os.register_at_fork(after_in_child=_arenas.clear)


class CudaExecutor:
    """Runs a plan with torch's tensors, allocator and current stream.

    Without `waits`, a failed check is an assertion on the device, and no call waits for the GPU.
    """

    def __init__(self, plan: Plan, driver: Driver, waits: bool = True) -> None:
        self.plan, self.driver, self._waits = plan, driver, waits
        limits.check_architecture(plan.target, driver)
        for step in plan.steps:
            limits.check_arena_slots(step, plan.arena_bytes)
        with driver.current():
            functions = {name: self._load(name, code) for name, code in plan.kernels.items()}
            self._weights = list(map(self._upload, map(as_tensor, plan.weights)))
        self._loaded = LoadedPlan(plan, driver, functions, [w.on_device for w in self._weights])
        self._has_checks = any(code.checks for code in plan.kernels.values())
        changed = (step.reads[0] for step in plan.steps if step.reads and not step.writes)
        self._updated = {slot.position for slot in changed if slot.space == "input"}
        self._gates = _gates(plan)
        self._replays: OrderedDict[Hashable, Replay] = OrderedDict()
        self._streams: set[int] = set()

    def run(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()) -> None:
        checked = self._checked(inputs, outputs)
        self._run(checked, outputs, sizes)
        for position in self._updated:
            if checked[position] is not inputs[position]:
                inputs[position].copy_(checked[position])

    def _run(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int]) -> None:
        driver = self.driver
        with driver.current():
            if driver.is_capturing():
                _captured.add(self)
                replay = self._replay_of_its_own(inputs, outputs, sizes)
                replay.launch_each()
                return self._report_failed_check(replay, waits=False)
            stream = driver.stream()
            arena = _arenas.get((driver, stream))
            arena = arena or _arenas.setdefault((driver, stream), _Arena(driver.device))
            with arena.lock:
                replay = self._replay(arena, stream, tuple(sizes))
                replay.point_at(inputs, outputs, arena.at_least(replay.arena_bytes))
                try:
                    self._launch(replay, stream)
                finally:
                    replay.release()
                self._report_failed_check(replay, self._waits)

    def _launch(self, replay: Replay, stream: int) -> None:
        gates = self._gates if self._waits else []
        # Only a launch from Python can be given a span with its kernel's scope.
        by_steps = profiler._is_profiler_enabled or len(gates) > 1
        for number in range(len(self.plan.steps) if by_steps else sum(gates) + len(gates)):
            replay.launch_step(number, stream)
            if number in gates:
                self._report_failed_check(replay, waits=True)
        if not by_steps:  # The steps up to the first gate change nothing, so they can be repeated.
            replay.launch(stream)

    def time_steps(
        self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()
    ) -> list[float]:
        with self.driver.current():
            replay = self._replay_of_its_own(self._checked(inputs, outputs), outputs, sizes)
            steps = range(len(self.plan.steps))
            seconds = self.driver.time([partial(replay.launch_step, step) for step in steps])
            self._report_failed_check(replay, waits=True)
        return seconds

    def _replay(self, arena: _Arena, stream: int, sizes: tuple[int, ...]) -> Replay:
        if stream not in self._streams:
            self.driver.keep_for_stream(self._loaded.weights)
            self._streams.add(stream)
        replay = self._replays.pop((arena, sizes), None) or Replay(self._loaded, sizes)
        self._replays[arena, sizes] = replay
        if len(self._replays) > _KEPT_REPLAYS:
            self._replays.popitem(last=False)
        return replay

    def _replay_of_its_own(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int]) -> Replay:
        """Under capture, torch's allocator gives it memory that stays with the graph."""
        replay = Replay(self._loaded, sizes)
        arena = torch.empty(replay.arena_bytes, dtype=torch.uint8, device=self.driver.device)
        replay.point_at(inputs, outputs, arena)
        return replay

    def _report_failed_check(self, replay: Replay, waits: bool) -> None:
        if not self._has_checks:
            return
        if not waits:  # As torch's own indexing kernels fail.
            passed = replay.status.any().logical_not()
            torch._assert_async(passed, "mlirpipe: an index is out of range")
        elif any(words := replay.status.tolist()):
            replay.status.zero_()
            self.plan.raise_failed_check(words)

    def _load(self, name: str, code: KernelCode) -> list[Function]:
        if not code.launches:
            return []
        limits.check_ptx_version(code.code, self.driver)
        try:
            functions = self.driver.load(code.code, [launch.entry for launch in code.launches])
            for launch, function in zip(code.launches, functions, strict=True):
                limits.check_launch(launch, function, self.driver)
                if launch.dynamic_shared_bytes:
                    # The most, since another plan may launch the same code with more.
                    most = self.driver.limits.shared_bytes - function.static_shared_bytes
                    self.driver.allow_dynamic_shared(function, most)
        except DeviceError as error:
            raise type(error)(f"kernel {name}: {error}") from None
        return functions

    def _upload(self, weight: torch.Tensor) -> _Weight:
        key = self.driver, weight.data_ptr(), weight.dtype, weight.shape, weight.stride()
        if (known := _weights.get(key)) is not None:
            return known
        uploaded = _Weight(weight, _aligned(self.driver.upload(weight.contiguous())))
        return _weights.setdefault(key, uploaded)

    def _checked(self, inputs: Tensors, outputs: Tensors) -> Tensors:
        for tensor in (*inputs, *outputs):
            if tensor.device != self.driver.device:
                raise InputError(f"expected tensors on {self.driver.device}, not {tensor.device}")
        for position, output in enumerate(outputs):
            if any(output is inputs[updated] for updated in self._updated):
                continue
            if output.data_ptr() % POINTER_ALIGNMENT:
                raise InputError(f"outputs must be aligned to {POINTER_ALIGNMENT} bytes")
            if any(_overlap(output, other) for other in (*inputs, *outputs[:position])):
                raise InputError(f"output {position} shares memory with another argument")
        return list(map(_aligned, inputs))


def _gates(plan: Plan) -> list[int]:
    """The last step with checks before each update, which must not run if one has failed."""
    gates, last = dict[int, None](), None
    for number, step in enumerate(plan.steps):
        if last is not None and not step.writes:
            gates[last] = None
        last = number if plan.kernels[step.kernel].checks else last
    return list(gates)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A slice such as `x[1:]` is contiguous, but may start anywhere."""
    return tensor.clone() if tensor.data_ptr() % POINTER_ALIGNMENT else tensor


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    start = max(first.data_ptr(), second.data_ptr())
    return start < min(first.data_ptr() + first.nbytes, second.data_ptr() + second.nbytes)
