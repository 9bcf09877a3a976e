"""The functions that upstream's runner libraries give to IR that prints, in the same formats."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

import numpy as np

_ELEMENTS = {"F32": "f4", "F64": "f8", "F16": "f2", "BF16": "u2", "Ind": "i8"}
_ELEMENTS |= {f"I{bits}": f"i{bits // 8}" for bits in (8, 16, 32, 64)}
_PUNCTUATION = {"Open": "( ", "Close": " )", "Comma": ", ", "Newline": "\n"}
_WORD = ctypes.c_int64


def _write(text: str) -> None:
    os.write(1, text.encode())


def _spelled(values: Any, indent: int = 1) -> str:
    if np.ndim(values) == 0:
        return f"{values:g}" if values.dtype.kind == "f" else str(values)
    between = ",  " if values.ndim == 1 else ", \n" + " " * indent
    return f"[{between.join(_spelled(each, indent + 1) for each in values)}]"


def _widened(values: Any, kind: str) -> Any:
    return (values.astype("u4") << np.uint32(16)).view("f4") if kind == "BF16" else values


def _viewed(rank: int, descriptor: int, dtype: Any) -> tuple[np.ndarray, str]:
    """The elements of a memref, and a description of its layout."""
    _, base, offset, *rest = (_WORD * (3 + 2 * rank)).from_address(descriptor)
    sizes, strides, width = rest[:rank], rest[rank:], np.dtype(dtype).itemsize
    first = (ctypes.c_char * width).from_address(base + offset * width)
    steps = [stride * width for stride in strides]
    values = np.lib.stride_tricks.as_strided(np.frombuffer(first, dtype), sizes, steps)
    layout = f"rank = {rank} offset = {offset} sizes = {sizes} strides = {strides}"
    return values, f"base@ = {base:#x} {layout}"


def _unranked(address: int) -> tuple[int, int]:
    rank, descriptor = (_WORD * 2).from_address(address)
    return rank, descriptor


def _copy(width: int, source: int, target: int) -> None:
    old, new = (_viewed(*_unranked(each), f"V{width}")[0] for each in (source, target))
    new[...] = old


def _native(function: Callable[..., object], *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(None, *arguments)(function)


def _memref_printers(kind: str) -> dict[str, Any]:
    def show(rank: int, descriptor: int) -> None:
        values, layout = _viewed(rank, descriptor, _ELEMENTS[kind])
        _write(
            f"Unranked Memref {layout} data = \n{_spelled(_widened(np.atleast_1d(values), kind))}\n"
        )

    return {
        f"printMemref{kind}": _native(show, _WORD, _WORD),
        f"_mlir_ciface_printMemref{kind}": _native(lambda at: show(*_unranked(at)), _WORD),
    }


def _half_printer(kind: str) -> Any:
    def show(bits: int) -> None:
        _write(_spelled(_widened(np.array([bits], "u2").view(_ELEMENTS[kind]), kind)[0]))

    return _native(show, ctypes.c_uint16)


PRINTERS: dict[str, Any] = {
    "printF32": _native(lambda value: _write(f"{value:g}"), ctypes.c_float),
    "printF64": _native(lambda value: _write(f"{value:g}"), ctypes.c_double),
    "printI64": _native(lambda value: _write(str(value)), _WORD),
    "printU64": _native(lambda value: _write(str(value)), ctypes.c_uint64),
    "printString": _native(lambda text: os.write(1, text), ctypes.c_char_p),
    "memrefCopy": _native(_copy, _WORD, _WORD, _WORD),
    **{f"print{kind}": _half_printer(kind) for kind in ("F16", "BF16")},
    **{f"print{name}": _native(lambda t=text: _write(t)) for name, text in _PUNCTUATION.items()},
    **{name: each for kind in _ELEMENTS for name, each in _memref_printers(kind).items()},
}
