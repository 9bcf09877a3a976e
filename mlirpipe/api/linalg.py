"""What `mlirpipe.compile` returns for a module of linalg."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from os import PathLike
from typing import Any

import torch
from torch_mlir import ir

from mlirpipe import scopes
from mlirpipe.compiler.kernel import Kernel
from mlirpipe.compiler.linalg import Linalg, LinalgSource, compile_linalg, spec_of
from mlirpipe.compiler.module import main_function
from mlirpipe.compiler.variants import ModelCompiler, Options, Variant
from mlirpipe.errors import InputError
from mlirpipe.import_.capture.state.weight_stamp import WeightStamp
from mlirpipe.index_ir import functions
from mlirpipe.report.profile import Profile, profile_program
from mlirpipe.runtime.calls.program_set import CalledLikeTheModel, ProgramSet
from mlirpipe.runtime.files.saved import Saved, write_saved
from mlirpipe.runtime.library.export import export_library
from mlirpipe.runtime.program.arguments import Arguments
from mlirpipe.runtime.program.binding import complaint
from mlirpipe.runtime.program.summary import Summary
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import is_static
from mlirpipe.tuning.measuring.values import random_operands

_EXAMPLE_SIZE = 37
"""For run-time sizes, when there are no `args`. It leaves a ragged edge to any tile."""


class CompiledLinalg(CalledLikeTheModel):
    """Call it with a tensor for each argument of the function; a scalar is a tensor of rank 0.

    Arguments marked `mlirpipe.constant` are packed, and again when other tensors are passed.
    """

    def __init__(
        self, source: Linalg | LinalgSource, args: Sequence[Any] | None, options: Options
    ) -> None:
        args = (args,) if isinstance(args, torch.Tensor) else args
        self._source, self._compiler = LinalgSource.of(source), ModelCompiler(options, args or ())
        module = self._source.parse()
        known = options.check_linalg(module)
        with module.context, ir.Location.unknown():
            self._arguments, _ = functions.signature(main_function(module))
        if args is None:
            examples = [
                tensor.at_sizes(defaultdict(lambda: _EXAMPLE_SIZE)) for tensor in self._arguments
            ]
            self._compiler.device = torch.device(self._compiler.target.device)
            args = [x.to(self._compiler.device) for x in next(random_operands(examples))]
        self._specs = [spec_of(tensor, self._compiler.device) for tensor in self._arguments]
        self._examples = tuple(args)
        self._constants = [n for n, kind in enumerate(self._arguments) if kind.is_constant]
        self._use(ProgramSet())
        self._stamp = WeightStamp({})
        with scopes.of_model(known):
            self._first = self._serve(Arguments.of(self._examples, {}))

    @property
    def summary(self) -> Summary:
        return self._first.program.summary

    @property
    def kernels(self) -> list[Kernel]:
        return self._first.kernels

    def example_inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The `args` that it was compiled with, or random ones, and no `kwargs`."""
        return self._examples, {}

    def profile(self, *args: Any) -> Profile:
        arguments = Arguments.of(args, {})
        variant, name = self._serve(arguments), self._source.name
        executor_for = None if self._compiler.options.emulate else variant.target.executor
        return profile_program(
            name, variant.program, arguments, variant.target.name, executor_for, variant.modules
        )

    def save(self, path: str | PathLike[str]) -> None:
        """The saved program reads every argument in every call, since it cannot pack them again."""
        write_saved(path, self._saved())

    def export_library(self, folder: str | PathLike[str], name: str = "model") -> None:
        export_library(self._saved(), folder, name)

    def __repr__(self) -> str:
        return f"<mlirpipe.Compiled {self._source.name}({', '.join(map(str, self._specs))})>"

    def _saved(self) -> Saved:
        program = compile_linalg(self._source, self._compiler, None).program
        return Saved(self._source.name, self._compiler.target.name, [[program]])

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return super()._call(args, kwargs)
        finally:
            if self._constants:  # Only Python sees whether they have changed.
                self._programs.forget_kinds()

    def _key(self, arguments: Arguments) -> Hashable:
        """It has the stamp of the packed constants, if those are the call's."""
        stamp, weights = (
            self._stamp,
            [x for n, x in enumerate(arguments.tensors) if n in self._constants],
        )
        return arguments.structure, arguments.keywords, stamp if stamp.holds_for(weights) else None

    def _serve(self, arguments: Arguments) -> Variant:
        tensors = arguments.tensors
        kinds = [(t.dtype, t.device, t.dim()) for t in tensors]
        fits = kinds == [
            (spec.dtype, spec.device, len(spec.shape)) for spec in self._specs
        ] and all(
            size == given or not is_static(size)
            for spec, tensor in zip(self._specs, tensors, strict=True)
            for size, given in zip(spec.shape, tensor.shape, strict=True)
        )
        if (
            not fits
            or arguments.keywords
            or arguments.structure != Arguments.of(tuple(tensors), {}).structure
        ):
            given, expected = (
                ", ".join(map(str, specs)) for specs in (map(TensorSpec.of, tensors), self._specs)
            )
            raise InputError(f"{self._source.name} takes the tensors ({expected}), not ({given})")
        if self._key(arguments) not in self._programs.contents.by_key:
            stamp = WeightStamp({n: tensors[n] for n in self._constants})
            variant = compile_linalg(self._source, self._compiler, tensors)
            self._programs.clear()
            self._stamp = stamp
            self._programs.add(self._key(arguments), variant.entry(), variant)
        if (found := self._programs.find(self._key(arguments), tensors)) is None:
            raise InputError(complaint(self._programs.contents.members[0].entry.program, tensors))
        return found
