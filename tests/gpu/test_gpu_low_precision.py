"""Bytes on tensor cores, and quantised weights that are widened on their way there."""

import pytest
import torch
from emulated import check
from random_kernels import randn
from torch import nn
from torch.nn import functional as F


def codes(dtype, *shape):
    """With rows at each end of the range."""
    limits = torch.iinfo(dtype)
    values = torch.randint(limits.min, limits.max + 1, shape, dtype=dtype)
    values[0], values[1] = limits.min, limits.max
    return values


@pytest.mark.parametrize(
    ("left", "right", "k", "is_turned"),
    [
        (torch.int8, torch.int8, 200, True),
        (torch.uint8, torch.int8, 2048, True),
        (torch.int8, torch.uint8, 37, False),
    ],
)
def test_sums_of_bytes_are_exact_on_tensor_cores(left, right, k, is_turned):
    def model(a, b):
        return a.int() @ (b.int().T if is_turned else b.int())

    b = codes(right, 40, k)
    _, steps = check(model, codes(left, 35, k), b if is_turned else b.T.contiguous())
    assert steps[-1].counts.mma_instructions


class Int8(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", codes(torch.int8, 48, 128))
        self.register_buffer("scales", randn(48).abs() / 100)

    def forward(self, x):
        return F.linear(x, self.codes.to(x.dtype)) * self.scales


class Int4(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", codes(torch.int8, 48, 64))
        self.register_buffer("scales", randn(48, 4, 1).abs() / 10)

    def forward(self, x):
        nibbles = torch.stack([self.codes << 4 >> 4, self.codes >> 4], -1).view(48, 4, 32)
        return F.linear(x, (nibbles.to(x.dtype) * self.scales).view(48, 128))


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@pytest.mark.parametrize("layer", [Int8, Int4])
def test_weights_stay_narrow_until_they_are_staged(layer, dtype):
    model = layer().to(dtype)
    compiled, (step,) = check(model, randn(35, 128, dtype=dtype))
    assert step.counts.mma_instructions
    (plan,) = compiled._first.program.plans
    assert sum(weight.nbytes for weight in plan.weights) < 1.5 * model.codes.nbytes
