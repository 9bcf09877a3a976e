"""Helpers share the building of kernels, and nothing that they do can spoil or stall a compile."""

import gc
import os
import time

import pytest

from mlirpipe.compiler import all_cores
from mlirpipe.garbage import postponing_full_collections

JOBS = list(range(8))


def test_jobs_that_helpers_have_prepared_come_last(tmp_path):
    seen = []
    for job in all_cores.with_helpers(JOBS, lambda job: (tmp_path / str(job)).touch(), cores=3):
        while not any(tmp_path.iterdir()):
            time.sleep(0.01)
        seen.append((job, (tmp_path / str(job)).exists()))
    assert sorted(job for job, _ in seen) == JOBS
    assert seen[-1][1]


@pytest.mark.parametrize("fail", [lambda _: os.abort(), lambda _: 1 / 0, lambda _: time.sleep(600)])
def test_a_helper_that_fails_or_hangs_loses_no_job_and_is_gone(fail, monkeypatch):
    helpers, fork = [], all_cores.fork_quietly
    monkeypatch.setattr(all_cores, "_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(all_cores, "fork_quietly", lambda w: helpers.append(fork(w)) or helpers[-1])
    assert sorted(all_cores.with_helpers(JOBS, fail, cores=2)) == JOBS
    with pytest.raises(ProcessLookupError):
        os.kill(*helpers, 0)


def test_the_collectors_settings_come_back_after_an_error():
    before = gc.get_threshold()
    with pytest.raises(KeyError), postponing_full_collections(), postponing_full_collections():
        assert gc.get_threshold()[2] > before[2]
        raise KeyError
    assert gc.get_threshold() == before
