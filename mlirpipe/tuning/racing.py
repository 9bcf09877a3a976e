"""The final test before a record is adopted: interleaved timings of the whole model."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from mlirpipe.tuning.measuring import values
from mlirpipe.tuning.measuring.subject import LinkedModel, TunableModel
from mlirpipe.tuning.search.task import WORTHWHILE, Candidate, Task
from mlirpipe.tuning.workers import resources

_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 4, 16, 256
_LONGEST_RACE_SECONDS = 30
SPREAD_SECONDS = 8.0
"""The last race takes this long if the budget allows. On a shared host, which of two schedules is
the faster can change from one second to the next."""
_HEATS, _FEWEST_ROUNDS_IN_A_HEAT = 8, 6
_CLEAR_LOSS = 1.02
_RACING_SHARE = 0.15
"""The share of the budget kept for races, since gains of a few percent take many rounds to show."""
_FINALISTS_SHARE = 0.65
"""The share of the remaining time for finalists. The rest races the tuned and untuned models."""
_DRIFT = 0.1
"""The share of a kernel's tolerance by which the model's results may typically move."""
_WRONG = 0.05

Picks = dict[Task, Candidate]
_Times = list[dict[str, float]]


@dataclass(frozen=True)
class Verdict:
    picks: Picks
    """The winner of each task that was judged, with its time as measured in the races."""
    untuned_seconds: float | None
    tuned_seconds: float | None
    remark: str = ""


def seconds_needed(model: TunableModel, tasks: Sequence[Task], budget: float) -> float:
    rivals = max(len(_rivals(task)) for task in tasks)
    if not rivals:
        return 0.0
    a_round = (rivals + 3) * _model_seconds(tasks)
    ample = min(2 * _MOST_ROUNDS * a_round + SPREAD_SECONDS, 2 * _LONGEST_RACE_SECONDS)
    ample = min(ample, _RACING_SHARE * budget)
    return (rivals + 1) * model.link_seconds / 2 + max(_USUAL_ROUNDS * a_round, ample)


def judge(model: TunableModel, tasks: Sequence[Task], deadline: float, cache_bytes: int) -> Verdict:
    """Pick each kernel's best candidate, and keep the picks only if the whole model gains."""
    race = _Race(model, tasks, cache_bytes)
    now = time.monotonic()
    picks = race.of_finalists(now + (deadline - now) * _FINALISTS_SHARE)
    return race.of_models(picks, deadline)


def duel(
    rival: LinkedModel, holder: LinkedModel, warms_up: bool, deadline: float, spread: float = 0.0
) -> tuple[float, float, bool]:
    """Of two models with different kernels: the seconds of each, and whether `rival` wins."""
    times = _take_turns([rival, holder], warms_up, deadline, spread)
    mine, theirs = ([sum(run.values()) for run in runs] for runs in times)
    seconds = statistics.median(theirs)
    return _ratio(mine, theirs) * seconds, seconds, _beats(mine, theirs)


def differs(model: TunableModel, tuned: LinkedModel, untuned: LinkedModel) -> bool:
    """Whether their results are further apart than rounding explains."""
    drift, limit = _drift(model, tuned, untuned)
    return drift > max(limit, _WRONG)


def _rivals(task: Task) -> list[Candidate]:
    """The candidates that compete with the task's default."""
    return ([] if task.incumbent is task.default else [task.incumbent]) + task.finalists


def _model_seconds(tasks: Sequence[Task]) -> float:
    return sum(task.use.calls * (task.default_seconds or 0.0) for task in tasks)


class _Race:
    def __init__(self, model: TunableModel, tasks: Sequence[Task], cache_bytes: int) -> None:
        self._model, self._tasks = model, tasks
        self._untuned = LinkedModel(model, {})
        self._fits_cache = model.fits(cache_bytes)

    def of_finalists(self, deadline: float) -> Picks:
        """Race the finalists. Model n has every kernel's nth rival, so one race judges them all."""
        rivals = {task: _rivals(task) for task in self._tasks}
        models = [self._untuned]
        for rank in range(max(map(len, rivals.values()))):
            if rank >= 2 and not self._has_room(len(models) + 1, deadline):
                break
            models.append(self._link({t: each[rank] for t, each in rivals.items() if each[rank:]}))
        times = _take_turns(models, self._fits_cache, deadline) if len(models) > 1 else [[]]
        picks = {}
        for task, candidates in rivals.items():
            runs = zip([task.default, *candidates], times, strict=False)
            samples = {
                candidate: [run[task.key.kernel] for run in each] for candidate, each in runs
            }
            picks[task] = _winner(task, samples)
        return picks

    def of_models(self, picks: Picks, deadline: float) -> Verdict:
        if all(candidate is task.default for task, candidate in picks.items()):
            return Verdict(picks, _model_seconds(self._tasks), _model_seconds(self._tasks))
        tuned, remark = self._link(picks), ""
        drift, limit = _drift(self._model, tuned, self._untuned)
        lossy = [t for t, e in picks.items() if e.checked and e.checked.is_less_accurate]
        if drift > limit and lossy:
            safer = {task: task.incumbent for task in lossy}
            tuned, picks = self._link(picks | safer), picks | safer
            remark = f"{len(lossy)} faster schedules were left out, as they moved the results"
            drift, _ = _drift(self._model, tuned, self._untuned)
        before, after = _take_turns(
            [self._untuned, tuned], self._fits_cache, deadline, SPREAD_SECONDS
        )
        untuned_seconds = statistics.median(sum(run.values()) for run in before)
        confirmed = {task: _confirmed(task, each, before, after) for task, each in picks.items()}
        changed = {task.key.kernel for task, each in confirmed.items() if each is not task.default}
        for task in picks:
            if confirmed[task] is task.default and picks[task] is not task.default:
                # It goes back to its default, so its loss is not held against the others.
                for untuned, run in zip(before, after, strict=True):
                    run[task.key.kernel] = untuned[task.key.kernel]
        ratio = _ratio_of_models(changed, before, after)
        if drift > max(limit, _WRONG):
            remark = "nothing was adopted: the tuned model's results differ from the untuned one's"
            return Verdict({}, untuned_seconds, untuned_seconds, remark)
        if ratio >= 1:
            remark = "the tuned model was no faster than the untuned one, so it keeps its defaults"
            defaults = {task: task.default for task in picks}
            return Verdict(defaults, untuned_seconds, untuned_seconds, remark)
        return Verdict(confirmed, untuned_seconds, ratio * untuned_seconds, remark)

    def _has_room(self, models: int, deadline: float) -> bool:
        """Whether there is time and memory for another model, which may pack all weights anew."""
        racing = 2 * _FEWEST_ROUNDS * models * _model_seconds(self._tasks)
        has_time = time.monotonic() + self._model.link_seconds + racing < deadline
        free, device = resources.available_memory(), self._model.parts[0].target.device
        if device != "cpu":
            free = min(free, torch.cuda.mem_get_info(device)[0])
        return has_time and free > 3 * self._model.nbytes

    def _link(self, picks: Picks) -> LinkedModel:
        changed = {t.key.kernel: each.built for t, each in picks.items() if each is not t.default}
        return LinkedModel(self._model, changed)


def _take_turns(
    models: Sequence[LinkedModel], warms_up: bool, deadline: float, spread: float = 0.0
) -> list[_Times]:
    """Time the models in turns, in heats. Pauses stretch quick heats over `spread` seconds."""
    times: list[_Times] = [[] for _ in models]
    turns, round_seconds = list(zip(models, times, strict=True)), 0.0
    first = time.monotonic()
    enough = min(deadline, first + _LONGEST_RACE_SECONDS)
    heat_seconds = min(spread, deadline - first) / _HEATS
    for number in range(_MOST_ROUNDS):
        pause = first + number * _HEATS // _MOST_ROUNDS * heat_seconds - time.monotonic()
        time.sleep(max(0.0, pause))
        started = time.monotonic()
        is_late = started + round_seconds > (deadline if number < _USUAL_ROUNDS else enough)
        if number >= _FEWEST_ROUNDS and is_late:
            break
        for linked, runs in turns:
            if warms_up or not number or pause > 0:
                linked.time()  # Warm up: in real use, its own last call filled the caches.
            runs.append(linked.time())
        turns.append(turns.pop(0))
        round_seconds = time.monotonic() - started
    return times


def _drift(model: TunableModel, tuned: LinkedModel, untuned: LinkedModel) -> tuple[float, float]:
    """How far the tuned model's results are from the untuned one's, and how far they may be."""
    if not all(part.has_real_weights for part in model.parts):
        return 0.0, 0.0  # Random weights can make a deep model magnify any rounding.
    results = []
    for linked in (tuned, untuned):
        linked.time()
        results.append([output for output in linked.outputs if output.is_floating_point()])
    limit = _DRIFT * values.tolerance([output.dtype for output in results[0]])
    return values.typical_error(*results), limit


def _winner(task: Task, samples: Mapping[Candidate, list[float]]) -> Candidate:
    """A finalist must clearly beat the incumbent, which need only beat the default."""
    holder = task.incumbent
    if holder is not task.default and not _holds_up(samples[holder], samples[task.default]):
        holder = task.default
    challengers = [each for each in task.finalists if each in samples]
    better = [each for each in challengers if _beats(samples[each], samples[holder])]
    return min(better, key=lambda each: _ratio(samples[each], samples[holder]), default=holder)


def _confirmed(task: Task, candidate: Candidate, before: _Times, after: _Times) -> Candidate:
    """The winner with its ratio from the second race, which is free of selection bias."""
    if candidate is task.default:
        return candidate
    tuned, untuned = ([run[task.key.kernel] for run in runs] for runs in (after, before))
    if not _holds_up(tuned, untuned):
        return task.default
    return replace(candidate, ratio=_ratio(tuned, untuned))


def _holds_up(times: Sequence[float], others: Sequence[float]) -> bool:
    """Whether `times` are the lower overall, and in no heat clearly the higher."""
    ratios = np.divide(times, others)
    heats = np.array_split(ratios, np.clip(len(ratios) // _FEWEST_ROUNDS_IN_A_HEAT, 1, _HEATS))
    # Noise alone seldom loses three quarters of a heat's rounds.
    return _ratio(times, others) < 1 and all(np.quantile(h, 0.25) < _CLEAR_LOSS for h in heats)


def _ratio_of_models(changed: set[str], before: _Times, after: _Times) -> float:
    """The noise of the other kernels would hide a small gain, so they count only if they lose in
    most rounds, as they do when a changed kernel leaves the caches worse for them."""
    own, others = [], []
    for untuned, tuned in zip(before, after, strict=True):
        losses = {key: (tuned[key] - untuned[key]) / sum(untuned.values()) for key in untuned}
        own.append(sum(losses[key] for key in changed))
        others.append(sum(losses.values()) - own[-1])
    surely = sorted(others)[int(len(others) * (1 - _wins_needed(len(others))))]
    return 1 + statistics.median(own) + max(0.0, surely)


def _wins_needed(rounds: int) -> float:
    """The share of rounds that a winner needs: two standard deviations above half, at most 0.7."""
    return min(0.7, 0.5 + 1 / math.sqrt(rounds))


def _ratio(times: Sequence[float], others: Sequence[float]) -> float:
    return statistics.median(mine / other for mine, other in zip(times, others, strict=True))


def _beats(times: Sequence[float], others: Sequence[float]) -> bool:
    wins = statistics.mean(mine < other for mine, other in zip(times, others, strict=True))
    is_faster = wins >= _wins_needed(len(times)) and _ratio(times, others) < WORTHWHILE
    return is_faster and _holds_up(times, others)
