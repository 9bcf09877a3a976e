"""One line of a profile."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from mlirpipe.report import text
from mlirpipe.report.events import Event

_PER_THREAD_COUNTS = ("registers", "spill_bytes")


@dataclass(frozen=True)
class Row:
    """The totals of some events, such as those of one scope."""

    seconds: float
    flops: int | None
    """None when the flops of any event are unknown."""
    bytes: int
    """The bytes that the events must read and write."""
    calls: int
    roofline_share: float | None
    """The time that the roofline allows for these flops and bytes, over the time taken."""
    events: tuple[Event, ...] = field(repr=False)
    bound: str | None = None
    """What sets that time: "compute", "memory" or "cache". None if the flops are unknown."""
    eager_seconds: float | None = None
    """What eager PyTorch takes for the same scope, where that was timed."""

    @property
    def flops_per_byte(self) -> float | None:
        return self.flops / self.bytes if self.flops is not None and self.bytes else None

    @property
    def gflops_per_second(self) -> float | None:
        return self.flops / self.seconds / 1e9 if self.flops and self.seconds else None

    @property
    def precision(self) -> str | None:
        """Of its matmuls, convolutions and attention. If they differ, all are listed."""
        return "/".join(dict.fromkeys(e.precision for e in self.events if e.precision)) or None

    @property
    def int8_saving(self) -> float:
        """The seconds that int8 is predicted to save in those of its layers that are f32."""
        return sum(event.int8_saving for event in self.events)

    @property
    def fallback_seconds(self) -> float:
        return sum(event.seconds for event in self.events if event.is_fallback)

    @property
    def counts(self) -> dict[str, int]:
        """The emulator's counts added up, and the most registers and spills of any kernel."""
        values = defaultdict(list)
        for event in self.events:
            for name, count in event.counts.items():
                values[name].append(count)
        return {name: (max if name in _PER_THREAD_COUNTS else sum)(v) for name, v in values.items()}

    def to_dict(self) -> dict[str, Any]:
        names = ("seconds", "flops", "bytes", "calls", "gflops_per_second", "roofline_share")
        more = ("fallback_seconds", "bound", "flops_per_byte", "eager_seconds", "precision")
        counts = {"counts": self.counts} if self.counts else {}
        return {name: getattr(self, name) for name in (*names, *more)} | counts


def count_cells(row: Row) -> dict[str, str]:
    """What the emulator and the assembler say of one call of a GPU kernel."""
    counts = row.counts

    def per_call(name: str) -> str:
        return text.amount(counts[name] / row.calls)

    return {
        "sectors": per_call("sectors"),
        "of minimum": f"{counts['sectors'] / max(counts['minimum_sectors'], 1):.2f}x",
        "bank conflicts": per_call("bank_conflicts"),
        "barriers": per_call("barriers"),
        "mma": per_call("mma_instructions"),
        "fma": per_call("fma_instructions"),
        "registers": str(counts["registers"]),
        "spilled": text.amount(counts["spill_bytes"], "B"),
    }
