"""Searches for a faster graph: one in which some layouts are not changed, or some ops not fused.

It comes before the search for schedules, since it decides which kernels exist.

Computing a tensor again in its reader, and merging the projections that share an input, are not
searched.
"""

import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from mlirpipe.compiler.records import GRAPH, recorded_kernels
from mlirpipe.errors import Error
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.passes.forming.skipping import ATTENTION, EPILOGUE, LAYOUT, rewrite_of
from mlirpipe.records.database import Database, Trial, TuningRecord
from mlirpipe.records.decisions import Decision
from mlirpipe.tuning import racing
from mlirpipe.tuning.measuring.subject import Build, LinkedModel, TunableModel
from mlirpipe.tuning.search.task import Task
from mlirpipe.tuning.workers import faults
from mlirpipe.tuning.workers.faults import Fault

_REWRITES = (LAYOUT, ATTENTION, EPILOGUE)
"""In the order to try. A wrong layout can multiply a kernel's time, a wrong fusion adds little."""
_LEAST_ROOM = 0.3
"""A kernel must lose this share of its time to its roofline for its rewrites to be questioned."""
_LEAST_SHARE = 0.02
"""The share of the model's time that a rewrite must lose to repay a trial, which is a recompile."""
_DUEL_SECONDS, _DUEL_CALLS = 0.5, 24


class CandidateError(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class GraphSearch:
    """Hill-climbs from the recorded graph, by skipping or restoring rewrites where time is lost."""

    def __init__(
        self,
        model: TunableModel,
        database: Database,
        cache_bytes: int,
        machine_alone: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._untuned, self._database, self._alone = model, database, machine_alone
        self._warms_up = model.fits(cache_bytes)
        digest = hashlib.sha256(repr([part.key for part in model.parts]).encode()).hexdigest()
        self._key = model.parts[0].key._replace(kernel=digest)
        self.best = self._recorded = model.as_recorded(database.path)
        self.ratio = 1.0
        """The time of `best`, as a multiple of the untuned graph's."""
        self.trials = 0

    def search(self, tasks: Sequence[Task], build: Build, deadline: float, most: float) -> None:
        """Try at most `most` changes of `best`, whose kernels are `tasks`. `build` may raise."""
        earlier = self._database.trials(**self._key._asdict())
        tried = {frozenset(), self.best.skipped, *(frozenset(t.choices) for t in earlier)}
        seconds = max(_DUEL_SECONDS, _DUEL_CALLS * sum(task.seconds for task in tasks))
        for change in _changes(self.best, tasks):
            if self.trials + 1 > most or time.monotonic() >= deadline:
                return
            if (names := self.best.skipped ^ change) in tried:
                continue
            tried.add(names)
            decisions = tuple(Decision(name, ("do", "skip"), "skip") for name in sorted(names))
            trial = Trial(self._key, "", decisions, {})
            try:
                mine, theirs = self._try(names, build, seconds, deadline)
                trial = replace(trial, seconds=mine, default_seconds=theirs)
            except CandidateError as error:
                if error.fault.kind == faults.ABANDONED:
                    return
                trial = replace(trial, outcome=error.fault.kind, reason=error.fault.reason)
            self._database.add_trials([trial])
            self.trials += 1

    def adopt(self, deadline: float) -> None:
        """Race `best` against the untuned graph afresh, and record it if it wins again."""
        if not self.best.skipped and not self._recorded.skipped:
            return
        linked = self._linked(self.best), self._linked(self._untuned)
        with self._alone():
            seconds, untuned, wins = racing.duel(
                *linked, self._warms_up, deadline, racing.SPREAD_SECONDS
            )
        if not wins:
            self.best, seconds = self._untuned, untuned
        self.ratio = seconds / untuned
        self._database.adopt(
            TuningRecord(
                key=part.key,
                revision="",
                name=GRAPH,
                choices=dict.fromkeys(sorted(part.skipped), "skip"),
                script=as_attribute(part.skipped),
                seconds=seconds,
                default_seconds=untuned,
                measured=True,
                adopted=time.time(),
            )
            for part in self.best.parts
        )

    def _try(
        self, names: frozenset[str], build: Build, race_seconds: float, deadline: float
    ) -> tuple[float, float]:
        """The seconds of the candidate and of `best`, whose place it takes if it wins."""
        try:
            candidate = self.best.skipping(names, build)
            rival, holder = self._linked(candidate), self._linked(self.best)
        except Error as error:
            raise CandidateError(Fault.of(error)) from error
        if racing.differs(candidate, rival, holder):
            raise CandidateError(Fault(faults.WRONG, "the model's results differ"))
        with self._alone():
            end = min(deadline, time.monotonic() + race_seconds)
            seconds, others, wins = racing.duel(rival, holder, self._warms_up, end)
        if wins:
            self.best = candidate
        return seconds, others

    def _linked(self, model: TunableModel) -> LinkedModel:
        """Link `model` with the schedules of earlier runs, which a new graph must beat too."""
        sources = [kernel.use.source for kernel in model.kernels.values()]
        builder = model.parts[0].outlined.builder
        return LinkedModel(model, recorded_kernels(sources, builder, self._database.path))


def as_attribute(names: frozenset[str]) -> str:
    return f"{attrs.SKIP} = {json.dumps(sorted(names))}"


def _changes(model: TunableModel, tasks: Sequence[Task]) -> Iterator[frozenset[str]]:
    """Sets of rewrites to skip or restore, by the time that their kernels lose to the roofline.

    Neighbours do best in one layout, so all the rewrites of a kind come first, and then each alone.
    """
    slow = [(task, set(task.use.origins)) for task in tasks if task.room(1.0) >= _LEAST_ROOM]
    lost = {
        name: sum(task.seconds * task.room(1.0) for task, held in slow if held & origins)
        for part in model.parts
        for name, origins in part.sites.items()
    }
    least = _LEAST_SHARE * sum(task.seconds for task in tasks)
    names = sorted((name for name in lost if lost[name] >= least), key=lambda name: -lost[name])
    kinds = [[name for name in names if rewrite_of(name) == kind] for kind in _REWRITES]
    yield from (frozenset(kind) - model.skipped for kind in kinds)
    for kind in kinds:
        yield from (frozenset([name]) for name in kind)
