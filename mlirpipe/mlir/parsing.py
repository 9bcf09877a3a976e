"""Parses MLIR that is held in memory so that its locations name the file that it came from."""

from torch_mlir import ir

from mlirpipe.mlir.context import walk
from mlirpipe.mlir.diagnostics import Diagnostic, PassError, errors_of
from mlirpipe.mlir.locations import Origin

# The bindings give this name to any source that is not read by `Module.parseFile`.
_UNNAMED = "-"


def parse_module(source: str | bytes, name: str, context: ir.Context) -> ir.Module:
    """`source` is text or bytecode. A failure is a `PassError` of the stage "parser"."""
    try:
        module = ir.Module.parse(source, context)
    except ir.MLIRError as error:
        errors = [_renamed(each, name) for each in errors_of(error)]
        raise PassError.of("parser", errors) from None
    except RuntimeError:
        # Raised by the bindings when the parser's complaint quotes bytes that are not text.
        corrupt = Diagnostic("error", "the input is corrupt", Origin(file=name))
        raise PassError.of("parser", [corrupt]) from None
    if isinstance(source, bytes):
        return module
    for op in walk(module):
        op.location = _relocated(op.location, name)
        for region in op.regions:
            for block in region:
                for argument in block.arguments:
                    argument.set_location(_relocated(argument.location, name))
    return module


def _relocated(location: ir.Location, name: str) -> ir.Location:
    if isinstance(location, ir.FileLineColLoc) and location.filename == _UNNAMED:
        return ir.Location.file(name, location.start_line, location.start_col, location.context)
    return location


def _renamed(diagnostic: Diagnostic, name: str) -> Diagnostic:
    origin = diagnostic.origin
    return diagnostic._replace(
        origin=origin._replace(file=name) if origin.file == _UNNAMED else origin,
        notes=tuple(_renamed(note, name) for note in diagnostic.notes),
    )
