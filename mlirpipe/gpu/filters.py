"""Lays out a convolution's live weights for wide loads, in each call. Constants are packed once."""

from dataclasses import replace

from mlirpipe.gpu.mapping import runs
from mlirpipe.gpu.mapping.contraction import MatrixWork
from mlirpipe.gpu.mapping.elements import Task
from mlirpipe.gpu.mapping.tiles import Operand
from mlirpipe.index_ir import dtypes, scalar
from mlirpipe.index_ir.contraction import has_window
from mlirpipe.index_ir.expr import Load
from mlirpipe.index_ir.index import extent
from mlirpipe.index_ir.tensor import Computed
from mlirpipe.sizes import is_multiple, typical

_ENOUGH_PIXELS = 1024
"""From this many on, the filter is read by enough blocks to repay the launch that copies it."""


def with_filter_copied(task: Task) -> list[Task]:
    """`task`, perhaps after one that copies its filter. In PyTorch's layout the taps lie last, so
    neither side of the matrix is contiguous, and tiles would be fetched an element at a time.
    """
    work = MatrixWork.of(task)
    if work is None or len(work.rights) > 1 or not work.is_windowed:
        return [task]
    for weight, image in ((work.left, *work.rights), (*work.rights, work.left)):
        if _is_scattered(weight, work) and typical(extent(image.outer)) >= _ENOUGH_PIXELS:
            axes = (*work.batch, *weight.outer, *weight.k_axes)
            copy = Computed.over(axes, weight.element, [work.reductions[0].origin])
            body = scalar.replace(task.body, {weight.element: copy.load(a.index for a in axes)})
            return [Task(copy, axes, weight.element), replace(task, body=body)]
    return [task]


def _is_scattered(operand: Operand, work: MatrixWork) -> bool:
    """Whether it is a live filter, whose copy could be fetched 16 bytes at a time."""
    load = operand.element
    if not isinstance(load, Load) or load.tensor.is_constant or load.dtype not in dtypes.FLOATS:
        return False
    if has_window(load, work.reductions[0]) or not load.axes.issuperset(work.batch):
        return False
    sides = operand.outer[-1:] + operand.k_axes[-1:]
    is_contiguous = any(runs.stride_along(load, axis) == 1 for axis in sides)
    return not is_contiguous and is_multiple(extent(operand.k_axes), runs.full_width(load.dtype))
