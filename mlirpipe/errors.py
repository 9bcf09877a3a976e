"""The errors that mlirpipe raises."""

from typing import Any


class Error(Exception):
    """Base of every error that mlirpipe raises."""


class CompileError(Error):
    """A model, module or kernel could not be compiled."""

    origins: tuple[Any, ...] = ()
    """If one kernel is at fault, where all its ops came from."""


class InputError(Error, ValueError):
    """An argument, a file or a tensor is not what was expected."""


class OutOfRangeError(Error, IndexError):
    """A check on the data failed while a kernel ran, such as an index beyond its tensor."""
