"""Where the time of one call goes, by scope and by kernel."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from mlirpipe.errors import InputError
from mlirpipe.report import events as timing
from mlirpipe.report import text
from mlirpipe.report.events import Event
from mlirpipe.report.roofline import Roofline, roofline_of
from mlirpipe.report.trace import chrome_trace
from mlirpipe.runtime.binding import Binder
from mlirpipe.runtime.files import replacing
from mlirpipe.runtime.plan import Executor, Plan
from mlirpipe.runtime.program import Program
from mlirpipe.runtime.runner import Arguments
from mlirpipe.runtime.summary import Summary

_MOST_SCOPES_PRINTED = 40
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

    @property
    def gflops_per_second(self) -> float | None:
        return self.flops / self.seconds / 1e9 if self.flops and self.seconds else None

    @property
    def fallback_seconds(self) -> float:
        return sum(event.seconds for event in self.events if event.plan is None)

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
        counts = {"counts": self.counts} if self.counts else {}
        return {name: getattr(self, name) for name in (*names, "fallback_seconds")} | counts


@dataclass(frozen=True, repr=False)
class Profile:
    """The result of `compiled.profile`. Print it for the tables."""

    name: str
    target: str
    measured: bool
    """False when the times of kernels are estimates from the emulator's counts."""
    summary: Summary
    _events: Sequence[Event]
    _roofline: Roofline
    _plans: Sequence[Plan]
    _kernels: Mapping[tuple[int, str], Any]
    """By the id of the plan and the name. A saved program has none."""

    @property
    def total(self) -> Row:
        return self._row(self._events)

    def by_scope(self, depth: int | None = None) -> dict[str, Row]:
        """In the order of running. With `depth`, only that many parts of each scope are kept.

        A fused kernel counts under the scope that does most of its work.
        """
        if depth is not None and depth < 0:
            raise InputError(f"depth must not be negative, but is {depth}")
        return self._rows(lambda event: ".".join(event.scope.split(".")[:depth]))

    def by_kernel(self) -> dict[str, Row]:
        """Each distinct kernel and each operator that falls back, the slowest first."""
        rows = self._rows(self._label)
        return dict(sorted(rows.items(), key=lambda item: -item[1].seconds))

    def to_dict(self, depth: int | None = None) -> dict[str, Any]:
        def kernel(row: Row) -> dict[str, Any]:
            scopes = list(dict.fromkeys(event.scope for event in row.events))
            return {**row.to_dict(), "fallback": row.events[0].plan is None, "scopes": scopes}

        return {
            "model": self.name,
            "target": self.target,
            "measured": self.measured,
            "roofline": self._roofline.to_dict(),
            "total": self.total.to_dict(),
            "by_scope": {scope: row.to_dict() for scope, row in self.by_scope(depth).items()},
            "by_kernel": {name: kernel(row) for name, row in self.by_kernel().items()},
        }

    def to_html(self, path: str | PathLike[str]) -> None:
        """Write one page that needs no other file and no network."""
        from mlirpipe.report.page import render

        page = render(self)
        with replacing(path) as file:
            file.write(page.encode(errors="backslashreplace"))

    def to_trace(self, path: str | PathLike[str]) -> None:
        """Write a Chrome trace, for Perfetto or `chrome://tracing`."""
        trace = chrome_trace(self._events, self._label, self.name, self.measured)
        with replacing(path) as file:
            file.write(json.dumps(trace).encode())

    def to_text(self, depth: int | None = None) -> str:
        """Without `depth`, scopes are shown as deep as fits a screen."""
        total = self.total
        basis = "median times" if self.measured else "ESTIMATED times, from the emulator's counts"
        lines = [
            f"{self.name} on {self.target}: {text.duration(total.seconds)} in {total.calls} "
            f"kernels and ops ({basis})",
            f"Roofline: {self._roofline}",
        ]
        if not self._events:
            return lines[0]
        scopes = self.by_scope(self._depth_that_fits() if depth is None else depth)
        tables = [self._scope_table(scopes), self._kernel_table()]
        if total.counts:
            tables.append(self._count_table())
        return "\n\n".join(["\n".join(lines), *tables])

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<mlirpipe.Profile of {self.name}: {text.duration(self.total.seconds)}>"

    def _depth_that_fits(self) -> int:
        deepest = max(event.scope.count(".") + 1 for event in self._events)
        fitting = (
            d for d in range(deepest, 1, -1) if len(self.by_scope(d)) <= _MOST_SCOPES_PRINTED
        )
        return next(fitting, 1)

    def _cells(self, row: Row) -> list[str]:
        whole = sum(event.seconds for event in self._events)
        return [
            text.duration(row.seconds),
            text.percent(row.seconds / whole if whole else None),
            text.amount(row.flops),
            text.rate(row.gflops_per_second),
            text.percent(row.roofline_share),
        ]

    def _headings(self) -> list[str]:
        return ["time" if self.measured else "estimate", "share", "flops", "GFLOP/s", "roofline"]

    def _scope_table(self, scopes: dict[str, Row]) -> str:
        rows = [[text.scope_name(scope), *self._cells(row)] for scope, row in scopes.items()]
        return text.table(
            [["scope", *self._headings()], *rows, ["total", *self._cells(self.total)]]
        )

    def _kernel_table(self) -> str:
        rows = [["kernel", "calls", *self._headings(), "scopes"]]
        for name, row in self.by_kernel().items():
            label = f"{name} (PyTorch)" if row.events[0].plan is None else name
            scopes = text.scope_pattern([event.scope for event in row.events])
            rows.append([label, str(row.calls), *self._cells(row), scopes])
        return text.table(rows, left=(0, len(rows[0]) - 1))

    def _count_table(self) -> str:
        kernels = {name: row for name, row in self.by_kernel().items() if row.counts}
        cells = {name: count_cells(row) for name, row in kernels.items()}
        headings = ["kernel (one call)", *next(iter(cells.values()))]
        return text.table([headings, *([name, *row.values()] for name, row in cells.items())])

    def _label(self, event: Event) -> str:
        """Each subgraph numbers its kernels from 0, so those after the first get a prefix."""
        numbers = (n for n, plan in enumerate(self._plans) if plan is event.plan)
        number = next(numbers, 0)
        name = f"{number}/{event.name}" if number else event.name
        is_library = event.plan is not None and event.plan.kernels[event.name].library
        return f"{name} (cuBLAS)" if is_library else name

    def _rows(self, key: Callable[[Event], Hashable]) -> dict[Any, Row]:
        groups = defaultdict(list)
        for event in self._events:
            groups[key(event)].append(event)
        return {name: self._row(events) for name, events in groups.items()}

    def _row(self, events: Sequence[Event]) -> Row:
        seconds = sum(event.seconds for event in events)
        known = [event.flops for event in events if event.flops is not None]
        flops = sum(known) if len(known) == len(events) else None
        floor = sum(map(self._roofline.least_seconds, events))
        share = floor / seconds if seconds and flops is not None else None
        moved = sum(event.bytes for event in events)
        return Row(seconds, flops, moved, len(events), share, tuple(events))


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


def profile_program(
    name: str,
    program: Program,
    arguments: Arguments,
    target: str,
    executor_for: Callable[[Plan], Executor] | None,
    modules: Sequence[Any] = (),
) -> Profile:
    """With no `executor_for` it runs in the emulator. `modules` are the compiler's results."""
    if executor_for is None:
        events = timing.estimate(program, arguments.tensors)
    else:
        events = timing.measure(program, executor_for, arguments.tensors)
    kernels = {(id(m.plan), kernel.name): kernel for m in modules for kernel in m.kernels}
    measured = executor_for is not None
    roofline = roofline_of(program, target, emulate=not measured)
    summary = program.summary.at(Binder(program).sizes(arguments.tensors) or program.example_sizes)
    return Profile(name, target, measured, summary, events, roofline, program.plans, kernels)
