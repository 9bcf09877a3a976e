"""Schedules a matmul or a convolution for the caches and the threads."""

import math
from dataclasses import replace

from mlirpipe.cpu.schedules import tiles
from mlirpipe.cpu.schedules.matmul import Matmul, pack
from mlirpipe.cpu.schedules.tiles import RegisterTile, planned
from mlirpipe.index_ir.axes import rough_stride
from mlirpipe.index_ir.contraction import contractions_along_last_axis, has_window
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.expr import outer_reductions
from mlirpipe.index_ir.index import Axis, extent
from mlirpipe.index_ir.tensor import Computed
from mlirpipe.rounding import ceil_div
from mlirpipe.schedule.schedule import Handle, Schedule
from mlirpipe.sizes import is_static, typical

_ROWS_IN_A_BLOCK = 256
"""Up to this many rows, the whole left operand stays in cache, so rows are not cut into blocks."""
_FEWEST_ROWS_IN_A_BLOCK = 96
"""Each block of rows reads all the weights again, so a smaller block would wait for memory."""
_ROWS_WORTH_PACKING_AHEAD = 512
"""With more rows, packing live weights once costs less than doing so for each block of rows."""
_ROWS_WORTH_BLOCKING = 24
"""With fewer rows, a panel of weights is read so seldom that it need not stay in cache."""
_PANELS_IN_L2 = 4
"""A panel of weights may fill a quarter of L2. So may the next one; the inputs get the rest."""
_STRIDED_K, _COLUMNS_WORTH_PACKING = 256, 128
"""Inputs whose K is strided are transposed first if K and N are at least this large."""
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


class MatmulSchedule:
    """Schedules a matmul over all threads.

    Packing and splitting rewrite the kernel, so they are done first, here. Call `finish` when the
    tensors that the matmul reads have been scheduled.
    """

    def __init__(self, s: Schedule, matmul: Matmul, packed_vectors: int = 0) -> None:
        """With `packed_vectors`, the weights are already in panels that many vectors wide."""
        self.s, self.matmul, self.name = s, matmul, matmul.tensor.name
        self.k = extent(matmul.k_loops)
        """The length of K before any split. After one, the matmul itself only adds up chunks."""
        self.vectors = packed_vectors or matmul.choose_vectors(s)
        self.tile = matmul.choose_tile(s, self.vectors, {})
        self.copies: list[Computed] = []
        self.packs_by_panel = False
        """Whether each thread copies a panel of weights just before it uses it."""
        self.parts: list[MatmulSchedule] = []
        """The chunks of K, if threads share them."""
        self.blocks: list[RegisterTile] = []
        """The chunks of K, if each thread does them in turn."""
        is_chunk = ".chunks" in self.name
        self.inputs = [] if is_chunk else self._pack_inputs()
        shared = 0 if is_chunk else self._choose_shared_chunk()
        self.shares_panels = is_packed = bool(packed_vectors)
        """Whether this schedules the chunks of a split K, which read their parent's panels."""
        # Constant weights are packed whole, so that the same copy serves any number of rows.
        if not is_packed and (matmul.has_constant_weights or not shared):
            is_packed = self._pack_weights()
        if shared:
            given = self.vectors if is_packed else 0
            self.parts = [MatmulSchedule(s, each, given) for each in self._split(shared)]
        elif is_packed and not is_chunk and not self.packs_by_panel:
            chunks = self._split(self._choose_block_of_k())
            self.blocks = [each.choose_tile(s, self.vectors, {}) for each in chunks]
        for tile in () if self.parts else self.blocks or [self.tile]:
            self._offer_prefetching(tile, is_packed and not self.packs_by_panel)

    def _knob(self, name: str, options: list[int], default: int) -> int:
        return self.s.knob(f"{self.name}.{name}", options, default)

    def _new_stages(self, transform: str, **options: int) -> list[Computed]:
        before = self.s.stages
        self.s.apply(transform, self.s.function, stage=self.name, **options)
        return [stage for stage in self.s.stages if stage not in before]

    def _pack_inputs(self) -> list[Computed]:
        matmul, load = self.matmul, self.matmul.inputs.load
        reduction = outer_reductions([matmul.tensor.body])[0]
        is_strided = rough_stride(load.address, reduction.over[-1]) > 1
        is_long = planned(reduction.over[-1].extent) >= _STRIDED_K
        is_reused = planned(extent(matmul.columns)) >= _COLUMNS_WORTH_PACKING and matmul.rows
        may_pack = is_strided and is_long and is_reused and not has_window(load, reduction)
        if may_pack and not matmul.inputs.is_constant and self._knob("pack_inputs", [0, 1], 1):
            return self._new_stages("pack_inputs")
        return []

    def _pack_weights(self) -> bool:
        matmul = self.matmul
        if not matmul.choose_packing(self.s):
            return False
        if not matmul.has_constant_weights:
            has_few_rows = typical(extent(matmul.rows)) <= _ROWS_WORTH_PACKING_AHEAD
            default = matmul.has_large_weights and has_few_rows
            self.packs_by_panel = bool(self._knob("fuse_packing", [0, 1], default))
        width = 0 if self.packs_by_panel else self.vectors * self.tile.lanes
        self.copies = pack(self.s, matmul.tensor, width)
        return True

    def _steps_in_cache(self) -> int:
        """How many steps of K a panel of weights can have and still stay in L2."""
        width = sum(BYTES[weight.dtype] for weight in self.matmul.weights) * self.vectors
        return self.matmul.machine.l2_bytes // _PANELS_IN_L2 // (width * self.tile.lanes)

    def _choose_shared_chunk(self) -> int:
        """The steps of K's outermost loop in each chunk that threads share, or 0 for no split."""
        matmul, axes = self.matmul, self.matmul.tensor.axes
        count = math.prod(map(ceil_div, map(planned, matmul.tensor.shape), self.tile.along(axes)))
        k, most = self.k, self._steps_in_cache()
        is_narrow = min(planned(extent(a)) for a in (matmul.rows, matmul.columns)) <= most // 2
        if not is_static(k):
            return self._chunk("split_k", most) if count < _FEW_TILES else 0
        if count < _FEW_TILES and matmul.weight_bytes >= _WORTH_SPLITTING:
            steps = max(_SHORTEST_CHUNK, k // ceil_div(_ENOUGH_TILES, count))
            return self._chunk("split_k", min(steps, most))
        # With K in blocks, a whole panel is one piece of work, which may leave threads idle.
        rows, panels = (planned(extent(each)) for each in (matmul.rows, matmul.columns))
        pieces = ceil_div(panels, self.vectors * self.tile.lanes) * planned(extent(matmul.batch))
        if rows <= _ROWS_IN_A_BLOCK and pieces < _FEW_TILES and self._needs_blocks_of_k():
            return self._chunk("split_k", most)
        if not is_static(extent(matmul.rows)) and matmul.has_constant_weights:
            # Splitting K pays only in calls with few rows, so it is left to tuning for a workload.
            may_pay = pieces < _FEW_TILES and matmul.weight_bytes >= _WORTH_SPLITTING
            steps = min(most, max(_SHORTEST_CHUNK, k // _CHUNKS_FOR_FEW_ROWS))
            return self._chunk("split_k", steps, by_default=False) if may_pay else 0
        is_packed_by_panel = not matmul.has_constant_weights and is_narrow
        return self._chunk("split_k", most) if is_packed_by_panel and k > 2 * most else 0

    def _needs_blocks_of_k(self) -> bool:
        is_reused = planned(extent(self.matmul.rows)) >= _ROWS_WORTH_BLOCKING
        return is_reused and is_static(self.k) and self.k > self._steps_in_cache() * 3 // 2

    def _choose_block_of_k(self) -> int:
        return self._chunk("k_block", self._steps_in_cache()) if self._needs_blocks_of_k() else 0

    def _chunk(self, knob: str, steps: int, by_default: bool = True) -> int:
        """A size for `split_k` that covers about `steps` of K, and divides K if it can."""
        outer, *inner = self.matmul.k_loops
        wanted = max(1, steps // max(1, typical(extent(inner))))

        def near(size: int) -> int:
            fitting = (n for n in range(size, size // 2, -1) if outer.extent % n == 0)
            found = next(fitting, size) if is_static(outer.extent) else size
            return found if 2 * found <= planned(outer.extent) else 0

        options = [0, *map(near, (max(1, wanted // 2), wanted, 2 * wanted))]
        return self._knob(knob, options, near(wanted) if by_default else 0) if any(options) else 0

    def _split(self, size: int) -> list[Matmul]:
        stages = self._new_stages("split_k", size=int(size)) if size else []
        return [Matmul.along_lanes(stage, self.matmul.machine) for stage in stages]

    def _offer_prefetching(self, tile: RegisterTile, has_panels: bool) -> None:
        matmul, options = self.matmul, tile.options
        if not is_static(extent(matmul.rows)):
            options["halves"] = True
        weight = matmul.weights[0]
        apart = rough_stride(weight.address, outer_reductions([tile.tensor.body])[0].over[-1])
        if not (has_panels or self.packs_by_panel) and matmul.has_large_weights and apart:
            # The processor's prefetcher does not follow rows of weights that are pages apart.
            ahead = int(apart) * BYTES[weight.dtype] * _ROWS_AHEAD
            options["prefetch_ahead"] = self.s.knob(
                f"{tile.tensor.name}.prefetch_ahead", [0, ahead], ahead
            )
        if not matmul.rows:
            return
        if tile is self.tile:
            overflows = typical(matmul.tensor.nbytes) > matmul.machine.l2_bytes
            options["prefetch_epilogue"] = self._knob("prefetch_epilogue", [0, 1], overflows)
        if not matmul.has_large_weights:
            tile.offer_to_fetch_ahead(self.s, matmul.inputs.tensor, matmul.machine)
        if has_panels:
            name = f"{tile.tensor.name}.prefetch"
            options["prefetch"] = self.s.knob(name, [0, 1], matmul.has_large_weights)

    def finish(self) -> None:
        s, matmul, tile, tensor = self.s, self.matmul, self.tile, self.matmul.tensor
        for copy in self.inputs + ([] if self.packs_by_panel else self.copies):
            tiles.plain_tile(s, copy, matmul.machine, {}).share_among_threads(s)
        if self.parts:
            for part in self.parts:
                part.finish()
            return self._sum_of_chunks().share_among_threads(s)
        block = self._choose_block()
        order = matmul.batch + matmul.rows + matmul.columns if block else self._order_by_panel()
        op = s.interchange(s.stage(tensor.name), [tensor.axes.index(axis) for axis in order])
        sizes = dict(zip(order, tile.along(order), strict=True))
        op, loop = s.tile_parallel(op, list((sizes | block).values()))
        if self.packs_by_panel:
            self._pack_panel(loop)
        if self.blocks:
            self._do_blocks_of_k(loop)
            tile = self._sum_of_chunks()
            sizes = dict(zip(order, tile.along(order), strict=True))
        steps = [size if block.get(axis, 0) > size else 0 for axis, size in sizes.items()]
        # Threads may share the tiles of a block, unless it has memory of its own.
        is_shared = any(steps) and not (self.packs_by_panel or self.blocks)
        op = s.tile_parallel(op, steps)[0] if is_shared else s.tile(op, steps)
        s.vectorize(op, tile.lanes, **tile.options)
        return None

    def _order_by_panel(self) -> list[Axis]:
        """The order of the loops when each panel of weights meets all rows before the next.

        A panel's chunks of K are adjacent in memory, so they stream best one after another. That
        reads all the inputs again for each panel, and is chosen only if they fit in cache.
        """
        matmul, chunk = self.matmul, self.matmul.tensor.axes[0]
        if self.shares_panels and chunk in matmul.batch:
            nbytes = typical(extent(list(matmul.inputs.axes))) * BYTES[matmul.inputs.dtype]
            fits = nbytes <= matmul.machine.l2_bytes or self._is_for_few_rows()
            if self._knob("in_turn", [0, 1], fits):
                return [*matmul.batch[1:], *matmul.columns, chunk, *matmul.rows]
        return matmul.batch + matmul.columns + matmul.rows

    def _is_for_few_rows(self) -> bool:
        """Whether K was split for calls with few rows, whose number is known only at run time."""
        return self.shares_panels and not is_static(extent(self.matmul.rows))

    def _sum_of_chunks(self) -> RegisterTile:
        """The tile that adds up the chunks of K: one row, unless it also does leftover steps."""
        tile = replace(self.tile, options={})
        if not contractions_along_last_axis(tile.tensor):
            tile.sizes = {tile.tensor.axes[-1]: tile.sizes[tile.tensor.axes[-1]]}
        return tile

    def _do_blocks_of_k(self, loop: Handle) -> None:
        s = self.s
        loop = s.fuse(s.parts(self.name), loop)
        for tile in self.blocks:
            loop = s.fuse(s.stage(tile.tensor.name), loop)
            loop = s.fuse(s.parts(tile.tensor.name), loop)
        for tile in self.blocks:
            tile.loop_on_one_thread(s, loop)

    def _choose_block(self) -> dict[Axis, int]:
        """A block of rows that stays in cache while it meets every panel. Empty for no blocks."""
        matmul, count = self.matmul, planned(extent(self.matmul.rows))
        if not matmul.rows:
            return {}
        if not matmul.has_large_weights and not self.blocks:
            default = 1
        elif count <= _ROWS_IN_A_BLOCK or self._is_for_few_rows():
            default = 0
        else:
            k, is_known = max(1, typical(self.k)), is_static(extent(matmul.rows))
            fewest = _FEWEST_ROWS_IN_A_BLOCK if is_known and not self.blocks else _ROWS_IN_A_BLOCK
            default = max(fewest, matmul.machine.l2_bytes // 2 // (k * BYTES[matmul.inputs.dtype]))
        options = [n for n in (0, 1, 24, 48, 96, 192, 384) if n < count]
        rows: int = self.s.knob(f"{matmul.tensor.name}.row_block", options, default)
        if self.packs_by_panel or self.blocks:
            least = _ROWS_IN_A_BLOCK if self.packs_by_panel else _ROWS_WORTH_BLOCKING
            rows = max(rows, least) if rows else count
        return self.tile.block_of(matmul.rows, rows)

    def _pack_panel(self, loop: Handle) -> None:
        s, tensor = self.s, self.matmul.tensor
        loop = s.fuse(s.parts(tensor.name), loop)
        for copy in self.copies:
            loop = s.fuse(s.stage(copy.name), loop)
            width = self.tile.sizes[tensor.axes[-1]]
            tile = tiles.plain_tile(s, copy, self.matmul.machine, {})
            tile.sizes[copy.axes[-1]] = width
            tile.loop_on_one_thread(s, loop)
