"""Makes the body of a launch right for a block of many threads.

Every thread runs all of that body. So what writes memory, and is the same in all threads, is shared
among them if it is a parallel loop, and otherwise left to the first. Barriers go around it.
"""

from torch_mlir import ir
from torch_mlir.dialects import gpu, memref, scf

from mlirpipe.gpu.mapping.thread import SHARED_ALIGNMENT, shared_space, shared_view
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import scalar
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.passes.bufferize import nbytes
from mlirpipe.runtime.rounding import ceil_div, round_up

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
    sizes = map(_constant, (view.blockSizeX, view.blockSizeY, view.blockSizeZ))
    is_shared = any(size != 1 for size in sizes)
    with launch.location:
        launch = _place_buffers(launch, holds_block_buffers and is_shared, is_shared)
        if is_shared:
            _share(body(launch), launch, _varying_values(launch))
    launch.attributes[attrs.SCHEDULED] = ir.UnitAttr.get()


def share_among_all_threads(loop: ir.Operation, blocks: int, threads: int) -> None:
    """Finish a launch that holds only this parallel loop."""
    launch = _place_buffers(loop.parent, holds_block_buffers=True, is_shared=True)
    block_id, _, _, thread_id, *_ = body(launch).arguments
    with ir.InsertionPoint(loop):
        first = builder.binary("arith.muli", block_id, threads)
        number = builder.binary("arith.addi", first, thread_id)
    _distribute(loop, number, blocks * threads)
    launch.attributes[attrs.SCHEDULED] = ir.UnitAttr.get()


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


def trip_count(op: ir.Operation) -> int | None:
    """The iterations of `op`, if it is a parallel loop with constant bounds."""
    if not _is_parallel(op):
        return None
    count = 1
    for bounds in _bounds(op):
        start, end, step = map(_constant, bounds)
        if start is None or end is None or step is None:
            return None
        count *= max(ceil_div(end - start, step), 0)
    return count


def _bounds(loop: ir.Operation) -> list[tuple[ir.Value, ir.Value, ir.Value]]:
    view = loop.opview
    return list(zip(view.lowerBound, view.upperBound, view.step, strict=True))


def _constant(value: ir.Value) -> int | None:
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


def _distribute(loop: ir.Operation, worker: ir.Value, workers: int | ir.Value) -> ir.Operation:
    """Replace a parallel loop by one over the iterations that fall to `worker`."""
    with ir.InsertionPoint(loop):
        count = builder.index_constant(1)
        for extent in _extents(loop):
            count = builder.binary("arith.muli", count, extent)
        stride = builder.index_constant(workers) if isinstance(workers, int) else workers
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


def _share(block: ir.Block, launch: ir.Operation, varying: set[ir.Value]) -> None:
    def varies(op: ir.Operation) -> bool:
        return any(operand in varying for operand in op.operands)

    for op in [op.operation for op in block.operations]:
        writes = walk(op, *_WRITES)
        if all(map(varies, writes)) or (varies(op) and op.name != "scf.for"):
            continue
        if op.name == "scf.for" and any(bound in varying for bound in list(op.operands)[:3]):
            continue
        is_uniform = not any(map(varies, walk(op))) and not walk(op, "gpu.barrier")
        if is_uniform and _is_parallel(op):
            with ir.InsertionPoint(op):
                number, count = _thread_number(launch)
            _between_barriers(_distribute(op, number, count))
        elif is_uniform and not op.results and not parallel_loops([op]):
            with ir.InsertionPoint(op):
                first = builder.compare("arith.cmpi", scalar.EQ, _thread_number(launch)[0], 0)
                branch = scf.IfOp(first)
            branch.then_block.append(op)
            scf.YieldOp([], ip=ir.InsertionPoint(branch.then_block))
            _between_barriers(branch.operation)
        elif op.regions and not op.name.startswith("memref."):
            for region in op.regions:
                for inner in region:
                    _share(inner, launch, varying)
        else:
            raise LocatedError(f"every thread of a block would repeat {op.name}", origin_of(op))


def _thread_number(launch: ir.Operation) -> tuple[ir.Value, ir.Value]:
    """A thread's position in its block, and the size of the block."""
    arguments = list(body(launch).arguments)
    number, count = arguments[3], arguments[9]
    for position, size in zip(arguments[4:6], arguments[10:12], strict=True):
        number = builder.binary("arith.addi", number, builder.binary("arith.muli", position, count))
        count = builder.binary("arith.muli", count, size)
    return number, count


def _between_barriers(op: ir.Operation) -> None:
    gpu.barrier(ip=ir.InsertionPoint(op))
    gpu.barrier(ip=ir.InsertionPoint.after(op))


# Buffers


def _place_buffers(
    launch: ir.Operation, holds_block_buffers: bool, is_shared: bool
) -> ir.Operation:
    """Put each buffer of a launch in shared or in a thread's own memory, since there is no heap."""
    inner = [op.operation for op in body(launch).operations]
    of_a_thread = {op for loop in parallel_loops(inner) for op in walk(loop, *_ALLOCATIONS)}
    old_size = launch.opview.dynamicSharedMemorySize
    start = used = 0 if old_size is None else round_up(_constant(old_size) or 0, SHARED_ALIGNMENT)
    for op in walk(launch, *_ALLOCATIONS):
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
                view = shared_view(kind.shape, kind.element_type, used)
                used += round_up(nbytes(kind), SHARED_ALIGNMENT)
                replace(op, view if view.type == kind else memref.memory_space_cast(kind, view))
            else:
                entry = ir.InsertionPoint.at_block_begin(body(launch))
                replace(op, memref.alloca(kind, [], [], alignment=16, ip=entry))
    return launch if used == start else _with_shared_bytes(launch, used)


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
