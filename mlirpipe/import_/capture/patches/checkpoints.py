"""Lets Dynamo trace a checkpointed function that changes Python objects, for this backend only.

transformers' layers set and restore a global, and append to lists of outputs. Eager repeats such
changes when it recomputes a layer and a graph cannot, so Dynamo would leave every layer in eager.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.exc import Unsupported
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.tensor import TensorVariable

_CALLS_HOOKS = "Module._call_impl.<locals>.inner"


def trace_checkpoints_for(backend: Callable[..., Any]) -> None:
    """From now on, and warn of a checkpointed function that stays in eager all the same."""
    trace = CheckpointHigherOrderVariable._call_function

    @functools.wraps(trace)
    def trace_with_side_effects(checkpoint: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if _backend_of(frame) is not backend:
            return trace(checkpoint, frame, *args, **kwargs)
        checkpoint.allow_side_effects = True
        try:
            return trace(checkpoint, frame, *args, **kwargs)
        except Unsupported as error:
            warnings.warn(_explained(error), stacklevel=2)
            raise

    CheckpointHigherOrderVariable._call_function = trace_with_side_effects


def break_early_in_hooks_for(backend: Callable[..., Any]) -> None:
    """Break the graph at once where a module's hook calls `requires_grad_()`.

    With checkpointing, transformers does that to its embeddings. Dynamo would find that it must
    break there only after tracing the whole model, and again for each function around the hook.
    """
    trace = TensorVariable.method_requires_grad_

    @functools.wraps(trace)
    def trace_or_break(tensor: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        caller = frame.parent and frame.parent.f_code.co_qualname
        is_hook = caller == _CALLS_HOOKS and frame.f_code.co_name != "forward"
        if is_hook and _backend_of(frame) is backend and not frame.output.root_tx.one_graph:
            frame.speculation_log.graph_break_on_requires_grad_ = True
        return trace(tensor, frame, *args, **kwargs)

    TensorVariable.method_requires_grad_ = trace_or_break


def _backend_of(frame: Any) -> Any:
    found: Any = innermost_backend(frame.output.compiler_fn)
    # Under DistributedDataParallel, a method that cuts the graph stands in front of the backend.
    if splitter := getattr(found, "__self__", None):
        found = innermost_backend(getattr(splitter, "backend_compile_fn", found))
    return getattr(found, "compiler_fn", found)


def _explained(error: Unsupported) -> str:
    reason = error.msg.partition("\n")[0]
    place = "".join(f" at {each.filename}:{each.lineno}" for each in error.real_stack[-1:])
    return (
        "mlirpipe compiles nothing of a checkpointed function, since Dynamo needs it as one graph"
        f" and breaks{place}: {reason}"
    )
