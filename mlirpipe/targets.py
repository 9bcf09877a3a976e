"""Finds a target by name."""

import re
from importlib import import_module

from torch_mlir import ir

from mlirpipe.errors import InputError
from mlirpipe.passes.context import walk
from mlirpipe.passes.graph import functions
from mlirpipe.passes.target import Target


def resolve(name: str, emulate: bool = False) -> Target:
    if name == "cpu":
        if emulate:
            raise InputError("emulate=True needs a GPU target, such as 'sm_80'")
        return import_module("mlirpipe.cpu.target").CpuTarget()
    if isinstance(name, str) and re.fullmatch(r"cuda|sm_\d+a?", name):
        return import_module("mlirpipe.gpu.target").gpu_target(name, emulate)
    raise InputError(f"unknown target {name!r}: use 'cpu', 'cuda' or an architecture like 'sm_80'")


def emit(module: ir.Module, kind: str) -> str:
    """Finish lowering a module from whatever stage it is at, and print it as `kind`."""
    on_gpu = kind == "ptx" or bool(walk(module, "gpu.module"))
    target = resolve("sm_80" if on_gpu else "cpu")
    if functions.functions(module) and not walk(module, "gpu.module"):
        pipeline = target.pipeline()
        is_buffered = any(op.name.startswith(("memref.", "llvm.")) for op in walk(module))
        (pipeline[-1:] if is_buffered and not functions.kernels(module) else pipeline).run(module)
    with module.context, module.operation.location:
        return target.emit(module, kind)
