"""Fuses each op into the one that reads it, wherever that repeats no work."""

from collections import defaultdict
from dataclasses import dataclass

from torch_mlir import ir

from mlirpipe.index_ir import axes, functions, scalar
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.attention import without_mask
from mlirpipe.index_ir.expr import (
    Constant,
    Expr,
    Load,
    Reduce,
    find,
    identity,
    nodes,
    outer_reductions,
)
from mlirpipe.index_ir.index import extent
from mlirpipe.index_ir.tensor import Computed, Graph, Tensor
from mlirpipe.index_ir.views import inline
from mlirpipe.mlir.context import run_upstream, walk
from mlirpipe.passes.forming import hand_written
from mlirpipe.passes.forming.narrow import keep_narrow
from mlirpipe.passes.forming.skipping import EPILOGUE, Skips
from mlirpipe.passes.forming.stacks import read_stacks_in_place
from mlirpipe.passes.forming.tm_tensor import expand_tm_tensor_ops
from mlirpipe.passes.name_sizes import name_sizes
from mlirpipe.pipeline.graph_pass import GraphPass
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.sizes import TYPICAL, Size, is_static, typical

_CHEAP_OPS = ("arith.negf", "arith.addf", "arith.subf", "arith.mulf")
_CONVERSIONS = ("arith.extf", "arith.truncf")
_CHEAP_REPEATS = 2
"""How often a cheap op may be computed for each element, rather than stored once."""
_PADDING_SHARE = 64
"""A fused reader may exceed its operand by one part in so many, as when it pads a little."""
_CHEAP_NODES = 3
"""The most nodes in a cheap tensor's expression: one op and its operands, conversions aside."""
_LARGEST_BODY = 160
"""The most nodes in a fused expression. Beyond this, registers run out and compile time grows."""
_SMALL_TABLE, _FORMULA_GROWTH = 1 << 12, 32
"""A constant of that many elements, and that many times its weights, is fused and not stored."""


@register_pass("mlirpipe-fuse", anchor="builtin.module")
@dataclass(frozen=True)
class Fuse(GraphPass):
    """Fold views into index arithmetic, and fuse each op into the only op that reads it.

    Reshapes, transposes, slices and broadcasts always disappear. Elementwise ops become the
    epilogue of the contraction or reduction before them. Dims of size 1 are dropped, and a dim
    that a reader divides is split.

    A constant that is wider than the bytes or 16-bit floats behind it is computed by each reader,
    and never stored. Scales and zero points move out of sums, which then multiply integers.
    """

    def prepare(self, module: ir.OpView) -> None:
        if walk(module, "func.call"):
            hand_written.keep_scheduled_kernels(module)
            run_upstream(module, "inline{default-pipeline=}")
        hand_written.outline_hand_written(module)
        expand_tm_tensor_ops(module)
        run_upstream(module, "convert-elementwise-to-linalg")
        for function in functions.entry_points(module):
            name_sizes(function)

    def change(self, graph: Graph, function: ir.Operation) -> None:
        for tensor in graph.computed():
            if isinstance(tensor.body, Reduce):
                tensor.body = _started_from_identity(tensor.body)
        read_stacks_in_place(graph)
        keep_narrow(graph)
        _inline_single_uses(graph, Skips(function))
        graph.rewrite_each(_refined)


def _started_from_identity(reduction: Reduce) -> Expr:
    """Moves a bias out of the accumulator, where convolutions put it."""
    if reduction.combining is None or isinstance(reduction.inits[0], Constant):
        return reduction
    combiner, origin = reduction.combining[0], reduction.origin
    bare = Reduce(reduction.over, (identity(combiner, reduction.dtype),), reduction.updates, origin)
    return scalar.binary(combiner, bare, reduction.inits[0], origin)


def _inline_single_uses(graph: Graph, skips: Skips) -> None:
    pinned, formulas = graph.pinned(), _large_formulas(graph)
    readers: dict[Tensor, set[Computed]] = defaultdict(set)
    for tensor in reversed(graph.computed()):
        home = tensor
        if tensor not in pinned and len(readers[tensor]) == 1:
            (reader,) = readers[tensor]
            is_alike = tensor.is_constant == reader.is_constant or tensor in formulas
            if is_alike and _can_inline(tensor, reader) and skips.allows(EPILOGUE, tensor):
                inline(reader, {tensor})
                reader.add_origins(tensor.origins)
                home = reader
        for operand in tensor.operands:
            readers[operand].add(home)


def _large_formulas(graph: Graph) -> set[Computed]:
    """The constants that are far larger than the weights behind them, as a mask of scores is."""
    sources: dict[Tensor, set[Tensor]] = {}
    found = set()
    for tensor in graph.computed():
        if tensor.is_constant and not outer_reductions([tensor.body]):
            sources[tensor] = {t for each in tensor.operands for t in sources.get(each, {each})}
            stored = sum(typical(source.size) for source in sources[tensor])
            if typical(tensor.size) >= max(_SMALL_TABLE, _FORMULA_GROWTH * stored):
                found.add(tensor)
    return found


def _can_inline(tensor: Computed, reader: Computed) -> bool:
    parts = nodes([reader.body])
    loads = [part for part in parts if isinstance(part, Load) and part.tensor is tensor]
    if len(loads) != 1:
        return False
    if len(parts) + len(nodes([tensor.body])) > _LARGEST_BODY:
        return False
    load, present = loads[0], outer_reductions([reader.body])
    around = [reduction for reduction in present if load in nodes([reduction])]
    times = reader.size * sum(extent(reduction.over) for reduction in around)
    # A concatenation computes each of its parts everywhere, which is still cheaper than a store.
    repeats = _CHEAP_REPEATS if _is_cheap(tensor) and not around else 1
    limit = tensor.size * repeats + tensor.size // _PADDING_SHARE * is_static(tensor.size)
    if not all(_is_at_most(count, limit) for count in (times, reader.size)):
        return False
    added = outer_reductions([tensor.at(load.indices)])
    if not added:
        return True
    is_irregular = any(isinstance(a, ix.Clamp | ix.Datum) for a in load.address.atoms())
    if around or is_irregular:
        return False
    return all(_share_a_loop(old, new) for old in present for new in added)


def _is_at_most(count: Size, limit: Size) -> bool:
    """With run-time sizes, whether it is so for usual sizes and stays so for large ones."""
    return count <= limit or all(typical(count, n) <= typical(limit, n) for n in (TYPICAL, 1 << 16))


def _is_cheap(tensor: Computed) -> bool:
    parts = [part for part in nodes([tensor.body]) if getattr(part, "name", "") not in _CONVERSIONS]
    return len(parts) <= _CHEAP_NODES and all(
        isinstance(part, Load | Constant) or getattr(part, "name", "") in _CHEAP_OPS
        for part in parts
    )


def _share_a_loop(first: Reduce, second: Reduce) -> bool:
    """Whether two reductions read the same data, as the two projections of a gated MLP do."""
    if [axis.extent for axis in first.over] != [axis.extent for axis in second.over]:
        return False
    renamed = {old: new.index for old, new in zip(second.over, first.over, strict=True)}
    second = scalar.reindex_reduction(second, first.over, renamed)
    return not set(find(first, Load)).isdisjoint(find(second, Load))


def _refined(tensor: Computed) -> Computed | None:
    def split_reduction(node: Expr) -> Expr | None:
        while isinstance(node, Reduce) and (split := axes.split_divided(node.over, node.updates)):
            node = scalar.reindex_reduction(node, *split)
        return node

    body = tensor.body
    if outer_reductions([body]):
        body = scalar.rewrite(body, {}, split_reduction)
    refined = Computed([axis for axis in tensor.axes if axis.extent != 1], body, tensor.origins)
    while split := axes.split_divided(refined.axes, [without_mask(refined.body)]):
        refined = axes.regrouped(refined, split)
    return axes.view_as(tensor, refined)
