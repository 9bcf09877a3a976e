"""Splits dropout into a draw, which PyTorch makes, and arithmetic, which kernels do.

A draw needs only a shape, so all of a graph's can come first, in their order. The graph then stays
in one piece, and a seed still gives eager's numbers.
"""

import torch
from torch import fx

from mlirpipe.import_.graph.eager import why_eager
from mlirpipe.import_.graph.graph import Graph, add_call, argument, spec, symbols_of
from mlirpipe.import_.graph.layouts import dense_in, order_of_copy
from mlirpipe.runtime.torch.functions import kept_by_dropout
from mlirpipe.runtime.torch.specs import TensorSpec

aten = torch.ops.aten


def split_dropout(graph: Graph) -> None:
    for node in graph.calls:
        if node.target in (aten.native_dropout.default, aten.dropout.default) and _is_plain(node):
            with graph.nodes.inserting_before(node):
                _split(graph, node)


def _is_plain(node: fx.Node) -> bool:
    """On a GPU, eager's one kernel draws in another way than `bernoulli_`."""
    tensor, rate = spec(node.args[0]), argument(node, "p")
    if not isinstance(tensor, TensorSpec) or tensor.device.type != "cpu" or 0 in tensor.shape:
        return False
    is_drawn = isinstance(rate, float) and 0 < rate < 1 and argument(node, "train") is not False
    is_known = node.graph.symbols.from_data.isdisjoint(symbols_of(node))
    return is_drawn and is_known and tensor.dtype.is_floating_point and not why_eager(node)


def _split(graph: Graph, node: fx.Node) -> None:
    tensor, kept = node.args[0], 1 - argument(node, "p")
    # Eager draws into a tensor like its input, in the order of memory.
    layout = dense_in(spec(tensor), order_of_copy(spec(tensor)))
    graph.needs_strides = True
    arguments = list(layout.shape), list(layout.strides), kept
    mask = add_call(node, kept_by_dropout, arguments, layout._replace(dtype=torch.bool))
    mask.meta["is_added"] = False
    masked = add_call(node, aten.mul.Tensor, (tensor, mask), layout)
    results = add_call(node, aten.mul.Tensor, (masked, 1 / kept), layout), mask
    if node.target is aten.dropout.default:
        return graph.replace(node, results[0])
    for item in list(node.users):
        graph.replace(item, results[item.args[1]])
    graph.nodes.erase_node(node)
