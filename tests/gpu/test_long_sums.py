"""Sums stay within four times eager's error, even under knobs that give a thread all the terms."""

import pytest
import torch
from emulated import check
from gpu_models import run_with_reports
from torch.nn import functional as F

import mlirpipe


def rand(*shape, dtype=torch.float32):
    """Positive terms, whose running total grows fastest."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(shape[-1])).to(dtype)


@mlirpipe.register_schedule("test-one-mapping")
def one_mapping(s, name: str = "", options: str = ""):
    pairs = (option.split(":") for option in options.split("/"))
    s.apply(name, s.function, **{key: int(value) for key, value in pairs})


def assert_accurate(model, args, name, **options):
    spelled = "/".join(f"{key}:{value}" for key, value in options.items())
    pipeline = mlirpipe.Pipeline.default("sm_80").insert_before(
        "mlirpipe-gpu-schedule", f"test-one-mapping{{name={name} options={spelled}}}"
    )
    settings = {"target": "sm_80", "emulate": True, "fallback": False, "pipeline": pipeline}
    compiled = mlirpipe.compile(model, tuple(args), **settings)
    actual, _ = run_with_reports(compiled, args)
    assert f"mlirpipe.{name}" in compiled.kernels[0].schedule
    exact = model(*(arg.double() for arg in args))
    ours, eagers = ((result.double() - exact).norm() for result in (actual, model(*args)))
    assert ours <= 4 * eagers


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("map_elements", {"threads": 32}),
        ("map_rows", {"threads": 32, "lanes": 1}),
        ("map_rows", {"threads": 64, "lanes": 2, "width": 2}),
    ],
)
def test_sums_along_rows(name, options):
    assert_accurate(lambda x: x.sum(-1), [rand(32, 2502)], name, **options)


def test_a_sum_over_two_dims_in_one_thread():
    assert_accurate(lambda x: x.sum((0, 2)), [rand(37, 32, 67)], "map_elements", threads=32)


def test_a_sum_that_hundreds_of_threads_share_across_memory():
    assert_accurate(lambda x: x.sum(0), [rand(1024, 16)], "map_rows", threads=512, lanes=512)


TILE = {"rows": 16, "columns": 16, "depth": 32, "threads": 32}


def test_a_matmul_on_fma_units():
    assert_accurate(torch.matmul, [rand(16, 3100), rand(3100, 16)], "map_matrix", **TILE)


def test_a_matmul_on_tensor_cores_with_an_f32_result():
    def model(a, b):
        wide = torch.promote_types(a.dtype, torch.float32)
        return a.to(wide) @ b.to(wide)

    args = rand(16, 40_008, dtype=torch.half), rand(40_008, 16, dtype=torch.half)
    assert_accurate(model, args, "map_matrix", **TILE | {"depth": 64})


def test_attention_over_many_keys():
    args = rand(1, 1, 16, 16), rand(1, 1, 4100, 16), rand(1, 1, 4100, 16)
    options = {"rows": 16, "keys": 64, "threads": 64}
    assert_accurate(F.scaled_dot_product_attention, args, "map_attention", **options)


@pytest.mark.parametrize("is_causal", [False, True])
def test_blocks_of_keys_that_a_mask_hides(is_causal):
    def model(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, None if is_causal else mask, 0, is_causal)

    queries, keys = 300 if is_causal else 16, 1100
    mask = rand(queries, keys) > 0.5
    mask[0], mask[1, :600], mask[2, 200:] = False, False, False
    check(model, rand(1, 1, queries, 8) * 9, rand(1, 1, keys, 8), rand(1, 1, keys, 8) - 0.5, mask)
