"""A gradient of attention as one launch. As in the forward pass, scores never leave registers.

The gradient's rows are queries or keys, and the terms of its sum are the others. A block keeps a
tile of rows, and goes through the terms a tile at a time: one or two products give their weights,
and another adds them up.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from torch_mlir import ir
from torch_mlir.dialects import gpu

from mlirpipe.gpu.mapping.attention import SIZE_STEP
from mlirpipe.gpu.mapping.contraction import Tiling, narrowed
from mlirpipe.gpu.mapping.elements import Task
from mlirpipe.gpu.mapping.products import Grid, Layout, zeros
from mlirpipe.gpu.mapping.results import PADDING, ResultTile
from mlirpipe.gpu.mapping.thread import Thread, Values, at_position, axis_values
from mlirpipe.gpu.mapping.tiles import Operand, Tile, pipeline, slots_for
from mlirpipe.index_ir import dtypes, scalar, structure
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.attention_gradient import AttentionGradient, attention_gradient_of
from mlirpipe.index_ir.expr import Apply, Constant, Expr, Load, find
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.masks import Span, may_show, outcomes
from mlirpipe.index_ir.tensor import Graph
from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.sizes import Size

_START = ix.constant(0)


@dataclass(frozen=True)
class GradientWork:
    """A gradient of attention, with its operands seen as matrices."""

    task: Task
    gradient: AttentionGradient
    weight: Expr
    held: tuple[Operand, ...]
    """Like `streamed`, one for each of the gradient's dots."""
    streamed: tuple[Operand, ...]
    value: Operand
    is_exact: bool
    """When false, a NaN in what a mask hides may go unseen."""

    @classmethod
    def of(cls, graph: Graph) -> "GradientWork | None":
        stages = structure.stages(graph)
        if len(graph.results) > 1 or not (found := attention_gradient_of(stages)):
            return None
        row, terms = (found.rows[-1],), found.total.over
        weight, value = narrowed(found.weight, found.value)
        held, streamed = [], []
        for dot in found.dots:
            pair = narrowed(dot.held, dot.streamed)
            held.append(Operand(pair[0], row, dot.reduction.over))
            streamed.append(Operand(pair[1], terms, dot.reduction.over))
        if any(operand.dtype != value.dtype for operand in held):
            return None
        task = Task(stages[-1], found.result.axes, found.result.body)
        operands = tuple(held), tuple(streamed), Operand(value, tuple(found.columns), terms)
        return cls(task, found, scalar.rewrite(weight, {}, _by_exp2), *operands, graph.is_exact)

    @property
    def row(self) -> Axis:
        return self.gradient.rows[-1]

    @property
    def terms(self) -> tuple[Axis, ...]:
        return self.gradient.total.over

    @property
    def batch(self) -> list[Axis]:
        return self.gradient.batch + self.gradient.rows[:-1]

    @cached_property
    def streamed_values(self) -> int | None:
        """Which of `streamed` has the same elements as `value`, so that one tile serves both."""
        columns = self.value.outer
        at = Axis(extent(columns)).index
        for number, operand in enumerate(self.streamed):
            if extent(operand.k_axes) == extent(columns) and at_position(
                operand.element, operand.k_axes, at
            ) is at_position(self.value.element, columns, at):
                return number
        return None

    @property
    def rounding(self) -> Task:
        """For `product_sums`: rounded weights need no more care than a 16-bit result does."""
        return replace(self.task, body=self.weight)

    def epilogue(self, total: Expr) -> Task:
        return replace(self.task, body=scalar.replace(self.task.body, {self.gradient.total: total}))

    def may_see(self, point: dict[Axis, Index], rows: Span, terms: Span) -> Expr:
        """False where a causal or a block mask hides all these terms from all these rows."""
        if self.is_exact or len(self.terms) > 1:
            return scalar.TRUE
        tile, visible = {self.row: rows, self.terms[0]: terms}, self.gradient.visible
        is_seen = scalar.both(outcomes(visible, tile).possibly, may_show(visible, tile))
        return scalar.rewrite(is_seen, point)


@dataclass(frozen=True)
class Weights:
    """The weights of the scores that one thread holds."""

    work: GradientWork
    thread: Thread
    scoring: Layout
    point: dict[Axis, Index]
    first_row: Index

    def load_by_row(self) -> None:
        """What is the same for every term stays in registers: loads cannot move past a barrier."""
        known, points = {self.work.row, *self.work.batch}, map(self._at_row, self.scoring.own_rows)
        loads = [load for load in find(self.work.weight, Load) if load.axes <= known]
        self.thread.values([scalar.rewrite(load, point) for point in points for load in loads])

    def of(self, first: Index, dots: list[Values]) -> Grid:
        """For the tile of terms that begins at `first`, given its products."""
        thread, work, count = self.thread, self.work, extent(self.work.terms)
        reductions = [dot.reduction for dot in work.gradient.dots]

        def weight(row: Index, column: Index, *products: ir.Value) -> Expr:
            known: dict[Expr, Expr] = dict(zip(reductions, map(thread.hold, products), strict=True))
            term = first + column
            point = self._at_row(row) | axis_values(work.terms, term.at_most(count - 1))
            value = scalar.rewrite(scalar.replace(work.weight, known), point)
            return scalar.select(scalar.inside(term, count), value, scalar.zero(value.dtype))

        columns, grids = self.scoring.own_columns, map(self.scoring.unpack, dots)
        return [
            thread.values([weight(row, *each) for each in zip(columns, *own, strict=True)])
            for row, *own in zip(self.scoring.own_rows, *grids, strict=True)
        ]

    def _at_row(self, row: Index) -> dict[Axis, Index]:
        axis = self.work.row
        return self.point | {axis: (self.first_row + row).at_most(axis.extent - 1)}


def _by_exp2(node: Expr) -> Expr | None:
    """The hardware's `exp2` makes it two instructions, where `exp` is eight."""
    if not isinstance(node, Apply) or (node.name, node.dtype) != ("math.exp", "f32"):
        return None
    factor = Constant(dtypes.round_float(math.log2(math.e), "f32"), "f32")
    scaled = scalar.binary("arith.mulf", node.operands[0], factor, node.origin)
    return scalar.apply("math.exp2", (scaled,), "f32", origin=node.origin)


def _padded(head: tuple[Axis, ...]) -> int:
    return round_up(extent(head), SIZE_STEP)


@dataclass(frozen=True)
class BlockedGradient:
    """The launch. A tile has `tiling.columns` terms, and a row's threads lie in one warp."""

    work: GradientWork
    tiling: Tiling

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @cached_property
    def block_grid(self) -> list[Size]:
        return [extent(self.work.batch), ceil_div(self.work.row.extent, self.tiling.rows)]

    @property
    def blocks(self) -> Size:
        return math.prod(self.block_grid)

    @property
    def steps(self) -> Size:
        return ceil_div(extent(self.work.terms), self.tiling.columns)

    @property
    def slots(self) -> int:
        return slots_for(self.tiling.slots, self.steps)

    @property
    def columns(self) -> int:
        """The size of a head of the gradient, padded."""
        return _padded(self.work.value.outer)

    @property
    def shared_bytes(self) -> int:
        work, tiling = self.work, self.tiling
        depth = sum(_padded(operand.k_axes) for operand in work.held)
        streamed = tiling.columns * (depth + self.columns * (work.streamed_values is None))
        weights = 0 if tiling.tensor_cores else tiling.rows * tiling.columns
        operands = tiling.rows * depth + self.slots * streamed + weights
        results = tiling.rows * (self.columns + PADDING)
        return max(operands * dtypes.BYTES[work.value.dtype], results * dtypes.BYTES["f32"])

    def emit(self, thread: Thread) -> None:
        _GradientThread(self, thread).emit()


class _GradientThread:
    def __init__(self, mapping: BlockedGradient, thread: Thread) -> None:
        self.mapping, self.work, self.thread = mapping, mapping.work, thread
        tiling, work, dtype = mapping.tiling, mapping.work, mapping.work.value.dtype
        batch, row_tile = ix.delinearize(thread.block, mapping.block_grid)
        self.point, self.first_row = axis_values(work.batch, batch), row_tile * tiling.rows
        self.scoring = tiling.product(thread, dtype, tiling.columns)
        self.weighting = tiling.product(thread, dtype, mapping.columns)
        self.weights = Weights(work, thread, self.scoring, self.point, self.first_row)

        def tile(operand: Operand, lines: int, slots: int, spacing: int) -> Tile:
            shape = lines, _padded(operand.k_axes)
            return Tile(thread, dtype, shape, operand.is_k_major, slots, spacing)

        spacing, slots = self.scoring.spacing, mapping.slots
        self.held = [tile(each, tiling.rows, 1, spacing[0]) for each in work.held]
        self.streamed = [tile(each, tiling.columns, slots, spacing[1]) for each in work.streamed]
        shape = mapping.columns, tiling.columns
        if work.streamed_values is None:
            layout = work.value.is_k_major, slots, self.weighting.spacing[1]
            self.values = Tile(thread, dtype, shape, *layout)
        else:
            twin = self.streamed[work.streamed_values]
            layout = not twin.is_k_major, slots, spacing[1]
            self.values = Tile(thread, dtype, shape, *layout, thread.buffers[twin.tensor])

    def emit(self) -> None:
        mapping, tiling, work, thread = self.mapping, self.mapping.tiling, self.work, self.thread
        for tile, operand in zip(self.held, work.held, strict=True):
            tile.fetch(operand, _START, (self.first_row, _START), self.point)
        self.weights.load_by_row()
        blocking = tiling.blocking(work.rounding, work.value.dtype, tiling.columns)
        empty = zeros(thread, self.weighting, "f32")
        self._store(
            pipeline(thread, mapping.steps, mapping.slots, self._fetch, self._step, empty, blocking)
        )

    def _is_needed(self, step: Index) -> Expr:
        rows, terms = self.mapping.tiling.rows, self.mapping.tiling.columns
        return self.work.may_see(self.point, Span(self.first_row, rows), Span(step * terms, terms))

    def _fetch(self, step: Index, slot: Index) -> None:
        work, first = self.work, step * self.mapping.tiling.columns
        with self.thread.when(self._is_needed(step)):
            for tile, operand in zip(self.streamed, work.streamed, strict=True):
                tile.fetch(operand, slot, (first, _START), self.point)
            if work.streamed_values is None:
                self.values.fetch(work.value, slot, (_START, first), self.point)

    def _step(self, step: Index, slot: Index, sums: Values) -> Values:
        return self.thread.update_when(
            self._is_needed(step), sums, lambda: self._add_terms(step, slot, sums)
        )

    def _add_terms(self, step: Index, slot: Index, sums: Values) -> Values:
        thread, gradient, scoring = self.thread, self.work.gradient, self.scoring
        first, dots = step * self.mapping.tiling.columns, []
        for dot, held, streamed in zip(gradient.dots, self.held, self.streamed, strict=True):
            with thread.location(dot.reduction.origin):
                empty = zeros(thread, scoring, "f32")
                dots.append(scoring.accumulate((held, _START), (streamed, slot), empty))
        weights = self.weights.of(first, dots)
        with thread.location(gradient.total.origin):
            return self.weighting.accumulate_held(weights, scoring, (self.values, slot), sums)

    def _store(self, sums: Values) -> None:
        thread, work, mapping = self.thread, self.work, self.mapping
        axes, shape = ((work.row,), work.value.outer), (mapping.tiling.rows, mapping.columns)
        results = ResultTile(thread, axes, (self.first_row, _START), shape)
        thread.release_shared()
        total = results.share(self.weighting, sums)
        gpu.barrier()
        results.store(work.epilogue(total), self.point)
