"""Takes a tile of results from the registers of a product to global memory.

It goes through shared memory, so that the epilogue reads and writes whole lines, 16 bytes a thread.
"""

import math

from torch_mlir import ir

from mlirpipe.gpu.mapping import runs
from mlirpipe.gpu.mapping.elements import Task
from mlirpipe.gpu.mapping.products import Product
from mlirpipe.gpu.mapping.thread import Thread, Values, axis_values
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Load
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.rounding import ceil_div

PADDING = 8
"""Elements after each row in shared memory, which move the next row to other banks."""


def share(thread: Thread, product: Product, totals: Values, shape: tuple[int, int]) -> Tensor:
    grid, length = product.unpack(totals), shape[1] + PADDING
    shared = thread.allocate_shared([shape[0], length], str(grid[0][0].type))
    for row, values in zip(product.own_rows, grid, strict=True):
        thread.store(shared, [row * length + column for column in product.own_columns], values)
    return shared


class ResultTile:
    """The part of the output, seen as a matrix of `axes`, that begins at `corner`."""

    def __init__(
        self,
        thread: Thread,
        axes: tuple[tuple[Axis, ...], tuple[Axis, ...]],
        corner: tuple[Index, Index],
        shape: tuple[int, int],
    ) -> None:
        self._thread, self._axes, self._corner = thread, axes, corner
        self.row, self.column = map(Axis, shape)

    def share(self, product: Product, totals: Values) -> Load:
        """Put a product's results in shared memory. The returned load is valid after a barrier."""
        shared = share(self._thread, product, totals, (self.row.extent, self.column.extent))
        return shared.load([self.row.index, self.column.index])

    def share_by_row(self, product: Product, values: list[ir.Value]) -> Load:
        """As `share`, for one value in each row, which all the threads of that row hold."""
        thread = self._thread
        shared = thread.allocate_shared([self.row.extent], str(values[0].type))
        with thread.when(scalar.inside(thread.id % product.row_lanes, 1)):
            thread.store(shared, product.own_rows, values)
        return shared.load([self.row.index])

    def store(self, task: Task, point: dict[Axis, Index]) -> None:
        """Compute `task` over the tile. `point` gives its other axes."""
        thread, (rows, columns), corner = self._thread, self._axes, self._corner
        width = runs.run_width(
            lambda at: task.address_at(axis_values(columns, at)),
            extent(columns),
            math.gcd(task.full_width, self.column.extent),
            thread.factors,
        )
        line_runs = self.column.extent // width
        limits = [self.row.extent, extent(rows), extent(columns) // width]

        def store_run(round_: Index, _: Values) -> Values:
            run = round_ * thread.threads + thread.id
            row, column = run // line_runs, run % line_runs
            wanted = [row, corner[0] + row, corner[1] // width + column]
            with thread.within(wanted, limits) as (row, line, start):
                in_line = point | axis_values(rows, line) | {self.row: row}
                points = [
                    in_line
                    | axis_values(columns, start * width + lane)
                    | {self.column: column * width + lane}
                    for lane in range(width)
                ]
                task.store(thread, points)
            return []

        thread.loop(ceil_div(self.row.extent * line_runs, thread.threads), [], store_run)
