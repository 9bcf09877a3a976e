"""Writes primitives as MLIR, and has Torch-MLIR lower its share of them to linalg."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch_mlir import ir
from torch_mlir.dialects import func

from mlirpipe.import_.linalg.element_types import tensor_type, torch_tensor_type
from mlirpipe.import_.linalg.linalg_ops import Result, create
from mlirpipe.import_.linalg.primitives import Value, dependencies
from mlirpipe.import_.linalg.size_arguments import SizeArguments
from mlirpipe.import_.sizes.symbols import Symbols
from mlirpipe.mlir.context import body, run_upstream
from mlirpipe.mlir.locations import LocatedError, Origin, origins
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import Size, Symbolic, is_static, value_of

TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"


class ModuleBuilder:
    """Builds `func.func @main`. Use it inside an MLIR context and location."""

    def __init__(self, symbols: Symbols, may_shift: bool) -> None:
        self.module = ir.Module.create()
        self._function = func.FuncOp("main", ([], []), ip=ir.InsertionPoint(self.module.body))
        self._block = self._function.add_entry_block()
        self._sizes = SizeArguments(self._block, symbols, may_shift)
        self._arguments: list[tuple[ir.Value, Sequence[Size], str | None]] = []

    def argument(
        self, shape: Sequence[Size], dtype: torch.dtype, weight: str | None = None
    ) -> ir.Value:
        value = self._block.add_argument(tensor_type(shape, dtype), ir.Location.unknown())
        self._arguments.append((value, shape, weight))
        self._sizes.note(shape)
        return value

    def emit(
        self, results: Sequence[Value], known: dict[Value, ir.Value], origin: Origin
    ) -> list[ir.Value]:
        """The IR for `results`, given that of their operands."""
        known = dict(known)
        with ir.InsertionPoint(self._block), origin.location():
            for value in dependencies(results):
                self._sizes.note(value.shape)
                if isinstance(value.op, OpOverload):
                    known[value] = _torch_op(value, known)
                elif value.op is not None:
                    result = Result(self._bind(list(value.shape), known), value.dtype)
                    known[value] = value.op(result, *self._bind(list(value.args), known))
        return [known[value] for value in results]

    def typed(self, value: ir.Value, expected: TensorSpec | None) -> ir.Value:
        """Under a guard, a decomposition may know a size that the graph has a symbol for."""
        kind = value.type if expected is None else tensor_type(*expected[:2])
        if value.type == kind:
            return value
        with ir.InsertionPoint(self._block):
            return create("tensor.cast", kind, value)

    def finish(self, results: Sequence[ir.Value], updated: dict[int, ir.Value]) -> tuple[Size, ...]:
        """`updated` has the argument that each result replaces. Returns the sizes to pass."""
        func.ReturnOp(list(results), ip=ir.InsertionPoint(self._block))
        passed, own = self._sizes.finish()
        inputs = [argument.type for argument in self._block.arguments]
        kind = ir.FunctionType.get(inputs, [result.type for result in results])
        self._function.attributes["function_type"] = ir.TypeAttr.get(kind)
        tensors = [value for value, *_ in self._arguments]
        updates = {position: tensors.index(value) for position, value in updated.items()}
        if passed:
            self._function.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()
        lower(self.module, TO_LINALG)
        function = body(self.module).operations[0]
        if passed:
            self._remove_shape_checks(function)
        marks = [_marks([value_of(n, own) for n in s], name) for _, s, name in self._arguments]
        marks += [{"mlirpipe.size": ir.StringAttr.get(f"s{n}")} for n in range(len(passed))]
        _mark(function, "arg_attrs", marks)
        i64 = ir.IntegerType.get_signless(64)
        updating = {n: {"mlirpipe.updates": ir.IntegerAttr.get(i64, a)} for n, a in updates.items()}
        _mark(function, "res_attrs", [updating.get(n, {}) for n in range(len(results))])
        return passed

    def _bind(self, arg: Any, known: dict[Value, ir.Value]) -> Any:
        if isinstance(arg, list):
            return [self._bind(item, known) for item in arg]
        if isinstance(arg, Symbolic):
            return self._sizes.value(arg)
        return known[arg] if isinstance(arg, Value) else arg

    def _remove_shape_checks(self, function: ir.Operation) -> None:
        """Torch-MLIR asserts that sizes agree, which the program's guards see to."""
        for op in [op for op in body(function).operations if op.operation.name == "cf.assert"]:
            op.erase()
        lower(self.module, "canonicalize")


def lower(module: ir.Module, *pipelines: str) -> None:
    try:
        run_upstream(module, *pipelines)
    except ir.MLIRError as error:
        diagnostic = error.error_diagnostics[0]
        place = next(iter(origins(diagnostic.location)), Origin())
        message = " ".join(diagnostic.message.split())
        raise LocatedError(f"Torch-MLIR could not lower it: {message}", place) from error


def _marks(shape: Sequence[Size], weight: str | None) -> dict[str, ir.Attribute]:
    if weight is not None:
        return {"mlirpipe.constant": ir.UnitAttr.get(), "mlirpipe.name": ir.StringAttr.get(weight)}
    return {} if is_static(*shape) else {"mlirpipe.shape": ir.StringAttr.get(str(list(shape)))}


def _mark(function: ir.Operation, name: str, marks: Sequence[dict[str, ir.Attribute]]) -> None:
    if any(marks):
        function.attributes[name] = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in marks])


def _torch_op(value: Value, known: dict[Value, ir.Value]) -> ir.Value:
    name = "torch." + str(value.op).removesuffix(".default")
    operands = [_torch_operand(arg, known) for arg in value.args]
    result = create(name, torch_tensor_type(value.shape, value.dtype), *operands)
    return create("torch_c.to_builtin_tensor", tensor_type(value.shape, value.dtype), result)


def _torch_operand(arg: Any, known: dict[Value, ir.Value]) -> ir.Value:
    if isinstance(arg, Value):
        kind = torch_tensor_type(arg.shape, arg.dtype)
        return create("torch_c.from_builtin_tensor", kind, known[arg])
    if isinstance(arg, list):
        kind = ir.Type.parse(f"!torch.list<{'vtensor' if isinstance(arg[0], Value) else 'int'}>")
        return create(
            "torch.prim.ListConstruct", kind, *(_torch_operand(item, known) for item in arg)
        )
    if arg is None:
        return create("torch.constant.none", ir.Type.parse("!torch.none"))
    if isinstance(arg, bool):
        return create(
            "torch.constant.bool", ir.Type.parse("!torch.bool"), value=ir.BoolAttr.get(arg)
        )
    number = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), arg)
    return create("torch.constant.int", ir.Type.parse("!torch.int"), value=number)
