"""Dropout draws eager's numbers, which depend on how its input lies in memory."""

import pytest
import torch
from eager import assert_same
from torch import nn
from torch.nn import functional as F

import mlirpipe


def assert_same_draws(compiled, function, x):
    results = []
    for each in (compiled, function):
        torch.manual_seed(1)
        results.append(each(x))
    assert_same(*results, rtol=1e-4, atol=1e-4)


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def dropped_views(x):
    views = [
        x.chunk(2, 1)[0],
        x[:, :, 1::2].transpose(0, 3),
        x[:, :, :1].expand(-1, -1, 3, -1),
        x.diagonal(0, 1, 3),
        x.unfold(2, 3, 1),
    ]
    return [F.dropout(view, 0.4) for view in views]


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_with_gaps_and_overlaps(dynamic):
    torch._dynamo.reset()
    compiled = torch.compile(dropped_views, backend="mlirpipe", dynamic=dynamic)
    for shape in [(2, 8, 5, 6), (3, 6, 7, 9)][: 1 + dynamic]:
        assert_same_draws(compiled, dropped_views, channels_last(*shape))


def test_an_input_with_other_strides_than_the_example():
    dropout = nn.Dropout(0.5)
    compiled = mlirpipe.compile(dropout, (torch.randn(2, 3, 4, 5),))
    assert_same_draws(compiled, dropout, channels_last(2, 3, 4, 5))


def test_an_image_that_is_saved_for_the_backward_pass():
    convolution = nn.Conv2d(2, 4, 1)

    def noisy(x):
        image = convolution(x).tanh()
        return F.dropout(image, 0.5) * torch.randn_like(image)

    assert_same_draws(torch.compile(noisy, backend="mlirpipe"), noisy, torch.randn(2, 2, 3, 5))
