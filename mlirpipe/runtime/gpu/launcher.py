"""The CUDA launcher: runs a plan on a GPU, or on the emulator behind the same calls."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations

import torch

from mlirpipe.errors import InputError
from mlirpipe.runtime.gpu.driver import Buffer, DeviceError, Driver, Function
from mlirpipe.runtime.plan import KernelCode, Launch, LibraryCall, Plan, Slot, Step
from mlirpipe.runtime.stepping import profiler_span

POINTER_ALIGNMENT = 16
"""Kernels are compiled on the promise that every buffer is aligned to this many bytes."""

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
_STATUS_BYTES = 4
_LIBRARY_DTYPES = {
    "f16": torch.half,
    "bf16": torch.bfloat16,
    "f32": torch.float,
    "f64": torch.double,
}


class CudaExecutor:
    """Runs a plan with torch's tensors, allocator and current stream.

    Loading happens here and not at the first call, so a call can be captured in a CUDA graph.
    """

    def __init__(self, plan: Plan, driver: Driver) -> None:
        self.plan, self.driver = plan, driver
        _check_architecture(plan.target, driver)
        for step in plan.steps:
            _check_arena_slots(step, plan.arena_bytes)
        with driver.current():
            self._functions = {name: self._load(name, code) for name, code in plan.kernels.items()}
            self._weights = [_aligned(w.to(driver.device).contiguous()) for w in plan.weights]
        self._has_checks = any(code.checks for code in plan.kernels.values())

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> None:
        self._run(inputs, outputs, _untimed)

    def time_steps(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> list[float]:
        return self._run(inputs, outputs, self.driver.time)

    def _run(
        self,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        perform: Callable[[Sequence[Callable[[], None]]], list[float]],
    ) -> list[float]:
        self._check_tensors(inputs, outputs)
        device, steps = self.driver.device, self.plan.steps
        with self.driver.current():
            # Fresh for each call: torch's allocator then keeps threads, streams and graphs apart.
            arena = torch.empty(self.plan.arena_bytes, dtype=torch.uint8, device=device)
            new_status = torch.zeros if self._has_checks else torch.empty
            status = new_status(len(steps), dtype=torch.int32, device=device)
            tensors = {
                "input": [_aligned(tensor) for tensor in inputs],
                "output": outputs,
                "weight": self._weights,
            }
            memory = _Memory(tensors, arena, status)
            seconds = perform([partial(self._step, i, memory) for i in range(len(steps))])
            if self._has_checks:
                self._report_failed_check(status)
        return seconds

    def _step(self, position: int, memory: "_Memory") -> None:
        step = self.plan.steps[position]
        with profiler_span(step):
            self._launch(step, memory, memory.status_word(position))

    def _launch(self, step: Step, memory: "_Memory", status: Buffer) -> None:
        buffers = [memory.buffer(slot, writable=False) for slot in step.reads]
        buffers += [memory.buffer(slot, writable=True) for slot in step.writes]
        buffers.append(status)
        code = self.plan.kernels[step.kernel]
        if code.library:
            _multiply(code.library, [memory.bytes_of(slot) for slot in step.slots])
        try:
            for launch, function in zip(code.launches, self._functions[step.kernel], strict=True):
                if math.prod(launch.grid):
                    self.driver.launch(function, launch, [buffers[i] for i in launch.arguments])
        except DeviceError as error:
            raise type(error)(f"{step}: {error}") from None

    def _report_failed_check(self, status: torch.Tensor) -> None:
        if self.driver.is_capturing():
            # A replayed graph cannot raise, so it fails as torch's own indexing kernels do.
            torch._assert_async(status.eq(0).all(), "mlirpipe: an index is out of range")
            return
        self.plan.raise_failed_check(status.tolist())

    def _load(self, name: str, code: KernelCode) -> list[Function]:
        if not code.launches:
            return []
        _check_ptx_version(code.code, self.driver)
        try:
            functions = self.driver.load(code.code, [launch.entry for launch in code.launches])
            for launch, function in zip(code.launches, functions, strict=True):
                _check_launch(launch, function, self.driver)
                if launch.dynamic_shared_bytes:
                    self.driver.allow_dynamic_shared(function, launch.dynamic_shared_bytes)
        except DeviceError as error:
            raise type(error)(f"kernel {name}: {error}") from None
        return functions

    def _check_tensors(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
    ) -> None:
        for tensor in (*inputs, *outputs):
            if tensor.device != self.driver.device:
                raise InputError(f"expected tensors on {self.driver.device}, not {tensor.device}")
        if any(tensor.data_ptr() % POINTER_ALIGNMENT for tensor in outputs):
            raise InputError(f"outputs must be aligned to {POINTER_ALIGNMENT} bytes")
        for position, output in enumerate(outputs):
            if any(_overlap(output, other) for other in (*inputs, *outputs[:position])):
                raise InputError(f"output {position} shares memory with another argument")


class _Memory:
    """Where the slots of a plan are during one call."""

    def __init__(
        self, tensors: dict[str, Sequence[torch.Tensor]], arena: torch.Tensor, status: torch.Tensor
    ) -> None:
        self._tensors, self._arena, self._status = tensors, arena, status

    def buffer(self, slot: Slot, writable: bool) -> Buffer:
        if slot.space == "arena":
            return Buffer(self._arena.data_ptr() + slot.position, slot.nbytes, writable)
        tensor = self._tensors[slot.space][slot.position]
        if tensor.nbytes < slot.nbytes:
            raise InputError(
                f"{slot.space} {slot.position} has {tensor.nbytes} bytes, not {slot.nbytes}"
            )
        return Buffer(tensor.data_ptr(), slot.nbytes, writable)

    def bytes_of(self, slot: Slot) -> torch.Tensor:
        if slot.space == "arena":
            return self._arena[slot.position : slot.position + slot.nbytes]
        return self._tensors[slot.space][slot.position].detach().view(-1).view(torch.uint8)

    def status_word(self, step: int) -> Buffer:
        return Buffer(self._status.data_ptr() + _STATUS_BYTES * step, _STATUS_BYTES, True)


def _multiply(call: LibraryCall, slots: Sequence[torch.Tensor]) -> None:
    left, right, result = (
        slots[number].view(_LIBRARY_DTYPES[call.dtype]).as_strided(shape, strides)
        for number, shape, strides in call.operands
    )
    torch.bmm(left, right, out=result)


def _untimed(work: Sequence[Callable[[], None]]) -> list[float]:
    for queue in work:
        queue()
    return []


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A slice such as `x[1:]` is contiguous, but may start anywhere."""
    return tensor.clone() if tensor.data_ptr() % POINTER_ALIGNMENT else tensor


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    start = max(first.data_ptr(), second.data_ptr())
    return start < min(first.data_ptr() + first.nbytes, second.data_ptr() + second.nbytes)


def _check_arena_slots(step: Step, arena_bytes: int) -> None:
    in_arena = [slot for slot in step.slots if slot.space == "arena" and slot.nbytes]
    for slot in in_arena:
        if slot.position % POINTER_ALIGNMENT or slot.position + slot.nbytes > arena_bytes:
            raise InputError(f"{step} has a buffer misaligned or outside the arena")
    for first, second in combinations(in_arena, 2):
        end = min(first.position + first.nbytes, second.position + second.nbytes)
        if second in step.writes and max(first.position, second.position) < end:
            raise InputError(f"{step} writes a buffer that overlaps another of its own")


def _check_architecture(target: str, driver: Driver) -> None:
    match = re.fullmatch(r"sm_(\d+)", target)
    if not match:
        raise InputError(f"this program was compiled for {target!r}, which is not a GPU")
    if int(match[1]) > driver.limits.capability:
        raise InputError(
            f"this program was compiled for {target}, but the GPU is the older "
            f"sm_{driver.limits.capability}: compile it again for that architecture"
        )


def _check_ptx_version(ptx: bytes, driver: Driver) -> None:
    match = re.search(rb"^\.version (\d+)\.(\d+)", ptx, re.MULTILINE)
    if not match:
        raise InputError("a kernel's code is not PTX")
    major, minor = int(match[1]), int(match[2])
    # PTX 7.x came with CUDA 11.x, and so on, except that CUDA 12.7 was skipped.
    needed = (major + 4, minor + 1 if major == 8 and minor >= 7 else minor)
    if needed > driver.limits.cuda_version:
        raise InputError(
            f"this program is PTX {major}.{minor}, which needs a driver for CUDA "
            f"{needed[0]}.{needed[1]}; this one is for "
            f"{'.'.join(map(str, driver.limits.cuda_version))}"
        )


def _check_launch(launch: Launch, function: Function, driver: Driver) -> None:
    if any(size > most for size, most in zip(launch.grid, MAX_GRID, strict=True)):
        raise DeviceError(f"its grid {launch.grid} exceeds the limit of {MAX_GRID}")
    too_long = any(size > most for size, most in zip(launch.block, MAX_BLOCK, strict=True))
    if too_long or not 0 < math.prod(launch.block) <= function.max_threads:
        raise DeviceError(
            f"its block {launch.block} must have 1 to {function.max_threads} threads, "
            f"within {MAX_BLOCK}"
        )
    shared = function.static_shared_bytes + launch.dynamic_shared_bytes
    if shared > driver.limits.shared_bytes:
        raise DeviceError(
            f"it needs {shared} bytes of shared memory, and this GPU gives a block "
            f"{driver.limits.shared_bytes}: compile it for sm_{driver.limits.capability}"
        )
