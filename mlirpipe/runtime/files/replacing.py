"""Writes a file whole or not at all."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mlirpipe.errors import InputError


@contextmanager
def replacing(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete. After an error nothing changed.

    It keeps the permissions of the file that it replaces. `durable` waits for the disk.
    """
    final = Path(os.path.realpath(path))
    partial = final.parent / f".mlirpipe-{os.urandom(8).hex()}.partial"
    try:
        old = os.stat(path) if os.path.exists(path) else None
        if old and not stat.S_ISREG(old.st_mode):  # Such as /dev/null, or a pipe.
            with open(path, "wb") as file:
                yield file
            return
        nameless = _open_nameless(final.parent)
        with nameless or partial.open("x+b") as file:
            try:
                if old:
                    _copy_permissions(old, file.fileno())
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
                if nameless:
                    # Only with a `src_dir_fd` does Python follow the link, to the file itself.
                    os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
                partial.replace(final)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file that vanishes if the process is killed. None on a file system with none, like NFS."""
    try:
        return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
    except OSError:
        return None


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    # Only root may give a file away, and some file systems have neither owners nor modes.
    with suppress(OSError):
        os.fchown(descriptor, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
