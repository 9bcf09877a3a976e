"""The mapping that fits any tensor: each thread computes a few neighbouring elements on its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch_mlir.dialects import gpu

from mlirpipe.gpu.mapping import runs
from mlirpipe.gpu.mapping.clamps import clamp_whole_runs
from mlirpipe.gpu.mapping.thread import Thread, Values, at_position
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Expr, Load, find, outer_nodes
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.rounding import ceil_div
from mlirpipe.sizes import (
    Size,
    common_factor,
    is_static,
    largest,
    smallest,
)

_SIDE = 32
"""The side of the tiles that a transpose goes through."""


@dataclass(frozen=True)
class Task:
    """What a launch computes: `output` at `axes` is `body`, which loads only stored tensors."""

    output: Tensor
    axes: tuple[Axis, ...]
    body: Expr

    @cached_property
    def full_width(self) -> int:
        """The elements in 16 bytes of the widest type that is accessed along the last axis."""
        moving = [load for load in find(self.body, Load) if load.axes.intersection(self.axes[-1:])]
        return min(runs.full_width(part.dtype) for part in (self.output, *moving))

    def store(self, thread: Thread, points: list[dict[Axis, Index]]) -> None:
        values = thread.values([scalar.rewrite(self.body, point) for point in points])
        thread.store(self.output, [self.address_at(point) for point in points], values)

    def address_at(self, point: dict[Axis, Index]) -> Index:
        return ix.linearize(
            [point.get(axis, axis.index) for axis in self.axes], [a.extent for a in self.axes]
        )


def map_elements(task: Task, threads: int, width: int) -> "Elements | Transposing":
    outer = outer_nodes([task.body])
    for load in runs.main_loads(task.body):
        if load in outer and len(load.axes) == len(task.axes) > 1:
            strides = [runs.stride_along(load, axis) for axis in task.axes]
            if strides[-1] > 2 and 1 in strides:
                return Transposing(task, threads, width, load, task.axes[strides.index(1)])
    return Elements(task, threads, width)


@dataclass(frozen=True)
class Elements:
    """Neighbouring threads take neighbouring runs of `width` elements of the flattened output."""

    task: Task
    threads: int
    width: int

    @property
    def blocks(self) -> Size:
        size = self.task.output.size
        return largest(ceil_div(size // self.width, self.threads), smallest(size, 1))

    def emit(self, thread: Thread) -> None:
        whole, left_over = self.task.output.size // self.width, self.task.output.size % self.width
        number = thread.block * self.threads + thread.id
        if whole:
            with thread.within([number], [whole]) as (run,):
                self._store(thread, [run * self.width + lane for lane in range(self.width)])
        if left_over:
            with thread.within([number], [left_over]) as (position,):
                self._store(thread, [position + whole * self.width])

    @cached_property
    def _body(self) -> Expr:
        return clamp_whole_runs(self.task.body) if self.width > 1 else self.task.body

    def _store(self, thread: Thread, positions: list[Index]) -> None:
        task = self.task
        values = thread.values([at_position(self._body, task.axes, at) for at in positions])
        thread.store(task.output, positions, values)


@dataclass(frozen=True)
class Transposing:
    """Maps a transpose: `load` is contiguous along `across`, not along the output's last axis.

    Each block reads a tile one way into shared memory, and goes through it the other way. A tile
    covers the whole of a short side, so that its lines are adjacent in memory and share sectors.
    """

    task: Task
    threads: int
    width: int
    load: Load
    across: Axis

    @cached_property
    def _sides(self) -> dict[Axis, int]:
        axes = self.across, self.task.axes[-1]
        return {
            a: a.extent if is_static(a.extent) and a.extent <= 2 * _SIDE else _SIDE for a in axes
        }

    @property
    def tile(self) -> list[int]:
        return [self._sides.get(axis, 1) for axis in self.task.axes]

    @cached_property
    def _tiles(self) -> list[int]:
        return [ceil_div(axis.extent, self._sides.get(axis, 1)) for axis in self.task.axes]

    @property
    def blocks(self) -> Size:
        return math.prod(self._tiles)

    def emit(self, thread: Thread) -> None:
        numbers = zip(self.task.axes, ix.delinearize(thread.block, self._tiles), strict=True)
        self.emit_at(thread, {axis: number * self._sides.get(axis, 1) for axis, number in numbers})

    def emit_at(self, thread: Thread, corner: dict[Axis, Index]) -> None:
        task, across, last = self.task, self.across, self.task.axes[-1]
        # An odd length spreads a column over the banks.
        tile = thread.allocate_shared([self._sides[across], self._sides[last] | 1], self.load.dtype)
        local = {axis: Axis(side) for axis, side in self._sides.items()}
        staged = tile.load(axis.index for axis in local.values())

        def read(points: list[dict[Axis, Index]]) -> None:
            values = thread.values([scalar.rewrite(self.load, point) for point in points])
            thread.store(tile, [staged.address.substitute(point) for point in points], values)

        self._sweep(thread, (last, across), corner, local, read)
        gpu.barrier()
        writing = replace(task, body=scalar.replace(task.body, {self.load: staged}))
        self._sweep(thread, (across, last), corner, local, partial(writing.store, thread))

    def _sweep(
        self,
        thread: Thread,
        order: tuple[Axis, Axis],
        corner: dict[Axis, Index],
        local: dict[Axis, Axis],
        visit: Callable[[list[dict[Axis, Index]]], None],
    ) -> None:
        slow, fast = order
        width: Size = common_factor(fast.extent, self.width)
        lines, line_runs = self._sides[slow], self._sides[fast] // width

        def step(round_: Index, _: Values) -> Values:
            number = round_ * self.threads + thread.id
            line, run = number // line_runs, number % line_runs
            wanted = [line, corner[slow] + line, corner[fast] // width + run]
            with thread.within(wanted, [lines, slow.extent, fast.extent // width]) as inside:
                point = corner | {local[slow]: inside[0], slow: inside[1]}
                lanes = [(run * width + i, inside[2] * width + i) for i in range(width)]
                visit([point | {local[fast]: within, fast: whole} for within, whole in lanes])
            return []

        thread.loop(ceil_div(lines * line_runs, self.threads), [], step)
