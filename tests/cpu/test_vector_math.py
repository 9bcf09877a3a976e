"""Vector math is as accurate as `cpu/vector_math.py` says, over all of f32."""

import pytest
import torch

import mlirpipe

LIMIT = 4e-7
SPECIAL = [0.0, -0.0, 1.0, torch.inf, -torch.inf, torch.nan, 88.72, 88.73, -103.9, -104.1, 1e-45]


@pytest.mark.parametrize("function", [torch.exp, torch.log, torch.erf, torch.tanh])
@pytest.mark.parametrize("target", ["cpu", "x86-64-v2"])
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
