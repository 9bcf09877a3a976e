"""Makes differentiating a compiled backward graph an error.

AOTAutograd raises one only along the saved tensors that require gradients, whichever partitioner
picks them. Along all other paths it drops the second derivative without a word.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlirpipe.errors import CompileError


class _Tripwire(torch.autograd.Function):
    """A zero that depends on all its arguments, and that cannot be differentiated."""

    @staticmethod
    def forward(_context: Any, *_tensors: Tensor) -> Tensor:
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(_context: Any, *_gradients: Any) -> Any:
        raise CompileError(
            "torch.compile does not support double backward, as for a gradient penalty; "
            "run that part of the model without it"
        )


def refusing_double_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with the gradients that `create_graph=True` gives tied to all its inputs."""

    def run(*inputs: Any) -> Any:
        sources = [item for item in inputs if isinstance(item, Tensor) and item.requires_grad]
        if not sources or not torch.is_grad_enabled():
            return function(*inputs)
        tripwire, earlier = _Tripwire.apply(*sources), {source.grad_fn for source in sources}

        def tie(gradients: Any) -> Any:
            if not torch.is_grad_enabled():
                return None
            return tuple(item if item is None else item + tripwire for item in gradients)

        outputs = function(*inputs)
        # An input that the graph writes has a new history too.
        nodes = {item.grad_fn for item in (*outputs, *inputs) if isinstance(item, Tensor)}
        for node in nodes - earlier - {None}:
            node.register_prehook(tie)
        return outputs

    return run
