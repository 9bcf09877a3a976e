"""From a `gpu.module` in the NVVM and LLVM dialects to LLVM IR, and from that to PTX."""

import re
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
from torch_mlir import ir

from mlirpipe.errors import CompileError
from mlirpipe.mlir.context import walk
from mlirpipe.mlir.line_tables import Lines
from mlirpipe.mlir.llvm_ir import translate
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.runtime.gpu.specs import spec_of

TRIPLE = "nvptx64-nvidia-cuda"
_LIBDEVICE_PREFIX = "__nv_"
# NVPTX has no code for these, and LLVM ends the process when it meets one.
_UNSELECTABLE = re.compile(
    r"llvm\.intr\.(exp|exp2|exp10|log|log2|log10|pow|powi|a?sin|a?cos|a?tan|atan2|sinh|cosh|tanh"
    r"|sincos|ldexp|frexp)"
)
_FOR_DEBUG_INFO = re.compile(r"(?m)^(\$L__(tmp|func_begin|func_end)\d+:|.*\.debug_macinfo.*)\n")
"""What LLVM prints along with lines, though only full debug information would refer to it."""


def to_llvm_ir(device_module: ir.Operation, lines: Lines | None = None) -> str:
    for op in walk(device_module):
        if _UNSELECTABLE.fullmatch(op.name):
            raise LocatedError(f"'{op.name}' could not be lowered for the GPU", origin_of(op))
    return translate(device_module, lines)


def to_ptx(llvm_ir: str, arch: str) -> str:
    machine = _machine(arch)
    # Left to the garbage collector, the context could be freed before its module, which crashes.
    with llvm.create_context() as context, llvm.parse_assembly(llvm_ir, context) as module:
        module.triple, module.data_layout = TRIPLE, str(machine.target_data)
        if any(function.name.startswith(_LIBDEVICE_PREFIX) for function in module.functions):
            library = llvm.parse_bitcode(_libdevice(), context)
            library.triple, library.data_layout = module.triple, module.data_layout
            module.link_in(library)
        options = llvm.create_pipeline_tuning_options(speed_level=3)
        # Schedules unroll and vectorise; more of either only costs registers.
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        for function in module.functions:
            if function.is_declaration and not function.name.startswith("llvm."):
                raise CompileError(f"a GPU kernel calls '{function.name}', which nothing defines")
        text = machine.emit_assembly(module)
    return text if ".debug_info" in text else _FOR_DEBUG_INFO.sub("", text)


@cache
def _machine(arch: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.set_option("", "-nvptx-short-ptr")  # Addresses in shared memory take 32 bits.
    # LLVM may widen three loads to one of four, and only from PTX 8.3 says which bytes it wants.
    # With no version named, it picks the oldest that has the architecture.
    features = "+ptx83" if spec_of(arch).capability < 100 else ""
    return llvm.Target.from_triple(TRIPLE).create_target_machine(arch, features, opt=3)


@cache
def _libdevice() -> bytes:
    """NVIDIA's math functions, marked so that linking takes only those that are called."""
    try:
        from cuda.pathfinder import find_bitcode_lib

        path = Path(find_bitcode_lib("device"))
    except (ImportError, RuntimeError) as error:
        raise CompileError("GPU math needs libdevice: `pip install mlirpipe[cuda]`") from error
    library = llvm.parse_bitcode(path.read_bytes(), llvm.create_context())
    for function in library.functions:
        if not function.is_declaration:
            function.linkage = "linkonce_odr"
    return library.as_bitcode()
