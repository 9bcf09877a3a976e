"""Attention for a block of queries, which pass over the keys a block at a time.

Queries run across the lanes, so a softmax needs no shuffle, and any number of keys needs no mask.
The running maximum rescales what has been summed so far. All that a block needs stays in cache.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from mlirpipe.cpu.ops.attention.loops import START, Loops, larger, shift_for
from mlirpipe.cpu.ops.attention.work import ZERO
from mlirpipe.cpu.ops.vectorize.registers import Values
from mlirpipe.cpu.ops.vectorize.tile import Stored
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attention import HIDDEN
from mlirpipe.index_ir.expr import AxisValues, Expr, Load, find, reduce
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.masks import Span, Tile, in_tile
from mlirpipe.mlir import builder
from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.sizes import Size


@dataclass(frozen=True)
class Blocks:
    vectors: int
    """The width of a tile of queries, in vectors."""
    tiles: int
    """How many tiles of queries share one copy of each block of keys."""
    keys: int
    accumulators: int
    """The registers that a product may keep its sums in."""
    dot: str
    """The name of the instruction for products of bf16, if one is used."""


def emit(
    code: Loops, results: list[Stored], blocks: Blocks, enabled: Size, kind: type["Item"]
) -> None:
    """Emits the loops, which run only in calls where `enabled` is 1 and not 0."""
    work, size = code.work, blocks.vectors * code.lanes * blocks.tiles
    *heads, queries = work.rows
    outer = [*work.batch, *heads]
    extents = [*(axis.extent for axis in outer), ceil_div(queries.extent, size) * enabled]
    with code.shared_loop(extents) as (*indices, block):
        item = kind(code, blocks, dict(zip(outer, indices, strict=True)), block * size)
        with code.loop(item.tiles) as tile:
            item.begin(tile)
        with code.loop(ix.constant(ceil_div(work.keys.extent, blocks.keys))) as key_block:
            item.add_keys(key_block * blocks.keys)
        item.finish(*results)


class Item:
    """One thread's block of queries, of one head."""

    rows_at_once = 1
    """How many rows of a product one instruction multiplies."""

    def __init__(self, code: Loops, blocks: Blocks, point: AxisValues, first: Index) -> None:
        self.code, self.work, self.blocks = code, code.work, blocks
        self.point, self.first, self.query = point, first, code.work.rows[-1]
        self.width = width = blocks.vectors * code.lanes
        self.count = (first * -1 + self.query.extent).clamp(0, width * blocks.tiles)
        self.tiles = (self.count + width - 1) // width
        self.key_rows = round_up(blocks.accumulators // blocks.vectors, self.rows_at_once)
        keys = round_up(blocks.keys, self.key_rows)
        columns = round_up(self.work.column.extent, code.lanes)
        self.queries, self.keys, self.values = self._allocate_operands(keys, columns)
        self.scores, self.rescale = code.allocate(keys, width), code.allocate(width)
        self.row_max, self.row_sum = (code.allocate(blocks.tiles * width) for _ in range(2))
        self.sums = code.allocate(blocks.tiles * width, columns)
        self.lanes = [code.lane.index + vector * code.lanes for vector in range(blocks.vectors)]

    def _allocate_operands(self, keys: int, columns: int) -> tuple[Stored, Stored, Stored]:
        """The last product of a tile may reach beyond the block, as it starts at any vector."""
        allocate, depth = self.code.allocate, self.work.depth
        queries = allocate(self.blocks.tiles, depth, self.width)
        return queries, allocate(keys + self.key_rows, depth), allocate(keys, columns)

    def _at_queries(self, position: Index) -> AxisValues:
        """A vector of queries from `position` on. Lanes beyond the end repeat the last query."""
        start = (self.first + position).at_most(self.query.extent - 1)
        return {**self.point, self.query: self.code.partial(start, self.query.extent)}

    def begin(self, tile: Index) -> None:
        code, work, lanes = self.code, self.work, self.code.lanes
        with code.loop(ix.constant(self.blocks.vectors)) as vector:
            position, lane = tile * self.width + vector * lanes, code.lane.index
            query = scalar.rewrite(work.query, self._at_queries(position))

            def transpose(start: Index, count: int) -> None:
                dims = [scalar.rewrite(query, work.at_depth(start + n)) for n in range(count)]
                self._put_queries(tile, start, vector * lanes + lane, dims)

            with code.loop(ix.constant(work.depth // lanes)) as square:
                transpose(square * lanes, lanes)
            if work.depth % lanes:
                transpose(ix.constant(work.depth // lanes * lanes), work.depth % lanes)
            totals = ((self.row_max, HIDDEN), (self.row_sum, ZERO))
            code.store((each.load([position + lane]), start) for each, start in totals)
        with code.loop(ix.constant(self.width)) as row:
            columns = code.vectors(work.column.extent)
            code.store((self.sums.load([tile * self.width + row, at]), ZERO) for at in columns)

    def _put_queries(self, tile: Index, start: Index, lane: Index, dims: Sequence[Expr]) -> None:
        self.code.store((self.queries.load([tile, start + n, lane]), x) for n, x in enumerate(dims))

    def _scores_of(self, tile: Index, first_key: Index) -> Tile:
        rows, keys = Span(self.first + tile * self.width, self.width), self.blocks.keys
        return {self.query: rows, self.work.keys: Span(first_key, keys)}

    def add_keys(self, first: Index) -> None:
        """For each tile, `scores` holds only the keys from `start` on that its queries may see."""
        code, most = self.code, self.blocks.keys

        def step(tile: Index, copied: Values) -> Values:
            start, end = code.visible_range([self.point], self._scores_of(tile, first))
            count, is_seen = (end - start).clamp(0, most), scalar.guard(end - start - 1)
            with code.only_if(is_seen):
                self._copy(first, code.bound(copied[0], most), end)
                self._multiply(tile, start, count)
                maxima = self._score(tile, first, start, count)
                self._exponentiate(tile, count, maxima)
                self._accumulate(tile, start, count)
            return [builder.binary("arith.maxsi", copied[0], code.index(end))]

        code.fold(START, self.tiles, [code.index(START)], step)

    def _copy(self, first: Index, start: Index, end: Index) -> None:
        """Copies keys and values together: far apart, they would compete for a few cache sets."""
        code, work = self.code, self.work
        with code.loop(end, start) as key:
            point = {**self.point, work.keys: first + key}
            code.store(
                (
                    self.keys.load([key, at]),
                    scalar.rewrite(work.key, {**point, **work.at_depth(at)}),
                )
                for at in code.vectors(work.depth)
            )
            code.store(
                (
                    self.values.load([key, at]),
                    scalar.rewrite(work.form.value, {**point, work.column: at}),
                )
                for at in code.vectors(work.column.extent)
            )

    def _dot(self, tile: Index, key: Index, lane: Index) -> Expr:
        depth, origin = Axis(self.work.depth), self.work.form.dots.origin
        pair = self.keys.load([key, depth.index]), self.queries.load([tile, depth.index, lane])
        return reduce("arith.addf", [depth], scalar.binary("arith.mulf", *pair, origin), origin)

    def _multiply(self, tile: Index, start: Index, count: Index) -> None:
        """Multiplies keys by queries, in whole tiles. Scores beyond `count` are never read."""
        with self.code.loop((count + self.key_rows - 1) // self.key_rows) as step:
            keys = [step * self.key_rows + n for n in range(self.key_rows)]
            self.code.store(
                (self.scores.load([k, at]), self._dot(tile, start + k, at))
                for k in keys
                for at in self.lanes
            )

    def _score(self, tile: Index, first: Index, start: Index, count: Index) -> Values:
        """Apply the scale and the mask. Returns the new maxima."""
        code, work = self.code, self.work
        starts = [tile * self.width + vector * code.lanes for vector in range(len(self.lanes))]
        points = list(map(self._at_queries, starts))
        row, column = map(Axis, self.scores.shape)
        dot = self.scores.load([row.index, column.index])
        element = in_tile(work.score(dot, {}), self._scores_of(tile, first))

        def step(group: Index, maxima: Values, size: int) -> Values:
            keys, larger_ones = [group * size + n for n in range(size)], []
            for point, lane, so_far in zip(points, self.lanes, maxima, strict=True):
                places = [self.scores.load([key, lane]) for key in keys]
                at_keys = ({work.keys: first + start + k, row: k, column: lane} for k in keys)
                scores = code.values([scalar.rewrite(element, {**point, **at}) for at in at_keys])
                for place, score in zip(places, scores, strict=True):
                    code.put(place, score)
                larger_ones.append(functools.reduce(larger, scores, so_far))
            return larger_ones

        # A mask or a bias with a row for each query is transposed a square at a time.
        loads = find(element, Load)
        size = code.lanes if any({self.query, work.keys} <= load.axes for load in loads) else 1
        maxima = code.values([self.row_max.load([at + code.lane.index]) for at in starts])
        maxima = code.fold(START, count // size, maxima, functools.partial(step, size=size))
        if size > 1:
            maxima = code.fold(count // size * size, count, maxima, functools.partial(step, size=1))
        return maxima

    def _exponentiate(self, tile: Index, count: Index, maxima: Values) -> None:
        code, shifts = self.code, list(map(shift_for, maxima))

        def step(key: Index, totals: Values) -> Values:
            places = [self.scores.load([key, lane]) for lane in self.lanes]
            weights = list(map(code.exp_of_gap, code.values(places), shifts))
            for place, weight in zip(places, weights, strict=True):
                code.put(place, weight)
            return [
                builder.binary("arith.addf", *pair) for pair in zip(totals, weights, strict=True)
            ]

        totals = code.fold(START, count, [code.splat(0.0)] * len(shifts), step)
        for lane, new_max, shift, total in zip(self.lanes, maxima, shifts, totals, strict=True):
            places = [
                each.load([tile * self.width + lane]) for each in (self.row_max, self.row_sum)
            ]
            old_max, old_sum = code.values(places)
            rescale = code.exp_of_gap(old_max, shift)
            code.put(self.rescale.load([lane]), rescale)
            code.put(places[0], new_max)
            code.put(places[1], builder.create("math.fma", total.type, [old_sum, rescale, total]))

    def _accumulate(self, tile: Index, start: Index, count: Index) -> None:
        code, columns = self.code, self.code.vectors(self.work.column.extent)
        # The registers that hold no sums, a third as many, hold a row of values and one weight.
        widest = min(math.isqrt(self.blocks.accumulators) + 1, self.blocks.accumulators // 3 - 1)
        across = ceil_div(len(columns), ceil_div(len(columns), widest))
        most, unit = self.blocks.accumulators // across, self.rows_at_once
        height = max(n for n in range(unit, max(unit, most) + 1, unit) if self.width % n == 0)
        count_of_rows = (self.count - tile * self.width).clamp(0, self.width)
        for left in range(0, len(columns), across):
            with code.loop((count_of_rows + height - 1) // height) as step:
                rows = [step * height + n for n in range(height)]
                self._add_values(tile, start, count, rows, columns[left : left + across])

    def _rescaled(self, tile: Index, row: Index, at: Index) -> tuple[Load, Expr]:
        """The place of a sum of values, and what it comes to under the new maximum."""
        place, origin = (
            self.sums.load([tile * self.width + row, at]),
            self.work.form.weighted.origin,
        )
        return place, scalar.binary("arith.mulf", place, self.rescale.load([row]), origin)

    def _add_values(
        self,
        tile: Index,
        start: Index,
        count: Index,
        rows: Sequence[Index],
        columns: Sequence[Index],
    ) -> None:
        key, origin = Axis(self.blocks.keys), self.work.form.weighted.origin

        def updated(row: Index, at: Index) -> tuple[Load, Expr]:
            place, old = self._rescaled(tile, row, at)
            pair = self.scores.load([key.index, row]), self.values.load([start + key.index, at])
            added = self.code.weighted_sum(key, count, *pair)
            return place, scalar.binary("arith.addf", added, old, origin)

        self.code.store(updated(row, at) for row in rows for at in columns)

    def finish(self, result: Stored, *statistics: Stored) -> None:
        code, work = self.code, self.work
        with code.loop(self.count) as row:
            totals = self.row_max.load([row]), self.row_sum.load([row])
            code.store(
                work.stored(
                    result,
                    {**self.point, self.query: self.first + row, work.column: at},
                    self.sums.load([row, at]),
                    *totals,
                )
                for at in code.vectors(work.column.extent)
            )
            point = {**self.point, self.query: self.first + row}
            for place, each in zip(statistics, work.statistics, strict=True):
                value = scalar.rewrite(work.form.given(each.body, *totals), point)
                code.store([(place.load(at.substitute(point) for at in each.indices), value)])
