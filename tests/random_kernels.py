"""Draws shapes, dtypes and knob values for each family of kernels, and judges the results."""

import copy
import os

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from mlirpipe.compiler.building import KernelBuilder
from mlirpipe.schedule.choices import InfeasibleError

DRAWS = int(os.environ.get("MLIRPIPE_TEST_DRAWS", 3))
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
LIMITS = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def randn(*shape, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(hash(shape) % 2**31))
    return values.to(dtype) if dtype.is_floating_point else (values * 20).to(dtype)


def widened(value):
    if isinstance(value, torch.nn.Module):
        return copy.deepcopy(value).double()
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def assert_matches(actual, model, args, limit=None):
    """No element is further from eager in f64 than a few roundings of the largest would put it."""
    with torch.no_grad():
        exact = widened(model)(*map(widened, args))
    for ours, truth in zip(pytree.tree_leaves(actual), pytree.tree_leaves(exact), strict=True):
        if not ours.is_floating_point():
            assert torch.equal(ours, truth)
            continue
        scale = truth.nan_to_num(0, 0, 0).abs().max().item()
        tolerance = 2 * (limit or LIMITS[ours.dtype]) * scale
        torch.testing.assert_close(ours.double(), truth, rtol=0, atol=tolerance, equal_nan=True)


def choose_at_random(monkeypatch, rng, **fixed):
    """Until the test ends, each kernel is built with any feasible setting of its knobs."""

    def build(builder, source, _choices):
        while True:
            try:
                knobs = builder.decide(
                    source, {}, lambda name, options, _: fixed.get(name, rng.choice(options))
                )
            except InfeasibleError:
                continue
            choices = {knob.name: knob.selected for knob in knobs}
            print(source.name, choices)
            return builder.start(source, choices)

    monkeypatch.setattr(KernelBuilder, "start_cached", build)


def size(rng, most):
    """Half of them suit wide accesses."""
    return rng.randint(1, most) if rng.random() < 0.5 else 8 * rng.randint(1, most // 8)


def elementwise(rng):
    dtype = rng.choice((*FLOATS, torch.float64, torch.int8, torch.int64))
    shape = rng.randint(1, 3), size(rng, 100), size(rng, 100)
    model = rng.choice(
        [
            lambda x, y: torch.maximum(x, y) + y,
            lambda x, y: (x + y).transpose(1, 2).contiguous(),
            lambda x, y: x.permute(2, 0, 1).contiguous() > 0,
            lambda x, y: torch.cat([x, x[..., : shape[2] // 2 + 1], x], -1),
            lambda x, y: F.pad(x, (8, 3, 1, 0)),
            lambda x, y: x.flip(1)[..., ::2] + 1,
        ]
    )
    return model, (randn(*shape, dtype=dtype), randn(shape[2], dtype=dtype))


def rows(rng):
    dtype = rng.choice((*FLOATS, torch.float64))
    shape, dim = (
        (rng.randint(1, 3), size(rng, 40), size(rng, rng.choice((40, 2500)))),
        rng.choice((1, 2)),
    )
    model = rng.choice(
        [
            lambda x: x.softmax(dim),
            lambda x: x.log_softmax(dim),
            lambda x: F.layer_norm(x, shape[dim:]),
            lambda x: F.rms_norm(x, shape[2:], eps=1e-5),
            lambda x: x.abs().sum(dim),
            lambda x: x.amax((0, dim)),
            lambda x: (x > 0).sum(dim),
            lambda x: (x > 3).any(dim),
            lambda x: x.argmax(dim),
        ]
    )
    return model, (randn(*shape, dtype=dtype),)


def matmul(rng):
    dtype = rng.choice((*FLOATS, *FLOATS, torch.float64, torch.int32))
    batch, m, n, k = rng.randint(1, 2), size(rng, 150), size(rng, 150), size(rng, 300)
    turned = [rng.random() < 0.5 for _ in range(2)]
    left = randn(batch, *((k, m) if turned[0] else (m, k)), dtype=dtype)
    right = randn(batch, *((n, k) if turned[1] else (k, n)), dtype=dtype)

    def model(a, b, bias):
        return ((a.mT if turned[0] else a) @ (b.mT if turned[1] else b) + bias).relu()

    return model, (left, right, randn(n, dtype=dtype))


def convolution(rng):
    dtype, groups = rng.choice(FLOATS), rng.choice((1, 1, 2))
    channels = [groups * size(rng, 24) for _ in range(3)]
    window = {"stride": rng.randint(1, 2), "padding": rng.randint(0, 2), "groups": groups}
    model = nn.Sequential(
        nn.Conv2d(*channels[:2], rng.choice((1, 3)), padding=1),
        nn.Conv2d(*channels[1:], (rng.randint(1, 3), 3), dilation=rng.randint(1, 2), **window),
    )
    image = randn(rng.randint(1, 2), channels[0], 5 + size(rng, 8), 5 + size(rng, 8), dtype=dtype)
    return model.to(dtype), (image,)


def attention(rng):
    dtype, heads, shared = rng.choice(FLOATS), rng.randint(1, 2), rng.randint(1, 2)
    queries, keys, key_size, value_size = (
        size(rng, 100),
        1 + size(rng, 150),
        size(rng, 80),
        size(rng, 80),
    )
    shapes = (heads * shared, queries, key_size), (heads, keys, key_size), (heads, keys, value_size)
    masking = rng.choice(("none", "causal", "mask"))
    mask = randn(queries, keys) > 0
    mask[0] = False

    def model(q, k, v, mask):
        options = {"is_causal": masking == "causal", "enable_gqa": True}
        return F.scaled_dot_product_attention(
            q, k, v, mask if masking == "mask" else None, **options
        )

    return model, (*(randn(1, *shape, dtype=dtype) for shape in shapes), mask)


FAMILIES = [elementwise, rows, matmul, convolution, attention]
