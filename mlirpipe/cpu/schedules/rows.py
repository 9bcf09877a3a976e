"""Schedules a softmax, a norm or attention a few rows at a time, which stay in the cache."""

from mlirpipe.cpu.machines.machine import Machine
from mlirpipe.cpu.schedules import matmul, tiles
from mlirpipe.cpu.schedules.matmul import Matmul
from mlirpipe.cpu.schedules.tiles import Extents, RegisterTile
from mlirpipe.index_ir.contraction import contraction_of
from mlirpipe.index_ir.expr import outer_reductions
from mlirpipe.index_ir.index import Axis, extent
from mlirpipe.index_ir.rows import shared_rows
from mlirpipe.index_ir.tensor import Computed
from mlirpipe.rounding import ceil_div
from mlirpipe.schedule.schedule import Handle, Schedule
from mlirpipe.sizes import Size, is_static, typical

_ROWS_AT_A_TIME = 4
"""Rows that are done together, if they fit in half of L1, so that their latencies overlap."""
_MANY_ROWS = 64
"""With fewer rows than this, they are done one at a time, so that every thread has work."""
_FEW_QUERIES, _QUERIES_AT_A_TIME = 8, 72
_TILE_ROWS = 6
"""The rows of a matmul's usual register tile. A block of queries is a whole number of tiles."""


def by_rows(s: Schedule, machine: Machine) -> None:
    tensors = s.stages
    result, shared = tensors[-1], shared_rows(tensors)
    block = _choose_block(s, machine, [row[result] for row in shared])
    extents = {axis: block[row[result]] for row in shared for axis in row.values()}
    planned = [tile for tensor in tensors for tile in _tiles(s, tensor, machine, extents)]
    loop = _fuse_into_one_loop(s, block) if block else None
    for tile in planned:
        tile.loop_on_one_thread(s, loop)


def _tiles(s: Schedule, tensor: Computed, machine: Machine, extents: Extents) -> list[RegisterTile]:
    """The tile of `tensor`, after those of any copies that it now reads."""
    product = Matmul.of(tensor, machine) if s.kind == "attention" else None
    if product is None:
        return [tiles.plain_tile(s, tensor, machine, extents)]
    tile = product.choose_tile(s, product.choose_vectors(s), extents)
    copies = matmul.pack(s, tensor, width=0) if product.choose_packing(s) else []
    return [*(tiles.plain_tile(s, copy, machine, {}) for copy in copies), tile]


def _fuse_into_one_loop(s: Schedule, block: dict[Axis, int]) -> Handle:
    *others, result = s.stages
    order = [*block, *(axis for axis in result.axes if axis not in block)]
    op = s.interchange(s.stage(result.name), [result.axes.index(axis) for axis in order])
    _, loop = s.tile_parallel(op, [block.get(axis, 0) for axis in order])
    for tensor in [result, *reversed(others)]:
        if tensor is not result:
            loop = s.fuse(s.stage(tensor.name), loop)
        if outer_reductions([tensor.body]):
            loop = s.fuse(s.parts(tensor.name), loop)
    s.eliminate_duplicates()
    # Inside the shared loop, the result's loops go back to the order of memory.
    s.interchange(s.stage(result.name, loop), [order.index(axis) for axis in result.axes])
    return loop


def _choose_block(s: Schedule, machine: Machine, rows: list[Axis]) -> dict[Axis, int]:
    """How many positions along each of `rows` one iteration takes, outermost first."""
    result = s.stages[-1]
    if not rows:
        return {}
    if contraction := contraction_of(result):
        queries = max(contraction.rows, key=lambda axis: typical(axis.extent), default=rows[-1])
        block = dict.fromkeys((axis for axis in rows if axis is not queries), 1)
        return block | {queries: _queries_at_a_time(s, queries.extent if contraction.rows else 1)}
    inner = rows[-1]
    if inner is result.axes[-1]:
        size = tiles.lanes_for(result, machine) * s.knob("vectors_at_a_time", [1, 2, 4], 2)
    else:
        count = max(1, typical(extent(rows)))
        row_bytes = max(typical(tensor.nbytes) for tensor in s.stages) // count
        has_room = _ROWS_AT_A_TIME * row_bytes <= machine.l1_bytes // 2 and count >= _MANY_ROWS
        size = s.knob("rows_at_a_time", [1, 2, 4, 8], _ROWS_AT_A_TIME if has_room else 1)
    return dict.fromkeys(rows, 1) | {inner: tiles.at_most(size, inner.extent)}


def _queries_at_a_time(s: Schedule, count: Size) -> int:
    """The queries in a block. Each block copies the keys again, but more suit more threads."""
    if tiles.planned(count) < _FEW_QUERIES:
        return count
    most = s.knob("rows_at_a_time", [24, 48, 72, 144, 288], _QUERIES_AT_A_TIME)
    if not is_static(count):
        return most
    blocks = ceil_div(count, most)
    return min(count, ceil_div(count, _TILE_ROWS * blocks) * _TILE_ROWS)
