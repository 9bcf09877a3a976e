"""Fetches memory while a reduction keeps the FMA units busy."""

from collections.abc import Mapping, Sequence

from torch_mlir.dialects import memref, scf

from mlirpipe.cpu.ops.vectorize.memory import MemoryEmitter, at_lane
from mlirpipe.cpu.ops.vectorize.registers import RegisterEmitter
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.emitter import lane_of
from mlirpipe.index_ir.expr import AxisValues, Expr, Load, outer_nodes
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.mlir.builder import binary, index_constant
from mlirpipe.rounding import ceil_div
from mlirpipe.sizes import constant_term, is_static, typical

_CACHE_LINE = 64
_INTO_L1, _INTO_L2 = 3, 2

_Access = tuple[Tensor, Index]


class PrefetchingEmitter(RegisterEmitter):
    streams_weights = False
    """Whether only what is read as vectors is fetched ahead, though the inputs may be larger."""
    turn: Axis | None = None
    """A loop over parts of a panel's columns. Memory is faster read in order, so its turns fetch
    the next panel from start to end, and not what lies ahead in their own columns."""

    def __init__(self, unroll: int, trips: Mapping[Axis, Index], panels: bool, ahead: int) -> None:
        """`trips` has the loops around the tile, and how often each runs."""
        super().__init__(unroll)
        self.trips, self.tile_loops = trips, [axis for axis in trips if axis.extent != 1]
        self.fetches_panels, self.bytes_ahead = panels, ahead

    def before_steps(
        self, over: Sequence[Axis], updates: Sequence[Expr], points: Sequence[AxisValues]
    ) -> None:
        if self.fetches_panels or (self.bytes_ahead and self.turn):
            first = outer_nodes(scalar.rewrite(update, points[0]) for update in updates)
            loads = [node for node in first if isinstance(node, Load) and lane_of(node.axes)]
            for load in {load.tensor: load for load in reversed(loads)}.values():
                self._fetch_next_panel(load, [axis for axis in over if axis.extent != 1])
        if self.bytes_ahead and not self.turn:
            loads = [node for node in outer_nodes(updates) if isinstance(node, Load)]
            loads = [x for x in loads if lane_of(x.axes) or not self.streams_weights]
            self._fetch_ahead(loads, points)

    def _fetch_ahead(self, loads: list[Load], points: Sequence[AxisValues]) -> None:
        """Tiles pass through the largest operand in order, but read each piece out of order.

        The processor's own prefetcher cannot follow that. A prefetch past the end does no harm.
        """
        largest = max(
            (load.tensor for load in loads), key=lambda t: typical(t.nbytes), default=None
        )
        streamed = [load for load in loads if load.tensor is largest and not load.children]
        reads = [(x.tensor, x.address.substitute(point)) for x in streamed for point in points]
        for tensor, start in _cache_lines(reads):
            at = self.index(start + self.bytes_ahead // BYTES[tensor.dtype])
            memref.prefetch(self.buffer(tensor), [at], False, _INTO_L2, True)

    def _fetch_next_panel(self, load: Load, over: list[Axis]) -> None:
        """A panel is read once for each tile of rows, and only the first pass waits for memory.

        So each pass fetches its share of the panel that follows it in memory.
        """
        address = load.address
        stride = address.stride(over[-1]) if over else None
        if not stride or address.stride(over[0]) != stride * extent(over[1:]):
            return
        inner = list(self.tile_loops)
        while any(axis in address.axes for axis in inner):
            inner.pop(0)
        inner = [self.turn] if self.turn else inner
        panel, line = stride * extent(over), _CACHE_LINE // BYTES[load.dtype]
        if not is_static(panel, load.tensor.size) or load.tensor.size < 2 * panel:
            return
        fixed = {axis: ix.constant(0) for axis in address.axes if axis not in self.tile_loops}
        following = (address.substitute(fixed) + panel).clamp(0, load.tensor.size - panel)
        if not self.turn and any(self.trips[axis].sizes for axis in inner):
            return self._fetch_share(load.tensor, following, inner, over, stride)
        steps, share = [*inner, *over], ceil_div(stride, extent(inner))
        progress = ix.linearize([axis.index for axis in steps], [axis.extent for axis in steps])
        for offset in range(0, share, line):
            at = self.index(following + progress * share + offset)
            memref.prefetch(self.buffer(load.tensor), [at], False, _INTO_L2, True)
        return None

    def _fetch_share(
        self, tensor: Tensor, panel: Index, passes: list[Axis], over: list[Axis], stride: int
    ) -> None:
        """Fetches one pass's share of the next panel, where the number of passes varies."""
        passed, count = index_constant(0), index_constant(1)
        for axis in passes:
            trips = self.index(self.trips[axis])
            passed = binary(
                "arith.addi", binary("arith.muli", passed, trips), self.index(axis.index)
            )
            count = binary("arith.muli", count, trips)
        share = binary("arith.ceildivui", index_constant(stride), count)
        step = self.index(ix.linearize([a.index for a in over], [a.extent for a in over]))
        progress = binary("arith.addi", binary("arith.muli", passed, extent(over)), step)
        start = binary("arith.addi", self.index(panel), binary("arith.muli", progress, share))
        line = index_constant(_CACHE_LINE // BYTES[tensor.dtype])
        loop = scf.ForOp(start, binary("arith.addi", start, share), line)
        with self.scope(loop.body):
            memref.prefetch(self.buffer(tensor), [loop.induction_variable], False, _INTO_L2, True)
            scf.yield_([])


def fetch_epilogue(
    emitter: MemoryEmitter, destination: Tensor, elements: list[Expr], addresses: list[Index]
) -> None:
    """One prefetch for each cache line that a tile stores to, or loads after its reductions."""
    loads = [node for node in outer_nodes(elements) if isinstance(node, Load)]
    large = [
        (load.tensor, load.address)
        for load in loads
        if typical(load.tensor.size) >= typical(destination.size)
    ]
    accesses = [*large, *((destination, address) for address in addresses)]
    vectors = [
        (t, address) for t, address in accesses if lane_of(address.axes) and address.is_linear
    ]
    for tensor, start in _cache_lines(vectors):
        memref.prefetch(emitter.buffer(tensor), [emitter.index(start)], False, _INTO_L1, True)


def _cache_lines(accesses: list[_Access]) -> list[_Access]:
    """One access for each cache line that `accesses` touch, as far as their addresses tell."""
    lines = {}
    for tensor, address in accesses:
        lane = lane_of(address.axes)
        start = at_lane(address, lane, 0) if lane else address
        offset = constant_term(start.offset)
        lines[tensor, start - offset, offset * BYTES[tensor.dtype] // _CACHE_LINE] = tensor, start
    return list(lines.values())
