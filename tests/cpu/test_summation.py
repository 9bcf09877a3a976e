"""Long sums are as accurate as eager's."""

import pytest
import torch
import torch.nn.functional as F
from eager import check, poisoned

import mlirpipe


def linear(rows, k):
    weight = torch.rand(70, k)
    return lambda x: F.linear(x, weight.to(x.dtype)), [(rows, k)]


CASES = {
    "gram matrix": lambda: (lambda x: x.T @ x, [(2**20 + 5, 8)]),
    "ten million terms": lambda: (lambda x: x.T @ x, [(10**7, 2)]),
    "matmul": lambda: (lambda a, b: a @ b.T, [(25, 70_001), (65, 70_001)]),
    "one row of a layer": lambda: linear(1, 4099),
    "a few rows of a layer": lambda: linear(3, 1000),
    "columns": lambda: (lambda x: x.sum(0), [(16_000, 40)]),
    "running total": lambda: (lambda x: x.cumsum(1), [(4, 100_003)]),
    "dot": lambda: (lambda x, y: torch.stack([x @ y, x @ x, y @ y]), [(1_000_003,)] * 2),
    "convolution": lambda: (F.conv2d, [(1, 8, 66, 66), (16, 8, 64, 64)]),
    "attention": lambda: (
        F.scaled_dot_product_attention,
        [(1, 1, 8, 16), *[(1, 1, 60_001, 16)] * 2],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_error_is_within_four_times_eagers(case):
    function, shapes = CASES[case]()
    compiled = mlirpipe.compile(function, tuple(map(torch.empty, shapes)), fallback=False)
    for draw in (torch.randn, torch.rand):
        args = list(map(draw, shapes))
        exact = function(*(arg.double() for arg in args))
        with poisoned():
            actual = compiled(*args)
        assert (actual - exact).norm() <= 4 * (function(*args) - exact).norm()


@pytest.mark.parametrize("backend", [False, True])
def test_a_total_grows_past_the_last_whole_number_that_f32_counts_to(backend):
    def gram(x):
        return x.T @ x

    x = torch.ones(20_000_000, 2)
    compiled = torch.compile(gram, backend="mlirpipe") if backend else mlirpipe.compile(gram, (x,))
    assert compiled(x).tolist() == [[20_000_000] * 2] * 2


@pytest.mark.parametrize("function", [torch.sum, torch.norm, lambda x: x @ x])
def test_threads_share_a_sum_of_a_whole_tensor(function):
    compiled = check(function, torch.rand(300_000), rtol=1e-4, atol=0)
    assert "tile_using_forall" in compiled.kernels[0].schedule
