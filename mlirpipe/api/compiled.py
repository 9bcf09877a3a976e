"""The object that `mlirpipe.compile` returns for a model."""

import dataclasses
import io
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from mlirpipe import scopes
from mlirpipe.api.loading import Loaded
from mlirpipe.compiler.kernel import Kernel
from mlirpipe.compiler.other_sides import OtherSides
from mlirpipe.compiler.variants import (
    CACHED_VARIANTS,
    ModelCompiler,
    Options,
    Variant,
    warn_of_recompiles,
)
from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.capture.capture import Model, captures, root_module
from mlirpipe.import_.capture.dynamic_shapes import (
    Shapes,
    Varying,
    changed,
    declared,
    everything,
    shapes_of,
)
from mlirpipe.import_.capture.exported import with_tensors
from mlirpipe.import_.capture.patches.isolation import compiling
from mlirpipe.import_.capture.state.buffers import ModelState
from mlirpipe.import_.capture.state.stores import without_stores
from mlirpipe.import_.graph.graph import Graph, Weight
from mlirpipe.import_.graph.identity import identity, is_wrapper, overlap
from mlirpipe.report.profile import Profile, profile_program
from mlirpipe.runtime.calls.program_set import CalledLikeTheModel, ProgramSet
from mlirpipe.runtime.files.saved import Saved, to_stored, write_saved
from mlirpipe.runtime.library.export import export_library
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.binding import complaint, sizes_for
from mlirpipe.runtime.program.program import Program, describe_call
from mlirpipe.runtime.program.structure import Structure, unflatten
from mlirpipe.runtime.program.summary import Summary
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.tuning.precision.findings import Findings


def deciding_device(model: Model, examples: Arguments, options: Options) -> list[torch.Tensor]:
    """The tensors whose first GPU is the program's. A model may move its own inputs there."""
    root = model if isinstance(model, ExportedProgram) else root_module(model)
    may_use_gpu = options.target in ("auto", "cuda") and not options.emulate
    weights = [*root.parameters(), *root.buffers()] if root is not None and may_use_gpu else []
    return [*examples.tensors, *weights]


class Call(NamedTuple):
    """A call's arguments without their data, from which it can be compiled again."""

    structure: Structure
    keywords: tuple[str, ...]
    specs: tuple[TensorSpec, ...]

    @classmethod
    def of(cls, arguments: Arguments) -> "Call":
        specs = tuple(map(TensorSpec.of, arguments.tensors))
        return cls(arguments.structure, arguments.keywords, specs)

    @property
    def shapes(self) -> Shapes:
        return shapes_of(self.specs)

    def arguments(self) -> Arguments:
        tensors, mutables = [spec.empty() for spec in self.specs], list[Any]()
        unflatten(self.structure, iter(tensors), mutables)
        return Arguments(self.structure, self.keywords, tensors, mutables)

    def __str__(self) -> str:
        return describe_call(*self)


class _NotCaptured(CompileError):
    """The model cannot be traced for a later call's inputs."""


class Compiled(CalledLikeTheModel):
    """A compiled model. Call it as you call the model. It compiles new shapes as needed."""

    def __init__(
        self, model: Model, examples: Arguments, options: Options, dynamic_shapes: Any = None
    ) -> None:
        self._model, self._calls = model, {Call.of(examples): None}
        self._declared = declared(model, examples, dynamic_shapes)
        self._mode = dynamic_shapes if isinstance(dynamic_shapes, bool) else None
        self._compiler = ModelCompiler(options, deciding_device(model, examples, options))
        self._state = ModelState(root_module(model))
        devices = {tensor.device.type for tensor in examples.tensors}
        self._autocast = {
            device: (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in {"cpu", self._compiler.device.type, *devices} - {"meta"}
        }
        self._start(examples)

    @property
    def summary(self) -> Summary:
        """What was compiled for the example inputs, and what falls back."""
        return self._first.program.summary

    @property
    def kernels(self) -> list[Kernel]:
        """The distinct kernels for the example inputs."""
        return self._first.kernels

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Time each kernel and fallback op of a call. The inputs and buffers stay as they are."""
        arguments = Arguments.of(args, kwargs)
        variant = self._serve(arguments)
        executor_for = None if self._compiler.options.emulate else variant.target.executor
        target, modules = variant.target.name, variant.modules
        profile = profile_program(
            self._name, variant.program, arguments, target, executor_for, modules
        )
        options, weights = self._compiler.options, self._compiler.snapshot.keys.values()
        if options.precisions:
            found = Findings.recorded(options.database, options.precisions, variant.target, weights)
            profile = dataclasses.replace(profile, findings=found)
        # Eager would write to the user's own state, which a closure may reach past any copy.
        has_state = self._compiler.snapshot.has_state or bool(variant.moves)
        with self._autocasting():
            return profile._beside(self._model, None if has_state else arguments)

    def save(self, path: str | PathLike[str], also_for: Sequence[str] = ()) -> None:
        """Write one file for `mlirpipe.load`, with every program that has been compiled so far.

        Those that have left the cache are compiled again. With `dynamic_shapes=True`, so are the
        other sides of their conditions on sizes, and a warning names any sizes that are left out.
        `also_for` names further levels of CPU, of which `load` takes the highest that it can run.
        """
        with compiling():
            write_saved(path, self._saved([also_for] if isinstance(also_for, str) else also_for))

    def standalone(self) -> Loaded:
        """What `save` and `load` would give, with no file and no copy of the packed weights.

        It holds nothing of the model, which is freed once you let go of it and of this object.
        """
        with compiling():
            emulate = self._compiler.options.emulate
            return Loaded(to_stored(self._saved(), emulate), emulate)

    def export_library(self, folder: str | PathLike[str], name: str = "model") -> None:
        """Write `model.o`, `model.h` and `model.weights` for C, of what `save` would write."""
        with compiling():
            export_library(self._saved(), folder, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Compiled":
        """The copy has its own state. It shares the model and the weights, which it only reads."""
        twin = Compiled.__new__(Compiled)
        twin._resume(self._model, *self._progress())
        return twin

    def __getstate__(self) -> tuple[Any, bytes, Any]:
        # Unlike pickle, torch.save keeps views of one storage together.
        (values, rest), model, data = self._progress(), self._model, io.BytesIO()
        torch.save(values, data)
        if isinstance(model, ExportedProgram):
            model = io.BytesIO()
            torch.export.save(self._model, model)
        return model, data.getvalue(), rest

    def __setstate__(self, pickled: tuple[Any, bytes, Any]) -> None:
        model, data, rest = pickled
        model = torch.export.load(model) if isinstance(model, io.BytesIO) else model
        self._resume(model, torch.load(io.BytesIO(data), weights_only=False), rest)

    def __repr__(self) -> str:
        return f"<mlirpipe.Compiled {self._name}{self._example}>"

    @property
    def _name(self) -> str:
        return getattr(self._model, "__name__", type(self._model).__name__)

    @property
    def _example(self) -> Call:
        return next(iter(self._calls))

    def _start(self, examples: Arguments) -> None:
        # The user may go on running the model itself, which writes to its buffers.
        tensors = self._stored()
        for path in self._buffer_paths():
            self._compiler.snapshot.keep(tensors[path])
        self._use(ProgramSet(CACHED_VARIANTS))
        self._compiles = 0
        with compiling():
            self._first = self._compile_for(examples, [])
            self._compiler.snapshot.include(tensors)

    def _saved(self, also_for: Sequence[str] = ()) -> Saved:
        twins = [self._for_level(name) for name in also_for]
        with compiling():
            levels = [each._programs_to_save() for each in (self, *twins)]
        return Saved(self._name, self._first.target.name, levels)

    def _programs_to_save(self) -> list[Program]:
        generation = None
        while generation != self._compiler.snapshot.generation:
            generation = self._compiler.snapshot.generation
            found = (self._serve(call.arguments()) for call in list(self._calls))
            variants = list({id(variant): variant for variant in found}.values())
            self._refuse_unsavable(variants)
            sides = OtherSides(self._general_graphs, self._compile)
            variants = sides.added_to(variants) if self._mode else variants
        self._refuse_unsavable(variants)
        sides.warn_of_gaps(self._name)
        return [without_stores(variant.program) for variant in variants]

    def _for_level(self, name: str) -> "Compiled":
        """A twin that has the same state and weights, and compiles for another CPU."""
        twin = Compiled.__new__(Compiled)
        twin.__dict__.update(vars(self), _calls=dict(self._calls), _compiles=1)
        twin._use(ProgramSet())
        twin._compiler = self._compiler.for_level(name)
        return twin

    def _key(self, arguments: Arguments) -> Any:
        kinds = tuple([(tensor.dtype, tensor.device) for tensor in arguments.tensors])
        return arguments.structure, arguments.keywords, kinds, self._state.key

    def _serve(self, arguments: Arguments) -> Variant:
        if found := self._programs.find(self._key(arguments), arguments.tensors):
            return found
        with compiling():
            found = self._programs.find(self._key(arguments), arguments.tensors)
            return found or self._compile_again(arguments)

    def _compile_again(self, arguments: Arguments) -> Variant:
        call, example = Call.of(arguments), self._example
        mismatch = f"compiled for {example}, but called with {call}"
        if call[:2] == example[:2]:
            for spec, first in zip(call.specs, example.specs, strict=True):
                if (spec.dtype, spec.device) != (first.dtype, first.device):
                    raise InputError(f"{mismatch}: only shapes may change, not dtypes or devices")
        warn_of_recompiles(self._name, self._compiles + 1, self._change(call, arguments))
        earlier = [other.shapes for other in self._calls if other[:2] == call[:2]]
        try:
            found = self._compile_for(arguments, earlier)
        except _NotCaptured as error:
            raise InputError(f"{mismatch}, for which {error}") from error.__cause__
        self._calls[call] = None
        return found

    def _change(self, call: Call, arguments: Arguments) -> str:
        last = next(reversed(self._calls))
        text = f"it was compiled for {last}, and is now called with {call}"
        program, tensors = self._last.program, arguments.tensors
        if program.sources and call[:2] == last[:2] and sizes_for(program, tensors) is None:
            return f"{text}, but {complaint(program, tensors)}"
        return text if call != last else "its buffers have changed, or it has left the cache"

    def _varying(self, arguments: Arguments, earlier: list[Shapes]) -> Varying:
        shapes, example = shapes_of(arguments.tensors), self._example
        if self._mode is False:
            return Varying({})
        if self._mode or isinstance(self._model, ExportedProgram):
            return everything(shapes)
        is_alike = Call.of(arguments)[:2] == example[:2]
        if (
            is_alike
            and self._declared.is_required
            and list(map(len, shapes)) == list(map(len, example.shapes))
        ):
            self._declared.check(shapes)
            return self._declared
        return changed(shapes, earlier)

    def _compile_for(self, arguments: Arguments, earlier: list[Shapes]) -> Variant:
        """`earlier` has the shapes of the calls with this structure that were compiled before."""
        key = self._key(arguments)

        def is_new(tensors: list[torch.Tensor]) -> bool:
            return self._programs.find(key, tensors) is None

        graphs = captures(
            self._model, arguments, self._varying(arguments, earlier), self._state, is_new
        )
        while True:
            self._last = self._compile(self._next(graphs))
            self._programs.add(key, self._last.entry(self._moving(self._last)), self._last)
            self._compiles += 1
            if found := self._programs.find(key, arguments.tensors):
                return found

    def _moving(self, variant: Variant) -> Callable[[], None] | None:
        """For a program that reshapes buffers, a callback that switches to their new tensors."""
        state, programs, moves = self._state, weakref.ref(self._programs), variant.moves

        def move() -> None:
            state.move(moves)
            if (alive := programs()) is not None:
                alive.forget_kinds()

        return move if moves else None

    def _general_graphs(self, arguments: Arguments) -> Iterator[Graph]:
        varying = everything(shapes_of(arguments.tensors))
        graphs = captures(self._model, arguments, varying, self._state)
        while True:
            yield self._next(graphs)

    def _next(self, graphs: Iterator[Graph]) -> Graph:
        with self._autocasting():
            try:
                return next(graphs)
            except CompileError as error:
                if not self._compiles:
                    raise
                raise _NotCaptured(str(error)) from error

    def _autocasting(self) -> ExitStack:
        modes = ExitStack()
        for device, (dtype, enabled) in self._autocast.items():
            modes.enter_context(torch.autocast(device, dtype, enabled))
        return modes

    def _compile(self, graph: Graph) -> Variant:
        options = self._compiler.options
        known = None if self._compiles else options.check_patterns(self._model, graph)
        generation = self._compiler.snapshot.generation
        try:
            with scopes.of_model(known):
                return self._compiler.compile(graph)
        finally:
            if self._compiler.snapshot.generation != generation:
                # This graph writes a weight that the earlier programs took for a constant.
                self._programs.clear()

    def _stored(self) -> dict[str, torch.Tensor]:
        """By path, the tensors that the model is traced with."""
        model, state = self._model, self._state
        values = state.attributes | state.parameters | state.buffers
        if isinstance(model, ExportedProgram):
            values = {**model.constants, **model.state_dict}
        return {path: value for path, value in values.items() if torch.is_tensor(value)}

    def _buffer_paths(self) -> list[str]:
        if isinstance(self._model, ExportedProgram):
            return list(self._model.graph_signature.buffers)
        return [path for path, tensor in self._state.buffers.items() if tensor is not None]

    def _refuse_unsavable(self, variants: list[Variant]) -> None:
        for path in (path for variant in variants for path in variant.moves):
            raise InputError(
                f"cannot save while a call would change the shape of the buffer {path}, or whether "
                "it is None or tied to another; if only the first call does, make it before saving"
            )
        state = self._written()
        for first, second in itertools.combinations(state, 2):
            left, right = state[first], state[second]
            if overlap(left, right) and identity(left) != identity(right):
                raise InputError(f"cannot save {first} and {second}, which share written memory")
        for tensor in (t for variant in variants for t in variant.program.constants.values()):
            if is_wrapper(tensor):
                raise InputError(f"cannot save a weight of the class {type(tensor).__name__}")

    def _progress(self) -> tuple[dict[str, torch.Tensor], Any]:
        """For a copy or a pickle: the present values of buffers and state, and the settings."""
        snapshot, state, tensors = self._compiler.snapshot, self._state, self._stored()
        kept = {id(t): snapshot.copy(Weight("", t)) for t in tensors.values() if snapshot.keeps(t)}
        values = {path: kept[id(t)] for path, t in tensors.items() if id(t) in kept}
        weights = self._compiler.export_weights()
        sizes = self._declared, self._mode
        settings = self._compiler.options, self._autocast, dict(self._calls), sizes
        return values, (settings, weights, state.to_plain(), list(self._written()))

    def _written(self) -> dict[str, torch.Tensor]:
        return {p: t for p, t in self._stored().items() if self._compiler.snapshot.is_written(t)}

    def _resume(self, model: Model, values: dict[str, torch.Tensor], rest: Any) -> None:
        (options, self._autocast, self._calls, sizes), weights, plain, written = rest
        self._declared, self._mode = sizes
        self._model, examples = model, self._example.arguments()
        self._compiler = compiler = ModelCompiler(
            options, deciding_device(model, examples, options)
        )
        compiler.import_weights(weights)
        self._state = ModelState(root_module(model))
        self._state.restore(plain, values)
        if isinstance(model, ExportedProgram):
            self._model = with_tensors(model, values)
        for path in written:
            compiler.snapshot.note_write(self._stored()[path])
        self._start(examples)
