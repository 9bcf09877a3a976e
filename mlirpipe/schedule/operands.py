"""Transform ops that copy the operands of a kernel into the order in which it reads them."""

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import scalar, structure
from mlirpipe.index_ir.contraction import Contraction, contractions_along_last_axis
from mlirpipe.index_ir.expr import Expr, Load
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.tensor import Computed, Graph, Prepared
from mlirpipe.runtime.rounding import ceil_div
from mlirpipe.schedule.transform_ops import graph_rewrite


def tensor_named(graph: Graph, name: str) -> Computed:
    found = [tensor for tensor in structure.stages(graph) if tensor.name == name]
    if not found:
        raise CompileError(f"the kernel has no stage '{name}'")
    return found[0]


@graph_rewrite("pack")
def pack(graph: Graph, stage: str = "result", width: int = 0) -> None:
    """Copy the weights of a stage's contractions into new stages, `<stage>.operand0` and so on.

    Their layout is [batch, N / width, K, width], or with a `width` of 0, [batch, K, N], which
    `fuse_into_containing_op` can cut into panels.
    """
    if width < 0:
        raise CompileError(f"mlirpipe.pack needs a width of 0 or more, not {width}")
    reader = tensor_named(graph, stage)
    replacements: dict[Expr, Expr] = {}
    # An earlier schedule may have packed them already, and a name must find one stage.
    first = sum(tensor.name.startswith(f"{stage}.operand") for tensor in structure.stages(graph))
    for number, contraction in enumerate(contractions_along_last_axis(reader), first):
        packed, indices = _packed(contraction, width)
        packed.name = f"{stage}.operand{number}"
        replacements[contraction.rhs.narrow] = packed.load(indices)
    reader.body = scalar.replace(reader.body, replacements)


def _packed(contraction: Contraction, width: int) -> tuple[Computed, list[Index]]:
    weight, origins = contraction.rhs.narrow, [contraction.reduction.origin]
    *outer, last = contraction.axes
    outer = [axis for axis in outer if axis in weight.axes]
    k = [axis for axis in contraction.reduction.over if axis in weight.axes]
    if not width:
        order = [*outer, *k, last]
        return Computed.over(order, weight, origins), [axis.index for axis in order]
    panel, column = Axis(ceil_div(last.extent, width)), Axis(width)
    # Columns beyond the edge repeat the last one. They are never stored as results.
    source = (panel.index * width + column.index).clamp(0, last.extent - 1)
    element = scalar.rewrite(weight, {last: source})
    before, after = ([axis.index for axis in axes] for axes in (outer, k))
    packed = Computed.over([*outer, panel, *k, column], element, origins)
    return packed, [*before, last.index // width, *after, last.index % width]


def hoistable(graph: Graph) -> list[Computed]:
    """The tensors that depend on weights alone, and that the others read."""
    varying = [tensor for tensor in structure.stages(graph) if not _can_hoist(tensor, graph)]
    operands = dict.fromkeys(operand for tensor in varying for operand in tensor.operands)
    return [t for t in operands if isinstance(t, Computed) and _can_hoist(t, graph)]


def _can_hoist(tensor: Computed, graph: Graph) -> bool:
    return tensor.is_constant and tensor not in graph.results


@graph_rewrite("hoist_constants")
def hoist_constants(graph: Graph) -> None:
    """Move the stages that depend on weights alone into constant kernels, which run once.

    The kernel gains an argument for each, marked with `mlirpipe.prepared_by`.
    """
    given = {tensor: Prepared(tensor) for tensor in hoistable(graph)}

    def redirect(node: Expr) -> Expr | None:
        if isinstance(node, Load) and isinstance(node.tensor, Computed) and node.tensor in given:
            return given[node.tensor].load(node.indices)
        return None

    for tensor in structure.stages(graph):
        if not _can_hoist(tensor, graph):
            tensor.body = scalar.rewrite(tensor.body, {}, redirect)
    graph.arguments += given.values()
