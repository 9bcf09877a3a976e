"""Splits a graph into as few compiled subgraphs as its fallback ops allow."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import fx

from mlirpipe.import_.aliasing import Views
from mlirpipe.import_.constants import Constants
from mlirpipe.import_.delegation import Delegation, used_results
from mlirpipe.import_.graph import Graph, is_item, spec


@dataclass
class Stage:
    """Ops for PyTorch, and then one compiled subgraph."""

    fallbacks: list[fx.Node] = field(default_factory=list)
    compiled: set[fx.Node] = field(default_factory=set)
    outputs: list[fx.Node] = field(default_factory=list)


class Partition:
    """Each op runs in the earliest stage that has its operands. Fallback ops keep their order.

    Views and ops on weights belong to no one stage: each subgraph that reads one repeats it. When
    a view is returned or passed to PyTorch, PyTorch makes it, so it stays a view.
    """

    def __init__(self, graph: Graph, delegation: Delegation, constants: Constants) -> None:
        self.stages = [Stage()]
        self._delegation, self._constants = delegation, constants
        self.views = self._find_views(graph)
        self._stage_of: dict[fx.Node, int] = {}
        self._assign(graph)

        wanted = graph.results
        for stage in self.stages:
            wanted += [operand for node in stage.fallbacks for operand in node.all_input_nodes]
        escaping = self._through_repeated(wanted)
        for stage in self.stages:
            read = self._through_repeated(
                n for node in stage.compiled for n in node.all_input_nodes
            )
            escaping |= {node for node in read - stage.compiled if not self._is_repeated(node)}
            stage.compiled |= {node for node in read if self._is_repeated(node)}
        for node in sorted(escaping):
            if node in self._stage_of and not is_empty(node):
                self.stages[self._stage_of[node]].outputs.append(node)

    def _find_views(self, graph: Graph) -> set[fx.Node]:
        aliases, found = Views(), set()
        for node in graph.calls:
            if not self._delegation.compiles(node) or node in self._constants:
                continue
            if is_item(node):
                is_view = node.args[0] in found
            else:
                is_free = not self._delegation.expansions[node].flops(used_results(node))
                is_view = is_free and node in aliases
            if is_view:
                found.add(node)
        return found

    def _assign(self, graph: Graph) -> None:
        for_kernels: dict[fx.Node, int] = {}
        for_pytorch: dict[fx.Node, int] = {}
        last_fallback = 0
        for node in graph.calls:
            if node in self._constants:
                continue
            kernel_stage, pytorch_stage = (
                max((ready.get(operand, 0) for operand in node.all_input_nodes), default=0)
                for ready in (for_kernels, for_pytorch)
            )
            if node in self.views:
                for_kernels[node], for_pytorch[node] = kernel_stage, pytorch_stage
            elif self._delegation.compiles(node):
                self._stage(kernel_stage).compiled.add(node)
                self._stage_of[node] = for_kernels[node] = kernel_stage
                for_pytorch[node] = kernel_stage + 1
            else:
                last_fallback = max(last_fallback, pytorch_stage)
                self._stage(last_fallback).fallbacks.append(node)
                for_kernels[node] = for_pytorch[node] = last_fallback

    def _stage(self, number: int) -> Stage:
        if number == len(self.stages):
            self.stages.append(Stage())
        return self.stages[number]

    def _is_repeated(self, node: fx.Node) -> bool:
        return node in self.views or (node in self._constants and self._delegation.compiles(node))

    def _through_repeated(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        """`nodes`, and all that the repeated ones among them are made from."""
        found: set[fx.Node] = set()
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node not in found and self._is_repeated(node):
                pending += node.all_input_nodes
            found.add(node)
        return found


def is_empty(node: fx.Node) -> bool:
    return 0 in spec(node).shape
