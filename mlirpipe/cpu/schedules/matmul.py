"""The register tile of a sum of products, of which one factor is broadcast and one is vectors.

That is every matmul, and every convolution but a depthwise one.
"""

from dataclasses import dataclass

from mlirpipe.cpu.machines.machine import Machine
from mlirpipe.cpu.schedules import tiles
from mlirpipe.cpu.schedules.tiles import BUSY_ACCUMULATORS, Extents, RegisterTile, planned
from mlirpipe.index_ir.axes import merge_reduction_axes
from mlirpipe.index_ir.contraction import Factor, contractions_along_last_axis
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.expr import outer_reductions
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
_REGISTERS_PER_VECTOR = 8
"""Each vector across the tile takes a register for the weights and accumulators for six rows."""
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


def wants_packing(tensor: Computed, machine: Machine) -> bool:
    weights = [each.rhs for each in contractions_along_last_axis(tensor)]
    if not weights or tiles.is_too_narrow(tensor, machine):
        return False
    if all(weight.is_constant for weight in weights):
        return True
    uses = extent([axis for axis in tensor.axes if axis not in weights[0].axes])
    is_strided = any(load.address.stride(tensor.axes[-1]) != 1 for load in weights)
    return typical(uses) >= (_ROWS_WORTH_TRANSPOSING if is_strided else _ROWS_WORTH_COPYING)


def pack(s: Schedule, tensor: Computed, width: int) -> list[Computed]:
    """Pack the weights of `tensor`. Returns the copies that must be made in every call."""
    before = s.stages
    s.apply("pack", s.function, stage=tensor.name, width=width)
    if width and operands.hoistable(s.graph):
        s.apply("hoist_constants", s.function)
    return [copy for copy in s.stages if copy not in before]


@dataclass(frozen=True)
class Matmul:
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
        return cls.along_lanes(tensor, machine)

    @classmethod
    def along_lanes(cls, tensor: Computed, machine: Machine) -> "Matmul":
        found = contractions_along_last_axis(tensor)
        return cls(tensor, machine, found[0].lhs, [each.rhs for each in found])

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
        return merge_reduction_axes(outer_reductions([self.tensor.body])[0]).over

    @property
    def weight_bytes(self) -> int:
        return sum(typical(extent(load.axes)) * BYTES[load.dtype] for load in self.weights)

    @property
    def has_large_weights(self) -> bool:
        return self.weight_bytes > self.machine.l2_bytes // 2

    @property
    def has_constant_weights(self) -> bool:
        return all(weight.is_constant for weight in self.weights)

    def choose_packing(self, s: Schedule) -> bool:
        """Whether to pack the weights. The tuner decides for live ones that are contiguous."""
        packs, last = wants_packing(self.tensor, self.machine), self.tensor.axes[-1]
        is_contiguous = all(load.address.stride(last) == 1 for load in self.weights)
        if packs and is_contiguous and not self.has_constant_weights:
            return bool(s.knob(f"{self.tensor.name}.pack", [0, 1], 1))
        return packs

    def choose_vectors(self, s: Schedule) -> int:
        """The tile's width in vectors. It ignores M, so one packed copy serves every batch size."""
        products, registers = len(self.weights), self.machine.registers
        needed = ceil_div(
            planned(self.tensor.shape[-1]), tiles.lanes_for(self.tensor, self.machine)
        )
        usual = max(1, usual_vectors(self.machine) // products)
        default = needed if needed <= usual + 1 and products == 1 else min(usual, needed)
        if usual > 3 and needed % usual and needed % 3 == 0:
            default = 3  # Three vectors are as fast as four, and leave no narrow last panel.
        options = [n for n in (1, 2, 3, 4, 6) if n <= needed and 2 * n * products < registers]
        return s.knob(f"{self.tensor.name}.vectors", options, default)

    def choose_tile(self, s: Schedule, vectors: int, extents: Extents) -> RegisterTile:
        """The tile whose accumulators fit in registers beside a row of weights and one input."""
        tensor, rows, per_row = self.tensor, self.rows, vectors * len(self.weights)
        most = max(1, (self.machine.registers - 1 - per_row) // per_row)
        tile, height = RegisterTile(tensor, tiles.lanes_for(tensor, self.machine)), 1
        counts = {axis: planned(extents.get(axis, axis.extent)) for axis in rows}
        rows = [axis for axis in rows if counts[axis] > 1]
        if rows:
            options = range(1, min(most, counts[rows[-1]]) + 1)
            default = min(reversed(options), key=lambda n: _cycles(counts[rows[-1]], n, per_row))
            height = tile.sizes[rows[-1]] = s.knob(f"{tensor.name}.rows", options[-4:], default)
        if len(rows) > 1 and 2 * height <= most:
            tile.sizes[rows[-2]] = min(most // height, counts[rows[-2]])
            height *= tile.sizes[rows[-2]]
        panels = 1
        if height < most // 2:
            # With few rows, several panels at once keep the FMA units and the memory busy.
            enough = max(1, BUSY_ACCUMULATORS // (height * per_row))
            panels = s.knob(f"{tensor.name}.panels", [n for n in (1, 2, 3) if n < enough], enough)
        tile.sizes[tensor.axes[-1]] = vectors * tile.lanes * panels
        k = typical(self.k_loops[-1].extent)
        unroll = k if k <= _WHOLE_K else 8 if k >= _LONG_K else 4
        if rows and (apart := abs(typical(self.inputs.address.stride(rows[-1]) or k))) < k:
            # Where windows overlap, unrolled steps reread an input, which would take a register.
            unroll = max(n for n in range(1, min(unroll, apart) + 1) if k % n == 0)
        tile.options["unroll"] = s.knob(f"{tensor.name}.unroll", [1, 2, 4, 8], unroll)
        return tile


def _cycles(count: int, height: int, per_row: int) -> float:
    """The cycles of one step of K over `count` rows, in tiles of `height`."""

    def of_tile(rows: int) -> float:
        return max(rows * per_row, BUSY_ACCUMULATORS + 1) / _FMA_UNITS + _LOOP_CYCLES if rows else 0

    return count // height * of_tile(height) + of_tile(count % height)
