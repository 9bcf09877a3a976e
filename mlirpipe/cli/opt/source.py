"""Reads the input, cuts it into chunks, and refuses what would overwhelm MLIR's parser."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlirpipe.errors import InputError
from mlirpipe.mlir.locations import LocatedError, Origin

MAX_NESTING = 500
MAX_ALIAS_BYTES = 2**28
_BYTECODE_MAGIC = b"ML\xefR"
_TOKEN = re.compile(
    r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?|//.*|->|[<>]='  # These hold no bracket that counts.
    r"|(?P<open>[(\[{<])|(?P<close>[)\]}>])"
    r"|^(?P<definition>[#!][\w$.-]+)(?=\s*=)|(?P<use>[#!][\w$.-]+)|(?P<end>\n)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Source:
    name: str
    content: str | bytes
    """Text, or bytecode."""

    def chunks(self, marker: str | None) -> Iterator["Source"]:
        """The parts between markers, each padded so that it keeps its place in the file."""
        if not marker or isinstance(self.content, bytes):
            yield self
            return
        start = 0
        for text in self.content.split(marker):
            column = start - self.content.rfind("\n", 0, start) - 1
            yield Source(self.name, "\n" * self.content.count("\n", 0, start) + " " * column + text)
            start += len(text) + len(marker)


def read_source(path: str) -> Source:
    name = "<stdin>" if path == "-" else path.encode(errors="replace").decode()
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot open input file '{name}': {error.strerror}") from None
    if data.startswith(_BYTECODE_MAGIC):
        return Source(name, data)
    try:
        text = data.decode("utf-8-sig")
        offset = data.find(b"\0")
    except UnicodeDecodeError as error:
        data, offset = error.object, error.start
    if offset >= 0:
        line = data.count(b"\n", 0, offset) + 1
        raise InputError(
            f"'{name}' is neither UTF-8 text nor MLIR bytecode:"
            f" line {line} has the byte 0x{data[offset]:02x}"
        )
    return Source(name, re.sub(r"\r\n?", "\n", text))


def check_limits(source: Source) -> None:
    """MLIR parses and prints by recursion, and prints an alias in full wherever it is used."""
    text = source.content
    if isinstance(text, bytes):
        return
    aliases: dict[str, tuple[int, int]] = {}  # The depth and the length of each, written out.
    defining, start = "", 0
    depth = deepest = length = 0
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        if kind == "open":
            depth += 1
            deepest = max(deepest, depth)
        elif kind == "close":
            depth = max(depth - 1, 0)
        elif kind == "definition" and depth == 0:
            defining, start, deepest, length = token.group(), token.end(), 0, 0
        elif kind == "use" and defining:
            alias_depth, alias_length = aliases.get(token.group(), (0, 0))
            deepest, length = max(deepest, depth + alias_depth), length + alias_length
        elif kind == "end" and defining and depth == 0:
            aliases[defining], defining = (deepest, length + token.start() - start), ""
        if deepest > MAX_NESTING:
            raise _error_at(source.name, token, f"the input is nested more than {MAX_NESTING} deep")
        if length > MAX_ALIAS_BYTES:
            limit = f"{MAX_ALIAS_BYTES >> 20} MiB"
            raise _error_at(source.name, token, f"alias '{defining}' expands to more than {limit}")


def _error_at(name: str, token: re.Match[str], message: str) -> LocatedError:
    before = token.string[: token.start()]
    column = len(before.rpartition("\n")[2].encode()) + 1
    return LocatedError(message, Origin(file=name, line=before.count("\n") + 1, column=column))
