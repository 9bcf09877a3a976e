"""Turns views into sizes, strides and an offset, so that a program makes them without PyTorch."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mlirpipe.import_.graph.layouts import dense_in, memory_order
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg.primitives import Value
from mlirpipe.runtime.program.program import (
    Buffer,
    Instruction,
    RunPlan,
    View,
    registers_in,
    registers_of,
)
from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import Size

_Sizes = Sequence[Size]


class Placement(NamedTuple):
    """Where a tensor lies in the memory of a register whose layout is known."""

    base: Buffer
    strides: _Sizes
    offset: Size = 0

    @classmethod
    def whole(cls, base: Buffer) -> "Placement":
        return cls(base, base.spec.strides)

    def view(self, result: int, traced: TensorSpec) -> View:
        """Any stride will do for a dim of size 1, so there it takes the one that eager has."""
        dims = zip(traced.shape, self.strides, traced.strides, strict=True)
        strides = tuple(other if size == 1 else own for size, own, other in dims)
        return View(result, self.base, traced._replace(strides=strides).layout, self.offset)


def placed(value: Value, source: Placement) -> Placement | None:
    """`value` is made of primitives on one operand, which is at `source`. None for a copy."""
    if value.op is None:
        return source
    operands = list(value.operands())
    if len(operands) != 1 or (found := placed(operands[0], source)) is None:
        return None
    shape, strides = operands[0].shape, found.strides
    if value.op is linalg_ops.reshape:
        new = _reshaped(shape, strides, value.shape)
        return None if new is None else found._replace(strides=new)
    if value.op is torch.ops.aten.permute.default:
        return found._replace(strides=[strides[dim] for dim in value.args[1]])
    if value.op is linalg_ops.broadcast:
        kept = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
        return found._replace(strides=[0] * (len(value.shape) - len(shape)) + kept)
    if value.op is linalg_ops.extract_slice:
        starts, steps = ([a * b for a, b in zip(x, strides, strict=True)] for x in value.args[1:])
        return Placement(found.base, steps, found.offset + sum(starts))
    return None


def _reshaped(shape: _Sizes, strides: _Sizes, wanted: _Sizes) -> _Sizes | None:
    """Each run of dims with no gap between them is cut anew, from the innermost."""
    runs: list[tuple[Size, Size]] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    found, taken = [], 1
    for size in reversed(wanted):
        found.append(taken * runs[0][1] if runs else 1)
        taken *= size
        if runs and taken == runs[0][0]:
            runs, taken = runs[1:], 1
    return None if runs or taken != 1 else found[::-1]


def without_needless_views(items: Sequence[Instruction], outputs: Any) -> tuple[Instruction, ...]:
    """A plan whose result is only read through one view of all of it writes that view itself."""
    uses = Counter([*registers_in(outputs), *(n for item in items for n in registers_of(item))])
    kept = [item for item in items if not isinstance(item, View) or uses[item.result] > 1]
    uses = Counter([*registers_in(outputs), *(n for item in kept for n in registers_of(item))])
    views = {view.base.register: view for view in kept if isinstance(view, View)}
    absorbed: set[int] = set()

    def final(buffer: Buffer) -> Buffer:
        view = views.get(buffer.register)
        if view is None or buffer.updates is not None or uses[buffer.register] > 2:
            return buffer
        traced = TensorSpec.from_layout(view.spec)
        dims = zip(traced.shape, traced.strides, strict=True)
        dense = dense_in(traced, order := memory_order(traced)).strides
        is_dense = all(n == 1 or own == new for (n, own), new in zip(dims, dense, strict=True))
        if not is_dense or math.prod(traced.shape) != math.prod(buffer.spec.shape):
            return buffer
        absorbed.add(view.result)
        return Buffer(view.result, view.spec, order)

    changed = [
        replace(item, outputs=tuple(map(final, item.outputs)))
        if isinstance(item, RunPlan)
        else item
        for item in kept
    ]
    return tuple(i for i in changed if not isinstance(i, View) or i.result not in absorbed)
