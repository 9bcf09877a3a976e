"""A report as a table: live on a terminal, and as plain lines anywhere else."""

import io
import math
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from mlirpipe.tuning.precision.findings import Findings, Point
from mlirpipe.tuning.search.task import LITTLE_TO_GAIN

if TYPE_CHECKING:
    from mlirpipe.tuning.report import Report, TaskReport

_LINE_EVERY_SECONDS = 5
_SCOPE_WIDTH = 40
_NUMBERS = ("Flops", "Weight", "GFLOP/s", "Roofline", "Default", "Best", "Trials")


@contextmanager
def watching(is_shown: bool) -> Iterator[Callable[["Report"], None] | None]:
    """A function to call with each interim report."""
    if not is_shown:
        yield None
        return
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield _PlainLines()
        return
    # Drawn only between timings, which a thread that redraws would disturb.
    with Live(console=console, auto_refresh=False, transient=True) as live:

        def draw(report: "Report") -> None:
            table = _table(_heaviest_first(report)[: max(1, console.height - 9)], report.measured)
            lines = Text(f"{_outlook(report)}\n{_progress_line(report)}")
            live.update(Group(table, lines), refresh=True)

        yield draw


class _PlainLines:
    def __init__(self) -> None:
        self._due = 0.0

    def __call__(self, report: "Report") -> None:
        if not self._due:
            print(_outlook(report), file=sys.stderr)
        if report.elapsed_seconds >= self._due:
            self._due = report.elapsed_seconds + _LINE_EVERY_SECONDS
            print(_progress_line(report), file=sys.stderr, flush=True)


def trial_lines(is_shown: bool, started: float) -> Callable[[Point], None]:
    """A function to call with each trial of precisions."""

    def show(point: Point) -> None:
        line = f"{point.name} takes {duration(point.seconds)}, with an error of {point.error:.2g}"
        if is_shown:
            print(f"{time.monotonic() - started:4.0f} s: {line}", file=sys.stderr, flush=True)

    return show


def findings_as_text(found: Findings) -> str:
    """The layers, with those that repeat on one line, and then the curve of time against error."""
    alike = defaultdict(list)
    for layer in found.layers:
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", layer.scope), layer.kind].append(layer)
    layers = _text_table(["Layers", "Precision"], ["Count", "Error", "Saves"])
    for (pattern, kind), group in alike.items():
        error, saved = math.hypot(*(x.error for x in group)), sum(x.saved_seconds for x in group)
        name = pattern if len(group) > 1 else group[0].scope or "(model)"
        layers.add_row(Text(name), kind, str(len(group)), f"{error:.2g}", duration(saved))
    curve = _text_table(["Tried", ""], ["Time", "Speed-up", "Error"])
    for point in sorted(found.curve, key=lambda point: point.error):
        fault = "too far" if point.error > found.tolerance else "no margin" * point.is_too_close
        note = "chosen" if point == found.chosen else fault
        speed = f"{found.curve[0].seconds / point.seconds:.2f}x"
        curve.add_row(point.name, note, duration(point.seconds), speed, f"{point.error:.2g}")
    caution = "\nno margin: the calls' errors differ so widely that others could exceed the limit."
    is_needed = any(point.is_too_close for point in found.curve)
    return f"{rendered(layers)}\n\n{rendered(curve)}" + caution * is_needed


def _text_table(words: Sequence[str], numbers: Sequence[str]) -> Table:
    table = new_table()
    for heading in (*words, *numbers):
        table.add_column(heading, justify="left" if heading in words else "right", no_wrap=True)
    return table


def _precisions_as_text(report: "Report", found: Findings) -> str:
    before, after = found.curve[0].seconds, found.chosen.seconds
    held_back = found.held_back_error
    lines = [
        findings_as_text(found),
        "",
        f"{report.trials} trials in {report.elapsed_seconds:.1f} s.",
        f"Whole model: {duration(before)} before, {duration(after)} after ({before / after:.2f}x),"
        f" with an error of {found.chosen.error:.2g} where {found.tolerance:g} is allowed"
        + ("." if held_back is None else f", and {held_back:.2g} on the calls held back."),
    ]
    if not found.chosen.precisions:
        lines[-1] = f"No lower precision was faster within an error of {found.tolerance:g}."
    return "\n".join([*lines, *_remarks(report)])


def _remarks(report: "Report") -> list[str]:
    return [f"{report.remark[0].upper()}{report.remark[1:]}."] if report.remark else []


def as_text(report: "Report") -> str:
    if report.findings:
        return _precisions_as_text(report, report.findings)
    if not report.tasks:
        return f"Nothing to tune: {report.remark or 'the model has no compiled kernels'}."
    lines = [rendered(_table(_heaviest_first(report), report.measured)), ""]
    for task in report.tasks:
        for kind, count in Counter(failure.kind for failure in task.failures).items():
            first = next(failure for failure in task.failures if failure.kind == kind)
            lines.append(f"{task.name}: {count} {kind}, the first with: {first.reason}")
    if report.all_failed:
        return "\n".join([*lines, "Every trial failed, so nothing was tuned."])
    if skipped := report.graph.skipped:
        lines.append(f"The model is {1 / report.graph.ratio:.3f}x as fast without these rewrites:")
        lines += [f"  {name}" for name in skipped]
    lines.append(_outlook(report))
    if any(task.status == LITTLE_TO_GAIN for task in report.tasks):
        lines.append("The search ended early, as too little of that was left to gain.")
    tuned = sum(bool(task.choices) for task in report.tasks)
    lines.append(
        f"{report.trials} trials in {report.elapsed_seconds:.1f} s;"
        f" {tuned} of {len(report.tasks)} kernels have a faster schedule than their default."
    )
    if report.untuned_seconds and report.tuned_seconds:
        lines.append(_change(report, report.untuned_seconds, report.tuned_seconds))
    return "\n".join([*lines, *_remarks(report)])


def rendered(table: Table) -> str:
    text = io.StringIO()
    Console(file=text, width=240, force_terminal=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def new_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1e6, "us") if abs(seconds) < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.4g} {unit}"


def _change(report: "Report", before: float, after: float) -> str:
    label = "Whole model" if report.measured else "Whole model, estimated and not measured"
    times = f"{duration(before)} before, {duration(after)} after ({before / after:.3f}x)"
    return f"{label}: {times}" + ", by the kernels that changed" * (after != before)


def _untuned_seconds(report: "Report") -> float:
    return sum(task.weight * (task.default_seconds or 0) for task in report.tasks)


def _outlook(report: "Report") -> str:
    whole, most = _untuned_seconds(report), report.most_saved_seconds
    if not whole:
        return "The kernels have no times yet."
    return (
        f"By their flops and bytes, tuning can save at most {duration(most)} ({most / whole:.0%})"
        f" of the {duration(whole)} that the kernels {_take(report)} by default."
    )


def _take(report: "Report") -> str:
    return "take" if report.measured else "are estimated at"


def _progress_line(report: "Report") -> str:
    before = _untuned_seconds(report)
    after = sum(task.weight * (task.best_seconds or 0) for task in report.tasks)
    failed = sum(len(task.failures) for task in report.tasks)
    return (
        f"{report.elapsed_seconds:4.0f} s: {report.trials} trials, {failed} failed; kernels"
        f" {_take(report)} {duration(before)} untuned,"
        f" {duration(after)} with the best so far"
    )


def _heaviest_first(report: "Report") -> list["TaskReport"]:
    return sorted(report.tasks, key=lambda task: -task.weight * (task.default_seconds or 0))


def _table(tasks: Sequence["TaskReport"], measured: bool) -> Table:
    table = new_table()
    table.add_column("Task" if measured else "Task (times are estimates)", overflow="ellipsis")
    for heading in _NUMBERS:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Status", no_wrap=True)
    for task in tasks:
        # Text, so that brackets in a scope are not read as markup.
        table.add_row(Text(_label(task), no_wrap=True), *_numbers(task), task.status)
    return table


def _label(task: "TaskReport") -> str:
    scope = next(iter(task.scopes), "")
    if len(scope) > _SCOPE_WIDTH:
        scope = "..." + scope[3 - _SCOPE_WIDTH :]
    return f"{scope} ({task.name})" if scope else task.name


def _numbers(task: "TaskReport") -> list[str]:
    flops, best, roofline = task.flops, task.best_seconds, task.roofline_seconds
    return [
        "unknown" if flops is None else _count(flops),
        f"{round(task.weight, 2):g}",
        f"{flops / best / 1e9:.1f}" if flops and best else "-",
        f"{roofline / best:.0%}" if roofline and best else "-",
        duration(task.default_seconds),
        duration(best),
        str(task.trials),
    ]


def _count(number: int) -> str:
    for scale, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if number >= scale:
            return f"{number / scale:.4g}{prefix}"
    return str(number)
