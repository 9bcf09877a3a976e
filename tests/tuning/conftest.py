import math
import tempfile

import pytest
import torch

from mlirpipe.tuning import racing
from mlirpipe.tuning.search import task
from mlirpipe.tuning.workers import sandbox


@pytest.fixture(autouse=True, scope="package")
def _own_machine(tmp_path_factory):
    """One thread, and a cache and a machine lock that no other tuner uses."""
    folder, threads = tmp_path_factory.mktemp("tuning"), torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLIRPIPE_CACHE_DIR", str(folder / "cache"))
        patch.setenv("TMPDIR", str(folder))
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setattr(tempfile, "tempdir", str(folder))
        patch.setattr(racing, "SPREAD_SECONDS", 0.1)
        torch.set_num_threads(1)
        yield
        torch.set_num_threads(threads)
        sandbox.children.retire()


@pytest.fixture(autouse=True)
def _no_stop_at_the_roofline(monkeypatch):
    """Or the number of trials would hang on how fast this machine happens to be."""
    monkeypatch.setattr(task, "_NEAR", math.inf)


@pytest.fixture
def database(tmp_path):
    return tmp_path / "tuning.db"
