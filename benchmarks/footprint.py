"""Measures the memory that compiled models hold, beside eager PyTorch's.

python benchmarks/footprint.py

Activations are the planned buffers, the threads' scratch memory and the results. Where threads
share a long K, they include each chunk's partial sums. Eager's peak is that of torch's allocator in
one call. A 3x3 layer that uses Winograd keeps its own weights, and a form up to five times their
size. The second table is for two layers of Llama at several lengths.
"""

import gc
import itertools
from collections.abc import Callable

import models
import peers
import publishing
import torch

import mlirpipe
from mlirpipe.compiler.weights import _forms

_MB = 1e6


def weight_bytes() -> int:
    """Of the packed weights of all the programs in this process."""
    gc.collect()
    return sum(form.nbytes for form in _forms.values())


def activation_bytes(compiled, args: tuple[torch.Tensor, ...]) -> int:
    """The planned buffers, each thread's scratch memory and the results."""
    total = sum(result.nbytes for result in torch.utils._pytree.tree_leaves(compiled(*args)))
    for plan in compiled._first.program.plans:
        scratch = max(kernel.thread_scratch_bytes for kernel in plan.kernels.values())
        total += plan.arena_bytes + peers.THREADS * scratch
    return total


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that torch's allocator has out at once during a call."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def _activations(case: models.Case, compiled) -> list[str]:
    sizes = peak_bytes(lambda: case.model(*case.args)), activation_bytes(compiled, case.args)
    return [f"{nbytes / _MB:.1f}" for nbytes in sizes]


def whole_models() -> None:
    header = ["Model", "Weights", "Packed", "With a second shape", "Eager's peak", "Activations"]
    table = publishing.Table("memory", header, is_timed=False)
    for name in models.NAMES:
        case = models.build(name)
        compiled = mlirpipe.compile(case.model, case.args)
        activations = _activations(case, compiled)
        weights = [sum(p.nbytes for p in case.model.parameters()), weight_bytes()]
        compiled(torch.cat([case.args[0]] * 2))
        weights.append(weight_bytes())
        table.add([name, *(f"{nbytes / _MB:.0f}" for nbytes in weights), *activations])


def long_sequences() -> None:
    table = publishing.Table(
        "tokens", ["Tokens", "Weights", "Eager's peak", "Activations"], is_timed=False
    )
    for tokens in (128, 640, 1280):
        case = models.build("llama", layers=2, tokens=tokens)
        compiled = mlirpipe.compile(case.model, case.args)
        table.add([tokens, f"{weight_bytes() / _MB:.1f}", *_activations(case, compiled)])


@torch.no_grad()
def main() -> None:
    publishing.command_line(__doc__, publishes=False).parse_args()
    torch.set_num_threads(peers.THREADS)
    for measure in (whole_models, long_sequences):
        measure()


if __name__ == "__main__":
    main()
