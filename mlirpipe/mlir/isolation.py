"""Keeps an abort in MLIR or LLVM, which a user's schedule can cause, out of the user's process."""

import faulthandler
import os
import pickle
import resource
import signal
import tempfile
import warnings
from collections.abc import Callable
from typing import IO, TypeVar

from mlirpipe.errors import CompileError

Result = TypeVar("Result")

_LAST_WORDS = 600
"""How much of a crashed child's output to report. Its end has the assertion that failed."""


def fork_quietly(work: Callable[[], None], output: IO[bytes] | None = None) -> int:
    """Starts a child that does `work` and exits, with 0 if that returns. It prints to `output`."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        # Python warns of other threads, whose locks `runtime/forks.py` has seen to.
        child = os.fork()
    if child:
        return child
    try:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sink = output.fileno() if output else os.open(os.devnull, os.O_WRONLY)
        os.dup2(sink, 1)
        os.dup2(sink, 2)
        work()
        os._exit(0)
    finally:
        os._exit(1)


def in_child(work: Callable[[], Result], what: str) -> Result:
    """The result of `work`, done in a forked process. What it changes in memory is lost.

    If it raises, it is done again in this process, so that the error has its traceback.
    """
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as printed:

        def report() -> None:
            try:
                outcome = [work()]
            except Exception:
                outcome = []
            result.write(pickle.dumps(outcome))
            result.flush()

        child = fork_quietly(report, printed)
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except KeyboardInterrupt:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
        result.seek(0)
        printed.seek(0)
        if status == 0:
            outcome = pickle.load(result)
            return outcome[0] if outcome else work()
        said = " ".join(printed.read().decode(errors="replace").split())[-_LAST_WORDS:]
    how = signal.Signals(-status).name if status < 0 else f"status {status}"
    raise CompileError(f"{what} stopped with {how}{said and ': '}{said}")
