"""When two tensors are the same weight, and when they share memory."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
import xxhash
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from mlirpipe.runtime.torch.specs import TensorSpec, byte_range

_copies: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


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


def dense(tensor: Tensor) -> Tensor:
    """The elements in row-major order on the CPU, with no copy if they are so already."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def content_key(tensor: Tensor) -> str:
    """Equal for tensors with the same elements, in any process. It hashes at memory's speed."""
    elements = dense(tensor).as_strided([tensor.numel()], [1]).view(torch.uint8)
    return f"{xxhash.xxh3_128_hexdigest(elements.numpy().data)} {list(tensor.shape)} {tensor.dtype}"


def label(name: str, tensor: Tensor) -> str:
    """Tells apart the tensors of one name, which the subgraphs of a model may each have."""
    return f"{name} {list(tensor.shape)} {tensor.dtype}"


def shared_copy(tensor: Tensor) -> Tensor:
    """A copy that nothing may write, since equal tensors get the same one."""
    if not is_plain(tensor) or tensor.is_meta:
        return tensor.detach().clone()
    key = content_key(tensor), TensorSpec.of(tensor)
    if (copy := _copies.get(key)) is None:
        copy = _copies[key] = tensor.detach().clone()
    return copy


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
