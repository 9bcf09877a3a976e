"""The container of a saved program: a header, an index in JSON, and blocks of bytes.

Every byte is under a checksum. docs/formats.md has the layout.
"""

import json
import os
import struct
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any, BinaryIO

import torch

from mlirpipe.errors import InputError
from mlirpipe.runtime.files import replacing
from mlirpipe.runtime.memory import allocate

MAGIC = b"MLIRPIPE"
VERSION = 2

_FIELDS = struct.Struct("<8sIIQ")
"""The magic, the version, and the checksum and length of the index. Their own checksum follows."""
_CHECKSUM = struct.Struct("<I")
_HEADER_BYTES = _FIELDS.size + _CHECKSUM.size
_CHUNK_BYTES = 1 << 19
"""Read this much at a time, so that it is still in cache for the checksum."""

Path = str | os.PathLike[str]


def write_archive(path: Path, contents: Any, blocks: Sequence[torch.Tensor]) -> None:
    """`contents` is JSON data, and each block is a vector of bytes on the CPU."""
    views = [block.numpy().data for block in blocks]
    table = [{"bytes": len(view), "crc32": zlib.crc32(view)} for view in views]
    index = json.dumps({"blocks": table, "contents": contents}, separators=(",", ":")).encode()
    fields = _FIELDS.pack(MAGIC, VERSION, zlib.crc32(index), len(index))
    with replacing(path) as file:
        file.writelines([fields, _CHECKSUM.pack(zlib.crc32(fields)), index, *views])


def read_archive(path: Path) -> tuple[Any, list[torch.Tensor]]:
    """The contents, and each block in aligned memory of its own."""
    try:
        with open(path, "rb") as file:
            index = _read_index(file, path)
            return index["contents"], _read_blocks(file, index["blocks"], path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _read_index(file: BinaryIO, path: Path) -> Any:
    header = file.read(_HEADER_BYTES)
    if not header.startswith(MAGIC):
        raise InputError(f"{path} is not a saved mlirpipe program, or its start is damaged")
    fields, checksum = header[: _FIELDS.size], header[_FIELDS.size :]
    if _CHECKSUM.pack(zlib.crc32(fields)) != checksum:
        raise InputError(f"{path} is damaged: its header does not match its checksum")
    _, version, index_checksum, length = _FIELDS.unpack(fields)
    if version > VERSION:
        raise InputError(
            f"{path} has the newer format version {version}, and this mlirpipe reads up to "
            f"{VERSION}: upgrade mlirpipe, or compile the model again"
        )
    index = file.read(length)
    if len(index) != length or zlib.crc32(index) != index_checksum:
        raise InputError(f"{path} is damaged: its index does not match its checksum")
    return json.loads(index)


def _read_blocks(file: BinaryIO, table: list[dict[str, int]], path: Path) -> list[torch.Tensor]:
    *offsets, end = accumulate((entry["bytes"] for entry in table), initial=file.tell())
    if (size := os.fstat(file.fileno()).st_size) != end:
        raise InputError(f"{path} is damaged: it has {size:,} bytes, and should have {end:,}")

    def read(entry: dict[str, int], offset: int) -> torch.Tensor:
        block, checksum = allocate(entry["bytes"]), 0
        view = block.numpy().data
        for start in range(0, len(view), _CHUNK_BYTES):
            chunk = view[start : start + _CHUNK_BYTES]
            count = os.preadv(file.fileno(), [chunk], offset + start)
            checksum = zlib.crc32(chunk[:count], checksum)
        if checksum != entry["crc32"]:
            raise InputError(f"{path} is damaged: the block at {offset:,} fails its checksum")
        return block

    # Reading and checksums both release the GIL.
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return list(threads.map(read, table, offsets))
