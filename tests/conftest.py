"""Keeps the tests out of the user's cache folder."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest


def pytest_configure(config):
    # Workers inherit these, so they share the kernels that they compile.
    if hasattr(config, "workerinput"):
        return
    folder = tempfile.TemporaryDirectory(prefix="mlirpipe-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ["MLIRPIPE_CACHE_DIR"] = folder.name
    # With several workers there are more threads than cores, and one that spins holds up the rest.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture(autouse=True)
def seeded():
    import torch  # Not at the top: OpenMP reads its settings when torch is imported.

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def compiler_always_runs(request):
    """Tests plant faults in the compiler and count its work, which a cached program would skip."""
    if "program_cache" in request.fixturenames:
        yield
        return
    with mock.patch("mlirpipe.compiler.program_cache._Entry", lambda *_: None):
        yield


@pytest.fixture
def program_cache(tmp_path, monkeypatch):
    """Turns on the cache of whole programs, in an empty folder."""
    kernels = Path(os.environ["MLIRPIPE_CACHE_DIR"], "kernels")
    kernels.mkdir(exist_ok=True)
    (tmp_path / "kernels").symlink_to(kernels)
    monkeypatch.setenv("MLIRPIPE_CACHE_DIR", str(tmp_path))
    return tmp_path / "programs"
