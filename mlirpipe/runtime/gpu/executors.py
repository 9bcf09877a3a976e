"""Runs a GPU plan, on a device or in the emulator. It imports no MLIR, for saved programs' sake."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from mlirpipe.errors import InputError
from mlirpipe.runtime.gpu.assembler import assemble
from mlirpipe.runtime.gpu.cuda import cuda_driver
from mlirpipe.runtime.gpu.driver import require_gpu
from mlirpipe.runtime.gpu.emulator import Counts, EmulatedDriver
from mlirpipe.runtime.gpu.emulator.estimate import estimate_library_seconds
from mlirpipe.runtime.gpu.launcher import CudaExecutor
from mlirpipe.runtime.gpu.switching import by_sizes, switching
from mlirpipe.runtime.program.plan import Executor, Plan, Step
from mlirpipe.runtime.symbols import ptx
from mlirpipe.sizes import value_of

Tensors = Sequence[torch.Tensor]


def executor_for(plan: Plan, emulate: bool, waits: bool = True) -> Executor:
    plan = ptx.named(plan)
    if emulate:
        return switching(plan, lambda each: CudaExecutor(each, EmulatedDriver(each.target), waits))
    return switching(plan, lambda each: _OnTheirDevice(each, waits))


class _OnTheirDevice:
    """Loads the plan at its first call on each GPU, so that call cannot be captured."""

    takes_any_order = True

    def __init__(self, plan: Plan, waits: bool) -> None:
        require_gpu()
        self._plan, self._waits = plan, waits
        self._loaded: dict[torch.device, CudaExecutor] = {}

    def run(self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()) -> None:
        self._executor(outputs[0].device).run(inputs, outputs, sizes)

    def time_steps(
        self, inputs: Tensors, outputs: Tensors, sizes: Sequence[int] = ()
    ) -> list[float]:
        return self._executor(outputs[0].device).time_steps(inputs, outputs, sizes)

    def _executor(self, device: torch.device) -> CudaExecutor:
        if device not in self._loaded:
            driver = cuda_driver(device)
            if driver.is_capturing():
                raise InputError("call the program once before capturing it in a CUDA graph")
            self._loaded[device] = CudaExecutor(self._plan, driver, self._waits)
        return self._loaded[device]


@dataclass(frozen=True)
class StepReport:
    """What the emulator and the assembler say of one step. Nothing here is measured."""

    step: Step
    counts: Counts
    estimated_seconds: float
    registers: int
    """The most that any of its launches gives a thread."""
    spill_bytes: int
    is_serialized: bool = False


def emulate_steps(
    plan: Plan,
    inputs: Tensors,
    outputs: Tensors,
    sampled_blocks: int | None = None,
    sizes: Sequence[int] = (),
) -> list[StepReport]:
    """Run `plan` on CPU tensors. With `sampled_blocks` it is quick, but `outputs` are not valid."""
    plan = by_sizes(plan, lambda chosen: chosen)(sizes)
    driver = EmulatedDriver(plan.target, sampled_blocks)
    emulated = plan
    if sampled_blocks:  # cuBLAS has no blocks to sample, and its estimate needs no product.
        kernels = {name: replace(code, library=None) for name, code in plan.kernels.items()}
        emulated = replace(plan, kernels=kernels)
    seconds = CudaExecutor(emulated, driver).time_steps(inputs, outputs, sizes)
    reports = []
    for step, counts, estimate in zip(plan.steps, driver.step_counts, seconds, strict=True):
        code = plan.kernels[step.kernel]
        used = list(assemble(code.code, plan.target).values()) if code.launches else []
        registers = max((resources.registers for resources in used), default=0)
        spilled = sum(resources.spill_bytes for resources in used)
        if code.library:
            own = [value_of(size, sizes) for size in step.sizes]
            estimate += estimate_library_seconds(driver.spec, code.library, own)
        reports.append(
            StepReport(
                step, counts, estimate, registers, spilled, any(r.is_serialized for r in used)
            )
        )
    return reports
