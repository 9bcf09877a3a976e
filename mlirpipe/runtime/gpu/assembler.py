"""Assembles PTX with NVIDIA's own assembler, which needs no GPU, to learn what a kernel uses."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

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
    try:
        from cuda.bindings import nvjitlink
    except ImportError as error:
        raise CompileError("assembling PTX needs `pip install mlirpipe[cuda]`") from error
    options = [f"-arch={arch}", "-verbose", "-no-cache", "-Xptxas=-v"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel.ptx")
        nvjitlink.complete(linker)
        return _read_report(_log(nvjitlink, linker, "info") + _log(nvjitlink, linker, "error"))
    except nvjitlink.nvJitLinkError as error:
        reason = _log(nvjitlink, linker, "error") or error
        raise CompileError(f"the PTX does not assemble for {arch}: {reason}") from None
    finally:
        nvjitlink.destroy(linker)


def _log(nvjitlink: Any, linker: int, kind: str) -> str:
    text = bytearray(getattr(nvjitlink, f"get_{kind}_log_size")(linker))
    getattr(nvjitlink, f"get_{kind}_log")(linker, text)
    return text.decode().strip("\0\n")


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
