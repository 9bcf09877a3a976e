"""Reads an FX node's module path and source line."""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import fx

import mlirpipe
from mlirpipe.mlir.locations import Origin

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_REPEAT = re.compile(r"@\d+$")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_GENERATED = "<eval_with_key>"
"""The code of an FX graph, numbered by how many the process has made."""
_PLUMBING = (os.path.dirname(mlirpipe.__file__) + os.sep, contextlib.__file__, _GENERATED)

ScopeNamer = Callable[[str], str]
"""Turns a module's path as the tracer recorded it into its name in `named_modules()`."""


def module_stack(node: fx.Node) -> dict[str, tuple[str, Any]]:
    """The path and class of each module around the node, from the outermost."""
    return node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}


def origin_of_node(node: fx.Node, name_scope: ScopeNamer) -> Origin:
    stack = module_stack(node)
    key, (path, _class) = next(reversed(stack.items())) if stack else ("", ("", None))
    scope, repeat = name_scope(path), _REPEAT.search(key)
    return Origin(
        scope + (repeat[0] if repeat else ""),
        op_name(node.target),
        *user_line(node.meta.get("stack_trace") or ""),
    )


def record_source_lines(tracer: Any) -> None:
    """Have export note each op's innermost line outside PyTorch, or else its layer's line.

    Left alone it keeps only frames named `forward`, so plain functions get no line at all. Call
    it from the function that calls the model.
    """
    create_node, outermost = tracer.create_node, sys._getframe(1).f_code

    def create_located_node(*args: Any, **kwargs: Any) -> fx.Node:
        node, frame, chosen = create_node(*args, **kwargs), sys._getframe(1), None
        while frame.f_back and frame.f_code is not outermost:
            if not frame.f_code.co_filename.startswith((_TORCH, *_PLUMBING)):
                chosen = frame
                break
            is_layer = frame.f_code.co_name == "forward" and _TORCH in frame.f_code.co_filename
            chosen = chosen or (frame if is_layer else None)
            frame = frame.f_back
        if chosen and not node.stack_trace:
            code = chosen.f_code
            node.stack_trace = (
                f'File "{code.co_filename}", line {chosen.f_lineno}, in {code.co_name}'
            )
        return node

    tracer.record_stack_traces, tracer.create_node = False, create_located_node


def op_name(target: object) -> str:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"{target.namespace}.{target.name()}"
    return (
        str(target)
        if isinstance(target, torch._ops.OpOverload)
        else getattr(target, "__name__", "")
    )


@lru_cache(maxsize=4096)
def user_line(stack_trace: str) -> tuple[str | None, int]:
    """The innermost frame outside PyTorch, or else PyTorch's own."""
    frames = [frame for frame in _FRAME.findall(stack_trace) if not frame[0].startswith(_PLUMBING)]
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return (frames[-1][0], int(frames[-1][1])) if frames else (None, 0)
