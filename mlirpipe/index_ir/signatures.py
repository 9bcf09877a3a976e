"""Changes the arguments and results of a function, and the attributes that mark them."""

from collections.abc import Sequence

from torch_mlir import ir

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir.symbols import (
    argument_attributes,
    data_arguments,
    result_attributes,
    size_arguments,
)
from mlirpipe.mlir.context import body


def mark_argument(function: ir.Operation, position: int, marks: dict[str, ir.Attribute]) -> None:
    everyone = argument_attributes(function)
    old = {entry.name: entry.attr for entry in everyone[position]}
    everyone[position] = ir.DictAttr.get(old | marks)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(everyone)


def unmark_arguments(function: ir.Operation, *names: str) -> None:
    everyone = argument_attributes(function)
    kept = [{m.name: m.attr for m in marks if m.name not in names} for marks in everyone]
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, kept)))


def mark_result(function: ir.Operation, position: int, marks: dict[str, ir.Attribute]) -> None:
    everyone = result_attributes(function)
    old = {entry.name: entry.attr for entry in everyone[position]}
    everyone[position] = ir.DictAttr.get(old | marks)
    function.attributes["res_attrs"] = ir.ArrayAttr.get(everyone)


def append_arguments(function: ir.Operation, types: Sequence[ir.Type]) -> list[ir.Value]:
    """Add arguments after the others, but before the sizes, which stay last."""
    block, sizes = body(function), size_arguments(function)
    marks = [each for _, each in data_arguments(function)] + [ir.DictAttr.get({})] * len(types)
    added = [block.add_argument(kind, function.location) for kind in types]
    for number, old in enumerate(sizes):
        old.replace_all_uses_with(block.add_argument(old.type, function.location))
        block.erase_argument(old.arg_number)
        marks.append(ir.DictAttr.get({attrs.SIZE: ir.StringAttr.get(f"s{number}")}))
    _set_arguments(function, marks)
    return added


def append_sizes(function: ir.Operation, count: int) -> None:
    """Give a function those that it lacks of the `index` arguments for `count` symbols."""
    block, marks = body(function), argument_attributes(function)
    if not (lacking := range(len(size_arguments(function)), count)):
        return
    for number in lacking:
        block.add_argument(ir.IndexType.get(), function.location)
        marks.append(ir.DictAttr.get({attrs.SIZE: ir.StringAttr.get(f"s{number}")}))
    _set_arguments(function, marks)


def _set_arguments(function: ir.Operation, marks: list[ir.DictAttr]) -> None:
    results = function.attributes["function_type"].value.results
    inputs = [argument.type for argument in body(function).arguments]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(marks)


def split_operands(call: ir.Operation, callee: ir.Operation) -> tuple[list[ir.Value], ...]:
    """The data that a call passes, and the values of the callee's symbols."""
    operands, first = list(call.operands), len(call.operands) - len(size_arguments(callee))
    return operands[:first], operands[first:]
