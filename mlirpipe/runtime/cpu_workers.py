"""What each thread runs, as LLVM IR: the loop over a job's kernels, which shares out their work.

A job is an array of 64-bit words: a header, then a row for each phase of each step.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from mlirpipe.runtime.plan import CLAIMS_PER_THREAD

ROWS, SCRATCH, SCRATCH_STRIDE, COUNTERS, COUNTER_BYTES, CLOCK, FIRST_ROW = range(7)
CODE, TABLE, PHASE, CHUNKS, FOLLOWS, ROW_WORDS = range(6)
"""The words of a row. It starts once the first `FOLLOWS` rows are done.

A kernel that shares out its own work has no `CHUNKS`, and as its `PHASE`, a number of its own.
"""
IMPORTS = (
    *("GOMP_parallel", "GOMP_barrier"),
    *("omp_get_thread_num", "omp_get_num_threads", "omp_get_wtime"),
)

_NEIGHBOURS = 3
"""The threads whose leftover work a thread takes at once. More would contend for the counters."""
_PATIENCE = 256
"""Spins, of some tens of nanoseconds, after which a waiting thread looks for anyone's work."""
_SPINS_PER_YIELD = 4096
_DONE = -1

_I32, _I64, _POINTER, _VOID = ir.IntType(32), ir.IntType(64), ir.PointerType(), ir.VoidType()


def counter_bytes(rows: int, rows_without_chunks: int) -> int:
    """Whole cache lines. A job has these for each thread, and once more for the rows' progress."""
    return (rows // CLAIMS_PER_THREAD + 1 + rows_without_chunks) * CLAIMS_PER_THREAD * 8


class _Code(ir.IRBuilder):
    """The body of a new function, whose first argument is the job."""

    def __init__(self, module: ir.Module, name: str, *others: ir.Type) -> None:
        function = ir.Function(module, ir.FunctionType(_VOID, [_POINTER, *others]), name)
        super().__init__(function.append_basic_block())
        self.job, *self.arguments = function.args

    def run(self, name: str, result: ir.Type = _VOID, *operands: ir.Value) -> ir.Value:
        if name not in self.module.globals:
            ir.Function(self.module, ir.FunctionType(result, [v.type for v in operands]), name)
        return self.call(self.module.globals[name], operands)

    def team(self) -> tuple[ir.Value, ir.Value]:
        """This thread's number, and how many there are."""
        thread, threads = (self.zext(self.run(name, _I32), _I64) for name in IMPORTS[2:4])
        return thread, threads

    def word(self, position: int, row: ir.Value | None = None) -> ir.Value:
        at = _I64(position)
        if row is not None:
            at = self.add(self.mul(row, _I64(ROW_WORDS)), _I64(FIRST_ROW + position))
        return self.load(self.gep(self.job, [at], source_etype=_I64), typ=_I64)

    def cell(self, array: int, position: ir.Value) -> ir.Value:
        """In the array whose address is that word of the header."""
        return self.gep(self.inttoptr(self.word(array), _POINTER), [position], source_etype=_I64)

    def counter(self, owner: ir.Value, row: ir.Value) -> ir.Value:
        lines = self.add(self.udiv(self.word(ROWS), _I64(CLAIMS_PER_THREAD)), _I64(1))
        start = self.mul(self.mul(owner, lines), _I64(CLAIMS_PER_THREAD))
        return self.cell(COUNTERS, self.add(start, row))

    def kernel(self, row: ir.Value, thread: ir.Value, *share: ir.Value) -> ir.Value:
        entry = self.inttoptr(self.word(CODE, row), ir.FunctionType(_I64, [_I64] * 5).as_pointer())
        scratch = self.add(self.word(SCRATCH), self.mul(thread, self.word(SCRATCH_STRIDE)))
        return self.call(entry, [self.word(TABLE, row), scratch, *share])

    def read_clock(self, position: ir.Value) -> None:
        with self.if_then(self.test(self.word(CLOCK), "!=", 0)):
            self.store(self.run("omp_get_wtime", ir.DoubleType()), self.cell(CLOCK, position))

    def finish(self, row: ir.Value, threads: ir.Value) -> None:
        self.read_clock(self.add(row, _I64(1)))
        self.atomic_rmw("xchg", self.counter(threads, row), _I64(_DONE), "release")

    def test(self, left: ir.Value, relation: str, right: ir.Value | int) -> ir.Value:
        return self.icmp_signed(
            relation, left, left.type(right) if isinstance(right, int) else right
        )

    def least(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.select(self.test(left, "<", right), left, right)

    def variable(self) -> ir.Value:
        """A cell that starts at zero."""
        with self.goto_entry_block():
            cell = self.alloca(_I64)
        self.store(_I64(0), cell)
        return cell

    @contextmanager
    def counting(self, start: ir.Value, end: ir.Value | None = None) -> Iterator[ir.Value]:
        """A loop, which `leave_if` can end."""
        before, (head, after) = self.block, (self.append_basic_block() for _ in range(2))
        self.branch(head)
        self.position_at_end(head)
        count, outer, self._after = self.phi(_I64), getattr(self, "_after", None), after
        if end is not None:
            self.leave_if(self.test(count, ">=", end))
        yield count
        count.add_incoming(start, before)
        count.add_incoming(self.add(count, _I64(1)), self.block)
        self.branch(head)
        self.position_at_end(after)
        self._after = outer

    def leave_if(self, condition: ir.Value) -> None:
        self.cbranch(condition, self._after, rest := self.append_basic_block())
        self.position_at_end(rest)


def team_module() -> ir.Module:
    """`run_job(job, threads)` opens a parallel region, unless the calling thread can do it all."""
    worker = _define_worker(module := ir.Module())
    code = _Code(module, "run_job", _I32)
    (threads,) = code.arguments
    code.run("memset", _POINTER, code.cell(COUNTERS, _I64(0)), _I32(0), code.word(COUNTER_BYTES))
    code.read_clock(_I64(0))
    # Inside a caller's region, the caller's other threads would be taken for this job's.
    is_alone = code.and_(code.test(threads, "==", 1), code.test(code.team()[1], "==", 1))
    with code.if_else(is_alone) as (alone, together):
        with alone:
            code.call(worker, [code.job])
        with together:
            code.run("GOMP_parallel", _VOID, worker, code.job, threads, _I32(0))
    code.ret_void()
    return module


def _define_worker(module: ir.Module) -> ir.Function:
    """A thread waits for work to be done, never for another thread, which may not be running."""
    take, code = _define_taking(module), _Code(module, "worker")
    (thread, threads), rows, finished = code.team(), code.word(ROWS), code.variable()
    with code.counting(_I64(0), rows) as row:
        is_timed = code.test(code.word(CLOCK), "!=", 0)
        needed = code.select(is_timed, row, code.word(FOLLOWS, row))
        with code.counting(code.load(finished), needed) as earlier:
            with code.counting(_I64(1)) as spins:
                progress = code.load_atomic(code.counter(threads, earlier), "acquire", 8, typ=_I64)
                code.leave_if(code.test(progress, "==", _DONE))
                code.run("llvm.x86.sse2.pause")
                with code.if_then(code.test(spins, "==", _PATIENCE)):
                    code.call(take, [code.job, earlier, thread, threads, threads])
                with code.if_then(code.test(code.urem(spins, _I64(_SPINS_PER_YIELD)), "==", 0)):
                    code.run("sched_yield", _I32)
            code.store(code.add(earlier, _I64(1)), finished)
        code.call(
            take, [code.job, row, thread, threads, code.least(threads, _I64(1 + _NEIGHBOURS))]
        )
    code.ret_void()
    return code.function


def _define_taking(module: ir.Module) -> ir.Function:
    """Each thread owns an equal run of a row's iterations, which are taken a chunk at a time.

    This does what is left of the runs of so many `owners`, starting with the thread's own.
    """
    code = _Code(module, "take", *[_I64] * 4)
    row, thread, threads, owners = code.arguments
    phase, progress, taken = code.word(PHASE, row), code.counter(threads, row), code.variable()
    with code.if_then(code.test(code.word(CHUNKS, row), "==", 0)):
        _run_in_step(code, row, thread, threads)
        code.ret_void()
    with code.if_then(code.test(threads, "==", 1)):
        code.kernel(row, thread, phase, _I64(0), _I64(2**63 - 1))
        code.finish(row, threads)
        code.ret_void()
    total = code.kernel(row, thread, phase, _I64(0), _I64(0))
    each = code.add(code.udiv(total, threads), _I64(1))
    chunks = code.least(each, code.word(CHUNKS, row))
    everyone = code.mul(chunks, threads)
    with code.counting(_I64(0), owners) as distance:
        owner = code.urem(code.add(thread, distance), threads)
        counter = code.counter(owner, row)
        with code.counting(_I64(0)):
            claim = code.atomic_rmw("add", counter, _I64(1), "monotonic")
            code.leave_if(code.test(claim, ">=", chunks))
            chunk = code.add(code.mul(owner, chunks), claim)
            edges = (chunk, code.add(chunk, _I64(1)))
            code.kernel(
                row, thread, phase, *(code.udiv(code.mul(e, total), everyone) for e in edges)
            )
            code.store(code.add(code.load(taken), _I64(1)), taken)
    with code.if_then(code.test(count := code.load(taken), ">", 0)):
        before = code.atomic_rmw("add", progress, count, "acq_rel")
        with code.if_then(code.test(code.add(before, count), "==", everyone)):
            code.finish(row, threads)
    code.ret_void()
    return code.function


def _run_in_step(code: _Code, row: ir.Value, thread: ir.Value, threads: ir.Value) -> None:
    """Every thread calls the kernel, with counters that follow all the others."""
    own = code.mul(code.mul(code.word(PHASE, row), threads), _I64(CLAIMS_PER_THREAD))
    claims = code.ptrtoint(code.counter(code.add(threads, _I64(1)), own), _I64)
    code.kernel(row, thread, thread, threads, claims)
    code.run("GOMP_barrier")
    with code.if_then(code.test(thread, "==", 0)):
        code.read_clock(code.add(row, _I64(1)))
    code.atomic_rmw("xchg", code.counter(threads, row), _I64(_DONE), "release")
