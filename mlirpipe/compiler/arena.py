"""Places the tensors that pass between kernels in one block of memory."""

import itertools
from dataclasses import dataclass
from typing import Any

from mlirpipe.rounding import round_up
from mlirpipe.runtime.program.plan import ALIGNMENT, Slot
from mlirpipe.sizes import Size, is_static, largest, typical


@dataclass(eq=False)
class _Bin:
    nbytes: Size
    offset: Size = 0


@dataclass(eq=False)
class Place:
    """Memory in the arena. Its `Slot` is known only once all have been taken."""

    start: Any
    """An offset or a `_Bin`."""
    nbytes: Size

    def meets(self, other: object) -> bool:
        if not isinstance(other, Place):
            return False
        if not is_static(self.nbytes, other.nbytes):
            return self.start is other.start
        return self.start < other.start + other.nbytes and other.start < self.start + self.nbytes

    @property
    def slot(self) -> Slot:
        return Slot("arena", getattr(self.start, "offset", self.start), self.nbytes)


class Arena:
    """A static size gets the lowest offset that fits, which is often memory that is still in cache.

    Run-time sizes cannot be compared in general, so each gets a bin to itself while it lives. The
    bins follow the static part.
    """

    def __init__(self) -> None:
        self._live: list[Place] = []
        self._static_bytes = 0
        self._bins: list[_Bin] = []

    def take(self, nbytes: Size) -> Place:
        start = self._lowest_gap(nbytes) if is_static(nbytes) else self._free_bin(nbytes)
        self._live.append(Place(start, nbytes))
        return self._live[-1]

    def release(self, place: object) -> None:
        if isinstance(place, Place) and place in self._live:
            self._live.remove(place)

    def finish(self) -> Size:
        """Lay out the bins. Returns the bytes of the whole arena."""
        sizes = [self._static_bytes, *(each.nbytes for each in self._bins)]
        ends = list(itertools.accumulate(round_up(size, ALIGNMENT) for size in sizes))
        for each, offset in zip(self._bins, ends, strict=False):
            each.offset = offset
        return ends[-1] if self._bins else self._static_bytes

    def _lowest_gap(self, nbytes: int) -> int:
        offset = 0
        for start, size in sorted((p.start, p.nbytes) for p in self._live if is_static(p.nbytes)):
            if offset + nbytes <= start:
                break
            offset = round_up(start + size, ALIGNMENT)
        self._static_bytes = max(self._static_bytes, offset + nbytes)
        return offset

    def _free_bin(self, nbytes: Size) -> _Bin:
        """The smallest that is sure to fit, or else the largest that can grow to this size."""
        taken = {place.start for place in self._live}
        free = sorted((b for b in self._bins if b not in taken), key=lambda b: typical(b.nbytes))
        fitting = [each for each in free if nbytes <= each.nbytes]
        smaller = [each for each in reversed(free) if each.nbytes <= nbytes]
        if not (fitting or smaller):
            self._bins.append(_Bin(nbytes))
        found = (fitting or smaller or self._bins[-1:])[0]
        found.nbytes = largest(found.nbytes, nbytes)
        return found
