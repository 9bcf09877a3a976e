"""Sorts the calls of a workload into a few ranges of size, each tuned at one of its calls."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

_MOST_RANGES = 4
_ALIKE = 1.5
"""Calls whose flops differ by less than this factor do best with the same schedules."""


class Representative(NamedTuple):
    call: int
    """Its position in the workload."""
    frequency: float
    """Its weight: so many such calls have the flops that its range adds to the mean call."""


def representatives(flops: Sequence[int]) -> list[Representative]:
    """One call for each range of `flops`, which has a positive count for each call."""
    ranges = [(each, each) for each in sorted(set(flops))]
    while len(ranges) > 1:
        spreads = [high / low for (low, _), (_, high) in itertools.pairwise(ranges)]
        if len(ranges) <= _MOST_RANGES and min(spreads) >= _ALIKE:
            break
        at = spreads.index(min(spreads))
        ranges[at : at + 2] = [(ranges[at][0], ranges[at + 1][1])]
    found = []
    for low, high in ranges:
        members = sorted(each for each in flops if low <= each <= high)
        totals = list(itertools.accumulate(members))
        middle = members[bisect.bisect_left(totals, totals[-1] / 2)]
        found.append(Representative(flops.index(middle), totals[-1] / middle / len(flops)))
    return found
