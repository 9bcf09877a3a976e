"""What a tuning run found."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlirpipe.records.database import OK
from mlirpipe.records.decisions import Choices
from mlirpipe.tuning.precision.findings import Findings
from mlirpipe.tuning.search.task import (
    ALL_FAILED,
    LITTLE_TO_GAIN,
    NO_CHOICES,
    OUT_OF_BUDGET,
    Candidate,
    Task,
)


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
    weight: float
    """How often one call of the model calls it, or the mean call of a workload."""
    trials: int
    """The trials of this run alone, as with `failures`."""
    default_seconds: float | None
    best_seconds: float | None
    """Its time with `choices`, which `compile` now uses. While tuning goes on, the best so far."""
    roofline_seconds: float | None
    status: str
    choices: Choices
    """Empty if it keeps its default schedule."""
    failures: tuple[Failure, ...]
    most_saved_seconds: float | None = None
    """What reaching the roofline would save over the default; all of it, if that is unknown."""

    @classmethod
    def of(cls, task: Task, adopted: Candidate | None, is_cut_short: bool = True) -> "TaskReport":
        trials, seconds = task.trials[task.resumed :], task.default_seconds
        unfinished = OUT_OF_BUDGET if is_cut_short else LITTLE_TO_GAIN
        return cls(
            name=task.use.source.name,
            scopes=task.use.scopes,
            flops=task.use.flops,
            weight=task.use.calls,
            trials=len(trials),
            default_seconds=seconds,
            best_seconds=seconds and seconds * (adopted.ratio if adopted else task.best_ratio),
            roofline_seconds=task.roofline.seconds,
            status=unfinished if adopted and task.is_open else task.status,
            choices=dict(adopted.choices) if adopted else {},
            failures=tuple(
                Failure(t.choices, t.outcome, t.reason) for t in trials if t.outcome != OK
            ),
            most_saved_seconds=seconds and seconds * task.room(1.0),
        )


@dataclass(frozen=True)
class GraphReport:
    """The search for which kernels exist."""

    trials: int = 0
    skipped: tuple[str, ...] = ()
    """The rewrites that `compile` now leaves undone, as `mlirpipe.skip` names them."""
    ratio: float = 1.0
    """The model's time without them, as a multiple of its time with them."""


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
    graph: GraphReport = GraphReport()
    precisions: dict[str, str] = dataclasses.field(default_factory=dict)
    """What to give `compile` as `quantize`."""
    error: float | None = None
    """With a tolerance, the worst error of `precisions` on the workload."""
    findings: Findings | None = None
    """With a tolerance, each layer's share and the curve of time against error."""

    @property
    def trials(self) -> int:
        compiles = len(self.findings.curve) - 1 if self.findings else 0
        return compiles + self.graph.trials + sum(task.trials for task in self.tasks)

    @property
    def most_saved_seconds(self) -> float:
        """The most that any schedules could save of the untuned model's time, by the roofline."""
        return sum(task.weight * (task.most_saved_seconds or 0.0) for task in self.tasks)

    @property
    def all_failed(self) -> bool:
        """Whether candidates were tried, now or in an earlier run, and none of them worked."""
        if any(task.trials for task in self.tasks):
            return all(len(task.failures) == task.trials for task in self.tasks)
        tried = {task.status for task in self.tasks} - {NO_CHOICES}
        return tried == {ALL_FAILED}

    def to_dict(self) -> Mapping[str, Any]:
        names = "trials", "most_saved_seconds", "all_failed"
        derived = {name: getattr(self, name) for name in names}
        findings = self.findings and self.findings.to_dict()
        return dataclasses.asdict(self) | derived | {"findings": findings}

    def __str__(self) -> str:
        from mlirpipe.tuning.display import as_text

        return as_text(self)
