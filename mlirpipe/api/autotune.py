"""`mlirpipe.tune`, and the tuning that `torch.compile` does under `mode="max-autotune"`."""

import contextlib
import copy
import dataclasses
import itertools
import time
from collections.abc import Sequence
from os import PathLike
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram
from torch_mlir import ir

from mlirpipe.api.tolerance import Measure, RoundedModel, tune_precisions
from mlirpipe.compiler import targets
from mlirpipe.compiler.linalg import Linalg, LinalgSource
from mlirpipe.compiler.program_builder import build_program
from mlirpipe.compiler.subgraph_compiler import SubgraphCompiler
from mlirpipe.compiler.variants import Options
from mlirpipe.compiler.weights import WeightStore
from mlirpipe.errors import InputError
from mlirpipe.generation.generator import Generator
from mlirpipe.generation.profiling import serving, usual_calls
from mlirpipe.import_.capture.capture import Model, captures, example_arguments
from mlirpipe.import_.capture.dynamic_shapes import changed, declared, shapes_of
from mlirpipe.import_.capture.patches.isolation import compiling
from mlirpipe.import_.graph.graph import Graph
from mlirpipe.import_.linalg.subgraph import Subgraph
from mlirpipe.index_ir import functions
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.precisions import Quantize
from mlirpipe.records.database import Database, DatabasePath
from mlirpipe.report.events import observed
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.binding import complaint, sizes_for
from mlirpipe.runtime.program.plan import Plan
from mlirpipe.runtime.program.program import Program, RunPlan
from mlirpipe.schedule.target import Target
from mlirpipe.scopes import as_patterns, check_patterns, of_model
from mlirpipe.sizes import value_of
from mlirpipe.tuning import display, session
from mlirpipe.tuning.measuring.subject import Part, TunableModel
from mlirpipe.tuning.report import Report
from mlirpipe.tuning.session import Settings
from mlirpipe.tuning.workers import sandbox
from mlirpipe.tuning.workload import representatives

Tunable: TypeAlias = Model | Linalg | Generator

_USUAL_REPLY = 128
"""Tokens. It weighs a generator's steps against its prompts."""


def tune(
    model: Tunable,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    target: str = "auto",
    budget: float | None = 60,
    trials: int | None = None,
    database: DatabasePath = None,
    search: str = "guided",
    seed: int = 0,
    executor: Any = None,
    pipeline: Pipeline | None = None,
    progress: bool = False,
    exact: bool = False,
    dynamic_shapes: Any = None,
    workload: Sequence[Any] | None = None,
    quantize: Quantize = None,
    tolerance: float | None = None,
    error: Measure | None = None,
    scopes: str | Sequence[str] = (),
    eager: str | Sequence[str] = (),
) -> Report:
    """Search for faster schedules, and store those that win in `database` for `compile` to use.

    `model`, `args`, `kwargs`, `target`, `database`, `pipeline`, `exact`, `dynamic_shapes`,
    `quantize` and `eager` are as for `compile`. Run-time sizes are tuned at their values in `args`,
    or for `workload`: a list of such `args`, as frequent as in real use. Each range of sizes then
    gets its own schedules. A generator is tuned as it was compiled, for prompts in either.
    Tuning stops after `budget` seconds or `trials` candidates, or when little is left to gain.
    `search` is "guided" or "random". `executor` is a Dask client or a
    `concurrent.futures.Executor` to build and time on. `progress` shows a table on stderr.
    With `scopes`, only the kernels that have a scope which one of those patterns selects are tuned.

    With `tolerance`, it searches each layer's precision instead, keeping `error(got, want)` within
    that on every call. By default that is the relative L2 error. Give the report's `precisions` to
    `compile` as `quantize`. The scopes that `quantize` selects here are left as it says.
    """
    started = time.monotonic()
    settings = Settings(budget, trials, search, seed, executor, as_patterns(scopes, "scopes"))
    options = Options(
        target, database=database, pipeline=pipeline, exact=exact, quantize=quantize, eager=eager
    )
    if isinstance(model, Generator):
        given = {"kwargs": kwargs, "dynamic_shapes": dynamic_shapes, "tolerance": tolerance}
        options = _options_of_generator(model, options, given)
    elif tolerance is not None:
        if isinstance(model, ir.Module | str | PathLike):
            raise InputError(
                "tolerance is for a PyTorch model: linalg has no real weights or inputs"
            )
        examples, tensors = _examples_and_calls(model, args, kwargs, workload)
        calls = [examples._replace(tensors=each) for each in tensors]
        subject = RoundedModel(model, examples, calls, options, dynamic_shapes, error)
        return tune_precisions(subject, tolerance, settings, progress)
    if error is not None:
        raise InputError("error says how to measure a tolerance, and none was given")
    opened = Database(options.database).create()
    # The first worker takes seconds to start, which it can do while the model is compiled.
    with sandbox.children.one() if executor is None else contextlib.nullcontext():
        parts, resolved = subject_of(
            model, args, kwargs, options, dynamic_shapes, workload, settings.scopes
        )
    with display.watching(progress) as watcher:
        report = session.run(parts, resolved, opened, settings, started, watcher)
    return dataclasses.replace(report, precisions=options.precisions.to_dict())


def tune_graph(options: Options, graph: Graph, inputs: Sequence[Any], budget: float) -> Report:
    """Tune those kernels of a graph that have no record yet. A compile will find the records."""
    started = time.monotonic()
    settings = Settings(budget, skips_tuned=True)
    database = Database(options.database).create()
    subject, target = _of_graph(_PartCompiler(options, inputs), graph, [inputs])
    with display.watching(True) as watcher:
        return session.run(subject, target, database, settings, started, watcher)


def subject_of(
    model: Tunable,
    args: Any,
    kwargs: dict[str, Any] | None,
    options: Options,
    dynamic_shapes: Any = None,
    workload: Sequence[Any] | None = None,
    scopes: Sequence[str] = (),
) -> tuple[TunableModel, Target]:
    """The patterns in `scopes` are only checked."""
    if isinstance(model, Generator):
        found = _of_generator(model, [args] if workload is None else workload, options)
        check_patterns(scopes, {s for each in found[0].kernels.values() for s in each.use.scopes})
        return found
    if isinstance(model, ir.Module | str | PathLike):
        if workload is not None:
            raise InputError("a workload is for a PyTorch model; linalg is tuned at sizes of 128")
        return _of_linalg(model, options, scopes)
    examples, calls = _examples_and_calls(model, args, kwargs, workload)
    compiler, shapes = _PartCompiler(options, examples.tensors), shapes_of(examples.tensors)
    with compiling():
        if dynamic_shapes is None and not isinstance(model, ExportedProgram):
            varying = changed(shapes, list(map(shapes_of, calls)))
        else:
            varying = declared(model, examples, dynamic_shapes is None or dynamic_shapes)
        for each in {shapes, *map(shapes_of, calls)}:
            varying.check(each)
        graph = next(captures(model, examples, varying))
        check_patterns(scopes, known := options.check_patterns(model, graph))
        with of_model(known):
            return _of_graph(compiler, graph, calls)


def _examples_and_calls(
    model: Model, args: Any, kwargs: dict[str, Any] | None, workload: Sequence[Any] | None
) -> tuple[Arguments, list[list[torch.Tensor]]]:
    """The arguments to trace with, and the tensors of each call to tune for."""
    if workload is None:
        workload = [args]
    if not isinstance(workload, list | tuple) or not workload:
        raise InputError("workload must be a list with the `args` of at least one call")
    calls = [example_arguments(model, each, kwargs) for each in workload]
    examples = max(calls, key=lambda call: sum(map(torch.numel, call.tensors)))
    if args is not None:
        examples = example_arguments(model, args, kwargs)

    def kind(call: Arguments) -> object:
        return call.structure, [(x.dtype, x.dim(), x.device) for x in call.tensors]

    for number, call in enumerate(calls):
        if kind(call) != kind(examples):
            raise InputError(f"call {number} of the workload differs in more than its sizes")
    return examples, [call.tensors for call in calls]


def _options_of_generator(generator: Generator, options: Options, given: dict[str, Any]) -> Options:
    own = generator._compiled("tuning").options
    if dataclasses.replace(options, database=None) != Options():
        raise InputError("a generator is tuned as it was compiled: give these options to that")
    for name in (name for name, value in given.items() if value is not None):
        raise InputError(f"tuning a generator takes no {name}")
    return dataclasses.replace(own, database=options.database or own.database)


def _of_generator(
    generator: Generator, workload: Sequence[Any], options: Options
) -> tuple[TunableModel, Target]:
    """Its step, in reading each of the prompts and in a reply to it."""
    if not isinstance(workload, list | tuple) or not workload:
        raise InputError("workload must be a list with the `input_ids` of at least one call")
    compilation, calls = generator._compiled("tuning"), []
    for inputs in workload:
        inputs = inputs[0] if isinstance(inputs, tuple) and len(inputs) == 1 else inputs
        first, step = usual_calls(compilation.saved(), generator._example(inputs))
        calls += [first, *[step] * _USUAL_REPLY]
    variant = compilation.variants[serving([each.program for each in compilation.variants], step)]
    calls = [each for each in calls if serving([variant.program], each) == 0]
    with compiling():
        return _of_graph(_PartCompiler(options, ()), compilation.graph_of(variant), calls)


def _of_linalg(
    source: Linalg, options: Options, scopes: Sequence[str]
) -> tuple[TunableModel, Target]:
    compiler = SubgraphCompiler(options, ())
    target, module = _runnable(compiler.target), compiler.marked(LinalgSource.of(source).parse())
    check_patterns(scopes, known := options.check_linalg(module))
    if not functions.functions(module):
        return TunableModel([]), target
    with of_model(known):
        return TunableModel([Part(module, None, target, options.pipeline, WeightStore())]), target


class _PartCompiler(SubgraphCompiler):
    def compile_subgraph(self, subgraph: Subgraph) -> Part:
        module, target = self.marked(subgraph.module), _runnable(self.target)
        return Part(module, subgraph.weights, target, self.options.pipeline, self.store)


def _of_graph(
    compiler: _PartCompiler, graph: Graph, calls: Sequence[Sequence[Any]]
) -> tuple[TunableModel, Target]:
    program, built = build_program(graph, compiler)
    target, parts = _runnable(compiler.target), {id(part.plan): part for part in built}
    steps = [each for each in program.instructions if isinstance(each, RunPlan)]
    sizes = _sizes_of(program, calls)
    flops = sum(value_of(s.flops or 0, step.sizes) for step in steps for s in step.plan.steps)
    ranges = []
    for call, frequency in representatives([max(1, value_of(flops, each)) for each in sizes]):
        copies = {number: copy.copy(part) for number, part in parts.items()}
        for step in steps:
            copies[id(step.plan)].sizes = [value_of(size, sizes[call]) for size in step.sizes]
        if parts and not target.is_estimated and compiler.device.type == target.device:
            _hand_out_inputs(program, copies, calls[call], target)
        ranges.append([copies[id(plan)] for plan in program.plans])
        for part in ranges[-1] if len(calls) > 1 else ():
            part.frequency = frequency
    for alike in zip(*ranges, strict=True):
        for part in alike:
            part.all_sizes = [each.sizes for each in alike]
    return TunableModel(list(itertools.chain(*ranges))), target


def _sizes_of(program: Program, calls: Sequence[Sequence[Any]]) -> list[list[int]]:
    if len(calls) == 1 and not program.example_sizes:
        return [[]]
    found = []
    for number, inputs in enumerate(calls):
        if (sizes := sizes_for(program, inputs)) is None:
            reason = complaint(program, inputs)
            raise InputError(f"one program cannot serve call {number} of the workload: {reason}")
        found.append(sizes)
    return found


def _runnable(target: Target) -> Target:
    """With no GPU, winners are checked in the emulator."""
    return targets.resolve(target.name, emulate=True) if target.is_estimated else target


def _hand_out_inputs(
    program: Program, parts: dict[int, Part], inputs: Sequence[Any], target: Target
) -> None:
    """Run the model once, on copies of all that it might change, to see what each part is given."""

    def executor_for(plan: Plan) -> Any:
        executor = target.executor(plan)

        def run(
            given: Sequence[torch.Tensor],
            outputs: Sequence[torch.Tensor],
            sizes: Sequence[int] = (),
        ) -> None:
            parts[id(plan)].inputs = [tensor.clone() for tensor in given]
            parts[id(plan)].sizes = list(sizes)
            executor.run(given, outputs, sizes)

        return SimpleNamespace(run=run)

    def cloned(item: Any) -> Any:
        return item.detach().clone() if isinstance(item, torch.Tensor) else item

    with torch.no_grad(), torch.random.fork_rng([] if target.device == "cpu" else None):
        observed(program, executor_for).run([cloned(item) for item in inputs])
