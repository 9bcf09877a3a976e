"""Writes groups of tensors as kernels, and puts calls in their place."""

from torch_mlir import ir

from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import axes, function_writer, integers, scalar, structure
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.contraction import contraction_of
from mlirpipe.index_ir.expr import Expr, Guard, Load, Reduce, find, outer_reductions
from mlirpipe.index_ir.quantized import is_widened_bf16
from mlirpipe.index_ir.tensor import (
    Call,
    CallResult,
    Computed,
    Graph,
    Tensor,
    reshaped,
    storage_of,
)
from mlirpipe.mlir import builder
from mlirpipe.mlir.locations import Origin, fused_location
from mlirpipe.passes.forming import attention_dims
from mlirpipe.passes.forming.causal import propagate_mask
from mlirpipe.passes.forming.grouping import Group
from mlirpipe.passes.forming.recurrences import stepped_through, with_offsets_as_symbols
from mlirpipe.sizes import value_of

RESULT = "result"
"""The name of the last tensor of every kernel."""
_SHORT_AXES = (2, 4, 8)
"""Extents that divide a vector, so that each of its lanes knows its place."""


def outline_groups(graph: Graph, groups: list[Group], caller: ir.Operation, *marks: str) -> None:
    symbols = ir.SymbolTable(caller.parent)
    with ir.InsertionPoint(caller):
        steps = stepped_through(groups) if attrs.CONSTANT not in marks else set()
        needed = set(map(storage_of, graph.pinned()))
        needed |= {t for group in groups for each in group for t in each.operands if t not in group}
        tied = _looking_up_tied_tables([tensor for group in groups for tensor in group])
        for group in groups:
            results = [group[-1], *(tensor for tensor in group[:-1] if tensor in needed)]
            own = (*marks, *sorted({mark for tensor, mark in tied if tensor in group}))
            _outline(graph, group, results, symbols, own, steps)


def _looking_up_tied_tables(tensors: list[Computed]) -> list[tuple[Computed, str]]:
    """Each with the mark that says how a matmul reads its table."""
    narrow = [(t, x) for t in tensors for x in t.loads if x.dtype in ("bf16", "i8")]
    rows = [(t, storage_of(x.tensor)) for t, x in narrow if x.children and x.tensor.is_constant]
    tables, marks = {table for _, table in rows}, dict[Tensor, str]()
    readers = (t for t in tensors if not tables.isdisjoint(map(storage_of, t.operands)))
    for product in filter(None, map(contraction_of, readers)):
        inputs, weights = product.lhs, product.rhs
        if is_widened_bf16(inputs.element) and is_widened_bf16(weights.element):
            marks[storage_of(weights.tensor)] = attrs.TIED
        elif weights.load.dtype == "i8" and not (inputs.is_byte or weights.load.children):
            marks[storage_of(weights.tensor)] = attrs.TIED_TO_FLOATS
    return [(tensor, marks[table]) for tensor, table in rows if table in marks]


def _outline(
    graph: Graph,
    group: Group,
    results: Group,
    symbols: ir.SymbolTable,
    marks: tuple[str, ...],
    steps: set[Tensor],
) -> None:
    """Write `group` as a kernel, and make `results` those of a call to that."""
    kind = structure.kind_of(group)
    if kind == "attention" and not graph.is_exact:
        propagate_mask(group)
    offsets = with_offsets_as_symbols(group, steps)
    kernel, operands = detached(group, results)
    is_filter = kind == "convolution" and any(
        t.is_constant and graph.must_be_exact(t) for t in operands
    )
    is_narrow = any(t.dtype in ("i8", "bf16") for t in operands)
    is_quantized = is_narrow and kind in ("matmul", "convolution")
    if is_filter or (graph.is_exact and (kind.startswith("attention") or is_quantized)):
        marks = (*marks, attrs.EXACT)
    origins = _heaviest_first(group)
    with fused_location(origins):
        name = "fold" if attrs.CONSTANT in marks else kind
        function, sizes = function_writer.write_kernel(name, kernel, symbols, *marks)
    sizes = [value_of(size, offsets) if offsets else size for size in sizes]
    call = Call(builder.name_of(function), operands, origins, sizes)
    for tensor, inner in zip(results, kernel.results, strict=True):
        result = call.add_result(inner.shape, tensor.dtype, attrs.CONSTANT in marks)
        if tensor.dtype == "i8" and integers.bounds(tensor.body) == integers.SYMMETRIC_BYTE:
            result.bounds = integers.SYMMETRIC_BYTE
        tensor.name, tensor.body = "", result.load_flat(ix.linearize(tensor.indices, tensor.shape))


def _heaviest_first(group: Group) -> list[Origin]:
    reductions = outer_reductions(tensor.body for tensor in group)
    origins = [r.origin for r in reductions] + [o for tensor in group[::-1] for o in tensor.origins]
    return [origin for origin in dict.fromkeys(origins) if origin != Origin()]


def detached(group: Group, results: Group) -> tuple[Graph, list[Tensor]]:
    """`group` as a graph of its own, and the tensors to call it with.

    Its shapes follow from its accesses alone, so kernels that do the same come out the same.
    """
    kind = structure.kind_of(group)
    merged = attention_dims.merged(group) if kind == "attention" else group
    tensors = [Computed(tensor.axes, tensor.body, tensor.origins) for tensor in merged]
    if len(group) == 1 or kind in ("convolution", "pooling"):
        tensors[-1] = _with_merged_axes(tensors[-1])
    inside: dict[Tensor, Tensor] = dict(zip(group, tensors, strict=True))
    outer: dict[Tensor, list[Load]] = {}
    for load in (load for tensor in tensors for load in tensor.loads if load.tensor not in inside):
        outer.setdefault(load.tensor, []).append(load)
    operands: list[Tensor] = []
    for tensor, loads in outer.items():
        shape, storage = tensor.shape, storage_of(tensor)
        if all(load.address.is_linear for load in loads):
            shape = axes.linear_shape([load.address for load in loads], tensor.size)
        inside[tensor] = Tensor(shape, tensor.dtype, storage.is_constant)
        inside[tensor].bounds = storage.bounds if isinstance(storage, CallResult) else None
        operands.append(reshaped(storage, shape, _origins_of(storage) or group[-1].origins[:1]))

    def redirect(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.tensor not in inside:
            return None
        new = inside[node.tensor]
        return (
            new.load(node.indices)
            if new.shape == node.tensor.shape
            else new.load_flat(node.address)
        )

    for position, tensor in enumerate(tensors):
        tensor.name, tensor.body = f"stage{position}", scalar.rewrite(tensor.body, {}, redirect)
    tensors[-1].name = RESULT
    return Graph([inside[tensor] for tensor in outer], [inside[t] for t in results]), operands


def _origins_of(tensor: Tensor) -> list[Origin]:
    return tensor.call.origins[:1] if isinstance(tensor, CallResult) else []


def _with_merged_axes(tensor: Computed) -> Computed:
    def merge(node: Expr) -> Expr | None:
        return axes.merge_reduction_axes(node) if isinstance(node, Reduce) else None

    # A window stays apart from the channels, so that a schedule can still tell them.
    if structure.kind_of([tensor]) not in ("convolution", "pooling"):
        tensor.body = scalar.rewrite(tensor.body, {}, merge)
    # A result that only repeats or rearranges its operand has not been split by fusion.
    while structure.only_moves_data(tensor) and (
        split := axes.split_divided(tensor.axes, [tensor.body])
    ):
        tensor = axes.regrouped(tensor, split)
    kept = [axis for axis in tensor.axes if axis.extent != 1]
    return _with_a_long_last_axis(
        axes.regrouped(tensor, axes.merge_contiguous(kept, [tensor.body]))
    )


def _with_a_long_last_axis(tensor: Computed) -> Computed:
    """Merge a short last axis into the one before, or most lanes of a vector would be idle."""
    if (
        len(tensor.axes) < 2
        or tensor.shape[-1] not in _SHORT_AXES
        or outer_reductions([tensor.body])
    ):
        return tensor
    *outer, before, last = tensor.axes
    large = [load for load in tensor.loads if last in load.axes]
    merged, values = axes.merge_contiguous([before, last], large)
    # Parts that are computed and then interleaved, as those of complex numbers, load nothing by it.
    interleaves = any(last in guard.axes for guard in find(tensor.body, Guard))
    is_worth = large or (interleaves and not structure.only_moves_data(tensor))
    return axes.regrouped(tensor, ((*outer, *merged), values)) if is_worth else tensor
