"""Attention as one launch. The scores never leave registers, because the softmax is online.

A block keeps a tile of queries and goes through the keys a tile at a time. It holds each row's
maximum score so far, and rescales its accumulators whenever that rises.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from torch_mlir import ir
from torch_mlir.dialects import gpu

from mlirpipe.gpu.mapping.contraction import (
    Tiling,
    accumulator_dtype,
    finished,
    matrix_product,
    narrowed,
)
from mlirpipe.gpu.mapping.elements import Task
from mlirpipe.gpu.mapping.products import Grid, Product, zeros
from mlirpipe.gpu.mapping.results import PADDING, ResultTile
from mlirpipe.gpu.mapping.thread import Thread, Values, add_each, axis_values
from mlirpipe.gpu.mapping.tiles import Operand, Tile, pipeline, slots_for
from mlirpipe.index_ir import dtypes, scalar
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.attention import HIDDEN, ORDERED_EQUAL, Attention, OnlineForm, online_form
from mlirpipe.index_ir.expr import Expr, Reduce, find
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.scalar import zero
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import create
from mlirpipe.runtime.rounding import ceil_div, round_up
from mlirpipe.runtime.sizes import Size, is_static

SIZE_STEP = 16
"""Head sizes are padded to a multiple of this."""


@dataclass(frozen=True)
class AttentionWork:
    """Attention, with its three operands seen as matrices."""

    task: Task
    attention: Attention
    form: OnlineForm
    query: Operand
    key: Operand
    value: Operand

    @classmethod
    def of(cls, task: Task, attention: Attention) -> "AttentionWork | None":
        """`task` has the tensors of `attention` inlined."""
        form = online_form(attention, task.body)
        if form is None or not (scoring := matrix_product(task.axes, form.dots)):
            return None
        keys, (_, value) = form.weighted.over, narrowed(form.weight, form.value)
        pair = scoring.lhs.element, scoring.rhs.element
        query, key = sorted(pair, key=lambda factor: keys[-1] in factor.axes)
        if not query.axes.isdisjoint(keys) or key.dtype != value.dtype:
            return None
        rows = [a for a in task.axes if a in query.axes and a not in key.axes | value.axes]
        columns = tuple(axis for axis in task.axes if axis in value.axes - form.score.axes)
        if not is_static(extent(columns), extent(form.dots.over)):
            return None
        operands = (
            Operand(query, tuple(rows[-1:]), form.dots.over),
            Operand(key, keys, form.dots.over),
            Operand(value, columns, keys),
        )
        work, nothing = cls(task, attention, form, *operands), zero("f32")
        return None if find(work.epilogue(nothing, nothing, nothing), Reduce) else work

    @property
    def batch(self) -> tuple[Axis, ...]:
        return tuple(a for a in self.task.axes if a not in self.query.outer + self.value.outer)

    def epilogue(self, weighted: Expr, row_max: Expr, row_sum: Expr) -> Expr:
        """The result, given what the loop over the keys has accumulated."""
        form = self.form
        if form.divisor is not None:
            weighted = scalar.binary("arith.divf", weighted, form.divisor, form.weighted.origin)
        body = scalar.replace(self.task.body, {form.weighted: finished(form.weighted, weighted)})
        body = scalar.replace(body, {form.row_sum: row_sum})
        return scalar.replace(body, {form.row_max: row_max})

    @cached_property
    def last_visible_key(self) -> Index | None:
        """Under a causal mask, the last key that the query at the row axis sees."""
        mask, keys = self.attention.mask, self.key.outer
        if mask is None or len(keys) > 1:
            return None
        is_diagonal = mask.index.terms == {keys[0]: -1} | dict.fromkeys(self.query.outer, 1)
        return mask.index + keys[0].index if is_diagonal else None


@dataclass(frozen=True)
class FusedAttention:
    """`tiling.columns` is the keys in a tile. A row's threads must lie within one warp."""

    work: AttentionWork
    tiling: Tiling

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @cached_property
    def block_grid(self) -> list[int]:
        return [extent(self.work.batch), ceil_div(extent(self.work.query.outer), self.tiling.rows)]

    @property
    def blocks(self) -> Size:
        return math.prod(self.block_grid)

    @property
    def steps(self) -> Size:
        return ceil_div(extent(self.work.key.outer), self.tiling.columns)

    @property
    def slots(self) -> int:
        return slots_for(self.tiling.slots, self.steps)

    @cached_property
    def head_sizes(self) -> list[int]:
        """The head sizes of the keys and of the values, padded."""
        sizes = extent(self.work.key.k_axes), extent(self.work.value.outer)
        return [round_up(size, SIZE_STEP) for size in sizes]

    @property
    def shared_bytes(self) -> int:
        tiling = self.tiling
        queries, streamed = tiling.rows * self.head_sizes[0], tiling.columns * sum(self.head_sizes)
        weights = 0 if tiling.tensor_cores else tiling.rows * tiling.columns
        operands = (queries + self.slots * streamed + weights) * dtypes.BYTES[self.work.key.dtype]
        return max(operands, tiling.rows * (self.head_sizes[1] + 2 * PADDING) * dtypes.BYTES["f32"])

    def emit(self, thread: Thread) -> None:
        _AttentionThread(self, thread).emit()


class _AttentionThread:
    def __init__(self, mapping: FusedAttention, thread: Thread) -> None:
        self.mapping, self.work, self.thread = mapping, mapping.work, thread
        tiling, work, dtype = mapping.tiling, mapping.work, mapping.work.key.dtype
        batch, row_tile = ix.delinearize(thread.block, mapping.block_grid)
        self.point, self.first_row = axis_values(work.batch, batch), row_tile * tiling.rows
        key_size, value_size = mapping.head_sizes
        self.scoring: Product = tiling.product(thread, dtype, tiling.columns)
        self.weighting: Product = tiling.product(thread, dtype, value_size)

        def tile(operand: Operand, shape: tuple[int, int], slots: int, spacing: int) -> Tile:
            return Tile(thread, dtype, shape, operand.is_k_major, slots, spacing)

        keys, slots = tiling.columns, mapping.slots
        self.queries = tile(work.query, (tiling.rows, key_size), 1, self.scoring.spacing[0])
        self.keys = tile(work.key, (keys, key_size), slots, self.scoring.spacing[1])
        self.values = tile(work.value, (value_size, keys), slots, self.weighting.spacing[1])

    def emit(self) -> None:
        thread, mapping, start = self.thread, self.mapping, ix.constant(0)
        self.queries.fetch(self.work.query, start, (self.first_row, start), self.point)
        rows = len(self.scoring.own_rows)
        state = [thread.value(HIDDEN)] * rows + [thread.value(zero("f32"))] * rows
        state += zeros(thread, self.weighting, accumulator_dtype(self.work.key.dtype))
        tiling, work = mapping.tiling, self.work
        loop = mapping.steps, mapping.slots, self._fetch, self._step, state
        blocking = tiling.blocking(work.task, work.key.dtype, tiling.columns)
        state = pipeline(thread, *loop, blocking, self._needed_steps(), self._merge)
        self._store(*self._parts(state))

    def _needed_steps(self) -> Index | None:
        """Tiles of keys that a causal mask hides from the whole block are skipped."""
        visible, tiling = self.work.last_visible_key, self.mapping.tiling
        if visible is None:
            return None
        last_row = dict.fromkeys(self.work.query.outer, self.first_row + (tiling.rows - 1))
        return (visible.substitute(last_row) // tiling.columns + 1).clamp(1, self.mapping.steps)

    def _parts(self, state: Values) -> tuple[Values, Values, Grid]:
        rows = len(self.scoring.own_rows)
        return state[:rows], state[rows : 2 * rows], self.weighting.unpack(state[2 * rows :])

    def _fetch(self, step: Index, slot: Index) -> None:
        first_key, start = step * self.mapping.tiling.columns, ix.constant(0)
        self.keys.fetch(self.work.key, slot, (first_key, start), self.point)
        self.values.fetch(self.work.value, slot, (start, first_key), self.point)

    def _step(self, step: Index, slot: Index, state: Values) -> Values:
        maxima, row_sums, accumulators = self._parts(state)
        weights = []
        for row, scores in enumerate(self._scores(step, slot)):
            maximum = reduce(_maximum, scores, maxima[row])
            maximum = self.thread.combine_lanes("arith.maximumf", maximum, self.scoring.row_lanes)
            shift = _shift_for(maximum)
            rescale, *own = (_exp_of_difference(value, shift) for value in (maxima[row], *scores))
            maxima[row] = maximum
            row_sums[row] = reduce(_add, own, builder.binary("arith.mulf", row_sums[row], rescale))
            accumulators[row] = [
                builder.binary("arith.mulf", value, rescale) for value in accumulators[row]
            ]
            weights.append([self._narrowed(weight) for weight in own])
        with self.thread.location(self.work.form.weighted.origin):
            packed = self.weighting.pack(accumulators)
            packed = self.weighting.accumulate_held(
                weights, self.scoring, (self.values, slot), packed
            )
        return maxima + row_sums + packed

    def _merge(self, earlier: Values, later: Values) -> Values:
        """The state after two blocks of keys, each of which was summed against its own maximum."""
        maxima, row_sums, accumulators = [], [], []
        sides = (zip(*self._parts(state), strict=True) for state in (earlier, later))
        for rows in zip(*sides, strict=True):
            maximum = _maximum(rows[0][0], rows[1][0])
            shift, rescaled = _shift_for(maximum), []
            for own_maximum, row_sum, own in rows:
                rescale = _exp_of_difference(own_maximum, shift)
                rescaled.append([builder.binary("arith.mulf", v, rescale) for v in (row_sum, *own)])
            row_sum, *own = add_each(*rescaled)
            maxima.append(maximum)
            row_sums.append(row_sum)
            accumulators.append(own)
        return maxima + row_sums + self.weighting.pack(accumulators)

    def _scores(self, step: Index, slot: Index) -> Grid:
        thread, work, form, product = self.thread, self.work, self.work.form, self.scoring
        with thread.location(form.dots.origin):
            queries = self.queries, ix.constant(0)
            dots = product.accumulate(queries, (self.keys, slot), zeros(thread, product, "f32"))
        rows, keys = extent(work.query.outer), extent(work.key.outer)

        def score(row: Index, column: Index, dot: ir.Value) -> Expr:
            key = step * self.mapping.tiling.columns + column
            point = axis_values(work.query.outer, (self.first_row + row).clamp(0, rows - 1))
            point |= self.point | axis_values(work.key.outer, key.clamp(0, keys - 1))
            value = scalar.replace(form.score, {form.dots: finished(form.dots, thread.hold(dot))})
            return scalar.select(scalar.inside(key, keys), scalar.rewrite(value, point), HIDDEN)

        return [
            thread.values(
                [score(row, *pair) for pair in zip(product.own_columns, own, strict=True)]
            )
            for row, own in zip(product.own_rows, product.unpack(dots), strict=True)
        ]

    def _narrowed(self, weight: ir.Value) -> ir.Value:
        kind = builder.element_type(self.work.value.dtype)
        return weight if weight.type == kind else create("arith.truncf", kind, [weight])

    def _store(self, maxima: Values, row_sums: Values, accumulators: Grid) -> None:
        thread, work, product = self.thread, self.work, self.weighting
        row_sums = [
            thread.combine_lanes("arith.addf", row_sum, product.row_lanes) for row_sum in row_sums
        ]
        axes, corner = (work.query.outer, work.value.outer), (self.first_row, ix.constant(0))
        shape = self.mapping.tiling.rows, self.mapping.head_sizes[1]
        results = ResultTile(thread, axes, corner, shape)
        thread.release_shared()
        weighted = results.share(product, product.pack(accumulators))
        row_max, row_sum = (results.share_by_row(product, values) for values in (maxima, row_sums))
        gpu.barrier()
        results.store(
            replace(work.task, body=work.epilogue(weighted, row_max, row_sum)), self.point
        )


def _maximum(left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.binary("arith.maximumf", left, right)


def _add(left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.binary("arith.addf", left, right)


def _shift_for(maximum: ir.Value) -> ir.Value:
    """The row maximum, or zero while every key is hidden: -inf minus -inf would be NaN."""
    is_hidden = builder.compare("arith.cmpf", ORDERED_EQUAL, maximum, -math.inf)
    return builder.select(is_hidden, builder.constant(maximum.type, 0.0), maximum)


def _exp_of_difference(value: ir.Value, shift: ir.Value) -> ir.Value:
    """By the hardware's own power of two, which is two instructions where `exp` is eight."""
    scaled = builder.binary(
        "arith.mulf", builder.binary("arith.subf", value, shift), math.log2(math.e)
    )
    return create("math.exp2", value.type, [scaled])
