"""Programs that could store a large tensor between two launches, and must not."""

import pytest
import torch
from emulated import check
from operator_cases import rotary
from random_kernels import randn
from torch import nn
from torch.nn import functional as F

HALF = torch.half
CASES = {
    "group norm": (nn.GroupNorm(4, 24).half(), randn(2, 24, 16, 8, dtype=HALF)),
    "cross-entropy": (F.cross_entropy, randn(40, 600), torch.arange(40).where(randn(40) < 1, -100)),
    "convolution": (nn.Conv2d(8, 32, 3, padding=1).half(), randn(2, 8, 12, 12, dtype=HALF)),
    "rotary": (rotary, *(randn(*shape, 32, dtype=HALF) for shape in [(8, 20), (20,), (20,)])),
}


@pytest.mark.parametrize("is_dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_little_more_moves_than_the_inputs_and_the_result(name, is_dynamic):
    model, *args = CASES[name]
    _, steps = check(model, *args, dynamic_shapes=is_dynamic)
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    least = sum(tensor.nbytes for tensor in (*args, *weights, model(*args)))
    assert sum(step.counts.footprint_sectors for step in steps) * 32 <= 1.1 * least


def test_grouped_heads_are_tiled_along_their_queries():
    def model(query, key):
        query = query.transpose(1, 2)
        result = F.scaled_dot_product_attention(query, key, key, enable_gqa=True)
        return result.transpose(1, 2).contiguous()

    _, steps = check(model, randn(1, 64, 6, 32, dtype=HALF), randn(1, 2, 64, 32, dtype=HALF))
    assert sum(step.counts.mma_flops for step in steps) == 4 * 6 * 64 * 64 * 32
