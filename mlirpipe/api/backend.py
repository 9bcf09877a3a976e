"""The `torch.compile` backend."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import SubclassGetAttrAOTInput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from mlirpipe.compiler.freezing import Folded, FrozenWeights
from mlirpipe.compiler.variants import ModelCompiler, Options, warn_of_recompiles
from mlirpipe.errors import InputError
from mlirpipe.import_.capture.copying import copy_graph
from mlirpipe.import_.capture.dynamo import reads_strides, recompiles, scope_namer, weight_names
from mlirpipe.import_.capture.dynamo_scopes import all_scopes, share_only_among_alike
from mlirpipe.import_.capture.dynamo_summary import note_graph
from mlirpipe.import_.capture.patches.double_backward import refusing_double_backward
from mlirpipe.import_.capture.patches.isolation import compiling
from mlirpipe.import_.capture.patches.whole_resizes import keeping_resizes_whole
from mlirpipe.import_.capture.patches.wrapper_guards import (
    guard_wrappers_once,
    knows_dynamos_guards,
)
from mlirpipe.import_.capture.saved_layouts import (
    follow_input_layouts,
    has_free_layouts,
    save_channels_last,
)
from mlirpipe.import_.capture.state.weight_stamp import note_writes
from mlirpipe.import_.graph.graph import Graph, Weight, extract_writes, remove_dead_calls
from mlirpipe.import_.graph.identity import is_plain, is_wrapper
from mlirpipe.import_.graph.scopes import ScopeNamer
from mlirpipe.precisions import Precisions

_OPTIONS = ("freeze", "budget", *(f.name for f in dataclasses.fields(Options) if f.name != "waits"))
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
    given["waits"] = mode not in ("reduce-overhead", "max-autotune")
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
    settings = _Settings(
        Options(**given), scope_namer(module), budget, reads_strides(), parameters, buffers
    )
    if any(pattern for pattern, _ in precisions.rules):
        if (scopes := all_scopes(module, settings.name_scope)) is not None:
            precisions.check(scopes)
        share_only_among_alike(precisions.kind_of)
    unrounded = dataclasses.replace(settings.options, quantize=None)
    training = dataclasses.replace(settings, options=unrounded)
    note_graph(*(history := recompiles()))
    warn_of_recompiles(*history)
    is_training = has_own_layouts = False

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_own_layouts
        has_own_layouts = has_free_layouts(joint)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    def for_backward(graph: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        def adjust(copy: Graph, inputs: Sequence[Any]) -> None:
            copy.frees_inputs = True
            if has_own_layouts:
                follow_input_layouts(copy, inputs)

        return _CompiledGraph(graph, training, adjust=adjust).boxed()

    def for_training(graph: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        nonlocal is_training
        is_training = True
        if precisions:
            warnings.warn(_NOT_QUANTIZED, stacklevel=2)
        visible = torch._guards.TracingContext.get().fw_metadata.num_forward

        def adjust(copy: Graph, _inputs: Sequence[Any]) -> None:
            copy.trusts_traced_strides = True  # The backward graph is built on them.
            if has_own_layouts:
                save_channels_last(copy, visible)

        return _CompiledGraph(graph, training, _written_inputs(), adjust).boxed()

    def for_inference(graph: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        return _CompiledGraph(graph, settings, _written_inputs(), freeze=freeze).boxed()

    compiler = aot_autograd(
        fw_compiler=for_training,
        bw_compiler=for_backward,
        inference_compiler=for_inference,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with keeping_resizes_whole():
        function = compiler(module, example_inputs)
    return refusing_double_backward(function) if is_training else function


@dataclasses.dataclass(frozen=True)
class _Settings:
    options: Options
    name_scope: ScopeNamer
    budget: float
    trusts_traced_strides: bool
    parameters: dict[int, str]
    """Like `buffers`, the name of each by its position among Dynamo's inputs."""
    buffers: dict[int, str]


def _written_inputs() -> list[int]:
    """The positions of the inputs that the graph being compiled, or AOTAutograd for it, writes."""
    facts = torch._guards.TracingContext.get().fw_metadata.input_info
    return [n for n, fact in enumerate(facts) if fact.mutates_data or fact.mutates_metadata]


def _by_position(graph: fx.GraphModule, names: dict[int, str]) -> dict[int, str]:
    """`names` of Dynamo's inputs, by their positions among those of the ATen graph."""
    nodes = graph.graph.find_nodes(op="placeholder")
    sources = enumerate(_position_in_dynamo(node.meta.get("desc")) for node in nodes)
    return {n: f"{names[source]}#{n}" for n, source in sources if source in names}


def _position_in_dynamo(description: Any) -> int | None:
    """A tensor subclass is one input to Dynamo, and one for each tensor inside it after that."""
    while isinstance(description, SubclassGetAttrAOTInput):
        description = description.base
    return getattr(description, "idx", None)


class _CompiledGraph:
    """One ATen graph. It is compiled on the first call, when sizes and weights are real."""

    def __init__(
        self,
        module: fx.GraphModule,
        settings: _Settings,
        written: Sequence[int] = (),
        adjust: Callable[[Graph, Sequence[Any]], None] = lambda _graph, _inputs: None,
        freeze: bool = False,
    ) -> None:
        self._module, self._settings, self._adjust = module, settings, adjust
        buffers = _by_position(module, settings.buffers)
        self._names = _by_position(module, settings.parameters) | buffers
        self._written_weights = [position for position in written if position in self._names]
        # A buffer whose size varies is state.
        values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        state = {*written, *(n for n in buffers if has_free_symbols(values[n]))}
        plain = {n for n in self._names if torch.is_tensor(values[n]) and is_plain(values[n])}
        self._frozen = FrozenWeights(plain - state if freeze else (), buffers.keys())
        self._tuned: set[Hashable] = set()

    def boxed(self) -> Callable[..., Any]:
        """`run` as AOTAutograd takes it: with one list, which a call empties to free it early."""
        function: Any = functools.partial(self.run)
        function._boxed_call = True
        return function

    def run(self, inputs: list[Any]) -> list[Any]:
        if self._written_weights:
            note_writes(map(inputs.__getitem__, self._written_weights))
        while (outputs := self._frozen.run(inputs)) is NotImplemented:
            with compiling():
                folded = self._frozen.fold(inputs)
                if folded.programs.find(None, inputs) is None:
                    self._compile(inputs, folded)
        return list(outputs)

    def _compile(self, inputs: Sequence[Any], folded: Folded) -> None:
        options = self._settings.options
        frozen = self._frozen.positions
        kind = frozen, tuple(getattr(item, "shape", None) for item in inputs)
        # New values of the same weights need no new tuning.
        if self._settings.budget and kind not in self._tuned:
            from mlirpipe.api.autotune import tune_graph

            tune_graph(options, self._graph(inputs, frozen), inputs, self._settings.budget)
            self._tuned.add(kind)
        compiler = ModelCompiler(options, inputs)
        folded.add(compiler.compile(self._graph(inputs, frozen)), compiler.snapshot.contents())
        assert folded.programs.find(None, inputs), "the program does not serve its own example"

    def _graph(self, inputs: Sequence[Any], frozen: Sequence[int]) -> Graph:
        graph = copy_graph(self._module, self._settings.name_scope, inputs)
        graph.trusts_traced_strides = self._settings.trusts_traced_strides
        extract_writes(graph)
        remove_dead_calls(graph)
        self._adjust(graph, inputs)
        for position in frozen:
            # A detached alias lets the model's own tensor be freed, and its program with it.
            tensor = inputs[position].detach()
            if isinstance(inputs[position], torch.nn.Parameter):
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
            graph.inputs[position].meta["weight"] = Weight(self._names[position], tensor)
            graph.inputs[position] = graph.nodes.placeholder("unused")
            graph.inputs[position].meta["spec"] = None
        return graph
