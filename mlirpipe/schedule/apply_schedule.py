"""A transform-dialect schedule as a stage of a pipeline."""

import functools
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch_mlir import ir

from mlirpipe.errors import CompileError, InputError
from mlirpipe.index_ir import functions, selection
from mlirpipe.mlir.context import body, new_context, walk
from mlirpipe.mlir.parsing import parse_module
from mlirpipe.pipeline.plugins import load_installed_plugins
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.schedule.choices import current_record, fill_in
from mlirpipe.schedule.interpreter import interpret, noting_changes
from mlirpipe.schedule.transform_ops import load_transform_ops, python_value
from mlirpipe.scopes import as_patterns

_ONLY_IN = "mlirpipe.only_in"


@register_pass("mlirpipe-apply-schedule")
@dataclass(frozen=True)
class ApplySchedule:
    """Apply a transform-dialect schedule that is kept apart from its payload.

    Give either `file` or `text`. Unlike `--transform-preload-library` followed by
    `--transform-interpreter`, this can be used many times in one pipeline. A knob with nothing
    selected takes its first option, and the tuner searches the others.
    """

    text: str = field(default="", metadata={"help": "the schedule itself"})
    file: Path | None = field(default=None, metadata={"help": "a file that holds the schedule"})
    entry_point: str = field(
        default="__transform_main", metadata={"help": "the named sequence to run"}
    )

    def __post_init__(self) -> None:
        if bool(self.text) == bool(self.file):
            raise InputError("give the schedule as either 'file' or 'text'")
        load_installed_plugins()  # The script may use their transform ops.

    def run(self, payload: ir.OpView) -> None:
        load_transform_ops(payload.context)
        schedule = parse_module(self.source(), str(self.file or "<schedule>"), payload.context)
        for sequence in walk(schedule, "transform.named_sequence"):
            if sequence.attributes["sym_name"].value == self.entry_point:
                break
        else:
            raise InputError(f"the schedule has no named sequence '@{self.entry_point}'")
        fill_in(schedule)
        current_record().scripts.append(text := str(schedule))
        with noting_changes(payload.operation, self.label):
            interpret(sequence, payload.operation, text, is_trusted=False)
        functions.mark_scheduled(payload.operation)

    @property
    def label(self) -> str:
        """What messages call it."""
        return str(self.file or f"@{self.entry_point} ({zlib.crc32(self.text.encode()):08x})")

    @property
    def scopes(self) -> tuple[str, ...]:
        """The patterns of its `mlirpipe.only_in` ops."""
        return _selections(self.source(), self.entry_point).patterns

    def declines(self, kernel: ir.Operation) -> bool:
        """Whether it reaches the payload only through selections that leave this kernel out."""
        gates = _selections(self.source(), self.entry_point).gates
        return bool(gates) and not any(selection.is_in(kernel, *each) for each in gates)

    def source(self) -> str:
        if self.file is None:
            return self.text
        try:
            return Path(self.file).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read the schedule '{self.file}': {error}") from None


class _Selections(NamedTuple):
    patterns: tuple[str, ...] = ()
    gates: tuple[tuple[str, ...], ...] = ()
    """The patterns of each use of the root handle, if all its uses are selections."""


@functools.lru_cache(maxsize=32)
def _selections(text: str, entry_point: str) -> _Selections:
    if _ONLY_IN not in text:
        return _Selections()
    load_transform_ops(context := new_context())
    try:
        schedule = parse_module(text, "<schedule>", context)
    except (CompileError, ir.MLIRError):
        return _Selections()  # Running it reports the error, at its place.
    given = {
        op: as_patterns(python_value(op.attributes["patterns"]), _ONLY_IN)
        for op in walk(schedule, _ONLY_IN)
        if "patterns" in op.attributes
    }
    users = [
        use.owner.operation
        for sequence in walk(schedule, "transform.named_sequence")
        if sequence.attributes["sym_name"].value == entry_point and len(sequence.regions[0].blocks)
        for root in body(sequence).arguments
        for use in root.uses
    ]
    gates = tuple(given[op] for op in users) if given.keys() >= set(users) else ()
    return _Selections(tuple(pattern for each in given.values() for pattern in each), gates)
