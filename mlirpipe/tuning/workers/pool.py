"""Hands jobs to this machine, to a `concurrent.futures.Executor` or to a Dask cluster."""

import functools
import pickle
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, Protocol

from mlirpipe.errors import Error, InputError
from mlirpipe.tuning.workers import faults, resources, sandbox
from mlirpipe.tuning.workers.faults import Fault
from mlirpipe.tuning.workers.sandbox import Job

MOST_LOCAL_WORKERS = 16
_ATTEMPTS = 3
_TICK_SECONDS = 0.25


class Pool(Protocol):
    """Somewhere to call `sandbox.attend`."""

    def slots(self, is_timing: bool) -> int:
        """How many jobs it can work on at once; 0 if it is of no more use."""

    def submit(self, job: Job) -> futures.Future[bytes | Fault]: ...

    def is_stranded(self, future: futures.Future[bytes | Fault]) -> bool:
        """Whether no worker is left that could run it."""

    def close(self) -> None: ...


class LocalPool:
    def __init__(self) -> None:
        self._cores = min(resources.cores(), MOST_LOCAL_WORKERS)
        self._threads = futures.ThreadPoolExecutor(self._cores, "mlirpipe-tuner")
        self._stop = threading.Event()

    def slots(self, is_timing: bool) -> int:
        return 1 if is_timing else self._cores

    def submit(self, job: Job) -> futures.Future[bytes | Fault]:
        return self._threads.submit(sandbox.attend, job, self._stop)

    def is_stranded(self, future: futures.Future[bytes | Fault]) -> bool:
        return False

    def close(self) -> None:
        self._stop.set()
        self._threads.shutdown(cancel_futures=True)


class ExecutorPool:
    """The user's executor, which is left running. Each job checks the hardware that it lands on."""

    def __init__(self, executor: futures.Executor) -> None:
        self._executor = executor

    def slots(self, is_timing: bool) -> int:
        return getattr(self._executor, "_max_workers", None) or MOST_LOCAL_WORKERS

    def submit(self, job: Job) -> futures.Future[bytes | Fault]:
        return self._executor.submit(sandbox.attend, job)

    def is_stranded(self, future: futures.Future[bytes | Fault]) -> bool:
        return False

    def close(self) -> None:
        pass


def check_executor(executor: Any) -> None:
    if not (executor is None or isinstance(executor, futures.Executor) or is_dask(executor)):
        raise InputError(
            "executor must be a Dask client or a concurrent.futures.Executor,"
            f" not {type(executor).__name__}"
        )


def is_dask(executor: Any) -> bool:
    return hasattr(executor, "nthreads") and hasattr(executor, "get_executor")


class Workers:
    """Runs batches of jobs. A job whose worker is lost runs again, in the end on this machine."""

    def __init__(self, new_pool: Callable[[], Pool]) -> None:
        self._new_pool = new_pool

    @functools.cached_property
    def _pool(self) -> Pool:
        return self._new_pool()

    @property
    def slots(self) -> int:
        return self._slots(False)

    def close(self) -> None:
        if "_pool" in vars(self):
            self._pool.close()

    def run(
        self,
        calls: Sequence[Callable[[], Any]],
        limits: Sequence[float],
        deadline: float,
        is_timing: bool = False,
    ) -> Iterator[tuple[int, Any]]:
        """The position of each call and its result or `Fault`, less those that `deadline` cuts off.

        They come in the order of `calls`, so that who finishes first does not steer the search.
        `limits` has the seconds after which each counts as hung.
        """
        early, expected = {}, 0
        for position, result in self._as_finished(calls, limits, deadline, is_timing):
            early[position] = result
            while expected in early:
                yield expected, early.pop(expected)
                expected += 1
        yield from sorted(early.items())

    def _as_finished(
        self,
        calls: Sequence[Callable[[], Any]],
        limits: Sequence[float],
        deadline: float,
        is_timing: bool,
    ) -> Iterator[tuple[int, Any]]:
        waiting = deque((position, 1) for position in range(len(calls)))
        running: dict[futures.Future[bytes | Fault], tuple[int, int]] = {}
        try:
            while (waiting or running) and (left := deadline - time.monotonic()) > 0:
                while waiting and len(running) < self._slots(is_timing):
                    position, attempt = waiting.popleft()
                    job = Job(pickle.dumps(calls[position]), is_timing, limits[position], left)
                    running[self._submit(job)] = position, attempt
                futures.wait(running, min(left, _TICK_SECONDS), futures.FIRST_COMPLETED)
                for future in [f for f in running if f.done() or self._pool.is_stranded(f)]:
                    (position, attempt), result = running.pop(future), _result(future)
                    if not isinstance(result, Fault):
                        yield position, pickle.loads(result)
                    elif result.kind != faults.ABANDONED:
                        yield position, result
                    elif time.monotonic() < deadline:
                        waiting.append((position, self._next_attempt(attempt, result)))
        finally:
            for future in running:
                future.cancel()

    def _slots(self, is_timing: bool) -> int:
        if not self._pool.slots(is_timing):
            self._go_local("none of its workers is left")
        return self._pool.slots(is_timing)

    def _submit(self, job: Job) -> futures.Future[bytes | Fault]:
        try:
            return self._pool.submit(job)
        except RuntimeError as error:  # What a broken or closed executor raises.
            self._go_local(str(error))
            return self._pool.submit(job)

    def _next_attempt(self, attempt: int, fault: Fault) -> int:
        if attempt < _ATTEMPTS:
            return attempt + 1
        self._go_local(fault.reason)
        return 1

    def _go_local(self, cause: str) -> None:
        if isinstance(self._pool, LocalPool):
            raise Error(f"cannot tune: {cause}")
        warnings.warn(
            f"mlirpipe: tuning goes on without the executor, on this machine: {cause}", stacklevel=2
        )
        self._pool.close()
        self._pool = LocalPool()


def _result(future: futures.Future[bytes | Fault]) -> bytes | Fault:
    if not future.done():
        future.cancel()
        return Fault(faults.ABANDONED, "its worker was lost")
    try:
        return future.result()
    except Exception as error:
        return Fault(faults.ABANDONED, Fault.of(error).reason)
