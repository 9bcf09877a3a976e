"""The perplexity and size of language models under `quantize=`, untuned, beside llama.cpp's Q4_0.

    pip install llama-cpp-python gguf
    python benchmarks/quantized_perplexity.py [--models 135M 1.7B] [--kinds int8 int4] [--publish]

Each model is in its checkpoint's own dtype, and eager is the reference. The text is prose, in
windows that each start afresh. A size is that of the saved program or of the GGUF file.
"""

import tempfile
from pathlib import Path

import peers
import pretrained
import publishing
import torch
import transformers as hf

import mlirpipe

TOKENS, WINDOW = 2048, 256
Q4_0 = "Q4_0"


class Logits(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = hf.AutoModelForCausalLM.from_pretrained(name)
        self.eval().requires_grad_(False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False).logits[0]


def perplexity(logits: list[torch.Tensor], windows: list[torch.Tensor]) -> float:
    pairs = zip(logits, windows, strict=True)
    losses = [torch.nn.functional.cross_entropy(x[:-1].float(), ids[0, 1:]) for x, ids in pairs]
    return torch.stack(losses).mean().exp().item()


def divergence(logits: list[torch.Tensor], exact: list[torch.Tensor]) -> float:
    """The mean KL divergence of a token's distribution, which chance moves less than perplexity."""
    pairs = ([x.float().log_softmax(-1) for x in pair] for pair in zip(logits, exact, strict=True))
    return torch.stack([(p.exp() * (p - q)).sum(-1).mean() for q, p in pairs]).mean().item()


def ours(model: Logits, kind: str, windows: list[torch.Tensor], folder: Path) -> tuple[list, int]:
    compiled = mlirpipe.compile(model, (windows[0],), quantize=kind, fallback=False)
    compiled.save(path := folder / f"{kind}.mlp")
    return list(map(compiled, windows)), path.stat().st_size


def theirs(model: Logits, windows: list[torch.Tensor], folder: Path) -> tuple[list, int]:
    import llama_peer

    path = llama_peer.quantized_gguf(model.model, folder, Q4_0)
    peer = llama_peer.LlamaCpp(path, model.model.config.vocab_size, flash_attention=False)
    return [
        torch.from_numpy(peer.all_logits(ids[0].tolist())) for ids in windows
    ], path.stat().st_size


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__)
    parser.add_argument("--models", nargs="+", default=["135M", "360M", "1.7B"])
    parser.add_argument("--kinds", nargs="+", default=["int8", "int4", Q4_0])
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    header = ["SmolLM2", "Precision", "MB", "Perplexity", "Against eager", "KL divergence"]
    table = publishing.Table("perplexity", header, is_timed=False)
    for size in flags.models:
        name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        model, text = Logits(name), " ".join(pretrained.sentences(200))
        ids = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
        windows = list(ids[:, :TOKENS].split(WINDOW, 1))
        exact = list(map(model, windows))
        usual, nbytes = perplexity(exact, windows), sum(w.nbytes for w in model.parameters())
        table.add([size, "eager, bf16", f"{nbytes / 1e6:.0f}", f"{usual:.2f}", "", ""])
        for kind in flags.kinds:
            with tempfile.TemporaryDirectory() as folder:
                if kind == Q4_0:
                    engine, (logits, nbytes) = (
                        f"llama.cpp, {kind}",
                        theirs(model, windows, Path(folder)),
                    )
                else:
                    engine, (logits, nbytes) = f"`{kind}`", ours(model, kind, windows, Path(folder))
            found = perplexity(logits, windows)
            figures = (
                f"{found:.2f}",
                f"{found / usual - 1:+.1%}",
                f"{divergence(logits, exact):.4f}",
            )
            table.add([size, engine, f"{nbytes / 1e6:.0f}", *figures])
    if flags.publish:
        table.publish()


if __name__ == "__main__":
    main()
