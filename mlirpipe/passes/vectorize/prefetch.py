"""Fetches memory while a reduction keeps the FMA units busy."""

from collections.abc import Sequence

from torch_mlir.dialects import memref

from mlirpipe.passes.graph import index as ix
from mlirpipe.passes.graph.dtypes import BYTES
from mlirpipe.passes.graph.emitter import lane_of
from mlirpipe.passes.graph.expr import Expr, Load, nodes, outer_nodes
from mlirpipe.passes.graph.index import Axis, Index
from mlirpipe.passes.graph.structure import extent
from mlirpipe.passes.graph.tensor import Tensor
from mlirpipe.passes.vectorize.memory import MemoryEmitter, at_lane
from mlirpipe.passes.vectorize.registers import RegisterEmitter

_CACHE_LINE = 64
_INTO_L1, _INTO_L2 = 3, 2


class PrefetchingEmitter(RegisterEmitter):
    """A panel is read once for each tile of rows, and only the first pass waits for memory.

    So each pass fetches its share of the panel that follows it in memory.
    """

    def __init__(self, unroll: int, tile_loops: Sequence[Axis]) -> None:
        super().__init__(unroll)
        self.tile_loops = [axis for axis in tile_loops if axis.extent > 1]

    def before_step(self, over: Sequence[Axis], updates: Sequence[Expr]) -> None:
        loads = [n for n in nodes(updates) if isinstance(n, Load) and lane_of(n.axes)]
        for load in {load.tensor: load for load in reversed(loads)}.values():
            self._fetch_next_panel(load, [axis for axis in over if axis.extent > 1])

    def _fetch_next_panel(self, load: Load, over: list[Axis]) -> None:
        address = load.address
        stride = address.stride(over[-1]) if over else None
        if not stride or address.stride(over[0]) != stride * extent(over[1:]):
            return
        inner = list(self.tile_loops)
        while any(axis in address.axes for axis in inner):
            inner.pop(0)
        steps, panel = [*inner, *over], stride * extent(over)
        share = -(-stride // extent(inner))
        room = load.tensor.size - share * extent(steps)
        if room < panel:
            return
        fixed = {axis: ix.constant(0) for axis in address.axes if axis not in self.tile_loops}
        following = (address.substitute(fixed) + panel).clamp(0, room)
        progress = ix.linearize([axis.index for axis in steps], [axis.extent for axis in steps])
        for offset in range(0, share, _CACHE_LINE // BYTES[load.dtype]):
            at = self.index(following + progress * share + offset)
            memref.prefetch(self.buffer(load.tensor), [at], False, _INTO_L2, True)


def fetch_epilogue(
    emitter: MemoryEmitter, destination: Tensor, elements: list[Expr], addresses: list[Index]
) -> None:
    """One prefetch for each cache line that a tile stores to, or loads after its reductions."""
    loads = [node for node in outer_nodes(elements) if isinstance(node, Load)]
    large = [(load.tensor, load.address) for load in loads if load.tensor.size >= destination.size]
    lines = {}
    for tensor, address in [*large, *((destination, address) for address in addresses)]:
        lane = lane_of(address.axes)
        if lane and address.is_linear:
            start = at_lane(address, lane, 0)
            line = start.offset * BYTES[tensor.dtype] // _CACHE_LINE
            lines[tensor, start - start.offset, line] = start
    for (tensor, _, _), start in lines.items():
        memref.prefetch(emitter.buffer(tensor), [emitter.index(start)], False, _INTO_L1, True)
