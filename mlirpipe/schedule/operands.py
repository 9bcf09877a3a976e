"""Transform ops that rearrange a contraction: they copy its operands, or cut its K in chunks."""

from collections.abc import Sequence

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import scalar, structure
from mlirpipe.index_ir.axes import merge_reduction_axes
from mlirpipe.index_ir.contraction import (
    Contraction,
    contractions_along_last_axis,
    factors,
    for_every_choice,
)
from mlirpipe.index_ir.expr import Expr, Load, Reduce, find, identity, outer_reductions, reduce
from mlirpipe.index_ir.index import Axis, Index, constant
from mlirpipe.index_ir.quantized import widens
from mlirpipe.index_ir.tensor import Computed, Graph, Prepared
from mlirpipe.mlir.locations import Origin
from mlirpipe.rounding import ceil_div
from mlirpipe.schedule.transform_ops import graph_rewrite
from mlirpipe.sizes import Size


def tensor_named(graph: Graph, name: str) -> Computed:
    found = [tensor for tensor in structure.stages(graph) if tensor.name == name]
    if not found:
        raise CompileError(f"the kernel has no stage '{name}'")
    return found[0]


@graph_rewrite("pack")
def pack(graph: Graph, stage: str = "result", width: int = 0) -> None:
    """Copy the weights of a stage's contractions into new stages, `<stage>.operand0` and so on.

    Their layout is [batch, N / width, K, width], or with a `width` of 0, [batch, K, N], which
    `fuse_into_containing_op` can cut into panels. Quantised weights stay narrow in panels: their
    integers and scales are each copied, and not the floats that they stand for.
    """
    if width < 0:
        raise CompileError(f"mlirpipe.pack needs a width of 0 or more, not {width}")
    reader = tensor_named(graph, stage)
    replacements: dict[Expr, Expr] = {}
    # An earlier schedule may have packed them already, and a name must find one stage.
    first = sum(tensor.name.startswith(f"{stage}.operand") for tensor in structure.stages(graph))
    for contraction in contractions_along_last_axis(reader):
        parts = [contraction.rhs.narrow]
        if width and contraction.rhs.can_be_packed_once and widens(parts[0]):
            parts = list(loads_along_sum(parts[0], contraction))
        for part in parts:
            replacements[part] = packed = in_panels(part, contraction, width)
            assert isinstance(packed.tensor, Computed)
            packed.tensor.name = f"{stage}.operand{first + len(replacements) - 1}"
    reader.body = scalar.replace(reader.body, replacements)


def loads_along_sum(weight: Expr, contraction: Contraction) -> list[Load]:
    """The loads in `weight` that vary along both K and N, and so are worth packing."""
    last, over = contraction.axes[-1], contraction.reduction.over
    loads = [load for load in find(weight, Load) if not load.children or for_every_choice(load)]
    return [load for load in loads if last in load.axes and not load.axes.isdisjoint(over)]


def in_panels(weight: Expr, contraction: Contraction, width: int) -> Load:
    """The load of `weight` from a packed copy."""
    origins = [contraction.reduction.origin]
    *outer, last = contraction.axes
    outer = [axis for axis in outer if axis in weight.axes]
    k = [axis for axis in contraction.reduction.over if axis in weight.axes]
    if not width:
        order = [*outer, *k, last]
        return Computed.over(order, weight, origins).load(axis.index for axis in order)
    return panels_of(weight, outer, last, k, width, origins)


def panels_of(
    weight: Expr,
    outer: list[Axis],
    last: Axis,
    k: list[Axis],
    width: int,
    origins: list[Origin],
    inner: Sequence[Axis] = (),
) -> Load:
    """A load of `weight` from a copy as [outer, panels, k, `width` columns, inner]."""
    panel, column = Axis(ceil_div(last.extent, width)), Axis(width)
    # Columns beyond the edge repeat the last one. They are never stored as results.
    source = (panel.index * width + column.index).clamp(0, last.extent - 1)
    before, after = ([axis.index for axis in axes] for axes in (outer, k))
    if stack := for_every_choice(weight):
        weight, axis, choice = stack
        outer = [each for each in outer if each in weight.axes]
        before, outer = [choice, *(each.index for each in outer)], [axis, *outer]
    element = scalar.rewrite(weight, {last: source})
    packed = Computed.over([*outer, panel, *k, column, *inner], element, origins)
    within = [last.index % width, *(axis.index for axis in inner)]
    return packed.load([*before, last.index // width, *after, *within])


@graph_rewrite("pack_inputs")
def pack_inputs(graph: Graph, stage: str = "result", widen: bool = False) -> None:
    """Copy the other operand of a stage's contractions into `<stage>.inputs`: [batch, M, K].

    With `widen`, the copy has the type of the sum. That of an image under a window keeps its shape.
    """
    reader, copies = tensor_named(graph, stage), list[Computed]()
    for contraction in contractions_along_last_axis(reader):
        element = contraction.lhs.element if widen else contraction.lhs.narrow
        origins, load = [contraction.reduction.origin], contraction.lhs.load
        if widen and contraction.is_windowed and contraction.lhs.is_load:
            order, place = list(map(Axis, load.tensor.shape)), list(load.indices)
            source = scalar.replace(element, {load: load.tensor.load(a.index for a in order)})
        else:
            axes = (*contraction.axes, *contraction.reduction.over)
            order = [axis for axis in axes if axis in element.axes]
            source, place = element, [axis.index for axis in order]
        # The two products of a gated MLP read one copy, so that each input is broadcast once.
        copy = next((each for each in copies if _holds(each, order, source)), None)
        if copy is None:
            copy = Computed.over(order, source, origins)
            copy.name = f"{stage}.inputs{len(copies) or ''}"
            copies.append(copy)
        packed = scalar.replace(contraction.reduction, {element: copy.load(place)})
        reader.body = scalar.replace(reader.body, {contraction.reduction: packed})


def _holds(copy: Computed, axes: list[Axis], element: Expr) -> bool:
    is_alike = list(copy.shape) == [axis.extent for axis in axes]
    return is_alike and copy.at([axis.index for axis in axes]) is element


@graph_rewrite("split_k")
def split_k(graph: Graph, size: int, stage: str = "result") -> None:
    """Sum the outermost loop of a stage's contractions in chunks of `size` steps.

    New stages, `<stage>.chunks0` and so on, hold the whole chunks' sums, along their first
    dim. The stage adds those up, and does the steps that are left.
    """
    reader = tensor_named(graph, stage)
    sums = [each for each in outer_reductions([reader.body]) if factors(each)]
    if size < 1 or not sums:
        raise CompileError("mlirpipe.split_k needs a contraction, and a size of 1 or more")
    for number, whole in enumerate(sums):
        reduction = merge_reduction_axes(whole)
        if not reduction.over[0].extent < size:
            total = _in_chunks(reader, reduction, size, f"{stage}.chunks{number}")
            reader.body = scalar.replace(reader.body, {whole: total})


def _in_chunks(reader: Computed, reduction: Reduce, size: int, name: str) -> Expr:
    assert reduction.combining is not None
    (combiner, term), (k, *inner), origin = reduction.combining, reduction.over, reduction.origin

    def part(start: Index, steps: Size) -> Expr:
        step = Axis(steps)
        over = [axis for axis in (step, *inner) if axis.extent != 1]
        piece = scalar.rewrite(term, {k: start + step.index})
        return reduce(combiner, over, piece, origin) if over else piece

    chunk, left = Axis(k.extent // size), k.extent % size
    chunks = Computed.over([chunk, *reader.axes], part(chunk.index * size, size), [origin])
    chunks.name = name
    total: Expr = chunks.load([chunk.index, *reader.indices])
    total = reduce(combiner, [chunk], total, origin) if chunk.extent != 1 else total
    others = [part(constant(k.extent - left), left)] if left != 0 else []
    if reduction.inits[0] is not identity(combiner, reduction.dtype):
        others.append(reduction.inits[0])
    for other in others:
        total = scalar.binary(combiner, total, other, origin)
    return total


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
