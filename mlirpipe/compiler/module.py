"""Compiles a module in two steps: into distinct kernels, then each of those into code."""

import io
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

import torch
from torch_mlir import ir

from mlirpipe.compiler.all_cores import with_helpers
from mlirpipe.compiler.bounds import MarkBounds
from mlirpipe.compiler.building import BuiltKernel, KernelBuilder, KernelSource, is_schedule
from mlirpipe.compiler.exactness import MarkExactWeights
from mlirpipe.compiler.kernel import Kernel, KernelUse
from mlirpipe.compiler.ordering import checks_first, siblings_together
from mlirpipe.compiler.planner import Planner, Scheduled
from mlirpipe.compiler.records import graph_key, recorded_kernels, recorded_skips
from mlirpipe.compiler.selecting import sources_for
from mlirpipe.compiler.weight_marks import Verdicts
from mlirpipe.compiler.weights import Recipe, WeightStore
from mlirpipe.errors import CompileError, InputError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, repeats
from mlirpipe.index_ir.symbols import argument_attributes
from mlirpipe.index_ir.tensor import Call, CallResult, in_order
from mlirpipe.mlir import builder
from mlirpipe.mlir.diagnostics import PassError
from mlirpipe.mlir.locations import Origin
from mlirpipe.passes.flops import FLOPS, CountFlops, count_bytes, flops_of, reduced_flops
from mlirpipe.passes.forming.memory import order_updates
from mlirpipe.passes.forming.skipping import skip
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.pipeline.reproducer import leave_reproducer
from mlirpipe.pipeline.stages import name_of
from mlirpipe.progress import showing
from mlirpipe.records.ranges import split_key
from mlirpipe.runtime.program.plan import Plan, Step
from mlirpipe.schedule.target import Target

_OUTLINING = "mlirpipe-outline-kernels"


@dataclass(frozen=True)
class CompiledModule:
    plan: Plan
    kernels: tuple[Kernel, ...]
    unread: Mapping[tuple[int, int], Recipe]
    """By step and operand, the weights that packing replaced. It holds no copy of them."""
    key: str = ""
    """The hash under which the tuning database keeps the rewrites to skip in this module."""

    def renamed(self, rename: repeats.Renaming) -> "CompiledModule":
        """The same code for other scopes."""

        def renamed_step(step: Step) -> Step:
            scopes = tuple(rename(Origin(scope)).scope or "" for scope in step.scopes)
            others = tuple(
                replace(each, step=renamed_step(each.step)) for each in step.alternatives
            )
            return replace(step, scopes=scopes, alternatives=others)

        uses = [replace(k._use, origins=tuple(map(rename, k._use.origins))) for k in self.kernels]
        kernels = (
            Kernel.of(u, k._built, k._builder) for u, k in zip(uses, self.kernels, strict=True)
        )
        plan = replace(self.plan, steps=tuple(map(renamed_step, self.plan.steps)))
        return replace(self, plan=plan, kernels=tuple(kernels))


def program_wide_names(modules: Sequence[CompiledModule]) -> dict[str, str]:
    """By key, a distinct name for each kernel of a program.

    Each module numbers its kernels from 0, so those that the first lacks get a prefix.
    """
    names: dict[str, str] = {}
    for number, module in enumerate(modules):
        for kernel in module.kernels:
            prefix = f"{number}/" if number else ""
            names.setdefault(kernel._use.source.key, prefix + kernel.name)
    return names


class OutlinedModule:
    """A module that has been through the first part of a pipeline, which changes it in place."""

    def __init__(
        self,
        module: ir.Module,
        target: Target,
        pipeline: Pipeline | None = None,
        weights: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        forming, self.builder = split(pipeline or target.pipeline(), target)
        saved, self._verdicts = io.BytesIO(), Verdicts()
        module.operation.write_bytecode(saved)
        try:
            Pipeline(weight_passes(weights or {}, self._verdicts), forming).run(module)
        except PassError as error:
            leave_reproducer(
                error, forming.stages, ir.Module.parse(saved.getvalue(), module.context)
            )
            raise
        with module.context, ir.Location.unknown():
            self._read(module)

    def _read(self, module: ir.Module) -> None:
        main = main_function(module)
        written = functions.read_function(main)
        self.signature = written.arguments, written.results
        marks = zip(written.arguments, argument_attributes(main), strict=False)
        self._weight_names = {a: m[attrs.NAME].value for a, m in marks if attrs.CONSTANT in m}
        if (graph := repeats.kernel_calls(written, module)) is None:
            raise CompileError(f"after '{_OUTLINING}', a pipeline may add ops only inside kernels")
        self._graph = graph
        order_updates(graph)
        tensors = in_order(graph.results)
        varying = [t.call for t in tensors if isinstance(t, CallResult) and not t.is_constant]
        self._calls = siblings_together(list(dict.fromkeys(varying)))
        sites: dict[str, list[Call]] = defaultdict(list)
        for call in self._calls:
            sites[call.callee].append(call)
        kernels = {builder.name_of(kernel): kernel for kernel in functions.kernels(module)}
        taken = set(map(builder.name_of, functions.functions(module)))
        uses = {
            calls[0]: use
            for name, all_calls in sites.items()
            for use, calls in _uses(kernels[name], all_calls, self.builder, taken)
        }
        self.kernels = [uses[call] for call in self._calls if call in uses]
        """The kernels that run in every call, not on weights alone, in order of first use."""
        self._constant_kernels = {
            name: KernelSource.of(kernel)
            for name, kernel in kernels.items()
            if attrs.CONSTANT in kernel.attributes
        }

    def link(
        self,
        weights: Mapping[str, torch.Tensor],
        ready: Mapping[str, BuiltKernel],
        store: WeightStore | None = None,
    ) -> CompiledModule:
        """Plan the calls. A kernel whose key is not in `ready` gets its default schedule."""
        store, target = store or WeightStore(), self.builder.target
        missing = [use for use in self.kernels if use.source.key not in ready]
        by_key = {**ready, **self.build_defaults(missing)}
        built = {use.source.name: by_key[use.source.key] for use in self.kernels}
        schedules = {use.source.name: _schedules(use, by_key) for use in self.kernels}
        recipes = {t: store.weight(name, weights[name]) for t, name in self._weight_names.items()}
        store.note_verdicts(self._verdicts, list(recipes.values()))
        planner = Planner(self._graph, recipes, self._constant_kernels, store)
        calls = checks_first(self._calls, {name for name in built if built[name].code.checks})
        steps = planner.steps(calls, schedules, {use.source.name: use for use in self.kernels})
        code = {each.name: each.built.code for group in schedules.values() for each in group}
        plan = Plan(
            target.name,
            target.features + tuple(sorted({f for each in code.values() for f in each.features})),
            code,
            tuple(steps),
            tuple(planner.weights),
            planner.arena_bytes,
        )
        kernels = (Kernel.of(use, built[use.source.name], self.builder) for use in self.kernels)
        return CompiledModule(plan, tuple(kernels), planner.unread)

    def build_defaults(self, uses: Sequence[KernelUse]) -> dict[str, BuiltKernel]:
        """Build with default schedules. LLVM, free of the GIL, overlaps the next schedule."""
        futures, built, builder = {}, {}, self.builder
        new = [use for use in uses if builder.would_cache(use.source)]
        # The longest go first, so that all processes finish at about the same time.
        new.sort(key=lambda use: -len(use.source.text))
        cores = min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
        shared = with_helpers(new, lambda use: builder.start_cached(use.source, {})(), cores)
        with closing(shared), ThreadPoolExecutor(1) as llvm_thread:
            ordered = itertools.chain(shared, (use for use in uses if use not in new))
            for number, use in enumerate(ordered, 1):
                with _blaming(use), showing(f"kernel {number} of {len(uses)}, {use.source.name}"):
                    pending = builder.start_cached(use.source, {})
                futures[use.source.key] = llvm_thread.submit(pending)
        for use in uses:
            with _blaming(use):
                built[use.source.key] = futures[use.source.key].result()
        return built


def weight_passes(weights: Mapping[str, torch.Tensor], verdicts: Verdicts) -> Pipeline:
    """All the passes that look at values."""
    return Pipeline(MarkExactWeights(weights, verdicts), MarkBounds(weights, verdicts))


def compile_module(
    module: ir.Module,
    weights: Mapping[str, torch.Tensor],
    target: Target,
    *,
    pipeline: Pipeline | None = None,
    database: str | os.PathLike[str] | None = None,
    store: WeightStore | None = None,
) -> CompiledModule:
    """Compile the one function of `module`. `weights` has its constant arguments by name."""
    key = graph_key(module, *split(pipeline or target.pipeline(), target))
    skip(module, recorded_skips(key, database))
    outlined = OutlinedModule(module, target, pipeline, weights)
    sources = [use.source for use in outlined.kernels]
    tuned = recorded_kernels(sources, outlined.builder, database)
    return replace(outlined.link(weights, tuned, store), key=key.kernel)


def _schedules(use: KernelUse, built: Mapping[str, BuiltKernel]) -> list[Scheduled]:
    """The kernel's code for any sizes, then that for ranges: the tuned before the defaults."""
    name, usual = use.source.name, built[use.source.key]
    ranges = [
        ({use.work: split_key(key)[1]}, kernel)
        for key, kernel in built.items()
        if split_key(key)[0] == use.source.key != key
    ]
    numbers: dict[int, int] = {}  # One build may serve several ranges.
    return [Scheduled(name, usual, {})] + [
        Scheduled(f"{name}.{numbers.setdefault(id(kernel), len(numbers) + 1)}", kernel, bounds)
        for bounds, kernel in (*ranges, *usual.ranges)
    ]


@contextmanager
def _blaming(use: KernelUse) -> Iterator[None]:
    try:
        yield
    except CompileError as error:
        error.origins = use.origins
        raise


def split(pipeline: Pipeline, target: Target) -> tuple[Pipeline, KernelBuilder]:
    """The stages for the whole module, and from the first schedule on, those for each kernel.

    Kernels go through the second part one at a time, so that each can be cached and tuned.
    """
    if not isinstance(pipeline, Pipeline):
        raise InputError(f"pipeline must be a mlirpipe.Pipeline, not {type(pipeline).__name__}")
    default = target.pipeline()
    lowering = name_of(default[-1])
    pipeline = _expanded(pipeline, lowering)
    for needed in (_OUTLINING, lowering):
        if needed not in pipeline:
            raise InputError(
                f"a pipeline for {target.name} needs the stage '{needed}':"
                f" start from Pipeline.default('{target.name}')"
            )
    start, end = pipeline.index(_OUTLINING), pipeline.index(lowering)
    schedules = [position for position in range(start, end) if is_schedule(pipeline[position])]
    first, last = (schedules[0], schedules[-1] + 1) if schedules else (end, end)
    forming, lowers = pipeline[:first], pipeline[last:]
    usual = default[first : len(default) - len(lowers)]
    is_usual = forming + usual + lowers == default
    return forming, KernelBuilder(target, pipeline[first:last], lowers, usual if is_usual else None)


def _expanded(pipeline: Pipeline, but: str) -> Pipeline:
    """With each pass that stands for others, such as `mlirpipe-to-cpu`, replaced by those."""
    return Pipeline(
        _expanded(stage.pipeline(), but)
        if hasattr(stage, "pipeline") and name_of(stage) != but
        else stage
        for stage in pipeline
    )


def main_function(module: ir.Module) -> ir.Operation:
    candidates = functions.entry_points(module)
    named = [function for function in candidates if builder.name_of(function) == "main"]
    if len(named or candidates) != 1:
        raise InputError("the module must have exactly one function, or one called @main")
    return (named or candidates)[0]


def _uses(
    kernel: ir.Operation, all_calls: list[Call], builder: KernelBuilder, taken: set[str]
) -> Iterator[tuple[KernelUse, list[Call]]]:
    """One, unless a selection splits the kernel. The calls then get their own kernels' names."""
    if FLOPS not in kernel.attributes:  # The user's pipeline may leave the pass out.
        CountFlops().run(kernel.opview)
    flops, nbytes, reduced = flops_of(kernel), count_bytes(kernel), reduced_flops(kernel)
    for source, calls in sources_for(kernel, all_calls, builder, taken):
        for call in calls:
            call.callee = source.name
        origins = tuple(dict.fromkeys(origin for call in calls for origin in call.origins))
        sizes = tuple(calls[0].sizes)
        yield KernelUse(source, len(calls), flops, nbytes, origins, sizes, reduced), calls
