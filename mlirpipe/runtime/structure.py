"""Takes tensors out of nested Python values, and puts them back.

torch's pytrees know only registered classes. This also handles any plain object, such as a
transformers cache, and can repeat the changes that a model makes to one.
"""

import dataclasses
import enum
import gc
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from mlirpipe.errors import InputError

_LEAF_TYPES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_OPAQUE_TYPES = (type, enum.Enum, types.ModuleType, types.FunctionType, torch.nn.Module)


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


Structure = Literal | Container | Again | None
"""None stands for the next tensor."""


def contents(value: Any) -> tuple[list[tuple[Any, Any]], list[tuple[str, Any]]]:
    """The items and the attributes of a container."""
    items = []
    if isinstance(value, dict | tuple | list):
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
    if hasattr(value, "__dict__"):
        return items, list(vars(value).items())
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return items, [(field.name, getattr(value, field.name)) for field in fields]


def flatten(value: Any, leaves: list[Any], mutables: list[Any]) -> Structure:
    """Describe `value`. Its tensors are added to `leaves`, its mutable containers to `mutables`."""
    if isinstance(value, _LEAF_TYPES):
        leaves.append(value)
        return None
    if not _is_container(value):
        return _literal(value)
    if not isinstance(value, tuple):
        for number, earlier in enumerate(mutables):
            if earlier is value:
                return Again(number)
        mutables.append(value)
    return flatten_contents(value, leaves, mutables)


def flatten_contents(value: Any, leaves: list[Any], mutables: list[Any]) -> Container:
    items, attributes = contents(value)
    return Container(
        type(value),
        tuple([(key, flatten(item, leaves, mutables)) for key, item in items]),
        tuple([(name, flatten(item, leaves, mutables)) for name, item in attributes]),
    )


def unflatten(structure: Structure, leaves: Iterator[Any], mutables: list[Any]) -> Any:
    if structure is None:
        return next(leaves)
    if isinstance(structure, Literal):
        return structure.value
    if isinstance(structure, Again):
        return mutables[structure.number]
    kind: Any = structure.kind
    if issubclass(kind, tuple):
        items = [unflatten(item, leaves, mutables) for _, item in structure.items]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    value = kind.__new__(kind)
    mutables.append(value)
    refill(value, structure, leaves, mutables)
    return value


def refill(value: Any, structure: Container, leaves: Iterator[Any], mutables: list[Any]) -> None:
    """Replace the contents of a mutable container."""
    items = [(key, unflatten(item, leaves, mutables)) for key, item in structure.items]
    if isinstance(value, list):
        value[:] = [item for _, item in items]
    elif isinstance(value, dict):
        value.clear()
        for key, item in items:
            value[key] = item
    getattr(value, "__dict__", {}).clear()
    for name, item in structure.attributes:
        object.__setattr__(value, name, unflatten(item, leaves, mutables))


def describe(structure: Structure, leaves: Iterator[Any]) -> str:
    """`structure` as Python would spell it, for messages."""
    if structure is None:
        return str(next(leaves))
    if isinstance(structure, Literal):
        return repr(structure.value)
    if isinstance(structure, Again):
        return "..."
    keyed = issubclass(structure.kind, dict)
    parts = [f"{key}=" * keyed + describe(item, leaves) for key, item in structure.items]
    parts += [f"{name}={describe(item, leaves)}" for name, item in structure.attributes]
    name = "" if structure.kind is tuple else structure.kind.__name__
    return f"{name}({', '.join(parts)})"


def _is_container(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return True
    if isinstance(value, _OPAQUE_TYPES) or callable(value):
        return False
    return hasattr(value, "__dict__") or dataclasses.is_dataclass(value)


def _literal(value: Any) -> Literal:
    if isinstance(value, int | float | complex):
        return Literal(value, repr(value))
    if any(isinstance(part, torch.Tensor) for part in gc.get_referents(value)):
        kind = type(value).__name__
        raise InputError(f"tensors cannot be passed in a {kind}; use a tuple, list or dict")
    return Literal(value, "")
