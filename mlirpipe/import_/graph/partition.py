"""Splits a graph into as few compiled subgraphs as its fallback ops allow."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import fx

from mlirpipe.import_.graph.aliasing import Views
from mlirpipe.import_.graph.constants import Constants
from mlirpipe.import_.graph.delegation import Delegation, used_results
from mlirpipe.import_.graph.graph import Graph, example_spec, is_item, origin, predecessors, spec
from mlirpipe.import_.graph.periods import periodic_runs
from mlirpipe.runtime.torch.specs import TensorSpec

aten = torch.ops.aten
_CONTRACTIONS = (aten.mm, aten.addmm, aten.convolution_backward)
_MOST_CUTS, _LEAST_FREED_BYTES = 12, 4 << 20
"""Cutting a backward graph frees saved tensors early, but costs a call and some fusion."""
_LEAST_FREED_ON_A_GPU = 64 << 20
"""There a cut costs the host about 30 us, in which a GPU could write and read this much."""
_FEWEST_LAYERS = 3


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
        self.delegation, self._constants = delegation, constants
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
            if not self.delegation.compiles(node) or node in self._constants:
                continue
            if is_item(node):
                is_view = node.args[0] in found
            else:
                is_free = not self.delegation.expansions[node].computes(used_results(node))
                is_view = is_free and node in aliases
            if is_view:
                found.add(node)
        return found

    def _assign(self, graph: Graph) -> None:
        for_kernels: dict[fx.Node, int] = {}
        for_pytorch: dict[fx.Node, int] = {}
        last_fallback, first_open = 0, 0
        least = _LEAST_FREED_BYTES if self.delegation.is_for_cpu else _LEAST_FREED_ON_A_GPU
        cuts = _cuts_that_free_inputs(graph, self.views, least) if graph.frees_inputs else set()
        for node in graph.calls:
            if node in self._constants:
                continue
            if node in cuts:
                first_open = len(self.segments)
            kernel_segment, pytorch_segment = (
                max((ready.get(operand, 0) for operand in predecessors(node)), default=0)
                for ready in (for_kernels, for_pytorch)
            )
            if node in self.views:
                for_kernels[node], for_pytorch[node] = kernel_segment, pytorch_segment
            elif self.delegation.compiles(node):
                # A write in place must not get ahead of an earlier op that may fail.
                is_write = node in self.delegation.partial_writes
                kernel_segment = max(
                    kernel_segment, first_open, is_write * (len(self.segments) - 1)
                )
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
        return node in self.views or (node in self._constants and self.delegation.compiles(node))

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


def _cuts_that_free_inputs(graph: Graph, views: set[fx.Node], least_bytes: int) -> set[fx.Node]:
    """The nodes that start a new subgraph, since a plan holds all its inputs until it ends."""
    bases = {node: {node} for node in graph.inputs}
    last_use: dict[fx.Node, fx.Node] = {}
    for node in graph.calls:
        read = set().union(*(bases.get(operand, ()) for operand in node.all_input_nodes))
        if node in views:
            bases[node] = read
        else:
            last_use |= dict.fromkeys(read, node)
    freed = Counter[fx.Node]()
    for node, user in last_use.items():
        if isinstance(item := example_spec(node), TensorSpec):
            freed[user] += math.prod(item.shape) * item.dtype.itemsize
    enough, pending, cuts = max(least_bytes, freed.total() // _MOST_CUTS), 0, set()
    decided = _cuts_between_layers(graph.calls, freed, enough)
    for node in graph.calls:
        if decided.get(node, pending >= enough and _is_contraction(node)):
            cuts.add(node)
            pending = 0
        pending += freed[node]
    return cuts


def _cuts_between_layers(
    calls: list[fx.Node], freed: Counter[fx.Node], enough: int
) -> dict[fx.Node, bool]:
    """Cuts at the same place in each layer, or each few, which give subgraphs that are alike."""
    decided: dict[fx.Node, bool] = {}
    for start, stop, period in periodic_runs(
        [(n.target, origin(n)[1:]) for n in calls], _FEWEST_LAYERS
    ):
        layer = calls[start : start + period]
        if (nbytes := sum(map(freed.__getitem__, layer))) and any(map(_is_contraction, layer)):
            step = period * max(1, round(enough / nbytes))
            first = start + next(n for n, node in enumerate(layer) if _is_contraction(node))
            if first + step < stop:
                decided |= dict.fromkeys(calls[first:stop] if step > period else (), False)
                decided |= dict.fromkeys(calls[first:stop:step], True)
    return decided


def _is_contraction(node: fx.Node) -> bool:
    """Nothing is fused across the start of one, and so nothing is lost by a cut there."""
    return getattr(node.target, "overloadpacket", None) in _CONTRACTIONS


def is_empty(node: fx.Node) -> bool:
    return 0 in spec(node).shape
