"""One search of precisions. A trial is a compile, so predictions choose the few that are made."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from mlirpipe.precisions import (
    BF16,
    INT4,
    INT8,
    INT8_CHANNELS,
    INT8_COARSE,
    KINDS,
    NONE,
    Precisions,
)
from mlirpipe.schedule.target import Peaks
from mlirpipe.scopes import matches, module_of
from mlirpipe.tuning.precision import assignment, savings
from mlirpipe.tuning.precision.assignment import Assignment, Cost, Costs
from mlirpipe.tuning.precision.findings import Findings, Layer, Point
from mlirpipe.tuning.precision.savings import Work
from mlirpipe.tuning.precision.sensitivity import Noise
from mlirpipe.tuning.session import Settings

_AIM = 0.96
"""The share of the tolerance that a mixture aims at, since a near miss costs another trial."""
_WORTH_A_TRIAL = 0.015
"""The share of the best time so far that a mixture must be predicted to save."""
_SAME_SPEED = 0.05
"""Predicted times that are closer than this do not tell which kind is faster."""
_MOST_MIXTURES, _MOST_RANDOM_MIXTURES = 8, 64
_CLEAR_WIN = 0.99
"""A mixture must beat the best uniform precision by this ratio, or the simpler one is chosen."""
_FEWEST_ROUNDS, _MOST_ROUNDS, _TIMING_SECONDS = 3, 31, 3.0
_FORM_NOISE = {
    None: 0.0,
    BF16: 1e-6,
    INT8: 5e-6,
    INT8_CHANNELS: 1e-5,
    INT8_COARSE: 1e-4,
    INT4: 1e-3,
}
"""Roughly what rounding one operand adds, for where gradients cannot be had."""

T = TypeVar("T")


class Errors(NamedTuple):
    searched: float
    """By the user's measure, the worst on the calls that the search learns from."""
    held_back: float | None
    l2: float
    """The root mean square of those calls' relative L2 errors, which is what noise predicts."""

    @property
    def worst(self) -> float:
        return self.searched if self.held_back is None else max(self.searched, self.held_back)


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

    def point(self) -> Point:
        return Point(self.name, self.precisions.to_dict(), self.seconds, self.built.errors.worst)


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
        self._subject, self._tolerance, self._pins, self._peaks = subject, tolerance, pins, peaks
        self._settings, self._on_trial = settings, on_trial
        self._deadline = started + (math.inf if settings.budget is None else settings.budget)
        self._trials: list[_Trial] = []
        self._trial_seconds = 0.0
        self.is_cut_short = False
        self._base = self._try(NONE, Precisions(), {})
        self._works = savings.steadied(_in_turns([self._base.built.works])[0])
        self._noise = self._noise_of_layers()
        self._base.kinds = dict.fromkeys(self._noise, NONE)

    def run(self) -> Findings:
        is_guided = self._settings.search == "guided"
        kinds = self._promising_kinds() if is_guided else [kind for kind in KINDS if kind != NONE]
        for kind in [NONE] * bool(self._pins) + kinds if self._noise else ():
            if self._may_try():
                name = f"{kind}, as pinned" if self._pins else kind
                self._try(name, Precisions.of(kind) + self._pins, dict.fromkeys(self._noise, kind))
        costs = self._costs()
        mixtures = self._guided(costs) if is_guided else self._at_random(costs)
        for number, mixture in enumerate(mixtures, 1):
            if not self._may_try():
                break
            self._try(f"mixed {number}", assignment.as_precisions(mixture) + self._pins, mixture)
        return self._findings(self._race(), costs)

    def _noise_of_layers(self) -> Noise:
        """For each layer that the search may change. One with no measure is taken as typical."""
        measured = self._subject.noise()
        typical = {
            kind: statistics.median(each[kind] for each in measured.values())
            if measured
            else sum(_FORM_NOISE[form] for form in KINDS[kind])
            for kind in KINDS
        }
        products = (module_of(next(iter(w.scopes), "")) for w in self._works if w.is_product)
        patterns = [pattern for pattern, _ in self._pins.rules]
        return {
            layer: measured.get(layer, typical)
            for layer in dict.fromkeys([*products, *measured])
            if not any(matches(pattern, layer) for pattern in patterns)
        }

    def _predicted(self, kind: str) -> list[Work]:
        nbytes = sum(work.weight_bytes for work in self._works)
        return [
            work._replace(seconds=savings.predicted_seconds(work, kind, self._peaks, nbytes))
            for work in self._works
        ]

    def _promising_kinds(self) -> list[str]:
        """Those that no more accurate kind is as fast as, the likeliest to win first."""
        seconds = {kind: sum(work.seconds for work in self._predicted(kind)) for kind in KINDS}
        noise = {kind: sum(each[kind] for each in self._noise.values()) for kind in KINDS}
        found = [NONE]
        for kind in sorted(KINDS, key=noise.__getitem__):
            if seconds[kind] < (1 - _SAME_SPEED) * seconds[found[-1]]:
                found.append(kind)
        return sorted(found[1:], key=lambda k: (noise[k] > self._tolerance**2, seconds[k]))

    def _costs(self) -> Costs:
        """Each layer's time and noise, corrected by what each uniform trial measured."""
        uniform = {next(iter(t.kinds.values()), NONE): t for t in self._trials}
        runs = _in_turns([trial.built.works for trial in uniform.values()])
        costs: dict[str, dict[str, Cost]] = {layer: {} for layer in self._noise}
        for (kind, trial), timed in zip(uniform.items(), runs, strict=True):
            seconds = savings.by_layer(savings.steadied(timed), self._noise)
            predicted = sum(each[kind] for each in self._noise.values())
            measured = trial.built.errors.l2**2 - uniform[NONE].built.errors.l2 ** 2
            factor = measured / predicted if predicted and 0 < measured < math.inf else 1
            for layer, noise in self._noise.items():
                costs[layer][kind] = Cost(seconds[layer], factor * noise[kind])
        # A kind that does to a layer what an earlier one does has that one's cost, and so loses.
        return {
            layer: {k: own.get(self._in_effect(layer, k), own[k]) for k in KINDS if k in own}
            for layer, own in costs.items()
        }

    def _in_effect(self, layer: str, kind: str) -> str:
        """The kind that a layer really gets, as attention gets bf16 for int8."""
        noise = self._noise[layer]
        return next(k for k in KINDS if noise[k] == noise[kind]) if any(noise.values()) else kind

    def _guided(self, costs: Costs) -> Iterator[Assignment]:
        """The fastest mixture for the noise that the trials so far say is allowed."""
        for _ in range(_MOST_MIXTURES):
            mixture = assignment.fastest_within(costs, self._allowed_noise(costs))
            best = min(assignment.total(costs, t.kinds).seconds for t in self._passing())
            is_new = all(trial.kinds != mixture for trial in self._trials)
            if not is_new or assignment.total(costs, mixture).seconds >= best * (
                1 - _WORTH_A_TRIAL
            ):
                return
            yield mixture

    def _at_random(self, costs: Costs) -> Iterator[Assignment]:
        """The baseline knows no layer's flops or time. It varies guesses at them, from equal."""
        rng, weights = random.Random(self._settings.seed), dict.fromkeys(costs, 1.0)
        whole = {next(iter(t.kinds.values()), NONE): t.seconds for t in self._timed(self._trials)}
        guesses, best = weights, min(self._passing(), key=lambda trial: trial.seconds)
        for _ in range(_MOST_RANDOM_MIXTURES):
            guessed = {
                layer: {k: Cost(guesses[layer] * whole[k], c.noise) for k, c in kinds.items()}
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
        """Interpolates between the trials on either side of the aim, mixtures before the others."""
        aim = _AIM * self._tolerance
        mixed = [trial for trial in self._trials if trial.name.startswith("mixed")]
        points = [
            (assignment.total(costs, trial.kinds).noise ** 0.5, trial.built.errors.worst)
            for trial in mixed or self._trials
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
        return [
            t for t in self._trials if t is self._base or t.built.errors.worst <= self._tolerance
        ]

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
        self._on_trial(trial.point())
        return trial

    def _timed(self, trials: Sequence[_Trial]) -> Sequence[_Trial]:
        for trial, seconds in zip(
            trials, _in_turns([t.built.seconds for t in trials]), strict=True
        ):
            trial.seconds = statistics.median(seconds)
        return trials

    def _race(self) -> _Trial:
        """All trials are timed for the curve, and then the fastest mixture must win once more."""
        self._timed(self._trials)
        ranked = sorted(self._passing(), key=lambda trial: trial.seconds)
        fastest, uniform = ranked[0], next(t for t in ranked if not t.name.startswith("mixed"))
        if fastest is uniform:
            return uniform
        rounds = zip(*_in_turns([fastest.built.seconds, uniform.built.seconds]), strict=True)
        ratio = statistics.median(mixed / plain for mixed, plain in rounds)
        return fastest if ratio < _CLEAR_WIN else uniform

    def _findings(self, winner: _Trial, costs: Costs) -> Findings:
        layers = []
        for layer, kind in winner.kinds.items():
            cost, whole = costs[layer][kind], costs[layer][NONE].seconds
            real = self._in_effect(layer, kind)
            layers.append(Layer(layer, real, math.sqrt(cost.noise), whole - cost.seconds))
        curve, held_back = tuple(t.point() for t in self._trials), winner.built.errors.held_back
        return Findings(self._tolerance, curve, winner.point(), tuple(layers), held_back)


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
