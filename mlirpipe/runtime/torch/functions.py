"""Functions that programs call as they call PyTorch's ops. Saved programs know them by name."""

from collections.abc import Sequence

import torch


def kept_by_dropout(shape: Sequence[int], strides: Sequence[int], share: float) -> torch.Tensor:
    """The elements that eager's dropout on the CPU would keep, given the generator's state."""
    return torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu").bernoulli_(share)


def visible_keys(mask: torch.Tensor) -> int:
    """For saved programs of version 2: the keys up to the last that any query attends to."""
    if mask.is_floating_point():
        # A row that is all `finfo.min` hides nothing, and attends to every key alike.
        wide = mask if mask.dtype == torch.float64 else mask.float()
        mask = ~((wide < wide.amax(-1, keepdim=True) - 1e30) | wide.isneginf())
    rows = mask.numpy()
    seen = rows.any(axis=tuple(range(rows.ndim - 1))).nonzero()[0]
    return int(seen[-1]) + 1 if len(seen) else 1
