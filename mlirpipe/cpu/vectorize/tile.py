"""Reads a linalg op that upstream has tiled: what it computes, how large it is, where it goes."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch_mlir import ir
from torch_mlir.dialects import bufferization, linalg, memref, scf, tensor

from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attributes import UnreadableError, dtype_of
from mlirpipe.index_ir.dtypes import BYTES
from mlirpipe.index_ir.emitter import Emitter
from mlirpipe.index_ir.expr import AxisValues, Expr, Load
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.tensor import Computed, Tensor, in_order
from mlirpipe.index_ir.tensor_ops import READERS, kept_dims, slice_operands
from mlirpipe.index_ir.views import inline
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body
from mlirpipe.runtime.rounding import ceil_div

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

    def __init__(self, value: ir.Value) -> None:
        is_buffer = isinstance(value.type, ir.MemRefType)
        if not value.type.has_static_shape or (is_buffer and not _is_row_major(value.type)):
            raise UnreadableError(f"{value.type} is not dense and of a static shape")
        super().__init__(value.type.shape, dtype_of(value.type.element_type))
        self.value = value
        """A tensor, or a memref with the identity layout."""


def _is_row_major(buffer: ir.MemRefType) -> bool:
    return buffer == ir.MemRefType.get(buffer.shape, buffer.element_type, None, buffer.memory_space)


class Variant(NamedTuple):
    sizes: tuple[int, ...]
    loops: AxisValues
    """What is known of the loops around the tile."""


class _TileReader(Reader):
    """Tiles may have dynamic sizes. A shape here is the largest that a value can have."""

    def tensor(self, value: ir.Value) -> Tensor:
        if value not in self.tensors:
            owner = value.owner
            if isinstance(owner, ir.Block) and owner.owner.operation.name == "func.func":
                self.tensors[value] = Stored(value)
            elif getattr(owner, "name", "") == "bufferization.to_tensor":
                self.tensors[value] = Stored(owner.operands[0])
            elif isinstance(value.type, ir.MemRefType):
                view = _VIEWS.get(getattr(owner, "name", ""))
                self.tensors[value] = (
                    READERS[view](self, owner.operation) if view else Stored(value)
                )
        return super().tensor(value)

    def within(self, tensor: Tensor, indices: Sequence[Index]) -> list[Index]:
        return list(indices)

    def shape(self, value: ir.Value) -> list[int]:
        return [self.size(value, dim).bounds[1] for dim in range(value.type.rank)]

    def size(self, value: ir.Value, dim: int) -> Index:
        if not value.type.is_dynamic_dim(dim):
            return ix.constant(value.type.shape[dim])
        owner = value.owner
        if isinstance(value.type, ir.MemRefType) and getattr(owner, "name", "") != "memref.subview":
            raise UnreadableError(f"the size of {value.type} is not known")
        if isinstance(owner, ir.Block):
            loop = owner.owner.operation
            return self.size(loop.operands[value.arg_number - len(owner.arguments)], dim)
        op = owner.operation
        if op.name in ("tensor.extract_slice", "memref.subview"):
            sizes = slice_operands(self, op, "sizes")
            return sizes[kept_dims(sizes, value.type.shape)[dim]]
        if op.name == "tensor.empty":
            return self.index(op.operands[sum(map(value.type.is_dynamic_dim, range(dim)))])
        # Loops, linalg ops and casts have a last operand for each result, with that result's shape.
        return self.size(op.operands[value.result_number - len(op.results)], dim)


class Tile:
    """A tile of a linalg op. On tensors, it includes the producers that are still linalg."""

    def __init__(self, op: ir.Operation) -> None:
        is_structured = op.name.startswith("linalg.") and len(op.regions) == 1
        if not is_structured or len(op.results) > 1:
            raise UnreadableError("it is not a linalg op with one tensor result")
        self.op, self._reader = op, _TileReader()
        self.loops: dict[Axis, tuple[ir.Value, int]] = {}
        """The trip counter of each loop around the tile, outermost first: its variable and step."""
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
        """On tensors, it is set by `allocate`."""
        if op.results:
            self._whole, self.position = self._destination(self.computed.indices)
            return
        written = self._reader.tensor(output).load(self.computed.indices)
        store = _with_producers(Computed(self.axes, written, []))
        assert isinstance(store, Load) and isinstance(store.tensor, Stored)
        self.destination, self.position = store.tensor, list(store.indices)

    def _require_whole_reductions(self) -> None:
        """A reduction runs as far as it can ever run, which is too far in a ragged tile of K."""
        *inputs, output = (mapping.value for mapping in linalg.get_indexing_maps(self.op))
        for operand, mapping in zip(self.op.operands, inputs, strict=False):
            for dim, expr in enumerate(mapping.results):
                is_reduced = isinstance(expr, ir.AffineDimExpr) and expr not in list(output.results)
                if is_reduced and self._reader.size(operand, dim).terms:
                    raise UnreadableError("its reduction varies in length: peel that loop first")

    def _read_loop(self, loop: ir.Operation) -> None:
        reader = self._reader
        if loop.name == "scf.for":
            ranges = [[reader.index(operand) for operand in loop.operands[:3]]]
        elif len(loop.operands) == len(loop.results):
            names = ("staticLowerBound", "staticUpperBound", "staticStep")
            columns = (map(ix.constant, loop.attributes[name]) for name in names)
            ranges = list(map(list, zip(*columns, strict=True)))
        else:
            raise UnreadableError("an scf.forall around it has dynamic bounds")
        for variable, (lower, upper, step) in zip(body(loop).arguments, ranges, strict=False):
            if lower != ix.constant(0) or step.terms:
                raise UnreadableError("a loop around it does not run from 0 in fixed steps")
            axis = Axis(ceil_div(upper.bounds[1], step.offset))
            self.loops[axis] = (variable, step.offset)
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
            carried = insertion.operands[1]
            loop = carried.owner.owner.operation
            inner_result = loop.results[carried.arg_number - len(carried.owner.arguments)]
            value, indices = _outermost_result(inner_result), offsets
        return value, indices

    def bind_loops(self, emitter: Emitter) -> None:
        for axis, (variable, step) in self.loops.items():
            emitter.known[axis], emitter.steps[axis] = variable, step

    def allocate(self, memory_space: ir.Attribute | None = None) -> None:
        """Give the tensor a buffer, and make the ops that read it read that."""
        if not self.op.results:
            return
        whole, top = self._whole, self._whole.owner.operation
        shape, element = self._reader.shape(whole), whole.type.element_type
        rows_conflict = (
            len(shape) > 1 and shape[-1] * BYTES[dtype_of(element)] % _CONFLICTING_STRIDE == 0
        )
        # A buffer inside a loop is private, so its rows can be padded to fall on other cache sets.
        if rows_conflict and top.parent.name != "func.func":
            shape[-1] += _CACHE_LINE // BYTES[dtype_of(element)]
        with ir.InsertionPoint(top):
            kind = ir.MemRefType.get(shape, element, memory_space=memory_space)
            buffer = memref.alloc(kind, [], [], alignment=_CACHE_LINE)
        with ir.InsertionPoint.after(top):
            full = ir.RankedTensorType.get(shape, element)
            result = bufferization.to_tensor(full, buffer, restrict=True, writable=True)
            if full != whole.type:
                like, dims = top.operands[whole.result_number - len(top.results)], range(len(shape))
                dynamic = [
                    tensor.dim(like, builder.index_constant(d))
                    for d in dims
                    if whole.type.is_dynamic_dim(d)
                ]
                origin, ones = [0] * len(shape), [1] * len(shape)
                result = tensor.extract_slice(
                    whole.type, result, [], dynamic, [], origin, whole.type.shape, ones
                )
        whole.replace_all_uses_with(result)
        self.destination = Stored(buffer)

    def variants(self, emitter: Emitter, peel: int | None = None) -> Iterator[Variant]:
        """Each form that the tile can take, with the insertion point in an `scf.if` for that form.

        With `peel`, the first and the last tile along that dim are forms of their own.
        """
        along = [
            axis for axis in self.loops if peel is not None and axis in self.position[peel].axes
        ]
        for values in _peeled(emitter, along[-1]) if along else [{}]:
            sizes = [size.substitute(values) for size in self.sizes]
            options = _possible_values(sizes)
            for choice in _branches(emitter, [_equal(sizes, option) for option in options]):
                yield Variant(options[choice], values)

    def retire(self) -> None:
        """Leave the linalg op unused, now that other ops do its work."""
        for result in self.op.results:
            result.replace_all_uses_with(self.op.operands[-1])


def _possible_values(sizes: list[Index]) -> list[tuple[int, ...]]:
    used = list({axis for size in sizes for axis in size.axes})
    grid: dict[ix.Atom, np.ndarray] = dict(
        zip(used, np.ix_(*(np.arange(axis.extent) for axis in used)), strict=True)
    )
    columns = [np.unique(size.evaluate(grid.__getitem__)) for size in sizes]
    return list(itertools.product(*([int(n) for n in column[::-1] if n > 0] for column in columns)))


def _equal(indices: Sequence[Index], numbers: Sequence[int]) -> Expr:
    pairs = zip(indices, numbers, strict=True)
    conditions: list[Expr] = [scalar.TRUE, *(scalar.inside(i - n, 1) for i, n in pairs)]
    return functools.reduce(scalar.both, conditions)


def _peeled(emitter: Emitter, axis: Axis) -> Iterator[AxisValues]:
    ends, middle = sorted({0, axis.extent - 1}), Axis(max(1, axis.extent - 2))
    cases = [_equal([axis.index], [end]) for end in ends] + [scalar.TRUE] * (axis.extent > 2)
    for choice in _branches(emitter, cases):
        if choice == len(ends):
            emitter.known[middle] = emitter.index(axis.index - 1)
        yield {axis: ix.constant(ends[choice]) if choice < len(ends) else middle.index + 1}


def _branches(emitter: Emitter, conditions: list[Expr], first: int = 0) -> Iterator[int]:
    """Yields each position inside the branch for that condition. The last is not tested."""
    if first >= len(conditions) - 1:
        yield from range(first, len(conditions))
        return
    branch = scf.IfOp(emitter.value(conditions[first]), has_else=True)
    with emitter.scope(branch.then_block):
        yield first
        scf.yield_([])
    with emitter.scope(branch.else_block):
        yield from _branches(emitter, conditions, first + 1)
        scf.yield_([])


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


def _with_producers(computed: Computed) -> Expr:
    producers = [tensor for tensor in in_order([computed]) if isinstance(tensor, Computed)]
    for producer in producers:
        inline(producer, set(producers))
    return computed.body
