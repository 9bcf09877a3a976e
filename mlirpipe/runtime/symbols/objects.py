"""Puts a step's scope and lines into a kernel's object file."""

import bisect
import functools
import itertools
import os
from typing import NamedTuple

from mlirpipe.runtime.program.plan import CPU_ENTRY
from mlirpipe.runtime.symbols import dwarf, elf
from mlirpipe.runtime.symbols.dwarf import Function, Row
from mlirpipe.runtime.symbols.naming import Naming


class Named(NamedTuple):
    """An object file, with what its symbols and its line table say of its `.text`."""

    file: elf.ObjectFile
    functions: list[Function]
    rows: list[Row]


def as_it_is(code: bytes) -> Named:
    """For the runtime's own code, which has names and no lines."""
    file = elf.ObjectFile(code)
    functions = [Function(s.name.decode(), s.value, s.size) for s in file.symbols if s.is_function]
    _replace_debug_info(file, functions, [], "mlirpipe")
    return Named(file, functions, [])


def named(code: bytes, naming: Naming) -> Named:
    """Its entry keeps its name for the linker, but as a bare label, which tools pass over."""
    file, functions = elf.ObjectFile(code), []
    for number, symbol in enumerate(list(file.symbols)):
        is_entry, name = symbol.name == CPU_ENTRY.encode(), symbol.name.decode()
        if symbol.is_function and (is_entry or not symbol.is_global):  # Helpers keep their names.
            name = naming.symbol
            file.symbols[number] = symbol._replace(name=os.fsencode(name), info=elf.FUNCTION)
        if symbol.is_function:
            functions.append(Function(name, symbol.value, symbol.size))
        if is_entry:  # Nothing in the file refers to it.
            file.symbols.append(symbol._replace(info=elf.GLOBAL, size=0))
    rows = _rows(file, functions, naming)
    _replace_debug_info(file, functions, rows, naming.symbol)
    return Named(file, functions, rows)


def _rows(file: elf.ObjectFile, functions: list[Function], naming: Naming) -> list[Row]:
    """Each function starts a row. Code that an earlier release saved has no table of sites."""
    starts = sorted(function.offset for function in functions)
    sites = [Row(start, "", 0) for start in starts]
    if table := file.find(".debug_line"):
        addends = {place: to.value + addend for place, _, to, addend in file.relocations(table)}
        sites += dwarf.read_rows(file.sections[table].data, addends)
    line_at = functools.cache(naming.line_at)
    lines = {row.offset: line_at(row.file) for row in sites}
    known = next(filter(None, lines.values()), None)
    runs = itertools.groupby(sorted(lines), key=lambda at: (lines[at], bisect.bisect(starts, at)))
    return [Row(next(at), *(line or (known[0], 0))) for (line, _), at in runs] if known else []


def _replace_debug_info(
    file: elf.ObjectFile, functions: list[Function], rows: list[Row], name: str
) -> None:
    for number, section in enumerate(file.sections):
        if section.name.startswith(b".debug_") and section.name != b".debug_frame":
            file.remove(number)
    size = file.sections[file.find(".text")].size
    file.add(".debug_abbrev", dwarf.ABBREVIATIONS)
    for section_name, data in (
        (".debug_line", dwarf.line_table(rows, size)),
        (".debug_info", dwarf.unit(rows[0].file if rows else name, functions, size)),
    ):
        relocations = [
            (place, file.address_relocations[width], file.start_of(other), offset)
            for place, width, other, offset in data.references
        ]
        file.add(section_name, bytes(data), relocations)
