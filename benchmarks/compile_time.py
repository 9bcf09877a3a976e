"""Times the way from a model to its first result, each time in a new process.

    python benchmarks/compile_time.py [cold] [depth] [--publish]

`cold` has empty caches, for Inductor too. It then times the loading of a saved program.
`depth` compiles BERT with 12 and 120 layers, and a narrow BERT, whose weights cost next to nothing.
Importing torch and transformers and building the model are not counted; importing the compiler is.

Our share is all but `torch.export`, and includes packing the weights. Only `cold` is published.
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import models
import peers
import publishing
import timing
import torch

import mlirpipe


def _inductor(case: models.Case, folder: Path) -> Callable:
    run = peers.inductor(case, folder)
    return lambda *_: run()


def compile_model(case: models.Case, _folder: Path, dynamic_shapes: bool = False) -> Callable:
    return mlirpipe.compile(case.model, case.args, fallback=False, dynamic_shapes=dynamic_shapes)


def _load(_case: models.Case, folder: Path) -> Callable:
    return mlirpipe.load(folder / "model.mlp")


class Start(NamedTuple):
    seconds: float
    tracing: float
    """The part that `torch.export` takes, with our hooks inside it."""

    @property
    def cells(self) -> list[str]:
        return [f"{each:.1f}" for each in (self.seconds, self.tracing, self.ours)]

    @property
    def ours(self) -> float:
        return self.seconds - self.tracing


@torch.no_grad()
def _timed(work: Callable, name: str, layers: int | None, folder: Path, saves: bool) -> Start:
    os.environ.update(
        MLIRPIPE_CACHE_DIR=f"{folder}/ours", TORCHINDUCTOR_CACHE_DIR=f"{folder}/theirs"
    )
    torch.set_num_threads(peers.THREADS)
    case, export, traces = models.build(name, layers=layers), torch.export.export, []

    def timed_export(*args: Any, **kwargs: Any) -> Any:
        begun = time.perf_counter()
        program = export(*args, **kwargs)
        traces.append(time.perf_counter() - begun)
        return program

    with mock.patch.object(torch.export, "export", timed_export):
        start = time.perf_counter()
        ready = work(case, folder)
        result = ready(*case.args)
        seconds = time.perf_counter() - start
    if saves:
        ready.save(folder / "model.mlp")
    timing.check(name, result, case.model(*case.args))
    return Start(seconds, sum(traces))


def first_result(
    work: Callable, name: str, folder: str, layers: int | None = None, saves: bool = False
) -> Start:
    return timing.in_new_process(_timed, work, name, layers, Path(folder), saves)


def cold() -> publishing.Table:
    header = ["Model", "Inductor", "mlirpipe", "PyTorch's tracing", "Our share", "Saved"]
    table = publishing.Table("cold", header)
    for name in models.NAMES:
        with tempfile.TemporaryDirectory() as folder:
            theirs = first_result(_inductor, name, folder)
            ours = first_result(compile_model, name, folder, saves=True)
            loaded = first_result(_load, name, folder)
        table.add([name, f"{theirs.seconds:.1f}", *ours.cells, f"{loaded.seconds:.2f}"])
    return table


def depth() -> publishing.Table:
    header = ["Model", "Layers", "Seconds", "PyTorch's tracing", "Our share", "Against 12 layers"]
    table = publishing.Table("depth", header)
    for name in ("bert", "narrow_bert"):
        shares = []
        for layers in (12, 120):
            with tempfile.TemporaryDirectory() as folder:
                start = first_result(compile_model, name, folder, layers)
            shares.append(start.ours)
            table.add([name, layers, *start.cells, f"{start.ours / shares[0]:.2f}"])
    return table


def main() -> None:
    parser = publishing.command_line(__doc__)
    parser.add_argument("parts", nargs="*", default=["cold", "depth"])
    flags = parser.parse_args()
    for part in flags.parts:
        table = {"cold": cold, "depth": depth}[part]()
        if flags.publish and part == "cold":
            table.publish()


if __name__ == "__main__":
    main()
