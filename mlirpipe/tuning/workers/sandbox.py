"""Runs a job in a child process, where it may crash, hang or use up memory at no risk.

A cluster's workers load this module only to start children, so it loads neither torch nor MLIR.
"""

import atexit
import contextlib
import dataclasses
import fcntl
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO

import psutil

from mlirpipe.tuning.workers import faults, resources
from mlirpipe.tuning.workers.faults import Fault
from mlirpipe.tuning.workers.fork_server import ForkServer

IDLE_SECONDS = 30
"""The fork server takes seconds to start, so it waits this long for the next job."""
MEMORY_SHARE = 0.5
"""A child that takes more of the machine's or the container's memory than this is stopped."""
_START_SECONDS = 120
_TICK_SECONDS = 0.1
_NOTE, _RESULT, _FAULT = b"n", b"r", b"f"

# Ctrl-C reaches the whole process group, and it is for the tuner to say what stops.
_PROGRAM = """
import signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
from mlirpipe.tuning import jobs
from mlirpipe.tuning.workers import fork_server, sandbox
fork_server.serve(sandbox.work)
"""

_parent: Connection | None = None


@dataclass(frozen=True)
class Job:
    call: bytes
    """A pickled function of no arguments."""
    is_timing: bool
    """A timing job has the machine to itself."""
    limit_seconds: float
    """After this long it counts as hung."""
    seconds_left: float
    """After this long, time in the queue included, the job is abandoned."""


def attend(job: Job, stop: threading.Event | None = None) -> bytes | Fault:
    """Run `job` on this machine, and return its pickled result."""
    deadline = time.monotonic() + job.seconds_left

    def is_wanted() -> bool:
        return time.monotonic() < deadline and not (stop and stop.is_set())

    with machine_lock(job.is_timing, is_wanted):
        if not is_wanted():
            return Fault(faults.ABANDONED, "the machine was busy")
        with children.one() as child:
            return child.run(job, is_wanted)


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
    def __init__(self, server: ForkServer) -> None:
        self.server, self.pid = server, 0
        self.connection, theirs = Pipe()
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs, contextlib.suppress(OSError):  # If the server has died, `run` finds out.
            server.fork(theirs, self.output)

    def await_start(self, is_wanted: Callable[[], bool]) -> None:
        """Wait for the worker's first message, or its death, and leave either for `run` to read."""
        while not self.pid and is_wanted() and not self.connection.poll(_TICK_SECONDS):
            pass

    def run(self, job: Job, is_wanted: Callable[[], bool]) -> bytes | Fault:
        if not self.pid:
            started = self._answer(_START_SECONDS, is_wanted)
            if isinstance(started, Fault):
                cause = _last_line(self.server.output) or started.reason
                return Fault(faults.ABANDONED, f"a worker did not start: {cause}")
            self.pid = int(started)
        self.output.seek(0)
        self.output.truncate()
        with contextlib.suppress(OSError):
            self.connection.send((sys.path, job.call))
        return self._answer(job.limit_seconds, is_wanted)

    def _answer(self, limit_seconds: float, is_wanted: Callable[[], bool]) -> bytes | Fault:
        last_note, fault, waited = None, None, 0.0
        while fault is None:
            before = time.monotonic()
            try:
                has_spoken = self.connection.poll(_TICK_SECONDS)
                message = self.connection.recv_bytes() if has_spoken else b""
            except (EOFError, OSError):
                return dataclasses.replace(self._cause_of_death(), note=last_note)
            kind, content = message[:1], message[1:]
            if kind == _RESULT:
                return content
            if kind == _FAULT:
                fault = pickle.loads(content)
                if fault.ends_worker:
                    break
                return dataclasses.replace(fault, note=last_note)
            last_note = content if kind == _NOTE else last_note
            # Time that passes while the machine sleeps, or after Ctrl-Z, is no sign of a hang.
            waited += min(time.monotonic() - before, 2 * _TICK_SECONDS)
            if not is_wanted():
                fault = Fault(faults.ABANDONED, "time ran out")
            elif waited > limit_seconds:
                fault = Fault(faults.TIMED_OUT, f"no answer in {limit_seconds:.0f} s")
            elif not has_spoken and self._memory_share() > MEMORY_SHARE:
                fault = Fault(faults.OUT_OF_MEMORY, f"it took over {MEMORY_SHARE:.0%} of memory")
        self.end()
        return dataclasses.replace(fault, note=last_note)

    def _memory_share(self) -> float:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.pid:
                return psutil.Process(self.pid).memory_info().rss / resources.total_memory()
        return 0.0

    def _cause_of_death(self) -> Fault:
        last_words, status = _last_line(self.output), self.end()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return Fault(faults.CRASHED, f"{cause}: {last_words}".removesuffix(": "))

    def end(self) -> int:
        with self.connection, self.output:
            return self.server.end(self.pid) if self.pid else 1


def _last_line(output: IO[bytes]) -> str:
    output.seek(0)
    return output.read().decode(errors="replace").strip().rpartition("\n")[2][:300]


class _Children:
    """This process's workers. They are ended once all have been idle for a while."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._server: ForkServer | None = None
        self._idle: list[_Child] = []
        self._busy = 0
        self._retirement = threading.Timer(IDLE_SECONDS, self.retire)

    @contextlib.contextmanager
    def one(self) -> Iterator[_Child]:
        with self._lock:
            self._retirement.cancel()
            child = self._take()
            self._busy += 1
        try:
            yield child
        finally:
            with self._lock:
                self._busy -= 1
                self._idle += [] if child.connection.closed else [child]
                self._retirement.cancel()
                self._retirement = threading.Timer(IDLE_SECONDS, self.retire)
                self._retirement.daemon = True
                self._retirement.start()

    def await_start(self, deadline: float) -> None:
        """Wait for the workers to start, since importing torch would disturb a timing."""
        deadline = min(deadline, time.monotonic() + _START_SECONDS)
        with self._lock:
            for child in self._idle:
                child.await_start(lambda: time.monotonic() < deadline)

    def retire(self) -> None:
        with self._lock:
            if self._busy or self._server is None:
                return
            while self._idle:
                self._idle.pop().end()
            self._server.close()
            self._server = None

    def forget(self) -> None:
        """In a forked child: drop the workers, which belong to the parent."""
        if self._server is not None:
            self._server.disown()
        vars(self).update(vars(_Children()))

    def _take(self) -> _Child:
        # The one that was used last is the likeliest to have this task's operands at hand.
        while self._idle:
            child = self._idle.pop()
            if not child.pid or not child.connection.poll():
                return child
            child.end()
        if self._server is None or self._server.process.poll() is not None:
            self._server = ForkServer(_PROGRAM)
        return _Child(self._server)


children = _Children()
os.register_at_fork(after_in_child=children.forget)
atexit.register(children.retire)


def work(connection: Connection) -> None:
    """A worker's main loop."""
    global _parent
    _parent = connection
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    connection.send_bytes(_RESULT + str(os.getpid()).encode())
    while True:
        sys.path[:], call = connection.recv()
        connection.send_bytes(_answer_to(call))


def _answer_to(call: bytes) -> bytes:
    import torch  # Only a child gets here, and the fork server has loaded it.

    try:
        result = pickle.loads(call)()
    except Exception as error:
        result = Fault.of(error)
    if isinstance(result, Fault) and torch.cuda.is_initialized():
        # After a fault on the device, every CUDA call of the process fails.
        result = dataclasses.replace(result, ends_worker=True)
    return (_FAULT if isinstance(result, Fault) else _RESULT) + pickle.dumps(result)
