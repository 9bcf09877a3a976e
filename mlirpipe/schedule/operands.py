"""Transform ops that copy the operands of a kernel into the order in which it reads them."""

from torch_mlir import ir
from torch_mlir.dialects import func

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, scalar, structure
from mlirpipe.index_ir.expr import Expr, Load, Reduce, outer_reductions
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.tensor import Computed, Graph, Tensor, in_order
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import fused_location
from mlirpipe.schedule.transform_ops import transform_op


def stage_named(graph: Graph, name: str) -> Computed:
    found = [stage for stage in structure.stages(graph) if stage.name == name]
    if not found:
        raise CompileError(f"the kernel has no stage '{name}'")
    return found[0]


def reused_operands(stage: Computed) -> list[tuple[Reduce, Load]]:
    """The loads in a sum of products that run along the stage's last axis, and are weights."""
    found = []
    for reduction in outer_reductions([stage.body]) if stage.axes else ():
        along = [load for load in structure.factors(reduction) or () if stage.axes[-1] in load.axes]
        if len(along) == 2:
            along = [load for load in along if load.axes < along[0].axes | along[1].axes]
        found += [(reduction, load) for load in along[-1:]]
    return found


def pack_operands(graph: Graph, stage: str, width: int) -> None:
    reader = stage_named(graph, stage)
    replacements: dict[Expr, Expr] = {}
    for number, (reduction, load) in enumerate(reused_operands(reader)):
        packed, indices = _packed(reader, reduction, load, width)
        packed.name = f"{stage}.operand{number}"
        replacements[load] = packed.load(indices)
    reader.body = scalar.replace(reader.body, replacements)


def _packed(
    reader: Computed, reduction: Reduce, load: Load, width: int
) -> tuple[Computed, list[Index]]:
    *outer, last = reader.axes
    outer = [axis for axis in outer if axis in load.axes]
    depth = [axis for axis in reduction.over if axis in load.axes]
    origins = [reduction.origin]
    if not width:
        order = [*outer, *depth, last]
        return Computed.over(order, load, origins), [axis.index for axis in order]
    panel, column = Axis(-(-last.extent // width)), Axis(width)
    # Columns beyond the edge repeat the last one. They are never stored as results.
    source = (panel.index * width + column.index).clamp(0, last.extent - 1)
    packed = Computed.over(
        [*outer, panel, *depth, column], scalar.rewrite(load, {last: source}), origins
    )
    before, after = ([axis.index for axis in axes] for axes in (outer, depth))
    return packed, [*before, last.index // width, *after, last.index % width]


@transform_op("pack", consumes=False)
def pack(kernel: ir.Operation, stage: str = "result", width: int = 0) -> None:
    """Copy the weights of a stage's contractions into new stages, `<stage>.operand0` and so on.

    Their layout is [batch, columns / width, depth, width], or with a `width` of 0,
    [batch, depth, columns], which `fuse_into_containing_op` can cut into panels.
    """
    graph = functions.read_function(kernel)
    pack_operands(graph, stage, width)
    functions.replace_body(kernel, graph)


def hoistable(graph: Graph) -> list[Computed]:
    """The stages that depend on weights alone, and that the others read."""
    varying = [stage for stage in structure.stages(graph) if not _is_prepared(stage, graph)]
    operands = dict.fromkeys(operand for stage in varying for operand in stage.operands)
    return [t for t in operands if isinstance(t, Computed) and _is_prepared(t, graph)]


def _is_prepared(stage: Computed, graph: Graph) -> bool:
    return stage.is_constant and stage not in graph.results


def hoist_stages(graph: Graph) -> None:
    given = {t: Tensor(t.shape, t.dtype, is_constant=True) for t in hoistable(graph)}

    def redirect(node: Expr) -> Expr | None:
        if isinstance(node, Load) and isinstance(node.tensor, Computed) and node.tensor in given:
            return given[node.tensor].load(node.indices)
        return None

    for stage in structure.stages(graph):
        if not _is_prepared(stage, graph):
            stage.body = scalar.rewrite(stage.body, {}, redirect)
    graph.arguments += given.values()


@transform_op("hoist_constants", consumes=False)
def hoist_constants(kernel: ir.Operation) -> None:
    """Move the stages that depend on weights alone into constant kernels, which run once.

    The kernel gains an argument for each, marked with `mlirpipe.prepared_by`.
    """
    graph, symbols = functions.read_function(kernel), ir.SymbolTable(kernel.parent)
    marks = functions.argument_attributes(kernel)
    calls = [
        c
        for c in walk(kernel.parent, "func.call")
        if c.attributes["callee"].value == builder.name_of(kernel)
    ]
    for stage in hoistable(graph):
        sources = [tensor for tensor in in_order([stage]) if tensor in graph.arguments]
        positions = [graph.arguments.index(source) for source in sources]
        with ir.InsertionPoint(kernel), fused_location(stage.origins):
            name = f"{builder.name_of(kernel)}_weights"
            preparer = functions.write_kernel(
                name, Graph(sources, [stage]), symbols, attrs.CONSTANT
            )
        kind, callee = builder.tensor_type(stage.shape, stage.dtype), builder.name_of(preparer)
        body(kernel).add_argument(kind, kernel.location)
        mark = {
            attrs.CONSTANT: ir.UnitAttr.get(),
            attrs.PREPARED_BY: ir.FlatSymbolRefAttr.get(callee),
            attrs.PREPARED_FROM: ir.DenseI64ArrayAttr.get(positions),
        }
        marks.append(ir.DictAttr.get(mark))
        calls = [_with_prepared_operand(call, callee, kind, positions) for call in calls]
    hoist_stages(graph)
    signature = kernel.attributes["function_type"].value
    inputs = [argument.type for argument in body(kernel).arguments]
    kernel.attributes["function_type"] = ir.TypeAttr.get(
        ir.FunctionType.get(inputs, signature.results)
    )
    kernel.attributes["arg_attrs"] = ir.ArrayAttr.get(marks)
    functions.replace_body(kernel, graph)


def _with_prepared_operand(
    call: ir.Operation, preparer: str, kind: ir.Type, positions: list[int]
) -> ir.Operation:
    with ir.InsertionPoint(call), call.location:
        prepared = func.CallOp([kind], preparer, [call.operands[p] for p in positions]).result
        types = [result.type for result in call.results]
        new = func.CallOp(types, call.attributes["callee"].value, [*call.operands, prepared])
    for old, result in zip(call.results, new.results, strict=True):
        old.replace_all_uses_with(result)
    call.erase()
    return new.operation
