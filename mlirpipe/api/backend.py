"""The `torch.compile` backend."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import SubclassGetAttrAOTInput
from torch._functorch.partitioners import min_cut_rematerialization_partition

from mlirpipe.compiler.variants import (
    ModelCompiler,
    Options,
    Variant,
    VariantCache,
    compiling,
    warn_of_recompiles,
)
from mlirpipe.errors import InputError
from mlirpipe.import_.copying import copy_graph
from mlirpipe.import_.double_backward import refusing_double_backward
from mlirpipe.import_.dynamo import (
    has_graph_breaks,
    reads_strides,
    recompiles,
    scope_namer,
    weight_names,
)
from mlirpipe.import_.graph import (
    Graph,
    Weight,
    extract_writes,
    remove_dead_calls,
)
from mlirpipe.import_.identity import storage_of
from mlirpipe.import_.saved_layouts import (
    follow_input_layouts,
    has_free_layouts,
    save_channels_last,
)
from mlirpipe.import_.scopes import ScopeNamer
from mlirpipe.import_.whole_resizes import keeping_resizes_whole
from mlirpipe.import_.wrapper_guards import guard_wrappers_once

_OPTIONS = ("freeze", "budget", *(f.name for f in dataclasses.fields(Options) if f.name != "waits"))
_TUNING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
_USUAL_BUDGET = 60


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are the keywords of `mlirpipe.compile`, and `freeze` to snapshot the weights.

    With `budget`, or in the mode "max-autotune", each graph is tuned for at most that many seconds.
    """
    given = dict(options or {})
    if unknown := sorted(given.keys() - set(_OPTIONS)):
        raise InputError(f"unknown option {unknown[0]!r}; the options are {', '.join(_OPTIONS)}")
    if mode not in (None, "default", "reduce-overhead", *_TUNING_MODES):
        raise InputError(f"unknown mode {mode!r}")
    given["waits"] = mode not in ("reduce-overhead", "max-autotune")  # Torch's modes with graphs.
    freeze = given.pop("freeze", False)
    budget = given.pop("budget", _USUAL_BUDGET if mode in _TUNING_MODES else 0)
    settings = _Settings(
        Options(**given), scope_namer(module), budget, reads_strides(), has_graph_breaks(module)
    )
    parameters, buffers = (
        weight_names(module, table) if freeze else {} for table in ("_parameters", "_buffers")
    )
    guard_wrappers_once(module, parameters)
    warn_of_recompiles(*recompiles())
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

        return _CompiledGraph(graph, settings, [], adjust).boxed()

    def for_training(graph: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        nonlocal is_training
        is_training = True
        visible = torch._guards.TracingContext.get().fw_metadata.num_forward

        def adjust(copy: Graph, _inputs: Sequence[Any]) -> None:
            copy.trusts_traced_strides = True  # The backward graph is built on them.
            if has_own_layouts:
                save_channels_last(copy, visible)

        return _CompiledGraph(graph, settings, _written_inputs(), adjust).boxed()

    def for_inference(graph: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        compiled = _CompiledGraph(graph, settings, _written_inputs())
        compiled.freeze(_by_position(graph, parameters), _by_position(graph, buffers))
        return compiled.boxed()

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
    has_graph_breaks: Callable[[], bool]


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


class _Instance(NamedTuple):
    """What a graph has compiled for one model. The models of one class share their graphs."""

    compiler: ModelCompiler
    variants: VariantCache
    versions: dict[int, Hashable]
    """Of the frozen buffers, as they were folded."""


_folded_by: dict[int, set[tuple["weakref.ref[_CompiledGraph]", int]]] = {}
"""By the id of a frozen weight's storage: each graph that folds it, and its position there."""


class _CompiledGraph:
    """One ATen graph. It is compiled on the first call, when sizes and weights are real."""

    def __init__(
        self,
        module: fx.GraphModule,
        settings: _Settings,
        written: list[int],
        adjust: Callable[[Graph, Sequence[Any]], None] = lambda _graph, _inputs: None,
    ) -> None:
        self._module, self._settings, self._written = module, settings, written
        self._adjust = adjust
        self._frozen: dict[int, str] = {}
        self._buffers: set[int] = set()
        self._last: dict[int, int] = {}
        self._instances: dict[tuple[int, ...], _Instance] = {}

    def freeze(self, parameters: dict[int, str], buffers: dict[int, str]) -> None:
        self._frozen = {
            n: name for n, name in (parameters | buffers).items() if n not in self._written
        }
        self._buffers = set(buffers)

    def boxed(self) -> Callable[..., Any]:
        """`run` as AOTAutograd takes it: with one list, which a call empties to free it early."""
        function: Any = functools.partial(self.run)
        function._boxed_call = True
        return function

    def run(self, inputs: list[Any]) -> list[Any]:
        if self._written and _folded_by:
            written = map(id, map(storage_of, map(inputs.__getitem__, self._written)))
            for storage in _folded_by.keys() & written:
                _thaw_everywhere(storage)
        identity = tuple(map(id, map(inputs.__getitem__, self._frozen)))
        if (instance := self._instances.get(identity)) is None:
            self._add_instance(inputs)
            return self.run(inputs)
        if instance.versions and self._settings.has_graph_breaks():
            # The model's eager code between graphs may have written a buffer.
            for position, version in instance.versions.items():
                if position in self._frozen and _version(inputs[position]) != version:
                    self.thaw({position})
                    return self.run(inputs)
        if (found := instance.variants.find(None, inputs)) is None:
            with compiling:
                if instance.variants.find(None, inputs) is None:
                    instance.variants.add(None, self._compile(instance.compiler, inputs))
                found = instance.variants.find(None, inputs)
        assert found is not None
        return found[0].runner.run(inputs, found[1], takes_inputs=True)

    def thaw(self, positions: set[int]) -> None:
        """Read these inputs in each call from now on: they have turned out to be state."""
        with compiling:
            kept = [position not in positions for position in self._frozen]
            if all(kept):
                return
            self._instances = {
                tuple(compress(identity, kept)): instance._replace(
                    variants=VariantCache(checks_strides=False)
                )
                for identity, instance in self._instances.items()
            }
            self._frozen = dict(compress(self._frozen.items(), kept))

    def _add_instance(self, inputs: Sequence[Any]) -> None:
        with compiling:
            self.thaw(self._assigned_buffers(inputs))
            identity = tuple(id(inputs[position]) for position in self._frozen)
            if identity in self._instances:
                return
            for position in self._frozen:
                weakref.finalize(inputs[position], _forget, weakref.ref(self), id(inputs[position]))
                if id(storage := storage_of(inputs[position])) not in _folded_by:
                    weakref.finalize(storage, _folded_by.pop, id(storage), None)
                _folded_by.setdefault(id(storage), set()).add((weakref.ref(self), position))
            versions = {n: _version(inputs[n]) for n in self._buffers & self._frozen.keys()}
            compiler = ModelCompiler(self._settings.options, inputs)
            self._instances[identity] = _Instance(
                compiler, VariantCache(checks_strides=False), versions
            )

    def _assigned_buffers(self, inputs: Sequence[Any]) -> set[int]:
        """The buffers that are new tensors since the last model, if that is this one again."""
        now = {position: id(inputs[position]) for position in self._frozen}
        last, self._last = self._last, now
        changed = {
            position for position in now if last.get(position, now[position]) != now[position]
        }
        return changed if changed <= self._buffers else set()

    def _compile(self, compiler: ModelCompiler, inputs: Sequence[Any]) -> Variant:
        if self._settings.budget:
            from mlirpipe.api.autotune import tune_graph

            tune_graph(compiler.options, self._graph(inputs), inputs, self._settings.budget)
        return compiler.compile(self._graph(inputs))

    def _graph(self, inputs: Sequence[Any]) -> Graph:
        graph = copy_graph(self._module, self._settings.name_scope, inputs)
        graph.trusts_traced_strides = self._settings.trusts_traced_strides
        extract_writes(graph)
        remove_dead_calls(graph)
        self._adjust(graph, inputs)
        for position, name in self._frozen.items():
            # A detached alias lets the model's own tensor be freed, and its program with it.
            tensor = inputs[position].detach()
            if isinstance(inputs[position], torch.nn.Parameter):
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
            graph.inputs[position].meta["weight"] = Weight(name, tensor)
            graph.inputs[position] = graph.nodes.placeholder("unused")
            graph.inputs[position].meta["spec"] = None
        return graph


def _thaw_everywhere(storage: int) -> None:
    for reference, position in _folded_by.pop(storage, ()):
        if (graph := reference()) is not None:
            graph.thaw({position})


def _forget(reference: "weakref.ref[_CompiledGraph]", freed: int) -> None:
    """Drop what was compiled for a model, one of whose weights had the id `freed`."""
    if (graph := reference()) is not None:
        for identity in list(graph._instances):
            if freed in identity:
                graph._instances.pop(identity, None)


def _version(tensor: torch.Tensor) -> Hashable:
    """Changes when the tensor is written, and always for inference tensors, which keep no count."""
    return object() if tensor.is_inference() else (tensor._version, tensor.data_ptr())
