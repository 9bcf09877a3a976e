"""The register tile of a sum of products, of which one factor is broadcast and one is vectors.

That is every matmul, and every convolution but a depthwise one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from mlirpipe.cpu.machines.machine import Machine
from mlirpipe.cpu.schedules import tiles
from mlirpipe.cpu.schedules.tiles import BUSY_ACCUMULATORS, Extents, RegisterTile, planned
from mlirpipe.index_ir.axes import merge_reduction_axes
from mlirpipe.index_ir.contraction import Contraction, Factor, contractions_along_last_axis
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.expr import Reduce, find, outer_reductions
from mlirpipe.index_ir.index import Axis, extent
from mlirpipe.index_ir.tensor import Computed
from mlirpipe.rounding import ceil_div
from mlirpipe.schedule import operands
from mlirpipe.schedule.schedule import Schedule
from mlirpipe.sizes import typical

_ROWS_WORTH_TRANSPOSING = 8
"""From this many rows, it pays to pack live weights in every call if their columns are strided."""
_ROWS_WORTH_COPYING = 32
"""From this many rows, packing live weights pays even if their columns are contiguous."""
_ROWS_WORTH_PACKING_AHEAD = 512
"""With more rows, packing live weights once costs less than doing so for each block of rows."""
_REGISTERS_PER_VECTOR = 8
"""Each vector across the tile takes a register for the weights and accumulators for six rows."""
_INPUTS_BY_LANE = 3
"""Inputs that need no broadcast are loaded two at a time and ahead, into so many registers."""
_WHOLE_K = 9
"""A loop over K of up to this many steps is unrolled completely."""
_LONG_K = 128
"""A loop over K of at least this many steps is unrolled 8 times, and a shorter one 4 times."""
_FMA_UNITS = 2
_LOOP_CYCLES = 0.3
"""The cycles that counting and branching add to one step of the loop over K."""


def usual_vectors(machine: Machine) -> int:
    """The vectors across a register tile: 4 with AVX-512, and otherwise 2."""
    return machine.registers // _REGISTERS_PER_VECTOR


def default_vectors(machine: Machine, needed: int, dtype: str, products: int = 1) -> int:
    """The same for `needed` vectors of weights of `dtype`, with so many sums for each element."""
    usual = max(1, usual_vectors(machine) // products)
    if usual > 3 and BYTES[dtype] == 2 and machine.vectors.by_lane:
        usual = 3  # Widening takes the pipes that multiply, so more rows should share it.
    if usual > 3 and needed % usual and needed % 3 == 0:
        return 3  # Three vectors are as fast as four, and leave no narrow last panel.
    return needed if needed <= usual + 1 and products == 1 else min(usual, needed)


def wants_packing(tensor: Computed, machine: Machine) -> bool:
    weights = [each.rhs for each in contractions_along_last_axis(tensor)]
    if not weights or tiles.is_too_narrow(tensor, machine):
        return False
    if all(weight.can_be_packed_once for weight in weights):
        return True
    uses = extent([axis for axis in tensor.axes if axis not in weights[0].axes])
    is_strided = any(load.address.stride(tensor.axes[-1]) != 1 for load in weights)
    return typical(uses) >= (_ROWS_WORTH_TRANSPOSING if is_strided else _ROWS_WORTH_COPYING)


def rewrite(
    s: Schedule, transform: str, tensor: Computed, hoist: bool = False, **options: int | str
) -> list[Computed]:
    """Apply a transform op to a stage. Returns the new stages that must run in every call."""
    before = s.stages
    s.apply(transform, s.function, stage=tensor.name, **options)
    if hoist and operands.hoistable(s.graph):
        s.apply("hoist_constants", s.function)
    return [stage for stage in s.stages if stage not in before]


def pack(s: Schedule, tensor: Computed, width: int) -> list[Computed]:
    return rewrite(s, "pack", tensor, hoist=bool(width), width=width)


@dataclass(frozen=True)
class Matmul:
    """One whose tile multiplies floats. A subclass has another tile, and a layout to suit it."""

    tensor: Computed
    machine: Machine
    inputs: Factor
    weights: list[Factor]
    """The weights of each contraction in the tensor. A gated MLP has two."""

    @classmethod
    def of(cls, tensor: Computed, machine: Machine) -> "Matmul | None":
        found = contractions_along_last_axis(tensor)
        if not found or len(found) < len(outer_reductions([tensor.body])):
            return None
        if tiles.runs_along_reduction(tensor, machine) and not wants_packing(tensor, machine):
            return None
        if any(tensor.axes[-1] not in each.columns for each in found):
            return None
        return cls(tensor, machine, found[0].lhs, [each.rhs for each in found])

    def for_stage(self, tensor: Computed) -> Self:
        """The same kind of matmul, for a stage that a rewrite has made from this one."""
        sums = [each for each in find(tensor.body, Reduce) if not outer_reductions(each.updates)]
        products = filter(None, (Contraction.of(tensor.axes, each) for each in sums))
        found = list(filter(None, (each.along_last_axis() for each in products)))
        return replace(self, tensor=tensor, inputs=found[0].lhs, weights=[f.rhs for f in found])

    def knob(self, s: Schedule, name: str, options: Sequence[int], default: int) -> int:
        return s.knob(f"{self.tensor.name}.{name}", options, default)

    @property
    def rows(self) -> list[Axis]:
        return [a for a in self.tensor.axes if all(a not in load.axes for load in self.weights)]

    @property
    def batch(self) -> list[Axis]:
        return [a for a in self.tensor.axes if a in self.inputs.axes and a not in self.rows]

    @property
    def columns(self) -> list[Axis]:
        return [axis for axis in self.tensor.axes if axis not in self.rows + self.batch]

    @property
    def k_loops(self) -> tuple[Axis, ...]:
        outermost = outer_reductions([self.tensor.body])[0]
        nested = [outermost, *outer_reductions(outermost.updates)[:1]]
        return tuple(axis for each in nested for axis in merge_reduction_axes(each).over)

    @property
    def is_nested(self) -> bool:
        """Whether groups of products are summed first, and then scaled."""
        return any(outer_reductions(r.updates) for r in outer_reductions([self.tensor.body]))

    @property
    def lanes(self) -> int:
        return tiles.lanes_for(self.tensor, self.machine)

    @property
    def sums_at_once(self) -> int:
        return len(self.weights)

    @property
    def rows_at_once(self) -> int:
        """How many rows one instruction multiplies."""
        return 1

    def panel_width(self, vectors: int) -> int:
        """The columns of weights that one piece of work reads."""
        return vectors * self.lanes

    @property
    def k_unit(self) -> int:
        """The steps of K whose weights are stored together, so that no split may part them."""
        return 1

    @property
    def column_bits(self) -> int:
        """Of the weights for one column and one step of K."""
        return sum(8 * BYTES[weight.dtype] for weight in self.weights)

    @property
    def weight_bytes(self) -> int:
        return typical(extent(self.weights[0].axes)) * self.column_bits // 8

    @property
    def has_large_weights(self) -> bool:
        return self.weight_bytes > self.machine.l2_bytes // 2

    @property
    def has_constant_weights(self) -> bool:
        return all(weight.can_be_packed_once for weight in self.weights)

    def choose_packing(self, s: Schedule) -> bool:
        """Whether to pack the weights. The tuner decides for live ones that are contiguous."""
        packs, last = wants_packing(self.tensor, self.machine), self.tensor.axes[-1]
        is_contiguous = all(load.address.stride(last) == 1 for load in self.weights)
        if packs and is_contiguous and not self.has_constant_weights:
            return bool(self.knob(s, "pack", [0, 1], 1))
        return packs

    def pack_for_all(self, s: Schedule, vectors: int) -> bool:
        """Pack constant weights before K is split, so that one copy serves any number of rows."""
        if packs := self.has_constant_weights and self.choose_packing(s):
            pack(s, self.tensor, vectors * self.lanes)
        return packs

    def pack_for_one(self, s: Schedule, vectors: int) -> tuple[list[Computed], bool]:
        """The copies of the weights in each call, and whether they are made a panel at a time."""
        if not self.choose_packing(s):
            return [], False
        default = self.has_large_weights and typical(extent(self.rows)) <= _ROWS_WORTH_PACKING_AHEAD
        by_panel = bool(self.knob(s, "fuse_packing", [0, 1], default))
        return pack(s, self.tensor, 0 if by_panel else vectors * self.lanes), by_panel

    def tile_of_copy(self, s: Schedule, copy: Computed) -> RegisterTile:
        return tiles.plain_tile(s, copy, self.machine, {})

    def choose_vectors(self, s: Schedule) -> int:
        """The tile's width in vectors. It ignores M, so one packed copy serves every batch size."""
        products, registers = len(self.weights), self.machine.registers
        needed = ceil_div(planned(self.tensor.shape[-1]), self.lanes)
        default = default_vectors(self.machine, needed, self.weights[0].dtype, products)
        options = [n for n in (1, 2, 3, 4, 6) if n <= needed and 2 * n * products < registers]
        return self.knob(s, "vectors", options, default)

    def most_rows(self, vectors: int) -> int:
        """The rows of accumulators that fit in registers beside a row of weights and the inputs."""
        per_row = vectors * len(self.weights)
        inputs = _INPUTS_BY_LANE if self.machine.vectors.by_lane else 1
        return (self.machine.registers - inputs - per_row) // per_row

    def most_panels(self, vectors: int) -> int:
        """How many times `vectors` a tile of few rows may be wide."""
        return BUSY_ACCUMULATORS

    def choose_tile(self, s: Schedule, vectors: int, extents: Extents) -> RegisterTile:
        tensor, rows, per_row = self.tensor, self.rows, vectors * self.sums_at_once
        tile, height, most = RegisterTile(tensor, self.lanes), 1, max(1, self.most_rows(vectors))
        counts = {axis: planned(extents.get(axis, axis.extent)) for axis in rows}
        rows = [axis for axis in rows if counts[axis] > 1]
        if rows:
            tallest = min(most, counts[rows[-1]])
            options = [
                n for n in range(1, tallest + 1) if n % self.rows_at_once == 0 or n == tallest
            ]
            default = min(reversed(options), key=lambda n: _cycles(counts[rows[-1]], n, per_row))
            height = tile.sizes[rows[-1]] = self.knob(s, "rows", options[-4:], default)
        if len(rows) > 1 and 2 * height <= most:
            tile.sizes[rows[-2]] = min(most // height, counts[rows[-2]])
            height *= tile.sizes[rows[-2]]
        panels = 1
        if height < most // 2:
            # With few rows, several panels at once keep the FMA units and the memory busy.
            enough = max(1, min(BUSY_ACCUMULATORS // (height * per_row), self.most_panels(vectors)))
            panels = self.knob(s, "panels", [n for n in (1, 2, 3) if n < enough], enough)
        tile.sizes[tensor.axes[-1]] = vectors * tile.lanes * panels
        self.choose_steps(s, tile)
        return tile

    def choose_steps(self, s: Schedule, tile: RegisterTile) -> None:
        """Set the op that computes `tile`, and how it steps along K."""
        rows = [axis for axis in self.rows if axis in tile.sizes]
        k = typical(self.k_loops[-1].extent)
        unroll = k if k <= _WHOLE_K else 8 if k >= _LONG_K else 4
        if rows and (apart := abs(typical(self.inputs.address.stride(rows[-1]) or k))) < k:
            # Where windows overlap, unrolled steps reread an input, which would take a register.
            unroll = max(n for n in range(1, min(unroll, apart) + 1) if k % n == 0)
        tile.options["unroll"] = self.knob(s, "unroll", [1, 2, 4, 8], unroll)


def _cycles(count: int, height: int, per_row: int) -> float:
    """The cycles of one step of K over `count` rows, in tiles of `height`."""

    def of_tile(rows: int) -> float:
        return max(rows * per_row, BUSY_ACCUMULATORS + 1) / _FMA_UNITS + _LOOP_CYCLES if rows else 0

    return count // height * of_tile(height) + of_tile(count % height)
