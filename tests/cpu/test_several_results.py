"""A kernel returns those of its stages that others read too."""

import pytest
import torch
import torch.nn.functional as F
from eager import check

import mlirpipe


def residual_and_norm(x, y):
    total = x + y
    return total, F.layer_norm(total, total.shape[-1:])


def statistics(x, y):
    mean = x.mean(-1, keepdim=True)
    spread = (x - mean).square().mean(-1, keepdim=True).sqrt()
    return (x - mean) / spread * y, spread, mean


def columns(x, y):
    peak = (x * y).amax(0)
    return x - peak, peak


def attention_with_totals(x, y):
    x, y = x[None, None], y[None, None]
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, y, y, 0.0, True)


@pytest.mark.parametrize("shape", [(3, 5), (67, 83)])
@pytest.mark.parametrize(
    "function", [residual_and_norm, statistics, columns, attention_with_totals]
)
def test_one_kernel_gives_all_the_results(function, shape):
    compiled = check(function, torch.randn(shape), torch.randn(shape), atol=1e-5, rtol=1e-4)
    # Attention leaves its maxima and sums to a kernel that takes their logarithm.
    assert len(compiled.kernels) == 1 + (function is attention_with_totals)


@pytest.mark.parametrize("function", [residual_and_norm, statistics, columns])
def test_with_run_time_sizes(function):
    compiled = mlirpipe.compile(
        function,
        (torch.randn(9, 7), torch.randn(9, 7)),
        dynamic_shapes=True,
    )
    for shape in (2, 3), (67, 83), (130, 16):
        x, y = torch.randn(shape), torch.randn(shape)
        torch.testing.assert_close(compiled(x, y), function(x, y), atol=1e-4, rtol=1e-4)


def test_a_stage_stays_apart_from_a_kernel_that_needs_one_of_its_readers():
    def function(x, w):
        y = x.tanh()
        return (y @ w + y).softmax(-1) * y, y

    check(function, torch.randn(19, 24), torch.randn(24, 24), atol=1e-5, rtol=1e-4)
