"""Compiles a module of linalg that a user wrote, as a model is compiled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TypeAlias

import torch
from torch_mlir import ir

from mlirpipe.compiler.module import compile_module, main_function
from mlirpipe.compiler.variants import ModelCompiler, Variant
from mlirpipe.errors import InputError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, signatures
from mlirpipe.index_ir.index import row_major_strides
from mlirpipe.index_ir.symbols import argument_attributes, size_arguments
from mlirpipe.index_ir.tensor import Tensor
from mlirpipe.index_ir.torch_ops import DTYPES
from mlirpipe.index_ir.updates import updated_arguments
from mlirpipe.mlir.context import new_context
from mlirpipe.mlir.parsing import parse_module
from mlirpipe.passes.flops import flops_by_origin
from mlirpipe.passes.forming.hand_written import is_hand_written
from mlirpipe.passes.fuse import Fuse
from mlirpipe.passes.name_sizes import lacks_symbols, requirements, size_sources
from mlirpipe.runtime.program.binding import symbol_from
from mlirpipe.runtime.program.program import (
    Buffer,
    Guard,
    Program,
    Register,
    RunPlan,
    Signature,
)
from mlirpipe.runtime.program.structure import flatten
from mlirpipe.runtime.program.summary import OpRecord, Summary
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import TYPICAL, symbol

Linalg: TypeAlias = ir.Module | str | PathLike[str]


@dataclass(frozen=True)
class LinalgSource:
    """A module as text or bytecode, since each pipeline that runs needs a copy to change."""

    name: str
    content: str | bytes

    @classmethod
    def of(cls, source: "Linalg | LinalgSource") -> "LinalgSource":
        if isinstance(source, LinalgSource):
            return source
        if isinstance(source, ir.Module):
            return cls("<module>", source.operation.get_asm(enable_debug_info=True))
        if not isinstance(source, str | PathLike):
            kind = type(source).__name__
            raise InputError(f"expected MLIR as text, a path or an ir.Module, not {kind}")
        if Path(source).suffix == ".pt2":
            raise InputError(
                "the model must be an nn.Module, a function, an ExportedProgram or linalg:"
                f" open '{source}' with torch.export.load"
            )
        try:
            content = Path(source).read_bytes()
            is_bytecode = content.startswith(b"ML\xefR")
            return cls(str(source), content if is_bytecode else content.decode("utf-8-sig"))
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            raise InputError(f"cannot read '{source}': {cause}") from None

    def parse(self) -> ir.Module:
        """Its constant arguments are named by their positions, and its `?` dims by symbols."""
        module = parse_module(self.content, self.name, new_context())
        with module.context, ir.Location.unknown():
            if any(lacks_symbols(f) or is_hand_written(f) for f in functions.entry_points(module)):
                Fuse().prepare(module.operation.opview)
            for function in functions.entry_points(module):
                for position, marks in enumerate(argument_attributes(function)):
                    if attrs.CONSTANT in marks:
                        name = ir.StringAttr.get(str(position))
                        signatures.mark_argument(function, position, {attrs.NAME: name})
        return module


def compile_linalg(
    source: LinalgSource, compiler: ModelCompiler, args: Sequence[torch.Tensor] | None
) -> Variant:
    """A program that takes every argument. With `args`, those marked constant are packed."""
    module = compiler.marked(source.parse())
    main = main_function(module)
    with module.context, ir.Location.unknown():
        if args is None:
            signatures.unmark_arguments(main, attrs.CONSTANT, attrs.NAME, attrs.EXACT)
        updated, count = updated_arguments(main), len(size_arguments(main))
        margins = requirements(main)
        arguments, results = functions.signature(main)
        records = [
            OpRecord(
                place.op or op,
                place.scope or "",
                place.file and f"{place.file}:{place.line}",
                flops,
                0,
            )
            for place, (op, flops) in flops_by_origin(main).items()
        ]
    weights = {str(i): arg for i, arg in enumerate(args or ()) if arguments[i].is_constant}
    options, target = compiler.options, compiler.target
    compiled = compile_module(
        module, weights, target, pipeline=options.pipeline, database=options.database
    )
    compiler.warn_of_idle_schedules([compiled])
    buffers = [
        Buffer(i, spec_of(t, compiler.device).layout) for i, t in enumerate(arguments + results)
    ]
    inputs, outputs = buffers[: len(arguments)], tuple(buffers[len(arguments) :])
    live = tuple(buffer for buffer in inputs if str(buffer.register) not in weights)
    outputs = tuple(
        replace(buffer, updates=live.index(inputs[updated[n]])) if n in updated else buffer
        for n, buffer in enumerate(outputs)
    )
    sources = size_sources(arguments, count)
    examples = tuple(symbol_from(s, args[s.register]) if args else TYPICAL for s in sources)
    markers = [torch.empty(0) for _ in buffers]
    given, returned = tuple(markers[: len(arguments)]), tuple(markers[len(arguments) :])
    program = Program(
        inputs=tuple(buffer.spec for buffer in inputs),
        constants={},
        instructions=(RunPlan(compiled.plan, live, outputs, tuple(map(symbol, range(count)))),),
        outputs=tuple(Register(buffer.register) for buffer in outputs),
        summary=Summary(1, tuple(records), example_sizes=examples),
        written_inputs=tuple(updated.values()),
        sources=sources,
        guards=tuple(Guard(margin, f"{margin} >= 0") for margin in margins),
        example_sizes=examples,
        signature=Signature(
            flatten(given, [], []),
            (),
            flatten(returned[0] if len(returned) == 1 else returned, [], []),
        ),
    )
    return Variant(program, [compiled], target)


def spec_of(tensor: Tensor, device: torch.device) -> TensorSpec:
    strides = tuple(row_major_strides(tensor.shape))
    return TensorSpec(tensor.shape, DTYPES[tensor.dtype], strides, device)
