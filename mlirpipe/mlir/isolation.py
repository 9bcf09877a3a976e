"""Keeps an abort in MLIR or LLVM, which a user's schedule can cause, out of the user's process."""

import faulthandler
import os
import pickle
import resource
import signal
import tempfile
from collections.abc import Callable
from typing import TypeVar

from mlirpipe.errors import CompileError

Result = TypeVar("Result")

_LAST_WORDS = 600
"""How much of a crashed child's output to report. Its end has the assertion that failed."""


def in_child(work: Callable[[], Result], what: str) -> Result:
    """The result of `work`, done in a forked process. What it changes in memory is lost.

    If it raises, it is done again in this process, so that the error has its traceback.
    """
    with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as printed:
        if (child := os.fork()) == 0:
            try:
                faulthandler.disable()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.dup2(printed.fileno(), 1)
                os.dup2(printed.fileno(), 2)
                try:
                    outcome = [work()]
                except Exception:
                    outcome = []
                result.write(pickle.dumps(outcome))
                result.flush()
                os._exit(0)
            finally:
                os._exit(1)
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
