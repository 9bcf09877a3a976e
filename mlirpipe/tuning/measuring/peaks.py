"""The most that a machine can compute and move in a second: the two roofs of its roofline."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from mlirpipe.cpu.machines.machine import Machine, host_cache_bytes, machine_named
from mlirpipe.cpu.target import CpuTarget
from mlirpipe.errors import InputError
from mlirpipe.records.folder import cache_folder
from mlirpipe.runtime.files.replacing import replacing
from mlirpipe.runtime.program.plan import KernelCode, Plan, Slot, Step
from mlirpipe.runtime.torch.specs import allocate
from mlirpipe.schedule.target import Peaks, Target
from mlirpipe.tuning.measuring import peak_kernels

_FORMAT = 2
_FITS_L2 = 128 << 10
_PIECE = 4 << 20
"""What a thread reads from memory in one run: little enough that most runs are not interrupted."""
_MOST_BYTES = 2 << 30
_UNDISTURBED = 0.7
"""Below this share of one thread's rate times their number, other work disturbed the threads."""


def peaks_of(target: Target) -> Peaks:
    """A GPU's data sheet, or the best that this CPU has shown on torch's number of threads."""
    return target.data_sheet or _of_cpu(target, torch.get_num_threads())


@functools.cache
def _of_cpu(target: Target, threads: int) -> Peaks:
    machine = repr([_FORMAT, target.hardware, target.features, threads])
    path = cache_folder() / "peaks" / f"{hashlib.sha256(machine.encode()).hexdigest()}.json"
    try:
        peaks = Peaks(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        peaks, is_news = _measure(target, threads)
    else:
        # The clock may have been slower then, and a low roof would end the search too soon.
        rate = _flop_rate(target, threads)
        if is_news := rate > peaks.flops_per_second:
            peaks = dataclasses.replace(peaks, flops_per_second=rate, half_flops_per_second=rate)
    if is_news:
        _keep(peaks, path)
    int8, bf16 = map(_machine_of(target).speedup, ("i8", "bf16"))
    return dataclasses.replace(peaks, int8_speedup=int8, bf16_speedup=bf16)


def _machine_of(target: Target) -> Machine:
    assert isinstance(target, CpuTarget)
    return machine_named(target.cpu)


def _keep(peaks: Peaks, path: Path) -> None:
    with contextlib.suppress(OSError, InputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(json.dumps(dataclasses.asdict(peaks)).encode())


def _measure(target: Target, threads: int) -> tuple[Peaks, bool]:
    machine, cache_bytes = _machine_of(target), max(host_cache_bytes().values())
    memory = allocate(min(max(8 * cache_bytes, 2 * threads * _PIECE), _MOST_BYTES)).zero_()
    pieces = memory[: len(memory) - len(memory) % (threads * _PIECE)].split(threads * _PIECE)
    streaming, streamed = peak_kernels.reads(machine, _PIECE, 1)
    rereading, reread = peak_kernels.reads(machine, _FITS_L2, 64)

    def rates(cores: int) -> tuple[float, float]:
        cache_rate = cores * reread / _quick(target, rereading, pieces[:1], 200)
        return _flop_rate(target, cores), cache_rate

    memory_rate = threads * streamed / _quick(target, streaming, pieces, 4)
    flop_rate, cache_rate = rates(threads)
    # On a busy machine one thread soon runs uninterrupted, where all of them together seldom do.
    torch.set_num_threads(1)
    try:
        alone = rates(min(threads, psutil.cpu_count(logical=False) or threads))
    finally:
        torch.set_num_threads(threads)
    is_undisturbed = flop_rate > _UNDISTURBED * alone[0]
    if not is_undisturbed:
        flop_rate, cache_rate = alone
    return Peaks(flop_rate, flop_rate, memory_rate, cache_rate, cache_bytes, True), is_undisturbed


def _flop_rate(target: Target, cores: int) -> float:
    multiplying, flops = peak_kernels.multiply_adds(_machine_of(target))
    memory = allocate(torch.get_num_threads() * _PIECE).zero_()
    return cores * flops / _quick(target, multiplying, [memory], 200)


def _quick(target: Target, code: KernelCode, buffers: Sequence[torch.Tensor], passes: int) -> float:
    """The seconds of one of the quickest runs, as the kernel passes from buffer to buffer."""
    steps = [Step("peak", (Slot("input", i, len(each)),), ()) for i, each in enumerate(buffers)]
    plan = Plan(target.name, target.features, {"peak": code}, tuple(steps * passes), (), 0)
    seconds = sorted(target.executor(plan).time_steps(buffers, []))
    return seconds[len(seconds) // 20]
