"""The native loop that runs a table of kernels on the thread pool that torch has loaded."""

import ctypes
import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import llvmlite.binding as llvm
import torch
from llvmlite import ir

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
_library_numbers = itertools.count()


@functools.cache
def _jit() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


@functools.cache
def _openmp() -> dict[str, int]:
    # Looking through torch's own library finds the very libgomp that it uses.
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _OPENMP}


def _link(builder: llvm.JITLibraryBuilder, symbol: str) -> llvm.ResourceTracker:
    for name, address in _openmp().items():
        builder.import_symbol(name, address)
    builder.add_current_process().export_symbol(symbol)
    return builder.link(_jit(), f"mlirpipe{next(_library_numbers)}")


class LoadedKernel:
    """An object file, linked into this process for as long as this lives."""

    def __init__(self, code: bytes) -> None:
        self._library = _link(llvm.JITLibraryBuilder().add_object_img(code), CPU_ENTRY)
        self.address: int = self._library[CPU_ENTRY]


@functools.cache
def _team_library() -> llvm.ResourceTracker:
    _jit()
    return _link(llvm.JITLibraryBuilder().add_ir(_worker_module()), "worker")


@functools.cache
def job_runner() -> Callable[[int, int], None]:
    """A function of a job's address and a number of threads. It releases the GIL."""
    signature = ctypes.CFUNCTYPE(
        None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    )
    parallel, worker = signature(_openmp()["GOMP_parallel"]), _team_library()["worker"]
    return lambda job, threads: parallel(worker, job, threads, 0)


def _worker_module() -> ir.Module:
    """Every thread calls every kernel, with a barrier between. The first also reads the clock."""
    module = ir.Module()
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
    return module
