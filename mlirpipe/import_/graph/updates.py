"""Finds the writes to inputs and buffers that a plan can make in place."""

from collections import Counter

from torch import fx

from mlirpipe.import_.graph.aliasing import Views
from mlirpipe.import_.graph.graph import Graph, spec
from mlirpipe.import_.graph.partition import Partition


def targets_by_result(graph: Graph, partition: Partition) -> dict[fx.Node, fx.Node]:
    """For each result of a subgraph that can go straight to an input or a buffer: which one.

    Nothing may need the old value later. A tensor is overwritten whole only by the last plan, so
    that a call which fails leaves it as it was.
    """
    partial, is_for_cpu = partition.delegation.partial_writes, partition.delegation.is_for_cpu
    if graph.rebinds or not graph.writes or not (partial or is_for_cpu):
        return {}
    views, uses = Views(), Counter(graph.writes.values())
    returned = set().union(*map(views.aliased, graph.output_nodes))
    read_later = set().union(*map(views.bases, graph.results))
    found = {}
    for segment in reversed(partition.segments):
        is_last = segment is partition.segments[-1]
        read = {operand for node in segment.compiled for operand in node.all_input_nodes}
        # A view that PyTorch has made would reach the plan as a tensor of its own.
        made = (node for node in read - segment.compiled if node.op == "call_function")
        read_later = read_later.union(*map(views.bases, made))
        for target, value in graph.writes.items():
            is_result = value in segment.outputs and uses[value] == 1
            is_alike = is_result and spec(value)[:2] == spec(target)[:2]
            if (
                is_alike
                and target not in read_later
                and (value in partial or (value not in returned and is_last))
            ):
                found[value] = target
        read.update(operand for node in segment.fallbacks for operand in node.all_input_nodes)
        read_later = read_later.union(*map(views.bases, read))
    return found
