"""A pass's typed options, to and from the text between its braces."""

import dataclasses
import enum
import typing
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal

from mlirpipe.pipeline.pipeline_text import quote, split, unquote

REQUIRED = dataclasses.MISSING
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


@dataclasses.dataclass(frozen=True)
class Option:
    field: str
    type: Any
    default: Any
    help: str = ""

    @property
    def key(self) -> str:
        return self.field.replace("_", "-")

    def parse(self, text: str) -> Any:
        """Raises ValueError if `text` does not spell a value of this option's type."""
        return _parse(self.type, text)

    @property
    def type_name(self) -> str:
        return _type_name(self.type)


def options_of(cls: type) -> dict[str, Option]:
    """The options of a dataclass, by key. Their help is `field(metadata={"help": ...})`."""
    if not dataclasses.is_dataclass(cls):
        return {}
    options = [
        Option(field.name, _field_type(cls, field), _default(field), field.metadata.get("help", ""))
        for field in dataclasses.fields(cls)
        if field.init
    ]
    return {option.key: option for option in options}


def spell(value: Any) -> str:
    if isinstance(value, bool | NoneType):
        return str(value).lower()
    if isinstance(value, enum.Enum):
        return value.name.lower()
    if isinstance(value, tuple | list):
        items = (f"{{{spell(v)}}}" if isinstance(v, tuple | list) else spell(v) for v in value)
        return ",".join(items)
    return '"none"' if value == "none" else quote(str(value))


def _field_type(cls: type, field: dataclasses.Field) -> Any:
    return typing.get_type_hints(cls)[field.name] if isinstance(field.type, str) else field.type


def _default(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is REQUIRED else field.default_factory()


def _choices(kind: Any) -> dict[str, Any] | None:
    if kind is bool:
        return _BOOLEANS
    if typing.get_origin(kind) is Literal:
        return {str(choice): choice for choice in typing.get_args(kind)}
    if isinstance(kind, enum.EnumType):
        return {name.lower(): kind[name] for name in kind.__members__}
    return None


def _parse(kind: Any, text: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        if text == "none" and NoneType in arguments:
            return None
        return _parse(next(a for a in arguments if a is not NoneType), text)
    if origin in (tuple, list):
        return origin(_parse_items(arguments, text, fixed=origin is tuple and ... not in arguments))
    if choices := _choices(kind):
        word = unquote(text).lower() if kind is bool else unquote(text)
        if word not in choices:
            raise ValueError(word)
        return choices[word]
    if kind in (int, float, str, Path):
        return kind(unquote(text))
    raise ValueError(text)


def _parse_items(kinds: tuple[Any, ...], text: str, fixed: bool) -> list[Any]:
    items = split(text, ",")
    nested = typing.get_origin(kinds[0]) in (tuple, list)
    if len(items) == 1 and text.startswith("{") and not nested:
        items = split(unquote(text), ",")
    kinds = kinds if fixed else (kinds[0],) * len(items)
    return [_parse(kind, item) for kind, item in zip(kinds, items, strict=True)]


def _type_name(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        return _type_name(next(a for a in arguments if a is not NoneType))
    if origin in (tuple, list):
        return f"{_type_name(arguments[0])},..."
    if kind in (bool, int, float, str, Path):
        return kind.__name__.lower()
    return " or ".join(_choices(kind) or ["a value that only Python can give"])
