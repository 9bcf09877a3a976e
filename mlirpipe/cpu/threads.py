"""Turns a kernel into the code that each thread of a team runs."""

import math

from torch_mlir import ir
from torch_mlir.dialects import func, memref, scf

from mlirpipe.passes import builder
from mlirpipe.passes.bufferize import nbytes
from mlirpipe.passes.builder import binary, index_constant
from mlirpipe.passes.context import body, walk
from mlirpipe.passes.graph import scalar

BARRIER = "GOMP_barrier"
_CACHE_LINE = 64
_READS = (
    "memref.load",
    "vector.load",
    "vector.transfer_read",
    "vector.maskedload",
    "vector.gather",
)


def place_in_scratch(kernel: ir.Operation, scratch: ir.Value) -> int:
    """Put the buffers that loops allocate in the thread's own memory. Returns the bytes used."""
    used = 0
    for allocation in walk(kernel, "memref.alloc"):
        is_carried = any(use.owner.name == "scf.yield" for use in allocation.result.uses)
        if len(allocation.operands) > 0 or is_carried:
            continue
        with ir.InsertionPoint(allocation), allocation.location:
            view = memref.view(allocation.result.type, scratch, index_constant(used), [])
        used += -(-nbytes(view.type) // _CACHE_LINE) * _CACHE_LINE
        allocation.result.replace_all_uses_with(view)
        allocation.erase()
    return used


def share_work(kernel: ir.Operation, thread: ir.Value, threads: ir.Value) -> None:
    """Split each outermost `scf.forall` among the threads, and leave other work to the first."""
    *ops, terminator = (op.operation for op in body(kernel).operations)
    if any(op.results and (op.regions or op.name in _READS) for op in ops):
        # A value read from memory would differ between threads.
        return _only_on_first_thread(ops, thread, terminator)
    for position, op in enumerate(op for op in ops if not op.results):
        if position > 0:
            with ir.InsertionPoint(op), op.location:
                func.CallOp([], BARRIER, [])
        if op.name == "scf.forall" and _is_normalized(op):
            _split(op, thread, threads)
        else:
            _only_on_first_thread([op], thread, op)


def _only_on_first_thread(ops: list[ir.Operation], thread: ir.Value, place: ir.Operation) -> None:
    with ir.InsertionPoint(place), place.location:
        branch = scf.IfOp(builder.compare("arith.cmpi", scalar.EQ, thread, 0))
        end = scf.YieldOp([], ip=ir.InsertionPoint(branch.then_block))
    for op in ops:
        op.move_before(end)


def _is_normalized(loop: ir.Operation) -> bool:
    lower, step = (set(loop.attributes[name]) for name in ("staticLowerBound", "staticStep"))
    return len(loop.operands) == 0 and lower == {0} and step == {1}


def _split(loop: ir.Operation, thread: ir.Value, threads: ir.Value) -> None:
    """Each thread takes an equal run of the iterations in order, however they are nested."""
    *outer, inner = extents = list(loop.attributes["staticUpperBound"])
    with ir.InsertionPoint(loop), loop.location:
        first, last = (
            binary("arith.divui", binary("arith.muli", t, math.prod(extents)), threads)
            for t in (thread, binary("arith.addi", thread, 1))
        )
        one = index_constant(1)
        lines = scf.ForOp(
            binary("arith.divui", first, inner), binary("arith.ceildivui", last, inner), one
        )
        with ir.InsertionPoint(lines.body):
            line, positions = lines.induction_variable, []
            start = binary("arith.muli", line, inner)
            for extent in reversed(outer):
                positions.insert(0, binary("arith.remui", line, extent))
                line = binary("arith.divui", line, extent)
            low = binary("arith.maxsi", binary("arith.subi", first, start), 0)
            high = binary("arith.minsi", binary("arith.subi", last, start), inner)
            items = scf.ForOp(low, high, one)
            scf.YieldOp([])
        end = scf.YieldOp([], ip=ir.InsertionPoint(items.body))
    for old, new in zip(body(loop).arguments, [*positions, items.induction_variable], strict=True):
        old.replace_all_uses_with(new)
    for op in list(body(loop).operations)[:-1]:
        op.move_before(end)
    loop.erase()
