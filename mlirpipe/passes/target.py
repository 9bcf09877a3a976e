"""What the compiler and the tuner need to know of a machine."""

from typing import Protocol

from torch_mlir import ir

from mlirpipe.passes.choose_layouts import ChooseLayouts
from mlirpipe.passes.fold_batch_norm import FoldBatchNorm
from mlirpipe.passes.fuse import Fuse
from mlirpipe.passes.outline import FoldConstants, MergeKernels, OutlineKernels
from mlirpipe.passes.pipeline import Pipeline
from mlirpipe.runtime.plan import Executor, KernelCode, Plan


class Target(Protocol):
    """Implementations are frozen dataclasses, so that they can be sent to other processes."""

    @property
    def name(self) -> str:
        """`cpu`, or a GPU architecture."""

    @property
    def features(self) -> tuple[str, ...]:
        """The CPU features that its code may use."""

    @property
    def identity(self) -> str:
        """Everything besides the pipeline that generated code depends on."""

    @property
    def hardware(self) -> str:
        """The model of the CPU or GPU, which timings depend on."""

    def pipeline(self) -> Pipeline:
        """`kernel_forming_passes()`, then a schedule, then the lowering."""

    def generate(self, lowered: ir.Module) -> KernelCode:
        """The code of the one kernel in a module that has been through the pipeline."""

    def emit(self, lowered: ir.Module, kind: str) -> str:
        """That module as `llvm` or `asm`, and on a GPU also as `gpu` or `ptx`."""

    def executor(self, plan: Plan) -> Executor: ...


def kernel_forming_passes() -> Pipeline:
    """The start of every target's pipeline: from linalg on tensors to calls of distinct kernels."""
    return Pipeline(
        Fuse(),
        FoldBatchNorm(),
        FoldConstants(),
        ChooseLayouts(),
        OutlineKernels(),
        MergeKernels(),
        "mlirpipe-count-flops",
    )
