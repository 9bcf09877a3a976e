"""A configuration of lit, for the tests of mlirpipe and of its plug-ins."""

import os
import shlex
import sysconfig
from pathlib import Path
from typing import Any

from lit.formats import ShTest


def configure(config: Any, file: str, *plugins: str) -> None:
    """Call it in `lit.cfg.py`, as `configure(config, __file__, "my_plugin")`.

    Each `.mlir` file outside a folder `Inputs` is then a test. `%plugin` loads `plugins`, which
    are names, or paths from the folder of `file`. What tests write goes to `Output` there.
    """
    folder = Path(file).resolve().parent
    found = (str(folder / each) if (folder / each).exists() else each for each in plugins)
    flags = shlex.join(f"--load-pass-plugin={each}" for each in found)
    config.name, config.test_format = folder.parent.name, ShTest()
    config.suffixes, config.excludes = [".mlir"], ["Inputs"]
    config.test_source_root, config.test_exec_root = str(folder), str(folder)
    config.substitutions.append(("%plugin", flags))
    # The tests get the commands of this environment and this mlirpipe, whatever else is installed.
    first = {"PATH": sysconfig.get_path("scripts"), "PYTHONPATH": str(Path(__file__).parents[1])}
    for name, path in first.items():
        config.environment[name] = os.pathsep.join(filter(None, [path, os.environ.get(name)]))
    config.environment["MLIRPIPE_CACHE_DIR"] = str(folder / "Output" / "cache")
