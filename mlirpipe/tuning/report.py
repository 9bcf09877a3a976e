"""What a tuning run found."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlirpipe.records.database import OK
from mlirpipe.records.decisions import Choices
from mlirpipe.tuning.search.task import OUT_OF_BUDGET, Candidate, Task


@dataclass(frozen=True)
class Failure:
    choices: Choices
    kind: str
    reason: str


@dataclass(frozen=True)
class TaskReport:
    """One distinct kernel. Flops and seconds are those of one call."""

    name: str
    scopes: tuple[str, ...]
    flops: int | None
    weight: int
    """Its calls in one call of the model."""
    trials: int
    """The trials of this run alone, as with `failures`."""
    default_seconds: float | None
    best_seconds: float | None
    """With `choices`, which `compile` now uses. While tuning goes on, the best so far."""
    roofline_seconds: float | None
    status: str
    choices: Choices
    """Empty if it keeps its default schedule."""
    failures: tuple[Failure, ...]

    @classmethod
    def of(cls, task: Task, adopted: Candidate | None) -> "TaskReport":
        trials, seconds = task.trials[task.resumed :], task.default_seconds
        return cls(
            name=task.use.source.name,
            scopes=task.use.scopes,
            flops=task.use.flops,
            weight=task.use.calls,
            trials=len(trials),
            default_seconds=seconds,
            best_seconds=seconds and seconds * (adopted.ratio if adopted else task.best_ratio),
            roofline_seconds=task.roofline.seconds,
            status=OUT_OF_BUDGET if adopted and task.is_open else task.status,
            choices=dict(adopted.choices) if adopted else {},
            failures=tuple(
                Failure(t.choices, t.outcome, t.reason) for t in trials if t.outcome != OK
            ),
        )


@dataclass(frozen=True)
class Report:
    """What `mlirpipe.tune` returns. Print it for a table."""

    tasks: list[TaskReport]
    measured: bool
    """False when the times are estimates, as they are for a GPU that is not attached."""
    elapsed_seconds: float
    untuned_seconds: float | None = None
    tuned_seconds: float | None = None
    """The time of all kernels in one call of the model. Ops that fall back are not counted."""
    remark: str = ""

    @property
    def trials(self) -> int:
        return sum(task.trials for task in self.tasks)

    def to_dict(self) -> Mapping[str, Any]:
        return dataclasses.asdict(self) | {"trials": self.trials}

    def __str__(self) -> str:
        from mlirpipe.tuning.display import as_text

        return as_text(self)
