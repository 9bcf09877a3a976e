"""How near one row times quantised weights comes to the memory's bandwidth.

    python benchmarks/quantized_bandwidth.py [--rounds N] [--publish]

The weights are several times as large as the last cache. Their bytes include the scales.
"""

import statistics

import peers
import publishing
import recipes
import timing
import torch
from torch import nn

import mlirpipe
from mlirpipe.compiler import targets
from mlirpipe.tuning.measuring import peaks

WIDTH, LAYERS = 4096, 16


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))).eval()
    x = torch.randn(1, WIDTH)
    table = publishing.Table("quantized bandwidth", ["Recipe", "MB", "GB/s", "Of the bandwidth"])
    for recipe in recipes.TORCHAO:
        compiled = mlirpipe.compile(recipes.quantized(layers, recipe), (x,), fallback=False)
        nbytes = sum(w.nbytes for plan in compiled._first.program.plans for w in plan.weights)
        rates, shares = [], []
        for _ in range(flags.rounds):
            peak = peaks._measure(targets.resolve("cpu"), peers.THREADS)[0].bytes_per_second
            rates.append(nbytes / timing.interleave({"": lambda c=compiled: c(x)}, 1)[""][0])
            shares.append(rates[-1] / peak)
        rate, share = map(statistics.median, (rates, shares))
        table.add([recipe, f"{nbytes / 1e6:.0f}", f"{rate / 1e9:.1f}", f"{share:.0%}"])
    if flags.publish:
        table.publish()


if __name__ == "__main__":
    main()
