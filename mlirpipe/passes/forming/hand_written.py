"""Turns a function that its author has scheduled by hand into a kernel that passes leave alone."""

import re

from torch_mlir import ir
from torch_mlir.dialects import func, memref

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, signatures
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.function_writer import unwrapped, wrapped
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.symbols import data_arguments, marked_shape, result_attributes, shape_marks
from mlirpipe.index_ir.updates import updated_arguments
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.passes.flops import DECLARED, FLOPS
from mlirpipe.passes.name_sizes import give_symbols

_BELOW_LINALG = ("vector.", "gpu.", "memref.")
_WRITERS = re.compile("store|write|scatter|atomic")
_COPIED_TO_CALLER = ("arg_attrs", "sym_visibility", attrs.REQUIRES, attrs.EXACT)


def is_hand_written(function: ir.Operation) -> bool:
    """Whether a function that is not a kernel is below linalg, or says that it is scheduled."""
    is_low = any(op.name.startswith(_BELOW_LINALG) for op in walk(function))
    return is_low or attrs.SCHEDULED in function.attributes


def keep_scheduled_kernels(module: ir.OpView) -> None:
    """Keep the inliner from the kernels that the user has marked as scheduled."""
    for kernel in functions.kernels(module):
        if attrs.SCHEDULED in kernel.attributes and "no_inline" not in kernel.attributes:
            kind = kernel.attributes["function_type"].value
            with kernel.location, functions.blaming(kernel):
                types = [value.type for value, _ in data_arguments(kernel)] + kind.results
                if not all(isinstance(each, ir.RankedTensorType) for each in types):
                    raise UnreadableError("a kernel takes and returns only tensors, and its sizes")
                _make_kernel(kernel)


def outline_hand_written(module: ir.OpView) -> None:
    """Once calls are inlined, make a kernel of each function that `is_hand_written`."""
    for function in filter(is_hand_written, functions.entry_points(module)):
        _outline(function)
    for kernel in functions.kernels(module):
        if attrs.HAND_WRITTEN in kernel.attributes:
            _refuse_outside_symbols(kernel)


def _outline(function: ir.Operation) -> None:
    """Make `function` a kernel, and put one that only calls it in its place.

    That one takes and returns a tensor for each memref.
    """
    with function.location, functions.blaming(function):
        if len(function.regions[0].blocks) != 1:
            raise UnreadableError("it has more than one block: use scf for its control flow")
        _use_tensors_for_buffers(function)
        give_symbols(function)
        name, symbols = builder.name_of(function), ir.SymbolTable(function.parent)
        with ir.InsertionPoint.after(function):
            caller = builder.new_function(name, [each.type for each in body(function).arguments])
        for mark in _COPIED_TO_CALLER:
            if mark in function.attributes:
                caller.attributes[mark] = function.attributes[mark]
        _use_tensors_for_scalars(function)
        _make_kernel(function)
        signatures.unmark_arguments(function, attrs.CONSTANT, attrs.NAME, attrs.EXACT)
        function.attributes["sym_name"] = ir.StringAttr.get("hand_written")
        callee, count = symbols.insert(function).value, len(data_arguments(function))
        with ir.InsertionPoint(body(caller)):
            given = list(body(caller).arguments)
            operands = [*map(wrapped, given[:count]), *given[count:]]
            types = function.attributes["function_type"].value.results
            builder.finish_function(caller, list(func.CallOp(types, callee, operands).results))
        caller.attributes["res_attrs"] = function.attributes["res_attrs"]


def _make_kernel(kernel: ir.Operation) -> None:
    for mark in (attrs.KERNEL, attrs.SCHEDULED, attrs.HAND_WRITTEN, "no_inline"):
        kernel.attributes[mark] = ir.UnitAttr.get()
    if FLOPS in kernel.attributes:
        kernel.attributes[DECLARED] = ir.UnitAttr.get()
    if not _end_of(kernel).operands or updated_arguments(kernel):
        raise UnreadableError("it must return its results, and cannot write them to arguments")
    _leave_memory_to_the_compiler(kernel)
    _mark_result_shapes(kernel)


def _refuse_outside_symbols(kernel: ir.Operation) -> None:
    """A kernel is compiled from its own text alone."""
    for op in walk(kernel, "func.call", "gpu.launch_func", "memref.get_global"):
        advice = "write the launch as a gpu.launch" if op.name.startswith("gpu.") else "inline it"
        message = f"{op.name} refers to something outside its kernel: {advice}"
        raise LocatedError(message, origin_of(op))


def _end_of(function: ir.Operation) -> ir.Operation:
    block = body(function)
    return block.operations[len(block.operations) - 1].operation


def _retype(function: ir.Operation) -> None:
    inputs = [argument.type for argument in body(function).arguments]
    kind = ir.FunctionType.get(inputs, [value.type for value in _end_of(function).operands])
    function.attributes["function_type"] = ir.TypeAttr.get(kind)


def _as_tensor_type(buffer: ir.MemRefType) -> ir.Type:
    if buffer != ir.MemRefType.get(buffer.shape, buffer.element_type):
        raise UnreadableError(f"{buffer} must have no layout and no memory space")
    return ir.RankedTensorType.get(buffer.shape, buffer.element_type)


def _use_tensors_for_buffers(function: ir.Operation) -> None:
    flag, end = ir.UnitAttr.get(), _end_of(function)
    for argument in body(function).arguments:
        if isinstance(kind := argument.type, ir.MemRefType):
            _refuse_writes(argument)
            argument.set_type(_as_tensor_type(kind))
            with ir.InsertionPoint.at_block_begin(body(function)):
                buffer = builder.create("bufferization.to_buffer", kind, [argument], read_only=flag)
            argument.replace_all_uses_except(buffer, buffer.owner.operation)
    tensors: dict[ir.Value, ir.Value] = {}
    with ir.InsertionPoint(end):
        for position, value in enumerate(list(end.operands)):
            if isinstance(value.type, ir.MemRefType):
                if value not in tensors:
                    kind, flags = _as_tensor_type(value.type), {"restrict": flag, "writable": flag}
                    tensors[value] = builder.create(
                        "bufferization.to_tensor", kind, [value], **flags
                    )
                end.operands[position] = tensors[value]
    _retype(function)


def _refuse_writes(buffer: ir.Value) -> None:
    for use in buffer.uses:
        op = use.owner.operation
        outputs = int(op.name == "memref.copy")
        if op.name.startswith("linalg.") and op.regions:
            outputs = len(_end_of(op).operands)
        if _WRITERS.search(op.name) or use.operand_number >= len(op.operands) - outputs:
            message = f"{op.name} writes to an argument: allocate a buffer, and return it"
            raise LocatedError(message, origin_of(op))
        for view in op.results:
            if isinstance(view.type, ir.MemRefType):
                _refuse_writes(view)


def _use_tensors_for_scalars(function: ir.Operation) -> None:
    """A scalar is read where it is used: only a launch can read a GPU's memory."""
    for argument, _ in data_arguments(function):
        if not isinstance(kind := argument.type, ir.ShapedType):
            uses = [(use.owner, use.operand_number) for use in argument.uses]
            argument.set_type(builder.tensor_type([], attrs.dtype_of(kind)))
            for user, number in uses:
                with ir.InsertionPoint(user):
                    user.operands[number] = unwrapped(argument, kind)
    with ir.InsertionPoint(end := _end_of(function)):
        for position, value in enumerate(list(end.operands)):
            end.operands[position] = wrapped(value)
    _retype(function)


def _leave_memory_to_the_compiler(kernel: ir.Operation) -> None:
    """Buffers are placed in the workspace, which outlasts the stack of one phase of the kernel."""
    for op in walk(kernel, "memref.dealloc"):
        op.erase()
    for op in walk(kernel, "memref.alloca"):
        if op.parent == kernel:
            with ir.InsertionPoint(op), op.location:
                op.result.replace_all_uses_with(memref.alloc(op.result.type, list(op.operands), []))
            op.erase()
    for constant in walk(kernel, "arith.constant"):
        attrs.inline_resource(constant)


def _mark_result_shapes(kernel: ir.Operation) -> None:
    reader = Reader()
    reader.bind_sizes(kernel)
    marked = zip(list(_end_of(kernel).operands), result_attributes(kernel), strict=True)
    for position, (value, marks) in enumerate(marked):
        attrs.declared_shape(value.type)
        declared = marked_shape(value.type, marks) if attrs.SHAPE in marks else None
        try:
            shape = reader.shape(value)
        except UnreadableError:
            if declared is None:
                raise UnreadableError(
                    f"the shape of result {position} does not follow from its ops:"
                    f' declare it, as in {{{attrs.SHAPE} = "[s0, 64]"}}'
                ) from None
            shape = declared
        if declared not in (None, shape):
            raise UnreadableError(f"result {position} has the shape {shape}, not {declared}")
        signatures.mark_result(kernel, position, shape_marks(shape))
