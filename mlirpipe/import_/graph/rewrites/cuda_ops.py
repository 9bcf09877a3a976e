"""Spells calls that only CUDA tensors trace to as the ops that the other rewrites know."""

import torch
from torch import fx
from torch._higher_order_ops.out_dtype import out_dtype

from mlirpipe.import_.decompositions.attention import CUDA_ATTENTION
from mlirpipe.import_.graph.eager import why_eager
from mlirpipe.import_.graph.graph import Graph, argument, is_call, origin, remove_dead_calls, spec
from mlirpipe.runtime.torch.specs import TensorSpec

aten = torch.ops.aten


def respell_cuda_ops(graph: Graph) -> None:
    attention_calls = [node for node in graph.calls if _is_plain_attention(node)]
    for node in attention_calls:
        _respell_attention(graph, node)
    if attention_calls:
        remove_dead_calls(graph)
    for node in filter(_is_int8_product, graph.calls):
        node.target, node.args = aten._int_mm.default, node.args[2:]


def _is_int8_product(node: fx.Node) -> bool:
    """torchao writes it so, and on a GPU PyTorch too runs it as `_int_mm`."""
    if node.target is not out_dtype or node.args[:2] != (aten.mm.default, torch.int32):
        return False
    dtypes = {getattr(spec(operand), "dtype", None) for operand in node.args[2:]}
    return dtypes == {torch.int8} and not why_eager(node)


def _is_plain_attention(node: fx.Node) -> bool:
    """Whether `scaled_dot_product_attention` gives all that is used of it."""
    if node.target not in CUDA_ATTENTION or argument(node, "dropout_p") or why_eager(node):
        return False
    are_tensors = all(isinstance(spec(operand), TensorSpec) for operand in node.all_input_nodes)
    if not are_tensors or [user.args[1:] for user in node.users] != [(0,)]:
        return False
    if not argument(node, "is_causal"):
        return True
    # Flash attention's causal mask ends at the last key, where the others' starts at the first.
    queries, keys = (spec(argument(node, name)).shape[-2] for name in ("query", "key"))
    return queries == keys and argument(node, "attn_bias") is None


def _respell_attention(graph: Graph, node: fx.Node) -> None:
    query, key, value, bias = (argument(node, x) for x in ("query", "key", "value", "attn_bias"))
    (result,) = node.users
    result.meta["origin"] = origin(node)
    result.target = aten.scaled_dot_product_attention.default
    result.args = query, key, value, bias and _as_the_model_gave_it(bias)
    result.kwargs = {
        **{name: argument(node, name) for name in ("is_causal", "scale")},
        "enable_gqa": spec(query).shape[1] != spec(key).shape[1],
    }
    graph.nodes.erase_node(node)


def _as_the_model_gave_it(bias: fx.Node) -> fx.Node:
    """For its own kernels, PyTorch pads a bias's rows, cuts the padding off, and expands it."""
    if is_call(bias, aten.expand) and len(spec(bias.args[0]).shape) >= 2:
        bias = bias.args[0]
    if is_call(bias, aten.slice) and is_call(padded := bias.args[0], aten.constant_pad_nd):
        source, widths = padded.args[:2]
        is_from_start = not argument(bias, "start") and argument(bias, "step") == 1
        if is_from_start and not any(widths[::2]) and spec(source).shape == spec(bias).shape:
            return source
    return bias
