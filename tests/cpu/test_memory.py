"""What a compiled model holds: one copy of its weights, and little else."""

import footprint
import pytest
import torch
from eager import assert_near, poisoned
from torch import nn
from torch.nn import functional as F

import mlirpipe


def test_all_shapes_share_one_packed_copy_of_the_weights():
    model = nn.Sequential(nn.Linear(96, 384), nn.GELU(), nn.Linear(384, 96), nn.LayerNorm(96))
    earlier = footprint.weight_bytes()
    nn.init.normal_(model[3].bias)
    nn.init.normal_(model[3].weight)
    compiled = mlirpipe.compile(model, (torch.randn(50, 96),))
    for rows in (1, 7, 300):
        x = torch.randn(rows, 96)
        assert_near(compiled(x), model(x))
    assert footprint.weight_bytes() - earlier == sum(p.nbytes for p in model.parameters())


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_never_stores_the_scores(is_causal):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    used = []
    for tokens in (144, 1440):
        args = tuple(torch.randn(3, 1, 2, tokens, 16))
        compiled = mlirpipe.compile(attend, args)
        assert_near(compiled(*args), attend(*args))
        used.append(footprint.activation_bytes(compiled, args))
    assert used[1] <= 10 * used[0]


def test_a_deeper_model_needs_no_more_activation_memory_or_kernels():
    def compiled(layers):
        return mlirpipe.compile(nn.Sequential(*(nn.Linear(64, 64) for _ in range(layers))), args)

    args = (torch.randn(32, 64),)
    shallow, deep = compiled(4), compiled(40)
    assert footprint.activation_bytes(deep, args) == footprint.activation_bytes(shallow, args)
    assert [kernel.calls for kernel in deep.kernels] == [40]


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
@pytest.mark.parametrize("mask", ["none", "causal", "bias"])
def test_attention_over_the_pixels_of_an_image_is_one_kernel(target, mask):
    def attend(image, weight, bias):
        tokens = F.conv2d(image, weight).flatten(2).mT
        q, k, v = tokens.unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        bias = bias if mask == "bias" else None
        return F.scaled_dot_product_attention(q, k, v, bias, is_causal=mask == "causal") + 1

    args = torch.randn(2, 3, 7, 11), torch.randn(96, 3, 3, 3) / 5, torch.randn(45, 45)
    compiled = mlirpipe.compile(attend, args, target=target, emulate=target != "cpu")
    assert [kernel.name for kernel in compiled.kernels][:2] == ["convolution_0", "attention_0"]
    with poisoned():
        assert_near(compiled(*args), attend(*args))
