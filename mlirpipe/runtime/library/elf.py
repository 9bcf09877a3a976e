"""Joins ELF object files into one, as `ld -r` does, so that exporting needs no linker."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATION = struct.Struct("<QIIq")
_PROGBITS, _SYMTAB, _STRTAB, _RELA, _NOBITS = 1, 2, 3, 4, 8
_ALLOC, _INFO_LINK, _GLOBAL, _FIRST_SPECIAL_SECTION = 2, 0x40, 0x10, 0xFF00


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


class _Symbol(NamedTuple):
    name: bytes
    info: int
    other: int
    section: int
    value: int
    size: int


def join(objects: Sequence[tuple[bytes, Mapping[str, str]]], exported: Sequence[str]) -> bytes:
    """Each object comes with new names for some of its symbols. Only `exported` stay global.

    A name that several objects define, as kernels do their helpers, is each one's own.
    """
    sections = [_Section(b"", 0, 0, 0, alignment=0), _Section(b".note.GNU-stack", _PROGBITS, 0, 0)]
    tables, relocations = list[list[_Symbol]](), list[tuple[int, _Section]]()
    for code, names in objects:
        own = _read_sections(code)
        places = {n: len(sections) + k for k, n in enumerate(_loaded(own))}
        sections += [own[n] for n in places]
        tables.append(_read_symbols(own, places, names))
        applying = (each for each in own if each.kind == _RELA and each.info in places)
        relocations += [(len(tables) - 1, s._replace(info=places[s.info])) for s in applying]
    visible = {name.encode() for name in exported}
    defined = {s.name: s for table in tables for s in table if s.section and s.info >= _GLOBAL}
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
    return _write(objects[0][0], sections, strings)


def _loaded(sections: Sequence[_Section]) -> list[int]:
    return [number for number, section in enumerate(sections) if section.flags & _ALLOC]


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


def _read_symbols(
    sections: Sequence[_Section], places: Mapping[int, int], names: Mapping[str, str]
) -> list[_Symbol]:
    (table,) = (section for section in sections if section.kind == _SYMTAB)
    symbols = []
    for start, info, other, section, value, size in _SYMBOL.iter_unpack(table.data):
        name = _text(sections[table.link].data, start).decode()
        place = section if section >= _FIRST_SPECIAL_SECTION else places.get(section, 0)
        symbols.append(_Symbol(names.get(name, name).encode(), info, other, place, value, size))
    return symbols


def _write(example: bytes, sections: Sequence[_Section], strings: bytes) -> bytes:
    """`example` is an object file of the same machine."""
    body, headers = bytearray(_HEADER.size), bytearray()
    for name, kind, flags, size, *rest, data in sections:
        body += bytes(-len(body) % 64)
        headers += _SECTION.pack(
            _find(strings, name), kind, flags, 0, len(body) * bool(kind), size, *rest
        )
        body += data
    body += bytes(-len(body) % 8)
    fields = list(_HEADER.unpack_from(example))
    fields[6], fields[-2], fields[-1] = len(body), len(sections), len(sections) - 1
    _HEADER.pack_into(body, 0, *fields)
    return bytes(body + headers)
