"""Where an op came from. In IR it is spelled `"scope"("aten op"("file":line:column))`."""

import sys
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir

from mlirpipe.errors import CompileError


class Origin(NamedTuple):
    """One source of an op. In hand-written IR, the name in `loc("name")` is the scope."""

    scope: str | None = None
    """As `named_modules()` spells it, so the model itself is "". A repeated call ends in `@N`."""
    op: str | None = None
    file: str | None = None
    line: int = 0
    column: int = 0
    text: str | None = None
    """The location as MLIR prints it, if the fields above do not say all of it."""

    def location(self) -> ir.Location:
        if self.text is not None:
            return parse_location(self.text)
        location = ir.Location.unknown()
        if self.file is not None:
            location = ir.Location.file(self.file, self.line, self.column)
        if self.scope is None:
            return location
        return ir.Location.name(self.scope, ir.Location.name(self.op or "", location))

    def __str__(self) -> str:
        parts = [self.op] if self.op else []
        if self.scope is not None:
            parts.append(f"in {self.scope or 'the model itself'}")
        if self.file is not None:
            parts.append(f"at {self.file}:{self.line}")
        return " ".join(parts) or "an unknown place"


class LocatedError(CompileError):
    """A compile error about one op. Pipelines report it as a diagnostic at that op's location."""

    def __init__(self, message: str, origin: Origin) -> None:
        super().__init__(message, origin)
        self.message, self.origin = message, origin

    def __str__(self) -> str:
        return f"{self.message} ({self.origin})"


def parse_location(text: str) -> ir.Location:
    """The bindings can parse a location only as part of an op."""
    return ir.Module.parse(f"module {{}} {text}").operation.location


def origins(location: ir.Location) -> list[Origin]:
    """The origins in a location; a fused one has several."""
    if isinstance(location, ir.UnknownLoc):
        return []
    if isinstance(location, ir.FusedLoc) and location.metadata is None:
        return list(dict.fromkeys(o for part in location.locations for o in origins(part)))
    origin = _described(location)
    with location.context:
        return [origin if origin.location() == location else origin._replace(text=str(location))]


def _described(location: ir.Location) -> Origin:
    if isinstance(location, ir.FileLineColLoc):
        return Origin(None, None, location.filename, location.start_line, location.start_col)
    if isinstance(location, ir.FusedLoc):
        return next(map(_described, location.locations), Origin())
    if isinstance(location, ir.CallSiteLoc):
        return _described(location.callee)
    if not isinstance(location, ir.NameLoc):
        return Origin()
    inner = location.child_loc
    op = inner.name_str if isinstance(inner, ir.NameLoc) else None
    return _described(inner)._replace(scope=location.name_str, op=op)


def origin_of(op: ir.Operation | ir.OpView) -> Origin:
    return next(iter(origins(op.location)), Origin())


def fused_location(parts: list[Origin]) -> ir.Location:
    locations = [origin.location() for origin in dict.fromkeys(parts)]
    return ir.Location.fused(locations) if locations else ir.Location.unknown()


def sites(kernel: Sequence[Origin]) -> dict[Origin, str]:
    """A tag for each origin of a kernel, such as a hash of "the second of three additions".

    It is the same in each layer and model that makes the kernel of the same ops.
    """
    counts, seen, tags = Counter(origin.op for origin in kernel), Counter[str | None](), {}
    for origin in kernel:
        seen[origin.op] += 1
        tags[origin] = (
            f"{zlib.crc32(f'{origin.op} {seen[origin.op]} {counts[origin.op]}'.encode()):x}"
        )
    return tags


def source_lines(call: Sequence[Origin]) -> tuple[str, ...]:
    """A call's `Step.lines`. Layers share the strings, and so pickles hold each once."""
    placed = ((origin, site) for origin, site in sites(call).items() if origin.line)
    return tuple(sys.intern(f"{site} {origin.file}:{origin.line}") for origin, site in placed)
