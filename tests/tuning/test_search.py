"""The search, the cost model and the budget, on made-up kernels whose times are a formula."""

import itertools
import math
import random
import statistics
from types import SimpleNamespace

import pytest

from mlirpipe.records.database import Key
from mlirpipe.records.decisions import Decision
from mlirpipe.tuning.measuring.bench import Timing
from mlirpipe.tuning.measuring.roofline import Roofline
from mlirpipe.tuning.search.budget import by_headroom, in_turn, share_out
from mlirpipe.tuning.search.space import KnobPredictor, Space, choices_of
from mlirpipe.tuning.search.strategies import GuidedSearch, RandomSearch
from mlirpipe.tuning.search.task import Task

OPTIONS = (1, 2, 4, 8, 16, 32)
BEST = {"a": 16, "b": 1, "c": 8, "d": 32, "e": 2}


def new_task(seconds=1.0, roofline=0.1, calls=1, size=10.0):
    default = SimpleNamespace(scripts=(), decisions=tuple(Decision(n, OPTIONS, 4) for n in BEST))
    bounds = Roofline(roofline, (roofline or 0) / 2, {"size": size})
    workload = SimpleNamespace(default=default, seconds=seconds)
    task = Task(SimpleNamespace(calls=calls), Key(f"{size}", "cpu", "", 1, ""), workload, bounds)
    task.default_seconds = seconds
    return task


def five_knobs(sampler):
    for name in BEST:
        sampler.choose(name, OPTIONS, 4)
    return True


def cost(choices):
    return 1 + 0.1 * sum(abs(math.log2(choices[name] / BEST[name])) for name in BEST)


def search_for(search, task, trials, history):
    for _ in range(trials // 4):
        search.learn(history)
        found = task.space.propose(search.suggestions(task, 4), search.rng, five_knobs)
        for trace in found.feasible:
            history.append(
                task.tell(trace, Timing(cost(choices_of(trace)), cost(task.default_choices)))
            )
    return task.best_ratio


@pytest.mark.parametrize("suggestion", [None, {}, {"outer": 3, "inner": 9}])
def test_a_space_gives_each_allowed_candidate_once_and_is_then_spent(suggestion):
    def schedule(sampler):
        outer = sampler.choose("outer", range(4), 0)
        if outer == 1:
            return False
        inner = sampler.choose("inner", range(outer + 1), 0)
        assert sampler.choose("outer", range(4), 0) == outer
        return inner != 1 and sampler.choose("order", ("ij", "ji"), "ij")

    space = Space()
    found = space.propose([suggestion] * 100, random.Random(0), schedule).feasible
    every = itertools.product((0, 2, 3), (0, 2, 3), ("ij", "ji"))
    assert sorted(tuple(choices_of(t).values()) for t in found) == [
        c for c in every if c[1] <= c[0]
    ]
    assert space.is_spent


def test_guided_search_does_better_than_random_in_a_third_of_the_trials():
    def median_best(kind, trials):
        return statistics.median(search_for(kind(s), new_task(), trials, []) for s in range(3))

    assert median_best(GuidedSearch, 48) < median_best(RandomSearch, 150)


def test_a_gain_far_from_the_default_is_followed_up():
    task, lucky = new_task(), dict.fromkeys(BEST, 32)
    near = [task.default_choices | {name: value} for name in BEST for value in (2, 8)]
    found = task.space.propose([*near, lucky], random.Random(0), five_knobs).feasible
    history = [task.tell(t, Timing(0.8 if choices_of(t) == lucky else 1.02, 1.0)) for t in found]
    search = GuidedSearch(0)
    search.learn(history)
    suggestions = [suggestion for suggestion in search.suggestions(task, 4) if suggestion]
    assert suggestions
    assert all(
        suggestion[name] > task.default_choices[name] for suggestion in suggestions for name in BEST
    )


def test_the_predictor_knows_the_options_that_follow_a_choice():
    knob_predictor, first = KnobPredictor(), Decision("first", (0, 1), 0)
    for width, heights in ((1, (20, 30)), (4, (5, 6))):
        chosen = Decision("width", (1, 4), width), Decision("height", heights, heights[0])
        knob_predictor.learn((first, *chosen))
    suggestion = {"first": 1, "width": 1, "height": 6, "unknown": 3}
    assert knob_predictor.nearest(suggestion, random.Random(0)) == {
        "first": 1,
        "width": 1,
        "height": 20,
    }


def test_a_similar_kernel_starts_warm():
    history = []
    search_for(RandomSearch(0), new_task(size=10), 150, history)
    warm = search_for(GuidedSearch(1), new_task(size=11), 4, history)
    assert warm < search_for(GuidedSearch(1), new_task(size=11), 4, []) - 0.1


def test_the_changes_that_won_on_the_nearest_kernels_are_tried_first_and_once():
    history = []
    for size, change in ((20, {"a": 1}), (11, {"b": 32}), (13, {"c": 2}), (30, {"d": 8})):
        other = new_task(size=size)
        wanted = [other.default_choices | change, other.default_choices | {"e": 1}]
        won, lost = other.space.propose(wanted, random.Random(0), five_knobs).feasible
        history += [other.tell(won, Timing(0.8, 1.0)), other.tell(lost, Timing(0.9, 1.0))]
    search, task = GuidedSearch(0), new_task(size=10)
    task.default_choices["e"] = 16
    search.learn(history)
    expected = [task.default_choices | change for change in ({"b": 32}, {"c": 2}, {"a": 1})]
    assert search.suggestions(task, 2) == expected[:2]
    assert search.suggestions(task, 1) == expected[2:]


@pytest.mark.parametrize("kind", [GuidedSearch, RandomSearch])
def test_a_seed_makes_the_proposals_repeatable(kind):
    def proposals(seed):
        history = []
        search_for(kind(seed), new_task(), 16, history)
        return [trial.choices for trial in history]

    assert proposals(1) == proposals(1) != proposals(2)


def test_one_lucky_timing_does_not_end_a_search(monkeypatch):
    monkeypatch.undo()
    task, statuses = new_task(roofline=0.8), []
    traces = task.space.propose([None] * 3, random.Random(0), five_knobs).feasible
    for trace, seconds in zip(traces, (0.81, 1.1, 0.812), strict=True):
        task.tell(trace, Timing(seconds, 1.0))
        statuses.append(task.status)
    assert statuses == ["tuning", "tuning", "near roofline"]


def test_trials_go_where_there_is_most_to_gain(monkeypatch):
    monkeypatch.undo()
    plain, frequent, tight = new_task(), new_task(calls=4), new_task(roofline=0.9)
    unknown, done = new_task(roofline=None), new_task(roofline=0.98, calls=100)
    shares = share_out([plain, frequent, tight, unknown, done], 402, by_headroom)
    assert shares.total() == 402
    assert shares[frequent] > shares[plain] > shares[tight] > shares[done] == 0
    assert shares[unknown] == pytest.approx(shares[plain], abs=4)
    assert done.status == "near roofline"
    assert set(share_out([plain, frequent, tight], 24, in_turn).values()) == {8}


def test_a_task_that_is_still_improving_comes_before_one_that_has_stalled():
    improving, stalled = new_task(), new_task()
    for task, times in ((improving, [1.0] * 23 + [0.8]), (stalled, [0.8] + [1.0] * 23)):
        traces = task.space.propose([None] * 24, random.Random(0), five_knobs).feasible
        for trace, seconds in zip(traces, times, strict=True):
            task.tell(trace, Timing(seconds, 1.0))
    assert by_headroom(improving, 0) > by_headroom(stalled, 0)


def test_a_time_below_the_roofline_is_refused():
    task = new_task(roofline=0.5)
    (trace,) = task.space.propose([None], random.Random(0), five_knobs).feasible
    assert task.tell(trace, Timing(0.01, 1.0), task.default.built).outcome == "too fast"
    assert (task.best_ratio, task.finalists) == (1.0, [])
