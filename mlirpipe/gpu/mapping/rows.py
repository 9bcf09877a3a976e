"""Reductions, softmax and the norms: a group of threads shares each row and combines by shuffles.

A short row stays in registers, so it is read once however many passes go over it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch_mlir import ir
from torch_mlir.dialects import gpu

from mlirpipe.gpu.mapping import runs
from mlirpipe.gpu.mapping.elements import Task
from mlirpipe.gpu.mapping.thread import (
    SCALAR_SUMS,
    Blocking,
    Thread,
    Values,
    at_position,
    axis_values,
)
from mlirpipe.index_ir import dtypes, scalar
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.expr import Expr, Load, Reduce, find, identity
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.summation import is_float_sum
from mlirpipe.mlir import builder
from mlirpipe.rounding import ceil_div
from mlirpipe.runtime.gpu.specs import SECTOR_BYTES, WARP_SIZE
from mlirpipe.sizes import Size, is_static, symbol, symbols_in, typical

ELEMENTS_IN_REGISTERS = 32
"""How much of a row one thread holds. Longer rows are read again in each pass."""

Run = tuple[Expr, list[Index]]
"""Some neighbouring elements: whether they lie in the row, and their positions, clamped to it."""


@dataclass(frozen=True)
class RowWork:
    """A task that reduces along rows, as a softmax does: all `columns` share a row's results."""

    task: Task
    reductions: tuple[Reduce, ...]
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    @classmethod
    def of(cls, task: Task) -> "RowWork | None":
        reductions = find(task.body, Reduce)
        if not reductions or any(not r.axes.issubset(task.axes) for r in reductions):
            return None
        if any(reduction.axes != reductions[0].axes for reduction in reductions):
            return None
        rows = tuple(axis for axis in task.axes if axis in reductions[0].axes)
        columns = tuple(axis for axis in task.axes if axis not in rows)
        return cls(task, tuple(reductions), rows, columns)

    @cached_property
    def _longest(self) -> Reduce:
        return max(self.reductions, key=lambda reduction: typical(extent(reduction.over)))

    @property
    def reduced(self) -> Size:
        """The terms of its longest reduction."""
        return extent(self._longest.over)

    @property
    def length(self) -> int:
        """The typical length of a row, for heuristics. One that varies may fill a warp."""
        least = 1 if is_static(self.reduced) else WARP_SIZE
        return max(typical(self.reduced), typical(extent(self.columns)), least)

    @cached_property
    def load(self) -> Load | None:
        return runs.main_load(self._longest.updates[0])

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether a row's elements lie closer together than the rows do."""
        along = runs.stride_along(self.load, self._longest.over[-1])
        across = runs.stride_along(self.load, self.rows[-1]) if self.rows else 0
        return not 0 < across < along

    @cached_property
    def full_width(self) -> int:
        if self.load is None:
            return 1
        load, over = self.load, self._longest.over
        widest = runs.full_width(load.dtype)
        if self.columns:
            widest = min(widest, self.task.full_width)

        def address_at(position: Index) -> Index | None:
            moved = at_position(load, over, position)
            return moved.address if isinstance(moved, Load) else None

        return runs.run_width(address_at, extent(over), widest, self.factors_for(widest))

    def factors_for(self, width: int) -> runs.Factors:
        """What wide accesses need to be tested at run time, if a row's length is a symbol."""
        length = self.reduced
        return {n: width for n in symbols_in(length) if length == symbol(n) and width > 1}


@dataclass(frozen=True)
class Rows:
    work: RowWork
    threads: int
    lanes: int
    """Threads for each row: a power of two."""
    width: int

    @property
    def blocks(self) -> Size:
        return ceil_div(extent(self.work.rows), self.threads // self.lanes)

    def emit(self, thread: Thread) -> None:
        emit = _RowThread(self, thread).emit
        if not (factors := self.work.factors_for(self.width)):
            return emit()
        (length,) = map(symbol, factors)
        is_aligned = scalar.inside(ix.constant(length % self.width), 1)
        keeps_lanes_busy = scalar.inside(ix.constant(self.lanes * self.width // 4), length)
        thread.with_and_without(factors, scalar.both(is_aligned, keeps_lanes_busy), emit)


class _RowThread:
    def __init__(self, mapping: Rows, thread: Thread) -> None:
        self.mapping, self.work, self.thread = mapping, mapping.work, thread
        self.lanes, self.block_rows = mapping.lanes, mapping.threads // mapping.lanes
        # Neighbouring threads go wherever memory is contiguous.
        if self.work.is_contiguous:
            self.local_row, self.lane = ix.delinearize(thread.id, [self.block_rows, self.lanes])
        else:
            self.lane, self.local_row = ix.delinearize(thread.id, [self.lanes, self.block_rows])
        row, count = thread.block * self.block_rows + self.local_row, extent(self.work.rows)
        # Threads past the last row repeat it, since shuffles and barriers need them all.
        self.has_row, self.row = scalar.inside(row, count), row.clamp(0, count - 1)
        self.point = axis_values(self.work.rows, self.row)

    def emit(self) -> None:
        thread, task, columns = self.thread, self.work.task, self.work.columns
        body = scalar.rewrite(task.body, self.point)
        for reduction in find(body, Reduce):
            if reduction.combining:
                thread.known[reduction] = self._reduce(reduction, *reduction.combining)
            else:
                thread.values([reduction])

        def store(found: Sequence[Run], _: Values) -> Values:
            for inside, positions in found:
                with thread.when(scalar.both(self.has_row, inside)):
                    points = [self.point | axis_values(columns, at) for at in positions]
                    values = thread.values([at_position(body, columns, at) for at in positions])
                    thread.store(task.output, [task.address_at(p) for p in points], values)
            return []

        self._sweep(extent(columns), [], store)

    def _reduce(self, reduction: Reduce, combiner: str, term: Expr) -> ir.Value:
        thread, neutral = self.thread, identity(combiner, reduction.dtype)

        def combine(left: ir.Value, right: ir.Value) -> ir.Value:
            return builder.binary(combiner, left, right)

        def accumulate(found: Sequence[Run], totals: Values) -> Values:
            for inside, positions in found:
                terms = thread.values([at_position(term, reduction.over, at) for at in positions])
                part = scalar.select(inside, thread.hold(_in_pairs(combiner, terms)), neutral)
                totals = [combine(totals[0], thread.value(part))]
            return totals

        with thread.location(reduction.origin):
            blocking = SCALAR_SUMS if is_float_sum(reduction) else None
            start = [thread.value(neutral)]
            (total,) = self._sweep(extent(reduction.over), start, accumulate, blocking)
            total = self._combine_threads(combiner, total)
            init = reduction.inits[0]
            return total if init is neutral else combine(thread.values([init])[0], total)

    def _combine_threads(self, combiner: str, total: ir.Value) -> ir.Value:
        """Reduce over a row's threads: by shuffles in a warp, then through shared memory."""
        thread = self.thread
        shuffled = min(self.lanes, WARP_SIZE) if self.work.is_contiguous else 1
        total = thread.combine_lanes(combiner, total, shuffled)
        parts = self.lanes // shuffled
        if parts == 1:
            return total
        partials = thread.allocate_shared([parts, self.block_rows], str(total.type))
        with thread.when(scalar.inside(self.lane % shuffled, 1)):
            own = partials.load([self.lane // shuffled, self.local_row])
            thread.store(partials, [own.address], [total])
        gpu.barrier()
        loads = [partials.load([ix.constant(part), self.local_row]) for part in range(parts)]
        return _in_pairs(combiner, thread.values(loads))

    def _sweep(
        self,
        length: Size,
        state: Values,
        visit: Callable[[Sequence[Run], Values], Values],
        blocking: Blocking | None = None,
    ) -> Values:
        """Call `visit` on this thread's share of a row of `length`, unrolled if it is short."""
        widths = runs.widths(self.mapping.width)
        width = next(n for n in widths if runs.divides(n, length, self.thread.factors))
        count, lead = length // width, self._lead(length, width)
        steps = ceil_div(count + lead.bounds[1], self.lanes)

        def run_at(step: Index) -> Run:
            run = step * self.lanes + self.lane - lead
            start = run.clamp(0, count - 1) * width
            return scalar.inside(run, count), [start + lane for lane in range(width)]

        if is_static(steps) and steps * width <= ELEMENTS_IN_REGISTERS:
            return visit([run_at(ix.constant(step)) for step in range(steps)], state)
        return self.thread.loop_in_blocks(
            steps, state, lambda step, state: visit([run_at(step)], state), blocking
        )

    def _lead(self, length: Size, width: int) -> Index:
        """The lanes to idle before a row's start, so that each warp reads whole 32-byte sectors."""
        load = self.work.load
        is_long = is_static(length) and min(self.lanes, length) >= WARP_SIZE
        if load is None or not self.work.is_contiguous or not is_long:
            return ix.constant(0)
        sector_runs = max(SECTOR_BYTES // (width * dtypes.BYTES[load.dtype]), 1)
        return self.row * (length // width % sector_runs) % sector_runs


def _in_pairs(combiner: str, values: Values) -> ir.Value:
    """A balanced tree of `combiner`, which keeps a sum of hundreds of parts accurate."""
    while len(values) > 1:
        values = [*values[2:], builder.binary(combiner, values[0], values[1])]
    return values[0]
