"""Sorting short rows, and the ops that pick from a sorted row."""

import math

import torch
from torch import Tensor

from mlirpipe.import_.decompositions.reductions import combiner, first_true, reduce
from mlirpipe.import_.decompositions.table import axis, decomposes, widen, with_size
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.linalg.primitives import aten
from mlirpipe.import_.sizes.sym_numbers import affordable, surely
from mlirpipe.import_.sizes.symbols import Unsupported

_LONGEST_ROW = 128
_FEW = 4
"""Up to so many of the greatest elements are found one by one, in a row of any length."""


def _stable_sort(tensor: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    """Finds each element's rank by comparing it with all the others. NaN is the greatest."""
    if surely(tensor.numel() <= 1):
        return p.same(tensor), p.full(tensor.shape, 0, torch.int64)
    dim, rank = axis(dim, tensor), tensor.dim() + 1
    size = tensor.shape[dim]
    if not affordable(size <= _LONGEST_ROW):
        raise Unsupported(f"PyTorch is faster at sorting more than {_LONGEST_ROW} elements")

    def precedes(left: Tensor, right: Tensor) -> Tensor:
        left, right = (right, left) if descending else (left, right)
        return (left < right) | (right.isnan() & ~left.isnan())

    item, other = tensor.unsqueeze(dim + 1), tensor.unsqueeze(dim)
    place = p.positions(size, dim, rank)
    earlier = p.positions(size, dim + 1, rank) < place
    ranks = (precedes(other, item) | (earlier & ~precedes(item, other))).sum(dim + 1)
    index = p.reshape(first_true(ranks.unsqueeze(dim) == place, dim + 1), tensor.shape)
    return p.lookup(tensor, with_size(range(tensor.dim()), dim, index), tensor.shape), index


def _without_indices(values: Tensor) -> tuple[Tensor, Tensor]:
    reason = "its indices are used, and only PyTorch knows its own order for equal elements"
    return values, p.refused(values.shape, torch.int64, reason)


@decomposes(aten.sort.stable)
def sort(
    tensor: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> tuple[Tensor, Tensor]:
    values, index = _stable_sort(tensor, dim, descending)
    return (values, index) if stable else _without_indices(values)


@decomposes(aten.sort.default)
def unstable_sort(tensor: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    return sort(tensor, stable=False, dim=dim, descending=descending)


def _extremes(tensor: Tensor, count: int, dim: int, largest: bool) -> Tensor:
    """One reduction finds each value, and another its first place, which the next one skips."""
    kind, rest = "max" if largest else "min", widen(tensor)
    p.require(tensor.shape[dim] >= count)
    neutral, places = combiner(kind, rest.dtype)[1], p.positions(rest.shape[dim], dim, rest.dim())
    puts_nan_last = tensor.is_floating_point() and not largest
    rest = torch.where(rest.isnan(), neutral, rest) if puts_nan_last else rest
    found = []
    for _ in range(count):
        found.append(reduce(kind, rest, [dim]))
        rest = torch.where(
            places == first_true((rest == found[-1]) | rest.isnan(), dim), neutral, rest
        )
    values = torch.cat(found, dim)
    if puts_nan_last:
        numbers = (~tensor.isnan()).sum(dim, keepdim=True)
        values = torch.where(p.positions(count, dim, rest.dim()) < numbers, values, math.nan)
    return p.cast(values, tensor.dtype)


@decomposes(aten.topk.default)
def topk(
    tensor: Tensor, count: int, dim: int = -1, largest: bool = True, in_order: bool = True
) -> tuple[Tensor, Tensor]:
    if not in_order:
        raise Unsupported("only PyTorch knows the order in which it returns unsorted elements")
    if tensor.dim() and not p.is_empty(tensor) and isinstance(count, int) and 0 < count <= _FEW:
        return _without_indices(_extremes(tensor, count, axis(dim, tensor), largest))
    values = _stable_sort(tensor, dim, largest)[0]
    return _without_indices(values.narrow(dim, 0, count) if tensor.dim() else values)


@decomposes(aten.median.default)
def median(tensor: Tensor) -> Tensor:
    """The lower of the two middle elements, or NaN if there is one."""
    if p.is_empty(tensor):
        raise Unsupported("it reads a tensor with no elements")
    values = _stable_sort(tensor.flatten(), 0, False)[0]
    return torch.where(values[-1].isnan(), values[-1], values[(tensor.numel() - 1) // 2])
