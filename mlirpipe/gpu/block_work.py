"""Makes the body of a launch right for a block of many threads.

Every thread runs all of that body. So what writes memory, and is the same in all threads, is shared
among them if it is a parallel loop, and otherwise left to the first. Barriers go around it.
"""

import itertools
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import gpu, memref, nvvm, scf

from mlirpipe.gpu.mapping.thread import SHARED_ALIGNMENT, shared_space, shared_view
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.attributes import UnreadableError
from mlirpipe.index_ir.reader import Reader
from mlirpipe.index_ir.shapes import as_sizes
from mlirpipe.index_ir.symbols import SizeEmitter
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.passes.bufferize import nbytes
from mlirpipe.runtime.gpu.specs import WARP_SIZE
from mlirpipe.runtime.rounding import ceil_div, round_up
from mlirpipe.runtime.sizes import Size, largest

_WRITES = (
    *("memref.store", "memref.atomic_rmw", "memref.generic_atomic_rmw", "affine.store"),
    *("vector.store", "vector.transfer_write", "vector.maskedstore", "vector.scatter"),
    "vector.compressstore",
)
_THREAD_IDS = ("gpu.thread_id", "gpu.lane_id", "gpu.subgroup_id", "gpu.global_id")
_ALLOCATIONS = ("memref.alloc", "memref.alloca")
_NVVM_SHARED_SPACE = "3 : i64"
_SHARED_SIZE_SEGMENT = 10
"""Among the operands of `gpu.launch`, it follows the tokens and three triples of sizes."""


def finish_launch(launch: ir.Operation, holds_block_buffers: bool = False) -> None:
    """With `holds_block_buffers`, a buffer outside the parallel loops serves the whole block."""
    view = launch.opview
    sizes = map(constant_of, (view.blockSizeX, view.blockSizeY, view.blockSizeZ))
    is_shared = any(size != 1 for size in sizes)
    with launch.location:
        launch = place_buffers(launch, holds_block_buffers and is_shared, is_shared)
        if is_shared:
            _share(body(launch), _Group(launch, is_warp=False), _varying_values(launch))
    launch.attributes[attrs.SCHEDULED] = ir.UnitAttr.get()


def share_among_all_threads(loop: ir.Operation, blocks: Size, threads: int) -> None:
    """Finish a launch that holds only this parallel loop."""
    launch = place_buffers(loop.parent, holds_block_buffers=True, is_shared=True)
    block_id, _, _, thread_id, *_ = body(launch).arguments
    with ir.InsertionPoint(loop):
        first = builder.binary("arith.muli", block_id, threads)
        number = builder.binary("arith.addi", first, thread_id)
    _distribute(loop, number, blocks * threads)
    launch.attributes[attrs.SCHEDULED] = ir.UnitAttr.get()


def threads_in(op: ir.Operation) -> int | None:
    """The size of the block that the steps of a schedule wrote the code in `op` for."""
    ids = (each.attributes for each in walk(op, "gpu.thread_id"))
    return next((each["upper_bound"].value for each in ids if "upper_bound" in each), None)


def replace(op: ir.Operation, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()


# Parallel loops


def parallel_loops(ops: list[ir.Operation]) -> list[ir.Operation]:
    """The outermost parallel loops among and inside `ops`."""
    found = []
    for op in ops:
        inner = [each.operation for region in op.regions for block in region for each in block]
        found += [op] if _is_parallel(op) else parallel_loops(inner)
    return found


def _is_parallel(op: ir.Operation) -> bool:
    return op.name == "scf.parallel" and not op.results


def trip_count(op: ir.Operation, sizes: Reader | None = None) -> Size | None:
    """The iterations of `op`, if it is a parallel loop with constant bounds, or ones in `sizes`."""
    if not _is_parallel(op):
        return None
    count, reader = 1, sizes or Reader()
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


def _distribute(loop: ir.Operation, worker: ir.Value, workers: Size | ir.Value) -> ir.Operation:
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


# Work that is the same in every thread


def _varying_values(launch: ir.Operation) -> set[ir.Value]:
    """The values that may differ between the threads of a block, private buffers included."""
    pending = list(body(launch).arguments)[3:6]
    pending += [op.results[0] for op in walk(launch, *_THREAD_IDS, "memref.alloca")]
    found = set(pending)
    while pending:
        for use in pending.pop().uses:
            user = use.owner.operation
            reached = list(user.results)
            reached += [a for region in user.regions for block in region for a in block.arguments]
            if user.name in ("scf.yield", "scf.condition"):
                reached += [*user.parent.results, *list(user.block.arguments)[1:]]
            pending += [value for value in reached if value not in found]
            found.update(reached)
    return found


@dataclass(frozen=True)
class _Group:
    """The threads that share some work: those of a block, or of a warp."""

    launch: ir.Operation
    is_warp: bool

    def position(self) -> tuple[ir.Value, ir.Value]:
        """A thread's number in the group, and the size of the group."""
        arguments = list(body(self.launch).arguments)
        number, count = arguments[3], arguments[9]
        for at, size in zip(arguments[4:6], arguments[10:12], strict=True):
            number = builder.binary("arith.addi", number, builder.binary("arith.muli", at, count))
            count = builder.binary("arith.muli", count, size)
        if self.is_warp:
            return builder.binary("arith.remui", number, WARP_SIZE), builder.index_constant(
                WARP_SIZE
            )
        return number, count

    def barrier(self, place: ir.InsertionPoint) -> None:
        with place:
            if self.is_warp:
                nvvm.bar_warp_sync(builder.constant(builder.element_type("i32"), -1))
            else:
                gpu.barrier()

    def between_barriers(self, op: ir.Operation) -> None:
        self.barrier(ir.InsertionPoint(op))
        self.barrier(ir.InsertionPoint.after(op))


def is_over_warps(loop: ir.Operation) -> bool:
    return "#gpu.warp<" in str(loop.attributes.get("mapping", ""))


def _share(block: ir.Block, group: _Group, varying: set[ir.Value]) -> None:
    def varies(op: ir.Operation) -> bool:
        return any(operand in varying for operand in op.operands)

    follows_barriers = False
    for op in [op.operation for op in block.operations]:
        writes, has_barrier = walk(op, *_WRITES), bool(walk(op, "gpu.barrier"))
        over_warps = not group.is_warp and any(map(is_over_warps, walk(op, "scf.parallel")))
        follows_barriers |= op.name == "scf.for" and has_barrier
        if over_warps and _is_parallel(op) and is_over_warps(op):
            _share(body(op), _Group(group.launch, is_warp=True), varying)
            with ir.InsertionPoint(op):
                warp, warps = (
                    builder.binary("arith.divui", n, WARP_SIZE) for n in group.position()
                )
            group.between_barriers(_distribute(op, warp, warps))
            continue
        if all(map(varies, writes)) and not over_warps:
            if follows_barriers and op.name == "vector.transfer_write":
                # Upstream hoists a write out of a loop, and so past the barrier that followed it.
                group.barrier(ir.InsertionPoint.after(op))
            continue
        if any(x in varying for x in list(op.operands)[: 3 if op.name == "scf.for" else None]):
            continue
        is_uniform = not any(map(varies, walk(op))) and not has_barrier
        if is_uniform and _is_parallel(op):
            with ir.InsertionPoint(op):
                number, count = group.position()
            group.between_barriers(_distribute(op, number, count))
        elif is_uniform and not op.results and not parallel_loops([op]):
            with ir.InsertionPoint(op):
                first = builder.compare("arith.cmpi", scalar.EQ, group.position()[0], 0)
                branch = scf.IfOp(first)
            branch.then_block.append(op)
            scf.YieldOp([], ip=ir.InsertionPoint(branch.then_block))
            group.between_barriers(branch.operation)
        elif op.regions and not op.name.startswith("memref."):
            for region in op.regions:
                for inner in region:
                    _share(inner, group, varying)
        else:
            raise LocatedError(f"every thread of a block would repeat {op.name}", origin_of(op))


# Buffers


def place_buffers(
    launch: ir.Operation, holds_block_buffers: bool = False, is_shared: bool = False
) -> ir.Operation:
    """Put each buffer of a launch in shared or in a thread's own memory, since there is no heap.

    Once a barrier has passed and all shared buffers so far are freed, later ones take their place.
    """
    inner = [op.operation for op in body(launch).operations]
    loops = parallel_loops(inner) if is_shared else []
    of_a_thread = {op for loop in loops for op in walk(loop, *_ALLOCATIONS)}
    old_size = launch.opview.dynamicSharedMemorySize
    start = used = most = 0 if old_size is None else constant_of(old_size) or 0
    live: set[ir.Value] = set()
    safe = _frees_after_barriers(inner)
    for op in walk(launch, *_ALLOCATIONS, "memref.dealloc"):
        if op.name == "memref.dealloc":
            if op in safe:
                live.discard(op.operands[0])
                used = used if live else start
            continue
        kind = op.result.type
        is_workgroup = str(kind.memory_space) in (str(shared_space()), _NVVM_SHARED_SPACE)
        is_of_block = holds_block_buffers and op not in of_a_thread
        # In a launch that came mapped, nothing says whether a heap buffer was meant to be shared.
        is_unclear = is_shared and not holds_block_buffers and op.name == "memref.alloc"
        if not kind.has_static_shape:
            raise LocatedError("a buffer inside a launch needs a constant size", origin_of(op))
        if (is_unclear and not is_workgroup) or (is_shared and is_workgroup and op in of_a_thread):
            message = "a block's buffers must be in workgroup memory, and a thread's be allocas"
            raise LocatedError(message, origin_of(op))
        with ir.InsertionPoint(op), op.location:
            if is_workgroup or is_of_block:
                wanted = op.attributes["alignment"].value if "alignment" in op.attributes else 1
                used = round_up(used, max(wanted, SHARED_ALIGNMENT))
                view = shared_view(kind.shape, kind.element_type, used)
                used += nbytes(kind)
                most = max(most, used)
                live.add(
                    view := view if view.type == kind else memref.memory_space_cast(kind, view)
                )
                replace(op, view)
            else:
                entry = ir.InsertionPoint.at_block_begin(body(launch))
                replace(op, memref.alloca(kind, [], [], alignment=16, ip=entry))
    for op in walk(launch, "memref.dealloc"):
        op.erase()
    return launch if most == start else _with_shared_bytes(launch, round_up(most, SHARED_ALIGNMENT))


def _frees_after_barriers(ops: list[ir.Operation]) -> list[ir.Operation]:
    found: list[ir.Operation] = []
    for before, op in itertools.pairwise(ops):
        if op.name == "memref.dealloc" and (before.name == "gpu.barrier" or before in found):
            found.append(op)
    return found


def _with_shared_bytes(launch: ir.Operation, count: int) -> ir.Operation:
    attributes = {name: launch.attributes[name] for name in launch.attributes}
    segments = list(attributes["operandSegmentSizes"])
    position = sum(segments[:_SHARED_SIZE_SEGMENT])
    operands = list(launch.operands)
    with ir.InsertionPoint(launch):
        size = builder.constant(builder.element_type("i32"), count)
        operands[position : position + segments[_SHARED_SIZE_SEGMENT]] = [size]
        segments[_SHARED_SIZE_SEGMENT] = 1
        attributes["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get(segments)
        new = ir.Operation.create("gpu.launch", [], operands, attributes, regions=1).operation
    body(launch).append_to(new.regions[0])
    launch.erase()
    return new
