"""Whatever a candidate does, it is recorded with its reason and the tuner goes on."""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import mlirpipe
from mlirpipe.cli import options
from mlirpipe.cli.main import main
from mlirpipe.records.database import Database
from mlirpipe.tuning import session
from mlirpipe.tuning.workers import sandbox

from . import schedules
from .schedules import before_the_default, elementwise, operands, with_faults


def tune_with(faults, database):
    pipeline = with_faults(*faults)
    report = mlirpipe.tune(
        elementwise, operands(), budget=None, database=database, pipeline=pipeline
    )
    compiled = mlirpipe.compile(elementwise, operands(), database=database, pipeline=pipeline)
    torch.testing.assert_close(compiled(*operands()), elementwise(*operands()))
    (task,) = report.tasks
    assert task.status == "all failed"
    assert task.choices == {}
    assert task.best_seconds == task.default_seconds
    stored = {t.choices["fault"]: (t.outcome, t.reason) for t in Database(database).trials()}
    assert stored == {f.choices["fault"]: (f.kind, f.reason) for f in task.failures}
    return stored


def test_crashes_errors_and_wrong_results_are_recorded(database):
    expected = {
        schedules.CRASHES: ("crashed", "Segmentation fault"),
        schedules.CRASHES_IN_BUILD: ("crashed", "Aborted"),
        schedules.KERNEL_TRAPS: ("crashed", "Illegal instruction"),
        schedules.RAISES: ("failed", "no such luck"),
        schedules.EXHAUSTS_MEMORY: ("out of memory", "MemoryError"),
        schedules.WRONG: ("wrong", "a result is off by"),
    }
    stored = tune_with(expected, database)
    assert stored.keys() == expected.keys()
    for fault, (kind, words) in expected.items():
        assert stored[fault][0] == kind, stored[fault]
        assert words in stored[fault][1]


@pytest.mark.slow
def test_a_schedule_or_a_kernel_that_hangs_is_stopped(database, monkeypatch):
    monkeypatch.setattr(session, "HANG_SECONDS", 4)
    stored = tune_with([schedules.HANGS, schedules.KERNEL_HANGS], database)
    assert [kind for kind, _ in stored.values()] == ["timed out"] * 2


def test_each_job_has_the_time_limit_of_its_own_kernel(database, monkeypatch):
    def model(x, y):
        return elementwise(x, y), elementwise(x[:1], y[:1]).exp()

    def attend(job, stop):
        if job.is_timing:
            workload, _ = pickle.loads(job.call).args[2]
            limits[workload.source.graph().results[0].size] = job.limit_seconds
        return run(job, stop)

    limits, run = {}, sandbox.attend
    monkeypatch.setattr(sandbox, "attend", attend)
    pipeline = before_the_default("scalar-by-default")
    mlirpipe.tune(model, operands(960), budget=None, database=database, pipeline=pipeline)
    assert session.HANG_SECONDS < limits[208] < limits[960 * 208]


def test_the_command_fails_when_every_trial_does(database, tmp_path, monkeypatch, capsys):
    source = tmp_path / "model.mlir"
    source.write_text(str(mlirpipe.import_model(elementwise, operands())))
    monkeypatch.setattr(options, "pipeline_of", lambda _: with_faults(schedules.WRONG))
    for _first_and_resumed in range(2):
        assert main(["tune", str(source), "--database", str(database)]) == 1
        printed = capsys.readouterr()
        assert "Every trial failed" in printed.out
        assert "error: every trial failed" in printed.err


def test_the_budget_ends_a_hang_and_blames_no_candidate(database, monkeypatch):
    monkeypatch.setattr(session, "HANG_SECONDS", 900)
    pipeline = with_faults(schedules.HANGS)
    report = mlirpipe.tune(elementwise, operands(), budget=3, database=database, pipeline=pipeline)
    assert report.tasks[0].status == "out of budget"
    assert Database(database).trials() == []


@pytest.mark.parametrize(
    ("pipeline", "status"),
    [
        (lambda: before_the_default("nothing-else-allowed"), "no choices"),
        (lambda: with_faults(), "no choices"),
        (lambda: with_faults(schedules.WRONG), "all failed"),
    ],
    ids=["all pruned", "no options", "all wrong"],
)
def test_a_task_with_no_usable_candidate_leaves_the_others_to_be_tuned(pipeline, status, database):
    def model(x, y):
        return elementwise(x, y), x.sum(-1)

    report = mlirpipe.tune(model, operands(), budget=None, database=database, pipeline=pipeline())
    tasks = {task.name.partition("_")[0]: task for task in report.tasks}
    assert (tasks["elementwise"].status, tasks["elementwise"].choices) == (status, {})
    assert not report.all_failed
    assert tasks["reduction"].trials > len(tasks["reduction"].failures) == 0


def test_a_worker_that_takes_too_much_memory_is_stopped(monkeypatch):
    monkeypatch.setattr(sandbox, "MEMORY_SHARE", 1e-6)
    job = sandbox.Job(pickle.dumps(functools.partial(time.sleep, 60)), False, 60, 600)
    assert sandbox.attend(job).kind == "out of memory"


def test_tuning_goes_on_after_all_workers_are_killed(database):
    job = sandbox.Job(pickle.dumps(os.getppid), False, 60, 600)
    server = psutil.Process(pickle.loads(sandbox.attend(job)))
    server.kill()
    pipeline = before_the_default("scalar-by-default")
    report = mlirpipe.tune(
        elementwise, operands(), budget=None, database=database, pipeline=pipeline
    )
    assert report.tasks[0].trials == 2
    assert all(failure.kind == "crashed" for failure in report.tasks[0].failures)


UNGUARDED_SCRIPT = """
import sys
import mlirpipe
from tuning.schedules import before_the_default, elementwise, operands
from mlirpipe.tuning.search import task
task._NEAR = float("inf")
pipeline = before_the_default("many-knobs")
mlirpipe.tune(elementwise, operands(), budget=900, database=sys.argv[1], pipeline=pipeline)
"""


@pytest.mark.parametrize(
    "how",
    [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)],
    ids=["ctrl-c", "kill"],
)
def test_a_tuner_that_is_stopped_leaves_no_process_and_is_resumed(how, database, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    store = Database(database).create()
    tuner = subprocess.Popen(
        [sys.executable, script, database],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent)},
        stderr=subprocess.DEVNULL,
        # A shell that runs the tests in the background has it ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        while not any(trial.choices["lanes"] > 1 for trial in store.trials()):
            assert tuner.poll() is None
            time.sleep(0.1)
        workers, before = psutil.Process(tuner.pid).children(recursive=True), store.trials()
        tuner.send_signal(how)
        assert tuner.wait(120) == -how
    finally:
        tuner.kill()
    assert workers
    while any(map(is_alive, workers)):
        time.sleep(0.1)

    kept = store.trials()
    assert kept[: len(before)] == before
    pipeline = before_the_default("many-knobs")
    report = mlirpipe.tune(
        elementwise, operands(), budget=None, trials=3, database=database, pipeline=pipeline
    )
    assert len(store.trials()) == len(kept) + 3, "no candidate is tried twice"
    assert report.tasks[0].choices["lanes"] > 1


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
