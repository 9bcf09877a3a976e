"""One tuning run: rounds of proposing, building and timing, and then the adoption of records."""

import contextlib
import functools
import math
import numbers
import pickle
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlirpipe.compiler.building import BuiltKernel
from mlirpipe.compiler.kernel import KernelUse
from mlirpipe.compiler.records import key_of, recorded_kernels, script_of
from mlirpipe.errors import InputError
from mlirpipe.records.database import Database, TuningRecord
from mlirpipe.schedule.target import Target
from mlirpipe.scopes import selects
from mlirpipe.tuning import emulating, jobs, racing
from mlirpipe.tuning.graph import CandidateError, GraphSearch
from mlirpipe.tuning.measuring.bench import Timing, Workload
from mlirpipe.tuning.measuring.peaks import peaks_of
from mlirpipe.tuning.measuring.roofline import roofline_of
from mlirpipe.tuning.measuring.subject import Kernels, LinkedModel, TunableModel
from mlirpipe.tuning.report import GraphReport, Report, TaskReport
from mlirpipe.tuning.search.budget import BUILDS_EACH, by_headroom, share_out
from mlirpipe.tuning.search.cost_model import MOST_TRIALS
from mlirpipe.tuning.search.space import Trace, choices_of
from mlirpipe.tuning.search.strategies import SEARCHES
from mlirpipe.tuning.search.task import WORTHWHILE, Candidate, Task, has_room_to_gain
from mlirpipe.tuning.workers import faults, sandbox
from mlirpipe.tuning.workers.cluster import DaskPool
from mlirpipe.tuning.workers.faults import Fault
from mlirpipe.tuning.workers.pool import (
    ExecutorPool,
    LocalPool,
    Pool,
    Workers,
    check_executor,
    is_dask,
)

HANG_SECONDS = 10.0
"""A job that takes this much longer than its kernel's size explains has hung."""
_RUNS_IN_A_JOB = 200
_SLOWEST_BUILD, _SLOWEST_EVALUATION = 1e3, 2e7
"""The bytes a second, on a slow and busy core, of code compiled and of operands evaluated."""
_SLOWEST_EMULATION = 40
"""How many times its rough guess a plain schedule may take to emulate, on a busy core."""
_JUDGING_SHARE = 0.4
"""The most of the budget that is kept for judging the finalists, unless one check needs more."""
_GRAPH_SHARE, _GRAPH_RACE_SHARE = 0.3, 0.1
"""The most of the budget that goes to searching the graph, and to confirming what that found."""
_RESUMING_SHARE = 0.25
_RESUMED_FINALISTS = 2


@dataclass(frozen=True)
class Settings:
    budget: float | None = 60
    trials: int | None = None
    search: str = "guided"
    seed: int = 0
    executor: Any = None
    scopes: tuple[str, ...] = ()
    """Patterns. With any, only the kernels in those scopes are tuned, and the graph is not."""
    skips_tuned: bool = False
    """Whether a kernel that has a record is left alone."""

    def __post_init__(self) -> None:
        seconds, trials = self.budget, self.trials
        if seconds is not None and not (isinstance(seconds, numbers.Real) and seconds >= 0):
            raise InputError(f"budget must be a number of seconds, not {seconds!r}")
        if trials is not None and not (isinstance(trials, numbers.Integral) and trials >= 0):
            raise InputError(f"trials must be a count of candidates, not {trials!r}")
        if self.search not in list(SEARCHES):
            raise InputError(f"unknown search {self.search!r}: use {' or '.join(SEARCHES)}")
        if not isinstance(self.seed, numbers.Integral):
            raise InputError(f"seed must be an integer, not {self.seed!r}")
        check_executor(self.executor)

    def selects(self, use: KernelUse) -> bool:
        return not self.scopes or selects(self.scopes, use.scopes or ("",))


Watcher = Callable[[Report], None]


def run(
    model: TunableModel,
    target: Target,
    database: Database,
    settings: Settings,
    started: float,
    watcher: Watcher | None = None,
) -> Report:
    """Tune `model`. The budget began at the `time.monotonic` of `started`, before its import."""
    if not model.kernels:
        return Report([], not target.is_estimated, time.monotonic() - started)
    if not any(settings.selects(each.use) for each in model.kernels.values()):
        remark = "the ops of those scopes fall back, are folded or do not run"
        return Report([], not target.is_estimated, time.monotonic() - started, remark=remark)
    return _Session(model, database, settings, started).run(watcher or (lambda _: None))


class _Session:
    def __init__(
        self, model: TunableModel, database: Database, settings: Settings, started: float
    ) -> None:
        self.database, self.settings = database, settings
        self.builder = model.parts[0].outlined.builder
        self.target = self.builder.target
        self.started = started
        self.deadline = started + (math.inf if settings.budget is None else settings.budget)
        self.search = SEARCHES[settings.search](int(settings.seed))
        self.setting = jobs.Setting.of(self.builder)
        sandbox.children.await_start(self.deadline)
        with self._machine_alone():
            self.peaks = peaks_of(self.target)
        self.graph = GraphSearch(model, database, self.peaks.cache_bytes, self._machine_alone)
        self._take_up(self.graph.best)
        mine = database.trials(MOST_TRIALS, target=self.target.name, hardware=self.target.hardware)
        self.history = [trial for trial in mine if trial.features]
        """The trials of kernels, to learn from. Those of graphs have no features."""
        self.workers = Workers(self._new_pool)

    def run(self, watcher: Watcher) -> Report:
        if all(task.is_skipped for task in self.tasks):
            return self._report()
        with contextlib.closing(self.workers):
            if self.target.is_estimated:
                self._estimate_defaults()
            watcher(self._report())
            if not self.target.is_estimated and not self.settings.scopes:
                self._search_graph()
            self._rebuild_earlier_finalists()
            while shares := self._next_shares():
                self._try(self._propose(shares))
                watcher(self._report())
                if self.target.is_estimated:
                    self.winners.time_a_check(self.deadline)
            verdict = self._judge()
        self._adopt(verdict.picks)
        return self._report(verdict)

    def _take_up(self, model: TunableModel) -> None:
        self.model = model
        with self._machine_alone():
            self.tasks = self._new_tasks()
        self.selected = [task for task in self.tasks if self.settings.selects(task.use)]
        self._recall()
        self.winners = emulating.Winners(self.tasks, self._check)

    def _search_graph(self) -> None:
        now = time.monotonic()
        deadline = now + _GRAPH_SHARE * (self.deadline - now)
        most = _GRAPH_SHARE * self._trials_left() if self._may_search() else 0
        build = functools.partial(self._checked_defaults, deadline=deadline)
        self.graph.search(self.tasks, build, deadline, most)
        self.graph.adopt(time.monotonic() + _GRAPH_RACE_SHARE * (self.deadline - now))
        if self.graph.best.skipped != self.model.skipped:
            self._take_up(self.graph.best)

    def _checked_defaults(self, uses: Sequence[KernelUse], deadline: float) -> Kernels:
        """A new graph's kernels are to run in this process, so a worker tries each first."""
        calls = [self.setting.call(jobs.build_and_check, use.source) for use in uses]
        # Each does the work of some of the present kernels.
        limit = sum(_build_limit(task) + _bench_limit(task, True) for task in self.tasks)
        results = dict(self.workers.run(calls, [limit] * len(calls), deadline))
        for position in range(len(uses)):
            result = results.get(position, Fault(faults.ABANDONED, "time ran out"))
            if isinstance(result, Fault):
                raise CandidateError(result)
        return {use.source.key: results[position] for position, use in enumerate(uses)}

    def _new_tasks(self) -> list[Task]:
        nbytes, tasks = self.model.nbytes, []
        measured = {} if self.target.is_estimated else self._time_untuned()
        between = min(nbytes, 2 * self.peaks.cache_bytes)
        for key, tunable in self.model.kernels.items():
            use, cold = tunable.use, tunable.cold_arguments
            wide_rate = self.peaks.for_products_in(tunable.default.code)
            roofline = roofline_of(use, self.peaks, cold, nbytes, wide_rate)
            seconds = measured[key] / use.calls if measured else None
            rough = seconds or roofline.seconds or use.bytes / self.peaks.bytes_per_second
            workload = Workload(use.source, tunable.default, rough, cold, between)
            tasks.append(Task(use, key_of(use.source, self.builder), workload, roofline))
            tasks[-1].default_seconds = seconds
        return tasks

    def _time_untuned(self) -> dict[str, float]:
        untuned = LinkedModel(self.model, {})
        runs, enough = [untuned.time()], time.monotonic() + 0.5
        while len(runs) < 4 or (len(runs) < 30 and time.monotonic() < enough):
            runs.append(untuned.time())
        return {key: statistics.median(run[key] for run in runs[1:]) for key in runs[0]}

    def _recall(self) -> None:
        """Resume each task from the database's trials and record for its kernel."""
        records = {record.key: record for record in self.database.records(target=self.target.name)}
        sources = [task.use.source for task in self.tasks if task.key in records]
        built = recorded_kernels(sources, self.builder, self.database.path)
        for task in self.tasks:
            task.resume(self.database.trials(**task.key._asdict(), revision=task.revision))
            task.is_skipped = task not in self.selected
            if not (record := records.get(task.key)):
                continue
            task.is_skipped |= self.settings.skips_tuned and record.revision == task.revision
            kernel = built.get(task.key.kernel)
            if kernel and script_of(kernel) == record.script:
                ratio = record.seconds / record.default_seconds
                task.incumbent = replace(
                    task.default, built=kernel, choices=record.choices, ratio=ratio
                )

    def _new_pool(self) -> Pool:
        executor = self.settings.executor
        if not is_dask(executor):
            return LocalPool() if executor is None else ExecutorPool(executor)
        probe = pickle.dumps(self.setting.call(jobs.probe))
        return DaskPool(executor, sandbox.Job(probe, False, HANG_SECONDS, math.inf), self.deadline)

    def _estimate_defaults(self) -> None:
        work = [(task, task.default.built) for task in self.tasks]
        for position, timing in self._on_bench(jobs.measure, work, self.deadline):
            if isinstance(timing, Timing):
                self.tasks[position].default_seconds = timing.seconds

    def _rebuild_earlier_finalists(self) -> None:
        """The best trials of a run that was cut short have yet to be raced."""
        best = [
            (task, trial)
            for task in self.tasks
            for trial in sorted(task.trials, key=lambda trial: trial.ratio)[:_RESUMED_FINALISTS]
            if trial.ratio < WORTHWHILE * task.incumbent.ratio and not task.is_skipped
            if trial.choices != task.incumbent.choices
        ]
        best.sort(key=lambda pair: -pair[0].gain(pair[1].ratio))
        now = time.monotonic()
        deadline = now + (self.deadline - now) * (_RESUMING_SHARE if self._may_search() else 0.5)
        results = self._build([(task, trial.decisions) for task, trial in best], deadline)
        rebuilt = [(*best[i], built) for i, built in results if not isinstance(built, Fault)]
        candidates = [
            (t, Candidate(built, trial.choices, trial.ratio, None)) for t, trial, built in rebuilt
        ]
        checking = now + 2 * (deadline - now)
        for task, candidate in (
            candidates if self.target.is_estimated else self._check(candidates, checking)
        ):
            task.consider(candidate)
        if self.target.is_estimated:
            self.winners.check_all(self.deadline)

    def _may_search(self) -> bool:
        return self._trials_left() > 0 and has_room_to_gain(self.selected)

    def _trials_made(self) -> int:
        return self.graph.trials + sum(len(task.trials) - task.resumed for task in self.tasks)

    def _trials_left(self) -> float:
        most = self.settings.trials
        return math.inf if most is None else most - self._trials_made()

    def _next_shares(self) -> Mapping[Task, int]:
        if not self._may_search() or time.monotonic() >= self._search_deadline():
            return {}
        # A round is timed only when all of it is built, so the first ones are short.
        count = min(BUILDS_EACH * max(2, self.workers.slots), max(2, self._trials_made()))
        return share_out(self.tasks, int(min(count, self._trials_left())), by_headroom)

    def _search_deadline(self) -> float:
        budget = self.deadline - self.started
        if self.target.is_estimated:
            needed = self.winners.seconds_to_keep(self.workers.slots, _JUDGING_SHARE * budget)
        else:
            needed = racing.seconds_needed(self.model, self.tasks, budget)
            needed = min(needed, _JUDGING_SHARE * budget)
        return self.deadline - needed

    def _propose(self, shares: Mapping[Task, int]) -> list[tuple[Task, Trace]]:
        self.search.learn(self.history)
        tasks, calls = list(shares), []
        for task, count in shares.items():
            suggestions = self.search.suggestions(task, count)
            seed = self.search.rng.getrandbits(32)
            calls.append(
                self.setting.call(jobs.propose, task.use.source, task.space, suggestions, seed)
            )
        candidates, limits = [], list(map(_build_limit, tasks))
        for position, found in self.workers.run(calls, limits, self._search_deadline()):
            task = tasks[position]
            if isinstance(found, Fault):
                self._tell(task, pickle.loads(found.note) if found.note else (), found)
                continue
            for trace in found.pruned:
                task.mark_tried(trace)
            task.pruned += len(found.pruned)
            candidates += [(task, trace) for trace in found.feasible]
        return candidates

    def _try(self, candidates: Sequence[tuple[Task, Trace]]) -> None:
        """Build all, and only then time them: a build beside a timing would spoil it."""
        deadline, ready = self._search_deadline(), []
        for position, built in self._build(candidates, deadline):
            if isinstance(built, Fault):
                self._tell(*candidates[position], built)
            else:
                ready.append((*candidates[position], built))
        work = [(task, built) for task, _, built in ready]
        for position, result in self._on_bench(jobs.measure, work, deadline):
            task, trace, built = ready[position]
            self._tell(task, trace, result, built)

    def _tell(
        self, task: Task, trace: Trace, result: Timing | Fault, built: BuiltKernel | None = None
    ) -> None:
        self.history.append(task.tell(trace, result, built))
        self.database.add_trials(self.history[-1:])

    def _build(
        self, candidates: Sequence[tuple[Task, Trace]], deadline: float
    ) -> Iterator[tuple[int, BuiltKernel | Fault]]:
        call = self.setting.call
        calls = [call(jobs.build, task.use.source, choices_of(t)) for task, t in candidates]
        return self.workers.run(calls, [_build_limit(task) for task, _ in candidates], deadline)

    def _on_bench(
        self, job: Callable[..., Any], work: Sequence[tuple[Task, BuiltKernel]], deadline: float
    ) -> Iterator[tuple[int, Any]]:
        calls = [self.setting.call(job, task.workload, built) for task, built in work]
        is_timing = not self.target.is_estimated
        limits = [_bench_limit(task, is_timing) for task, _ in work]
        return self.workers.run(calls, limits, deadline, is_timing)

    def _check(
        self, candidates: Sequence[tuple[Task, Candidate]], deadline: float
    ) -> list[tuple[Task, Candidate]]:
        """The candidates that prove right by `deadline`. A wrong one's trial is marked failed."""
        passed = []
        work = [(task, candidate.built) for task, candidate in candidates]
        for position, result in self._on_bench(jobs.check, work, deadline):
            task, candidate = candidates[position]
            if isinstance(result, Fault):
                self.database.add_trials([task.disqualify(candidate, result)])
            else:
                passed.append((task, replace(candidate, checked=result)))
        return passed

    def _judge(self) -> racing.Verdict:
        if self.target.is_estimated:
            self.winners.check_all(self.deadline)
            return self.winners.verdict()
        with self._machine_alone():
            return racing.judge(self.model, self.tasks, self.deadline, self.peaks.cache_bytes)

    def _adopt(self, picks: racing.Picks) -> None:
        self.database.adopt(
            TuningRecord(
                key=task.key,
                revision=task.revision,
                name=task.use.source.name,
                choices=dict(candidate.choices),
                script=script_of(candidate.built),
                seconds=task.default_seconds * candidate.ratio,
                default_seconds=task.default_seconds,
                measured=not self.target.is_estimated,
                adopted=time.time(),
            )
            for task, candidate in picks.items()
            if task.default_seconds and (task.trials or task.incumbent is not task.default)
            if not task.is_skipped
        )

    def _report(self, verdict: racing.Verdict | None = None) -> Report:
        elapsed, measured = time.monotonic() - self.started, not self.target.is_estimated
        graph = GraphReport(self.graph.trials, tuple(sorted(self.model.skipped)), self.graph.ratio)
        if verdict is None:
            tasks = [TaskReport.of(task, None) for task in self.selected]
            return Report(tasks, measured, elapsed, graph=graph)
        is_cut_short = has_room_to_gain(self.selected)
        tasks = [
            TaskReport.of(task, verdict.picks.get(task, task.incumbent), is_cut_short)
            for task in self.selected
        ]
        before = verdict.untuned_seconds and verdict.untuned_seconds / graph.ratio
        after = verdict.tuned_seconds
        return Report(tasks, measured, elapsed, before, after, verdict.remark, graph)

    def _machine_alone(self) -> contextlib.AbstractContextManager[None]:
        # Another tuner's job ends within its limit. If it holds on longer, that tuner is suspended.
        patience = min(self.deadline, time.monotonic() + HANG_SECONDS)
        return sandbox.machine_lock(True, lambda: time.monotonic() < patience)


def _build_limit(task: Task) -> float:
    return HANG_SECONDS + len(task.default.built.code.code) / _SLOWEST_BUILD


def _bench_limit(task: Task, is_timing: bool) -> float:
    """The seconds before a job has hung. They allow for torch's evaluation of the kernel."""
    runs = (
        _RUNS_IN_A_JOB * task.workload.seconds
        if is_timing
        else _SLOWEST_EMULATION * emulating.rough_seconds(task)
    )
    return HANG_SECONDS + task.use.bytes / _SLOWEST_EVALUATION + runs
