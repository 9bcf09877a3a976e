"""torch's tensors without their elements."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mlirpipe.runtime.files.memory import aligned_bytes
from mlirpipe.runtime.program.program import Layout, span
from mlirpipe.sizes import Size, is_static


class TensorSpec(NamedTuple):
    """A `Layout` with torch's own dtype and device."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    strides: tuple[Size, ...]
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.stride(), tensor.device)

    @classmethod
    def from_layout(cls, layout: Layout) -> "TensorSpec":
        shape, dtype, strides, device = layout
        return cls(shape, getattr(torch, dtype), strides, torch.device(device))

    @property
    def layout(self) -> Layout:
        dtype = str(self.dtype).removeprefix("torch.")
        return Layout(self.shape, dtype, self.strides, str(self.device))

    @property
    def is_static(self) -> bool:
        return is_static(*self.shape, *self.strides)

    def at(self, symbols: Sequence[Size]) -> "TensorSpec":
        """With these values for the symbols."""
        return TensorSpec.from_layout(self.layout.at(symbols))

    def empty(self, device: torch.device | str | None = None) -> torch.Tensor:
        device = device or self.device
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def __str__(self) -> str:
        return str(self.layout)


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    """Where the tensor starts and ends in its storage."""
    length = span(tensor.shape, tensor.stride())
    start = int(tensor.storage_offset()) * tensor.element_size()
    return start, start + length * tensor.element_size()


def allocate(nbytes: int) -> torch.Tensor:
    """`memory.aligned_bytes` as a tensor."""
    return torch.from_numpy(aligned_bytes(nbytes)) if nbytes else torch.empty(0, dtype=torch.uint8)
