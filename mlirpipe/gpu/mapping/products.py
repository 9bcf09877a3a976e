"""The product of two shared tiles, accumulated in registers: by FMA, or on tensor cores.

Both kinds give each thread a small grid of results, `own_rows` by `own_columns`.
"""

import math
from collections.abc import Sequence
from typing import Protocol

from torch_mlir import ir
from torch_mlir.dialects import gpu, llvm, nvgpu, nvvm, vector

from mlirpipe.gpu.mapping import runs
from mlirpipe.gpu.mapping.thread import Thread, Values
from mlirpipe.gpu.mapping.tiles import Tile
from mlirpipe.index_ir import dtypes
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.index import Index
from mlirpipe.index_ir.scalar import zero
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import create
from mlirpipe.runtime.gpu.specs import WARP_SIZE

Grid = list[Values]
"""A value for each of a thread's rows and columns."""
Slotted = tuple[Tile, Index]
"""A tile, and which of its slots."""

MMA_ROWS, MMA_COLUMNS = 16, 8
HALVES = ("f16", "bf16")


class Layout(Protocol):
    """Which of a tile's results a thread holds."""

    own_rows: list[Index]
    own_columns: list[Index]
    row_lanes: int
    """How many neighbouring threads share a row."""
    column_run: int
    """How many of a thread's columns are consecutive."""
    spacing: tuple[int, int]
    """For the left and the right tile, how many lines apart neighbouring threads read."""

    def pack(self, grid: Grid) -> Values:
        """The accumulators, in the form that `accumulate` takes."""

    def unpack(self, accumulators: Values) -> Grid: ...


class Product(Layout, Protocol):
    def accumulate(self, left: Slotted, right: Slotted, accumulators: Values) -> Values: ...

    def accumulate_held(
        self, left: Grid, source: "Product", right: Slotted, accumulators: Values
    ) -> Values:
        """As `accumulate`, where `left` is the result of the product `source`, in registers."""


def zeros(thread: Thread, product: Layout, dtype: str) -> Values:
    nothing = thread.value(zero(dtype))
    return product.pack([[nothing] * len(product.own_columns) for _ in product.own_rows])


def fma_runs(dtype: str, shape: tuple[int, int], grid: tuple[int, int]) -> tuple[int, int]:
    """How many consecutive rows, and columns, a thread takes."""
    widest = runs.full_width(dtype)
    return math.gcd(shape[0] // grid[0], widest), math.gcd(shape[1] // grid[1], widest)


class FmaProduct:
    """Threads form a grid. Each takes runs of up to four rows and columns, a grid's width apart."""

    def __init__(
        self, thread: Thread, dtype: str, shape: tuple[int, int], grid: tuple[int, int]
    ) -> None:
        self.thread, self.dtype, self.shape, self.row_lanes = thread, dtype, shape, grid[1]
        self.spacing = fma_runs(dtype, shape, grid)
        self.column_run = self.spacing[1]
        places = zip(shape, grid, self.spacing, ix.delinearize(thread.id, grid), strict=True)
        self.own_rows, self.own_columns = (
            [own * run + start + i for start in range(0, size, threads * run) for i in range(run)]
            for size, threads, run, own in places
        )

    def pack(self, grid: Grid) -> Values:
        return [value for row in grid for value in row]

    def unpack(self, accumulators: Values) -> Grid:
        width = len(self.own_columns)
        return [accumulators[start : start + width] for start in range(0, len(accumulators), width)]

    def accumulate(self, left: Slotted, right: Slotted, accumulators: Values) -> Values:
        for k in range(0, left[0].k_size, left[0].chunk):
            lefts = self._read(*left, self.own_rows, self.spacing[0], k)
            rights = self._read(*right, self.own_columns, self.spacing[1], k)
            for column_of_left, row_of_right in zip(lefts, rights, strict=True):
                pairs = ((a, b) for a in column_of_left for b in row_of_right)
                accumulators = [
                    self._fma(*pair, accumulator)
                    for pair, accumulator in zip(pairs, accumulators, strict=True)
                ]
        return accumulators

    def accumulate_held(
        self, left: Grid, source: Product, right: Slotted, accumulators: Values
    ) -> Values:
        shape, run, first = (self.shape[0], right[0].k_size), source.column_run, ix.constant(0)
        tile = Tile(self.thread, self.dtype, shape, is_k_major=True, spacing=self.spacing[0])
        for row, values in zip(source.own_rows, left, strict=True):
            for start in range(0, len(values), run):
                position = tile.position(first, row, source.own_columns[start])
                self.thread.write(tile.tensor, position, values[start : start + run])
        gpu.barrier()
        return self.accumulate((tile, first), right, accumulators)

    def _read(self, tile: Tile, slot: Index, own: list[Index], run: int, k: int) -> Grid:
        """For each step of one chunk of K, the values at this thread's `own` positions."""

        def read(outer: Index, step: int, width: int) -> Values:
            position = tile.position(slot, outer, ix.constant(k + step))
            return self.thread.read(tile.tensor, position, width)

        if tile.is_k_major:
            return [list(step) for step in zip(*(read(o, 0, tile.chunk) for o in own), strict=True)]
        return [
            [value for outer in own[::run] for value in read(outer, step, run)]
            for step in range(tile.chunk)
        ]

    def _fma(self, left: ir.Value, right: ir.Value, accumulator: ir.Value) -> ir.Value:
        if self.dtype in dtypes.FLOATS:
            # `math.fma` would become a call into libdevice, which is slow to link and inline.
            return create("llvm.intr.fma", accumulator.type, [left, right, accumulator])
        return builder.binary("arith.addi", accumulator, builder.binary("arith.muli", left, right))


class MmaProduct:
    """Warps form a grid. Each covers its part with 16x8 results of `mma.sync`.

    Of such a result, lane `4 * group + member` has the rows `group` and `group + 8`, and the
    columns `2 * member` and the next. f32 operands are rounded to tf32.
    """

    row_lanes = 4
    column_run = 2
    spacing = (1, 1)

    def __init__(
        self,
        thread: Thread,
        dtype: str,
        shape: tuple[int, int],
        grid: tuple[int, int],
        unsigned: Sequence[bool],
    ) -> None:
        self.thread, self.dtype, self.lane = thread, dtype, thread.id % WARP_SIZE
        self.chunk, self._unsigned = runs.VECTOR_BYTES // dtypes.BYTES[dtype], unsigned
        height, width = shape[0] // grid[0], shape[1] // grid[1]
        warp_row, warp_column = ix.delinearize(thread.id // WARP_SIZE, grid)
        self.row_starts = [warp_row * height + start for start in range(0, height, MMA_ROWS)]
        self.column_starts = [warp_column * width + start for start in range(0, width, MMA_COLUMNS)]
        group, member = self.lane // 4, self.lane % 4
        self.own_rows = [start + group + half for start in self.row_starts for half in (0, 8)]
        self.own_columns = [start + member * 2 + i for start in self.column_starts for i in (0, 1)]

    def pack(self, grid: Grid) -> Values:
        return [
            _stacked([_vector(grid[row + half][column : column + 2]) for half in (0, 1)])
            for row in range(0, len(self.own_rows), 2)
            for column in range(0, len(self.own_columns), 2)
        ]

    def unpack(self, accumulators: Values) -> Grid:
        across = len(self.column_starts)
        return [
            [
                vector.extract(t, [], [half, i])
                for t in accumulators[start : start + across]
                for i in (0, 1)
            ]
            for start in range(0, len(accumulators), across)
            for half in (0, 1)
        ]

    def accumulate(self, left: Slotted, right: Slotted, accumulators: Values) -> Values:
        for k in range(0, left[0].k_size, 2 * self.chunk):
            lefts = [_stacked(self._quarters(*left, start, k)) for start in self.row_starts]
            accumulators = self._step(lefts, right, k, accumulators)
        return accumulators

    def accumulate_held(
        self, left: Grid, source: Product, right: Slotted, accumulators: Values
    ) -> Values:
        """Two `mma.sync` results side by side have a left operand's layout, so nothing moves."""
        for k in range(0, right[0].k_size, 2 * self.chunk):
            columns = (k // 4, k // 4 + 2)
            lefts = [
                _stacked([_vector(left[row + half][c : c + 2]) for c in columns for half in (0, 1)])
                for row in range(0, len(left), 2)
            ]
            accumulators = self._step(lefts, right, k, accumulators)
        return accumulators

    def _step(self, lefts: Values, right: Slotted, k: int, accumulators: Values) -> Values:
        rights = []
        for start in self.column_starts[::2]:
            quarters = self._quarters(*right, start, k)
            rights += [_stacked(quarters[0::2]), _stacked(quarters[1::2])]
        shape, is_tf32 = [MMA_ROWS, MMA_COLUMNS, 2 * self.chunk], self.dtype == "f32" or None
        pairs = ((a, b) for a in lefts for b in rights)
        if self.dtype == "i8":
            return [
                _multiply_bytes(*pair, accumulator, self._unsigned)
                for pair, accumulator in zip(pairs, accumulators, strict=True)
            ]
        return [
            nvgpu.mma_sync(accumulator.type, *pair, accumulator, shape, tf32_enabled=is_tf32)
            for pair, accumulator in zip(pairs, accumulators, strict=True)
        ]

    def _quarters(self, tile: Tile, slot: Index, outer: Index, k: int) -> Values:
        """Load 16 lines by 32 bytes of K as four registers: the 8-line halves of each 16 bytes."""
        thread, lane, element = self.thread, self.lane, builder.element_type(self.dtype)
        if self.dtype == "f32" and not tile.is_k_major:  # ldmatrix turns only 16-bit elements
            corners = [(outer + i, k + j) for j in (0, self.chunk) for i in (0, 8)]
            positions = [tile.position(slot, i + lane // 4, lane % 4 + j) for i, j in corners]
            return [_as_tf32(thread.read(tile.tensor, position, 1)[0]) for position in positions]
        outer, along = outer + lane // 8 % 2 * 8, lane // 16 * self.chunk + k
        if tile.is_k_major:
            position = tile.position(slot, outer + lane % 8, along)
        else:
            position = tile.position(slot, outer, along + lane % 8)
        kind, buffer = ir.VectorType.get([4, self.chunk // 4], element), thread.buffers[tile.tensor]
        loaded = nvgpu.ldmatrix(kind, buffer, [position], not tile.is_k_major, 4)
        if self.dtype == "f32":
            return [_as_tf32(vector.extract(loaded, [], [quarter, 0])) for quarter in range(4)]
        return [vector.extract(loaded, [], [quarter]) for quarter in range(4)]


def _multiply_bytes(
    left: ir.Value, right: ir.Value, sums: ir.Value, unsigned: Sequence[bool]
) -> ir.Value:
    """`mma.sync` on bytes, as inline PTX: `nvgpu.mma.sync` takes them for signed, and saturates."""
    word, kinds = builder.element_type("i32"), ".".join("u8" if flag else "s8" for flag in unsigned)
    rows = [
        vector.extract(side, [], [n]) for side in (left, right) for n in range(side.type.shape[0])
    ]
    operands = [create("llvm.bitcast", word, [row]) for row in rows]
    operands += [vector.extract(sums, [], [n // 2, n % 2]) for n in range(4)]
    text = f"mma.sync.aligned.m16n8k32.row.col.s32.{kinds}.s32 "
    text += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    constraints, kind = ",".join(["=r"] * 4 + ["r"] * 10), llvm.StructType.get_literal([word] * 4)
    result = llvm.inline_asm(kind, operands, text, constraints, has_side_effects=True)
    values = [llvm.extractvalue(word, result, [n]) for n in range(4)]
    return _stacked([_vector(values[:2]), _vector(values[2:])])


def _as_tf32(value: ir.Value) -> ir.Value:
    """Round to tf32. Tensor cores would only cut the low bits off, which biases a sum."""
    bits = nvvm.convert_float_to_tf32(value, rnd=ir.Attribute.parse("#nvvm.fp_rnd_mode<rna>"))
    return _vector([create("arith.bitcast", value.type, [bits])])


def _vector(values: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(ir.VectorType.get([len(values)], values[0].type), values)


def _stacked(rows: Sequence[ir.Value]) -> ir.Value:
    kind = ir.VectorType.get([len(rows), *rows[0].type.shape], rows[0].type.element_type)
    matrix = builder.constant(kind, 0)
    for position, row in enumerate(rows):
        matrix = vector.insert(row, matrix, [], [position])
    return matrix
