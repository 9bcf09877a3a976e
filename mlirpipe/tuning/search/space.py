"""The candidates of one kernel: a tree, since a knob's options may depend on earlier knobs."""

import random
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from mlirpipe.records.decisions import Choice, Choices, Decision

Trace = tuple[Decision, ...]
"""The knobs that a schedule met, in order: a path from the root of the tree."""
Wish = Choices | None
"""A candidate to come as near to as is still untried. None asks for one at random."""
_WALKS_PER_WISH = 8


class Proposals(NamedTuple):
    feasible: list[Trace]
    pruned: list[Trace]
    """What the schedule's constraints rule out, with all that starts so."""


def choices_of(trace: Trace) -> dict[str, Choice]:
    return {decision.name: decision.selected for decision in trace}


class Space:
    """Knows only which branches are used up: the tree is found by running the schedule."""

    def __init__(self) -> None:
        self._closed: set[tuple[tuple[str, Choice], ...]] = set()

    @property
    def is_spent(self) -> bool:
        return () in self._closed

    def close(self, trace: Trace) -> None:
        """Nothing is left to try that starts with `trace`."""
        self._closed.add(tuple(choices_of(trace).items()))
        if trace and not self.open_options(trace[:-1], trace[-1].name, trace[-1].options):
            self.close(trace[:-1])

    def propose(
        self, wishes: Sequence[Wish], chance: random.Random, is_feasible: Callable[["Walk"], bool]
    ) -> Proposals:
        """An untried candidate near each wish. `is_feasible` runs the schedule along a walk."""
        found = Proposals([], [])
        for wish in wishes:
            for _ in range(_WALKS_PER_WISH):
                if self.is_spent:
                    return found
                walk = Walk(self, wish, chance)
                succeeded = is_feasible(walk)
                self.close(walk.trace)
                (found.feasible if succeeded else found.pruned).append(walk.trace)
                if succeeded:
                    break
        return found

    def open_options(self, trace: Trace, name: str, options: Sequence[Choice]) -> list[Choice]:
        path = tuple(choices_of(trace).items())
        return [option for option in options if (*path, (name, option)) not in self._closed]


class Walk:
    """Sets a schedule's knobs one by one, along a path that is new and as near a wish as can be."""

    def __init__(self, space: Space, wish: Wish, chance: random.Random) -> None:
        self._space, self._wish, self._chance = space, wish, chance
        self.trace: Trace = ()

    def choose(self, name: str, options: Sequence[Choice], default: Choice) -> Choice:
        if name in (earlier := choices_of(self.trace)):
            return earlier[name]
        untried = self._space.open_options(self.trace, name, options) or list(options)
        self._chance.shuffle(untried)
        if self._wish is not None:
            wanted = self._wish.get(name, default)
            untried.sort(key=lambda option: distance(option, wanted))
        self.trace += (Decision(name, tuple(options), untried[0]),)
        return untried[0]


class Outline:
    """Guesses, from the traces so far, which knobs and options follow a choice."""

    def __init__(self) -> None:
        self._following: dict[Hashable, Decision | None] = {}

    def learn(self, trace: Trace) -> None:
        """`trace` must be whole: a pruned one would seem to end early."""
        for depth, decision in enumerate([*trace, None]):
            for context in _contexts(tuple(choices_of(trace[:depth]).items())):
                self._following[context] = decision

    def nearest(self, wish: Choices, chance: random.Random) -> dict[str, Choice]:
        """What a walk would probably make of `wish`. Knobs that it lacks are set at random."""
        choices: dict[str, Choice] = {}
        while True:
            known = (c for c in _contexts(tuple(choices.items())) if c in self._following)
            knob = self._following.get(next(known, None))
            if knob is None or knob.name in choices:
                return choices
            wanted = wish[knob.name] if knob.name in wish else chance.choice(knob.options)
            choices[knob.name] = min(knob.options, key=lambda option: distance(option, wanted))


def _contexts(path: tuple[tuple[str, Choice], ...]) -> list[Hashable]:
    """The most telling first: all the choices so far, the last, and only which knob that was."""
    return [path, path[-1], path[-1][0]] if path else [path]


def distance(first: Choice, second: Choice) -> float:
    if isinstance(first, str) or isinstance(second, str):
        return first != second
    return abs(first - second)
