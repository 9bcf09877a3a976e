"""`mlirpipe.compile`, and the object that it returns."""

import io
import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from os import PathLike
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch_mlir import ir

from mlirpipe.api.linalg import CompiledLinalg
from mlirpipe.compiler.kernel import Kernel
from mlirpipe.compiler.linalg import Linalg
from mlirpipe.compiler.other_sides import OtherSides
from mlirpipe.compiler.variants import (
    ModelCompiler,
    Options,
    Variant,
    VariantCache,
    compiling,
    warn_of_recompiles,
)
from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.capture import Model, captures, example_arguments, root_module
from mlirpipe.import_.dynamic_shapes import (
    Shapes,
    Varying,
    changed,
    declared,
    everything,
    shapes_of,
)
from mlirpipe.import_.exported import with_tensors
from mlirpipe.import_.graph import Graph, Weight
from mlirpipe.import_.identity import identity, is_wrapper, overlap
from mlirpipe.import_.state import ModelState
from mlirpipe.import_.stores import without_stores
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.report.profile import Profile, profile_program
from mlirpipe.runtime.program import TensorSpec, describe_call
from mlirpipe.runtime.runner import Arguments
from mlirpipe.runtime.saved import Saved, write_saved
from mlirpipe.runtime.shortcut import Shortcut, no_shortcut
from mlirpipe.runtime.structure import Structure, unflatten
from mlirpipe.runtime.summary import Summary


def compile(
    model: Model | Linalg,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    target: str = "auto",
    emulate: bool = False,
    database: str | PathLike[str] | None = None,
    pipeline: Pipeline | None = None,
    fallback: bool = True,
    exact: bool = False,
    dynamic_shapes: Any = None,
) -> "Compiled | CompiledLinalg":
    """Compile `model` for inference, with a snapshot of its weights.

    `model` is an `nn.Module`, a function, an `ExportedProgram`, or a module of linalg or its path;
    `args` and `kwargs` are example inputs. `target` is "cpu", a level such as "x86-64-v3", "cuda"
    or an architecture such as "sm_80", whose kernels run on the CPU with checks on if `emulate` is
    set. `database` is the path of a tuning database, and `pipeline` replaces the target's own. With
    `fallback=False`, an op that PyTorch would have to run is an error. `exact=True` turns off the
    rewrites that change more than the order of rounding, such as Winograd.

    `dynamic_shapes` says which sizes one compile serves: as for `torch.export.export`, or with
    `True` all that the model lets vary. By default a size becomes dynamic once it has changed.
    `False` compiles each shape separately.
    """
    options = Options(target, emulate, database, pipeline, fallback, exact)
    if isinstance(model, ir.Module | str | PathLike):
        if kwargs:
            raise InputError("a module of linalg takes no keyword arguments")
        return CompiledLinalg(model, args, options)
    return Compiled(model, example_arguments(model, args, kwargs), options, dynamic_shapes)


class _Call(NamedTuple):
    """A call's arguments without their data, from which it can be compiled again."""

    structure: Structure
    keywords: tuple[str, ...]
    specs: tuple[TensorSpec, ...]

    @classmethod
    def of(cls, arguments: Arguments) -> "_Call":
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


class Compiled:
    """A compiled model. Call it as you call the model. It compiles new shapes as needed."""

    def __init__(
        self, model: Model, examples: Arguments, options: Options, dynamic_shapes: Any = None
    ) -> None:
        self._model, self._calls = model, {_Call.of(examples): None}
        self._declared = declared(model, examples, dynamic_shapes)
        self._mode = dynamic_shapes if isinstance(dynamic_shapes, bool) else None
        self._compiler = ModelCompiler(options, examples.tensors)
        self._state = ModelState(root_module(model))
        self._autocast = {
            device: (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in {"cpu", *(tensor.device.type for tensor in examples.tensors)} - {"meta"}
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        latest = self._latest
        if not kwargs and (result := latest[0](args)) is not None:
            return result
        arguments = Arguments.of(args, kwargs)
        variant, sizes = self._serving(arguments)
        result = variant.runner.call(arguments, sizes)
        if variant.moves:
            self._state.move(variant.moves)
            self._forget_shortcut()
        else:
            latest[0] = variant.runner.shortcut(arguments.tensors, variant is self._first)
        return result

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Time each kernel and fallback op of a call. The inputs and buffers stay as they are."""
        arguments = Arguments.of(args, kwargs)
        variant = self._variant(arguments)
        executor_for = None if self._compiler.options.emulate else variant.target.executor
        target, modules = variant.target.name, variant.modules
        profile = profile_program(
            self._name, variant.program, arguments, target, executor_for, modules
        )
        # Eager would write to the user's own state, which a closure may reach past any copy.
        has_state = self._compiler.snapshot.has_state or bool(variant.moves)
        with self._autocasting():
            return profile._beside(self._model, None if has_state else arguments)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file for `mlirpipe.load`, with every program that has been compiled so far.

        Those that have left the cache are compiled again. With `dynamic_shapes=True`, so are the
        other sides of their conditions on sizes, and a warning names any sizes that are left out.
        """
        with compiling:
            generation = None
            while generation != self._compiler.snapshot.generation:
                generation = self._compiler.snapshot.generation
                found = (self._variant(call.arguments()) for call in list(self._calls))
                variants = list({id(variant): variant for variant in found}.values())
                self._refuse_unsavable(variants)
                sides = OtherSides(self._general_graphs, self._compile)
                variants = sides.added_to(variants) if self._mode else variants
            self._refuse_unsavable(variants)
            programs = [without_stores(variant.program) for variant in variants]
            write_saved(path, Saved(self._name, self._first.target.name, programs))
        sides.warn_of_gaps(self._name)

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
    def _example(self) -> _Call:
        return next(iter(self._calls))

    def _start(self, examples: Arguments) -> None:
        # The user may go on running the model itself, which writes to its buffers.
        tensors = self._stored()
        for path in self._buffer_paths():
            self._compiler.snapshot.keep(tensors[path])
        self._variants, self._compiles = VariantCache(), 0
        self._forget_shortcut()
        with compiling:
            self._first = self._compile_for(examples, [])[0]
            self._compiler.snapshot.include(tensors)

    def _forget_shortcut(self) -> None:
        """A call in another thread may still put its own, now outdated, into the old list."""
        self._latest: list[Shortcut] = [no_shortcut]

    def _key(self, arguments: Arguments) -> Any:
        kinds = tuple([(tensor.dtype, tensor.device) for tensor in arguments.tensors])
        return arguments.structure, arguments.keywords, kinds, self._state.key

    def _variant(self, arguments: Arguments) -> Variant:
        return self._serving(arguments)[0]

    def _serving(self, arguments: Arguments) -> tuple[Variant, list[int]]:
        """The variant for a call, and the values of its symbols."""
        if found := self._variants.find(self._key(arguments), arguments.tensors):
            return found
        with compiling:
            found = self._variants.find(self._key(arguments), arguments.tensors)
            return found or self._compile_again(arguments)

    def _compile_again(self, arguments: Arguments) -> tuple[Variant, list[int]]:
        call, example = _Call.of(arguments), self._example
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

    def _change(self, call: _Call, arguments: Arguments) -> str:
        last = next(reversed(self._calls))
        text = f"it was compiled for {last}, and is now called with {call}"
        binder = self._last.binder
        if (
            self._last.program.sources
            and call[:2] == last[:2]
            and binder.sizes(arguments.tensors) is None
        ):
            return f"{text}, but {binder.complaint(arguments.tensors)}"
        return text if call != last else "its buffers have changed, or it has left the cache"

    def _varying(self, arguments: Arguments, earlier: list[Shapes]) -> Varying:
        shapes, example = shapes_of(arguments.tensors), self._example
        if self._mode is False:
            return Varying({})
        if self._mode or isinstance(self._model, ExportedProgram):
            return everything(shapes)
        is_alike = _Call.of(arguments)[:2] == example[:2]
        if (
            is_alike
            and self._declared.is_required
            and list(map(len, shapes)) == list(map(len, example.shapes))
        ):
            self._declared.check(shapes)
            return self._declared
        return changed(shapes, earlier)

    def _compile_for(
        self, arguments: Arguments, earlier: list[Shapes]
    ) -> tuple[Variant, list[int]]:
        """`earlier` has the shapes of the like calls that were compiled before."""
        key = self._key(arguments)

        def is_new(tensors: list[torch.Tensor]) -> bool:
            return self._variants.find(key, tensors) is None

        graphs = captures(
            self._model, arguments, self._varying(arguments, earlier), self._state, is_new
        )
        while True:
            self._last = self._compile(self._next(graphs))
            self._variants.add(key, self._last)
            self._compiles += 1
            if found := self._variants.find(key, arguments.tensors):
                return found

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
        generation = self._compiler.snapshot.generation
        try:
            return self._compiler.compile(graph)
        finally:
            if self._compiler.snapshot.generation != generation:
                # This graph writes a weight that the earlier programs took for a constant.
                self._variants.clear()
                self._forget_shortcut()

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
        """What a copy goes on from: the present values of buffers and state, and all the rest."""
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
        self._compiler = compiler = ModelCompiler(options, examples.tensors)
        compiler.import_weights(weights)
        self._state = ModelState(root_module(model))
        self._state.restore(plain, values)
        if isinstance(model, ExportedProgram):
            self._model = with_tensors(model, values)
        for path in written:
            compiler.snapshot.note_write(self._stored()[path])
        self._start(examples)
