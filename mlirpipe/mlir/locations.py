"""Where an op came from. In IR it is spelled `"scope"("aten op"("file":line:column))`."""

from typing import NamedTuple

from torch_mlir import ir

from mlirpipe.errors import CompileError


class Origin(NamedTuple):
    """One source of an op. Hand-written IR has a file and line, but no scope."""

    scope: str | None = None
    """As `named_modules()` spells it, so the model itself is "". A repeated call ends in `@N`."""
    op: str | None = None
    file: str | None = None
    line: int = 0
    column: int = 0

    def location(self) -> ir.Location:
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


def origins(location: ir.Location) -> list[Origin]:
    """The origins in a location; a fused one has several."""
    if isinstance(location, ir.FusedLoc):
        return list(dict.fromkeys(o for part in location.locations for o in origins(part)))
    if isinstance(location, ir.CallSiteLoc):
        return origins(location.callee)
    if isinstance(location, ir.FileLineColLoc):
        return [Origin(None, None, location.filename, location.start_line, location.start_col)]
    if not isinstance(location, ir.NameLoc):
        return []
    inner = location.child_loc
    if not isinstance(inner, ir.NameLoc):
        return origins(inner)
    source = next(iter(origins(inner.child_loc)), Origin())
    return [source._replace(scope=location.name_str, op=inner.name_str)]


def origin_of(op: ir.Operation | ir.OpView) -> Origin:
    return next(iter(origins(op.location)), Origin())


def fused_location(parts: list[Origin]) -> ir.Location:
    locations = [origin.location() for origin in dict.fromkeys(parts)]
    return ir.Location.fused(locations) if locations else ir.Location.unknown()
