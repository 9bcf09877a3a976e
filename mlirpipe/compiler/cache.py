"""Compiled kernels on disk. Any number of processes may share the folder."""

import contextlib
import hashlib
import os
import tempfile
from importlib import metadata
from pathlib import Path

from mlirpipe.records.folder import cache_folder

_DIGEST_BYTES = 32


def _hash_the_compiler() -> str:
    """Changes with any edit of the compiler, so a checkout never runs stale code."""
    digest = hashlib.sha256(repr(list(map(metadata.version, ("torch-mlir", "llvmlite")))).encode())
    package = Path(__file__).parent.parent
    for source in sorted(package.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


# Read now: later, the files could differ from the code that this process has loaded.
_COMPILER_VERSION = _hash_the_compiler()


def _path(key: str) -> Path:
    name = hashlib.sha256(f"{_COMPILER_VERSION} {key}".encode()).hexdigest()
    return cache_folder() / "kernels" / name


def read(key: str) -> bytes | None:
    """The entry, unless it is missing or damaged."""
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    digest, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return payload if _digest(key, payload) == digest else None


def write(key: str, payload: bytes) -> None:
    """A folder that cannot be written only costs time later."""
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(_digest(key, payload) + payload)
        os.replace(partial.name, path)


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
