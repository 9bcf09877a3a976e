"""Results that take over the memory of an argument, and the ops that change a part of it."""

from torch_mlir import ir

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.shapes import slice_operands
from mlirpipe.index_ir.symbols import data_arguments, result_attributes
from mlirpipe.mlir.context import body

SCATTER = "tensor.scatter"
_INSERTIONS = (SCATTER, "tensor.insert_slice")
_RESHAPES = ("tensor.cast", "tensor.collapse_shape", "tensor.expand_shape", "tensor.reshape")


def updated_arguments(function: ir.Operation) -> dict[int, int]:
    """Maps the position of each result that updates an argument to that argument's position."""
    if "res_attrs" not in function.attributes:
        return {}
    marked = enumerate(result_attributes(function))
    found = {n: getattr(m[attrs.UPDATES], "value", -1) for n, m in marked if attrs.UPDATES in m}
    arguments = data_arguments(function)
    for position, number in found.items():
        kind = function.attributes["function_type"].value.results[position]
        is_alike = number in range(len(arguments)) and arguments[number][0].type == kind
        if not is_alike or attrs.CONSTANT in arguments[number][1]:
            raise UnreadableError(f"result {position} can update only a variable of its own type")
    if len(set(found.values())) < len(found):
        raise UnreadableError("two results update the same argument")
    return found


def insertions(function: ir.Operation) -> list[ir.Operation]:
    """The insertions that lead from an argument to the result which updates it."""
    block, found = body(function), []
    returned = block.operations[len(block.operations) - 1].operands
    for position, number in updated_arguments(function).items():
        value, chain = returned[position], []
        while (name := getattr(value.owner, "name", "")) in (*_RESHAPES, *_INSERTIONS):
            chain += [] if name in _RESHAPES else [value.owner.operation]
            value = value.owner.operands[0 if name in _RESHAPES else 1]
        found += chain if value == block.arguments[number] else []
    return found


def has_fixed_place(reader: Reader, insertion: ir.Operation) -> bool:
    """Whether a slice's offsets follow from the sizes. Others could lie outside the tensor."""
    return not any(offset.terms for offset in slice_operands(reader, insertion, "offsets"))
