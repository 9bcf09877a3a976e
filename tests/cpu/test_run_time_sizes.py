"""Each kind of kernel, compiled once and run at sizes on both sides of every tile's edge."""

import random

import pytest
import torch
import torch.nn.functional as F
from eager import assert_same, poisoned
from random_kernels import choose_at_random
from torch import nn

import mlirpipe

LENGTHS = (37, 1, 2, 3, 4, 5, 6, 11, 16, 17, 63, 64, 65, 130, 300)
SIDES = ((2, 20, 23), (1, 7, 7), (3, 8, 33), (1, 30, 9), (1, 12, 12))


def check_sizes(model, make_args, sizes, target="cpu", **tolerances):
    compiled = None
    for size in sizes:
        args = make_args(*size) if isinstance(size, tuple) else make_args(size)
        args = args if isinstance(args, tuple) else (args,)
        if compiled is None:
            compiled = mlirpipe.compile(
                model, args, dynamic_shapes=True, fallback=False, target=target
            )
            compiles = len(mlirpipe.summaries())
        with poisoned():
            actual = compiled(*args)
        with torch.no_grad():
            assert_same(actual, model(*args), **({"atol": 1e-4, "rtol": 1e-4} | tolerances))
    assert len(mlirpipe.summaries()) == compiles
    return compiled


def rows(width):
    return lambda n: torch.randn(n, width)


def columns(height):
    return lambda n: torch.randn(height, n)


def heads(n):
    return tuple(torch.randn(2, n, 3, 32).transpose(1, 2) for _ in range(3))


@pytest.mark.parametrize(
    ("function", "make_args"),
    [
        pytest.param(lambda x: torch.tanh(x) * 2 + 1, rows(5), id="elementwise"),
        pytest.param(lambda x: x + x.sum(0), columns(5), id="column sums"),
        pytest.param(lambda x: x.sum(0), rows(20), id="sum of rows"),
        pytest.param(lambda x: (x.sum(), x.amax(-1), x.argmax(-1)), columns(5), id="reductions"),
        pytest.param(lambda x: x.softmax(-1), columns(9), id="softmax"),
        pytest.param(lambda x: F.layer_norm(x, x.shape[-1:]), rows(40), id="norm"),
        pytest.param(
            lambda x: x.T.clone(memory_format=torch.contiguous_format),
            rows(40),
            id="transposed rows",
        ),
        pytest.param(
            lambda x: x.T.clone(memory_format=torch.contiguous_format),
            columns(40),
            id="transposed columns",
        ),
        pytest.param(lambda x: torch.cat([x, -x, x[:, :1]], 1), columns(3), id="cat"),
        pytest.param(lambda x: F.pad(x, (2, 3, 1, 0)).flip(1), columns(3), id="pad"),
        pytest.param(lambda x: x @ x.T, rows(24), id="rows and columns"),
        pytest.param(lambda x: x.T @ x, rows(24), id="K"),
        pytest.param(lambda x: (x[:3] @ x.T, x[:2] * 2), rows(24), id="at most a few rows"),
        pytest.param(lambda x: x.cumsum(1), columns(3), id="scan"),
        pytest.param(lambda x: (x > 0).long() * 7 // (x * x + 1).long(), rows(1), id="division"),
        pytest.param(lambda x: x.bfloat16().abs().float(), columns(3), id="bf16"),
        pytest.param(lambda *x: F.scaled_dot_product_attention(*x), heads, id="attention"),
        pytest.param(
            lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), heads, id="causal"
        ),
    ],
)
def test_one_compile_serves_every_length(function, make_args):
    check_sizes(function, make_args, LENGTHS)


@pytest.mark.parametrize("features", [(40, 70), (512, 528)])
def test_linear_layers(features):
    model = nn.Sequential(nn.Linear(*features), nn.GELU(), nn.Linear(features[1], 3))
    check_sizes(model, rows(features[0]), LENGTHS)


@pytest.mark.parametrize("depth", [1536, 1543])
def test_the_tuner_may_split_k_for_a_run_time_number_of_rows(depth, monkeypatch):
    choose_at_random(monkeypatch, random.Random(depth), **{"result.split_k": depth // 4})
    (kernel,) = check_sizes(nn.Linear(depth, 200), rows(depth), LENGTHS).kernels
    assert "mlirpipe.split_k" in kernel.schedule


@pytest.mark.parametrize(
    "layers",
    [
        pytest.param(lambda: [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()], id="winograd"),
        pytest.param(lambda: [nn.Conv2d(16, 20, 3, 2, 1), nn.MaxPool2d(3, 2, 1)], id="strided"),
        pytest.param(lambda: [nn.Conv2d(16, 16, 3, padding=1, groups=16)], id="depthwise"),
        pytest.param(lambda: [nn.AdaptiveAvgPool2d(1)], id="global pooling"),
    ],
)
def test_images(layers):
    model = nn.Sequential(nn.Conv2d(3, 16, 1), *layers()).eval()
    check_sizes(model, lambda n, h, w: torch.randn(n, 3, h, w), SIDES)


class Pooler(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden[:, 0]).tanh()


@pytest.mark.parametrize("target", ["cpu", "x86-64-v3"])
def test_threads_share_the_tiles_of_blocks_whose_count_is_a_size(target):
    sizes = ((1, 128), (7, 2), (301, 3), (601, 2))
    check_sizes(Pooler(768, 768), lambda *shape: torch.randn(*shape, 768), sizes, target)
