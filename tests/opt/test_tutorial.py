"""Follows docs/tutorial.md: saves each file that it shows, and runs the rest in one session."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TUTORIAL = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


def statement(language, text):
    """Python that does what the reader is to do with a block."""
    if language == "sh":
        shell = ["bash", "-e", "-o", "pipefail", "-c", text]
        return f"__import__('subprocess').run({shell!r}, check=True)"
    if file := re.match(r"(?:#|//) ([\w.]+\.\w+)", text):
        return f"__import__('pathlib').Path({file[1]!r}).write_text({text!r})"
    return text


def test_tutorial(tmp_path):
    blocks = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", TUTORIAL)
    (tmp_path / "session.py").write_text("\n".join(statement(*block) for block in blocks))
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "-u", "session.py"],
        cwd=tmp_path,
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr

    def numbers(label):
        line = re.search(rf"(?m)^{label}: (.*)", done.stdout)[1]
        return [float(word) for word in line.split() if word != "to"]

    assert "has 1 call, in encoder.layer.0.intermediate.dense" in done.stdout
    before, after = numbers("loss")
    assert after < before
    assert numbers("C") == pytest.approx(numbers("Python"), abs=1e-5)
    assert re.search(r"PASS: .* :: divide\.mlir", done.stdout)


def test_its_op_is_the_one_that_is_tested_and_timed():
    assert (ROOT / "examples/pool.mlir").read_text() in TUTORIAL
