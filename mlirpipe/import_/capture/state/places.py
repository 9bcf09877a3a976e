"""The places in Python objects that a model can write, each with what it held at first."""

import operator
import random
import time
from collections import deque
from collections.abc import Iterator
from types import GeneratorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from mlirpipe.runtime.program.structure import attributes_of, slots_of

SCALARS = (bool, int, float, str, type(None))
MISSING: Any = object()
"""The value of a key or an attribute that is not there."""
RANDOM_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_LARGEST_ARRAY = 1 << 20
"""In bytes. A larger NumPy array is taken to be data, which is only read."""


class Change(NamedTuple):
    table: "Table"
    key: Any
    """None for a change to the whole of a `Collection` or an `Opaque` object."""
    old: Any
    new: Any

    @property
    def place(self) -> Any:
        return id(self.table.owner), type(self.table), self.key

    @property
    def path(self) -> str:
        return self.table.path_of(self.key)


class Table:
    """The items of a dict. `is_private` says that each trace has its own copy of the owner."""

    def __init__(self, owner: Any, path: str, is_private: bool = False) -> None:
        self.owner, self.path, self.is_private = owner, path, is_private
        self.before = self.read()

    def read(self) -> dict[Any, Any]:
        return dict(dict.items(self.owner))

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            self.owner.pop(key, None)
        else:
            self.owner[key] = value

    def path_of(self, key: Any) -> str:
        return f"{self.path}[{key!r}]" if isinstance(key, SCALARS) else f"{self.path}[...]"

    def changes(self) -> list[Change]:
        old, new = self.before, self.read()
        found = (Change(self, k, old.get(k, MISSING), new.get(k, MISSING)) for k in old | new)
        return [change for change in found if not is_same(change.old, change.new)]


class Attributes(Table):
    """Those of an object, in its `__dict__` or its slots, or those of a class."""

    def read(self) -> dict[Any, Any]:
        if isinstance(self.owner, type):
            return {n: v for n, v in vars(self.owner).items() if n != "__slotnames__"}
        return dict(attributes_of(self.owner))

    def put(self, key: Any, value: Any) -> None:
        base: Any = type if isinstance(self.owner, type) else object
        if base is object and key not in slots_of(type(self.owner)):
            Table(vars(self.owner), "").put(key, value)
        elif value is not MISSING:
            base.__setattr__(self.owner, key, value)
        elif key in self.read():
            base.__delattr__(self.owner, key)

    def path_of(self, key: Any) -> str:
        return f"{self.path}.{key}" if self.path else key


class Globals(Table):
    """Only the names in `before`: the rest of a Python module is no concern of the model."""

    def read(self) -> dict[Any, Any]:
        return {name: self.owner.get(name, MISSING) for name in getattr(self, "before", ())}

    def path_of(self, key: Any) -> str:
        return key


class Cell(Table):
    """A variable of a closure."""

    def read(self) -> dict[Any, Any]:
        try:
            return {None: self.owner.cell_contents}
        except ValueError:
            return {}

    def put(self, key: Any, value: Any) -> None:
        if value is MISSING:
            del self.owner.cell_contents
        else:
            self.owner.cell_contents = value

    def path_of(self, key: Any) -> str:
        return self.path


class Variable(Cell):
    """A `ContextVar`. One that has no value counts as None, since it cannot be unset again."""

    def read(self) -> dict[Any, Any]:
        try:
            return {None: self.owner.get()}
        except LookupError:
            return {None: None}

    def put(self, key: Any, value: Any) -> None:
        self.owner.set(value)


class Collection(Table):
    """A list, a deque or a set. The key None stands for all its items, as a list."""

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.owner))

    def put(self, key: Any, value: Any) -> None:
        if key is not None:
            self.owner[key] = value
            return
        self.owner.clear()
        self.add(value)

    def add(self, items: list[Any]) -> None:
        (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(items)

    def path_of(self, key: Any) -> str:
        return self.path if key is None else super().path_of(key)

    def changes(self) -> list[Change]:
        old, new = list(self.before.values()), list(self.owner)
        is_refilled = not any(map(is_same, old, new)) and not all(type(x) in SCALARS for x in new)
        if isinstance(self.owner, list) and len(old) == len(new) and not is_refilled:
            return super().changes()
        is_unchanged = len(old) == len(new) and all(map(is_same, old, new))
        return [] if is_unchanged else [Change(self, None, old, new)]


class Opaque(Table):
    """An object that can be seen to have changed, but cannot be put back."""

    def read(self) -> dict[Any, Any]:
        return {None: _progress_of(self.owner)}

    def put(self, key: Any, value: Any) -> None:
        """It stays as it is."""

    def path_of(self, key: Any) -> str:
        return self.path


def is_opaque(kind: type) -> bool:
    is_native_iterator = issubclass(kind, Iterator) and not kind.__dictoffset__
    return is_native_iterator or issubclass(kind, (*RANDOM_GENERATORS, np.ndarray, bytearray))


def _progress_of(value: Any) -> str:
    match value:
        case random.SystemRandom() | ModuleType():  # The module is `time`.
            return str(time.perf_counter_ns())
        case random.Random():
            return str(hash(value.getstate()))
        case np.random.RandomState():
            return repr(value.get_state(legacy=False))
        case np.random.Generator():
            return repr(value.bit_generator.state)
        case np.ndarray() | bytearray():
            array = np.asarray(value)
            return str(hash(array.tobytes())) if array.nbytes <= _LARGEST_ARRAY else ""
        case GeneratorType(gi_frame=frame) if frame is not None:
            return repr([frame.f_lasti, *map(_spelling, frame.f_locals.values())])
    try:
        return _spelling(value.__reduce__()[1:])
    except TypeError:
        return str(operator.length_hint(value))


def _spelling(value: Any) -> str:
    if isinstance(value, tuple):
        return repr([*map(_spelling, value)])
    if is_opaque(type(value)):
        return _progress_of(value)
    return repr(value) if isinstance(value, SCALARS) else type(value).__name__


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in SCALARS and old == new)


def appended(change: Change) -> list[Any] | None:
    """The items that were added to a collection, if that is all that happened to it."""
    owner, old, new = change.table.owner, change.old, change.new
    if not isinstance(change.table, Collection) or change.key is not None:
        return None
    if isinstance(owner, set):
        return list(set(new) - set(old)) if set(old) <= set(new) else None
    is_full = isinstance(owner, deque) and len(new) == owner.maxlen
    for lost in range(len(old) + 1 if is_full else 1):
        kept = old[lost:]
        if len(kept) < len(new) and all(map(is_same, kept, new)):
            return new[len(kept) :]
    return None
