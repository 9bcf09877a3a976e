"""What a worker does: find candidates, build one, and try one out."""

import contextlib
import functools
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch

import mlirpipe
from mlirpipe.compiler.building import BuiltKernel, KernelBuilder, KernelSource
from mlirpipe.errors import InputError
from mlirpipe.records.decisions import Choice, Choices
from mlirpipe.schedule.choices import InfeasibleError
from mlirpipe.schedule.target import Target
from mlirpipe.schedule.transform_ops import adopt, users_transform_ops
from mlirpipe.tuning.measuring.bench import Bench, Checked, Timing, Workload
from mlirpipe.tuning.search.space import Proposals, Sampler, Space, Suggestion
from mlirpipe.tuning.workers import faults, resources, sandbox
from mlirpipe.tuning.workers.faults import Fault

_BENCHES_KEPT = 12


@dataclass(frozen=True)
class Setting:
    """What all the jobs of a run share: the pipeline, and the machine that they are meant for."""

    pickled_builder: bytes
    threads: int
    cores: int
    machine: tuple[str, ...]

    @classmethod
    def of(cls, builder: KernelBuilder) -> "Setting":
        threads = torch.get_num_threads()
        cores = min(threads, resources.cores()) if builder.target.name == "cpu" else 1
        return cls(_pickled(builder), threads, cores, _machine(builder.target))

    @property
    def builder(self) -> KernelBuilder:
        return _unpickled(self.pickled_builder)

    def call(self, job: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """`job(self, *arguments)`, to be run by a worker whose machine matches."""
        return functools.partial(_on_matching_machine, self, job, arguments)


def _on_matching_machine(
    setting: Setting, job: Callable[..., Any], arguments: Sequence[Any]
) -> Any:
    for here, wanted in zip(_machine(setting.builder.target), setting.machine, strict=True):
        if here != wanted:
            return Fault(faults.ABANDONED, f"it has {here}, not {wanted}")
    if (cores := resources.cores()) < setting.cores:
        return Fault(faults.ABANDONED, f"it has {cores} of the {setting.cores} cores needed")
    torch.set_num_threads(1)
    return job(setting, *arguments)


def _machine(target: Target) -> tuple[str, ...]:
    return target.hardware, target.identity, f"mlirpipe {mlirpipe.__version__}"


def _pickled(builder: KernelBuilder) -> bytes:
    """Pickle the builder, and the user's passes by value: a worker may be unable to import them."""
    ops = users_transform_ops() if builder.users_schedules else []
    homes = {type(stage).__module__ for stage in builder.scheduling + builder.lowering}
    homes |= {op.function.__module__ for op in ops}
    shipped = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as registrations:
        for home in homes & sys.modules.keys() - shipped:
            if not home.startswith("mlirpipe."):
                cloudpickle.register_pickle_by_value(sys.modules[home])
                registrations.callback(cloudpickle.unregister_pickle_by_value, sys.modules[home])
        try:
            return cloudpickle.dumps((builder, ops))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(f"the pipeline cannot be sent to a worker: {error}") from error


@functools.lru_cache(maxsize=4)
def _unpickled(pickled: bytes) -> KernelBuilder:
    builder, ops = pickle.loads(pickled)
    for op in ops:
        adopt(op)
    return builder


def probe(setting: Setting) -> None:
    """An empty job. `Setting.call` makes it fail on a worker whose machine does not match."""


def propose(
    setting: Setting,
    source: KernelSource,
    space: Space,
    suggestions: Sequence[Suggestion],
    seed: int,
) -> Proposals:
    def is_feasible(sampler: Sampler) -> bool:
        def choose(name: str, options: Sequence[Choice], default: Choice) -> Choice:
            selected = sampler.choose(name, options, default)
            sandbox.note(sampler.trace)
            return selected

        sandbox.note(())
        try:
            setting.builder.decide(source, {}, choose)
        except Exception as error:
            # Any other failure shows again in the build, which records it.
            return not any(isinstance(e, InfeasibleError) for e in (error, error.__cause__))
        return True

    return space.propose(suggestions, random.Random(seed), is_feasible)


def build(setting: Setting, source: KernelSource, choices: Choices) -> BuiltKernel:
    return setting.builder.build(source, choices)


def build_and_check(setting: Setting, source: KernelSource) -> BuiltKernel | Fault:
    """Build a new kernel with its default schedule, and check its values."""
    built = setting.builder.start_cached(source, {})()
    checked = Bench(Workload(source, built, 0, frozenset(), 0), setting.builder.target).check(built)
    return checked if isinstance(checked, Fault) else built


def measure(setting: Setting, workload: Workload, built: BuiltKernel) -> Timing | Fault:
    target = setting.builder.target
    if target.is_estimated:
        return _bench(workload, target).estimate(built)
    torch.set_num_threads(setting.threads)
    return _bench(workload, target).measure(built)


def check(setting: Setting, workload: Workload, built: BuiltKernel) -> Checked | Fault:
    torch.set_num_threads(1 if setting.builder.target.is_estimated else setting.threads)
    return _bench(workload, setting.builder.target).check(built)


_bench = functools.lru_cache(maxsize=_BENCHES_KEPT)(Bench)
