from pathlib import Path
from typing import NamedTuple

import pytest

from mlirpipe.cli.opt.driver import run


class Result(NamedTuple):
    status: int
    out: bytes
    err: str


@pytest.fixture
def plugin():
    return f"--load-pass-plugin={Path(__file__).parents[2] / 'test/lit/Inputs/plugin.py'}"


@pytest.fixture
def opt(tmp_path, monkeypatch, capfdbinary):
    """Runs mlirpipe-opt in this process on `source`, saved as in.mlir in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(source, *arguments, name="in.mlir"):
        Path(name).write_bytes(source.encode() if isinstance(source, str) else source)
        capfdbinary.readouterr()
        status = run([name, *arguments])
        out, err = capfdbinary.readouterr()
        return Result(status, out, err.decode())

    return call
