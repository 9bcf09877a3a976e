"""The `mlirpipe` dialect: transform ops, written in Python, for what upstream lacks.

Each takes one handle and some knobs, and runs a function on every op behind the handle:

    "mlirpipe.vectorize"(%tile, %knob) {knobs = ["unroll"], lanes = 8 : i64}
"""

import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from torch_mlir import ir
from torch_mlir.dialects import ext, transform

from mlirpipe.errors import CompileError

Function = TypeVar("Function", bound=Callable[..., None])


class _Dialect(ext.Dialect, name="mlirpipe"):  # type: ignore[call-arg]
    pass


@dataclass(frozen=True)
class TransformOp:
    name: str
    function: Callable[..., None]
    consumes: bool
    """Whether each op behind the handle is erased afterwards; the function leaves it unused."""

    @property
    def help(self) -> str:
        return inspect.getdoc(self.function) or ""


_OPS: dict[str, TransformOp] = {}
_failures: ContextVar[list[Exception] | None] = ContextVar("failures", default=None)


def transform_op(name: str, consumes: bool = True) -> Callable[[Function], Function]:
    """Define `mlirpipe.<name>`. The function gets a payload op, and its options by keyword."""
    fields = {
        "target": ext.Operand[transform.AnyOpType],
        "choices": Sequence[ext.Operand[transform.ParamType]],
    }

    def define(function: Function) -> Function:
        types.new_class(
            name,
            (_Dialect.Operation,),
            {"name": name},
            lambda ns: ns.update(__annotations__=fields),
        )
        _OPS[f"mlirpipe.{name}"] = TransformOp(f"mlirpipe.{name}", function, consumes)
        return function

    return define


def transform_ops() -> dict[str, TransformOp]:
    return _OPS


def load_transform_ops(context: ir.Context) -> None:
    """Make the dialect known to `context`, unless it is already."""
    if context.is_registered_operation("mlirpipe.expect"):
        return
    with context:
        _Dialect.load()
        for name in _OPS:
            _Transform.attach(name)
            _Effects.attach(name)


@contextmanager
def keeping_tracebacks() -> Iterator[None]:
    """Around a run of the interpreter: re-raise what a Python transform op raised."""
    failures: list[Exception] = []
    token = _failures.set(failures)
    try:
        yield
    except Exception:
        if failures:
            raise failures[0] from None
        raise
    finally:
        _failures.reset(token)


class _Transform(transform.TransformOpInterface):
    @staticmethod
    def apply(op: ir.OpView, rewriter: Any, _results: Any, state: Any) -> Any:
        # An exception that unwinds through the interpreter would abort the process.
        try:
            _apply(op.operation, rewriter, state)
        except Exception as error:
            failures = _failures.get()
            if failures is None:
                op.location.emit_error(str(error))
            else:
                failures.append(error)
            return transform.DiagnosedSilenceableFailure.DefiniteFailure
        return transform.DiagnosedSilenceableFailure.Success

    @staticmethod
    def allow_repeated_handle_operands(_op: ir.OpView) -> bool:
        return False


def _apply(op: ir.Operation, rewriter: Any, state: Any) -> None:
    function, (handle, *knobs) = _OPS[op.name].function, op.operands
    options = {name: op.attributes[name] for name in op.attributes}
    for name, knob in zip(options.pop("knobs", ()), knobs, strict=True):
        (options[name.value],) = state.get_params(knob)
    arguments = {name: _python_value(value) for name, value in options.items()}
    try:
        inspect.signature(function).bind(None, **arguments)
    except TypeError as error:
        raise CompileError(f"{op.name}: {error}") from None
    targets = [target.operation for target in state.get_payload_ops(handle)]
    if not targets:
        raise CompileError(f"{op.name} was given a handle to nothing")
    for target in targets:
        with target.context, target.location:
            function(target, **arguments)
        if _OPS[op.name].consumes:
            rewriter.erase_op(target)


def _python_value(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(_python_value, attribute))
    return True if isinstance(attribute, ir.UnitAttr) else attribute.value


class _Effects(ir.MemoryEffectsOpInterface):
    @staticmethod
    def get_effects(op: ir.Operation, effects: Any) -> None:
        # Consuming the target alone needs a slice of the operands, which crashes the bindings.
        transform.only_reads_handle(op.op_operands, effects)
        transform.modifies_payload(effects)


@transform_op("expect", consumes=False)
def expect(op: ir.Operation) -> None:
    """Fail if the handle is empty, which upstream's matchers take for success."""
