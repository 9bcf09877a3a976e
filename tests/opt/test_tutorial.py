"""Follows docs/tutorial.md: saves each file that it shows, and runs each command."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


def test_tutorial(tmp_path):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "MLIRPIPE_CACHE_DIR": str(tmp_path / "cache")}
    printed = ""
    for language, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", TUTORIAL.read_text()):
        if language != "sh":
            (tmp_path / text.split()[1]).write_text(text)
            continue
        shell = ["bash", "-e", "-o", "pipefail", "-c", text]
        done = subprocess.run(shell, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, text + done.stdout + done.stderr
        printed += done.stdout
    assert "PASS: my passes :: divide.test" in printed
