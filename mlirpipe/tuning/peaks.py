"""The most that a machine can compute and move in a second: the two roofs of its roofline."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import time
from pathlib import Path

import psutil
import torch

from mlirpipe.compiler.cache import cache_folder
from mlirpipe.passes.target import Peaks, Target
from mlirpipe.runtime.memory import allocate
from mlirpipe.runtime.plan import KernelCode, Plan, Slot, Step
from mlirpipe.tuning import peak_kernels

_FORMAT = 1
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_USUAL_L3 = 32 << 20
_FITS_L2 = 128 << 10
_UNDISTURBED = 0.9
"""The share of its cores' time that a measurement must have had for it to be kept."""


def peaks_of(target: Target) -> Peaks:
    """A CPU's are measured once, on torch's number of threads. A GPU's are its data sheet's."""
    return target.data_sheet or _of_cpu(target, torch.get_num_threads())


@functools.cache
def _of_cpu(target: Target, threads: int) -> Peaks:
    machine = repr([_FORMAT, target.hardware, target.features, threads])
    path = cache_folder() / "peaks" / f"{hashlib.sha256(machine.encode()).hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Peaks(**json.loads(path.read_bytes()))
    peaks, share_of_cores = _measure(target, threads)
    if share_of_cores >= _UNDISTURBED:
        _keep(peaks, path)
    return peaks


def _keep(peaks: Peaks, path: Path) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(dataclasses.asdict(peaks)))


def _measure(target: Target, threads: int) -> tuple[Peaks, float]:
    features, cache_bytes = target.features, _last_cache_bytes()
    memory = allocate(min(max(4 * cache_bytes, 128 << 20), 1 << 30)).zero_()
    multiplying, flops = peak_kernels.multiply_adds(features)
    streaming, streamed = peak_kernels.reads(features, len(memory) // threads, 1)
    rereading, reread = peak_kernels.reads(features, _FITS_L2, 64)

    wall, busy = time.perf_counter(), time.process_time()
    flop_rate = threads * flops / _fastest(target, multiplying, memory, 200)
    memory_rate = threads * streamed / _fastest(target, streaming, memory, 12)
    cache_rate = threads * reread / _fastest(target, rereading, memory, 100)
    share = (time.process_time() - busy) / (time.perf_counter() - wall) / threads

    if share < _UNDISTURBED and threads > 1:
        # Threads that wait for a core say little, but one alone soon gets a turn that is whole.
        cores = min(threads, psutil.cpu_count(logical=False) or threads)
        torch.set_num_threads(1)
        try:
            flop_rate = max(flop_rate, cores * flops / _fastest(target, multiplying, memory, 200))
            cache_rate = max(cache_rate, cores * reread / _fastest(target, rereading, memory, 100))
        finally:
            torch.set_num_threads(threads)
    return Peaks(flop_rate, flop_rate, memory_rate, cache_rate, cache_bytes, True), share


def _last_cache_bytes() -> int:
    # sysconf adds up the caches of a whole socket, of which a core may reach only one.
    sizes = [int(size.read_text().strip("K\n")) << 10 for size in _CACHES.glob("index*/size")]
    return max(sizes, default=_USUAL_L3)


def _fastest(target: Target, code: KernelCode, memory: torch.Tensor, runs: int) -> float:
    step = Step("peak", (Slot("input", 0, len(memory)),), ())
    plan = Plan(target.name, target.features, {"peak": code}, (step,) * runs, (), 0)
    return min(target.executor(plan).time_steps([memory], []))
