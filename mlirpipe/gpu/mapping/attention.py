"""Attention as one launch. The scores never leave registers, because the softmax is online.

A block keeps a tile of queries and goes through the keys a tile at a time. It holds each row's
maximum score so far, and rescales its accumulators whenever that rises.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from torch_mlir.dialects import gpu

from mlirpipe.gpu.mapping.contraction import (
    Tiling,
    finished,
    matrix_product,
    narrowed,
    split_k,
)
from mlirpipe.gpu.mapping.elements import Task
from mlirpipe.gpu.mapping.products import Product, zeros
from mlirpipe.gpu.mapping.results import PADDING, ResultTile
from mlirpipe.gpu.mapping.softmax import OnlineSoftmax
from mlirpipe.gpu.mapping.thread import Thread, Values, axis_values
from mlirpipe.gpu.mapping.tiles import Operand, Tile, pipeline, slots_for
from mlirpipe.index_ir import dtypes, expr, scalar
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.attention import (
    HIDDEN,
    ORDERED_EQUAL,
    Attention,
    OnlineForm,
    online_form,
    statistics_of,
    visibility,
)
from mlirpipe.index_ir.expr import Expr, Reduce, find
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.masks import Span, may_show
from mlirpipe.index_ir.scalar import zero
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.sizes import Size, is_static, symbol, symbols_in, typical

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
    statistics: tuple[Task, ...]
    """The kernel's other results: each row's maximum and sum, for a backward pass."""
    longest_head: int
    """If not 0, a bound on the head sizes that vary, which are also multiples of a wide access."""

    @classmethod
    def of(
        cls, task: Task, attention: Attention, others: list[Tensor], longest_head: int
    ) -> "AttentionWork | None":
        """None if an online softmax cannot do it. `task` has the tensors of `attention` inlined."""
        form = online_form(attention, task.body)
        if form is None or not (scoring := matrix_product(task.axes, form.dots)):
            return None
        keys, (_, value) = form.weighted.over, narrowed(form.weight, form.value)
        pair = scoring.lhs.element, scoring.rhs.element
        query, key = sorted(pair, key=lambda factor: keys[-1] in factor.axes)
        if not query.axes.isdisjoint(keys) or key.dtype != value.dtype:
            return None
        rows = [a for a in task.axes if a in query.axes and a not in key.axes | value.axes]
        rows.sort(key=lambda axis: typical(axis.extent))  # Tokens, and not a group of heads.
        columns = tuple(axis for axis in task.axes if axis in value.axes - form.score.axes)
        varying = [size for size in map(extent, (columns, form.dots.over)) if not is_static(size)]
        aligned = tuple(symbols_in(varying))
        if varying and not (longest_head and set(varying) == set(map(symbol, aligned))):
            return None
        found = statistics_of(attention, form, others)
        if found is None or (form.factor and not form.factor.axes.isdisjoint(columns)):
            return None
        statistics = tuple(
            Task(t, own.axes, own.body) for t, own in zip(others, found, strict=True)
        )
        operands = (
            Operand(query, tuple(rows[-1:]), form.dots.over, aligned=aligned),
            Operand(key, keys, form.dots.over, aligned=aligned),
            Operand(value, columns, keys, aligned=aligned),
        )
        work, nothing = cls(task, attention, form, *operands, statistics, longest_head), zero("f32")
        return None if find(work.epilogue(nothing, nothing, nothing), Reduce) else work

    @property
    def heads(self) -> tuple[Size, Size]:
        """The head sizes of the keys and of the values."""
        return extent(self.key.k_axes), extent(self.value.outer)

    @property
    def longest_heads(self) -> list[int]:
        return [size if is_static(size) else self.longest_head for size in self.heads]

    @property
    def batch(self) -> tuple[Axis, ...]:
        return tuple(a for a in self.task.axes if a not in self.query.outer + self.value.outer)

    def epilogue(self, weighted: Expr, row_max: Expr, row_sum: Expr) -> Expr:
        """The result, given what the loop over the keys has accumulated."""
        form = self.form
        if form.divisor is not None:
            weighted = scalar.binary("arith.divf", weighted, form.divisor, form.weighted.origin)
        body = scalar.replace(self.task.body, {form.weighted: finished(form.weighted, weighted)})
        return form.given(body, row_max, row_sum)

    @cached_property
    def last_visible_key(self) -> Index | None:
        """Under a causal mask, the last key that the query at the row axis sees."""
        mask, keys = self.attention.mask, self.key.outer
        if mask is None or len(keys) > 1:
            return None
        is_diagonal = mask.index.terms == {keys[0]: -1} | dict.fromkeys(self.query.outer, 1)
        return mask.index + keys[0].index if is_diagonal else None

    def needed_steps(self, first_row: Index, rows: int, keys: int) -> Index | None:
        """How many tiles of `keys` a causal mask lets these `rows` see. None with no such mask."""
        if self.last_visible_key is None:
            return None
        last_row = dict.fromkeys(self.query.outer, first_row + (rows - 1))
        needed = self.last_visible_key.substitute(last_row) // keys + 1
        return needed.clamp(1, ceil_div(extent(self.key.outer), keys))

    def may_see(self, point: dict[Axis, Index], rows: Span, keys: Span) -> Expr:
        """False where a block mask hides all these keys from all these rows."""
        axes = *self.query.outer, *self.key.outer
        if (len(self.query.outer), len(self.key.outer)) not in ((0, 1), (1, 1)):
            return scalar.TRUE
        tile = dict(zip(axes, (rows, keys)[-len(axes) :], strict=True))
        return scalar.rewrite(may_show(visibility(self.form.score), tile), point)


@dataclass(frozen=True)
class FusedAttention:
    """Attention's launch. A tile has `tiling.columns` keys, and a row's threads lie in one warp.

    With several splits, each takes some of the keys, and `combining` is left for a second launch.
    """

    work: AttentionWork
    tiling: Tiling

    @property
    def threads(self) -> int:
        return self.tiling.threads

    @cached_property
    def block_grid(self) -> list[Size]:
        row_tiles = ceil_div(extent(self.work.query.outer), self.tiling.rows)
        return [self.splits, extent(self.work.batch), row_tiles]

    @property
    def blocks(self) -> Size:
        return math.prod(self.block_grid)

    @property
    def steps(self) -> Size:
        return split_k(extent(self.work.key.outer), self.tiling.columns, self.tiling.splits)[0]

    @property
    def splits(self) -> int:
        return split_k(extent(self.work.key.outer), self.tiling.columns, self.tiling.splits)[1]

    @cached_property
    def partial_sums(self) -> list[Tensor]:
        """For each split and result: its weighted sum, and its row's maximum and sum."""
        shape = [self.splits, *(axis.extent for axis in self.work.task.axes)]
        return [Tensor(shape, "f32") for _ in range(3)] if self.splits > 1 else []

    @property
    def combining(self) -> Task:
        task, origin = self.work.task, self.work.form.weighted.origin
        split, other = Axis(self.splits), Axis(self.splits)
        at = [axis.index for axis in task.axes]
        weighted, own_max, row_sum = (t.load([split.index, *at]) for t in self.partial_sums)
        maxima = self.partial_sums[1].load([other.index, *at])
        row_max = expr.reduce("arith.maximumf", [other], maxima, origin)
        is_hidden = scalar.apply("arith.cmpf", (row_max, HIDDEN), "i1", ORDERED_EQUAL)
        shift = scalar.select(is_hidden, zero("f32"), row_max)
        scale = scalar.apply(
            "math.exp", (scalar.binary("arith.subf", own_max, shift, origin),), "f32"
        )
        weighted_total, total = (
            expr.reduce(
                "arith.addf", [split], scalar.binary("arith.mulf", part, scale, origin), origin
            )
            for part in (weighted, row_sum)
        )
        return replace(task, body=self.work.epilogue(weighted_total, row_max, total))

    @property
    def slots(self) -> int:
        return slots_for(self.tiling.slots, self.steps)

    @cached_property
    def head_sizes(self) -> list[int]:
        """The head sizes of the keys and of the values, padded."""
        return [round_up(size, SIZE_STEP) for size in self.work.longest_heads]

    @property
    def shared_bytes(self) -> int:
        tiling = self.tiling
        queries, streamed = tiling.rows * self.head_sizes[0], tiling.columns * sum(self.head_sizes)
        weights = 0 if tiling.tensor_cores else tiling.rows * tiling.columns
        operands = (queries + self.slots * streamed + weights) * dtypes.BYTES[self.work.key.dtype]
        return max(operands, tiling.rows * (self.head_sizes[1] + 2 * PADDING) * dtypes.BYTES["f32"])

    def emit(self, thread: Thread) -> None:
        thread.factors = self.work.key.factors
        _AttentionThread(self, thread).emit()


class _AttentionThread:
    def __init__(self, mapping: FusedAttention, thread: Thread) -> None:
        self.mapping, self.work, self.thread = mapping, mapping.work, thread
        tiling, work, dtype = mapping.tiling, mapping.work, mapping.work.key.dtype
        self.split, batch, row_tile = ix.delinearize(thread.block, mapping.block_grid)
        self.point, self.first_row = axis_values(work.batch, batch), row_tile * tiling.rows
        key_size, value_size = mapping.head_sizes
        self.scoring: Product = tiling.product(thread, dtype, tiling.columns)
        self.weighting: Product = tiling.product(thread, dtype, value_size)
        self.softmax = OnlineSoftmax(
            work, thread, self.scoring, self.weighting, self.point, self.first_row
        )

        def tile(operand: Operand, shape: tuple[int, int], slots: int, spacing: int) -> Tile:
            return Tile(thread, dtype, shape, operand.is_k_major, slots, spacing)

        keys, slots = tiling.columns, mapping.slots
        self.queries = tile(work.query, (tiling.rows, key_size), 1, self.scoring.spacing[0])
        self.keys = tile(work.key, (keys, key_size), slots, self.scoring.spacing[1])
        self.values = tile(work.value, (value_size, keys), slots, self.weighting.spacing[1])

    def emit(self) -> None:
        mapping, tiling, work, start = self.mapping, self.mapping.tiling, self.work, ix.constant(0)
        self.queries.fetch(work.query, start, (self.first_row, start), self.point)
        loop = mapping.steps, mapping.slots, self._fetch, self._step, self.softmax.empty()
        blocking = tiling.blocking(work.task, work.key.dtype, tiling.columns)
        end = (
            None
            if mapping.splits > 1
            else work.needed_steps(self.first_row, tiling.rows, tiling.columns)
        )
        state = pipeline(self.thread, *loop, blocking, end, self.softmax.merge)
        self._store(*self.softmax.totals(state))

    def _first_key(self, step: Index) -> Index:
        return (self.split * self.mapping.steps + step) * self.mapping.tiling.columns

    def _is_needed(self, step: Index) -> Expr:
        tiling = self.mapping.tiling
        keys = Span(self._first_key(step), tiling.columns)
        return self.work.may_see(self.point, Span(self.first_row, tiling.rows), keys)

    def _fetch(self, step: Index, slot: Index) -> None:
        first_key, start = self._first_key(step), ix.constant(0)
        with self.thread.when(self._is_needed(step)):
            self.keys.fetch(self.work.key, slot, (first_key, start), self.point)
            self.values.fetch(self.work.value, slot, (start, first_key), self.point)

    def _step(self, step: Index, slot: Index, state: Values) -> Values:
        return self.thread.update_when(
            self._is_needed(step), state, lambda: self._add_keys(step, slot, state)
        )

    def _add_keys(self, step: Index, slot: Index, state: Values) -> Values:
        thread, form = self.thread, self.work.form
        with thread.location(form.dots.origin):
            queries, start = (self.queries, ix.constant(0)), zeros(thread, self.scoring, "f32")
            dots = self.scoring.accumulate(queries, (self.keys, slot), start)
        weights, statistics, sums = self.softmax.step(self._first_key(step), dots, state)
        with thread.location(form.weighted.origin):
            values = self.values, slot
            return statistics + self.weighting.accumulate_held(weights, self.scoring, values, sums)

    def _store(self, maxima: Values, row_sums: Values, sums: Values) -> None:
        thread, work, product, mapping = self.thread, self.work, self.weighting, self.mapping
        axes, corner = (work.query.outer, work.value.outer), (self.first_row, ix.constant(0))
        results = ResultTile(thread, axes, corner, (mapping.tiling.rows, mapping.head_sizes[1]))
        self.softmax.store_statistics(maxima, row_sums)
        thread.release_shared()
        loads = [results.share(product, sums)]
        loads += [results.share_by_row(product, values) for values in (maxima, row_sums)]
        gpu.barrier()
        if mapping.splits == 1:
            results.store(replace(work.task, body=work.epilogue(*loads)), self.point)
        which = Axis(mapping.splits)
        for partial, load in zip(mapping.partial_sums, loads, strict=False):
            task = Task(partial, (which, *work.task.axes), load)
            results.store(task, self.point | {which: self.split})
