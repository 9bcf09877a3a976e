"""Classes, functions and enum members, which a saved program knows by name."""

import collections
import functools
import importlib
import operator
import sys
from collections.abc import Sequence
from typing import Any, cast

from mlirpipe.errors import InputError


def name_of(value: Any) -> str:
    return f"{value.__module__}:{value.__qualname__}"


def find(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise InputError(f"the program needs {name}, which is missing: {error}") from None


def of_torch(*paths: str) -> tuple[type, ...]:
    """torch's classes of these names. If it has not been imported, no value is of them."""
    torch = sys.modules.get("torch")
    return tuple(operator.attrgetter(path)(torch) for path in paths) if torch else ()


def find_operator(name: str) -> Any:
    """`name` is that of a `program.Operator`."""
    module, _, path = name.rpartition(":")
    root = importlib.import_module(module) if module else importlib.import_module("torch").ops
    try:
        return functools.reduce(getattr, path.split("."), root)
    except AttributeError:
        raise InputError(
            f"the program calls {name}; import the library that defines it first"
        ) from None


def base_of(kind: type) -> str:
    """Which of Python's containers `kind` is."""
    return next(base for base in (tuple, list, dict, object) if issubclass(kind, base)).__name__


def find_class(name: str, base: str, fields: Sequence[str] | None) -> type:
    """The class if its package has been imported, or else a stand-in with the same contents.

    So a program runs where the model's library is absent, and never waits for that to load.
    """
    if name.partition(":")[0].partition(".")[0] in sys.modules:
        try:
            return find(name)
        except InputError:
            pass
    return _stand_in(name, base, None if fields is None else tuple(fields))


class _Record(dict[Any, Any]):
    """Like the outputs of transformers' models, it can also be indexed by position."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and key not in self):
            return self.to_tuple()[key]
        return super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


class _Object:
    def __repr__(self) -> str:
        attributes = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({attributes})"


@functools.cache
def _stand_in(name: str, base: str, fields: tuple[str, ...] | None) -> type:
    module, _, path = name.partition(":")
    short_name = path.rpartition(".")[2]
    parent: type = {"tuple": tuple, "list": list, "dict": _Record, "object": _Object}[base]
    if fields is not None:
        parent = cast(Any, collections.namedtuple)("Fields", fields, rename=True)
    return type(short_name, (parent,), {"__module__": module, "__qualname__": path})
