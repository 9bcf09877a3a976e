"""Run with `lit test/lit`. FileCheck and split-file come from the llvm-testing-tools wheel."""

import os
import sysconfig
from pathlib import Path

import lit.formats

config = globals()["config"]  # lit runs this file with `config` already set.
here = Path(__file__).parent

config.name = "mlirpipe"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["Inputs"]
config.test_source_root = str(here)
config.test_exec_root = str(here.parents[1] / "build" / "lit")
config.substitutions.append(("%plugin", f"--load-pass-plugin='{here / 'Inputs' / 'plugin.py'}'"))
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
config.environment["PYTHONPATH"] = str(here.parents[1])  # This checkout, whichever is installed.
config.environment["MLIRPIPE_CACHE_DIR"] = os.path.join(config.test_exec_root, "cache")
