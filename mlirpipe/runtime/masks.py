"""What a program reads from an attention mask before it runs the attention."""

import torch

_NEGLIGIBLE = 1e30
"""A bias so far below its row's greatest gives a weight of zero, whatever the scores are."""


def visible_keys(mask: torch.Tensor) -> int:
    """How many keys there are up to the last one that any query attends to. At least 1."""
    if mask.is_floating_point():
        # A row that is all `finfo.min` hides nothing, and attends to every key alike.
        wide = mask if mask.dtype == torch.float64 else mask.float()
        mask = ~((wide < wide.amax(-1, keepdim=True) - _NEGLIGIBLE) | wide.isneginf())
    rows = mask.numpy()
    seen = rows.any(axis=tuple(range(rows.ndim - 1))).nonzero()[0]
    return int(seen[-1]) + 1 if len(seen) else 1
