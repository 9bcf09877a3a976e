"""Spells the ops that route tokens to experts as comparisons, which compile at any size.

`compile` leaves their indices to PyTorch, since only PyTorch knows its order for equal elements. A
generator must run without PyTorch, so here the first of equal elements comes first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MOST_EXPERTS = 1024
"""Each is compared with all the others, so a longer row is left as the model wrote it."""


class ComparingRouters(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spelled = _SPELLINGS.get(func)
        result = spelled(*args, **kwargs or {}) if spelled else None
        return func(*args, **kwargs or {}) if result is None else result


def _first_in_order(row: Tensor, count: int, descending: bool) -> Tensor:
    """The indices of so many elements along the last dim."""
    places = torch.arange(row.shape[-1])
    item, other = row[..., None], row[..., None, :]
    precedes = other > item if descending else other < item
    ranks = (precedes | ((other == item) & (places < places[:, None]))).sum(-1)
    return torch.where(ranks[..., None, :] == torch.arange(count)[:, None], places, 0).amax(-1)


def _is_last(dim: int, tensor: Tensor) -> bool:
    return tensor.dim() > 0 and dim in (-1, tensor.dim() - 1)


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    length = input.shape[-1] if _is_last(dim, input) else None
    if type(length) is not int or length > _MOST_EXPERTS:
        return None
    indices = _first_in_order(input, k, largest)
    return torch.return_types.topk((input.gather(-1, indices), indices))


def _sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    if input.dim() != 1 or input.is_floating_point():
        return None
    indices = _first_in_order(input, input.shape[0], descending)
    return torch.return_types.sort((input.gather(0, indices), indices))


def _histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if min >= max or bins > _MOST_EXPERTS:
        return None
    values = input.flatten()
    places = ((values - min) * bins / (max - min)).floor().clamp(max=bins - 1)
    return ((places == torch.arange(bins)[:, None]) & (values <= max)).sum(1).to(input.dtype)


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    getattr(owner, function.__name__[1:]): function
    for function in (_topk, _sort, _histc)
    for owner in (torch, Tensor)
}
