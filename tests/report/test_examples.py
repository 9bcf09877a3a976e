"""Each example runs, and checks its own results."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
PRINTS = {
    "compile_and_profile.py": "blocks.1.mlp",
    "gpu_without_a_gpu.py": "mma.sync",
    "save_and_load.py": "<mlirpipe.Loaded Sequential",
    "train_with_torch_compile.py": "Backward: Delegated",
    "tune_and_reuse.py": "transform.named_sequence",
    "upstream_gpu_matmul.py": "bank conflicts",
}


@pytest.mark.parametrize(
    "name", sorted({path.name for path in EXAMPLES.glob("*.py")} - {"models.py"})
)
def test_example(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    # The benchmarks have a module of the same name.
    monkeypatch.delitem(sys.modules, "models", raising=False)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    sys.modules.pop("models", None)
    assert PRINTS[name] in capsys.readouterr().out
