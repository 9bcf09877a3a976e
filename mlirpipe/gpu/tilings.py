"""Which tile sizes go together, and which to use before any tuning."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from mlirpipe.gpu.mapping.attention import SIZE_STEP, AttentionWork, FusedAttention
from mlirpipe.gpu.mapping.contraction import MatrixWork, Tiled, Tiling, accumulator_dtype, split_k
from mlirpipe.gpu.mapping.products import HALVES, MMA_ROWS
from mlirpipe.gpu.mapping.rows import ELEMENTS_IN_REGISTERS, Rows, RowWork
from mlirpipe.index_ir import dtypes
from mlirpipe.index_ir.index import extent
from mlirpipe.rounding import ceil_div
from mlirpipe.runtime.gpu.specs import WARP_SIZE, GpuSpec
from mlirpipe.schedule.choices import InfeasibleError
from mlirpipe.sizes import Size, is_static, typical

TILE_SIDES = (16, 32, 64, 128, 256)
THREADS = (32, 64, 128, 256, 512)
SPLITS = (1, 2, 4, 8, 16, 32)
MATRIX_STAGES, ATTENTION_STAGES = (2, 3, 4), (2, 3)
ATTENTION_SIDES = (16, 32, 64, 128)
_K_BYTES = (32, 64, 128)
"""A tile's extent along K: from one `mma.sync` to one row of shared memory's banks."""

_ACCUMULATOR_REGISTERS = 128
"""The most registers for a thread's sums: half of all. FMA code gets half of this."""
_SCORE_REGISTERS = 16
"""The further registers that attention may use, since scores die before the next keys arrive."""
_THREADS_WITH_ALL_REGISTERS = 256
"""Up to this block size a thread may have 255 registers. Larger blocks share out the 64K."""

# The default tiles. None of these has been calibrated on hardware.
_LARGEST_DEFAULT_SIDE = 128
_USUAL_SYMBOL = 512
"""Tiles for a run-time size are chosen as for this one, such as the tokens of a batch."""
_RESULTS_PER_THREAD = 16
"""The fewest results for a thread, so that it reuses what it reads. Small tiles get few threads."""
_LARGE_TILE = 128 * 64
"""From this many results on, a block has 256 threads and not 128."""
_DEFAULT_STAGES = 3
LOADED_BYTES_PER_CLOCK = 32
"""What one multiprocessor gets from the L2 cache."""
_STEP_LATENCY_CLOCKS = 200
"""However little a step along K does, it waits this long for its tiles."""
LAUNCH_CLOCKS = 4000
"""The cost of any launch, such as the one that adds up the splits."""
_DEFAULT_ATTENTION_SIDES = (64, 32, 16)
_IDLE_GPU_QUERIES = 32
"""The queries in a block when no tile is small enough to give every multiprocessor one."""
_STRIDED_ROW_THREADS, _STRIDED_ROW_LANES = 256, 8
"""For rows that run across memory, whose lanes have to combine through shared memory."""
_STEPS_IN_A_SPLIT = 2
"""The fewest tiles of keys in a split that pay for the launch that combines the splits."""
_FEWEST_ROW_THREADS = 128
_SECTOR_RUNS = 8
"""The most accesses that a 32-byte sector holds, which is of single 32-bit elements."""


class Shape(NamedTuple):
    """The sizes that tiles are chosen for. In attention, rows are queries and columns are keys."""

    batch: Size
    rows: Size
    columns: Size
    k: Size

    @classmethod
    def of(cls, work: MatrixWork | AttentionWork) -> "Shape":
        if isinstance(work, MatrixWork):
            return cls(extent(work.batch), *work.sizes)
        axes = work.batch, work.query.outer, work.key.outer, work.key.k_axes
        return cls(*map(extent, axes))

    @property
    def usual(self) -> "Shape":
        return Shape(*map(usual, self))

    def tiles(self, rows: int, columns: int) -> Size:
        return self.batch * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)


class MatrixChoice(NamedTuple):
    rows: int
    columns: int
    depth: int
    """The extent of a tile along K."""
    threads: int
    stages: int
    splits: int


_LARGE_MATMUL_SIDE = 1024
_LARGE_MATMUL_CHOICE = MatrixChoice(128, 256, 64, 256, _DEFAULT_STAGES, 1)
"""For large 16-bit matmuls. It fills a multiprocessor's registers, and so loads the least."""


class AttentionChoice(NamedTuple):
    rows: int
    keys: int
    threads: int
    stages: int
    splits: int = 1


def require(condition: bool, what: str) -> None:
    if not condition:
        raise InfeasibleError(f"the schedule needs {what}")


def require_powers_of_two(*sizes: int) -> None:
    require(all(size > 0 and size.bit_count() == 1 for size in sizes), "sizes that are powers of 2")


def _require_registers(needed: int, most: int, threads: int, tensor_cores: bool) -> None:
    share = (1 if tensor_cores else 2) * ceil_div(threads, _THREADS_WITH_ALL_REGISTERS)
    require(needed <= most // share, "accumulators that fit in registers")


def require_block(threads: int) -> None:
    require(threads in (*THREADS, 1024), "a block of 32, 64, ... or 1024 threads")


def require_width(width: int) -> None:
    require(width in (1, 2, 4, 8), "a width of 1, 2, 4 or 8")


def k_sizes(dtype: str) -> list[int]:
    return [nbytes // dtypes.BYTES[dtype] for nbytes in _K_BYTES]


def padded(size: int, least: int) -> int:
    """`size` rounded up to a power of two, and to `least`."""
    require(is_static(size), "a tile whose sides are constants")
    return max(1 << (size - 1).bit_length(), least)


def usual(size: Size) -> int:
    return max(typical(size, _USUAL_SYMBOL), 1)


def sides_for(size: Size) -> list[int]:
    """Tile sides that are not mostly padding."""
    return [side for side in TILE_SIDES if side < 2 * usual(size) or side == TILE_SIDES[0]]


def splits_for(work: MatrixWork) -> list[int]:
    return [n for n in SPLITS if n == 1 or n * k_sizes(work.dtype)[1] <= usual(work.sizes[2])]


def tiled(work: MatrixWork, choice: MatrixChoice, tf32: bool) -> Tiled:
    rows, columns, k, threads, stages, splits = choice
    require_block(threads)
    require_powers_of_two(rows, columns, k)
    require(min(rows, columns) >= TILE_SIDES[0] and k >= k_sizes(work.dtype)[0], "a larger tile")
    require(stages >= 2 and splits >= 1, "two stages and one split at least")
    grid, tensor_cores = grid_for(work.dtype, rows, columns, threads, len(work.rights), tf32)
    return Tiled(work, Tiling(rows, columns, k, grid, stages, splits, tensor_cores))


def uses_tensor_cores(dtype: str, tf32: bool) -> bool:
    return dtype in (*HALVES, "i8") or (tf32 and dtype == "f32")


def grid_for(
    dtype: str, rows: int, columns: int, threads: int, products: int, tf32: bool
) -> tuple[tuple[int, int], bool]:
    """How a block shares a tile of results, and whether it uses tensor cores."""
    tensor_cores = uses_tensor_cores(dtype, tf32)
    workers, smallest = (threads // WARP_SIZE, MMA_ROWS) if tensor_cores else (threads, 1)
    grids = [(down, workers // down) for down in (2**n for n in range(workers.bit_length()))]
    grids = [g for g in grids if rows >= g[0] * smallest and columns >= g[1] * smallest]
    require(bool(grids), "some of the tile for every thread")
    registers = rows * columns // threads * products * max(dtypes.BYTES[dtype] // 4, 1)
    _require_registers(registers, _ACCUMULATOR_REGISTERS, threads, tensor_cores)
    return min(grids, key=lambda grid: rows // grid[0] + columns // grid[1]), tensor_cores


def default_matrix_choice(work: MatrixWork, spec: GpuSpec, tf32: bool) -> MatrixChoice:
    return MatrixTilings(work, spec, tf32).at(Shape.of(work).usual)


class MatrixTilings:
    """Picks the tiles of one matmul, for any values of its run-time sizes."""

    def __init__(self, work: MatrixWork, spec: GpuSpec, tf32: bool) -> None:
        self.work, self.spec = work, spec
        self.fma_per_clock: float = spec.fma_per_clock
        if uses_tensor_cores(work.dtype, tf32):
            self.fma_per_clock = spec.tensor_fma_per_clock * 2 / dtypes.BYTES[work.dtype]
        self._fitting: list[MatrixChoice] = []
        for choice in self._candidates():
            with contextlib.suppress(InfeasibleError):
                if tiled(work, choice, tf32).shared_bytes <= spec.block_shared_bytes:
                    self._fitting.append(choice)

    def _candidates(self) -> Iterator[MatrixChoice]:
        work, large = self.work, _LARGE_MATMUL_CHOICE
        heights, widths = map(sides_for, work.sizes[:2])
        if work.dtype in HALVES and large.rows in heights and large.columns in widths:
            yield large
        k = k_sizes(work.dtype)[1]
        for rows, columns, splits in itertools.product(heights, widths, splits_for(work)):
            most = 128 if rows * columns < _LARGE_TILE else 256
            threads = min(max(rows * columns // _RESULTS_PER_THREAD, WARP_SIZE), most)
            if max(rows, columns) <= _LARGEST_DEFAULT_SIDE:
                yield MatrixChoice(rows, columns, k, threads, _DEFAULT_STAGES, splits)

    def at(self, shape: Shape) -> MatrixChoice:
        heights, widths = sides_for(shape.rows), sides_for(shape.columns)

        def suits(choice: MatrixChoice) -> bool:
            if choice == _LARGE_MATMUL_CHOICE:
                return min(shape[1:]) >= _LARGE_MATMUL_SIDE
            if choice.rows not in heights or choice.columns not in widths:
                return False
            fills_gpu = shape.tiles(choice.rows, choice.columns) >= self.spec.multiprocessors
            return choice.splits == 1 or (
                not fills_gpu and split_k(shape.k, choice.depth, choice.splits)[1] == choice.splits
            )

        def cost(choice: MatrixChoice) -> tuple[float, float]:
            """Of equals, the one that is shorter along an operand which takes narrow loads."""
            loads = choice.rows / self.work.left.width + choice.columns / self.work.rights[0].width
            return self.clocks(choice, shape), loads

        return min(filter(suits, self._fitting), key=cost)

    def clocks(self, choice: MatrixChoice, shape: Shape) -> float:
        """Estimate a tiling's time: large tiles load less, and small or split ones fill the GPU."""
        (rows, columns, depth, *_), work, spec = choice, self.work, self.spec
        size, count = dtypes.BYTES[work.dtype], len(work.rights)
        computing = rows * columns * count * depth / self.fma_per_clock
        loading = (rows + columns * count) * depth * size / LOADED_BYTES_PER_CLOCK
        waves = ceil_div(shape.tiles(rows, columns) * choice.splits, spec.multiprocessors)
        steps = split_k(shape.k, depth, choice.splits)[0]
        clocks = steps * max(waves * (computing + loading), _STEP_LATENCY_CLOCKS)
        if choice.splits == 1:
            return clocks
        sums = count * choice.splits * shape.tiles(1, 1)
        moved = 2 * sums * dtypes.BYTES[accumulator_dtype(work.dtype)]
        return clocks + LAUNCH_CLOCKS + moved / (LOADED_BYTES_PER_CLOCK * spec.multiprocessors)


def attention(work: AttentionWork, choice: AttentionChoice) -> FusedAttention:
    require(choice.splits == 1 or not work.statistics, "one split, to return its rows' sums")
    mapping = FusedAttention(work, attention_tiling(work.key.dtype, choice))
    require_attention_registers(mapping.tiling, 1, mapping.head_sizes[1])
    return mapping


def attention_tiling(dtype: str, choice: AttentionChoice) -> Tiling:
    rows, keys, threads, stages, splits = choice
    require_block(threads)
    require_powers_of_two(rows, keys)
    require(keys >= SIZE_STEP and stages >= 2 and splits >= 1, "16 keys, two stages and a split")
    tensor_cores = dtype in HALVES
    grid = (threads // WARP_SIZE, 1) if tensor_cores else (threads // SIZE_STEP, SIZE_STEP)
    require(rows >= grid[0] * (MMA_ROWS if tensor_cores else 1), "rows for every thread")
    return Tiling(rows, keys, 0, grid, stages, splits, tensor_cores)


def require_attention_registers(tiling: Tiling, score_tiles: int, head: int) -> None:
    registers = tiling.rows * (score_tiles * tiling.columns + head) // tiling.threads
    most = _ACCUMULATOR_REGISTERS + _SCORE_REGISTERS
    _require_registers(registers, most, tiling.threads, tiling.tensor_cores)


def attention_threads(dtype: str, rows: int) -> int:
    """A warp for every 16 rows on tensor cores; otherwise 16 threads for every four."""
    return rows * (2 if dtype in HALVES else 4)


def default_attention_choice(
    work: AttentionWork, spec: GpuSpec, shape: Shape | None = None
) -> AttentionChoice | None:
    """The largest tile that fits, though a smaller one if the GPU would be mostly idle."""
    batch, queries, length, _ = shape or Shape.of(work).usual
    heights = [rows for rows in _DEFAULT_ATTENTION_SIDES if rows in sides_for(queries)]
    busy = [rows for rows in heights if batch * ceil_div(queries, rows) >= spec.multiprocessors]
    heights = [rows for rows in heights if rows <= max(busy, default=_IDLE_GPU_QUERIES)]
    widths = [keys for keys in _DEFAULT_ATTENTION_SIDES if keys in sides_for(length)]
    tall = AttentionChoice(128, 64, 128, 2)  # A warp uses each key that it reads for 32 queries.
    is_large = queries >= tall.rows and batch * (queries // tall.rows) >= 2 * spec.multiprocessors
    is_narrow = max(work.longest_heads) <= 64
    if is_large and is_narrow and work.key.dtype in HALVES and tall.keys in widths:
        return tall
    for rows, keys in itertools.product(heights, widths):
        threads = attention_threads(work.key.dtype, rows)
        idle = 0 if work.statistics else spec.multiprocessors // (batch * ceil_div(queries, rows))
        most = min(idle, length // (keys * _STEPS_IN_A_SPLIT))
        splits = max(n for n in SPLITS if n == 1 or (n <= most and queries <= rows))
        choice = AttentionChoice(rows, keys, threads, 2, splits)
        try:
            if attention(work, choice).shared_bytes <= spec.block_shared_bytes:
                return choice
        except InfeasibleError:
            continue
    return None


def shared_rows(work: RowWork, threads: int, lanes: int, width: int) -> Rows:
    require_block(threads)
    require_width(width)
    require_powers_of_two(lanes)
    require(lanes <= threads, "no more threads for a row than a block has")
    return Rows(work, threads, lanes, width)


def default_rows(work: RowWork, spec: GpuSpec) -> Rows:
    def next_power_of_two(number: int) -> int:
        return 1 << math.ceil(math.log2(number))

    width, runs = work.full_width, ceil_div(work.length, work.full_width)
    if not work.is_contiguous:
        # A quarter of the threads that fit on the GPU keep its memory busy.
        plenty = usual(extent(work.rows)) >= spec.multiprocessors * spec.resident_threads // 4
        lanes = 1 if plenty else min(next_power_of_two(runs), _STRIDED_ROW_LANES)
        return Rows(work, _STRIDED_ROW_THREADS, lanes, width)
    if work.factors_for(width):
        return Rows(work, _FEWEST_ROW_THREADS, WARP_SIZE, width)
    # Before a row that starts inside a sector some lanes idle, so that warps start on sectors.
    idle = _SECTOR_RUNS - 1 if runs % _SECTOR_RUNS else 0
    to_fit = ceil_div(runs + idle, ELEMENTS_IN_REGISTERS // width)
    lanes = min(next_power_of_two(max(min(runs, WARP_SIZE), to_fit)), THREADS[-1])
    return Rows(work, max(lanes, _FEWEST_ROW_THREADS), lanes, width)
