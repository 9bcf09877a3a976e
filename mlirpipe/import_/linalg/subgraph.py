"""Turns a set of delegated ops into one module of linalg."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx
from torch_mlir import ir

from mlirpipe.import_.graph.constants import Constants, content_name, is_layer_weight, raw_bytes
from mlirpipe.import_.graph.delegation import Delegation, used_results
from mlirpipe.import_.graph.graph import is_item, operands, origin, result_specs, spec, weight
from mlirpipe.import_.graph.layouts import memory_order
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg.module_builder import ModuleBuilder
from mlirpipe.import_.linalg.primitives import Value, aten, dependencies
from mlirpipe.mlir.context import new_context
from mlirpipe.sizes import Size


@dataclass
class Subgraph:
    module: ir.Module
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    inputs: list[fx.Node] = field(default_factory=list)
    """The nodes behind the arguments that are not weights."""
    sizes: tuple[Size, ...] = ()
    """The module's own symbols, in those of the graph."""
    updates: dict[int, int] = field(default_factory=dict)
    """For each result that is written in place, the position of its target among `inputs`."""


def lower_subgraph(
    nodes: Iterable[fx.Node],
    outputs: Sequence[fx.Node],
    delegation: Delegation,
    constants: Constants,
    inputs: Sequence[fx.Node] | None = None,
    targets: Mapping[fx.Node, fx.Node] | None = None,
) -> Subgraph:
    """Arguments and results are in `memory_order`, unless `inputs` fixes the signature.

    `targets` has, for some of `outputs`, the input or buffer to write them to.
    """
    with new_context(), ir.Location.unknown():
        lowering = _Lowering(delegation, constants, follows_memory=inputs is None)
        for node in inputs or ():
            lowering.operand(node, node)
        for node in sorted(nodes):
            lowering.apply(node)
        lowering.finish(outputs, targets or {})
    return lowering.subgraph


class _Lowering:
    def __init__(self, delegation: Delegation, constants: Constants, follows_memory: bool) -> None:
        self.builder = ModuleBuilder(delegation.symbols, may_shift=follows_memory)
        self.subgraph = Subgraph(self.builder.module)
        self._delegation, self._constants = delegation, constants
        self._follows_memory = follows_memory
        self._values: dict[fx.Node, ir.Value] = {}
        self._results: dict[fx.Node, dict[int, ir.Value]] = {}
        self._arguments: dict[fx.Node, ir.Value] = {}
        self._weights: dict[str, ir.Value] = {}

    def apply(self, node: fx.Node) -> None:
        if is_item(node):
            if node.args[1] in self._results[node.args[0]]:
                self._values[node] = self._results[node.args[0]][node.args[1]]
            return
        expansion = self._delegation.expansions[node]
        used = {index: expansion.results[index] for index in used_results(node)}
        wanted = {index: value for index, value in used.items() if value and 0 not in value.shape}
        needed = set(dependencies(list(wanted.values())))
        given = zip(expansion.operands, operands(node), strict=True)
        known = {value: self.operand(source, node) for value, source in given if value in needed}
        results = self.builder.emit(list(wanted.values()), known, origin(node))
        specs = result_specs(node)
        with origin(node).location():
            pairs = zip(wanted, results, strict=True)
            results = [self.builder.typed(value, specs[index]) for index, value in pairs]
        if type(spec(node)) is tuple:
            self._results[node] = dict(zip(wanted, results, strict=True))
        elif results:
            self._values[node] = results[0]

    def operand(self, node: fx.Node, user: fx.Node) -> ir.Value:
        if node not in self._values:
            make = self._constant if node in self._constants else self._input
            self._values[node] = make(node, user)
        return self._values[node]

    def finish(self, outputs: Sequence[fx.Node], targets: Mapping[fx.Node, fx.Node]) -> None:
        results = [self._result(node, targets.get(node, node)) for node in outputs]
        updated = {}
        # Of a value that is both returned and written, only the last result is the write.
        for target, position in {
            targets[o]: n for n, o in enumerate(outputs) if o in targets
        }.items():
            self.operand(target, outputs[position])
            self.subgraph.updates[position] = self.subgraph.inputs.index(target)
            updated[position] = self._arguments[target]
        self.subgraph.sizes = self.builder.finish(results, updated)

    def _result(self, node: fx.Node, layout: fx.Node) -> ir.Value:
        if 0 in spec(node).shape:
            return self._emit(
                Value(spec(node).shape, spec(node).dtype, linalg_ops.full, (0,)), {}, node
            )
        value = self.operand(node, node)
        order = memory_order(spec(layout)) if self._follows_memory else None
        return value if order is None else self._permute(value, Value(*spec(node)[:2]), order, node)

    def _input(self, node: fx.Node, user: fx.Node) -> ir.Value:
        shape, dtype = spec(node)[:2]
        order = memory_order(spec(node)) if self._follows_memory else None
        self.subgraph.inputs.append(node)
        stored = Value(tuple(shape[dim] for dim in order or range(len(shape))), dtype)
        argument = self._arguments[node] = self.builder.argument(stored.shape, dtype)
        if order is None:
            return argument
        return self._permute(argument, stored, [*map(order.index, range(len(order)))], user)

    def _constant(self, node: fx.Node, user: fx.Node) -> ir.Value:
        item = weight(node)
        if item and (item.name or is_layer_weight(item)):
            snapshot = self._constants.snapshot
            is_packed_later = is_layer_weight(item) and not snapshot.keeps(item.tensor)
            tensor = item.tensor.detach() if is_packed_later else snapshot.copy(item)
            return self._weight(snapshot.name(item), tensor)
        tensor = self._constants.value(node)
        shape, dtype = tuple(tensor.shape), tensor.dtype
        core = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        elements = raw_bytes(core)
        if (elements == elements[:1]).all():
            number = core.flatten()[0].item() if core.numel() else 0
            return self._emit(Value(shape, dtype, linalg_ops.full, (number,)), {}, user)
        argument = self._weight(content_name(core), core.contiguous())
        if core.shape == tensor.shape:
            return argument
        source = Value(tuple(core.shape), dtype)
        broadcast = Value(shape, dtype, linalg_ops.broadcast, (source,))
        return self._emit(broadcast, {source: argument}, user)

    def _weight(self, name: str, tensor: torch.Tensor) -> ir.Value:
        if name not in self._weights:
            self._weights[name] = self.builder.argument(tensor.shape, tensor.dtype, name)
            self.subgraph.weights[name] = tensor
        return self._weights[name]

    def _permute(
        self, value: ir.Value, source: Value, order: Sequence[int], user: fx.Node
    ) -> ir.Value:
        shape = tuple(source.shape[dim] for dim in order)
        permuted = Value(shape, source.dtype, aten.permute.default, (source, list(order)))
        return self._emit(permuted, {source: value}, user)

    def _emit(self, value: Value, known: dict[Value, ir.Value], user: fx.Node) -> ir.Value:
        return self.builder.emit([value], known, origin(user))[0]
