"""Erases ops so that the transform interpreter, if one is running, drops its handles to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch_mlir import ir

from mlirpipe.mlir.context import walk

_rewriter: ContextVar[Any] = ContextVar("rewriter", default=None)
_erased: ContextVar[list[ir.Operation]] = ContextVar("erased")


@contextmanager
def through(rewriter: Any) -> Iterator[None]:
    tokens = _rewriter.set(rewriter), _erased.set([])
    try:
        yield
    finally:
        _rewriter.reset(tokens[0])
        _erased.reset(tokens[1])


def erased() -> list[ir.Operation]:
    """What the running transform op has erased. These may be compared, but not hashed."""
    return _erased.get([])


def erase(*ops: ir.Operation) -> None:
    """Erase `ops`, which come in the order of their block and are used only by each other."""
    rewriter = _rewriter.get()
    erased().extend(inner for op in ops if rewriter for inner in walk(op))
    for op in reversed(ops):
        rewriter.erase_op(op) if rewriter else op.erase()
