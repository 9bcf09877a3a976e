"""Errors, warnings and remarks about IR, from MLIR and from Python passes alike."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Literal, NamedTuple

from torch_mlir import ir

from mlirpipe.passes.locations import LocatedError, Origin, origin_of, origins

Severity = Literal["error", "warning", "remark", "note"]


class Diagnostic(NamedTuple):
    """Plain data, so that it outlives its context and crosses processes."""

    severity: Severity
    message: str
    origin: Origin = Origin()
    notes: "tuple[Diagnostic, ...]" = ()

    @classmethod
    def from_mlir(cls, diagnostic: ir.Diagnostic | ir.DiagnosticInfo) -> "Diagnostic":
        return cls(
            diagnostic.severity.name.lower(),
            diagnostic.message,
            next(iter(origins(diagnostic.location)), Origin()),
            tuple(cls.from_mlir(note) for note in diagnostic.notes),
        )


class PassError(LocatedError):
    """A stage of a pipeline failed. If it raised a Python exception, that is the `__cause__`."""

    stage = ""
    diagnostics: tuple[Diagnostic, ...] = ()
    reproducer: str | None = None
    """The file that holds the pipeline's input."""
    command: str | None = None
    """The `mlirpipe-opt` command that fails in the same way."""

    @classmethod
    def of(cls, stage: str, diagnostics: list[Diagnostic]) -> "PassError":
        first = diagnostics[0] if diagnostics else Diagnostic("error", "it gave no reason")
        error = cls(first.message, first.origin)
        error.stage, error.diagnostics = stage, tuple(diagnostics)
        return error

    def __str__(self) -> str:
        place = f" ({self.origin})" if self.origin != Origin() else ""
        repeat = f"\nTo repeat it: {self.command}" if self.command else ""
        return f"'{self.stage}' failed: {self.message}{place}{repeat}"


_listener: ContextVar[Callable[[Diagnostic], None] | None] = ContextVar("listener", default=None)


def remark(op: ir.Operation | ir.OpView, message: str) -> None:
    """Say something about `op` to whoever listens, as `mlirpipe-opt` does."""
    emit(Diagnostic("remark", message, origin_of(op)))


def warning(op: ir.Operation | ir.OpView, message: str) -> None:
    """Like `remark`, with the severity of a warning."""
    emit(Diagnostic("warning", message, origin_of(op)))


def emit(diagnostic: Diagnostic) -> None:
    if listener := _listener.get():
        listener(diagnostic)


@contextlib.contextmanager
def listening(context: ir.Context, listener: Callable[[Diagnostic], None]) -> Iterator[None]:
    """Send `listener` the diagnostics that are not raised as errors."""

    def forward(diagnostic: ir.Diagnostic) -> bool:
        listener(Diagnostic.from_mlir(diagnostic))
        return True

    token = _listener.set(listener)
    try:
        with context.attach_diagnostic_handler(forward):
            yield
    finally:
        _listener.reset(token)


def errors_of(error: ir.MLIRError) -> list[Diagnostic]:
    return [Diagnostic.from_mlir(diagnostic) for diagnostic in error.error_diagnostics]
