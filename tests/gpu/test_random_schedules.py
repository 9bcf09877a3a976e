"""Draws shapes, dtypes and knob values for each mapping. The emulator must find no fault."""

import os
import random

import pytest
import torch
from emulated import assert_matches, randn
from gpu_models import run_with_reports
from torch import nn
from torch.nn import functional as F

import mlirpipe
from mlirpipe.compiler.building import KernelBuilder
from mlirpipe.passes.choices import InfeasibleError

DRAWS = int(os.environ.get("MLIRPIPE_TEST_DRAWS", 10))
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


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


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("family", [elementwise, rows, matmul, convolution, attention])
def test_any_feasible_schedule_is_right(family, seed, monkeypatch):
    rng = random.Random(f"{family.__name__} {seed}")

    def build_at_random(builder, source, _choices):
        knobs = builder.decide(source, {})
        while True:
            choices = {knob.name: rng.choice(knob.options) for knob in knobs}
            try:
                builder.decide(source, choices)
            except mlirpipe.Error as error:
                assert InfeasibleError in (type(error), type(error.__cause__))
                continue
            print(source.name, choices)
            return builder.build(source, choices)

    monkeypatch.setattr(KernelBuilder, "cached", build_at_random)
    model, args = family(rng)
    arch = rng.choice(("sm_80", "sm_86", "sm_90", "sm_120"))
    print(arch, [(arg.shape, arg.dtype) for arg in args])
    compiled = mlirpipe.compile(model, args, target=arch, emulate=True, fallback=False)
    assert_matches(run_with_reports(compiled, args)[0], model, args)
