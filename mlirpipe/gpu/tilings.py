"""Which tile sizes go together, and which to use before any tuning."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from mlirpipe.gpu.mapping.attention import SIZE_STEP, Attention, AttentionWork
from mlirpipe.gpu.mapping.contraction import MatrixWork, Tiled, Tiling
from mlirpipe.gpu.mapping.products import HALVES, MMA_ROWS
from mlirpipe.gpu.mapping.rows import ELEMENTS_IN_REGISTERS, Rows, RowWork
from mlirpipe.gpu.mapping.thread import pieces
from mlirpipe.index_ir import dtypes
from mlirpipe.index_ir.structure import extent
from mlirpipe.runtime.gpu.specs import WARP_SIZE, GpuSpec
from mlirpipe.schedule.choices import InfeasibleError

TILE_SIDES = (16, 32, 64, 128, 256)
THREADS = (32, 64, 128, 256, 512)
SPLITS = (1, 2, 4, 8, 16, 32)
_ACCUMULATOR_REGISTERS = 128
"""Half of the most that a thread can have."""


class MatrixChoice(NamedTuple):
    rows: int
    columns: int
    depth: int
    threads: int
    stages: int
    splits: int


class AttentionChoice(NamedTuple):
    rows: int
    keys: int
    threads: int
    stages: int


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise InfeasibleError(f"the schedule needs {what}")


def _require_powers_of_two(*sizes: int) -> None:
    _require(
        all(size > 0 and size.bit_count() == 1 for size in sizes), "sizes that are powers of 2"
    )


def require_block(threads: int) -> None:
    _require(threads in (*THREADS, 1024), "a block of 32, 64, ... or 1024 threads")


def require_width(width: int) -> None:
    _require(width in (1, 2, 4, 8), "a width of 1, 2, 4 or 8")


def depths(dtype: str) -> list[int]:
    return [nbytes // dtypes.BYTES[dtype] for nbytes in (32, 64, 128)]


def sides_for(size: int) -> list[int]:
    """Tile sides that are not mostly padding."""
    return [side for side in TILE_SIDES if side < 2 * size or side == TILE_SIDES[0]]


def tiled(work: MatrixWork, choice: MatrixChoice, tf32: bool) -> Tiled:
    rows, columns, depth, threads, stages, splits = choice
    require_block(threads)
    _require_powers_of_two(rows, columns, depth)
    _require(min(rows, columns) >= 16 and depth >= depths(work.dtype)[0], "a larger tile")
    _require(stages >= 2 and splits >= 1, "two stages and one split at least")
    tensor_cores = work.dtype in HALVES or (tf32 and work.dtype == "f32")
    workers, smallest = (threads // WARP_SIZE, MMA_ROWS) if tensor_cores else (threads, 1)
    grids = [(down, workers // down) for down in (2**n for n in range(workers.bit_length()))]
    grids = [g for g in grids if rows >= g[0] * smallest and columns >= g[1] * smallest]
    _require(bool(grids), "some of the tile for every thread")
    grid = min(grids, key=lambda grid: rows // grid[0] + columns // grid[1])
    words = max(dtypes.BYTES[work.dtype] // 4, 1)
    registers = rows * columns // threads * len(work.rights) * words
    most = _ACCUMULATOR_REGISTERS // (1 if tensor_cores else 2) // pieces(threads, 256)
    _require(registers <= most, "accumulators that fit in registers")
    return Tiled(work, Tiling(rows, columns, depth, grid, stages, splits, tensor_cores))


def default_matrix_choice(work: MatrixWork, spec: GpuSpec, tf32: bool) -> MatrixChoice:
    def feasible() -> Iterator[tuple[Tiled, MatrixChoice]]:
        sides = ([side for side in sides_for(size) if side <= 128] for size in work.sizes[:2])
        depth = depths(work.dtype)[1]
        for rows, columns, splits in itertools.product(*sides, SPLITS):
            threads = min(max(rows * columns // 16, 32), 128 if rows * columns < 8192 else 256)
            threads = min(threads, rows * columns // 8)
            choice = MatrixChoice(rows, columns, depth, threads, 3, splits)
            try:
                mapping = tiled(work, choice, tf32)
            except InfeasibleError:
                continue
            fills_gpu_unsplit = splits > 1 and mapping.blocks >= splits * spec.multiprocessors
            is_wasteful = fills_gpu_unsplit or mapping.splits < splits
            if mapping.shared_bytes <= spec.block_shared_bytes and not is_wasteful:
                yield mapping, choice

    return min(feasible(), key=lambda pair: _rough_clocks(pair[0], spec))[1]


def _rough_clocks(mapping: Tiled, spec: GpuSpec) -> float:
    """Large tiles reuse more of what they load, and small or split ones fill more of the GPU."""
    tiling, work = mapping.tiling, mapping.work
    size, count = dtypes.BYTES[work.dtype], len(work.rights)
    rate = spec.tensor_fma_per_clock * 2 / size if tiling.tensor_cores else spec.fma_per_clock
    computing = tiling.rows * tiling.columns * count * tiling.depth / rate
    loading = (tiling.rows + tiling.columns * count) * tiling.depth * size / 32
    step = computing + loading
    waves = pieces(mapping.blocks, spec.multiprocessors)
    clocks = mapping.steps * max(waves * step, 200)
    if mapping.splits == 1:
        return clocks
    moved = 2 * sum(partial.nbytes for partial in mapping.partial_sums)
    return clocks + 4000 + moved / (32 * spec.multiprocessors)


def attention(work: AttentionWork, choice: AttentionChoice) -> Attention:
    rows, keys, threads, stages = choice
    require_block(threads)
    _require_powers_of_two(rows, keys)
    _require(keys >= SIZE_STEP and stages >= 2, "16 keys and two stages at least")
    tensor_cores = work.key.dtype in HALVES
    grid = (threads // WARP_SIZE, 1) if tensor_cores else (threads // SIZE_STEP, SIZE_STEP)
    _require(rows >= grid[0] * (MMA_ROWS if tensor_cores else 1), "rows for every thread")
    mapping = Attention(work, Tiling(rows, keys, 0, grid, stages, 1, tensor_cores))
    registers = rows * (keys + mapping.head_sizes[1]) // threads
    most = (_ACCUMULATOR_REGISTERS + 16) // (1 if tensor_cores else 2) // pieces(threads, 256)
    _require(registers <= most, "accumulators that fit in registers")
    return mapping


def default_attention_choice(work: AttentionWork, spec: GpuSpec) -> AttentionChoice | None:
    """The largest tile that fits, though a smaller one if the GPU would be mostly idle."""
    queries, batch = extent(work.query.outer), extent(work.batch)
    heights = [rows for rows in (64, 32, 16) if rows in sides_for(queries)]
    busy = [rows for rows in heights if batch * pieces(queries, rows) >= spec.multiprocessors]
    heights = [rows for rows in heights if rows <= max(busy, default=32)]
    widths = [keys for keys in (64, 32, 16) if keys in sides_for(extent(work.key.outer))]
    for rows, keys in itertools.product(heights, widths):
        threads = rows * (2 if work.key.dtype in HALVES else 4)
        choice = AttentionChoice(rows, keys, threads, 2)
        try:
            if attention(work, choice).shared_bytes <= spec.block_shared_bytes:
                return choice
        except InfeasibleError:
            continue
    return None


def shared_rows(work: RowWork, threads: int, lanes: int, width: int) -> Rows:
    require_block(threads)
    require_width(width)
    _require_powers_of_two(lanes)
    _require(lanes <= threads, "no more threads for a row than a block has")
    return Rows(work, threads, lanes, width)


def default_rows(work: RowWork, spec: GpuSpec) -> Rows:
    def rounded_up(number: int) -> int:
        return 1 << math.ceil(math.log2(number))

    width, runs = work.full_width, pieces(work.length, work.full_width)
    if not work.is_contiguous:
        plenty = extent(work.rows) >= spec.multiprocessors * spec.resident_threads // 4
        return Rows(work, 256, 1 if plenty else min(rounded_up(runs), 8), width)
    # A row that starts inside a sector takes a few more places.
    to_fit = pieces(runs + 7 * (runs % 8 > 0), ELEMENTS_IN_REGISTERS // width)
    lanes = min(rounded_up(max(min(runs, WARP_SIZE), to_fit)), THREADS[-1])
    return Rows(work, max(lanes, 128), lanes, width)
