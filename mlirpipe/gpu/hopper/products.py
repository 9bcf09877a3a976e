"""The product of two tiles by `wgmma`, and the way from its registers to global memory."""

from collections.abc import Callable, Sequence

from torch_mlir import ir
from torch_mlir.dialects import vector

from mlirpipe.gpu.hopper import instructions
from mlirpipe.gpu.hopper.tiles import BulkTile
from mlirpipe.gpu.mapping.elements import Task
from mlirpipe.gpu.mapping.products import MMA_COLUMNS, MMA_ROWS, Grid
from mlirpipe.gpu.mapping.results import PADDING, ResultTile
from mlirpipe.gpu.mapping.thread import Thread, Values, synchronize_warp
from mlirpipe.index_ir import dtypes
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.expr import Expr
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.mlir import builder
from mlirpipe.runtime.gpu.specs import WARP_SIZE, WARPGROUP_SIZE

Slotted = tuple[BulkTile, Index]
_PIECE = 32
"""The result columns that pass through shared memory at a time. Operand tiles need the rest."""


class WarpgroupProduct:
    """A product by `wgmma`. Each warp holds 16 whole rows, in the layout of `mma.sync` results."""

    row_lanes = 4
    column_run = 2
    spacing = (1, 1)

    def __init__(self, thread: Thread, dtype: str, columns: int) -> None:
        self.thread, self.dtype, self.columns = thread, dtype, columns
        group, member = ix.delinearize(thread.id % WARP_SIZE, [8, 4])
        self.own_rows = [thread.id // WARP_SIZE * MMA_ROWS + group + half for half in (0, 8)]
        starts = range(0, columns, MMA_COLUMNS)
        self.own_columns = [member * 2 + start + i for start in starts for i in (0, 1)]

    def pack(self, grid: Grid) -> Values:
        return [v for at in range(0, len(grid[0]), 2) for row in grid for v in row[at : at + 2]]

    def unpack(self, accumulators: Values) -> Grid:
        return [[v for n, v in enumerate(accumulators) if n // 2 % 2 == half] for half in (0, 1)]

    def start(self, pairs: Sequence[tuple[Slotted, Slotted]], sums: Values | None = None) -> Values:
        """Start multiplying each pair of tiles into its own part of `sums`."""
        products = [
            instructions.Product(
                [[each] for each in left.descriptors(left_slot, self.thread.id // WARPGROUP_SIZE)],
                right.descriptors(right_slot, ix.constant(0)),
                (not left.source.is_k_major, not right.source.is_k_major),
            )
            for (left, left_slot), (right, right_slot) in pairs
        ]
        return instructions.multiply(products, self.dtype, self.columns, sums)

    def start_held(self, left: Grid, right: Slotted, sums: Values) -> Values:
        """As `start`, where `left` is an earlier product's 16-bit result, still in registers."""
        values, (tile, slot) = self.pack(left), right
        words = [_word(values[at : at + 2]) for at in range(0, len(values), 2)]
        product = instructions.Product(
            [words[at : at + 4] for at in range(0, len(words), 4)],
            tile.descriptors(slot, ix.constant(0)),
            (False, not tile.source.is_k_major),
        )
        return instructions.multiply([product], self.dtype, self.columns, sums)


def _word(pair: Values) -> ir.Value:
    packed = vector.from_elements(ir.VectorType.get([2], pair[0].type), pair)
    return builder.create("llvm.bitcast", builder.element_type("i32"), [packed])


def staging_bytes(rows: int, results: int) -> int:
    return results * rows * (_PIECE + PADDING) * dtypes.BYTES["f32"]


def allocate_staging(thread: Thread, rows: int, results: int) -> list[Tensor]:
    return [thread.allocate_shared([rows, _PIECE + PADDING], "f32") for _ in range(results)]


def store_by_warps(
    product: WarpgroupProduct,
    results: Sequence[tuple[Tensor, Values]],
    axes: tuple[tuple[Axis, ...], tuple[Axis, ...]],
    corner: tuple[Index, Index],
    point: dict[Axis, Index],
    tasks: Callable[[list[Expr], Index], list[Task]],
) -> None:
    """Store results: each warp passes its rows through shared memory, `_PIECE` columns at a time.

    `tasks` gets the loads of an element of each result, and its row in the tile.
    """
    thread = product.thread
    first_row, own = thread.id // WARP_SIZE * MMA_ROWS, _PIECE // 4
    for piece in range(len(product.own_columns) // own):
        for shared, sums in results:
            for row, values in zip(product.own_rows, product.unpack(sums), strict=True):
                addresses = [row * shared.shape[1] + at for at in product.own_columns[:own]]
                thread.store(shared, addresses, values[piece * own : (piece + 1) * own])
        synchronize_warp()
        with thread.as_one_of(WARP_SIZE, thread.id % WARP_SIZE), thread.forgetting():
            start = corner[0] + first_row, corner[1] + piece * _PIECE
            tile = ResultTile(thread, axes, start, (MMA_ROWS, _PIECE))
            row = first_row + tile.row.index
            loads: list[Expr] = [shared.load([row, tile.column.index]) for shared, _ in results]
            for task in tasks(loads, row):
                tile.store(task, point)
        synchronize_warp()
