"""One search of precisions. A trial is a compile, so predictions choose the few that are made.

The uniform kinds on either side of the tolerance are tried first, and correct the predictions.
Layers are then lowered in the order of time saved for error added. Every third call is held back
from the sensitivities and the corrections, and a result must meet the tolerance on those too.
"""

import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from mlirpipe.precisions import (
    KINDS,
    NONE,
    Precisions,
)
from mlirpipe.schedule.target import Peaks
from mlirpipe.scopes import check_patterns
from mlirpipe.tuning.precision import assignment, savings
from mlirpipe.tuning.precision.assignment import Assignment, Cost, Costs
from mlirpipe.tuning.precision.findings import Findings, Layer, Point
from mlirpipe.tuning.precision.forecast import Forecast
from mlirpipe.tuning.precision.savings import Work
from mlirpipe.tuning.precision.sensitivity import Noise
from mlirpipe.tuning.session import Settings

_AIM = 0.96
"""The share of the tolerance that a mixture aims at, since a near miss costs another trial."""
_WORTH_A_TRIAL = 0.015
"""The share of the best time so far that a mixture must be predicted to save."""
_MOST_MIXTURES, _MOST_RANDOM_MIXTURES = 8, 64
_CLEAR_WIN = 0.99
"""A trial must beat one with less error by this ratio, and a mixture the best uniform one."""
_DEVIATIONS, _SLACK_ON_UNSEEN = 3, 1.25
"""A call that is so many deviations worse than the mean may exceed the tolerance by this factor."""
_DEVIATIONS_OF_UNIFORM = 2
"""Fewer, since a uniform kind is not fitted to these calls, and seldom lies at the very limit."""
_WIDEST_MARGIN = 4
"""Over the worst call. A few calls with almost no error would otherwise forbid all rounding."""
_FEWEST_ROUNDS, _MOST_ROUNDS, _TIMING_SECONDS = 3, 31, 2.0
T = TypeVar("T")


class Errors(NamedTuple):
    searched: float
    """By the user's measure, the worst on the calls that the search learns from."""
    held_back: float | None
    l2: float
    """The root mean square of those calls' relative L2 errors, which is what noise predicts."""
    of_calls: Sequence[float] = (0,)
    """By the user's measure, of every call."""

    @property
    def worst(self) -> float:
        return self.searched if self.held_back is None else max(self.searched, self.held_back)

    def binding(self, deviations: float = _DEVIATIONS) -> float:
        """What must be within the tolerance. Where calls differ widely, it keeps a margin."""
        return max(self.worst, error_on_unseen(self.of_calls, deviations) / _SLACK_ON_UNSEEN)


def error_on_unseen(errors: Sequence[float], deviations: float) -> float:
    """An upper bound for one more call. Errors have a long tail, so their logarithms are fitted."""
    logs = [math.log(error) for error in errors if error > 0]
    if len(logs) < 2 or math.inf in logs:
        return max(errors)
    spread = statistics.stdev(logs) * math.sqrt(1 + 1 / len(logs))
    bound = min(statistics.fmean(logs) + deviations * spread, max(logs) + math.log(_WIDEST_MARGIN))
    return math.exp(bound)


class Built(Protocol):
    """The model, compiled with some precisions."""

    @property
    def errors(self) -> Errors: ...

    def seconds(self) -> float:
        """Time the workload's mean call once."""

    def works(self) -> list[Work]:
        """Time each kernel once, in the workload's mean call."""


class Subject(Protocol):
    def build(self, precisions: Precisions) -> Built:
        """The first, which has no precisions, is what the others are compared with."""

    def noise(self) -> Noise: ...


@dataclass(eq=False)
class _Trial:
    name: str
    precisions: Precisions
    kinds: Assignment
    built: Built
    seconds: float = math.nan

    @property
    def is_mixed(self) -> bool:
        return self.name.startswith("mixed")

    def meets(self, tolerance: float) -> bool:
        deviations = _DEVIATIONS if self.is_mixed else _DEVIATIONS_OF_UNIFORM
        return self.built.errors.binding(deviations) <= tolerance

    def point(self, tolerance: float) -> Point:
        error = self.built.errors.worst
        is_too_close = error <= tolerance and not self.meets(tolerance)
        return Point(self.name, self.precisions.to_dict(), self.seconds, error, is_too_close)


class PrecisionSearch:
    def __init__(
        self,
        subject: Subject,
        tolerance: float,
        pins: Precisions,
        peaks: Peaks,
        settings: Settings,
        started: float,
        on_trial: Callable[[Point], None],
    ) -> None:
        """`pins` are the user's own choices, which the search leaves as they are."""
        self._subject, self._tolerance, self._pins = subject, tolerance, pins
        self._settings, self._on_trial = settings, on_trial
        self._deadline = started + (math.inf if settings.budget is None else settings.budget)
        self._trials: list[_Trial] = []
        self._trial_seconds = 0.0
        self.is_cut_short = False
        self._base = self._try(NONE, Precisions(), {})
        works = savings.steadied(_in_turns([self._base.built.works])[0])
        pinned = [pattern for pattern, _ in pins.rules]
        check_patterns(settings.scopes, {scope for work in works for scope in work.scopes})
        self._open = settings.scopes or ("",)
        self._forecast = forecast = Forecast(works, subject.noise(), self._open, pinned, peaks)
        self._base.kinds = dict.fromkeys(forecast.layers, NONE)
        self._uniform = {NONE: self._base}
        self._is_guided = settings.search == "guided"
        self._ladder = forecast.promising_kinds() if self._is_guided else list(KINDS)
        self._costs: Costs = {}

    def run(self) -> Findings:
        is_guided, layers = self._is_guided, self._forecast.layers
        kinds = self._around_the_tolerance() if is_guided else self._ladder[1:]
        for kind in itertools.chain([NONE] * bool(self._pins), kinds) if layers else ():
            if not self._may_try():
                break
            name = kind + ", as pinned" * bool(self._pins)
            everywhere = Precisions.of(dict.fromkeys(self._open, kind))
            chosen = dict.fromkeys(layers, kind)
            self._uniform[kind] = self._try(name, everywhere + self._pins, chosen)
        self._costs = self._measured_costs()
        for number, mixture in enumerate(self._guided() if is_guided else self._at_random(), 1):
            if not self._may_try():
                break
            precisions = assignment.as_precisions(mixture, self._open)
            self._try(f"mixed {number}", precisions + self._pins, mixture)
        return self._findings(self._race())

    def _around_the_tolerance(self) -> Iterator[str]:
        """The uniform trials that find the last kind to meet the tolerance, and the next."""
        ladder, whole = self._ladder[1:], self._forecast.whole
        fitting = sum(whole[kind].noise <= self._tolerance**2 for kind in ladder)
        start = max(0, fitting - 1)
        for kind in ladder[start:]:
            yield kind
            if self._uniform[kind] not in self._passing():
                break
        for kind in reversed(ladder[:start]):
            # A more accurate kind matters if none has passed, or they are slower than predicted.
            passing = self._timed(self._passing())
            speedup = self._base.seconds / min(trial.seconds for trial in passing)
            if speedup < whole[NONE].seconds / whole[kind].seconds:
                yield kind

    def _measured_costs(self) -> Costs:
        runs = map(savings.steadied, _in_turns([trial.built.works for trial in self._trials]))
        timed = zip((trial.kinds for trial in self._trials), runs, strict=True)
        errors = {kind: trial.built.errors.l2 for kind, trial in self._uniform.items()}
        return self._forecast.costs(self._ladder, timed, errors)

    def _guided(self) -> Iterator[Assignment]:
        """The fastest mixture for the noise that the trials so far say is allowed."""
        for _ in range(_MOST_MIXTURES):
            costs = self._costs
            mixture = assignment.fastest_within(costs, self._allowed_noise(costs))
            best = min(assignment.total(costs, t.kinds).seconds for t in self._passing())
            gain = 1 - assignment.total(costs, mixture).seconds / best if best else 0
            if gain < _WORTH_A_TRIAL or any(trial.kinds == mixture for trial in self._trials):
                return
            yield mixture
            self._costs = self._measured_costs()

    def _at_random(self) -> Iterator[Assignment]:
        """The baseline knows no layer's flops or time. It varies guesses at them, from equal."""
        costs = self._costs
        rng, weights = random.Random(self._settings.seed), dict.fromkeys(costs, 1.0)
        self._timed(self._trials)
        whole = {kind: trial.seconds for kind, trial in self._uniform.items()}
        guesses, best = weights, min(self._passing(), key=lambda trial: trial.seconds)
        for _ in range(_MOST_RANDOM_MIXTURES):
            guessed = {
                layer: {k: Cost(guesses[layer] * whole[k], kinds[k].noise) for k in whole}
                for layer, kinds in costs.items()
            }
            mixture = assignment.fastest_within(guessed, self._allowed_noise(costs))
            if all(trial.kinds != mixture for trial in self._trials):
                yield mixture
                if (last := self._trials[-1]) in self._passing():
                    best = min(self._timed([best, last]), key=lambda trial: trial.seconds)
                    weights = guesses if best is last else weights
            guesses = {layer: each * rng.lognormvariate(0, 0.5) for layer, each in weights.items()}

    def _allowed_noise(self, costs: Costs) -> float:
        """Interpolates between the trials on either side of the aim."""
        aim = _AIM * self._tolerance
        noises = {t: assignment.total(costs, t.kinds).noise ** 0.5 for t in self._trials}
        # Mixtures spare the layers whose noise is least predictable, so they outrank the others.
        reached = max((noises[trial] for trial in self._trials if trial.is_mixed), default=-1)
        points = [
            (n, t.built.errors.binding()) for t, n in noises.items() if t.is_mixed or n > reached
        ]
        high, too_much = min(((n, e) for n, e in points if e > self._tolerance), default=(0, 0))
        fitting = ((n, e) for n, e in points if e <= self._tolerance and (n < high or not high))
        low, little = max(fitting, default=(0, 0))
        if not high:
            return (low * aim / little) ** 2 if little > 0 else math.inf
        # A measure that jumps, as a count of wrong classes does, can only be halved in on.
        share = (aim - little) / (too_much - little) if math.isfinite(too_much) else 0.5
        return (low + share * (high - low)) ** 2

    def _passing(self) -> list[_Trial]:
        return [t for t in self._trials if t is self._base or t.meets(self._tolerance)]

    def _may_try(self) -> bool:
        most = math.inf if self._settings.trials is None else self._settings.trials
        has_time = time.monotonic() + self._trial_seconds + _TIMING_SECONDS < self._deadline
        self.is_cut_short = not has_time or len(self._trials) > most
        return not self.is_cut_short

    def _try(self, name: str, precisions: Precisions, kinds: Assignment) -> _Trial:
        started = time.monotonic()
        trial = _Trial(name, precisions, kinds, self._subject.build(precisions))
        trial.seconds, self._trial_seconds = trial.built.seconds(), time.monotonic() - started
        self._trials.append(trial)
        self._on_trial(trial.point(self._tolerance))
        return trial

    def _timed(self, trials: Sequence[_Trial]) -> Sequence[_Trial]:
        runs = _in_turns([trial.built.seconds for trial in trials])
        for trial, seconds in zip(trials, runs, strict=True):
            trial.seconds = statistics.median(seconds)
        return trials

    def _race(self) -> _Trial:
        """All trials are timed for the curve, and then the fastest mixture must win once more."""
        self._timed(self._trials)
        ranked = sorted(self._passing(), key=lambda trial: trial.seconds)
        as_fast = (t for t in ranked if _CLEAR_WIN * t.seconds <= ranked[0].seconds)
        fastest = min(as_fast, key=lambda trial: trial.built.errors.worst)
        if not fastest.is_mixed:
            return fastest
        uniform = next(t for t in ranked if not t.is_mixed)
        rounds = zip(*_in_turns([fastest.built.seconds, uniform.built.seconds]), strict=True)
        ratio = statistics.median(mixed / plain for mixed, plain in rounds)
        return fastest if ratio < _CLEAR_WIN else uniform

    def _findings(self, winner: _Trial) -> Findings:
        layers, costs = [], self._costs
        for layer, kind in winner.kinds.items():
            cost, whole = costs[layer][kind], costs[layer][NONE].seconds
            real = self._forecast.in_effect(layer, kind)
            layers.append(Layer(layer, real, math.sqrt(cost.noise), whole - cost.seconds))
        chosen, *curve = (trial.point(self._tolerance) for trial in (winner, *self._trials))
        held_back = winner.built.errors.held_back
        return Findings(self._tolerance, tuple(curve), chosen, tuple(layers), held_back)


def _in_turns(timers: Sequence[Callable[[], T]]) -> list[list[T]]:
    """Each timer's results. They take turns, so that the machine's drift falls on all alike."""
    results: list[list[T]] = [[] for _ in timers]
    enough = time.monotonic() + _TIMING_SECONDS
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.monotonic() > enough:
            break
        for timer, own in zip(timers, results, strict=True):
            timer()  # The timer before has filled the caches with its own weights.
            own.append(timer())
    return results
