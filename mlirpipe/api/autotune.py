"""`mlirpipe.tune`, and the tuning that `torch.compile` does under `mode="max-autotune"`."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from os import PathLike
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram
from torch_mlir import ir

from mlirpipe.compiler import targets
from mlirpipe.compiler.linalg import Linalg, LinalgSource
from mlirpipe.compiler.program_builder import ProgramCompiler
from mlirpipe.compiler.variants import ModelCompiler, Options, compiling
from mlirpipe.compiler.weights import WeightStore
from mlirpipe.import_.capture import Model, captures, example_arguments
from mlirpipe.import_.dynamic_shapes import declared, shapes_of
from mlirpipe.import_.graph import Graph
from mlirpipe.import_.subgraph import Subgraph
from mlirpipe.index_ir import functions
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.records.database import Database, DatabasePath
from mlirpipe.runtime.plan import Plan
from mlirpipe.runtime.program import Program, RunPlan
from mlirpipe.runtime.runner import Runner
from mlirpipe.runtime.sizes import value_of
from mlirpipe.schedule.target import Target
from mlirpipe.tuning import display, session
from mlirpipe.tuning.measuring.subject import Part, TunableModel
from mlirpipe.tuning.report import Report
from mlirpipe.tuning.session import Settings
from mlirpipe.tuning.workers import sandbox

Tunable: TypeAlias = Model | Linalg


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
) -> Report:
    """Search for faster schedules, and store those that win in `database` for `compile` to use.

    `model`, `args`, `kwargs`, `target`, `database`, `pipeline`, `exact` and `dynamic_shapes` are as
    for `compile`. Run-time sizes are tuned at their values in `args`.
    Tuning stops after `budget` seconds or `trials` candidates, or when little is left to gain.
    `search` is "guided" or "random". `executor` is a Dask client or a
    `concurrent.futures.Executor` to build and time on. `progress` shows a table on stderr.
    """
    started = time.monotonic()
    settings = Settings(budget, trials, search, seed, executor)
    options = Options(target, database=database, pipeline=pipeline, exact=exact)
    opened = Database(database).create()
    # The first worker takes seconds to start, which it can do while the model is compiled.
    with sandbox.children.one() if executor is None else contextlib.nullcontext():
        subject, resolved = subject_of(model, args, kwargs, options, dynamic_shapes)
    with display.watching(progress) as watcher:
        return session.run(subject, resolved, opened, settings, started, watcher)


def tune_graph(
    compiler: ModelCompiler,
    graph: Graph,
    inputs: Sequence[Any],
    budget: float,
) -> Report:
    """Tune those kernels of a graph that have no record yet. `compiler` will find the records."""
    started = time.monotonic()
    settings = Settings(budget, skips_tuned=True)
    database = Database(compiler.options.database).create()
    subject, target = _of_graph(compiler, graph, inputs)
    with display.watching(True) as watcher:
        return session.run(subject, target, database, settings, started, watcher)


def subject_of(
    model: Tunable,
    args: Any,
    kwargs: dict[str, Any] | None,
    options: Options,
    dynamic_shapes: Any = None,
) -> tuple[TunableModel, Target]:
    if isinstance(model, ir.Module | str | PathLike):
        return _of_linalg(model, options)
    examples = example_arguments(model, args, kwargs)
    compiler = ModelCompiler(options, examples.tensors)
    with compiling:
        keeps_own = dynamic_shapes is None and isinstance(model, ExportedProgram)
        varying = declared(model, examples, keeps_own or dynamic_shapes)
        varying.check(shapes_of(examples.tensors))
        return _of_graph(compiler, next(captures(model, examples, varying)), examples.tensors)


def _of_linalg(source: Linalg, options: Options) -> tuple[TunableModel, Target]:
    compiler = ModelCompiler(options, ())
    target, module = _runnable(compiler.target), compiler.marked(LinalgSource.of(source).parse())
    if not functions.functions(module):
        return TunableModel([]), target
    return TunableModel([Part(module, None, target, options.pipeline, WeightStore())]), target


def _of_graph(
    compiler: ModelCompiler, graph: Graph, inputs: Sequence[Any]
) -> tuple[TunableModel, Target]:
    target, options, store = _runnable(compiler.target), compiler.options, WeightStore()
    parts: dict[int, Part] = {}

    def compile_subgraph(subgraph: Subgraph) -> Plan:
        part = Part(
            compiler.marked(subgraph.module), subgraph.weights, target, options.pipeline, store
        )
        parts[id(part.plan)] = part
        return part.plan

    program = ProgramCompiler(
        compile_subgraph, compiler.device, is_for_cpu=target.name == "cpu", exact=options.exact
    ).compile(graph)
    used = [parts[id(plan)] for plan in program.plans]
    for step in (each for each in program.instructions if isinstance(each, RunPlan)):
        parts[id(step.plan)].sizes = [value_of(size, program.example_sizes) for size in step.sizes]
    if used and not target.is_estimated and compiler.device.type == target.device:
        _hand_out_inputs(program, parts, inputs, target)
    return TunableModel(used), target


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

    def copy(item: Any) -> Any:
        return item.detach().clone() if isinstance(item, torch.Tensor) else item

    constants = {number: copy(constant) for number, constant in program.constants.items()}
    runner = Runner(dataclasses.replace(program, constants=constants), executor_for)
    with torch.no_grad(), torch.random.fork_rng([] if target.device == "cpu" else None):
        runner.run([copy(item) for item in inputs])
