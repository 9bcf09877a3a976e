"""Has export note the ops that run under the user's `torch.compiler.disable`.

Export's own note cannot tell that from torch's uses of it, as around `checkpoint` and `cond`.
"""

import os
import sys
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from mlirpipe.import_.graph.eager import DISABLED
from mlirpipe.import_.graph.scopes import PLUMBING, TORCH_FOLDER

_WRAPPER = torch.compiler.disable(lambda: None).__code__
_LAYERS = os.path.dirname(torch.nn.modules.__file__)


def record_disabled_ops() -> None:
    """Call it inside export's trace, from the function that calls the model."""
    tracer = get_proxy_mode().tracer
    create_node, outermost = tracer.create_node, sys._getframe(1).f_code

    def create_noted_node(*args: Any, **kwargs: Any) -> fx.Node:
        node = create_node(*args, **kwargs)
        if _is_disabled(sys._getframe(1), outermost):
            # Only `custom` outlasts the second trace that makes a graph functional.
            node.meta["custom"] = {**node.meta.get("custom", {}), DISABLED: True}
        return node

    tracer.create_node = create_noted_node


def _is_disabled(frame: FrameType, outermost: CodeType) -> bool:
    wrapped = frame
    while (caller := frame.f_back) and frame.f_code is not outermost:
        if frame.f_code is _WRAPPER and (_is_models(caller) or _is_models(wrapped)):
            return True
        wrapped, frame = frame, caller
    return False


def _is_models(frame: FrameType) -> bool:
    """Whether the frame runs the user's code or one of torch's layers."""
    file = frame.f_code.co_filename
    return file.startswith(_LAYERS) or not file.startswith((TORCH_FOLDER, *PLUMBING))
