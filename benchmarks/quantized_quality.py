"""Each recipe on trained weights: that nothing falls back, its saved size, and its quality.

    python benchmarks/quantized_quality.py [--models bert smollm2 resnet50]

The reference is eager on the same quantised model. Where activations are quantised, a sum near a
tie may round either way, and later layers magnify that. So the last column shows how far eager is
from itself with its plain kernels for attention and convolution in place of its fast ones.

The inputs are 2,048 tokens of prose and eight photographs. Eager's int8 matmuls are done in
doubles, which hold the same sums exactly and are quicker without VNNI.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import models
import peers
import pretrained
import publishing
import recipes
import torch
import transformers as hf
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import mlirpipe

TOKENS, WINDOW, SENTENCES = 2048, 256, 32


class Subject(NamedTuple):
    model: torch.nn.Module
    calls: list[tuple]
    recipes: list[str]
    compare: Callable[[list, list], str]
    """The outputs of all calls, with those of the reference."""


class Pooled(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = pretrained.load(pretrained.BERT)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.encoder(ids).last_hidden_state.mean(1)


class Losses(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = pretrained.load(pretrained.SMOLLM)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        logits = self.model(ids, use_cache=False).logits
        return -logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])


def cosines(actual: list, expected: list) -> str:
    gaps = 1 - F.cosine_similarity(torch.cat(actual).double(), torch.cat(expected).double())
    return f"1 - cosine: mean {gaps.mean():.0e}, most {gaps.max():.0e}"


def perplexities(actual: list, expected: list) -> str:
    ours, theirs = (torch.cat(losses).mean().exp().item() for losses in (actual, expected))
    return f"perplexity {ours:.3f}, {ours / theirs - 1:+.3%}"


def _text(name: str, count: int) -> torch.Tensor:
    text = " ".join(pretrained.sentences(200))
    return hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :count]


def bert() -> Subject:
    calls = [(ids,) for ids in _text(pretrained.BERT, 64 * SENTENCES).split(64, 1)]
    return Subject(Pooled().eval(), calls, [*recipes.TORCHAO, recipes.DYNAMIC], cosines)


def smollm2() -> Subject:
    calls = [(ids,) for ids in _text(pretrained.SMOLLM, TOKENS).split(WINDOW, 1)]
    return Subject(Losses().eval(), calls, list(recipes.TORCHAO), perplexities)


class Features(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = models.build("resnet50").model

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixels)[1].flatten(1)


def resnet50() -> Subject:
    """On crops of the two photographs that come with scikit-learn."""
    from sklearn.datasets import load_sample_images

    photos = [torch.tensor(each).permute(2, 0, 1) / 255 for each in load_sample_images().images]
    crops = [photo[None, :, 100:324, x : x + 224] for photo in photos for x in (0, 130, 260, 390)]
    calls = [((crop.contiguous() - 0.45) / 0.225,) for crop in crops]
    return Subject(Features().eval(), calls, [recipes.PT2E], cosines)


class IntegerSumsInDoubles(TorchDispatchMode):
    """Without VNNI, eager's int8 matmul takes minutes. Doubles hold the same sums exactly."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None) -> object:
        if op is torch.ops.aten._int_mm.default:
            return (args[0].double() @ args[1].double()).int()
        return op(*args, **(kwargs or {}))


def eager_again(model: torch.nn.Module, calls: list[tuple]) -> list:
    with torch.backends.mkldnn.flags(False, allow_tf32=None), sdpa_kernel(SDPBackend.MATH):
        return [model(*args) for args in calls]


SUBJECTS = {each.__name__: each for each in (bert, smollm2, resnet50)}


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--recipes", nargs="+", help="only these")
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    header = ["Model", "Recipe", "Saved, of f32 weights", "Against eager", "Eager against itself"]
    table = publishing.Table("quantized quality", header, is_timed=False)
    for name in flags.models:
        subject = SUBJECTS[name]()
        whole = sum(weight.nbytes for weight in subject.model.parameters())
        for recipe in (each for each in subject.recipes if each in (flags.recipes or [each])):
            model = recipes.quantized(subject.model, recipe, subject.calls)
            compiled = mlirpipe.compile(model, subject.calls[0], fallback=False)
            with tempfile.TemporaryDirectory() as folder:
                compiled.save(path := Path(folder, "model.mlp"))
                share, loaded = path.stat().st_size / whole, mlirpipe.load(path)
                actual = [loaded(*args) for args in subject.calls]
            with IntegerSumsInDoubles():
                expected = [model(*args) for args in subject.calls]
                again = eager_again(model, subject.calls)
            gaps = [subject.compare(each, expected) for each in (actual, again)]
            table.add([name, recipe, f"{share:.3f}", *gaps])


if __name__ == "__main__":
    main()
