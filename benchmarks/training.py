"""Races a training step, forward and backward, against eager and Inductor.

    python benchmarks/training.py [MODEL...] [--publish]

Peak memory is the most that torch's allocator has out during a step, gradients included, and for
mlirpipe its arena too.
"""

import copy
import gc
import statistics
from collections.abc import Callable
from functools import partial

import footprint
import peers
import publishing
import timing
import torch
import transformers as hf
from peers import OURS

from mlirpipe.runtime.program.plan import Plan

ROUNDS, BATCH, TOKENS, VOCABULARY = 7, 8, 128, 8192
GRADIENT_ERROR_LIMIT = 1e-2
"""Rounding can tip a ReLU or a maximum, which moves the gradients of all earlier layers."""
Example = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def resnet18() -> Example:
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 100}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(layer_type="basic", **sizes))
    images, labels = torch.randn(BATCH, 3, 128, 128), torch.randint(100, (BATCH,))
    return model, {"pixel_values": images, "labels": labels}


def bert() -> Example:
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = hf.BertConfig(num_hidden_layers=4, vocab_size=VOCABULARY, **sizes)
    ids, labels = torch.randint(VOCABULARY, (BATCH, TOKENS)), torch.randint(2, (BATCH,))
    return hf.BertForSequenceClassification(config), {"input_ids": ids, "labels": labels}


def llama() -> Example:
    sizes = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(num_hidden_layers=4, use_cache=False, **sizes, **heads)
    ids = torch.randint(VOCABULARY, (BATCH // 2, 2 * TOKENS))
    return hf.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}


MODELS = {build.__name__: build for build in (resnet18, bert, llama)}


def step(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    return list(torch.autograd.grad(model(**inputs).loss, list(model.parameters())))


def steps_for(name: str, backends: dict[str, str]) -> dict[str, Callable[[], list[torch.Tensor]]]:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, inputs = MODELS[name]()
    models = {
        engine: torch.compile(copy.deepcopy(model), backend=backend, dynamic=False)
        for engine, backend in backends.items()
    }
    return {engine: partial(step, m, inputs) for engine, m in {"eager": model, **models}.items()}


def gradient_error(steps: dict[str, Callable[[], list[torch.Tensor]]]) -> float:
    """One seed gives both the same dropout."""
    found = []
    for engine in (OURS, "eager"):
        torch.manual_seed(1)
        found.append([torch.cat([gradient.flatten() for gradient in steps[engine]()])])
    if not (error := timing.largest_error(*found)) <= GRADIENT_ERROR_LIMIT:
        raise SystemExit(f"the gradients are off by {error:.1e}")
    return error


def peak_megabytes(run: Callable[[], object], has_arena: bool) -> float:
    footprint.peak_bytes(run)
    # All plans share one arena, which is not from torch's allocator.
    plans = (each for each in gc.get_objects() if type(each) is Plan and has_arena)
    arena = max((plan.arena_bytes for plan in plans), default=0)
    return (footprint.peak_bytes(run) + arena) / 1e6


def main() -> None:
    parser = publishing.command_line(__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    flags = parser.parse_args()
    torch.set_num_threads(peers.THREADS)
    header = ["Model", "eager, ms", "Inductor, ms", f"{OURS}, ms", "Against the faster"]
    table = publishing.Table("training", [*header, "Eager's peak, MB", "Ours, MB", "Error"])
    for name in flags.models:
        steps = steps_for(name, {"Inductor": "inductor", OURS: "mlirpipe"})
        error = gradient_error(steps)
        steps["Inductor"]()
        times = timing.interleave(steps, ROUNDS)
        rival = timing.fastest_rival(times, OURS, ("eager", "Inductor"))
        speedup = timing.speedup(times, OURS, rival)
        peaks = [peak_megabytes(steps[engine], engine == OURS) for engine in ("eager", OURS)]
        medians = [f"{1e3 * statistics.median(each):.0f}" for each in times.values()]
        table.add([name, *medians, f"{speedup:.2f}x", *(f"{n:.0f}" for n in peaks), f"{error:.0e}"])
    if flags.publish:
        table.publish()


if __name__ == "__main__":
    main()
