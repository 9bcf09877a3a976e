"""Changes which conditions on sizes `torch.export` records, and borrows its check of inputs."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._dynamo import utils as dynamo_utils
from torch._export.utils import _check_input_constraints_for_graph
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.export import ExportedProgram
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import _config as shape_config
from torch.utils._pytree import GetAttrKey

from mlirpipe.import_.graph.graph import FLEX_ATTENTION

_LEAF_SPEC_FILTER = ("ignore", re.compile(r"`isinstance\(treespec, LeafSpec\)`"), Warning, None, 0)
"""PyTorch warns of a deprecated class when it copies its own instance of it."""


def allowing_small_sizes(is_on: bool) -> AbstractContextManager[Any]:
    """Export otherwise takes every symbolic size to be at least 2, and records no guard for it."""
    return shape_config.patch(backed_size_oblivious=is_on)


def without_generating_code() -> AbstractContextManager[Any]:
    """Each of export's passes would write the graph out as Python, which nothing here runs."""
    return _use_lazy_graph_module(True)


def copying_without_guards() -> AbstractContextManager[Any]:
    """To see that a `copy_` writes no element twice, PyTorch would require sizes to be over 1."""
    check = torch._debug_has_internal_overlap

    def has_overlap(tensor: torch.Tensor) -> int:
        if not tensor._has_symbolic_sizes_strides:
            return check(tensor)
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        return any(isinstance(stride, int) and stride == 0 and size > 1 for size, stride in steps)

    return patch.object(torch, "_debug_has_internal_overlap", has_overlap)


def scanning_with_real_tensors() -> AbstractContextManager[Any]:
    """`scan` copies what its body captures, and in a trace fails on a tensor that has data."""
    clone = dynamo_utils.clone_input

    def clone_input(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
        is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        return tensor.clone() if is_traced and not is_fake(tensor) else clone(tensor, **options)

    return patch.object(dynamo_utils, "clone_input", clone_input)


@contextmanager
def retracing(program: ExportedProgram) -> Iterator[None]:
    """The first trace has the guards that values depend on. A second would add some for strides."""
    mode = torch._guards.detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    with ExitStack() as stack:
        # With sizes that come from data, their checks would be suppressed too.
        if mode and mode.shape_env and not mode.shape_env.unbacked_symint_counter:
            stack.enter_context(mode.shape_env.suppress_guards())
        for body in list(program.graph_module.modules())[1:]:
            # What `torch.tensor` made in a body is a buffer of it, which a second trace fails on.
            stack.enter_context(patch.dict(vars(body), body._buffers, _buffers={}))
        for node in program.graph.find_nodes(op="call_function", target=FLEX_ATTENTION):
            # With its values at hand, torch would run `bias[head]` with strides that are wrong.
            values = (operand.meta.get("val") for operand in node.all_input_nodes)
            for value in (v for v in values if isinstance(v, FakeTensor) and v.dim() > 1):
                stack.enter_context(patch.object(value, "constant", None))
        # `catch_warnings` would also undo the filters that other threads add meanwhile.
        filters: Any = warnings.filters
        filters.insert(0, _LEAF_SPEC_FILTER)
        try:
            yield
        finally:
            with suppress(ValueError):
                filters.remove(_LEAF_SPEC_FILTER)


def checked_inputs(
    program: ExportedProgram, placeholders: Sequence[fx.Node], args: Any, kwargs: Any
) -> Sequence[Any]:
    """A value for each placeholder. Raises PyTorch's own error if the program refuses them."""
    inputs = program._get_flat_args_with_check(args, kwargs)[0]
    named = [((GetAttrKey(node.name),), x) for node, x in zip(placeholders, inputs, strict=True)]
    _check_input_constraints_for_graph(placeholders, named, program.range_constraints)
    return inputs
