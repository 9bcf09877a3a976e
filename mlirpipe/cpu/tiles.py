"""Picks the register tile of a stage from its accesses and the machine's registers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mlirpipe.cpu.machine import Machine
from mlirpipe.index_ir import structure
from mlirpipe.index_ir.axes import merge_reduction_axes, rough_stride
from mlirpipe.index_ir.dtypes import BYTES, FLOATS
from mlirpipe.index_ir.expr import Load, find, nodes, outer_reductions
from mlirpipe.index_ir.index import Axis, Clamp
from mlirpipe.index_ir.tensor import Computed, Tensor
from mlirpipe.schedule.schedule import Handle, Option, Schedule

BUSY_ACCUMULATORS = 8
"""Two FMA units with a latency of four cycles idle with fewer sums than this in flight."""
_LIGHT_BODY = 12
"""Nodes. A heavier element keeps the processor busy without being unrolled."""
_FETCH_AHEAD = 8 << 10

Extents = Mapping[Axis, int]
"""For the axes that an outer loop has tiled, the size of those tiles."""


@dataclass
class RegisterTile:
    stage: Computed
    lanes: int
    sizes: dict[Axis, int] = field(default_factory=dict)
    """Along axes that are not named, the tile has one element."""
    options: dict[str, Option] = field(default_factory=dict)
    """For `mlirpipe.vectorize`."""

    def along(self, axes: Sequence[Axis]) -> list[int]:
        return [min(self.sizes.get(axis, 1), axis.extent) for axis in axes]

    def offer_to_fetch_ahead(self, s: Schedule, operand: Tensor, machine: Machine) -> None:
        """`operand` is the largest that the reduction reads."""
        if operand.nbytes > machine.l2_bytes:
            name, options = f"{self.stage.name}.prefetch_ahead", [_FETCH_AHEAD, 0, 4 * _FETCH_AHEAD]
            self.options["prefetch_ahead"] = s.knob(name, options)

    def share_among_threads(self, s: Schedule) -> None:
        """Schedule the whole stage."""
        op = s.stage(self.stage.name)
        if self.stage.axes:
            op, _ = s.tile_parallel(op, self.along(self.stage.axes))
        s.vectorize(op, self.lanes, **self.options)

    def loop_on_one_thread(self, s: Schedule, inside: Handle | None) -> None:
        """Schedule the piece of the stage that lies inside a loop."""
        op = s.tile(s.stage(self.stage.name, inside), self.along(self.stage.axes))
        s.vectorize(op, self.lanes, **self.options)


def lanes_for(stage: Computed, machine: Machine) -> int:
    widths = [BYTES[node.dtype] for node in nodes([stage.body]) if node.dtype in FLOATS]
    return machine.vector_bytes // max(4, BYTES[stage.dtype], *widths)


def is_too_narrow(stage: Computed, machine: Machine) -> bool:
    """Whether its last axis would leave most lanes idle, and its reductions would not."""
    is_narrow = not stage.axes or stage.shape[-1] * 2 < lanes_for(stage, machine)
    return is_narrow and _reduces_contiguously(stage)


def _reduces_contiguously(stage: Computed) -> bool:
    reductions = list(map(merge_reduction_axes, outer_reductions([stage.body])))
    for reduction in reductions:
        last = reduction.over[-1]
        strides = [rough_stride(load.address, last) for load in find(reduction, Load)]
        if not reduction.combining or last.extent < 4 or max(strides, default=0) > 1:
            return False
    return bool(reductions)


def runs_along_reduction(stage: Computed, machine: Machine) -> bool:
    """Whether vectors had better run along the reduction than along the last axis."""
    if is_too_narrow(stage, machine):
        return True
    if not _reduces_contiguously(stage):
        return False
    loads = [load for r in outer_reductions([stage.body]) for load in find(r, Load)]
    return any(rough_stride(load.address, stage.axes[-1]) > 1 for load in loads)


def plain_tile(s: Schedule, stage: Computed, machine: Machine, extents: Extents) -> RegisterTile:
    """The tile of anything but a matmul."""
    tile = RegisterTile(stage, lanes_for(stage, machine))
    if runs_along_reduction(stage, machine):
        _along_reduction(s, tile, extents)
    elif len(stage.axes) > 1 and structure.kind_of([stage]) in ("convolution", "pooling"):
        _window(s, tile, machine)
    elif stage.axes:
        _along_last_axis(s, tile, extents)
    return tile


def _along_reduction(s: Schedule, tile: RegisterTile, extents: Extents) -> None:
    stage, results = tile.stage, 1
    if stage.axes:
        results = tile.sizes[stage.axes[-1]] = min(4, extents.get(stage.axes[-1], stage.shape[-1]))
    sums = results * len(outer_reductions([stage.body]))
    copies = s.knob(f"{stage.name}.unroll", [1, 2, 4], max(1, min(4, BUSY_ACCUMULATORS // sums)))
    tile.options = {"along_reduction": True, "unroll": copies}


def _window(s: Schedule, tile: RegisterTile, machine: Machine) -> None:
    """A line of pixels, which share the loads of each line of the window."""
    stage = tile.stage
    *_, pixel, last = stage.axes
    width = outer_reductions([stage.body])[0].over[-1].extent
    # Each pixel holds a sum and an input.
    options = range(1, min(pixel.extent, machine.registers // 2 - 1, 8) + 1)
    default = min(reversed(options), key=lambda n: -(-pixel.extent // n) * (n + width - 1))
    pixels = s.knob(f"{stage.name}.pixels", options[-6:], default)
    vectors = s.knob(f"{stage.name}.vectors", [1, 2], 1 if pixels > 3 else 2)
    tile.sizes = {pixel: pixels, last: tile.lanes * vectors}
    tile.options = {"unroll": min(width, 8), "peel": len(stage.axes) - 2}
    image = max(find(outer_reductions([stage.body])[0], Load), key=lambda x: x.tensor.nbytes)
    tile.offer_to_fetch_ahead(s, image.tensor, machine)


def _along_last_axis(s: Schedule, tile: RegisterTile, extents: Extents) -> None:
    stage, last = tile.stage, tile.stage.axes[-1]
    across = _transposed_axis(stage)
    is_light = len(nodes([stage.body])) <= _LIGHT_BODY and not across
    default = 4 if is_light or outer_reductions([stage.body]) else 1
    clamps = [a for load in stage.loads for a in load.address.atoms() if isinstance(a, Clamp)]
    if any(last in clamp.operand.terms for clamp in clamps):
        # Where pieces meet is then known at compile time.
        default = 8 if last.extent <= 8 * tile.lanes else default
        tile.options["peel"] = len(stage.axes) - 1
    vectors = s.knob(f"{stage.name}.vectors", [1, 2, 4, 8], default)
    tile.sizes[last] = min(tile.lanes * vectors, extents.get(last, last.extent))
    if across:
        tile.sizes[across] = tile.lanes


def _transposed_axis(stage: Computed) -> Axis | None:
    """The axis along which a load is contiguous, if that is not the last."""
    for load in stage.loads:
        if load.address.stride(stage.axes[-1]) not in (None, 0, 1):
            return next((axis for axis in stage.axes if load.address.stride(axis) == 1), None)
    return None
