"""One line on a terminal that says what a long wait is for. Files and pipes get nothing."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

_QUIET_SECONDS, _REDRAW_SECONDS = 1.0, 0.1
_ERASE = "\r\x1b[K"

_per_thread = threading.local()


@contextmanager
def showing(activity: str) -> Iterator[None]:
    """The line has the outermost activity of this thread, and the innermost."""
    activities = vars(_per_thread).setdefault("activities", [])
    activities.append(activity)
    try:
        with _drawn(activities) if len(activities) == 1 and is_terminal() else nullcontext():
            yield
    finally:
        activities.pop()


def is_terminal() -> bool:
    """Whether standard error is one that can erase a line, and this process is in front on it."""
    try:
        is_in_front = os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
    except (AttributeError, OSError, ValueError):
        return False
    return is_in_front and os.environ.get("TERM") != "dumb"


@contextmanager
def _drawn(activities: list[str]) -> Iterator[None]:
    finished, start, terminal = threading.Event(), time.monotonic(), sys.stderr.fileno()

    def draw() -> None:
        if finished.wait(_QUIET_SECONDS):
            return
        # Not through sys.stderr, whose lock a fork could leave held.
        with suppress(OSError):
            while not finished.is_set():
                what = ": ".join(dict.fromkeys(activities[:1] + activities[-1:]))
                line = f"mlirpipe [{time.monotonic() - start:.0f} s] {what}"
                width = os.get_terminal_size(terminal).columns or len(line) + 1
                # The cursor goes back, so that whatever else is printed replaces the line.
                os.write(terminal, f"{_ERASE}{line[: width - 1]}\r".encode(errors="replace"))
                finished.wait(_REDRAW_SECONDS)
            os.write(terminal, _ERASE.encode())

    drawer = threading.Thread(target=draw, name="mlirpipe-progress", daemon=True)
    drawer.start()
    try:
        yield
    finally:
        finished.set()
        drawer.join()
