"""Turns programs into JSON data and blocks of bytes, and back. Nothing is pickled.

Numbers, strings, None and lists are themselves. Anything else is `{tag: contents}`.
"""

import dataclasses
import enum
import functools
import math
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from mlirpipe.errors import InputError
from mlirpipe.runtime import named, plan, program, sizes, structure, summary

_RECORDS = {
    kind.__name__: kind
    for module in (plan, program, structure, summary)
    for kind in vars(module).values()
    if isinstance(kind, type) and kind.__module__ == module.__name__
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
}
"""The runtime's own data classes, which are stored by the names of their fields."""

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Encoder:
    def __init__(self) -> None:
        self.blocks: list[torch.Tensor] = []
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
                return "bytes", self._block(value, lambda: torch.tensor(list(value)).byte())
            case torch.Tensor():
                return "tensor", self._tensor(value)
            case torch.device():
                return "device", str(value)
            case torch.dtype() | torch.layout() | torch.memory_format():
                return "named", str(value).replace(".", ":")
            case types.EllipsisType():
                return "named", "builtins:Ellipsis"
            case type():
                return "class", [named.name_of(value), named.base_of(value), _tuple_fields(value)]
            case types.FunctionType() if "<" not in value.__qualname__:
                return "named", named.name_of(value)
        raise InputError(f"cannot save a program that takes or holds a {type(value).__name__}")

    def _tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise InputError("cannot save a program that holds a sparse, quantized or meta tensor")
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0

        def memory() -> torch.Tensor:
            elements = tensor.detach().as_strided([span], [1])
            return elements.resolve_conj().resolve_neg().cpu().view(torch.uint8)

        place = tensor.device, tensor.data_ptr(), span, tensor.dtype
        return {
            "block": self._block((*place, tensor.is_conj(), tensor.is_neg()), memory),
            "spec": self.encode(program.TensorSpec.of(tensor)),
        }

    def _block(self, key: Hashable, make: Callable[[], torch.Tensor]) -> int:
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
    """`devices` says where to put what was on each device when it was saved."""

    def __init__(
        self, blocks: Sequence[torch.Tensor], devices: dict[torch.device, torch.device]
    ) -> None:
        self._blocks, self._devices = blocks, devices
        self._moved: dict[Hashable, torch.Tensor] = {}
        self._size = functools.cache(sizes.parse)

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
            return Decoder(self._blocks, {})._record(tag, contents)
        return self._record(tag, contents) if tag[0].isupper() else self._value(tag, contents)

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
                return self._blocks[contents].numpy().tobytes()
            case "tensor":
                return self._tensor(contents["block"], self.decode(contents["spec"]))
            case "device":
                return self._devices.get(torch.device(contents), torch.device(contents))
            case "named":
                return named.find(contents)
            case "class":
                return named.find_class(*contents)
        raise _from_the_future(tag)

    def _tensor(self, block: int, spec: program.TensorSpec) -> torch.Tensor:
        if 0 in spec.shape:
            return spec.empty()
        if (block, spec.device) not in self._moved:
            self._moved[block, spec.device] = self._blocks[block].to(spec.device)
        return self._moved[block, spec.device].view(spec.dtype).as_strided(spec.shape, spec.strides)


def _from_the_future(tag: str) -> InputError:
    return InputError(f"a newer mlirpipe wrote the program's {tag}: upgrade, or compile it again")
