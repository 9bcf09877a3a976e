"""The candidates of one kernel: a tree, since a knob's options may depend on earlier knobs."""

import random
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from mlirpipe.records.decisions import Choice, Choices, Decision

Trace = tuple[Decision, ...]
"""The knobs that a schedule met, in order: a path from the root of the tree."""
Suggestion = Choices | None
"""Knob values to aim for, of which the nearest untried ones are taken. None means any."""
_SAMPLES_PER_SUGGESTION = 8


class Proposals(NamedTuple):
    feasible: list[Trace]
    pruned: list[Trace]
    """Prefixes that the schedule's constraints rule out, with all that extend them."""


def choices_of(trace: Trace) -> dict[str, Choice]:
    return {decision.name: decision.selected for decision in trace}


class Space:
    """The exhausted branches of the search tree. Running the schedule discovers the tree itself."""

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
        self,
        suggestions: Sequence[Suggestion],
        rng: random.Random,
        is_feasible: Callable[["Sampler"], bool],
    ) -> Proposals:
        """An untried candidate near each suggestion. `is_feasible` runs the schedule once."""
        found = Proposals([], [])
        for suggestion in suggestions:
            for _ in range(_SAMPLES_PER_SUGGESTION):
                if self.is_spent:
                    return found
                sampler = Sampler(self, suggestion, rng)
                succeeded = is_feasible(sampler)
                self.close(sampler.trace)
                (found.feasible if succeeded else found.pruned).append(sampler.trace)
                if succeeded:
                    break
        return found

    def open_options(self, trace: Trace, name: str, options: Sequence[Choice]) -> list[Choice]:
        path = tuple(choices_of(trace).items())
        return [option for option in options if (*path, (name, option)) not in self._closed]


class Sampler:
    """Sets the knobs in one run of a schedule: to an untried trace, the nearest to a suggestion."""

    def __init__(self, space: Space, suggestion: Suggestion, rng: random.Random) -> None:
        self._space, self._suggestion, self._rng = space, suggestion, rng
        self.trace: Trace = ()

    def choose(self, name: str, options: Sequence[Choice], default: Choice) -> Choice:
        if name in (earlier := choices_of(self.trace)):
            return earlier[name]
        untried = self._space.open_options(self.trace, name, options) or list(options)
        self._rng.shuffle(untried)
        if self._suggestion is not None:
            wanted = self._suggestion.get(name, default)
            untried.sort(key=lambda option: distance(option, wanted))
        self.trace += (Decision(name, tuple(options), untried[0]),)
        return untried[0]


class KnobPredictor:
    """Predicts which knob and options follow a choice, without running the schedule."""

    def __init__(self) -> None:
        self._following: dict[Hashable, Decision | None] = {}

    def learn(self, trace: Trace) -> None:
        """`trace` must be whole: a pruned one would seem to end early."""
        for depth, decision in enumerate([*trace, None]):
            for context in _contexts(tuple(choices_of(trace[:depth]).items())):
                self._following[context] = decision

    def nearest(self, suggestion: Choices, rng: random.Random) -> dict[str, Choice]:
        """The candidate that a sampler would probably pick. Unnamed knobs are set at random."""
        choices: dict[str, Choice] = {}
        while True:
            known = (c for c in _contexts(tuple(choices.items())) if c in self._following)
            knob = self._following.get(next(known, None))
            if knob is None or knob.name in choices:
                return choices
            wanted = suggestion[knob.name] if knob.name in suggestion else rng.choice(knob.options)
            choices[knob.name] = min(knob.options, key=lambda option: distance(option, wanted))


def _contexts(path: tuple[tuple[str, Choice], ...]) -> list[Hashable]:
    """Keys for what follows `path`, most specific first: all of it, its last choice, that knob."""
    return [path, path[-1], path[-1][0]] if path else [path]


def distance(first: Choice, second: Choice) -> float:
    if isinstance(first, str) or isinstance(second, str):
        return first != second
    return abs(first - second)
