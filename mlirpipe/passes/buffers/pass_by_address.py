"""The calling convention of functions with run-time sizes or updates: addresses, then sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import func, memref

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, signatures, symbols, updates
from mlirpipe.index_ir.index import row_major_strides
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.shapes import as_sizes
from mlirpipe.index_ir.symbols import SizeEmitter
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.sizes import Size, value_of

_RESHAPES = ("memref.cast", "memref.collapse_shape", "memref.expand_shape")


@register_pass("mlirpipe-pass-by-address", anchor="builtin.module")
@dataclass(frozen=True)
class PassByAddress:
    """On buffers, make results arguments where upstream cannot: with run-time sizes, or updates.

    A buffer that has a `?` is then passed as a bare address, and the callee works out its shape.
    A result marked `mlirpipe.updates` gets no argument, since it is in the one that it updates.
    """

    def run(self, module: ir.OpView) -> None:
        calls = functions.calls_by_callee(module)
        # Kernels come first, so that their callers' results are allocations by then.
        for function in functions.kernels(module) + functions.entry_points(module):
            marks = symbols.argument_attributes(function)
            updated = updates.updated_arguments(function)
            if updated or any(attrs.SIZE in each or attrs.SHAPE in each for each in marks):
                with function.location, functions.blaming(function):
                    arguments, results = functions.signature(function)
                    shapes = [result.shape for result in results]
                    for call in calls[builder.name_of(function)]:
                        _pass_addresses(call, function, shapes, updated)
                    _take_addresses(function, [each.shape for each in arguments], shapes, updated)


def as_address(buffer: ir.Type) -> ir.Type:
    """Only a buffer of a static shape can be passed as a bare pointer."""
    if not isinstance(buffer, ir.MemRefType) or buffer.has_static_shape:
        return buffer
    return ir.MemRefType.get([1], buffer.element_type)


def view_of(buffer: ir.Value, kind: ir.Type, shape: Sequence[Size]) -> ir.Value:
    """The memory of a dense `buffer`, as a dense one of `kind` that has this `shape`."""
    if buffer.type == kind and (not isinstance(kind, ir.MemRefType) or kind.has_static_shape):
        return buffer
    emitter, unknown = SizeEmitter(), ir.ShapedType.get_dynamic_size()
    pairs = zip(kind.shape, shape, strict=True)
    dynamic = [emitter.size(size) for declared, size in pairs if declared < 0]
    declared_strides, _ = kind.get_strides_and_offset()
    pairs = zip(declared_strides, row_major_strides(shape), strict=True)
    strides = [emitter.size(stride) for declared, stride in pairs if declared == unknown]
    return memref.reinterpret_cast(
        kind, buffer, [], dynamic, strides, [0], kind.shape, declared_strides
    )


def address_of(buffer: ir.Value) -> ir.Value:
    kind = as_address(buffer.type)
    return buffer if kind == buffer.type else view_of(buffer, kind, [1])


def allocate(kind: ir.Type, shape: Sequence[Size]) -> ir.Value:
    emitter, pairs = SizeEmitter(), zip(kind.shape, shape, strict=True)
    return memref.alloc(kind, [emitter.size(size) for declared, size in pairs if declared < 0], [])


def _pass_addresses(
    call: ir.Operation,
    callee: ir.Operation,
    shapes: Sequence[Sequence[Size]],
    updated: dict[int, int],
) -> None:
    reader, (operands, sizes) = Reader(), signatures.split_operands(call, callee)
    reader.bind_sizes(symbols.enclosing_function(call))
    values, added = as_sizes(list(map(reader.index, sizes))), []
    with ir.InsertionPoint(call), call.location:
        for position, (result, shape) in enumerate(zip(call.results, shapes, strict=True)):
            if position not in updated:
                added.append(allocate(result.type, [value_of(size, values) for size in shape]))
            result.replace_all_uses_with(
                operands[updated[position]] if position in updated else added[-1]
            )
        func.CallOp([], builder.name_of(callee), [*map(address_of, operands + added), *sizes])
    call.erase()


def _take_addresses(
    function: ir.Operation,
    argument_shapes: Sequence[Sequence[Size]],
    shapes: Sequence[Sequence[Size]],
    updated: dict[int, int],
) -> None:
    block = body(function)
    end = block.operations[len(block.operations) - 1].operation
    written = [position for position in range(len(shapes)) if position not in updated]
    kinds = [as_address(end.operands[position].type) for position in written]
    addresses = dict(zip(written, signatures.append_arguments(function, kinds), strict=True))
    addresses |= {position: block.arguments[number] for position, number in updated.items()}
    in_place = {n for n, number in updated.items() if _whole(end.operands[n]) == addresses[n]}
    for argument, shape in zip(block.arguments, argument_shapes, strict=False):
        if (kind := argument.type) != as_address(kind):
            uses = [(use.owner, use.operand_number) for use in argument.uses]
            argument.set_type(as_address(kind))
            with ir.InsertionPoint.at_block_begin(block):
                view = view_of(argument, kind, shape)
            for user, number in uses:
                user.operands[number] = view
    for position in (*written, *(n for n in updated if n not in in_place)):
        _write_to(addresses[position], end, position, shapes[position], position in updated)
    func.ReturnOp([], ip=ir.InsertionPoint(end))
    end.erase()
    signature = ir.FunctionType.get([argument.type for argument in block.arguments], [])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    if "res_attrs" in function.attributes:
        del function.attributes["res_attrs"]
    signatures.unmark_arguments(function, attrs.SHAPE)


def _write_to(
    address: ir.Value, end: ir.Operation, position: int, shape: Sequence[Size], is_read: bool
) -> None:
    """Put a result at `address`: compute it there if it has its own allocation, or else copy it."""
    value = end.operands[position]
    whole, reader = _whole(value), Reader()
    if is_read or getattr(whole.owner, "name", "") != "memref.alloc":
        with ir.InsertionPoint(end):
            dense = ir.MemRefType.get(value.type.shape, value.type.element_type)
            memref.copy(value, view_of(address, dense, shape))
        return
    reader.bind_sizes(end.parent)
    with ir.InsertionPoint(whole.owner):
        whole.replace_all_uses_with(view_of(address, whole.type, reader.shape(whole)))
    whole.owner.erase()


def _whole(buffer: ir.Value) -> ir.Value:
    while getattr(buffer.owner, "name", "") in _RESHAPES:
        buffer = buffer.owner.operands[0]
    return buffer
