"""Times the way to a first result in a process that finds the program in the cache.

    python benchmarks/warm_start.py [--publish]

PyTorch's share is the time in `torch.export.export`, or in Dynamo and AOTAutograd. mlirpipe's is
all the rest: importing it, finding the program, packing the weights and the call itself. Importing
torch and transformers and reading the model are not counted.
"""

import compileall
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import peers
import pretrained
import publishing
import timing
import torch
import torch._dynamo.utils

import mlirpipe

MODELS = {"BERT-base": pretrained.BERT, "SmolLM2-135M": pretrained.SMOLLM}
WAYS = ("mlirpipe.compile", "torch.compile")
TOKENS, WARM_RUNS = 128, 3


@torch.no_grad()
def first_result(name: str, way: str, folder: str) -> tuple[float, float]:
    """PyTorch's seconds, and mlirpipe's."""
    os.environ["MLIRPIPE_CACHE_DIR"] = folder
    torch.set_num_threads(peers.THREADS)
    model, ids = pretrained.load(name), pretrained.prompt(name, TOKENS)
    model.config.use_cache = False
    exports, export = [], torch.export.export

    def timed_export(*args: object, **kwargs: object) -> object:
        start = time.perf_counter()
        program = export(*args, **kwargs)
        exports.append(time.perf_counter() - start)
        return program

    with mock.patch("torch.export.export", timed_export):
        start = time.perf_counter()
        if way == "mlirpipe.compile":
            result = mlirpipe.compile(model, (ids,), dynamic_shapes=True)(ids)
        else:
            result = torch.compile(model, backend="mlirpipe", options={"freeze": True})(ids)
        seconds = time.perf_counter() - start
    timing.check(name, result[:1], model(ids)[:1])
    tracing = sum(exports) or torch._dynamo.utils.calculate_time_spent()["entire_frame_compile"]
    return tracing, seconds - tracing


def main() -> None:
    flags = publishing.command_line(__doc__).parse_args()
    # As pip does for an installed package.
    compileall.compile_dir(Path(mlirpipe.__file__).parent, quiet=1)
    header = ["Model", "By", "PyTorch's share, s", "mlirpipe's share, s", "With an empty cache, s"]
    table = publishing.Table("warm", header)
    for label, name in MODELS.items():
        for way in WAYS:
            with tempfile.TemporaryDirectory() as folder:
                (_, cold), *warm = (
                    timing.in_new_process(first_result, name, way, folder)
                    for _ in range(1 + WARM_RUNS)
                )
            theirs, ours = map(statistics.median, zip(*warm, strict=True))
            table.add([label, f"`{way}`", f"{theirs:.1f}", f"{ours:.2f}", f"{cold:.1f}"])
    if flags.publish:
        table.publish()


if __name__ == "__main__":
    main()
