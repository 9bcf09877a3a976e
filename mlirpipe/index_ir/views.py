"""Replaces loads by the expressions behind them."""

import math
from collections.abc import Collection

from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Apply, Constant, Expr, Load, Position, Reduce, find, nodes
from mlirpipe.index_ir.tensor import Computed, Graph

_WIDENING = ("arith.extf", "arith.extsi", "arith.extui")
_FREE_NODES = 6
"""An expression with no load, such as a mask, of at most so many nodes is as cheap as a load."""
_MIXING, _RANDOM_NODES = {"arith.xori", "arith.shrui", "arith.muli"}, 32


def inline(reader: Computed, sources: set[Computed]) -> None:
    """Make `reader` compute the elements of `sources` that it loads."""

    def expand(node: Expr) -> Expr | None:
        if isinstance(node, Load) and isinstance(node.tensor, Computed) and node.tensor in sources:
            return node.tensor.at(node.indices)
        return None

    reader.body = scalar.rewrite(reader.body, {}, expand)


def with_inlined(tensor: Computed, sources: Collection[Computed]) -> Computed:
    """A copy of `tensor` that loads none of `sources`, even through one another."""
    copy = Computed(tensor.axes, tensor.body, tensor.origins)
    while not set(sources).isdisjoint(copy.operands):
        inline(copy, set(sources))
    return copy


def inline_views(graph: Graph) -> None:
    """Make every reader of a reshape, slice, broadcast, widening or fill read through it."""
    views: set[Computed] = set()
    for tensor in graph.computed():
        used = [t for t in tensor.operands if isinstance(t, Computed) and t in views]
        if used:
            inline(tensor, views)
            # A fill can be shared by many layers, so it says nothing about this one.
            tensor.add_origins(o for view in used if view.loads for o in view.origins)
        if not tensor.name and _is_free(tensor.body):
            views.add(tensor)


def _is_random(parts: list[Expr]) -> bool:
    """Whether they hash a position with a seed, as for dropout, whose mask is never stored."""
    loads = [part for part in parts if isinstance(part, Load)]
    names = {part.name for part in parts if isinstance(part, Apply) and part.dtype == "i64"}
    is_seeded = len(loads) == 1 and not loads[0].axes and names >= _MIXING
    return (
        is_seeded and len(parts) <= _RANDOM_NODES and not any(isinstance(p, Reduce) for p in parts)
    )


def _is_free(element: Expr) -> bool:
    """Whether computing it again costs no more than loading it."""
    if isinstance(element, Apply) and element.name in _WIDENING:
        return _is_free(element.operands[0])
    if isinstance(element, Load):
        return not element.children
    match element:
        # A boolean mask as a bias, which is a widening too.
        case Apply("arith.select", (Load() as mask, Constant(0), Constant(hidden))):
            return hidden == -math.inf and _is_free(mask)
        # One number in each row of zeros, as in the gradient of a loss.
        case Apply(
            "arith.select",
            (
                Apply("arith.cmpi", (Position() as at, Load() as chosen)),
                Load() as number,
                Constant(0),
            ),
        ):
            return all(_is_free(x) and x.axes.isdisjoint(at.axes) for x in (chosen, number))
    parts = nodes([element])
    if _is_random(parts):
        return True
    is_cheap = len(parts) <= _FREE_NODES and not any(
        isinstance(part, Load | Reduce) for part in parts
    )
    return is_cheap and not any(op.name.startswith("math.") for op in find(element, Apply))
