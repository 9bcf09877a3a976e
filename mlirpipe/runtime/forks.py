"""Keeps a forked child from waiting for threads that only its parent has.

`fork` copies one thread. libgomp would wait for ever for the rest of that thread's pool, and so
would anything that wants a lock which another thread held. This module loads no library itself,
so `import mlirpipe` can install it.
"""

import ctypes
import os
import sys
import threading
import warnings
from pathlib import Path

_OMP_PAUSE_SOFT = 1
_PF_FORKNOEXEC = 0x40
"""Linux's flag for a process that was forked and has not called `exec` since."""
_FLAGS_FIELD = 6
"""Where the flags are in /proc/PID/stat, counted from after the command's name."""

_checked_process: int | None = None
"""The process whose main thread is known not to use a dead pool."""
_held_for_fork = threading.local()


def fork_safe_lock() -> "threading.RLock":
    """A lock for a module's globals, which a fork waits for, so a child never finds it held.

    A fork takes the latest lock first, so make a lock after those that are taken inside it,
    among them the locks of `logging` and `concurrent.futures.thread`.
    """
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


def openmp() -> ctypes.CDLL | None:
    """The very OpenMP that torch uses: one that was preloaded, or its own. None before torch."""
    if (file := getattr(sys.modules.get("torch"), "__file__", None)) is None:
        return None
    if hasattr(process := ctypes.CDLL(None), "GOMP_parallel"):
        return process
    return ctypes.CDLL(str(Path(file).parent / "lib" / "libtorch_cpu.so"))


def avoid_dead_pool() -> None:
    """Covers a fork that came before mlirpipe was imported, or that bypassed Python's hooks.

    A dead pool cannot be ended. But nested regions start threads of their own, so the main thread
    enters a region of one thread for good. That also covers the ops that PyTorch runs.
    """
    global _checked_process
    process = os.getpid()
    if _checked_process == process or threading.get_native_id() != process:
        return
    _checked_process = process
    if (library := openmp()) and _may_have_inherited_torch():
        library.GOMP_parallel_start(None, None, 1)
        warnings.warn(
            "mlirpipe: this process was forked after torch was imported, so each parallel region"
            " starts new threads; import mlirpipe before the fork to keep them in a pool",
            stacklevel=2,
        )


def _may_have_inherited_torch() -> bool:
    own, parent = Path("/proc/self"), Path(f"/proc/{os.getppid()}")
    flags = int((own / "stat").read_bytes().rpartition(b")")[2].split()[_FLAGS_FIELD])
    try:
        # Only a fork copies the auxiliary vector. If they differ, the real parent has exited.
        if (own / "auxv").read_bytes() == (parent / "auxv").read_bytes():
            return bool(flags & _PF_FORKNOEXEC) and b"libgomp" in (parent / "maps").read_bytes()
    except OSError:
        pass
    return bool(flags & _PF_FORKNOEXEC)


def _before_fork() -> None:
    avoid_dead_pool()
    if library := openmp():
        # Ends this thread's pool. Parent and child each start a new one when they need it.
        library.omp_pause_resource_all(_OMP_PAUSE_SOFT)
    # llvmlite holds this one lock in every call into LLVM.
    llvm = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    _held_for_fork.lock = lock = llvm._lock._lock if llvm else threading.RLock()
    lock.acquire()


def _after_fork_in_parent() -> None:
    vars(_held_for_fork).pop("lock").release()


def _after_fork_in_child() -> None:
    global _checked_process
    # A server that forks from C may run this hook alone.
    if lock := vars(_held_for_fork).pop("lock", None):
        _checked_process = os.getpid()
        lock.release()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
native_state = fork_safe_lock()
"""Guards what the runtime links into this process."""
databases = fork_safe_lock()
"""Held while a tuning database is open. It is made here to come before the compiler's lock."""
avoid_dead_pool()
