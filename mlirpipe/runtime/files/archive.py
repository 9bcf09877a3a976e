"""The container of a saved program: a header, an index in JSON, and blocks of bytes.

Every byte is checked. docs/formats.md has the layout.
"""

import functools
import json
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from mlirpipe.errors import InputError
from mlirpipe.rounding import round_up
from mlirpipe.runtime.cpu.linker import linker
from mlirpipe.runtime.cpu.native.layout import PAGE
from mlirpipe.runtime.files.mapping import MappedFile
from mlirpipe.runtime.files.memory import aligned_copy
from mlirpipe.runtime.files.pages import release
from mlirpipe.runtime.files.replacing import replacing

MAGIC = b"MLIRPIPE"
VERSION = 3

_FIELDS = struct.Struct("<8sIIQ")
"""The magic, the version, and the checksum and length of the index. Their own checksum follows."""
_CHECKSUM = struct.Struct("<I")
_HEADER_BYTES = _FIELDS.size + _CHECKSUM.size
_BYTES_PER_THREAD = 32 << 20

Path = str | os.PathLike[str]


class Archive(NamedTuple):
    contents: Any
    blocks: list[np.ndarray]
    file: MappedFile | None
    """What the blocks are parts of. Those of versions 1 and 2 are not aligned, and are copies."""


def checksum(block: np.ndarray) -> int:
    return linker().checksum(block.ctypes.data, len(block))


def _checksum_in_passing(block: np.ndarray) -> int:
    found = checksum(block)
    release(block)
    return found


def on_pages(blocks: Sequence[np.ndarray]) -> Iterator[Any]:
    """Each block, and the zeros that fill its last page."""
    for block in blocks:
        yield from (block.data, bytes(-len(block) % PAGE))
        release(block)


def write_archive(path: Path, contents: Any, blocks: Sequence[np.ndarray]) -> None:
    """`contents` is JSON data, and each block is a vector of bytes."""
    table = [{"bytes": len(block), "xxh64": _checksum_in_passing(block)} for block in blocks]
    index = json.dumps({"blocks": table, "contents": contents}, separators=(",", ":")).encode()
    index = index.ljust(round_up(_HEADER_BYTES + len(index), PAGE) - _HEADER_BYTES)
    fields = _FIELDS.pack(MAGIC, VERSION, zlib.crc32(index), len(index))
    with replacing(path) as file:
        file.writelines([fields, _CHECKSUM.pack(zlib.crc32(fields)), index])
        file.writelines(on_pages(blocks))


def read_archive(path: Path) -> Archive:
    try:
        file = MappedFile(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    version, start, index = _read_index(file.memory, path)
    alignment = PAGE if version >= 3 else 1
    lengths = (round_up(entry["bytes"], alignment) for entry in index["blocks"])
    edges = list(accumulate(lengths, initial=start))
    if file.nbytes != edges[-1]:
        raise InputError(
            f"{path} is damaged: it has {file.nbytes:,} bytes, and should have {edges[-1]:,}"
        )
    blocks = _checked_blocks(file, index["blocks"], edges, f"{path} is damaged")
    if version < 3:
        return Archive(index["contents"], list(map(aligned_copy, blocks)), None)
    fault = f"{path} was overwritten while in use, so it must be loaded again"
    file.verify = functools.partial(
        _checked_blocks, table=index["blocks"], edges=edges, fault=fault
    )
    return Archive(index["contents"], blocks, file)


def _read_index(memory: np.ndarray, path: Path) -> tuple[int, int, Any]:
    """The version, where the blocks start, and the index."""
    header = memory[:_HEADER_BYTES].tobytes()
    if not header.startswith(MAGIC):
        raise InputError(f"{path} is not a saved mlirpipe program, or its start is damaged")
    fields, found = header[: _FIELDS.size], header[_FIELDS.size :]
    if _CHECKSUM.pack(zlib.crc32(fields)) != found:
        raise InputError(f"{path} is damaged: its header does not match its checksum")
    _, version, index_checksum, length = _FIELDS.unpack(fields)
    if version > VERSION:
        raise InputError(
            f"{path} has the newer format version {version}, and this mlirpipe reads up to "
            f"{VERSION}: upgrade mlirpipe, or compile the model again"
        )
    index = memory[_HEADER_BYTES : _HEADER_BYTES + length].tobytes()
    if len(index) != length or zlib.crc32(index) != index_checksum:
        raise InputError(f"{path} is damaged: its index does not match its checksum")
    return version, _HEADER_BYTES + length, json.loads(index)


def _checked_blocks(
    file: MappedFile, table: list[dict[str, int]], edges: list[int], fault: str
) -> list[np.ndarray]:
    memory = file.memory

    def checked(entry: dict[str, int], start: int, end: int) -> np.ndarray:
        block, padding = np.split(memory[start:end], [entry["bytes"]])
        found = (
            {"xxh64": checksum(block)} if "xxh64" in entry else {"crc32": zlib.crc32(block.data)}
        )
        if not found.items() <= entry.items() or padding.any():
            raise InputError(f"{fault}: the block at {start:,} fails its checksum")
        return block

    # Both checksums release the GIL.
    count = min(len(os.sched_getaffinity(0)), 1 + file.nbytes // _BYTES_PER_THREAD)
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(checked, table, edges, edges[1:]))
