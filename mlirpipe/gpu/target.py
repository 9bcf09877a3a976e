"""A GPU as a `Target`."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch_mlir import ir

from mlirpipe.errors import InputError
from mlirpipe.gpu import cublas
from mlirpipe.gpu.architecture import ARCH_HELP, check_architecture
from mlirpipe.gpu.launches import PERSISTENT
from mlirpipe.gpu.lowering import codegen, nvvm
from mlirpipe.gpu.lowering import passes as lowering
from mlirpipe.gpu.schedules import CUBLAS_HELP, Cublas, GpuSchedule
from mlirpipe.gpu.tensor_maps import described_by, is_tensor_map
from mlirpipe.index_ir import functions
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.shapes import as_sizes
from mlirpipe.index_ir.symbols import data_arguments
from mlirpipe.mlir.context import walk
from mlirpipe.mlir.line_tables import Lines, site_lines
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.passes.buffers import bufferize
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.runtime.gpu.specs import CACHE_BYTES_PER_CLOCK, nearest_known, spec_of
from mlirpipe.runtime.program.plan import (
    Executor,
    KernelCode,
    Launch,
    LibraryCall,
    Plan,
    Scalar,
    TensorMap,
)
from mlirpipe.schedule.target import Peaks, kernel_forming_passes
from mlirpipe.sizes import Size

_VIEWS = ("memref.reinterpret_cast", "memref.cast", "builtin.unrealized_conversion_cast")


@dataclass(frozen=True)
class GpuTarget:
    name: str
    emulate: bool = False
    tf32_matmul: bool = False
    tf32_conv: bool = False
    cublas: Cublas = "recorded"
    gpu: int | None = None
    """Which of this machine's GPUs; by default the current one."""
    waits: bool = True
    """Whether a call waits to raise a failed check. If not, that is an assertion on the device."""
    features = ()

    @property
    def identity(self) -> str:
        return self.name

    @property
    def is_estimated(self) -> bool:
        """Whether nothing here can run its code but the emulator."""
        torch = sys.modules.get("torch")
        if self.emulate or torch is None or not torch.cuda.is_available():
            return True
        major, minor = torch.cuda.get_device_capability(self.gpu)
        return not spec_of(self.name).runs_on(10 * major + minor)

    @property
    def device(self) -> str:
        return "cpu" if self.is_estimated else "cuda" if self.gpu is None else f"cuda:{self.gpu}"

    @property
    def hardware(self) -> str:
        if self.is_estimated:
            return f"estimated for {spec_of(self.name).name}"
        return sys.modules["torch"].cuda.get_device_name(self.gpu)

    @property
    def data_sheet(self) -> Peaks:
        spec = spec_of(self.name)
        clocks = spec.multiprocessors * spec.clock_hz
        return Peaks(
            flops_per_second=2 * spec.fma_per_clock * clocks,
            half_flops_per_second=2 * spec.tensor_fma_per_clock * clocks,
            bytes_per_second=spec.memory_bytes_per_second,
            cache_bytes_per_second=CACHE_BYTES_PER_CLOCK * clocks,
            cache_bytes=spec.cache_bytes,
            measured=False,
        )

    def pipeline(self) -> Pipeline:
        schedule = GpuSchedule(self.name, self.tf32_matmul, self.tf32_conv, self.cublas)
        kernels = kernel_forming_passes(
            products="tensor-cores", attention_gradients=True, stored_scores=0, for_gpu=True
        )
        return Pipeline(kernels, schedule, lowering.LowerForGpu(self.name))

    def generate(self, lowered: ir.Module) -> Callable[[], KernelCode]:
        (kernel,) = functions.kernels(lowered)
        workspace = bufferize.pass_in_workspace(kernel)
        checks = [m for module in walk(lowered, "gpu.module") for m in nvvm.check_messages(module)]
        launches = tuple(_launch(op, kernel) for op in walk(kernel, "gpu.launch_func"))
        code = KernelCode(
            self._translated(lowered, "ptx", site_lines(kernel)).encode(),
            checks=tuple(checks),
            workspace_bytes=tuple(buffer.nbytes for buffer in workspace),
            launches=launches,
            library=next(map(_library_call, walk(kernel, "func.call")), None),
        )
        return lambda: code

    def emit(self, lowered: ir.Module, kind: str) -> str:
        if kind == "gpu":
            return lowered.operation.get_asm(enable_debug_info=True)
        if kind not in ("llvm", "asm", "ptx"):
            raise InputError(f"a GPU target has no stage '{kind}'")
        return self._translated(lowered, kind)

    def _translated(self, lowered: ir.Module, kind: str, lines: Lines | None = None) -> str:
        Pipeline(nvvm.LowerToNvvm()).run(lowered, verify_each=False)
        parts = []
        for module in walk(lowered, "gpu.module"):
            text = codegen.to_llvm_ir(module, lines)
            parts.append(text if kind == "llvm" else codegen.to_ptx(text, self._arch_of(module)))
        return "\n".join(parts)

    def executor(self, plan: Plan) -> Executor:
        # Executors need torch, which `mlirpipe-opt` starts without.
        from mlirpipe.runtime.gpu.executors import executor_for

        return executor_for(plan, self.emulate, self.waits)

    def estimate(self, plan: Plan, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[float]:
        """The seconds of each step, from two blocks of each launch. `outputs` stay incomplete."""
        from mlirpipe.runtime.gpu.executors import emulate_steps

        return [step.estimated_seconds for step in emulate_steps(plan, inputs, outputs, 2)]

    def _arch_of(self, module: ir.Operation) -> str:
        """The architecture that `mlirpipe-gpu-lower` attached to a `gpu.module`."""
        named = re.search(r'chip = "(\w+)"', str(module.attributes.get("targets", "")))
        return spec_of(named[1]).arch if named else self.name


def _launch(op: ir.Operation, kernel: ir.Operation) -> Launch:
    launch = op.opview
    home, entry = launch.kernel.value
    symbols = ir.SymbolTable(ir.SymbolTable(kernel.parent)[home].operation)
    sizes = bufferize.size_reader(kernel)
    arguments = [_argument(value, sizes) for value in launch.kernelOperands]
    if walk(symbols[entry], "cf.assert"):
        arguments.append(len(data_arguments(kernel)))  # The status word follows the buffers.
    x, y, z = (_size(n, sizes) for n in (launch.gridSizeX, launch.gridSizeY, launch.gridSizeZ))
    block = _size(launch.blockSizeX), _size(launch.blockSizeY), _size(launch.blockSizeZ)
    shared = launch.dynamicSharedMemorySize
    nbytes, is_persistent = 0 if shared is None else _size(shared), PERSISTENT in op.attributes
    return Launch(entry, (x, y, z), block, nbytes, tuple(arguments), is_persistent or None)


def _argument(value: ir.Value, sizes: Reader) -> int | Scalar | TensorMap:
    if isinstance(value.type, ir.IndexType):
        return Scalar(_size(value, sizes))
    number = _argument_number(value)
    return described_by(value, number) if is_tensor_map(value) else number


def _library_call(call: ir.Operation) -> LibraryCall:
    callee = ir.SymbolTable(call.parent.parent)[call.attributes["callee"].value]
    operands = tuple(
        (_argument_number(value), *cublas.layout_of(marks))
        for value, marks in zip(call.operands, callee.attributes["arg_attrs"], strict=True)
    )
    is_rounded = cublas.TF32 in callee.attributes
    return LibraryCall("tf32" if is_rounded else str(call.operands[0].type.element_type), operands)


def _size(value: ir.Value, sizes: Reader | None = None) -> Size:
    try:
        return as_sizes([(sizes or Reader()).index(value)])[0]
    except UnreadableError:
        message = "the sizes of a gpu.launch must be constants, or for its grid run-time sizes"
        raise LocatedError(message, origin_of(next(iter(value.uses)).owner)) from None


def _argument_number(value: ir.Value) -> int:
    while not isinstance(value.owner, ir.Block):
        if value.owner.name not in _VIEWS:
            message = f"a gpu.launch may use buffers, but not a result of {value.owner.name}"
            raise LocatedError(message, origin_of(value.owner))
        value = value.owner.operands[0]
    return ir.BlockArgument(value).arg_number


def gpu_target(
    name: str, emulate: bool = False, gpu: int | None = None, waits: bool = True
) -> GpuTarget:
    """`name` is an architecture, or `cuda` for that of the GPU in this machine."""
    if name == "cuda":
        from mlirpipe.runtime.gpu.driver import attached_architecture

        name = nearest_known(attached_architecture(gpu))
    target = GpuTarget(spec_of(name).arch, emulate, *_tf32_settings(), gpu=gpu, waits=waits)
    # Only a real GPU can say whether cuBLAS is faster.
    return target if target.is_estimated else replace(target, cublas="large")


def _tf32_settings() -> tuple[bool, bool]:
    """Whether torch allows tf32 in matmuls, and in convolutions.

    cuDNN's setting is on unless someone turns it off, so convolutions also need the other.
    """
    if "torch" not in sys.modules:
        return False, False
    backends = sys.modules["torch"].backends
    matmul = backends.cuda.matmul.fp32_precision == "tf32"
    return matmul, matmul and backends.cudnn.conv.fp32_precision == "tf32"


@register_pass("mlirpipe-to-gpu", anchor="builtin.module")
@dataclass(frozen=True)
class ToGpu:
    """The whole GPU pipeline: from linalg on tensors to `gpu.module` and `gpu.launch_func`."""

    arch: str = field(default="", metadata={"help": ARCH_HELP})
    tf32: bool = field(default=False, metadata={"help": "round f32 operands for tensor cores"})
    cublas: Cublas = field(default="recorded", metadata={"help": CUBLAS_HELP})

    def __post_init__(self) -> None:
        check_architecture(self.arch)

    def pipeline(self) -> Pipeline:
        return GpuTarget(self.arch, False, self.tf32, self.tf32, self.cublas).pipeline()
