"""Memory for weights, and for what tools run kernels on."""

import contextlib
import mmap
from typing import Any

import numpy as np

from mlirpipe.runtime.cpu.native.layout import HUGE_PAGE
from mlirpipe.runtime.program.plan import ALIGNMENT


def aligned_bytes(nbytes: int) -> np.ndarray:
    """Uninitialised. Many of them come in huge pages, where streaming misses the TLB less."""
    if nbytes < HUGE_PAGE:
        memory, alignment = np.empty(nbytes + ALIGNMENT, np.uint8), ALIGNMENT
    else:
        mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory, alignment = np.frombuffer(mapping, np.uint8), HUGE_PAGE
    start = -memory.ctypes.data % alignment
    if nbytes >= HUGE_PAGE:
        with contextlib.suppress(OSError):  # A Linux that was built without them refuses.
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes // HUGE_PAGE * HUGE_PAGE)
    return memory[start : start + nbytes]


def aligned_copy(data: Any) -> np.ndarray:
    memory = aligned_bytes(len(data))
    memory[:] = np.frombuffer(data, np.uint8)
    return memory
