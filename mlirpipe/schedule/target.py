"""What the compiler and the tuner need to know of a machine."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch_mlir import ir

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.passes.choose_layouts import ChooseLayouts
from mlirpipe.passes.flops import CountFlops
from mlirpipe.passes.fold_batch_norm import FoldBatchNorm
from mlirpipe.passes.fold_constants import FoldConstants
from mlirpipe.passes.fuse import Fuse
from mlirpipe.passes.merge_kernels import MergeKernels
from mlirpipe.passes.outline_kernels import OutlineKernels
from mlirpipe.passes.quantize import USUAL, Products, Quantize
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.runtime.program.plan import Executor, KernelCode, Plan


@dataclass(frozen=True)
class Peaks:
    """The most that a whole machine does in a second."""

    flops_per_second: float
    """In f32."""
    half_flops_per_second: float
    """In products of f16 or bf16 matrices."""
    bytes_per_second: float
    """From main memory."""
    cache_bytes_per_second: float
    cache_bytes: int
    """The size of the last cache before main memory."""
    measured: bool
    """False if these come from a data sheet."""
    int8_speedup: float = 1.0
    """How many products of bytes it does in the time of one in f32."""
    bf16_speedup: float = 1.0
    """How many products of bf16 a CPU does in the time of one in f32."""

    def for_products_in(self, code: KernelCode) -> float:
        """The flops a second of the unit that a kernel does its matrix products on."""
        if code.phases:
            is_bf16 = any("bf16" in feature for feature in code.features)
            speedup = self.bf16_speedup if is_bf16 else self.int8_speedup if code.features else 1
            return self.flops_per_second * speedup
        library = code.library.dtype if code.library else None
        if b".tf32" in code.code or library == "tf32":
            return self.half_flops_per_second / 2
        if b"mma.sync" in code.code or b"wgmma" in code.code or library in ("f16", "bf16"):
            return self.half_flops_per_second
        return self.flops_per_second


class Target(Hashable, Protocol):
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

    @property
    def device(self) -> str:
        """The torch device of the tensors that its executors take."""

    @property
    def is_estimated(self) -> bool:
        """Whether the hardware is absent, so that times can only be estimated."""

    @property
    def data_sheet(self) -> Peaks | None:
        """None if the peaks have to be measured."""

    def pipeline(self) -> Pipeline:
        """`kernel_forming_passes()`, then a schedule, then the lowering."""

    def generate(self, lowered: ir.Module) -> Callable[[], KernelCode]:
        """Translate the one kernel of a module that has been through the pipeline.

        The function that it returns makes the code. That needs no MLIR, so any thread may call it.
        """

    def emit(self, lowered: ir.Module, kind: str) -> str:
        """That module as `llvm` or `asm`, and on a GPU also as `gpu` or `ptx`."""

    def executor(self, plan: Plan) -> Executor: ...

    def estimate(self, plan: Plan, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[float]:
        """The seconds of each step, as quickly as can be had. It need not fill `outputs`."""


def target_of(module: ir.Module | ir.Operation | ir.OpView) -> str | None:
    attribute = module.operation.attributes.get(attrs.TARGET)
    return attribute.value if isinstance(attribute, ir.StringAttr) else None


def set_target(module: ir.Module | ir.Operation | ir.OpView, name: str) -> None:
    if (earlier := target_of(module)) not in (None, name):
        raise CompileError(f"the module is marked for the target '{earlier}', not '{name}'")
    module.operation.attributes[attrs.TARGET] = ir.StringAttr.get(name, module.context)


def kernel_forming_passes(
    several_results: bool = False,
    products: Products = USUAL,
    attention_gradients: bool = False,
    stored_scores: int = OutlineKernels.stored_scores,
    for_gpu: bool = False,
) -> Pipeline:
    """The start of every target's pipeline: from linalg on tensors to calls of distinct kernels."""
    return Pipeline(
        Quantize(products=products),
        Fuse(),
        FoldBatchNorm(),
        FoldConstants(),
        ChooseLayouts(copies_results=not for_gpu),
        OutlineKernels(several_results, attention_gradients, stored_scores, long_rows=for_gpu),
        MergeKernels(),
        CountFlops(),
    )
