"""A kernel's IR for reading: locations are taken out of the text, and set beside it."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

from mlirpipe.compiler.building import parsed
from mlirpipe.mlir.locations import Origin, origins, parse_location

_MLIR_STAGES = ("linalg", "scheduled", "gpu")
_CPU_STAGES = ("linalg", "scheduled", "llvm", "asm")
_GPU_STAGES = ("linalg", "scheduled", "gpu", "llvm", "ptx")
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"| loc\(|[()]')


@dataclass(frozen=True)
class Passage:
    """Consecutive lines that come from the same op of the model."""

    text: str
    origin: Origin | None = None


def listings(kernel: Any, target: str) -> dict[str, list[Passage]]:
    found = {"schedule": [Passage(kernel.schedule)]}
    for stage, text in kernel._ir_at(_CPU_STAGES if target == "cpu" else _GPU_STAGES).items():
        found[stage] = _passages(text) if stage in _MLIR_STAGES else [Passage(text)]
    return found


def _passages(text: str) -> list[Passage]:
    @cache
    def origin_of(location: str) -> Origin | None:
        found = origins(parse_location(location))
        return next((origin for origin in found if origin.scope is not None), None)

    with parsed(text) as module:
        printed = module.operation.get_asm(enable_debug_info=True, use_local_scope=True)
        lines = [_without_locations(line) for line in printed.splitlines()]
        located = [(line, location and origin_of(location)) for line, location in lines]
    # An op with a region has its location at its end, so a line with none joins those after it.
    following = None
    for position in reversed(range(len(located))):
        following = located[position][1] or following
        located[position] = located[position][0], following
    runs = groupby(located, key=lambda pair: pair[1])
    return [Passage("\n".join(line for line, _ in run), origin or None) for origin, run in runs]


def _without_locations(line: str) -> tuple[str, str | None]:
    """The line, and the last location that it had."""
    kept, location, start, depth = "", None, 0, 0
    for token in _TOKEN.finditer(line):
        if token[0] == " loc(" and not depth:
            kept, start, depth = kept + line[start : token.start()], token.start(), 1
        elif depth and token[0] in ("(", ")"):
            depth += 1 if token[0] == "(" else -1
            if not depth:
                location, start = line[start : token.end()].strip(), token.end()
    return kept + line[start:], location
