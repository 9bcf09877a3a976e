"""The `mlirpipe` dialect: transform ops, written in Python, for what upstream lacks.

Each takes one handle and some knobs, and runs a function on every op behind the handle:

    %new = "mlirpipe.vectorize"(%tile, %knob) {knobs = ["unroll"], lanes = 8 : i64}
"""

import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch_mlir import ir
from torch_mlir.dialects import ext, transform

from mlirpipe import scopes
from mlirpipe.errors import CompileError, InputError
from mlirpipe.index_ir import attributes as attrs
from mlirpipe.index_ir import function_writer, functions, selection
from mlirpipe.mlir import rewriting
from mlirpipe.mlir.context import walk
from mlirpipe.mlir.diagnostics import Diagnostic, PassError
from mlirpipe.mlir.locations import origin_of
from mlirpipe.pipeline.plugins import note_definition

Function = TypeVar("Function", bound=Callable[..., Any])


class _Dialect(ext.Dialect, name="mlirpipe"):  # type: ignore[call-arg]
    pass


@dataclass(frozen=True)
class TransformOp:
    name: str
    function: Callable[..., Any]
    consumes: bool
    results: int
    keeps_handles: bool
    change_graph: Callable[..., None] | None = None
    """For a `graph_rewrite`: the same change, made to a kernel that has been read already."""

    @property
    def help(self) -> str:
        return inspect.getdoc(self.function) or ""

    def consumes_handle(self, op: ir.Operation) -> bool:
        return self.consumes or (not self.keeps_handles and not self.results and bool(op.results))


_OPS: dict[str, TransformOp] = {}
_failures: ContextVar[list[BaseException] | None] = ContextVar("failures", default=None)


def transform_op(
    name: str, consumes: bool = True, results: int = 0, keeps_handles: bool = False
) -> Callable[[Function], Function]:
    """Define `mlirpipe.<name>`. The function gets a payload op, and its options by keyword.

    With `consumes`, it leaves that op unused, and the op is then erased. Without, the op stays, and
    unless `keeps_handles` is set, handles to the ops inside it become stale.

    With `results`, it returns an op or a list of ops for each of so many handles. Without, an op
    that stays can be returned in a new handle.
    """
    fields = {
        "target": ext.Operand[transform.AnyOpType],
        "choices": Sequence[ext.Operand[transform.ParamType]],
        "handles": Sequence[ext.Result[transform.AnyOpType]],
    }

    def define(function: Function) -> Function:
        full_name = f"mlirpipe.{name}"
        if full_name not in _OPS:
            bases, keywords = (_Dialect.Operation,), {"name": name}
            types.new_class(name, bases, keywords, lambda ns: ns.update(__annotations__=fields))
        elif _OPS[full_name].function.__module__.startswith("mlirpipe."):
            raise InputError(f"the name '{name}' is taken by one of mlirpipe's own transform ops")
        _OPS[full_name] = TransformOp(full_name, function, consumes, results, keeps_handles)
        note_definition(function)
        return function

    return define


def graph_rewrite(name: str) -> Callable[[Function], Function]:
    """Define `mlirpipe.<name>` by a function that changes the index IR of a kernel in place."""

    def define(change: Function) -> Function:
        @transform_op(name, consumes=False)
        @functools.wraps(change)
        def rewrite(kernel: ir.Operation, **options: Any) -> None:
            if kernel.name != "func.func":
                raise CompileError(f"mlirpipe.{name} needs a func.func, not {kernel.name}")
            graph = functions.read_function(kernel)
            change(graph, **options)
            function_writer.replace_kernel(kernel, graph)

        _OPS[f"mlirpipe.{name}"] = replace(_OPS[f"mlirpipe.{name}"], change_graph=change)
        return change

    return define


def transform_ops() -> dict[str, TransformOp]:
    return _OPS


def users_transform_ops() -> list[TransformOp]:
    ordered = (op for _, op in sorted(_OPS.items()))
    return [op for op in ordered if not op.function.__module__.startswith("mlirpipe.")]


def adopt(definition: TransformOp) -> None:
    """Define an op that another process has sent."""
    transform_op(definition.name.removeprefix("mlirpipe."))(definition.function)
    _OPS[definition.name] = definition


def load_transform_ops(context: ir.Context) -> None:
    """Make the ops that are defined by now known to `context`. That can be done only once."""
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
    failures: list[BaseException] = []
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
    def apply(op: ir.OpView, rewriter: Any, results: Any, state: Any) -> Any:
        outcome = transform.DiagnosedSilenceableFailure
        # An exception that unwinds through the interpreter would abort the process.
        try:
            with rewriting.through(rewriter):
                _apply(op.operation, results, state)
        except BaseException as error:
            failures = _failures.get()
            if failures is None:
                op.location.emit_error(getattr(error, "message", str(error)))
            else:
                failures.append(error)
            return outcome.DefiniteFailure
        return outcome.Success

    @staticmethod
    def allow_repeated_handle_operands(_op: ir.OpView) -> bool:
        return False


def check_options(definition: TransformOp, options: dict[str, Any]) -> None:
    try:
        inspect.signature(definition.function).bind(None, **options)
    except TypeError as error:
        raise CompileError(f"{definition.name}: {error}") from None


def _apply(op: ir.Operation, results: Any, state: Any) -> None:
    definition, (handle, *knobs) = _OPS[op.name], op.operands
    attributes = {name: op.attributes[name] for name in op.attributes}
    for name, knob in zip(attributes.pop("knobs", ()), knobs, strict=True):
        (attributes[name.value],) = state.get_params(knob)
    options = {name: python_value(value) for name, value in attributes.items()}
    check_options(definition, options)
    if len(op.results) not in (0, count := definition.results or int(not definition.consumes)):
        raise CompileError(f"{op.name} returns {count} handles, not {len(op.results)}")
    targets = [target.operation for target in state.get_payload_ops(handle)]
    if not targets:
        raise CompileError(f"{op.name} was given a handle to nothing")
    if not definition.keeps_handles and not definition.consumes_handle(op):
        _refuse_stale_handles(op, targets, state)
    returned: list[list[ir.Operation]] = [[] for _ in op.results]
    for target in targets:
        with target.context, target.location:
            made = definition.function(target, **options)
        parts = made if definition.results > 1 else [made if definition.results else target]
        for ops, part in zip(returned, parts, strict=False):
            ops.extend(part if isinstance(part, list | tuple) else [part])
        if definition.consumes and target not in rewriting.erased():
            rewriting.erase(target)
    for result, ops in zip(op.results, returned, strict=True):
        results.set_ops(result, ops)


def _refuse_stale_handles(op: ir.Operation, targets: list[ir.Operation], state: Any) -> None:
    """Refuse later uses of handles to ops inside `targets`. Upstream checks only consumed ones."""

    def is_inside(payload: ir.Operation) -> bool:
        return payload.parent is not None and (
            payload.parent in targets or is_inside(payload.parent)
        )

    ops = [each.operation for each in op.block.operations]
    position = ops.index(op)
    earlier = {value for each in ops[:position] for value in each.results}
    for user in (inner for each in ops[position + 1 :] for inner in walk(each)):
        for value in earlier.intersection(user.operands):
            is_handle = isinstance(value.type, transform.AnyOpType | transform.OperationType)
            if is_handle and any(is_inside(x.operation) for x in state.get_payload_ops(value)):
                message = f"{user.name} uses a handle that {op.name} made stale: match the op again"
                note = Diagnostic("note", "it rewrites the ops behind the handle", origin_of(op))
                raise PassError.of("", [Diagnostic("error", message, origin_of(user), (note,))])


def python_value(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(python_value, attribute))
    return True if isinstance(attribute, ir.UnitAttr) else attribute.value


class _Effects(ir.MemoryEffectsOpInterface):
    @staticmethod
    def get_effects(op: ir.Operation, effects: Any) -> None:
        target, *knobs = op.op_operands
        if _OPS[op.name].consumes_handle(op):
            transform.consumes_handle([target], effects)
        else:
            transform.only_reads_handle([target], effects)
        # An empty list crashes the bindings.
        if knobs:
            transform.only_reads_handle(knobs, effects)
        if op.results:
            transform.produces_handle(op.results, effects)
        transform.modifies_payload(effects)


@transform_op("expect", consumes=False, keeps_handles=True)
def expect(op: ir.Operation) -> None:
    """Fail if the handle is empty, which upstream's matchers take for success."""


@transform_op("only_in", consumes=False, results=1, keeps_handles=True)
def only_in(op: ir.Operation, patterns: Sequence[str]) -> list[ir.Operation]:
    """Keep the ops behind a handle that have a scope which one of `patterns` selects.

    A module stands for its kernels. A kernel that other scopes share is split from them first. The
    result may hold any number of ops, so walk it with `transform.foreach`.
    """
    patterns, found = scopes.as_patterns(patterns, "mlirpipe.only_in"), [op]
    if op.name == "builtin.module" or attrs.KERNEL in op.attributes:
        key_of = functools.partial(selection.matched_by, patterns)
        kernels = found if attrs.KERNEL in op.attributes else functions.kernels(op)
        found = [each for kernel in kernels for each in selection.split_kernel(kernel, key_of)]
    return [each for each in found if selection.is_in(each, *patterns)]
