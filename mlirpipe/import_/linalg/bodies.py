"""The bodies of custom ops: what they take and return, and how they enter a subgraph's module."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import expect_true
from torch_mlir import ir
from torch_mlir.dialects import arith, func

from mlirpipe.errors import InputError
from mlirpipe.import_.linalg.element_types import dtype_name
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import functions, signatures
from mlirpipe.index_ir.function_writer import unwrapped, wrapped
from mlirpipe.index_ir.symbols import data_arguments, size_arguments
from mlirpipe.index_ir.torch_ops import DTYPES
from mlirpipe.index_ir.updates import updated_arguments
from mlirpipe.index_ir.writer import as_type
from mlirpipe.mlir import builder
from mlirpipe.mlir.context import body, walk
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.passes.fuse import Fuse
from mlirpipe.passes.name_sizes import note_requirements, requirements, size_sources
from mlirpipe.runtime.program.binding import symbol_from
from mlirpipe.runtime.program.program import Source
from mlirpipe.sizes import Size, symbols_in, value_of

BODIES: "dict[OpOverload, Body]" = {}
"""An op that is defined again under its old name is another key."""


@dataclass(frozen=True)
class Port:
    """An argument or a result. Its shape is in the body's own symbols."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    is_number: bool = False
    """Whether Python passes a number for it, and not a tensor."""


@dataclass(frozen=True)
class Body:
    name: str
    text: str
    """A module: `@main`, with a symbol for every `?`, and the kernels that it calls."""
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    sources: tuple[Source, ...]
    margins: tuple[Size, ...]
    """Expressions of its symbols that must be at least 0."""
    needs_gpu: bool

    @classmethod
    def of(cls, name: str, module: ir.Module) -> "Body":
        """Changes `module`. What cannot be a body is a `LocatedError`."""
        with module.context, ir.Location.unknown():
            place = origin_of(main := _own_function(module))
            try:
                return cls._of_main(name, module, _prepared(module, main))
            except InputError as error:  # It is about the function's attributes.
                raise LocatedError(str(error), place) from None

    @classmethod
    def _of_main(cls, name: str, module: ir.Module, main: ir.Operation) -> "Body":
        arguments, results = functions.signature(main)
        numbers = [not isinstance(value.type, ir.ShapedType) for value, _ in data_arguments(main)]
        if all(numbers) or not results or updated_arguments(main):
            raise InputError(
                "a custom op takes a tensor, returns a result, and updates no argument"
            )
        pairs = zip(arguments, numbers, strict=True)
        return cls(
            name,
            module.operation.get_asm(enable_debug_info=True),
            tuple(Port(each.shape, DTYPES[each.dtype], number) for each, number in pairs),
            tuple(Port(each.shape, DTYPES[each.dtype]) for each in results),
            size_sources(arguments, len(size_arguments(main))),
            tuple(requirements(main)),
            bool(walk(module, "gpu.launch")),
        )

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def bind(self, args: Sequence[Any]) -> list[Any]:
        """The value of each symbol, or an `InputError` for arguments that the body does not take.

        A condition on sizes that are being traced becomes a guard.
        """
        tensors = [
            (position, port, arg)
            for position, (port, arg) in enumerate(zip(self.arguments, args, strict=True))
            if not port.is_number
        ]
        for position, port, tensor in tensors:
            if tensor.dtype != port.dtype:
                kinds = f"{dtype_name(port.dtype)}, not {dtype_name(tensor.dtype)}"
                self._refuse(f"argument {position} must be {kinds}")
            if tensor.dim() != len(port.shape):
                self._refuse_shape(position, tensor, [])
        if len(devices := dict.fromkeys(str(tensor.device) for *_, tensor in tensors)) > 1:
            self._refuse(f"its tensors must be on one device, not on {' and '.join(devices)}")
        sizes = [symbol_from(source, args[source.register]) for source in self.sources]
        for position, port, tensor in tensors:
            pairs = zip(port.shape, tensor.shape, strict=True)
            if not all(expect_true(value_of(size, sizes) == given) for size, given in pairs):
                self._refuse_shape(position, tensor, sizes)
        for margin in self.margins:
            if not expect_true(value_of(margin, sizes) >= 0):
                self._refuse(f"it needs {margin} >= 0{_where([margin], sizes)}")
        return sizes

    def result_shapes(self, args: Sequence[Any], sizes: Sequence[Any]) -> list[list[Any]]:
        """A size that an argument has too is that argument's own, so a tracer sees them as one."""
        given = {
            size: arg.shape[dim]
            for port, arg in zip(self.arguments, args, strict=True)
            for dim, size in enumerate(port.shape)
        }
        return [
            [given[size] if size in given else value_of(size, sizes) for size in port.shape]
            for port in self.results
        ]

    def _refuse_shape(self, position: int, tensor: torch.Tensor, sizes: Sequence[Any]) -> NoReturn:
        shape = self.arguments[position].shape
        wanted = f"{list(shape)}{_where(shape, sizes)}"
        given = list(map(_shown, tensor.shape))
        self._refuse(f"argument {position} must have the shape {wanted}, not {given}")

    def _refuse(self, cause: str) -> NoReturn:
        raise InputError(f"{self.name}: {cause}")


def _where(shape: Sequence[Size], sizes: Sequence[Any]) -> str:
    values = [f"s{n} is {_shown(sizes[n])}" for n in sorted(symbols_in(shape)) if sizes]
    return f" ({' and '.join(values)})" if values else ""


def _shown(size: Any) -> Any:
    """A traced size as its example, since the tracer's symbols mean nothing to the user."""
    return getattr(getattr(size, "node", None), "hint", None) or size


def _own_function(module: ir.Module) -> ir.Operation:
    defined = functions.functions(module)
    public = [f for f in defined if str(f.attributes.get("sym_visibility")) != '"private"']
    found = [f for f in defined if builder.name_of(f) == "main"] or public or defined
    if len(found) != 1:
        message = "the source needs exactly one function that is not private, or one called @main"
        raise LocatedError(message, origin_of(found[1] if found else module.operation))
    return found[0]


def _prepared(module: ir.Module, main: ir.Operation) -> ir.Operation:
    """`main` as `@main`, with all else inlined but the kernels that are taken as they are."""
    for function in functions.functions(module):
        visibility = "public" if function == main else "private"
        function.attributes["sym_visibility"] = ir.StringAttr.get(visibility)
        if function == main or attrs.SCHEDULED not in function.attributes:
            for mark in {attrs.KERNEL, "no_inline"}.intersection(function.attributes):
                del function.attributes[mark]
    main.attributes["sym_name"] = ir.StringAttr.get("main")
    Fuse().prepare(module.operation.opview)
    for constant in walk(module, "arith.constant"):
        with functions.blaming(constant):
            attrs.inline_resource(constant)
    for mark in list(module.operation.attributes):
        del module.operation.attributes[mark]  # The model's compile picks the target.
    main = ir.SymbolTable(module.operation)["main"].operation
    signatures.unmark_arguments(main, attrs.CONSTANT, attrs.NAME, attrs.EXACT)
    note_requirements(main)
    return main


@dataclass(frozen=True)
class BodyResult:
    """The primitive for one result of a body. Its arguments are the tensors, and the sizes."""

    body: Body
    position: int

    def __call__(
        self, calls: "BodyCalls", kind: ir.Type, tensors: list[ir.Value], sizes: list[Any]
    ) -> ir.Value:
        return as_type(wrapped(calls.call(self.body, tensors, sizes).results[self.position]), kind)


class BodyCalls:
    """A body is called while Torch-MLIR lowers a module, so that it cannot change the body."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._parsed: dict[Body, ir.Module] = {}
        self._callees: dict[Body, ir.OpView] = {}
        self._calls: dict[tuple[Any, ...], ir.OpView] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def call(self, called: Body, tensors: list[ir.Value], sizes: list[Any]) -> ir.OpView:
        """The results of one use of the op share a call."""
        key = called, *tensors, *sizes
        if key not in self._calls:
            callee, index = self._declared(called), ir.IndexType.get()
            operands = list(map(unwrapped, tensors, callee.type.inputs))
            operands += [arith.constant(index, n) if isinstance(n, int) else n for n in sizes]
            self._calls[key] = func.CallOp(callee, operands)
        return self._calls[key]

    def inline(self) -> None:
        """Put each body in the place of its calls. Its ops then have the location of the call."""
        calls = functions.calls_by_callee(self._module.operation) if self else {}
        for each, callee in self._callees.items():
            main = self._with_its_kernels(each)
            for call in calls[builder.name_of(callee)]:
                _inline(main, call)
            callee.erase()

    def _declared(self, called: Body) -> ir.OpView:
        if called not in self._callees:
            self._parsed[called] = ir.Module.parse(called.text)
            kind = ir.SymbolTable(self._parsed[called].operation)["main"].type
            name, end = f"body_{len(self._callees)}", ir.InsertionPoint(self._module.body)
            self._callees[called] = func.FuncOp(name, kind, visibility="private", ip=end)
        return self._callees[called]

    def _with_its_kernels(self, called: Body) -> ir.Operation:
        """Copy the body's kernels into the module, named after the op. Returns its `@main`."""
        parsed, symbols = self._parsed[called], ir.SymbolTable(self._module.operation)
        calls = functions.calls_by_callee(parsed.operation)
        for kernel in functions.kernels(parsed):
            copy = kernel.clone(ip=ir.InsertionPoint.at_block_begin(self._module.body))
            copy.attributes["sym_name"] = ir.StringAttr.get(called.name.partition("::")[2])
            name = ir.FlatSymbolRefAttr.get(symbols.insert(copy).value)
            for call in calls[builder.name_of(kernel)]:
                call.attributes["callee"] = name
        return ir.SymbolTable(parsed.operation)["main"].operation


def _inline(function: ir.Operation, call: ir.Operation) -> None:
    copy = function.clone(ip=False)
    for op in walk(copy):
        op.location = call.location
    for argument, operand in zip(body(copy).arguments, call.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *ops, end = body(copy).operations
    for op in ops:
        op.move_before(call)
    for result, value in zip(call.results, end.operands, strict=True):
        result.replace_all_uses_with(value)
    call.erase()
    copy.erase()
