"""What the tuner believes of its machine: a container's limits, and two kinds of core."""

import functools
import os
import pickle
import subprocess
import sys

import psutil
import pytest

from mlirpipe.cpu.machines import machine
from mlirpipe.tuning.workers import faults, resources, sandbox
from mlirpipe.tuning.workers.pool import LocalPool

MB = 1 << 20
V1 = "4:memory:/pod/box\n2:cpu,cpuacct:/pod/box\n1:name=systemd:/\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@pytest.fixture
def contain(tmp_path, monkeypatch):
    """Puts the process in control groups that have the given files, on a host of 16 cores."""

    def contain(membership, files):
        write(tmp_path, files | {"membership": membership.strip()})
        monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(resources, "_MOUNT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))

    return contain


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "max 100000"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
        ("0::/", {}, 16),
    ],
)
def test_there_are_no_more_builds_at_once_than_the_quota_has_cores(
    membership, files, cores, contain
):
    contain(membership, files)
    assert LocalPool().slots(is_timing=False) == cores


@pytest.mark.parametrize(
    ("membership", "names"),
    [
        ("0::/pod/box", ("pod/memory.max", "pod/memory.current", "inactive_file")),
        (
            V1,
            ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_memory_is_what_the_container_has_left(membership, names, contain):
    limit, usage, idle = names
    statistics = {f"{limit.partition('/')[0]}/memory.stat": f"anon 5\n{idle} {10 * MB}"}
    contain(membership, {limit: 100 * MB, usage: 70 * MB} | statistics)
    assert (resources.total_memory(), resources.available_memory()) == (100 * MB, 40 * MB)


def test_with_no_limit_memory_is_the_machines(contain):
    contain("0::/", {"memory.max": "max", "memory.current": MB})
    assert resources.total_memory() == psutil.virtual_memory().total


def test_a_job_that_takes_half_of_the_containers_memory_is_stopped(contain):
    contain("0::/", {"memory.max": 200 * MB, "memory.current": 0})
    call = functools.partial(eval, f"b'x' * {120 * MB}, __import__('time').sleep(600)")
    fault = sandbox.attend(sandbox.Job(pickle.dumps(call), False, 60, 600))
    assert fault.kind == faults.OUT_OF_MEMORY


def test_a_clusters_worker_loads_neither_torch_nor_mlir():
    program = "import sys, mlirpipe.tuning.workers.sandbox; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "torch_mlir"} & set(loaded)


def native_caches(monkeypatch, folder, sysconf):
    monkeypatch.setattr(machine, "_CACHES", folder)
    monkeypatch.setattr(os, "sysconf", lambda _: sysconf)
    found = machine.machine_named.__wrapped__(machine.NATIVE)
    return found.l1_bytes >> 10, found.l2_bytes >> 10


def test_caches_are_the_first_cores_whichever_the_process_started_on(tmp_path, monkeypatch):
    caches = [(1, "Data", "48K"), (1, "Instruction", "32K"), (2, "Unified", "1280K")]
    for number, facts in enumerate(caches):
        write(tmp_path / f"index{number}", dict(zip(("level", "type", "size"), facts, strict=True)))
    write(tmp_path / "index3", {"level": 3, "type": "Unified"})  # Some firmware gives no size.
    assert native_caches(monkeypatch, tmp_path, sysconf=2 * MB) == (48, 1280)


@pytest.mark.parametrize(
    ("sysconf", "sizes"), [(MB, (1024, 1024)), (0, (32, 1024)), (-1, (32, 1024))]
)
def test_caches_that_linux_does_not_list(sysconf, sizes, tmp_path, monkeypatch):
    assert native_caches(monkeypatch, tmp_path, sysconf) == sizes
