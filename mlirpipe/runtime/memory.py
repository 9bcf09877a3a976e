"""Memory for weights and activations."""

import contextlib
import mmap

import torch

_HUGE_PAGE = 2 << 20


def allocate(nbytes: int) -> torch.Tensor:
    """Uninitialised bytes. Many of them come in huge pages, where streaming misses the TLB less."""
    if nbytes < _HUGE_PAGE:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    pages = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -pages.data_ptr() % _HUGE_PAGE

    with contextlib.suppress(OSError):  # The kernel may have been built without them.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes // _HUGE_PAGE * _HUGE_PAGE)
    return torch.frombuffer(mapping, dtype=torch.uint8, offset=start, count=nbytes)
