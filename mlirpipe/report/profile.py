"""Where the time of one call goes, by scope and by kernel."""

import json
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from os import PathLike
from typing import Any

import torch

from mlirpipe.compiler import targets
from mlirpipe.compiler.module import program_wide_names
from mlirpipe.precisions import INT8
from mlirpipe.report import events as timing
from mlirpipe.report import text
from mlirpipe.report.breakdown import Breakdown
from mlirpipe.report.events import Event
from mlirpipe.report.layers import describe_layers, time_eager
from mlirpipe.report.row import Row, count_cells
from mlirpipe.report.trace import chrome_trace
from mlirpipe.runtime.files.replacing import replacing
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.binding import sizes_for
from mlirpipe.runtime.program.plan import Executor, Plan
from mlirpipe.runtime.program.program import Program
from mlirpipe.schedule.target import Peaks
from mlirpipe.tuning.display import findings_as_text
from mlirpipe.tuning.measuring.peaks import peaks_of
from mlirpipe.tuning.measuring.roofline import limits, roofline_of
from mlirpipe.tuning.precision.savings import Work, predicted_seconds

_MOST_SCOPES_PRINTED = 40
_LINE_WIDTH = 100


class Profile(Breakdown):
    """The result of `compiled.profile`. Print it for the tables."""

    def to_dict(self, depth: int | None = None) -> dict[str, Any]:
        def kernel(row: Row) -> dict[str, Any]:
            scopes = list(dict.fromkeys(event.scope for event in row.events))
            return {**row.to_dict(), "fallback": row.events[0].is_fallback, "scopes": scopes}

        return {
            "model": self.name,
            "target": self.target,
            "measured": self.measured,
            "roofline": {"hardware": self._hardware, **asdict(self._peaks)},
            "total": self.total.to_dict(),
            "losses": [asdict(loss) for loss in self.losses],
            "advice": self.advice,
            "findings": self.findings and self.findings.to_dict(),
            "by_scope": {scope: row.to_dict() for scope, row in self.by_scope(depth).items()},
            "by_kernel": {name: kernel(row) for name, row in self.by_kernel().items()},
        }

    def to_html(self, path: str | PathLike[str], progress: bool = False) -> None:
        """Write one page that needs no other file and no network.

        The first page of a model builds each kernel once more for its IR, which `progress` shows.
        """
        from mlirpipe.report.page import render

        page = render(self, progress)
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
        if total.eager_seconds:
            ratio = total.eager_seconds / total.seconds
            lines.append(f"Eager takes {text.duration(total.eager_seconds)}, {ratio:.2f}x as long")
        scopes = self.by_scope(self._depth_that_fits() if depth is None else depth)
        tables = [*self._loss_list(), self._scope_table(scopes), self._kernel_table()]
        if self.findings:
            tables.append(f"As the tuner measured it:\n{findings_as_text(self.findings)}")
        if total.counts:
            tables.append(self._count_table())
        return "\n\n".join(["\n".join(lines), *tables])

    def __str__(self) -> str:
        return self.to_text()

    def __repr__(self) -> str:
        return f"<mlirpipe.Profile of {self.name}: {text.duration(self.total.seconds)}>"

    def _beside(self, model: Any, arguments: Arguments | None) -> "Profile":
        """With the model's classes, and given `arguments`, with eager's times for those."""
        eager = time_eager(model, arguments) if arguments and self.measured else {}
        return replace(self, _layers=describe_layers(model), _eager=eager)

    def _loss_list(self) -> list[str]:
        items = [
            textwrap.fill(
                f"{number}. {loss}", _LINE_WIDTH, initial_indent="  ", subsequent_indent=" " * 5
            )
            for number, loss in enumerate(self.losses, 1)
        ]
        advice = textwrap.fill(self.advice, _LINE_WIDTH, break_on_hyphens=False)
        return ["\n".join(["Largest losses:", *items])] * bool(items) + [advice] * bool(advice)

    def _depth_that_fits(self) -> int:
        deepest = max(scope.count(".") + 1 for scope in self.by_scope())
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
            text.rate(row.flops_per_byte),
            row.bound or "-",
            *[row.precision or "-"] * self._has_precisions,
        ]

    def _headings(self) -> list[str]:
        time = "time" if self.measured else "estimate"
        usual = [time, "share", "flops", "GFLOP/s", "roofline", "flops/B", "bound"]
        return usual + ["precision"] * self._has_precisions

    def _scope_table(self, scopes: dict[str, Row]) -> str:
        named = [*((text.scope_name(s), row) for s, row in scopes.items()), ("total", self.total)]
        rows = [["scope", "eager", *self._headings()]]
        rows += [[n, text.duration(row.eager_seconds), *self._cells(row)] for n, row in named]
        return text.table(rows if self._eager else [[name, *rest] for name, _, *rest in rows])

    def _kernel_table(self) -> str:
        rows = [["kernel", "calls", *self._headings(), "scopes"]]
        for name, row in self.by_kernel().items():
            label = f"{name} (PyTorch)" if row.events[0].is_fallback else name
            scopes = text.scope_pattern([event.scope for event in row.events])
            rows.append([label, str(row.calls), *self._cells(row), scopes])
        notes = (f"  {note}" for note in self._kernel_notes)
        table = text.table(rows, left=(0, len(rows[0]) - 1))
        return "\n".join(
            [table, *(textwrap.fill(n, _LINE_WIDTH, subsequent_indent="  ") for n in notes)]
        )

    def _count_table(self) -> str:
        kernels = {name: row for name, row in self.by_kernel().items() if row.counts}
        cells = {name: count_cells(row) for name, row in kernels.items()}
        headings = ["kernel (one call)", *next(iter(cells.values()))]
        return text.table([headings, *([name, *row.values()] for name, row in cells.items())])


def _with_limits(
    events: Sequence[Event], program: Program, kernels: Mapping[tuple[int, str], Any], peaks: Peaks
) -> list[Event]:
    weights = sum({id(w): w.nbytes for plan in program.plans for w in plan.weights}.values())
    rates, precisions = {}, {}
    for key, event in {(id(event.plan), event.name): event for event in events}.items():
        code = event.plan and event.plan.kernels[event.name]
        rates[key] = peaks.for_products_in(code) if code else peaks.flops_per_second
        if key in kernels:  # Its structure shows which flops are products, and which can be spared.
            use = kernels[key]._use.at(event.sizes)
            roofline = roofline_of(use, peaks, frozenset(), 0, rates[key])
            precisions[key] = roofline.precision
            if roofline.compute_seconds:
                rates[key] = use.flops / roofline.compute_seconds

    def described(event: Event) -> Event:
        key, saving = (id(event.plan), event.name), 0.0
        least = limits(
            peaks, (event.flops or 0) / rates[key], event.bytes, event.weight_bytes, weights
        )
        if precisions.get(key) == "f32":
            saving = event.seconds - predicted_seconds(work_of(event), INT8, peaks, weights)
        return replace(event, limits=least, precision=precisions.get(key), int8_saving=saving)

    return list(map(described, events))


def profile_program(
    name: str,
    program: Program,
    arguments: Arguments,
    target: str,
    executor_for: Callable[[Plan], Executor] | None,
    modules: Sequence[Any] = (),
) -> Profile:
    """Profile one call, in the emulator if there is no `executor_for`. `modules` have the IR."""
    if executor_for is None:
        events = timing.estimate(program, arguments.tensors)
    else:
        events = timing.measure(program, executor_for, arguments.tensors)
    names = program_wide_names(modules)
    kernels = {
        (id(module.plan), kernel.name): replace(kernel, name=names[kernel._use.source.key])
        for module in modules
        for kernel in module.kernels
    }
    measured = executor_for is not None
    machine, threads = targets.resolve(target, emulate=not measured), torch.get_num_threads()
    peaks, hardware = peaks_of(machine), machine.hardware
    if target == "cpu":
        hardware = f"{threads} thread{'s' * (threads != 1)} of {hardware}"
    events = _with_limits(events, program, kernels, peaks)
    summary = program.summary.at(sizes_for(program, arguments.tensors) or program.example_sizes)
    return Profile(name, target, measured, summary, events, hardware, peaks, program.plans, kernels)


def work_of(event: Event) -> Work:
    sizes = event.flops or 0, event.bytes, event.weight_bytes
    return Work(event.name, event.scopes, event.seconds, *sizes)
