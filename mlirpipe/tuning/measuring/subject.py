"""What is being tuned: the compiled subgraphs of a model, which can be linked with any kernels."""

import contextlib
import copy
import io
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch_mlir import ir

from mlirpipe.compiler.building import BuiltKernel
from mlirpipe.compiler.kernel import KernelUse
from mlirpipe.compiler.module import OutlinedModule, split
from mlirpipe.compiler.records import graph_key, recorded_skips
from mlirpipe.compiler.weights import WeightStore
from mlirpipe.errors import InputError, OutOfRangeError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions
from mlirpipe.index_ir.symbols import argument_attributes, size_arguments
from mlirpipe.index_ir.torch_ops import DTYPES
from mlirpipe.mlir import builder
from mlirpipe.passes.forming.skipping import noting_sites, skip
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.records.database import DatabasePath
from mlirpipe.records.ranges import Range, ranged_key, split_key
from mlirpipe.runtime.program.plan import Plan
from mlirpipe.schedule.target import Target
from mlirpipe.sizes import TYPICAL, value_of
from mlirpipe.tuning.measuring import values

Kernels = Mapping[str, BuiltKernel]
"""Builds by kernel key. A kernel that is not listed has its default schedule."""
Build = Callable[[Sequence[KernelUse]], Kernels]
"""Builds kernels with their default schedules."""


class Part:
    """One subgraph being tuned. Its weights and inputs are random unless they are given."""

    def __init__(
        self,
        module: ir.Module,
        weights: Mapping[str, torch.Tensor] | None,
        target: Target,
        pipeline: Pipeline | None,
        store: WeightStore,
    ) -> None:
        self.target, self._store, self._pipeline = target, store, pipeline
        self.key = graph_key(module, *split(pipeline or target.pipeline(), target))
        self._context, self._bytecode = module.context, io.BytesIO()
        module.operation.write_bytecode(self._bytecode)
        self._outline(module, weights, frozenset())
        entries = functions.entry_points(module)
        main = max(entries, key=lambda function: builder.name_of(function) == "main")
        with module.context:
            arguments, self._result_types = self.outlined.signature
            marked = zip(arguments, argument_attributes(main), strict=False)
            named = {marks[attrs.NAME].value: each for each, marks in marked if each.is_constant}
        self.sizes = [TYPICAL] * len(size_arguments(main))
        """The values of its symbols, at which it is tuned."""
        self.all_sizes: Sequence[Sequence[int]] = ()
        """With a workload, the sizes at which the copies of this part are tuned, one a range."""
        self.frequency: float = 1
        self._input_types = [argument for argument in arguments if not argument.is_constant]
        self.has_real_weights = weights is not None
        if weights is None:
            made_up = next(values.random_operands(list(named.values())))
            weights = dict(zip(named, made_up, strict=True))
        self._weights = weights
        self._link_defaults(self.outlined.build_defaults(self.outlined.kernels))
        self.inputs: list[torch.Tensor] | None = None

    @property
    def uses(self) -> list[KernelUse]:
        """Its kernels, at its sizes and as often as it runs."""
        return list(map(self._at_own_sizes, self.outlined.kernels))

    def _at_own_sizes(self, use: KernelUse) -> KernelUse:
        work, found = value_of(use.work, use.sizes), use.at(self.sizes)
        sizes = Range.around(
            value_of(work, self.sizes), [value_of(work, each) for each in self.all_sizes]
        )
        source = replace(found.source, key=ranged_key(use.source.key, sizes))
        return replace(found, source=source, calls=use.calls * self.frequency)

    def skipping(self, names: frozenset[str], build: Build | None) -> "Part":
        """The same module and inputs, with the rewrites of these names left undone."""
        if names & self.sites.keys() == self.skipped:
            return self
        self.usable_inputs()
        other, module = copy.copy(self), ir.Module.parse(self._bytecode.getvalue(), self._context)
        other._outline(module, self._weights if self.has_real_weights else None, names)
        new = [use for use in other.outlined.kernels if use.source.key not in self.defaults]
        other._link_defaults({**self.defaults, **(build or other.outlined.build_defaults)(new)})
        return other

    def _outline(
        self, module: ir.Module, weights: Mapping[str, torch.Tensor] | None, names: frozenset[str]
    ) -> None:
        skip(module, names)
        with noting_sites() as self.sites:
            self.outlined = OutlinedModule(module, self.target, self._pipeline, weights)
        self.skipped = names.intersection(self.sites)

    def _link_defaults(self, built: Kernels) -> None:
        self.defaults = {use.source.key: built[use.source.key] for use in self.outlined.kernels}
        started = time.monotonic()
        self.plan = self.link({})
        self.link_seconds = time.monotonic() - started

    def link(self, kernels: Kernels) -> Plan:
        return self.outlined.link(self._weights, {**self.defaults, **kernels}, self._store).plan

    def new_outputs(self) -> list[torch.Tensor]:
        return [
            torch.zeros(
                result.at_sizes(self.sizes).shape,
                dtype=DTYPES[result.dtype],
                device=self.target.device,
            )
            for result in self._result_types
        ]

    def usable_inputs(self) -> list[torch.Tensor]:
        if self.inputs is not None:
            return self.inputs
        executor = self.target.executor(self.plan)
        for inputs in values.random_operands(
            [each.at_sizes(self.sizes) for each in self._input_types]
        ):
            with contextlib.suppress(OutOfRangeError):
                inputs = [tensor.to(self.target.device) for tensor in inputs]
                executor.run(inputs, self.new_outputs(), self.sizes)
                self.inputs = inputs
                return inputs
        raise InputError("no random inputs pass the module's checks, so it cannot be timed")


@dataclass(frozen=True)
class TunableKernel:
    """A distinct kernel, with its calls in all the parts."""

    use: KernelUse
    default: BuiltKernel
    cold_arguments: frozenset[int]


class TunableModel:
    """The compiled subgraphs of a model, and the distinct kernels among them."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.kernels: dict[str, TunableKernel] = {}
        for part in parts:
            for use in part.uses:
                self._add(use, part)

    @property
    def skipped(self) -> frozenset[str]:
        return frozenset().union(*(part.skipped for part in self.parts))

    def skipping(self, names: frozenset[str], build: Build) -> "TunableModel":
        return TunableModel([part.skipping(names, build) for part in self.parts])

    def as_recorded(self, database: DatabasePath) -> "TunableModel":
        """This model with the rewrites skipped that `database` says to skip, as in `compile`."""

        def recorded(part: Part) -> Part:
            return part.skipping(recorded_skips(part.key, database), None)

        return TunableModel(list(map(recorded, self.parts)))

    def _add(self, use: KernelUse, part: Part) -> None:
        key = use.source.key
        if known := self.kernels.get(key):
            calls, origins = known.use.calls + use.calls, known.use.origins + use.origins
            self.kernels[key] = replace(known, use=replace(known.use, calls=calls, origins=origins))
            return
        default = part.defaults[split_key(key)[0]].at(use.sizes)
        step = next(step for step in part.plan.steps if step.kernel == use.source.name)
        given = step.reads[: len(step.reads) - len(default.prepared)]
        cold = {i for i, slot in enumerate(given) if slot.space in ("weight", "input")}
        self.kernels[key] = TunableKernel(use, default, frozenset(cold.union(default.unread)))

    @property
    def nbytes(self) -> int:
        """The bytes that one call of the model touches."""
        total = 0.0
        for part in self.parts:
            slots = {s for step in part.plan.steps for s in step.slots if s.space != "arena"}
            nbytes = part.plan.arena_bytes + sum(slot.nbytes for slot in slots)
            total += part.frequency * value_of(nbytes, part.sizes)
        return round(total)

    def fits(self, cache_bytes: int) -> bool:
        """Whether much of what one call leaves in the cache is still there for the next."""
        return self.nbytes < 2 * cache_bytes

    @property
    def link_seconds(self) -> float:
        return sum(part.link_seconds for part in self.parts)


class LinkedModel:
    """The whole model with one choice of kernels, ready to be timed."""

    def __init__(self, model: TunableModel, kernels: Kernels) -> None:
        self._runs = []
        for part in model.parts:
            keys = {use.source.name: use.source.key for use in part.uses}
            own = {key: kernels[key] for key in keys.values() if key in kernels}
            plan = part.link(own) if own else part.plan
            steps = [keys[step.kernel] for step in plan.steps]
            executor = part.target.executor(plan)
            # A plan may update its inputs, and each model must see the same values.
            inputs = [tensor.clone() for tensor in part.usable_inputs()]
            run = partial(executor.time_steps, sizes=part.sizes)
            self._runs.append((run, inputs, part.new_outputs(), steps, part.frequency))

    @property
    def outputs(self) -> list[torch.Tensor]:
        """The results of the last call of `time`."""
        return [output for _, _, outputs, *_ in self._runs for output in outputs]

    def time(self) -> dict[str, float]:
        """By key, the seconds that all the calls of a kernel take."""
        seconds: dict[str, float] = dict.fromkeys((k for run in self._runs for k in run[3]), 0.0)
        for run, inputs, outputs, keys, frequency in self._runs:
            for key, step_seconds in zip(keys, run(inputs, outputs), strict=True):
                seconds[key] += frequency * max(step_seconds, 1e-9)
        return seconds
