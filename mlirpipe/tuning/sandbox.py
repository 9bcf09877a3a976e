"""Runs a job in a child process, where it may crash, hang or use up memory at no risk.

This module imports neither torch nor MLIR, as the workers of a cluster load it too.
"""

import contextlib
import dataclasses
import fcntl
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil

from mlirpipe.tuning import faults
from mlirpipe.tuning.faults import Fault

IDLE_SECONDS = 30
"""A child takes seconds to start, so it waits this long for the next job."""
MEMORY_SHARE = 0.5
"""A child that takes more of the machine's memory than this is stopped."""
_START_SECONDS = 120
_TICK_SECONDS = 0.1
_NOTE, _RESULT, _FAULT = b"n", b"r", b"f"

_idle: "list[_Child]" = []
_idle_lock = threading.Lock()
_parent: Connection | None = None
os.register_at_fork(after_in_child=_idle.clear)


@dataclass(frozen=True)
class Job:
    call: bytes
    """A pickled function of no arguments."""
    is_timing: bool
    """If so, it has the machine to itself."""
    limit_seconds: float
    """After this long it counts as hung."""
    seconds_left: float
    """After this long, waiting included, nobody wants its result."""


def attend(job: Job, stop: threading.Event | None = None) -> bytes | Fault:
    """Run `job` on this machine, and return its pickled result."""
    deadline = time.monotonic() + job.seconds_left

    def is_wanted() -> bool:
        return time.monotonic() < deadline and not (stop and stop.is_set())

    with machine_lock(job.is_timing, is_wanted):
        if not is_wanted():
            return Fault(faults.ABANDONED, "the machine was busy")
        child = _take()
        try:
            return child.run(job, is_wanted)
        finally:
            _put_back(child)


@contextlib.contextmanager
def machine_lock(alone: bool, is_wanted: Callable[[], bool]) -> Iterator[None]:
    """Builds share the machine and a timing has it alone, across all of this user's tuners.

    It stops waiting, and goes on without the lock, once `is_wanted` is false.
    """
    path = Path(tempfile.gettempdir()) / f"mlirpipe-{os.getuid()}.lock"
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        while is_wanted():
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                break
            time.sleep(0.02)
        yield
    finally:
        # A process that was forked meanwhile would keep the lock through its own descriptor.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def note(value: object) -> None:
    """From inside a job: say how far it has come, in case it gets no further."""
    if _parent is not None:
        _parent.send_bytes(_NOTE + pickle.dumps(value))


class _Child:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        self.is_ready = False
        self.retirement: threading.Timer | None = None
        # Unlike multiprocessing, this does not import the user's script again.
        program = f"import {__name__} as sandbox; sandbox._serve({theirs.fileno()})"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.PIPE,
                stdout=self.output,
                stderr=self.output,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )

    def run(self, job: Job, is_wanted: Callable[[], bool]) -> bytes | Fault:
        if not self.is_ready:
            started = self._answer(_START_SECONDS, is_wanted)
            if isinstance(started, Fault):
                return Fault(faults.ABANDONED, f"a worker did not start: {started.reason}")
            self.is_ready = True
        self.output.seek(0)
        self.output.truncate()
        with contextlib.suppress(OSError):  # If it has died, the answer says how.
            self.connection.send((sys.path, job.call))
        return self._answer(job.limit_seconds, is_wanted)

    def _answer(self, limit_seconds: float, is_wanted: Callable[[], bool]) -> bytes | Fault:
        last_note, fault, waited = None, None, 0.0
        while fault is None:
            before = time.monotonic()
            try:
                message = (
                    self.connection.recv_bytes() if self.connection.poll(_TICK_SECONDS) else b""
                )
            except (EOFError, OSError):
                fault = self._cause_of_death()
                break
            kind, content = message[:1], message[1:]
            if kind == _RESULT:
                return content
            if kind == _FAULT:
                return dataclasses.replace(pickle.loads(content), note=last_note)
            last_note = content if kind == _NOTE else last_note
            # Time that passes while the machine sleeps, or after Ctrl-Z, is no sign of a hang.
            waited += min(time.monotonic() - before, 2 * _TICK_SECONDS)
            if not is_wanted():
                fault = Fault(faults.ABANDONED, "time ran out")
            elif waited > limit_seconds:
                fault = Fault(faults.TIMED_OUT, f"no answer in {limit_seconds:.0f} s")
            elif (
                not kind and psutil.Process(self.process.pid).memory_percent() > 100 * MEMORY_SHARE
            ):
                fault = Fault(faults.OUT_OF_MEMORY, f"it took over {MEMORY_SHARE:.0%} of memory")
        self.close()
        return dataclasses.replace(fault, note=last_note)

    def _cause_of_death(self) -> Fault:
        status = self.process.wait()
        self.output.seek(0)
        last_words = self.output.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Fault(faults.CRASHED, f"{cause}: {last_words[:300]}".removesuffix(": "))

    def close(self) -> None:
        with self.process, self.connection, self.output:
            self.process.kill()


def _take() -> _Child:
    """The child that was used last, which is the likeliest to have this task's data at hand."""
    with _idle_lock:
        while _idle:
            child = _idle.pop()
            assert child.retirement is not None
            child.retirement.cancel()
            if child.process.poll() is None:
                return child
            child.close()
    return _Child()


def _put_back(child: _Child) -> None:
    if child.process.poll() is not None:
        return
    child.retirement = threading.Timer(IDLE_SECONDS, _retire, [child])
    child.retirement.daemon = True
    with _idle_lock:
        _idle.append(child)
        child.retirement.start()


def _retire(child: _Child) -> None:
    with _idle_lock:
        if child in _idle:
            _idle.remove(child)
            child.close()


def _serve(descriptor: int) -> None:
    global _parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # When the parent goes, so does the other end of stdin; SIGIO then ends even a hung kernel.
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    import_module("mlirpipe.tuning.jobs")
    _parent = Connection(descriptor)
    _parent.send_bytes(_RESULT)
    while True:
        sys.path[:], call = _parent.recv()
        _parent.send_bytes(_answer_to(call))


def _answer_to(call: bytes) -> bytes:
    try:
        result = pickle.loads(call)()
    except Exception as error:
        result = Fault.of(error)
    return (_FAULT if isinstance(result, Fault) else _RESULT) + pickle.dumps(result)
