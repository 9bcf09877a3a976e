"""The order in which a dense tensor's dimensions lie in memory."""

from typing import TypeAlias

import torch
from torch._prims_common import is_non_overlapping_and_dense_or_false

from mlirpipe.runtime.torch.specs import TensorSpec
from mlirpipe.sizes import Size, is_static, largest, typical

Order: TypeAlias = tuple[int, ...] | None


def memory_order(tensor: TensorSpec) -> Order:
    """The dimensions from outermost to innermost in memory, if that is not their own order."""
    meta = _at_typical_sizes(tensor)
    if meta.is_contiguous() or not is_non_overlapping_and_dense_or_false(meta):
        return None
    return tuple(sorted(range(meta.dim()), key=lambda dim: -meta.stride(dim)))


def order_of_copy(tensor: TensorSpec) -> Order:
    """That of `torch.empty_like(tensor)`, which keeps the order of a tensor that has gaps too."""
    return memory_order(TensorSpec.of(torch.empty_like(_at_typical_sizes(tensor))))


def _at_typical_sizes(tensor: TensorSpec) -> torch.Tensor:
    shape, strides = (tuple(max(typical(n), 0) for n in s) for s in (tensor.shape, tensor.strides))
    return tensor._replace(shape=shape, strides=strides).empty("meta")


def dense_in(tensor: TensorSpec, order: Order) -> TensorSpec:
    """`tensor` with no gaps, and its dimensions in that order."""
    strides: list[Size] = [1] * len(tensor.shape)
    step: Size = 1
    for dim in reversed(order or range(len(strides))):
        strides[dim], step = step, step * largest(tensor.shape[dim], 1)
    return tensor._replace(strides=tuple(strides))


def laid_out_like(tensor: TensorSpec, example: TensorSpec) -> TensorSpec:
    """`example` is the tensor in one call."""
    return example if is_static(*tensor.shape) else dense_in(tensor, memory_order(example))
