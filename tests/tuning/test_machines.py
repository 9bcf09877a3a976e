"""Tuning on an executor, and on Dask workers that are real processes on 127.0.0.1."""

import functools
import itertools
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mlirpipe
from mlirpipe.cli.main import main
from mlirpipe.errors import InputError
from mlirpipe.records.database import Database
from mlirpipe.tuning.workers import sandbox

from .schedules import before_the_default, elementwise, operands
from .test_tune import MATMUL

distributed = pytest.importorskip("distributed")
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def tune_on(executor, database, trials):
    pipeline = before_the_default("many-knobs")
    options = {"budget": None, "trials": trials, "pipeline": pipeline, "executor": executor}
    (task,) = mlirpipe.tune(elementwise, operands(), database=database, **options).tasks
    assert (task.trials, task.failures) == (trials, ())
    assert len(Database(database).trials()) == trials


@pytest.fixture
def client():
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


def jobs_by_worker(client):
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


def test_a_timing_overlaps_no_other_job():
    def interval(is_timing):
        call = functools.partial(eval, "(t := __import__('time')).time(), t.sleep(0.05), t.time()")
        start, _, end = pickle.loads(
            sandbox.attend(sandbox.Job(pickle.dumps(call), is_timing, 60, 600))
        )
        return start, end, is_timing

    with ThreadPoolExecutor(4) as threads:
        intervals = sorted(threads.map(interval, [False, True, False, True] * 2))
    for first, second in itertools.combinations(intervals, 2):
        assert first[1] <= second[0] or not (first[2] or second[2])


def test_an_executor_is_used_and_left_running(database):
    with ThreadPoolExecutor(2) as executor:
        tune_on(executor, database, trials=3)
        assert executor._threads
        assert executor.submit(int).result() == 0


def test_this_machine_takes_over_from_a_broken_executor(database):
    executor = ThreadPoolExecutor(1)
    executor.shutdown()
    with pytest.warns(UserWarning, match="goes on without the executor"):
        tune_on(executor, database, trials=2)


@pytest.mark.slow
def test_a_cluster_shares_the_work_and_survives_a_killed_worker(client, database, tmp_path, capsys):
    pids, store, killed = client.run(os.getpid), Database(database).create(), []

    def kill_a_busy_worker():
        while not killed and client.status == "running":
            counts, busy = (
                jobs_by_worker(client),
                [a for a, on in client.processing().items() if on],
            )
            if busy and store.trials() and min(counts.values()) > 1:
                os.kill(pids[busy[0]], signal.SIGKILL)
                killed.append(busy[0])
            time.sleep(0.05)

    threading.Thread(target=kill_a_busy_worker, daemon=True).start()
    tune_on(client, database, trials=24)
    assert len(killed) == 1
    assert killed[0] not in client.nthreads()

    source, before = tmp_path / "matmul.mlir", sum(jobs_by_worker(client).values())
    source.write_text(MATMUL, encoding="utf-8")
    options = ["--trials", "2", "--budget", "900", "--database", str(database)]
    assert main(["tune", str(source), "--scheduler", client.scheduler.address, *options]) == 0
    assert "2 trials" in capsys.readouterr().out
    assert sum(jobs_by_worker(client).values()) > before


@two_cores
@pytest.mark.slow
def test_a_worker_with_too_few_cores_gets_no_job(client, database, request):
    def keep_to_one_core():
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [min(os.sched_getaffinity(0))])

    small, large = client.nthreads()
    client.run(keep_to_one_core, workers=[small])
    # Or the other could finish the run while this one is still importing torch.
    client.run(sandbox.attend, sandbox.Job(pickle.dumps(int), False, 60, 600))
    torch.set_num_threads(2)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    with pytest.warns(UserWarning, match="is not used: it has 1 of the 2 cores"):
        tune_on(client, database, trials=4)
    assert jobs_by_worker(client)[small] == 1, "only the question of what it is"

    client.retire_workers([large])
    with (
        pytest.warns(UserWarning),
        pytest.raises(InputError, match="no worker of the cluster matches"),
    ):
        tune_on(client, database, trials=4)
