"""Schedules a sum of products in which one factor is broadcast and the other runs along lanes.

That is every matmul, and every convolution but a depthwise one.
"""

from dataclasses import dataclass

from mlirpipe.cpu import tiles
from mlirpipe.cpu.machine import Machine
from mlirpipe.cpu.tiles import BUSY_ACCUMULATORS, Extents, RegisterTile, planned
from mlirpipe.index_ir.axes import merge_reduction_axes
from mlirpipe.index_ir.contraction import Factor, contractions_along_last_axis
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.expr import outer_reductions
from mlirpipe.index_ir.index import Axis, extent
from mlirpipe.index_ir.tensor import Computed
from mlirpipe.runtime.rounding import ceil_div, round_up
from mlirpipe.runtime.sizes import TYPICAL_SIDE, is_static, typical
from mlirpipe.schedule import operands
from mlirpipe.schedule.schedule import Handle, Schedule

_ROWS_WORTH_TRANSPOSING, _ROWS_WORTH_COPYING = 8, 32
"""From this many uses of each weight, packing pays even if it is done in every call."""
_ROWS_IN_A_BLOCK, _FEWEST_ROWS_IN_A_BLOCK = 256, 96
"""Up to the first, all rows stay in cache. With fewer than the second, weights stream too often."""
_REGISTERS_PER_VECTOR = 8
"""Each vector across the tile takes a register for the weights and accumulators for six rows."""
_WHOLE_K, _LONG_K = 9, 128
"""The loop over K is unrolled whole up to the first, 4 times up to the second, and then 8 times."""
_FMA_UNITS = 2
_LOOP_CYCLES = 0.3
"""What counting and branching add to one step of K."""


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
    """One for each contraction. A gated MLP has two."""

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
    def weight_bytes(self) -> int:
        return sum(typical(extent(load.axes)) * BYTES[load.dtype] for load in self.weights)

    @property
    def has_large_weights(self) -> bool:
        return self.weight_bytes > self.machine.l2_bytes // 2

    @property
    def has_constant_weights(self) -> bool:
        return all(weight.is_constant for weight in self.weights)

    def choose_packing(self, s: Schedule) -> bool:
        """Packing is a knob where it is done in every call, and vectors could do without it."""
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
            default = 3  # It is as fast, and leaves no narrow last panel.
        options = [n for n in (1, 2, 3, 4, 6) if n <= needed and 2 * n * products < registers]
        return s.knob(f"{self.tensor.name}.vectors", options, default)

    def choose_tile(self, s: Schedule, vectors: int, extents: Extents) -> RegisterTile:
        """Rows of accumulators, beside one row of weights and one broadcast input."""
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
        k = typical(merge_reduction_axes(outer_reductions([tensor.body])[0]).over[-1].extent)
        unroll = k if k <= _WHOLE_K else 8 if k >= _LONG_K else 4
        if rows and (apart := abs(typical(self.inputs.address.stride(rows[-1]) or k))) < k:
            # Steps that read the same input for different rows would hold it in a register.
            unroll = max(n for n in range(1, min(unroll, apart) + 1) if k % n == 0)
        tile.options["unroll"] = s.knob(f"{tensor.name}.unroll", [1, 2, 4, 8], unroll)
        return tile


def _cycles(count: int, height: int, per_row: int) -> float:
    """The cycles of one step of K over `count` rows, in tiles of `height`."""

    def of_tile(rows: int) -> float:
        return max(rows * per_row, BUSY_ACCUMULATORS + 1) / _FMA_UNITS + _LOOP_CYCLES if rows else 0

    return count // height * of_tile(height) + of_tile(count % height)


class MatmulSchedule:
    """Schedules a matmul over all threads.

    Packing rewrites the kernel, so it is done first, here. Call `finish` when the tensors that the
    matmul reads have been scheduled.
    """

    def __init__(self, s: Schedule, matmul: Matmul) -> None:
        self.s, self.matmul, tensor = s, matmul, matmul.tensor
        self.tile = matmul.choose_tile(s, vectors := matmul.choose_vectors(s), {})
        packs = matmul.choose_packing(s)
        self.packs_by_panel = False
        """Whether each thread copies a panel of weights just before it uses it."""
        if packs and not matmul.has_constant_weights:
            name = f"{tensor.name}.fuse_packing"
            self.packs_by_panel = bool(s.knob(name, [0, 1], matmul.has_large_weights))
        width = 0 if self.packs_by_panel else vectors * self.tile.lanes
        self.copies = pack(s, tensor, width) if packs else []
        if not is_static(extent(matmul.rows)):
            self.tile.options["halves"] = True
        if matmul.rows:
            overflows = typical(tensor.nbytes) > matmul.machine.l2_bytes
            self._offer("prefetch_epilogue", overflows)
        if matmul.rows and not matmul.has_large_weights:
            self.tile.offer_to_fetch_ahead(s, matmul.inputs.tensor, matmul.machine)
        if matmul.rows and packs and matmul.has_constant_weights:
            self._offer("prefetch", matmul.has_large_weights)

    def _offer(self, option: str, default: bool) -> None:
        self.tile.options[option] = self.s.knob(
            f"{self.tile.tensor.name}.{option}", [0, 1], default
        )

    def finish(self) -> None:
        s, matmul, tile, tensor = self.s, self.matmul, self.tile, self.matmul.tensor
        for copy in () if self.packs_by_panel else self.copies:
            tiles.plain_tile(s, copy, matmul.machine, {}).share_among_threads(s)
        block = self._choose_block()
        order = matmul.batch + (
            matmul.rows + matmul.columns if block else matmul.columns + matmul.rows
        )
        op = s.interchange(s.stage(tensor.name), [tensor.axes.index(axis) for axis in order])
        sizes = dict(zip(order, tile.along(order), strict=True))
        op, loop = s.tile_parallel(op, list((sizes | block).values()))
        if self.packs_by_panel:
            self._pack_panel(loop)
        op = s.tile(
            op, [size if block.get(axis, size) > size else 0 for axis, size in sizes.items()]
        )
        s.vectorize(op, tile.lanes, **tile.options)

    def _choose_block(self) -> dict[Axis, int]:
        """The rows that stay in cache while all the panels pass; none, if a panel sees all rows."""
        matmul, count = self.matmul, planned(extent(self.matmul.rows))
        if not matmul.rows:
            return {}
        if not matmul.has_large_weights:
            default = 1
        elif count <= _ROWS_IN_A_BLOCK:
            default = 0
        else:
            k = typical(extent(outer_reductions([matmul.tensor.body])[0].over))
            fewest = _FEWEST_ROWS_IN_A_BLOCK if is_static(extent(matmul.rows)) else _ROWS_IN_A_BLOCK
            default = max(fewest, matmul.machine.l2_bytes // 2 // (k * BYTES[matmul.inputs.dtype]))
        options = [n for n in (0, 1, 24, 48, 96, 192, 384) if n < count]
        rows: int = self.s.knob(f"{matmul.tensor.name}.row_block", options, default)
        if self.packs_by_panel:
            rows = max(rows, _ROWS_IN_A_BLOCK) if rows else count
        block: dict[Axis, int] = {}
        for axis in reversed(matmul.rows) if rows else ():
            step = self.tile.sizes.get(axis, 1)
            if is_static(axis.extent):
                pieces = ceil_div(axis.extent, max(rows, step))
                block[axis] = min(axis.extent, ceil_div(axis.extent, pieces * step) * step)
            else:
                block[axis] = round_up(rows, step)
            rows = max(1, rows // max(1, typical(axis.extent, TYPICAL_SIDE)))
        return block

    def _pack_panel(self, loop: Handle) -> None:
        s, tensor = self.s, self.matmul.tensor
        loop = s.fuse(s.parts(tensor.name), loop)
        for copy in self.copies:
            loop = s.fuse(s.stage(copy.name), loop)
            width = self.tile.sizes[tensor.axes[-1]]
            tile = tiles.plain_tile(s, copy, self.matmul.machine, {})
            tile.sizes[copy.axes[-1]] = width
            tile.loop_on_one_thread(s, loop)
