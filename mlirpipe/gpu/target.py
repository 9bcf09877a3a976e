"""A GPU as a `Target`."""

import re
import sys
from dataclasses import dataclass, field
from importlib import import_module

from torch_mlir import ir

from mlirpipe.errors import CompileError, InputError
from mlirpipe.gpu import codegen, lowering
from mlirpipe.gpu.schedules import gpu_schedule
from mlirpipe.gpu.specs import nearest_known, spec_of
from mlirpipe.passes import bufferize
from mlirpipe.passes.context import body, walk
from mlirpipe.passes.graph import functions
from mlirpipe.passes.pipeline import Pipeline
from mlirpipe.passes.registry import register_pass
from mlirpipe.passes.target import kernel_forming_passes
from mlirpipe.runtime.plan import Executor, KernelCode, Launch, Plan

_VIEWS = ("memref.reinterpret_cast", "builtin.unrealized_conversion_cast")


@dataclass(frozen=True)
class GpuTarget:
    name: str
    emulate: bool = False
    tf32_matmul: bool = False
    tf32_conv: bool = False
    features = ()

    @property
    def identity(self) -> str:
        return self.name

    @property
    def hardware(self) -> str:
        torch = import_module("torch")
        if self.emulate or not torch.cuda.is_available():
            return f"estimated for {spec_of(self.name).name}"
        return torch.cuda.get_device_name()

    def pipeline(self) -> Pipeline:
        schedule = gpu_schedule.__pass__.cls(
            arch=self.name, tf32_matmul=self.tf32_matmul, tf32_conv=self.tf32_conv
        )
        return Pipeline(kernel_forming_passes(), schedule, lowering.LowerForGpu(self.name))

    def generate(self, lowered: ir.Module) -> KernelCode:
        (kernel,) = functions.kernels(lowered)
        workspace = bufferize.pass_in_workspace(kernel)
        checks: list[str] = []
        launches = tuple(_launch(op, kernel, checks) for op in walk(kernel, "gpu.launch_func"))
        return KernelCode(
            self.emit(lowered, "ptx").encode(),
            checks=tuple(checks),
            workspace_bytes=tuple(map(bufferize.nbytes, workspace)),
            launches=launches,
        )

    def emit(self, lowered: ir.Module, kind: str) -> str:
        if kind == "gpu":
            return lowered.operation.get_asm(enable_debug_info=True)
        if kind not in ("llvm", "asm", "ptx"):
            raise InputError(f"a GPU target has no stage '{kind}'")
        for function in walk(lowered, "gpu.func"):
            lowering.report_checks_in_status(function, [])
        lowering.lower_to_nvvm(lowered.operation)
        parts = []
        for module in walk(lowered, "gpu.module"):
            text = codegen.to_llvm_ir(module)
            parts.append(text if kind == "llvm" else codegen.to_ptx(text, self._arch_of(module)))
        return "\n".join(parts)

    def executor(self, plan: Plan) -> Executor:
        # Executors need torch, which `mlirpipe-opt` starts without.
        return import_module("mlirpipe.gpu.executors").executor_for(plan, self.emulate)

    def _arch_of(self, module: ir.Operation) -> str:
        """A module that was printed and read back says what it was lowered for."""
        named = re.search(r'chip = "(\w+)"', str(module.attributes.get("targets", "")))
        return spec_of(named[1]).arch if named else self.name


def _launch(op: ir.Operation, kernel: ir.Operation, checks: list[str]) -> Launch:
    """Also gives the launched function the status word, if it has anything to report."""
    launch = op.opview
    home, entry = launch.kernel.value
    symbols = ir.SymbolTable(ir.SymbolTable(kernel.parent)[home].operation)
    arguments = [_argument_number(value) for value in launch.kernelOperands]
    if walk(symbols[entry], "cf.assert"):
        lowering.report_checks_in_status(symbols[entry].operation, checks)
        arguments.append(len(body(kernel).arguments))
    grid = _number(launch.gridSizeX), _number(launch.gridSizeY), _number(launch.gridSizeZ)
    block = _number(launch.blockSizeX), _number(launch.blockSizeY), _number(launch.blockSizeZ)
    shared = launch.dynamicSharedMemorySize
    return Launch(entry, grid, block, 0 if shared is None else _number(shared), tuple(arguments))


def _number(value: ir.Value) -> int:
    if getattr(value.owner, "name", "") != "arith.constant":
        raise CompileError("the sizes of a gpu.launch must be constants")
    return value.owner.attributes["value"].value


def _argument_number(value: ir.Value) -> int:
    while not isinstance(value.owner, ir.Block):
        if value.owner.name not in _VIEWS:
            raise CompileError(
                f"a gpu.launch may use buffers, but not a result of {value.owner.name}"
            )
        value = value.owner.operands[0]
    return ir.BlockArgument(value).arg_number


def gpu_target(name: str, emulate: bool = False) -> GpuTarget:
    """`name` is an architecture, or `cuda` for the GPU in this machine."""
    if name == "cuda":
        attached = import_module("mlirpipe.runtime.cuda_driver").attached_architecture()
        name = nearest_known(attached)
    return GpuTarget(spec_of(name).arch, emulate, *_tf32_settings())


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

    arch: str = field(default="sm_80", metadata={"help": "the GPU architecture"})
    tf32: bool = field(default=False, metadata={"help": "round f32 operands for tensor cores"})

    def __post_init__(self) -> None:
        spec_of(self.arch)

    def pipeline(self) -> Pipeline:
        return GpuTarget(self.arch, tf32_matmul=self.tf32, tf32_conv=self.tf32).pipeline()
