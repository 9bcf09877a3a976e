"""What `compile` and the `torch.compile` backend share: the programs of a model.

`ModelCompiler.compile` is the top of the driver. It asks `program_cache` for a graph's program, and
on a miss calls `program_builder`, which hands each subgraph to `subgraph_compiler`.
"""

import itertools
import warnings
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from mlirpipe.compiler.kernel import Kernel
from mlirpipe.compiler.module import CompiledModule, program_wide_names, split
from mlirpipe.compiler.program_builder import build_program
from mlirpipe.compiler.program_cache import cache_entry
from mlirpipe.compiler.subgraph_compiler import Options as Options
from mlirpipe.compiler.subgraph_compiler import SubgraphCompiler
from mlirpipe.import_.graph import Graph
from mlirpipe.import_.isolation import compiling as compiling
from mlirpipe.progress import showing
from mlirpipe.runtime.binding import Binder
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
        names, distinct = program_wide_names(self.modules), dict[str, Kernel]()
        for kernel in (kernel for module in self.modules for kernel in module.kernels):
            name = names[kernel._use.source.key]
            if earlier := distinct.get(name):
                scopes = tuple(dict.fromkeys(earlier.scopes + kernel.scopes))
                kernel = replace(earlier, scopes=scopes, calls=earlier.calls + kernel.calls)
            distinct[name] = replace(kernel, name=name)
        return list(distinct.values())

    @cached_property
    def binder(self) -> Binder:
        return Binder(self.program)

    @cached_property
    def runner(self) -> Runner:
        """Made on the first call, so that a GPU program compiles where it cannot run."""
        return Runner(self.program, self.target.executor)


class ModelCompiler(SubgraphCompiler):
    """Compiles one model for any number of shapes, which share its snapshot of the weights."""

    @showing("Compiling")
    def compile(self, graph: Graph) -> Variant:
        with torch.no_grad(), _disable_current_modes(), self.store.one_program() as forms:
            self.snapshot.admit(graph)
            entry = cache_entry(graph, self)
            if entry is None or (result := entry.read()) is None:
                result = build_program(graph, self)
                if entry is not None:
                    entry.write(result, forms)
        program, modules = result
        _summaries.append(program.summary)
        self.warn_of_idle_schedules(modules)
        return Variant(program, modules, self.target, graph.moves)

    def export_weights(self) -> tuple[Any, ...]:
        """What a copy of the model's compiler needs of the snapshot, for `import_weights`."""
        return dict(self.snapshot.copies), dict(self.snapshot.kinds), self.store

    def import_weights(self, weights: tuple[Any, ...]) -> None:
        self.snapshot.copies, self.snapshot.kinds, self.store = weights
        self.snapshot.keys = self.store.keys

    def warn_of_idle_schedules(self, modules: Sequence[CompiledModule]) -> None:
        """Or the author of a schedule that matches nothing would time the default unawares."""
        if self.options.pipeline is None or not modules:
            return
        kernels = [kernel for module in modules for kernel in module.kernels]
        for name in split(self.options.pipeline, self.target)[1].users_schedules:
            if not any(name in kernel.changed_by for kernel in kernels):
                message = idle_schedule_message(name, "".join(kernel.ir() for kernel in kernels))
                warnings.warn(f"mlirpipe: {message}", stacklevel=2)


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
