"""Transform ops by which a block's threads compute its tile into global memory.

Each takes the `scf.forall` over blocks, and returns one that has no results and writes a buffer.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch_mlir import ir
from torch_mlir.dialects import gpu

from mlirpipe.gpu import tilings
from mlirpipe.gpu.launches import allocate, as_tensor, flattened
from mlirpipe.gpu.mapping.elements import Elements, Task, Transposing, map_elements
from mlirpipe.gpu.mapping.results import ResultTile
from mlirpipe.gpu.mapping.rows import RowWork
from mlirpipe.gpu.mapping.thread import Mapping, Thread, Values, axis_values
from mlirpipe.gpu.steps.nest import Nest, Slice, erase_with_producers, inlined
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.expr import Expr, Load, Reduce, find
from mlirpipe.index_ir.functions import blaming
from mlirpipe.index_ir.index import Axis, Index, extent
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.index_ir.writer import as_type
from mlirpipe.mlir.context import body
from mlirpipe.rounding import ceil_div
from mlirpipe.schedule.transform_ops import transform_op
from mlirpipe.sizes import typical

Groups = list[tuple[Axis, ...]]
"""For each dim of a tiled tensor, the axes of the output that it stands for."""


@transform_op("store_tile", results=1)
def store_tile(blocks: ir.Operation, threads: int, width: int = 1) -> ir.Operation:
    """Have a block's `threads` compute and store each tile of an `scf.forall`. Returns the loop.

    The elementwise ops between the loop and the kernel's result are done on the way. A tile of one
    dim gives each thread `width` neighbouring elements. Otherwise a tile has two dims, and a thread
    takes up to 16 bytes of a row.
    """
    tilings.require_width(width)
    with _replacing(blocks, threads) as (tiled, thread):
        for output in tiled.outputs:
            if len(tiled.sizes) == 1:
                mapping = Elements(tiled.task(output), threads, width)
                _emit_in_rounds(mapping, thread, tiled, threads * width)
            else:
                _store_matrix(tiled, output, thread)
    return tiled.loop


@transform_op("reduce_rows", results=1)
def reduce_rows(blocks: ir.Operation, threads: int, lanes: int, width: int = 1) -> ir.Operation:
    """As `mlirpipe.store_tile`, for a tile of whole rows. `lanes` threads share each row.

    Those threads read `width` elements at a time, and combine the row's reductions by shuffles.
    """
    with _replacing(blocks, threads) as (tiled, thread):
        for output in tiled.outputs:
            work = RowWork.of(tiled.task(output))
            if not work or work.rows != output.groups[0] or any(o.terms for o in tiled.offsets[1:]):
                raise UnreadableError("its tiles must be whole rows, whose reductions are shared")
            mapping = tilings.shared_rows(work, threads, lanes, width)
            _emit_in_rounds(mapping, thread, tiled, threads // lanes)
    return tiled.loop


@transform_op("transpose_tile", results=1)
def transpose_tile(blocks: ir.Operation, threads: int, width: int = 1) -> ir.Operation:
    """As `mlirpipe.store_tile`, where the input is contiguous along another dim than the output.

    The tile has those two dims, and goes through shared memory.
    """
    tilings.require_width(width)
    with _replacing(blocks, threads) as (tiled, thread):
        for output in tiled.outputs:
            mapping = map_elements(tiled.task(output), threads, width)
            dims = [
                (g, n, at)
                for g, n, at in zip(output.groups, tiled.sizes, tiled.offsets, strict=True)
                if g
            ]
            if not isinstance(mapping, Transposing) or [n for _, n, _ in dims] != mapping.tile:
                sides = f" of {mapping.tile}" if isinstance(mapping, Transposing) else ""
                raise UnreadableError(f"it must be a transposition, in tiles{sides}")
            mapping.emit_at(thread, {group[0]: offset for group, _, offset in dims})
    return tiled.loop


@dataclass(frozen=True)
class Output:
    """A buffer to write in place of `value`. Its `task` computes it from the loop's results."""

    value: ir.Value
    task: Task
    groups: Groups


class TiledResults:
    """The results of the loop over blocks, and what the kernel makes of them."""

    def __init__(self, blocks: ir.Operation, nest: Nest | None = None) -> None:
        if blocks.name != "scf.forall" or not blocks.results:
            raise UnreadableError("it is not an scf.forall on tensors")
        self.loop, self.nest = blocks, nest or Nest(blocks)
        self.terminator = body(blocks).operations[len(body(blocks).operations) - 1].operation
        self.insertions = [op.operation for op in body(self.terminator).operations]
        pieces = list(map(self.nest.slice_written_by, self.insertions))
        _, self.offsets, self.sizes = pieces[0]
        self._tiles = {
            self.nest.tensor(piece.whole): insertion.operands[0]
            for piece, insertion in zip(pieces, self.insertions, strict=True)
        }
        is_alike = all(piece[1:] == pieces[0][1:] for piece in pieces)
        if not is_alike or len(self._tiles) != len(blocks.results) or not self._covers(pieces[0]):
            raise UnreadableError("its tiles must cover each of its results once")
        fused = self._kernels_result()
        self.outputs = [fused] if fused else list(map(self._as_it_is, blocks.results))

    def _covers(self, piece: Slice) -> bool:
        trips: list[Axis] = []
        loops = list(self.nest.variables)[: len(self.loop.attributes["staticStep"])]
        for size, offset, side in zip(self.nest.shape(piece.whole), *piece[1:], strict=True):
            axis = next(iter(offset.axes), Axis(1))
            if offset != axis.index * side or axis.extent != (
                1 if side == size else ceil_div(size, side)
            ):
                return False
            trips += offset.axes
        return len(set(trips)) == len(trips) == sum(a.extent != 1 for a in loops)

    def _as_it_is(self, result: ir.Value) -> Output:
        tensor = self.nest.tensor(result)
        axes = list(map(Axis, tensor.shape))
        groups: Groups = [(axis,) if axis.extent != 1 else () for axis in axes]
        task = Task(
            Tensor(tensor.shape, tensor.dtype), sum(groups, ()), tensor.load(a.index for a in axes)
        )
        return Output(result, task, groups)

    def _kernels_result(self) -> Output | None:
        """The kernel's result, if each of its elements can be computed as a tile is stored."""
        ops = [op.operation for op in body(self.nest.kernel).operations]
        if len(ops[-1].operands) != 1:
            return None
        value = ops[-1].operands[0]
        try:
            tensor = self.nest.tensor(value)
        except UnreadableError:
            return None
        axes = list(map(Axis, tensor.shape))
        element = inlined(tensor.load(axis.index for axis in axes))
        loads = [load for load in find(element, Load) if load.tensor in self._tiles]
        sources = {getattr(load.tensor, "value", value).owner for load in find(element, Load)}
        later = ops[ops.index(self.loop) + 1 :]
        if find(element, Reduce) or len({load.address for load in loads}) != 1:
            return None
        if any(not isinstance(op, ir.Block) and op.operation in later for op in sources):
            return None
        task = Task(
            Tensor(tensor.shape, tensor.dtype), tuple(a for a in axes if a.extent != 1), element
        )
        groups = _groups_of(loads[0], task.axes)
        return None if groups is None else Output(value, task, groups)

    def task(self, output: Output, within: Sequence[Index] | None = None) -> Task:
        """The output's task, reading the tiles and not the loop's results, at indices `within`."""
        if within is None:
            positions = (
                ix.linearize([a.index for a in g], [a.extent for a in g]) for g in output.groups
            )
            within = [at - offset for at, offset in zip(positions, self.offsets, strict=True)]
        return self.task_of(output, [self.nest.element(t, within) for t in self._tiles.values()])

    def task_of(self, output: Output, elements: Sequence[Expr]) -> Task:
        """The output's task, with `elements` in place of its loads of the loop's results."""
        by_result = dict(zip(self._tiles, elements, strict=True))
        loads = (load for load in find(output.task.body, Load) if load.tensor in by_result)
        changes: dict[Expr, Expr] = {load: by_result[load.tensor] for load in loads}
        return replace(output.task, body=scalar.replace(output.task.body, changes))


def _groups_of(load: Load, axes: Sequence[Axis]) -> Groups | None:
    order = sorted(axes, key=lambda axis: -typical(load.address.terms.get(axis, 0)))
    if load.address != ix.linearize([a.index for a in order], [a.extent for a in order]):
        return None
    groups: Groups = []
    for size in load.tensor.shape:
        count = next((n for n in range(len(order) + 1) if extent(order[:n]) == size), None)
        if count is None:
            return None
        groups, order = [*groups, tuple(order[:count])], order[count:]
    return groups


@contextmanager
def _replacing(blocks: ir.Operation, threads: int) -> Iterator[tuple[TiledResults, Thread]]:
    """The code that is emitted inside takes the place of the loop's tensors."""
    tilings.require_block(threads)
    with blaming(blocks):
        tiled = TiledResults(blocks)
        with ir.InsertionPoint(blocks):
            buffers = [allocate(output.task.output) for output in tiled.outputs]
            flat = {
                o.task.output: flattened(b, o.task.output)
                for o, b in zip(tiled.outputs, buffers, strict=True)
            }
        with ir.InsertionPoint(tiled.terminator):
            thread = tiled.nest.thread(threads)
            thread.buffers.update(flat)
            yield tiled, thread
    hand_over(tiled, buffers, blocks)
    tiled.loop = _without_results(blocks)


def hand_over(tiled: TiledResults, buffers: Sequence[ir.Value], writer: ir.Operation) -> None:
    """Make what follows the loop read the `buffers` of `writer`, and the loop compute no tensor."""
    unused = [output.value.owner.operation for output in tiled.outputs] + tiled.nest.resolve_dims()
    for output, buffer in zip(tiled.outputs, buffers, strict=True):
        with ir.InsertionPoint.after(writer):
            output.value.replace_all_uses_with(as_type(as_tensor(buffer), output.value.type))
    erase_with_producers(*(op for op in unused if op != tiled.loop), *tiled.insertions)


def _without_results(old: ir.Operation) -> ir.Operation:
    count, block = len(old.results), body(old)
    attributes = {name: old.attributes[name] for name in old.attributes}
    segments = [*attributes["operandSegmentSizes"]][:-1]
    attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([*segments, 0])
    bounds, inits = list(old.operands)[:-count], list(old.operands)[-count:]
    new = ir.Operation.create(
        old.name, [], bounds, attributes, regions=1, ip=ir.InsertionPoint(old)
    )
    for init in reversed(inits):
        block.arguments[len(block.arguments) - 1].replace_all_uses_with(init)
        block.erase_argument(len(block.arguments) - 1)
    block.append_to(new.regions[0])
    erase_with_producers(old)
    return new.operation


def _emit_in_rounds(mapping: Mapping, thread: Thread, tiled: TiledResults, at_once: int) -> None:
    """Emit `mapping` in a loop over the tile's first dim, of which it does `at_once` a round."""
    side, offset = tiled.sizes[0], tiled.offsets[0]
    if offset.terms and side % at_once:
        raise UnreadableError(f"its tiles must be a multiple of the {at_once} that a block takes")
    rounds = ceil_div(side, at_once)

    def emit(number: Index, _: Values) -> Values:
        thread.block = offset // at_once + number
        mapping.emit(thread)
        if rounds != 1 and not isinstance(mapping, Elements):
            gpu.barrier()  # The next round uses the same shared memory.
        return []

    thread.loop(rounds, [], emit)


def _store_matrix(tiled: TiledResults, output: Output, thread: Thread) -> None:
    if any(side != 1 for side in tiled.sizes[:-2]):
        raise UnreadableError("only the last two dims of its tiles may be longer than 1")
    rows, columns = (
        side if offset.terms else tilings.padded(side, 1)
        for side, offset in zip(tiled.sizes[-2:], tiled.offsets[-2:], strict=True)
    )
    *_, row_axes, column_axes = output.groups
    tile = ResultTile(
        thread, (row_axes, column_axes), (tiled.offsets[-2], tiled.offsets[-1]), (rows, columns)
    )
    point: dict[Axis, Index] = {}
    for group, offset in zip(output.groups[:-2], tiled.offsets, strict=False):
        point |= axis_values(group, offset)
    within = [ix.constant(0)] * (len(tiled.sizes) - 2) + [tile.row.index, tile.column.index]
    tile.store(tiled.task(output, within), point)
