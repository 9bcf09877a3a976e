"""One ATen graph that AOTAutograd hands the backend, or finds in its cache."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import fx
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._functorch._aot_autograd.descriptors import SubclassGetAttrAOTInput
from torch._inductor.output_code import OutputCode
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from mlirpipe.compiler.freezing import Folded, FrozenWeights
from mlirpipe.compiler.variants import ModelCompiler, Options
from mlirpipe.import_.capture import stored_graph
from mlirpipe.import_.capture.copying import copy_graph
from mlirpipe.import_.capture.patches.isolation import compiling
from mlirpipe.import_.capture.saved_layouts import (
    follow_input_layouts,
    save_channels_last,
)
from mlirpipe.import_.capture.state.weight_stamp import note_writes
from mlirpipe.import_.graph.graph import Graph, Weight, extract_writes, remove_dead_calls
from mlirpipe.import_.graph.identity import is_plain
from mlirpipe.import_.graph.scopes import ScopeNamer


@dataclasses.dataclass(frozen=True)
class Settings:
    options: Options
    name_scope: ScopeNamer
    budget: float
    trusts_traced_strides: bool
    parameters: dict[int, str]
    """Like `buffers`, the name of each by its position among Dynamo's inputs."""
    buffers: dict[int, str]
    left_out: tuple[str, ...]
    """As in a `Summary`."""


@dataclasses.dataclass(frozen=True)
class Role:
    """What AOTAutograd knew of a graph while it traced it."""

    kind: Literal["inference", "forward", "backward"]
    sources: list[int | None]
    """For each input, its position among Dynamo's."""
    written: list[int]
    """The inputs that the graph, or AOTAutograd for it, writes."""
    visible: int
    """How many outputs go to the user, and not only to the backward graph."""
    has_own_layouts: bool

    @classmethod
    def of(cls, kind: Any, module: fx.GraphModule, has_own_layouts: bool) -> "Role":
        inputs = module.graph.find_nodes(op="placeholder")
        sources = [_position_in_dynamo(node.meta.get("desc")) for node in inputs]
        if kind == "backward":
            return cls(kind, sources, [], 0, has_own_layouts)
        traced = torch._guards.TracingContext.get().fw_metadata
        facts = enumerate(traced.input_info)
        written = [n for n, fact in facts if fact.mutates_data or fact.mutates_metadata]
        return cls(kind, sources, written, traced.num_forward, has_own_layouts)

    def by_position(self, names: dict[int, str]) -> dict[int, str]:
        """`names` of Dynamo's inputs, by their positions among those of the ATen graph."""
        return {n: f"{names[s]}#{n}" for n, s in enumerate(self.sources) if s in names}

    def adjust(self, graph: Graph, inputs: Sequence[Any]) -> None:
        graph.frees_inputs = self.kind == "backward"
        # A backward graph is built on the forward graph's strides.
        graph.trusts_traced_strides |= self.kind == "forward"
        if self.has_own_layouts and self.kind == "backward":
            follow_input_layouts(graph, inputs)
        elif self.has_own_layouts:
            save_channels_last(graph, self.visible)


Starter = Callable[[fx.GraphModule, Role], "CompiledGraph"]
_starter: ContextVar[Starter] = ContextVar("starter")


@contextmanager
def starting_with(start: Starter) -> Iterator[None]:
    """For the graphs that AOTAutograd reads from its cache meanwhile."""
    token = _starter.set(start)
    try:
        yield
    finally:
        _starter.reset(token)


class AtenGraph(OutputCode):
    """What AOTAutograd calls, and keeps in its cache."""

    def __init__(self, module: fx.GraphModule, role: Role, start: Starter, is_cached: bool) -> None:
        self._boxed_call = True  # It takes one list, which a call empties to free it early.
        self._role, self._stored = role, stored_graph.to_bytes(module) if is_cached else None
        # This process compiles what a later one will, so that the later one finds the programs.
        self._run = start(
            stored_graph.from_bytes(self._stored) if self._stored else module, role
        ).run

    def __call__(self, inputs: Any) -> Any:
        return self._run(inputs)

    def prepare_for_serialization(self) -> None:
        if self._stored is None:
            raise BypassAOTAutogradCache("mlirpipe cannot store this graph")
        del self._run

    def post_compile(self, *_inductors: Any) -> None:
        """After it is read from the cache."""
        assert self._stored is not None
        self._run = _starter.get()(stored_graph.from_bytes(self._stored), self._role).run


def _position_in_dynamo(description: Any) -> int | None:
    """A tensor subclass is one input to Dynamo, and one for each tensor inside it after that."""
    while isinstance(description, SubclassGetAttrAOTInput):
        description = description.base
    return getattr(description, "idx", None)


class CompiledGraph:
    """It is compiled on the first call, when sizes and weights are real."""

    def __init__(
        self, module: fx.GraphModule, role: Role, settings: Settings, freeze: bool
    ) -> None:
        self._module, self._role, self._settings = module, role, settings
        buffers, written = role.by_position(settings.buffers), role.written
        self._names = role.by_position(settings.parameters) | buffers
        self._written_weights = [position for position in written if position in self._names]
        # A buffer whose size varies is state.
        values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        state = {*written, *(n for n in buffers if has_free_symbols(values[n]))}
        plain = {n for n in self._names if torch.is_tensor(values[n]) and is_plain(values[n])}
        self._frozen = FrozenWeights(plain - state if freeze else (), buffers.keys())
        self._tuned: set[Hashable] = set()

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
        variant = compiler.compile(self._graph(inputs, frozen), self._settings.left_out)
        folded.add(variant, compiler.snapshot.contents())
        assert folded.programs.find(None, inputs), "the program does not serve its own example"

    def _graph(self, inputs: Sequence[Any], frozen: Sequence[int]) -> Graph:
        graph = copy_graph(self._module, self._settings.name_scope, inputs)
        graph.trusts_traced_strides = self._settings.trusts_traced_strides
        extract_writes(graph)
        remove_dead_calls(graph)
        self._role.adjust(graph, inputs)
        for position in frozen:
            # A detached alias lets the model's own tensor be freed, and its program with it.
            tensor = inputs[position].detach()
            if isinstance(inputs[position], torch.nn.Parameter):
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
            graph.inputs[position].meta["weight"] = Weight(self._names[position], tensor)
            graph.inputs[position] = graph.nodes.placeholder("unused")
            graph.inputs[position].meta["spec"] = None
        return graph
