"""Eager PyTorch with the masks that a GPU target's dropout draws on CPU tensors."""

import math
from contextlib import contextmanager
from unittest import mock

import torch
from torch.nn import functional as F

from mlirpipe.runtime.torch.training import draw_seeds, dropout_mask


def _masked(tensor, rate, shape):
    (seed,) = draw_seeds(1, tensor.device)  # The CPU draws the same one by one as all at once.
    return tensor * dropout_mask(seed, shape, rate) / (1 - rate)


def _dropout(tensor, p=0.5, training=True, inplace=False):
    return _masked(tensor, p, tensor.shape) if training and p else tensor


def _dropout2d(tensor, p=0.5, training=True, inplace=False):
    return _masked(tensor, p, (*tensor.shape[:2], 1, 1)) if training and p else tensor


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (options.get("scale") or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        is_bias = attn_mask.is_floating_point()
        scores = scores + attn_mask if is_bias else scores.where(attn_mask, -math.inf)
    return _dropout(torch._safe_softmax(scores, -1), dropout_p) @ value


@contextmanager
def drawing_as_a_gpu():
    functions = {"dropout": _dropout, "dropout2d": _dropout2d}
    with mock.patch.multiple(F, scaled_dot_product_attention=_attention, **functions):
        yield
