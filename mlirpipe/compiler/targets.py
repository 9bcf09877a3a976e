"""Finds a target by name. Importing this registers every pass and transform op of mlirpipe."""

import re

from torch_mlir import ir

from mlirpipe.cpu.machines.machine import LEVELS, NATIVE
from mlirpipe.cpu.target import CpuTarget
from mlirpipe.errors import CompileError, InputError
from mlirpipe.gpu.target import gpu_target
from mlirpipe.index_ir import functions
from mlirpipe.mlir.context import walk
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.schedule import apply_schedule as _registers_its_pass  # noqa: F401
from mlirpipe.schedule.target import Target, kernel_forming_passes, target_of


def resolve(name: str, emulate: bool = False, gpu: int | None = None, waits: bool = True) -> Target:
    """`gpu` and `waits` are those of `GpuTarget`."""
    if isinstance(name, str) and name in ("cpu", *LEVELS):
        if emulate:
            raise InputError("emulate=True needs a GPU target, such as 'sm_80'")
        return CpuTarget(NATIVE if name == "cpu" else name)
    if isinstance(name, str) and re.fullmatch(r"cuda|sm_\d+a?", name):
        return gpu_target(name, emulate, gpu, waits)
    raise InputError(
        f"unknown target {name!r}: use 'cpu', a level like 'x86-64-v3' or 'armv8.2-a', 'cuda' or an"
        " architecture like 'sm_80'"
    )


def emit(module: ir.Module, kind: str) -> str:
    """Finish lowering a module from whatever stage it is at, and print it as `kind`."""
    target = finish_lowering(module, kind == "ptx")
    with module.context, module.operation.location:
        return target.emit(module, kind)


def finish_lowering(module: ir.Module, on_gpu: bool = False) -> Target:
    """Run what is left of its target's pipeline, and return that target."""
    on_gpu = on_gpu or bool(walk(module, "gpu.module", "gpu.launch"))
    name = target_of(module) or ("sm_80" if on_gpu else "cpu")
    target, on_gpu = resolve(name), name.startswith("sm_")
    _remaining_stages(module, target.pipeline()).run(module)
    if on_gpu and not walk(module, "gpu.module"):
        raise CompileError("the module has no GPU kernel, and no linalg on tensors to make one of")
    return target


def _remaining_stages(module: ir.Module, pipeline: Pipeline) -> Pipeline:
    if walk(module, "gpu.module") or not functions.functions(module):
        return Pipeline()
    entries = [op for entry in functions.entry_points(module) for op in walk(entry)]
    values = (value for op in entries for value in (*op.operands, *op.results))
    # Kernels are formed from linalg on tensors. The schedule passes over those that have had one.
    is_on_tensors = not any(isinstance(v.type, ir.MemRefType | ir.VectorType) for v in values)
    has_work = not functions.kernels(module) or any(op.name.startswith("linalg.") for op in entries)
    return pipeline if is_on_tensors and has_work else pipeline[len(kernel_forming_passes()) :]
