"""Times the way from a model to its first result, each time in a new process.

    python benchmarks/compile_time.py [cold] [depth] [--publish]

`cold` has empty caches, for Inductor too. It then times the loading of a saved program.
`depth` compiles BERT with more and more layers. Importing torch and transformers and building the
model are not counted; importing the compiler is.
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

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


@torch.no_grad()
def _timed(work: Callable, name: str, layers: int | None, folder: Path, saves: bool) -> float:
    os.environ.update(
        MLIRPIPE_CACHE_DIR=f"{folder}/ours", TORCHINDUCTOR_CACHE_DIR=f"{folder}/theirs"
    )
    torch.set_num_threads(peers.THREADS)
    case = models.build(name, layers=layers)
    start = time.perf_counter()
    ready = work(case, folder)
    result = ready(*case.args)
    seconds = time.perf_counter() - start
    if saves:
        ready.save(folder / "model.mlp")
    timing.check(name, result, case.model(*case.args))
    return seconds


def first_result(
    work: Callable, name: str, folder: str, layers: int | None = None, saves: bool = False
) -> float:
    return timing.in_new_process(_timed, work, name, layers, Path(folder), saves)


def cold() -> publishing.Table:
    table = publishing.Table(
        "cold", ["Model", "Inductor, cold", "mlirpipe, cold", "Ratio", "Saved"]
    )
    for name in models.NAMES:
        with tempfile.TemporaryDirectory() as folder:
            theirs = first_result(_inductor, name, folder)
            ours = first_result(compile_model, name, folder, saves=True)
            loaded = first_result(_load, name, folder)
        table.add([name, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}", f"{loaded:.2f}"])
    return table


def depth() -> publishing.Table:
    table = publishing.Table("depth", ["Layers", "Seconds", "Seconds for each layer"])
    for layers in (12, 60, 120):
        with tempfile.TemporaryDirectory() as folder:
            seconds = first_result(compile_model, "bert", folder, layers)
        table.add([layers, f"{seconds:.1f}", f"{seconds / layers:.2f}"])
    return table


def main() -> None:
    parser = publishing.command_line(__doc__)
    parser.add_argument("parts", nargs="*", default=["cold", "depth"])
    flags = parser.parse_args()
    for part in flags.parts:
        table = {"cold": cold, "depth": depth}[part]()
        if flags.publish:
            table.publish()


if __name__ == "__main__":
    main()
