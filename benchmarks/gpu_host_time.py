"""The host's time for one call of a model compiled for a GPU, against a stand-in for the driver.

    python benchmarks/gpu_host_time.py [MODEL ...]

It counts mlirpipe's Python. It leaves out the driver's own work and torch's CUDA calls.
"""

import collections
import statistics
import time

import models
import publishing
import torch
from gpu_stand_in import StandIn

import mlirpipe
from mlirpipe.report.events import observed
from mlirpipe.runtime.gpu.launcher import CudaExecutor
from mlirpipe.runtime.program.arguments import Arguments

ROUNDS, CALLS = 15, 200


def microseconds(compiled, args, kept: int) -> float:
    """CPU time. With earlier results `kept` alive, each call's outputs are somewhere else."""
    results, samples = collections.deque(maxlen=kept), []
    for _ in range(ROUNDS):
        start = time.thread_time()
        for _ in range(CALLS):
            results.append(compiled(*args))
        samples.append((time.thread_time() - start) / CALLS * 1e6)
    return statistics.median(samples)


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__)
    parser.add_argument("models", nargs="*", default=["bert"])
    for name in parser.parse_args().models:
        case = models.build(name)
        args = tuple(arg.bfloat16() if arg.is_floating_point() else arg for arg in case.args)
        compiled = mlirpipe.compile(case.model.bfloat16(), args, target="sm_90a")
        variant = compiled._first
        with StandIn(records=False).installed() as driver:
            entry = observed(variant.program, lambda plan: CudaExecutor(plan, driver))
            compiled._programs.clear()
            compiled._programs.add(compiled._key(Arguments.of(args, {})), entry, variant)
            still, moving = (microseconds(compiled, args, kept) for kept in (0, 3))
        steps = sum(len(plan.steps) for plan in variant.program.plans)
        print(f"{name}: {steps} kernels, {still:.0f} us; {moving:.0f} us when the outputs move")


if __name__ == "__main__":
    main()
