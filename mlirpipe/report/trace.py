"""A profile in Chrome's trace event format."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any

from mlirpipe.report.events import Event


def chrome_trace(
    events: Sequence[Event], label: Callable[[Event], str], name: str, measured: bool
) -> dict[str, Any]:
    """The events end to end, each inside a span for every module that holds it."""
    # Whole nanoseconds keep a span's end exactly where its last event ends.
    starts = [0, *accumulate(max(round(event.seconds * 1e9), 1) for event in events)]

    def span(title: str, category: str, first: int, last: int, **details: Any) -> dict[str, Any]:
        times = {"ts": starts[first] / 1e3, "dur": (starts[last + 1] - starts[first]) / 1e3}
        return {"name": title, "cat": category, "ph": "X", "pid": 0, "tid": 0, **times} | details

    def spans(positions: Sequence[int], depth: int) -> Iterator[dict[str, Any]]:
        def module(position: int) -> str | None:
            scope = events[position].scope
            parts = scope.split(".") if scope else []
            return ".".join(parts[: depth + 1]) if len(parts) > depth else None

        for scope, group in groupby(positions, module):
            inside = list(group)
            if scope is not None:
                yield span(scope, "scope", inside[0], inside[-1])
                yield from spans(inside, depth + 1)
                continue
            for position in inside:
                event = events[position]
                category = "fallback" if event.is_fallback else event.glue or "kernel"
                facts = {"scopes": event.scopes, "flops": event.flops, "bytes": event.bytes}
                yield span(label(event), category, position, position, args=facts | event.counts)

    title = name if measured else f"{name} (estimated times)"
    process = {"name": "process_name", "ph": "M", "pid": 0, "tid": 0, "args": {"name": title}}
    return {"traceEvents": [process, *spans(range(len(events)), 0)], "displayTimeUnit": "ms"}
