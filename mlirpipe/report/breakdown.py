"""The events of one call, added up by scope and by kernel."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mlirpipe.errors import InputError
from mlirpipe.mlir.locations import Origin
from mlirpipe.report import text
from mlirpipe.report.events import Event
from mlirpipe.report.losses import Loss, largest_losses, precision_advice
from mlirpipe.report.row import Row
from mlirpipe.report.sharing import parts_by_scope
from mlirpipe.runtime.program.plan import Plan
from mlirpipe.runtime.program.summary import OpRecord, Summary
from mlirpipe.schedule.target import Peaks
from mlirpipe.tuning.precision.findings import Findings

GLUE = (
    "what PyTorch does between kernels to pass a value on. It does no arithmetic on tensors, so it"
    " is not counted as a fallback."
)


@dataclass(frozen=True, repr=False)
class Breakdown:
    """The numbers of a profile, from which its text, its page and its trace are made."""

    name: str
    target: str
    measured: bool
    """False when the times of kernels are estimates from the emulator's counts."""
    summary: Summary
    _events: Sequence[Event]
    _hardware: str
    _peaks: Peaks
    _plans: Sequence[Plan]
    _kernels: Mapping[tuple[int, str], Any]
    """The compiler's kernels, by their plan's id and their name. A saved program has none."""
    _layers: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """By scope, a module's class and settings."""
    _eager: Mapping[str, float] = field(default_factory=dict)
    """By scope, eager's seconds outside the modules in it."""
    findings: Findings | None = None
    """What `tune` measured, if it chose this model's precisions."""

    @property
    def total(self) -> Row:
        return replace(self._row(self._events), eager_seconds=self._eager_by_scope(0).get(""))

    @property
    def losses(self) -> list[Loss]:
        """The three places that lose the most time, each with what to try."""
        return largest_losses(self.by_kernel(), self.summary.fallbacks, self._origins)

    @property
    def advice(self) -> str:
        """What lower precision could save in the whole model, and the command that finds out."""
        return "" if self.findings else precision_advice(self.total)

    @property
    def _has_precisions(self) -> bool:
        return self.total.precision not in (None, "f32")

    def by_scope(self, depth: int | None = None) -> dict[str, Row]:
        """In the order of running. With `depth`, only that many parts of each scope are kept.

        A fused kernel's flops go to the scopes that did them, and its time and bytes follow.
        """
        if depth is not None and depth < 0:
            raise InputError(f"depth must not be negative, but is {depth}")
        parts = parts_by_scope(self._events, self.summary, lambda scope: _cut(scope, depth))
        rows, eager = self._rows(parts, lambda part: part.scope), self._eager_by_scope(depth)
        return {scope: replace(row, eager_seconds=eager.get(scope)) for scope, row in rows.items()}

    def by_kernel(self) -> dict[str, Row]:
        """Each distinct kernel and each operator that falls back, the slowest first."""
        rows = self._rows(self._events, self._label)
        return dict(sorted(rows.items(), key=lambda item: -item[1].seconds))

    @property
    def _kernel_notes(self) -> list[str]:
        """What explains the names in `by_kernel`."""
        rows, notes = self.by_kernel(), []
        if name := next((n for n, row in rows.items() if row.events[0].plan and "/" in n), None):
            notes.append(
                f"`{name}` is a kernel of subgraph {name.partition('/')[0]}. Fallbacks, branches"
                " and loops cut a model into subgraphs, and each numbers its own kernels. Those of"
                " subgraph 0 have no prefix."
            )
        if kinds := dict.fromkeys(event.glue for event in self._events if event.glue):
            notes.append(f"{' or '.join(f'({kind})' for kind in kinds)} marks {GLUE}")
        return notes

    @property
    def _roofline(self) -> str:
        peaks = self._peaks
        rates = [text.amount(peaks.flops_per_second, "FLOP/s")]
        if peaks.half_flops_per_second != peaks.flops_per_second:
            rates.append(f"{text.amount(peaks.half_flops_per_second, 'FLOP/s')} on tensor cores")
        if peaks.int8_speedup > 1:
            rates[0] += f" (times {peaks.int8_speedup:g} in int8, by its instructions)"
        rates.append(f"{text.amount(peaks.bytes_per_second, 'B/s')} from memory")
        rates.append(f"{text.amount(peaks.cache_bytes_per_second, 'B/s')} from cache")
        basis = "measured" if peaks.measured else "data sheet"
        return f"{', '.join(rates)} ({basis}; {self._hardware})"

    def _eager_by_scope(self, depth: int | None) -> dict[str, float]:
        seconds = defaultdict[str, float](float)
        for scope, own in self._eager.items():
            seconds[_cut(scope, depth)] += own
        # Where no module was timed, all of the time is the model's, and none is its own.
        return seconds if depth == 0 or len(self._eager) > 1 else {}

    def _kernel(self, row: Row) -> Any:
        return self._kernels.get((id(row.events[0].plan), row.events[0].name))

    def _origins(self, row: Row) -> list[Origin]:
        """The model's ops behind a row of `by_kernel`."""
        if row.events[0].is_fallback:
            return [origin_of(op) for op in self.summary.fallbacks if op.op == row.events[0].name]
        return list(kernel._use.origins) if (kernel := self._kernel(row)) else []

    def _label(self, event: Event) -> str:
        """A kernel's name as in `compiled.kernels`. A saved program's has its subgraph's number."""
        number = next((n for n, plan in enumerate(self._plans) if plan is event.plan), 0)
        name = f"{number}/{event.name}" if number else event.name
        if kernel := self._kernels.get((id(event.plan), event.name)):
            name = kernel.name
        is_library = event.plan is not None and event.plan.kernels[event.name].library
        remark = "cuBLAS" if is_library else event.glue
        return f"{name} ({remark})" if remark else name

    def _rows(self, events: Iterable[Event], key: Callable[[Event], Hashable]) -> dict[Any, Row]:
        groups = defaultdict(list)
        for event in events:
            groups[key(event)].append(event)
        return {name: self._row(events) for name, events in groups.items()}

    def _row(self, events: Sequence[Event]) -> Row:
        seconds = sum(event.seconds for event in events)
        known = [event.flops for event in events if event.flops is not None]
        flops = sum(known) if len(known) == len(events) else None
        least = defaultdict[str, float](float)  # By what sets it.
        for event in events:
            tightest = max(event.limits, key=event.limits.__getitem__)
            least[tightest] += event.limits[tightest]
        share = sum(least.values()) / seconds if seconds and flops is not None else None
        moved = sum(event.bytes for event in events)
        is_bound = flops is not None and any(least.values())
        bound = max(least, key=least.__getitem__) if is_bound else None
        return Row(seconds, flops, moved, len(events), share, tuple(events), bound)


def origin_of(record: OpRecord) -> Origin:
    file, _, line = (record.source or ":0").rpartition(":")
    return Origin(record.scope, record.op, file or None, int(line))


def _cut(scope: str, depth: int | None) -> str:
    return ".".join(scope.split(".")[:depth])
