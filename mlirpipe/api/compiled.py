"""`mlirpipe.compile`, and the object that it returns."""

from collections.abc import Hashable
from contextlib import ExitStack
from os import PathLike
from typing import Any

import torch

from mlirpipe.compiler.kernel import Kernel
from mlirpipe.compiler.variants import ModelCompiler, Options, Variant, VariantCache, compiling
from mlirpipe.errors import CompileError, InputError
from mlirpipe.import_.capture import Model, capture, example_arguments, root_module
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.report.profile import Profile, profile_program
from mlirpipe.runtime.program import TensorSpec, describe_call
from mlirpipe.runtime.runner import Arguments
from mlirpipe.runtime.saved import Saved, write_saved
from mlirpipe.runtime.summary import Summary


def compile(
    model: Model,
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    target: str = "auto",
    emulate: bool = False,
    database: str | PathLike[str] | None = None,
    pipeline: Pipeline | None = None,
    fallback: bool = True,
    exact: bool = False,
) -> "Compiled":
    """Compile `model` for inference, with a snapshot of its weights.

    `model` is an `nn.Module`, a function or an `ExportedProgram`; `args` and `kwargs` are example
    inputs. `target` is "cpu", "cuda" or an architecture such as "sm_80", whose kernels run on the
    CPU with checks on if `emulate` is set. `database` is the path of a tuning database, and
    `pipeline` replaces the target's own. With `fallback=False`, an op that PyTorch would have to
    run is an error. `exact=True` turns off the rewrites that change more than the order of
    rounding, such as Winograd.
    """
    options = Options(target, emulate, database, pipeline, fallback, exact)
    return Compiled(model, example_arguments(model, args, kwargs), options)


class Compiled:
    """A compiled model. Call it as you call the model. New shapes are compiled when seen."""

    def __init__(self, model: Model, examples: Arguments, options: Options) -> None:
        self._model = model
        self._compiler = ModelCompiler(options, examples.tensors)
        self._modes = _training_modes(model)
        self._autocast = {
            device: (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in {"cpu", *(tensor.device.type for tensor in examples.tensors)} - {"meta"}
        }
        self._others = VariantCache()
        self._first_key = _shapes(examples)
        with compiling:
            self._first = self._compiler.compile(capture(model, examples))

    @property
    def summary(self) -> Summary:
        """What was compiled for the example inputs, and what falls back."""
        return self._first.program.summary

    @property
    def kernels(self) -> list[Kernel]:
        """The distinct kernels for the example inputs."""
        return self._first.kernels

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments.of(args, kwargs)
        return self._variant(arguments).runner.call(arguments)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Time each kernel and fallback op of a call. The inputs and buffers stay as they are."""
        arguments = Arguments.of(args, kwargs)
        variant = self._variant(arguments)
        executor_for = None if self._compiler.options.emulate else variant.target.executor
        target, modules = variant.target.name, variant.modules
        return profile_program(
            self._name, variant.program, arguments, target, executor_for, modules
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file for `mlirpipe.load`, with each shape that has been compiled so far."""
        programs = [variant.program for variant in (self._first, *self._others.values())]
        write_saved(path, Saved(self._name, self._first.target.name, programs))

    def __repr__(self) -> str:
        return f"<mlirpipe.Compiled {self._name}{self._expected()}>"

    @property
    def _name(self) -> str:
        return getattr(self._model, "__name__", type(self._model).__name__)

    def _variant(self, arguments: Arguments) -> Variant:
        key = _shapes(arguments)
        variant = self._first
        if key != self._first_key:
            variant = self._others.get(key, lambda: self._compile_again(arguments))
        if not variant.program.needs_strides:
            return variant
        strides = tuple(tensor.stride() for tensor in arguments.tensors)
        if strides == tuple(spec and spec.strides for spec in variant.program.inputs):
            return variant
        return self._others.get((key, strides), lambda: self._compile_again(arguments))

    def _compile_again(self, arguments: Arguments) -> Variant:
        specs = [TensorSpec.of(tensor) for tensor in arguments.tensors]
        given = describe_call(arguments.structure, arguments.keywords, specs)
        mismatch = f"compiled for {self._expected()}, but called with {given}"
        if (arguments.structure, arguments.keywords) == self._first_key[:2]:
            for spec, first in zip(specs, self._first.program.inputs, strict=True):
                if first and (spec.dtype, spec.device) != (first.dtype, first.device):
                    raise InputError(f"{mismatch}: only shapes may change, not dtypes or devices")
        if _training_modes(self._model) != self._modes:
            raise InputError(f"{mismatch}, and train() or eval() has changed the model since")
        try:
            with ExitStack() as modes:
                for device, (dtype, enabled) in self._autocast.items():
                    modes.enter_context(torch.autocast(device, dtype, enabled))
                graph = capture(self._model, arguments)
        except CompileError as error:
            raise InputError(f"{mismatch}, for which {error}") from error
        return self._compiler.compile(graph)

    def _expected(self) -> str:
        structure, keywords, _ = self._first_key
        return describe_call(structure, keywords, self._first.program.inputs)


def _shapes(arguments: Arguments) -> tuple[Any, tuple[str, ...], Hashable]:
    kinds = tuple([(tensor.shape, tensor.dtype, tensor.device) for tensor in arguments.tensors])
    return arguments.structure, arguments.keywords, kinds


def _training_modes(model: Model) -> list[bool]:
    root = root_module(model)
    return [] if root is None else [module.training for module in root.modules()]
