"""Attention's backward pass, a block at a time."""

import math

import pytest
import torch
from eager import assert_near, fenced, fenced_results
from torch.export import Dim

import mlirpipe

aten = torch.ops.aten
slow = pytest.mark.slow


class Step(torch.nn.Module):
    """Both passes in one graph, as under checkpointing."""

    def __init__(self, is_causal):
        super().__init__()
        self.is_causal = is_causal

    def forward(self, query, key, value, gradient, mask=None):
        options = {"dropout_p": 0.0, "is_causal": self.is_causal, "attn_mask": mask}
        saved = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **options)
        operands = gradient, query, key, value, *saved
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(*operands, **options)


def operands(queries, keys, depth=12, batch=2, heads=4, groups=2, dtype=torch.float32):
    sides = (heads, queries), (groups, keys), (groups, keys), (heads, queries)
    return [fenced(torch.randn(batch, *side, depth, dtype=dtype)) for side in sides]


def bias(visible, dtype=torch.float32):
    return fenced(torch.where(visible, torch.randn(visible.shape), -math.inf).to(dtype))


def window(queries, keys):
    """It hides both ends of a block, and all keys from the last queries."""
    gap = torch.arange(queries)[:, None] - torch.arange(keys)
    return ((gap >= 0) & (gap < 37))[None, None]


def assert_right(compiled, model, args, limit=1e-5):
    with fenced_results():
        actual = compiled(*args)
    assert_near(actual, model(*args), limit)


def blocked(compiled):
    return [kernel for kernel in compiled.kernels if kernel.name.startswith("attention_gradient")]


def test_causal_attention_of_any_length_stores_no_scores():
    model, length = Step(is_causal=True), Dim("length", min=2)
    shapes = [{2: length}] * 4
    compiled = mlirpipe.compile(model, tuple(operands(50, 50)), dynamic_shapes=shapes)
    for count in (2, 23, 96, 197, 401):
        assert_right(compiled, model, operands(count, count))
    assert len(blocked(compiled)) == 3
    assert not any(k.name.startswith(("matmul", "softmax")) for k in compiled.kernels)


@pytest.mark.parametrize(
    ("sizes", "is_causal", "visible"),
    [
        pytest.param((205, 131, 13), False, window, id="window"),
        pytest.param((131, 205, 64, 1, 1, 1), True, None, id="one head", marks=slow),
        pytest.param((3, 6000, 8), False, None, id="few queries", marks=slow),
        pytest.param((150, 150, 150), True, None, id="square", marks=slow),
        pytest.param(
            (140, 150), False, lambda _, n: torch.rand(2, 1, 1, n) > 0.5, id="padding", marks=slow
        ),
        pytest.param(
            (140, 150), True, lambda *n: torch.rand(2, 4, *n) > 0.5, id="by head", marks=slow
        ),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)])
def test_masks_and_ragged_sizes(sizes, is_causal, visible, dtype):
    model, args = Step(is_causal), operands(*sizes, dtype=dtype)
    args += [bias(visible(*sizes[:2]), dtype)] if visible else []
    compiled = mlirpipe.compile(model, tuple(args), fallback=False)
    assert_right(compiled, model, args, 1e-5 if dtype == torch.float32 else 2e-2)
    assert len(blocked(compiled)) == 3


@slow
@pytest.mark.parametrize("exact", [False, True])
def test_hidden_keys_are_skipped_unless_exact(exact):
    model, args = Step(is_causal=False), operands(130, 300)
    args.append(bias(torch.arange(300).expand(1, 1, 130, -1) < 100))
    compiled = mlirpipe.compile(model, tuple(args), exact=exact)
    assert_right(compiled, model, args)
    args[2][:, :, 250] = math.nan
    assert compiled(*args)[0].isnan().any() == exact


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gpu_gives_the_same_gradients(dtype):
    model, args = Step(is_causal=True), operands(130, 130, 16, 1, 2, 1, dtype)
    compiled = mlirpipe.compile(model, tuple(args), target="sm_80", emulate=True, fallback=False)
    assert_near(compiled(*args), model(*args), 1e-5 if dtype == torch.float32 else 2e-2)
