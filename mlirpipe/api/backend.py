"""The `torch.compile` backend."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from mlirpipe.compiler.variants import ModelCompiler, Options, Variant, VariantCache
from mlirpipe.errors import InputError
from mlirpipe.import_.dynamo import scope_namer, weight_names
from mlirpipe.import_.graph import Graph, Weight, copy_graph, is_dynamic, remove_dead_calls
from mlirpipe.import_.scopes import ScopeNamer

_OPTIONS = ("freeze", "budget", *(field.name for field in dataclasses.fields(Options)))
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
    names = weight_names(module) if given.pop("freeze", False) else {}
    budget = given.pop("budget", _USUAL_BUDGET if mode in _TUNING_MODES else 0)
    settings, name_scope = Options(**given), scope_namer(module)

    def for_training(graph: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        return make_boxed_func(_CompiledGraph(graph, settings, name_scope, {}, budget).run)

    def for_inference(graph: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
        frozen = _frozen_inputs(graph, names)
        return make_boxed_func(_CompiledGraph(graph, settings, name_scope, frozen, budget).run)

    compiler = aot_autograd(fw_compiler=for_training, inference_compiler=for_inference)
    return compiler(module, example_inputs)


def _frozen_inputs(graph: fx.GraphModule, names: dict[int, str]) -> dict[int, str]:
    """The weights among the ATen graph's inputs, less those that it writes."""
    if not names:
        return {}
    facts = torch._guards.TracingContext.get().fw_metadata.input_info
    frozen = {}
    for position, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        source = getattr(node.meta.get("desc"), "idx", None)
        if source in names and len(facts) > position and not facts[position].mutates_data:
            frozen[position] = f"{names[source]}#{position}"
    return frozen


class _CompiledGraph:
    """One ATen graph. It is compiled on the first call, when sizes and weights are real."""

    def __init__(
        self,
        module: fx.GraphModule,
        options: Options,
        name_scope: ScopeNamer,
        frozen: dict[int, str],
        budget: float,
    ) -> None:
        self._module, self._options, self._name_scope = module, options, name_scope
        self._frozen, self._budget = frozen, budget
        self._is_dynamic = is_dynamic(module)
        self._models: dict[Hashable, tuple[ModelCompiler, VariantCache]] = {}

    def run(self, *inputs: Any) -> list[Any]:
        # Instances of one class share a graph, but each has its own frozen weights.
        instance = tuple([id(inputs[position]) for position in self._frozen])
        compiler, variants = self._models.get(instance) or self._new_model(instance, inputs)
        # Dynamo's guards have already checked a static graph's inputs.
        key = tuple([_layout(item) for item in inputs]) if self._is_dynamic else ()
        return variants.get(key, lambda: self._compile(compiler, inputs)).runner.run(inputs)

    def _new_model(
        self, instance: Hashable, inputs: Sequence[Any]
    ) -> tuple[ModelCompiler, VariantCache]:
        for position in self._frozen:
            weakref.finalize(inputs[position], _forget, weakref.ref(self), instance)
        model = ModelCompiler(self._options, inputs), VariantCache()
        return self._models.setdefault(instance, model)

    def _compile(self, compiler: ModelCompiler, inputs: Sequence[Any]) -> Variant:
        if self._budget:
            from mlirpipe.api.autotune import tune_graph

            tune_graph(compiler, self._graph(inputs), inputs, self._budget)
        return compiler.compile(self._graph(inputs))

    def _graph(self, inputs: Sequence[Any]) -> Graph:
        graph = copy_graph(self._module, self._name_scope, inputs if self._is_dynamic else ())
        remove_dead_calls(graph)
        for position, name in self._frozen.items():
            # A detached alias lets the model's own tensor be freed, and its program with it.
            tensor = inputs[position].detach()
            if isinstance(inputs[position], torch.nn.Parameter):
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
            graph.inputs[position].meta["weight"] = Weight(name, tensor)
            graph.inputs[position] = graph.nodes.placeholder("unused")
            graph.inputs[position].meta["spec"] = None
        return graph


def _forget(reference: "weakref.ref[_CompiledGraph]", instance: Hashable) -> None:
    if (graph := reference()) is not None:
        graph._models.pop(instance, None)


def _layout(item: Any) -> Hashable:
    return (item.shape, item.stride()) if isinstance(item, torch.Tensor) else item
