"""What `compile` and the `torch.compile` backend share: the programs of a model.

`ModelCompiler.compile` is the top of the driver. It asks `program_cache` for a graph's program, and
on a miss calls `program_builder`, whose `subgraphs` are each built by `subgraph_compiler`.
"""

import warnings
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from mlirpipe.compiler.kernel import Kernel
from mlirpipe.compiler.module import CompiledModule, program_wide_names, split
from mlirpipe.compiler.program_builder import build_program
from mlirpipe.compiler.program_cache import cache_entry
from mlirpipe.compiler.subgraph_compiler import Options as Options
from mlirpipe.compiler.subgraph_compiler import SubgraphCompiler
from mlirpipe.errors import InputError
from mlirpipe.import_.graph.graph import Graph
from mlirpipe.progress import showing
from mlirpipe.runtime.calls.entry import Entry
from mlirpipe.runtime.cpu.architectures import architecture_with
from mlirpipe.runtime.program.program import Program
from mlirpipe.runtime.program.summary import Summary
from mlirpipe.runtime.torch.adapter import TORCH
from mlirpipe.schedule.interpreter import idle_schedule_message
from mlirpipe.schedule.target import Target

CACHED_VARIANTS = 32
MANY_COMPILES = 7
"""The compile that warns. `generate()` needs up to six, and Dynamo gives up after eight."""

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
    """By path, the tensor that holds a buffer after a call, if the call changes its shape."""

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

    def entry(self, after: Callable[[], None] | None = None) -> Entry:
        """A GPU's plans are loaded at their first call, so compiling for one needs no GPU."""
        executor_for = None if self.target.name == "cpu" else self.target.executor
        return Entry(self.program, TORCH, executor_for, after)


class ModelCompiler(SubgraphCompiler):
    """Compiles one model for any number of shapes, which share its snapshot of the weights."""

    @showing("Compiling")
    def compile(self, graph: Graph, left_out: tuple[str, ...] = ()) -> Variant:
        with torch.no_grad(), _disable_current_modes(), self.store.one_program() as usage:
            self.snapshot.admit(graph)
            self.store.changed = self.snapshot.changed
            entry = cache_entry(graph, self)
            if entry is None or (result := entry.read()) is None:
                result = build_program(graph, self)
                if entry is not None:
                    entry.write(result, usage)
        program, modules = result
        summary = program.summary
        _summaries.append(replace(summary, left_out=left_out) if left_out else summary)
        self.warn_of_idle_schedules(modules)
        return Variant(program, modules, self.target, graph.moves)

    def for_level(self, name: str) -> "ModelCompiler":
        """A twin for another CPU, with the same snapshot."""
        twin = ModelCompiler(replace(self.options, target=name), ())
        if {twin.target.name, self.target.name} != {"cpu"}:
            raise InputError("one file can hold several levels of CPU, but only one kind of GPU")
        if len({architecture_with(each.target.features) for each in (self, twin)}) > 1:
            raise InputError(f"one file holds code for one architecture, and {name} is of another")
        twin.snapshot, twin.store = self.snapshot, self.store
        return twin

    def export_weights(self) -> tuple[Any, ...]:
        """What a copy of the model's compiler needs of the snapshot, for `import_weights`."""
        return dict(self.snapshot.copies), dict(self.snapshot.kinds), self.store

    def import_weights(self, weights: tuple[Any, ...]) -> None:
        self.snapshot.copies, self.snapshot.kinds, self.store = weights
        self.snapshot.keys = self.store.keys

    def warn_of_idle_schedules(self, modules: Sequence[CompiledModule]) -> None:
        """Warn of a user's schedule that changed no kernel, since the default then runs instead."""
        if self.options.pipeline is None or not modules:
            return
        kernels = [kernel for module in modules for kernel in module.kernels]
        for name in split(self.options.pipeline, self.target)[1].users_schedules:
            if not any(name in kernel.changed_by for kernel in kernels):
                message = idle_schedule_message(name, "".join(kernel.ir() for kernel in kernels))
                warnings.warn(f"mlirpipe: {message}", stacklevel=2)


def warn_of_recompiles(name: str, count: int, change: str) -> None:
    """Warn once of a model that keeps being compiled. `count` includes this compile."""
    if count == MANY_COMPILES:
        warnings.warn(
            f"mlirpipe is compiling {name} for the {count}th time: {change}", stacklevel=2
        )
