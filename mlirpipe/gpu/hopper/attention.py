"""Attention on Hopper. The online softmax is that of `mapping.attention`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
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
from mlirpipe.gpu.launches import Host, expected
from mlirpipe.gpu.mapping.attention import AttentionWork, OnlineSoftmax
from mlirpipe.gpu.mapping.elements import Task
from mlirpipe.gpu.mapping.thread import Thread, Values, axis_values
from mlirpipe.gpu.work import split_around_attention
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.expr import Expr
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.masks import Span
from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.runtime.gpu.specs import GpuSpec
from mlirpipe.schedule.transform_ops import transform_op
from mlirpipe.sizes import Size

SIDES, STAGES = (64, 128), (2, 3, 4)
LARGEST_HEAD, _DEFAULT_STAGES = 128, 3
SPARE_BYTES = 2048
"""Shared memory beside the tiles: for the mbarriers, each row's maximum and sum, and alignment."""
_START = ix.constant(0)


def suits(work: AttentionWork) -> bool:
    is_short = all(size <= LARGEST_HEAD for size in work.heads)
    return is_short and all(map(Strided.of, (work.query, work.key, work.value)))


class WarpgroupChoice(NamedTuple):
    rows: int
    keys: int
    stages: int


def default_choice(spec: GpuSpec, shape: tilings.Shape) -> WarpgroupChoice:
    fills_gpu = shape.batch * ceil_div(shape.rows, SIDES[1]) >= spec.multiprocessors
    return WarpgroupChoice(SIDES[fills_gpu], SIDES[0], _DEFAULT_STAGES)


@transform_op("attend_by_warpgroups", consumes=False)
def attend_by_warpgroups(kernel: ir.Operation, rows: int, keys: int, stages: int = 2) -> None:
    """On `sm_90a`, make a kernel of attention into one persistent launch with TMA and `wgmma`.

    `rows` and `keys` are as for `mlirpipe.map_attention`, and are 64 or 128. A head has at most
    128 elements of f16 or bf16.
    """
    host = Host(kernel)
    host.earlier, work = expected(split_around_attention(host.graph), "attention")
    host.last = work.task
    tilings.require(suits(work), "operands that TMA can read, and heads of at most 128")
    tilings.require(
        rows in SIDES and keys in SIDES and stages >= 2, f"sides of {SIDES}, and two stages"
    )
    host.finish([WarpgroupAttention(work, rows, keys, stages)], is_persistent=True)


@dataclass(frozen=True)
class WarpgroupAttention:
    work: AttentionWork
    rows: int
    keys: int
    stages: int

    @cached_property
    def _grid(self) -> list[Size]:
        return [extent(self.work.batch), ceil_div(extent(self.work.query.outer), self.rows)]

    @property
    def blocks(self) -> Size:
        return self._grid[0] * self._grid[1]

    @property
    def threads(self) -> int:
        return roles.threads_for(self.rows)

    @property
    def _heads(self) -> list[int]:
        return [round_up(size, SPAN) for size in self.work.heads]

    @property
    def shared_bytes(self) -> int:
        elements = self.rows * self._heads[0] + self.stages * self.keys * sum(self._heads)
        return elements * ELEMENT_BYTES + staging_bytes(self.rows, 1) + SPARE_BYTES

    def emit(self, thread: Thread) -> None:
        work, (key_size, value_size) = self.work, self._heads
        shapes = (self.rows, key_size), (self.keys, key_size), (value_size, self.keys)
        operands = zip(
            (work.query, work.key, work.value), shapes, (1, self.stages, self.stages), strict=True
        )
        queries, keys, values = (
            BulkTile(thread, expected(Strided.of(operand), "strided"), shape, slots)
            for operand, shape, slots in operands
        )
        (staging,) = allocate_staging(thread, self.rows, 1)
        by_row = thread.allocate_shared([2, self.rows], "f32")
        query_ring, ring = Ring(thread, 1), Ring(thread, self.stages)
        steps = ceil_div(extent(work.key.outer), self.keys)

        def over_keys(
            point: dict[Axis, Index],
            first_row: Index,
            state: Values,
            step: Callable[[Index, Values], Values],
        ) -> Values:
            """Both roles skip the same tiles of keys, and so keep their turns in step."""

            def if_seen(number: Index, state: Values) -> Values:
                spans = Span(first_row, self.rows), Span(number * self.keys, self.keys)
                return thread.update_when(
                    work.may_see(point, *spans), state, lambda: step(number, state)
                )

            end = work.needed_steps(first_row, self.rows, self.keys)
            return thread.loop(steps, state, if_seen, end)

        def produce(number: Index, turns: Values) -> Values:
            batch, row_tile = ix.delinearize(number, self._grid)
            point, first_row = axis_values(work.batch, batch), row_tile * self.rows

            def fetch(step: Index, turn: Values) -> Values:
                first = step * self.keys
                return ring.fill(
                    Turn(*turn), [(keys, (first, _START)), (values, (_START, first))], point
                )

            query_turn = query_ring.fill(Turn(*turns[:2]), [(queries, (first_row, _START))], point)
            return query_turn + over_keys(point, first_row, turns[2:], fetch)

        def consume(number: Index, turns: Values) -> Values:
            batch, row_tile = ix.delinearize(number, self._grid)
            point, first_row = axis_values(work.batch, batch), row_tile * self.rows
            scoring, weighting = (
                WarpgroupProduct(thread, work.key.dtype, n) for n in (self.keys, value_size)
            )
            softmax = OnlineSoftmax(work, thread, scoring, weighting, point, first_row)
            query_turn = Turn(*turns[:2])
            query_slot = query_ring.take(query_turn)

            def step(number: Index, state: Values) -> Values:
                slot = ring.take(turn := Turn(*state[:2]))
                dots = scoring.start([((queries, query_slot), (keys, slot))])
                weights, statistics, sums = softmax.step(
                    number * self.keys, instructions.finish(dots), state[2:]
                )
                sums = instructions.finish(weighting.start_held(weights, (values, slot), sums))
                ring.release(turn.slot)
                return ring.after(turn) + statistics + sums

            state = over_keys(point, first_row, turns[2:] + softmax.empty(), step)
            query_ring.release(query_turn.slot)
            maxima, row_sums, sums = softmax.totals(state[2:])
            softmax.store_statistics(maxima, row_sums)
            with thread.when(scalar.inside(thread.id % weighting.row_lanes, 1)):
                addresses = [row + n * self.rows for n in (0, 1) for row in weighting.own_rows]
                thread.store(by_row, addresses, maxima + row_sums)

            def epilogue(loads: list[Expr], row: Index) -> list[Task]:
                statistics = (by_row.load([ix.constant(n), row]) for n in (0, 1))
                return [replace(work.task, body=work.epilogue(loads[0], *statistics))]

            axes = work.query.outer, work.value.outer
            store_by_warps(weighting, [(staging, sums)], axes, (first_row, _START), point, epilogue)
            return query_ring.after(query_turn) + state[:2]

        roles.take_roles(thread, [query_ring, ring], self.blocks, produce, consume)
