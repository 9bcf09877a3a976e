"""Predicts what fusion and layout will make of steps, so that a layer's edges cost nothing."""

import math
from collections import defaultdict
from collections.abc import Sequence

from mlirpipe.import_.graph.layouts import Order
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg.primitives import aten
from mlirpipe.import_.linalg.steps import Step
from mlirpipe.sizes import Symbolic, is_static

_PERMUTE, _CONVOLUTION = aten.permute.default, aten.convolution.default
_VIEWS = (
    *(_PERMUTE, linalg_ops.reshape, linalg_ops.broadcast),
    *(linalg_ops.extract_slice, linalg_ops.retyped),
)
_WINDOWS = (_CONVOLUTION, linalg_ops.grouped_convolution, linalg_ops.pool)
_PRODUCTS = (aten.mm.default, aten.bmm.default, linalg_ops.integer_product)
_REREADING = (*_WINDOWS, aten.mm.default, linalg_ops.integer_product)
"""Nothing is fused into an operand of these. `bmm` is left out, as attention is one kernel."""


class Edges:
    def __init__(self, steps: Sequence[Step], results: Sequence[Step]) -> None:
        self.constants: set[Step] = set()
        self.base: dict[Step, Step | None] = {}
        """For each step that any reader can redo at no cost, the step that it views, if one."""
        self._innermost: dict[Step, int] = {}
        self.light: set[Step] = set()
        """Those that come from the arguments with no contraction between, as masks do."""
        for step in steps:
            if self.light.issuperset(step.operands) and not _is_heavy(step):
                self.light.add(step)
            if step.op is None:
                self.constants.update([step] if step.weight else [])
            elif self.constants.issuperset(step.operands) and _is_fixed(step):
                self.constants.add(step)
                self.light.add(step)
                self.base[step] = None
            elif _is_view(step):
                self.base[step] = self.source(step.operands[0])
            if (dim := self._innermost_of(step)) is not None:
                self._innermost[step] = dim
        self.work = [step for step in steps if step.op and step not in self.base]
        """The steps that belong to one place in the model."""
        self.readers: dict[Step | None, list[Step]] = defaultdict(list)
        for step in self.work:
            for operand in step.operands:
                self.readers[self.source(operand)].append(step)
        self._fused = self._find_fused(set(map(self.source, results)))

    def source(self, step: Step) -> Step | None:
        return self.base.get(step, step)

    def lost_bytes(self, step: Step) -> int:
        """What passing it between functions would store, that one function would not."""
        return step.nbytes if step in self._fused else 0

    def order(self, step: Step) -> Order:
        """The dims that its kernel would store, in their order in memory, as channels last."""
        dims = range(len(step.shape))
        kept = [dim for dim in dims if step.shape[dim] != 1]
        order = sorted(kept, key=lambda dim: dim == self._innermost.get(step))
        return None if step.op is None or order == [*dims] else tuple(order)

    def _find_fused(self, results: set[Step | None]) -> set[Step]:
        homes: dict[Step, Step] = {}
        for step in reversed(self.work):
            readers = self.readers[step]
            found = {homes.get(reader, reader) for reader in readers}
            is_padding = step.op is linalg_ops.pad and all(r.op in _WINDOWS for r in readers)
            is_reread = any(reader.op in _REREADING for reader in readers) and not is_padding
            if len(found) == 1 and not is_reread and step not in results:
                homes[step] = found.pop()
        return set(homes)

    def _innermost_of(self, step: Step) -> int | None:
        """The dim that would be innermost in memory, if something puts one there."""
        op, operands = step.op, step.operands
        if step in self.constants or not step.shape:
            return None
        if op is None:
            return len(step.shape) - 1
        is_depthwise = op is _CONVOLUTION and operands[1].shape[1] == 1 != operands[0].shape[1]
        if op is _CONVOLUTION and not is_depthwise:
            return 1
        if op is linalg_ops.grouped_convolution:
            return 2
        if op in _PRODUCTS:  # Vectors run along the weights' own dim.
            return len(step.shape) - 1 - (operands[0] in self.constants)
        if op is linalg_ops.reshape and (dim := self._innermost.get(operands[0])) is not None:
            return _dim_after_reshape(operands[0], dim, step)
        followed = [
            each
            for each in (operands[:1] if op is linalg_ops.lookup else operands)
            if each in self._innermost and len(each.shape) == len(step.shape)
        ]
        if not followed:
            return len(step.shape) - 1
        dim = self._innermost[max(followed, key=lambda each: (each.nbytes, bool(each.op)))]
        return step.primitive.args[1].index(dim) if op is _PERMUTE else dim


def _dim_after_reshape(source: Step, dim: int, reshaped: Step) -> int | None:
    """The dim that has the same stride."""
    stride = math.prod(source.shape[dim + 1 :])
    shape = reshaped.shape
    found = (d for d in range(len(shape)) if shape[d] != 1 and math.prod(shape[d + 1 :]) == stride)
    return next(found, None)


def _is_view(step: Step) -> bool:
    if step.op is linalg_ops.cast:
        old, new = step.operands[0].primitive.dtype, step.primitive.dtype
        return new.itemsize > old.itemsize and new.is_floating_point == old.is_floating_point
    return step.op in _VIEWS


def _is_fixed(step: Step) -> bool:
    """Whether it needs no run-time size."""
    args = step.primitive.args
    flat = (item for arg in args for item in (arg if isinstance(arg, list) else [arg]))
    return is_static(*step.shape) and not any(isinstance(item, Symbolic) for item in flat)


def _is_heavy(step: Step) -> bool:
    """An outer product, as of positions and frequencies, is not."""
    return step.op in _WINDOWS or (step.op in _PRODUCTS and step.operands[0].shape[-1] != 1)
