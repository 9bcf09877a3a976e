"""Races SmolLM2-135M through transformers' plain `generate()` against llama.cpp, in f32.

    pip install llama-cpp-python gguf   # builds llama.cpp for this CPU
    python benchmarks/generating.py [--rounds N]

A step is one call of the model, without the rest of `generate()`. The least time for it is that
of reading the weights, keys and values once, at the bandwidth that two threads reach here.

The prompt has 128 tokens and the reply 64. llama.cpp has the same weights, and ratios are against
the faster of its two settings. The bandwidth is a best case, not a sustained rate.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import llama_peer
import peers
import pretrained
import publishing
import timing
import torch
import transformers as hf
from peers import OURS

from mlirpipe.compiler import targets
from mlirpipe.tuning.measuring import peaks

PROMPT_TOKENS, NEW_TOKENS, CAPACITIES = 128, 64, (256, 8192)
LLAMA_ERROR_LIMIT = 1e-2
"""Its keys and values are in f16."""
LLAMAS = {"llama.cpp": False, "llama.cpp, flash attention": True}


class Seconds(NamedTuple):
    prompt: float
    """Up to the first new token."""
    token: float
    """The mean for each later one."""
    step: float


Generation = tuple[list[int], list[torch.Tensor], Seconds]
"""The new tokens, the logits behind each, and the times."""


class TimedModel:
    """Also the streamer of its `generate()`, which is given the prompt and then each token."""

    def __init__(self, compiles: bool, model: torch.nn.Module | None = None) -> None:
        self.model, self._clock, self._steps = model or pretrained.load(pretrained.SMOLLM), [], []
        if compiles:
            self.model.compile(backend="mlirpipe", options={"freeze": True})
        call = self.model._compiled_call_impl or self.model._call_impl

        def timed(*args: object, **kwargs: object) -> object:
            start = time.perf_counter()
            result = call(*args, **kwargs)
            self._steps.append(time.perf_counter() - start)
            return result

        self.model._compiled_call_impl = timed

    def put(self, _tokens: torch.Tensor) -> None:
        self._clock.append(time.perf_counter())

    def end(self) -> None:
        pass

    def generate(self, ids: torch.Tensor, cache: hf.Cache | None, keeps_logits: bool) -> Generation:
        if cache is not None:
            cache.reset()
        self._clock, self._steps, start = [], [], time.perf_counter()
        result = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            cache=cache,
            max_new_tokens=NEW_TOKENS,
            eos_token_id=None,
            do_sample=False,
            streamer=self,
            return_dict_in_generate=True,
            output_logits=keeps_logits,
        )
        seconds = _seconds(start, self._clock[1:], self._steps[1:])
        logits = [each[0] for each in result.logits or ()]
        return result.sequences[0, PROMPT_TOKENS:].tolist(), logits, seconds


def _seconds(start: float, clock: list[float], steps: list[float]) -> Seconds:
    assert len(clock) == NEW_TOKENS
    return Seconds(clock[0] - start, (clock[-1] - clock[0]) / len(steps), statistics.mean(steps))


def with_llama(llama: llama_peer.LlamaCpp, ids: torch.Tensor, keeps_logits: bool) -> Generation:
    tokens, kept, clock, start = [], [], [], time.perf_counter()
    for logits in itertools.islice(llama.logits(ids[0].tolist()), NEW_TOKENS):
        tokens.append(int(logits.argmax()))
        kept += [torch.tensor(logits)] if keeps_logits else []
        clock.append(time.perf_counter())
    return tokens, kept, _seconds(start, clock, [b - a for a, b in itertools.pairwise(clock)])


def engines_for(eager: TimedModel) -> dict[str, Callable[[bool], Generation]]:
    ids, config = pretrained.prompt(pretrained.SMOLLM, PROMPT_TOKENS), eager.model.config
    if not (path := publishing.FOLDER / "smollm2-f32.gguf").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        llama_peer.write_gguf(eager.model, path)
    engines = {"eager": partial(eager.generate, ids, None)}
    for name, flash_attention in LLAMAS.items():
        llama = llama_peer.LlamaCpp(path, config.vocab_size, flash_attention)
        engines[name] = partial(with_llama, llama, ids)
    ours = TimedModel(compiles=True)
    engines[OURS] = partial(ours.generate, ids, None)
    for capacity in CAPACITIES:
        cache = hf.StaticCache(config, capacity)
        engines[f"{OURS}, static cache of {capacity:,}"] = partial(ours.generate, ids, cache)
    return engines


def check(name: str, actual: Generation, exact: Generation) -> float:
    """llama.cpp may take another token at a near tie, and is compared up to there."""
    same = len(list(itertools.takewhile(bool, map(int.__eq__, actual[0], exact[0]))))
    error = timing.largest_error(actual[1][: same + 1], exact[1][: same + 1])
    if not error <= (LLAMA_ERROR_LIMIT if name in LLAMAS else timing.ERROR_LIMIT):
        raise SystemExit(f"{name} is off by {error:.1e}")
    if same < NEW_TOKENS and name not in LLAMAS:
        raise SystemExit(f"{name} differs from eager at token {same}")
    return error


def step_bytes(model: torch.nn.Module) -> float:
    config, weights = model.config, sum(weight.nbytes for weight in model.parameters())
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    return weights + per_token * (PROMPT_TOKENS + NEW_TOKENS / 2)


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__, publishes=False)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    # One model meets three kinds of cache here. Past its limit, Dynamo would quietly run eager.
    torch._dynamo.config.recompile_limit = 32
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    engines = engines_for(eager := TimedModel(compiles=False))
    exact = engines["eager"](True)
    errors = {name: check(name, engine(True), exact) for name, engine in engines.items()}
    rounds: dict[str, list[Seconds]] = {name: [] for name in engines}
    bandwidths = []
    for _ in range(flags.rounds):
        bandwidths.append(peaks._measure(targets.resolve("cpu"), peers.THREADS)[0].bytes_per_second)
        for name in timing.in_turns(list(engines), len(bandwidths)):
            rounds[name].append(engines[name](False)[2])
    bandwidth = statistics.median(bandwidths)
    header = ["Engine", "Prompt, ms", "Against llama.cpp", "Tokens a second", "Against llama.cpp"]
    header += ["Step, ms", f"Of {bandwidth / 1e9:.1f} GB/s", "Error"]
    table = publishing.Table("generating", header)
    prompts = {name: [each.prompt for each in times] for name, times in rounds.items()}
    tokens = {name: [each.token for each in times] for name, times in rounds.items()}
    for name in engines:
        step = statistics.median(each.step for each in rounds[name])
        ratios = [timing.against_fastest(times, name, LLAMAS) for times in (prompts, tokens)]
        table.add(
            [
                *(name, f"{1e3 * statistics.median(prompts[name]):.0f}", ratios[0]),
                *(f"{1 / statistics.median(tokens[name]):.1f}", ratios[1]),
                *(f"{1e3 * step:.1f}", f"{step_bytes(eager.model) / bandwidth / step:.0%}"),
                f"{errors[name]:.0e}",
            ]
        )


if __name__ == "__main__":
    main()
