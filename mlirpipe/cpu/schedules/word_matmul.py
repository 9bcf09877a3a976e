"""The register tile of a matmul whose int4, int8 or bf16 weights are packed into 32-bit words."""

import math
from dataclasses import dataclass

from mlirpipe.cpu.machines.dots import Dot
from mlirpipe.cpu.machines.tile_registers import SIDE
from mlirpipe.cpu.ops.words import PANEL, WordProduct
from mlirpipe.cpu.schedules import tiles
from mlirpipe.cpu.schedules.matmul import Matmul, pack, rewrite, usual_vectors
from mlirpipe.cpu.schedules.tiles import BUSY_ACCUMULATORS, Extents, RegisterTile, planned
from mlirpipe.index_ir.contraction import contractions_along_last_axis
from mlirpipe.index_ir.index import extent
from mlirpipe.index_ir.integers import WORD_BITS
from mlirpipe.index_ir.quantized import is_widened_bf16
from mlirpipe.index_ir.tensor import Computed
from mlirpipe.rounding import ceil_div, even_piece
from mlirpipe.schedule.schedule import Schedule
from mlirpipe.sizes import is_static, typical

_ROWS_WORTH_PACKING = 16
"""From this many rows, it pays to pack even live weights into words in every call."""
_ROWS_WORTH_A_PANEL = 24
"""From this many rows, dequantising a panel once beats doing it again for each register tile."""
_ROWS_WORTH_A_PANEL_OF_BF16 = 6
"""A panel in bf16 pays sooner, since its products are twice as fast."""
_ROWS_TO_HIDE_FETCHING = 128
"""Up to this many rows, even small weights are fetched once and ahead, as large ones are."""
_WORDS_IN_A_BLOCK = 8
"""Unrolled so far, the usual block of 32 bytes that share a scale needs no loop."""
_OPERANDS_OF_SQUARES = {8: 8, 4: 12}
"""By the weights' bits, the registers for a step of them, unpacked, and the inputs that pass by."""
_ROWS_WORTH_TILES, _K_WORTH_TILES = 6, 16
"""With fewer rows, or a shorter run of K, tile registers would be mostly empty."""
_FETCH_AHEAD = 2 << 10
"""How many bytes ahead of their use the words are prefetched, if a single row reads them."""


def in_words(s: Schedule, matmul: Matmul) -> tuple[Matmul, list[Computed]] | None:
    """Pack the weights if they are narrow. Returns the new matmul, and its copies for each call."""
    tensor, machine, rows = matmul.tensor, matmul.machine, typical(extent(matmul.rows))
    found = [WordProduct.of(c, s.graph.is_exact) for c in contractions_along_last_axis(tensor)]
    products = [product for product in found if product]
    if len(products) < len(found):
        return None
    kinds, widths = {p.dot_dtype for p in products}, [p.code.bits for p in products]
    dots = machine.dots(kinds.pop() or "") if len(kinds) == 1 else []
    if not matmul.has_constant_weights and not (dots and rows >= _ROWS_WORTH_PACKING):
        return None
    if not dots and 16 in widths:
        return None
    dot = dots[matmul.knob(s, "dot", range(len(dots)), 0)] if dots else None
    has_pairs = not s.graph.is_exact and all(map(_has_pairs_of_bf16, products))
    of_panel, by_panel = next(iter(machine.dots("bf16")), None) if has_pairs else None, False
    if matmul.rows and not dot and products[0].contraction.reduction.dtype == "f32":
        least = _ROWS_WORTH_A_PANEL_OF_BF16 if of_panel else _ROWS_WORTH_A_PANEL
        by_panel = bool(matmul.knob(s, "by_panel", [0, 1], rows >= least))
    in_tiles = machine.tile_dot(dot.dtype if dot else "bf16" if by_panel and of_panel else "")
    if in_tiles and matmul.knob(s, "tiles", [0, 1], _suits_tiles(matmul, products[0], by_panel)):
        dot, of_panel = dot and in_tiles, in_tiles
    nest = not (by_panel or s.graph.is_exact)
    is_paired = all(dot and product.is_paired_for(dot) for product in products)
    copies = rewrite(
        s,
        "pack_words",
        tensor,
        hoist=True,
        nest=nest,
        dots=bool(dot),
        instruction=dot.name if dot else "",
    )
    dot = of_panel if by_panel else dot
    kind = TileMatmul if dot and dot.in_tiles else WordMatmul
    packed = kind(tensor, machine, matmul.inputs, [], min(widths), dot, by_panel, is_paired)
    return packed.for_stage(tensor), copies


def _suits_tiles(matmul: Matmul, product: WordProduct, by_panel: bool) -> bool:
    """Each scaled block's sums pass through memory, so decoding is left to the vectors."""
    rows = [axis.extent for axis in matmul.rows if planned(axis.extent) > 1] or [1]
    has_blocks = (product.scale or product.input_scale) and not by_panel
    if has_blocks and not is_static(rows[-1]):
        return False
    return planned(rows[-1]) >= _ROWS_WORTH_TILES and product.k.extent >= _K_WORTH_TILES


def _has_pairs_of_bf16(product: WordProduct) -> bool:
    inputs, k = product.contraction.lhs, product.k
    return is_widened_bf16(inputs.element) and inputs.address.stride(k) == 1 and k.extent % 2 == 0


@dataclass(frozen=True)
class WordMatmul(Matmul):
    bits: int
    """Of one weight."""
    dot: Dot | None
    """Without a dot instruction, the weights are turned into floats."""
    by_panel: bool
    """Whether each thread dequantises a panel just before it uses it: to bf16 with a `dot`."""
    is_paired: bool
    """Whether the words lie in pairs, for an instruction that multiplies matrices."""

    @property
    def lanes(self) -> int:
        return self.dot.lanes if self.dot else self.machine.vector_bytes // 4

    @property
    def column_bits(self) -> int:
        return len(self.weights) * ((16 if self.dot else 32) if self.by_panel else self.bits)

    @property
    def k_unit(self) -> int:
        return WORD_BITS // self.bits * (2 if self.is_paired else 1)

    @property
    def rows_at_once(self) -> int:
        return 2 if self.is_paired else 1

    @property
    def sums_at_once(self) -> int:
        return 1 if self.is_nested and not self.by_panel else len(self.weights)

    @property
    def has_scaled_squares(self) -> bool:
        return self.is_paired and self.is_nested and bool(self.rows)

    @property
    def takes_turns(self) -> bool:
        """With a run-time number of rows, a tile is as wide as a panel and takes it in turns.

        A single row then reads the weights in the order that they lie in memory. Squares of scaled
        blocks always take turns, since the first rearranges their inputs for the others.
        """
        is_varying = bool(self.dot) and not self.by_panel and not is_static(extent(self.rows))
        return is_varying or self.has_scaled_squares

    def panel_width(self, vectors: int) -> int:
        return PANEL if self.takes_turns else vectors * self.lanes

    @property
    def has_large_weights(self) -> bool:
        return super().has_large_weights or typical(extent(self.rows)) <= _ROWS_TO_HIDE_FETCHING

    def choose_vectors(self, s: Schedule) -> int:
        needed = ceil_div(min(PANEL, self.tensor.shape[-1]), self.lanes)
        options = [n for n in (1, 2, 4, 8, 16) if n == 1 or (n < 2 * needed and self.most_rows(n))]
        usual = usual_vectors(self.machine) if self.rows else BUSY_ACCUMULATORS
        usual //= self.sums_at_once
        is_tall = self.is_nested and self.bits == 4 and (not self.dot or self.dot.is_fused)
        has_squares_of_nibbles = self.is_paired and self.bits == 4
        is_by_lane = self.dot and self.dot.by_lane and (self.is_nested or has_squares_of_nibbles)
        if self.rows and (is_by_lane or (is_tall and is_static(extent(self.rows)))):
            usual //= 2  # Twice the rows then share the work of unpacking.
        usual = 1 if self.has_scaled_squares else usual
        return self.knob(s, "vectors", options, max(n for n in options if n <= max(1, usual)))

    def most_rows(self, vectors: int) -> int:
        """Words that are unpacked take a second register, and so does a sum of scaled groups."""
        per_row = vectors * self.sums_at_once
        is_whole = self.by_panel or (self.dot and self.dot.is_fused and self.bits > 4)
        free = self.machine.registers - (per_row + 1 if is_whole else 2 * per_row + 2)
        if self.has_scaled_squares:
            return (self.machine.registers - _OPERANDS_OF_SQUARES[self.bits]) // (4 * per_row) * 2
        if self.dot and self.dot.by_lane:
            # Inputs stay in registers too: one for each row, or for bytes in squares, each two.
            step = self.rows_at_once
            inputs = step if self.bits == 4 or self.is_nested else 1
            return max(0, free // (step * per_row * (1 + self.is_nested) + inputs) * step)
        if self.dot and not self.dot.is_fused:
            return max(0, (free - 1) // per_row)
        return max(0, free // (2 * per_row if self.is_nested else per_row))

    def most_panels(self, vectors: int) -> int:
        return max(1, PANEL // (vectors * self.lanes))

    def choose_steps(self, s: Schedule, tile: RegisterTile) -> None:
        if self.by_panel and not self.dot:
            return super().choose_steps(s, tile)
        tile.op = "multiply_words"
        if self.dot:
            tile.options["instruction"] = self.dot.name
            # Unrolled further, the steps of an instruction that is not fused run out of registers.
            usual = 4 if self.dot.is_fused else 2
            if self.dot.by_lane and self.is_nested:
                usual = _WORDS_IN_A_BLOCK
            elif self.is_paired:  # LLVM would load the steps ahead, and spill them.
                usual = 1
            tile.options["unroll"] = self.knob(s, "unroll", [1, 2, 4, 8], usual)
        else:
            # Unpacking bytes by a shuffle shrinks the inputs, so the least of them underflow.
            is_quick = not s.graph.is_exact and self.knob(s, "unpack", [0, 1], 1)
            quickest = "table" if self.machine.looks_up_nibbles else "shuffle"
            tile.options |= {
                "instruction": quickest if is_quick else "shift",
                "unroll": self.k_unit,
            }
        if self.takes_turns:
            last = self.tensor.axes[-1]
            vectors = math.prod(tile.sizes.values()) // self.lanes
            # A wider tile of few rows would hold more weights than the registers have room for.
            most = BUSY_ACCUMULATORS if self.has_scaled_squares else vectors
            tile.options["accumulators"] = min(vectors, most)
            tile.sizes[last] = PANEL
        if not self.rows or self.takes_turns:
            ahead = [0, _FETCH_AHEAD, 4 * _FETCH_AHEAD]
            tile.options["prefetch_ahead"] = self.knob(s, "prefetch_ahead", ahead, _FETCH_AHEAD)
        return None

    def pack_for_all(self, s: Schedule, vectors: int) -> bool:
        return not self.by_panel

    def pack_for_one(self, s: Schedule, vectors: int) -> tuple[list[Computed], bool]:
        return rewrite(s, "pack_in_bf16", self.tensor) if self.dot else pack(
            s, self.tensor, 0
        ), True

    def tile_of_copy(self, s: Schedule, copy: Computed) -> RegisterTile:
        """A tile takes whole words. Those being packed form a square, which is transposed."""
        *others, last = copy.axes
        if self.by_panel:
            return RegisterTile(
                copy, self.lanes, {others[-1]: self.k_unit // (2 if self.dot else 1)}
            )
        if copy.dtype != "i32" or not others:
            return tiles.plain_tile(s, copy, self.machine, {})
        sizes = {others[-1]: max(1, self.lanes // self.k_unit), last: self.lanes}
        return RegisterTile(copy, self.lanes, sizes, {"write_out": self.k_unit})


class TileMatmul(WordMatmul):
    """Four tile registers hold its sums: two strips of rows by two vectors, or one by four."""

    @property
    def takes_turns(self) -> bool:
        return False

    def choose_vectors(self, s: Schedule) -> int:
        is_tall = any(planned(axis.extent) > SIDE for axis in self.rows[-1:])
        return self.knob(s, "vectors", [2, 4], 2 if is_tall else 4)

    def choose_tile(self, s: Schedule, vectors: int, extents: Extents) -> RegisterTile:
        assert self.dot is not None
        sizes, options = {self.tensor.axes[-1]: vectors * SIDE}, {"instruction": self.dot.name}
        for row in [axis for axis in self.rows if planned(axis.extent) > 1][-1:]:
            sizes[row] = even_piece(planned(row.extent), SIDE) * (4 // vectors)
        return RegisterTile(self.tensor, SIDE, sizes, {**options}, "multiply_words")
