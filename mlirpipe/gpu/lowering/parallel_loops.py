"""Finds the parallel loops that upstream's tiling leaves, and deals out their iterations."""

import math

from torch_mlir import ir
from torch_mlir.dialects import scf

from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.shapes import as_sizes
from mlirpipe.index_ir.symbols import SizeEmitter
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body
from mlirpipe.rounding import ceil_div
from mlirpipe.sizes import Size, largest


def parallel_loops(ops: list[ir.Operation]) -> list[ir.Operation]:
    """The outermost parallel loops among and inside `ops`."""
    found = []
    for op in ops:
        inner = [each.operation for region in op.regions for block in region for each in block]
        found += [op] if is_parallel(op) else parallel_loops(inner)
    return found


def is_parallel(op: ir.Operation) -> bool:
    return op.name == "scf.parallel" and not op.results


def is_over_warps(loop: ir.Operation) -> bool:
    return "#gpu.warp<" in str(loop.attributes.get("mapping", ""))


def trip_count(op: ir.Operation, sizes: Reader | None = None) -> Size | None:
    """The iterations of `op`, if it is a parallel loop with constant bounds, or ones in `sizes`."""
    if not is_parallel(op):
        return None
    count: Size = 1
    reader = sizes or Reader()
    for bounds in _bounds(op):
        try:
            start, end, step = as_sizes(list(map(reader.index, bounds)))
        except UnreadableError:
            return None
        count *= largest(ceil_div(end - start, step), 0)
    return count


def _bounds(loop: ir.Operation) -> list[tuple[ir.Value, ir.Value, ir.Value]]:
    view = loop.opview
    return list(zip(view.lowerBound, view.upperBound, view.step, strict=True))


def constant_of(value: ir.Value) -> int | None:
    is_constant = getattr(value.owner, "name", "") == "arith.constant"
    return value.owner.attributes["value"].value if is_constant else None


def largest_tile(size: ir.Value) -> int:
    """The full size of a tile that upstream cut off at an edge, or 0 if it is not that."""
    name = getattr(size.owner, "name", "")
    if name == "affine.min":
        results = size.owner.attributes["map"].value.results
        return min((e.value for e in results if isinstance(e, ir.AffineConstantExpr)), default=0)
    if name not in ("tensor.dim", "memref.dim"):
        return 0
    tile, dim = size.owner.operands[0], constant_of(size.owner.operands[1])
    if getattr(tile.owner, "name", "") not in ("tensor.extract_slice", "memref.subview"):
        return 0
    if dim is None or not tile.type.is_dynamic_dim(dim):
        return 0
    sizes = tile.owner.operation.opview.sizes
    return largest_tile(sizes[sum(n < 0 for n in tile.type.shape[:dim])])


def _extents(loop: ir.Operation) -> list[ir.Value]:
    def extent(start: ir.Value, end: ir.Value, step: ir.Value) -> ir.Value:
        span = builder.binary("arith.maxsi", builder.binary("arith.subi", end, start), 0)
        padded = builder.binary("arith.addi", span, builder.binary("arith.subi", step, 1))
        return builder.binary("arith.divui", padded, step)

    return [extent(*bounds) for bounds in _bounds(loop)]


def inline_iteration(loop: ir.Operation, number: ir.Value) -> None:
    """Replace a parallel loop by its iteration `number`, counted with the last dim fastest."""
    dims = list(zip(body(loop).arguments, _bounds(loop), strict=True))
    with ir.InsertionPoint(loop):
        for (variable, (start, _, step)), extent in zip(
            dims[::-1], _extents(loop)[::-1], strict=True
        ):
            offset = builder.binary(
                "arith.muli", builder.binary("arith.remui", number, extent), step
            )
            variable.replace_all_uses_with(builder.binary("arith.addi", start, offset))
            number = builder.binary("arith.divui", number, extent)
    for op in list(body(loop).operations)[:-1]:
        op.move_before(loop)
    loop.erase()


def distribute(loop: ir.Operation, worker: ir.Value, workers: Size | ir.Value) -> ir.Operation:
    """Replace a parallel loop by one over the iterations that fall to `worker`."""
    with ir.InsertionPoint(loop):
        count = builder.index_constant(1)
        for extent in _extents(loop):
            count = builder.binary("arith.muli", count, extent)
        stride = workers if isinstance(workers, ir.Value) else SizeEmitter().size(workers)
        own = scf.ForOp(worker, count, stride)
    own.body.append(loop)
    scf.YieldOp([], ip=ir.InsertionPoint(own.body))
    inline_iteration(loop, own.induction_variable)
    return own.operation


def block_size(launch: ir.Operation) -> int:
    """The threads of a block, or 0 if that is not a constant."""
    view = launch.opview
    return math.prod(
        constant_of(n) or 0 for n in (view.blockSizeX, view.blockSizeY, view.blockSizeZ)
    )


def thread_position(launch: ir.Operation) -> tuple[ir.Value, ir.Value]:
    """A thread's number in its block, and the size of the block."""
    arguments = list(body(launch).arguments)
    number, count = arguments[3], arguments[9]
    for at, size in zip(arguments[4:6], arguments[10:12], strict=True):
        number = builder.binary("arith.addi", number, builder.binary("arith.muli", at, count))
        count = builder.binary("arith.muli", count, size)
    return number, count
