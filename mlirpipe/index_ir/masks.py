"""What a mask of attention does to a whole tile of queries and keys, without a look at each."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Apply, Expr, Guard, Load, find
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.sizes import is_static

_MOST_BLOCKS = 16
"""A tile that covers more blocks is not worth a test of each."""


class Span(NamedTuple):
    """`length` values of an axis. `first` is a multiple of `length`, and lies within the axis."""

    first: Index
    length: int


Tile = Mapping[Axis, Span]


class Outcomes(NamedTuple):
    """Conditions that are cheap to test, as they are the same all over a tile."""

    surely: Expr
    """If it holds, the mask shows the whole tile."""
    possibly: Expr
    """Unless it holds, the mask hides the whole tile."""


def block_side(mask: Expr, axis: Axis) -> int:
    """The side along `axis` of the blocks that `mask` looks up in a table, or 0 with no table."""
    sides = (_side(load.address, axis) for load in find(mask, Load))
    return math.gcd(*(side for side in sides if side > 1))


def _side(index: Index, axis: Axis) -> int:
    """How many values of `axis` in a row give the same `index`, or 0 if all do."""

    def sides(index: Index) -> Iterator[int]:
        for atom in (atom for atom in index.terms if axis in ix.atom_axes(atom)):
            if isinstance(atom, Axis | ix.Datum):
                yield 1
            elif isinstance(atom, ix.Quotient) and atom.operand.as_axis is axis:
                yield atom.divisor if is_static(atom.divisor) else 1
            else:
                yield from sides(atom.operand)

    return math.gcd(*sides(index))


def in_tile(expr: Expr, tile: Tile) -> Expr:
    """`expr`, with each table whose blocks are no smaller than `tile` read at the tile's corner."""

    def at_corner(node: Expr) -> Expr | None:
        if not isinstance(node, Load):
            return None
        fixed = (a for a in tile if a in node.axes and _side(node.address, a) % tile[a].length == 0)
        return scalar.rewrite(node, {axis: tile[axis].first for axis in fixed})

    return scalar.rewrite(expr, {}, at_corner)


def outcomes(mask: Expr, tile: Tile) -> Outcomes:
    return _outcomes(in_tile(mask, tile), tile)


def may_show(mask: Expr, tile: Tile) -> Expr:
    """False only if a table of blocks hides all of `tile`, which may cover several blocks.

    The tile may lie beyond the end of its axes.
    """
    sides = {axis: block_side(mask, axis) for axis in tile}
    steps = {axis: math.gcd(side, tile[axis].length) for axis, side in sides.items()}
    starts = [range(0, tile[axis].length, step) for axis, step in steps.items()]
    if not any(sides.values()) or math.prod(map(len, starts)) > _MOST_BLOCKS:
        return scalar.TRUE
    found: Expr = scalar.FALSE
    for offsets in itertools.product(*starts):
        part = {
            axis: Span((tile[axis].first + offset).at_most(axis.extent - 1), steps[axis])
            for axis, offset in zip(tile, offsets, strict=True)
        }
        found = scalar.apply("arith.ori", (found, outcomes(mask, part).possibly), "i1")
    return found


def _outcomes(mask: Expr, tile: Tile) -> Outcomes:
    match mask:
        case _ if mask.axes.isdisjoint(tile):
            return Outcomes(mask, mask)
        case Apply("arith.andi" | "arith.ori" as name, (left, right)):
            pairs = zip(_outcomes(left, tile), _outcomes(right, tile), strict=True)
            return Outcomes(*(scalar.apply(name, pair, "i1") for pair in pairs))
        case Guard(index) if all(isinstance(index.stride(axis), int) for axis in tile):
            corner = index.substitute({axis: span.first for axis, span in tile.items()})
            rises = [index.terms.get(axis, 0) * (span.length - 1) for axis, span in tile.items()]
            least, most = (sum(pick(rise, 0) for rise in rises) for pick in (min, max))
            return Outcomes(scalar.guard(corner + least), scalar.guard(corner + most))
    return Outcomes(scalar.FALSE, scalar.TRUE)
