"""Reads an FX node's module path and source line."""

import contextlib
import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import fx

import mlirpipe
from mlirpipe.mlir.locations import Origin

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_REPEAT = re.compile(r"@\d+$")
TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_GENERATED = "<eval_with_key>"
"""The code of an FX graph, numbered by how many the process has made."""
PLUMBING = (os.path.dirname(mlirpipe.__file__) + os.sep, contextlib.__file__, _GENERATED)
"""The starts of the names of files whose lines are never the user's."""

ScopeNamer = Callable[[str], str]
"""Turns a module's path as the tracer recorded it into its name in `named_modules()`."""


def module_stack(node: fx.Node) -> dict[str, tuple[str, Any]]:
    """The path and class of each module around the node, from the outermost."""
    return _stack_in(node.meta)


def _stack_in(meta: dict[str, Any]) -> dict[str, tuple[str, Any]]:
    return meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}


def scope_in(meta: dict[str, Any], name_scope: ScopeNamer) -> str:
    """The scope of the node that has this `meta`."""
    stack = _stack_in(meta)
    key, (path, _class) = next(reversed(stack.items())) if stack else ("", ("", None))
    repeat = _REPEAT.search(key)
    return name_scope(path) + (repeat[0] if repeat else "")


def origin_of_node(node: fx.Node, name_scope: ScopeNamer) -> Origin:
    return Origin(
        scope_in(node.meta, name_scope),
        op_name(node.target),
        *user_line(node.meta.get("stack_trace") or ""),
    )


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
    frames = [frame for frame in _FRAME.findall(stack_trace) if not frame[0].startswith(PLUMBING)]
    frames = [frame for frame in frames if not frame[0].startswith(TORCH_FOLDER)] or frames
    return (frames[-1][0], int(frames[-1][1])) if frames else (None, 0)
