"""The `torch.compile` backend."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler

from mlirpipe.api.aten_graph import AtenGraph, CompiledGraph, Role, Settings, starting_with
from mlirpipe.compiler.cache import COMPILER_VERSION
from mlirpipe.compiler.variants import Options, warn_of_recompiles
from mlirpipe.errors import InputError
from mlirpipe.garbage import postponing_full_collections
from mlirpipe.import_.capture import partitioning
from mlirpipe.import_.capture.dynamo import reads_strides, recompiles, scope_namer, weight_names
from mlirpipe.import_.capture.dynamo_scopes import all_scopes, share_only_among_alike
from mlirpipe.import_.capture.dynamo_summary import left_out, note_graph
from mlirpipe.import_.capture.patches.autograd_cache import caching_traces, is_worth_caching
from mlirpipe.import_.capture.patches.checkpoints import (
    break_early_in_hooks_for,
    trace_checkpoints_for,
)
from mlirpipe.import_.capture.patches.double_backward import refusing_double_backward
from mlirpipe.import_.capture.patches.gpu_training import tracing_for_a_gpu
from mlirpipe.import_.capture.patches.whole_resizes import keeping_resizes_whole
from mlirpipe.import_.capture.patches.wrapper_guards import (
    guard_wrappers_once,
    knows_dynamos_guards,
)
from mlirpipe.import_.capture.saved_layouts import (
    has_free_layouts,
)
from mlirpipe.import_.graph.identity import is_wrapper
from mlirpipe.import_.graph.scopes import scope_in
from mlirpipe.precisions import Precisions
from mlirpipe.scopes import selects

_OPTIONS = ("freeze", "budget", *(f.name for f in dataclasses.fields(Options)))
_TUNING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
_USUAL_BUDGET = 60
_NOT_QUANTIZED = (
    "mlirpipe does not quantise a graph that needs gradients: call the model under torch.no_grad()"
)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are the keywords of `mlirpipe.compile`, and `freeze` to fold and pack the weights.

    With `budget`, or in the mode "max-autotune", each graph is tuned for at most that many seconds.
    """
    given = dict(options or {})
    if unknown := sorted(given.keys() - set(_OPTIONS)):
        raise InputError(f"unknown option {unknown[0]!r}; the options are {', '.join(_OPTIONS)}")
    if mode not in (None, "default", "reduce-overhead", *_TUNING_MODES):
        raise InputError(f"unknown mode {mode!r}")
    # In the modes where Inductor uses CUDA graphs, a call does not wait for the GPU either.
    given.setdefault("waits", mode not in ("reduce-overhead", "max-autotune"))
    precisions = Precisions.of(given.get("quantize"))
    if not (freeze := given.pop("freeze", bool(precisions))) and precisions:
        raise InputError("quantize rounds weights as they are packed, so it needs freeze")
    budget = given.pop("budget", _USUAL_BUDGET if mode in _TUNING_MODES else 0)
    parameters, buffers = (weight_names(module, table) for table in ("_parameters", "_buffers"))
    if freeze and knows_dynamos_guards():
        guard_wrappers_once(module, parameters | buffers)
    elif freeze:  # Only those guards let a stamp see writes to a subclass, so these stay live.
        parameters, buffers = (
            {n: name for n, name in names.items() if not is_wrapper(example_inputs[n])}
            for names in (parameters, buffers)
        )
    settings = Settings(
        Options(**given),
        scope_namer(module),
        budget,
        reads_strides(),
        parameters,
        buffers,
        left_out(module),
    )
    if settings.options.eager or any(pattern for pattern, _ in precisions.rules):
        if (scopes := all_scopes(module, settings.name_scope)) is not None:
            settings.options.check_scopes(scopes)
        share_only_among_alike(settings.options.choice_for)
    unrounded = dataclasses.replace(settings.options, quantize=None)
    training = dataclasses.replace(settings, options=unrounded)
    note_graph(*(history := recompiles()))
    warn_of_recompiles(*history)
    is_training = has_own_layouts = False

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_own_layouts
        has_own_layouts = has_free_layouts(joint)
        return partitioning.partition(joint, *args, **kwargs)

    def start(graph: fx.GraphModule, role: Role) -> CompiledGraph:
        nonlocal is_training
        if role.kind == "inference":
            return CompiledGraph(graph, role, settings, freeze)
        is_training = True
        if precisions and role.kind == "forward":
            warnings.warn(_NOT_QUANTIZED, stacklevel=2)
        return CompiledGraph(graph, role, training, freeze=False)

    def compiler_of(kind: str) -> Any:
        def compile_graph(graph: fx.GraphModule, _inputs: Sequence[Any]) -> AtenGraph:
            if kind == "forward":
                # No kernel overwrites a saved tensor, and that right would forbid `retain_graph`.
                torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs = []
            return AtenGraph(graph, Role.of(kind, graph, has_own_layouts), start, is_cached)

        return (
            SerializableAOTDispatchCompiler(AtenGraph, compile_graph)
            if is_cached
            else compile_graph
        )

    gpu, eager = "cpu" if settings.options.emulate else "cuda", settings.options.eager
    is_cached = is_worth_caching(module, example_inputs)
    compiler = aot_autograd(
        fw_compiler=compiler_of("forward"),
        bw_compiler=compiler_of("backward"),
        inference_compiler=compiler_of("inference"),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with (
        starting_with(start),
        keeping_resizes_whole(),
        tracing_for_a_gpu(gpu, lambda meta: selects(eager, [scope_in(meta, settings.name_scope)])),
        postponing_full_collections(),
        caching_traces(f"{COMPILER_VERSION} {gpu} {eager}") if is_cached else nullcontext(),
    ):
        function = compiler(module, example_inputs)
    return refusing_double_backward(function) if is_training else function


trace_checkpoints_for(backend)
break_early_in_hooks_for(backend)
