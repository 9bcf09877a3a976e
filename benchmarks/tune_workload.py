"""Races one dynamic MiniLM, tuned for a workload, against a static one tuned at each of its sizes.

    python benchmarks/tune_workload.py [--budget 300]

The four static programs share the same budget equally. Each size has the same share of the tokens.

Ratios are times, as multiples of the static program's. From run to run they move by about 0.02, and
at 16 tokens by 0.06 or more.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import peers
import pretrained
import publishing
import timing
import torch
import transformers as hf

import mlirpipe

SIZES, ROUNDS = ((1, 16), (1, 96), (8, 48), (24, 128)), 41

Batch = tuple[torch.Tensor, torch.Tensor]


def batch_of(rows: int, tokens: int) -> Batch:
    tokenizer = hf.AutoTokenizer.from_pretrained(pretrained.MINILM)
    sentences = pretrained.sentences(20 * rows)
    texts = [" ".join(sentences[row::rows]) for row in range(rows)]
    encoded = tokenizer(texts, truncation=True, max_length=tokens, return_tensors="pt")
    return encoded.input_ids, encoded.attention_mask


def measure(budget: float, folder: Path) -> None:
    model, batches = pretrained.Embedder(), [batch_of(*size) for size in SIZES]
    most = max(ids.numel() for ids, _ in batches)
    workload = [batch for batch in batches for _ in range(most // batch[0].numel())]
    dynamic = {"dynamic_shapes": True, "database": folder / "workload.db"}
    mlirpipe.tune(model, workload=workload, budget=budget, **dynamic)
    tuned = mlirpipe.compile(model, batches[-1], **dynamic)
    untuned = mlirpipe.compile(model, batches[-1], dynamic_shapes=True, database=folder / "none.db")
    header = ["Batch", "Tokens", "Static and tuned, ms", "Dynamic, untuned", "Dynamic, tuned"]
    table = publishing.Table("workload", [*header, "Quartiles"])
    for number, batch in enumerate(batches):
        database = folder / f"{number}.db"
        mlirpipe.tune(model, batch, budget=budget / len(batches), database=database)
        static = mlirpipe.compile(model, batch, database=database)
        programs = {"static": static, "untuned": untuned, "tuned": tuned}
        for name, program in programs.items():
            timing.check(name, program(*batch), model(*batch))
        times = timing.interleave({n: partial(p, *batch) for n, p in programs.items()}, ROUNDS)
        ratios = (f"{timing.speedup(times, 'static', name):.3f}" for name in ("untuned", "tuned"))
        milliseconds = f"{1e3 * statistics.median(times['static']):.2f}"
        table.add(
            [*batch[0].shape, milliseconds, *ratios, timing.quartiles(times, "static", "tuned")]
        )


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--budget", type=float, default=300, help="seconds for each side")
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    with tempfile.TemporaryDirectory() as folder:
        measure(flags.budget, Path(folder))


if __name__ == "__main__":
    main()
