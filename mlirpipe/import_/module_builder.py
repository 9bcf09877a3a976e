"""Writes primitives as MLIR, and has Torch-MLIR lower its share of them to linalg."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch_mlir import ir
from torch_mlir.dialects import func

from mlirpipe.import_.element_types import tensor_type, torch_tensor_type
from mlirpipe.import_.linalg_ops import create
from mlirpipe.import_.primitives import Value, dependencies
from mlirpipe.mlir.context import body, run_upstream
from mlirpipe.mlir.locations import LocatedError, Origin, origins

TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"


class ModuleBuilder:
    """Builds `func.func @main`. Use it inside an MLIR context and location."""

    def __init__(self) -> None:
        self.module = new_module()
        self._function = func.FuncOp("main", ([], []), ip=ir.InsertionPoint(self.module.body))
        self._block = self._function.add_entry_block()
        self._weight_names: list[str | None] = []

    def argument(
        self, shape: Sequence[int], dtype: torch.dtype, weight: str | None = None
    ) -> ir.Value:
        self._weight_names.append(weight)
        return self._block.add_argument(tensor_type(tuple(shape), dtype), ir.Location.unknown())

    def emit(
        self, results: Sequence[Value], known: dict[Value, ir.Value], origin: Origin
    ) -> list[ir.Value]:
        """The IR for `results`, given that of their operands."""
        known = dict(known)
        with ir.InsertionPoint(self._block), origin.location():
            for value in dependencies(results):
                if isinstance(value.op, OpOverload):
                    known[value] = _torch_op(value, known)
                elif value.op is not None:
                    known[value] = value.op(value, *(_bind(arg, known) for arg in value.args))
        return [known[value] for value in results]

    def finish(self, results: Sequence[ir.Value]) -> ir.Module:
        func.ReturnOp(list(results), ip=ir.InsertionPoint(self._block))
        inputs = [argument.type for argument in self._block.arguments]
        kind = ir.FunctionType.get(inputs, [result.type for result in results])
        self._function.attributes["function_type"] = ir.TypeAttr.get(kind)
        lower(self.module, TO_LINALG)
        name_weights(self.module, self._weight_names)
        return self.module


def new_module() -> ir.Module:
    return ir.Module.create()


def lower(module: ir.Module, *pipelines: str) -> None:
    try:
        run_upstream(module, *pipelines)
    except ir.MLIRError as error:
        diagnostic = error.error_diagnostics[0]
        place = next(iter(origins(diagnostic.location)), Origin())
        message = " ".join(diagnostic.message.split())
        raise LocatedError(f"Torch-MLIR could not lower it: {message}", place) from error


def name_weights(module: ir.Module, names: Sequence[str | None]) -> None:
    """Mark as a weight each argument that has a name."""

    def attributes(name: str | None) -> ir.DictAttr:
        if name is None:
            return ir.DictAttr.get({})
        marks = {"mlirpipe.constant": ir.UnitAttr.get(), "mlirpipe.name": ir.StringAttr.get(name)}
        return ir.DictAttr.get(marks)

    if any(name is not None for name in names):
        function = body(module).operations[0]
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([attributes(name) for name in names])


def _bind(arg: Any, known: dict[Value, ir.Value]) -> Any:
    if isinstance(arg, list):
        return [_bind(item, known) for item in arg]
    return known[arg] if isinstance(arg, Value) else arg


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
