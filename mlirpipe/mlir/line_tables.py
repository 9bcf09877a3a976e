"""Turns the locations of ops into the debug information from which LLVM writes line tables."""

from collections.abc import Callable, Sequence

from torch_mlir import ir

from mlirpipe.mlir import builder
from mlirpipe.mlir.locations import Origin, origins, sites

Line = tuple[str, int]
"""A file's name, and a line of it."""
Lines = Callable[[Sequence[Origin]], Line]
"""Picks the line for an op with these origins."""


def real_lines(function: ir.Operation) -> Lines:
    """For IR that is printed. What serves several ops goes to the one that does most work."""
    rank = {origin: number for number, origin in enumerate(origins(function.location))}

    def line_of(found: Sequence[Origin]) -> Line:
        placed = [origin for origin in found if origin.line] or [o for o in rank if o.line]
        first = min(placed, key=lambda origin: rank.get(origin, len(rank)), default=Origin())
        return first.file or "<unknown>", first.line

    return line_of


def site_lines(kernel: ir.Operation) -> Lines:
    """For code that is cached, and serves other layers and models: each site poses as a file."""
    own = sites(origins(kernel.location))
    return lambda found: (next((own[origin] for origin in own if origin in found), "other"), 1)


def mark_lines(functions: Sequence[Sequence[ir.Operation]], lines: Lines | None) -> None:
    """Each item is a function and then the ops in it. Without `lines`, they get their real ones."""
    unmarked = [ops for ops in functions if not _has_debug_info(ops[0])]
    locations = [[op.location.attr for op in ops] for ops in unmarked]
    tables = []
    for ops, own in zip(unmarked, locations, strict=True):
        line_of, users = lines or real_lines(ops[0]), dict(zip(own, ops, strict=True))
        tables.append({key: line_of(origins(op.location)) for key, op in users.items()})
    names = [("kernel" if lines else _name_of(ops[0])) for ops in unmarked]
    files = [list(dict.fromkeys(file for file, _ in table.values())) for table in tables]
    for ops, own, table, paths, (subprogram, *blocks) in zip(
        unmarked, locations, tables, files, _scopes(names, files), strict=True
    ):
        scopes, function = dict(zip(paths, blocks, strict=True)), ops[0]
        marked = {
            key: ir.Location.fused([ir.Location.file(file, line, 0)], scopes[file])
            for key, (file, line) in table.items()
        }
        function.location = ir.Location.fused([function.location], subprogram)
        for op, key in zip(ops[1:], own[1:], strict=True):
            op.location = marked[key]


def _has_debug_info(function: ir.Operation) -> bool:
    location = function.location
    return isinstance(location, ir.FusedLoc) and "di_subprogram" in str(location.metadata)


def _name_of(function: ir.Operation) -> str:
    scope = next((origin.scope for origin in origins(function.location)), None)
    return ".".join(filter(None, [scope, builder.name_of(function)]))


def _scopes(names: Sequence[str], files: Sequence[Sequence[str]]) -> ir.ArrayAttr:
    """For each function, its subprogram and then a scope for each of its files.

    The bindings can only parse these attributes, and `distinct[0]` is the same only in one text.
    """

    def file(path: str) -> str:
        return f'#llvm.di_file<{ir.StringAttr.get(path)} in "">'

    functions = []
    for number, (name, paths) in enumerate(zip(names, files, strict=True), 1):
        unit = (
            f"#llvm.di_compile_unit<id = distinct[0]<>, sourceLanguage = DW_LANG_C, "
            f"file = {file(files[0][0])}, isOptimized = true, emissionKind = DebugDirectivesOnly>"
        )
        subprogram = (
            f"#llvm.di_subprogram<id = distinct[{number}]<>, compileUnit = {unit}, "
            f"name = {ir.StringAttr.get(name)}, file = {file(paths[0])}, "
            f'subprogramFlags = "Definition|Optimized", type = #llvm.di_subroutine_type<>>'
        )
        blocks = (
            f"#llvm.di_lexical_block_file<scope = {subprogram}, file = {file(path)}, "
            "discriminator = 0>"
            for path in paths
        )
        functions.append(f"[{subprogram}, {', '.join(blocks)}]")
    return ir.ArrayAttr(ir.Attribute.parse(f"[{', '.join(functions)}]"))
