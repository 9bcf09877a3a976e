"""A long compile says on a terminal what it is doing, and says nothing anywhere else."""

import os
import pty
import sys
import time

import pytest
import torch

import mlirpipe
from mlirpipe import progress
from mlirpipe.compiler.building import KernelBuilder


@pytest.fixture
def compile_slowly(monkeypatch):
    start = KernelBuilder.start_cached
    monkeypatch.setattr(KernelBuilder, "start_cached", lambda *a: time.sleep(0.3) or start(*a))
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    return lambda: mlirpipe.compile(torch.relu, (torch.randn(9),))


def test_a_terminal_shows_each_kernel_and_is_left_clean(compile_slowly, monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setattr(os, "tcgetpgrp", lambda _: os.getpgrp())
    with open(terminal, "w") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", file)
        compile_slowly()
        print("end", file=file, flush=True)
        shown = b""
        while b"end" not in shown:
            shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert b"s] Compiling: kernel 1 of 1, elementwise_0\r" in shown
    assert shown.endswith(b"\r\x1b[Kend\r\n")


def test_a_file_gets_nothing(compile_slowly, capfd):
    compile_slowly()
    assert capfd.readouterr() == ("", "")
