"""Attention as one launch. The scores never leave registers, because the softmax is online.

A block keeps a tile of queries and goes through the keys a tile at a time. It holds each row's
highest score so far, and scales down what it has summed whenever that rises.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from torch_mlir import ir
from torch_mlir.dialects import gpu

from mlirpipe.gpu.mapping.contraction import Tiling, accumulator_dtype, factors, finished, renamed
from mlirpipe.gpu.mapping.elements import Stage
from mlirpipe.gpu.mapping.products import Grid, Product, zeros
from mlirpipe.gpu.mapping.results import PADDING, ResultTile
from mlirpipe.gpu.mapping.thread import Thread, Values, axis_values, pieces
from mlirpipe.gpu.mapping.tiles import Operand, Tile, pipeline
from mlirpipe.index_ir import dtypes, scalar, structure
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.expr import Apply, Constant, Expr, Guard, Reduce, find, outer_reductions
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.scalar import zero
from mlirpipe.index_ir.structure import extent
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import create
from mlirpipe.passes.causal import masked

_HIDDEN = Constant(-math.inf, "f32")
_ORDERED_EQUAL = 1
"""The predicate of `arith.cmpf`."""
SIZE_STEP = 16
"""Head sizes are padded to a multiple of this."""


@dataclass(frozen=True)
class AttentionWork:
    """`sum(exp(score - peak) / divisor * value)` over the keys, with scores from a product."""

    stage: Stage
    weighted: Reduce
    divisor: Expr | None
    score: Expr
    """Of the product `dots`: scaled, masked, and whatever else the model does."""
    dots: Reduce
    peak: Reduce
    total: Reduce
    query: Operand
    key: Operand
    value: Operand

    @classmethod
    def of(cls, stage: Stage) -> "AttentionWork | None":
        stage = replace(stage, body=scalar.rewrite(stage.body, {}, _without_redundant_mask))
        for weighted in outer_reductions([stage.body]):
            pair = factors(weighted) or ()
            for weights, value in zip(pair, pair[::-1], strict=True):
                if not find(value, Reduce) and (
                    work := cls._match(stage, weighted, weights, value)
                ):
                    return work
        return None

    @classmethod
    def _match(
        cls, stage: Stage, weighted: Reduce, weights: Expr, value: Expr
    ) -> "AttentionWork | None":
        keys = weighted.over
        exponential, divisor = structure.without_casts(weights), None
        match exponential:
            case Apply("arith.divf", (top, bottom)) if bottom.axes.isdisjoint(keys):
                exponential, divisor = top, bottom
        match exponential:
            case Apply("math.exp", (Apply("arith.subf", (score, shift)),), "f32"):
                pass
            case _:
                return None
        peak = _reduction_of(shift, "arith.maximumf", score, keys)
        total = _reduction_of(divisor or stage.body, "arith.addf", exponential, keys)
        if peak is None or total is None or not _is_peak_or_zero(shift, peak):
            return None
        dots, *others = find(score, Reduce) or [peak]
        query, key = sorted(factors(dots) or (score, score), key=lambda s: keys[-1] in s.axes)
        if others or query is key or not query.axes.isdisjoint(keys) or key.dtype != value.dtype:
            return None
        rows = [a for a in stage.axes if a in query.axes and a not in key.axes | value.axes]
        columns = tuple(axis for axis in stage.axes if axis in value.axes - score.axes)
        operands = (
            Operand(query, tuple(rows[-1:]), dots.over),
            Operand(key, keys, dots.over),
            Operand(value, columns, keys),
        )
        work = cls(stage, weighted, divisor, score, dots, peak, total, *operands)
        nothing = zero("f32")
        return None if find(work.epilogue(nothing, nothing, nothing), Reduce) else work

    @property
    def batch(self) -> tuple[Axis, ...]:
        return tuple(a for a in self.stage.axes if a not in self.query.outer + self.value.outer)

    def epilogue(self, weighted: Expr, peak: Expr, total: Expr) -> Expr:
        if self.divisor is not None:
            weighted = scalar.binary("arith.divf", weighted, self.divisor, self.weighted.origin)
        body = scalar.replace(self.stage.body, {self.weighted: finished(self.weighted, weighted)})
        return scalar.replace(scalar.replace(body, {self.total: total}), {self.peak: peak})

    @cached_property
    def last_visible_key(self) -> Index | None:
        """Under a causal mask, for the query at the row axis."""
        match masked(self.score, ()), self.key.outer:
            case (Guard(index), hidden), (key,) if hidden == -math.inf:
                if index.terms == {key: -1} | dict.fromkeys(self.query.outer, 1):
                    return index + key.index
        return None


def _without_redundant_mask(node: Expr) -> Expr | None:
    """Drops a guard that only spells out a zero which a hidden score gives anyway."""
    match structure.guarded(node):
        case guard, value, Constant(0) if masked(value, ()) == (guard, 0):
            return value
    return None


def _reduction_of(root: Expr, combiner: str, term: Expr, keys: tuple[Axis, ...]) -> Reduce | None:
    """The reduction in `root` of `term` over all the keys."""
    for reduction in outer_reductions([root]):
        same_keys = [a.extent for a in reduction.over] == [a.extent for a in keys]
        is_plain = reduction.inits[0] in (_HIDDEN, zero("f32"))
        if same_keys and is_plain and renamed(reduction, keys).combining == (combiner, term):
            return reduction
    return None


def _is_peak_or_zero(shift: Expr, peak: Reduce) -> bool:
    """Whether `shift` is the peak, except perhaps where every key is hidden."""
    match shift:
        case Apply("arith.select", (Apply("arith.cmpf", compared, _, predicate), _, otherwise)):
            is_test = predicate == _ORDERED_EQUAL and compared == (peak, _HIDDEN)
            return is_test and otherwise is peak and shift.operands[1] is zero("f32")
    return shift is peak


@dataclass(frozen=True)
class Attention:
    """`tiling.columns` is the keys in a tile. A row's threads must lie within one warp."""

    work: AttentionWork
    tiling: Tiling

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @cached_property
    def block_grid(self) -> list[int]:
        return [extent(self.work.batch), pieces(extent(self.work.query.outer), self.tiling.rows)]

    @property
    def blocks(self) -> int:
        return math.prod(self.block_grid)

    @property
    def steps(self) -> int:
        return pieces(extent(self.work.key.outer), self.tiling.columns)

    @property
    def slots(self) -> int:
        return min(self.tiling.slots, self.steps)

    @cached_property
    def head_sizes(self) -> list[int]:
        """Of the keys and of the values, padded."""
        sizes = extent(self.work.key.depth), extent(self.work.value.outer)
        return [pieces(size, SIZE_STEP) * SIZE_STEP for size in sizes]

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
    def __init__(self, mapping: Attention, thread: Thread) -> None:
        self.mapping, self.work, self.thread = mapping, mapping.work, thread
        tiling, work, dtype = mapping.tiling, mapping.work, mapping.work.key.dtype
        batch, row_tile = ix.delinearize(thread.block, mapping.block_grid)
        self.point, self.first_row = axis_values(work.batch, batch), row_tile * tiling.rows
        key_size, value_size = mapping.head_sizes
        self.scoring: Product = tiling.product(thread, dtype, tiling.columns)
        self.weighting: Product = tiling.product(thread, dtype, value_size)

        def tile(operand: Operand, shape: tuple[int, int], slots: int, spacing: int) -> Tile:
            return Tile(thread, dtype, shape, operand.is_depth_major, slots, spacing)

        keys, slots = tiling.columns, mapping.slots
        self.queries = tile(work.query, (tiling.rows, key_size), 1, self.scoring.spacing[0])
        self.keys = tile(work.key, (keys, key_size), slots, self.scoring.spacing[1])
        self.values = tile(work.value, (value_size, keys), slots, self.weighting.spacing[1])

    def emit(self) -> None:
        thread, mapping, start = self.thread, self.mapping, ix.constant(0)
        self.queries.fetch(self.work.query, start, (self.first_row, start), self.point)
        rows = len(self.scoring.own_rows)
        state = [thread.value(_HIDDEN)] * rows + [thread.value(zero("f32"))] * rows
        state += zeros(thread, self.weighting, accumulator_dtype(self.work.key.dtype))
        steps, slots = mapping.steps, mapping.slots
        state = pipeline(thread, steps, slots, self._fetch, self._step, state, self._needed_steps())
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
        peaks, totals, sums = self._parts(state)
        weights = []
        for row, scores in enumerate(self._scores(step, slot)):
            highest = reduce(_maximum, scores, peaks[row])
            highest = self.thread.combine_lanes("arith.maximumf", highest, self.scoring.row_lanes)
            # While every key so far is hidden, -inf minus -inf would make a NaN.
            is_hidden = builder.compare("arith.cmpf", _ORDERED_EQUAL, highest, -math.inf)
            shift = builder.select(is_hidden, self.thread.value(zero("f32")), highest)
            fade, *own = (_exp_of_difference(value, shift) for value in (peaks[row], *scores))
            peaks[row] = highest
            totals[row] = reduce(_add, own, builder.binary("arith.mulf", totals[row], fade))
            sums[row] = [builder.binary("arith.mulf", value, fade) for value in sums[row]]
            weights.append([self._narrowed(weight) for weight in own])
        with self.thread.location(self.work.weighted.origin):
            packed = self.weighting.pack(sums)
            packed = self.weighting.accumulate_held(
                weights, self.scoring, (self.values, slot), packed
            )
        return peaks + totals + packed

    def _scores(self, step: Index, slot: Index) -> Grid:
        thread, work, product = self.thread, self.work, self.scoring
        with thread.location(work.dots.origin):
            queries = self.queries, ix.constant(0)
            dots = product.accumulate(queries, (self.keys, slot), zeros(thread, product, "f32"))
        rows, keys = extent(work.query.outer), extent(work.key.outer)

        def score(row: Index, column: Index, dot: ir.Value) -> Expr:
            key = step * self.mapping.tiling.columns + column
            point = axis_values(work.query.outer, (self.first_row + row).clamp(0, rows - 1))
            point |= self.point | axis_values(work.key.outer, key.clamp(0, keys - 1))
            value = scalar.replace(work.score, {work.dots: finished(work.dots, thread.hold(dot))})
            return scalar.select(scalar.inside(key, keys), scalar.rewrite(value, point), _HIDDEN)

        return [
            thread.values(
                [score(row, *pair) for pair in zip(product.own_columns, own, strict=True)]
            )
            for row, own in zip(product.own_rows, product.unpack(dots), strict=True)
        ]

    def _narrowed(self, weight: ir.Value) -> ir.Value:
        kind = builder.element_type(self.work.value.dtype)
        return weight if weight.type == kind else create("arith.truncf", kind, [weight])

    def _store(self, peaks: Values, totals: Values, sums: Grid) -> None:
        thread, work, product = self.thread, self.work, self.weighting
        totals = [thread.combine_lanes("arith.addf", total, product.row_lanes) for total in totals]
        axes, corner = (work.query.outer, work.value.outer), (self.first_row, ix.constant(0))
        shape = self.mapping.tiling.rows, self.mapping.head_sizes[1]
        results = ResultTile(thread, axes, corner, shape)
        thread.release_shared()
        weighted = results.share(product, product.pack(sums))
        peak, total = (results.share_by_row(product, values) for values in (peaks, totals))
        gpu.barrier()
        results.store(replace(work.stage, body=work.epilogue(weighted, peak, total)), self.point)


def _maximum(left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.binary("arith.maximumf", left, right)


def _add(left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.binary("arith.addf", left, right)


def _exp_of_difference(value: ir.Value, shift: ir.Value) -> ir.Value:
    """By the hardware's own power of two, which is two instructions where `exp` is eight."""
    scaled = builder.binary(
        "arith.mulf", builder.binary("arith.subf", value, shift), math.log2(math.e)
    )
    return create("math.exp2", value.type, [scaled])
