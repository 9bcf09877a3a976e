"""Vector math is as accurate as `cpu/lowering/vector_math.py` says, over all of f32."""

import pytest
import torch
from slow_cases import slow

import mlirpipe

LIMIT = 4e-7
SPECIAL = [0.0, -0.0, 1.0, torch.inf, -torch.inf, torch.nan, 88.72, 88.73, -103.9, -104.1, 1e-45]


NAMES = "exp log erf tanh expm1 log1p sin cos tan atan asin acos sinh cosh log2 log10 erfc asinh"


@pytest.mark.parametrize("function", [getattr(torch, name) for name in NAMES.split()])
@pytest.mark.parametrize("target", ["cpu", slow("x86-64-v2")])
def test_every_thousandth_float(function, target):
    bits = torch.arange(-(2**31), 2**31, 1009).to(torch.int32)
    x = torch.cat([bits.view(torch.float32), torch.tensor(SPECIAL)])
    actual = mlirpipe.compile(function, (x,), target=target, fallback=False)(x)
    exact = function(x.double())
    exact = torch.where(exact.float().isinf(), exact.float().double(), exact)
    smallest_denormal = 2.0**-149
    torch.testing.assert_close(
        actual.double(), exact, rtol=LIMIT, atol=2 * smallest_denormal, equal_nan=True
    )


@pytest.mark.parametrize("function", [torch.pow, torch.atan2, torch.fmod])
@pytest.mark.parametrize("special", [[], [torch.inf, -torch.inf, torch.nan]])
def test_functions_of_two_floats(function, special):
    edges = torch.tensor([0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, 1e-40, 1e30, -1e30, *special])
    values = torch.cat([edges, torch.randn(200) * 4, torch.randn(100).mul(20).exp()])
    x, y = (each.contiguous() for each in torch.meshgrid(values, values, indexing="ij"))
    actual, exact = (
        mlirpipe.compile(function, (x, y))(x, y),
        function(x.double(), y.double()).float(),
    )
    torch.testing.assert_close(actual, exact, rtol=LIMIT, atol=2.0**-148, equal_nan=True)
    assert (actual.signbit() == exact.signbit())[~exact.isnan()].all()


def test_whole_results_are_exact():
    def powers(n):
        return (2**n).log2(), (10**n).log10(), 3**n

    n = torch.arange(11.0)
    for actual, exact in zip(mlirpipe.compile(powers, (n,))(n), (n, n, 3 ** n.long()), strict=True):
        assert (actual == exact).all()


def test_rounding_to_bf16():
    x = torch.arange(-(2**31), 2**31, 4099).to(torch.int32).view(torch.float32)
    ties = (torch.arange(-(2**15), 2**15, dtype=torch.int32) * 2**16 + 2**15).view(torch.float32)
    x = torch.cat([x, ties])
    actual = mlirpipe.compile(lambda x: x.bfloat16(), (x,), fallback=False)(x)
    torch.testing.assert_close(actual, x.bfloat16(), rtol=0, atol=0, equal_nan=True)
