"""The emulator runs what another compiler wrote, so a misreading of PTX is not shared with it."""

import re
from dataclasses import replace

import gpu_triton_kernels as kernels
import pytest
import torch
from gpu_triton import Boxes, plan_of
from random_kernels import randn
from slow_cases import slow
from torch.nn import functional as F

from mlirpipe.runtime.gpu.emulator import EmulatedDriver, Fault
from mlirpipe.runtime.gpu.launcher import CudaExecutor

HALF, BFLOAT, FLOAT = torch.half, torch.bfloat16, torch.float
LIMITS = {HALF: 5e-4, BFLOAT: 4e-3, FLOAT: 1e-6}
LAYOUTS = [(False, False), (False, True), (True, False), (True, True)]


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))


def error_of(plan, tensors, expected):
    driver = EmulatedDriver(plan.target)
    driver.limits = driver.limits._replace(cuda_version=(99, 0))
    *inputs, result = tensors
    CudaExecutor(plan, driver).run(inputs, [result.fill_(torch.nan)])
    return ((result.view(expected.shape) - expected).norm() / expected.norm()).item()


def instructions_of(plan):
    return plan.kernels["triton"].code.decode()


def edited(plan, pattern, replacement, count=0):
    text, found = re.subn(pattern, replacement, instructions_of(plan), count=count)
    assert found
    return replace(plan, kernels={"triton": replace(plan.kernels["triton"], code=text.encode())})


def operands(sizes, dtype, turned):
    m, n, k = sizes
    pair = randn(m, k, dtype=dtype), randn(k, n, dtype=dtype)
    stored = [x.t().contiguous() if flag else x for x, flag in zip(pair, turned, strict=True)]
    return *stored, torch.empty(m, n, dtype=dtype), pair[0].double() @ pair[1].double()


def constants_for(tile, turned):
    names = "ROWS", "COLUMNS", "DEPTH", "LEFT_TURNED", "RIGHT_TURNED"
    return dict(zip(names, (*tile, *turned), strict=True))


def matmul(arch, dtype, turned, sizes=(80, 96, 160), tile=(64, 64, 32), tf32=True, **options):
    *tensors, expected = operands(sizes, dtype, turned)
    constants = constants_for(tile, turned) | {"PRECISION": "tf32" if tf32 else "ieee"}
    grid = -(-sizes[0] // tile[0]), -(-sizes[1] // tile[1])
    return *plan_of(kernels.matmul, arch, grid, [*tensors, *sizes], constants, **options), expected


def matmul_by_tma(turned, tile=(64, 128, 64), dtype=HALF, specialize=False):
    sizes = 104, 136, 328
    *tensors, expected = operands(sizes, dtype, turned)
    rows, columns, depth = tile
    shapes = (rows, depth), (depth, columns), (rows, columns)
    boxes = [
        Boxes(tensor, shape[::-1] if flag else shape)
        for tensor, shape, flag in zip(tensors, shapes, (*turned, False), strict=True)
    ]
    constants = constants_for(tile, turned) | {"SPECIALIZE": specialize}
    grid = -(-sizes[0] // rows), -(-sizes[1] // columns)
    return *plan_of(kernels.matmul_by_tma, "sm_90a", grid, [*boxes, sizes[2]], constants), expected


@pytest.mark.parametrize(("arch", "instruction"), [("sm_80", "mma.sync"), ("sm_90a", "wgmma")])
@pytest.mark.parametrize("dtype", [slow(HALF), BFLOAT, slow(FLOAT)])
@pytest.mark.parametrize("turned", LAYOUTS)
def test_matmul_on_tensor_cores(arch, instruction, dtype, turned):
    plan, tensors, expected = matmul(arch, dtype, turned)
    assert instruction in instructions_of(plan)
    assert error_of(plan, tensors, expected) < (1e-3 if dtype == FLOAT else LIMITS[dtype])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (FLOAT, {"tf32": False, "tile": (32, 32, 16)}),
        (HALF, {"sizes": (50, 37, 71), "tile": (32, 32, 32), "num_warps": 2}),
        (HALF, {"tile": (16, 16, 16), "num_warps": 1}),
    ],
)
def test_matmul_by_fma_or_ragged_or_in_one_warp(dtype, options):
    assert error_of(*matmul("sm_80", dtype, LAYOUTS[0], **options)) < LIMITS[dtype]


@pytest.mark.parametrize(
    ("turned", "tile", "dtype"),
    [
        *((turned, (64, 128, 64), BFLOAT) for turned in LAYOUTS),
        (LAYOUTS[0], (64, 32, 32), HALF),
        (LAYOUTS[0], (64, 16, 16), HALF),
    ],
)
def test_matmul_by_tma_in_each_swizzle(turned, tile, dtype):
    plan, tensors, expected = matmul_by_tma(turned, tile, dtype)
    assert "cp.async.bulk.tensor" in instructions_of(plan)
    assert error_of(plan, tensors, expected) < LIMITS[dtype]


def test_matmul_of_bytes():
    a, b = torch.randint(-128, 128, (2, 64, 64), dtype=torch.int8)
    result = torch.zeros(64, 64, dtype=torch.int32)
    plan, _ = plan_of(kernels.byte_matmul, "sm_80", (1,), [a, b, result], {"SIDE": 64})
    assert "m16n8k32" in instructions_of(plan)
    CudaExecutor(plan, EmulatedDriver("sm_80")).run([a, b], [result])
    assert torch.equal(result, a.int() @ b.int().T)


def test_producer_and_consumer_warps():
    plan, tensors, expected = matmul_by_tma(LAYOUTS[0], specialize=True)
    assert "setmaxnreg" in instructions_of(plan)
    # Triton cannot halve 64 rows, so both consumers compute and store all of them.
    with pytest.raises(Fault, match="race on argument 10"):
        error_of(plan, tensors, expected)
    one_store = edited(plan, r"@%p\d+ cp\.async\.bulk\.tensor\.2d\.global.*;", "", count=1)
    assert error_of(one_store, tensors, expected) < LIMITS[HALF]


@pytest.mark.parametrize(("dtype", "length"), [(FLOAT, 1000), (HALF, 2048)])
def test_softmax(dtype, length):
    x = randn(5, length, dtype=dtype)
    arguments = [x, torch.empty_like(x), length]
    plan, tensors = plan_of(kernels.softmax, "sm_80", (5,), arguments, {"WIDTH": 2048})
    assert error_of(plan, tensors, x.double().softmax(-1)) < LIMITS[dtype]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(("dtype", "is_causal"), [(HALF, False), (BFLOAT, True)])
def test_attention(arch, dtype, is_causal):
    *inputs, result = randn(4, 2, 192, 64, dtype=dtype)
    constants = {"ROWS": 64, "KEYS": 32, "SIZE": 64, "CAUSAL": is_causal}
    plan, tensors = plan_of(kernels.attention, arch, (3, 2), [*inputs, result, 192], constants)
    expected = F.scaled_dot_product_attention(*(x.double() for x in inputs), is_causal=is_causal)
    assert error_of(plan, tensors, expected) < LIMITS[dtype]


def test_attention_by_tma():
    tensors = randn(4, 2, 192, 64, dtype=HALF)
    boxes = [Boxes(tensor.view(-1, 64), (64, 64)) for tensor in tensors]
    constants = {"ROWS": 64, "KEYS": 64, "SIZE": 64}
    plan, flat = plan_of(kernels.attention_by_tma, "sm_90a", (3, 2), [*boxes, 192], constants)
    expected = F.scaled_dot_product_attention(*tensors[:3].double())
    assert error_of(plan, flat, expected) < LIMITS[HALF]


CASES = {
    "ampere": lambda: matmul("sm_80", HALF, LAYOUTS[0]),
    "tma": lambda: matmul_by_tma(LAYOUTS[0], dtype=BFLOAT),
    "specialized": lambda: matmul_by_tma(LAYOUTS[0], specialize=True),
}


@pytest.mark.parametrize(
    ("case", "pattern", "replacement", "message"),
    [
        ("ampere", r"bar\.sync\s+0;", "", "race"),
        ("ampere", r"cp\.async\.wait_group.*;", "", "unfinished cp.async"),
        ("tma", r"mbarrier\.try_wait.*;", "mov.pred complete, 1;", "has not waited for"),
        ("tma", r"(expect_tx.*), 24576;", r"\1, 8192;", "has not waited for"),
        ("tma", r"(expect_tx.*), 24576;", r"\1, 32768;", "deadlock"),
        ("tma", r"wgmma\.fence.*;", "", "no wgmma.fence"),
        ("tma", r"(wgmma\.wait_group\S+\s+)0;", r"\g<1>1;", "during an unfinished wgmma"),
        ("tma", r"(wgmma\.wait_group\S+\s+)1;", r"\g<1>4;", "written during an unfinished wgmma"),
        ("tma", r"fence\.proxy.*;", "", "no proxy fence"),
        ("tma", r"cp\.async\.bulk\.wait_group.*;", "", "a block ends while a bulk store"),
        ("specialized", r"bar\.sync\s+[23], 128;", "", "race on shared"),
        ("specialized", r"@%p\d+ mbarrier\.arrive\.shared.*;", "", "deadlock"),
    ],
)
def test_a_planted_fault_is_caught(case, pattern, replacement, message):
    plan, tensors, expected = CASES[case]()
    with pytest.raises(Fault, match=message):
        error_of(edited(plan, pattern, replacement), tensors, expected)
