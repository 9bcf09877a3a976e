"""Simulates each benchmark model on 16 and 64 threads, and times one beside a busy process.

    python benchmarks/many_cores.py [--models NAME ...]

The simulation takes each phase's time on one thread and its number of tiles. Tiles take equally
long, a step starts when its plan lets it, and every wait for a phase costs a microsecond. Memory
bandwidth is left out.

The last two columns are measured: how much slower a call on two threads gets beside a process that
keeps one core busy.
"""

import ctypes
import heapq
import statistics
import subprocess
import sys
from functools import partial
from typing import NamedTuple

import models
import numpy as np
import peers
import publishing
import timing
import torch

import mlirpipe
from mlirpipe.api.compiled import Compiled
from mlirpipe.runtime.cpu.linker import linker
from mlirpipe.runtime.program.plan import CPU_ENTRY
from mlirpipe.runtime.torch.executor import CpuExecutor
from mlirpipe.runtime.torch.specs import TensorSpec

THREADS, WAIT_SECONDS, ROUNDS = (16, 64), 1e-6, 7


class Phase(NamedTuple):
    seconds: float
    tiles: int
    chunks: int
    follows: int


def phases_of(compiled: Compiled, args: tuple) -> list[Phase]:
    """The rows of the runtime's job. Asked for no iterations, a kernel counts its tiles."""
    (run,) = compiled._last.program.instructions
    executor, plan = CpuExecutor(run.plan), run.plan
    outputs = [TensorSpec.from_layout(each.spec).empty() for each in run.outputs]
    timed = [executor.time_rows(args, outputs) for _ in range(ROUNDS)]
    starts, seconds = timed[0][0], np.diff([ends for _, ends in timed]).min(0)
    phases: list[Phase] = []
    for number, step in enumerate(plan.steps):
        kernel = linker().load(plan.kernels[step.kernel].code)
        entry = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(kernel[CPU_ENTRY])
        table = np.zeros(len(step.slots) + 1, np.int64)
        for phase, chunks in enumerate(plan.kernels[step.kernel].phases):
            follows = len(phases) if phase else starts[max(0, number - step.overlaps)]
            tiles = entry(table.ctypes.data, 0, phase, 0, 0)
            phases.append(Phase(seconds[len(phases)], tiles, chunks, follows))
    return phases


def simulate(phases: list[Phase], threads: int) -> float:
    free, done = [0.0] * threads, [0.0]
    for phase in phases:
        start, end = done[phase.follows] + WAIT_SECONDS, done[-1]
        chunks = min(phase.tiles, phase.chunks * threads)
        for chunk in range(chunks):
            tiles = (chunk + 1) * phase.tiles // chunks - chunk * phase.tiles // chunks
            finish = max(start, free[0]) + phase.seconds * tiles / phase.tiles
            heapq.heapreplace(free, finish)
            end = max(end, finish)
        done.append(end)
    return done[-1]


def slowdowns(runs: dict) -> list[str]:
    """Of each engine, beside a process that wants a core all the time."""
    alone = {name: mean_seconds(run) for name, run in runs.items()}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        beside = {name: mean_seconds(run) for name, run in runs.items()}
        busy.kill()
    return [f"{beside[name] / alone[name]:.1f}x" for name in runs]


def mean_seconds(run: peers.Run) -> float:
    run()
    return statistics.mean(timing.seconds_of(run) for _ in range(3))


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--models", nargs="+", choices=models.NAMES, help="only these")
    flags = parser.parse_args()
    header = [f"Efficiency on {count} threads, simulated" for count in THREADS]
    table = publishing.Table("cores", ["Model", *header, "Eager, busy", "mlirpipe, busy"])
    for name in flags.models or models.NAMES:
        case = models.build(name)
        compiled = mlirpipe.compile(case.model, case.args, fallback=False)
        torch.set_num_threads(1)
        phases = phases_of(compiled, case.args)
        serial = sum(phase.seconds for phase in phases)
        cells = [f"{serial / count / simulate(phases, count):.0%}" for count in THREADS]
        torch.set_num_threads(peers.THREADS)
        runs = {"eager": partial(case.model, *case.args), peers.OURS: partial(compiled, *case.args)}
        table.add([name, *cells, *slowdowns(runs)])


if __name__ == "__main__":
    main()
