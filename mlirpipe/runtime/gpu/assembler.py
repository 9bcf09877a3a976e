"""Assembles PTX with NVIDIA's own assembler, which needs no GPU, to learn what a kernel uses."""

import os
import re
import subprocess
import tempfile
from functools import cache, lru_cache
from typing import NamedTuple

from mlirpipe.errors import CompileError


class Resources(NamedTuple):
    registers: int
    spill_bytes: int
    """Stored to local memory for want of registers."""
    static_shared_bytes: int
    is_serialized: bool = False
    """Whether the assembler had to make each `wgmma` wait for the one before."""


@lru_cache(maxsize=1024)
def assemble(ptx: bytes, arch: str) -> dict[str, Resources]:
    """The assembler's report for each entry point. The driver assembles again when it loads."""
    with tempfile.NamedTemporaryFile(suffix=".ptx") as source:
        source.write(ptx)
        source.flush()
        command = [_ptxas(), f"-arch={arch}", "-v", "-o", os.devnull, source.name]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
    log = (done.stdout + done.stderr).replace(source.name, "kernel.ptx")
    if done.returncode:
        raise CompileError(f"the PTX does not assemble for {arch}: {log.strip()}")
    return _read_report(log)


@cache
def _ptxas() -> str:
    """Not nvJitLink, which makes relocatable code, in which `setmaxnreg` is ignored."""
    missing = CompileError("assembling PTX needs `pip install mlirpipe[cuda]`")
    try:
        from cuda.pathfinder import find_nvidia_binary_utility
    except ImportError as error:
        raise missing from error
    if not (path := find_nvidia_binary_utility("ptxas")):
        raise missing
    return str(path)


def _read_report(log: str) -> dict[str, Resources]:
    def number(unit: str, section: str) -> int:
        match = re.search(rf"(\d+) {unit}", section)
        return int(match[1]) if match else 0

    sections = re.split(r"Compiling entry function '([^']+)'", log)[1:]
    return {
        entry: Resources(
            number("registers", text),
            number("bytes spill stores", text),
            number("bytes smem", text),
            bool(re.search(rf"(serialized|injected).*'{re.escape(entry)}'", log)),
        )
        for entry, text in zip(sections[::2], sections[1::2], strict=True)
    }
