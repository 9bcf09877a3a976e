"""Takes tensors out of nested Python values, and puts them back.

torch's pytrees know only registered classes. This also handles any plain object, such as a
transformers cache, and can repeat the changes that a model makes to one.
"""

import dataclasses
import enum
import functools
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from mlirpipe.errors import InputError
from mlirpipe.runtime.program.closures import (
    FLEX_ATTENTION_MODULE,
    FunctionCode,
    captured_by,
    new_function,
    set_captured,
)
from mlirpipe.runtime.program.named import of_torch

_LEAVES = ("Tensor", "SymInt", "SymFloat", "SymBool")
_OPAQUE_TYPES = (type, enum.Enum, types.ModuleType)
_PLAIN_TYPES = frozenset({type(None), bool, str})
_BUILT_IN = frozenset({tuple, list, dict})


class Literal(NamedTuple):
    """A value that holds no tensor and is taken as it is."""

    value: Any
    spelling: str
    """Keeps apart values that Python calls equal, such as 1, 1.0 and True."""


class Container(NamedTuple):
    """A tuple, list, dict or object. A key is a position, or a dict's key."""

    kind: type
    items: "tuple[tuple[Any, Structure], ...]"
    attributes: "tuple[tuple[str, Structure], ...]"


class Again(NamedTuple):
    """A mutable container that was met before. They are numbered in the order they were met."""

    number: int


class Stores(NamedTuple):
    """A call's result, and the values that the call leaves in the user's objects, as hooks do."""

    values: Container
    stores: tuple[Callable[[Any], None], ...]
    """For each of the values, what puts it in its place."""
    leaves: int
    """How many the values take. They come before the result's."""
    result: "Structure"


Structure = Literal | Container | Again | Stores | None
"""None stands for the next tensor."""


class _Lengths(tuple[Any, ...]):
    """A `BlockMask`'s lengths as the shape of an empty tensor, so that they vary as sizes do."""

    __slots__ = ()

    @classmethod
    def of(cls, mask: Any) -> "_Lengths":
        return cls([mask.kv_num_blocks.new_empty((*mask.seq_lengths, 0))])

    @staticmethod
    def _make(items: list[Any]) -> tuple[Any, ...]:
        return tuple(items[0].shape[:-1])


def _slots_of(kind: type) -> dict[str, Any]:
    """By name, the descriptors of the `__slots__` of a class and its bases."""
    tables = [vars(base) for base in reversed(kind.__mro__) if "__slots__" in vars(base)]
    members = ((name, t.get(name)) for t in tables for name in (*t["__slots__"], *t))
    return {name: item for name, item in members if isinstance(item, types.MemberDescriptorType)}


slots_of: Callable[[Any], dict[str, Any]] = functools.lru_cache(maxsize=1024)(_slots_of)


def attributes_of(value: Any) -> list[tuple[str, Any]]:
    found = list(_dict_of(value).items())
    for name, slot in slots_of(type(value)).items():
        try:
            found.append((name, slot.__get__(value)))
        except AttributeError:  # The slot is empty.
            continue
    return found


def contents(value: Any) -> tuple[list[tuple[Any, Any]], list[tuple[str, Any]]]:
    """The items and the attributes of a container."""
    kind, items = type(value), []
    if isinstance(value, dict | tuple | list | set):
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
    elif kind is types.FunctionType:
        return [(0, FunctionCode(value))], captured_by(value)
    elif kind is types.MethodType:
        return [(0, value.__func__), (1, value.__self__)], []
    elif kind is functools.partial:
        return [*enumerate((value.func, *value.args)), *value.keywords.items()], []
    return items, [] if kind in _BUILT_IN else attributes_of(value)


def flatten(
    value: Any, leaves: list[Any], mutables: list[Any], more_leaves: tuple[type, ...] = ()
) -> Structure:
    """Describe `value`. Its tensors are added to `leaves`, its mutable containers to `mutables`."""
    return _Flattener(leaves, mutables, more_leaves).flatten(value)


def flatten_contents(value: Any, leaves: list[Any], mutables: list[Any]) -> Container:
    return _Flattener(leaves, mutables, ()).flatten_contents(value)


class _Flattener:
    def __init__(self, leaves: list[Any], mutables: list[Any], more: tuple[type, ...]) -> None:
        self._leaves, self._mutables = leaves, mutables
        self._leaf_types = of_torch(*_LEAVES) + more
        self._met = {id(value): number for number, value in enumerate(mutables)}

    def flatten(self, value: Any) -> Structure:
        if isinstance(value, self._leaf_types):
            self._leaves.append(value)
            return None
        if not _is_container(value):
            return _literal(value)
        if not isinstance(value, tuple | types.MethodType | functools.partial):
            if id(value) in self._met:
                return Again(self._met[id(value)])
            self._met[id(value)] = len(self._mutables)
            self._mutables.append(value)
        return self.flatten_contents(value)

    def flatten_contents(self, value: Any) -> Container:
        items, attributes = contents(value)
        if type(value).__name__ == "BlockMask" and type(value).__module__ == FLEX_ATTENTION_MODULE:
            attributes = [*(dict(attributes) | {"seq_lengths": _Lengths.of(value)}).items()]
        return Container(
            type(value),
            tuple([(key, self.flatten(item)) for key, item in items]),
            tuple([(name, self.flatten(item)) for name, item in attributes]),
        )


def is_plain_structure(structure: Structure) -> bool:
    """Whether native code can take it apart: each container has items or a `__dict__`, not both."""
    if not isinstance(structure, Container):
        # A function that captures nothing now may do so later.
        return not isinstance(getattr(structure, "value", None), types.FunctionType)
    kind = structure.kind
    if issubclass(kind, tuple | list | dict | set):
        is_plain = kind in _BUILT_IN or (issubclass(kind, tuple) and not kind.__dictoffset__)
    else:
        is_plain = kind.__dictoffset__ != 0 and not slots_of(kind)
        is_plain &= kind not in (types.FunctionType, types.MethodType, functools.partial)
        is_plain &= isinstance(kind.__getattribute__, types.WrapperDescriptorType)
    parts = structure.items + structure.attributes
    return is_plain and all(is_plain_structure(item) for _, item in parts)


def unflatten(structure: Structure, leaves: Iterator[Any], mutables: list[Any]) -> Any:
    if structure is None:
        return next(leaves)
    if isinstance(structure, Literal):
        return structure.value
    if isinstance(structure, Again):
        return mutables[structure.number]
    if isinstance(structure, Stores):
        values = unflatten(structure.values, leaves, [])
        for store, value in zip(structure.stores, values, strict=True):
            store(value)
        return unflatten(structure.result, leaves, mutables)
    kind: Any = structure.kind
    if kind is types.MethodType or kind is functools.partial:
        return _bound(structure, leaves, mutables)
    if issubclass(kind, tuple):
        items = [unflatten(item, leaves, mutables) for _, item in structure.items]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if kind is types.FunctionType:
        value = new_function(unflatten(structure.items[0][1], leaves, mutables))
    else:
        value = kind.__new__(kind)
    mutables.append(value)
    refill(value, structure, leaves, mutables)
    return value


def _bound(structure: Container, leaves: Iterator[Any], mutables: list[Any]) -> Any:
    """A method or a partial function, whose items are the arguments that make it."""
    parts = {key: unflatten(item, leaves, mutables) for key, item in structure.items}
    return structure.kind(*[parts.pop(key) for key in list(parts) if isinstance(key, int)], **parts)


def refill(value: Any, structure: Container, leaves: Iterator[Any], mutables: list[Any]) -> None:
    """Replace the contents of a mutable container."""
    items = [(key, unflatten(item, leaves, mutables)) for key, item in structure.items]
    attributes = [(name, unflatten(item, leaves, mutables)) for name, item in structure.attributes]
    if isinstance(value, types.FunctionType):
        return set_captured(value, attributes)
    if isinstance(value, list):
        value[:] = [item for _, item in items]
    elif isinstance(value, set):
        value.clear()
        value.update(item for _, item in items)
    elif isinstance(value, dict):
        value.clear()
        for key, item in items:
            value[key] = item
    if type(value) in _BUILT_IN:
        return None
    table, slots = _dict_of(value), slots_of(type(value))
    table.clear()
    for name, _ in attributes_of(value):
        slots[name].__delete__(value)
    for name, item in attributes:
        if name in slots:
            slots[name].__set__(value, item)
        else:
            table[name] = item
    return None


def describe(structure: Structure, leaves: Iterator[Any]) -> str:
    """`structure` as Python would spell it, for messages."""
    if structure is None:
        return str(next(leaves))
    if isinstance(structure, Literal):
        return repr(structure.value)
    if isinstance(structure, Again):
        return "..."
    assert isinstance(structure, Container)
    if issubclass(
        structure.kind, of_torch("nn.Module")
    ):  # Most of its attributes are empty tables.
        parts = [describe(item, leaves) for _, item in structure.attributes]
        return f"{structure.kind.__name__}({', '.join(p for p in parts if not p.endswith('()'))})"
    keyed = issubclass(structure.kind, dict)
    parts = [f"{key}=" * keyed + describe(item, leaves) for key, item in structure.items]
    parts += [f"{name}={describe(item, leaves)}" for name, item in structure.attributes]
    name = "" if structure.kind is tuple else structure.kind.__name__
    return f"{name}({', '.join(parts)})"


def _dict_of(value: Any) -> dict[str, Any]:
    """An object's own `__getattr__` is not asked."""
    kind: Any = type(value)
    try:
        return kind.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _is_container(value: Any) -> bool:
    kind = type(value)
    if isinstance(value, tuple | list | dict | set):
        return True
    if kind in _PLAIN_TYPES or kind is int or kind is float or isinstance(value, _OPAQUE_TYPES):
        return False
    if callable(value):
        return _has_state(value)
    # With slots and a hash of its own it is a value, like a path or a fraction.
    is_value = kind.__hash__ not in (None, object.__hash__)
    has_slots = bool(slots_of(kind)) and not is_value
    return has_slots or hasattr(value, "__dict__") or dataclasses.is_dataclass(value)


def _has_state(function: Any) -> bool:
    """Whether a callable holds values that may be different in the next call."""
    if isinstance(function, types.FunctionType):
        # A local function is a new object each time, but has the same code.
        return bool(captured_by(function)) or "<locals>" in function.__qualname__
    if type(function) is functools.partial or isinstance(function, types.MethodType):
        return True
    is_operator = type(function).__module__.startswith("torch._")
    return isinstance(type(function).__call__, types.FunctionType) and not is_operator


def _literal(value: Any) -> Literal:
    if isinstance(value, int | float | complex):
        return Literal(value, repr(value))
    if type(value) in _PLAIN_TYPES:
        return Literal(value, "")
    kind = type(value).__name__
    if any(isinstance(part, of_torch("Tensor")) for part in gc.get_referents(value)):
        raise InputError(f"tensors cannot be passed in a {kind}; use a tuple, list or dict")
    is_method = isinstance(value, types.BuiltinMethodType | types.MethodWrapperType)
    if isinstance(value, Iterator) or (is_method and _is_container(value.__self__)):
        raise InputError(f"cannot follow what the {kind} {value!r} holds; pass the values instead")
    return Literal(value, "")
