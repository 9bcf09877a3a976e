"""Errors, warnings and remarks about IR, from MLIR and from Python passes alike."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Literal, NamedTuple

from torch_mlir import ir

from mlirpipe.mlir.locations import LocatedError, Origin, origin_of, origins

Severity = Literal["error", "warning", "remark", "note"]


class Diagnostic(NamedTuple):
    """Plain data, so that it outlives its context and crosses processes."""

    severity: Severity
    message: str
    origin: Origin = Origin()
    notes: "tuple[Diagnostic, ...]" = ()

    @classmethod
    def from_mlir(cls, diagnostic: ir.Diagnostic | ir.DiagnosticInfo) -> "Diagnostic":
        # A caught error's location has the base class until it is made again.
        location = ir.Location.from_attr(diagnostic.location.attr, diagnostic.location.context)
        return cls(
            diagnostic.severity.name.lower(),
            diagnostic.message,
            next(iter(origins(location)), Origin()),
            tuple(cls.from_mlir(note) for note in diagnostic.notes),
        )

    def without_op(self) -> "Diagnostic":
        """Without the note in which MLIR prints the whole op."""
        notes = (note for note in self.notes if not note.message.startswith("see current op"))
        return self._replace(notes=tuple(notes))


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
        diagnostics = diagnostics or [Diagnostic("error", f"'{stage}' gave no reason for failing")]
        error = cls(diagnostics[0].message, diagnostics[0].origin)
        error.stage, error.diagnostics = stage, tuple(diagnostics)
        return error

    def __str__(self) -> str:
        notes = self.diagnostics[0].without_op().notes if self.diagnostics else ()
        lines = [f"'{self.stage}' failed: {_placed(self.message, self.origin)}"]
        lines += [f"note: {_placed(note.message, note.origin)}" for note in notes]
        return "\n".join([*lines, f"To repeat it: {self.command}"] if self.command else lines)


def _placed(message: str, origin: Origin) -> str:
    return message if origin == Origin() else f"{message} ({origin})"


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
