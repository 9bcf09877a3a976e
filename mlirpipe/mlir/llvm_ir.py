"""From the LLVM dialect to LLVM IR that llvmlite can read."""

import itertools
import struct

from torch_mlir import ir
from torch_mlir.dialects import llvm as llvm_dialect

from mlirpipe.mlir import constants
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.line_tables import Lines, mark_lines
from mlirpipe.mlir.locations import LocatedError, origin_of


def translate(module: ir.Operation, lines: Lines | None = None) -> str:
    """`module` as LLVM IR. It rewrites the module's float constants and locations on the way."""
    parts, literals = [walk(each) for each in body(module).operations], []
    for op in itertools.chain(*parts):
        # A failed translation crashes the process, so nothing doubtful may reach it.
        if not (name := op.name).startswith(("llvm.", "nvvm.")):
            raise LocatedError(f"'{name}' could not be lowered to LLVM", origin_of(op))
        if name == "llvm.mlir.constant":
            literals.append(op)
        elif name == "llvm.mlir.global" and "value" in op.attributes:
            _store_as_bits(op)
    with module.context:
        mark_lines([ops for ops in parts if ops[0].name == "llvm.func" and ops[1:]], lines)
    for constant in literals:
        _spell_as_bits(constant)
    return llvm_dialect.translate_module_to_llvmir(module)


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


def _store_as_bits(variable: ir.Operation) -> None:
    """Give a global of floats the integer type of that width. Opaque pointers to it stay valid."""
    value = variable.attributes["value"]
    kind = getattr(value, "type", None)
    element = kind.element_type if isinstance(kind, ir.ShapedType) else kind
    if not isinstance(element, ir.FloatType):
        return
    with variable.location:
        read = constants.inlined if constants.is_resource(value) else constants.bits_of
        if (bits := read(value, _retyped(kind, element))) is None:
            raise LocatedError("the elements of a global have been elided", origin_of(variable))
        variable.attributes["value"] = bits
        stored = variable.attributes["global_type"].value
        variable.attributes["global_type"] = ir.TypeAttr.get(_retyped(stored, element))


def _retyped(kind: ir.Type, element: ir.Type) -> ir.Type:
    return ir.Type.parse(str(kind).replace(str(element), f"i{element.width}"))


def _elements(value: ir.DenseFPElementsAttr) -> list[float]:
    if value.is_splat:
        return [value.get_splat_value().value] * len(value)
    return [value[position] for position in range(len(value))]


def _bits(number: float, float_type: str) -> int:
    if float_type == "bf16":
        return _bits(number, "f32") >> 16
    real, integer = {"f16": ("e", "h"), "f32": ("f", "i"), "f64": ("d", "q")}[float_type]
    return struct.unpack(integer, struct.pack(real, number))[0]
