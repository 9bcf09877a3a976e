"""Copies transposed matrices of 32-bit elements at the speed of memory, which packing mostly is.

torch moves one element at a time, and is five times slower.
"""

import ctypes
import functools
import itertools
import math
from typing import Any

import numpy as np
import torch

from mlirpipe.runtime.cpu.linker import linker, object_code
from mlirpipe.runtime.files.threads import on_threads
from mlirpipe.runtime.program.plan import CPU_ENTRY

_LINE = 16
"""The elements in a cache line. A tile reads and writes whole lines where the shape lets it."""
_LANES = 4
"""The side of a block that is transposed in registers. Every CPU has vectors this wide."""
_LEAST_ELEMENTS = 1 << 16
_TILES_PER_TASK = 2048
"""About 2 MiB, which takes longer than starting a thread."""

_LOOP = """
define void @{name}(ptr %target, ptr %source, i64 %first, i64 %end, i64 %downs, i64 %acrosses,
                    i64 %target_matrix, i64 %target_row, i64 %source_matrix, i64 %source_column) {{
start:
  br label %loop
loop:
  %tile = phi i64 [%first, %start], [%next, %loop]
  %down = urem i64 %tile, %downs
  %strip = udiv i64 %tile, %downs
  %across = urem i64 %strip, %acrosses
  %matrix = udiv i64 %strip, %acrosses
  %row = mul i64 %down, {rows}
  %column = mul i64 %across, {columns}
  {body}
  %next = add i64 %tile, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}}
"""


def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    """`target.copy_(source)`, for CPU tensors that do not overlap."""
    if target.shape == source.shape:
        target, source = _with_rows_merged(target, source)
    if not _is_transposition(target, source):
        target.copy_(source)
        return
    rows, width = target.shape[-2] // _LINE * _LINE, math.gcd(target.shape[-1], _LINE)
    target[..., rows:, :].copy_(source[..., rows:, :])
    kernel, counts = _kernel(width)[0], (rows // _LINE, target.shape[-1] // width)
    tasks = []
    for outer in np.ndindex(*target.shape[:-3]):
        to, of = (each[outer] if each.dim() > 2 else each[None] for each in (target, source))
        strides, tiles = (*to.stride()[:2], *of.stride()[::2]), len(to) * math.prod(counts)
        for first in range(0, tiles, _TILES_PER_TASK):
            end = min(tiles, first + _TILES_PER_TASK)
            tasks.append((to.data_ptr(), of.data_ptr(), first, end, *counts, *strides))
    # After a Ctrl-C a thread may finish its task alone, so it holds the tensors.
    on_threads(lambda arguments, _=(target, source): kernel(*arguments), tasks)  # type: ignore[misc]


def _with_rows_merged(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """With as many dims before the last as all their strides allow made into one."""
    while tensors[0].dim() > 2 and all(t.stride(-3) == t.stride(-2) * t.size(-2) for t in tensors):
        tensors = tuple(tensor.flatten(-3, -2) for tensor in tensors)
    return tensors


def _is_transposition(target: torch.Tensor, source: torch.Tensor) -> bool:
    if target.numel() < _LEAST_ELEMENTS or target.dim() < 2 or target.shape != source.shape:
        return False
    is_of_words = target.dtype == source.dtype and target.itemsize == 4 and not source.is_neg()
    has_tiles = target.shape[-2] >= _LINE and target.shape[-1] % _LANES == 0
    return is_of_words and has_tiles and target.stride(-1) == source.stride(-2) == 1


@functools.cache
def _kernel(columns: int) -> tuple[Any, Any]:
    """For tiles of `_LINE` rows and so many columns: the function, and what keeps it linked."""
    lines: list[str] = []
    vector = f"<{_LANES} x i32>"

    def emit(text: str) -> str:
        lines.append(f"%v{len(lines)} = {text}")
        return f"%v{len(lines) - 1}"

    def step(pointer: str, count: str | int, stride: str | int = 1) -> str:
        return emit(f"getelementptr i32, ptr {pointer}, i64 {emit(f'mul i64 {count}, {stride}')}")

    def interleaved(left: str, right: str, first: int) -> str:
        lanes = ", ".join(f"i32 {first + n}" for n in (0, _LANES, 1, _LANES + 1))
        return emit(f"shufflevector {vector} {left}, {vector} {right}, {vector} <{lanes}>")

    target = step(step("%target", "%matrix", "%target_matrix"), "%row", "%target_row")
    source = step(step("%source", "%matrix", "%source_matrix"), "%column", "%source_column")
    target, source = step(target, "%column"), step(source, "%row")
    for column, row in itertools.product(range(0, columns, _LANES), range(0, _LINE, _LANES)):
        places = [step(step(source, column + n, "%source_column"), row) for n in range(_LANES)]
        block = [emit(f"load {vector}, ptr {place}, align 1") for place in places]
        for _ in range(2):
            block = [interleaved(block[n], block[n + 2], half) for n in (0, 1) for half in (0, 2)]
        for n, value in enumerate(block):
            place = step(step(target, row + n, "%target_row"), column)
            lines.append(f"store {vector} {value}, ptr {place}, align 1")
    text = _LOOP.format(name=CPU_ENTRY, rows=_LINE, columns=columns, body="\n  ".join(lines))
    linked = linker().load(object_code(text, 1))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 10)(linked[CPU_ENTRY]), linked
