"""The mapping that fits any tensor: each thread computes a few neighbouring elements on its own."""

import math
from dataclasses import dataclass
from functools import cached_property

from mlirpipe.gpu.mapping import runs
from mlirpipe.gpu.mapping.thread import Thread, at_position, pieces
from mlirpipe.gpu.specs import SECTOR_BYTES, WARP_SIZE
from mlirpipe.passes.graph import dtypes, scalar
from mlirpipe.passes.graph import index as ix
from mlirpipe.passes.graph.expr import Expr, Load, find
from mlirpipe.passes.graph.index import Axis, Index
from mlirpipe.passes.graph.tensor import Tensor


@dataclass(frozen=True)
class Stage:
    """What a launch computes: `output` at `axes` is `body`, which loads only stored tensors."""

    output: Tensor
    axes: tuple[Axis, ...]
    body: Expr

    @cached_property
    def full_width(self) -> int:
        """The elements in 16 bytes of the widest type that is read or written along the last axis."""
        moving = [load for load in find(self.body, Load) if load.axes.intersection(self.axes[-1:])]
        return min(runs.full_width(part.dtype) for part in (self.output, *moving))

    def store(self, thread: Thread, points: list[dict[Axis, Index]]) -> None:
        values = thread.values([scalar.rewrite(self.body, point) for point in points])
        thread.store(self.output, [self.address_at(point) for point in points], values)

    def address_at(self, point: dict[Axis, Index]) -> Index:
        return ix.linearize(
            [point.get(axis, axis.index) for axis in self.axes], [a.extent for a in self.axes]
        )


def map_elements(stage: Stage, threads: int, width: int) -> "Elements | Transposing":
    across = transposed_axis(stage)
    if across is None:
        return Elements(stage, threads, width)
    return Transposing(stage, threads, width, across)


def transposed_axis(stage: Stage) -> Axis | None:
    """The axis along which the input is contiguous, if the output is so along another."""
    load = runs.main_load(stage.body)
    if len(stage.axes) < 2 or runs.stride_along(load, stage.axes[-1]) <= runs.MAX_WIDTH // 4:
        return None
    return next((axis for axis in stage.axes[:-1] if runs.stride_along(load, axis) == 1), None)


@dataclass(frozen=True)
class Elements:
    """Neighbouring threads take neighbouring runs of `width` elements of the flattened output."""

    stage: Stage
    threads: int
    width: int

    @property
    def blocks(self) -> int:
        return max(pieces(self.stage.output.size // self.width, self.threads), 1)

    def emit(self, thread: Thread) -> None:
        whole, left_over = divmod(self.stage.output.size, self.width)
        number = thread.block * self.threads + thread.id
        if whole:
            with thread.within([number], [whole]) as (run,):
                self._store(thread, [run * self.width + lane for lane in range(self.width)])
        if left_over:
            with thread.within([number], [left_over]) as (position,):
                self._store(thread, [position + whole * self.width])

    def _store(self, thread: Thread, positions: list[Index]) -> None:
        stage = self.stage
        values = thread.values([at_position(stage.body, stage.axes, at) for at in positions])
        thread.store(stage.output, positions, values)


@dataclass(frozen=True)
class Transposing:
    """Each thread turns a small square in its registers, and a warp takes a patch of squares.

    The patch is at least a sector long on both sides, so that reads and writes both coalesce.
    """

    stage: Stage
    threads: int
    width: int
    across: Axis

    @cached_property
    def _square(self) -> tuple[int, int]:
        """Elements along the input's contiguous axis, and along the output's."""
        across, along = (math.gcd(a.extent, self.width) for a in (self.across, self.stage.axes[-1]))
        return across, along

    @cached_property
    def _patch(self) -> tuple[int, int]:
        """Lanes along those axes."""
        run_bytes = self._square[1] * dtypes.BYTES[self.stage.output.dtype]
        along = min(max(SECTOR_BYTES // run_bytes, 4), 8)
        return WARP_SIZE // along, along

    @cached_property
    def _others(self) -> list[Axis]:
        return [axis for axis in self.stage.axes[:-1] if axis is not self.across]

    @cached_property
    def _squares(self) -> list[int]:
        sides = zip((self.across, self.stage.axes[-1]), self._square, strict=True)
        return [axis.extent // side for axis, side in sides]

    @cached_property
    def _patches(self) -> list[int]:
        counts = (pieces(*pair) for pair in zip(self._squares, self._patch, strict=True))
        return [*(axis.extent for axis in self._others), *counts]

    @property
    def blocks(self) -> int:
        return pieces(math.prod(self._patches) * WARP_SIZE, self.threads)

    def emit(self, thread: Thread) -> None:
        warp = thread.block * (self.threads // WARP_SIZE) + thread.id // WARP_SIZE
        lanes = ix.delinearize(thread.id % WARP_SIZE, self._patch)
        with thread.within([warp], [math.prod(self._patches)]) as (patch,):
            *outer, first, second = ix.delinearize(patch, self._patches)
            squares = [first * self._patch[0] + lanes[0], second * self._patch[1] + lanes[1]]
            with thread.within(squares, self._squares) as (row, column):
                height, width = self._square
                point = dict(zip(self._others, outer, strict=True))
                points = [
                    point | {self.across: row * height + i, self.stage.axes[-1]: column * width + j}
                    for i in range(height)
                    for j in range(width)
                ]
                self.stage.store(thread, points)
