"""Finds what won on the kernels that are most like a given one, of this model or of others."""

from collections.abc import Mapping, Sequence

from mlirpipe.records.database import Key, Trial
from mlirpipe.records.decisions import Choices
from mlirpipe.tuning.search.cost_model import changed_knobs
from mlirpipe.tuning.search.task import WORTHWHILE, Task

_NEIGHBOURS = 3


def best_of_each_kernel(trials: Sequence[Trial]) -> list[Trial]:
    """The best trial of each kernel whose default has been beaten."""
    best: dict[Key, Trial] = {}
    for trial in trials:
        if trial.ratio < (best[trial.key].ratio if trial.key in best else WORTHWHILE):
            best[trial.key] = trial
    return list(best.values())


def borrowed(task: Task, winners: Sequence[Trial]) -> list[Choices]:
    """The task's default, changed as each of its nearest neighbours' defaults were.

    Only the changes carry over, since the defaults already follow each kernel's own sizes.
    """
    own = task.roofline.features
    alike = [
        winner
        for winner in winners
        if winner.key != task.key and winner.features.keys() >= own.keys()
        if changed_knobs(winner).keys() & task.knobs.keys()
    ]
    alike.sort(key=lambda winner: _distance(own, winner.features))
    return [{**task.default_choices, **changed_knobs(winner)} for winner in alike[:_NEIGHBOURS]]


def _distance(own: Mapping[str, float], other: Mapping[str, float]) -> float:
    """Features are logarithms, so this counts the doublings between two kernels' sizes."""
    return sum(abs(value - other[name]) for name, value in own.items())
