"""Races single operators and small fused programs against eager.

    python benchmarks/operator_sweep.py [--cases NAME ...] [--threads N]

Compiles are cold. An op that mlirpipe leaves to PyTorch counts like any other.
"""

import os
import resource
import statistics
import tempfile
import time
from functools import partial
from typing import NamedTuple

import peers
import publishing
import timing
import torch
from operator_cases import CASES
from torch.utils._pytree import tree_leaves

import mlirpipe

ROUNDS, CALLS, SHOWN = 9, 3, 8


class Result(NamedTuple):
    speedup: float
    compile_seconds: float
    name: str


def race(name: str) -> Result:
    torch.manual_seed(0)
    model, *args = CASES[name]()
    start = time.perf_counter()
    compiled = mlirpipe.compile(model, tuple(args))
    actual, seconds = compiled(*args), time.perf_counter() - start
    if not (error := timing.largest_error(*map(tree_leaves, (actual, model(*args))))) <= 1e-3:
        raise SystemExit(f"{name} is off by {error:.1e}")
    # Both use torch's threads, so neither need wait for the other's to sleep.
    ratios = [
        quickest(partial(model, *args)) / quickest(partial(compiled, *args)) for _ in range(ROUNDS)
    ]
    result = Result(statistics.median(ratios), seconds, name)
    left = ", ".join(sorted({record.op for record in compiled.summary.fallbacks}))
    print(f"{name:30} {result.speedup:6.2f}x, compiled in {seconds:4.1f} s  {left}", flush=True)
    return result


def quickest(run) -> float:
    return min(timing.seconds_of(run) for _ in range(CALLS))


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--cases", nargs="+", choices=CASES, metavar="NAME", help="only these")
    parser.add_argument("--threads", type=int, default=peers.THREADS)
    flags = parser.parse_args()
    torch.set_num_threads(flags.threads)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLIRPIPE_CACHE_DIR"] = folder
        results = sorted(map(race, flags.cases or CASES))
    speedups = [result.speedup for result in results]
    header = [
        "Cases",
        "Geometric mean",
        "Under 0.8x",
        "Slowest",
        "Longest compile, s",
        "Peak memory, GB",
    ]
    table = publishing.Table("operators", header)
    table.add(
        [
            *(len(results), f"{statistics.geometric_mean(speedups):.2f}x"),
            sum(speedup < 0.8 for speedup in speedups),
            "; ".join(f"{result.name} {result.speedup:.2f}x" for result in results[:SHOWN]),
            f"{max(result.compile_seconds for result in results):.1f}",
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f}",
        ]
    )


if __name__ == "__main__":
    main()
