"""Writes a file whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from mlirpipe.errors import InputError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete. After an error nothing changed."""
    final = Path(path).resolve()
    partial = final.parent / f".mlirpipe-{secrets.token_hex(8)}.partial"
    try:
        if Path(path).exists() and not Path(path).is_file():  # Such as /dev/null, or a pipe.
            with open(path, "wb") as file:
                yield file
            return
        with partial.open("xb") as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                partial.replace(final)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
