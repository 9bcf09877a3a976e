"""The trained models of the benchmarks of serving, and English text to give them."""

import random
import re
from pydoc_data.topics import topics

import torch
import transformers as hf

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()


def load(name: str) -> torch.nn.Module:
    kind = hf.AutoModelForCausalLM if name == SMOLLM else hf.AutoModel
    return kind.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)


class Embedder(torch.nn.Module):
    """MiniLM as sentence-transformers uses it: the mean over the tokens, scaled to length 1."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = load(MINILM)
        self.eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor]:
        states = self.encoder(ids, mask).last_hidden_state
        return (torch.nn.functional.normalize((states * mask[..., None]).sum(1), dim=-1),)


def sentences(count: int) -> list[str]:
    """A seeded sample of the prose in Python's language reference, which every Python has."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    found = (each for text in paragraphs for each in re.split(r"(?<=\.) (?=[A-Z])", text))
    prose = sorted({each for each in found if re.fullmatch(r"[A-Z][^|=+]+\.", each)})
    return random.Random(0).sample(prose, count)


def prompt(name: str, tokens: int) -> torch.Tensor:
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    return tokenizer(" ".join(sentences(20)), return_tensors="pt").input_ids[:, :tokens]
