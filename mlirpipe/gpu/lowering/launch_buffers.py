"""Finds memory for the buffers that are allocated inside a launch, where there is no heap."""

import itertools

from torch_mlir import ir
from torch_mlir.dialects import memref

from mlirpipe.gpu.lowering.parallel_loops import (
    block_size,
    constant_of,
    is_over_warps,
    largest_tile,
    parallel_loops,
    thread_position,
)
from mlirpipe.gpu.mapping.thread import SHARED_ALIGNMENT, shared_space, shared_view
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.passes.buffers.bufferize import nbytes
from mlirpipe.rounding import ceil_div, round_up
from mlirpipe.runtime.gpu.specs import WARP_SIZE

SAME_IN_A_WARP = "mlirpipe.same_in_a_warp"
"""Marks the op that computes a warp's number, which selects the buffer that its lanes share."""
_ALLOCATIONS = ("memref.alloc", "memref.alloca")
_NVVM_SHARED_SPACE = "3 : i64"
_SHARED_SIZE_SEGMENT = 10
"""The operand segment of `gpu.launch` that has its bytes of dynamic shared memory."""


def replace(op: ir.Operation, value: ir.Value) -> None:
    op.result.replace_all_uses_with(value)
    op.erase()


def place_buffers(
    launch: ir.Operation, holds_block_buffers: bool = False, is_shared: bool = False
) -> ir.Operation:
    """Put each buffer of a block or a warp in shared memory, and the others in a thread's own.

    Once a barrier has passed and all shared buffers so far are freed, later ones take their place.
    """
    inner = [op.operation for op in body(launch).operations]
    loops = parallel_loops(inner) if is_shared else []
    warp_loops = [loop for loop in loops if holds_block_buffers and is_over_warps(loop)]
    lane_loops = parallel_loops([op.operation for x in warp_loops for op in body(x).operations])
    of_a_warp = _allocations_in(warp_loops) - _allocations_in(lane_loops)
    of_a_thread = _allocations_in(loops) - of_a_warp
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
        kind = _full_tile(op)
        is_workgroup = str(kind.memory_space) in (str(shared_space()), _NVVM_SHARED_SPACE)
        is_of_block = holds_block_buffers and op not in of_a_thread
        # In a launch that came mapped, nothing says whether a heap buffer was meant to be shared.
        is_unclear = is_shared and not holds_block_buffers and op.name == "memref.alloc"
        if (is_unclear and not is_workgroup) or (is_shared and is_workgroup and op in of_a_thread):
            message = "a block's buffers must be in workgroup memory, and a thread's be allocas"
            raise LocatedError(message, origin_of(op))
        with ir.InsertionPoint(op), op.location:
            if is_workgroup or is_of_block:
                wanted = op.attributes["alignment"].value if "alignment" in op.attributes else 1
                used = round_up(used, max(wanted, SHARED_ALIGNMENT))
                first, size = builder.index_constant(used), nbytes(kind)
                if op in of_a_warp:
                    size = round_up(size, max(wanted, SHARED_ALIGNMENT))
                    warp = builder.binary("arith.divui", thread_position(launch)[0], WARP_SIZE)
                    warp.owner.attributes[SAME_IN_A_WARP] = ir.UnitAttr.get()
                    own = builder.binary("arith.muli", warp, size)
                    first = builder.binary("arith.addi", first, own)
                    size *= ceil_div(block_size(launch), WARP_SIZE)
                view = shared_view(kind.shape, kind.element_type, first)
                used += size
                most = max(most, used)
                view = view if view.type == kind else memref.memory_space_cast(kind, view)
                live.add(view := _with_shape_of(op, view))
            else:
                entry = ir.InsertionPoint.at_block_begin(body(launch))
                view = _with_shape_of(op, memref.alloca(kind, [], [], alignment=16, ip=entry))
        replace(op, view)
    for op in walk(launch, "memref.dealloc"):
        op.erase()
    return launch if most == start else _with_shared_bytes(launch, round_up(most, SHARED_ALIGNMENT))


def _allocations_in(loops: list[ir.Operation]) -> set[ir.Operation]:
    return {op for loop in loops for op in walk(loop, *_ALLOCATIONS)}


def _full_tile(allocation: ir.Operation) -> ir.Type:
    """The type of a buffer that is large enough for the allocation, ragged or not."""
    kind, bounds = allocation.result.type, map(largest_tile, allocation.operands)
    if kind.has_static_shape:
        return kind
    shape = [size if size >= 0 else next(bounds) for size in kind.shape]
    if not all(shape):
        raise LocatedError("a buffer inside a launch needs a constant size", origin_of(allocation))
    return ir.MemRefType.get(shape, kind.element_type, None, kind.memory_space)


def _with_shape_of(allocation: ir.Operation, full_tile: ir.Value) -> ir.Value:
    """The start of `full_tile`, as a dense buffer of the allocation's own shape."""
    kind = allocation.result.type
    if kind == full_tile.type:
        return full_tile
    sizes, (declared, _) = list(allocation.operands), kind.get_strides_and_offset()
    strides, stride, unread = [], builder.index_constant(1), list(sizes)
    for size, known in zip(kind.shape[::-1], declared[::-1], strict=True):
        strides += [stride] if known < 0 else []
        stride = builder.binary("arith.muli", stride, size if size >= 0 else unread.pop())
    return memref.reinterpret_cast(
        kind, full_tile, [], sizes, strides[::-1], [0], kind.shape, declared
    )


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
