"""Reads a function as a graph, and writes a graph as a function."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch_mlir import ir
from torch_mlir.dialects import func, linalg

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar, updates
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.expr import CHECK, Expr
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.shapes import as_sizes
from mlirpipe.index_ir.symbols import (
    SizeEmitter,
    argument_attributes,
    data_arguments,
    marked_shape,
    own_symbols,
    result_attributes,
    shape_marks,
    size_arguments,
)
from mlirpipe.index_ir.tensor import Call, Computed, Graph, Prepared, Tensor, in_order
from mlirpipe.index_ir.views import inline_views
from mlirpipe.index_ir.writer import Writer, as_type
from mlirpipe.mlir import builder, rewriting
from mlirpipe.mlir.builder import create, tensor_type
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import LocatedError, fused_location, origin_of
from mlirpipe.runtime.sizes import Size, value_of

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
    return [op for op in functions(module) if attrs.KERNEL not in op.attributes]


def kernels(module: ir.Module | ir.OpView | ir.Operation) -> list[ir.Operation]:
    return [op for op in functions(module) if attrs.KERNEL in op.attributes]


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
    """They come after the other arguments, except for the sizes, which stay last."""
    block, sizes = body(function), size_arguments(function)
    marks = [each for _, each in data_arguments(function)] + [ir.DictAttr.get({})] * len(types)
    added = [block.add_argument(kind, function.location) for kind in types]
    for number, old in enumerate(sizes):
        old.replace_all_uses_with(block.add_argument(old.type, function.location))
        block.erase_argument(old.arg_number)
        marks.append(ir.DictAttr.get({attrs.SIZE: ir.StringAttr.get(f"s{number}")}))
    results = function.attributes["function_type"].value.results
    signature = ir.FunctionType.get([argument.type for argument in block.arguments], results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(marks)
    return added


def append_sizes(function: ir.Operation, count: int) -> None:
    """Give a function that has no symbols yet its `index` arguments."""
    added = append_arguments(function, [ir.IndexType.get()] * count) if count else []
    for number, argument in enumerate(added):
        marks = {attrs.SIZE: ir.StringAttr.get(f"s{number}")}
        mark_argument(function, ir.BlockArgument(argument).arg_number, marks)


def split_operands(call: ir.Operation, callee: ir.Operation) -> tuple[list[ir.Value], ...]:
    """The data that a call passes, and the values of the callee's symbols."""
    operands, first = list(call.operands), len(call.operands) - len(size_arguments(callee))
    return operands[:first], operands[first:]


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
    """After a schedule. A kernel that is still linalg on tensors is left to the next one."""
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
        if attrs.KERNEL not in callee.attributes:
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
    for value, marks in zip(op.results, result_attributes(callee), strict=True):
        call.updates |= attrs.UPDATES in marks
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
            kernel = _kernel_for(name, arguments, renamed, len(sizes), symbols, attrs.OPAQUE)
        with ir.InsertionPoint(body(kernel)):
            inside, emitter = {v: v.owner.clone().results[0] for v in copied}, SizeEmitter()
            for value, size in known.items():
                inside[value] = _cast_index(emitter.size(value_of(size, renamed)), value.type)
            for value, argument in zip(operands, body(kernel).arguments, strict=False):
                inside[value] = _unwrapped(argument, value.type)
            clone = op.clone()
            for inner in walk(clone):
                for position, value in enumerate(list(inner.operands)):
                    inner.operands[position] = inside.get(value, value)
            _finish_kernel(kernel, list(map(_wrapped, clone.results)), shapes, renamed)
        if updates_in_place:
            _mark_as_update(kernel)
    return kernel, operands, sizes


def _as_size(reader: Reader, value: ir.Value) -> Size | None:
    """The integer that `value` holds, if that follows from the sizes alone."""
    if not isinstance(value.type, ir.IndexType | ir.IntegerType):
        return None
    index = reader.index(value)
    return None if index.terms else index.offset


def _cast_index(value: ir.Value, wanted: ir.Type) -> ir.Value:
    return value if value.type == wanted else create("arith.index_cast", wanted, [value])


def _block_of(value: ir.Value) -> ir.Block:
    return value.owner if isinstance(value.owner, ir.Block) else value.owner.operation.block


def _wrapped(value: ir.Value) -> ir.Value:
    if isinstance(value.type, ir.ShapedType):
        return value
    if isinstance(value.type, ir.IndexType):
        value = create("arith.index_cast", builder.element_type("i64"), [value])
    return create("tensor.from_elements", ir.RankedTensorType.get([], value.type), [value])


def _unwrapped(value: ir.Value, wanted: ir.Type) -> ir.Value:
    if isinstance(wanted, ir.ShapedType):
        return as_type(value, wanted)
    return _cast_index(create("tensor.extract", value.type.element_type, [value]), wanted)


def _kernel_for(
    name: str,
    arguments: Sequence[Tensor],
    renamed: Mapping[int, Size],
    count: int,
    symbols: ir.SymbolTable,
    *marks: str,
) -> ir.Operation:
    """An empty kernel with `count` symbols. If `name` is taken, it gets a number."""
    types = [tensor_type(argument.shape, argument.dtype) for argument in arguments]
    kernel = builder.new_function(name, types, attrs.KERNEL, "no_inline", *marks)
    symbols.insert(kernel)
    for position, argument in enumerate(arguments):
        described = shape_marks([value_of(size, renamed) for size in argument.shape])
        if argument.is_constant:
            described[attrs.CONSTANT] = ir.UnitAttr.get()
        if described:
            mark_argument(kernel, position, described)
    append_sizes(kernel, count)
    return kernel


def _finish_kernel(
    kernel: ir.Operation,
    results: list[ir.Value],
    shapes: Sequence[Sequence[Size]],
    renamed: Mapping[int, Size],
) -> None:
    types = [
        ir.RankedTensorType.get(builder.static_part(s), v.type.element_type)
        for v, s in zip(results, shapes, strict=True)
    ]
    builder.finish_function(kernel, list(map(as_type, results, types)))
    for position, shape in enumerate(shapes):
        if marks := shape_marks([value_of(size, renamed) for size in shape]):
            mark_result(kernel, position, marks)


def write_kernel(
    name: str, graph: Graph, symbols: ir.SymbolTable, *marks: str
) -> tuple[ir.Operation, list[Size]]:
    """The kernel, and the values of its symbols in those of `graph`."""
    renamed, sizes = own_symbols(graph.sizes())
    kernel = _kernel_for(name, graph.arguments, renamed, len(sizes), symbols, *marks)
    with ir.InsertionPoint(body(kernel)):
        arguments = dict(zip(graph.arguments, body(kernel).arguments, strict=False))
        results = Writer(arguments, symbols=renamed).write(graph.results)
        _finish_kernel(kernel, results, [result.shape for result in graph.results], renamed)
    return kernel, sizes


def write_overwriting_kernel(
    target: Tensor, symbols: ir.SymbolTable
) -> tuple[ir.Operation, list[Size]]:
    """A kernel that copies its second operand over its first, both with the shape of `target`."""
    renamed, sizes = own_symbols(list(target.shape))
    kernel = _kernel_for("update", [target, target], renamed, len(sizes), symbols, attrs.OPAQUE)
    old, new, *_ = body(kernel).arguments
    with ir.InsertionPoint(body(kernel)):
        _finish_kernel(kernel, [linalg.copy(new, outs=[old])], [target.shape], renamed)
    _mark_as_update(kernel)
    return kernel, sizes


def _mark_as_update(kernel: ir.Operation) -> None:
    """It only copies, which the lowering does as well as any schedule."""
    mark_result(kernel, 0, {attrs.UPDATES: builder.integer_attribute(0)})
    kernel.attributes[attrs.SCHEDULED] = ir.UnitAttr.get()


def replace_body(function: ir.Operation, graph: Graph, names_ops: bool = True) -> None:
    """Make `function`, whose signature stays, compute `graph`."""
    block = body(function)
    *old, terminator = (op.operation for op in block.operations)
    with ir.InsertionPoint(terminator), terminator.location:
        given = (_wrapped(value) for value, _ in data_arguments(function))
        arguments = dict(zip(graph.arguments, given, strict=True))
        written = Writer(arguments, names_ops).write(graph.results)
        results = zip(written, terminator.operands, strict=True)
        returned = [_unwrapped(value, wanted.type) for value, wanted in results]
        for position, value in enumerate(returned):
            terminator.operands[position] = value
    rewriting.erase(*old)


def replace_kernel(kernel: ir.Operation, graph: Graph) -> None:
    """As `replace_body`, for a graph that a schedule has rewritten. It may have new arguments."""
    for argument in graph.arguments[len(data_arguments(kernel)) :]:
        assert isinstance(argument, Prepared)
        _add_prepared_argument(kernel, graph, argument.source)
    replace_body(kernel, graph, names_ops=False)


def _add_prepared_argument(kernel: ir.Operation, graph: Graph, tensor: Computed) -> None:
    sources = [source for source in in_order([tensor]) if source in graph.arguments]
    positions = [graph.arguments.index(source) for source in sources]
    name, symbols = builder.name_of(kernel), ir.SymbolTable(kernel.parent)
    with ir.InsertionPoint(kernel), fused_location(tensor.origins):
        preparer, _ = write_kernel(
            f"{name}_weights", Graph(sources, [tensor]), symbols, attrs.CONSTANT
        )
    kind, callee = tensor_type(tensor.shape, tensor.dtype), builder.name_of(preparer)
    (added,) = append_arguments(kernel, [kind])
    marks = {
        attrs.CONSTANT: ir.UnitAttr.get(),
        attrs.PREPARED_BY: ir.FlatSymbolRefAttr.get(callee),
        attrs.PREPARED_FROM: ir.DenseI64ArrayAttr.get(positions),
    }
    mark_argument(kernel, ir.BlockArgument(added).arg_number, marks)
    for call in walk(kernel.parent, "func.call"):
        if call.attributes["callee"].value != name:
            continue
        with ir.InsertionPoint(call), call.location:
            prepared = func.CallOp([kind], callee, [call.operands[p] for p in positions]).result
            operands, sizes = split_operands(call, kernel)
            new = func.CallOp([r.type for r in call.results], name, [*operands, prepared, *sizes])
        for old, result in zip(call.results, new.results, strict=True):
            old.replace_all_uses_with(result)
        rewriting.erase(call)
