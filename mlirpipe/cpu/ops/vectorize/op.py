"""The transform ops `mlirpipe.vectorize` and `mlirpipe.multiply_words`."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import scf

from mlirpipe.cpu.machines.dots import DOTS
from mlirpipe.cpu.ops.vectorize.biased import with_biased_sums
from mlirpipe.cpu.ops.vectorize.by_lane import ByLaneEmitter
from mlirpipe.cpu.ops.vectorize.dot_steps import with_dots
from mlirpipe.cpu.ops.vectorize.in_tiles import TileEmitter
from mlirpipe.cpu.ops.vectorize.memory import at_lane, can_fail
from mlirpipe.cpu.ops.vectorize.prefetch import PrefetchingEmitter, fetch_epilogue
from mlirpipe.cpu.ops.vectorize.reductions import across_lanes, unrolled
from mlirpipe.cpu.ops.vectorize.registers import RegisterEmitter
from mlirpipe.cpu.ops.vectorize.rounding import rounded_once
from mlirpipe.cpu.ops.vectorize.tile import Tile
from mlirpipe.cpu.ops.vectorize.variants import Variant, Variants
from mlirpipe.errors import CompileError
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.axes import merge_reduction_axes
from mlirpipe.index_ir.emitter import Lane, lane_of
from mlirpipe.index_ir.expr import (
    Apply,
    Expr,
    Load,
    Reduce,
    find,
    guarded,
    outer_nodes,
    outer_reductions,
)
from mlirpipe.index_ir.functions import blaming
from mlirpipe.index_ir.index import Index, extent
from mlirpipe.schedule.transform_ops import transform_op
from mlirpipe.sizes import is_static

MOST_VECTORS = 256
"""A larger tile is almost surely an op that was not tiled, and would take minutes to compile."""

_UNROLL_AT_EDGES = 2
"""Unrolling a ragged edge further would cost more time to compile than it saves."""


@transform_op("vectorize", results=1)
def vectorize(
    op: ir.Operation,
    lanes: int,
    along_reduction: bool = False,
    unroll: int = 1,
    write_out: int = 0,
    peel: int | None = None,
    prefetch: bool = False,
    prefetch_epilogue: bool = False,
    prefetch_ahead: int = 0,
    halves: bool = False,
) -> list[ir.Operation]:
    """Compute a tile of a linalg op in registers. Returns the ops that take its place.

    On tensors, the tile is stored into a new buffer. Producers that are still linalg, reductions
    included, are computed on the spot; those that were vectorised before are loaded. Each size
    that a ragged tile can have gets its own code. An edge of a run-time size is done a vector or a
    row at a time, or with `halves`, in tiles of half the rows, then a quarter, and so on. Once
    fewer than six rows are left, those are one tile.

    Vectors of `lanes` elements run along the last dim, or with `along_reduction`, along the last
    loop of each reduction. That loop does `unroll` steps at a time. Reductions of at most
    `write_out` terms get no loop. Along dim `peel`, the tiles between two edges of a pad or a
    concatenation get their own code, which has no need to test for them. While a reduction runs,
    `prefetch` fetches the next panel of packed weights, `prefetch_epilogue` what the tile reads and
    writes after it, and `prefetch_ahead` what lies that many bytes further on in its largest
    operand.
    """
    tile = _read(op, lanes, unroll)
    if peel is not None and not 0 <= peel < len(tile.axes):
        with blaming(op):
            raise UnreadableError(f"it has no dim {peel} to peel")
    element = _with_merged_loops(tile.element, write_out)
    if along_reduction:
        by_width = {width: Lane(width) for width in range(1, lanes + 1)}
        by_lanes: dict[Expr, Expr] = {
            r: across_lanes(r, by_width, lanes, unroll) for r in outer_reductions([element])
        }
        element, lanes, unroll = scalar.replace(element, by_lanes), 1, 1
    emitter = PrefetchingEmitter(unroll, tile.trips, prefetch, prefetch_ahead)
    variants = Variants(tile, emitter, lanes, halves).each(peel)
    return _emit(tile, emitter, element, variants, prefetch_epilogue, write_out)


@transform_op("multiply_words", results=1)
def multiply_words(
    op: ir.Operation,
    lanes: int,
    instruction: str,
    unroll: int = 1,
    prefetch: bool = False,
    prefetch_epilogue: bool = False,
    prefetch_ahead: int = 0,
    halves: bool = False,
    accumulators: int = 0,
) -> list[ir.Operation]:
    """Compute a tile of a matmul whose weights `mlirpipe.pack_words` has packed.

    `instruction` is a dot instruction, such as `vnni512`, and `unroll` then counts words. Or it
    turns the weights into floats: by a `shift`, by a `shuffle` for bytes, or with AVX-512 also by a
    `table` for nibbles. `unroll` should then be the numbers in a word. A tile of more vectors than
    `accumulators` takes its columns in turns, so the fewer its rows, the wider it reads. `amx-int8`
    and `amx-bf16` take up to 32 rows, and follow only `prefetch` and `prefetch_ahead`. The other
    options and the result are as for `mlirpipe.vectorize`.
    """
    dot = next((each for each in DOTS if each.name == instruction and lanes <= each.lanes), None)
    if not dot and instruction not in ("shift", "shuffle", "table"):
        message = f"mlirpipe.multiply_words knows no instruction '{instruction}' of {lanes} lanes"
        raise CompileError(message)
    tile = _read(op, lanes, unroll)
    element = with_dots(tile.element, dot, tile.axes[-1]) if dot and tile.axes else tile.element
    if dot and dot.in_tiles:
        element = _with_merged_loops(element)
        with blaming(op):
            in_tiles = TileEmitter(tile, rounded_once(element), dot, prefetch, prefetch_ahead)
        columns = Variants(tile, in_tiles, lanes, halves)
        columns.free_axis = in_tiles.row
        return _emit(tile, in_tiles, element, in_tiles.by_row(columns.each(None)), False)
    kind = ByLaneEmitter if dot and dot.by_lane else PrefetchingEmitter
    emitter = kind(unroll, tile.trips, prefetch, prefetch_ahead)
    emitter.unpacks = "" if dot or instruction == "shift" else instruction
    element = with_biased_sums(element) if kind is ByLaneEmitter else element
    variants = Variants(tile, emitter, lanes, halves, accumulators).each(None)
    element, at_edges = _with_merged_loops(element), _UNROLL_AT_EDGES if dot else unroll
    emitter.streams_weights = True
    return _emit(tile, emitter, element, variants, prefetch_epilogue, unroll_at_edges=at_edges)


def _read(op: ir.Operation, lanes: int, unroll: int) -> Tile:
    if lanes < 1 or unroll < 1:
        raise CompileError("a tile in registers needs `lanes` and `unroll` of at least 1")
    with blaming(op):
        tile = Tile(op)
        if not extent(tile.axes) <= MOST_VECTORS * lanes or not is_static(extent(tile.axes)):
            kind = op.operands[len(op.operands) - 1].type
            raise UnreadableError(f"{kind} is too large for registers: tile it first")
    return tile


def _with_merged_loops(element: Expr, write_out: int = 0) -> Expr:
    def merged(node: Expr) -> Expr | None:
        is_loop = isinstance(node, Reduce) and not extent(node.over) <= write_out
        return merge_reduction_axes(node) if isinstance(node, Reduce) and is_loop else None

    return scalar.rewrite(element, {}, merged)


def _emit(
    tile: Tile,
    emitter: PrefetchingEmitter,
    element: Expr,
    variants: Iterator[Variant],
    prefetch_epilogue: bool,
    write_out: int = 0,
    unroll_at_edges: int = _UNROLL_AT_EDGES,
) -> list[ir.Operation]:
    """Put the code of each variant in the place of the tile's op, and return the new ops."""
    op, steps, element = tile.op, emitter.unroll, rounded_once(element)
    tile.allocate()
    tile.bind_loops(emitter)
    emitter.repeats_last_lane = can_fail(element)
    address = tile.destination.load(tile.position).address
    start = list(op.block.operations).index(op)
    with ir.InsertionPoint(op):
        for points, is_whole, share_of_tile, turn in variants:
            emitter.share_of_tile, emitter.turn = share_of_tile, turn
            emitter.unroll = steps if is_whole else min(steps, unroll_at_edges)
            elements = [scalar.rewrite(element, point) for point in points]
            if write_out:
                elements = [unrolled(element, write_out) for element in elements]
            addresses = [address.substitute(point) for point in points]
            if prefetch_epilogue and is_whole:
                fetch_epilogue(emitter, tile.destination, elements, addresses)
            for each in outer_reductions([element]) if emitter.streams_weights else ():
                if outer_reductions(each.updates):  # Its blocks' sums need all the registers.
                    emitter.prepare([scalar.rewrite(each, point) for point in points])
            _store(emitter, tile, elements, addresses)
    tile.retire()
    ops = list(op.block.operations)
    return ops[start : ops.index(op)]


def _store(
    emitter: RegisterEmitter, tile: Tile, elements: list[Expr], addresses: list[Index]
) -> None:
    def store(values: list[Expr]) -> None:
        emitter.prepare(values)
        for value, address in zip(values, addresses, strict=True):
            emitter.write(emitter.value(value), tile.destination, address)

    fork = _past_hidden(elements) or _past_unused_sums(elements)
    if fork is None:
        return store(elements)
    branch = scf.IfOp(emitter.value(fork.condition), has_else=True)
    for block, values in ((branch.then_block, fork.then), (branch.else_block, fork.otherwise)):
        with emitter.scope(block):
            store(values)
            scf.yield_([])


class _Fork(NamedTuple):
    """What a tile's elements come to where `condition` holds, and where it does not."""

    condition: Expr
    then: list[Expr]
    otherwise: list[Expr]


def _past_hidden(elements: list[Expr]) -> _Fork | None:
    """Skips the work of a tile that a causal mask hides completely."""
    masks = [guarded(element) for element in elements]
    visible = _any_visible([mask[0].index for mask in masks if mask]) if all(masks) else None
    return _Fork(visible, elements, [mask[2] for mask in masks if mask]) if visible else None


def _past_unused_sums(elements: list[Expr]) -> _Fork | None:
    """Skips the reductions of `select(test, value, reduction)` where data says none is needed."""
    choices = [
        node
        for node in outer_nodes(elements)
        if isinstance(node, Apply)
        and node.name == "arith.select"
        and isinstance(node.operands[2], Reduce)
        and find(node.operands[0], Load)
        and not (find(node.operands[0], Reduce) or lane_of(node.operands[0].axes))
    ]
    tests = list(dict.fromkeys(choice.operands[0] for choice in choices))
    if not tests or any(map(can_fail, choices)):
        return None

    def choosing(operand: int) -> list[Expr]:
        chosen: dict[Expr, Expr] = {choice: choice.operands[operand] for choice in choices}
        return [scalar.replace(element, chosen) for element in elements]

    otherwise = choosing(2) if len(tests) == 1 else elements
    return _Fork(functools.reduce(scalar.both, tests), choosing(1), otherwise)


def _any_visible(guards: list[Index]) -> Expr | None:
    """Whether any of these guards holds in any lane, if one comparison can tell."""
    highest = []
    for guard in guards:
        lane = lane_of(guard.axes)
        stride = guard.stride(lane) if lane else 0
        if stride is None:
            return None
        highest.append(at_lane(guard, lane, (lane.extent - 1) * (stride > 0)) if lane else guard)
    if not ix.differ_by_numbers(highest):
        return None
    return scalar.guard(max(highest, key=lambda guard: guard.offset))
