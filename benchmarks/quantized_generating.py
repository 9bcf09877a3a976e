"""Races SmolLM2-135M in int8 and int4, through `generate()`, against llama.cpp's Q8_0 and Q4_0.

    pip install llama-cpp-python gguf   # builds llama.cpp for this CPU
    python benchmarks/quantized_generating.py [--rounds N]

A step is one call of the model. What `generate()` adds to it is transformers' own share.

A quantised model may take other tokens than the original, so each engine's logits are compared with
eager's on the tokens that the engine took.

That error comes from the recipe: torchao's `int8` has one scale for a token's activations, where
Q8_0 has one for each 32. Before timing, our logits must be within twice eager's distance from
itself on that recipe, or within 1e-4.
"""

import statistics
from collections.abc import Callable
from functools import partial

import generating
import llama_peer
import peers
import pretrained
import publishing
import recipes
import timing
import torch
from peers import OURS
from torch.nn.attention import SDPBackend, sdpa_kernel

FORMATS = {"Q8_0": ("int8", "int8 weights"), "Q4_0": ("int8 by int4", "int4 weights")}


def logits_of(model: torch.nn.Module, ids: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    """Eager's, for each of the new tokens."""
    text = torch.cat([ids, torch.tensor([tokens[:-1]])], 1)
    return model(text, use_cache=False).logits[0, -len(tokens) :]


def checked_error(
    engine: Callable[[bool], generating.Generation],
    ids: torch.Tensor,
    original: torch.nn.Module,
    recipe: str | None = None,
) -> float:
    """Against the original. Ours is also checked against eager on the same recipe."""
    tokens, logits, _ = engine(True)
    actual = [torch.stack(logits)]
    if recipe:
        model = recipes.quantized(original, recipe)
        expected = [logits_of(model, ids, tokens)]
        # Quantised activations magnify rounding, even between two of eager's own kernels.
        with sdpa_kernel(SDPBackend.MATH):
            noise = timing.largest_error([logits_of(model, ids, tokens)], expected)
        timing.check(f"{OURS}, {recipe}", actual, expected, max(timing.ERROR_LIMIT, 2 * noise))
    return timing.largest_error(actual, [logits_of(original, ids, tokens)])


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    # The models share their class. Past its limit, Dynamo would quietly run eager.
    torch._dynamo.config.recompile_limit = 32
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    model, ids = (
        pretrained.load(pretrained.SMOLLM),
        pretrained.prompt(pretrained.SMOLLM, generating.PROMPT_TOKENS),
    )
    header = ["Engine", "Prompt, ms", "Step, ms", "Against llama.cpp", "Tokens a second"]
    header += ["transformers' share", "Error against f32"]
    table = publishing.Table("quantized generating", header)
    for kind in flags.formats:
        path, engines = llama_peer.quantized_gguf(model, publishing.FOLDER, kind), {}
        for name, flash_attention in generating.LLAMAS.items():
            llama = llama_peer.LlamaCpp(path, model.config.vocab_size, flash_attention)
            engines[f"{name}, {kind}"] = partial(generating.with_llama, llama, ids)
        rivals = list(engines)
        errors = {name: checked_error(engines[name], ids, model) for name in rivals}
        for recipe in FORMATS[kind]:
            ours = generating.TimedModel(compiles=True, model=recipes.quantized(model, recipe))
            name = f"{OURS}, {recipe}"
            engines[name] = partial(ours.generate, ids, None)
            errors[name] = checked_error(engines[name], ids, model, recipe)
        rounds: dict[str, list[generating.Seconds]] = {name: [] for name in engines}
        for number in range(flags.rounds):
            for name in timing.in_turns(list(engines), number):
                rounds[name].append(engines[name](False)[2])
        steps = {name: [each.step for each in times] for name, times in rounds.items()}
        for name, times in rounds.items():
            prompt, token, step = map(statistics.median, zip(*times, strict=True))
            ratio = timing.against_fastest(steps, name, rivals)
            share = "" if name in rivals else f"{1 - step / token:.0%}"
            cells = f"{1e3 * prompt:.0f}", f"{1e3 * step:.2f}", ratio, f"{1 / token:.0f}"
            table.add([name, *cells, share, f"{errors[name]:.3f}"])


if __name__ == "__main__":
    main()
