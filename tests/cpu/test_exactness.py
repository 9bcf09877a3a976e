"""Rewrites that change more than rounding leave alone the weights for which that would show."""

import pytest
import torch
import torch.nn.functional as F
from eager import assert_near, check, poisoned
from torch import nn

import mlirpipe


class Filter(nn.Module):
    def __init__(self, weight, derive=lambda w: w):
        super().__init__()
        self.weight, self.derive = nn.Parameter(weight), derive

    def forward(self, x):
        return F.conv2d(x, self.derive(self.weight), padding=1)


def uses_winograd(compiled):
    return any("mlirpipe.winograd" in kernel.schedule for kernel in compiled.kernels)


def impulse():
    x = torch.zeros(1, 32, 18, 18)
    x[..., 5, 5] = 1
    return x


def learnt():
    return torch.randn(32, 32, 3, 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Filter(torch.rand(32, 32, 3, 3)),
        lambda: Filter((learnt() * 3).round()),
        lambda: Filter(learnt(), lambda w: -w.abs()),
        lambda: Filter(learnt(), lambda w: w * torch.ones(3, 3).tril()),
    ],
    ids=["one sign", "whole numbers", "derived", "causal"],
)
def test_masks_and_counts_keep_their_exact_zeros(make):
    model, x = make(), impulse()
    compiled = check(model, x)
    assert not uses_winograd(compiled)
    assert torch.equal(compiled(x) == 0, model(x) == 0)


def test_frozen_weights_are_judged_alike():
    model, x = Filter(torch.ones(32, 32, 3, 3)), impulse()
    with torch.no_grad(), poisoned():
        frozen = torch.compile(model, backend="mlirpipe", options={"freeze": True})
        assert torch.equal(frozen(x), model(x))


def test_exact_turns_winograd_off():
    model, x = Filter(learnt()), torch.randn(1, 32, 18, 18)
    assert uses_winograd(check(model, x, atol=1e-3, rtol=1e-3))
    x[0, 3, 7, 7] = torch.inf
    assert not uses_winograd(check(model, x, options={"exact": True}, atol=1e-3, rtol=1e-3))


class Scaled(nn.Module):
    def __init__(self, scale, derive=lambda k: k):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([[2.0, 2], [-1, -1]]))
        self.scale, self.derive = nn.Parameter(torch.tensor(scale)), derive

    def forward(self, x):
        return x @ self.weight * self.derive(self.scale)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Scaled([torch.inf, 1]),
        lambda: Scaled([3e38, 1]),
        lambda: Scaled([0.0, 1], torch.reciprocal),
        lambda: nn.Sequential(Scaled([2.0, 3]), Times(torch.inf)),
    ],
    ids=["infinite", "huge", "derived", "literal"],
)
def test_a_scale_that_could_overflow_is_not_folded(make):
    check(make(), torch.ones(2, 2))


@pytest.mark.parametrize(
    ("weight", "scales", "value"),
    [
        (1e30, [1e10], 1e-20),
        (1e-30, [1e-20], 1e30),
        (1e-30, [1e-20], torch.inf),
        (1e20, [1e10, 1e10, 1e-10], 1e-20),
        (1e-20, [1e-15, 1e-15], 1e30),
    ],
)
def test_a_scale_is_not_folded_into_weights_that_it_takes_out_of_range(weight, scales, value):
    first = Scaled([scales[0]] * 2)
    first.weight.data = torch.rand(2, 2) * weight
    model = nn.Sequential(first, *map(Times, scales[1:]))
    check(model, torch.full((3, 2), value), atol=0, rtol=1e-5)


def test_a_batch_norm_is_not_folded_into_filters_that_it_makes_zero():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)).eval()
    model[0].weight.data = torch.rand(3, 2, 3, 3) * 1e-30
    model[1].weight.data.fill_(1e-20)
    check(model, torch.full((1, 2, 4, 4), 1e38), atol=0, rtol=1e-5)


class Times(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def forward(self, x):
        return x * self.number


def test_a_batch_norm_with_no_variance_is_not_folded():
    model = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), nn.BatchNorm2d(3, eps=1e-5)).eval()
    model[1].running_var.fill_(-1e-5)
    model[1].running_mean.fill_(-1e3)
    x = torch.rand(1, 2, 3, 3)
    model[0].weight.data = torch.tensor([2.0, -1e-3]).expand(3, 2)[..., None, None].clone()
    assert check(model, x)(x).isinf().all()


def test_exact_folds_no_scale():
    model, x = Scaled([0.1, 0.7]), torch.randn(5, 2)
    kernels = [mlirpipe.compile(model, (x,), exact=exact).kernels[0] for exact in (False, True)]
    assert [kernel.flops for kernel in kernels] == [2 * 5 * 2 * 2, 2 * 5 * 2 * 2 + 5 * 2]


def with_infinite_weights(layer):
    layer.weight.data.view(-1)[[0, -1]] = torch.inf
    return layer


@pytest.mark.parametrize(
    ("make", "shape", "dynamic_shapes"),
    [
        (lambda: nn.ConvTranspose1d(4, 6, 5, 3, 1, 2, groups=2, dilation=2), (4, 7), False),
        (lambda: nn.ConvTranspose2d(3, 5, (4, 3), (2, 1), 1), (2, 3, 5, 6), True),
        (lambda: nn.ConvTranspose3d(2, 2, (2, 3, 1), (1, 2, 2)), (1, 2, 3, 4, 2), False),
    ],
)
def test_a_transposed_convolution_gives_no_nan_for_an_infinite_weight(make, shape, dynamic_shapes):
    model, x = with_infinite_weights(make()), torch.rand(shape) + 1
    compiled = check(model, x, options={"dynamic_shapes": dynamic_shapes})
    assert compiled(x).isinf().any() and not compiled(x).isnan().any()


def test_exact_allows_for_an_infinite_live_weight_in_a_gradient():
    model, x = with_infinite_weights(nn.Conv2d(2, 3, 3, 2)), torch.rand(1, 2, 8, 7).requires_grad_()
    compiled = torch.compile(model, backend="mlirpipe", options={"exact": True, "fallback": False})
    actual, expected = (torch.autograd.grad(each(x).sum(), x) for each in (compiled, model))
    torch.testing.assert_close(actual, expected)


class Dequantized(nn.Module):
    def __init__(self, groups, limit):
        super().__init__()
        shape = (64, groups, 128 // groups)
        self.codes = nn.Buffer(torch.randint(-limit, limit, shape, dtype=torch.int8))
        self.scales = nn.Buffer(torch.rand(64, groups, 1) * 1e-4)

    def forward(self, x):
        return F.linear(x, (self.codes.float() * self.scales).flatten(1))


@pytest.mark.parametrize(("groups", "limit"), [(1, 127), (4, 127), (4, 8)])
def test_exact_keeps_quantised_weights_right_for_huge_and_tiny_inputs(groups, limit):
    model, x = Dequantized(groups, limit), torch.rand(2, 128)
    compiled = mlirpipe.compile(model, (x,), exact=True, fallback=False)
    for scale in (1e38, 1e-33):
        assert_near(compiled(x * scale), model(x * scale), 1e-6)
