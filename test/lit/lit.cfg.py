"""Run with `lit test/lit`. FileCheck and split-file come from the llvm-testing-tools wheel."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))  # This checkout, whichever is installed.

from mlirpipe.lit import configure  # noqa: E402

config = globals()["config"]  # lit runs this file with `config` already set.
configure(config, __file__, "Inputs/plugin.py")
config.name, config.test_exec_root = "mlirpipe", str(ROOT / "build" / "lit")
config.environment["MLIRPIPE_CACHE_DIR"] = str(ROOT / "build" / "lit" / "cache")
