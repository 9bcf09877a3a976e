"""The range of sizes for which a record holds, which is spelled in its key."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Range(NamedTuple):
    """A range of a kernel's work: of its flops if they depend on the sizes, or else its bytes."""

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


def ranged_key(key: str, sizes: Range) -> str:
    return key if sizes == Range() else f"{key} {sizes.least}..{sizes.below or ''}"


def split_key(key: str) -> tuple[str, Range]:
    """The inverse of `ranged_key`."""
    plain, _, sizes = key.partition(" ")
    least, _, below = sizes.partition("..")
    return plain, Range(int(least or 0), int(below) if below else None)
