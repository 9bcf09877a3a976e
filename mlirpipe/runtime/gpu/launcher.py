"""The CUDA launcher: runs a plan on a GPU, or on the emulator behind the same calls."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch._prims_common import alert_not_deterministic
from torch.autograd import profiler

from mlirpipe.errors import InputError
from mlirpipe.runtime.gpu import limits
from mlirpipe.runtime.gpu.driver import DeviceError, Driver, Function
from mlirpipe.runtime.gpu.limits import POINTER_ALIGNMENT
from mlirpipe.runtime.gpu.loaded import LoadedPlan
from mlirpipe.runtime.gpu.replay import Replay
from mlirpipe.runtime.program.plan import KernelCode, Plan
from mlirpipe.runtime.torch.adapter import as_tensor

Tensors = Sequence[torch.Tensor]

_ARENA_SPARE = 16
"""An arena that grows takes this fraction more, since each move makes every graph stale."""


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
            nbytes += nbytes // _ARENA_SPARE if self._memory.nbytes else 0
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

    takes_any_order = True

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
        self._adds_atomically = any(b"red.global.add.f" in k.code for k in plan.kernels.values())
        changed = (step.reads[0] for step in plan.steps if step.reads and not step.writes)
        self._updated = {slot.position for slot in changed if slot.space == "input"}
        self._replays: dict[_Arena, Replay] = {}

    def run(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()) -> None:
        if self._adds_atomically:
            alert_not_deterministic("A program that was compiled with atomic additions")
        with self.driver.current():
            run = self._capture if self.driver.is_capturing() else self._replay
            used = run(inputs, outputs, tuple(sizes))
        for position in self._updated if used is not inputs else ():
            if used[position] is not inputs[position]:
                inputs[position].copy_(used[position])

    def _replay(self, inputs: Tensors, outputs: Tensors, sizes: tuple[int, ...]) -> Tensors:
        """Returns the inputs that the kernels were given, some of which may be copies."""
        driver, stream = self.driver, self.driver.stream()
        arena = _arenas.get((driver, stream))
        arena = arena or _arenas.setdefault((driver, stream), _Arena(driver.device))
        with arena.lock:
            if (replay := self._replays.get(arena)) is None:
                driver.keep_for_stream(self._loaded.weights)
                gates = _gates(self.plan) if self._waits else set()
                replay = self._replays[arena] = Replay(self._loaded, gates)
            memory = arena.at_least(replay.resize(sizes))
            try:
                if not replay.point_at_usual(inputs, outputs, memory):
                    inputs = self._checked(inputs, outputs)
                    replay.point_at(inputs, outputs, memory)
                # Only a launch from Python can be given a span with its kernel's scope.
                launch = replay.launch_each if profiler._is_profiler_enabled else replay.launch
                launch(stream, self._report_failed_check)
            finally:
                replay.release()
            self._report_failed_check(replay, self._waits)
        return inputs

    def _capture(self, inputs: Tensors, outputs: Tensors, sizes: tuple[int, ...]) -> Tensors:
        _captured.add(self)
        inputs = self._checked(inputs, outputs)
        replay = self._replay_of_its_own(inputs, outputs, sizes)
        replay.launch_each(self.driver.stream(), self._report_failed_check)
        self._report_failed_check(replay, waits=False)
        return inputs

    def time_steps(
        self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()
    ) -> list[float]:
        with self.driver.current():
            replay = self._replay_of_its_own(self._checked(inputs, outputs), outputs, sizes)
            steps = range(len(self.plan.steps))
            seconds = self.driver.time([partial(replay.launch_step, step) for step in steps])
            self._report_failed_check(replay, waits=True)
        return seconds

    def _replay_of_its_own(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int]) -> Replay:
        """Under capture, torch's allocator gives it memory that stays with the graph."""
        replay = Replay(self._loaded)
        arena = torch.empty(
            replay.resize(tuple(sizes)), dtype=torch.uint8, device=self.driver.device
        )
        replay.point_at(inputs, outputs, arena)
        return replay

    def _report_failed_check(self, replay: Replay, waits: bool = True) -> None:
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
        updated = {id(inputs[position]) for position in self._updated}
        if any(x.data_ptr() % POINTER_ALIGNMENT for x in outputs if id(x) not in updated):
            raise InputError(f"outputs must be aligned to {POINTER_ALIGNMENT} bytes")
        return list(map(_aligned, inputs))


def _gates(plan: Plan) -> set[int]:
    """The last step with checks before each update, which must not run if one has failed."""
    gates, last = set(), None
    for number, step in enumerate(plan.steps):
        if last is not None and not step.writes:
            gates.add(last)
        last = number if plan.kernels[step.kernel].checks else last
    return gates


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A slice such as `x[1:]` is contiguous, but may start anywhere."""
    return tensor.clone() if tensor.data_ptr() % POINTER_ALIGNMENT else tensor
