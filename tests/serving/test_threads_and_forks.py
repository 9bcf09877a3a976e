"""Loaded and compiled programs among threads, forks and other users of OpenMP."""

import ctypes
import functools
import gc
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from eager import poisoned

import mlirpipe
from mlirpipe.mlir.context import new_context, walk
from mlirpipe.runtime import forks
from mlirpipe.runtime.cpu import linker

HANG_SECONDS = 120
LARGE, SMALL = (301, 1031), (4, 25)


def model(x):
    """Several kernels, so barriers, and an op that PyTorch runs on its own threads."""
    return torch.special.i0e(x.softmax(0) - x.mean()) + x.cumsum(0).exp2().clamp(max=3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("serving") / "model.mlp"
    compiled = mlirpipe.compile(model, (torch.randn(LARGE),))
    compiled(torch.randn(SMALL))
    compiled.save(path)
    return path


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def in_a_child(work):
    """The child's exit status: 0 if `work` returned, and -SIGALRM if it hung."""
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(HANG_SECONDS)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def threads_of_process():
    return len(os.listdir("/proc/self/task"))


def test_first_calls_from_several_threads_share_one_linker(saved, monkeypatch):
    made, start, x = [], threading.Barrier(4), torch.randn(LARGE)
    create = linker.llvm.create_lljit_compiler
    monkeypatch.setattr(linker, "_the_linker", functools.cache(linker._the_linker.__wrapped__))
    monkeypatch.setattr(
        linker.llvm, "create_lljit_compiler", lambda **kw: made.append(kw) or create(**kw)
    )

    def first_call(_):
        start.wait()
        return mlirpipe.load(saved)(x)

    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(first_call, range(4)):
            torch.testing.assert_close(result, model(x))
    assert made == [{"use_jit_link": True}]


@pytest.mark.parametrize("way", ["load", "compile", "torch.compile", "freeze"])
def test_a_child_calls_what_its_parent_has_called(way, saved, two_threads):
    x = torch.randn(LARGE)
    if way in ("load", "compile"):
        program = mlirpipe.load(saved) if way == "load" else mlirpipe.compile(model, (x,))
    else:
        torch._dynamo.reset()
        program = torch.compile(model, backend="mlirpipe", options={"freeze": way == "freeze"})
    expected = model(x)

    def call():
        with poisoned():
            torch.testing.assert_close(program(x), expected)
        assert threads_of_process() > 1, "it still has a team"

    call()
    assert in_a_child(lambda: (call(), os._exit(in_a_child(call)))) == 0
    call()


def test_a_child_imports_mlirpipe_after_torch_has_made_its_pool(saved):
    script = f"""
        import os, signal, torch
        torch.set_num_threads(2)
        x = torch.randn{LARGE}
        expected = torch.special.i0e(x.softmax(0) - x.mean()) + x.cumsum(0).exp2().clamp(max=3)
        for generation in range(2):
            if os.fork():
                os._exit(os.wait()[1] != 0)
            signal.alarm({HANG_SECONDS})
            import mlirpipe
            assert torch.allclose(mlirpipe.load({str(saved)!r})(x), expected, atol=1e-4)
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count(b"import mlirpipe before the fork") == 1


@pytest.mark.parametrize("held", ["linker", "llvm", "database"])
def test_a_lock_that_another_thread_holds_is_free_in_the_child(held, saved, tmp_path):
    from mlirpipe.records import database

    lock = {
        "linker": forks.native_state,
        "llvm": linker.llvm.ffi.lib._lock,
        "database": forks.databases,
    }[held]
    taken, forked = threading.Event(), threading.Event()

    def hold():
        with lock:
            taken.set()
            forked.wait(0.3)

    def work():
        mlirpipe.load(saved)(torch.randn(SMALL))
        database.Database(tmp_path / "new.db").create()

    gc.collect()  # So that the child has kernels to link.
    (holder := threading.Thread(target=hold)).start()
    taken.wait()
    status = in_a_child(work)
    forked.set()
    holder.join()
    assert status == 0


def test_a_small_program_starts_no_thread(two_threads):
    x = torch.randn(SMALL)
    compiled = mlirpipe.compile(lambda x: x.softmax(0) - x.mean(), (x,))

    def call():
        compiled(x)
        assert threads_of_process() == 1

    assert in_a_child(call) == 0


@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_one_thread_of_a_callers_parallel_region_calls_alone(shape, saved, two_threads):
    loaded, x, results, openmp = mlirpipe.load(saved), torch.randn(shape), [], forks.openmp()

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def region(_):
        if openmp.omp_get_thread_num() == 1:
            results.append(loaded(x))

    def call():
        with poisoned():
            openmp.GOMP_parallel(region, None, 2, 0)
        torch.testing.assert_close(results, [model(x)])

    assert in_a_child(call) == 0


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_kernels_use_an_openmp_that_was_preloaded(tmp_path):
    source = b"""
        int regions;
        void GOMP_parallel(void (*work)(void *), void *data) { regions++, work(data); }
        int omp_get_thread_num(void) { return 0; }
        int omp_get_num_threads(void) { return 1; }
    """
    library = tmp_path / "other.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, check=True)
    mlirpipe.compile(torch.exp, (torch.randn(LARGE),)).save(tmp_path / "exp.mlp")
    script = f"""
        import ctypes, torch, mlirpipe
        regions, x = ctypes.c_int.in_dll(ctypes.CDLL(None), "regions"), torch.randn{LARGE}
        torch.set_num_threads(2)
        loaded, expected = mlirpipe.load({str(tmp_path / "exp.mlp")!r}), x.exp()
        before = regions.value
        result = loaded(x)
        assert regions.value == before + 1 and torch.allclose(result, expected)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    subprocess.run(command, env=os.environ | {"LD_PRELOAD": str(library)}, check=True)


def test_dropped_kernels_are_unmapped(saved):
    def executable_bytes():
        rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [row[0].split("-") for row in rows if "x" in row[1] and len(row) == 5]
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    fixture = Path(__file__).parent.parent / "report" / "fixtures" / "v1-cpu.mlp"
    linker.linker()
    gc.collect()
    before = executable_bytes()
    for _ in range(3):
        loaded = mlirpipe.load(fixture)
        loaded(torch.tensor([3, 0, 6]), scale=0.5)
        assert executable_bytes() > before
        del loaded
        assert executable_bytes() == before


def test_an_interrupt_during_a_walk_stays_an_interrupt():
    from torch_mlir import ir

    module = ir.Module.parse("module {}\n" * 3000, new_context())
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(20):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                while True:
                    assert len(walk(module, "builtin.module")) == 3001
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
