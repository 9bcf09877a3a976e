"""Takes one kernel from linalg to machine code."""

import hashlib
import json
import pickle
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch_mlir import ir

from mlirpipe.compiler import cache
from mlirpipe.compiler.pipeline_keys import pipeline_key
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, selection
from mlirpipe.index_ir.symbols import argument_attributes, data_arguments
from mlirpipe.index_ir.tensor import Graph
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import new_context, walk
from mlirpipe.mlir.diagnostics import PassError
from mlirpipe.mlir.isolation import in_child
from mlirpipe.passes.merge_kernels import structure_text
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.pipeline.registry import info_of
from mlirpipe.pipeline.stages import Nested, Stage, name_of, patterns_of
from mlirpipe.pipeline.upstream import Upstream
from mlirpipe.records.decisions import Choices, Decision
from mlirpipe.records.ranges import Bounds, margins_of
from mlirpipe.runtime.program.plan import KernelCode
from mlirpipe.schedule.apply_schedule import ApplySchedule
from mlirpipe.schedule.choices import Chooser, InfeasibleError, Record, recording
from mlirpipe.schedule.target import Target
from mlirpipe.schedule.transform_ops import load_transform_ops, transform_ops
from mlirpipe.sizes import Size, value_of

_per_thread = threading.local()


@contextmanager
def parsed(text: str) -> Iterator[ir.Module]:
    """A module in this thread's context, which is current meanwhile."""
    # A context cannot learn of a transform op that is defined after it was made.
    if getattr(_per_thread, "ops", None) != len(transform_ops()):
        _per_thread.ops = len(transform_ops())
        _per_thread.context = new_context()
        load_transform_ops(_per_thread.context)
    with _per_thread.context, ir.Location.unknown():
        yield ir.Module.parse(text)


def text_of(function: ir.Operation) -> str:
    return function.get_asm(enable_debug_info=True, use_local_scope=True, assume_verified=True)


@dataclass(frozen=True)
class KernelSource:
    """One function of linalg on tensors, as text, so that it can go to another process."""

    name: str
    key: str
    """A hash of its structure. Names and locations are no part of it.

    Where a selection sets it apart from its twins, what that does to it is hashed too.
    """
    text: str
    sizes: tuple[int, ...] | None = None
    """Values for its symbols, at which it is evaluated and timed. Its code serves all."""
    declined: tuple[int, ...] = ()
    """The positions, among the stages that schedule it, of the user's that leave it alone."""

    @classmethod
    def of(cls, function: ir.Operation) -> "KernelSource":
        key = hashlib.sha256(structure_text(function).encode()).hexdigest()
        return cls(builder.name_of(function), key, text_of(function))

    def graph(self, sizes: Sequence[Size] | None = None) -> Graph:
        """With `sizes`, its symbols have those values."""
        with parsed(self.text) as module:
            return functions.read_function(functions.kernels(module)[0], sizes=sizes or self.sizes)


@dataclass(frozen=True)
class Prepared:
    """An argument that a schedule added: a constant kernel, and the arguments that it reads."""

    source: KernelSource
    operands: tuple[int, ...]


@dataclass(frozen=True)
class BuiltKernel:
    code: KernelCode
    scripts: tuple[str, ...]
    """The transform IR of each schedule that was applied, with its choices filled in."""
    decisions: tuple[Decision, ...]
    prepared: tuple[Prepared, ...]
    unread: tuple[int, ...]
    """The positions of the arguments that the kernel reads only through `prepared`."""
    changed_by: tuple[str, ...] = ()
    """The user's schedules that did something to it."""
    ranges: "tuple[tuple[Bounds, BuiltKernel], ...]" = ()
    """If it has the default schedule, the builds that take its place at some run-time sizes."""

    def at(self, sizes: Sequence[int]) -> "BuiltKernel":
        """The one build that runs when the kernel's symbols have these values."""
        for bounds, built in self.ranges:
            if all(value_of(margin, sizes) >= 0 for margin in margins_of(bounds)):
                return built
        return replace(self, ranges=())


Pending = Callable[[], BuiltKernel]
"""What is left of a build after MLIR's part. Any thread may do it."""


def is_schedule(stage: Stage) -> bool:
    return isinstance(stage, ApplySchedule) or getattr(stage, "is_schedule", False)


def _is_ours(stage: Stage) -> bool:
    """Whether the stage is upstream's or built in, so that it prints and counts nothing."""
    if isinstance(stage, Nested):
        return all(map(_is_ours, stage.stages))
    return isinstance(stage, Upstream) or info_of(stage).is_builtin


@dataclass(frozen=True)
class KernelBuilder:
    """The part of a pipeline that runs on each kernel alone."""

    target: Target
    scheduling: Pipeline
    """From the first schedule to the last."""
    lowering: Pipeline
    usual_scheduling: Pipeline | None
    """The target's own, if the rest of the pipeline is the target's own too."""

    @property
    def patterns(self) -> tuple[str, ...]:
        """The patterns of scopes that its stages name in advance."""
        return patterns_of(Nested("", (self.scheduling + self.lowering).stages))

    def scheduling_of(self, source: KernelSource) -> Pipeline:
        return Pipeline(s for n, s in enumerate(self.scheduling) if n not in source.declined)

    @property
    def users_schedules(self) -> list[str]:
        """The names of the user's own schedules, as `BuiltKernel.changed_by` spells them."""
        return [
            stage.label if isinstance(stage, ApplySchedule) else name_of(stage)
            for stage in filter(is_schedule, self.scheduling)
            if isinstance(stage, ApplySchedule) or not info_of(stage).is_builtin
        ]

    def decide(
        self, source: KernelSource, choices: Choices, chooser: Chooser | None = None
    ) -> tuple[Decision, ...]:
        """The knobs that these choices lead to, with no compiling. Raises `InfeasibleError`."""
        scheduling = self.scheduling_of(source)
        needs_payload = not all(getattr(stage, "is_schedule", False) for stage in scheduling)
        with (
            parsed(source.text) as module,
            recording(Record(choices, needs_payload, chooser)) as record,
        ):
            try:
                scheduling.run(module, verify_each=False)
            except PassError as error:
                if isinstance(error.__cause__, InfeasibleError):
                    raise error.__cause__ from None
                raise
        return tuple(record.decisions)

    def build(self, source: KernelSource, choices: Choices) -> BuiltKernel:
        return self.start(source, choices)()

    def start(self, source: KernelSource, choices: Choices) -> Pending:
        """With no `choices`, it also builds what the schedule offers for ranges of sizes."""
        ranges: list[tuple[Bounds, Choices]] = []
        with self._scheduled(source, choices, None if choices else ranges) as (module, record):
            prepared, unread = _take_out_preparers(module)
            make_code = self._generate(module, source, choices)
        scripts, decisions = tuple(record.scripts), tuple(record.decisions)
        changed_by = tuple(record.changed_by)
        distinct = {repr(own): own for _, own in ranges}
        pending = {name: self.start(source, own) for name, own in distinct.items()}

        def finish() -> BuiltKernel:
            built = {name: each() for name, each in pending.items()}
            others = tuple((bounds, built[repr(own)]) for bounds, own in ranges)
            code = make_code()
            return BuiltKernel(code, scripts, decisions, prepared, unread, changed_by, others)

        return finish

    def _generate(
        self, module: ir.Module, source: KernelSource, choices: Choices
    ) -> Callable[[], KernelCode]:
        """A user's kernel or pipeline may abort LLVM, so it is finished in a child process."""
        # The user's own passes run here, where what they print and count is seen.
        is_default = self.scheduling_of(source) == self.usual_scheduling
        is_trusted = is_default and attrs.HAND_WRITTEN not in source.text
        lowers_here = is_trusted or not all(map(_is_ours, self.lowering))
        if lowers_here:
            self._lower(module, source, choices)
        if is_trusted:
            return self.target.generate(module)

        def finish() -> KernelCode:
            if not lowers_here:
                self._lower(module, source, choices)
            return self.target.generate(module)()

        code = in_child(finish, f"the lowering of {source.name}")
        return lambda: code

    def _key(self, source: KernelSource, choices: Choices) -> str | None:
        stages = pipeline_key(self.scheduling_of(source) + self.lowering)
        return stages and repr([source.key, self.target.identity, stages, sorted(choices.items())])

    def would_cache(self, source: KernelSource) -> bool:
        """Whether its default build is missing from the cache, and would be kept there."""
        return (key := self._key(source, {})) is not None and cache.read(key) is None

    def start_cached(self, source: KernelSource, choices: Choices) -> Pending:
        if (key := self._key(source, choices)) is None:
            return self.start(source, choices)
        if stored := cache.read(key):
            return lambda: pickle.loads(stored)
        pending = self.start(source, choices)

        def finish_and_store() -> BuiltKernel:
            built = pending()
            cache.write(key, pickle.dumps(built))
            return built

        return finish_and_store

    def print_stage(self, source: KernelSource, choices: Choices, stage: str) -> str:
        return self._print(source, choices, [stage])[stage]

    def print_stages(
        self, source: KernelSource, choices: Choices, stages: Sequence[str]
    ) -> dict[str, str]:
        """The IR at each of `stages`, from the cache or else from one build."""
        if (pipeline := pipeline_key(self.scheduling_of(source) + self.lowering)) is None:
            return self._print(source, choices, stages)
        # Unlike code, IR holds names and locations, so the whole text is in the key.
        key = repr([source.text, self.target.identity, pipeline, dict(choices), stages])
        if stored := cache.read(key):
            return json.loads(zlib.decompress(stored))
        texts = self._print(source, choices, stages)
        cache.write(key, zlib.compress(json.dumps(texts).encode()))
        return texts

    def _print(
        self, source: KernelSource, choices: Choices, stages: Sequence[str]
    ) -> dict[str, str]:
        """`stages` are in the order of the pipeline."""
        texts = {}
        if "linalg" in stages:
            with parsed(source.text) as module:
                texts["linalg"] = module.operation.get_asm(enable_debug_info=True)
        if len(texts) == len(stages):
            return texts
        with self._scheduled(source, choices) as (module, _):
            if "scheduled" in stages:
                texts["scheduled"] = module.operation.get_asm(enable_debug_info=True)
            if lowered := [stage for stage in stages if stage not in texts]:
                _take_out_preparers(module)
                self._lower(module, source, choices)
                texts |= {stage: self.target.emit(module, stage) for stage in lowered}
        return texts

    @contextmanager
    def _scheduled(
        self,
        source: KernelSource,
        choices: Choices,
        ranges: list[tuple[Bounds, Choices]] | None = None,
    ) -> Iterator[tuple[ir.Module, Record]]:
        with parsed(source.text) as module, selection.split_only_by(self.patterns):
            with recording(Record(choices, ranges=ranges)) as record:
                remake_input = None if choices else lambda: source.text
                self.scheduling_of(source).run(module, remake_input=remake_input)
            yield module, record

    def _lower(self, module: ir.Module, source: KernelSource, choices: Choices) -> None:
        self.lowering.run(
            module, remake_input=lambda: self.print_stage(source, choices, "scheduled")
        )


def _take_out_preparers(module: ir.Module) -> tuple[tuple[Prepared, ...], tuple[int, ...]]:
    (kernel,) = (k for k in functions.kernels(module) if attrs.CONSTANT not in k.attributes)
    preparers = {builder.name_of(op): op for op in walk(module, "func.func")}
    prepared = []
    for marks in argument_attributes(kernel):
        if attrs.PREPARED_BY in marks:
            preparer = preparers[marks[attrs.PREPARED_BY].value]
            prepared.append(Prepared(KernelSource.of(preparer), tuple(marks[attrs.PREPARED_FROM])))
            preparer.erase()
    unread = [a.arg_number for a, _ in data_arguments(kernel) if next(iter(a.uses), None) is None]
    return tuple(prepared), tuple(unread)
