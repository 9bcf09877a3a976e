"""On a GPU, neither pass of attention stores its scores."""

import math
import random

import pytest
import torch
from eager import assert_near
from gpu_models import run_with_reports
from random_kernels import choose_at_random, randn
from seeded import drawing_as_a_gpu
from torch.export import Dim
from torch.nn import functional as F

import mlirpipe
from mlirpipe.runtime.torch import training
from mlirpipe.sizes import value_of

slow = pytest.mark.slow
LIMITS = {torch.float16: 2e-3, torch.bfloat16: 1.5e-2, torch.float32: 1e-5}


class Step(torch.nn.Module):
    """Both passes in one graph, as under checkpointing."""

    def __init__(self, is_causal=False, rate=0.0, is_mask_learnt=False):
        super().__init__()
        self.options, self.is_mask_learnt = (rate, is_causal, None), is_mask_learnt

    def forward(self, query, key, value, gradient, seed, mask=None):
        given = query, key, value, mask, seed if self.options[0] else None
        saved = training.ATTENTION(*given, *self.options, [0, 2, 1, 3])
        found = training.ATTENTION_BACKWARD(
            gradient, *given, *saved, *self.options, self.is_mask_learnt
        )
        return saved[0], *found[: 3 + self.is_mask_learnt]

    def by_autograd(self, query, key, value, gradient, _seed, mask=None):
        learnt = [query, key, value, *[mask] * self.is_mask_learnt]
        leaves = [x.double().requires_grad_() for x in learnt]
        torch.manual_seed(0)
        with drawing_as_a_gpu():
            result = F.scaled_dot_product_attention(*[*leaves, mask][:4], *self.options[:2])
        found = result.detach(), *torch.autograd.grad(result, leaves, gradient.double())
        return tuple(x.to(query.dtype) for x in found)


def operands(queries, keys, dtype, depth=24, width=None, heads=4, groups=2):
    sides = (heads, queries), (groups, keys), (groups, keys), (heads, queries)
    sizes = depth, depth, width or depth, width or depth
    tensors = [torch.randn(2, *side, n).to(dtype) for side, n in zip(sides, sizes, strict=True)]
    torch.manual_seed(0)
    return [*tensors, training.draw_seeds(1, torch.device("cpu"))[0].clone()]


def compiled_for(arch, model, args, **options):
    options |= {"target": arch, "emulate": True, "fallback": False}
    return mlirpipe.compile(model, tuple(args), **options)


def assert_right(compiled, model, args):
    actual, steps = run_with_reports(compiled, tuple(args))
    assert_near(actual, model.by_autograd(*args), LIMITS[args[0].dtype])
    return steps


def assert_blocked(steps, dtype):
    kinds = [step.step.kernel.rsplit("_", 1)[0] for step in steps]
    assert (kinds.count("attention"), kinds.count("attention_gradient")) == (1, 3)
    assert not {"matmul", "softmax"} & set(kinds)
    for kind, step in zip(kinds, steps, strict=True):
        assert not (step.spill_bytes or step.is_serialized)
        is_on_tensor_cores = kind.startswith("attention") and dtype != torch.float32
        assert bool(step.counts.mma_instructions) == is_on_tensor_cores


def test_causal_grouped_attention_with_dropout():
    model, args = Step(is_causal=True, rate=0.2), operands(23, 29, torch.float16, 16)
    compiled = compiled_for("sm_80", model, args)
    assert_blocked(assert_right(compiled, model, args), torch.float16)


@slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_memory_grows_only_with_the_length(arch):
    model, length = Step(is_causal=True, rate=0.1), Dim("length", min=2)
    shapes = [*[{2: length}] * 4, None]
    args = operands(50, 50, torch.bfloat16, 64, heads=2)
    compiled = compiled_for(arch, model, args, dynamic_shapes=shapes)
    for count in (3, 64, 139):
        steps = assert_right(compiled, model, operands(count, count, torch.bfloat16, 64, heads=2))
    assert_blocked(steps, torch.bfloat16)
    assert sum(bool(step.counts.wgmma_instructions) for step in steps) == 4 * (arch == "sm_90a")
    (plan,) = compiled._first.program.plans
    assert value_of(plan.arena_bytes, [8000]) < 9 * value_of(plan.arena_bytes, [1000])


def window(queries, keys):
    """It hides all keys from the last queries."""
    gap = torch.arange(queries)[:, None] - torch.arange(keys)
    return (gap >= 0) & (gap < 9)


def padding(_queries, keys):
    return torch.where(randn(2, 1, 1, keys) > 0, randn(2, 1, 1, keys), -math.inf).half()


@slow
@pytest.mark.parametrize(
    ("arch", "dtype", "sizes", "mask"),
    [
        ("sm_80", torch.float32, (70, 37, 13, 20), window),
        ("sm_80", torch.float16, (70, 131, 128, 128), padding),
        ("sm_90a", torch.float16, (130, 72, 64, 72), window),
    ],
)
def test_masks_and_ragged_sizes(arch, dtype, sizes, mask):
    model = Step(rate=0.3)
    args = [*operands(*sizes[:2], dtype, *sizes[2:], heads=2, groups=1), mask(*sizes[:2])]
    assert_blocked(assert_right(compiled_for(arch, model, args), model, args), dtype)


@slow
def test_the_widest_head_on_hopper_with_a_mask_and_dropout_spills_at_most_one_register():
    model = Step(rate=0.3)
    args = [*operands(130, 72, torch.float16, 128, 72, heads=2, groups=1), window(130, 72)]
    steps = assert_right(compiled_for("sm_90a", model, args), model, args)
    assert max(step.spill_bytes for step in steps) <= 4


@slow
@pytest.mark.parametrize("exact", [False, True])
def test_what_a_causal_mask_hides_is_skipped_unless_exact(exact):
    model, args = Step(is_causal=True), operands(256, 256, torch.float16, 16, heads=1, groups=1)
    steps = assert_right(compiled_for("sm_80", model, args, exact=exact), model, args)
    done = sum(s.counts.mma_instructions for s in steps if "gradient" in s.step.kernel)
    whole = 8 * 2 * 256 * 256 * 16 // (16 * 8 * 16)
    assert done == (whole if exact else whole * 10 // 16)


@slow
def test_a_learnt_mask_has_its_scores_stored_but_stays_on_tensor_cores():
    model = Step(is_mask_learnt=True)
    args = [*operands(40, 48, torch.float16, 16), randn(1, 4, 40, 48).half()]
    steps = assert_right(compiled_for("sm_80", model, args), model, args)
    assert all(s.counts.mma_instructions for s in steps if s.step.kernel.startswith("matmul"))


@slow
def test_a_softmax_that_no_tile_suits_still_returns_its_sums():
    def model(query, key, value):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)

    args = operands(9, 11, torch.float64, 8, groups=4)[:3]
    assert_near(run_with_reports(compiled_for("sm_80", model, args), tuple(args))[0], model(*args))


@slow
def test_weights_that_a_model_scales_after_the_softmax_stay_in_one_kernel():
    def model(query, key, value, gates):
        scores = (query @ key.mT).where(torch.ones(37, 37, dtype=torch.bool).tril(), -math.inf)
        return (scores.softmax(-1) * gates) @ value

    args = (*operands(37, 37, torch.float32, 8, groups=4)[:3], randn(4, 1, 37))
    actual, steps = run_with_reports(compiled_for("sm_80", model, args), args)
    assert_near(actual, model(*args), 1e-5)
    assert len(steps) == 1


@slow
def test_random_tiles(monkeypatch):
    choose_at_random(monkeypatch, random.Random(1))
    model, args = Step(is_causal=True), operands(75, 75, torch.float16, 16, heads=1, groups=1)
    assert_right(compiled_for("sm_80", model, args), model, args)
