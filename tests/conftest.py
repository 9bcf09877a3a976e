"""Keeps the tests out of the user's cache folder, and runs their programs from the cache."""

import gc
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest


def pytest_configure(config):
    # Workers inherit these, so they share the kernels that they compile.
    if hasattr(config, "workerinput"):
        return
    folder = tempfile.TemporaryDirectory(prefix="mlirpipe-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["MLIRPIPE_CACHE_DIR"] = folder.name
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder.name}/torch"
    # With several workers there are more threads than cores, and one that spins holds up the rest.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_finish():
    # The imported libraries are many objects, which every full collection would walk.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    import torch  # Not at the top: OpenMP reads its settings when torch is imported.

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def compiled_and_read_back(request):
    """Each program is compiled and put in the cache, and the test gets what is read from there.

    Tests plant faults in the compiler and count its work, so none may find an older entry.
    """
    if "program_cache" in request.fixturenames:
        yield
        return
    from mlirpipe.compiler import program_cache, variants

    class Entry(program_cache._Entry):
        def read(self):
            built = variants.build_program(self._graph, self._compiler)
            self.write(built, self._compiler.store._usage)
            return super().read() or built

    stored = {}
    shelf = SimpleNamespace(
        read=lambda key, _shelf: stored.pop(key, None),
        write=lambda key, payload, _shelf: stored.update({key: payload}),
    )
    with mock.patch.multiple(program_cache, _Entry=Entry, cache=shelf):
        yield


@pytest.fixture
def program_cache(tmp_path, monkeypatch):
    """The cache of whole programs as users have it, in an empty folder."""
    kernels = Path(os.environ["MLIRPIPE_CACHE_DIR"], "kernels")
    kernels.mkdir(exist_ok=True)
    (tmp_path / "kernels").symlink_to(kernels)
    monkeypatch.setenv("MLIRPIPE_CACHE_DIR", str(tmp_path))
    return tmp_path / "programs"
