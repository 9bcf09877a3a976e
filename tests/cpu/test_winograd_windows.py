"""Under Winograd too, a result depends on its own window alone, whatever the other pixels hold."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from eager import check, fenced, poisoned
from random_kernels import choose_at_random
from slow_cases import slow
from torch import nn

import mlirpipe

ODD_VALUES = [30, 1e3, -9999, 1e8, -3.4e38, math.inf, -math.inf, math.nan]


def with_tiles_of(size, model, x, monkeypatch, **options):
    choose_at_random(monkeypatch, random.Random(size), winograd=size)
    compiled = mlirpipe.compile(model, (x,), fallback=False, **options)
    assert any("mlirpipe.winograd" in kernel.schedule for kernel in compiled.kernels)
    return compiled


@torch.no_grad()
def assert_as_eager(compiled, conv, x):
    """The same infinities and NaNs, and errors that are small for each result's own window."""
    with poisoned():
        actual = compiled(fenced(x))
    geometry = conv.stride, conv.padding, conv.dilation
    largest_taps = conv.weight.double().abs().amax((2, 3), keepdim=True).expand_as(conv.weight)
    terms = F.conv2d(x.double().abs(), largest_taps, None, *geometry)
    expected = conv(x)
    is_finite = expected.isfinite()
    torch.testing.assert_close(actual[~is_finite], expected[~is_finite], equal_nan=True)
    bound = 1e-5 * (terms + conv.bias.abs()[:, None, None])
    assert ((actual - expected).abs() <= bound)[is_finite].all()
    bias = conv.bias[:, None, None].expand_as(actual)
    assert torch.equal(actual[terms == 0], bias[terms == 0])


def odd_images(shape):
    def anywhere():
        return tuple(int(torch.randint(side, ())) for side in shape)

    for value in ODD_VALUES:
        for _ in range(4):
            x = torch.randn(shape)
            x[anywhere()] = x[anywhere()] = value
            yield x
    for scale in (1, 1e-30, 1e30):
        pixels = torch.rand(shape[0], 1, *shape[2:])
        yield torch.randn(shape) * scale * (pixels < 0.1)
        yield torch.randn(shape) * scale * 1e-6**pixels


@pytest.mark.parametrize(
    ("size", "padding", "dilation", "dynamic_shapes"),
    [(2, 1, 1, False), (3, 0, 1, False), (4, 3, 1, False), slow(4, 2, 2, False), (4, 1, 1, True)],
)
def test_odd_pixels_stay_in_their_windows(size, padding, dilation, dynamic_shapes, monkeypatch):
    torch.manual_seed(size)
    conv, shape = nn.Conv2d(16, 32, 3, padding=padding, dilation=dilation), (2, 16, 13, 18)
    compiled = with_tiles_of(
        size, conv, torch.randn(shape), monkeypatch, dynamic_shapes=dynamic_shapes
    )
    for each in [shape, (3, 16, 7, 9)] if dynamic_shapes else [shape]:
        for x in odd_images(each):
            assert_as_eager(compiled, conv, x)


def test_a_channel_in_larger_units_hides_no_outlier_in_another(monkeypatch):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(16, 16, 3, padding=1), torch.randn(1, 16, 12, 12)
    conv.weight.data[:, 0] *= 1e-6
    x[:, 0] *= 1e6
    x[0, 5, 3, 3] = x[0, 5, 8, 8] = 1e6
    assert_as_eager(with_tiles_of(4, conv, x, monkeypatch), conv, x)


def test_ordinary_images_are_not_convolved_directly(monkeypatch):
    """Each way rounds differently, which tells which one a result took."""
    torch.manual_seed(0)
    conv, x = nn.Conv2d(16, 16, 3, padding=1, bias=False), torch.randn(1, 16, 13, 18).relu()
    compiled = with_tiles_of(4, conv, x, monkeypatch)
    direct = compiled(x * 2.0**100) / 2.0**100  # So large that every tile fails its check.
    torch.testing.assert_close(direct, conv(x))
    assert (compiled(x) != direct).any(1).all()


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_the_branch_that_skips_the_direct_sum_also_serves_a_models_own_where(share):
    def model(skips, x, w):
        return torch.where(skips, x[:, :1], x @ w)

    check(model, torch.rand(29, 1) < share, torch.randn(29, 8), torch.randn(8, 37))
