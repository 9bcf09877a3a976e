"""Chooses what runs a GPU plan. It imports no MLIR, so saved programs can use it too."""

from collections.abc import Sequence
from typing import NoReturn

import torch

from mlirpipe.errors import InputError
from mlirpipe.gpu.emulator import EmulatedDriver
from mlirpipe.runtime.cuda import CudaExecutor
from mlirpipe.runtime.cuda_driver import CudaDriver
from mlirpipe.runtime.plan import Executor, Plan


def executor_for(plan: Plan, emulate: bool, device: torch.device | None = None) -> Executor:
    if emulate:
        return CudaExecutor(plan, EmulatedDriver(plan.target))
    if not torch.cuda.is_available():
        return _WithoutGpu(plan.target)
    return CudaExecutor(plan, CudaDriver(device))


class _WithoutGpu:
    """A program can be compiled, inspected and saved where it cannot run."""

    def __init__(self, arch: str) -> None:
        self._arch = arch

    def run(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> NoReturn:
        raise InputError(
            f"this was compiled for {self._arch}, and torch finds no CUDA GPU on this machine: "
            'pass emulate=True to run its kernels on the CPU, or use target="cpu"'
        )

    time_steps = run
