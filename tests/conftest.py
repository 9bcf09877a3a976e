"""Keeps the tests out of the user's cache folder."""

import os
import tempfile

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
