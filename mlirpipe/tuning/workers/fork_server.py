"""A process that imports torch and MLIR once, and then forks a worker in milliseconds.

The one in `multiprocessing` would run the user's script again in each worker, and may not be used
from a daemonic process, which a Dask worker is.
"""

import contextlib
import ctypes
import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import IO

_PR_SET_PDEATHSIG = 1
_WORD = 8


class ForkServer:
    """`program` is Python that calls `serve`. It and its workers end with this process."""

    def __init__(self, program: str) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=theirs.fileno(),
                stdout=self.output,
                stderr=self.output,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )

    def fork(self, connection: Connection, output: IO[bytes]) -> None:
        """Ask for a worker, without waiting. Its first message on `connection` says it started."""
        with self._lock:
            socket.send_fds(self._control, [bytes(_WORD)], [connection.fileno(), output.fileno()])

    def end(self, pid: int) -> int:
        """Kill a worker unless it has died, and return its exit status as `subprocess` gives it."""
        with self._lock, contextlib.suppress(OSError):
            self._control.send(pid.to_bytes(_WORD))
            if answer := self._control.recv(_WORD):
                return int.from_bytes(answer, signed=True)
        return -signal.SIGKILL

    def close(self) -> None:
        with self.process, self._control, self.output:
            self.process.kill()

    def disown(self) -> None:
        """Close a forked child's copy of the socket, which would keep the server alive."""
        self._control.close()


def serve(work: Callable[[Connection], None]) -> None:
    control = socket.socket(fileno=0)
    gc.freeze()  # Or each collection in a worker would scan, and so copy, all of torch's objects.
    while True:
        request, descriptors, _, _ = socket.recv_fds(control, _WORD, 2)
        if not request:
            os._exit(0)
        if not descriptors:
            os.kill(int.from_bytes(request), signal.SIGKILL)
            _, status = os.waitpid(int.from_bytes(request), 0)
            control.send(os.waitstatus_to_exitcode(status).to_bytes(_WORD, signed=True))
        elif os.fork() == 0:
            _become_worker(work, *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _become_worker(work: Callable[[Connection], None], connection: int, output: int) -> None:
    try:
        # The kernel ends it with the server, even while it hangs in native code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        work(Connection(connection))
    finally:
        os._exit(1)
