"""The transform op `mlirpipe.block_attention_gradient`.

The gradient's rows are queries or keys, and the terms of its sum are the others. Rows run across
the lanes. So every product broadcasts elements of what is streamed, against vectors that stay in
the cache.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from mlirpipe.cpu.ops.attention.loops import START, BufferLoops
from mlirpipe.cpu.ops.attention.op import return_buffers
from mlirpipe.cpu.ops.attention.work import ZERO
from mlirpipe.cpu.ops.vectorize.registers import Values
from mlirpipe.cpu.ops.vectorize.tile import Stored
from mlirpipe.errors import CompileError
from mlirpipe.index_ir import functions, scalar, structure
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.attention_gradient import AttentionGradient, attention_gradient_of
from mlirpipe.index_ir.expr import AxisValues, Expr, Load, find, reduce, without_casts
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.mlir import builder, rewriting
from mlirpipe.mlir.context import body
from mlirpipe.mlir.locations import Origin
from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.schedule.transform_ops import transform_op


@transform_op("block_attention_gradient", consumes=False)
def block_attention_gradient(
    kernel: ir.Operation,
    lanes: int,
    accumulators: int = 12,
    vectors: int = 3,
    tiles: int = 8,
    terms: int = 96,
) -> None:
    """Compute a gradient of attention on the CPU, a block of `terms` keys or queries at a time.

    A thread takes `tiles` tiles of the gradient's rows, each `vectors` vectors of `lanes` wide. A
    product keeps its sums in `accumulators` registers. Terms that a mask hides at either end of a
    block are skipped.
    """
    if min(lanes, vectors, tiles, terms) < 1 or accumulators < vectors:
        raise CompileError(
            "mlirpipe.block_attention_gradient needs sizes of at least 1, and an accumulator for"
            " each vector"
        )
    graph = functions.read_function(kernel) if kernel.name == "func.func" else None
    work = graph and len(graph.results) == 1 and attention_gradient_of(structure.stages(graph))
    if not (graph and work):
        raise CompileError("mlirpipe.block_attention_gradient needs a gradient of attention")
    blocks = _Blocks(vectors, tiles, terms, accumulators // vectors, graph.is_exact)
    *old, end = (op.operation for op in body(kernel).operations)
    with ir.InsertionPoint(end):
        arguments = dict(zip(graph.arguments, body(kernel).arguments, strict=False))
        code = BufferLoops(work.result.body, arguments, lanes)
        result = code.allocate(*work.result.shape, dtype=work.result.dtype)
        outer, size = [*work.batch, *work.rows[:-1]], tiles * vectors * lanes
        extents = [*(axis.extent for axis in outer), ceil_div(work.rows[-1].extent, size)]
        with code.shared_loop(extents) as (*indices, block):
            point = dict(zip(outer, indices, strict=True))
            _Rows(code, work, blocks, point, block * size).compute(result)
        return_buffers(end, [result])
    rewriting.erase(*old)


@dataclass(frozen=True)
class _Blocks:
    vectors: int
    tiles: int
    terms: int
    height: int
    """How many elements a register tile broadcasts in each step."""
    is_exact: bool


class _Rows:
    """One thread's block of rows, of one head."""

    def __init__(
        self,
        code: BufferLoops,
        work: AttentionGradient,
        blocks: _Blocks,
        point: AxisValues,
        first: Index,
    ) -> None:
        self.code, self.work, self.blocks, self.point, self.first = code, work, blocks, point, first
        self.row, self.length = work.rows[-1], extent(work.total.over)
        self.width = width = blocks.vectors * code.lanes
        self.count = (first * -1 + self.row.extent).clamp(0, width * blocks.tiles)
        self.tiles = (self.count + width - 1) // width
        self.lanes = [code.lane.index + vector * code.lanes for vector in range(blocks.vectors)]
        # Products are done in whole register tiles, whose surplus is never read.
        terms, columns = blocks.terms + blocks.height, extent(work.columns)
        depths = [extent(dot.reduction.over) for dot in work.dots]
        self.held = [code.allocate(blocks.tiles, depth, width) for depth in depths]
        self.dots = [code.allocate(terms, width) for _ in depths]
        self.sums = code.allocate(blocks.tiles, round_up(columns, blocks.height), width)
        self.sources = [(dot.streamed, dot.reduction.over) for dot in work.dots]
        self.streamed = [code.allocate(terms, depth) for depth in depths]
        self.values = self._copy_of(work.value, tuple(work.columns), terms)

    def _copy_of(self, element: Expr, head: tuple[Axis, ...], terms: int) -> Stored:
        """The buffer for the values. They are often what a product streams too."""
        at = Axis(extent(head)).index
        wanted = scalar.rewrite(element, ix.point_at(head, at))
        for (other, axes), buffer in zip(self.sources, self.streamed, strict=True):
            if (
                extent(axes) == extent(head)
                and scalar.rewrite(other, ix.point_at(axes, at)) is wanted
            ):
                return buffer
        self.sources.append((element, head))
        self.streamed.append(self.code.allocate(terms, extent(head)))
        return self.streamed[-1]

    def compute(self, result: Stored) -> None:
        code = self.code
        with code.loop(self.tiles) as tile:
            self._begin(tile)
        with code.loop(ix.constant(ceil_div(self.length, self.blocks.terms))) as block:
            self._add_block(block * self.blocks.terms)
        with code.loop(self.tiles) as tile:
            self._finish(tile, result)

    def _at_rows(self, tile: Index, vector: Index | int) -> AxisValues:
        """A vector of rows. Lanes beyond the end repeat the last row."""
        start = self.first + tile * self.width + vector * self.code.lanes
        rows = self.code.partial(start.at_most(self.row.extent - 1), self.row.extent)
        return {**self.point, self.row: rows}

    def _in_groups(
        self, start: Index, end: Index, size: int, step: Callable[[list[Index]], None]
    ) -> None:
        """Loops from `start` to `end`, `size` positions at a time and then one at a time."""
        count = (end - start).at_least(0)
        with self.code.loop(count // size) as group:
            step([start + group * size + n for n in range(size)])
        if (rest := count % size).bounds[1] != 0:
            with self.code.loop(rest) as one:
                step([start + count // size * size + one])

    def _begin(self, tile: Index) -> None:
        code = self.code
        with code.loop(ix.constant(self.blocks.vectors)) as vector:
            lane, point = vector * code.lanes + code.lane.index, self._at_rows(tile, vector)
            for dot, held in zip(self.work.dots, self.held, strict=True):
                self._transpose(
                    scalar.rewrite(dot.held, point), dot.reduction.over, held, tile, lane
                )
            with code.loop(ix.constant(self.sums.shape[1])) as column:
                code.store([(self.sums.load([tile, column, lane]), ZERO)])

    def _transpose(
        self, element: Expr, head: Sequence[Axis], held: Stored, tile: Index, lane: Index
    ) -> None:
        def square(dims: list[Index]) -> None:
            self.code.store(
                (held.load([tile, at, lane]), scalar.rewrite(element, ix.point_at(head, at)))
                for at in dims
            )

        self._in_groups(START, ix.constant(extent(head)), self.code.lanes, square)

    def _add_block(self, first: Index) -> None:
        code = self.code
        count = (first * -1 + self.length).clamp(0, self.blocks.terms)

        def step(tile: Index, copied: Values) -> Values:
            start, end = self._visible_terms(tile, first, count)
            is_seen = scalar.guard(end - start - 1)
            with code.only_if(is_seen):
                self._copy(first, code.bound(copied[0], self.blocks.terms), count)
                seen = (end - start).clamp(0, self.blocks.terms)
                self._multiply(tile, start, seen)
                self._weigh(tile, first + start, seen)
                self._accumulate(tile, start, seen)
            return [builder.select(code.value(is_seen), code.index(count), copied[0])]

        code.fold(START, self.tiles, [code.index(START)], step)

    def _visible_terms(self, tile: Index, first: Index, count: Index) -> tuple[Index, Index]:
        """Where in a block the terms that matter to a tile start and end, in whole vectors."""
        code, work, most = self.code, self.work, self.blocks.terms
        if self.blocks.is_exact or work.visible.axes.isdisjoint(work.total.over):
            return START, count
        rows = self.first + tile * self.width
        row, term = Axis(self.width), Axis(code.lanes)

        def is_seen(at: Index) -> ir.Value:
            """Lanes run along whichever of the two is contiguous in the mask."""
            if all(load.address.stride(self.row) in (0, 1) for load in find(work.visible, Load)):
                terms = ix.point_at(work.total.over, (at + term.index).at_most(self.length - 1))
                points = [{**self._at_rows(tile, n), **terms} for n in range(len(self.lanes))]
                over = term
            else:
                terms = ix.point_at(work.total.over, code.partial(at, self.length))
                each = (rows + row.index).at_most(self.row.extent - 1)
                points, over = [{**self.point, self.row: each, **terms}], row
            tests = (scalar.rewrite(work.visible, point) for point in points)
            found = code.values([reduce("arith.ori", [over], test, Origin()) for test in tests])
            either = functools.partial(builder.binary, "arith.ori")
            return functools.reduce(either, map(builder.any_lane, found))

        vectors = (count + code.lanes - 1) // code.lanes
        return code.seen_range(lambda at: is_seen(first + at), vectors, count, most)

    def _copy(self, first: Index, start: Index, end: Index) -> None:
        code = self.code
        with code.loop(end, start) as term:
            point = {**self.point, **ix.point_at(self.work.total.over, first + term)}
            for (element, head), buffer in zip(self.sources, self.streamed, strict=True):
                code.store(
                    (
                        buffer.load([term, at]),
                        scalar.rewrite(element, {**point, **ix.point_at(head, at)}),
                    )
                    for at in code.vectors(extent(head))
                )

    def _multiply(self, tile: Index, start: Index, count: Index) -> None:
        code, height = self.code, self.blocks.height
        for dot, held, streamed, dots in zip(
            self.work.dots, self.held, self.streamed, self.dots, strict=False
        ):
            depth, origin = Axis(held.shape[1]), dot.reduction.origin
            with code.loop((count + height - 1) // height) as step:
                stores = []
                for term, lane in itertools.product(range(height), self.lanes):
                    at = step * height + term
                    pair = (
                        streamed.load([start + at, depth.index]),
                        held.load([tile, depth.index, lane]),
                    )
                    product = scalar.binary("arith.mulf", *pair, origin)
                    stores.append(
                        (dots.load([at, lane]), reduce("arith.addf", [depth], product, origin))
                    )
                code.store(stores)

    def _weigh(self, tile: Index, first: Index, count: Index) -> None:
        """Turns the products into weights, which take the place of the first."""
        code, work = self.code, self.work
        # Weights are rounded for the sake of tensor cores. Here that would only cost time.
        weight = work.weight if self.blocks.is_exact else without_casts(work.weight)

        def weights(terms: list[Index], vector: Index) -> None:
            lane, rows = vector * code.lanes + code.lane.index, self._at_rows(tile, vector)
            stores = []
            for term in terms:
                places = [each.load([term, lane]) for each in self.dots]
                known: dict[Expr, Expr] = {
                    dot.reduction: at for dot, at in zip(work.dots, places, strict=True)
                }
                point = {**rows, **ix.point_at(work.total.over, first + term)}
                stores.append((places[0], scalar.rewrite(scalar.replace(weight, known), point)))
            code.store(stores)

        # A mask whose rows are not contiguous is transposed a square at a time.
        with code.loop(ix.constant(self.blocks.vectors)) as vector:
            self._in_groups(START, count, code.lanes, lambda terms: weights(terms, vector))

    def _accumulate(self, tile: Index, start: Index, count: Index) -> None:
        code, height, origin = self.code, self.blocks.height, self.work.total.origin
        term, last = Axis(self.blocks.terms), self.values.shape[1] - 1
        is_there = scalar.guard(count - term.index - 1)

        def updated(column: Index, lane: Index) -> tuple[Load, Expr]:
            value = self.values.load([start + term.index, column.at_most(last)])
            product = scalar.binary(
                "arith.mulf", value, self.dots[0].load([term.index, lane]), origin
            )
            added = reduce("arith.addf", [term], scalar.select(is_there, product, ZERO), origin)
            place = self.sums.load([tile, column, lane])
            return place, scalar.binary("arith.addf", added, place, origin)

        with code.loop(ix.constant(self.sums.shape[1] // height)) as step:
            code.store(updated(step * height + n, at) for n in range(height) for at in self.lanes)

    def _finish(self, tile: Index, result: Stored) -> None:
        code, work = self.code, self.work
        with code.loop((self.count - tile * self.width).clamp(0, self.width)) as row:
            stores = []
            for at in code.vectors(extent(work.columns)):
                point = {
                    **self.point,
                    self.row: self.first + tile * self.width + row,
                    **ix.point_at(work.columns, at),
                }
                value = scalar.replace(
                    work.result.body, {work.total: self.sums.load([tile, at, row])}
                )
                place = result.load(index.substitute(point) for index in work.result.indices)
                stores.append((place, scalar.rewrite(value, point)))
            code.store(stores)
