"""Lets transformers build a `BlockMask` from a padding mask in a trace."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import is_fake


def keeping_padding_masks() -> AbstractContextManager[Any]:
    """It reads the mask's values to drop one that hides nothing. Keeping it is always right."""
    module = sys.modules.get("transformers.masking_utils")
    if (hides_nothing := getattr(module, "fast_all", None)) is None:
        return nullcontext()

    def is_known_to_hide_nothing(mask: torch.Tensor) -> Any:
        return False if is_fake(mask) else hides_nothing(mask)

    return patch.object(module, "fast_all", is_known_to_hide_nothing)
