"""Turns a set of delegated ops into one module of linalg."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch_mlir import ir

from mlirpipe.import_ import linalg_ops
from mlirpipe.import_.constants import Constants, content_name, is_layer_weight, raw_bytes
from mlirpipe.import_.delegation import Delegation, used_results
from mlirpipe.import_.graph import is_item, operands, origin, spec, weight
from mlirpipe.import_.module_builder import ModuleBuilder
from mlirpipe.import_.primitives import Value, aten, dependencies
from mlirpipe.mlir.context import new_context
from mlirpipe.runtime.program import TensorSpec

Order = tuple[int, ...] | None


@dataclass
class Subgraph:
    module: ir.Module
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    inputs: list[fx.Node] = field(default_factory=list)
    """The nodes behind the arguments that are not weights."""


def memory_order(tensor: TensorSpec) -> Order:
    """The dimensions from outermost to innermost in memory, if that is not their own order."""
    meta = tensor.empty("meta")
    if meta.is_contiguous() or not is_non_overlapping_and_dense_or_false(meta):
        return None
    return tuple(sorted(range(meta.dim()), key=lambda dim: -tensor.strides[dim]))


def lower_subgraph(
    nodes: Iterable[fx.Node],
    outputs: Sequence[fx.Node],
    delegation: Delegation,
    constants: Constants,
    inputs: Sequence[fx.Node] | None = None,
) -> Subgraph:
    """Arguments and results are in `memory_order`, unless `inputs` fixes the signature."""
    with new_context(), ir.Location.unknown():
        lowering = _Lowering(delegation, constants, follows_memory=inputs is None)
        for node in inputs or ():
            lowering.operand(node, node)
        for node in sorted(nodes):
            lowering.apply(node)
        lowering.builder.finish([lowering.result(node) for node in outputs])
    return lowering.subgraph


class _Lowering:
    def __init__(self, delegation: Delegation, constants: Constants, follows_memory: bool) -> None:
        self.builder = ModuleBuilder()
        self.subgraph = Subgraph(self.builder.module)
        self._delegation, self._constants = delegation, constants
        self._follows_memory = follows_memory
        self._values: dict[fx.Node, ir.Value] = {}
        self._results: dict[fx.Node, dict[int, ir.Value]] = {}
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
        pairs = zip(expansion.operands, operands(node), strict=True)
        known = {value: self.operand(source, node) for value, source in pairs if value in needed}
        results = self.builder.emit(list(wanted.values()), known, origin(node))
        if type(spec(node)) is tuple:
            self._results[node] = dict(zip(wanted, results, strict=True))
        elif results:
            self._values[node] = results[0]

    def operand(self, node: fx.Node, user: fx.Node) -> ir.Value:
        if node not in self._values:
            make = self._constant if node in self._constants else self._input
            self._values[node] = make(node, user)
        return self._values[node]

    def result(self, node: fx.Node) -> ir.Value:
        if 0 in spec(node).shape:
            return self._emit(
                Value(spec(node).shape, spec(node).dtype, linalg_ops.full, (0,)), {}, node
            )
        value = self.operand(node, node)
        order = memory_order(spec(node)) if self._follows_memory else None
        return value if order is None else self._permute(value, spec(node).dtype, order, node)

    def _input(self, node: fx.Node, user: fx.Node) -> ir.Value:
        shape, dtype = spec(node)[:2]
        order = memory_order(spec(node)) if self._follows_memory else None
        self.subgraph.inputs.append(node)
        if order is None:
            return self.builder.argument(shape, dtype)
        stored = self.builder.argument([shape[dim] for dim in order], dtype)
        return self._permute(stored, dtype, [order.index(dim) for dim in range(len(order))], user)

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
        broadcast = Value(shape, dtype, aten.broadcast_to.default, (source, list(shape)))
        return self._emit(broadcast, {source: argument}, user)

    def _weight(self, name: str, tensor: torch.Tensor) -> ir.Value:
        if name not in self._weights:
            self._weights[name] = self.builder.argument(tensor.shape, tensor.dtype, name)
            self.subgraph.weights[name] = tensor
        return self._weights[name]

    def _permute(
        self, value: ir.Value, dtype: torch.dtype, order: Sequence[int], user: fx.Node
    ) -> ir.Value:
        source = Value(tuple(value.type.shape), dtype)
        shape = tuple(source.shape[dim] for dim in order)
        permuted = Value(shape, dtype, aten.permute.default, (source, list(order)))
        return self._emit(permuted, {source: value}, user)

    def _emit(self, value: Value, known: dict[Value, ir.Value], user: fx.Node) -> ir.Value:
        return self.builder.emit([value], known, origin(user))[0]
