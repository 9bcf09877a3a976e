"""Picks the register tile of a stage from its accesses and the machine's registers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mlirpipe.cpu.machine import Machine
from mlirpipe.passes.graph import structure
from mlirpipe.passes.graph.axes import merge_reduction_axes, rough_stride
from mlirpipe.passes.graph.dtypes import BYTES, FLOATS
from mlirpipe.passes.graph.expr import Load, find, nodes, outer_reductions
from mlirpipe.passes.graph.index import Axis
from mlirpipe.passes.graph.tensor import Computed
from mlirpipe.passes.operands import reused_operands
from mlirpipe.passes.schedule import Option, Schedule

_BUSY_ACCUMULATORS = 8
"""Two FMA units with a latency of four cycles idle with fewer sums than this in flight."""
_WORTH_PACKING = 4
"""Reads of each weight from which copying it into panels pays, if that is done in every call."""
_LONGEST_WRITTEN_OUT = 25


@dataclass
class RegisterTile:
    lanes: int
    sizes: dict[Axis, int] = field(default_factory=dict)
    """Along axes that are not named, the tile has one element."""
    options: dict[str, Option] = field(default_factory=dict)
    """For `mlirpipe.vectorize`."""

    def along(self, axes: tuple[Axis, ...]) -> list[int]:
        return [min(self.sizes.get(axis, 1), axis.extent) for axis in axes]


def lanes_for(stage: Computed, machine: Machine) -> int:
    widths = [BYTES[node.dtype] for node in nodes([stage.body]) if node.dtype in FLOATS]
    return machine.vector_bytes // max(4, BYTES[stage.dtype], *widths)


def reuse(stage: Computed, load: Load) -> int:
    """How many elements of `stage` read each element that `load` reads."""
    return structure.extent([axis for axis in stage.axes if axis not in load.axes])


def wants_packing(stage: Computed, machine: Machine) -> bool:
    weights = [load for _, load in reused_operands(stage)]
    if not weights or _is_too_narrow(stage, machine):
        return False
    if all(load.tensor.is_constant for load in weights):
        return True
    is_strided = any(load.address.stride(stage.axes[-1]) != 1 for load in weights)
    return reuse(stage, weights[0]) >= _WORTH_PACKING * (2 if is_strided else 8)


def _is_too_narrow(stage: Computed, machine: Machine) -> bool:
    is_narrow = not stage.axes or stage.shape[-1] * 2 < lanes_for(stage, machine)
    return is_narrow and _reduces_contiguously(stage)


def _reduces_contiguously(stage: Computed) -> bool:
    reductions = list(map(merge_reduction_axes, outer_reductions([stage.body])))
    return bool(reductions) and all(
        reduction.combining
        and reduction.over[-1].extent >= 4
        and all(
            rough_stride(load.address, reduction.over[-1]) <= 1 for load in find(reduction, Load)
        )
        for reduction in reductions
    )


def runs_along_reduction(stage: Computed, machine: Machine) -> bool:
    """Whether vectors had better run along the reduction than along the last axis."""
    if _is_too_narrow(stage, machine):
        return True
    if not _reduces_contiguously(stage):
        return False
    loads = [load for r in outer_reductions([stage.body]) for load in find(r, Load)]
    return any(rough_stride(load.address, stage.axes[-1]) > 1 for load in loads)


def panel_vectors(s: Schedule, stage: Computed, machine: Machine) -> int:
    """The vectors in a row of the tile. It does not depend on the rows, so shapes share weights."""
    sums = len(outer_reductions([stage.body]))
    needed = -(-stage.shape[-1] // lanes_for(stage, machine))
    usual = max(1, machine.registers // 8 // sums)
    default = needed if needed <= usual + 1 and sums == 1 else min(usual, needed)
    options = [n for n in (1, 2, 3, 4, 6) if n <= needed and 2 * n * sums < machine.registers]
    return s.knob(f"{stage.name}.vectors", options, default)


def contraction_tile(
    s: Schedule,
    stage: Computed,
    machine: Machine,
    rows: list[Axis],
    vectors: int,
    extents: Mapping[Axis, int],
) -> RegisterTile:
    """Rows times vectors of accumulators, beside one row of weights and one broadcast input."""
    lanes, reductions = lanes_for(stage, machine), outer_reductions([stage.body])
    per_row = vectors * len(reductions)
    most = max(1, (machine.registers - 1 - per_row) // per_row)
    tile, height = RegisterTile(lanes), 1
    if rows:
        count = extents.get(rows[-1], rows[-1].extent)
        options = range(1, min(most, count) + 1)
        default = min(reversed(options), key=lambda n: tile_cycles(count, n, per_row))
        height = tile.sizes[rows[-1]] = s.knob(f"{stage.name}.rows", options[-4:], default)
    if len(rows) > 1 and 2 * height <= most:
        tile.sizes[rows[-2]] = min(most // height, extents.get(rows[-2], rows[-2].extent))
        height *= tile.sizes[rows[-2]]
    # With few rows, several panels at once keep the FMA units and the memory system busy.
    panels = max(1, _BUSY_ACCUMULATORS // (height * per_row)) if height < most // 2 else 1
    tile.sizes[stage.axes[-1]] = vectors * lanes * panels
    depth = merge_reduction_axes(reductions[0]).over[-1].extent
    tile.options["unroll"] = s.knob(f"{stage.name}.unroll", [1, 2, 4, 8], 4 if depth > 7 else 8)
    return tile


def tile_cycles(count: int, height: int, per_row: int) -> float:
    """Cycles for one step of the reduction over `count` rows, in tiles of `height`."""

    def cycles(rows: int) -> float:
        return max(rows * per_row, _BUSY_ACCUMULATORS + 1, rows + per_row) / 2 + 0.15 if rows else 0

    return count // height * cycles(height) + cycles(count % height)


def plain_tile(
    s: Schedule, stage: Computed, machine: Machine, extents: Mapping[Axis, int]
) -> RegisterTile:
    """The tile of anything but a contraction with vectors along its columns."""
    tile = RegisterTile(lanes_for(stage, machine))
    reductions = outer_reductions([stage.body])
    if runs_along_reduction(stage, machine):
        results = min(4, extents.get(stage.axes[-1], stage.shape[-1])) if stage.axes else 1
        tile.sizes = dict.fromkeys(stage.axes[-1:], results)
        copies = max(1, min(4, _BUSY_ACCUMULATORS // (results * len(reductions))))
        tile.options = {
            "along_reduction": True,
            "unroll": s.knob(f"{stage.name}.unroll", [1, 2, 4], copies),
        }
        return tile
    if not stage.axes:
        return tile
    *outer, last = stage.axes
    terms = max((structure.extent(reduction.over) for reduction in reductions), default=0)
    is_windowed = structure.kind_of([stage]) in ("convolution", "pooling")
    if is_windowed and outer and terms <= _LONGEST_WRITTEN_OUT:
        # Neighbouring pixels share most of their loads.
        pixels = min((4, 3, 5), key=lambda n: -outer[-1].extent % n) if terms <= 9 else 2
        tile.sizes = {
            last: tile.lanes,
            outer[-1]: s.knob(f"{stage.name}.pixels", [1, 2, 4, 7], pixels),
        }
        tile.options["write_out"] = _LONGEST_WRITTEN_OUT
        return tile
    across = _transposed_axis(stage)
    is_light = len(nodes([stage.body])) <= 12 and not across
    default = 4 if reductions or is_light else 1
    tile.sizes[last] = tile.lanes * s.knob(f"{stage.name}.vectors", [1, 2, 4, 8], default)
    if across:
        tile.sizes[across] = tile.lanes
    return tile


def _transposed_axis(stage: Computed) -> Axis | None:
    """The axis along which a load is contiguous, if that is not the last."""
    for load in stage.loads:
        if load.address.stride(stage.axes[-1]) not in (None, 0, 1):
            return next((axis for axis in stage.axes if load.address.stride(axis) == 1), None)
    return None
