"""Makes the body of a launch right for a block of many threads.

Every thread runs all of that body. So what writes memory, and is the same in all threads, is shared
among them if it is a parallel loop, and otherwise left to the first. Barriers go around it.
"""

from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import gpu, scf

from mlirpipe.gpu.lowering.launch_buffers import SAME_IN_A_WARP, place_buffers
from mlirpipe.gpu.lowering.parallel_loops import (
    block_size,
    distribute,
    is_over_warps,
    is_parallel,
    parallel_loops,
    thread_position,
)
from mlirpipe.gpu.mapping.thread import synchronize_warp
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import scalar
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.runtime.gpu.specs import WARP_SIZE
from mlirpipe.sizes import Size

_VALUE_FIRST, _VALUE_LAST = slice(1, None), slice(-1)
_WRITES = {
    **dict.fromkeys(("memref.store", "affine.store"), _VALUE_FIRST),
    **dict.fromkeys(("vector.store", "vector.transfer_write"), _VALUE_FIRST),
    **dict.fromkeys(("vector.maskedstore", "vector.scatter", "vector.compressstore"), _VALUE_LAST),
    **dict.fromkeys(("memref.atomic_rmw", "memref.generic_atomic_rmw"), slice(None)),
}
"""For each op that writes: operands such that, if none varies, all threads repeat one write."""
_THREAD_IDS = ("gpu.thread_id", "gpu.lane_id", "gpu.subgroup_id", "gpu.global_id")
_LOOP_BOUNDS = 3
"""The operands of `scf.for` that come before the values that it carries."""


def finish_launch(launch: ir.Operation, holds_block_buffers: bool = False) -> None:
    """Share out a launch's work. With `holds_block_buffers`, its outer buffers are the block's."""
    is_shared = block_size(launch) != 1
    with launch.location:
        launch = place_buffers(launch, holds_block_buffers and is_shared, is_shared)
        if is_shared:
            _share(body(launch), _Group(launch, is_warp=False), _varying_values(launch))
            refuse_leftover_loops(launch)
    launch.attributes[attrs.SCHEDULED] = ir.UnitAttr.get()


def share_among_all_threads(loop: ir.Operation, blocks: Size, threads: int) -> None:
    """Finish a launch that holds only this parallel loop."""
    launch = place_buffers(loop.parent, holds_block_buffers=True, is_shared=True)
    block_id, _, _, thread_id, *_ = body(launch).arguments
    with ir.InsertionPoint(loop):
        first = builder.binary("arith.muli", block_id, threads)
        number = builder.binary("arith.addi", first, thread_id)
    distribute(loop, number, blocks * threads)
    launch.attributes[attrs.SCHEDULED] = ir.UnitAttr.get()


def refuse_leftover_loops(launch: ir.Operation) -> None:
    """Refuse a parallel loop that is still unmapped: upstream would have each thread run it all.

    An `scf.parallel` with no mapping is by now the work of one thread, such as its tile's elements.
    """
    for loop in walk(launch, "scf.forall", "scf.parallel"):
        if loop.name == "scf.forall" or "mapping" in loop.attributes:
            mapping = loop.attributes.get("mapping", "no mapping")
            message = f"a parallel loop with {mapping} is left over inside the work of one thread"
            raise LocatedError(message, origin_of(loop))


def threads_in(op: ir.Operation) -> int | None:
    """The size of the block that the steps of a schedule wrote the code in `op` for."""
    ids = (each.attributes for each in walk(op, "gpu.thread_id"))
    return next((each["upper_bound"].value for each in ids if "upper_bound" in each), None)


def _varying_values(launch: ir.Operation) -> set[ir.Value]:
    """The values that may differ between the threads of a block, private buffers included."""
    pending = list(body(launch).arguments)[3:6]
    pending += [op.results[0] for op in walk(launch, *_THREAD_IDS, "memref.alloca")]
    found = set(pending)
    while pending:
        for use in pending.pop().uses:
            user = use.owner.operation
            reached = [] if SAME_IN_A_WARP in user.attributes else list(user.results)
            reached += [a for region in user.regions for block in region for a in block.arguments]
            if user.name == "scf.for" and use.operand_number >= _LOOP_BOUNDS:
                reached.remove(body(user).arguments[0])
            if user.name in ("scf.yield", "scf.condition"):
                reached += [*user.parent.results, *list(user.block.arguments)[1:]]
            pending += [value for value in reached if value not in found]
            found.update(reached)
    return found


def _is_uniform(op: ir.Operation, varying: set[ir.Value]) -> bool:
    """Whether any one thread could do `op` for the others. It may have private buffers."""
    inside = set(walk(op))

    def is_local(value: ir.Value) -> bool:
        owner = (value.owner.owner if isinstance(value.owner, ir.Block) else value.owner).operation
        if owner.name == "memref.alloca":
            return all(use.owner.operation in inside for use in value.uses)
        return owner in inside

    operands = (value for each in inside for value in each.operands if value in varying)
    return not walk(op, "gpu.barrier", *_THREAD_IDS) and all(map(is_local, operands))


@dataclass(frozen=True)
class _Group:
    """The threads that share some work: those of a block, or of a warp."""

    launch: ir.Operation
    is_warp: bool

    def position(self) -> tuple[ir.Value, ir.Value]:
        """A thread's number in the group, and the size of the group."""
        number, count = thread_position(self.launch)
        if self.is_warp:
            return builder.binary("arith.remui", number, WARP_SIZE), builder.index_constant(
                WARP_SIZE
            )
        return number, count

    def barrier(self, place: ir.InsertionPoint) -> None:
        with place:
            if self.is_warp:
                synchronize_warp()
            else:
                gpu.barrier()

    def between_barriers(self, op: ir.Operation) -> None:
        self.barrier(ir.InsertionPoint(op))
        self.barrier(ir.InsertionPoint.after(op))


def _share(block: ir.Block, group: _Group, varying: set[ir.Value]) -> None:
    def varies(op: ir.Operation, operands: slice) -> bool:
        return any(operand in varying for operand in list(op.operands)[operands])

    follows_barriers = False
    for op in [op.operation for op in block.operations]:
        over_warps = not group.is_warp and any(map(is_over_warps, walk(op, "scf.parallel")))
        follows_barriers |= op.name == "scf.for" and bool(walk(op, "gpu.barrier"))
        if over_warps and is_parallel(op) and is_over_warps(op):
            _share(body(op), _Group(group.launch, is_warp=True), varying)
            with ir.InsertionPoint(op):
                warp, warps = (
                    builder.binary("arith.divui", n, WARP_SIZE) for n in group.position()
                )
            group.between_barriers(distribute(op, warp, warps))
            continue
        has_work_to_share = over_warps or any(_is_uniform(x, varying) for x in parallel_loops([op]))
        if not has_work_to_share and all(varies(w, _WRITES[w.name]) for w in walk(op, *_WRITES)):
            if follows_barriers and op.name == "vector.transfer_write":
                # Upstream hoists a write out of a loop, and so past the barrier that followed it.
                group.barrier(ir.InsertionPoint.after(op))
            continue
        if op.regions and varies(op, slice(_LOOP_BOUNDS if op.name == "scf.for" else None)):
            continue  # Each thread takes its own way through it.
        is_uniform = _is_uniform(op, varying)
        if is_uniform and is_parallel(op):
            with ir.InsertionPoint(op):
                number, count = group.position()
            group.between_barriers(distribute(op, number, count))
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
