"""Builds kernels on all cores. Most of a build is Python, so that takes processes, not threads."""

import contextlib
import mmap
import os
import select
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeVar

from mlirpipe.mlir.isolation import fork_quietly

Job = TypeVar("Job")

_JOBS_FOR_A_HELPER = 4
"""With fewer to share, a fork and the pages that it has to copy cost more than it saves."""
_PATIENCE_SECONDS = 10
"""For the helpers' last jobs. A fork can inherit a lock that will never be released."""


def with_helpers(
    jobs: Sequence[Job], prepare: Callable[[Job], object], cores: int
) -> Generator[Job, None, None]:
    """Yields every job, last those that forked helpers have run `prepare` on.

    `prepare` must only fill a cache. Then a helper that fails or hangs costs nothing but time.
    """
    count = min(cores - 1, len(jobs) // _JOBS_FOR_A_HELPER)
    if count < 1:
        yield from jobs
        return
    taken, helpers = mmap.mmap(-1, len(jobs)), list[int]()

    def untaken() -> Iterator[int]:
        """Two processes may, rarely, take the same one."""
        while (number := taken.find(b"\0", 0)) >= 0:
            taken[number] = 1
            yield number

    def work() -> None:
        for number in untaken():
            prepare(jobs[number])

    # The pipe reads as closed once every helper has exited.
    finished, held = os.pipe()
    try:
        with open(held, "wb"), contextlib.suppress(OSError):
            for _ in range(count):
                helpers.append(fork_quietly(work))
        left = dict(enumerate(jobs))
        yield from map(left.pop, untaken())
        waiting = select.poll()
        waiting.register(finished)
        waiting.poll(_PATIENCE_SECONDS * 1000)
        yield from left.values()
    finally:
        os.close(finished)
        for helper in helpers:
            with contextlib.suppress(OSError):  # The user's program may reap its children itself.
                os.kill(helper, signal.SIGKILL)
                os.waitpid(helper, 0)
