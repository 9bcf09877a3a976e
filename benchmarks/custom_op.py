"""The tutorial's op in linalg, against what Inductor makes of the same formula in PyTorch.

    python benchmarks/custom_op.py [--rounds N]

Each engine is compiled for the one shape, but for the op in eager, whose sizes all vary.
"""

import functools
import statistics
from pathlib import Path

import peers
import publishing
import timing
import torch

import mlirpipe

SOURCE = Path(__file__).parents[1] / "examples/pool.mlir"
SHAPES = [(1, 64, 384), (32, 64, 384), (8, 512, 384), (64, 256, 768)]
"""Sequences, tokens and width. The last overflows the cache."""
OURS = ["`mlirpipe.compile`", "`torch.compile`", "The op in eager"]


def weighted_mean(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return (x * w[..., None]).sum(1) / w.sum(1, keepdim=True)


def race(op: torch.library.CustomOpDef, shape: tuple[int, ...], rounds: int) -> list[str]:
    args = torch.randn(shape), torch.rand(shape[:2])
    live = torch.compile(op, backend="mlirpipe", dynamic=False, options={"fallback": False})
    engines = dict(zip(OURS, [mlirpipe.compile(op, args, fallback=False), live, op], strict=True))
    engines["Inductor"] = torch.compile(weighted_mean, dynamic=False)
    exact = weighted_mean(*(each.double() for each in args))
    for name, engine in engines.items():
        timing.check(name, [engine(*args)], [exact])
    runs = {name: functools.partial(engine, *args) for name, engine in engines.items()}
    times = timing.interleave(runs, rounds)
    ratios = [timing.against_fastest(times, name, ["Inductor"]) for name in OURS]
    return [f"{statistics.median(times['Inductor']) * 1e6:.0f}", *ratios]


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    op = mlirpipe.custom_op("tutorial::pool", SOURCE)
    table = publishing.Table("custom-op", ["Shape", "Inductor, us", *OURS])
    for shape in SHAPES:
        table.add([" x ".join(map(str, shape)), *race(op, shape, flags.rounds)])


if __name__ == "__main__":
    main()
