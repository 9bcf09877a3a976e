"""Scaled dot-product attention: bmm, scale, mask, softmax, bmm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mlirpipe.import_.decompositions.contractions import batch_product, linear
from mlirpipe.import_.decompositions.reductions import reduce
from mlirpipe.import_.decompositions.table import decomposes, widen
from mlirpipe.import_.decompositions.training import dropout_mask
from mlirpipe.import_.linalg import primitives as p
from mlirpipe.import_.linalg.primitives import aten
from mlirpipe.import_.sizes.sym_numbers import surely
from mlirpipe.import_.sizes.symbols import Unsupported
from mlirpipe.runtime.torch import training

_PADDING_MASK = 1


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared.repeat_interleave(query.shape[-3] // shared.shape[-3], -3)


def _is_one_query_of_a_group(query: Tensor, key: Tensor, value: Tensor) -> bool:
    is_grouped = surely(query.shape[-3] > key.shape[-3]) and surely(
        key.shape[-3] == value.shape[-3]
    )
    return is_grouped and surely(query.shape[-2] == 1)


def _factor(query: Tensor, scale: float | None) -> float:
    return 1 / torch._sym_sqrt(torch.sym_float(query.shape[-1])) if scale is None else scale


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = batch_product(widen(query), widen(key.mT)) * _factor(query, scale)
    if is_causal:
        queries, keys = scores.shape[-2:]
        scores = torch.where(p.iota(keys) <= p.iota(queries)[:, None], scores, -math.inf)
    if mask is None:
        return scores
    if mask.dtype == torch.bool:
        return torch.where(mask, scores, -math.inf)
    return scores + p.cast(mask, scores.dtype)


def _dropped(weights: Tensor, seed: Tensor | None, rate: float) -> Tensor:
    if seed is None:
        return weights
    return weights * torch.where(dropout_mask(seed, weights.shape, rate), 1 / (1 - rate), 0.0)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    may_hide_rows: bool = True,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The result, and each row's log-sum-exp for the backward pass.

    `may_hide_rows` is False when the mask is known to leave each query some key to look at.
    """
    if dropout_p and seed is None:
        raise Unsupported("its dropout draws from PyTorch's random number generator")
    p.require(key.shape[-2] > 0 and not p.is_empty(key), "it reads a tensor with no elements")
    if enable_gqa and not is_causal and _is_one_query_of_a_group(query, key, value):
        # The heads of a group are then the rows of one product, which reads each key once.
        def as_rows(tensor: Tensor) -> Tensor:
            is_shared = tensor.dim() < 3 or surely(tensor.shape[-3] == 1)
            return tensor if is_shared else tensor.squeeze(-2).unflatten(-2, (key.shape[-3], -1))

        rows = as_rows(query), key, value, None if attn_mask is None else as_rows(attn_mask)
        result, log_totals = attend(
            *rows, dropout_p, scale=scale, may_hide_rows=may_hide_rows, seed=seed
        )
        return result.flatten(-3, -2).unsqueeze(-2), log_totals.flatten(-2).unsqueeze(-1)
    if enable_gqa:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    scores = _scores(query, key, attn_mask, is_causal, scale)
    last = [scores.dim() - 1]
    peak = reduce("max", scores, last)
    guarded = attn_mask is not None and may_hide_rows
    if guarded:  # A row with every key hidden gives zeros in eager, not NaN.
        peak = torch.where(peak == -math.inf, 0, peak)
    weights = (scores - peak).exp()
    total = reduce("sum", weights, last)
    if guarded:
        total = torch.where(total == 0, 1, total)
    # Rounding the weights to the inputs' dtype, as eager's fused kernels do, suits tensor cores.
    weights = p.cast(_dropped(weights / total, seed, dropout_p), query.dtype)
    result = p.cast(batch_product(widen(weights), widen(value)), query.dtype)
    return result, (peak + total.log()).squeeze(-1)


@decomposes(aten.scaled_dot_product_attention)
def attention(*args: Any, **options: Any) -> Tensor:
    return attend(*args, **options)[0]


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu)
def fused_cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    return attend(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa=True, **options)


CUDA_ATTENTION = (
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
"""Their results but the first are for their own backward ops, so in training they fall back."""


@decomposes(CUDA_ATTENTION[0])
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    _returns_debug_mask: bool = False,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    if is_causal and query.shape[-2] != key.shape[-2]:
        raise Unsupported("its causal mask ends at the last key, and it has more keys than queries")
    return fused_cpu_attention(query, key, value, dropout_p, is_causal, **options)[0], *[None] * 8


@decomposes(*CUDA_ATTENTION[1:])
def biased_cuda_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    _computes_log_totals: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    _returns_debug_mask: bool = False,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    arguments = query, key, value, attn_bias, dropout_p, is_causal
    return attend(*arguments, enable_gqa=True, **options)[0], *[None] * 8


@decomposes(training.ATTENTION)
def seeded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    rate: float,
    is_causal: bool,
    scale: float | None,
    _order: Sequence[int],
) -> tuple[Tensor, Tensor]:
    return attend(query, key, value, mask, rate, is_causal, scale=scale, enable_gqa=True, seed=seed)


@decomposes(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def fused_cpu_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_totals: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    operands = gradient, query, key, value, attn_mask, None, result, log_totals
    return attention_backward(*operands, dropout_p, is_causal, scale, is_mask_learnt=False)[:3]


@decomposes(training.ATTENTION_BACKWARD)
def attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    result: Tensor,
    log_totals: Tensor,
    rate: float,
    is_causal: bool,
    scale: float | None,
    is_mask_learnt: bool,
) -> tuple[Tensor, ...]:
    keys, values = widen(_for_each_head(key, query)), widen(_for_each_head(value, query))
    weights = (_scores(query, keys, mask, is_causal, scale) - log_totals[..., None]).exp()
    gradient = widen(gradient)
    expected = (gradient * widen(result)).sum(-1, keepdim=True)
    of_scores = weights * (_dropped(batch_product(gradient, values.mT), seed, rate) - expected)
    of_mask = p.full([0], 0, query.dtype)
    if mask is not None and is_mask_learnt:
        of_mask = p.cast(of_scores.sum_to_size(mask.shape), mask.dtype)
    weights, of_scores = _dropped(weights, seed, rate), of_scores * _factor(query, scale)
    # As in the forward pass, and in eager, each product's operands have the inputs' dtype.
    weights, of_scores = (widen(p.cast(each, query.dtype)) for each in (weights, of_scores))
    of_shared = batch_product(of_scores.mT, widen(query)), batch_product(weights.mT, gradient)
    summed = (part.unflatten(1, (key.shape[1], -1)).sum(2) for part in of_shared)
    found = (p.cast(part, query.dtype) for part in (batch_product(of_scores, keys), *summed))
    return *found, of_mask


@decomposes(aten._native_multi_head_attention.default)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The fast path of `nn.MultiheadAttention`. Its mask hides wherever it is not zero."""
    projections = zip(
        (query, key, value), in_weight.split(width), in_bias.split(width), strict=True
    )
    query, key, value = (
        linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in projections
    )
    if mask is not None:
        mask = mask[:, None, None] == 0 if mask_type == _PADDING_MASK else mask == 0
    mixed = attend(query, key, value, mask, may_hide_rows=False)[0]
    result = linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, None
    weights = _scores(query, key, mask, False, None).softmax(-1)
    return result, p.cast(weights.mean(1) if average_weights else weights, result.dtype)


@decomposes(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(tensor: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""
    projections, (use_gelu, norm_first, eps) = rest[:4], rest[4:7]
    first_norm, second_norm, up, down = (rest[start : start + 2] for start in range(7, 15, 2))
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attention_part(x: Tensor) -> Tensor:
        arguments: Any = (x, x, x, width, heads, *projections, mask, False, False, mask_type)
        return multi_head_attention(*arguments)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return linear((functional.gelu if use_gelu else functional.relu)(linear(x, *up)), *down)

    for part, norm in ((attention_part, first_norm), (feed_forward, second_norm)):
        if norm_first:
            tensor = tensor + part(functional.layer_norm(tensor, [width], *norm, eps))
        else:
            tensor = functional.layer_norm(tensor + part(tensor), [width], *norm, eps)
    return tensor
