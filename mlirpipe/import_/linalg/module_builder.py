"""Writes primitives as MLIR, and has Torch-MLIR lower its share of them to linalg."""

import functools
from collections.abc import Sequence
from typing import Any

from torch._ops import OpOverload
from torch_mlir import ir
from torch_mlir.dialects import func
from torch_mlir.passmanager import PassManager

from mlirpipe.import_.graph.layouts import Order
from mlirpipe.import_.linalg.bodies import BodyCalls, BodyResult
from mlirpipe.import_.linalg.element_types import tensor_type, torch_tensor_type
from mlirpipe.import_.linalg.linalg_ops import Result, create
from mlirpipe.import_.linalg.primitives import Value
from mlirpipe.import_.linalg.size_arguments import SizeArguments
from mlirpipe.import_.linalg.steps import Call, Function, Step, needed
from mlirpipe.import_.sizes.symbols import Symbols
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir.functions import functions
from mlirpipe.index_ir.symbols import shape_marks
from mlirpipe.mlir.context import body, new_context, run_upstream
from mlirpipe.mlir.locations import LocatedError, Origin, fused_location, origins
from mlirpipe.sizes import Size, Symbolic, symbol, symbols_in, value_of

TO_LINALG = "torch-backend-to-linalg-on-tensors-backend-pipeline"
_CHECK_OF_LINALG = "torch-verify-linalg-on-tensors-backend-contract"


def build_module(
    main: Function, calls: Sequence[Call], symbols: Symbols, may_shift: bool
) -> tuple[ir.Module, tuple[Size, ...]]:
    """`@main` and the functions that it calls, and the sizes to pass to `@main`."""
    with new_context(), ir.Location.unknown():
        module, builders = ir.Module.create(), dict[Function, _FunctionBuilder]()
        bodies = BodyCalls(module)
        new_builder = functools.partial(_FunctionBuilder, module, bodies, symbols, may_shift)
        for number, function in enumerate(dict.fromkeys(call.function for call in calls)):
            builders[function] = new_builder(f"repeat_{number}")
            builders[function].write(function, (), {})
        builders[main] = new_builder("main")
        builders[main].write(main, calls, builders)
        lower(module, _allowing_calls(TO_LINALG) if calls or bodies else TO_LINALG)
        if any(builder.passed for builder in builders.values()):
            _remove_shape_checks(module)
        for op, (function, builder) in zip(functions(module), builders.items(), strict=True):
            builder.mark(op, function, is_repeated=function is not main)
        bodies.inline()
    return module, builders[main].passed


class _FunctionBuilder:
    def __init__(
        self, module: ir.Module, bodies: BodyCalls, symbols: Symbols, may_shift: bool, name: str
    ) -> None:
        self._bodies = bodies
        self._op = func.FuncOp(name, ([], []), ip=ir.InsertionPoint(module.body))
        self._block = self._op.add_entry_block()
        self._sizes = SizeArguments(self._block, symbols, may_shift)
        self._values: dict[Step, ir.Value] = {}
        self._stored: dict[Step, tuple[Step, Order]] = {}
        """The operands and results of calls, each in the form in which it is passed."""
        self.passed: tuple[Size, ...] = ()
        """Its own symbols, in those of the graph."""

    def write(
        self,
        function: Function,
        calls: Sequence[Call],
        callees: dict[Function, "_FunctionBuilder"],
    ) -> None:
        for step in function.arguments:
            kind = tensor_type(step.shape, step.primitive.dtype)
            self._values[step] = self._block.add_argument(kind, ir.Location.unknown())
            self._sizes.note(step.shape)
        made_by = {step: call for call in calls for step, _ in call.results}
        wanted = [*function.results, *(step for call in calls for step, _ in call.operands)]
        with ir.InsertionPoint(self._block):
            for step in needed(wanted, made_by):
                if step not in made_by:
                    self._value(step)
                elif step not in self._stored:
                    self._call(made_by[step], callees[made_by[step].function])
            results = list(map(self._value, function.results))
            func.ReturnOp(results)
        self.passed, self._own = self._sizes.finish()
        inputs = [argument.type for argument in self._block.arguments]
        kind = ir.FunctionType.get(inputs, [result.type for result in results])
        self._op.attributes["function_type"] = ir.TypeAttr.get(kind)
        if self.passed:
            self._op.attributes["torch.assume_strict_symbolic_shapes"] = ir.UnitAttr.get()

    def mark(self, op: ir.Operation, function: Function, is_repeated: bool) -> None:
        """Only after Torch-MLIR's lowering, which drops the attributes of arguments."""

        def shape(step: Step) -> dict[str, ir.Attribute]:
            return shape_marks([value_of(size, self._own) for size in step.shape])

        arguments = [
            shape(step) if step.weight is None else _weight_marks(step.weight, is_repeated)
            for step in function.arguments
        ]
        arguments += [{attrs.SIZE: ir.StringAttr.get(f"s{n}")} for n in range(len(self.passed))]
        _mark(op, "arg_attrs", arguments)
        results = [shape(step) if is_repeated else {} for step in function.results]
        for position, target in function.updates.items():
            number = function.arguments.index(target)
            i64 = ir.IntegerType.get_signless(64)
            results[position][attrs.UPDATES] = ir.IntegerAttr.get(i64, number)
        _mark(op, "res_attrs", results)
        if is_repeated:
            op.attributes[attrs.REPEATED] = op.attributes["no_inline"] = ir.UnitAttr.get()
            op.attributes["sym_visibility"] = ir.StringAttr.get("private")
            op.location = _location_of(function.scopes)

    def _value(self, step: Step) -> ir.Value:
        if step not in self._values and step in self._stored:
            stored, order = self._stored[step]
            self._values[step] = self._value(stored.read_from(order, step.shape, step.origin))
        if step not in self._values:
            value, operands = step.primitive, map(self._value, step.operands)
            # One primitive may be several operands, but then so is one step.
            known = dict(zip(value.operands(), operands, strict=True))
            self._sizes.note(value.shape)
            with step.origin.location():
                if isinstance(value.op, OpOverload):
                    self._values[step] = _torch_op(value, known)
                elif isinstance(value.op, BodyResult):
                    kind, args = tensor_type(value.shape, value.dtype), list(value.args)
                    self._sizes.note(args[1])
                    self._values[step] = value.op(self._bodies, kind, *self._bind(args, known))
                else:
                    assert value.op is not None
                    result = Result(self._bind(list(value.shape), known), value.dtype)
                    self._values[step] = value.op(result, *self._bind(list(value.args), known))
        return self._values[step]

    def _call(self, call: Call, callee: "_FunctionBuilder") -> None:
        for step, order in call.operands:
            if step not in self._stored:
                self._stored[step] = step.stored_in(order, step.origin), order
        operands = [self._value(self._stored[step][0]) for step, _ in call.operands]
        values = {n: call.offsets.get(n) or symbol(n) for n in symbols_in(*callee.passed)}
        operands += [self._sizes.value(value_of(size, values)) for size in callee.passed]
        self._sizes.note(callee._sizes.extents)
        types, name = callee._op.type.results, callee._op.name.value
        op = func.CallOp(types, name, operands, loc=_location_of(call.scopes))
        for (step, order), result in zip(call.results, op.results, strict=True):
            self._stored[step] = step.stored_in(order, step.origin), order
            self._values[self._stored[step][0]] = result

    def _bind(self, arg: Any, known: dict[Value, ir.Value]) -> Any:
        if isinstance(arg, list):
            return [self._bind(item, known) for item in arg]
        if isinstance(arg, Symbolic):
            return self._sizes.value(arg)
        return known[arg] if isinstance(arg, Value) else arg


def _allowing_calls(pipeline: str) -> str:
    """Its passes but the last, a check of the result that refuses `func.call`."""
    passes = str(PassManager.parse(f"builtin.module({pipeline})"))
    return passes.removeprefix("builtin.module(").removesuffix(f",{_CHECK_OF_LINALG})")


def _location_of(scopes: Sequence[str]) -> ir.Location:
    return fused_location(list(map(Origin, scopes)))


def _remove_shape_checks(module: ir.Module) -> None:
    """Torch-MLIR asserts that sizes agree, which the program's guards see to."""
    for function in functions(module):
        for op in [op for op in body(function).operations if op.operation.name == "cf.assert"]:
            op.erase()
    lower(module, "canonicalize")


def lower(module: ir.Module, *pipelines: str) -> None:
    try:
        run_upstream(module, *pipelines)
    except ir.MLIRError as error:
        diagnostic = error.error_diagnostics[0]
        place = next(iter(origins(diagnostic.location)), Origin())
        message = " ".join(diagnostic.message.split())
        raise LocatedError(f"Torch-MLIR could not lower it: {message}", place) from error


def _weight_marks(name: str, is_repeated: bool) -> dict[str, ir.Attribute]:
    named = {} if is_repeated else {attrs.NAME: ir.StringAttr.get(name)}
    return {attrs.CONSTANT: ir.UnitAttr.get(), **named}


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
