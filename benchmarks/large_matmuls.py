"""How near large float32 matmuls come to the measured FMA peak, and to eager.

    python benchmarks/large_matmuls.py [--size N] [--rounds N]

The peak is measured again in each round, since a shared host's speed drifts.

T marks an operand that is stored transposed.
"""

import functools
import itertools
import statistics

import peers
import publishing
import timing
import torch

import mlirpipe
from mlirpipe.compiler import targets
from mlirpipe.tuning.measuring import peaks


def operand(size: int, layout: str) -> torch.Tensor:
    matrix = torch.randn(size, size)
    return matrix.T if layout == "T" else matrix


def race(a: torch.Tensor, b: torch.Tensor, is_constant: bool, rounds: int) -> list[str]:
    function, args = (lambda x: x @ b, (a,)) if is_constant else (torch.matmul, (a, b))
    compiled = mlirpipe.compile(function, args, fallback=False)
    timing.check("the product", [compiled(*args)], [a @ b])
    runs = {"eager": functools.partial(function, *args), "ours": functools.partial(compiled, *args)}
    rates, shares, speedups = [], [], []
    for _ in range(rounds):
        peak = peaks._measure(targets.resolve("cpu"), peers.THREADS)[0].flops_per_second
        times = timing.interleave(runs, 2)
        rates.append(2 * len(a) ** 3 / statistics.median(times["ours"]))
        shares.append(rates[-1] / peak)
        speedups.append(timing.speedup(times, "ours", "eager"))
    rate, share, speedup = map(statistics.median, (rates, shares, speedups))
    return [f"{rate / 1e9:.0f}", f"{share:.0%}", f"{speedup:.2f}x"]


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    header = ["Layouts", "Second operand", "GFLOP/s", "Of the peak", "Against eager"]
    table = publishing.Table("matmuls", header)
    for kind, *layouts in itertools.product(("live", "constant"), "NT", "NT"):
        a, b = (operand(flags.size, layout) for layout in layouts)
        table.add(["".join(layouts), kind, *race(a, b, kind == "constant", flags.rounds)])


if __name__ == "__main__":
    main()
