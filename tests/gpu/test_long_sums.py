"""Sums stay within four times eager's error, even under knobs that give a thread all the terms."""

import random

import pytest
import torch
from emulated import check
from gpu_models import run_with_reports
from random_kernels import choose_at_random
from torch.nn import functional as F

import mlirpipe


def rand(*shape, dtype=torch.float32):
    """Positive terms, whose running total grows fastest."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(shape[-1])).to(dtype)


def in_blocks(s, form, stage, sizes):
    s.apply("normalize", s.function, form=form)
    return s.tile_parallel(s.stage(stage), sizes)


def elements(s, threads):
    s.apply("store_tile", in_blocks(s, "flat", "result", [threads])[1], threads=threads)


def rows(s, threads, lanes, width=1):
    _, blocks = in_blocks(s, "rows", "result", [threads // lanes])
    s.apply("reduce_rows", blocks, threads=threads, lanes=lanes, width=width)


def with_steps(steps, **options):
    schedule = mlirpipe.register_schedule("test-long-sum")(lambda s: steps(s, **options))
    return mlirpipe.Pipeline.default("sm_80").replace("mlirpipe-gpu-schedule", schedule)


@pytest.fixture
def set_knobs(monkeypatch):
    """Of the default schedule, which decides for itself whether to sum in blocks."""
    return lambda **knobs: choose_at_random(monkeypatch, random.Random(0), stages=2, **knobs)


def assert_accurate(model, args, step, pipeline=None):
    settings = {"target": "sm_80", "emulate": True, "fallback": False, "pipeline": pipeline}
    compiled = mlirpipe.compile(model, tuple(args), **settings)
    actual, _ = run_with_reports(compiled, args)
    assert f"mlirpipe.{step}" in compiled.kernels[0].schedule
    exact = model(*(arg.double() for arg in args))
    ours, eagers = ((result.double() - exact).norm() for result in (actual, model(*args)))
    assert ours <= 4 * eagers


@pytest.mark.parametrize(
    ("steps", "last", "options"),
    [
        (elements, "store_tile", {"threads": 32}),
        (rows, "reduce_rows", {"threads": 32, "lanes": 1}),
        (rows, "reduce_rows", {"threads": 64, "lanes": 2, "width": 2}),
    ],
)
def test_sums_along_rows(steps, last, options):
    assert_accurate(lambda x: x.sum(-1), [rand(32, 2502)], last, with_steps(steps, **options))


def test_a_sum_over_two_dims_in_one_thread():
    pipeline = with_steps(elements, threads=32)
    assert_accurate(lambda x: x.sum((0, 2)), [rand(37, 32, 67)], "store_tile", pipeline)


def test_a_sum_that_hundreds_of_threads_share_across_memory():
    pipeline = with_steps(rows, threads=512, lanes=512)
    assert_accurate(lambda x: x.sum(0), [rand(1024, 16)], "reduce_rows", pipeline)


TILE = {"rows": 16, "columns": 16, "threads": 32, "splits": 1}


def test_a_matmul_on_fma_units(set_knobs):
    set_knobs(**TILE, depth=32)
    assert_accurate(torch.matmul, [rand(16, 3100), rand(3100, 16)], "sum_in_blocks")


def test_a_matmul_on_tensor_cores_with_an_f32_result(set_knobs):
    def model(a, b):
        wide = torch.promote_types(a.dtype, torch.float32)
        return a.to(wide) @ b.to(wide)

    set_knobs(**TILE, depth=64)
    args = rand(16, 40_008, dtype=torch.half), rand(40_008, 16, dtype=torch.half)
    assert_accurate(model, args, "sum_in_blocks")


def test_attention_over_many_keys(set_knobs):
    set_knobs(rows=16, keys=64, threads=64, splits=1)
    args = rand(1, 1, 16, 16), rand(1, 1, 4100, 16), rand(1, 1, 4100, 16)
    assert_accurate(F.scaled_dot_product_attention, args, "map_attention")


@pytest.mark.parametrize("is_causal", [False, True])
def test_blocks_of_keys_that_a_mask_hides(is_causal):
    def model(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, None if is_causal else mask, 0, is_causal)

    queries, keys = 300 if is_causal else 16, 1100
    mask = rand(queries, keys) > 0.5
    mask[0], mask[1, :600], mask[2, 200:] = False, False, False
    check(model, rand(1, 1, queries, 8) * 9, rand(1, 1, keys, 8), rand(1, 1, keys, 8) - 0.5, mask)
