"""From the LLVM dialect to machine code, with no C compiler or linker."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm
from torch_mlir import ir

from mlirpipe.cpu.lowering.helpers import narrowing_helpers
from mlirpipe.cpu.machines.machine import Machine
from mlirpipe.mlir.context import walk
from mlirpipe.mlir.line_tables import Lines
from mlirpipe.mlir.llvm_ir import translate
from mlirpipe.runtime.cpu.architectures import architecture_with


@functools.cache
def _machine_with(features: tuple[str, ...]) -> llvm.TargetMachine:
    return architecture_with(features).target_machine(features)


def _target_machine(machine: Machine, text: str) -> llvm.TargetMachine:
    return _machine_with(machine.features + machine.extras_in(text))


def to_llvm_ir(lowered: ir.Module, machine: Machine, lines: Lines | None = None) -> str:
    for function in walk(lowered, "llvm.func"):
        function.attributes["tune_cpu"] = ir.StringAttr.get(machine.tuned_for)
    text = translate(lowered.operation, lines)
    machine.require_instructions_in(text)
    return text


def object_code(text: str, machine: Machine) -> bytes:
    with _optimized(text, machine) as module:
        return _target_machine(machine, text).emit_object(module)


def assembly(text: str, machine: Machine) -> str:
    with _optimized(text, machine) as module:
        return _target_machine(machine, text).emit_assembly(module)


def optimized_ir(text: str, machine: Machine) -> str:
    with _optimized(text, machine) as module:
        return str(module)


@contextmanager
def _optimized(text: str, machine: Machine) -> Iterator[llvm.ModuleRef]:
    target = _target_machine(machine, text)
    # Left to the garbage collector, the context could be freed before its module, which crashes.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        # Schedules have unrolled and vectorised already, with an eye on the registers.
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(target, options)
        builder.getModulePassManager().run(module, builder)
        if re.search(r"\b(half|bfloat)\b", text):
            helpers = llvm.parse_assembly(narrowing_helpers(), context)
            helpers.triple, helpers.data_layout = module.triple, module.data_layout
            module.link_in(helpers)
        yield module
