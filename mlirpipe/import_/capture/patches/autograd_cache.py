"""Has AOTAutograd keep its traces for us in its own cache, as it does for Inductor.

Its key covers Dynamo's graph, the inputs and the autograd settings. The rest of that key is about
Inductor and takes seconds to make, so it is replaced with what else a trace depends on.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails
from torch._ops import OperatorBase, OpOverloadPacket

from mlirpipe.import_.graph.identity import is_plain
from mlirpipe.import_.graph.scopes import module_stack

FEWEST_NODES = 100
"""A smaller graph is traced in about the time that it takes to store it."""
_CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint


def is_worth_caching(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Custom ops and tensor subclasses are traced through Python code that no key covers."""
    nodes = _all_nodes(module)
    return (
        len(nodes) >= FEWEST_NODES
        and hasattr(AOTAutogradCacheDetails, "_init_fx_graph_hash_details")
        and all(is_plain(item) for item in inputs if isinstance(item, torch.Tensor))
        and not any(_is_opaque(node) or _is_custom(node) for node in nodes)
    )


def _all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def _is_opaque(node: fx.Node) -> bool:
    """Of the attributes that a graph may read, the key covers only checkpointed functions."""
    if node.op == "get_attr":
        return any(user.target is not _CHECKPOINT for user in node.users)
    return node.op == "call_module"


def _is_custom(node: fx.Node) -> bool:
    is_op = isinstance(node.target, OperatorBase | OpOverloadPacket)
    return (
        is_op
        and node.target is not _CHECKPOINT
        and not str(node.target).startswith(("aten.", "prims."))
    )


@contextmanager
def caching_traces(version: str) -> Iterator[None]:
    """`version` is the compiler's own, with the options that change a trace."""

    def describe(details: Any, module: fx.GraphModule, inputs: Any, _inductors: Any) -> None:
        details.gm, details.example_inputs, details.version = module, inputs, version
        details.settings = _settings()
        details.origins = repr([_origin(node) for node in _all_nodes(module)])

    with (
        patch.object(AOTAutogradCacheDetails, "_init_fx_graph_hash_details", describe),
        # Nothing is stored until both graphs exist, and we compile a graph at its first call.
        config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True),
    ):
        yield


def _origin(node: fx.Node) -> Any:
    paths = [(key, path) for key, (path, _) in module_stack(node).items()]
    return node.meta.get("stack_trace"), [(key.partition("@")[2], path) for key, path in paths]


def _settings() -> list[Any]:
    """What PyTorch's ops look at when they pick a form or a layout."""
    cuda, backends = torch.backends.cuda, torch.backends
    return [
        *(torch.__version__, torch.version.git_version, torch.backends.cpu.get_cpu_capability()),
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        *(torch.is_inference_mode_enabled(), str(torch.get_default_device())),
        *(backends.mkldnn.enabled, backends.cudnn.enabled, torch._C._get_sdp_priority_order()),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        *(cuda.cudnn_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        torch.cuda.is_initialized() and torch.cuda.get_device_name(),
    ]
