"""From a command line to the output: parse each chunk, run the pipeline, print."""

import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from torch_mlir import ir

from mlirpipe import scopes
from mlirpipe.cli.opt.flags import CommandLine, Flags, parse_command_line, unknown_flag
from mlirpipe.cli.opt.instruments import IRPrinter, Timer, printing_options
from mlirpipe.cli.opt.report import Printer, print_traceback
from mlirpipe.cli.opt.source import Source, check_limits, read_source
from mlirpipe.cli.opt.startup import register_everything, register_passes
from mlirpipe.cli.opt.verify import Verifier
from mlirpipe.errors import CompileError, Error, InputError
from mlirpipe.mlir.context import new_context
from mlirpipe.mlir.diagnostics import Diagnostic, PassError, errors_of, listening
from mlirpipe.mlir.locations import LocatedError, Origin
from mlirpipe.mlir.parsing import parse_module
from mlirpipe.pipeline.pipeline import Pipeline
from mlirpipe.pipeline.pipeline_text import Element, parse_elements
from mlirpipe.pipeline.plugins import load_installed_plugins, load_plugin
from mlirpipe.pipeline.registry import all_passes, find_pass, suggestion, upstream_names
from mlirpipe.pipeline.runner import Observer, observing
from mlirpipe.pipeline.stages import ANY_OP, MODULE, Nested, anchor_of, stage_from, stage_named

_KERNEL = "mlirpipe.kernel"


def run(arguments: list[str]) -> int:
    """Everything that `mlirpipe-opt` does. Returns the exit status."""
    try:
        return _run(parse_command_line(arguments))
    except Error as error:
        print_traceback(error.__cause__)
        print(f"mlirpipe-opt: error: {error}", file=sys.stderr)
        return 1


def _run(command: CommandLine) -> int:
    flags = command.flags
    for plugin in flags.load_pass_plugin:
        load_plugin(plugin)
    if flags.help or flags.list_passes or flags.version or flags.describe is not None:
        from mlirpipe.cli.opt import help

        load_installed_plugins()
        if flags.version:
            text = help.version_text()
        elif flags.describe is not None:
            text = help.description(flags.describe)
        else:
            text = help.help_text() if flags.help else help.pass_list()
        print(text, end="")
        return 0
    if flags.emit and flags.emit_bytecode:
        raise InputError("'--emit' cannot be used with '--emit-bytecode'")
    if flags.run is not None and (flags.emit or flags.emit_bytecode):
        raise InputError("'--run' cannot be used with '--emit' or '--emit-bytecode'")
    _check_pass_names(command)
    pipeline = _pipeline(command)
    if flags.dump_pass_pipeline:
        print(pipeline, file=sys.stderr)

    source = read_source(command.input)
    job = _Job(flags, pipeline, Printer(source))
    results = [job.process(chunk) for chunk in source.chunks(flags.split_input_file)]
    if flags.mlir_timing:
        print(job.timer.report(), file=sys.stderr)
    if not job.failed or flags.o == "-":
        marker = f"{flags.output_split_marker}\n".encode() if flags.output_split_marker else b""
        _write(marker.join(results), flags.o)
    return 1 if job.failed else 0


def _check_pass_names(command: CommandLine) -> None:
    def known() -> list[str]:
        return [*(info.name for info in all_passes()), *upstream_names()]

    def is_known(name: str) -> bool:
        return name in upstream_names() or find_pass(name) is not None

    printed = [*command.flags.mlir_print_ir_before, *command.flags.mlir_print_ir_after]
    register_passes([*(name for name, _ in command.passes), *printed])
    for name, _ in command.passes:
        if not is_known(name):
            raise unknown_flag(name, known())
    for name in printed:
        if not is_known(name):
            raise InputError(
                f"cannot print around unknown pass '{name}'{suggestion(name, known())}"
            )


def _pipeline(command: CommandLine) -> Pipeline:
    text = command.flags.pass_pipeline
    if text is None:
        return Pipeline(stage_named(name, options) for name, options in command.passes)
    if command.passes:
        raise InputError("'--pass-pipeline' cannot be used with individual pass options")
    return parse_pass_pipeline(text)


def parse_pass_pipeline(text: str) -> Pipeline:
    """The value of `--pass-pipeline`."""
    elements = parse_elements(text)
    register_passes(_pass_names(elements))
    if len(elements) != 1 or elements[0].nested is None:
        raise InputError(
            "expected pass pipeline to be wrapped with the anchor operation type,"
            " e.g. 'builtin.module(...)'"
        )
    root = stage_from(elements[0])
    if root.name not in (MODULE, ANY_OP):
        raise InputError(f"can't run '{root.name}' pass manager on '{MODULE}' op")
    _check_nesting(root)
    return Pipeline(root.stages)


def _pass_names(elements: list[Element]) -> Iterator[str]:
    for element in elements:
        yield from [element.name] if element.nested is None else _pass_names(element.nested)


def _check_nesting(parent: Nested) -> None:
    """`mlir-opt` does not nest upstream passes implicitly in `--pass-pipeline`."""
    for stage in parent.stages:
        if isinstance(stage, Nested):
            _check_nesting(stage)
            continue
        anchor = anchor_of(stage)
        if anchor and parent.name not in (anchor, ANY_OP) and not hasattr(stage, "__pass__"):
            raise InputError(
                f"pass '{stage.name}' is restricted to '{anchor}' but lies in '{parent.name}',"
                " did you intend to nest?"
            )


class _Job:
    def __init__(self, flags: Flags, pipeline: Pipeline, printer: Printer) -> None:
        self._flags, self._pipeline, self._printer = flags, pipeline, printer
        self.timer = Timer()
        self.failed = False
        self._observers: list[Observer] = [IRPrinter(flags)] if IRPrinter(flags).enabled else []
        if flags.mlir_timing:
            self._observers.append(self.timer)

    def process(self, chunk: Source) -> bytes:
        """The output for `chunk`, which is empty if it had an error."""
        if not self._flags.verify_diagnostics:
            output = self._attempt(chunk, self._printer)
            self.failed |= output is None
            return output or b""
        verifier = Verifier(chunk, self._printer, self._flags.verify_diagnostics != "all")
        output = self._attempt(chunk, verifier)
        self.failed |= not verifier.finish()
        return output or b""

    def _attempt(self, chunk: Source, report: Callable[[Diagnostic], None]) -> bytes | None:
        flags = self._flags

        def listener(diagnostic: Diagnostic) -> None:
            show_op = flags.mlir_print_op_on_diagnostic and not flags.verify_diagnostics
            report(diagnostic if show_op else diagnostic.without_op())

        context = new_context()
        if self._may_meet_transform_ops(chunk):
            from mlirpipe.schedule.transform_ops import load_transform_ops

            register_everything()
            load_transform_ops(context)
        context.allow_unregistered_dialects = flags.allow_unregistered_dialect
        try:
            with context, listening(context, listener), observing(*self._observers):
                return self._transform(chunk, context)
        except PassError as error:
            if not isinstance(error.__cause__, ir.MLIRError):
                print_traceback(error.__cause__)
            failures = list(error.diagnostics)
        except LocatedError as error:
            failures = [Diagnostic("error", error.message, error.origin)]
        except CompileError as error:
            failures = [Diagnostic("error", str(error), Origin(file=chunk.name))]
        except ir.MLIRError as error:
            failures = errors_of(error)
        for failure in failures:
            listener(failure)
        return None

    def _may_meet_transform_ops(self, chunk: Source) -> bool:
        """Whether our transform ops may be in the input, or in a library that a pass reads."""
        content = chunk.content
        text = content if isinstance(content, str) else content.decode("latin-1")
        return "transform" in str(self._pipeline) or ("transform" in text and "mlirpipe" in text)

    def _transform(self, chunk: Source, context: ir.Context) -> bytes:
        flags = self._flags
        with self.timer.measuring("Parser"):
            check_limits(chunk)
            module = parse_module(chunk.content, chunk.name, context)
        if flags.run is not None:
            from mlirpipe.cli.opt.running import run_module

            return run_module(module, flags.run, self._run_passes)
        self._run_passes(module)
        with self.timer.measuring("Output"):
            if flags.emit:
                from mlirpipe.compiler import targets

                return targets.emit(module, flags.emit).encode()
            if not flags.emit_bytecode:
                return module.operation.get_asm(binary=True, **printing_options(flags)) + b"\n"
            bytecode = io.BytesIO()
            module.operation.write_bytecode(bytecode)
            return bytecode.getvalue()

    def _run_passes(self, module: ir.Module) -> None:
        # A kernel on its own, as in a reproducer, has only a few of its model's scopes.
        ops = (op.operation for op in module.body.operations)
        is_whole = any(op.name == "func.func" and _KERNEL not in op.attributes for op in ops)
        with scopes.of_model(_scopes_in(module) if is_whole else None):
            self._pipeline.run(module, verify_each=self._flags.verify_each)


def _scopes_in(module: ir.Module) -> Iterator[str]:
    from mlirpipe.index_ir.selection import scopes_in  # Slow to import, and seldom needed.

    yield from scopes_in(module.operation)


def _write(output: bytes, path: str) -> None:
    if path == "-":
        sys.stdout.flush()
        sys.stdout.buffer.write(output)
        sys.stdout.flush()
        return
    try:
        Path(path).write_bytes(output)
    except OSError as error:
        raise InputError(f"cannot write the output file '{path}': {error.strerror}") from None
