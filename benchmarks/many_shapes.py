"""Measures the memory of a process that gives MiniLM 1,000 shapes, against the largest alone.

    python benchmarks/many_shapes.py

Each figure is a new process's peak resident memory from after its compile. The growth is that
peak less what the process held then, once its allocator had returned what was free.
"""

import ctypes
import gc
import itertools
import random
import re
from pathlib import Path

import peers
import pretrained
import publishing
import timing
import torch

import mlirpipe

SHAPES = list(itertools.product(range(1, 9), range(4, 129)))
EXAMPLE, CHECKED_SHAPES = (2, 5), 20
WAYS = ("mlirpipe.compile", "torch.compile")


def inputs(batch: int, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(batch * tokens)
    lengths = torch.randint(1, tokens + 1, (batch, 1), generator=generator)
    ids = torch.randint(30_000, (batch, tokens), generator=generator)
    return ids, (torch.arange(tokens) < lengths).long()


def _megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e6


@torch.no_grad()
def serve(way: str, shapes: list[tuple[int, int]]) -> tuple[float, float, int]:
    """The peak, the growth, and the number of compiles."""
    torch.set_num_threads(peers.THREADS)
    model = pretrained.Embedder()
    if way == "mlirpipe.compile":
        compiled = mlirpipe.compile(model, inputs(*EXAMPLE), dynamic_shapes=True)
    else:
        compiled = torch.compile(model, backend="mlirpipe", dynamic=True, options={"freeze": True})
    for batch in (EXAMPLE[0], 1):  # Dynamo has a graph of its own for a size of 1.
        compiled(*inputs(batch, EXAMPLE[1]))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, results = _megabytes("VmRSS"), {}
    for number, shape in enumerate(shapes):
        result = compiled(*inputs(*shape))
        results |= {shape: result} if number % (len(SHAPES) // CHECKED_SHAPES) == 0 else {}
    peak = _megabytes("VmHWM")
    for shape, result in results.items():
        if (
            not (error := timing.largest_error(result, model(*inputs(*shape))))
            <= timing.ERROR_LIMIT
        ):
            raise SystemExit(f"{way} is off by {error:.1e} at {shape}")
    return peak, peak - before, len(mlirpipe.summaries())


def main() -> None:
    publishing.command_line(__doc__, publishes=False).parse_args()
    shuffled = random.Random(0).sample(SHAPES, len(SHAPES))
    header = ["By", "Compiles", "Largest shape, MB", f"{len(SHAPES):,} shapes, MB", "Ratio"]
    table = publishing.Table(
        "shapes", [*header, "Growth, largest", "Growth, all", "Ratio"], is_timed=False
    )
    for way in WAYS:
        timing.in_new_process(serve, way, [])  # So that both find the cache filled.
        one, every = (timing.in_new_process(serve, way, s) for s in ([max(SHAPES)] * 3, shuffled))
        cells = [(f"{one[n]:.1f}", f"{every[n]:.1f}", f"{every[n] / one[n]:.2f}") for n in (0, 1)]
        table.add([f"`{way}`", every[2], *cells[0], *cells[1]])


if __name__ == "__main__":
    main()
