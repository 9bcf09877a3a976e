"""Saving, copying and caching where the file system is not friendly."""

import copy
import gc
import os
import pickle
import pwd
import random
import signal
import stat
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from eager import assert_same, check
from torch import nn

import mlirpipe
from mlirpipe.compiler import cache
from mlirpipe.errors import InputError
from mlirpipe.records.database import Database
from mlirpipe.records.folder import NOWHERE, cache_folder
from mlirpipe.runtime.files import replacing as files

TESTS = Path(__file__).parent.parent
NOBODY = 54321


def load_fixture(target="cpu"):
    path = TESTS / "report" / "fixtures" / f"v1-{target}.mlp"
    return mlirpipe.load(path, emulate=target != "cpu")


def call(program):
    """Its result depends on how many calls came before."""
    return program(torch.tensor([3, 0, 6]), scale=0.5)


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_starts_from_the_same_state_and_keeps_its_own(duplicate, target):
    original = load_fixture(target)
    call(original)
    with torch.inference_mode():
        other = duplicate(original)
    expected = [call(original), call(original)]
    del original
    assert_same([call(other), call(other)], expected)


def test_a_dropped_program_is_freed_at_once():
    gc.disable()
    try:
        loaded = load_fixture()
        call(loaded)
        plan = loaded._saved.programs[0].plans[0]
        references = weakref.ref(loaded), weakref.ref(plan)
        del loaded, plan
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.fixture
def umask():
    before = os.umask(0o027)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_save_keeps_the_mode_of_what_it_replaces(has_nameless_files, tmp_path, umask, monkeypatch):
    if not has_nameless_files:
        monkeypatch.setattr(files, "_open_nameless", lambda _: None)
    loaded, path = load_fixture(), tmp_path / "modèle.mlp"
    loaded.save(path)
    assert mode(path) == 0o640
    for wanted in (0o600, 0o666):
        path.chmod(wanted)
        loaded.save(path)
        assert mode(path) == wanted
    assert list(tmp_path.iterdir()) == [path]
    assert_same(call(mlirpipe.load(path)), call(loaded))


def test_a_kill_while_writing_leaves_only_the_old_file(tmp_path):
    (path := tmp_path / "model.mlp").write_bytes(b"old")
    if os.fork() == 0:
        with files.replacing(path) as file:
            file.write(bytes(1 << 20))
            os.kill(os.getpid(), signal.SIGKILL)
    os.wait()
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == {path: b"old"}


def test_the_cache_obeys_the_umask_and_drops_what_was_used_longest_ago(
    tmp_path, umask, monkeypatch
):
    monkeypatch.setenv("MLIRPIPE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "LIMIT_BYTES", 50_000)
    cache.write("favourite", b"kept")
    for number in range(200):
        cache.write(str(number), bytes(1000))
        os.utime(cache._path(str(number), "kernels"), (number, number))
        os.utime(cache._path("favourite", "kernels"), (0, 0))
        assert cache.read("favourite") == b"kept"
        entries = list((tmp_path / "kernels").iterdir())
        assert sum(entry.stat().st_size for entry in entries) <= cache.LIMIT_BYTES
    assert cache.read("0") is None and cache.read("170") == bytes(1000)
    assert {mode(entry) for entry in entries} == {0o640}


@pytest.fixture(params=["no home", "a file in the way"])
def no_cache(request, tmp_path, monkeypatch):
    def unknown(uid):
        raise KeyError(uid)

    monkeypatch.chdir(tmp_path)
    if request.param == "no home":
        for name in ("MLIRPIPE_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(pwd, "getpwuid", unknown)
    else:
        monkeypatch.setenv("MLIRPIPE_CACHE_DIR", f"{__file__}/cache")
    yield
    assert not list(tmp_path.iterdir())


def test_compiling_and_profiling_need_no_cache(no_cache, monkeypatch):
    from mlirpipe.schedule.target import Peaks
    from mlirpipe.tuning.measuring import peaks

    measured = Peaks(1e11, 1e11, 1e10, 1e11, 1 << 20, True)
    monkeypatch.setattr(peaks, "_measure", lambda *_: (measured, True))
    monkeypatch.setattr(peaks, "_of_cpu", peaks._of_cpu.__wrapped__)
    model, x = nn.Linear(7, 3), torch.randn(5, 7)
    assert "linear" in check(model, x).profile(x).to_text().lower()
    for options in ({}, {"freeze": True}):
        torch._dynamo.reset()
        with torch.no_grad():
            assert_same(torch.compile(model, backend="mlirpipe", options=options)(x), model(x))


def test_tuning_with_no_cache_asks_for_a_database(no_cache):
    with pytest.raises(InputError, match=r"database=.*MLIRPIPE_CACHE_DIR"):
        mlirpipe.tune(nn.Linear(7, 3), (torch.randn(5, 7),), trials=1)


def test_a_folder_that_may_not_be_entered_is_no_cache(tmp_path, monkeypatch):
    (tmp_path / "shut").mkdir(mode=0)
    monkeypatch.setenv("MLIRPIPE_CACHE_DIR", str(tmp_path / "shut" / "cache"))
    if os.fork() == 0:
        with suppress(OSError):
            os.setuid(NOBODY)  # Root may enter anything.
        os._exit(cache_folder() != NOWHERE)
    assert os.wait()[1] == 0
    (tmp_path / "shut").rmdir()


def test_a_failure_is_reported_where_no_reproducer_can_be_written(monkeypatch):
    from torch_mlir import ir

    from mlirpipe.mlir.context import new_context

    def failing(module):
        raise ValueError("the real cause")

    module = ir.Module.parse("module {}", new_context())
    monkeypatch.setattr(tempfile, "tempdir", str(NOWHERE))
    with pytest.raises(mlirpipe.Error, match="the real cause") as caught:
        mlirpipe.Pipeline(failing).run(module, remake_input=lambda: module)
    assert "No reproducer" in caught.value.__notes__[0]


def test_any_damage_to_a_database_is_an_input_error(tmp_path):
    whole = (TESTS / "tuning" / "fixtures" / "version-1.db").read_bytes()
    used, chance = [place for place, byte in enumerate(whole) if byte], random.Random(0)
    database, refused = Database(tmp_path / "damaged.db"), 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[chance.choice(used)] = chance.choice([0, 0xFF, chance.randrange(256)])
        database.path.write_bytes(damaged)
        try:
            assert all(trial.ratio > 0 for trial in database.trials())
            database.records()
            database.merge([])
        except InputError as error:
            refused += str(database.path) in str(error)
    assert refused > 100
