"""Races `compile_generator` on SmolLM2 against llama.cpp, and in int4 against onnxruntime-genai.

    pip install llama-cpp-python gguf onnxruntime-genai   # builds llama.cpp for this CPU
    python benchmarks/generator.py [PART ...] [--models 135M 1.7B] [--kinds int4] [--publish]

    speed   reading prompts, and decoding after a short one and a long one
    more    a batch of 8 against one stream, and prompt lookup against none
    start   the first token from a saved file, from the start of a process, and its peak memory

Ratios are against the fastest peer. A plain read is of as many bytes as the weights have, at the
bandwidth that two threads reach here. An error is that of the centred logits after a prompt.
"""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import llama_peer
import numpy as np
import peers
import pretrained
import publishing
import timing
import torch
import transformers as hf
from peers import OURS

import mlirpipe
from mlirpipe.compiler import targets
from mlirpipe.tuning.measuring import peaks

FORMATS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
SHORT, LONG, CONTEXT, NEW_TOKENS, BATCH, GUESSES = 128, 2000, 4000, 48, 8, 10
LARGEST_ERROR = 0.7
"""Four bits move a small model's logits by a few tenths, and a fault moves them by about 1."""
ENDLESS = {"eos_token_id": None, "do_sample": False}
REWRITE = "Copy the following text word for word, and correct only its spelling mistakes.\n\n{}"
WRITE = "Write a long story about a lighthouse keeper who finds a map."

OUR_START = """
import mlirpipe
next(mlirpipe.load({path!r}).chat([{{"role": "user", "content": {question!r}}}]))
"""
THEIR_START = """
import llama_cpp as api
api.llama_backend_init()
model = api.llama_model_load_from_file({path!r}.encode(), api.llama_model_default_params())
settings = api.llama_context_default_params()
settings.n_threads = settings.n_threads_batch = {threads}
tokens = (api.llama_token * len({tokens}))(*{tokens})
context = api.llama_init_from_model(model, settings)
assert not api.llama_decode(context, api.llama_batch_get_one(tokens, len(tokens)))
"""
"""It is given tokens, so it loads no tokenizer."""
PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


class Ours:
    def __init__(self, path: Path) -> None:
        self.generator = mlirpipe.load(path)

    def first_logits(self, prompt: list[int]) -> np.ndarray:
        keywords = {"return_dict_in_generate": True, "output_logits": True}
        return self.generator.generate([prompt], max_new_tokens=1, **keywords).logits[0][0]

    def run(self, prompt: list[int], count: int, known: int) -> None:
        if not known:
            self.generator._idle.clear()
        self.generator.generate([prompt], max_new_tokens=count, **ENDLESS)


class Peer:
    """`logits(prompt, known)` decodes greedily, with so many of the tokens in its cache already."""

    def __init__(self, logits: Callable[[list[int], int], Iterator[np.ndarray]]) -> None:
        self._logits = logits

    def first_logits(self, prompt: list[int]) -> np.ndarray:
        return next(self._logits(prompt, 0)).copy()

    def run(self, prompt: list[int], count: int, known: int) -> None:
        for _ in itertools.islice(self._logits(prompt, known), count):
            pass


def onnxruntime_genai(name: str, folder: Path) -> Peer:
    """As its own builder makes the model, with int8 activations."""
    import onnxruntime_genai as og

    if not (folder / "genai_config.json").exists():
        flags = ["-m", name, "-o", folder, "-p", "int4", "-e", "cpu", "-c", folder / "cache"]
        flags += ["--extra_options", "int4_accuracy_level=4", "hf_token=false"]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *flags], check=True, stdout=subprocess.DEVNULL)
    config = og.Config(str(folder))
    options = f'{{"session_options": {{"intra_op_num_threads": {peers.THREADS}}}}}'
    config.overlay(f'{{"model": {{"decoder": {options}}}}}')
    settings = og.GeneratorParams(model := og.Model(config))
    settings.set_search_options(max_length=CONTEXT + 2 * NEW_TOKENS)
    generator = og.Generator(model, settings)

    def logits(prompt: list[int], known: int) -> Iterator[np.ndarray]:
        generator.rewind_to(known)
        tokens = prompt[known:]
        while True:
            generator.append_tokens(tokens)
            yield (found := generator.get_logits().ravel())
            tokens = [int(found.argmax())]

    return Peer(logits)


class Case:
    """One model in one format."""

    def __init__(self, size: str, kind: str, rounds: int, long_rounds: int) -> None:
        self.long_rounds = long_rounds
        self.name, self.label = f"HuggingFaceTB/SmolLM2-{size}-Instruct", [size, kind]
        self.folder, self.kind, self.rounds = publishing.FOLDER / f"smollm2-{size}", kind, rounds
        self.tokenizer = hf.AutoTokenizer.from_pretrained(self.name)
        self.tokens = self.tokenizer(" ".join(pretrained.sentences(400))).input_ids[:CONTEXT]
        model = hf.AutoModelForCausalLM.from_pretrained(self.name).requires_grad_(False)
        self.gguf = llama_peer.quantized_gguf(model, self.folder, FORMATS[kind])
        prompt = torch.tensor([self.tokens[:SHORT]])
        self.exact = model.float()(prompt, logits_to_keep=1).logits[0, 0]
        self.path, quantize = self.folder / f"{kind}.mlp", None if kind == "bf16" else kind
        mlirpipe.compile_generator(f"hf:{self.name}", quantize=quantize).save(self.path)

    def speed(self) -> list[str]:
        engines: dict[str, Any] = {OURS: Ours(self.path)}
        for flash in (False, True):
            peer = llama_peer.LlamaCpp(self.gguf, len(self.exact), flash, CONTEXT + 2 * NEW_TOKENS)
            engines["llama.cpp" + ", flash attention" * flash] = Peer(peer.logits)
        if self.kind == "int4" and find_spec("onnxruntime_genai"):
            engines["onnxruntime-genai"] = onnxruntime_genai(self.name, self.folder / "onnx")
        rivals = list(engines)[1:]
        errors = {
            name: timing.check(
                name,
                [_centred(x.first_logits(self.tokens[:SHORT]))],
                [_centred(self.exact)],
                LARGEST_ERROR,
            )
            for name, x in engines.items()
        }

        def race(length: int, count: int, known: int, rounds: int) -> timing.Times:
            prompt = self.tokens[:length]
            runs = {name: partial(x.run, prompt, count, known) for name, x in engines.items()}
            return timing.interleave(runs, rounds)

        reading, decoding = [], []
        for length, context, rounds in (
            (SHORT, SHORT + 2, self.rounds),
            (LONG, CONTEXT, self.long_rounds),
        ):
            reading.append(race(length, 1, 0, rounds))
            for each in engines.values():
                each.run(self.tokens[: context - 1], 1, length)
            decoding.append(race(context, NEW_TOKENS, context - 1, self.rounds))

        def ratio(times: timing.Times) -> str:
            return timing.against_fastest(times, OURS, rivals)

        short, long = (statistics.median(times[OURS]) / NEW_TOKENS for times in decoding)
        fastest = timing.fastest_rival(decoding[0], OURS, rivals)
        return [
            *(x for t in reading for x in (f"{1e3 * statistics.median(t[OURS]):.0f}", ratio(t))),
            *(f"{1 / short:.1f}", ratio(decoding[0]), fastest),
            f"{self._plain_read(engines[OURS].generator) / short:.0%}",
            *(f"{1 / long:.1f}", ratio(decoding[1])),
            *(f"{errors[OURS]:.3f}", f"{errors[fastest]:.3f}"),
        ]

    def more(self) -> list[str]:
        generator = mlirpipe.load(self.path)

        def seconds_for_each_token(rows: int) -> float:
            prompts = np.reshape(self.tokens[: rows * 16], (rows, 16))
            run = partial(generator.generate, prompts, **ENDLESS)
            run(max_new_tokens=1)
            first, whole = (
                timing.seconds_of(partial(run, max_new_tokens=n)) for n in (1, NEW_TOKENS)
            )
            return (whole - first) / rows

        rounds = [list(map(seconds_for_each_token, (1, BATCH))) for _ in range(self.rounds)]
        times = dict(zip(("one", OURS), map(list, zip(*rounds, strict=True)), strict=True))
        cells = [timing.against_fastest(times, OURS, ["one"])]
        for question in (REWRITE.format(self.tokenizer.decode(self.tokens[:200])), WRITE):
            run = partial(generator.generate, [self._chat(question)], max_new_tokens=192, **ENDLESS)
            runs = {"plain": run, OURS: partial(run, prompt_lookup_num_tokens=GUESSES)}
            if not np.array_equal(*(each() for each in runs.values())):
                raise SystemExit("prompt lookup changes the tokens")
            times = timing.interleave(runs, self.rounds)
            cells.append(timing.against_fastest(times, OURS, ["plain"]))
        return cells

    def start(self) -> list[str]:
        given = {"question": WRITE, "tokens": self._chat(WRITE), "threads": peers.THREADS}
        scripts = {
            OURS: OUR_START.format(path=str(self.path), **given),
            "llama.cpp": THEIR_START.format(path=str(self.gguf), **given),
        }
        found: dict[str, list[tuple[float, int]]] = {name: [] for name in scripts}
        environment = os.environ | {"OMP_NUM_THREADS": str(peers.THREADS)}
        for number in range(self.rounds):
            for name in timing.in_turns(list(scripts), number):
                start, ending = time.time(), f"import time; print(time.time()); {PEAK}"
                command = [sys.executable, "-c", scripts[name] + ending]
                done = subprocess.run(command, capture_output=True, check=True, env=environment)
                end, kilobytes = done.stdout.split()
                found[name].append((float(end) - start, int(kilobytes)))
        medians = [list(map(statistics.median, zip(*each, strict=True))) for each in found.values()]
        return [f"{s:.2f}" for s, _ in medians] + [f"{kb * 1024 / 1e6:.0f}" for _, kb in medians]

    def _chat(self, question: str) -> list[int]:
        messages = [{"role": "user", "content": question}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids

    def _plain_read(self, generator: Any) -> float:
        weights = generator._saved.programs[0].plans[0].weights
        nbytes = sum({each.memory.ctypes.data: each.nbytes for each in weights}.values())
        return nbytes / peaks._measure(targets.resolve("cpu"), peers.THREADS)[0].bytes_per_second


def _centred(logits: Any) -> torch.Tensor:
    """A shift of them all changes no probability."""
    wide = torch.as_tensor(logits).double()
    return wide - wide.mean()


HEADERS = {
    "speed": [
        *(f"Prompt of {SHORT}, ms", "Ratio", f"Of {LONG:,}, ms", "Ratio"),
        *("Tokens a second", "Ratio", "Fastest peer", "Of a plain read"),
        *(f"After {CONTEXT:,} tokens", "Ratio", "Error", "Peer's error"),
    ],
    "more": [f"Batch of {BATCH}", "Lookup, rewriting", "Lookup, writing"],
    "start": ["First token, s", "llama.cpp's", "Peak, MB", "llama.cpp's"],
}


@torch.no_grad()
def main() -> None:
    parser = publishing.command_line(__doc__)
    parser.add_argument("parts", nargs="*", default=list(HEADERS), metavar="PART")
    parser.add_argument("--models", nargs="+", default=["135M", "360M", "1.7B"])
    parser.add_argument("--kinds", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-rounds", type=int, default=1, help=f"of reading {LONG:,} tokens")
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    cases = [
        Case(size, kind, flags.rounds, flags.long_rounds)
        for size in flags.models
        for kind in flags.kinds
    ]
    for part in flags.parts:
        table = publishing.Table(f"generator, {part}", ["SmolLM2", "Format", *HEADERS[part]])
        for case in cases:
            table.add([*case.label, *getattr(case, part)()])
        if flags.publish:
            table.publish()


if __name__ == "__main__":
    main()
