"""Schedules a matmul or a convolution whose weights are int4, int8 or bf16, packed into words."""

from mlirpipe.cpu.machines.dots import Dot
from mlirpipe.cpu.machines.machine import Machine
from mlirpipe.cpu.ops import words
from mlirpipe.cpu.ops.words import PANEL, WordProduct
from mlirpipe.cpu.schedules import tiles
from mlirpipe.cpu.schedules.matmul import Matmul
from mlirpipe.cpu.schedules.tiles import BUSY_ACCUMULATORS, RegisterTile, planned
from mlirpipe.index_ir.contraction import contractions_along_last_axis
from mlirpipe.index_ir.index import Axis, extent
from mlirpipe.index_ir.tensor import Computed
from mlirpipe.rounding import ceil_div
from mlirpipe.schedule import operands
from mlirpipe.schedule.schedule import Handle, Schedule
from mlirpipe.sizes import is_static, typical

_ROWS_WORTH_PACKING = 16
"""From this many rows, it pays to pack even live weights into 32-bit words in every call."""
_ROWS_WORTH_A_PANEL = 24
"""From this many rows, dequantising a panel once beats doing it again for each register tile."""
_FETCH_AHEAD = 2 << 10
"""How many bytes ahead of their use the packed weights are prefetched."""
_FEWEST_ROWS_IN_A_BLOCK = 96
"""Each block of rows reads all the weights again, so a smaller block would wait for memory."""


def pack_tables(s: Schedule) -> None:
    if any(map(words.lookups, s.stages)):
        s.apply("pack_tables", s.function)
        s.apply("hoist_constants", s.function)


class NarrowSchedule:
    """Schedules a matmul with narrow weights over all threads.

    Packing rewrites the kernel, so it is done first, here. Call `finish` when the tensors that the
    matmul reads have been scheduled.
    """

    @classmethod
    def of(cls, s: Schedule, tensor: Computed, machine: Machine) -> "NarrowSchedule | None":
        matmul = Matmul.of(tensor, machine)
        found = list(map(WordProduct.of, contractions_along_last_axis(tensor))) if matmul else []
        products = [product for product in found if product]
        if not matmul or len(products) < len(found):
            return None
        kinds = {product.dot_dtype for product in products}
        dots = machine.dots(kinds.pop() or "") if len(kinds) == 1 else []
        is_constant = all(product.contraction.rhs.is_constant for product in products)
        if not is_constant and not (dots and typical(extent(matmul.rows)) >= _ROWS_WORTH_PACKING):
            return None
        if not dots and any(product.code.bits == 16 for product in products):
            return None
        dot = dots[s.knob(f"{tensor.name}.dot", range(len(dots)), 0)] if dots else None
        return cls(s, matmul, products, dot)

    def __init__(
        self, s: Schedule, matmul: Matmul, products: list[WordProduct], dot: Dot | None
    ) -> None:
        self.s, self.products, self.dot = s, products, dot
        self.tensor, self.machine = matmul.tensor, matmul.machine
        self.rows, self.batch, self.columns = matmul.rows, matmul.batch, matmul.columns
        self.input_bytes = typical(matmul.inputs.tensor.nbytes)
        sizes = (extent(each.code.expr.axes) * each.code.bits // 8 for each in products)
        self.has_large_weights = sum(sizes) > self.machine.l2_bytes // 2
        count, name = typical(extent(self.rows)), self.tensor.name
        self.by_panel = False
        """Whether each thread dequantises a panel just before it uses it."""
        if self.rows and not dot and products[0].contraction.reduction.dtype == "f32":
            self.by_panel = bool(self._knob("by_panel", [0, 1], count >= _ROWS_WORTH_A_PANEL))
        self.nests = not (self.by_panel or s.graph.is_exact)
        """Whether a group of weights that share a scale is summed first, and then scaled."""
        self.tile = self._choose_tile()
        before = s.stages
        s.apply("pack_words", s.function, stage=name, nest=self.nests, dots=bool(dot))
        if operands.hoistable(s.graph):
            s.apply("hoist_constants", s.function)
        self.copies = [stage for stage in s.stages if stage not in before]
        if self.by_panel:
            s.apply("pack", s.function, stage=name, width=0)
        self.panels = [stage for stage in s.stages if stage not in before + self.copies]

    def _knob(self, name: str, options: list[int], default: int) -> int:
        return self.s.knob(f"{self.tensor.name}.{name}", options, default)

    def _choose_tile(self) -> RegisterTile:
        tensor, dot, products = self.tensor, self.dot, self.products
        tile = RegisterTile(tensor, dot.lanes if dot else self.machine.vector_bytes // 4)
        counts = [planned(axis.extent) for axis in self.rows]
        is_nested = self.nests and any(each.scale for each in products)
        needed = ceil_div(min(PANEL, tensor.shape[-1]), tile.lanes)
        options = [n for n in (1, 2, 4, 8, 16) if n < 2 * needed and self._most_rows(n) > 0]
        usual = self.machine.registers // 8 // len(products) // (2 if is_nested else 1)
        enough = ceil_div(BUSY_ACCUMULATORS, len(products) * planned(extent(self.rows)))
        wanted = max(1, usual, min(enough, PANEL // tile.lanes))
        vectors = self._knob(
            "vectors", options or [1], max(n for n in (1, *options) if n <= wanted)
        )
        tile.sizes[tensor.axes[-1]] = vectors * tile.lanes
        most = max(1, self._most_rows(vectors))
        if self.rows:
            heights = range(1, min(most, counts[-1]) + 1)
            default = min(heights, key=lambda n: (ceil_div(counts[-1], n), n))
            height = tile.sizes[self.rows[-1]] = self._knob("rows", list(heights[-6:]), default)
            if len(self.rows) > 1 and 2 * height <= most:
                tile.sizes[self.rows[-2]] = min(most // height, counts[-2])
        per_word = max(each.code.per_word for each in products)
        if dot:
            tile.options |= {"dot": dot.name, "unroll": self._knob("unroll", [1, 2, 4], 4)}
        else:
            tile.options |= {"unroll": per_word, "unroll_edges": not self.by_panel}
            # Unpacking bytes by a shuffle shrinks the inputs, so the least of them underflow.
            if not self.s.graph.is_exact and self._knob("unpack", [0, 1], 1):
                tile.options["unpack"] = (
                    "table" if "avx512f" in self.machine.features else "shuffle"
                )
        if not is_static(extent(self.rows)):
            tile.options["halves"] = True
        if self.rows and not self.by_panel and not is_nested:
            tile.options["prefetch"] = self._knob("prefetch", [0, 1], self.has_large_weights)
        elif not self.by_panel:
            ahead = [0, _FETCH_AHEAD, 4 * _FETCH_AHEAD]
            tile.options["prefetch_ahead"] = self._knob("prefetch_ahead", ahead, _FETCH_AHEAD)
        if self.rows:
            overflows = typical(tensor.nbytes) > self.machine.l2_bytes
            tile.options["prefetch_epilogue"] = self._knob("prefetch_epilogue", [0, 1], overflows)
        return tile

    def _most_rows(self, vectors: int) -> int:
        """The rows of accumulators that fit beside packed and unpacked weights and one input."""
        per_row, spare = vectors * len(self.products), 1
        is_whole = self.by_panel or (self.dot and all(p.code.bits > 4 for p in self.products))
        if self.dot and not self.dot.is_fused:
            spare = per_row + 3
        elif not is_whole:
            spare = per_row + 2
        if not self.rows:
            return int(per_row <= self.machine.registers // 2)
        return (self.machine.registers - per_row - spare) // per_row

    def finish(self) -> None:
        s, tile, tensor = self.s, self.tile, self.tensor
        for copy in self.copies:
            self._tile_of_copy(copy).share_among_threads(s)
        block = self._choose_block()
        order = self.batch + (self.rows + self.columns if block else self.columns + self.rows)
        op = s.interchange(s.stage(tensor.name), [tensor.axes.index(axis) for axis in order])
        sizes = dict(zip(order, tile.along(order), strict=True))
        op, loop = s.tile_parallel(op, list((sizes | block).values()))
        if self.by_panel:
            self._dequantize_panels(loop)
        op = s.tile(op, [n if block.get(axis, 0) > n else 0 for axis, n in sizes.items()])
        s.vectorize(op, tile.lanes, **tile.options)

    def _tile_of_copy(self, copy: Computed) -> RegisterTile:
        """Words are packed a square of numbers at a time, which is transposed in registers."""
        if copy.dtype != "i32":
            return tiles.plain_tile(self.s, copy, self.machine, {})
        lanes, per_word = self.tile.lanes, max(each.code.per_word for each in self.products)
        sizes = dict(zip(copy.axes[-2:], (max(1, lanes // per_word), lanes), strict=True))
        return RegisterTile(copy, lanes, sizes, {"write_out": per_word})

    def _choose_block(self) -> dict[Axis, int]:
        """A block of rows that stays in cache while it meets every panel. Empty for no blocks."""
        if not self.rows:
            return {}
        count = typical(extent(self.rows))
        fitting = self.machine.l2_bytes // 2 * count // max(1, self.input_bytes)
        default = max(_FEWEST_ROWS_IN_A_BLOCK * (2 if self.by_panel else 1), fitting)
        if not self.by_panel and not self.has_large_weights:
            default = 1
        elif not self.by_panel and planned(extent(self.rows)) <= default:
            default = 0
        options = [96, 192, 384] if self.by_panel else [0, 1, 48, 192]
        return self.tile.block_of(self.rows, self._knob("row_block", options, default))

    def _dequantize_panels(self, loop: Handle) -> None:
        s, tile = self.s, self.tile
        loop = s.fuse(s.parts(self.tensor.name), loop)
        for panel in self.panels:
            loop = s.fuse(s.stage(panel.name), loop)
            *_, k, column = panel.axes
            per_word = max(each.code.per_word for each in self.products)
            sizes = {k: per_word, column: tile.sizes[self.tensor.axes[-1]]}
            RegisterTile(panel, tile.lanes, sizes).loop_on_one_thread(s, loop)
