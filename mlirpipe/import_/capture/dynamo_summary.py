"""The account of what Dynamo has handed to mlirpipe in this process, and what it left in eager."""

import inspect
import types
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import (
    get_compilation_metrics,
    graph_break_reasons,
    guard_failures,
    orig_code_map,
)

from mlirpipe.import_.graph.scopes import TORCH_FOLDER


class Finding(NamedTuple):
    """A graph, a graph break or a function."""

    name: str
    source: str
    """`file:line`."""
    reason: str

    def __str__(self) -> str:
        return f"{self.name} at {self.source}: {self.reason}"


@dataclass(frozen=True)
class DynamoSummary:
    graphs: tuple[Finding, ...]
    """Oldest first, each with why it was compiled."""
    graph_breaks: tuple[Finding, ...]
    """Where the code goes on in eager, between two graphs."""
    over_limit: tuple[Finding, ...]
    """The functions that run in eager for any call that none of their graphs serves."""
    skipped: tuple[Finding, ...]
    """The functions that Dynamo could not trace, among the last 64 that it tried."""

    def __str__(self) -> str:
        parts = {
            "Graphs": self.graphs,
            "Graph breaks": self.graph_breaks,
            "Functions over Dynamo's limit of compiles": self.over_limit,
            "Functions left in eager": self.skipped,
        }
        lines = []
        for title, findings in parts.items():
            lines.append(f"{title}: {len(findings)}")
            for finding, count in Counter(findings).items():
                lines.append(f"  {finding}" + f" ({count} times)" * (count > 1))
        return "\n".join(lines)


class _Graph(NamedTuple):
    finding: Finding
    code: types.CodeType
    compile_id: Any
    limit: int | None
    """Dynamo's, if this was the last compile that it allows."""


_graphs: deque[_Graph] = deque(maxlen=1000)


def note_graph(name: str, count: int, change: str) -> None:
    """Call it in the backend, with what `dynamo.recompiles` returns."""
    code, limit = InstructionTranslator.current_tx().f_code, torch._dynamo.config.recompile_limit
    compile_id = torch._guards.CompileContext.current_compile_id()
    is_resumed = code.co_name.startswith("torch_dynamo_resume_in")
    first = "the code after a graph break" if is_resumed else "its first call"
    reason = change if count > 1 else first
    finding = Finding(name, f"{code.co_filename}:{code.co_firstlineno}", reason)
    is_last = compile_id.frame_compile_id + 1 >= limit
    if _graphs and _graphs[-1].compile_id is compile_id:
        _graphs.pop()  # Dynamo has started this compile again.
    _graphs.append(_Graph(finding, code, compile_id, limit if is_last else None))


def dynamo_summary() -> DynamoSummary:
    """What `torch.compile` has compiled with mlirpipe and why, and what it runs in eager."""
    graphs, over_limit = list(_graphs), []
    for graph in {each.code: each for each in graphs}.values():
        # Dynamo notes why the last graph did not serve a call, and then gives up.
        failures = guard_failures.get(graph.code, ())
        if graph.limit and any(text.startswith(f"{graph.compile_id}: ") for text in failures):
            advice = f"it has had {graph.limit} graphs; raise torch._dynamo.config.recompile_limit"
            over_limit.append(graph.finding._replace(reason=advice))
    breaks = [finding for each in graph_break_reasons for finding in _of_break(each)]
    skipped = [
        Finding(each.co_name or "", f"{each.co_filename}:{each.co_firstlineno}", _why(each))
        for each in get_compilation_metrics()
        if each.fail_reason
    ]
    compiled = tuple(each.finding for each in graphs)
    return DynamoSummary(compiled, tuple(breaks), tuple(over_limit), tuple(skipped))


def left_out(module: fx.GraphModule) -> tuple[str, ...]:
    """Why `module` is not the whole call, if it is not. Call it in the backend.

    Dynamo inlines a call if it can. So a caller that is still running has a break, or no graph.
    """
    ending = module.compile_subgraph_reason
    found = _of_break(ending) if ending.graph_break else []
    tried = {(m.co_filename, m.co_firstlineno, m.co_name): m for m in get_compilation_metrics()}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = orig_code_map.get(frame.f_code, frame.f_code)
        metrics = tried.get((code.co_filename, code.co_firstlineno, code.co_name))
        if code in input_codes and (metrics or not code.co_filename.startswith(TORCH_FOLDER)):
            source = f"{code.co_filename}:{frame.f_lineno}"
            found.append(Finding(code.co_name, source, _why(metrics)))
    # One break in an inner function is a break in each of its callers too.
    return tuple(f"what runs in eager in {each}" for each in _first_for_each_reason(found))


def _first_for_each_reason(findings: list[Finding]) -> list[Finding]:
    return list({each.reason: each for each in reversed(findings)}.values())[::-1]


def _of_break(graph_break: Any) -> list[Finding]:
    reason = graph_break.reason.partition("\n")[0]
    places = graph_break.user_stack[-1:]
    return [Finding(place.name, f"{place.filename}:{place.lineno}", reason) for place in places]


def _why(metrics: Any) -> str:
    """What stopped Dynamo in a function, from its record of that compile, if it still has one."""
    reasons = [metrics.fail_reason, *sorted(metrics.restart_reasons or ())] if metrics else []
    return next(filter(None, reasons), "a graph break").partition("\n")[0]
