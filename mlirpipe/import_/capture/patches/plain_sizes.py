"""Makes a symbolic size look like an `int` to the model's own code, as it does in eager."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from mlirpipe.import_.capture.state.python_state import is_models_code

_PLAIN = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_ASKING_FOR_OTHERS = ("abc", "functools")
"""`isinstance(size, numbers.Integral)` and `singledispatch` ask from these modules."""


@contextmanager
def sizes_looking_plain(fixes_text: bool) -> Iterator[None]:
    """With `fixes_text`, the text of a size is its number, to which the size is then fixed."""
    with ExitStack() as stack:
        for kind in _PLAIN:
            stack.enter_context(patch.object(kind, "__getattribute__", _attribute))
            if fixes_text:
                stack.enter_context(patch.object(kind, "__repr__", _text(kind.__repr__)))
                stack.enter_context(patch.object(kind, "__format__", _formatted))
        yield


def _attribute(size: Any, name: str) -> Any:
    """`isinstance` reads `__class__` once the object's real type has not matched."""
    if name == "__class__" and _is_for_the_model():
        return _PLAIN[type(size)]
    return object.__getattribute__(size, name)


def _text(original: Any) -> Any:
    def text(size: Any) -> str:
        is_known = size.node.has_hint() and _is_for_the_model()
        return repr(_PLAIN[type(size)](size)) if is_known else original(size)

    return text


def _formatted(size: Any, style: str) -> str:
    is_known = size.node.has_hint() and _is_for_the_model()
    return format(_PLAIN[type(size)](size), style) if is_known else object.__format__(size, style)


def _is_for_the_model() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in _ASKING_FOR_OTHERS:
        frame = frame.f_back
    return is_models_code(frame.f_globals.get("__name__"))
