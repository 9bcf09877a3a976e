"""Kernels, programs and packed weights on disk. Any number of processes may share the folder."""

import contextlib
import hashlib
import math
import os
import shutil
import time
import weakref
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from mlirpipe.errors import InputError
from mlirpipe.import_.graph.hashing import hash_blocks
from mlirpipe.records.folder import cache_folder
from mlirpipe.runtime.files.mapping import grants_lease, map_sealed, map_to_fill, seal
from mlirpipe.runtime.files.memory import aligned_bytes
from mlirpipe.runtime.files.replacing import replacing

LIMIT_BYTES = 256 << 20
"""For kernels, and again for programs."""
WEIGHTS_LIMIT_GIB = 32
"""Two models of 7 billion bf16 weights. `MLIRPIPE_WEIGHT_CACHE_GIB` overrides it."""
_SHARE_OF_DISK = 0.25
"""The most that weights take of the space that would be free without them."""
LEAST_WEIGHT_BYTES = 1 << 20
"""A smaller weight is packed in about a millisecond, which a file would not save."""
_SHARE_KEPT = 0.9
"""Trimming leaves some room, so that the folder is not listed for every write."""
_DIGEST_BYTES = 32

Shelf = Literal["kernels", "programs", "weights"]

_room: dict[Path, int] = {}
"""By folder, what this process may write before it trims again."""
_entries: dict[tuple[int, int], tuple[str, str]] = {}
"""By address and length, the key and the hash of each cached weight that is in use."""
_STARTED = time.time_ns()


class Block(NamedTuple):
    """A vector of bytes, and its hash."""

    memory: np.ndarray
    hash: str

    @classmethod
    def of(cls, memory: np.ndarray) -> "Block":
        return cls(memory, hash_blocks([memory], releases=False)[0])


def _hash_the_compiler() -> str:
    """Changes with any edit of the compiler, so a checkout never runs stale code."""
    digest = hashlib.sha256(repr(list(map(metadata.version, ("torch-mlir", "llvmlite")))).encode())
    package = Path(__file__).parent.parent
    for source in sorted(package.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


# Read now: later, the files could differ from the code that this process has loaded.
COMPILER_VERSION = _hash_the_compiler()


def _path(key: str, shelf: Shelf) -> Path:
    name = hashlib.sha256(f"{COMPILER_VERSION} {key}".encode()).hexdigest()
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


def keeps_weight(nbytes: int) -> bool:
    return LEAST_WEIGHT_BYTES <= nbytes <= _weights_limit()


def can_hold(nbytes: int) -> bool:
    """Whether weights of so many bytes would fit, once older ones had gone."""
    try:
        (folder := cache_folder() / "weights").mkdir(parents=True, exist_ok=True)
        return os.access(folder, os.W_OK) and nbytes < _capacity(folder, _files(folder))
    except OSError:
        return False


def read_weight(key: str, nbytes: int) -> Block | None:
    """The entry, mapped if that is safe, unless it is missing or damaged."""
    if nbytes > _weights_limit():
        return None
    path = _path(key, "weights")
    try:
        if (stored := map_sealed(path)) is None:
            with path.open("rb") as file:
                stored = aligned_bytes(os.fstat(file.fileno()).st_size)
                stored = stored[: file.readinto(stored.data)]
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    block = Block.of(stored[:nbytes])
    is_whole = _digest(key, block.hash.encode()) == stored[nbytes:].tobytes()
    return _held(key, block) if is_whole else None


def write_weight(key: str, nbytes: int, fill: Callable[[np.ndarray], object]) -> Block | None:
    """A new entry, whose bytes `fill` writes. None if it could not be kept.

    Where it is safe to map the file, they are written straight into that.
    """
    path, size, is_filling = _path(key, "weights"), nbytes + _DIGEST_BYTES, False
    if not _reserve(path.parent, size):
        return None
    try:
        with replacing(path, durable=False) as file:
            mapped = None
            with contextlib.suppress(OSError):
                mapped = map_to_fill(file, size) if grants_lease(file) else None
            stored, is_filling = aligned_bytes(size) if mapped is None else mapped, True
            fill(stored[:nbytes])
            block, is_filling = Block.of(stored[:nbytes]), False
            # The digest comes last, so that the weight starts on a page.
            stored[nbytes:] = np.frombuffer(_digest(key, block.hash.encode()), np.uint8)
            if mapped is None:
                file.write(stored.data)
            else:
                seal(mapped, file)
            # Writing to it in place would change the weights of those who have it mapped.
            os.fchmod(file.fileno(), os.fstat(file.fileno()).st_mode & 0o444)
    except InputError:
        if is_filling:
            raise
        return None
    return _held(key, block)


def entry_of(memory: np.ndarray) -> tuple[str, str] | None:
    """The key and the hash of the weight that this vector is, if the folder still has it."""
    found = _entries.get((memory.ctypes.data, len(memory)))
    return found if found and _path(found[0], "weights").exists() else None


def _held(key: str, block: Block) -> Block:
    place = block.memory.ctypes.data, len(block.memory)
    _entries[place] = key, block.hash
    weakref.finalize(block.memory.base, _entries.pop, place, None)
    return block


def _reserve(folder: Path, size: int) -> bool:
    if size > _weights_limit():
        return False
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if _room.get(folder, 0) < size:
            _room[folder] = _make_room(folder, size)
    except OSError:
        return False
    if has_room := _room[folder] >= size:
        _room[folder] -= size
    return has_room


def _weights_limit() -> int:
    text = os.environ.get("MLIRPIPE_WEIGHT_CACHE_GIB") or WEIGHTS_LIMIT_GIB
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * (1 << 30))
    raise InputError(f"MLIRPIPE_WEIGHT_CACHE_GIB must be a number, 0 or more, not {text!r}")


class _File(NamedTuple):
    last_used: int
    size: int
    path: str


def _trim(folder: Path) -> int:
    """Returns the room that is left."""
    files = _files(folder)
    _evict(files, sum(file.size for file in files) - LIMIT_BYTES * _SHARE_KEPT)
    return int(LIMIT_BYTES * (1 - _SHARE_KEPT))


def _capacity(folder: Path, files: list[_File]) -> int:
    space = shutil.disk_usage(folder).free + sum(file.size for file in files)
    return min(_weights_limit(), int(space * _SHARE_OF_DISK))


def _make_room(folder: Path, size: int) -> int:
    """Trims the weights for one of `size` bytes. Returns the room that is left.

    What was used since this process started stays. Otherwise a model that is too large would push
    out its own first layers at every start, and never find any.
    """
    files, now = _files(folder), time.time_ns()
    total, limit = sum(file.size for file in files), _capacity(folder, files)
    wanted = max(size if size <= limit else 0, int(limit * (1 - _SHARE_KEPT)))
    idle = [file for file in files if not _STARTED <= file.last_used <= now]
    total -= _evict(idle, total + wanted - limit)
    return min(wanted, limit - total)


def _files(folder: Path) -> list[_File]:
    files = []
    for entry in os.scandir(folder):
        with contextlib.suppress(FileNotFoundError):  # Another process is trimming too.
            files.append(_File(entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    return files


def _evict(files: list[_File], excess: float) -> int:
    """Deletes `excess` bytes of the files that were used longest ago. Returns the bytes freed."""
    freed = 0
    for file in sorted(files):
        if freed >= excess:
            break
        with contextlib.suppress(OSError):
            Path(file.path).unlink(missing_ok=True)
            freed += file.size
    return freed


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
