"""A transform-dialect schedule as a stage of a pipeline."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path

from torch_mlir import ir

from mlirpipe.errors import InputError
from mlirpipe.index_ir import functions
from mlirpipe.mlir.context import walk
from mlirpipe.mlir.parsing import parse_module
from mlirpipe.pipeline.registry import register_pass
from mlirpipe.schedule.choices import current_record, fill_in
from mlirpipe.schedule.interpreter import interpret, noting_changes
from mlirpipe.schedule.transform_ops import load_transform_ops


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

    def run(self, payload: ir.OpView) -> None:
        load_transform_ops(payload.context)
        schedule = parse_module(self._source(), str(self.file or "<schedule>"), payload.context)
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

    def _source(self) -> str:
        if self.file is None:
            return self.text
        try:
            return Path(self.file).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read the schedule '{self.file}': {error}") from None
