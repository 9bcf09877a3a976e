"""Chooses the order of each tensor's dims in memory."""

from dataclasses import dataclass, field

from torch_mlir import ir

from mlirpipe.index_ir import axes, scalar
from mlirpipe.index_ir.contraction import contraction_of, has_window
from mlirpipe.index_ir.expr import Expr, Load, Reduce, find, outer_reductions
from mlirpipe.index_ir.index import Axis
from mlirpipe.index_ir.tensor import Computed, Graph, Tensor, storage_of
from mlirpipe.passes.forming.skipping import LAYOUT, Skips
from mlirpipe.pipeline.graph_pass import GraphPass
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.sizes import typical

_SHORT_COLUMNS, _SHORT_SUM, _LONG_ROW, _FEW_TAPS = 16, 32, 64, 3


@register_pass("mlirpipe-choose-layouts", anchor="builtin.module")
@dataclass(frozen=True)
class ChooseLayouts(GraphPass):
    """Store the output channels of each contraction last, and let other ops follow their inputs.

    One channels-last layout so runs through a whole CNN. Arguments and results keep their layout.
    The loops of each reduction are put in the order of the memory that it reads, except that a
    convolution's channels go inside a window of few taps.
    """

    copies_results: bool = field(
        default=True,
        metadata={"help": "let a contraction that is a result be copied back to its own layout"},
    )

    def change(self, graph: Graph, function: ir.Operation) -> None:
        results, skips = set(map(storage_of, graph.pinned())), Skips(function)

        def laid_out(tensor: Computed) -> Computed | None:
            may_move = tensor not in results or _is_worth_transposing(tensor, self.copies_results)
            return _laid_out(tensor, may_move, skips)

        graph.rewrite_each(laid_out)


def _laid_out(tensor: Computed, may_move: bool, skips: Skips) -> Computed | None:
    if outer_reductions([tensor.body]):
        tensor.body = scalar.rewrite(tensor.body, {}, _in_memory_order)
    if not may_move:
        return None
    order = _best_order(tensor)
    if order == tensor.axes or not skips.allows(LAYOUT, tensor):
        return None
    stored = Computed.over(order, tensor.body, tensor.origins)
    return Computed(tensor.axes, stored.load(axis.index for axis in order), tensor.origins)


def _is_worth_transposing(result: Computed, copies_contractions: bool) -> bool:
    """Whether a better layout may save more than the copy that restores the result's own."""
    contraction = contraction_of(result, arguments_are_weights=True)
    if contraction and contraction.rows and contraction.columns and not copies_contractions:
        return False
    if contraction and result.axes and typical(result.shape[-1]) >= _LONG_ROW:
        return typical(contraction.k) > _SHORT_SUM
    return bool(outer_reductions([result.body]))


def _in_memory_order(node: Expr) -> Expr | None:
    if not isinstance(node, Reduce) or node.combining is None:
        return None
    load = _main_load(node, node.over)
    over = axes.by_stride(node.over, load) if load else node.over
    is_long = bool(load and has_window(load, node)) and typical(over[0].extent) >= _SHORT_COLUMNS
    if is_long and all(typical(tap.extent) <= _FEW_TAPS for tap in over[1:]):
        # With channels first, a few taps would leave the innermost loop mostly overhead.
        over = (*over[1:], over[0])
    return Reduce(over, node.inits, node.updates, node.origin)


def _best_order(tensor: Computed) -> tuple[Axis, ...]:
    contraction = contraction_of(tensor, arguments_are_weights=True)
    if contraction and contraction.columns:
        others = [axis for axis in tensor.axes if axis not in contraction.columns]
        return axes.by_stride(others, contraction.lhs.load) + _long_last(contraction.columns)
    load = _main_load(tensor.body, tensor.axes)
    return axes.by_stride(tensor.axes, load) if load else tensor.axes


def _long_last(columns: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Vectors run along the last axis, so if that is short, move the longest column axis there."""
    longest = max(reversed(columns), key=lambda axis: typical(axis.extent))
    if typical(columns[-1].extent) >= _SHORT_COLUMNS:
        return columns
    return (*(axis for axis in columns if axis is not longest), longest)


def _main_load(expr: Expr, needed: tuple[Axis, ...]) -> Load | None:
    """Of the loads that have all `needed` axes, the one whose layout matters most."""
    loads = [load for load in find(expr, Load) if load.axes.issuperset(needed)]

    def weight(load: Load) -> tuple[bool, bool, int]:
        return (
            not load.tensor.is_constant,
            type(load.tensor) is not Tensor,
            typical(load.tensor.size),
        )

    return max(loads, key=weight, default=None)
