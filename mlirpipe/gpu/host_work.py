"""Finishes what a schedule of upstream's ops leaves of a kernel, once that is on buffers.

Only launches ever run, so each loop or op that is still on the host becomes one. An outermost
parallel loop goes to blocks, and the parallel loops inside it to threads.
"""

from torch_mlir import ir
from torch_mlir.dialects import gpu, memref

from mlirpipe.gpu import block_work
from mlirpipe.gpu.launches import DEFAULT_THREADS
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.mlir.context import body, run_upstream, walk
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.passes.bufferize import copy_with_linalg
from mlirpipe.runtime.gpu.specs import WARP_SIZE
from mlirpipe.runtime.rounding import ceil_div, round_up

_MOST_THREADS = 1024
_TO_LOOPS = (
    "convert-linalg-to-parallel-loops",
    "scf-forall-to-parallel",
    "lower-vector-multi-reduction",
    "lower-vector-mask",
)
_HOST_OPS = ("gpu.launch", "gpu.launch_func", "func.call", "func.return", "memref.alloc")
_VIEWS = ("subview", "view", "cast", "reinterpret_cast", "collapse_shape", "expand_shape")
_WITHOUT_EFFECTS = (
    *("arith.", "math.", "index.", "ub.", "builtin.unrealized_conversion_cast"),
    *("affine.apply", "affine.min", "affine.max", "memref.dim", "memref.get_global"),
    *("vector.broadcast", "vector.step", "vector.create_mask", "vector.constant_mask"),
    *(f"memref.{name}" for name in _VIEWS),
)
"""Any other op counts as work, so that none is ever dropped."""


def launch_everything(kernel: ir.Operation) -> None:
    if not _work_of(kernel) and not _unfinished_launches(kernel):
        return
    is_opaque = attrs.OPAQUE in kernel.attributes
    if is_opaque:  # Nothing is known of its accesses, so it keeps their order.
        run_upstream(kernel, "buffer-hoisting", "buffer-loop-hoisting")
    else:
        run_upstream(kernel, "cse", "canonicalize")  # Drops the copies of tiles onto themselves.
        copy_with_linalg(kernel)
        run_upstream(kernel, *_TO_LOOPS)
    for op in walk(kernel, "memref.dealloc"):
        op.erase()  # The caller owns the workspace.
    for op in _ops_of(kernel):
        if op.name == "memref.alloca":
            with ir.InsertionPoint(op), op.location:
                block_work.replace(op, memref.alloc(op.result.type, list(op.operands), []))
    for launch in _unfinished_launches(kernel):
        _sink_views(launch)
        block_work.finish_launch(launch)
    work = _work_of(kernel)
    for op in work:
        if inner := walk(op, "gpu.launch", "gpu.launch_func", "func.call"):
            message = f"{inner[0].name} cannot be inside {op.name}: a kernel's host code never runs"
            raise LocatedError(message, origin_of(op))
    if is_opaque or any(op.results for op in work):
        _launch_together(kernel, work, is_serial=is_opaque)
    else:
        for op in work:
            with op.location:
                _launch_alone(op)


def _ops_of(kernel: ir.Operation) -> list[ir.Operation]:
    return [op.operation for op in body(kernel).operations]


def _work_of(kernel: ir.Operation) -> list[ir.Operation]:
    ops = (op for op in _ops_of(kernel) if op.name not in _HOST_OPS)
    return [op for op in ops if not op.name.startswith(_WITHOUT_EFFECTS)]


def _unfinished_launches(kernel: ir.Operation) -> list[ir.Operation]:
    launches = (op for op in _ops_of(kernel) if op.name == "gpu.launch")
    return [launch for launch in launches if attrs.SCHEDULED not in launch.attributes]


def _launch_alone(op: ir.Operation) -> None:
    trips = block_work.trip_count(op)
    if not trips:
        block_work.finish_launch(_launch([op], op, 1, _threads_for([op])), holds_block_buffers=True)
    elif block_work.parallel_loops(inner := [each.operation for each in body(op).operations]):
        launch = _launch([op], op, trips, _threads_for(inner))
        block_work.inline_iteration(op, body(launch).arguments[0])
        block_work.finish_launch(launch, holds_block_buffers=True)
    else:
        blocks = ceil_div(trips, DEFAULT_THREADS)
        _launch([op], op, blocks, DEFAULT_THREADS)
        block_work.share_among_all_threads(op, blocks, DEFAULT_THREADS)


def _launch_together(kernel: ir.Operation, work: list[ir.Operation], is_serial: bool) -> None:
    """In one block, for work whose parts hand each other values that are not in memory."""
    *ops, terminator = _ops_of(kernel)
    if any(op.name in ("gpu.launch", "gpu.launch_func", "func.call") for op in ops):
        culprit = next((op for op in work if op.results), work[0])
        message = f"the schedule leaves {culprit.name} on the host, which cannot read GPU memory"
        raise LocatedError(message, origin_of(culprit))
    moved = [op for op in ops if op.name != "memref.alloc" or len(op.operands) > 0]
    launch = _launch(moved, terminator, 1, 1 if is_serial else _threads_for(work))
    block_work.finish_launch(launch, holds_block_buffers=True)


def _threads_for(ops: list[ir.Operation]) -> int:
    """A thread for each iteration that a schedule mapped to one; else at most the default."""

    def wanted(loop: ir.Operation) -> int:
        most = _MOST_THREADS if "mapping" in loop.attributes else DEFAULT_THREADS
        return min(round_up(block_work.trip_count(loop) or DEFAULT_THREADS, WARP_SIZE), most)

    return max(map(wanted, block_work.parallel_loops(ops)), default=1)


def _launch(
    ops: list[ir.Operation], place: ir.Operation, blocks: int, threads: int
) -> ir.Operation:
    """Move `ops` into a new launch before `place`."""
    with ir.InsertionPoint(place), place.location:
        launch = gpu.LaunchOp((blocks, 1, 1), (threads, 1, 1)).operation
        for op in ops:
            body(launch).append(op)
        gpu.terminator(ip=ir.InsertionPoint(body(launch)))
    _sink_views(launch)
    return launch


def _sink_views(launch: ir.Operation) -> None:
    """Copy into `launch` the host's ops that it uses, since it can be given only whole buffers."""
    host = launch.block
    copies: dict[ir.Value, ir.Value] = {}

    def inside(value: ir.Value) -> ir.Value:
        owner = value.owner
        if isinstance(owner, ir.Block) or owner.operation.block != host:
            return value
        if not owner.name.startswith(_WITHOUT_EFFECTS):
            return value
        if value not in copies:
            operands = list(map(inside, owner.operands))
            copy = owner.operation.clone(place)
            for position, operand in enumerate(operands):
                copy.operands[position] = operand
            copies.update(zip(owner.results, copy.results, strict=True))
        return copies[value]

    place = ir.InsertionPoint(body(launch).operations[0])
    for op in walk(launch)[1:]:
        for position, operand in enumerate(list(op.operands)):
            op.operands[position] = inside(operand)
