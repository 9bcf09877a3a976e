"""How near one row times quantised weights comes to the memory's bandwidth.

    python benchmarks/quantized_bandwidth.py [--rounds N]

The weights are several times as large as the last cache. Their bytes include the scales. The
bandwidth is that of a read loop's quickest pieces. That loop also races over as many bytes in all.
"""

import statistics
from functools import partial

import peers
import publishing
import recipes
import timing
import torch
from torch import nn

import mlirpipe
from mlirpipe.compiler import targets
from mlirpipe.cpu.machines.machine import NATIVE, machine_named
from mlirpipe.runtime.program.plan import Plan, Slot, Step
from mlirpipe.runtime.torch.specs import allocate
from mlirpipe.tuning.measuring import peak_kernels, peaks

WIDTH, LAYERS = 4096, 16


def plain_read(nbytes: int) -> peers.Run:
    """Each thread reads its share of the bytes, and does nothing with them."""
    target, memory = targets.resolve("cpu"), allocate(nbytes).zero_()
    code, _ = peak_kernels.reads(machine_named(NATIVE), nbytes // peers.THREADS, 1)
    step = Step("read", (Slot("input", 0, nbytes),), ())
    plan = Plan(target.name, target.features, {"read": code}, (step,), (), 0)
    return partial(target.executor(plan).time_steps, [memory], [])


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))).eval()
    x = torch.randn(1, WIDTH)
    header = ["Recipe", "MB", "GB/s", "Of the bandwidth", "Of a plain read"]
    table = publishing.Table("quantized bandwidth", header)
    options = {f'`quantize="{kind}"`': kind for kind in ("int8", "int4")}
    for recipe in (*recipes.TORCHAO, *options):
        model = layers if recipe in options else recipes.quantized(layers, recipe)
        compiled = mlirpipe.compile(model, (x,), quantize=options.get(recipe), fallback=False)
        nbytes = sum(w.nbytes for plan in compiled._first.program.plans for w in plan.weights)
        runs = {"ours": partial(compiled, x), "read": plain_read(nbytes)}
        rates, shares, speedups = [], [], []
        for _ in range(flags.rounds):
            peak = peaks._measure(targets.resolve("cpu"), peers.THREADS)[0].bytes_per_second
            times = timing.interleave(runs, 2)
            rates.append(nbytes / statistics.median(times["ours"]))
            shares.append(rates[-1] / peak)
            speedups.append(timing.speedup(times, "ours", "read"))
        rate, *ratios = map(statistics.median, (rates, shares, speedups))
        cells = f"{nbytes / 1e6:.0f}", f"{rate / 1e9:.1f}", *(f"{each:.0%}" for each in ratios)
        table.add([recipe, *cells])


if __name__ == "__main__":
    main()
