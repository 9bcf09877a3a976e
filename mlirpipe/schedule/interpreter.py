"""Runs transform IR on a payload, and records what it did."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch_mlir import ir
from torch_mlir.dialects.transform import interpreter

from mlirpipe.index_ir import named_ops
from mlirpipe.mlir.diagnostics import Diagnostic, PassError, warning
from mlirpipe.mlir.isolation import in_child
from mlirpipe.mlir.locations import Origin, origin_of, origins, parse_location
from mlirpipe.schedule.choices import current_record
from mlirpipe.schedule.transform_ops import keeping_tracebacks


def interpret(sequence: ir.Operation, payload: ir.Operation, text: str, is_trusted: bool) -> None:
    """Apply a `transform.named_sequence`, whose module prints as `text`.

    Upstream's ops assert what they expect, so a script that is not trusted has a dry run first.
    """
    named_ops.generalize_for(text, payload)

    def apply() -> None:
        with keeping_tracebacks():
            try:
                interpreter.apply_named_sequence(payload, sequence, sequence.parent)
            except ValueError as error:
                raise PassError.of("", _diagnostics(str(error), payload)) from None

    if not is_trusted:
        in_child(apply, "the schedule")
    apply()


def _diagnostics(report: str, payload: ir.Operation) -> list[Diagnostic]:
    """The bindings give the interpreter's diagnostics only as text: `at loc(...): message`."""
    found = re.findall(r"at (loc\(.*?\)): (.*?)(?=\nat loc\(|\Z)", report, re.DOTALL)
    with payload.context:
        notes = [
            Diagnostic("note", message, next(iter(origins(parse_location(place))), Origin()))
            for place, message in found
        ]
    if not notes:
        return [Diagnostic("error", report, origin_of(payload))]
    return [notes[0]._replace(severity="error", notes=tuple(notes[1:]))]


@contextmanager
def noting_changes(payload: ir.Operation, schedule: str) -> Iterator[None]:
    """Warn if the user's schedule inside changes nothing, or its author would time the default."""
    before, record = named_ops.generic_text(payload), current_record()
    text = payload.get_asm(assume_verified=True)
    yield
    if named_ops.generic_text(payload) != before:
        record.changed_by.append(schedule)
    else:
        warning(payload, idle_schedule_message(schedule, text))


def idle_schedule_message(schedule: str, payload: str) -> str:
    ops = ", ".join(sorted(set(re.findall(r"= (linalg\.(?!index)\w+)", payload)))) or "none"
    return f"the schedule '{schedule}' changed no kernel; their linalg ops are: {ops}"
