"""Turns a set of delegated ops into one module of linalg."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx
from torch_mlir import ir

from mlirpipe.import_.graph.constants import Constants, content_name, is_layer_weight, raw_bytes
from mlirpipe.import_.graph.delegation import Delegation, used_results
from mlirpipe.import_.graph.graph import is_item, operands, origin, result_specs, spec, weight
from mlirpipe.import_.graph.layouts import memory_order
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg.module_builder import build_module
from mlirpipe.import_.linalg.primitives import Value, dependencies
from mlirpipe.import_.linalg.repeats import find_repeats
from mlirpipe.import_.linalg.steps import Function, Kinds, Step, needed, structure_of
from mlirpipe.mlir.locations import Origin
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import Size, is_static


@dataclass
class Subgraph:
    module: ir.Module
    weights: dict[str, torch.Tensor]
    sizes: tuple[Size, ...]
    """The module's own symbols, in those of the graph."""


class SubgraphSteps:
    """A set of ops as primitives, before any IR is written."""

    def __init__(
        self,
        nodes: Iterable[fx.Node],
        outputs: Sequence[fx.Node],
        delegation: Delegation,
        constants: Constants,
        inputs: Sequence[fx.Node] | None = None,
        targets: Mapping[fx.Node, fx.Node] | None = None,
    ) -> None:
        """Arguments and results are in `memory_order`, unless `inputs` fixes the signature.

        `targets` has, for some of `outputs`, the input or buffer to write them to.
        """
        self.inputs: list[fx.Node] = []
        """The nodes behind the arguments that are not weights."""
        self.updates: dict[int, int] = {}
        """For each result that is written in place, the position of its target among `inputs`."""
        self._delegation, self._constants = delegation, constants
        self._follows_memory = inputs is None
        self._main = Function([], [])
        self._steps: dict[fx.Node, Step] = {}
        self._results: dict[fx.Node, dict[int, Step]] = {}
        self._given: dict[fx.Node, Callable[[Origin], Step]] = {}
        """Inputs and constants. The views of one are made for each user, whose scope they take."""
        self._arguments: dict[fx.Node | str, Step] = {}
        self._weights: dict[str, torch.Tensor] = {}
        self._primitives: dict[tuple[Value, ...], list[tuple[Value, list[Value]]]] = {}
        for node in inputs or ():
            self._operand(node, node)
        for node in sorted(nodes):
            self._apply(node)
        self._finish(outputs, targets or {})

    def lower(self, with_repeats: bool = False) -> Subgraph:
        """With `with_repeats`, a layer that repeats is written once, as a function."""
        symbols = self._delegation.symbols
        calls = find_repeats(self._main, len(symbols.examples)) if with_repeats else []
        module, sizes = build_module(self._main, calls, symbols, self._follows_memory)
        return Subgraph(module, self._weights, sizes)

    def structure(self, kinds: Kinds) -> tuple[Hashable, list[str]]:
        """A key that is equal for subgraphs which differ in no more than scopes, and those."""
        main = self._main
        steps = [*main.arguments, *(step for step in needed(main.results) if step.op)]
        key, numbers, scopes = structure_of(steps, kinds.of, set(main.arguments))
        results = tuple(map(numbers.__getitem__, main.results))
        return (key, results, *self._weights, *self.updates.items()), scopes

    def _apply(self, node: fx.Node) -> None:
        if is_item(node):
            if node.args[1] in self._results[node.args[0]]:
                self._steps[node] = self._results[node.args[0]][node.args[1]]
            return
        expansion, place = self._delegation.expansions[node], origin(node)
        used = {index: expansion.results[index] for index in used_results(node)}
        wanted = {index: value for index, value in used.items() if value and 0 not in value.shape}
        if (key := tuple(wanted.values())) not in self._primitives:
            self._primitives[key] = [(v, list(v.operands())) for v in dependencies(key)]
        given, known = dict(zip(expansion.operands, operands(node), strict=True)), {}
        for value, sources in self._primitives[key]:
            if value.op is None:
                known[value] = self._operand(given[value], node)
            else:
                known[value] = Step(value, tuple(map(known.__getitem__, sources)), place)
        specs = result_specs(node)
        results = {index: _typed(known[v], specs[index], place) for index, v in wanted.items()}
        if type(spec(node)) is tuple:
            self._results[node] = results
        elif results:
            self._steps[node] = results[0]

    def _operand(self, node: fx.Node, user: fx.Node) -> Step:
        if node in self._steps:
            return self._steps[node]
        if node not in self._given:
            self._given[node] = (self._constant if node in self._constants else self._input)(node)
        return self._given[node](origin(user))

    def _finish(self, outputs: Sequence[fx.Node], targets: Mapping[fx.Node, fx.Node]) -> None:
        self._main.results = [self._result(node, targets.get(node, node)) for node in outputs]
        # Of a value that is both returned and written, only the last result is the write.
        for target, position in {
            targets[o]: n for n, o in enumerate(outputs) if o in targets
        }.items():
            self._operand(target, outputs[position])
            self.updates[position] = self.inputs.index(target)
            self._main.updates[position] = self._arguments[target]

    def _result(self, node: fx.Node, layout: fx.Node) -> Step:
        if 0 in spec(node).shape:
            shape, dtype = spec(node)[:2]
            return Step(Value(shape, dtype, linalg_ops.full, (0,)), (), origin(node))
        order = memory_order(spec(layout)) if self._follows_memory else None
        return self._operand(node, node).stored_in(order, origin(node))

    def _input(self, node: fx.Node) -> Callable[[Origin], Step]:
        shape, dtype = spec(node)[:2]
        order = memory_order(spec(node)) if self._follows_memory else None
        self.inputs.append(node)
        stored = Value(tuple(shape[dim] for dim in order or range(len(shape))), dtype)
        argument = self._argument(node, Step(stored))
        return lambda place: argument.read_from(order, shape, place)

    def _constant(self, node: fx.Node) -> Callable[[Origin], Step]:
        item = weight(node)
        if item and (item.name or is_layer_weight(item)):
            snapshot = self._constants.snapshot
            is_packed_later = is_layer_weight(item) and not snapshot.keeps(item.tensor)
            tensor = item.tensor.detach() if is_packed_later else snapshot.copy(item)
            argument = self._weight(snapshot.name(item), tensor)
            return lambda _: argument
        tensor = self._constants.value(node)
        shape, dtype = tuple(tensor.shape), tensor.dtype
        core = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        elements = raw_bytes(core)
        if (elements == elements[:1]).all():
            number = core.flatten()[0].item() if core.numel() else 0
            fill = Value(shape, dtype, linalg_ops.full, (number,))
            return lambda place: Step(fill, (), place)
        argument = self._weight(content_name(core), core.contiguous())
        if core.shape == tensor.shape:
            return lambda _: argument
        return lambda place: argument.then(linalg_ops.broadcast, shape, place)

    def _weight(self, name: str, tensor: torch.Tensor) -> Step:
        if name not in self._weights:
            self._weights[name] = tensor
            self._argument(name, Step(Value(tuple(tensor.shape), tensor.dtype), weight=name))
        return self._arguments[name]

    def _argument(self, key: fx.Node | str, argument: Step) -> Step:
        self._arguments[key] = argument
        self._main.arguments.append(argument)
        return argument


def _typed(step: Step, expected: TensorSpec | None, place: Origin) -> Step:
    if expected is None or step.shape == expected.shape:
        return step
    if list(map(is_static, step.shape)) == list(map(is_static, expected.shape)):
        return step
    return step.then(linalg_ops.retyped, expected.shape, place)
