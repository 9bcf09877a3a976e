"""Compiles each benchmark model for one shape and for all, and races the two on that shape.

    python benchmarks/dynamic_shapes.py [--models NAME ...]

Each compile is in a new process with empty caches, and is timed up to its first result.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import compile_time
import models
import peers
import publishing
import timing
import torch

import mlirpipe

ROUNDS = 15
WORKS = {
    "static": compile_time.compile_model,
    "dynamic": partial(compile_time.compile_model, dynamic_shapes=True),
}


def compare(name: str) -> list[str]:
    args, runs, seconds = models.build(name).args, {}, {}
    for kind, work in WORKS.items():
        with tempfile.TemporaryDirectory() as folder:
            seconds[kind] = compile_time.first_result(work, name, folder, saves=True).seconds
            runs[kind] = partial(mlirpipe.load(Path(folder, "model.mlp")), *args)
    times = timing.interleave(runs, ROUNDS)
    return [
        *(f"{1e3 * statistics.median(each):.1f}" for each in times.values()),
        f"{timing.speedup(times, 'static', 'dynamic'):.2f}",
        *(f"{each:.1f}" for each in seconds.values()),
        f"{seconds['dynamic'] / seconds['static']:.2f}",
    ]


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--models", nargs="+", choices=models.NAMES, help="only these")
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    calls = ["Static, ms", "Dynamic, ms", "Ratio"]
    compiles = ["Static compile, s", "Dynamic compile, s", "Ratio"]
    table = publishing.Table("dynamic", ["Model", *calls, *compiles])
    for name in flags.models or models.NAMES:
        table.add([name, *compare(name)])


if __name__ == "__main__":
    main()
