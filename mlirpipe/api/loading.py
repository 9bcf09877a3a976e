"""`mlirpipe.load`, and the object that it returns. It needs neither MLIR nor PyTorch."""

import functools
from collections.abc import Hashable
from importlib.util import find_spec
from os import PathLike
from typing import Any

import numpy as np

from mlirpipe.errors import InputError, needing_the_compiler
from mlirpipe.generation.generator import Generator
from mlirpipe.runtime import forks
from mlirpipe.runtime.calls.adapter import (
    NUMPY,
    Adapter,
    NeedsTorch,
    present_adapter,
    torch_adapter,
)
from mlirpipe.runtime.calls.entry import Entry
from mlirpipe.runtime.calls.program_set import CalledLikeTheModel, ProgramSet
from mlirpipe.runtime.cpu.image import kind_of
from mlirpipe.runtime.files.saved import (
    Saved,
    from_plain_data,
    read_saved,
    to_plain_data,
    write_saved,
)
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.binding import complaint, sizes_for
from mlirpipe.runtime.program.named import name_of
from mlirpipe.runtime.program.plan import Executor, Plan
from mlirpipe.runtime.program.program import Layout, Program, describe_call, span
from mlirpipe.runtime.program.structure import Container, Literal, Structure, flatten, unflatten
from mlirpipe.runtime.program.summary import Summary


def load(path: str | PathLike[str], *, emulate: bool = False) -> Any:
    """Load a saved program or generator. It holds native code: load only what you trust.

    With `emulate`, a GPU program runs on the CPU with checks on.
    """
    saved = read_saved(path, emulate)
    return Generator(saved, None, emulate) if saved.generator else Loaded(saved, emulate)


class Loaded(CalledLikeTheModel):
    """A saved program. Call it as you called the model, with torch's tensors or NumPy's arrays."""

    def __init__(self, saved: Saved, emulate: bool) -> None:
        self._saved, self._emulate = saved, emulate
        # What was just compiled for another CPU refuses calls, but can be saved or exported.
        self._all = saved.programs if len(saved.levels) > 1 else saved.levels[0]
        self._use(ProgramSet())
        self._adapters: set[Adapter] = set()
        self._needs_torch = saved.target != "cpu"
        try:
            self._link(torch_adapter() if self._needs_torch else present_adapter())
        except NeedsTorch:
            if not find_spec("torch"):
                raise
            self._needs_torch = True
            self._link(torch_adapter())

    @property
    def summary(self) -> Summary:
        """What was compiled for the example inputs, and what falls back."""
        return self._all[0].summary

    @property
    def target(self) -> str:
        return self._saved.target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._checked()
        return super().__call__(*args, **kwargs)

    def save(self, path: str | PathLike[str]) -> None:
        write_saved(path, self._checked())

    def export_library(self, folder: str | PathLike[str], name: str = "model") -> None:
        """Write `model.o`, `model.h` and `model.weights`, for a program in C."""
        from mlirpipe.runtime.library.export import export_library

        export_library(self._checked(), folder, name)

    def profile(self, *args: Any, **kwargs: Any) -> Any:
        """As `compiled.profile`, with no IR in the report. Unlike a call, this needs MLIR."""
        with needing_the_compiler("profiling"):
            from mlirpipe.report.profile import profile_program

        arguments = _with_tensors(Arguments.of(args, kwargs, takes_arrays=True))
        executor_for = None if self._emulate else functools.partial(_executor, emulate=False)
        program = self._serve(arguments)
        return profile_program(self._checked().name, program, arguments, self.target, executor_for)

    def example_inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`args` and `kwargs` that it takes: random floats, and zeros, which are valid indices.

        They are NumPy's arrays unless torch has been imported.
        """
        program, adapter = self._all[0], present_adapter()
        assert program.signature is not None
        specs = (spec.at(program.example_sizes) for spec in program.inputs if spec)
        call = Arguments(program.signature.arguments, program.signature.keywords, [], [])
        return call.with_tensors([_example(spec, adapter) for spec in specs], [])

    def __repr__(self) -> str:
        return f"<mlirpipe.Loaded {self._saved.name}{_describe(self._all[0])} for {self.target}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts from the buffers' present values, and then has its own."""
        return _unpickle, (*to_plain_data(self._checked()), self._emulate)

    def _checked(self) -> Saved:
        """Raises an error if the file's weights have changed under it."""
        if (file := self._saved.file) and not file.is_safe:
            file.check()
        return self._saved

    def _link(self, adapter: Adapter) -> None:
        is_native = self.target == "cpu"
        executor_for = None if is_native else functools.partial(_executor, emulate=self._emulate)
        with forks.native_state:
            fresh = [] if adapter in self._adapters else self._all
            for entry in [Entry(program, adapter, executor_for) for program in fresh]:
                program, signature = entry.program, entry.program.signature
                assert signature is not None
                key = _key(signature.arguments, signature.keywords, program.inputs, adapter)
                self._programs.add(key, entry, program)
            self._adapters.add(adapter)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = Arguments.of(args, kwargs, takes_arrays=True)
        if _adapter_of(arguments) is not NUMPY:
            return self._call_with(arguments)
        for position in (n for program in self._all for n in program.written_inputs):
            if not all(x.flags.writeable for x in arguments.tensors[position : position + 1]):
                raise InputError(f"the model writes to input {position}, which is read-only")
        try:
            if not self._needs_torch:
                self._link(NUMPY)
        except NeedsTorch:
            self._needs_torch = True
        if not self._needs_torch:
            return self._call_with(arguments)
        tensors: list[Any] = []
        structure = flatten(self._call_with(_with_tensors(arguments)), tensors, [])
        return unflatten(structure, (tensor.numpy(force=True) for tensor in tensors), [])

    def _key(self, arguments: Arguments) -> Hashable:
        adapter = _adapter_of(arguments)
        layouts = list(map(adapter.layout, arguments.tensors))
        return _key(arguments.structure, arguments.keywords, layouts, adapter)

    def _serve(self, arguments: Arguments) -> Program:
        self._link(adapter := _adapter_of(arguments))
        key, tensors = self._key(arguments), arguments.tensors
        if program := self._programs.find(key, tensors):
            return program
        alike = [member.owner for member in self._programs.contents.by_key.get(key, ())]
        for program in alike:
            if sizes_for(program, tensors) is not None:
                given = [adapter.layout(tensor).strides for tensor in tensors]
                raise InputError(f"{complaint(program, tensors)}, not {given}")
        expected = " or ".join(dict.fromkeys(map(_describe, self._all)))
        call = describe_call(arguments.structure, arguments.keywords, map(adapter.layout, tensors))
        reasons = [complaint(program, tensors) for program in alike if program.sources]
        advice = "compile it with dynamic_shapes=True (--dynamic) to serve other sizes"
        ending = f": {reasons[0] if reasons else advice}" if alike else ""
        raise InputError(f"the program was saved for {expected}, but called with {call}{ending}")


def _adapter_of(arguments: Arguments) -> Adapter:
    kinds = {isinstance(tensor, np.ndarray) for tensor in arguments.tensors}
    if len(kinds) > 1:
        raise InputError("the inputs must be all torch's tensors or all NumPy's arrays")
    return NUMPY if True in kinds else present_adapter()


def _with_tensors(arguments: Arguments) -> Arguments:
    return arguments._replace(tensors=list(map(torch_adapter().from_array, arguments.tensors)))


def _unpickle(contents: Any, blocks: list[bytes], emulate: bool) -> Loaded:
    return Loaded(from_plain_data(contents, blocks, emulate), emulate)


def _executor(plan: Plan, emulate: bool) -> Executor:
    # A machine needs only the libraries of the target that it runs.
    if plan.target == "cpu":
        from mlirpipe.runtime.torch.executor import CpuExecutor

        return CpuExecutor(plan)
    from mlirpipe.runtime.gpu.executors import executor_for

    return executor_for(plan, emulate)


def _key(structure: Structure, keywords: Any, layouts: Any, adapter: Adapter) -> Hashable:
    kinds = tuple([(layout.dtype, layout.device) for layout in layouts])
    return _by_name(structure), keywords, kinds, adapter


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


def _example(spec: Layout, adapter: Adapter) -> Any:
    """Elements of an expanded tensor share memory, so it is a view of the numbers."""
    count = span(spec.shape, spec.strides)
    numbers = np.random.default_rng().standard_normal(count) * ("float" in spec.dtype)
    memory = adapter.make([count], [1], kind_of(spec.dtype, spec.device))
    memory[:] = numbers if adapter is NUMPY else torch_adapter().from_array(numbers)
    return adapter.view(spec.shape, spec.strides, (memory, 0))
