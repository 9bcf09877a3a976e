"""Cuts a loop over tiles where the edges of pads and concatenations lie."""

import itertools
from typing import NamedTuple

from mlirpipe.index_ir.expr import Expr, Guard, Load, nodes
from mlirpipe.index_ir.index import HIGHEST, Axis, Clamp, Index
from mlirpipe.rounding import ceil_div
from mlirpipe.sizes import Size, is_static, magnitude, typical

_MOST_TILES_AT_AN_EDGE = 2
"""Where an edge crosses more tiles than this, they share code that tests for it."""


class Segment(NamedTuple):
    start: Size
    end: Size


def edges_of(element: Expr) -> list[Index]:
    """For each edge of a pad or a concatenation, an index that is negative on one side of it."""
    edges, clamps = [], []
    for node in nodes([element]):
        if isinstance(node, Guard):
            edges.append(node.index)
        elif isinstance(node, Load):
            clamps += [atom for atom in node.address.atoms() if isinstance(atom, Clamp)]
    # A clamp under a guard has the guard's edges. Without one, it repeats the tensor's border.
    limits = ((c.operand, limit) for c in clamps for limit in (c.low, c.high + 1))
    return edges or [index - limit for index, limit in limits if magnitude(limit) < HIGHEST]


def segments(element: Expr, loop: Axis) -> tuple[list[Segment], bool]:
    """Runs of iterations in which the edges are known, and whether they make up the whole loop."""
    cuts = {0, loop.extent}
    crossed: list[Segment] = []
    for edge in edges_of(element):
        step = edge.stride(loop)
        if not step or not is_static(step) or edge.data:
            continue
        rising = edge if step > 0 else edge * -1 - 1
        low, high = (rising - loop.index * abs(step)).bounds
        if is_static(high - low) and high - low < abs(step) * typical(loop.extent):
            crossed.append(Segment(ceil_div(-high, abs(step)), ceil_div(-low, abs(step))))
            cuts.update(crossed[-1])
    inner = [cut for cut in cuts if not (cut <= 0 or cut >= loop.extent)]
    ordered = [0, *sorted(inner, key=lambda cut: (typical(cut), str(cut))), loop.extent]
    found, is_whole = [], True
    for start, end in itertools.pairwise(ordered):
        if is_static(start, end) and end - start <= _MOST_TILES_AT_AN_EDGE and end <= loop.extent:
            found += [Segment(n, n + 1) for n in range(start, end)]
        elif any(first <= start and end <= last and first != last for first, last in crossed):
            is_whole = False
        else:
            found.append(Segment(start, end))
    return found, is_whole and all(a <= b for a, b in itertools.pairwise(ordered))
