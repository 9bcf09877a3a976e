"""`flex_attention`: attention whose scores and mask are functions of single positions.

Those functions become the epilogue of the first product, so the kernel is the usual one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from mlirpipe.import_.decompositions.contractions import batch_product
from mlirpipe.import_.decompositions.reductions import reduce
from mlirpipe.import_.decompositions.table import widen
from mlirpipe.import_.linalg import linalg_ops
from mlirpipe.import_.linalg import primitives as p

HIDDEN, PARTIAL, FULL = range(3)
"""The states of a block. Only in a partial one does `mask_mod` decide what is visible."""
_BATCH, _HEAD, _QUERY, _KEY = _ALL = tuple(range(4))

Function = Callable[[Callable[..., Any], Sequence[Any]], Any]
"""A traced `score_mod` or `mask_mod`. It takes what calls each of its ops, and its arguments."""


@dataclass(frozen=True)
class _Varying:
    """A value for each position along `dims` of the scores. Those dims come first in `tensor`."""

    tensor: Tensor
    dims: tuple[int, ...]


class _Scores:
    """Runs a function of one score for all of them."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = shape
        self.positions = [_Varying(p.iota(size), (dim,)) for dim, size in enumerate(shape)]

    def map(self, function: Function, *args: Any) -> Tensor:
        result = self.along(_ALL, function(self._call, args))
        p.require(result.dim() == len(_ALL), "its function gives several values for one score")
        return result

    def along(self, dims: tuple[int, ...], value: _Varying | Tensor) -> Tensor:
        value = value if isinstance(value, _Varying) else _Varying(value, ())
        own = value.tensor.shape[len(value.dims) :]
        spaced = [self.shape[dim] if dim in value.dims else 1 for dim in dims]
        whole = [self.shape[dim] for dim in dims]
        return p.expand(p.reshape(value.tensor, [*spaced, *own]), [*whole, *own])

    def _call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        dims = tuple(sorted({d for x in leaves if isinstance(x, _Varying) for d in x.dims}))
        if not dims:
            return op(*args, **kwargs)
        # Fusion stores what heads or batches share, which for each query and key is too much.
        dims = _ALL if _QUERY in dims and _KEY in dims else dims
        places = [n for n, leaf in enumerate(leaves) if _is_mapped(leaf)]
        tensors = [self.along(dims, leaves[place]) for place in places]

        def call(*operands: Tensor) -> Any:
            given = dict(zip(places, operands, strict=True))
            filled = [given.get(place, leaf) for place, leaf in enumerate(leaves)]
            args, kwargs = pytree.tree_unflatten(filled, structure)
            return op(*args, **kwargs)

        has_scalars = all(t.dim() == len(dims) for t in tensors)
        has_scalars &= not any(torch.is_tensor(leaf) and leaf.dim() for leaf in leaves)
        if not (has_scalars and torch.Tag.pointwise in getattr(op, "tags", ())):
            for _ in dims:
                call = torch.vmap(call)
        return pytree.tree_map_only(Tensor, lambda t: _Varying(t, dims), call(*tensors))


def _is_mapped(operand: Any) -> bool:
    """A captured scalar is spread too, so that it counts in type promotion as the others do."""
    return isinstance(operand, _Varying) or (torch.is_tensor(operand) and not operand.dim())


def _states(blocks: Tensor, sides: Sequence[int], shape: Sequence[int]) -> Tensor:
    """The state of the block that each score lies in."""
    batch, head, query, key = (p.positions(size, dim, len(shape)) for dim, size in enumerate(shape))
    blocks = p.reshape(blocks, [1] * (len(shape) - blocks.dim()) + [*blocks.shape])
    shared = [
        place if p.same_shape([size], [own]) else _on_indices("arith.remsi", place, size)
        for place, size, own in zip((batch, head), blocks.shape, shape, strict=False)
    ]
    row, column = map(_on_indices, ["arith.divsi"] * 2, (query, key), sides)
    return p.lookup(blocks, [*shared, row, column], shape)


def _on_indices(name: str, places: Tensor, size: int) -> Tensor:
    """With none of the checks of `//` and `%`, it stays index arithmetic for kernels to follow."""
    operands = name, places, p.full(places.shape, size, places.dtype)
    return p.emit(linalg_ops.scalar_op, *operands, shape=places.shape, dtype=places.dtype)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function,
    block_mask: tuple[Tensor | None, int, int, Function],
    scale: float,
    _kernel_options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log-sum-exp and maximum, which PyTorch keeps in base 2.

    `block_mask` is the state of each block, the sides of a block, and `mask_mod`.
    """
    blocks, *sides, mask_mod = block_mask
    p.require(key.shape[-2] > 0 and not p.is_empty(key), "it reads a tensor with no elements")
    key, value = (
        shared.repeat_interleave(query.shape[_HEAD] // shared.shape[_HEAD], _HEAD)
        for shared in (key, value)
    )
    scores = batch_product(widen(query), widen(key.mT)) * scale
    each = _Scores(scores.shape)
    visible = each.map(mask_mod, *each.positions, *mask_captures)
    if blocks is not None:
        states = _states(blocks, sides, scores.shape)
        visible = (states == FULL) | ((states == PARTIAL) & visible)
    modified = each.map(score_mod, _Varying(scores, _ALL), *each.positions, *score_captures)
    scores = torch.where(visible, p.cast(modified, scores.dtype), -math.inf)
    peak = reduce("max", scores, [_KEY])
    shift = torch.where(peak == -math.inf, 0, peak)  # A row with every key hidden gives zeros.
    weights = (scores - shift).exp()
    total = reduce("sum", weights, [_KEY])
    # No real sum is infinite, so this also tells a hidden row, with no other result of the kernel.
    total = torch.where(total == 0, math.inf, total)
    weights = p.cast(weights / total, query.dtype)
    result = p.cast(batch_product(widen(weights), widen(p.cast(value, query.dtype))), query.dtype)
    rows = (torch.where(total == math.inf, -math.inf, x) for x in (shift + total.log(), shift))
    log_total, peak = (row.squeeze(_KEY) / math.log(2) for row in rows)
    return result, log_total, peak
