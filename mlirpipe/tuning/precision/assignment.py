"""Chooses a kind for each layer: the least time for a given sum of noise."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mlirpipe.precisions import NONE, Precisions
from mlirpipe.scopes import pattern_for

_LEAST_GAIN = 0.03
"""The share of a layer's time that a noisier kind must save. Less may be the clock's noise."""


class Cost(NamedTuple):
    seconds: float
    noise: float
    """The square of the error that it adds."""


Costs = Mapping[str, Mapping[str, Cost]]
"""By layer and by kind."""
Assignment = dict[str, str]


def fastest_within(costs: Costs, noise: float) -> Assignment:
    """Takes the steps that save the most time for their noise first, while they fit."""
    chosen = dict.fromkeys(costs, NONE)
    steps = [(*step, layer) for layer in costs for step in _steps(costs[layer])]
    for _, before, after, layer in sorted(steps, key=lambda step: step[0]):
        added = costs[layer][after].noise - costs[layer][before].noise
        if chosen[layer] == before and added <= noise:
            chosen[layer], noise = after, noise - added
    return chosen


def _steps(costs: Mapping[str, Cost]) -> Iterator[tuple[float, str, str]]:
    """Along the convex hull of a layer's kinds: the noise for each second saved, from and to."""
    kind, price = NONE, 0.0
    while True:
        here = costs[kind]
        prices = {
            other: (cost.noise - here.noise) / (here.seconds - cost.seconds)
            for other, cost in costs.items()
            if cost.seconds < (1 - _LEAST_GAIN) * here.seconds
        }
        if not prices:
            return
        best = min(prices, key=prices.__getitem__)
        price = max(price, prices[best])
        yield price, kind, best
        kind = best


def total(costs: Costs, assignment: Assignment) -> Cost:
    chosen = [costs[layer][kind] for layer, kind in assignment.items()]
    return Cost(sum(cost.seconds for cost in chosen), sum(cost.noise for cost in chosen))


def as_precisions(assignment: Assignment, patterns: Sequence[str] = ("",)) -> Precisions:
    """The commonest kind for all that `patterns` select, then the exceptions, outermost first."""
    commonest = Counter(assignment.values()).most_common(1)
    usual = assignment.get("", commonest[0][0] if commonest else NONE)
    precisions = Precisions.of(dict.fromkeys(patterns, usual))
    for layer in sorted(assignment):
        if precisions.kind_of(layer) != assignment[layer]:
            precisions += Precisions.of({pattern_for(layer): assignment[layer]})
    return precisions
