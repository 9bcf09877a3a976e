"""Reads a linalg op that upstream has tiled: what it computes, how large it is, where it goes."""

from collections.abc import Sequence

from torch_mlir import ir
from torch_mlir.dialects import bufferization, linalg, memref, tensor

from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attributes import BOUNDS, UnreadableError, dtype_of
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.emitter import Emitter
from mlirpipe.index_ir.expr import Expr, Load
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.shapes import as_sizes, loop_bounds, slice_operands
from mlirpipe.index_ir.symbols import SizeEmitter, argument_attributes, enclosing_function
from mlirpipe.index_ir.tensor import Computed, Tensor, in_order
from mlirpipe.index_ir.tensor_ops import READERS, kept_dims
from mlirpipe.index_ir.views import inline
from mlirpipe.index_ir.writer import as_type
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body
from mlirpipe.rounding import ceil_div
from mlirpipe.sizes import Size, is_static

_LOOPS = ("scf.for", "scf.forall")
_VIEWS = {
    "memref.subview": "tensor.extract_slice",
    "memref.collapse_shape": "tensor.collapse_shape",
    "memref.expand_shape": "tensor.expand_shape",
    "memref.cast": "tensor.cast",
}
_CACHE_LINE = 64
_CONFLICTING_STRIDE = 512
"""Rows that are a multiple of this many bytes apart compete for a few sets of the cache."""


class Stored(Tensor):
    """A tensor that is in memory: an argument, or a stage that has been vectorised."""

    def __init__(self, value: ir.Value, shape: Sequence[Size]) -> None:
        if isinstance(value.type, ir.MemRefType) and not _is_row_major(value.type):
            raise UnreadableError(f"{value.type} is not dense")
        super().__init__(shape, dtype_of(value.type.element_type))
        self.value = value
        """A tensor, or a memref with the identity layout."""


def _is_row_major(buffer: ir.MemRefType) -> bool:
    return buffer == ir.MemRefType.get(buffer.shape, buffer.element_type, None, buffer.memory_space)


class _TileReader(Reader):
    """Tiles may have dynamic sizes. A shape here is the largest that a value can have."""

    def __init__(self, function: ir.Operation) -> None:
        super().__init__()
        self.bind_sizes(function)
        self.given: dict[Axis, ir.Value] = {}
        """Indices that are computed before the tile, of which only the range is known."""

    def scalar(self, value: ir.Value) -> Expr:
        is_limited = getattr(value.owner, "name", "") == "arith.minui"
        if value not in self.scalars and is_limited and isinstance(value.type, ir.IndexType):
            axis = Axis(self.index(value.owner.operands[1]).bounds[1] + 1)
            self.given[axis], self.scalars[value] = value, scalar.position(axis.index)
        return super().scalar(value)

    def stored(self, value: ir.Value) -> Stored:
        return Stored(value, as_sizes([self.size(value, dim) for dim in range(value.type.rank)]))

    def tensor(self, value: ir.Value) -> Tensor:
        if value not in self.tensors:
            owner = value.owner
            if isinstance(owner, ir.Block) and owner.owner.operation.name == "func.func":
                self.tensors[value] = stored = self.stored(value)
                marks = argument_attributes(owner.owner.operation)[value.arg_number]
                stored.bounds = tuple(marks[BOUNDS]) if BOUNDS in marks else None
            elif getattr(owner, "name", "") == "bufferization.to_tensor":
                self.tensors[value] = self.stored(owner.operands[0])
            elif isinstance(value.type, ir.MemRefType):
                view = _VIEWS.get(getattr(owner, "name", ""))
                self.tensors[value] = (
                    READERS[view](self, owner.operation) if view else self.stored(value)
                )
        return super().tensor(value)

    def within(self, tensor: Tensor, indices: Sequence[Index]) -> list[Index]:
        return list(indices)

    def shape(self, value: ir.Value) -> list[Size]:
        return [self.size(value, dim).bounds[1] for dim in range(value.type.rank)]


class Tile:
    """A tile of a linalg op. On tensors, it includes the producers that are still linalg."""

    def __init__(self, op: ir.Operation) -> None:
        is_structured = op.name.startswith("linalg.") and len(op.regions) == 1
        if not is_structured or len(op.results) > 1:
            raise UnreadableError("it is not a linalg op with one tensor result")
        self.op, self._reader = op, _TileReader(enclosing_function(op))
        self.loops: dict[Axis, tuple[ir.Value, int]] = {}
        """The trip counter of each loop around the tile, outermost first: its variable and step."""
        self.trips: dict[Axis, Index] = {}
        """How often each of `loops` runs, which at a ragged edge is less than its extent."""
        for loop in _enclosing_loops(op):
            self._read_loop(loop)
        self.computed, *others = self._reader.structured(op)
        if others:
            raise UnreadableError("it writes more than one buffer")
        self._require_whole_reductions()
        self.axes = self.computed.axes
        self.element: Expr = _with_producers(self.computed)
        output = op.operands[len(op.operands) - 1]
        self.sizes = [self._reader.size(output, dim) for dim in range(len(self.axes))]
        self.destination: Stored
        """The buffer that the tile is stored in. For an op on tensors, `allocate` sets it."""
        self._insertions: list[ir.Operation] = []
        """The ops that put this tile, and each larger piece that holds it, in their places."""
        if op.results:
            self._whole, self.position = self._destination(self.computed.indices)
            return
        written = self._reader.tensor(output).load(self.computed.indices)
        store = _with_producers(Computed(self.axes, written, []))
        assert isinstance(store, Load) and isinstance(store.tensor, Stored)
        self.destination, self.position = store.tensor, list(store.indices)

    def _require_whole_reductions(self) -> None:
        """Refuses a ragged tile of K, since a reduction is emitted for its greatest length."""
        *inputs, output = (mapping.value for mapping in linalg.get_indexing_maps(self.op))
        for operand, mapping in zip(self.op.operands, inputs, strict=False):
            for dim, expr in enumerate(mapping.results):
                is_reduced = isinstance(expr, ir.AffineDimExpr) and expr not in list(output.results)
                if is_reduced and self._reader.size(operand, dim).terms:
                    raise UnreadableError("its reduction varies in length: peel that loop first")

    def _read_loop(self, loop: ir.Operation) -> None:
        reader = self._reader
        ranges = zip(*loop_bounds(reader, loop), strict=True)
        for variable, (lower, upper, step) in zip(body(loop).arguments, ranges, strict=False):
            if lower != ix.constant(0) or step.terms or not is_static(step.offset):
                raise UnreadableError("a loop around it does not run from 0 in fixed steps")
            axis = Axis(ceil_div(upper.bounds[1], step.offset))
            self.loops[axis] = (variable, step.offset)
            self.trips[axis] = (upper + step.offset - 1) // step.offset
            reader.scalars[variable] = scalar.position(axis.index * step.offset)

    def _destination(self, indices: Sequence[Index]) -> tuple[ir.Value, list[Index]]:
        """The tensor that the tiles are put together in, and this tile's indices in it."""
        value, indices = self.op.result, list(indices)
        while insertion := _insertion_of(value):
            offsets, sizes = (
                slice_operands(self._reader, insertion, w) for w in ("offsets", "sizes")
            )
            for dim, index in zip(kept_dims(sizes, value.type.shape), indices, strict=True):
                offsets[dim] += index
            self._insertions.append(insertion)
            carried = insertion.operands[1]
            loop = carried.owner.owner.operation
            inner_result = loop.results[carried.arg_number - len(carried.owner.arguments)]
            value, indices = _outermost_result(inner_result), offsets
        return value, indices

    def bind_loops(self, emitter: Emitter) -> None:
        emitter.known.update(self._reader.given.items())
        for axis, (variable, step) in self.loops.items():
            emitter.known[axis], emitter.steps[axis] = variable, step

    def allocate(self) -> None:
        """Give the tensor a buffer, and make the ops that read it read that."""
        if not self.op.results:
            return
        whole, top = self._whole, self._whole.owner.operation
        shape, element = self._reader.shape(whole), whole.type.element_type
        # A buffer inside a loop is private, so its rows can be padded to fall on other cache sets.
        if len(shape) > 1 and top.parent.name != "func.func":
            shape[-1] = _padded_row(shape[-1], BYTES[dtype_of(element)])
        declared = builder.static_part(shape)
        with ir.InsertionPoint(top):
            kind = ir.MemRefType.get(declared, element)
            buffer = memref.alloc(
                kind, SizeEmitter().dynamic_part(shape), [], alignment=_CACHE_LINE
            )
        with ir.InsertionPoint.after(top):
            full = ir.RankedTensorType.get(declared, element)
            result = bufferization.to_tensor(full, buffer, restrict=True, writable=True)
            sizes = [self._reader.size(whole, dim) for dim in range(len(shape))]
            if sizes != list(map(ix.constant, shape)):
                emitter, origin, ones = Emitter(), [0] * len(shape), [1] * len(shape)
                self.bind_loops(emitter)
                dynamic = [emitter.index(n) for d, n in enumerate(sizes) if whole.type.shape[d] < 0]
                result = tensor.extract_slice(
                    whole.type, result, [], dynamic, [], origin, whole.type.shape, ones
                )
            whole.replace_all_uses_with(as_type(result, whole.type))
        self.destination = Stored(buffer, shape)
        self._read_pieces_from(buffer, full)

    def _read_pieces_from(self, buffer: ir.Value, full: ir.Type) -> None:
        """Points readers inside the tile's loops at `buffer`. A stage that is returned has such."""
        for depth, insertion in enumerate(self._insertions):
            piece = insertion.operands[0]
            readers = [use for use in piece.uses if use.owner.operation != insertion]
            if not readers:
                continue
            with ir.InsertionPoint.after(piece.owner.operation):
                view = bufferization.to_tensor(full, buffer, restrict=True)
                for outer in reversed(self._insertions[depth:]):
                    view = _slice_filled_by(outer.opview, view)
            for owner, position in [(use.owner, use.operand_number) for use in readers]:
                owner.operands[position] = view

    def retire(self) -> None:
        """Leave the linalg op unused, now that other ops do its work."""
        for result in self.op.results:
            result.replace_all_uses_with(self.op.operands[-1])


def _padded_row(elements: Size, element_bytes: int) -> Size:
    line = _CACHE_LINE // element_bytes
    if not is_static(elements):
        return ((elements + line - 1) // (2 * line) * 2 + 1) * line  # An odd number of lines.
    return elements + line * (elements * element_bytes % _CONFLICTING_STRIDE == 0)


def _enclosing_loops(op: ir.Operation) -> list[ir.Operation]:
    loops = []
    while (op := op.parent).name != "func.func":
        if op.name in _LOOPS:
            loops.append(op)
    return loops[::-1]


def _outermost_result(value: ir.Value) -> ir.Value:
    """Follows the result of a loop through the loops around it that only pass it on."""
    for use in value.uses:
        if use.owner.name == "scf.yield":
            return _outermost_result(use.owner.operation.parent.results[use.operand_number])
    return value


def _insertion_of(value: ir.Value) -> ir.Operation | None:
    """The op that inserts `value` into a tensor that a loop carries."""
    for use in value.uses:
        op = use.owner.operation
        is_insertion = op.name in ("tensor.insert_slice", "tensor.parallel_insert_slice")
        if is_insertion and use.operand_number == 0 and isinstance(op.operands[1].owner, ir.Block):
            return op
    return None


def _slice_filled_by(insertion: ir.OpView, whole: ir.Value) -> ir.Value:
    dynamic = insertion.offsets, insertion.sizes, insertion.strides
    static = insertion.static_offsets, insertion.static_sizes, insertion.static_strides
    return tensor.extract_slice(insertion.source.type, whole, *dynamic, *static)


def _with_producers(computed: Computed) -> Expr:
    producers = [tensor for tensor in in_order([computed]) if isinstance(tensor, Computed)]
    for producer in producers:
        inline(producer, set(producers))
    return computed.body
