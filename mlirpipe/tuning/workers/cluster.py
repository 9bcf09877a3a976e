"""A Dask cluster as a pool: only the workers whose hardware matches get jobs."""

import time
import warnings
import weakref
from concurrent import futures
from typing import Any

from mlirpipe.errors import InputError
from mlirpipe.tuning.workers import sandbox
from mlirpipe.tuning.workers.faults import Fault
from mlirpipe.tuning.workers.sandbox import Job

_REFRESH_SECONDS = 1.0
_FIRST_WORKER_SECONDS = 60


class DaskPool:
    """Sends jobs to a Dask cluster. `probe` is a job that fails on a worker with other hardware."""

    def __init__(self, client: Any, probe: Job, deadline: float) -> None:
        self._client, self._probe = client, probe
        self._probes: dict[str, futures.Future[bytes | Fault]] = {}
        self._refusals: dict[str, str] = {}
        self._threads: dict[str, int] = {}
        """By address, the threads of each worker that is alive and matches this machine."""
        self._sent_to: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._refreshed = -_REFRESH_SECONDS
        self._await_first_worker(deadline)

    def slots(self, is_timing: bool) -> int:
        self._refresh()
        return len(self._threads) if is_timing else sum(self._threads.values())

    def submit(self, job: Job) -> futures.Future[bytes | Fault]:
        # A worker that is timing would only make a second job wait, so an idle one comes first.
        busy = [address for future, address in self._sent_to.items() if not future.done()]
        address = min(self._threads, key=lambda a: busy.count(a) / self._threads[a])
        return self._submit(job, address)

    def is_stranded(self, future: futures.Future[bytes | Fault]) -> bool:
        self._refresh()
        return self._sent_to[future] not in self._threads

    def close(self) -> None:
        for probe in self._probes.values():
            probe.cancel()

    def _submit(self, job: Job, address: str) -> futures.Future[bytes | Fault]:
        executor = self._client.get_executor(workers=[address], pure=False)
        future = executor.submit(sandbox.attend, job)
        self._sent_to[future] = address
        return future

    def _refresh(self) -> None:
        if time.monotonic() - self._refreshed < _REFRESH_SECONDS:
            return
        self._refreshed = time.monotonic()
        try:
            alive = self._client.nthreads() if self._client.status == "running" else {}
        except OSError:
            alive = {}
        for address in alive.keys() - self._probes.keys():
            self._probes[address] = self._submit(self._probe, address)
        self._threads = {address: n for address, n in alive.items() if self._matches(address)}

    def _matches(self, address: str) -> bool:
        probe = self._probes[address]
        if not probe.done() or probe.cancelled() or address in self._refusals:
            return False
        answer = probe.exception() or probe.result()
        if isinstance(answer, bytes):
            return True
        self._refusals[address] = answer.reason if isinstance(answer, Fault) else repr(answer)
        warnings.warn(
            f"mlirpipe: the worker {address} is not used: {self._refusals[address]}", stacklevel=2
        )
        return False

    def _await_first_worker(self, deadline: float) -> None:
        started = time.monotonic()
        while not self.slots(False):
            waited = time.monotonic() - started
            if self._probes and self._probes.keys() == self._refusals.keys():
                causes = "; ".join(dict.fromkeys(self._refusals.values()))
                raise InputError(f"no worker of the cluster matches this machine: {causes}")
            if waited > min(deadline - started, _FIRST_WORKER_SECONDS):
                raise InputError(f"no worker of the cluster was ready in {waited:.0f} s")
            time.sleep(0.1)
