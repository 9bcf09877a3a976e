"""Kernels on disk: reused by structure, rebuilt when damaged, and shared among processes."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from eager import check
from torch import nn

import mlirpipe
from mlirpipe.compiler import cache
from mlirpipe.compiler.building import KernelBuilder
from mlirpipe.cpu.target import CpuTarget


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """The kernels that the cache did not have."""
    monkeypatch.setenv("MLIRPIPE_CACHE_DIR", str(tmp_path / "caché"))
    built, start = [], KernelBuilder.start

    def counted(builder, source, choices):
        built.append(source.name)
        return start(builder, source, choices)

    monkeypatch.setattr(KernelBuilder, "start", counted)
    return built


def check_a_layer(name="layer"):
    model = nn.Sequential()
    model.add_module(name, nn.Linear(19, 23))
    return check(model, torch.randn(5, 19))


def test_names_and_weights_are_no_part_of_the_key(builds):
    check_a_layer("first")
    assert check_a_layer("second").kernels[0].scopes == ("second",)
    assert len(builds) == 1


def test_another_cpu_or_compiler_builds_again(builds, monkeypatch):
    check_a_layer()
    monkeypatch.setattr("mlirpipe.compiler.cache.COMPILER_VERSION", "another")
    check_a_layer()
    monkeypatch.setattr(
        "mlirpipe.compiler.targets.resolve", lambda *_, **__: CpuTarget("x86-64-v2")
    )
    check_a_layer()
    assert len(builds) == 3


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-99] + b"A" + b[-98:][::-1]]
)
def test_a_damaged_entry_is_rebuilt(damage, builds, tmp_path):
    check_a_layer()
    (entry,) = (tmp_path / "caché" / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    check_a_layer()
    check_a_layer()
    assert len(builds) == 2


def test_a_folder_that_cannot_be_written_only_costs_time(builds, tmp_path):
    (tmp_path / "caché").mkdir()
    (tmp_path / "caché" / "kernels").write_text("a file")
    check_a_layer()
    assert len(builds) == 1


@pytest.mark.slow
def test_processes_that_race_for_an_entry_leave_a_whole_one(builds):
    program = """if True:
        import sys, torch, mlirpipe
        model, x = torch.nn.Linear(19, 23), torch.randn(5, 19)
        torch.export.export(model, (x,))
        print(flush=True), sys.stdin.read()
        torch.testing.assert_close(mlirpipe.compile(model, (x,))(x), model(x))
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(2)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    assert [racer.wait() for racer in racers] == [0, 0]
    assert check_a_layer().kernels and not builds


def test_a_users_pass_is_never_served_from_the_cache(builds):
    @mlirpipe.register_pass("test-cache-nothing")
    def nothing(module):
        """Its code could have changed since the last compile."""

    pipeline = mlirpipe.Pipeline.default("cpu")
    pipeline = pipeline[:-1] + mlirpipe.Pipeline.parse("test-cache-nothing") + pipeline[-1:]
    for _ in range(2):
        check(torch.relu, torch.randn(9), options={"pipeline": pipeline})
    assert len(builds) == 2


def test_an_edit_of_any_module_changes_the_compilers_version(tmp_path, monkeypatch):
    package = tmp_path / "mlirpipe"
    shutil.copytree(Path(mlirpipe.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    monkeypatch.setattr(cache, "__file__", str(package / "compiler" / "cache.py"))
    versions = [cache._hash_the_compiler()]
    for name in ("runtime/program/plan.py", "errors.py", "index_ir/index.py"):
        with (package / name).open("a") as source:
            source.write("\n")
        versions.append(cache._hash_the_compiler())
    assert len(set(versions)) == 4
