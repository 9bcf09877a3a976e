"""What native tools call one copy of a kernel, and which lines of the model they show for it."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from mlirpipe.errors import InputError
from mlirpipe.runtime.program.plan import Step
from mlirpipe.scopes import scope_pattern

Line = tuple[str, int]


def is_requested() -> bool:
    """Whether each scope gets its own copy of a kernel, and perf and gdb are told of it."""
    text = os.environ.get("MLIRPIPE_DEBUG_INFO") or "0"
    if text not in ("0", "1"):
        raise InputError(f"MLIRPIPE_DEBUG_INFO must be 0 or 1, not {text!r}")
    return text == "1"


def copy_for(step: Step) -> Hashable:
    """Steps with the same code and the same answer run the same copy of it."""
    return (step.kernel, step.scopes[:1], step.lines) if is_requested() else None


@dataclass(frozen=True)
class Naming:
    """A copy that several steps share shows only what is true of them all."""

    steps: Sequence[Step]

    @property
    def symbol(self) -> str:
        scopes = [step.scopes[0] if step.scopes else "" for step in self.steps]
        prefix = f"{scope_pattern(scopes)}." if any(scopes) else ""
        name = prefix + self.steps[0].kernel
        return "".join(letter if letter.isprintable() else "?" for letter in name)

    def line_at(self, site: str | None) -> Line | None:
        """A site that a step lacks counts as its first, which does most of the work."""
        first, *others = {_line_at(lines, site) for lines in {step.lines for step in self.steps}}
        return None if others else first


def _line_at(lines: Sequence[str], site: str | None) -> Line | None:
    places = dict(line.split(" ", 1) for line in lines)
    file, _, number = (places.get(site or "") or next(iter(places.values()), "")).rpartition(":")
    return (file, int(number)) if file else None
