"""With no GPU, the tuner keeps time for the emulator's checks. The clock here is made up."""

from types import SimpleNamespace

import pytest

from mlirpipe.tuning import emulating


class Kernel:
    """A task whose check is guessed to take half a second."""

    def __init__(self, ratio):
        self.use = SimpleNamespace(flops=0, bytes=0, calls=1)
        self.default_seconds, self.incumbent = 1.0, SimpleNamespace(ratio=1.0)
        self.finalists = [SimpleNamespace(ratio=ratio)]

    def gain(self, ratio):
        return 1 - ratio


@pytest.fixture
def slow_check(monkeypatch):
    """A check that takes 12 s, and is cut off at its deadline."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(emulating, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def check(entries, deadline):
        passed = entries[: int((deadline - clock.now) // 12)]
        clock.now = min(clock.now + 12 * len(entries), deadline)
        return passed

    return check


def test_the_time_kept_follows_a_timed_check_even_beyond_its_share(slow_check):
    winners = emulating.Winners([Kernel(0.5)], slow_check)
    assert winners.seconds_to_keep(slots=2, share=10) < 1
    winners.time_a_check(deadline=25)
    assert winners.seconds_to_keep(slots=2, share=10) >= 12


def test_a_checked_winner_is_adopted_though_a_better_one_comes_too_late(slow_check):
    task, other = Kernel(0.5), Kernel(0.9)
    winners = emulating.Winners([other, task], slow_check)
    winners.time_a_check(deadline=20)
    task.finalists.insert(0, SimpleNamespace(ratio=0.25))
    winners.check_all(deadline=20)
    verdict = winners.verdict()
    assert verdict.picks == {task: task.finalists[1]}
    assert (verdict.untuned_seconds, verdict.tuned_seconds) == (2, 1.5)
    assert "2 winners are yet to be checked" in verdict.remark


def test_a_check_that_outlasts_the_budget_asks_for_a_larger_one(slow_check):
    winners = emulating.Winners([Kernel(0.5)], slow_check)
    winners.check_all(deadline=10)
    assert not winners.verdict().picks
    assert "needs 15 s or more" in winners.verdict().remark
