"""Turns programs into JSON data and blocks of bytes, and back. Nothing is pickled.

Numbers, strings, None and lists are themselves. Anything else is `{tag: contents}`.
"""

import dataclasses
import enum
import functools
import math
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from mlirpipe import sizes
from mlirpipe.errors import InputError
from mlirpipe.runtime.program import generator, named, plan, program, structure, summary

_RECORDS = {
    kind.__name__: kind
    for module in (generator, plan, program, structure, summary)
    for kind in vars(module).values()
    if isinstance(kind, type) and kind.__module__ == module.__name__
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
    if kind is not program.Stored
}
"""The runtime's own data classes, which are stored by the names of their fields."""

_MOVED = {
    "mlirpipe.runtime.masks:visible_keys": "mlirpipe.runtime.torch.functions:visible_keys",
    "mlirpipe.runtime.drawing:kept_by_dropout": "mlirpipe.runtime.torch.functions:kept_by_dropout",
}
"""Functions that files of version 2 call by an import path that they no longer have."""
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Encoder:
    def __init__(self) -> None:
        self.blocks: list[np.ndarray] = []
        self._numbers: dict[Hashable, int] = {}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if _RECORDS.get(kind.__name__) is kind:
            return {kind.__name__: {name: self.encode(item) for name, item in _fields(value)}}
        if isinstance(value, list):
            return self._each(value)
        tag, contents = self._tagged(value)
        return {tag: contents}

    def _each(self, values: Any) -> list[Any]:
        return [self.encode(value) for value in values]

    def _tagged(self, value: Any) -> tuple[str, Any]:
        match value:
            case enum.Enum():
                return "named", f"{named.name_of(type(value))}.{value.name}"
            case sizes.Symbolic():
                return "size", str(value)
            case float():
                return "float", repr(float(value))
            case complex():
                return "complex", self._each([value.real, value.imag])
            case tuple():
                return "tuple", self._each(value)
            case set() | frozenset():
                return type(value).__name__, self._each(sorted(value, key=repr))
            case dict():
                return "dict", [self._each(pair) for pair in value.items()]
            case slice():
                return "slice", self._each([value.start, value.stop, value.step])
            case bytes():
                return "bytes", self._block(value, lambda: np.frombuffer(value, np.uint8))
            case program.Stored(layout, memory):
                block = self._block((memory.ctypes.data, len(memory)), lambda: memory)
                return "tensor", {"block": block, "spec": self.encode(layout)}
            case types.EllipsisType():
                return "named", "builtins:Ellipsis"
            case type():
                return "class", [named.name_of(value), named.base_of(value), _tuple_fields(value)]
            case types.FunctionType() if "<" not in value.__qualname__:
                return "named", named.name_of(value)
        if (torch := sys.modules.get("torch")) and (found := self._of_torch(torch, value)):
            return found
        raise InputError(f"cannot save a program that takes or holds a {type(value).__name__}")

    def _of_torch(self, torch: Any, value: Any) -> tuple[str, Any] | None:
        from mlirpipe.runtime.torch.adapter import TORCH, memory_of, place_of

        if isinstance(value, torch.Tensor):
            block = self._block(place_of(value), lambda: memory_of(value))
            return "tensor", {"block": block, "spec": self.encode(TORCH.layout(value))}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return "named", str(value).replace(".", ":")
        return ("device", str(value)) if isinstance(value, torch.device) else None

    def _block(self, key: Hashable, make: Callable[[], np.ndarray]) -> int:
        """Code and weights that several plans or shapes share are stored once."""
        if key not in self._numbers:
            self._numbers[key] = len(self.blocks)
            self.blocks.append(make())
        return self._numbers[key]


def _fields(record: Any) -> list[tuple[str, Any]]:
    """Fields left at None or () are left out, so a reader that predates them reads the rest."""
    if isinstance(record, tuple):
        return list(record._asdict().items())  # type: ignore[attr-defined]
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return [(f.name, v) for f, v in values if f.default not in (None, ()) or v is not f.default]


def _tuple_fields(kind: type) -> list[str] | None:
    return list(kind._fields) if hasattr(kind, "_make") else None  # type: ignore[attr-defined]


class Decoder:
    """`devices` says where to put what was on each device when it was saved. It needs no torch.

    An op's dtype or the like is left as an `Operator`, which is found when the op is.
    """

    def __init__(self, blocks: Sequence[np.ndarray], devices: dict[str, str]) -> None:
        self._blocks, self._devices = blocks, devices
        self._moved: dict[Hashable, Any] = {}
        self._size = functools.cache(sizes.parse)
        self._is_in_op = False

    def decode(self, data: Any) -> Any:
        if isinstance(data, list):
            return [self.decode(item) for item in data]
        if not isinstance(data, dict):
            return data
        ((tag, contents),) = data.items()
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.decode(contents))
        if tag == "Plan":
            # A plan's weights stay on the CPU until its executor takes them.
            return self._with(_devices={})._record(tag, contents)
        if tag == "CallOp":
            return self._with(_is_in_op=True)._record(tag, contents)
        if tag == "Operator":
            return program.Operator(_MOVED.get(contents["name"], contents["name"]))
        if tag == "TensorSpec":  # What versions 1 and 2 have in place of a layout.
            dtype, device = (
                contents["dtype"]["named"].partition(":")[2],
                contents["device"]["device"],
            )
            tag, contents = "Layout", contents | {"dtype": dtype, "device": device}
        if tag == "Layout":
            contents = contents | {"device": self._device(contents["device"])}
        return self._record(tag, contents) if tag[0].isupper() else self._value(tag, contents)

    def _with(self, **changes: Any) -> "Decoder":
        twin = Decoder.__new__(Decoder)
        vars(twin).update(vars(self), **changes)
        return twin

    def _device(self, name: str) -> str:
        return self._devices.get(name, name)

    def _record(self, tag: str, contents: dict[str, Any]) -> Any:
        fields = {name: self.decode(item) for name, item in contents.items()}
        try:
            return _RECORDS[tag](**fields)
        except (KeyError, TypeError):
            raise _from_the_future(tag) from None

    def _value(self, tag: str, contents: Any) -> Any:
        match tag:
            case "float":
                return float(contents)
            case "size":
                return self._size(contents)
            case "complex":
                return complex(*self.decode(contents))
            case "slice":
                return slice(*self.decode(contents))
            case "dict":
                return dict(self.decode(contents))
            case "bytes":
                return self._blocks[contents].tobytes()
            case "tensor":
                return self._tensor(contents["block"], self.decode(contents["spec"]))
            case "device" if self._is_in_op:
                return self._device(contents)
            case "device":
                return named.find("torch:device")(self._device(contents))
            case "named" if self._is_in_op and contents.startswith("torch:"):
                return program.Operator(contents)
            case "named":
                return named.find(contents)
            case "class":
                return named.find_class(*contents)
        raise _from_the_future(tag)

    def _tensor(self, block: int, layout: program.Layout) -> Any:
        if layout.device == "cpu":
            return program.Stored(layout, self._blocks[block])
        from mlirpipe.runtime.torch.adapter import laid_out, on_device

        if (block, layout.device) not in self._moved:
            self._moved[block, layout.device] = on_device(self._blocks[block], layout.device)
        return laid_out(self._moved[block, layout.device], layout)


def _from_the_future(tag: str) -> InputError:
    return InputError(f"a newer mlirpipe wrote the program's {tag}: upgrade, or compile it again")
