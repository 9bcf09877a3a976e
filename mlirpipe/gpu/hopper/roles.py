"""A block as one producer and some consumers, which go through the same tiles in the same order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import gpu, nvvm, scf

from mlirpipe.gpu.hopper import instructions
from mlirpipe.gpu.hopper.tiles import BulkTile
from mlirpipe.gpu.mapping.integers import dtype_for, resized
from mlirpipe.gpu.mapping.thread import Thread, Values, shared_buffer
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.mlir import builder
from mlirpipe.runtime.gpu.specs import WARP_SIZE, WARPGROUP_SIZE
from mlirpipe.sizes import Size

ROWS = 64
"""The rows of a tile that each consumer warpgroup computes."""
MBARRIER_BYTES = 8
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
"""Registers per thread, once the producer has handed some of its 168 to two consumers."""
_GROUP = 8
"""Blocks that run together cover this many rows of tiles, so they share operands in the L2."""


def threads_for(rows: int) -> int:
    return (rows // ROWS + 1) * WARPGROUP_SIZE


class Turn(NamedTuple):
    """A place in a ring, which loops carry: a slot, and the parity of the lap."""

    slot: ir.Value
    parity: ir.Value


class Ring:
    """A ring of slots in shared memory, each with an mbarrier for being full and one for free."""

    def __init__(self, thread: Thread, slots: int) -> None:
        self.thread, self.slots = thread, slots
        buffer = shared_buffer(2 * slots * MBARRIER_BYTES, "i8")
        self._full = instructions.shared_address(buffer)
        self._free = builder.binary("arith.addi", self._full, slots * MBARRIER_BYTES)

    def initialize(self, consuming_warps: int) -> None:
        for first, arrivals in ((self._full, 1), (self._free, consuming_warps)):
            for slot in range(self.slots):
                address = builder.binary("arith.addi", first, slot * MBARRIER_BYTES)
                instructions.init_mbarrier(address, arrivals)

    def start(self) -> Values:
        return [self.thread.index(ix.constant(0))] * 2

    def after(self, turn: Turn) -> Values:
        following = builder.binary("arith.addi", turn.slot, 1)
        wraps = builder.compare("arith.cmpi", scalar.EQ, following, self.slots)
        flipped = builder.binary("arith.xori", turn.parity, 1)
        first = builder.constant(following.type, 0)
        return [
            builder.select(wraps, first, following),
            builder.select(wraps, flipped, turn.parity),
        ]

    def fill(
        self,
        turn: Turn,
        tiles: Sequence[tuple[BulkTile, tuple[Index, Index]]],
        batch: dict[Axis, Index],
    ) -> Values:
        """The producer waits until a slot is free, and fetches into it. Returns the next turn."""
        instructions.wait(_at(self._free, turn.slot), builder.binary("arith.xori", turn.parity, 1))
        full, slot = _at(self._full, turn.slot), self.thread.bind(turn.slot, self.slots)
        instructions.arrive_expecting(full, sum(tile.nbytes for tile, _ in tiles))
        for tile, start in tiles:
            tile.fetch(slot, start, batch, full)
        return self.after(turn)

    def take(self, turn: Turn) -> Index:
        """A consumer waits until the turn's slot is full. Returns the slot."""
        instructions.wait(_at(self._full, turn.slot), turn.parity)
        return self.thread.bind(turn.slot, self.slots)

    def release(self, slot: ir.Value, unless: ir.Value | None = None) -> None:
        """A consumer warp marks a slot as free, except where the i32 `unless` is nonzero."""
        lane = self.thread.index(self.thread.id % WARP_SIZE)
        lane = lane if unless is None else builder.binary("arith.ori", lane, unless)
        instructions.arrive(_at(self._free, slot), lane)


def _at(first: ir.Value, slot: ir.Value) -> ir.Value:
    return builder.binary("arith.addi", first, builder.binary("arith.muli", slot, MBARRIER_BYTES))


Role = Callable[[Index, Values], Values]
"""Emits the producer's or a consumer's work on one tile. It gets and returns each ring's turn."""


def take_roles(
    thread: Thread, rings: Sequence[Ring], tiles: Size, produce: Role, consume: Role
) -> None:
    """Split a block: one thread of the last warpgroup produces, and the others' threads consume."""
    consumers, thread.divide = thread.threads - WARPGROUP_SIZE, instructions.divide
    with thread.when(scalar.inside(thread.id, 1)):
        for ring in rings:
            ring.initialize(consumers // WARP_SIZE)
        instructions.fence_async_proxy()
    gpu.barrier()
    start = [value for ring in rings for value in ring.start()]
    branch = scf.IfOp(thread.value(scalar.inside(thread.id, consumers)), has_else=True)
    shares_registers = consumers > WARPGROUP_SIZE
    with thread.scope(branch.else_block):
        if shares_registers:
            nvvm.setmaxregister(_PRODUCER_REGISTERS, nvvm.SetMaxRegisterAction.decrease)
        with thread.when(scalar.inside(thread.id - consumers, 1)):
            _each_tile(thread, tiles, start, produce)
        scf.yield_([])
    with thread.scope(branch.then_block), thread.as_one_of(consumers, thread.id):
        if shares_registers:
            nvvm.setmaxregister(_CONSUMER_REGISTERS, nvvm.SetMaxRegisterAction.increase)
        _each_tile(thread, tiles, start, consume)
        scf.yield_([])


def _each_tile(thread: Thread, tiles: Size, turns: Values, role: Role) -> None:
    dtype = dtype_for(ix.constant(2 * tiles))
    # Not `gpu.grid_dim`, which is folded to the launch's own grid. The launcher may shrink that.
    blocks = builder.create("nvvm.read.ptx.sreg.nctaid.x", builder.element_type("i32"))
    bounds = gpu.block_id("x"), thread.index(ix.constant(tiles)), blocks
    loop = scf.ForOp(*(resized(value, dtype) for value in bounds), turns)
    with thread.scope(loop.body):
        scf.yield_(role(thread.bind(loop.induction_variable, tiles), list(loop.inner_iter_args)))


def swizzled(thread: Thread, number: Index, rows: Size, columns: Size) -> tuple[Index, Index]:
    """The row and the column of a tile. Tiles are numbered down a few rows, then across."""
    if rows <= _GROUP:
        return number % rows, number // rows
    first, within = number // (_GROUP * columns) * _GROUP, number % (_GROUP * columns)
    height = (first * -1 + rows).at_most(_GROUP)
    if not height.terms:
        return first + within % height.offset, within // height.offset
    dtype = dtype_for(number)
    operands = [resized(thread.index(index), dtype) for index in (within, height)]
    down, across = (builder.binary(name, *operands) for name in ("arith.remui", "arith.divui"))
    row = builder.binary("arith.addi", resized(thread.index(first), dtype), down)
    return thread.bind(row, rows), thread.bind(across, columns)
