"""Erases ops so that the transform interpreter, if one is running, drops its handles to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch_mlir import ir

_rewriter: ContextVar[Any] = ContextVar("rewriter", default=None)


@contextmanager
def through(rewriter: Any) -> Iterator[None]:
    token = _rewriter.set(rewriter)
    try:
        yield
    finally:
        _rewriter.reset(token)


def erase(*ops: ir.Operation) -> None:
    """Erase `ops`, which come in the order of their block and are used only by each other."""
    rewriter = _rewriter.get()
    for op in reversed(ops):
        rewriter.erase_op(op) if rewriter else op.erase()
