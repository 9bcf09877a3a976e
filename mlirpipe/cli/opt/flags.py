"""The command line, which follows LLVM's conventions: one dash or two, and passes as flags."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from mlirpipe.errors import InputError
from mlirpipe.pipeline.options import Option, options_of
from mlirpipe.pipeline.registry import suggestion

SPLIT_MARKER = "// -----"
_ALIASES = {"p": "pass-pipeline", "h": "help"}
# What these mean when they are given with no value.
_IMPLIED = {"split-input-file": SPLIT_MARKER, "verify-diagnostics": "all", "run": "main"}


def _flag(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Flags:
    """Each field is a flag. One whose type is a tuple can be repeated."""

    o: str = _flag("-", "Write the output to this file")
    emit_bytecode: bool = _flag(False, "Write bytecode in place of text")
    emit: Literal["llvm", "asm", "ptx"] | None = _flag(None, "Finish the lowering and print that")
    run: str | None = _flag(None, "Run @main, or this function, and write what it prints")
    pass_pipeline: str | None = _flag(None, "The passes to run, as 'builtin.module(...)'")
    load_pass_plugin: tuple[str, ...] = _flag((), "Load the passes of this file, package or module")
    dump_pass_pipeline: bool = _flag(False, "Print the pipeline before it runs")
    verify_each: bool = _flag(True, "Verify the IR after each pass; on by default")
    allow_unregistered_dialect: bool = _flag(False, "Accept ops of unknown dialects")
    split_input_file: str | None = _flag(None, "Process each chunk between markers on its own")
    output_split_marker: str = _flag(SPLIT_MARKER, "The line between the outputs of chunks")
    verify_diagnostics: Literal["all", "only-expected"] | None = _flag(
        None, "Check diagnostics against the expected-* comments"
    )
    mlir_print_op_on_diagnostic: bool = _flag(True, "Show the op of a diagnostic; on by default")
    mlir_print_debuginfo: bool = _flag(False, "Print locations")
    mlir_pretty_debuginfo: bool = _flag(False, "Print locations briefly, in a form not to parse")
    mlir_print_local_scope: bool = _flag(False, "Print attributes and locations with no aliases")
    mlir_print_op_generic: bool = _flag(False, "Print ops in the generic form")
    mlir_print_skip_regions: bool = _flag(False, "Leave regions out")
    mlir_use_nameloc_as_prefix: bool = _flag(False, "Name values after their locations")
    mlir_elide_elementsattrs_if_larger: int | None = _flag(None, "Elide longer constants")
    mlir_elide_resource_strings_if_larger: int | None = _flag(None, "Elide longer resources")
    mlir_print_ir_before: tuple[str, ...] = _flag((), "Print the IR before these passes")
    mlir_print_ir_after: tuple[str, ...] = _flag((), "Print the IR after these passes")
    mlir_print_ir_before_all: bool = _flag(False, "Print the IR before each pass")
    mlir_print_ir_after_all: bool = _flag(False, "Print the IR after each pass")
    mlir_print_ir_after_change: bool = _flag(False, "Print after a pass only if the IR changed")
    mlir_print_ir_after_failure: bool = _flag(False, "Print the IR after a pass that fails")
    mlir_print_ir_module_scope: bool = _flag(False, "Print the whole module around nested passes")
    mlir_timing: bool = _flag(False, "Report the time of each pass")
    mlir_disable_threading: bool = _flag(False, "Accepted; passes always run on one thread")
    list_passes: bool = _flag(False, "List every pass")
    describe: str | None = _flag(None, "Explain this Python pass or transform op in full")
    version: bool = _flag(False, "Print the versions of mlirpipe and Torch-MLIR")
    help: bool = _flag(False, "Print this")


OPTIONS = options_of(Flags)


@dataclass(frozen=True)
class CommandLine:
    input: str
    flags: Flags
    passes: list[tuple[str, str]]
    """The name and the options of each flag that is not one of `Flags`, in order."""


def parse_command_line(arguments: list[str]) -> CommandLine:
    inputs: list[str] = []
    values: dict[str, Any] = {}
    passes = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument == "--":
            inputs.extend(remaining)
            break
        if argument == "-" or not argument.startswith("-"):
            inputs.append(argument)
            continue
        key, equals, text = argument.removeprefix("-").removeprefix("-").partition("=")
        option = OPTIONS.get(_ALIASES.get(key, key))
        if option is None:
            passes.append((key, text))
            continue
        value = _value(option, text if equals else _text_for(option, remaining))
        earlier = values.get(option.field, ())
        values[option.field] = earlier + value if isinstance(value, tuple) else value
    if len(inputs) > 1:
        raise InputError(f"expected one input file, but got {len(inputs)}: {', '.join(inputs)}")
    return CommandLine(inputs[0] if inputs else "-", Flags(**values), passes)


def unknown_flag(name: str, pass_names: list[str]) -> InputError:
    known = [f"--{each}" for each in (*OPTIONS, *pass_names)]
    hint = suggestion(f"--{name}", known) or "; see --help and --list-passes"
    return InputError(f"unknown command line argument '--{name}'{hint}")


def _text_for(option: Option, remaining: Iterator[str]) -> str:
    if option.type is bool:
        return "true"
    text = _IMPLIED[option.key] if option.key in _IMPLIED else next(remaining, None)
    if text is None:
        raise InputError(f"'--{option.key}' needs a value")
    return text


def _value(option: Option, text: str) -> Any:
    # Paths and pipelines are taken as they are: their quotes and commas are their own.
    if option.key == "load-pass-plugin":
        return (text,)
    if option.type in (str, str | None):
        return text
    try:
        value = option.parse(text)
        if isinstance(value, int) and not 0 <= value < 2**32:
            raise ValueError(text)
    except ValueError:
        kind = "a count" if option.type_name == "int" else option.type_name
        raise InputError(f"'--{option.key}' takes {kind}, but got '{text}'") from None
    return value
