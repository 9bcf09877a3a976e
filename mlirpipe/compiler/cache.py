"""Compiled kernels and programs on disk. Any number of processes may share the folder."""

import contextlib
import hashlib
import os
from importlib import metadata
from pathlib import Path
from typing import Literal

from mlirpipe.errors import InputError
from mlirpipe.records.folder import cache_folder
from mlirpipe.runtime.files.replacing import replacing

LIMIT_BYTES = 256 << 20
"""For each shelf."""
_SHARE_KEPT = 0.9
"""Trimming leaves some room, so that the folder is not listed for every write."""
_DIGEST_BYTES = 32

Shelf = Literal["kernels", "programs"]

_room: dict[Path, int] = {}
"""By folder, what this process may write before it trims again."""


def _hash_the_compiler() -> str:
    """Changes with any edit of the compiler, so a checkout never runs stale code."""
    digest = hashlib.sha256(repr(list(map(metadata.version, ("torch-mlir", "llvmlite")))).encode())
    package = Path(__file__).parent.parent
    for source in sorted(package.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


# Read now: later, the files could differ from the code that this process has loaded.
_COMPILER_VERSION = _hash_the_compiler()


def _path(key: str, shelf: Shelf) -> Path:
    name = hashlib.sha256(f"{_COMPILER_VERSION} {key}".encode()).hexdigest()
    return cache_folder() / shelf / name


def read(key: str, shelf: Shelf = "kernels") -> bytes | None:
    """The entry, unless it is missing or damaged."""
    path = _path(key, shelf)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Marks it as used, for `_trim`.
    digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return payload if _digest(key, payload) == digest else None


def write(key: str, payload: bytes, shelf: Shelf = "kernels") -> None:
    """A folder that cannot be written only costs time later."""
    path, entry = _path(key, shelf), _digest(key, payload) + payload
    with contextlib.suppress(OSError, InputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, durable=False) as file:
            file.write(entry)
        _room[path.parent] = _room.get(path.parent, 0) - len(entry)
        if _room[path.parent] < 0:
            _room[path.parent] = _trim(path.parent)


def _trim(folder: Path) -> int:
    """Delete the entries that were used longest ago. Returns the room that is left."""
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # Another process is trimming too.
            entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total <= LIMIT_BYTES * _SHARE_KEPT:
            break
        with contextlib.suppress(OSError):
            os.unlink(path)
        total -= size
    return int(LIMIT_BYTES * (1 - _SHARE_KEPT))


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
