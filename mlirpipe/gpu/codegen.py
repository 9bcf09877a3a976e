"""From a `gpu.module` in the NVVM and LLVM dialects to LLVM IR, and from that to PTX."""

import re
import struct
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
from torch_mlir import ir
from torch_mlir.dialects import llvm as llvm_dialect

from mlirpipe.errors import CompileError
from mlirpipe.passes.context import walk
from mlirpipe.passes.locations import LocatedError, origin_of

TRIPLE = "nvptx64-nvidia-cuda"
_LIBDEVICE_PREFIX = "__nv_"
# NVPTX has no code for these, and LLVM ends the process when it meets one.
_UNSELECTABLE = re.compile(
    r"llvm\.intr\.(exp|exp2|exp10|log|log2|log10|pow|powi|a?sin|a?cos|a?tan|atan2|sinh|cosh|tanh"
    r"|sincos|ldexp|frexp)"
)


def to_llvm_ir(device_module: ir.Operation) -> str:
    """Changes `device_module`, though not what it computes."""
    for op in walk(device_module)[1:]:
        # A failed translation crashes the process, so nothing doubtful may reach it.
        if not op.name.startswith(("llvm.", "nvvm.")) or _UNSELECTABLE.fullmatch(op.name):
            raise LocatedError(f"'{op.name}' could not be lowered for the GPU", origin_of(op))
    for constant in walk(device_module, "llvm.mlir.constant"):
        _spell_as_bits(constant)
    return llvm_dialect.translate_module_to_llvmir(device_module)


def _spell_as_bits(constant: ir.Operation) -> None:
    """llvmlite's LLVM is older than MLIR's, and cannot parse the way that one prints floats.

    `freeze` stops the translation from folding the bits back into a float; the optimiser drops it.
    """
    value, real = constant.attributes["value"], constant.result.type
    is_vector = isinstance(value, ir.DenseFPElementsAttr)
    if not is_vector and not isinstance(value, ir.FloatAttr):
        return
    element = value.type.element_type if is_vector else value.type
    numbers = [value.value] if not is_vector else _elements(value)
    bits = [_bits(number, str(element)) for number in numbers]
    if not any(bits):
        return
    with ir.InsertionPoint(constant), constant.location:
        integer = ir.IntegerType.get_signless(element.width)
        attributes = [ir.IntegerAttr.get(integer, pattern) for pattern in bits]
        attribute = attributes[0]
        if is_vector:
            integer = ir.VectorType.get(value.type.shape, integer)
            attribute = ir.DenseElementsAttr.get(attributes, integer)
        frozen = llvm_dialect.freeze(llvm_dialect.ConstantOp(integer, attribute).result)
        constant.result.replace_all_uses_with(llvm_dialect.bitcast(real, frozen))
    constant.erase()


def _elements(value: ir.DenseFPElementsAttr) -> list[float]:
    if value.is_splat:
        return [value.get_splat_value().value] * len(value)
    return [value[position] for position in range(len(value))]


def _bits(number: float, float_type: str) -> int:
    if float_type == "bf16":
        return _bits(number, "f32") >> 16
    real, integer = {"f16": "eh", "f32": "fi", "f64": "dq"}[float_type]
    return struct.unpack(integer, struct.pack(real, number))[0]


def to_ptx(llvm_ir: str, arch: str) -> str:
    machine = _machine(arch)
    context = llvm.create_context()
    module = llvm.parse_assembly(llvm_ir, context)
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
    return machine.emit_assembly(module)


@cache
def _machine(arch: str) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # With no PTX version named, LLVM picks the oldest that has the architecture.
    return llvm.Target.from_triple(TRIPLE).create_target_machine(cpu=arch, opt=3)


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
