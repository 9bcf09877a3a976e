"""Which ops return views, and the in-place ops that can simply be made out-of-place."""

from collections.abc import Hashable

import torch
from torch import fx
from torch._ops import OpOverload

from mlirpipe.import_.decompositions.tracer import is_composite, out_of_place
from mlirpipe.import_.failures import reraise_interrupt
from mlirpipe.import_.graph.graph import (
    ARITHMETIC_MODULES,
    FLEX_ATTENTION,
    Graph,
    argument,
    call_key,
    example_spec,
    is_item,
    operands,
    run_on_meta,
    spec,
)
from mlirpipe.runtime.torch.specs import TensorSpec

aten = torch.ops.aten
_UNMARKED_VIEWS = (
    aten._unsafe_view.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)
"""These ops return views, though their schemas do not say so."""
_INDEXED_WRITES = (aten.index_copy.default, aten.index_put.default)


class Views:
    """The set of nodes that return views."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[int]] = {}

    def __contains__(self, node: fx.Node) -> bool:
        """Whether the node's result may share memory with one of its operands."""
        return bool(self.viewed(node))

    def viewed(self, node: fx.Node) -> list[fx.Node]:
        """The operands whose memory the node's result may share."""
        if is_item(node):
            return [node.args[0]] if node.args[0] in self else []
        if not isinstance(node.target, OpOverload):
            return [] if node.target is FLEX_ATTENTION else node.all_input_nodes
        if not is_composite(node.target):
            return node.all_input_nodes[:1] if node.target.is_view else []
        key = call_key(node)
        if key not in self._known:
            self._known[key] = _shared_operands(node)
        return [operands(node)[position] for position in self._known[key]]

    def bases(self, node: fx.Node) -> set[fx.Node]:
        """The inputs and weights whose memory the node's result may share."""
        return {item for item in self.aliased(node) if item.op == "placeholder"}

    def aliased(self, node: fx.Node) -> set[fx.Node]:
        """The node, and all that it may be a view of."""
        found, pending = {node}, [node]
        while pending:
            current = pending.pop()
            if current.op == "call_function":
                op = current.args[0] if is_item(current) else current
                is_unmarked_view = op.target in _UNMARKED_VIEWS
                viewed = current.all_input_nodes[:1] if is_unmarked_view else self.viewed(current)
                pending += set(viewed) - found
                found.update(viewed)
        return found


def _shared_operands(node: fx.Node) -> list[int]:
    """A composite op such as `reshape` or `dropout` copies or not, depending on its arguments."""
    try:
        inputs, returned = run_on_meta(node.target, node)
    except Exception as error:  # Any op may refuse tensors with no data, in any way.
        reraise_interrupt(error)
        return list(range(len(operands(node))))
    results = returned if isinstance(returned, tuple | list) else [returned]
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    return [n for n, x in enumerate(inputs) if any(torch._C._is_alias_of(r, x) for r in tensors)]


def make_functional(graph: Graph) -> bool:
    """Rewrite each in-place op whose target nothing else sees. False if any other remains.

    This covers `x += y`, `relu_` and a write into a cache that is an input, and is much quicker
    than PyTorch's functionalisation.
    """
    views, results = Views(), set(graph.results)
    for node in graph.calls:
        if _has_hidden_effect(node):
            return False
        if not isinstance(node.target, OpOverload) or not node.target._schema.is_mutable:
            continue
        pure, target = out_of_place(node.target), next(iter(node.args), None)
        is_input = pure in _INDEXED_WRITES and target in graph.inputs
        if pure is None or not _is_private(node, views, results, is_input):
            return False
        if not _gives_same_type(pure, node):
            return False
        node.target = pure
        if is_input:
            graph.writes[node.all_input_nodes[0]] = node
            results.add(node)
    returned = map(views.aliased, graph.output_nodes if graph.writes else ())
    return all(nodes.isdisjoint(graph.writes.values()) for nodes in returned)


def _has_hidden_effect(node: fx.Node) -> bool:
    if not isinstance(node.target, OpOverload):
        # Such as control flow, or the calls that enter and leave vmap.
        return node.target.__module__ not in ARITHMETIC_MODULES
    if argument(node, "running_mean") is None:
        return False
    return bool(argument(node, "training") or argument(node, "use_input_stats"))


def _is_private(write: fx.Node, views: Views, results: set[fx.Node], is_input: bool) -> bool:
    """Whether the memory written is read later only through `write`.

    Unless it `is_input`, it must be an intermediate.
    """
    reader, target = write, write.args[0]
    while isinstance(target, fx.Node) and (is_input or target.op == "call_function"):
        if target in results:
            return False
        if any(other > write or other in views for other in target.users if other is not reader):
            return False
        if is_input or target not in views:
            return True
        if len(target.all_input_nodes) != 1:
            return False
        reader, target = target, target.all_input_nodes[0]
    return False


def _gives_same_type(pure: OpOverload, node: fx.Node) -> bool:
    specs = [spec(item) for item in (node, *node.all_input_nodes)]
    if torch.Tag.nondeterministic_seeded in pure.tags:
        return False
    if not all(isinstance(item, TensorSpec) for item in specs):
        return False
    if pure in (torch.ops.aten.add.Tensor, torch.ops.aten.relu.default) and len(set(specs)) == 1:
        return all(isinstance(arg, fx.Node) for arg in node.args)
    try:
        result = run_on_meta(pure, node)[1]
    except Exception as error:  # Any op may refuse tensors with no data, in any way.
        reraise_interrupt(error)
        return False
    return TensorSpec.of(result)[:2] == example_spec(node)[:2]
