"""`mlirpipe.load`, and the object that it returns. Nothing here imports MLIR."""

from collections.abc import Hashable
from functools import partial
from os import PathLike
from typing import Any

import torch

from mlirpipe.errors import InputError, needing_the_compiler
from mlirpipe.runtime.named import name_of
from mlirpipe.runtime.plan import Executor, Plan
from mlirpipe.runtime.program import Program, TensorSpec, describe_call
from mlirpipe.runtime.runner import Arguments, Runner
from mlirpipe.runtime.saved import Saved, from_plain_data, read_saved, to_plain_data, write_saved
from mlirpipe.runtime.shortcut import Shortcut, no_shortcut
from mlirpipe.runtime.structure import Container, Literal, Structure, unflatten
from mlirpipe.runtime.summary import Summary
from mlirpipe.runtime.switching import switching


def load(path: str | PathLike[str], *, emulate: bool = False) -> "Loaded":
    """Load a program that `compiled.save` wrote. It holds native code: load only what you trust.

    With `emulate`, a GPU program runs on the CPU with checks on.
    """
    return Loaded(read_saved(path, emulate), emulate)


class Loaded:
    """A saved program. Call it as you called the model, with any shapes it was compiled for."""

    def __init__(self, saved: Saved, emulate: bool) -> None:
        self._saved, self._emulate = saved, emulate
        # Not a method: runners that held `self` would keep it alive until the next collection.
        self._executor = partial(_executor, emulate=emulate)
        self._shortcut: Shortcut = no_shortcut
        self._runners: dict[Hashable, list[Runner]] = {}
        for program in saved.programs:
            assert program.signature is not None
            key = _key(program.signature.arguments, program.signature.keywords, program.inputs)
            self._runners.setdefault(key, []).append(Runner(program, self._executor))

    @property
    def summary(self) -> Summary:
        """What was compiled for the example inputs, and what falls back."""
        return self._saved.programs[0].summary

    @property
    def target(self) -> str:
        return self._saved.target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (result := self._shortcut(args)) is not None:
            return result
        arguments = Arguments.of(args, kwargs)
        runner, sizes = self._runner(arguments)
        result = runner.call(arguments, sizes)
        is_oldest = runner.program is self._saved.programs[0]
        self._shortcut = runner.shortcut(arguments.tensors, is_oldest)
        return result

    def save(self, path: str | PathLike[str]) -> None:
        write_saved(path, self._saved)

    def profile(self, *args: Any, **kwargs: Any) -> Any:
        """As `compiled.profile`, with no IR in the report. Unlike a call, this needs MLIR."""
        arguments = Arguments.of(args, kwargs)
        with needing_the_compiler("profiling"):
            from mlirpipe.report.profile import profile_program

        return profile_program(
            self._saved.name,
            self._runner(arguments)[0].program,
            arguments,
            self.target,
            None if self._emulate else self._executor,
        )

    def example_inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`args` and `kwargs` that it takes: random floats, and zeros, which are valid indices."""
        program = self._saved.programs[0]
        assert program.signature is not None
        keywords = program.signature.keywords
        specs = (spec and spec.at(program.example_sizes) for spec in program.inputs)
        values = unflatten(program.signature.arguments, map(_example, specs), [])
        count = len(values) - len(keywords)
        return values[:count], dict(zip(keywords, values[count:], strict=True))

    def __repr__(self) -> str:
        call = _describe(self._saved.programs[0])
        return f"<mlirpipe.Loaded {self._saved.name}{call} for {self.target}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts from the buffers' present values, and then has its own."""
        return _unpickle, (*to_plain_data(self._saved), self._emulate)

    def _runner(self, arguments: Arguments) -> tuple[Runner, list[int]]:
        """The first that serves the call, and the values of its symbols."""
        tensors = arguments.tensors
        runners = self._runners.get(_key(arguments.structure, arguments.keywords, tensors), [])
        for runner in runners:
            sizes = runner.binder.sizes(tensors)
            if sizes is not None and runner.binder.has_strides(tensors, sizes):
                return runner, sizes
        raise InputError(self._complaint(arguments, runners))

    def _complaint(self, arguments: Arguments, runners: list[Runner]) -> str:
        """`runners` take arguments of this kind, and none of them takes these."""
        tensors = arguments.tensors
        for runner in runners:
            if (sizes := runner.binder.sizes(tensors)) is not None:
                wanted = [spec and spec.at(sizes).strides for spec in runner.program.inputs]
                return (
                    f"the program's results depend on its inputs' strides, which must be "
                    f"{wanted}, not {[tensor.stride() for tensor in tensors]}"
                )
        expected = " or ".join(dict.fromkeys(map(_describe, self._saved.programs)))
        given = describe_call(arguments.structure, arguments.keywords, map(TensorSpec.of, tensors))
        reasons = [runner.binder.complaint(tensors) for runner in runners if runner.program.sources]
        advice = "compile it with dynamic_shapes=True (--dynamic) to serve other sizes"
        ending = f": {reasons[-1] if reasons else advice}" if runners else ""
        return f"the program was saved for {expected}, but called with {given}{ending}"


def _unpickle(contents: Any, blocks: list[bytes], emulate: bool) -> Loaded:
    return Loaded(from_plain_data(contents, blocks, emulate), emulate)


def _executor(plan: Plan, emulate: bool) -> Executor:
    # A machine needs only the libraries of the target that it runs.
    if plan.target == "cpu":
        from mlirpipe.runtime.cpu import CpuExecutor

        return switching(plan, CpuExecutor)
    from mlirpipe.runtime.gpu.executors import executor_for

    return executor_for(plan, emulate)


def _key(structure: Structure, keywords: tuple[str, ...], tensors: Any) -> Hashable:
    kinds = tuple([(tensor.dtype, tensor.device) for tensor in tensors])
    return _by_name(structure), keywords, kinds


def _by_name(structure: Structure) -> Hashable:
    """A class and its stand-in count as the same."""
    if isinstance(structure, Literal) and isinstance(structure.value, type):
        return name_of(structure.value)
    if not isinstance(structure, Container):
        return structure
    parts = [(key, _by_name(item)) for key, item in structure.items + structure.attributes]
    return name_of(structure.kind), *parts


def _describe(program: Program) -> str:
    assert program.signature is not None
    return describe_call(program.signature.arguments, program.signature.keywords, program.inputs)


def _example(spec: Any) -> torch.Tensor:
    tensor = spec.empty()
    # Elements of an expanded tensor share memory, so it is filled through its storage.
    elements = tensor.new_empty(0).set_(tensor.untyped_storage())
    elements.normal_() if tensor.is_floating_point() else elements.zero_()
    return tensor
