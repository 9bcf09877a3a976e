"""When two tensors are the same weight, and when they share memory."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from mlirpipe.runtime.program import TensorSpec, byte_range


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor's class implements ops itself, as that of a quantised weight does."""
    overrides = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return overrides and not isinstance(tensor, FakeTensor | FunctionalTensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's storage, strides and dtype say all that there is to know of it."""
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return is_strided and not (tensor.is_quantized or is_wrapper(tensor))


def identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that are sure to have the same elements, as long as both are alive."""
    if not is_plain(tensor):
        return id(tensor)
    return tensor.data_ptr(), TensorSpec.of(tensor), tensor.is_conj(), tensor.is_neg()


def storage_of(tensor: Tensor) -> Any:
    """An object that all the views of the tensor's memory have in common."""
    return tensor.untyped_storage() if is_plain(tensor) else tensor


def overlap(left: Tensor, right: Tensor) -> bool:
    if storage_of(left) is not storage_of(right):
        return False
    if not is_plain(left):
        return True
    starts, ends = zip(byte_range(left), byte_range(right), strict=True)
    return max(starts) < min(ends)
