"""Has AOTAutograd trace each resize, and each gradient of one, as one op.

It would otherwise apply PyTorch's decomposition, which picks other pixels than eager does and
whose gradient is a scatter. PyTorch's C++ code for the whole ops takes only fixed sizes, so what
it lacks for symbolic ones is lent to it meanwhile.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._prims_common import suggest_memory_format

from mlirpipe.import_.capture.patches.kernels import DECOMPOSING_KEYS, Kernels, lending
from mlirpipe.import_.decompositions.resizing import COMPILED_RESIZES, by_counts_or_factors

aten = torch.ops.aten


def keeping_resizes_whole() -> AbstractContextManager[None]:
    lent: Kernels = {}
    for name in COMPILED_RESIZES:
        op = getattr(aten, name)
        for key in DECOMPOSING_KEYS:
            lent[op.default, key] = None
            lent[op.vec, key] = partial(by_counts_or_factors, op.default)
    for name in (*COMPILED_RESIZES, "_upsample_bicubic2d_aa"):
        backward = getattr(aten, f"{name}_backward").default
        if DispatchKey.Meta not in backward.py_kernels:
            lent[backward, DispatchKey.Meta] = _empty_gradient
    return lending(lent)


def _empty_gradient(gradient: Tensor, _counts: Any, sizes: Sequence[int], *_: Any) -> Tensor:
    return gradient.new_empty(sizes).to(memory_format=suggest_memory_format(gradient))
