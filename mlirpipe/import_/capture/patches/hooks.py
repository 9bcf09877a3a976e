"""Two small hooks in torch, which last for the rest of the process."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.optim.optimizer import register_optimizer_step_post_hook


@functools.cache
def follow_optimizers(on_writes: Callable[[Iterable[torch.Tensor]], None]) -> None:
    """A fused optimiser leaves version counters as they are, and so does one that uses `.data`."""

    def note_step(optimizer: torch.optim.Optimizer, _args: Any, _kwargs: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():  # A compiled step counts its writes.
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            on_writes(weight for weight in weights if weight.grad is not None)

    register_optimizer_step_post_hook(note_step)


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo then compiles neither `function` nor what it calls. No wrapper adds a frame."""
    skip = _FrameAction.SKIP
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(skip, skip))
    return function
