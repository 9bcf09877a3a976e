"""Says which tasks get the next trials: those where one is likely to save the most time."""

from collections import Counter
from collections.abc import Callable, Sequence

from mlirpipe.tuning.search.task import Task

BATCH = 2
"""Trials that a task gets at a time. With few, what one kernel finds soon reaches the others."""
BUILDS_EACH = 4
"""The builds for each worker in a round, enough that one slow build idles the others little."""
_MOST_HEADROOM = 0.5
"""The most of a kernel's time that tuning is expected to save: no knob closes a larger gap."""
_WINDOW = 12
_TRUST_IN_TREND = 0.3
_PRUNED_PER_TRIAL = 8

Priority = Callable[[Task, int], float]
"""A task's priority, given the trials that it has been allotted in this round."""


def by_headroom(task: Task, promised: int) -> float:
    """The seconds of each call of the model that one more trial may be expected to save.

    This is the gradient of Ansor's task scheduler, with the roofline as the bound on the future.
    """
    headroom = task.best_ratio * min(task.room(task.best_ratio), _MOST_HEADROOM)
    effort = len(task.trials) + task.pruned / _PRUNED_PER_TRIAL + promised
    expected_gain = headroom / (effort + BATCH)
    earlier = min([1.0, *(trial.ratio for trial in task.trials[:-_WINDOW])])
    lately = min([earlier, *(trial.ratio for trial in task.trials[-_WINDOW:])])
    trend = min(earlier - lately, headroom) / (_WINDOW + promised)
    gradient = _TRUST_IN_TREND * trend + (1 - _TRUST_IN_TREND) * expected_gain
    return task.use.calls * (task.default_seconds or task.workload.seconds) * gradient


def in_turn(task: Task, promised: int) -> float:
    """Round robin, the baseline."""
    return -(len(task.trials) + promised)


def share_out(tasks: Sequence[Task], trials: int, priority: Priority) -> Counter[Task]:
    promised: Counter[Task] = Counter()
    open_tasks = [task for task in tasks if task.is_open]
    while open_tasks and (left := trials - promised.total()):
        task = max(open_tasks, key=lambda task: priority(task, promised[task]))
        promised[task] += min(BATCH, left)
    return promised
