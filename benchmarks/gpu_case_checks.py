"""Checks and times one saved program of the hardware check. It needs no compiler."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gpu_case_models import VOCABULARY
from gpu_cases import Case, RecordedCase

import mlirpipe
from mlirpipe.errors import OutOfRangeError
from mlirpipe.report.agreement import relative_error
from mlirpipe.report.events import observed
from mlirpipe.runtime.gpu.executors import executor_for
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.plan import Plan

ERROR_LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
"""Relative L2 error against eager in f64. tf32 has as many digits as f16."""
Facts = dict[str, Any]


@dataclass
class _Timing:
    """An executor that notes the seconds of each step."""

    plan: Plan
    time_steps: Callable[..., list[float]]
    seconds: list[float]

    def run(self, inputs: Any, outputs: Any, sizes: Any = ()) -> None:
        self.seconds += self.time_steps(self.plan, inputs, outputs, sizes)


def microseconds_of_steps(
    program: Any, args: tuple, time_steps: Callable[..., list[float]]
) -> float:
    arguments, seconds = Arguments.of(args, {}), list[float]()
    timed = observed(program._serve(arguments), lambda plan: _Timing(plan, time_steps, seconds))
    timed.run(arguments.tensors)
    return sum(seconds) * 1e6


def _profiled(plan: Plan, inputs: Any, outputs: Any, sizes: Any) -> list[float]:
    executor = executor_for(plan, emulate=False)
    executor.run(inputs, outputs, sizes)
    return executor.time_steps(inputs, outputs, sizes)


@dataclass(frozen=True)
class Timer:
    calls_per_graph: int = 10
    rounds: int = 15

    def captured(self, function: Callable, args: tuple) -> tuple[torch.cuda.CUDAGraph, Any]:
        """In a graph, no contender pays for Python or for launching."""
        for _ in range(min(self.rounds, 3)):
            function(*args)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(self.calls_per_graph):
                result = function(*args)
        return graph, result

    def median_microseconds(self, *graphs: torch.cuda.CUDAGraph) -> list[float]:
        samples: list[list[float]] = [[] for _ in graphs]
        for _ in range(self.rounds):
            for graph, own in zip(graphs, samples, strict=True):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record()
                graph.replay()
                end.record()
                end.synchronize()
                own.append(start.elapsed_time(end) * 1000 / self.calls_per_graph)
        return list(map(statistics.median, samples))

    def latency_microseconds(self, function: Callable, args: tuple) -> float:
        """From a call with no capture to its result, as a user would wait for it."""
        samples = []
        for _ in range(self.rounds * self.calls_per_graph):
            start = time.perf_counter()
            function(*args)
            torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) * 1e6)
        return statistics.median(samples)


def _reports_a_bad_index(program: Callable, tokens: torch.Tensor, *weights: torch.Tensor) -> bool:
    try:
        program(tokens + VOCABULARY, *weights)
    except OutOfRangeError:
        return True
    return False


def _results_on_two_streams(program: Callable, args: tuple, device: str) -> list[torch.Tensor]:
    """The second stream's inputs come late, so a kernel on the wrong stream would read zeros."""
    streams, results = torch.get_device_module(device), []
    second = streams.Stream()
    for _ in range(3):
        late = list(map(torch.zeros_like, args))
        second.wait_stream(streams.current_stream())
        with streams.stream(second):
            if device == "cuda":
                torch.cuda._sleep(10_000_000)  # In clock cycles.
            results.append(program(*map(torch.Tensor.copy_, late, args)))
        results.append(program(*args))
        streams.synchronize()
    return results


def _in_f64(tensors: tuple) -> tuple:
    return tuple(x.double() if x.is_floating_point() else x.clone() for x in tensors)


class _Judge:
    """Keeps the worst error of a program's results so far."""

    def __init__(self, limit: float) -> None:
        self._limit, self._error = limit, 0.0

    def __call__(self, exact: torch.Tensor, *results: torch.Tensor) -> Facts:
        self._error = max(self._error, *(relative_error(x.to(exact), exact) for x in results))
        verdict = "ok" if self._error <= self._limit else "WRONG"
        return {"verdict": verdict, "error": f"{self._error:.1e}"}


def _facts_of_recorded(
    program: Any, case: RecordedCase, path: Path, device: str
) -> Iterator[Facts]:
    given, exact = torch.load(path.with_suffix(".pt"), device)
    judged = _Judge(case.limit)
    for _ in range(3):
        start, result = time.perf_counter(), case.result(program, given).cpu()
        microseconds = (time.perf_counter() - start) * 1e6 / max(case.new_tokens, 1)
        yield judged(exact, result)
    yield {"latency_us": microseconds} if device == "cuda" else {}


def facts_of_case(
    path: Path, case: Case | RecordedCase, emulate: bool, timer: Timer
) -> Iterator[Facts]:
    """The most important come first, in case a later step hangs."""
    device, program = "cpu" if emulate else "cuda", mlirpipe.load(path, emulate=emulate)
    if isinstance(case, RecordedCase):
        yield from _facts_of_recorded(program, case, path, device)
        return
    torch.manual_seed(0)
    torch.backends.cudnn.set_flags(_allow_tf32=False)
    if case.tf32:  # For eager, whose time is given beside ours.
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    model, args = case.model(device), case.inputs(case.shapes, device)
    exact_model = copy.deepcopy(model).double() if isinstance(model, torch.nn.Module) else model
    exact = exact_model(*(exact_args := _in_f64(args)))
    limit = ERROR_LIMITS[torch.float16 if case.tf32 else case.dtype]
    if case.weights:  # Rounding errors add up through the layers, for eager too.
        limit = max(limit, 2 * relative_error(model(*map(torch.clone, args)).to(exact), exact))
    judged = _Judge(limit)
    # The second call builds the launcher's own graph, and the third moves its output.
    yield judged(exact, *(program(*args) for _ in range(1 if emulate else 3)))
    if not (case.weights or all(map(torch.equal, _in_f64(args), exact_args))):
        raise mlirpipe.Error("after the call, its inputs differ from eager's")
    for others in (case.inputs(shapes, device) for shapes in case.other_shapes):
        yield judged(exact_model(*_in_f64(others)), program(*others))
    if case.two_streams:
        yield judged(exact, *_results_on_two_streams(program, args, device))
    if case.takes_tokens and not _reports_a_bad_index(program, *args):
        raise mlirpipe.Error("an index out of range was not reported")
    if emulate:
        return
    graph, output = timer.captured(program, args)
    output.fill_(torch.nan)
    graph.replay()
    yield judged(exact, output) | {"latency_us": timer.latency_microseconds(program, args)}
    yield {"profile_us": microseconds_of_steps(program, args, _profiled)}
    yield from _facts_beside_peers(graph, case, model, args, timer)


def _facts_beside_peers(
    graph: torch.cuda.CUDAGraph, case: Case, model: Callable, args: tuple, timer: Timer
) -> Iterator[Facts]:
    for peer in ["eager", "inductor"][: 1 + case.inductor]:
        try:
            function = model if peer == "eager" else torch.compile(model)
            ours, theirs = timer.median_microseconds(graph, timer.captured(function, args)[0])
            latency = timer.latency_microseconds(function, args)
        except Exception as error:  # That says nothing of our program.
            yield {peer: f"{type(error).__name__}: {error}"[:200]}
            continue
        yield {"us": ours, f"{peer}_us": theirs, f"{peer}_latency_us": latency}
