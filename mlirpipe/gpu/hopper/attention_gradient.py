"""A gradient of attention on Hopper. Its weights are those of `mapping.attention_gradient`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from torch_mlir import ir

from mlirpipe.gpu import tilings
from mlirpipe.gpu.hopper import instructions, roles
from mlirpipe.gpu.hopper.attention import LARGEST_HEAD, SIDES, SPARE_BYTES
from mlirpipe.gpu.hopper.products import (
    WarpgroupProduct,
    allocate_staging,
    staging_bytes,
    store_by_warps,
)
from mlirpipe.gpu.hopper.roles import Ring, Turn
from mlirpipe.gpu.hopper.tiles import ELEMENT_BYTES, SPAN, BulkTile, Strided
from mlirpipe.gpu.launches import Host, expected
from mlirpipe.gpu.mapping.attention_gradient import GradientWork, Weights
from mlirpipe.gpu.mapping.contraction import product_sums
from mlirpipe.gpu.mapping.products import zeros
from mlirpipe.gpu.mapping.thread import Thread, Values, axis_values
from mlirpipe.gpu.mapping.tiles import Operand
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.masks import Span
from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.runtime.gpu.specs import GpuSpec
from mlirpipe.schedule.transform_ops import transform_op
from mlirpipe.sizes import Size

_TERMS = SPAN
"""The terms of one step. Twice as many would not leave two tiles of scores in registers."""
_DEFAULT_STAGES = 3
_START = ix.constant(0)


def suits(work: GradientWork) -> bool:
    """The sum must need no blocks, for which the registers are lacking."""
    if not all(map(Strided.of, (*work.held, *work.streamed, work.value))):
        return False
    blocking = product_sums(work.rounding, work.value.dtype, tensor_cores=True)
    heads = extent(work.value.outer), *(extent(operand.k_axes) for operand in work.held)
    return max(heads) <= LARGEST_HEAD and not (blocking and blocking.cuts(extent(work.terms)))


def pays(work: GradientWork) -> bool:
    """Whether its tiles would be mostly filled."""
    sides = work.row.extent, extent(work.terms), extent(work.value.outer)
    return min(map(tilings.usual, sides)) >= SPAN


@transform_op("attention_gradient_by_warpgroups", consumes=False)
def attention_gradient_by_warpgroups(kernel: ir.Operation, rows: int, stages: int = 2) -> None:
    """On `sm_90a`, make a gradient of attention into one persistent launch with TMA and `wgmma`.

    A tile has 64 or 128 `rows`. A head has at most 128 elements of f16 or bf16.
    """
    host = Host(kernel)
    work = expected(GradientWork.of(host.graph), "a gradient of attention")
    host.earlier, host.last = [], work.task
    tilings.require(suits(work), "operands that TMA can read, and heads of at most 128")
    tilings.require(rows in SIDES and stages >= 2, f"rows of {SIDES}, and two stages")
    host.finish([WarpgroupGradient(work, rows, stages)], is_persistent=True)


def _padded(head: tuple[Axis, ...]) -> int:
    return round_up(extent(head), SPAN)


@dataclass(frozen=True)
class WarpgroupGradient:
    work: GradientWork
    rows: int
    stages: int

    @classmethod
    def default(cls, work: GradientWork, spec: GpuSpec) -> "WarpgroupGradient":
        large = cls(work, SIDES[1], _DEFAULT_STAGES)
        is_busy = tilings.usual(large.blocks) >= spec.multiprocessors
        chosen = large if is_busy else replace(large, rows=SIDES[0])
        fits = chosen.shared_bytes <= spec.block_shared_bytes
        return chosen if fits else replace(chosen, stages=2)

    @cached_property
    def _grid(self) -> list[Size]:
        return [extent(self.work.batch), ceil_div(self.work.row.extent, self.rows)]

    @property
    def blocks(self) -> Size:
        return self._grid[0] * self._grid[1]

    @property
    def threads(self) -> int:
        return roles.threads_for(self.rows)

    @property
    def shared_bytes(self) -> int:
        work = self.work
        depth = sum(_padded(operand.k_axes) for operand in work.held)
        streamed = depth + _padded(work.value.outer) * (work.streamed_values is None)
        elements = self.rows * depth + self.stages * _TERMS * streamed
        return elements * ELEMENT_BYTES + staging_bytes(self.rows, 1) + SPARE_BYTES

    def emit(self, thread: Thread) -> None:
        work, columns = self.work, _padded(self.work.value.outer)

        def tile(operand: Operand, shape: tuple[int, int], slots: int) -> BulkTile:
            return BulkTile(thread, expected(Strided.of(operand), "strided"), shape, slots)

        held = [tile(each, (self.rows, _padded(each.k_axes)), 1) for each in work.held]
        streamed = [tile(x, (_TERMS, _padded(x.k_axes)), self.stages) for x in work.streamed]
        if work.streamed_values is None:
            values = tile(work.value, (columns, _TERMS), self.stages)
        else:
            values = streamed[work.streamed_values].transposed()
        (staging,) = allocate_staging(thread, self.rows, 1)
        held_ring, ring = Ring(thread, 1), Ring(thread, self.stages)

        def over_terms(
            point: dict[Axis, Index],
            first_row: Index,
            state: Values,
            step: Callable[[Index, Values], Values],
        ) -> Values:
            """Both roles skip the same tiles of terms, and so keep their turns in step."""

            def if_seen(number: Index, state: Values) -> Values:
                terms = Span(number * _TERMS, _TERMS)
                is_seen = work.may_see(point, Span(first_row, self.rows), terms)
                return thread.update_when(is_seen, state, lambda: step(terms.first, state))

            return thread.loop(ceil_div(extent(work.terms), _TERMS), state, if_seen)

        def produce(number: Index, turns: Values) -> Values:
            point, first_row = self._place(number)

            def fetch(first: Index, turn: Values) -> Values:
                tiles = [(each, (first, _START)) for each in streamed]
                tiles += [(values, (_START, first))] * (work.streamed_values is None)
                return ring.fill(Turn(*turn), tiles, point)

            tiles = [(each, (first_row, _START)) for each in held]
            held_turn = held_ring.fill(Turn(*turns[:2]), tiles, point)
            return held_turn + over_terms(point, first_row, turns[2:], fetch)

        def consume(number: Index, turns: Values) -> Values:
            point, first_row = self._place(number)
            scoring, weighting = (
                WarpgroupProduct(thread, work.value.dtype, n) for n in (_TERMS, columns)
            )
            weights = Weights(work, thread, scoring, point, first_row)
            weights.load_by_row()
            held_slot = held_ring.take(held_turn := Turn(*turns[:2]))

            def step(first: Index, state: Values) -> Values:
                slot = ring.take(turn := Turn(*state[:2]))
                pairs = [((a, held_slot), (b, slot)) for a, b in zip(held, streamed, strict=True)]
                dots = instructions.finish(scoring.start(pairs))
                count = len(dots) // len(pairs)
                found = weights.of(first, [dots[n : n + count] for n in range(0, len(dots), count)])
                sums = instructions.finish(weighting.start_held(found, (values, slot), state[2:]))
                ring.release(turn.slot)
                return ring.after(turn) + sums

            state = over_terms(point, first_row, turns[2:] + zeros(thread, weighting, "f32"), step)
            held_ring.release(held_turn.slot)
            store_by_warps(
                weighting,
                [(staging, state[2:])],
                ((work.row,), work.value.outer),
                (first_row, _START),
                point,
                lambda loads, _row: [work.epilogue(loads[0])],
            )
            return held_ring.after(held_turn) + state[:2]

        roles.take_roles(thread, [held_ring, ring], self.blocks, produce, consume)

    def _place(self, number: Index) -> tuple[dict[Axis, Index], Index]:
        """A tile's head, and its first row."""
        batch, row_tile = ix.delinearize(number, self._grid)
        return axis_values(self.work.batch, batch), row_tile * self.rows
