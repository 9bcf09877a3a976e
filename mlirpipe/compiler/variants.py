"""What `compile` and the `torch.compile` backend share: options, and the programs of a model."""

import itertools
import warnings
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import Any

import torch
from torch_mlir import ir

from mlirpipe.compiler import targets
from mlirpipe.compiler.kernel import Kernel
from mlirpipe.compiler.module import CompiledModule, compile_module, split
from mlirpipe.compiler.program_builder import ProgramCompiler
from mlirpipe.compiler.program_cache import cached_program
from mlirpipe.compiler.weights import WeightStore
from mlirpipe.errors import InputError
from mlirpipe.import_.constants import Snapshot
from mlirpipe.import_.graph import Graph, weight
from mlirpipe.import_.isolation import compiling as compiling
from mlirpipe.import_.subgraph import Subgraph
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.runtime.binding import Binder
from mlirpipe.runtime.plan import Plan
from mlirpipe.runtime.program import Program
from mlirpipe.runtime.runner import Runner
from mlirpipe.runtime.summary import Summary
from mlirpipe.schedule.interpreter import idle_schedule_message
from mlirpipe.schedule.target import Target

CACHED_VARIANTS = 32
MANY_COMPILES = 7
"""`generate()` takes four for a decoder and six with an encoder. Dynamo gives up after eight."""

_summaries: deque[Summary] = deque(maxlen=1000)


def summaries() -> list[Summary]:
    """The summaries of the graphs compiled in this process, oldest first; the last 1,000."""
    return list(_summaries)


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    emulate: bool = False
    database: str | PathLike[str] | None = None
    pipeline: Pipeline | None = None
    fallback: bool = True
    exact: bool = False
    waits: bool = True
    """Whether a call waits for the GPU to learn if an index was out of range."""

    def __post_init__(self) -> None:
        if self.pipeline is not None and not isinstance(self.pipeline, Pipeline):
            kind = type(self.pipeline).__name__
            raise InputError(f"pipeline must be a mlirpipe.Pipeline, not {kind}")


@dataclass
class Variant:
    """One compile of a model."""

    program: Program
    modules: list[CompiledModule]
    """The compiler's result for each of the program's plans."""
    target: Target
    moves: dict[str, torch.Tensor | None] = field(default_factory=dict)
    """The buffers that are in another slot after a call."""
    last_use: int = 0

    @property
    def kernels(self) -> list[Kernel]:
        """A kernel that several subgraphs call is listed once."""
        distinct: dict[str, Kernel] = {}
        for kernel in (kernel for module in self.modules for kernel in module.kernels):
            key = kernel._use.source.key
            if earlier := distinct.get(key):
                scopes = tuple(dict.fromkeys(earlier.scopes + kernel.scopes))
                kernel = replace(earlier, scopes=scopes, calls=earlier.calls + kernel.calls)
            distinct[key] = kernel
        return list(distinct.values())

    @cached_property
    def binder(self) -> Binder:
        return Binder(self.program)

    @cached_property
    def runner(self) -> Runner:
        """Made on the first call, so that a GPU program compiles where it cannot run."""
        return Runner(self.program, self.target.executor)


class ModelCompiler:
    """Compiles one model for any number of shapes, which share its snapshot of the weights."""

    def __init__(self, options: Options, inputs: Sequence[Any]) -> None:
        devices = [item.device for item in inputs if isinstance(item, torch.Tensor)]
        gpu = next((device for device in devices if device.type == "cuda"), None)
        name = options.target
        if name == "auto":
            name = "cpu" if gpu is None else "cuda"
        self.options = options
        self.target = targets.resolve(name, options.emulate, gpu and gpu.index, options.waits)
        if gpu is not None and (name == "cpu" or options.emulate):
            raise InputError(f"this target runs on the CPU, but an input is on {gpu}")
        self.device = gpu or torch.device("cpu")
        self.snapshot, self.store = Snapshot(), WeightStore()

    def marked(self, module: ir.Module) -> ir.Module:
        """`module`, with the options that passes read set as attributes of its function."""
        if self.options.exact:
            for function in functions.entry_points(module):
                function.attributes[attrs.EXACT] = ir.UnitAttr.get(module.context)
        return module

    def warn_of_idle_schedules(self, modules: Sequence[CompiledModule]) -> None:
        """Or the author of a schedule that matches nothing would time the default unawares."""
        if self.options.pipeline is None or not modules:
            return
        kernels = [kernel for module in modules for kernel in module.kernels]
        for name in split(self.options.pipeline, self.target)[1].users_schedules:
            if not any(name in kernel.changed_by for kernel in kernels):
                message = idle_schedule_message(name, "".join(kernel.ir() for kernel in kernels))
                warnings.warn(f"mlirpipe: {message}", stacklevel=2)

    def compile(self, graph: Graph) -> Variant:
        modules = {}
        for item in filter(None, map(weight, graph.writes)):
            if isinstance(item.tensor, torch.nn.Parameter) and not self.snapshot.keeps(item.tensor):
                # It becomes state with the value that it has now, which must be the compiled one.
                self.store.weight(self.snapshot.name(item), item.tensor).make()

        def compile_subgraph(subgraph: Subgraph) -> Plan:
            module = compile_module(
                self.marked(subgraph.module),
                subgraph.weights,
                self.target,
                pipeline=self.options.pipeline,
                database=self.options.database,
                store=self.store,
            )
            modules[id(module.plan)] = module
            return module.plan

        # A fault in the user's own pipeline is an error, not a fallback.
        fallback, is_default = self.options.fallback, self.options.pipeline is None
        compiler = ProgramCompiler(
            compile_subgraph,
            self.device,
            self.snapshot,
            fallback,
            survives_faults=is_default,
            is_for_cpu=self.target.name == "cpu",
            exact=self.options.exact,
        )

        def build() -> tuple[Program, list[CompiledModule]]:
            program = compiler.compile(graph)
            return program, [modules[id(plan)] for plan in program.plans]

        program, used = cached_program(graph, self, build)
        _summaries.append(program.summary)
        self.warn_of_idle_schedules(used)
        return Variant(program, used, self.target, graph.moves)


class VariantCache:
    """Keeps the first variant and those used last. A hit never waits for another's compile."""

    def __init__(self, checks_strides: bool = True) -> None:
        self._checks_strides = checks_strides
        self._variants: dict[Hashable, tuple[Variant, ...]] = {}
        self._clock = itertools.count()

    def find(self, key: Hashable, inputs: Sequence[Any]) -> tuple[Variant, list[int]] | None:
        """The oldest variant that serves the inputs, and the values of its symbols.

        `key` has all that a program depends on besides the inputs' sizes and strides.
        """
        for variant in self._variants.get(key, ()):
            sizes = variant.binder.sizes(inputs)
            if sizes is not None and (
                not self._checks_strides or variant.binder.has_strides(inputs, sizes)
            ):
                variant.last_use = next(self._clock)
                return variant, sizes
        return None

    def add(self, key: Hashable, variant: Variant) -> None:
        """Call it under `compiling`. Readers take no lock, so nothing is changed in place."""
        variant.last_use = next(self._clock)
        pairs = [(k, v) for k, kept in self._variants.items() for v in kept] + [(key, variant)]
        if len(pairs) > 1 + CACHED_VARIANTS:
            pairs.pop(min(range(1, len(pairs)), key=lambda n: pairs[n][1].last_use))
        self._variants = {k: tuple(v for other, v in pairs if other == k) for k in dict(pairs)}

    def clear(self) -> None:
        self._variants = {}


def warn_of_recompiles(name: str, count: int, change: str) -> None:
    """Once for each model. `count` includes this compile."""
    if count == MANY_COMPILES:
        warnings.warn(
            f"mlirpipe is compiling {name} for the {count}th time: {change}", stacklevel=2
        )
