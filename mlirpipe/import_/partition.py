"""Splits a graph into as few compiled subgraphs as its fallback ops allow."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import fx

from mlirpipe.import_.aliasing import Views
from mlirpipe.import_.constants import Constants
from mlirpipe.import_.delegation import Delegation, used_results
from mlirpipe.import_.graph import Graph, is_item, predecessors, spec


@dataclass
class Segment:
    """A stretch of the graph: some ops that PyTorch runs, and then one compiled subgraph."""

    fallbacks: list[fx.Node] = field(default_factory=list)
    compiled: set[fx.Node] = field(default_factory=set)
    outputs: list[fx.Node] = field(default_factory=list)


class Partition:
    """Each op runs in the earliest segment that has its operands. Fallback ops keep their order.

    Views and ops on weights belong to no one segment: each subgraph that reads one repeats it. When
    a view is returned or passed to PyTorch, PyTorch makes it, so it stays a view.
    """

    def __init__(self, graph: Graph, delegation: Delegation, constants: Constants) -> None:
        self.segments = [Segment()]
        self._delegation, self._constants = delegation, constants
        self.views = self._find_views(graph)
        self._segment_of: dict[fx.Node, int] = {}
        self._assign(graph)

        wanted = graph.results
        for segment in self.segments:
            wanted += [operand for node in segment.fallbacks for operand in node.all_input_nodes]
        escaping = self._through_repeated(wanted)
        for segment in self.segments:
            read = self._through_repeated(
                n for node in segment.compiled for n in node.all_input_nodes
            )
            escaping |= {node for node in read - segment.compiled if not self._is_repeated(node)}
            segment.compiled |= {node for node in read if self._is_repeated(node)}
        for node in sorted(escaping):
            if node in self._segment_of and not is_empty(node):
                self.segments[self._segment_of[node]].outputs.append(node)

    def _find_views(self, graph: Graph) -> set[fx.Node]:
        aliases, found = Views(), set()
        for node in graph.calls:
            if not self._delegation.compiles(node) or node in self._constants:
                continue
            if is_item(node):
                is_view = node.args[0] in found
            else:
                is_free = not self._delegation.expansions[node].computes(used_results(node))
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
            kernel_segment, pytorch_segment = (
                max((ready.get(operand, 0) for operand in predecessors(node)), default=0)
                for ready in (for_kernels, for_pytorch)
            )
            if node in self.views:
                for_kernels[node], for_pytorch[node] = kernel_segment, pytorch_segment
            elif self._delegation.compiles(node):
                self._segment(kernel_segment).compiled.add(node)
                self._segment_of[node] = for_kernels[node] = kernel_segment
                for_pytorch[node] = kernel_segment + 1
            else:
                last_fallback = max(last_fallback, pytorch_segment)
                self._segment(last_fallback).fallbacks.append(node)
                for_kernels[node] = for_pytorch[node] = last_fallback

    def _segment(self, number: int) -> Segment:
        if number == len(self.segments):
            self.segments.append(Segment())
        return self.segments[number]

    def _is_repeated(self, node: fx.Node) -> bool:
        return node in self.views or (node in self._constants and self._delegation.compiles(node))

    def _through_repeated(self, nodes: Iterable[fx.Node]) -> set[fx.Node]:
        """`nodes`, and the operands of those that each subgraph recomputes, recursively."""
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
