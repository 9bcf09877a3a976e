"""`mlirpipe.tune(tolerance=)`: compiles, runs and times a model for the search of precisions."""

import dataclasses
import math
import numbers
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from mlirpipe.api.compiled import Compiled
from mlirpipe.compiler.subgraph_compiler import Options, SubgraphCompiler
from mlirpipe.errors import InputError
from mlirpipe.import_.capture.capture import Model, capture
from mlirpipe.import_.capture.dynamic_shapes import shapes_of
from mlirpipe.import_.capture.patches.isolation import compiling
from mlirpipe.import_.failures import cause_of
from mlirpipe.precisions import Precisions
from mlirpipe.records.database import Database
from mlirpipe.report.agreement import worst_error
from mlirpipe.report.events import kernel_timer
from mlirpipe.report.profile import work_of
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.structure import flatten
from mlirpipe.tuning import display
from mlirpipe.tuning.measuring.peaks import peaks_of
from mlirpipe.tuning.precision.savings import Work
from mlirpipe.tuning.precision.search import Errors, PrecisionSearch
from mlirpipe.tuning.precision.sensitivity import Noise, measure_noise
from mlirpipe.tuning.report import Report
from mlirpipe.tuning.session import Settings
from mlirpipe.tuning.workload import representatives

Measure: TypeAlias = Callable[[Any, Any], float]

_HELD_BACK_EVERY = 3
_FEWEST_PROBES, _MOST_PROBES = 4, 8
"""The backward passes for sensitivities. Only their ranking counts, since trials set the scale."""


def relative_l2(got: Any, want: Any) -> float:
    """The worst of the outputs' relative L2 errors."""
    tensors: tuple[list[Any], list[Any]] = [], []
    for result, leaves in zip((got, want), tensors, strict=True):
        flatten(result, leaves, [])
    return worst_error(*tensors)


def tune_precisions(
    subject: "RoundedModel", tolerance: float, settings: Settings, progress: bool
) -> Report:
    started, options = time.monotonic(), subject.options
    if isinstance(tolerance, bool) or not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise InputError(f"tolerance must be a number that is at least 0, not {tolerance!r}")
    if settings.executor is not None:
        raise InputError("a search of precisions runs in this process, so it takes no executor")
    target = SubgraphCompiler(options, subject.examples.tensors).target
    if target.is_estimated:
        raise InputError(f"a search of precisions runs the model, and no {target.name} is attached")
    database = Database(options.database).create()
    on_trial = display.trial_lines(progress, started)
    search = PrecisionSearch(
        subject, float(tolerance), options.precisions, peaks_of(target), settings, started, on_trial
    )
    found = search.run()
    found.record(database, target, subject.weights)
    remarks = ["the budget ran out before the search ended"] * search.is_cut_short
    if found.held_back_error is None:
        remarks.append("one call cannot show the error on other inputs, so give a real workload")
    return Report(
        tasks=[],
        measured=True,
        elapsed_seconds=time.monotonic() - started,
        untuned_seconds=found.curve[0].seconds,
        tuned_seconds=found.chosen.seconds,
        remark="; ".join(remarks),
        precisions=found.chosen.precisions,
        error=found.chosen.error,
        findings=found,
    )


@dataclasses.dataclass
class RoundedModel:
    """A model and its workload, which can be compiled with any precisions."""

    model: Model
    examples: Arguments
    calls: Sequence[Arguments]
    options: Options
    dynamic_shapes: Any
    measure: Measure | None
    wanted: list[Any] = dataclasses.field(default_factory=list)
    weights: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        if self.measure is not None and not callable(self.measure):
            raise InputError(f"error must be a function of (got, want), not {self.measure!r}")
        if self.dynamic_shapes is None and len({shapes_of(c.tensors) for c in self.calls}) > 1:
            self.dynamic_shapes = True
        count = len(self.calls)
        self._held_back = range(count - 1, 0, -_HELD_BACK_EVERY)
        sizes = [max(1, sum(map(torch.numel, call.tensors))) for call in self.calls]
        self.timed = [(self.calls[call], weight) for call, weight in representatives(sizes)]

    def build(self, precisions: Precisions) -> "_Built":
        options = dataclasses.replace(self.options, quantize=precisions)
        compiled = Compiled(self.model, self.examples, options, self.dynamic_shapes)
        # Each trial has state of its own, and draws the same random numbers.
        with torch.random.fork_rng(None if compiled._compiler.device.type == "cuda" else []):
            torch.manual_seed(0)
            results = [_call(compiled, call) for call in self.calls]
        if not self.wanted:
            self.wanted, self.weights = results, list(compiled._compiler.snapshot.keys.values())
        return _Built(compiled, self.timed, self._errors(results))

    def _errors(self, results: Sequence[Any]) -> Errors:
        pairs = list(zip(results, self.wanted, strict=True))
        errors = usual = [relative_l2(*pair) for pair in pairs]
        if self.measure is not None:
            # NaN would compare as neither too much nor little enough.
            measured = (float(self.measure(*pair)) for pair in pairs)
            errors = [math.inf if math.isnan(each) else each for each in measured]
        searched = [n for n in range(len(pairs)) if n not in self._held_back]
        return Errors(
            max(errors[n] for n in searched),
            max((errors[n] for n in self._held_back), default=None),
            statistics.fmean(usual[n] ** 2 for n in searched) ** 0.5,
            errors,
        )

    def noise(self) -> Noise:
        """On calls of one shape, which one trace serves."""
        searched = [call for n, call in enumerate(self.calls) if n not in self._held_back]
        ((shapes, _),) = Counter(shapes_of(call.tensors) for call in searched).most_common(1)
        alike = [call for call in searched if shapes_of(call.tensors) == shapes]
        probes = min(max(len(alike), _FEWEST_PROBES), _MOST_PROBES)
        with compiling():
            graph = capture(self.model, alike[0])
        try:
            return measure_noise(graph, [alike[n % len(alike)].tensors for n in range(probes)])
        except Exception as error:  # Any op may be in the graph, and trials still check the error.
            cause = cause_of(error)
            warnings.warn(f"mlirpipe takes all layers as equally sensitive: {cause}", stacklevel=2)
            return {}


@dataclasses.dataclass
class _Built:
    compiled: Compiled
    timed: Sequence[tuple[Arguments, float]]
    """Calls, each with its weight in the workload's mean call."""
    errors: Errors
    _timers: list[Any] = dataclasses.field(default_factory=list)

    def seconds(self) -> float:
        total = 0.0
        for call, weight in self.timed:
            args, kwargs = _copied(call)
            start = time.perf_counter()
            self.compiled(*args, **kwargs)
            if self.compiled._compiler.device.type == "cuda":
                torch.cuda.synchronize()
            total += weight * (time.perf_counter() - start)
        return total

    def works(self) -> list[Work]:
        if not self._timers:
            variants = (self.compiled._serve(call) for call, _ in self.timed)
            self._timers = [kernel_timer(each.program, each.target.executor) for each in variants]
        return [
            work_of(event)._replace(seconds=weight * event.seconds)
            for timer, (call, weight) in zip(self._timers, self.timed, strict=True)
            for event in timer(call.tensors)
        ]


def _copied(call: Arguments) -> tuple[Any, Any]:
    """A model may change its inputs."""
    return call.with_tensors([tensor.detach().clone() for tensor in call.tensors], [])


def _call(compiled: Compiled, call: Arguments) -> Any:
    args, kwargs = _copied(call)
    return compiled(*args, **kwargs)
