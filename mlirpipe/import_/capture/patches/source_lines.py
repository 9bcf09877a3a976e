"""Has export note each op's innermost line outside PyTorch, or else its layer's line.

Left alone it keeps only frames named `forward`, so plain functions get no line at all.
"""

import sys
from typing import Any

from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from mlirpipe.import_.graph.scopes import PLUMBING, TORCH_FOLDER


def record_source_lines() -> None:
    """Call it inside export's trace, from the function that calls the model."""
    tracer = get_proxy_mode().tracer
    create_node, outermost = tracer.create_node, sys._getframe(1).f_code

    def create_located_node(*args: Any, **kwargs: Any) -> fx.Node:
        node, frame, chosen = create_node(*args, **kwargs), sys._getframe(1), None
        while frame.f_back and frame.f_code is not outermost:
            if not frame.f_code.co_filename.startswith((TORCH_FOLDER, *PLUMBING)):
                chosen = frame
                break
            is_layer = (
                frame.f_code.co_name == "forward" and TORCH_FOLDER in frame.f_code.co_filename
            )
            chosen = chosen or (frame if is_layer else None)
            frame = frame.f_back
        if chosen and not node.stack_trace:
            code = chosen.f_code
            node.stack_trace = (
                f'File "{code.co_filename}", line {chosen.f_lineno}, in {code.co_name}'
            )
        return node

    tracer.record_stack_traces, tracer.create_node = False, create_located_node
