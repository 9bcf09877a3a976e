"""One distinct kernel, and all that is known of its candidates."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import mlirpipe
from mlirpipe.compiler.building import BuiltKernel
from mlirpipe.compiler.kernel import KernelUse
from mlirpipe.compiler.records import script_of
from mlirpipe.records.database import OK, Key, Trial
from mlirpipe.records.decisions import Choice, Choices
from mlirpipe.tuning.measuring.bench import Checked, Timing, Workload
from mlirpipe.tuning.measuring.roofline import Roofline
from mlirpipe.tuning.search.cost_model import candidate_features
from mlirpipe.tuning.search.space import KnobPredictor, Space, Trace, choices_of
from mlirpipe.tuning.workers import faults
from mlirpipe.tuning.workers.faults import Fault

WAITING, TUNING, OUT_OF_BUDGET = "waiting", "tuning", "out of budget"
NO_CHOICES, SPACE_SPENT, NEAR_ROOFLINE = "no choices", "space spent", "near roofline"
ALL_FAILED, TUNED_BEFORE, LITTLE_TO_GAIN = "all failed", "tuned before", "little to gain"

FINALISTS = 4
WORTHWHILE = 0.99
"""A candidate must take less than this share of its rival's time to count as better."""
_NEAR = 0.95
"""From this share of the roofline on, what a search could still gain is lost in the noise."""
_WELL_ABOVE = 1.2
_FAILURES_BEFORE_GIVING_UP = 12


@dataclass(frozen=True, eq=False)
class Candidate:
    """A build that may become the kernel's record."""

    built: BuiltKernel
    choices: Choices
    ratio: float
    """Its time as a multiple of the default's."""
    checked: Checked | None


class Task:
    def __init__(self, use: KernelUse, key: Key, workload: Workload, roofline: Roofline) -> None:
        self.use, self.key, self.workload, self.roofline = use, key, workload, roofline
        default = workload.default
        described = f"{mlirpipe.__version__} {script_of(default)}"
        self.revision = hashlib.sha256(described.encode()).hexdigest()[:16]
        self.default_seconds: float | None = None
        self.default = Candidate(default, {}, 1.0, Checked(is_less_accurate=False))
        self.incumbent = self.default
        """The candidate that `compile` uses now."""
        self.finalists: list[Candidate] = []
        self.trials: list[Trial] = []
        self.resumed = 0
        """How many of `trials` earlier runs made."""
        self.pruned = 0
        self.is_skipped = False
        self.space, self.knob_predictor = Space(), KnobPredictor()
        self.knobs: dict[str, list[Choice]] = {}
        """Every option that has been seen, by knob."""
        self.default_choices = choices_of(default.decisions)
        self.mark_tried(default.decisions)
        self.knob_predictor.learn(default.decisions)

    @property
    def best_ratio(self) -> float:
        return min(1.0, self.incumbent.ratio, *(trial.ratio for trial in self.trials))

    @property
    def _sure_ratio(self) -> float:
        """A ratio to rely on: the second best, also against the default's usual time."""
        usual = self.default_seconds or math.inf
        ratios = [max(trial.ratio, (trial.seconds or 0) / usual) for trial in self.trials]
        return min(sorted([1.0, 1.0, *ratios])[1], self.incumbent.ratio)

    @property
    def status(self) -> str:
        if self.is_skipped:
            return TUNED_BEFORE
        is_failing = bool(self.trials) and all(trial.outcome != OK for trial in self.trials)
        is_hopeless = len(self.trials) - self.resumed >= _FAILURES_BEFORE_GIVING_UP
        if is_failing and (is_hopeless or self.space.is_spent):
            return ALL_FAILED
        if self.space.is_spent:
            return SPACE_SPENT if self.trials else NO_CHOICES
        if (self.share_of_roofline(self._sure_ratio) or 0) >= _NEAR:
            return NEAR_ROOFLINE
        return TUNING if self.trials else WAITING

    @property
    def is_open(self) -> bool:
        return self.status in (WAITING, TUNING)

    @property
    def seconds(self) -> float:
        """The time of all its calls in one call of the model, with its best reliable schedule."""
        return self.use.calls * (self.default_seconds or self.workload.seconds) * self._sure_ratio

    def room(self, ratio: float) -> float:
        """The share of its time that the roofline does not explain; all, if that is unknown."""
        return max(0.0, 1 - (self.share_of_roofline(ratio) or 0))

    def share_of_roofline(self, ratio: float) -> float | None:
        if self.roofline.seconds is None or self.default_seconds is None:
            return None
        # A default that is well above the roof shows that the roof is wrong.
        if self.roofline.seconds > _WELL_ABOVE * self.default_seconds:
            return None
        return self.roofline.seconds / (self.default_seconds * ratio)

    def features(self, choices: Choices) -> dict[str, float]:
        kernel = self.roofline.features | {"threads": self.key.threads}
        return kernel | candidate_features(choices, self.default_choices)

    def mark_tried(self, trace: Trace) -> None:
        self.space.close(trace)
        for decision in trace:
            known = self.knobs.setdefault(decision.name, [])
            known += [option for option in decision.options if option not in known]

    def resume(self, trials: list[Trial]) -> None:
        self.trials, self.resumed = trials, len(trials)
        for trial in trials:
            self.mark_tried(trial.decisions)
            if trial.outcome == OK:
                self.knob_predictor.learn(trial.decisions)

    def tell(self, trace: Trace, result: Timing | Fault, built: BuiltKernel | None = None) -> Trial:
        """Record the outcome of a candidate, and return it as a trial."""
        self.mark_tried(trace)
        if isinstance(result, Timing):
            result = self._believed(result)
        facts = self.key, self.revision, trace, self.features(choices_of(trace))
        if isinstance(result, Fault):
            trial = Trial(*facts, result.kind, result.reason)
        else:
            trial = Trial(*facts, OK, "", result.seconds, result.default_seconds)
            self.knob_predictor.learn(trace)
            if built is not None:
                self.consider(Candidate(built, trial.choices, trial.ratio, result.checked))
        self.trials.append(trial)
        return trial

    def gain(self, ratio: float) -> float:
        """The seconds that the model saves if this kernel takes `ratio` of its default's time."""
        return self.use.calls * (self.default_seconds or 0.0) * (1 - ratio)

    def consider(self, candidate: Candidate) -> None:
        """Keep it if it is among the best. A candidate whose code equals another's is dropped."""
        rivals = (self.default, self.incumbent, *self.finalists)
        if candidate.ratio < WORTHWHILE and all(
            candidate.built.code != r.built.code for r in rivals
        ):
            self.finalists = sorted([*self.finalists, candidate], key=lambda e: e.ratio)[:FINALISTS]

    def disqualify(self, candidate: Candidate, fault: Fault) -> Trial:
        """Drop a finalist that failed a later check. Returns its trial, marked as failed."""
        self.finalists = [each for each in self.finalists if each is not candidate]
        position = [trial.choices for trial in self.trials].index(candidate.choices)
        failed = replace(self.trials[position], outcome=fault.kind, reason=fault.reason)
        self.trials[position] = replace(failed, seconds=None, default_seconds=None)
        return self.trials[position]

    def _believed(self, timing: Timing) -> Timing | Fault:
        if not math.isfinite(timing.seconds):
            return Fault(faults.FAILED, "it does not fit the hardware")
        floor = self.roofline.floor_seconds
        # If even the default is below the floor, the floor is what is wrong.
        if timing.seconds < floor <= timing.default_seconds:
            reason = f"{timing.seconds:.3g} s is less than the {floor:.3g} s that the peaks allow"
            return Fault(faults.TOO_FAST, reason)
        return timing


def has_room_to_gain(tasks: Sequence[Task]) -> bool:
    """Whether taking every open task to its roofline would make the model notably faster."""
    room = [task.seconds * task.room(task._sure_ratio) for task in tasks if task.is_open]
    return bool(room) and sum(room) > (1 - _NEAR) * sum(task.seconds for task in tasks)
