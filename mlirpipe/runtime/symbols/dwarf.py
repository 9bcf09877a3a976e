"""Reads and writes the line table of one section of code, in version 4 of DWARF."""

import io
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

_EXTENDED, _COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE, _CONST_ADD_PC = 0, 1, 2, 3, 4, 8
_END_SEQUENCE, _SET_ADDRESS = 1, 2
_HEADER = struct.Struct("<IHIBBBbBB")
_OPERAND_COUNTS = bytes([0, 1, 1, 1, 1, 0, 0, 0, 1, 0, 0, 1])
"""Of each standard opcode."""
_NAME, _CODE_RANGE = b"\x03\x08", b"\x11\x01\x12\x06"
"""Attributes and their forms: a string, and an address with a length of four bytes."""
ABBREVIATIONS = b"".join(
    [
        b"\x01\x11\x01" + _NAME + b"\x10\x17" + _CODE_RANGE + b"\0\0",  # A unit and its line table.
        b"\x02\x2e\x00" + _NAME + _CODE_RANGE + b"\0\0\0",  # A function.
    ]
)


class Row(NamedTuple):
    """The code from `offset` up to the next row's. Line 0 means that it has no line."""

    offset: int
    file: str
    line: int


class Function(NamedTuple):
    name: str
    offset: int
    size: int


class Relocated(bytearray):
    """A section's bytes, and the places where the linker adds the address of another section."""

    def __init__(self) -> None:
        self.references: list[tuple[int, int, str, int]] = []
        """The place, its width in bytes, the other section and the offset in that."""

    def refer(self, section: str, width: int, offset: int = 0) -> None:
        self.references.append((len(self), width, section, offset))
        self.extend(bytes(width))

    def finish(self) -> "Relocated":
        """A unit starts with the length of the rest."""
        struct.pack_into("<I", self, 0, len(self) - 4)
        return self


def read_rows(table: bytes, addends: Mapping[int, int]) -> Iterator[Row]:
    """Of a `.debug_line` that LLVM wrote. `addends` has what is relocated, by its place."""
    data = io.BytesIO(table)
    while (start := data.tell()) < len(table):
        length, _, _, unit, _, _, _, line_range, base = _HEADER.unpack(data.read(_HEADER.size))
        counts, files = data.read(base - 1), [""]
        while _read_text(data):  # The folders.
            pass
        while name := _read_text(data):
            files.append(name)
            _skip_numbers(data, 3)
        offset, file = 0, 1
        while data.tell() < start + 4 + length:
            (opcode,) = data.read(1)
            if opcode >= base or opcode == _CONST_ADD_PC:
                offset += ((opcode if opcode >= base else 255) - base) // line_range * unit
            elif opcode == _ADVANCE_PC:
                offset += _read_number(data) * unit
            elif opcode == _SET_FILE:
                file = _read_number(data)
            elif opcode == _EXTENDED:
                size = _read_number(data)
                place, kind = data.tell() + 1, data.read(size)[0]
                offset = addends[place] if kind == _SET_ADDRESS else offset
                file = 1 if kind == _END_SEQUENCE else file
            else:
                _skip_numbers(data, counts[opcode - 1])
            if opcode >= base or opcode == _COPY:
                yield Row(offset, files[file], 1)


def line_table(rows: Sequence[Row], size: int) -> Relocated:
    """The `.debug_line` of a `.text` of `size` bytes."""
    files = list(dict.fromkeys(row.file for row in rows))
    rest = _OPERAND_COUNTS + b"\0" + b"".join(_text(file) + bytes(3) for file in files) + b"\0"
    table = Relocated()
    table += _HEADER.pack(0, 4, 6 + len(rest), 1, 1, 1, 0, 1, len(_OPERAND_COUNTS) + 1) + rest
    table += bytes([_EXTENDED, 9, _SET_ADDRESS])
    table.refer(".text", 8)
    last = Row(0, "", 1)
    for row in rows:
        table += bytes([_ADVANCE_PC, *_number(row.offset - last.offset)])
        table += bytes([_SET_FILE, *_number(files.index(row.file) + 1)])
        table += bytes([_ADVANCE_LINE, *_number(row.line - last.line), _COPY])
        last = row
    table += bytes([_ADVANCE_PC, *_number(size - last.offset), _EXTENDED, 1, _END_SEQUENCE])
    return table.finish()


def unit(file: str, functions: Sequence[Function], size: int) -> Relocated:
    """The `.debug_info` through which tools find the line table."""
    info = Relocated()
    info += struct.pack("<IH", 0, 4)
    info.refer(".debug_abbrev", 4)
    info += b"\x08\x01" + _text(file)
    info.refer(".debug_line", 4)
    info.refer(".text", 8)
    info += struct.pack("<I", size)
    for function in functions:
        info += b"\x02" + _text(function.name)
        info.refer(".text", 8, function.offset)
        info += struct.pack("<I", function.size)
    info.append(0)
    return info.finish()


def _text(text: str) -> bytes:
    return os.fsencode(text) + b"\0"


def _read_text(data: io.BytesIO) -> str:
    return os.fsdecode(b"".join(iter(lambda: data.read(1), b"\0")))


def _number(value: int) -> Iterator[int]:
    """In signed LEB128. Where `value` is not negative, that can be read as unsigned too."""
    while not -64 <= value < 64:
        yield value & 127 | 128
        value >>= 7
    yield value & 127


def _read_number(data: io.BytesIO) -> int:
    (byte,) = data.read(1)
    return byte if byte < 128 else byte & 127 | _read_number(data) << 7


def _skip_numbers(data: io.BytesIO, count: int) -> None:
    for _ in range(count):
        _read_number(data)
