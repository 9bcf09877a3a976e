"""Prints diagnostics as LLVM's tools do: the place, the message, the source line and a caret."""

import linecache
import sys
import traceback

from mlirpipe.cli.opt.source import Source
from mlirpipe.errors import Error
from mlirpipe.mlir.diagnostics import Diagnostic
from mlirpipe.mlir.locations import Origin

_LONGEST_LINE = 240
_PLUMBING = {
    *("contextlib", "importlib._bootstrap", "importlib._bootstrap_external"),
    *("mlirpipe.pipeline.runner", "mlirpipe.pipeline.registry", "mlirpipe.pipeline.plugins"),
}


class Printer:
    def __init__(self, source: Source) -> None:
        self._name = source.name
        self._lines = source.content.split("\n") if isinstance(source.content, str) else []

    def __call__(self, diagnostic: Diagnostic) -> None:
        origin = diagnostic.origin
        place = f"{origin.file}:{origin.line}:{origin.column}" if origin.file else "<unknown>:0"
        lines = [f"{place}: {diagnostic.severity}: {diagnostic.message}", *self._excerpt(origin)]
        if origin.scope is not None and diagnostic.severity != "note":
            lines.append(f"{place}: note: from {origin._replace(file=None)}")
        print(*lines, sep="\n", file=sys.stderr)
        for note in diagnostic.notes:
            if note.origin in (origin, Origin()):
                print(f"{place}: note: {note.message}", file=sys.stderr)
            else:
                self(note)

    def _excerpt(self, origin: Origin) -> list[str]:
        if origin.file == self._name:
            line = self._lines[origin.line - 1] if 0 < origin.line <= len(self._lines) else ""
        else:
            line = linecache.getline(origin.file or "", origin.line).rstrip("\n")
        if not line:
            return []
        # MLIR's columns count bytes.
        before = line.encode()[: max(origin.column - 1, 0)].decode(errors="ignore")
        start = max(len(before) - _LONGEST_LINE // 2, 0) if len(line) > _LONGEST_LINE else 0
        shown = line[start : start + _LONGEST_LINE]
        return [shown.expandtabs(), " " * len(before[start:].expandtabs()) + "^"]


def print_traceback(error: BaseException | None) -> None:
    """Show where a bug in Python code is, from the first frame that is not of our plumbing."""
    if error is None or isinstance(error, Error):
        return
    frames = error.__traceback__
    while frames is not None and frames.tb_next is not None:
        if frames.tb_frame.f_globals.get("__name__") not in _PLUMBING:
            break
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
