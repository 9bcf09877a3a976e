"""Rewrites that change more than rounding leave alone the weights for which that would show."""

import pytest
import torch
import torch.nn.functional as F
from eager import check, poisoned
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
    ],
    ids=["one sign", "whole numbers", "derived"],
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


def test_exact_turns_winograd_off_so_that_an_infinite_pixel_stays_local():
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
