"""Opens a `.pt2` file, as `torch.export.save` or `package_pt2` writes it."""

import contextlib
import logging
import re
import zipfile
from importlib import import_module
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from mlirpipe.errors import InputError

_PROGRAM = re.compile(r"[^/]+/models/(.+)\.json")
_CONTAINER = re.compile(rb'\\"type\\": \\"(\w+(?:\.\w+)+)\\"')
"""A class in the structure of the arguments or results, which is JSON inside a JSON string."""


def load_exported(path: Path, name: str | None) -> ExportedProgram:
    """`name` picks one program of a package."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path} is damaged, or was not written by torch.export.save")
    with zipfile.ZipFile(path) as archive:
        found = filter(None, map(_PROGRAM.fullmatch, archive.namelist()))
        programs = {match[1]: archive.read(match[0]) for match in found}
    if not programs and name is None:
        return _load_older_format(path)
    name = name or (next(iter(programs)) if len(programs) == 1 else "model")
    if name not in programs:
        raise InputError(f"{path} holds {', '.join(programs)}: name one, as in {path}:NAME")
    for container in _CONTAINER.findall(b"".join(programs.values())):
        _register(container.decode(), path)
    return load_pt2(str(path)).exported_programs[name]


def _register(container: str, path: Path) -> None:
    """Import the library of the class `container`, which then registers it with torch's pytree."""
    if container in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        return
    module, _, name = container.rpartition(".")
    with contextlib.suppress(ImportError, AttributeError, TypeError, ValueError):
        kind = getattr(import_module(module), name)
        if container not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            kind()
    if container not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
        raise InputError(
            f"{path} takes or returns a {container}, which no installed library registers with"
            " torch: install its library, or load the file in file.py:function"
        )


def _load_older_format(path: Path) -> ExportedProgram:
    # torch logs the real cause with a traceback, and raises an error that points at the log.
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        causes.extend(filter(None, (record.exc_info or ())[1:2]))
        return False

    logger = logging.getLogger("torch.export")
    logger.addFilter(keep_cause)
    try:
        return torch.export.load(path)
    except Exception as error:
        raise (causes or [error])[0] from None
    finally:
        logger.removeFilter(keep_cause)
