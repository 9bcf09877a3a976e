"""Cuts the graph of a training step into its forward and backward graphs.

PyTorch's partitioner chooses what to save and what to compute again. Attention is shown to it as
a plain function of a boolean mask, for two reasons. It takes fused attention for a random op, even
with no dropout, and would recompute it by a call that cannot be compiled. And it would save the
mask as the bias that PyTorch makes of it, which is up to four times as large.

Of dropout on a GPU, the seed is always saved and the mask never. A boolean mask of attention is
made again there too, since kernels can often see through it to a vector.
"""

from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._ops import OpOverload
from torch.utils.checkpoint import CheckpointPolicy

from mlirpipe.import_.graph.graph import argument, is_call
from mlirpipe.import_.graph.rewrites.attention_operands import is_bias_of_a_condition
from mlirpipe.import_.graph.rewrites.dropout import is_seed
from mlirpipe.runtime.torch.training import ATTENTION, DROPOUT_MASK

aten = torch.ops.aten
_FORWARD = aten._scaled_dot_product_flash_attention_for_cpu.default
_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_FILLS = aten.arange, aten.ones, aten.new_ones, aten.full
_BIAS = "mlirpipe_bias"
"""In a node's `meta`, the graph that makes its bias from its mask."""


def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, ...]:
    for node in joint.graph.nodes:
        if node.target in (_FORWARD, _BACKWARD) and not argument(node, "dropout_p"):
            _disguise(node)
        elif node.target is ATTENTION and (mask := argument(node, "mask")):
            _make_again(mask)
        elif is_seed(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif _is_part_of_a_loss(node) or node.target is DROPOUT_MASK:
            node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
    modules = min_cut_rematerialization_partition(joint, *args, **kwargs)
    for module in modules:
        for node in list(module.graph.nodes):
            _restore(node)
        module.recompile()
    return modules


def _is_part_of_a_loss(node: fx.Node) -> bool:
    """Log-probabilities are as large as the logits or larger, and a loss reads one in each row."""
    is_picked = any(user.target is aten.nll_loss_forward.default for user in node.users)
    return is_picked and node.target is aten._log_softmax.default


def _make_again(node: fx.Node) -> None:
    """As far back as it is cheap logic. An input is not read again, since the call may write it."""
    value, op = node.meta.get("val"), node.target
    if "recompute" in node.meta or not torch.is_tensor(value) or value.is_floating_point():
        return
    is_cheap = isinstance(op, OpOverload) and (op.is_view or torch.Tag.pointwise in op.tags)
    if (is_cheap or is_call(node, *_FILLS)) and not any(map(_is_given, node.all_input_nodes)):
        node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE
        for operand in node.all_input_nodes:
            _make_again(operand)


def _is_given(node: fx.Node) -> bool:
    """Whether it is an input tensor, or a view of one."""
    while getattr(node.target, "is_view", False):
        node = node.args[0]
    return node.op == "placeholder" and torch.is_tensor(node.meta.get("val"))


def _attention_without_dropout(*args: Any, **kwargs: Any) -> Any:
    return _FORWARD(*args, **kwargs)


def _disguise(node: fx.Node) -> None:
    if node.target is _FORWARD and "recompute" in node.meta:
        node.target = _attention_without_dropout
    if (bias := node.kwargs.get("attn_mask")) and is_bias_of_a_condition(bias):
        condition, *numbers = bias.all_input_nodes
        node.meta[_BIAS] = graph = fx.Graph()
        copies = {each: graph.node_copy(each) for each in numbers}
        copies[condition] = graph.placeholder("condition")
        graph.output(graph.node_copy(bias, copies.__getitem__))
        node.update_kwarg("attn_mask", condition)


def _restore(node: fx.Node) -> None:
    """Each call makes its own bias, which its kernels then compute and never store."""
    if node.target is _attention_without_dropout:
        node.target = _FORWARD
    if graph := node.meta.pop(_BIAS, None):
        (condition,) = graph.find_nodes(op="placeholder")
        with node.graph.inserting_before(node):
            bias = node.graph.graph_copy(graph, {condition: node.kwargs["attn_mask"]})
        node.update_kwarg("attn_mask", bias)
