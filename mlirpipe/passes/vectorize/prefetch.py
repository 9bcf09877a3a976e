"""Fetches the next panel of weights from memory while the current one is in use."""

from collections.abc import Sequence

from torch_mlir.dialects import memref

from mlirpipe.passes.graph import index as ix
from mlirpipe.passes.graph.dtypes import BYTES
from mlirpipe.passes.graph.emitter import lane_of
from mlirpipe.passes.graph.expr import Expr, Load, nodes
from mlirpipe.passes.graph.index import Axis
from mlirpipe.passes.graph.structure import extent
from mlirpipe.passes.vectorize.registers import RegisterEmitter

_CACHE_LINE = 64
_INTO_L2 = 2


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
