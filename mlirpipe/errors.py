"""The errors that mlirpipe raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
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


@contextmanager
def needing_the_compiler(feature: str) -> Iterator[None]:
    """Explains an import that fails where only `mlirpipe-runtime` is installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        if find_spec("torch_mlir"):
            raise
        raise ModuleNotFoundError(
            f"{feature} needs the compiler, and only mlirpipe's runtime is installed: "
            "uninstall mlirpipe-runtime, and install mlirpipe",
            name=error.name,
        ) from error
