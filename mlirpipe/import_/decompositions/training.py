"""Ops that only training has: dropout, the gradient of a loss, and optimisers' `_foreach_` ops."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlirpipe.import_.decompositions.indexing import select
from mlirpipe.import_.decompositions.table import decomposes
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.linalg.primitives import aten
from mlirpipe.runtime.torch import training

_MEAN = 1


@decomposes(training.DROPOUT_MASK)
def dropout_mask(seed: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    positions = p.reshape(p.iota(math.prod(shape)), shape)
    call: Any = (linalg_ops.dropout_mask, positions, seed, training.least_kept(rate))
    return p.emit(*call, shape=shape, dtype=torch.bool, computes=True)


@decomposes(aten.nll_loss_backward.default)
def nll_loss_backward(
    gradient: Tensor,
    tensor: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    """As a comparison, which its readers can recompute, and not as a scatter into zeros."""
    counts = target != ignored
    share = -gradient / total_weight if reduction == _MEAN else -gradient
    if weight is not None:
        share = share * select(weight, 0, torch.where(counts, target, 0), "target out of range")
    share, target = (x.unsqueeze(-1) for x in (torch.where(counts, share, 0), target))
    result = torch.where(p.iota(tensor.shape[-1]) == target, share, 0)
    return p.reshape(result, tensor.shape)


def _for_each(op: Callable[..., Tensor], *args: Any, **options: Any) -> list[Tensor]:
    """A list has an item for each call, and any other argument is for all."""
    count = next(len(arg) for arg in args if isinstance(arg, list))
    columns = (arg if isinstance(arg, list) else [arg] * count for arg in args)
    return [op(*row, **options) for row in zip(*columns, strict=True)]


def _with_value(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda tensor, first, second, value=1: op(tensor, first, second, value=value)


_OF_EACH: dict[str, Callable[..., Tensor]] = {
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda tensor, order=2, dtype=None: torch.linalg.vector_norm(
        tensor, order, dtype=dtype
    ),
}
for _name in (
    *("add", "sub", "mul", "div", "pow", "lerp", "clamp_min", "clamp_max", "copy", "zero", "max"),
    *("abs", "neg", "sign", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p"),
    *("sigmoid", "tanh", "floor", "ceil", "round", "trunc"),
):
    _OF_EACH[_name] = getattr(aten, _name)
for _name, _op in _OF_EACH.items():
    decomposes(getattr(aten, f"_foreach_{_name}"))(partial(_for_each, _op))
for _name in ("addcmul", "addcdiv"):
    _packet, _op = getattr(aten, f"_foreach_{_name}"), _with_value(getattr(aten, _name))
    decomposes(_packet.Scalar, _packet.ScalarList)(partial(_for_each, _op))
