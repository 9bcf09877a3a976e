"""The entry point. The work is done in a child process, so that a crash in MLIR is an error."""

import ctypes
import gc
import os
import signal
import sys
import traceback
from typing import NoReturn

from mlirpipe.cli.opt.startup import import_bindings

_PR_SET_PDEATHSIG = 1
_OBJECTS_BETWEEN_COLLECTIONS = 500_000
"""Imports make many objects and no garbage. Python's default would scan them over and over."""


def main() -> int:
    sys.stdout.flush()
    child = os.fork()
    if child == 0:
        _work(sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status >= 0:
        return status
    if -status not in (signal.SIGINT, signal.SIGPIPE):
        print(
            f"mlirpipe-opt: error: MLIR stopped with {signal.Signals(-status).name}: the input is"
            " corrupt or too deeply nested, or a pass has a bug",
            file=sys.stderr,
        )
    return 1


def _work(arguments: list[str]) -> NoReturn:
    status = 1
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        # Imported here, since MLIR and what plugins load may start threads, which a fork loses.
        import_bindings()
        from mlirpipe.cli.opt.driver import run

        status = run(arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


if __name__ == "__main__":
    sys.exit(main())
