"""Reads a function as a graph, and writes a graph as a function."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch_mlir import ir
from torch_mlir.dialects import func

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.expr import CHECK, Expr
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.tensor import Call, Computed, Graph, Prepared, Tensor, in_order
from mlirpipe.index_ir.views import inline_views
from mlirpipe.index_ir.writer import Writer
from mlirpipe.mlir import builder, rewriting
from mlirpipe.mlir.builder import create, tensor_type
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import LocatedError, fused_location, origin_of

_CHEAP_TO_COPY = ("arith.constant", "tensor.empty")
# What upstream can and cannot turn into loops.
_WITH_LOOPS = ("linalg.", "tensor.", "scf.", "affine.", "arith.", "math.", CHECK)
_WITHOUT_LOOPS = ("linalg.winograd", "tensor.gather", "tensor.scatter")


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


def argument_attributes(function: ir.Operation) -> list[ir.DictAttr]:
    if "arg_attrs" in function.attributes:
        return list(function.attributes["arg_attrs"])
    return [ir.DictAttr.get({})] * len(body(function).arguments)


def mark_argument(function: ir.Operation, position: int, marks: dict[str, ir.Attribute]) -> None:
    everyone = argument_attributes(function)
    old = {entry.name: entry.attr for entry in everyone[position]}
    everyone[position] = ir.DictAttr.get(old | marks)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(everyone)


def append_arguments(function: ir.Operation, types: Sequence[ir.Type]) -> list[ir.Value]:
    block, marks = body(function), argument_attributes(function)
    added = [block.add_argument(kind, function.location) for kind in types]
    results = function.attributes["function_type"].value.results
    signature = ir.FunctionType.get([argument.type for argument in block.arguments], results)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(marks + [ir.DictAttr.get({})] * len(added))
    return added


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


def read_function(function: ir.Operation, isolates: bool = True) -> Graph:
    """The graph of `function`. An op with no index expression first moves to an opaque kernel."""
    reader, symbols = Reader(), ir.SymbolTable(function.parent)
    with blaming(function):
        if len(function.regions[0].blocks) != 1:
            raise UnreadableError("it has more than one block")
        arguments = [Tensor(*_described(value.type)) for value in body(function).arguments]
    described = zip(body(function).arguments, arguments, argument_attributes(function), strict=True)
    for value, argument, marks in described:
        argument.is_constant, argument.is_exact = attrs.CONSTANT in marks, attrs.EXACT in marks
        _bind(reader, value, argument)
    *ops, terminator = (op.operation for op in body(function).operations)
    checks = []
    for op in ops:
        with blaming(op):
            if op.name == CHECK:
                checks.append((reader.scalar(op.operands[0]), op))
            else:
                _read_or_isolate(reader, op, symbols, isolates)
    with blaming(terminator):
        results = [_as_tensor(reader, value, terminator) for value in terminator.operands]
    for condition, op in checks:
        results[:1] = [_checked(result, condition, op) for result in results[:1]]
    graph = Graph(arguments, results, attrs.EXACT in function.attributes)
    inline_views(graph)
    return graph


def signature(function: ir.Operation) -> tuple[list[Tensor], list[Tensor]]:
    """The arguments and the results."""
    kinds = function.attributes["function_type"].value
    marked = zip(kinds.inputs, argument_attributes(function), strict=True)
    with blaming(function):
        arguments = [Tensor(*_described(kind), attrs.CONSTANT in marks) for kind, marks in marked]
        return arguments, [Tensor(*_described(kind)) for kind in kinds.results]


def _described(kind: ir.Type) -> tuple[list[int], str]:
    """A shape and an element type. A scalar is a tensor of rank 0."""
    if isinstance(kind, ir.ShapedType):
        return attrs.static_shape(kind), attrs.dtype_of(kind.element_type)
    return [], attrs.dtype_of(kind)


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
        callee, operands = symbols[op.attributes["callee"].value].operation, list(op.operands)
        if attrs.KERNEL not in callee.attributes:
            raise UnreadableError("only calls that can be inlined are supported")
    else:
        try:
            return reader.read(op)
        except UnreadableError as error:
            if not (isolates and op.results and _runs_as_loops(op)):
                raise error from None
        callee, operands = _isolate(op, symbols)
    tensors = [_as_tensor(reader, value, op) for value in operands]
    call = Call(builder.name_of(callee), tensors, reader.origins(op))
    for value in op.results:
        _bind(
            reader,
            value,
            call.add_result(*_described(value.type), attrs.CONSTANT in callee.attributes),
        )


def _runs_as_loops(op: ir.Operation) -> bool:
    names = [inner.name for inner in walk(op)]
    has_loops = (n.startswith(_WITH_LOOPS) and not n.startswith(_WITHOUT_LOOPS) for n in names)
    return op.name != "arith.constant" and all(has_loops)


def _isolate(op: ir.Operation, symbols: ir.SymbolTable) -> tuple[ir.Operation, list[ir.Value]]:
    """A kernel that does what `op` does, and the values to call it with."""
    block = op.block
    used = dict.fromkeys(value for inner in walk(op) for value in inner.operands)
    outside = [value for value in used if _block_of(value) == block]
    copied = [v for v in outside if getattr(v.owner, "name", "") in _CHEAP_TO_COPY]
    copied = [value for value in copied if len(value.owner.operands) == 0]
    operands = [value for value in outside if value not in copied]
    for value in op.results:
        _described(value.type)
    for constant in walk(op, "arith.constant"):
        attrs.inline_resource(constant)
    with op.location:
        types = [tensor_type(*_described(value.type)) for value in operands]
        with ir.InsertionPoint(op.parent):
            kernel = new_kernel(op.name.replace(".", "_"), types, symbols, attrs.OPAQUE)
        with ir.InsertionPoint(body(kernel)):
            inside = {value: value.owner.clone().results[0] for value in copied}
            for value, argument in zip(operands, body(kernel).arguments, strict=True):
                inside[value] = _unwrapped(argument, value.type)
            clone = op.clone()
            for inner in walk(clone):
                for position, value in enumerate(list(inner.operands)):
                    inner.operands[position] = inside.get(value, value)
            builder.finish_function(kernel, list(map(_wrapped, clone.results)))
    return kernel, operands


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
        return value
    value = create("tensor.extract", value.type.element_type, [value])
    return value if value.type == wanted else create("arith.index_cast", wanted, [value])


def new_kernel(
    name: str, inputs: list[ir.Type], symbols: ir.SymbolTable, *marks: str
) -> ir.Operation:
    """An empty kernel function. If `name` is taken, it gets a number."""
    kernel = builder.new_function(name, inputs, attrs.KERNEL, "no_inline", *marks)
    symbols.insert(kernel)
    return kernel


def write_kernel(name: str, graph: Graph, symbols: ir.SymbolTable, *marks: str) -> ir.Operation:
    types = [tensor_type(argument.shape, argument.dtype) for argument in graph.arguments]
    kernel = new_kernel(name, types, symbols, *marks)
    for position, argument in enumerate(graph.arguments):
        if argument.is_constant:
            mark_argument(kernel, position, {attrs.CONSTANT: ir.UnitAttr.get()})
    with ir.InsertionPoint(body(kernel)):
        writer = Writer(dict(zip(graph.arguments, body(kernel).arguments, strict=True)))
        builder.finish_function(kernel, writer.write(graph.results))
    return kernel


def replace_body(function: ir.Operation, graph: Graph, names_ops: bool = True) -> None:
    """Make `function`, whose signature stays, compute `graph`."""
    block = body(function)
    *old, terminator = (op.operation for op in block.operations)
    with ir.InsertionPoint(terminator), terminator.location:
        arguments = dict(zip(graph.arguments, map(_wrapped, block.arguments), strict=True))
        written = Writer(arguments, names_ops).write(graph.results)
        results = zip(written, terminator.operands, strict=True)
        returned = [_unwrapped(value, wanted.type) for value, wanted in results]
        for position, value in enumerate(returned):
            terminator.operands[position] = value
    rewriting.erase(*old)


def replace_kernel(kernel: ir.Operation, graph: Graph) -> None:
    """As `replace_body`, for a graph that a schedule has rewritten. It may have new arguments."""
    for argument in graph.arguments[len(body(kernel).arguments) :]:
        assert isinstance(argument, Prepared)
        _add_prepared_argument(kernel, graph, argument.source)
    replace_body(kernel, graph, names_ops=False)


def _add_prepared_argument(kernel: ir.Operation, graph: Graph, tensor: Computed) -> None:
    sources = [source for source in in_order([tensor]) if source in graph.arguments]
    positions = [graph.arguments.index(source) for source in sources]
    name, symbols = builder.name_of(kernel), ir.SymbolTable(kernel.parent)
    with ir.InsertionPoint(kernel), fused_location(tensor.origins):
        preparer = write_kernel(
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
            new = func.CallOp([r.type for r in call.results], name, [*call.operands, prepared])
        for old, result in zip(call.results, new.results, strict=True):
            old.replace_all_uses_with(result)
        rewriting.erase(call)
