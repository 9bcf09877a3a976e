"""When two tensors are the same weight, and when they share memory."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from mlirpipe.import_.graph.hashing import hash_blocks
from mlirpipe.runtime.files.pages import mapping_at, release
from mlirpipe.runtime.program.program import span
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


def bytes_of(tensor: Tensor) -> np.ndarray:
    """Those of `dense(tensor)`, as a vector."""
    return dense(tensor).as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


def release_pages(tensor: Tensor) -> None:
    """Call it after reading a weight, which may be mapped from a checkpoint."""
    if is_plain(tensor) and tensor.is_cpu and mapping_at(tensor.data_ptr()):
        release(bytes_of(tensor.as_strided([span(tensor.shape, tensor.stride())], [1])))


def is_finite(tensor: Tensor) -> bool:
    """True too if that cannot be told."""
    return not is_plain(tensor) or tensor.is_meta or bool(tensor.detach().isfinite().all())


def content_key(tensor: Tensor) -> str:
    """Equal for tensors with the same elements, in any process."""
    key = _key(tensor, hash_blocks([bytes_of(tensor)])[0])
    if not tensor.is_contiguous():
        release_pages(tensor)
    return key


def content_keys(tensors: Sequence[Tensor]) -> dict[Hashable, str]:
    """By `identity`. Those that have to be copied first are read one at a time, to save memory."""
    distinct = {identity(tensor): tensor for tensor in tensors}
    together = {key: t for key, t in distinct.items() if t.is_cpu and t.is_contiguous()}
    hashes = dict(zip(together, hash_blocks(list(map(bytes_of, together.values()))), strict=True))
    return {
        key: _key(tensor, hashes[key]) if key in hashes else content_key(tensor)
        for key, tensor in distinct.items()
    }


def _key(tensor: Tensor, hashed: str) -> str:
    return f"{hashed} {list(tensor.shape)} {tensor.dtype}"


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
        release_pages(tensor)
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
