"""Picks the register tile of a tensor from its accesses and the machine's registers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mlirpipe.cpu.machines.machine import Machine
from mlirpipe.cpu.ops.vectorize.segments import edges_of
from mlirpipe.index_ir import structure
from mlirpipe.index_ir.axes import merge_reduction_axes, rough_stride
from mlirpipe.index_ir.contraction import contraction_of
from mlirpipe.index_ir.dtypes import BYTES, FLOATS
from mlirpipe.index_ir.expr import Load, find, nodes, outer_reductions
from mlirpipe.index_ir.index import Axis, Clamp
from mlirpipe.index_ir.tensor import Computed, Tensor
from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.schedule.schedule import Handle, Option, Schedule
from mlirpipe.sizes import TYPICAL_SIDE, Size, is_static, typical

BUSY_ACCUMULATORS = 8
"""Two FMA units with a latency of four cycles idle with fewer accumulators than this in flight."""
_LIGHT_BODY = 12
"""An element of more nodes than this keeps the processor busy without being unrolled."""
_FETCH_AHEAD = 8 << 10
"""Bytes to prefetch ahead: enough to hide memory's latency, and few enough to stay in cache."""
_MOST_PIXELS = 8
_MANY_EDGES = 3
"""In a concatenation with fewer edges, loading every part costs less than a branch to one."""
_EVEN_EXTENT = 5040 * 16
"""Stands in for a run-time extent when a tile is chosen. The usual tile sizes all divide it."""
_SHORTEST_VECTOR = 4
"""A shorter reduction is not worth the shuffles that combine its lanes."""

Extents = Mapping[Axis, int]
"""For the axes that an outer loop has tiled, the size of those tiles."""


def at_most(wanted: int, extent: Size) -> int:
    """The size of a tile, which need not exceed an extent that is known."""
    return min(wanted, extent) if is_static(extent) else wanted


def planned(extent: Size) -> int:
    """The extent that a tile is chosen for. A run-time one is long, and leaves no ragged edge."""
    return extent if is_static(extent) else _EVEN_EXTENT


@dataclass
class RegisterTile:
    tensor: Computed
    lanes: int
    sizes: dict[Axis, int] = field(default_factory=dict)
    """Along axes that are not named, the tile has one element."""
    options: dict[str, Option] = field(default_factory=dict)
    op: str = "vectorize"
    """The transform op that computes the tile, with `options`."""

    def along(self, axes: Sequence[Axis]) -> list[int]:
        return [at_most(self.sizes.get(axis, 1), axis.extent) for axis in axes]

    def by_axis(self, axes: Sequence[Axis]) -> dict[Axis, int]:
        return dict(zip(axes, self.along(axes), strict=True))

    def compute(self, s: Schedule, tile: Handle) -> None:
        s.apply(self.op, tile, lanes=self.lanes, **self.options)

    def block_of(self, axes: Sequence[Axis], points: int) -> dict[Axis, int]:
        """Sizes along `axes`, in whole tiles, for even blocks of about `points` elements."""
        block: dict[Axis, int] = {}
        for axis in reversed(axes) if points else ():
            step, usual = self.sizes.get(axis, 1), max(1, typical(axis.extent, TYPICAL_SIDE))
            if is_static(axis.extent):
                pieces = ceil_div(axis.extent, max(points, step))
                block[axis] = min(axis.extent, ceil_div(axis.extent, pieces * step) * step)
            else:
                # A block's private buffers are this large in every call, so the size is capped.
                block[axis] = round_up(min(points, 2 * usual) if axes[1:] else points, step)
            points = max(1, points // usual)
        return block

    def offer_to_fetch_ahead(self, s: Schedule, operand: Tensor, machine: Machine) -> None:
        """Adds a knob to prefetch `operand`, the reduction's largest, if it overflows L2."""
        if typical(operand.nbytes) > machine.l2_bytes:
            name = f"{self.tensor.name}.prefetch_ahead"
            options = [_FETCH_AHEAD, 0, 4 * _FETCH_AHEAD]
            self.options["prefetch_ahead"] = s.knob(name, options)

    def share_among_threads(self, s: Schedule) -> None:
        """Schedule the whole tensor."""
        op = s.stage(self.tensor.name)
        if self.tensor.axes:
            op, _ = s.tile_parallel(op, self.along(self.tensor.axes))
        self.compute(s, op)

    def loop_on_one_thread(self, s: Schedule, inside: Handle | None) -> None:
        """Schedule the piece of the tensor that lies inside a loop."""
        self.compute(s, s.tile(s.stage(self.tensor.name, inside), self.along(self.tensor.axes)))


def lanes_for(tensor: Computed, machine: Machine) -> int:
    widths = [BYTES[node.dtype] for node in nodes([tensor.body]) if node.dtype in FLOATS]
    return machine.vector_bytes // max(4, BYTES[tensor.dtype], *widths)


def is_too_narrow(tensor: Computed, machine: Machine) -> bool:
    """Whether the tensor's last axis would leave most lanes idle, and its reductions would not."""
    is_narrow = not tensor.axes or planned(tensor.shape[-1]) * 2 < lanes_for(tensor, machine)
    return is_narrow and _reduces_contiguously(tensor)


def _reduces_contiguously(tensor: Computed) -> bool:
    reductions = list(map(merge_reduction_axes, outer_reductions([tensor.body])))
    for reduction in reductions:
        last = reduction.over[-1]
        strides = [rough_stride(load.address, last) for load in find(reduction, Load)]
        if (
            not reduction.combining
            or planned(last.extent) < _SHORTEST_VECTOR
            or max(strides, default=0) > 1
        ):
            return False
    return bool(reductions)


def runs_along_reduction(tensor: Computed, machine: Machine) -> bool:
    """Whether vectors had better run along the reduction than along the last axis."""
    if is_too_narrow(tensor, machine):
        return True
    if not _reduces_contiguously(tensor):
        return False
    loads = [load for r in outer_reductions([tensor.body]) for load in find(r, Load)]
    return any(rough_stride(load.address, tensor.axes[-1]) > 1 for load in loads)


def plain_tile(s: Schedule, tensor: Computed, machine: Machine, extents: Extents) -> RegisterTile:
    """The tile of anything but a matmul."""
    tile = RegisterTile(tensor, lanes_for(tensor, machine))
    if runs_along_reduction(tensor, machine):
        _along_reduction(s, tile, extents)
    elif len(tensor.axes) > 1 and structure.kind_of([tensor]) in ("convolution", "pooling"):
        _window(s, tile, machine)
    elif tensor.axes:
        _along_last_axis(s, tile, extents)
    return tile


def _along_reduction(s: Schedule, tile: RegisterTile, extents: Extents) -> None:
    tensor, results = tile.tensor, 1
    if tensor.axes:
        results = tile.sizes[tensor.axes[-1]] = at_most(
            4, extents.get(tensor.axes[-1], tensor.shape[-1])
        )
    accumulators = results * len(outer_reductions([tensor.body]))
    contraction = contraction_of(tensor)
    if not extents and contraction and contraction.rows and contraction.rows[-1] not in tile.sizes:
        # A few rows share each pass over weights that are not worth packing.
        row, most = contraction.rows[-1], max(1, tile.lanes // accumulators)
        tile.sizes[row] = at_most(min(4, most), row.extent)
        accumulators *= tile.sizes[row]
    copies = s.knob(
        f"{tensor.name}.unroll", [1, 2, 4], max(1, min(4, BUSY_ACCUMULATORS // accumulators))
    )
    tile.options = {"along_reduction": True, "unroll": copies}


def _window(s: Schedule, tile: RegisterTile, machine: Machine) -> None:
    """Tiles a depthwise convolution or a pooling by a line of pixels, which share loads."""
    tensor = tile.tensor
    *_, pixel, last = tensor.axes
    width = typical(outer_reductions([tensor.body])[0].over[-1].extent)
    count = planned(pixel.extent)
    # Each pixel holds an accumulator and an input.
    options = range(1, min(count, machine.registers // 2 - 1, _MOST_PIXELS) + 1)
    default = min(reversed(options), key=lambda n: ceil_div(count, n) * (n + width - 1))
    pixels = s.knob(f"{tensor.name}.pixels", options[-6:], default)
    vectors = s.knob(f"{tensor.name}.vectors", [1, 2], 1 if pixels > 3 else 2)
    tile.sizes = {pixel: pixels, last: tile.lanes * vectors}
    tile.options = {"unroll": min(width, 8), "peel": len(tensor.axes) - 2}
    image = max(
        find(outer_reductions([tensor.body])[0], Load), key=lambda x: typical(x.tensor.nbytes)
    )
    tile.offer_to_fetch_ahead(s, image.tensor, machine)


def _along_last_axis(s: Schedule, tile: RegisterTile, extents: Extents) -> None:
    tensor, last = tile.tensor, tile.tensor.axes[-1]
    across = _transposed_axis(tensor)
    is_light = len(nodes([tensor.body])) <= _LIGHT_BODY or structure.only_moves_data(tensor)
    is_light = is_light and not across
    default = 4 if is_light or outer_reductions([tensor.body]) else 1
    edges = Counter(axis for edge in edges_of(tensor.body) for axis in edge.axes)
    clamps = [a for load in tensor.loads for a in load.address.atoms() if isinstance(a, Clamp)]
    cut = [axis for axis in tensor.axes if any(axis in clamp.operand.terms for clamp in clamps)]
    # The parts of a `stack` are one element thick, so they have edges but no clamped loads.
    cut += [axis for axis in tensor.axes[:-1] if edges[axis] >= _MANY_EDGES]
    if last in cut:
        # In one tile, the edges of a pad or a concatenation are at known lanes.
        default = 8 if planned(last.extent) <= 8 * tile.lanes else default
    if cut:
        axis = max(cut, key=lambda axis: (edges[axis], axis is last or axis is across))
        tile.options["peel"] = tensor.axes.index(axis)
    vectors = s.knob(f"{tensor.name}.vectors", [1, 2, 4, 8], default)
    tile.sizes[last] = at_most(tile.lanes * vectors, extents.get(last, last.extent))
    if across:
        tile.sizes[across] = tile.lanes


def _transposed_axis(tensor: Computed) -> Axis | None:
    """The axis along which a load is contiguous, if that is not the last."""
    for load in tensor.loads:
        if rough_stride(load.address, tensor.axes[-1]) > 1:
            return next((a for a in tensor.axes if rough_stride(load.address, a) == 1), None)
    return None
