"""The ops of a mixture of experts: rows that are sorted by expert, each times its own matrix."""

import torch
from torch import Tensor

from mlirpipe.import_.decompositions.contractions import batch_product
from mlirpipe.import_.decompositions.table import BY_NAME, decomposes, widen
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.linalg.primitives import aten
from mlirpipe.import_.sizes.sym_numbers import surely
from mlirpipe.import_.sizes.symbols import Unsupported

_FEW_ROWS, _MANY_ROWS = 4, 48
"""In a block. A few cost no more time than reading their matrix, and many hide it altogether."""
_BLOCKS_IN_A_GROUP = 4
"""At least, on average, for blocks of more than a few rows. Each group may waste almost one."""


@decomposes(aten._grouped_mm.default)
def grouped_product(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    p.require(bias is None, "PyTorch takes no bias for it")
    p.require(not p.is_empty(left) and not p.is_empty(right), "it reads a tensor with no elements")
    if offs is None:
        result = batch_product(widen(left), widen(right))
    elif right.dim() == 3:
        result = _by_rows(left, right, offs)
    elif left.dim() == 3:
        result = _by_rows(right.mT, left.mT, offs).mT
    else:
        raise Unsupported("its groups cut the summed dimension, which PyTorch does faster")
    return p.cast(result, out_dtype or left.dtype)


# PyTorch can trace its own op only in bfloat16, so for other dtypes transformers calls this.
BY_NAME["transformers::grouped_mm_fallback"] = grouped_product


def _by_rows(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each group is padded to whole blocks of rows, and each block picks its matrix."""
    (count, depth), (groups, _, width) = rows.shape, matrices.shape
    numbers, places = p.iota(groups), p.iota(count)
    # PyTorch leaves the rows after the last group undefined, so they may as well join it.
    ends = torch.where(numbers == groups - 1, count, p.cast(ends, torch.int64))
    group, height = _holding(places, ends), _height(count, groups)
    if height == 1:
        return _products(rows[:, None], matrices, group)[:, 0]
    starts = torch.where(numbers == 0, 0, _at(ends, numbers - 1))
    needed = (ends - starts + height - 1) // height
    block_ends = (needed * (numbers <= numbers[:, None])).sum(1)
    padding_before = (block_ends - needed) * height - starts
    blocks = (count + torch.sym_min(count, groups) * (height - 1)) // height
    owners = _holding(p.iota(blocks), block_ends)
    sources = p.iota(blocks * height).view(blocks, height) - _at(padding_before, owners)[:, None]
    padded = p.lookup(rows, [sources.clamp(0, count - 1)[..., None], 2], [blocks, height, depth])
    results = _products(padded, matrices, owners).flatten(0, 1)
    place = (places + _at(padding_before, group)).clamp(0, blocks * height - 1)
    return p.lookup(results, [place[:, None], 1], [count, width])


def _height(count: int, groups: int) -> int:
    """The rows of a block. With few rows to a group, padding them would spare no reading."""
    if surely(count <= 2 * groups):
        return 1
    taller = range(_MANY_ROWS, _FEW_ROWS, -_FEW_ROWS)
    return next((n for n in taller if surely(count >= _BLOCKS_IN_A_GROUP * n * groups)), _FEW_ROWS)


def _holding(places: Tensor, ends: Tensor) -> Tensor:
    """For each place, the number of the range that it is in."""
    return (places[:, None] >= ends).sum(1).clamp(max=ends.shape[0] - 1)


def _at(vector: Tensor, places: Tensor) -> Tensor:
    return p.lookup(vector, [places.clamp(0, vector.shape[0] - 1)], places.shape)


def _products(blocks: Tensor, matrices: Tensor, owners: Tensor) -> Tensor:
    chosen = p.lookup(
        matrices, [owners[:, None, None], 1, 2], [owners.shape[0], *matrices.shape[1:]]
    )
    return batch_product(widen(blocks), widen(chosen))
