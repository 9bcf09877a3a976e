"""Runs stages on IR, and turns every way in which they can fail into a `PassError`."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from mlirpipe.errors import Error, InputError
from mlirpipe.mlir.context import walk
from mlirpipe.mlir.diagnostics import Diagnostic, PassError, errors_of
from mlirpipe.mlir.locations import LocatedError, origin_of
from mlirpipe.pipeline.graph_pass import GraphPass, run_graph_passes
from mlirpipe.pipeline.stages import ANY_OP, MODULE, Nested, Stage, anchor_of, name_of, patterns_of
from mlirpipe.pipeline.upstream import Upstream

Setup = Callable[[PassManager], None]
Observer = Callable[[Stage, ir.Operation], contextlib.AbstractContextManager[Setup | None]]
"""Entered around each pass, with its op. For an upstream pass it may set up the pass manager."""

_INTERPRETER = "transform-interpreter"
_observers: ContextVar[tuple[Observer, ...]] = ContextVar("observers", default=())


@contextlib.contextmanager
def observing(*observers: Observer) -> Iterator[None]:
    """Watch every pipeline that runs meanwhile, also those that a pass runs on its kernels."""
    token = _observers.set((*_observers.get(), *observers))
    try:
        yield
    finally:
        _observers.reset(token)


@dataclass(frozen=True)
class Runner:
    verify_each: bool = True

    def run(self, stages: Iterable[Stage], op: ir.Operation) -> None:
        batching = not _observers.get()
        for kind, group in itertools.groupby(stages, _kind):
            if batching and kind == "native":
                self._run_native(list(group), op)
            elif batching and kind == "graph" and op.name == MODULE:
                passes = list(group)
                _split_for(Nested(MODULE, tuple(passes)), op)
                run_graph_passes(passes, op, lambda each: _running(name_of(each), op))
                self._verify(name_of(passes[-1]), op)
            else:
                for stage in group:
                    self._run_stage(stage, op)

    def _run_stage(self, stage: Stage, op: ir.Operation) -> None:
        _split_for(stage, op)
        stage = _nest_implicitly(stage, op.name)
        if isinstance(stage, Nested):
            for child in _children(op, stage.name):
                self.run(stage.stages, child)
            return
        with contextlib.ExitStack() as stack:
            setups = [stack.enter_context(observer(stage, op)) for observer in _observers.get()]
            if isinstance(stage, Upstream):
                with _as_a_schedule(op) if stage.name == _INTERPRETER else contextlib.nullcontext():
                    self._run_native([stage], op, *filter(None, setups))
            else:
                self._run_python(stage, op)

    def _run_native(self, stages: list[Stage], op: ir.Operation, *setups: Setup) -> None:
        text = ",".join(_native_text(stage, op.name) for stage in stages)
        try:
            manager = PassManager.parse(f"{op.name}({text})", op.context)
        except ValueError as error:
            raise InputError(str(error).partition("\n")[0]) from None
        manager.enable_verifier(self.verify_each)
        for setup in setups:
            setup(manager)
        try:
            manager.run(op)
        except ir.MLIRError as error:
            errors = [_with_nesting_hint(each) for each in errors_of(error)]
            raise PassError.of(",".join(map(name_of, stages)), errors) from None

    def _run_python(self, stage: Stage, op: ir.Operation) -> None:
        name = name_of(stage)
        with _running(name, op):
            if not hasattr(stage, "run"):
                self.run(stage.pipeline(), op)
                return
            stage.run(op.opview)
        self._verify(name, op)

    def _verify(self, name: str, op: ir.Operation) -> None:
        if not self.verify_each:
            return
        try:
            op.verify()
        except ir.MLIRError as error:
            blame = f" (after pass '{name}')"
            errors = [each._replace(message=each.message + blame) for each in errors_of(error)]
            raise PassError.of(name, errors) from None


def _split_for(stage: Stage, op: ir.Operation) -> None:
    if op.name == MODULE and (patterns := patterns_of(stage)):
        from mlirpipe.index_ir.selection import split_by_patterns  # Slow to import.

        with _running(name_of(stage), op):
            split_by_patterns(op, patterns)


@contextlib.contextmanager
def _running(name: str, op: ir.Operation) -> Iterator[None]:
    """Around a Python pass: makes its context and location current, and blames failures on it."""
    emitted: list[Diagnostic] = []

    def catch_errors(diagnostic: ir.Diagnostic) -> bool:
        if diagnostic.severity != ir.DiagnosticSeverity.ERROR:
            return False
        emitted.append(Diagnostic.from_mlir(diagnostic))
        return True

    try:
        with op.context.attach_diagnostic_handler(catch_errors), op.context, op.location:
            yield
    except PassError as error:
        error.stage = error.stage or name
        raise
    except InputError:
        raise
    except Exception as error:
        raise PassError.of(name, emitted + _diagnose(error, name, op)) from error
    if emitted:
        raise PassError.of(name, emitted)


def _diagnose(error: Exception, name: str, op: ir.Operation) -> list[Diagnostic]:
    if isinstance(error, LocatedError):
        return [Diagnostic("error", error.message, error.origin)]
    if isinstance(error, ir.MLIRError) and error.error_diagnostics:
        return errors_of(error)
    if isinstance(error, Error):
        return [Diagnostic("error", str(error), origin_of(op))]
    message = f"pass '{name}' raised {type(error).__name__}: {error}"
    return [Diagnostic("error", message, origin_of(op))]


def _with_nesting_hint(error: Diagnostic) -> Diagnostic:
    if not error.message.startswith("unable to schedule pass"):
        return error
    return error._replace(message=f"{error.message} Nest it, as in 'func.func(the-pass)'")


@contextlib.contextmanager
def _as_a_schedule(module: ir.Operation) -> Iterator[None]:
    """Makes upstream's interpreter treat kernels as `mlirpipe-apply-schedule` does."""
    from mlirpipe.index_ir import functions, named_ops  # Slow to import, and seldom needed.

    if script := "".join(map(str, walk(module, "transform.named_sequence"))):
        named_ops.generalize_for(script, module)
    yield
    with module.context, module.location:
        functions.mark_scheduled(module)


def _kind(stage: Stage) -> str:
    """Neighbours of one kind run together: in one pass manager, or on one reading of the IR."""
    return "native" if _is_native(stage) else "graph" if isinstance(stage, GraphPass) else "python"


def _is_native(stage: Stage) -> bool:
    if isinstance(stage, Nested):
        return all(map(_is_native, stage.stages))
    return isinstance(stage, Upstream) and stage.name != _INTERPRETER


def _nest_implicitly(stage: Stage, op_name: str) -> Stage:
    anchor = anchor_of(stage)
    if anchor is None or anchor == op_name or op_name == ANY_OP:
        return stage
    if not op_name.endswith(".module"):
        raise InputError(f"pass '{name_of(stage)}' runs on '{anchor}', not inside '{op_name}'")
    return Nested(anchor, (stage,))


def _native_text(stage: Stage, op_name: str) -> str:
    stage = _nest_implicitly(stage, op_name)
    if isinstance(stage, Upstream):
        return str(stage)
    return f"{stage.name}({','.join(_native_text(inner, stage.name) for inner in stage.stages)})"


def _children(op: ir.Operation, name: str) -> list[ir.Operation]:
    inside = [child.operation for region in op.regions for block in region for child in block]
    if name == ANY_OP:
        return [child for child in inside if child.has_trait(ir.IsIsolatedFromAboveTrait)]
    return [child for child in inside if child.name == name]
