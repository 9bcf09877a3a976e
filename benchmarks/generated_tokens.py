"""Checks that a generator, and `generate()` under `torch.compile`, give eager's tokens in f32.

python benchmarks/generated_tokens.py [MODEL ...] [--ways generator]

Under `torch.compile` it tries each kind of cache and padded beams, and counts the compiles.
"""

import argparse
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import pretrained
import torch
import transformers as hf

import mlirpipe

WHISPER = "openai/whisper-tiny"
MODELS = {
    "distilbert/distilgpt2": hf.AutoModelForCausalLM,
    "openai-community/gpt2": hf.AutoModelForCausalLM,
    pretrained.SMOLLM: hf.AutoModelForCausalLM,
    "google-t5/t5-small": hf.AutoModelForSeq2SeqLM,
    WHISPER: hf.AutoModelForSpeechSeq2Seq,
}
GENERATOR = "generator"
WAYS = {
    "default cache": (1, {}),
    "static cache": (1, {"cache_implementation": "static"}),
    "padded beams": (2, {"num_beams": 2}),
}
PROMPTS, NEW_TOKENS = 10, 12


def prompts(name: str, batch: int) -> Iterator[dict[str, torch.Tensor]]:
    """Whisper is given seeded noise."""
    if name == WHISPER:
        yield from ({"input_features": torch.randn(batch, 80, 3000)} for _ in range(2))
        return
    side = "left" if MODELS[name] is hf.AutoModelForCausalLM else "right"
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = pretrained.sentences(PROMPTS * batch)
    for start in range(0, len(texts), batch):
        yield dict(tokenizer(texts[start : start + batch], padding=True, return_tensors="pt"))


def compiles_to_match(name: str, batch: int, options: dict[str, Any]) -> int:
    torch.compiler.reset()
    eager = MODELS[name].from_pretrained(name, dtype=torch.float32).eval()
    model, before = copy.deepcopy(eager), len(mlirpipe.summaries())
    for part in (model, model.get_encoder()) if model.config.is_encoder_decoder else (model,):
        part.compile(backend="mlirpipe", options={"freeze": True})
    for prompt in prompts(name, batch):
        request = {**prompt, **options, "max_new_tokens": NEW_TOKENS, "do_sample": False}
        if not torch.equal(model.generate(**request), eager.generate(**request)):
            raise SystemExit(f"{name} differs from eager with {options}")
    return len(mlirpipe.summaries()) - before


def generator_matches(name: str) -> int:
    """Returns its number of programs: a step, and an encoder if there is one."""
    eager = MODELS[name].from_pretrained(name, dtype=torch.float32).eval()
    generator = mlirpipe.compile_generator(f"hf:{name}", dtype=torch.float32)
    for batch in (1, 3):
        for prompt in itertools.islice(prompts(name, batch), 2):
            request = {**prompt, "max_new_tokens": NEW_TOKENS, "do_sample": False}
            if not torch.equal(generator.generate(**request), eager.generate(**request)):
                raise SystemExit(f"{name} differs from eager in a batch of {batch}")
    return len(generator._saved.programs)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--ways", nargs="+", choices=[GENERATOR, *WAYS], default=[GENERATOR, *WAYS])
    flags = parser.parse_args()
    torch.manual_seed(0)
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    for name in flags.models:
        for way in flags.ways:
            count = (
                generator_matches(name) if way == GENERATOR else compiles_to_match(name, *WAYS[way])
            )
            print(f"{name}, {way}: eager's tokens, {count} compiles", flush=True)


if __name__ == "__main__":
    main()
