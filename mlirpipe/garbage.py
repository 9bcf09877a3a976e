"""Deals with the garbage of a compile: not while it runs, and then so that the process shrinks."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30


@contextmanager
def postponing_full_collections() -> Iterator[None]:
    """With torch and transformers loaded, each takes 0.4 s. Young objects are still collected."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        # Otherwise it is for an outer block, or another thread's, to put back.
        if old != _NEVER:
            gc.set_threshold(young, middle, old)


def give_back_freed_memory() -> None:
    """`malloc` would keep what MLIR and LLVM have freed, between the blocks that are in use."""
    ctypes.CDLL(None).malloc_trim(0)
