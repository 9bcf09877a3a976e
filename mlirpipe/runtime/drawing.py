"""The random numbers that a program draws for its kernels."""

from collections.abc import Sequence

import torch


def kept_by_dropout(shape: Sequence[int], strides: Sequence[int], share: float) -> torch.Tensor:
    """The elements that eager's dropout on the CPU would keep, given the generator's state."""
    return torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu").bernoulli_(share)
