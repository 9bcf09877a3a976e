"""Attention for a few queries, with the keys split into chunks that threads share.

Each chunk gets a softmax of its own, and a second loop combines them. The chunks have a fixed
size, so results do not depend on the number of threads. Grouped heads read their keys together.
"""

import math

from torch_mlir import ir

from mlirpipe.cpu.ops.attention.loops import START, Loops, larger, shift_for
from mlirpipe.cpu.ops.attention.work import ZERO
from mlirpipe.cpu.ops.vectorize.reductions import across_lanes
from mlirpipe.cpu.ops.vectorize.registers import Values
from mlirpipe.cpu.ops.vectorize.tile import Stored
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attention import HIDDEN, ORDERED_EQUAL
from mlirpipe.index_ir.axes import merge_reduction_axes
from mlirpipe.index_ir.emitter import Lane, PartialLane, lane_of
from mlirpipe.index_ir.expr import AxisValues, Expr, Load, Reduce, reduce
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.mlir import builder
from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.runtime.program.generator import FEW_TOKENS
from mlirpipe.sizes import Size, is_static, smallest

MOST_ROWS = 12
"""With more queries than this, they fill enough of a vector's lanes for `many_queries`."""
_WHOLE_HEAD = 8
"""How far the product of a query and a key is unrolled, in vectors. Most heads fit in that."""


def emit(code: Loops, result: Stored, chunk: int, accumulators: int, enabled: Size) -> None:
    """Emits the loops, which run only if `enabled` is 1.

    The queries along an axis of run-time size are done in turn, while their chunk stays in cache.
    """
    work = code.work
    # A chunk is one running sum, so hidden keys at its end change no bit: a query gets the same
    # result with later queries beside it as alone.
    code.sums_long_blocks = True
    fixed = [axis for axis in work.rows if is_static(axis.extent)]
    outer = [*work.batch, *(axis for axis in work.rows if axis not in fixed)]
    counts, chunks = [axis.extent for axis in fixed], ceil_div(work.keys.extent, chunk)
    batch = [axis.extent for axis in work.batch]
    turns = [smallest(axis.extent, FEW_TOKENS) for axis in outer[len(batch) :]]
    columns, axes = round_up(work.column.extent, code.lanes), [*outer, *fixed]
    sums = code.allocate(*batch, *turns, chunks, math.prod(counts), columns)
    totals = code.allocate(*batch, *turns, chunks, math.prod(counts), 2)
    with code.shared_loop([*batch, chunks * enabled, *turns]) as place:
        place.append(place.pop(len(batch)))
        rows = [ix.delinearize(ix.constant(row), counts) for row in range(math.prod(counts))]
        points = [dict(zip(axes, (*place[:-1], *row), strict=True)) for row in rows]
        first = place[-1] * chunk
        count, weights = code.visible_keys(points, first, chunk), code.allocate(len(rows), chunk)
        _multiply(code, weights, points, first, count)
        for row, point in enumerate(points):
            pair = _softmax(code, weights, ix.constant(row), point, first, count)
            for slot, value in enumerate(pair):
                code.put(totals.load([*place, ix.constant(row), ix.constant(slot)]), value)
        key = Axis(chunk)
        value = scalar.rewrite(work.form.value, {**points[0], work.keys: first + key.index})
        stores = [
            (
                sums.load([*place, row, at]),
                code.weighted_sum(
                    key,
                    count,
                    weights.load([row, key.index]),
                    scalar.rewrite(value, {work.column: at}),
                ),
            )
            for at in code.vectors(work.column.extent)
            for row in map(ix.constant, range(len(rows)))
        ]
        with code.unrolling(1):  # A step that is left over would round its product.
            for start in range(0, len(stores), accumulators):
                code.store(stores[start : start + accumulators])
    with code.shared_loop([*batch, *turns, math.prod(counts) * enabled]) as place:
        point = dict(zip(axes, (*place[:-1], *ix.delinearize(place[-1], counts)), strict=True))
        code.store(_combined(code, result, sums, totals, place, point))
    code.sums_long_blocks = False


def _multiply(
    code: Loops, scores: Stored, points: list[dict[Axis, Index]], first: Index, count: Index
) -> None:
    by_width = {width: Lane(width) for width in range(1, code.lanes + 1)}
    dots = merge_reduction_axes(code.work.form.dots)

    def dot(point: AxisValues) -> Expr:
        product = scalar.rewrite(dots, point)
        assert isinstance(product, Reduce)
        return across_lanes(product, by_width, code.lanes, 1)

    with code.loop(count) as key, code.unrolling(_WHOLE_HEAD):
        at_key = {code.work.keys: first + key}
        code.store(
            (scores.load([ix.constant(row), key]), dot({**point, **at_key}))
            for row, point in enumerate(points)
        )


def _softmax(
    code: Loops, scores: Stored, row: Index, point: AxisValues, first: Index, count: Index
) -> tuple[ir.Value, ir.Value]:
    """Turn a row of products into weights, not yet divided. Returns their maximum and their sum."""
    work, vectors = code.work, (count + code.lanes - 1) // code.lanes

    def place(vector: Index) -> Load:
        return scores.load([row, vector * code.lanes + code.lane.index])

    def score(vector: Index, so_far: Values) -> Values:
        keys = code.partial(vector * code.lanes, count)
        (value,) = code.values([work.score(place(vector), {**point, work.keys: first + keys})])
        lane = lane_of(keys.axes)
        assert isinstance(lane, PartialLane)
        value = builder.select(code.mask(lane), value, code.splat(-math.inf))
        code.put(place(vector), value)
        return [larger(so_far[0], value)]

    def exponentiate(vector: Index, so_far: Values) -> Values:
        code.put(place(vector), weight := code.exp_of_gap(code.values([place(vector)])[0], shift))
        return [builder.binary("arith.addf", so_far[0], weight)]

    row_max = _across("maxnumf", *code.fold(START, vectors, [code.splat(-math.inf)], score))
    shift = code.broadcast(shift_for(row_max), code.lane)
    return row_max, _across("add", *code.fold(START, vectors, [code.splat(0.0)], exponentiate))


def _across(kind: str, vector: ir.Value) -> ir.Value:
    return builder.create(
        "vector.reduction",
        vector.type.element_type,
        [vector],
        kind=ir.Attribute.parse(f"#vector.kind<{kind}>"),
        fastmath=ir.Attribute.parse("#arith.fastmath<reassoc>"),
    )


def _combined(
    code: Loops, result: Stored, sums: Stored, totals: Stored, place: list[Index], point: AxisValues
) -> list[tuple[Load, Expr]]:
    work, origin = code.work, code.work.form.weighted.origin
    *batch, row = place

    def part(buffer: Stored, chunk: Axis, at: Index) -> Load:
        return buffer.load([*batch, chunk.index, row, at])

    chunk, other = (Axis(sums.shape[-3]) for _ in range(2))
    row_max = reduce("arith.maximumf", [other], part(totals, other, START), origin)
    is_hidden = scalar.apply("arith.cmpf", (row_max, HIDDEN), "i1", ORDERED_EQUAL)
    shift = scalar.select(is_hidden, ZERO, row_max)
    gap = scalar.binary("arith.subf", part(totals, chunk, START), shift, origin)
    weight = scalar.apply("math.exp", (gap,), "f32", origin=origin)

    def total(element: Load) -> Expr:
        term = scalar.binary("arith.mulf", weight, element, origin)
        return reduce("arith.addf", [chunk], term, origin)

    code.value(row_max)  # Once, before the loops that read it.
    row_sum = total(part(totals, chunk, START + 1))
    return [
        work.stored(
            result, {**point, work.column: at}, total(part(sums, chunk, at)), row_max, row_sum
        )
        for at in code.vectors(work.column.extent)
    ]
