"""Edits ELF object files, and joins them as `ld -r` does, so that exporting needs no linker."""

import struct
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_PROGBITS, _SYMTAB, _STRTAB, _RELA, _NOBITS = 1, 2, 3, 4, 8
_ALLOC, _INFO_LINK, _FIRST_SPECIAL_SECTION = 2, 0x40, 0xFF00
FUNCTION, _SECTION_START, GLOBAL = 2, 3, 0x10
"""Of a symbol's `info`."""
_ADDRESS_RELOCATIONS = {62: {8: 1, 4: 10}, 183: {8: 257, 4: 258}}
"""By machine and width in bytes: R_X86_64_64 and _32, and R_AARCH64_ABS64 and _ABS32."""


class _Section(NamedTuple):
    name: bytes
    kind: int
    flags: int
    size: int
    link: int = 0
    info: int = 0
    alignment: int = 1
    entry_bytes: int = 0
    data: bytes = b""
    address: int = 0


class _Symbol(NamedTuple):
    name: bytes
    info: int
    other: int
    section: int
    value: int
    size: int

    @property
    def is_function(self) -> bool:
        return self.info & 15 == FUNCTION and self.section != 0

    @property
    def is_global(self) -> bool:
        return self.info >= GLOBAL


class ObjectFile:
    """Its sections and symbols may be changed before it is joined."""

    def __init__(self, code: bytes) -> None:
        self.header, self.sections = code[: _HEADER.size], _read_sections(code)
        (table,) = (section for section in self.sections if section.kind == _SYMTAB)
        self.symbols = [
            _Symbol(_text(self.sections[table.link].data, start), *rest)
            for start, *rest in _SYMBOL.iter_unpack(table.data)
        ]

    @property
    def machine(self) -> int:
        return _HEADER.unpack(self.header)[2]

    @property
    def address_relocations(self) -> dict[int, int]:
        """The kind of relocation that gives an address, by its width in bytes."""
        return _ADDRESS_RELOCATIONS[self.machine]

    def find(self, name: str) -> int:
        """The number of a section, or 0."""
        return next((n for n, each in enumerate(self.sections) if each.name == name.encode()), 0)

    def start_of(self, name: str) -> int:
        """The number of a symbol at the start of a section."""
        if (symbol := _Symbol(b"", _SECTION_START, 0, self.find(name), 0, 0)) not in self.symbols:
            self.symbols.append(symbol)
        return self.symbols.index(symbol)

    def relocations(self, section: int) -> list[tuple[int, int, _Symbol, int]]:
        """Each has a place, a kind, a symbol and an addend."""
        tables = (each.data for each in self.sections if (each.kind, each.info) == (_RELA, section))
        return [
            (place, kind, self.symbols[symbol], addend)
            for place, kind, symbol, addend in _RELOCATION.iter_unpack(b"".join(tables))
        ]

    def add(self, name: str, data: bytes, relocations: Sequence[tuple[int, ...]] = ()) -> None:
        """A section that is not loaded. Its relocations give their symbols by number."""
        self.sections.append(_Section(name.encode(), _PROGBITS, 0, len(data), data=data))
        if table := b"".join(_RELOCATION.pack(*each) for each in relocations):
            fields = len(table), 0, len(self.sections) - 1, 8, _RELOCATION.size, table
            self.sections.append(_Section(f".rela{name}".encode(), _RELA, 0, *fields))

    def remove(self, section: int) -> None:
        self.sections[section] = self.sections[0]


def join(
    objects: Sequence[tuple[ObjectFile, Mapping[str, str]]], exported: Collection[str]
) -> bytes:
    """Each object comes with new names for some of its symbols. Only `exported` stay global.

    A name that several objects define, as kernels do their helpers, is each one's own.
    """
    sections = [_Section(b"", 0, 0, 0, alignment=0), _Section(b".note.GNU-stack", _PROGBITS, 0, 0)]
    tables, relocations = list[list[_Symbol]](), list[tuple[int, _Section]]()
    for file, names in objects:
        own = file.sections
        places = {n: len(sections) + k for k, n in enumerate(_kept(own))}
        sections += [own[n] for n in places]
        tables.append([_moved(symbol, places, names) for symbol in file.symbols])
        applying = (each for each in own if each.kind == _RELA and each.info in places)
        relocations += [(len(tables) - 1, s._replace(info=places[s.info])) for s in applying]
    visible = {name.encode() for name in exported}
    defined = {s.name: s for table in tables for s in table if s.section and s.is_global}
    tables = [[s if s.section else defined.get(s.name, s) for s in table] for table in tables]
    is_global = {s: s.name in visible or bool(s.name and not s.section) for t in tables for s in t}
    numbers = {symbol: n for n, symbol in enumerate(sorted(is_global, key=is_global.__getitem__))}
    symbols_at = len(sections) + len(relocations)
    for owner, section in relocations:
        data = b"".join(
            _RELOCATION.pack(place, kind, numbers[tables[owner][symbol]], addend)
            for place, kind, symbol, addend in _RELOCATION.iter_unpack(section.data)
        )
        sections.append(section._replace(flags=_INFO_LINK, link=symbols_at, data=data))
    texts = [b"", b".symtab", b".strtab", *(s.name for s in sections), *(s.name for s in numbers)]
    strings = b"".join(text + b"\0" for text in dict.fromkeys(texts))
    data = b"".join(
        _SYMBOL.pack(_find(strings, s.name), s.info if is_global[s] else s.info & 15, *s[2:])
        for s in numbers
    )
    first_global = len(numbers) - sum(is_global.values())
    links = symbols_at + 1, first_global, 8, _SYMBOL.size
    sections.append(_Section(b".symtab", _SYMTAB, 0, len(data), *links, data))
    sections.append(_Section(b".strtab", _STRTAB, 0, len(strings), data=strings))
    return _write(objects[0][0].header, sections, strings)


def debug_file(file: ObjectFile, start: int) -> bytes:
    """Only the debug information, for a `.text` that lies at `start`. It has nothing to load."""
    text, widths = file.find(".text"), {kind: n for n, kind in file.address_relocations.items()}
    code = file.sections[text]._replace(kind=_NOBITS, data=b"", address=start)
    sections = [file.sections[0], code]
    for number, section in enumerate(file.sections):
        if section.name.startswith(b".debug_"):
            data = bytearray(section.data)
            for place, kind, symbol, addend in file.relocations(number):
                value = start * (symbol.section == text) + symbol.value + addend
                data[place : place + widths[kind]] = value.to_bytes(widths[kind], "little")
            sections.append(section._replace(data=bytes(data)))
    strings = b"\0".join([*(each.name for each in sections), b".strtab", b""])
    sections.append(_Section(b".strtab", _STRTAB, 0, len(strings), data=strings))
    return _write(file.header, sections, strings)


def _kept(sections: Sequence[_Section]) -> list[int]:
    return [n for n, s in enumerate(sections) if s.flags & _ALLOC or s.name.startswith(b".debug_")]


def _text(strings: bytes, start: int) -> bytes:
    return strings[start : strings.index(0, start)]


def _find(strings: bytes, text: bytes) -> int:
    return strings.index(text + b"\0")


def _read_sections(code: bytes) -> list[_Section]:
    *_, start, _, _, _, _, _, count, names = _HEADER.unpack_from(code)
    headers = list(_SECTION.iter_unpack(code[start : start + count * _SECTION.size]))
    strings = code[headers[names][4] :]
    return [
        _Section(_text(strings, name), kind, flags, size, *rest)._replace(
            data=code[at : at + size * (kind != _NOBITS)]
        )
        for name, kind, flags, _, at, size, *rest in headers
    ]


def _moved(symbol: _Symbol, places: Mapping[int, int], names: Mapping[str, str]) -> _Symbol:
    section, name = symbol.section, symbol.name.decode(errors="replace")
    place = section if section >= _FIRST_SPECIAL_SECTION else places.get(section, 0)
    if section and not place:  # Its section is left out.
        return _Symbol(b"", 0, 0, 0, 0, 0)
    is_renamed = symbol.is_global and name in names
    return symbol._replace(name=names[name].encode() if is_renamed else symbol.name, section=place)


def _write(example: bytes, sections: Sequence[_Section], strings: bytes) -> bytes:
    """`example` is the header of an object file of the same machine."""
    body, headers = bytearray(_HEADER.size), bytearray()
    for name, kind, flags, size, *rest, data, address in sections:
        body += bytes(-len(body) % 64)
        headers += _SECTION.pack(
            _find(strings, name), kind, flags, address, len(body) * bool(kind), size, *rest
        )
        body += data
    body += bytes(-len(body) % 8)
    fields = list(_HEADER.unpack_from(example))
    fields[6], fields[-2], fields[-1] = len(body), len(sections), len(sections) - 1
    _HEADER.pack_into(body, 0, *fields)
    return bytes(body + headers)
