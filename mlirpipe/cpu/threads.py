"""Turns a kernel into the code that each thread of a team runs."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.dialects import arith, func, memref, scf

from mlirpipe.errors import CompileError
from mlirpipe.index_ir import scalar
from mlirpipe.index_ir.symbols import SizeEmitter
from mlirpipe.mlir import builder
from mlirpipe.mlir.builder import binary, index_constant
from mlirpipe.mlir.context import body, walk
from mlirpipe.passes.bufferize import Allocation, size_reader
from mlirpipe.runtime.plan import CLAIMS_PER_THREAD
from mlirpipe.runtime.rounding import round_up
from mlirpipe.runtime.sizes import Size
from mlirpipe.schedule.transform_ops import transform_op

BARRIER = "GOMP_barrier"
_CACHE_LINE = 64
USUAL_CHUNKS = 24
_CHUNKS = "mlirpipe.chunks"
_NEIGHBOURS = 3
"""The threads whose leftover work a thread takes. More would only contend for the counters."""
_READS = (
    "llvm.load",
    "memref.load",
    "vector.load",
    "vector.transfer_read",
    "vector.maskedload",
    "vector.gather",
)


def place_in_scratch(kernel: ir.Operation, scratch: ir.Value) -> Size:
    """Put the buffers that loops allocate in the thread's own memory. Returns the bytes used."""
    used, reader = 0, size_reader(kernel)
    for op in walk(kernel, "memref.alloc"):
        is_carried = any(use.owner.name == "scf.yield" for use in op.result.uses)
        if is_carried or not (allocation := Allocation.of(op.result, reader)):
            continue
        with ir.InsertionPoint(op), op.location:
            view = memref.view(op.result.type, scratch, SizeEmitter().size(used), op.operands)
        used += round_up(allocation.nbytes, _CACHE_LINE)
        op.result.replace_all_uses_with(view)
        op.erase()
    return used


@dataclass(frozen=True)
class Team:
    """The arguments that tell a kernel which thread runs it."""

    thread: ir.Value
    threads: ir.Value
    claims: ir.Value
    """`CLAIMS_PER_THREAD` counters for each thread, all zero when the kernel starts."""

    @staticmethod
    def types() -> list[ir.Type]:
        # Only the address of the counters is passed, so their number need not be known.
        claims = ir.MemRefType.get([CLAIMS_PER_THREAD], builder.element_type("i64"))
        return [ir.IndexType.get(), ir.IndexType.get(), claims]

    @staticmethod
    def of_one() -> list[ir.Value]:
        """The arguments with which the calling thread runs a kernel alone."""
        claims = memref.alloc(Team.types()[-1], [], [])
        zero = builder.constant(claims.type.element_type, 0)
        for position in range(CLAIMS_PER_THREAD):
            memref.store(zero, claims, [index_constant(position)])
        return [index_constant(0), index_constant(1), claims]

    def counter(self, owner: ir.Value, loop: int) -> list[ir.Value]:
        """The memref and index that count how many of a thread's chunks of a loop are taken."""
        everyone = ir.MemRefType.get(
            [ir.ShapedType.get_dynamic_size()], self.claims.type.element_type
        )
        size = binary("arith.muli", self.threads, CLAIMS_PER_THREAD)
        counters = memref.reinterpret_cast(
            everyone, self.claims, [], [size], [], [0], everyone.shape, [1]
        )
        line = binary("arith.muli", owner, CLAIMS_PER_THREAD)
        return [counters, binary("arith.addi", line, loop % CLAIMS_PER_THREAD)]


@transform_op("split_work", consumes=False, keeps_handles=True)
def split_work(kernel: ir.Operation, chunks: int = USUAL_CHUNKS) -> None:
    """Cut each CPU thread's share of the kernel's loops into `chunks` pieces.

    Taking a piece costs an atomic add, and a thread that is done takes its neighbours' pieces.
    """
    if kernel.name != "func.func" or chunks < 1:
        raise CompileError("mlirpipe.split_work needs a function, and at least one chunk")
    kernel.attributes[_CHUNKS] = builder.integer_attribute(chunks)


def share_work(kernel: ir.Operation, team: Team) -> None:
    """Split each outermost `scf.forall` among the threads, and leave other work to the first."""
    *ops, terminator = (op.operation for op in body(kernel).operations)
    if any(op.results and (op.regions or op.name in _READS) for op in ops):
        # A value read from memory would differ between threads.
        return _only_on_first_thread(ops, team.thread, terminator)
    chunks = kernel.attributes[_CHUNKS].value if _CHUNKS in kernel.attributes else USUAL_CHUNKS
    for position, op in enumerate(op for op in ops if not op.results):
        if position > 0:
            with ir.InsertionPoint(op), op.location:
                func.CallOp([], BARRIER, [])
                counters, used = team.counter(team.thread, position - 1)
                memref.store(builder.constant(counters.type.element_type, 0), counters, [used])
        if op.name == "scf.forall" and _is_normalized(op):
            _share_loop(op, team, position, chunks)
        else:
            _only_on_first_thread([op], team.thread, op)


def _only_on_first_thread(ops: list[ir.Operation], thread: ir.Value, place: ir.Operation) -> None:
    with ir.InsertionPoint(place), place.location:
        branch = scf.IfOp(builder.compare("arith.cmpi", scalar.EQ, thread, 0))
        end = scf.YieldOp([], ip=ir.InsertionPoint(branch.then_block))
    for op in ops:
        op.move_before(end)


def _is_normalized(loop: ir.Operation) -> bool:
    lower, step = (set(loop.attributes[name]) for name in ("staticLowerBound", "staticStep"))
    return lower == {0} and step == {1}


def _share_loop(loop: ir.Operation, team: Team, number: int, most_chunks: int) -> None:
    """Each thread owns an equal run of the iterations, and takes it a chunk at a time.

    When it is done it takes what its neighbours have left, since cores seldom run equally fast.
    """
    index, i64, dynamic = ir.IndexType.get(), builder.element_type("i64"), iter(loop.operands)
    with ir.InsertionPoint(loop), loop.location:
        extents = [
            binary("arith.maxsi", next(dynamic), 0) if bound < 0 else index_constant(bound)
            for bound in loop.attributes["staticUpperBound"]
        ]
        total = functools.reduce(functools.partial(binary, "arith.muli"), extents)
        each = binary("arith.ceildivui", total, team.threads)
        chunks = binary("arith.minui", each, most_chunks)
        all_chunks = binary("arith.muli", chunks, team.threads)
        with _loop(0, binary("arith.minui", team.threads, 1 + _NEIGHBOURS)) as distance:
            owner = binary("arith.remui", binary("arith.addi", team.thread, distance), team.threads)
            counters, position = team.counter(owner, number)
            claiming = scf.WhileOp([index], [])
            with ir.InsertionPoint(claiming.before.blocks.append()):
                claim = memref.atomic_rmw(
                    arith.AtomicRMWKind.addi, builder.constant(i64, 1), counters, [position]
                )
                claim = builder.create("arith.index_cast", index, [claim])
                scf.condition(builder.compare("arith.cmpi", scalar.ULT, claim, chunks), [claim])
            claimed = claiming.after.blocks.append(index)
            with ir.InsertionPoint(claimed):
                chunk = binary(
                    "arith.addi", binary("arith.muli", owner, chunks), claimed.arguments[0]
                )
                first, last = (
                    binary("arith.divui", binary("arith.muli", edge, total), all_chunks)
                    for edge in (chunk, binary("arith.addi", chunk, 1))
                )
                _run_iterations(loop, extents, first, last)
                scf.yield_([])
    loop.erase()


def _run_iterations(
    loop: ir.Operation, extents: list[ir.Value], first: ir.Value, last: ir.Value
) -> None:
    """Moves the body of `loop` here. Only the start of each innermost run needs divisions."""
    *outer, inner = extents
    with _loop(binary("arith.divui", first, inner), binary("arith.ceildivui", last, inner)) as line:
        start = binary("arith.muli", line, inner)
        positions: list[ir.Value] = []
        for extent in reversed(outer):
            positions.insert(0, binary("arith.remui", line, extent))
            line = binary("arith.divui", line, extent)
        low = binary("arith.maxsi", binary("arith.subi", first, start), 0)
        with _loop(low, binary("arith.minsi", binary("arith.subi", last, start), inner)) as item:
            for old, new in zip(body(loop).arguments, [*positions, item], strict=True):
                old.replace_all_uses_with(new)
            for op in list(body(loop).operations)[:-1]:
                ir.InsertionPoint.current.insert(op.detach_from_parent())


@contextmanager
def _loop(start: ir.Value | int, end: ir.Value) -> Iterator[ir.Value]:
    start = index_constant(start) if isinstance(start, int) else start
    loop = scf.ForOp(start, end, index_constant(1))
    with ir.InsertionPoint(loop.body):
        yield loop.induction_variable
        scf.yield_([])
