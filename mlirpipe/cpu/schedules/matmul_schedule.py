"""Schedules a matmul or a convolution, of any dtype, for the caches and the threads.

Weights are packed into panels. A K whose panel would overflow L2 is done in blocks, and with few
results, threads share chunks of K.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from mlirpipe.cpu.schedules.matmul import Matmul, rewrite
from mlirpipe.cpu.schedules.tiles import RegisterTile, planned
from mlirpipe.cpu.schedules.word_matmul import in_words
from mlirpipe.index_ir.axes import rough_stride
from mlirpipe.index_ir.contraction import contractions_along_last_axis, has_window
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.expr import Reduce, outer_reductions
from mlirpipe.index_ir.index import Axis, extent
from mlirpipe.index_ir.tensor import Computed
from mlirpipe.rounding import ceil_div
from mlirpipe.schedule.schedule import Handle, Schedule
from mlirpipe.sizes import Size, is_static, typical

_ROWS_IN_A_BLOCK = 256
"""Up to this many rows, the whole left operand stays in cache, so rows are not cut into blocks."""
_FEWEST_ROWS_IN_A_BLOCK = 96
"""Each block of rows reads all the weights again, so a smaller block would wait for memory."""
_ROWS_WORTH_BLOCKING = 24
"""With fewer rows, a panel of weights is read so seldom that it need not stay in cache."""
_PANELS_IN_L2 = 4
"""A panel of weights may fill a quarter of L2. So may the next one; the inputs get the rest."""
_STRIDED_K, _COLUMNS_WORTH_PACKING = 256, 128
"""Inputs whose K is strided are transposed first if K and N are at least this large."""
_K_TO_WIDEN, _K_TO_WIDEN_FOR_EACH_COLUMN = 8192, 8
"""A K beyond both is a vocabulary or the like, whose copy in f32 would raise the peak of memory."""
_FEW_TILES = 32
"""A result with fewer register tiles cannot keep the threads busy, so K is split among them too."""
_ENOUGH_TILES = 64
"""Splitting K aims at this many pieces of work."""
_SHORTEST_CHUNK = 128
"""The fewest steps of K in a chunk. With fewer, adding up the chunks costs too large a share."""
_CHUNKS_FOR_FEW_ROWS = 4
"""How many chunks of K the tuner is offered where the number of rows is known only at run time."""
_ROWS_AHEAD = 8
"""How many steps of K ahead the weights are prefetched when they are not packed."""
_WORTH_SPLITTING = 1 << 20
"""K is not split for fewer bytes of weights: the extra wait for other threads would show."""


@dataclass
class _Nest:
    """What has been decided about the loops around one stage's register tile."""

    matmul: Matmul
    vectors: int
    tile: RegisterTile
    k: Size
    """The length of K before any split. After one, the stage itself only adds up chunks."""
    copies: list[Computed] = field(default_factory=list)
    """What the threads copy before the loops start."""
    panels: list[Computed] = field(default_factory=list)
    """The weights of which each thread copies a panel just before it uses it."""
    has_panels: bool = False
    """Whether all the weights lie in panels before the loops start."""
    shares_panels: bool = False
    """Whether the stage is the chunks of a split K, which read their parent's panels."""
    shared: list["_Nest"] = field(default_factory=list)
    """The chunks of K, if threads share them."""
    blocks: list[RegisterTile] = field(default_factory=list)
    """The chunks of K, if each thread does them in turn."""

    @classmethod
    def around(cls, s: Schedule, matmul: Matmul, vectors: int = 0) -> "_Nest":
        vectors = vectors or matmul.choose_vectors(s)
        return cls(matmul, vectors, matmul.choose_tile(s, vectors, {}), extent(matmul.k_loops))

    @property
    def steps_in_cache(self) -> int:
        """How many steps of K a panel of weights can have and still stay in L2."""
        step_bits = self.matmul.column_bits * self.matmul.panel_width(self.vectors)
        return self.matmul.machine.l2_bytes // _PANELS_IN_L2 * 8 // step_bits

    @property
    def needs_blocks_of_k(self) -> bool:
        is_reused = planned(extent(self.matmul.rows)) >= _ROWS_WORTH_BLOCKING
        return is_reused and is_static(self.k) and self.k > self.steps_in_cache * 3 // 2

    @property
    def is_for_few_rows(self) -> bool:
        """Whether K was split for calls with few rows, whose number is known only at run time."""
        return self.shares_panels and not is_static(extent(self.matmul.rows))


def begin_matmul(s: Schedule, matmul: Matmul) -> Callable[[], None]:
    """Pack the operands and split K. Call the result once the operands' stages are scheduled.

    These steps rewrite the kernel, so they must come before any tiling.
    """
    narrow = in_words(s, matmul)
    nest = _Nest.around(s, matmul := narrow[0] if narrow else matmul)
    nest.copies = narrow[1] if narrow else _pack_inputs(s, matmul)
    shared_chunk = _choose_shared_chunk(s, nest)
    nest.has_panels = matmul.pack_for_all(s, nest.vectors)
    for chunks in _split_k(s, matmul, shared_chunk):
        part = _Nest.around(s, chunks, nest.vectors if nest.has_panels else 0)
        part.has_panels = part.shares_panels = nest.has_panels
        _pack_in_each_call(s, part)
        _offer_prefetching(s, part, part.tile)
        nest.shared.append(part)
    if not nest.shared:
        _pack_in_each_call(s, nest)
        if nest.has_panels and nest.needs_blocks_of_k:
            blocks = _split_k(s, matmul, _chunk(s, matmul, "k_block", nest.steps_in_cache))
            nest.blocks = [each.choose_tile(s, nest.vectors, {}) for each in blocks]
        for tile in nest.blocks or [nest.tile]:
            _offer_prefetching(s, nest, tile)
    return functools.partial(_tile_loops, s, nest)


def _tile_loops(s: Schedule, nest: _Nest) -> None:
    matmul, tile, tensor = nest.matmul, nest.tile, nest.matmul.tensor
    for copy in nest.copies:
        matmul.tile_of_copy(s, copy).share_among_threads(s)
    if nest.shared:
        for part in nest.shared:
            _tile_loops(s, part)
        return _sum_of_chunks(tile).share_among_threads(s)
    block = _choose_block_of_rows(s, nest)
    order = matmul.batch + matmul.rows + matmul.columns if block else _order_by_panel(s, nest)
    op = s.interchange(s.stage(tensor.name), [tensor.axes.index(axis) for axis in order])
    op, loop = s.tile_parallel(op, list((tile.by_axis(order) | block).values()))
    if nest.panels:
        _copy_panels(s, nest, loop)
    if nest.blocks:
        _do_blocks_of_k(s, nest, loop)
        tile = _sum_of_chunks(tile)
    steps = [n if block.get(axis, 0) > n else 0 for axis, n in tile.by_axis(order).items()]
    # Threads may share the tiles of a block, unless it has memory of its own.
    is_shared = any(steps) and not (nest.panels or nest.blocks)
    return tile.compute(s, s.tile_parallel(op, steps)[0] if is_shared else s.tile(op, steps))


def _pack_inputs(s: Schedule, matmul: Matmul) -> list[Computed]:
    tensor, load = matmul.tensor, matmul.inputs.load
    reduction = outer_reductions([tensor.body])[0]
    is_strided = rough_stride(load.address, reduction.over[-1]) > 1
    is_long = planned(reduction.over[-1].extent) >= _STRIDED_K
    is_reused = planned(extent(matmul.columns)) >= _COLUMNS_WORTH_PACKING and matmul.rows
    if is_reused and _is_worth_widening(matmul, reduction) and matmul.knob(s, "widen", [0, 1], 1):
        return rewrite(s, "pack_inputs", tensor, widen=True)
    may_pack = is_strided and is_long and is_reused and not has_window(load, reduction)
    if may_pack and not matmul.inputs.is_constant and matmul.knob(s, "pack_inputs", [0, 1], 1):
        return rewrite(s, "pack_inputs", tensor)
    return []


def _is_worth_widening(matmul: Matmul, reduction: Reduce) -> bool:
    """Without a dot instruction, broadcasting a bf16 takes three instructions, and an f32 one."""
    longest = max(_K_TO_WIDEN, _K_TO_WIDEN_FOR_EACH_COLUMN * planned(extent(matmul.columns)))
    inputs, is_short = matmul.inputs, planned(extent(reduction.over)) <= longest
    # Multiplying by lane, an f32 needs no broadcast at all, so even an image is worth a copy.
    may_be_image = matmul.machine.vectors.by_lane and inputs.is_load
    is_plain = inputs.dtype == "bf16" and (may_be_image or not has_window(inputs.load, reduction))
    is_reused = planned(extent(matmul.rows)) >= _ROWS_WORTH_BLOCKING
    return is_plain and is_short and is_reused and not inputs.is_constant


def _pack_in_each_call(s: Schedule, nest: _Nest) -> None:
    if not nest.has_panels:
        copies, by_panel = nest.matmul.pack_for_one(s, nest.vectors)
        (nest.panels if by_panel else nest.copies).extend(copies)
        nest.has_panels = bool(copies) and not by_panel


def _choose_shared_chunk(s: Schedule, nest: _Nest) -> int:
    """The steps of K's outermost loop in each chunk that threads share, or 0 for no split."""
    matmul, k, most = nest.matmul, nest.k, nest.steps_in_cache
    tensor, split = matmul.tensor, functools.partial(_chunk, s, matmul, "split_k")
    count = math.prod(map(ceil_div, map(planned, tensor.shape), nest.tile.along(tensor.axes)))
    if not is_static(k):
        return split(most) if count < _FEW_TILES else 0
    if count < _FEW_TILES and matmul.weight_bytes >= _WORTH_SPLITTING:
        return split(min(most, max(_SHORTEST_CHUNK, k // ceil_div(_ENOUGH_TILES, count))))
    # With K in blocks, a whole panel is one piece of work, which may leave threads idle.
    rows, columns = (planned(extent(each)) for each in (matmul.rows, matmul.columns))
    pieces = ceil_div(columns, matmul.panel_width(nest.vectors)) * planned(extent(matmul.batch))
    if rows <= _ROWS_IN_A_BLOCK and pieces < _FEW_TILES and nest.needs_blocks_of_k:
        return split(most)
    if not is_static(extent(matmul.rows)) and matmul.has_constant_weights:
        # Splitting K pays only in calls with few rows, so it is left to tuning for a workload.
        may_pay = pieces < _FEW_TILES and matmul.weight_bytes >= _WORTH_SPLITTING
        steps = min(most, max(_SHORTEST_CHUNK, k // _CHUNKS_FOR_FEW_ROWS))
        return split(steps, by_default=False) if may_pay else 0
    is_packed_by_panel = not matmul.has_constant_weights and min(rows, columns) <= most // 2
    return split(most) if is_packed_by_panel and k > 2 * most else 0


def _chunk(s: Schedule, matmul: Matmul, knob: str, steps: int, by_default: bool = True) -> int:
    """A size for `split_k` that covers about `steps` of K, and divides K if it can."""
    outer, *inner = matmul.k_loops
    wanted, unit = max(1, steps // max(1, typical(extent(inner)))), 1 if inner else matmul.k_unit

    def near(size: int) -> int:
        fitting = (n for n in range(size, size // 2, -1) if outer.extent % n == 0 == n % unit)
        # Steps that are left over would be done by the tile that adds chunks, which has no words.
        found = next(fitting, size * (matmul.k_unit == 1)) if is_static(outer.extent) else size
        return found if 2 * found <= planned(outer.extent) else 0

    options = [0, *map(near, (max(1, wanted // 2), wanted, 2 * wanted))]
    return matmul.knob(s, knob, options, near(wanted) if by_default else 0) if any(options) else 0


def _split_k(s: Schedule, matmul: Matmul, size: int) -> list[Matmul]:
    stages = rewrite(s, "split_k", matmul.tensor, size=int(size)) if size else []
    return list(map(matmul.for_stage, stages))


def _offer_prefetching(s: Schedule, nest: _Nest, tile: RegisterTile) -> None:
    matmul, options, name = nest.matmul, tile.options, tile.tensor.name
    if not is_static(extent(matmul.rows)):
        options["halves"] = True
    weight = matmul.weights[0]
    apart = rough_stride(weight.address, outer_reductions([tile.tensor.body])[0].over[-1])
    if not (nest.has_panels or nest.panels) and matmul.has_large_weights and apart:
        # The processor's prefetcher does not follow rows of weights that are pages apart.
        ahead = int(apart) * BYTES[weight.dtype] * _ROWS_AHEAD
        options["prefetch_ahead"] = s.knob(f"{name}.prefetch_ahead", [0, ahead], ahead)
    if not matmul.rows:
        return
    if tile is nest.tile:
        overflows = typical(matmul.tensor.nbytes) > matmul.machine.l2_bytes
        options["prefetch_epilogue"] = matmul.knob(s, "prefetch_epilogue", [0, 1], overflows)
    if not matmul.has_large_weights:
        tile.offer_to_fetch_ahead(s, matmul.inputs.tensor, matmul.machine)
    if nest.has_panels and "prefetch_ahead" not in options:
        options["prefetch"] = s.knob(f"{name}.prefetch", [0, 1], matmul.has_large_weights)


def _choose_block_of_rows(s: Schedule, nest: _Nest) -> dict[Axis, int]:
    """A block of rows that stays in cache while it meets every panel. Empty for no blocks."""
    matmul, count = nest.matmul, planned(extent(nest.matmul.rows))
    if not matmul.rows:
        return {}
    if not matmul.has_large_weights and not nest.blocks:
        default = 1
    elif count <= _ROWS_IN_A_BLOCK or nest.is_for_few_rows:
        default = 0
    else:
        row_bytes = max(1, typical(nest.k)) * BYTES[matmul.inputs.dtype]
        is_known = is_static(extent(matmul.rows))
        fewest = _FEWEST_ROWS_IN_A_BLOCK if is_known and not nest.blocks else _ROWS_IN_A_BLOCK
        default = max(fewest, matmul.machine.l2_bytes // 2 // row_bytes)
    options = [n for n in (0, 1, 24, 48, 96, 192, 384) if n < count]
    rows = matmul.knob(s, "row_block", options, default)
    if nest.panels or nest.blocks:
        least = _ROWS_IN_A_BLOCK if nest.panels else _ROWS_WORTH_BLOCKING
        rows = max(rows, least) if rows else count
    return nest.tile.block_of(matmul.rows, rows)


def _order_by_panel(s: Schedule, nest: _Nest) -> list[Axis]:
    """The order of the loops when each panel of weights meets all rows before the next.

    A panel's chunks of K are adjacent in memory, so they stream best one after another. That
    reads all the inputs again for each panel, and is chosen only if they fit in cache.
    """
    matmul, chunk = nest.matmul, nest.matmul.tensor.axes[0]
    if nest.shares_panels and chunk in matmul.batch:
        nbytes = typical(extent(list(matmul.inputs.axes))) * BYTES[matmul.inputs.dtype]
        fits = nbytes <= matmul.machine.l2_bytes or nest.is_for_few_rows
        if matmul.knob(s, "in_turn", [0, 1], fits):
            return [*matmul.batch[1:], *matmul.columns, chunk, *matmul.rows]
    return matmul.batch + matmul.columns + matmul.rows


def _sum_of_chunks(whole: RegisterTile) -> RegisterTile:
    """The tile that adds up the chunks of K: one row, unless it also does leftover steps."""
    tile, last = replace(whole, options={}, op="vectorize"), whole.tensor.axes[-1]
    if not contractions_along_last_axis(tile.tensor):
        tile.sizes = {last: tile.sizes[last]}
    return tile


def _do_blocks_of_k(s: Schedule, nest: _Nest, loop: Handle) -> None:
    loop = s.fuse(s.parts(nest.matmul.tensor.name), loop)
    for tile in nest.blocks:
        loop = s.fuse(s.stage(tile.tensor.name), loop)
        loop = s.fuse(s.parts(tile.tensor.name), loop)
    for tile in nest.blocks:
        tile.loop_on_one_thread(s, loop)


def _copy_panels(s: Schedule, nest: _Nest, loop: Handle) -> None:
    tensor = nest.matmul.tensor
    loop = s.fuse(s.parts(tensor.name), loop)
    for panel in nest.panels:
        loop = s.fuse(s.stage(panel.name), loop)
        tile = nest.matmul.tile_of_copy(s, panel)
        tile.sizes[panel.axes[-1]] = nest.tile.sizes[tensor.axes[-1]]
        tile.loop_on_one_thread(s, loop)
