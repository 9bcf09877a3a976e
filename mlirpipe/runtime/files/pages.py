"""Gives back the pages of a mapped file once they have been read.

Linux would leave them in the process until memory ran short. They stay in its page cache, and
the next read maps them again.
"""

import bisect
import ctypes
import mmap
import os
import weakref
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from mlirpipe.rounding import round_up
from mlirpipe.runtime import forks
from mlirpipe.runtime.cpu.native.layout import HUGE_PAGE

_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
"""Bits of a page's word in /proc/self/pagemap."""

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = [ctypes.c_long] * 3


@dataclass(frozen=True, eq=False)
class Mapping:
    """The addresses of a mapped file, which no thread writes while another reads them."""

    start: int
    end: int


_mappings: list[tuple[int, weakref.ref[Mapping]]] = []
"""In the order of their starts. One that is gone leaves when another takes its addresses."""
_start = itemgetter(0)


def releasable(start: int, end: int) -> Mapping:
    """Lets `release` act on these addresses. Keep the result for as long as they are mapped."""
    mapping = Mapping(start, round_up(end, mmap.PAGESIZE))
    with forks.native_state:
        first, last = (bisect.bisect_left(_mappings, n, key=_start) for n in (start, end))
        _mappings[first:last] = [(start, weakref.ref(mapping))]
    return mapping


def mapping_at(address: int) -> Mapping | None:
    with forks.native_state:
        after = bisect.bisect_right(_mappings, address, key=_start)
        mapping = _mappings[after - 1][1]() if after else None
    return mapping if mapping and address < mapping.end else None


def release(memory: np.ndarray) -> None:
    """If this vector is part of a `releasable` mapping, and the process has not written there."""
    if (mapping := mapping_at(address := memory.ctypes.data)) is None:
        return
    # A read maps the pages around it too.
    start = max(mapping.start, address // HUGE_PAGE * HUGE_PAGE)
    end = min(mapping.end, round_up(address + memory.nbytes, HUGE_PAGE))
    with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as table:
        first, count = start // mmap.PAGESIZE, (end - start) // mmap.PAGESIZE
        words = np.frombuffer(os.pread(table.fileno(), 8 * count, 8 * first), np.uint64)
        is_private = (words & (_PRESENT | _SWAPPED) != 0) & (words & _OF_A_FILE == 0)
        if len(words) == count and not is_private.any():
            _madvise(start, end - start, mmap.MADV_DONTNEED)
