"""Writes a graph as a new kernel, or as the new body of a function."""

from collections.abc import Mapping, Sequence

from torch_mlir import ir
from torch_mlir.dialects import func, linalg

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir.signatures import (
    append_arguments,
    append_sizes,
    mark_argument,
    mark_result,
    split_operands,
)
from mlirpipe.index_ir.symbols import (
    data_arguments,
    own_symbols,
    shape_marks,
)
from mlirpipe.index_ir.tensor import Computed, Graph, Prepared, Tensor, in_order
from mlirpipe.index_ir.writer import Writer, as_type
from mlirpipe.mlir import builder, rewriting
from mlirpipe.mlir.builder import create, tensor_type
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import fused_location
from mlirpipe.sizes import Size, value_of


def cast_index(value: ir.Value, wanted: ir.Type) -> ir.Value:
    return value if value.type == wanted else create("arith.index_cast", wanted, [value])


def wrapped(value: ir.Value) -> ir.Value:
    if isinstance(value.type, ir.ShapedType):
        return value
    if isinstance(value.type, ir.IndexType):
        value = create("arith.index_cast", builder.element_type("i64"), [value])
    return create("tensor.from_elements", ir.RankedTensorType.get([], value.type), [value])


def unwrapped(value: ir.Value, wanted: ir.Type) -> ir.Value:
    if isinstance(wanted, ir.ShapedType):
        return as_type(value, wanted)
    return cast_index(create("tensor.extract", value.type.element_type, [value]), wanted)


def empty_kernel(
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
        if argument.bounds:
            described[attrs.BOUNDS] = ir.DenseI64ArrayAttr.get(list(argument.bounds))
        if described:
            mark_argument(kernel, position, described)
    append_sizes(kernel, count)
    return kernel


def finish_kernel(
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
    kernel = empty_kernel(name, graph.arguments, renamed, len(sizes), symbols, *marks)
    with ir.InsertionPoint(body(kernel)):
        arguments = dict(zip(graph.arguments, body(kernel).arguments, strict=False))
        results = Writer(arguments, symbols=renamed).write(graph.results)
        finish_kernel(kernel, results, [result.shape for result in graph.results], renamed)
    return kernel, sizes


def write_overwriting_kernel(
    target: Tensor, symbols: ir.SymbolTable
) -> tuple[ir.Operation, list[Size]]:
    """A kernel that copies its second operand over its first, both with the shape of `target`."""
    renamed, sizes = own_symbols(list(target.shape))
    kernel = empty_kernel("update", [target, target], renamed, len(sizes), symbols, attrs.OPAQUE)
    old, new, *_ = body(kernel).arguments
    with ir.InsertionPoint(body(kernel)):
        finish_kernel(kernel, [linalg.copy(new, outs=[old])], [target.shape], renamed)
    mark_as_update(kernel)
    return kernel, sizes


def mark_as_update(kernel: ir.Operation) -> None:
    """Mark a kernel as writing into its first operand. It only copies, so it needs no schedule."""
    mark_result(kernel, 0, {attrs.UPDATES: builder.integer_attribute(0)})
    kernel.attributes[attrs.SCHEDULED] = ir.UnitAttr.get()


def replace_body(function: ir.Operation, graph: Graph, names_ops: bool = True) -> None:
    """Make `function`, whose signature stays, compute `graph`."""
    block = body(function)
    *old, terminator = (op.operation for op in block.operations)
    with ir.InsertionPoint(terminator), terminator.location:
        given = (wrapped(value) for value, _ in data_arguments(function))
        arguments = dict(zip(graph.arguments, given, strict=True))
        written = Writer(arguments, names_ops).write(graph.results)
        results = zip(written, terminator.operands, strict=True)
        returned = [unwrapped(value, wanted.type) for value, wanted in results]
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
