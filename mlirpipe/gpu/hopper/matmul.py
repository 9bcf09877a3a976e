"""The transform op `mlirpipe.multiply_by_warpgroups`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from torch_mlir import ir

from mlirpipe.gpu import tilings
from mlirpipe.gpu.hopper import instructions, roles
from mlirpipe.gpu.hopper.products import (
    WarpgroupProduct,
    allocate_staging,
    staging_bytes,
    store_by_warps,
)
from mlirpipe.gpu.hopper.roles import Ring, Turn
from mlirpipe.gpu.hopper.tiles import ELEMENT_BYTES, SPAN, BulkTile, Strided
from mlirpipe.gpu.launches import allocate, flattened, launch
from mlirpipe.gpu.mapping.contraction import MatrixWork
from mlirpipe.gpu.mapping.thread import Thread, Values, axis_values
from mlirpipe.gpu.steps.multiplying import pairs_multiplied, require_plain_loop
from mlirpipe.gpu.steps.nest import Nest, erase_with_producers
from mlirpipe.gpu.steps.staging import LEFT, factors_of, operand_of, padded_side
from mlirpipe.gpu.steps.storing import TiledResults, hand_over
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.functions import blaming
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.mlir import builder
from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.runtime.gpu.specs import GpuSpec
from mlirpipe.schedule.transform_ops import transform_op
from mlirpipe.sizes import Size

HEIGHTS, WIDTHS, DEPTHS, STAGES = (64, 128), (64, 128, 256), (64, 128), (2, 3, 4, 5, 6)
_DEFAULT_STAGES = 4
_SPARE_BYTES = 1024
"""Shared memory beside the tiles: for the mbarriers, and for alignment."""


def suits(work: MatrixWork) -> bool:
    """`normalize` makes one axis of the batch, which must still have a single stride."""
    flat = axis_values(work.batch, Axis(extent(work.batch)).index)
    operands = (work.left, *work.rights)
    return all(Strided.of(replace(x, element=scalar.rewrite(x.element, flat))) for x in operands)


def shared_bytes(work: MatrixWork, rows: int, columns: int, depth: int, stages: int) -> int:
    count = len(work.rights)
    tilings.require(count * columns <= WIDTHS[-1], "accumulators that fit in registers")
    ring = stages * depth * (rows + count * columns) * ELEMENT_BYTES
    return ring + staging_bytes(rows, count) + _SPARE_BYTES


class WarpgroupChoice(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int


def clocks(work: MatrixWork, spec: GpuSpec, tile: tuple[int, int], shape: tilings.Shape) -> float:
    """A rough estimate, which has not been calibrated on hardware."""
    (rows, columns), count = tile, len(work.rights)
    computing = rows * columns * count / spec.tensor_fma_per_clock
    loading = (rows + count * columns) * ELEMENT_BYTES / tilings.LOADED_BYTES_PER_CLOCK
    waves = ceil_div(shape.tiles(rows, columns), spec.multiprocessors)
    return waves * (computing + loading) * round_up(shape.k, SPAN)


def default_choice(work: MatrixWork, spec: GpuSpec, shape: tilings.Shape) -> WarpgroupChoice:
    tiles = [(r, c) for r in HEIGHTS for c in WIDTHS if c * len(work.rights) <= WIDTHS[-1]]
    rows, columns = min(tiles, key=lambda tile: clocks(work, spec, tile, shape))
    fitting = (
        n
        for n in range(_DEFAULT_STAGES, 1, -1)
        if shared_bytes(work, rows, columns, SPAN, n) <= spec.block_shared_bytes
    )
    return WarpgroupChoice(rows, columns, SPAN, next(fitting))


@transform_op("multiply_by_warpgroups")
def multiply_by_warpgroups(op: ir.Operation, stages: int = _DEFAULT_STAGES) -> None:
    """On `sm_90a`, make a matmul that is tiled for blocks and along K into one persistent launch.

    TMA fills a ring of `stages` slots, and a warpgroup for every 64 rows multiplies them with
    `wgmma` and does the epilogue. The operands must be strided views of f16 or bf16, with lines
    that are aligned to 16 bytes.
    """
    tilings.require(stages >= 2, "two stages at least")
    with blaming(op):
        nest, factors = Nest(op), factors_of(op)
        pairs = pairs_multiplied(nest, op, factors)
        require_plain_loop(nest, op)
        inputs = []
        for value, factor in zip(op.operands, factors, strict=False):
            operand, piece = operand_of(nest, value, factor)
            if not (source := Strided.of(operand)):
                raise UnreadableError("TMA needs aligned, strided views of f16 or bf16")
            shape = padded_side(piece, factor.outer, SPAN), padded_side(piece, factor.k, SPAN)
            if (
                shape[0] not in (HEIGHTS if factor.side == LEFT else WIDTHS)
                or shape[1] not in DEPTHS
            ):
                raise UnreadableError(f"its tile must be {HEIGHTS} by {WIDTHS} by {DEPTHS}")
            inputs.append(
                _Input(source, shape, (piece.offsets[factor.outer], piece.offsets[factor.k]))
            )
        tiled = TiledResults(nest.blocks, nest)
        if [insertion.operands[0] for insertion in tiled.insertions] != list(op.parent.results):
            raise UnreadableError("the loop over blocks must hold only its loop along K")
    with ir.InsertionPoint.after(nest.blocks):
        buffers = [allocate(output.task.output) for output in tiled.outputs]
        for output, buffer in zip(tiled.outputs, buffers, strict=True):
            nest.buffers[output.task.output] = flattened(buffer, output.task.output)
        mapping = _Matmul(tiled, inputs, pairs, stages)
        launched = launch(mapping, nest.buffers, is_persistent=True)
    hand_over(tiled, buffers, launched)
    erase_with_producers(nest.blocks)


@dataclass(frozen=True)
class _Input:
    source: Strided
    shape: tuple[int, int]
    corner: tuple[Index, Index]
    """Where the tile starts in its matrix, in terms of the loops' trip counters."""


@dataclass(frozen=True)
class _Matmul:
    tiled: TiledResults
    inputs: list[_Input]
    pairs: list[tuple[int, int]]
    stages: int

    @property
    def _shape(self) -> tuple[int, int]:
        left, right = self.pairs[0]
        return self.inputs[left].shape[0], self.inputs[right].shape[0]

    @property
    def _loops(self) -> list[Axis]:
        """The trip counters of the loops over blocks, and then that of the loop along K."""
        return list(self.tiled.nest.variables)

    @property
    def blocks(self) -> Size:
        return extent(self._loops[:-1])

    @property
    def threads(self) -> int:
        return roles.threads_for(self._shape[0])

    def _trips(self, thread: Thread, number: Index) -> dict[Axis, Index]:
        """The trip counters of the loops over blocks, at the tile of that number."""
        rows, columns = (next(iter(offset.axes), Axis(1)) for offset in self.tiled.offsets[-2:])
        batch = [a for a in self._loops[:-1] if a not in (rows, columns)]
        matrix = extent([rows, columns])
        within = number % matrix if batch else number
        place = roles.swizzled(thread, within, rows.extent, columns.extent)
        return axis_values(batch, number // matrix) | {rows: place[0], columns: place[1]}

    def emit(self, thread: Thread) -> None:
        tiles = [BulkTile(thread, each.source, each.shape, self.stages) for each in self.inputs]
        staging = allocate_staging(thread, self._shape[0], len(self.pairs))
        ring, k = Ring(thread, self.stages), self._loops[-1]

        def produce(number: Index, turn: Values) -> Values:
            trips = self._trips(thread, number)

            def fetch(step: Index, turn: Values) -> Values:
                at = trips | {k: step}
                corners = (
                    (a.substitute(at), b.substitute(at)) for a, b in (i.corner for i in self.inputs)
                )
                return ring.fill(Turn(*turn), list(zip(tiles, corners, strict=True)), at)

            return thread.loop(k.extent, turn, fetch)

        def consume(number: Index, turn: Values) -> Values:
            product = WarpgroupProduct(thread, self.inputs[0].source.load.dtype, self._shape[1])
            sums, turn = self._multiply(product, tiles, ring, turn)
            trips = self._trips(thread, number)
            *batch, row, column = (offset.substitute(trips) for offset in self.tiled.offsets)
            for output in self.tiled.outputs:
                *groups, rows, columns = output.groups
                point = {
                    a: i
                    for g, at in zip(groups, batch, strict=True)
                    for a, i in axis_values(g, at).items()
                }
                store_by_warps(
                    product,
                    list(zip(staging, sums, strict=True)),
                    (rows, columns),
                    (row, column),
                    point,
                    lambda loads, _, output=output: [self.tiled.task_of(output, loads)],  # type: ignore[misc]
                )
            return turn

        roles.take_roles(thread, [ring], self.blocks, produce, consume)

    def _multiply(
        self, product: WarpgroupProduct, tiles: list[BulkTile], ring: Ring, turn: Values
    ) -> tuple[list[Values], Values]:
        """The loop along K. Each step overlaps the next, so its slot is freed one step late."""
        thread, count = product.thread, self._shape[1] // 2

        def each(sums: Values) -> list[Values]:
            return [sums[at : at + count] for at in range(0, len(sums), count)]

        def step(number: Index, state: Values) -> Values:
            previous, turn, slot = state[0], Turn(*state[1:3]), ring.take(Turn(*state[1:3]))
            pairs = [((tiles[left], slot), (tiles[right], slot)) for left, right in self.pairs]
            sums = product.start(pairs, state[3:])
            instructions.finish([], groups_left=1)
            is_first = thread.value(scalar.inside(number, 1))
            ring.release(previous, builder.create("arith.extui", previous.type, [is_first]))
            return [turn.slot, *ring.after(turn), *sums]

        zeros = [thread.value(scalar.zero("f32"))] * (count * len(self.pairs))
        last, *state = thread.loop(self._loops[-1].extent, [turn[0], *turn, *zeros], step)
        sums = instructions.finish(state[2:])
        ring.release(last)
        return each(sums), state[:2]
