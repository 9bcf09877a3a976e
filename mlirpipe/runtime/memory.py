"""Memory for weights, activations and results."""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from math import prod

import torch
from torch._C._dynamo.guards import _empty_strided_cpu

_HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def allocate(nbytes: int) -> torch.Tensor:
    """Uninitialised bytes. Many of them come in huge pages, where streaming misses the TLB less."""
    if nbytes < _HUGE_PAGE:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -torch.frombuffer(mapping, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    return _in_huge_pages(torch.frombuffer(mapping, dtype=torch.uint8, offset=start, count=nbytes))


def result_maker(shape: Sequence[int], dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    """A function of shape, strides and dtype that gives a result its uninitialised memory.

    A large result is often new memory, whose faults take longer than filling it.
    """
    if prod(shape) * dtype.itemsize < 2 * _HUGE_PAGE:
        return _empty_strided_cpu
    return lambda *layout: _in_huge_pages(_empty_strided_cpu(*layout))


def _in_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """It is only advice, which a kernel that was built without them refuses."""
    skipped = -tensor.data_ptr() % _HUGE_PAGE
    length = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
    _madvise(tensor.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)
    return tensor
