"""Dropout and attention as a GPU trains with them: functions of a seed, with no hidden state.

A backward pass, or a checkpoint, so finds the mask again without storing it. Kernels compute these
ops. The code here runs only if one falls back, and gives the same masks.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

SEED_RANGE = (-(2**63), 2**63 - 1)
SPLITMIX_STEP = 0x9E3779B97F4A7C15 - 2**64
SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
"""A shift and a factor each, as signed words."""
DRAWN_BITS = 31
"""The top bits of a word, which SplitMix64's last step leaves as they are. So it is left out."""


def draw_seeds(count: int, device: torch.device) -> tuple[Tensor, ...]:
    """One draw from the device's generator. The seeds lie 16 bytes apart, as a plan's inputs do."""
    return torch.randint(*SEED_RANGE, (count, 2), device=device)[:, 0].unbind()


def least_kept(rate: float) -> int:
    return round(rate * 2**DRAWN_BITS)


def _shifted(words: Tensor, bits: int) -> Tensor:
    return (words >> bits) & (2 ** (64 - bits) - 1)


@torch.library.custom_op("mlirpipe::dropout_mask", mutates_args=())
def dropout_mask(seed: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    """The elements to keep. In row-major order, each takes the next number of SplitMix64."""
    words = torch.arange(math.prod(shape), device=seed.device) * SPLITMIX_STEP + seed
    for shift, factor in SPLITMIX_ROUNDS:
        words = (words ^ _shifted(words, shift)) * factor
    return (_shifted(words, 64 - DRAWN_BITS) >= least_kept(rate)).reshape(shape)


@dropout_mask.register_fake
def _empty_mask(seed: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    return seed.new_empty(shape, dtype=torch.bool)


def suits_attention(query: Any, key: Any, value: Any, is_grouped: bool) -> bool:
    """Whether `attention` takes operands of these shapes and dtypes."""
    shapes = [each.shape for each in (query, key, value)]
    if any(len(shape) != 4 or 0 in shape for shape in shapes) or query.dtype == torch.float64:
        return False
    has_heads = is_grouped or query.shape[1] == key.shape[1]
    return has_heads and query.shape[0] == key.shape[0] and key.shape[:2] == value.shape[:2]


@torch.library.custom_op("mlirpipe::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    rate: float,
    is_causal: bool,
    scale: float | None,
    order: Sequence[int],
) -> tuple[Tensor, Tensor]:
    """The result, whose dims lie in memory in that `order`, and each row's log-sum-exp."""
    result, log_totals = _empty_results(query, key, value, order)
    with torch.autocast(query.device.type, enabled=False):
        scores = _scores(query, key, mask, is_causal, scale)
        log_totals.copy_(scores.logsumexp(-1))
        log_totals.masked_fill_(log_totals.isneginf(), 0)
        weights = torch._safe_softmax(scores, -1) * _dropout_factors(seed, scores, rate)
        return result.copy_(weights @ _for_each_head(value, query)), log_totals


@attention.register_fake
def _empty_results(query: Tensor, _key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    shape, like = query.shape[:-1], {"dtype": query.dtype, "device": query.device}
    result = torch.empty_permuted((*shape, value.shape[-1]), rest[-1], **like)
    return result, query.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("mlirpipe::attention_backward", mutates_args=())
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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the queries, keys, values and mask. The last is empty unless learnt."""
    found = _empty_gradients(gradient, query, key, value, mask, is_mask_learnt)
    with torch.autocast(query.device.type, enabled=False):
        weights = (_scores(query, key, mask, is_causal, scale) - log_totals[..., None]).exp()
        factors, gradient = _dropout_factors(seed, weights, rate), gradient.float()
        of_weights = gradient @ _for_each_head(value, query).mT * factors
        of_scores = weights * (of_weights - (gradient * result).sum(-1, keepdim=True))
        of_dots = of_scores * _scale(query, scale)
        found[0].copy_(of_dots @ _for_each_head(key, query))
        of_shared = of_dots.mT @ query.float(), (weights * factors).mT @ gradient
        for total, part in zip(found[1:3], of_shared, strict=True):
            total.copy_(part.unflatten(1, (key.shape[1], -1)).sum(2))
    if is_mask_learnt:
        found[3].copy_(of_scores.sum_to_size(found[3].shape))
    return found


@attention_backward.register_fake
def _empty_gradients(
    _gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Any, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    of_mask = mask.new_empty(mask.shape) if rest[-1] else query.new_empty(0)
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value), of_mask


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[5:8]


def _differentiate(ctx: Any, gradient: Tensor, _of_log_totals: None) -> tuple[Tensor | None, ...]:
    is_mask_learnt = ctx.needs_input_grad[3]
    *found, of_mask = attention_backward(gradient, *ctx.saved_tensors, *ctx.options, is_mask_learnt)
    return *found, of_mask if is_mask_learnt else None, *[None] * 5


attention.register_autograd(_differentiate, setup_context=_save)

DROPOUT_MASK = torch.ops.mlirpipe.dropout_mask.default
ATTENTION = torch.ops.mlirpipe.attention.default
ATTENTION_BACKWARD = torch.ops.mlirpipe.attention_backward.default
TRAINING_OPS = (DROPOUT_MASK, ATTENTION, ATTENTION_BACKWARD)


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared.float().repeat_interleave(query.shape[1] // shared.shape[1], 1)


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = query.float() @ _for_each_head(key, query).mT * _scale(query, scale)
    if is_causal:
        scores = scores.where(
            scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf
        )
    if mask is None:
        return scores
    return scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def _dropout_factors(seed: Tensor | None, weights: Tensor, rate: float) -> Tensor | float:
    return 1.0 if seed is None else dropout_mask(seed, weights.shape, rate).float() / (1 - rate)
