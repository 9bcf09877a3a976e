"""Lets a forward graph hand its images to the backward graph as convolutions lay them out.

Otherwise each would be transposed to PyTorch's layout, and then back.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from mlirpipe.import_.graph.aliasing import Views
from mlirpipe.import_.graph.graph import Graph, is_item, operands, spec
from mlirpipe.import_.graph.layouts import dense_in, memory_order
from mlirpipe.import_.graph.strides import reads_layout
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.runtime.torch.training import TRAINING_OPS


def has_free_layouts(joint: fx.GraphModule) -> bool:
    """Whether no op of a forward and backward graph, or of a body, can see a tensor's strides."""
    return not any(reads_layout(node) or _is_opaque(node) for node in joint.graph.nodes)


def _is_opaque(node: fx.Node) -> bool:
    namespace = getattr(node.target, "namespace", "aten")
    is_foreign = namespace not in ("aten", "prims") and node.target not in TRAINING_OPS
    return is_foreign or node.target is torch.ops.aten.sym_stride.int


def save_channels_last(graph: Graph, visible: int) -> None:
    """The first `visible` outputs go to the user, and the rest only to the backward graph."""
    views, images = Views(), set[fx.Node]()
    for node in graph.calls:
        follows = node not in views or is_item(node)
        if node.target is torch.ops.aten.convolution.default or (
            follows and not images.isdisjoint(node.all_input_nodes)
        ):
            images.update([node] if type(spec(node)) is tuple or _is_image(spec(node)) else [])
    shown = [item for item in graph.outputs[:visible] if isinstance(item, fx.Node)]
    # Random numbers are drawn in the order of memory, so their layout must stay eager's.
    drawn = [operand for node in graph.calls if _is_random(node) for operand in operands(node)]
    fixed = set().union(*map(views.aliased, [*shown, *drawn, *graph.writes.values()]))
    for node in images.intersection(graph.output_nodes) - fixed:
        if _is_image(spec(node)):
            node.meta["spec"] = dense_in(spec(node), (0, *range(2, len(spec(node).shape)), 1))


def follow_input_layouts(graph: Graph, inputs: Sequence[Any]) -> None:
    """For a backward graph, which was traced with the layouts that eager would have saved."""
    for node, tensor in zip(graph.inputs, inputs, strict=True):
        if _is_image(spec(node)) and (order := memory_order(TensorSpec.of(tensor))):
            node.meta["spec"] = dense_in(spec(node), order)


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_image(item: Any) -> bool:
    return isinstance(item, TensorSpec) and len(item.shape) >= 3
