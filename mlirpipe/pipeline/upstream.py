"""The passes of upstream MLIR and Torch-MLIR, which the wheel holds as native code."""

import functools
import re
from dataclasses import dataclass

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from mlirpipe.errors import InputError
from mlirpipe.mlir import context as _registers_torch_passes  # noqa: F401
from mlirpipe.pipeline.registry import all_passes, suggestion, upstream_names


@dataclass(frozen=True)
class Upstream:
    """A native pass or pass pipeline, with the text of its options."""

    name: str
    options: str = ""

    def __post_init__(self) -> None:
        _anchor(self.name, str(self))

    @property
    def anchor(self) -> str | None:
        """The kind of op that the pass is restricted to, if any."""
        return _anchor(self.name, str(self))

    def __str__(self) -> str:
        return f"{self.name}{{{self.options}}}" if self.options else self.name


@functools.cache
def _parsing_context() -> ir.Context:
    return ir.Context(load_on_create_dialects=[])


def _complaint(text: str, anchor: str) -> str:
    try:
        PassManager.parse(f"{anchor}({text})", _parsing_context())
    except ValueError as error:
        return str(error)
    return ""


@functools.lru_cache(maxsize=4096)
def _anchor(name: str, text: str) -> str | None:
    complaint = _complaint(text, "builtin.module")
    if not complaint:
        return None
    if restriction := re.search(r"restricted to '([^']+)'", complaint):
        if not _complaint(text, restriction[1]):
            return restriction[1]
    elif "does not refer to a registered pass" in complaint:
        known = [*upstream_names(), *(info.name for info in all_passes())]
        raise InputError(f"unknown pass '{name}'{suggestion(name, known)}")
    raise InputError(f"invalid options in '{text}'{_option_hint(name, text)}")


def _option_hint(name: str, text: str) -> str:
    try:
        defaults = str(PassManager.parse(f"any({name})", _parsing_context()))
    except ValueError:
        return ""
    if not defaults.startswith((f"any({name}{{", f"any({name})")):
        return ""  # A pipeline prints as its passes, whose options are not its own.
    keys = re.findall(r"([\w-]+)=", defaults)
    unknown = [key for key in re.findall(r"[{ ]([\w-]+)", text) if key not in keys]
    hint = suggestion(unknown[0], keys) if unknown else ""
    return hint or f"; the pass has: {', '.join(keys) or 'none'}"
