"""Finishes what a schedule of upstream's ops leaves of a kernel, once that is on buffers.

Only launches ever run, so each loop or op that is still on the host becomes one. An outermost
parallel loop goes to blocks, and the parallel loops inside it to threads.
"""

import math

from torch_mlir import ir
from torch_mlir.dialects import gpu, memref

from mlirpipe.gpu.launches import DEFAULT_THREADS, block_number
from mlirpipe.gpu.lowering import block_work
from mlirpipe.gpu.lowering.launch_buffers import place_buffers, replace
from mlirpipe.gpu.lowering.parallel_loops import (
    inline_iteration,
    is_over_warps,
    parallel_loops,
    trip_count,
)
from mlirpipe.gpu.mapping.integers import IntegerEmitter
from mlirpipe.gpu.steps.nest import Nest
from mlirpipe.gpu.tensor_maps import is_tensor_map
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import index as ix
from mlirpipe.index_ir.symbols import SizeEmitter, size_arguments
from mlirpipe.mlir.context import body, run_upstream, walk
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.passes.buffers import pass_by_address
from mlirpipe.passes.buffers.bufferize import Allocation, copy_with_linalg, size_reader
from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.runtime.gpu.specs import WARP_SIZE
from mlirpipe.sizes import Size

_MOST_THREADS = 1024
_TO_LOOPS = (
    "convert-linalg-to-parallel-loops",
    "scf-forall-to-parallel",
    "lower-vector-multi-reduction",
    "lower-vector-mask",
)
_ADDRESS = "mlirpipe.address"
_MMA = "nvgpu.mma.sync"
_HOST_OPS = ("gpu.launch", "gpu.launch_func", "func.call", "func.return", "memref.alloc")
_UNSHARED = ("linalg.", "memref.copy", "scf.forall", "scf.parallel")
_VIEWS = ("subview", "view", "cast", "reinterpret_cast", "collapse_shape", "expand_shape")
_WITHOUT_EFFECTS = (
    *("arith.", "math.", "index.", "ub.", "builtin.unrealized_conversion_cast"),
    *("affine.apply", "affine.min", "affine.max", "memref.dim", "memref.get_global"),
    *("vector.broadcast", "vector.step", "vector.create_mask", "vector.constant_mask"),
    *(f"memref.{name}" for name in _VIEWS),
)
"""Ops that may stay on the host. Any other counts as work, so that none is ever dropped."""


def launch_everything(kernel: ir.Operation) -> None:
    for launch in _unfinished_launches(kernel) if attrs.HAND_WRITTEN in kernel.attributes else ():
        _sink_views(launch)  # Its author has shared out its work.
        with launch.location:
            place_buffers(launch).attributes[attrs.SCHEDULED] = ir.UnitAttr.get()
    for op in _ops_of(kernel):
        if op.name == "scf.forall" and (threads := block_work.threads_in(op)):
            with op.location:
                _launch_blocks(op, threads)
    if not _work_of(kernel) and not _unfinished_launches(kernel):
        return
    is_opaque = attrs.OPAQUE in kernel.attributes
    if is_opaque:  # Nothing is known of its accesses, so it keeps their order.
        run_upstream(kernel, "buffer-hoisting", "buffer-loop-hoisting")
    else:
        run_upstream(kernel, "cse", "canonicalize")  # Drops the copies of tiles onto themselves.
        copy_with_linalg(kernel)
        run_upstream(kernel, *_TO_LOOPS)
    for op in _ops_of(kernel):
        if op.name == "memref.dealloc":
            op.erase()  # The caller owns the workspace.
        elif op.name == "memref.alloca":
            with ir.InsertionPoint(op), op.location:
                replace(op, memref.alloc(op.result.type, list(op.operands), []))
    for launch in _unfinished_launches(kernel):
        _sink_views(launch)
        block_work.finish_launch(launch, holds_block_buffers=bool(block_work.threads_in(launch)))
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


def _launch_blocks(loop: ir.Operation, threads: int) -> None:
    """Replace a loop over blocks, whose body already is one thread's code, by a launch."""
    nest = Nest(loop)
    extents = [axis.extent for axis in nest.variables]
    with ir.InsertionPoint(loop):
        launch = gpu.LaunchOp(
            (SizeEmitter().size(math.prod(extents)), 1, 1), (threads, 1, 1)
        ).operation
    with ir.InsertionPoint(body(launch)):
        emitter, count = IntegerEmitter(), math.prod(extents)
        number = emitter.bind(block_number(count), count)
        trips = ix.delinearize(number, extents)
        for (variable, step), trip in zip(nest.variables.values(), trips, strict=True):
            variable.replace_all_uses_with(emitter.address(trip * step))
        end = gpu.terminator()
    for op in list(body(loop).operations)[:-1]:
        op.move_before(end)
    loop.erase()
    if not any(op.name.startswith(_UNSHARED) for op in walk(launch)):
        launch.attributes[attrs.SCHEDULED] = ir.UnitAttr.get()
        place_buffers(launch)


def _launch_alone(op: ir.Operation) -> None:
    trips = trip_count(op, size_reader(op.parent))
    if not trips:
        block_work.finish_launch(_launch([op], op, 1, _threads_for([op])), holds_block_buffers=True)
    elif parallel_loops(inner := [each.operation for each in body(op).operations]) or walk(
        op, _MMA
    ):
        launch = _launch([op], op, trips, _threads_for(inner))
        inline_iteration(op, body(launch).arguments[0])
        block_work.finish_launch(launch, holds_block_buffers=True)
    else:
        blocks = ceil_div(trips, DEFAULT_THREADS)
        _launch([op], op, blocks, DEFAULT_THREADS)
        block_work.share_among_all_threads(op, blocks, DEFAULT_THREADS)


def _launch_together(kernel: ir.Operation, work: list[ir.Operation], is_serial: bool) -> None:
    """Launch all the work as one block, since its ops hand each other values outside memory."""
    *ops, terminator = _ops_of(kernel)
    if any(op.name in ("gpu.launch", "gpu.launch_func", "func.call") for op in ops):
        culprit = next((op for op in work if op.results), work[0])
        message = f"the schedule leaves {culprit.name} on the host, which cannot read GPU memory"
        raise LocatedError(message, origin_of(culprit))
    moved, reader = [], size_reader(kernel)
    for op in ops:
        found = Allocation.of(op.result, reader) if op.name == "memref.alloc" else None
        if found is None:
            moved.append(op)
        elif op.operands:  # The ops that work out its size move, so it gets others.
            with ir.InsertionPoint(op), op.location:
                buffer = pass_by_address.allocate(op.result.type, found.shape)
            for position, size in enumerate(buffer.owner.operands):
                op.operands[position] = size
            buffer.owner.erase()
    launch = _launch(moved, terminator, 1, 1 if is_serial else _threads_for(work))
    block_work.finish_launch(launch, holds_block_buffers=True)


def _threads_for(ops: list[ir.Operation]) -> int:
    """A block's size: a thread for each iteration of a mapped loop, or else the default at most."""

    def wanted(loop: ir.Operation) -> int:
        if is_over_warps(loop):
            return min(WARP_SIZE * (trip_count(loop) or 4), _MOST_THREADS)
        most = _MOST_THREADS if "mapping" in loop.attributes else DEFAULT_THREADS
        return min(round_up(trip_count(loop) or DEFAULT_THREADS, WARP_SIZE), most)

    loops = parallel_loops(ops)
    if any(walk(op, _MMA) for op in ops) and not any(map(is_over_warps, loops)):
        return WARP_SIZE
    return max(map(wanted, loops), default=1)


def _launch(
    ops: list[ir.Operation], place: ir.Operation, blocks: Size, threads: int
) -> ir.Operation:
    """Move `ops` into a new launch before `place`."""
    with ir.InsertionPoint(place), place.location:
        # Upstream's rewrite to `mma.sync` takes a thread's `x` for its lane.
        width = WARP_SIZE if any(walk(op, _MMA) for op in ops) else threads
        launch = gpu.LaunchOp(
            (SizeEmitter().size(blocks), 1, 1), (width, threads // width, 1)
        ).operation
        for op in ops:
            body(launch).append(op)
        gpu.terminator(ip=ir.InsertionPoint(body(launch)))
    _sink_views(launch)
    return launch


def pass_addresses(kernel: ir.Operation) -> None:
    """With run-time sizes, make launches take only those sizes and buffers of static shapes."""
    if not size_arguments(kernel):
        return
    reader = size_reader(kernel)
    for op in _ops_of(kernel):
        if (
            op.name == "memref.alloc"
            and op.operands
            and (found := Allocation.of(op.result, reader))
        ):
            uses = [(use.owner, use.operand_number) for use in op.result.uses]
            with ir.InsertionPoint.after(op), op.location:
                address = pass_by_address.address_of(op.result)
                address.owner.attributes[_ADDRESS] = ir.UnitAttr.get()
                view = pass_by_address.view_of(address, op.result.type, found.shape)
            for user, number in uses:
                user.operands[number] = view
    for launch in walk(kernel, "gpu.launch"):
        _sink_views(launch)


def _sink_views(launch: ir.Operation) -> None:
    """Copy into `launch` the host's ops that it uses, since it can be given only whole buffers."""
    host = launch.block
    copies: dict[ir.Value, ir.Value] = {}

    def inside(value: ir.Value) -> ir.Value:
        owner = value.owner
        if isinstance(owner, ir.Block) or owner.operation.block != host:
            return value
        if (
            not owner.name.startswith(_WITHOUT_EFFECTS)
            or _ADDRESS in owner.attributes
            or is_tensor_map(value)
        ):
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
            if (new := inside(operand)) is not operand:
                op.operands[position] = new
