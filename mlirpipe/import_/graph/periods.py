"""Finds the stretches of a sequence that repeat, as a model's layers and an unrolled loop do."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

_PERIODS_TRIED = 16
"""Of the commonest distances between equal items. A layer's own is nearly always the first."""


class Run(NamedTuple):
    """From `start` up to `stop`, each item equals the one `period` before it, if that is inside."""

    start: int
    stop: int
    period: int

    @property
    def repeated(self) -> int:
        """How many items are in whole periods after the first."""
        return ((self.stop - self.start) // self.period - 1) * self.period


def periodic_runs(items: Sequence[Hashable], fewest_periods: int) -> list[Run]:
    """Runs that do not overlap, in order. Where two would, the one that repeats more wins."""
    numbers: dict[Hashable, int] = {}
    tokens = np.array([numbers.setdefault(item, len(numbers)) for item in items])
    found, gaps = [], [(0, len(items))]
    while gaps:
        start, stop = gaps.pop()
        if run := _best_run(tokens[start:stop], fewest_periods):
            found.append(Run(start + run.start, start + run.stop, run.period))
            gaps += [(start, found[-1].start), (found[-1].stop, stop)]
    return sorted(found)


def _best_run(tokens: np.ndarray, fewest_periods: int) -> Run | None:
    order = np.argsort(tokens, kind="stable")
    distances = Counter(np.diff(order)[np.diff(tokens[order]) == 0].tolist())
    runs = []
    for period, _ in distances.most_common(_PERIODS_TRIED):
        breaks = np.flatnonzero(np.r_[True, tokens[period:] != tokens[:-period], True])
        longest = np.diff(breaks).argmax()
        runs.append(Run(int(breaks[longest]), int(breaks[longest + 1]) - 1 + period, period))
    long_enough = (run for run in runs if run.stop - run.start >= fewest_periods * run.period)
    return max(long_enough, key=lambda run: run.repeated, default=None)
