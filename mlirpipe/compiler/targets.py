"""Finds a target by name. Importing this registers every pass and transform op of mlirpipe."""

import re

from torch_mlir import ir

from mlirpipe.cpu.target import CpuTarget
from mlirpipe.errors import CompileError, InputError
from mlirpipe.gpu.target import gpu_target
from mlirpipe.index_ir import functions
from mlirpipe.mlir.context import walk
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.schedule import apply_schedule as _registers_its_pass  # noqa: F401
from mlirpipe.schedule.target import Target


def resolve(name: str, emulate: bool = False) -> Target:
    if name == "cpu":
        if emulate:
            raise InputError("emulate=True needs a GPU target, such as 'sm_80'")
        return CpuTarget()
    if isinstance(name, str) and re.fullmatch(r"cuda|sm_\d+a?", name):
        return gpu_target(name, emulate)
    raise InputError(f"unknown target {name!r}: use 'cpu', 'cuda' or an architecture like 'sm_80'")


Pipeline._default_for = lambda name: resolve(name).pipeline()


def emit(module: ir.Module, kind: str) -> str:
    """Finish lowering a module from whatever stage it is at, and print it as `kind`."""
    on_gpu = kind == "ptx" or bool(walk(module, "gpu.module", "gpu.launch"))
    target = resolve("sm_80" if on_gpu else "cpu")
    _remaining_stages(module, target.pipeline()).run(module)
    if on_gpu and not walk(module, "gpu.module"):
        raise CompileError("the module has no GPU kernel, and no linalg on tensors to make one of")
    with module.context, module.operation.location:
        return target.emit(module, kind)


def _remaining_stages(module: ir.Module, pipeline: Pipeline) -> Pipeline:
    ops = walk(module)[1:]
    if walk(module, "gpu.module") or all(op.name.startswith("llvm.") for op in ops):
        return Pipeline()
    if functions.kernels(module):
        entries = [op for entry in functions.entry_points(module) for op in walk(entry)]
        if not any(op.name.startswith("linalg.") for op in entries):
            return pipeline[-2:]  # The schedule passes over kernels that have had one.
    values = (value for op in ops for value in (*op.operands, *op.results))
    is_scheduled = any(isinstance(value.type, ir.MemRefType | ir.VectorType) for value in values)
    return pipeline[-1:] if is_scheduled and not functions.kernels(module) else pipeline
