"""The default CPU schedules. Each is picked by the structure of a kernel."""

from collections.abc import Mapping

from mlirpipe.cpu import tiles
from mlirpipe.cpu.machine import NATIVE, Machine, machine_named
from mlirpipe.cpu.tiles import RegisterTile
from mlirpipe.passes import operands, winograd
from mlirpipe.passes.graph import structure
from mlirpipe.passes.graph.dtypes import BYTES
from mlirpipe.passes.graph.expr import Load, outer_reductions
from mlirpipe.passes.graph.index import Axis
from mlirpipe.passes.graph.tensor import Computed
from mlirpipe.passes.schedule import Handle, Schedule, register_schedule

_BYTES_PER_FMA = 0.2
"""What one core can stream from memory in the time of one multiply-add, roughly."""


@register_schedule("mlirpipe-cpu-schedule")
def cpu_schedule(s: Schedule, cpu: str = NATIVE) -> None:
    """Tile and vectorise each kernel that has no schedule yet, for the CPU's registers and caches.

    `cpu` is `native`, or a level from `x86-64-v2` to `x86-64-v4`.
    """
    machine, stages = machine_named(cpu), s.stages
    s.only_if(stages)
    if len(stages) > 1 and s.kind not in ("convolution", "pooling"):
        _by_rows(s, machine)
    elif (conv := winograd.match(stages[-1])) and (size := _winograd_size(s, conv)):
        _winograd(s, machine, size)
    else:
        _with_padding(s, machine)
    s.clean_up()


def _with_padding(s: Schedule, machine: Machine) -> None:
    *padding, result = s.stages
    contraction = structure.contraction_of(result)
    is_dense = bool(contraction and contraction.columns)
    # A pad that is the same in every lane costs one select, so a depthwise kernel does without.
    stored = [pad for pad in padding if is_dense or _is_padded_along_lanes(pad)]
    plan = _StagePlan(s, result, machine)
    for pad in stored:
        _alone(s, pad, tiles.plain_tile(s, pad, machine, {}))
    plan.run()


def _is_padded_along_lanes(pad: Computed) -> bool:
    return any(load.address.stride(pad.axes[-1]) != 1 for load in pad.loads)


def _alone(s: Schedule, stage: Computed, tile: RegisterTile) -> None:
    """Threads share the register tiles of a whole stage."""
    op = s.stage(stage.name)
    if stage.axes:
        op, _ = s.tile_parallel(op, tile.along(stage.axes))
    s.vectorize(op, tile.lanes, **tile.options)


def _inside(
    s: Schedule, stage: Computed, tile: RegisterTile, op: Handle, order: list[Axis]
) -> None:
    """One thread loops over the register tiles of its piece of a stage."""
    positions = [stage.axes.index(axis) for axis in order]
    s.vectorize(s.tile(op, tile.along(stage.axes), positions), tile.lanes, **tile.options)


class _StagePlan:
    """Schedules one stage over the whole machine.

    Packing rewrites the kernel, which must be done before any stage is tiled; `run` does the rest.
    """

    def __init__(self, s: Schedule, stage: Computed, machine: Machine) -> None:
        self.s, self.stage, self.machine = s, stage, machine
        self.weights = [load for _, load in operands.reused_operands(stage)]
        self.rows = _row_axes(stage, self.weights)
        self.packed: list[Computed] = []
        packs = tiles.wants_packing(stage, machine)
        self.is_matmul = _is_matmul(stage) and (
            packs or not tiles.runs_along_reduction(stage, machine)
        )
        self.vectors = tiles.panel_vectors(s, stage, machine) if self.is_matmul else 1
        self.weight_bytes = sum(_footprint(load) for load in self.weights)
        is_constant = all(load.tensor.is_constant for load in self.weights)
        # Each thread packs large weights that can change a panel at a time, as it needs them.
        self.packs_by_panel = (
            packs
            and self.is_matmul
            and not is_constant
            and self.weight_bytes > machine.l2_bytes // 2
        )
        if packs:
            width = 0 if self.packs_by_panel else self.vectors * tiles.lanes_for(stage, machine)
            self.packed = _pack(s, stage, width)
        if packs and is_constant:
            s.rewrite("hoist_constants", operands.hoist_stages)
        self.prefetches = packs and is_constant
        self.packed = [copy for copy in self.packed if copy in s.stages]

    def run(self) -> None:
        s, stage, machine = self.s, self.stage, self.machine
        for copy in () if self.packs_by_panel else self.packed:
            _alone(s, copy, tiles.plain_tile(s, copy, machine, {}))
        if not self.is_matmul:
            return _alone(s, stage, tiles.plain_tile(s, stage, machine, {}))
        tile = tiles.contraction_tile(s, stage, machine, self.rows, self.vectors, {})
        if self.prefetches and self.rows:
            is_large = self.weight_bytes > machine.l2_bytes // 2
            tile.options["prefetch"] = s.knob(f"{stage.name}.prefetch", [0, 1], is_large)
        others = [axis for axis in stage.axes if axis not in self.rows]
        block = self._row_block(tile)
        if block is None:
            order, sizes = others + self.rows, tile.sizes
        else:
            order, sizes = self._blocked_order(others), {**tile.sizes, **block}
        op = s.interchange(s.stage(stage.name), [stage.axes.index(axis) for axis in order])
        op, loop = s.tile_parallel(op, RegisterTile(tile.lanes, sizes).along(tuple(order)))
        if self.packs_by_panel:
            self._pack_panel(loop, tile)
        inner = [
            size if axis in (block or ()) else 0
            for axis, size in zip(order, tile.along(tuple(order)), strict=True)
        ]
        s.vectorize(s.tile(op, inner), tile.lanes, **tile.options)

    def _blocked_order(self, others: list[Axis]) -> list[Axis]:
        columns = [axis for axis in others if axis not in self._inputs().axes]
        return [axis for axis in others if axis not in columns] + self.rows + columns

    def _inputs(self) -> Load:
        pair = structure.factors(outer_reductions([self.stage.body])[0])
        assert pair is not None
        return (
            pair[0]
            if set(self.rows) <= pair[0].axes and self.stage.axes[-1] not in pair[0].axes
            else pair[1]
        )

    def _row_block(self, tile: RegisterTile) -> dict[Axis, int] | None:
        """The rows that stay in cache while all the panels pass. None: all of them."""
        if not self.rows:
            return None
        machine, count = self.machine, structure.extent(self.rows)
        depth = structure.extent(outer_reductions([self.stage.body])[0].over)
        row_bytes = depth * BYTES[self._inputs().dtype]
        panel_bytes = self.weight_bytes // structure.extent(
            [a for a in self.stage.axes if a in self._inputs().axes and a not in self.rows]
        )
        if panel_bytes <= machine.l2_bytes // 2 and not self.packs_by_panel:
            default = 1
        else:
            default = 0 if count <= 256 else max(96, machine.l2_bytes // 2 // row_bytes)
        rows = self.s.knob(
            f"{self.stage.name}.row_block",
            [n for n in (0, 1, 24, 48, 96, 192, 384) if n < count],
            default,
        )
        if self.packs_by_panel:
            rows = max(rows, 256) if rows else count
        if not rows:
            return None
        block: dict[Axis, int] = {}
        for axis in reversed(self.rows):
            step = tile.sizes.get(axis, 1)
            pieces = -(-axis.extent // max(rows, step))
            block[axis] = -(-axis.extent // (pieces * step)) * step
            rows = max(1, rows // axis.extent)
        return block

    def _pack_panel(self, loop: Handle, tile: RegisterTile) -> None:
        s = self.s
        loop = s.fuse(s.parts(self.stage.name), loop)
        for copy in self.packed:
            loop = s.fuse(s.stage(copy.name), loop)
            copying = tiles.plain_tile(s, copy, self.machine, {})
            copying.sizes[copy.axes[-1]] = tile.sizes[self.stage.axes[-1]]
            _inside(s, copy, copying, s.stage(copy.name, loop), list(copy.axes))


def _is_matmul(stage: Computed) -> bool:
    """Whether one factor of its sums is the same in every lane, so that it is broadcast."""
    pairs = [structure.factors(reduction) for reduction in outer_reductions([stage.body])]
    if not pairs or not stage.axes:
        return False
    return all(pair and sum(stage.axes[-1] in load.axes for load in pair) == 1 for pair in pairs)


def _row_axes(stage: Computed, weights: list[Load]) -> list[Axis]:
    return [axis for axis in stage.axes if weights and all(axis not in w.axes for w in weights)]


def _footprint(load: Load) -> int:
    return structure.extent(list(load.axes)) * BYTES[load.dtype]


def _pack(s: Schedule, stage: Computed, width: int) -> list[Computed]:
    before = s.stages
    s.rewrite("pack", operands.pack_operands, stage=stage.name, width=width)
    return [copy for copy in s.stages if copy not in before]


def _winograd_size(s: Schedule, conv: winograd.Convolution) -> int:
    channels, features = conv.channel.extent, conv.feature.extent

    def cost(size: int) -> float:
        """In multiply-adds. Larger tiles save more of them, but have more weights to stream."""
        points = (size + 2) ** 2 if size else 9
        rows = structure.extent(list(map(Axis, conv.tiles(size or 1))))
        products = max(rows, 4 / _BYTES_PER_FMA) * points * channels * features
        return products + (24 * rows * points * (channels + features) if size else 0)

    return s.knob("winograd", [0, 2, 3, 4], min((0, 2, 4), key=cost))


def _winograd(s: Schedule, machine: Machine, size: int) -> None:
    s.rewrite("winograd", winograd.use_winograd, size=size)
    inputs, product, result = (
        operands.stage_named(s.graph, name) for name in (winograd.INPUT, winograd.PRODUCT, "result")
    )
    plan = _StagePlan(s, product, machine)
    span, lanes = size + 2, tiles.lanes_for(result, machine)
    unrolled: dict[str, tiles.Option] = {"write_out": span}
    _alone(
        s,
        inputs,
        RegisterTile(
            lanes, dict(zip(inputs.axes[-3:], (span, span, lanes), strict=True)), unrolled
        ),
    )
    plan.run()
    _alone(
        s,
        result,
        RegisterTile(
            lanes, dict(zip(result.axes[-3:], (size, size, lanes), strict=True)), unrolled
        ),
    )


def _by_rows(s: Schedule, machine: Machine) -> None:
    """All stages are computed for a few rows at a time, so only the result leaves the cache."""
    stages = s.stages
    result, shared = stages[-1], structure.shared_rows(stages)
    block = _rows_at_a_time(s, machine, [row[result] for row in shared])
    extents = {axis: block[row[result]] for row in shared for axis in row.values()}
    plans: dict[Computed, RegisterTile] = {}
    for stage in stages:
        weights = [load for _, load in operands.reused_operands(stage)]
        packs = s.kind == "attention" and tiles.wants_packing(stage, machine)
        for copy in _pack(s, stage, 0) if packs else ():
            plans[copy] = tiles.plain_tile(s, copy, machine, extents)
        if _is_matmul(stage) and (packs or not tiles.runs_along_reduction(stage, machine)):
            vectors = tiles.panel_vectors(s, stage, machine)
            plans[stage] = tiles.contraction_tile(
                s, stage, machine, _row_axes(stage, weights), vectors, extents
            )
        else:
            plans[stage] = tiles.plain_tile(s, stage, machine, extents)
    inside = None
    if shared:
        _, inside = s.tile_parallel(
            s.stage(result.name), [block.get(axis, 0) for axis in result.axes]
        )
        for stage in reversed(s.stages):
            inside = inside if stage is result else s.fuse(s.stage(stage.name), inside)
            inside = (
                s.fuse(s.parts(stage.name), inside) if outer_reductions([stage.body]) else inside
            )
        s.eliminate_duplicates()
    for stage in s.stages:
        _inside(s, stage, plans[stage], s.stage(stage.name, inside), list(stage.axes))


def _rows_at_a_time(s: Schedule, machine: Machine, rows: list[Axis]) -> Mapping[Axis, int]:
    block, result = dict.fromkeys(rows, 1), s.stages[-1]
    if not rows:
        return block
    inner = rows[-1]
    if inner is result.axes[-1]:
        block[inner] = tiles.lanes_for(result, machine) * s.knob("vectors_at_a_time", [1, 2, 4], 2)
    elif s.kind == "attention":
        contraction = structure.contraction_of(result)
        if contraction and inner in contraction.rows and inner.extent >= 8:
            pieces = -(-inner.extent // s.knob("rows_at_a_time", [24, 48, 72, 144, 288], 72))
            block[inner] = -(-inner.extent // (6 * pieces)) * 6
    else:
        longest = max(stage.nbytes for stage in s.stages) // structure.extent(rows)
        fits = 16 * longest <= machine.l1_bytes * 2 and structure.extent(rows) >= 64
        block[inner] = s.knob("rows_at_a_time", [1, 2, 4, 8], 4 if fits else 1)
    return {axis: min(size, axis.extent) for axis, size in block.items()}
