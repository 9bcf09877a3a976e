"""Finds the functions of a module, and reads one as a graph."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch_mlir import ir

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar, updates
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.expr import CHECK, Expr
from mlirpipe.index_ir.function_writer import (
    cast_index,
    empty_kernel,
    finish_kernel,
    mark_as_update,
    unwrapped,
    wrapped,
)
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.shapes import as_sizes
from mlirpipe.index_ir.signatures import split_operands
from mlirpipe.index_ir.symbols import (
    SizeEmitter,
    data_arguments,
    marked_shape,
    own_symbols,
    result_attributes,
)
from mlirpipe.index_ir.tensor import Call, Computed, Graph, Tensor
from mlirpipe.index_ir.views import inline_views
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.sizes import Size, value_of

_CHEAP_TO_COPY = ("arith.constant", "tensor.empty")
# What upstream can and cannot turn into loops.
_WITH_LOOPS = ("linalg.", "tensor.", "scf.", "affine.", "arith.", "math.", CHECK)
_WITHOUT_LOOPS = ("linalg.winograd", "tensor.gather", updates.SCATTER)


def functions(module: ir.Module | ir.OpView | ir.Operation) -> list[ir.Operation]:
    """The functions of `module` that have a body."""
    ops = [op.operation for op in body(module).operations]
    for op in ops:
        if op.name == "builtin.module" and walk(op, "func.func"):
            raise LocatedError("cannot compile the functions of a nested module", origin_of(op))
    return [op for op in ops if op.name == "func.func" and len(op.regions[0].blocks) > 0]


def entry_points(module: ir.Module | ir.OpView | ir.Operation) -> list[ir.Operation]:
    """The functions that are not kernels, with those that stand for repeated layers."""
    return [op for op in functions(module) if attrs.KERNEL not in op.attributes]


def kernels(module: ir.Module | ir.OpView | ir.Operation) -> list[ir.Operation]:
    return [op for op in functions(module) if attrs.KERNEL in op.attributes]


def calls_by_callee(module: ir.OpView | ir.Operation) -> dict[str, list[ir.Operation]]:
    calls = defaultdict(list)
    for call in walk(module, "func.call"):
        calls[call.attributes["callee"].value].append(call)
    return calls


@contextmanager
def blaming(op: ir.Operation) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        what = f"@{builder.name_of(op)}" if op.name == "func.func" else op.name
        raise LocatedError(f"cannot compile {what}: {error}", origin_of(op)) from None


def try_read(function: ir.Operation) -> Graph | None:
    """The graph of `function`, unless it holds more than linalg on tensors, such as a loop."""
    try:
        return read_function(function, isolates=False)
    except LocatedError:
        return None


def mark_scheduled(root: ir.Operation) -> None:
    """Mark the kernels that are no longer linalg on tensors, so that later schedules skip them."""
    for kernel in walk(root, "func.func"):
        if awaits_a_schedule(kernel) and try_read(kernel) is None:
            kernel.attributes[attrs.SCHEDULED] = ir.UnitAttr.get(kernel.context)


def awaits_a_schedule(function: ir.Operation) -> bool:
    marks = (attrs.OPAQUE, attrs.CONSTANT, attrs.SCHEDULED)
    return attrs.KERNEL in function.attributes and not any(m in function.attributes for m in marks)


def read_function(
    function: ir.Operation,
    isolates: bool = True,
    sizes: Sequence[Size] | None = None,
    reader: Reader | None = None,
) -> Graph:
    """The graph of `function`. An op with no index expression first moves to an opaque kernel.

    With `sizes`, its symbols have those values.
    """
    reader, symbols = reader or Reader(), ir.SymbolTable(function.parent)
    with blaming(function):
        if len(function.regions[0].blocks) != 1:
            raise UnreadableError("it has more than one block")
        for value in body(function).arguments:
            if isinstance(value.type, ir.MemRefType):
                raise UnreadableError(f"{value.type} is not a ranked tensor")
        arguments = _read_arguments(reader, function, sizes)
        updated = updates.updated_arguments(function)
    in_place = updates.insertions(function) if isolates and updated else []
    *ops, terminator = (op.operation for op in body(function).operations)
    checks = []
    for op in ops:
        with blaming(op):
            if op.name == CHECK:
                checks.append((reader.scalar(op.operands[0]), op))
            elif (isolates and op.name == updates.SCATTER) or (
                op in in_place and updates.has_fixed_place(reader, op)
            ):
                _read_call(reader, op, *_isolate(reader, op, symbols, updates_in_place=True))
            else:
                _read_or_isolate(reader, op, symbols, isolates)
    with blaming(terminator):
        results = [_as_tensor(reader, value, terminator) for value in terminator.operands]
    for condition, op in checks:
        results[:1] = [_checked(result, condition, op) for result in results[:1]]
    graph = Graph(arguments, results, attrs.EXACT in function.attributes)
    graph.updates = {position: arguments[number] for position, number in updated.items()}
    inline_views(graph)
    return graph


def _read_arguments(
    reader: Reader, function: ir.Operation, sizes: Sequence[Size] | None = None
) -> list[Tensor]:
    reader.bind_sizes(function, sizes)
    arguments = []
    for value, marks in data_arguments(function):
        arguments.append(argument := Tensor(*_described(reader, value), attrs.CONSTANT in marks))
        argument.is_exact = attrs.EXACT in marks
        if attrs.BOUNDS in marks:
            argument.bounds = marks[attrs.BOUNDS][0], marks[attrs.BOUNDS][1]
        _bind(reader, value, argument)
    return arguments


def signature(function: ir.Operation) -> tuple[list[Tensor], list[Tensor]]:
    """The arguments, apart from the sizes, and the results."""
    reader, block = Reader(), body(function)
    with blaming(function):
        arguments = _read_arguments(reader, function)
        returned = block.operations[len(block.operations) - 1].operands
        results = []
        for value, marks in zip(returned, result_attributes(function), strict=False):
            if attrs.SHAPE in marks:
                reader.shapes[value] = list(map(ix.constant, marked_shape(value.type, marks)))
            results.append(Tensor(*_described(reader, value)))
        return arguments, results


def _described(reader: Reader, value: ir.Value) -> tuple[list[Size], str]:
    """A shape and an element type. A scalar is a tensor of rank 0."""
    if isinstance(value.type, ir.ShapedType):
        return reader.shape(value), attrs.dtype_of(value.type.element_type)
    return [], attrs.dtype_of(value.type)


def _bind(reader: Reader, value: ir.Value, tensor: Tensor) -> None:
    if isinstance(value.type, ir.ShapedType):
        reader.tensors[value] = tensor
    else:
        reader.scalars[value] = tensor.load(())


def _as_tensor(reader: Reader, value: ir.Value, user: ir.Operation) -> Tensor:
    if isinstance(value.type, ir.ShapedType):
        return reader.tensor(value)
    return Computed((), reader.scalar(value), reader.origins(user))


def _checked(result: Tensor, condition: Expr, op: ir.Operation) -> Tensor:
    if condition is scalar.TRUE:
        return result
    message, origin = op.attributes["msg"].value, origin_of(op)
    return Computed.of(
        result.shape,
        lambda at: scalar.apply(CHECK, (condition, result.load(at)), result.dtype, message, origin),
        [origin],
    )


def _read_or_isolate(
    reader: Reader, op: ir.Operation, symbols: ir.SymbolTable, isolates: bool
) -> None:
    if op.name == "func.call":
        callee = symbols[op.attributes["callee"].value].operation
        if attrs.KERNEL not in callee.attributes and attrs.REPEATED not in callee.attributes:
            raise UnreadableError("only calls that can be inlined are supported")
        operands, sizes = split_operands(op, callee)
        return _read_call(reader, op, callee, operands, as_sizes(list(map(reader.index, sizes))))
    try:
        return reader.read(op)
    except UnreadableError as error:
        if not (isolates and op.results and _runs_as_loops(op)):
            raise error from None
    return _read_call(reader, op, *_isolate(reader, op, symbols))


def _read_call(
    reader: Reader,
    op: ir.Operation,
    callee: ir.Operation,
    operands: list[ir.Value],
    sizes: list[Size],
) -> None:
    """Record that the results of `op` are those of this call."""
    tensors = [_as_tensor(reader, value, op) for value in operands]
    call = Call(builder.name_of(callee), tensors, reader.origins(op), sizes)
    if attrs.HAND_WRITTEN in callee.attributes:
        call.callee_type = callee.attributes["function_type"].value
        for (value, marks), tensor in zip(data_arguments(callee), tensors, strict=True):
            for size, given in zip(marked_shape(value.type, marks), tensor.shape, strict=True):
                reader.agree(value_of(size, sizes), given)
    for value, marks in zip(op.results, result_attributes(callee), strict=True):
        if attrs.UPDATES in marks:
            call.updates[len(call.results)] = marks[attrs.UPDATES].value
        if attrs.SHAPE in marks:
            shape = marked_shape(value.type, marks)
            reader.shapes[value] = [ix.constant(value_of(size, sizes)) for size in shape]
        result = call.add_result(*_described(reader, value), attrs.CONSTANT in callee.attributes)
        _bind(reader, value, result)


def _runs_as_loops(op: ir.Operation) -> bool:
    names = [inner.name for inner in walk(op)]
    has_loops = (n.startswith(_WITH_LOOPS) and not n.startswith(_WITHOUT_LOOPS) for n in names)
    return op.name != "arith.constant" and all(has_loops)


def _isolate(
    reader: Reader, op: ir.Operation, symbols: ir.SymbolTable, updates_in_place: bool = False
) -> tuple[ir.Operation, list[ir.Value], list[Size]]:
    """A kernel that does what `op` does, and the values and sizes to call it with."""
    block, first = op.block, [op.operands[1]] if updates_in_place else []
    used = dict.fromkeys(value for inner in walk(op) for value in inner.operands)
    outside = [value for value in used if _block_of(value) == block and value not in first]
    copied = [v for v in outside if getattr(v.owner, "name", "") in _CHEAP_TO_COPY]
    copied = [value for value in copied if len(value.owner.operands) == 0]
    known = {v: n for v in outside if v not in copied and (n := _as_size(reader, v)) is not None}
    operands = first + [value for value in outside if value not in copied and value not in known]
    arguments = [Tensor(*_described(reader, value)) for value in operands]
    shapes = [_described(reader, value)[0] for value in op.results]
    dims = [size for shape in (*(each.shape for each in arguments), *shapes) for size in shape]
    renamed, sizes = own_symbols([*dims, *known.values()])
    for constant in walk(op, "arith.constant"):
        attrs.inline_resource(constant)
    with op.location:
        with ir.InsertionPoint(op.parent):
            name = "update" if updates_in_place else op.name.replace(".", "_")
            kernel = empty_kernel(name, arguments, renamed, len(sizes), symbols, attrs.OPAQUE)
        with ir.InsertionPoint(body(kernel)):
            inside, emitter = {v: v.owner.clone().results[0] for v in copied}, SizeEmitter()
            for value, size in known.items():
                inside[value] = cast_index(emitter.size(value_of(size, renamed)), value.type)
            for value, argument in zip(operands, body(kernel).arguments, strict=False):
                inside[value] = unwrapped(argument, value.type)
            clone = op.clone()
            for inner in walk(clone):
                for position, value in enumerate(list(inner.operands)):
                    inner.operands[position] = inside.get(value, value)
            finish_kernel(kernel, list(map(wrapped, clone.results)), shapes, renamed)
        if updates_in_place:
            mark_as_update(kernel)
    return kernel, operands, sizes


def _as_size(reader: Reader, value: ir.Value) -> Size | None:
    """The integer that `value` holds, if that follows from the sizes alone."""
    if not isinstance(value.type, ir.IndexType | ir.IntegerType):
        return None
    index = reader.index(value)
    return None if index.terms else index.offset


def _block_of(value: ir.Value) -> ir.Block:
    return value.owner if isinstance(value.owner, ir.Block) else value.owner.operation.block
