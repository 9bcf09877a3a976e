"""Races one compile of MiniLM, on sentences of mixed lengths, against peers with dynamic axes.

    python benchmarks/embedding.py

As in sentence-transformers, a batch holds sentences of similar lengths, padded to the longest.
The saved program then serves the same batches in a process that cannot import MLIR.

There are 500 sentences, and tokenising is not timed.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import peers
import pretrained
import publishing
import timing
import torch
import transformers as hf
from peers import OURS

import mlirpipe

SENTENCES, BATCH_SIZES, ROUNDS = 500, (1, 32), 7

Batch = tuple[torch.Tensor, torch.Tensor]


def batches_of(size: int) -> list[Batch]:
    tokenizer = hf.AutoTokenizer.from_pretrained(pretrained.MINILM)
    texts = pretrained.sentences(SENTENCES)
    texts = texts if size == 1 else sorted(texts, key=len)
    groups = (texts[start : start + size] for start in range(0, len(texts), size))
    encoded = (tokenizer(each, padding=True, return_tensors="pt") for each in groups)
    return [(each.input_ids, each.attention_mask) for each in encoded]


def embed(engine: Callable[..., Sequence], batches: Sequence[Batch]) -> torch.Tensor:
    # OpenVINO writes its next result over the last.
    return torch.cat([torch.asarray(engine(*batch)[0], copy=True) for batch in batches])


def onnx_file(model: torch.nn.Module, example: Batch) -> Path:
    path = publishing.FOLDER / "minilm-dynamic.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        axes = {0: "batch", 1: "tokens"}
        torch.onnx.export(model, example, path, dynamic_shapes=(axes, axes), verbose=False)
    return path


def serve_without_mlir(path: Path, size: int) -> list[list[float]]:
    assert "torch_mlir" not in sys.modules
    sys.modules["torch_mlir"] = None
    return embed(mlirpipe.load(path), batches_of(size)).tolist()


@torch.no_grad()
def main() -> None:
    publishing.command_line(__doc__, publishes=False).parse_args()
    torch.set_num_threads(peers.THREADS)
    model, example = pretrained.Embedder(), batches_of(32)[0]
    compiled = mlirpipe.compile(model, example, dynamic_shapes=True, fallback=False)
    engines = {
        "eager": model,
        "ONNX Runtime": peers.onnx_runtime_function(onnx_file(model, example)),
        "OpenVINO": peers.openvino_function(onnx_file(model, example)),
        OURS: compiled,
    }
    header = ["Batch", "Shapes", *(f"{name}, s" for name in engines), "Against the fastest peer"]
    table = publishing.Table("embedding", [*header, "Compiles", "Error", "Error, saved"])
    for size in BATCH_SIZES:
        batches = batches_of(size)
        exact = embed(model, batches)
        errors = {
            name: timing.check(name, embed(each, batches), exact) for name, each in engines.items()
        }
        with tempfile.TemporaryDirectory() as folder:
            compiled.save(path := Path(folder, "minilm.mlp"))
            served = torch.tensor(timing.in_new_process(serve_without_mlir, path, size))
        saved_error = timing.check("the saved program", served, exact)
        runs = {name: partial(embed, engine, batches) for name, engine in engines.items()}
        times = timing.interleave(runs, ROUNDS)
        speedup = timing.against_fastest(times, OURS, engines.keys() - {OURS})
        table.add(
            [
                *(size, len({ids.shape for ids, _ in batches})),
                *(f"{statistics.median(each):.2f}" for each in times.values()),
                *(speedup, len(mlirpipe.summaries())),
                *(f"{errors[OURS]:.0e}", f"{saved_error:.0e}"),
            ]
        )


if __name__ == "__main__":
    main()
