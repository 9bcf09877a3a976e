"""The range of sizes for which a schedule is used. A record's is spelled in its key."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlirpipe.sizes import Size


class Range(NamedTuple):
    """In a key, it is of a kernel's flops if they depend on the sizes, or else of its bytes."""

    least: int = 0
    below: int | None = None

    @classmethod
    def around(cls, work: int, all_work: Sequence[int]) -> "Range":
        """The range of `work`, up to its geometric mean with each neighbour in `all_work`."""
        less = max((each for each in all_work if each < work), default=None)
        more = min((each for each in all_work if each > work), default=None)
        return cls(
            0 if less is None else math.isqrt(less * work) + 1,
            None if more is None else math.isqrt(work * more) + 1,
        )


Bounds = Mapping[Size, Range]
"""The values of a kernel's symbols at which each of some sizes lies in its range."""


def margins_of(bounds: Bounds) -> list[Size]:
    """Sizes of which none is negative exactly where `bounds` hold."""
    lower = [size - least for size, (least, _) in bounds.items() if least]
    return lower + [below - 1 - size for size, (_, below) in bounds.items() if below]


def ranged_key(key: str, sizes: Range) -> str:
    return key if sizes == Range() else f"{key} {sizes.least}..{sizes.below or ''}"


def split_key(key: str) -> tuple[str, Range]:
    """The inverse of `ranged_key`."""
    plain, _, sizes = key.partition(" ")
    least, _, below = sizes.partition("..")
    return plain, Range(int(least or 0), int(below) if below else None)
