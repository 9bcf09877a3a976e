"""The native loop that runs a table of kernels on the thread pool that torch has loaded."""

import ctypes
import functools
import itertools
import weakref

import llvmlite.binding as llvm
import torch  # noqa: F401 - loads the libgomp that kernels link with
from llvmlite import ir

from mlirpipe.runtime import forks
from mlirpipe.runtime.plan import CLAIMS_PER_THREAD, CPU_ENTRY

STEPS, SCRATCH, SCRATCH_STRIDE, CLAIMS, CLOCK, FIRST_STEP = range(6)
"""A job is an array of 64-bit words: these, then for each step its code and its pointer table."""

_OPENMP = (
    "GOMP_parallel",
    "GOMP_barrier",
    "omp_get_thread_num",
    "omp_get_num_threads",
    "omp_get_wtime",
)
_I32, _I64, _POINTER, _VOID = ir.IntType(32), ir.IntType(64), ir.PointerType(), ir.VoidType()


class Team:
    """The process's linker, and the loop that runs kernels. `team()` gives the only one."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        # JITLink keeps an object in one block. The older linker maps code and constants apart,
        # and aborts if they land more than 2 GB from each other.
        self._jit = llvm.create_lljit_compiler(use_jit_link=True)
        library = forks.openmp()
        assert library is not None
        self._openmp = {name: ctypes.cast(library[name], ctypes.c_void_p).value for name in _OPENMP}
        self._numbers = itertools.count()
        self._kernels = weakref.WeakValueDictionary[bytes, llvm.ResourceTracker]()
        self._loop = self._link(llvm.JITLibraryBuilder().add_ir(_team_module()), "run_job")
        self._run_job = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint)(
            self._loop["run_job"]
        )

    def load(self, code: bytes) -> llvm.ResourceTracker:
        """Link a kernel's object file. It stays in the process for as long as the result lives."""
        with forks.native_state:
            kernel = self._kernels.get(code)
            if kernel is None:
                builder = llvm.JITLibraryBuilder().add_object_img(code)
                kernel = self._kernels[code] = self._link(builder, CPU_ENTRY)
            return kernel

    def run(self, job_address: int, threads: int) -> None:
        """Run a job, with the GIL released."""
        if threads > 1:
            forks.avoid_dead_pool()
        self._run_job(job_address, threads)

    def _link(self, builder: llvm.JITLibraryBuilder, symbol: str) -> llvm.ResourceTracker:
        for name, address in self._openmp.items():
            builder.import_symbol(name, address)
        builder.add_current_process().export_symbol(symbol)
        return builder.link(self._jit, f"mlirpipe{next(self._numbers)}")


_the_team = functools.cache(Team)


def team() -> Team:
    # Unlocked, two threads could each make one, and the loser's code would be freed as it ran.
    with forks.native_state:
        return _the_team()


def _team_module() -> ir.Module:
    """`run_job(job, threads)` opens a parallel region, unless the calling thread can do it all."""
    module = ir.Module()
    worker = _define_worker(module)
    run_job = ir.Function(module, ir.FunctionType(_VOID, [_POINTER, _I32]), "run_job")
    code, (job, threads) = ir.IRBuilder(run_job.append_basic_block()), run_job.args
    # Inside a caller's region, a kernel's barriers would wait for the caller's other threads.
    callers = code.call(module.globals["omp_get_num_threads"], [])
    is_alone = code.and_(*(code.icmp_unsigned("==", n, _I32(1)) for n in (threads, callers)))
    with code.if_else(is_alone) as (alone, together):
        with alone:
            code.call(worker, [job])
        with together:
            signature = ir.FunctionType(_VOID, [worker.type, _POINTER, _I32, _I32])
            parallel = ir.Function(module, signature, "GOMP_parallel")
            code.call(parallel, [worker, job, threads, _I32(0)])
    code.ret_void()
    return module


def _define_worker(module: ir.Module) -> ir.Function:
    """Every thread calls every kernel, with a barrier between. The first also reads the clock."""
    worker = ir.Function(module, ir.FunctionType(_VOID, [_POINTER]), "worker")
    start, loop, run, done = (worker.append_basic_block() for _ in range(4))
    code = ir.IRBuilder(start)

    def call(name: str, result: ir.Type) -> ir.Value:
        return code.call(ir.Function(module, ir.FunctionType(result, []), name), [])

    def word(position: ir.Value) -> ir.Value:
        return code.load(code.gep(worker.args[0], [position], source_etype=_I64), typ=_I64)

    thread, threads = (code.zext(call(name, _I32), _I64) for name in _OPENMP[2:4])
    steps, clock = word(_I64(STEPS)), word(_I64(CLOCK))
    scratch = code.add(word(_I64(SCRATCH)), code.mul(thread, word(_I64(SCRATCH_STRIDE))))
    keeps_time = code.and_(
        code.icmp_unsigned("!=", clock, _I64(0)), code.icmp_unsigned("==", thread, _I64(0))
    )
    code.branch(loop)

    code.position_at_end(loop)
    step = code.phi(_I64)
    step.add_incoming(_I64(0), start)
    with code.if_then(keeps_time):
        reading = code.gep(code.inttoptr(clock, _POINTER), [step], source_etype=ir.DoubleType())
        code.store(call("omp_get_wtime", ir.DoubleType()), reading)
    code.cbranch(code.icmp_unsigned("<", step, steps), run, done)

    code.position_at_end(run)
    row = code.add(code.mul(step, _I64(2)), _I64(FIRST_STEP))
    kernel = code.inttoptr(word(row), ir.FunctionType(_VOID, [_I64] * 5).as_pointer())
    # Steps take turns with two sets of counters, so that the idle set can be cleared with no race.
    line = ir.VectorType(_I64, CLAIMS_PER_THREAD)
    busy, idle = (code.mul(code.and_(n, _I64(1)), threads) for n in (step, code.not_(step)))
    claims = code.inttoptr(word(_I64(CLAIMS)), _POINTER)
    code.store(
        ir.Constant(line, None), code.gep(claims, [code.add(idle, thread)], source_etype=line)
    )
    counters = code.ptrtoint(code.gep(claims, [busy], source_etype=line), _I64)
    code.call(kernel, [word(code.add(row, _I64(1))), scratch, thread, threads, counters])
    call("GOMP_barrier", _VOID)
    step.add_incoming(code.add(step, _I64(1)), run)
    code.branch(loop)

    code.position_at_end(done)
    code.ret_void()
    return worker
