"""`sm_90a`'s kernels, with the emulator checking how they order TMA, mbarriers and `wgmma`."""

import random
import re
from dataclasses import replace

import pytest
import torch
from emulated import check
from gpu_models import run_with_reports
from gpu_stand_in import StandIn
from random_kernels import DRAWS, assert_matches, choose_at_random, randn
from torch.nn import functional as F

import mlirpipe
from mlirpipe.errors import CompileError
from mlirpipe.runtime.gpu import specs
from mlirpipe.runtime.gpu.emulator import EmulatedDriver, Fault
from mlirpipe.runtime.gpu.launcher import CudaExecutor

OPTIONS = {"target": "sm_90a", "emulate": True, "fallback": False}
BFLOAT = torch.bfloat16


@pytest.fixture
def few_multiprocessors(monkeypatch):
    """So that each block takes several tiles."""
    monkeypatch.setitem(specs.SPECS, "sm_90a", replace(specs.SPECS["sm_90a"], multiprocessors=1))


def matmul(rng, dtype):
    batch, (m, n, k) = rng.randint(1, 2), (8 * rng.randint(1, most) for most in (40, 40, 30))
    turned = [rng.random() < 0.5 for _ in range(2)]
    left = randn(batch, *((k, m) if turned[0] else (m, k)), dtype=dtype) / 4
    gate, up = randn(2, *((n, k) if turned[1] else (k, n)), dtype=dtype) / 4
    is_gated = rng.random() < 0.3
    if turned[0]:  # Shared weights would make the batch part of rows that TMA cannot read.
        gate, up = gate.repeat(batch, 1, 1), up.repeat(batch, 1, 1)

    def model(a, gate, up):
        first, second = (
            (a.mT if turned[0] else a) @ (b.mT if turned[1] else b) for b in (gate, up)
        )
        return first.sigmoid() * second if is_gated else (first + 1).relu()

    return model, (left, gate, up.clone())


def attention(rng, dtype):
    queries, keys, size = rng.randint(2, 200), rng.randint(2, 300), rng.choice((24, 64, 80, 128))
    masking, mask = rng.choice(("none", "causal", "mask")), randn(queries, keys) > 0
    mask[0] = False

    def model(q, k, v, mask):
        heads = (x.transpose(1, 2) for x in (q, k, v))
        options = {"is_causal": masking == "causal", "enable_gqa": True}
        return F.scaled_dot_product_attention(
            *heads, mask if masking == "mask" else None, **options
        )

    key, value = randn(2, 1, keys, 2, size, dtype=dtype)
    return model, (
        randn(1, queries, rng.choice((2, 4)), size, dtype=dtype),
        key,
        value.clone(),
        mask,
    )


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.slow), *range(1, DRAWS)])
@pytest.mark.parametrize("family", [matmul, attention])
def test_any_feasible_schedule_is_right(family, seed, monkeypatch, few_multiprocessors):
    rng = random.Random(f"{family.__name__} {seed}")
    choose_at_random(monkeypatch, rng, wgmma=1)
    model, args = family(rng, rng.choice((torch.half, BFLOAT)))
    actual, steps = run_with_reports(mlirpipe.compile(model, args, **OPTIONS), args)
    assert_matches(actual, model, args)
    assert any(step.counts.wgmma_instructions for step in steps)


def test_the_default_for_a_large_matmul_neither_spills_nor_is_serialised(few_multiprocessors):
    def model(x, weight):
        return F.silu(F.linear(x, weight))

    args = randn(1200, 128, dtype=BFLOAT) / 4, randn(500, 128, dtype=BFLOAT)
    compiled, (step,) = check(model, *args, arch="sm_90a")
    assert step.counts.wgmma_instructions == step.counts.mma_instructions > 0
    assert "setmaxnreg" in compiled.kernels[0].ir("ptx")
    assert step.registers == 168, "relocatable code, which ignores setmaxnreg, would have fewer"


def test_warpgroups_share_only_the_registers_that_their_block_started_with(
    few_multiprocessors, monkeypatch, tmp_path
):
    monkeypatch.setenv("MLIRPIPE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("mlirpipe.gpu.hopper.roles._PRODUCER_REGISTERS", 48)
    args = randn(1200, 64, dtype=BFLOAT), randn(500, 64, dtype=BFLOAT)
    with pytest.raises(mlirpipe.Error, match="than the block started with"):
        mlirpipe.compile(F.linear, args, **OPTIONS)(*args)


def test_a_quotient_in_an_epilogue_is_eagers():
    a, b = torch.eye(64, dtype=BFLOAT), randn(64, 64, dtype=BFLOAT)
    divisors = randn(64, 64) * 3
    divisors[0, :5] = torch.tensor([0, -0.0, torch.inf, 1e-42, torch.nan])

    def model(a, b, divisors):
        return (a @ b).float() / divisors

    compiled = mlirpipe.compile(model, (a, b, divisors), **OPTIONS)
    assert "by_warpgroups" in compiled.kernels[0].schedule
    torch.testing.assert_close(
        compiled(a, b, divisors), model(a, b, divisors), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.slow
def test_run_time_sizes_reach_the_tensor_maps(few_multiprocessors, tmp_path):
    layer = torch.nn.Linear(64, 384).to(BFLOAT)

    def model(x):
        heads = layer(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads, is_causal=True)

    compiled = mlirpipe.compile(
        model, (randn(2, 70, 64, dtype=BFLOAT),), dynamic_shapes=True, **OPTIONS
    )
    assert sum("by_warpgroups" in kernel.schedule for kernel in compiled.kernels) == 2
    compiled.save(tmp_path / "model.mlp")
    loaded = mlirpipe.load(tmp_path / "model.mlp", emulate=True)
    for shape in ((1, 1), (3, 401), (2, 130)):
        x = randn(*shape, 64, dtype=BFLOAT)
        torch.testing.assert_close(loaded(x), model(x), atol=2e-2, rtol=2e-2)


def test_operands_that_tma_cannot_read_keep_mma_sync():
    _, (step,) = check(
        torch.mm, randn(70, 67, dtype=BFLOAT), randn(67, 72, dtype=BFLOAT), arch="sm_90a"
    )
    assert step.counts.mma_instructions > step.counts.wgmma_instructions == 0


def small_matmul():
    args = randn(128, 512, dtype=BFLOAT), randn(512, 64, dtype=BFLOAT)
    return mlirpipe.compile(torch.mm, args, **OPTIONS), args


def test_its_schedule_is_refused_for_another_gpu(few_multiprocessors):
    compiled, args = small_matmul()
    pipeline = mlirpipe.Pipeline.default("sm_90").insert_before(
        "mlirpipe-gpu-schedule", compiled.kernels[0].schedule
    )
    with pytest.raises(CompileError, match="need sm_90a, not sm_90"):
        check(torch.mm, *args, arch="sm_90", pipeline=pipeline)


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"mbarrier\.try_wait[^;]*;", "mov.pred done, 1;", "race|uninitialised|more threads"),
        (r"(wait_group\S+) 1;", r"\1 3;", "unfinished wgmma|race"),
        (r"@first mbarrier[^;]*;", "", "deadlock"),
        (r"bar\.warp\.sync[^;]*;", "", "race"),
    ],
)
def test_a_planted_fault_is_caught(pattern, replacement, message, few_multiprocessors):
    compiled, args = small_matmul()
    (plan,) = compiled._first.program.plans
    ((name, code),) = plan.kernels.items()
    broken = replace(code, code=re.sub(pattern, replacement, code.code.decode()).encode())
    executor = CudaExecutor(replace(plan, kernels={name: broken}), EmulatedDriver("sm_90a"))
    with pytest.raises(Fault, match=message):
        executor.run(args, [torch.empty(128, 64, dtype=BFLOAT)])


def test_the_driver_is_given_tensor_maps_and_a_grid_that_it_can_hold():
    x = torch.zeros(4096, 4096, dtype=BFLOAT)
    (plan,) = mlirpipe.compile(torch.mm, (x, x.clone()), target="sm_90a")._first.program.plans
    with (gpu := StandIn()).installed() as driver:
        CudaExecutor(plan, driver).run([x, x], [x.clone()])
    assert gpu.launched[0][1] == (132, 1, 1)
    boxes = [box for *_, box in gpu.tensor_maps]
    assert sorted(boxes) == [[64, 64], [64, 128]]


@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", torch.float), ("sm_90a", BFLOAT)])
def test_one_query_splits_its_keys_among_blocks(arch, dtype):
    def model(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    mask = torch.ones(2, 1, 700, dtype=torch.bool)
    mask[0], mask[1, :, :400] = False, False
    key, value = randn(2, 1, 2, 700, 32, dtype=dtype)
    compiled, _ = check(model, randn(1, 2, 1, 32, dtype=dtype), key, value.clone(), mask, arch=arch)
    first, _ = next(iter(compiled._first.program.plans[0].kernels.values())).launches
    assert first.grid[0] >= 8


def test_a_matmul_whose_batch_has_two_strides_is_left_to_the_other_schedule():
    weights, values = randn(2, 64, 2, 64, dtype=BFLOAT) / 8, randn(2, 64, 2, 64, dtype=BFLOAT)

    def model(weights, values):
        return (weights.transpose(1, 2) @ values.transpose(1, 2)).transpose(1, 2).contiguous()

    compiled = mlirpipe.compile(model, (weights, values), **OPTIONS)
    torch.testing.assert_close(compiled(weights, values), model(weights, values))
