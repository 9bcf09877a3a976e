"""Reads the ops inside loops that upstream's tiling made, in the coordinates of whole tensors."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir
from torch_mlir.dialects import linalg

from mlirpipe.errors import CompileError
from mlirpipe.gpu.launches import buffer_of, flattened
from mlirpipe.gpu.lowering.block_work import threads_in
from mlirpipe.gpu.mapping.integers import dtype_for, resized
from mlirpipe.gpu.mapping.thread import Thread
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attributes import UnreadableError, affine_index, dtype_of
from mlirpipe.index_ir.expr import CHECK, Accumulator, Apply, Expr, Load
from mlirpipe.index_ir.index import Axis, Index
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.shapes import loop_bounds, slice_operands
from mlirpipe.index_ir.symbols import SizeEmitter
from mlirpipe.index_ir.tensor import Computed, Tensor
from mlirpipe.mlir import builder, rewriting
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import origin_of
from mlirpipe.rounding import ceil_div
from mlirpipe.sizes import Size

_WITHOUT_EFFECTS = ("linalg.", "tensor.", "arith.", "affine.", "bufferization.to_tensor")


class Stored(Tensor):
    """A tensor that is in memory: an argument, or what a loop or a launch has computed."""

    def __init__(self, value: ir.Value, shape: Sequence[Size]) -> None:
        super().__init__(shape, dtype_of(value.type.element_type))
        self.value = value


class Slice(NamedTuple):
    """A tile. It has `sizes`, except where the edge of `whole` cuts it off."""

    whole: ir.Value
    offsets: list[Index]
    sizes: list[Size]


class _Buffers(dict[Tensor, ir.Value]):
    def __init__(self, place: ir.Operation) -> None:
        self._place = place

    def __missing__(self, tensor: Tensor) -> ir.Value:
        assert isinstance(tensor, Stored)
        owner = tensor.value.owner
        is_local = not isinstance(owner, ir.Block) and owner.operation.block != self._place.block
        with ir.InsertionPoint(owner if is_local else self._place):
            self[tensor] = flattened(buffer_of(tensor.value), tensor)
        return self[tensor]


class Nest(Reader):
    """The loops around `op`, and `op` if it is one. The outermost is the `scf.forall` of blocks."""

    def __init__(self, op: ir.Operation) -> None:
        super().__init__()
        loops: list[ir.Operation] = []
        while op.name != "func.func" and op.parent is not None:
            loops[:0] = [op] if op.name in ("scf.for", "scf.forall") else []
            top, op = op, op.parent
        if [loop for loop in loops if loop.name == "scf.forall"] != (loops and [top]) or not loops:
            raise CompileError("this transform needs one scf.forall, of blocks, around its op")
        self.kernel, self.blocks = op, top
        self.buffers: dict[Tensor, ir.Value] = _Buffers(top)
        self.bind_sizes(op)
        self.variables: dict[Axis, tuple[ir.Value, int]] = {}
        """The trip counter of each loop, outermost first: its variable and its step."""
        for loop in loops:
            self._enter(loop)

    def _enter(self, loop: ir.Operation) -> None:
        ranges = zip(*loop_bounds(self, loop), strict=True)
        for variable, (start, end, step) in zip(body(loop).arguments, ranges, strict=False):
            if start != ix.constant(0) or end.terms or step.terms:
                raise CompileError("this transform needs loops that run from 0 to a fixed end")
            axis = Axis(ceil_div(end.offset, step.offset))
            self.variables[axis] = variable, step.offset
            self.scalars[variable] = scalar.position(axis.index * step.offset)

    def thread(self, threads: int | None = None, loops: int | None = None) -> Thread:
        """A `Thread` for the insertion point, where the first `loops` counters are in scope."""
        earlier = threads_in(self.blocks)
        if not (threads or earlier) or earlier not in (None, threads or earlier):
            raise CompileError(f"an earlier step gave the block {earlier} threads, not {threads}")
        if "mapping" not in self.blocks.attributes:
            # Upstream's clean-up inlines a loop of one trip, unless that is mapped.
            dims = reversed(range(len(self.blocks.attributes["staticStep"])))
            mapping = ", ".join(f"#gpu.block<linear_dim_{dim}>" for dim in dims)
            self.blocks.attributes["mapping"] = ir.Attribute.parse(f"[{mapping}]")
        thread = Thread(threads or earlier or 1, self.buffers)
        for axis, (variable, step) in list(self.variables.items())[:loops]:
            trip = variable if step == 1 else builder.binary("arith.divui", variable, step)
            thread.known[axis] = resized(trip, dtype_for(axis.index))
        return thread

    def resolve_dims(self) -> list[ir.Operation]:
        """Compute from the kernel's sizes each `tensor.dim` of a linalg op outside the loops.

        Tiling takes its bounds from those, which would keep an op alive, as a launch of its own,
        after its work has moved into the tiles. Returns the dims, which are now unused.
        """
        dims = [op for op in walk(self.kernel, "tensor.dim") if self._is_untiled(op.operands[0])]
        sizes = [self.index(dim.result).offset for dim in dims]
        for dim, size in zip(dims, sizes, strict=True):
            with ir.InsertionPoint(dim):
                dim.result.replace_all_uses_with(SizeEmitter().size(size))
        return dims

    def _is_untiled(self, value: ir.Value) -> bool:
        owner = value.owner
        is_linalg = not isinstance(owner, ir.Block) and owner.name.startswith("linalg.")
        return is_linalg and owner.operation.parent == self.kernel

    # Tiles

    def slice_of(self, value: ir.Value) -> Slice:
        """`value` as a tile of the tensor that it was cut from."""
        offsets, sizes = [ix.constant(0)] * value.type.rank, None
        while getattr(value.owner, "name", "") == "tensor.extract_slice":
            own, own_sizes = self._geometry(value.owner.operation, value)
            offsets, sizes = [a + b for a, b in zip(offsets, own, strict=True)], sizes or own_sizes
            value = value.owner.operands[0]
        return self._regular(value, offsets, sizes)

    def slice_written_by(self, insertion: ir.Operation) -> Slice:
        """The tile that a `tensor.parallel_insert_slice` writes in a result of the loop."""
        source, target = insertion.operands[0], insertion.operands[1]
        whole = self.blocks.results[target.arg_number - len(target.owner.arguments)]
        return self._regular(whole, *self._geometry(insertion, source))

    def _geometry(self, op: ir.Operation, tile: ir.Value) -> tuple[list[Index], list[Index]]:
        offsets, sizes, strides = (
            slice_operands(self, op, which) for which in ("offsets", "sizes", "strides")
        )
        if len(sizes) != tile.type.rank or any(stride != ix.constant(1) for stride in strides):
            raise UnreadableError("a slice that drops dims or has strides is not supported")
        return offsets, sizes

    def _regular(self, whole: ir.Value, offsets: list[Index], sizes: list[Index] | None) -> Slice:
        shape = self.shape(whole)
        if sizes is None:
            return Slice(whole, offsets, shape)
        full = [size.bounds[1] for size in sizes]
        for extent, offset, size, most in zip(shape, offsets, sizes, full, strict=True):
            left = offset * -1 + extent
            if size != ix.tile_size(left, most) and (size.terms or not left.bounds[0] >= most):
                raise UnreadableError("its tiles must be equal, except at the tensor's edge")
        return Slice(whole, offsets, full)

    # Expressions

    def tensor(self, value: ir.Value) -> Tensor:
        name = getattr(value.owner, "name", "scf.")
        if value not in self.tensors and name.startswith(("scf.", "bufferization.")):
            if isinstance(value.owner, ir.Block) and value.owner != body(self.kernel):
                raise UnreadableError("a value that a loop carries is not supported")
            self.tensors[value] = Stored(value, self.shape(value))
        return super().tensor(value)

    def element(self, value: ir.Value, indices: Sequence[Index]) -> Expr:
        """An element of `value` as an expression that loads only tensors that are in memory."""
        return inlined(self._element(value, indices))

    def _element(self, value: ir.Value, indices: Sequence[Index]) -> Expr:
        owner = value.owner
        if isinstance(owner, ir.Block):
            if owner == body(self.blocks):
                value = self.blocks.operands[value.arg_number - len(owner.arguments)]
        elif owner.name == "tensor.extract_slice":
            offsets, _ = self._geometry(owner.operation, value)
            moved = [offset + index for offset, index in zip(offsets, indices, strict=True)]
            return self._element(owner.operands[0], moved)
        elif owner.name.startswith("linalg.") and owner.operation.parent != self.kernel:
            return self._element_of_tile(owner.operation, value.result_number, indices)
        return self.tensor(value).load(indices)

    def _element_of_tile(self, op: ir.Operation, number: int, indices: Sequence[Index]) -> Expr:
        maps = [attribute.value for attribute in linalg.get_indexing_maps(op)]
        written = maps[number - len(op.results)]
        if not written.is_permutation:
            raise UnreadableError("a reduction inside the loop is not supported: leave it outside")
        positions = [ir.AffineDimExpr(expr).position for expr in written.results]
        dims = [indices[positions.index(dim)] for dim in range(len(indices))]
        arguments: list[Expr] = []
        for operand, mapping, argument in zip(op.operands, maps, body(op).arguments, strict=False):
            if next(iter(argument.uses), None) is None:
                arguments.append(scalar.zero(dtype_of(argument.type)))
            elif isinstance(operand.type, ir.ShapedType):
                at = [affine_index(expr, dims, []) for expr in mapping.results]
                arguments.append(self._element(operand, at))
            else:
                arguments.append(self.scalar(operand))
        outer, self._loop_indices = self._loop_indices, dims
        values = self.yielded(body(op), arguments, origin_of(op))
        self._loop_indices = outer
        return values[number]


def inlined(expr: Expr) -> Expr:
    def expand(node: Expr) -> Expr | None:
        if isinstance(node, Load) and isinstance(node.tensor, Computed):
            return scalar.rewrite(node.tensor.at(node.indices), {}, expand)
        return _with_check_inside(node)

    return scalar.rewrite(expr, {}, expand)


def _with_check_inside(node: Expr) -> Expr | None:
    """Move a check from around a sum's update to its term, so that the sum is recognised."""
    if not isinstance(node, Apply) or node.name != CHECK:
        return None
    condition, update = node.operands
    if not isinstance(update, Apply) or Accumulator(0, update.dtype) not in update.operands:
        return None
    operands = tuple(
        x
        if isinstance(x, Accumulator)
        else Apply(CHECK, (condition, x), x.dtype, node.detail, node.origin)
        for x in update.operands
    )
    return Apply(update.name, operands, update.dtype, update.detail, update.origin)


def erase_with_producers(*ops: ir.Operation) -> None:
    """Erase `ops`, and the producers that only they used. Upstream keeps any that holds a check."""
    pending, dead, order = list(ops), set(), []
    while pending:
        op = pending.pop()
        users = (use.owner.operation for result in op.results for use in result.uses)
        if op in dead or any(user not in dead for user in users):
            continue
        inside = walk(op)
        owners = (value.owner for inner in inside for value in inner.operands)
        pending += [
            owner.operation
            for owner in owners
            if not isinstance(owner, ir.Block) and owner.name.startswith(_WITHOUT_EFFECTS)
        ]
        dead.update(inside)
        order.append(op)
    rewriting.erase(*reversed(order))
