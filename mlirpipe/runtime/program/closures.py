"""Takes apart a function that is an argument, so that the values which it uses are inputs too."""

import dis
import functools
import types
from typing import Any

from mlirpipe.runtime.program.named import of_torch

FLEX_ATTENTION_MODULE = "torch.nn.attention.flex_attention"
"""Its `and_masks` and `or_masks` return closures over the user's functions."""


class FunctionCode:
    """A function without the values that it has captured. Equal for all of one `def`."""

    __slots__ = ("code", "namespace")

    def __init__(self, function: types.FunctionType) -> None:
        self.code, self.namespace = function.__code__, function.__globals__

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, FunctionCode) and self.namespace is other.namespace
        return is_alike and self.code is other.code  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return id(self.code)

    def __repr__(self) -> str:
        return self.code.co_name

    def __reduce__(self) -> Any:
        raise TypeError(f"cannot pickle the function {self!r} with the values that it uses")


def captured_by(function: types.FunctionType) -> list[tuple[str, Any]]:
    """By name, its closure, its defaults and the data among its globals.

    One that can be imported by name and uses no such globals counts as plain code.
    """
    code, namespace = function.__code__, function.__globals__
    module = str(function.__module__)
    if module.partition(".")[0] == "torch" and module != FLEX_ATTENTION_MODULE:
        return []
    # Other globals are code, or belong to its library.
    data = (int, float, str, *of_torch("Tensor", "nn.Module"))
    found = [(n, namespace[n]) for n in _globals_of(code) if isinstance(namespace.get(n), data)]
    if not found and "<" not in function.__qualname__:
        return []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found.append((name, cell.cell_contents))
        except ValueError:  # The variable has not been assigned yet.
            continue
    defaults = ((name, getattr(function, name)) for name in ("__defaults__", "__kwdefaults__"))
    return found + [(name, value) for name, value in defaults if value]


def new_function(source: FunctionCode) -> types.FunctionType:
    """With cells and globals of its own, which `set_captured` fills."""
    cells = tuple(types.CellType() for _ in source.code.co_freevars)
    function = types.FunctionType(source.code, dict(source.namespace), closure=cells)
    # Dynamo, which traces a `mask_mod` or a branch, would read the globals of the module so named.
    function.__globals__.pop("__name__", None)
    function.__qualname__ = f"<copy of {function.__qualname__}>"
    return function


def set_captured(function: types.FunctionType, values: list[tuple[str, Any]]) -> None:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name, value in values:
        if name in cells:
            cells[name].cell_contents = value
        elif name in ("__defaults__", "__kwdefaults__"):
            setattr(function, name, value)
        else:
            function.__globals__[name] = value


@functools.lru_cache(maxsize=256)
def _globals_of(code: types.CodeType) -> tuple[str, ...]:
    names = [op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL")]
    inner = (item for item in code.co_consts if isinstance(item, types.CodeType))
    return tuple(dict.fromkeys([*names, *(name for item in inner for name in _globals_of(item))]))
