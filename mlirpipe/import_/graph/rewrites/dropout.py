"""Splits dropout into a draw, which PyTorch makes, and arithmetic, which kernels do.

A draw needs only a shape, so all of a graph's can come first, and the graph stays in one piece. For
the CPU the masks are drawn, in their order, so that a seed still gives eager's numbers. For a GPU
only a seed for each mask is drawn, and kernels compute the mask from that.
"""

import operator
from typing import Any

import torch
from torch import fx

from mlirpipe.import_.graph.eager import why_eager
from mlirpipe.import_.graph.graph import (
    Graph,
    add_call,
    argument,
    remove_dead_calls,
    spec,
    symbols_of,
)
from mlirpipe.import_.graph.layouts import dense_in, memory_order, order_of_copy
from mlirpipe.runtime.torch import training
from mlirpipe.runtime.torch.functions import kept_by_dropout
from mlirpipe.runtime.torch.specs import TensorSpec

aten = torch.ops.aten
_DROPOUTS = aten.native_dropout.default, aten.dropout.default


def split_dropout(graph: Graph) -> None:
    """For the CPU. On a GPU, eager's one kernel draws in another way than `bernoulli_`."""
    for node in graph.calls:
        if node.target in _DROPOUTS and _draws(node, "p") and _input(node).device.type == "cpu":
            with graph.nodes.inserting_before(node):
                # Eager draws into a tensor like its input, in the order of memory.
                layout = dense_in(_input(node), order_of_copy(_input(node)))
                graph.needs_strides = True
                arguments = list(layout.shape), list(layout.strides), 1 - argument(node, "p")
                mask = add_call(node, kept_by_dropout, arguments, layout._replace(dtype=torch.bool))
                _apply_mask(graph, node, mask)


def seed_dropout(graph: Graph, device: torch.device | None) -> None:
    """For a GPU, whose plans take tensors on `device`."""
    for node in graph.calls:
        with graph.nodes.inserting_before(node):
            if node.target in (*_DROPOUTS, aten.feature_dropout.default):
                if _draws(node, "p") and _input(node).device == device:
                    _apply_mask(graph, node, _seeded_mask(node))
            elif _is_attention_with_dropout(node) and _input(node).device == device:
                _seed_attention(graph, node)
    if any(map(is_seed, graph.calls)):
        _draw_seeds_together(graph, device)


def is_seed(node: fx.Node) -> bool:
    return node.target is aten.randint.low and node.args == (*training.SEED_RANGE, [])


def _input(node: fx.Node) -> Any:
    return spec(node.args[0])


def _draws(node: fx.Node, rate_name: str) -> bool:
    tensor, rate = _input(node), argument(node, rate_name)
    if not isinstance(tensor, TensorSpec) or 0 in tensor.shape:
        return False
    is_drawn = isinstance(rate, float) and 0 < rate < 1 and argument(node, "train") is not False
    is_known = node.graph.symbols.from_data.isdisjoint(symbols_of(node))
    return is_drawn and is_known and tensor.dtype.is_floating_point and not why_eager(node)


def _is_attention_with_dropout(node: fx.Node) -> bool:
    if node.target is not aten.scaled_dot_product_attention.default:
        return False
    if not all(isinstance(spec(operand), TensorSpec) for operand in node.all_input_nodes):
        return False
    query, key, value = (spec(argument(node, name)) for name in ("query", "key", "value"))
    is_suited = training.suits_attention(query, key, value, argument(node, "enable_gqa"))
    return is_suited and _draws(node, "dropout_p")


def _apply_mask(graph: Graph, node: fx.Node, mask: fx.Node) -> None:
    tensor, kept = node.args[0], 1 - argument(node, "p")
    layout = dense_in(spec(tensor), order_of_copy(spec(tensor)))
    mask.meta["is_added"] = False
    masked = add_call(node, aten.mul.Tensor, (tensor, mask), layout)
    results = add_call(node, aten.mul.Tensor, (masked, 1 / kept), layout), mask
    if node.target is not aten.native_dropout.default:
        return graph.replace(node, results[0])
    for item in list(node.users):
        graph.replace(item, results[item.args[1]])
    graph.nodes.erase_node(node)


def _new_seed(user: fx.Node) -> fx.Node:
    seed = TensorSpec((), torch.int64, (), _input(user).device)
    return add_call(user, aten.randint.low, (*training.SEED_RANGE, []), seed)


def _seeded_mask(node: fx.Node) -> fx.Node:
    mask = _input(node)._replace(dtype=torch.bool)
    if node.target is aten.feature_dropout.default:
        mask = mask._replace(shape=(*mask.shape[:2], *[1] * (len(mask.shape) - 2)))
    arguments = _new_seed(node), list(mask.shape), argument(node, "p")
    return add_call(node, training.DROPOUT_MASK, arguments, dense_in(mask, None))


def _seed_attention(graph: Graph, node: fx.Node) -> None:
    operands = [argument(node, name) for name in ("query", "key", "value", "attn_mask")]
    options = [argument(node, name) for name in ("dropout_p", "is_causal", "scale")]
    result = spec(node)
    log_totals = dense_in(result._replace(shape=result.shape[:-1], dtype=torch.float32), None)
    arguments = *operands, _new_seed(node), *options, list(memory_order(result) or range(4))
    both = add_call(node, training.ATTENTION, arguments, (result, log_totals))
    both.meta["is_added"] = False
    graph.replace(node, add_call(node, operator.getitem, (both, 0), result))


def _draw_seeds_together(graph: Graph, device: torch.device | None) -> None:
    """Unused seeds are left out, so a forward pass draws the same with gradients or without."""
    remove_dead_calls(graph)
    for node in filter(is_seed, graph.calls):
        if not node.users and node not in graph.results:
            graph.nodes.erase_node(node)
    seeds = [node for node in graph.calls if is_seed(node) and spec(node).device == device]
    if not seeds:
        return
    with graph.nodes.inserting_before(graph.calls[0]):
        draw = add_call(
            seeds[0], training.draw_seeds, (len(seeds), device), tuple(map(spec, seeds))
        )
        items = [add_call(s, operator.getitem, (draw, n), spec(s)) for n, s in enumerate(seeds)]
    for seed, item in zip(seeds, items, strict=True):
        graph.replace(seed, item)
