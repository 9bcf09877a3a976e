"""The Python passes that are known by name."""

import dataclasses
import difflib
import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, overload

from mlirpipe.errors import InputError
from mlirpipe.pipeline.options import REQUIRED, Option, options_of, spell
from mlirpipe.pipeline.pipeline_text import split
from mlirpipe.pipeline.plugins import note_definition

Definition = TypeVar("Definition")

_registered: dict[str, "PassInfo"] = {}


@dataclasses.dataclass(frozen=True)
class PassInfo:
    """What is known of a Python pass: enough to parse it, print it and document it."""

    name: str
    cls: type
    anchor: str | None = None

    @functools.cached_property
    def options(self) -> dict[str, Option]:
        return options_of(self.cls)

    @property
    def help(self) -> str:
        text = inspect.cleandoc(self.cls.__doc__ or "")
        # `dataclass` gives a class that has no docstring its signature for one.
        return "" if text.startswith(f"{self.cls.__name__}(") else text

    @property
    def summary(self) -> str:
        return " ".join(self.help.partition("\n\n")[0].split())

    @property
    def is_builtin(self) -> bool:
        return self.cls.__module__.startswith("mlirpipe.")

    @property
    def file(self) -> str | None:
        return getattr(sys.modules.get(self.cls.__module__), "__file__", None)

    def create(self, text: str) -> Any:
        """The pass with the options that `text` spells as `key=value key=value`."""
        values = dict(self._parse_option(item) for item in split(text, " \t\r\n"))
        for option in self.options.values():
            if option.default is REQUIRED and option.field not in values:
                raise InputError(f"pass '{self.name}' needs the option '{option.key}'")
        try:
            return self.cls(**values)
        except ValueError as error:
            raise InputError(f"pass '{self.name}': {error}") from error

    def spell(self, instance: Any) -> str:
        """The inverse of `create`, with the pass's name. Defaults are left out."""
        given = [
            f"{option.key}={spell(getattr(instance, option.field))}"
            for option in self.options.values()
            if getattr(instance, option.field) != option.default
        ]
        return f"{self.name}{{{' '.join(given)}}}" if given else self.name

    def _parse_option(self, item: str) -> tuple[str, Any]:
        key, equals, text = item.partition("=")
        if key not in self.options:
            hint = suggestion(key, self.options) or f"; it has: {', '.join(self.options) or 'none'}"
            raise InputError(f"pass '{self.name}' has no option '{key}'{hint}")
        option = self.options[key]
        try:
            return option.field, option.parse(
                "true" if option.type is bool and not equals else text
            )
        except ValueError:
            raise InputError(
                f"option '{key}' of pass '{self.name}' takes {option.type_name}, but got '{text}'"
            ) from None


@overload
def register_pass(
    name: str | None = None, *, anchor: str | None = None
) -> Callable[[Definition], Definition]: ...
@overload
def register_pass(name: Definition) -> Definition: ...
def register_pass(name: Any = None, *, anchor: str | None = None) -> Any:
    """Make a Python pass available by name to `Pipeline.parse` and `mlirpipe-opt`.

    Decorate a frozen dataclass whose fields are the options and which has `run(self, op)`, or
    `pipeline(self)` if it stands for other passes; or a function of the op and keyword options.
    `op` is an `ir.OpView`: the module, unless the pass is nested or `anchor` names the kind of op
    that it runs on. Without `name`, `FoldCasts` and `fold_casts` both become `fold-casts`.
    """
    if callable(name):
        return register_pass()(name)

    def register(definition: Any) -> Any:
        pass_name = name or _dashed(definition.__name__)
        if not re.fullmatch(r"[A-Za-z][\w-]*", pass_name):
            raise InputError(f"'{pass_name}' cannot name a pass: use letters, digits and dashes")
        info = PassInfo(pass_name, _as_class(definition), anchor)
        _claim_name(info)
        note_definition(definition)
        definition.__pass__ = info.cls.__pass__ = info  # type: ignore[attr-defined]
        if "name" not in getattr(info.cls, "__dataclass_fields__", ()):
            info.cls.name = pass_name  # type: ignore[attr-defined]
        return definition

    return register


def info_of(instance: Any) -> PassInfo:
    """The record of a pass, which need not be registered."""
    return _info_of_class(type(instance))


def _info_of_class(cls: type) -> PassInfo:
    return vars(cls).get("__pass__") or PassInfo(_dashed(cls.__name__), cls)


def instantiate(definition: Any) -> Any:
    """The pass that a class or function defines. A `functools.partial` of one sets options."""
    if isinstance(definition, functools.partial):
        return _as_class(definition.func)(**definition.keywords)
    return _info_of_class(_as_class(definition)).create("")


def find_pass(name: str) -> PassInfo | None:
    return _registered.get(name)


def all_passes() -> list[PassInfo]:
    return [_registered[name] for name in sorted(_registered)]


@functools.cache
def upstream_names() -> list[str]:
    """The passes of MLIR and Torch-MLIR. The bindings cannot list them, so they are stored."""
    return Path(__file__).with_name("upstream_passes.txt").read_text().split()


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`; empty if nothing known is close to it."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f"; did you mean '{close[0]}'?" if close else ""


def _claim_name(info: PassInfo) -> None:
    # A notebook cell that is run again redefines its pass, so only ours are protected.
    taken = find_pass(info.name)
    if taken is not None and (taken.is_builtin or info.is_builtin):
        raise InputError(f"the name '{info.name}' is taken by one of mlirpipe's own passes")
    if info.name in upstream_names():
        raise InputError(f"the name '{info.name}' is taken by an upstream pass")
    _registered[info.name] = info


def _dashed(python_name: str) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", python_name)
    return words.strip("_<>").replace("_", "-").lower()


def _as_class(definition: Any) -> type:
    if not isinstance(definition, type):
        known = getattr(definition, "__pass__", None)
        return known.cls if known else _class_of_function(definition)
    if not hasattr(definition, "run") and not hasattr(definition, "pipeline"):
        raise InputError(f"{definition.__name__} needs a method run(self, op) or pipeline(self)")
    if "__dataclass_fields__" in vars(definition) or "__init__" in vars(definition):
        return definition
    return dataclasses.dataclass(frozen=True)(definition)


def _class_of_function(function: Callable[..., Any]) -> type:
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters:
        raise InputError(f"{function.__name__} must take the op to work on")
    fields: list[Any] = []
    for parameter in parameters[1:]:
        default = REQUIRED if parameter.default is parameter.empty else parameter.default
        kind = parameter.annotation
        if isinstance(kind, str):
            kind = typing.get_type_hints(function)[parameter.name]
        elif kind is parameter.empty:
            kind = str if default in (REQUIRED, None) else type(default)
        fields.append((parameter.name, kind, dataclasses.field(default=default)))

    namespace = {
        "run": lambda self, op: function(op, **vars(self)),
        "name": _dashed(function.__name__),
        "__doc__": function.__doc__,
        "__reduce__": lambda self: (_revive, (function, vars(self))),
    }
    cls = dataclasses.make_dataclass(
        function.__name__, fields, namespace=namespace, frozen=True, kw_only=True
    )
    cls.__module__, cls.__qualname__ = function.__module__, function.__qualname__
    function.__pass__ = PassInfo(_dashed(function.__name__), cls)  # type: ignore[attr-defined]
    return cls


def _revive(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return _as_class(function)(**options)
