"""Keeps Python's garbage collector from walking the whole heap again and again in a compile."""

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
