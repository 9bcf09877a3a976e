import re

import pytest
import torch
from emulated import check
from random_kernels import randn
from slow_cases import slow
from torch import nn
from torch.nn import functional as F

import mlirpipe
from mlirpipe.errors import InputError, OutOfRangeError
from mlirpipe.runtime.gpu.executors import emulate_steps

HALF = torch.float16
MATH = (
    *(torch.exp, torch.expm1, torch.sin, torch.cos, torch.tan, torch.atan, torch.tanh, torch.sinh),
    *(torch.erf, torch.sigmoid, torch.floor, torch.ceil, torch.round, torch.trunc, torch.asinh),
    *(lambda x: x.abs().log(), lambda x: x.abs().log1p(), lambda x: x.abs().sqrt()),
    *(lambda x: x.abs().rsqrt(), lambda x: x.abs() ** 1.7, lambda x: x % 0.75, torch.reciprocal),
    *(lambda x: torch.atan2(x, x.flip(0)), lambda x: x.clamp(-1, 1), lambda x: (x * 2**20).sin()),
)


def mapping_of(kernel):
    return re.search(r'"mlirpipe\.(map_\w+|call_cublas)"', kernel.schedule)[1]


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 1e-6), slow(torch.float64, 1e-14), slow(torch.bfloat16, 8e-3)],
)
def test_math_functions_run_through_libdevice(dtype, tolerance):
    x = torch.cat(
        [randn(56) * 3, torch.tensor([0, 1, -1, 0.5, 2.5, torch.inf, -torch.inf, torch.nan])]
    )
    x = x.to(dtype)

    def model(x):
        return [function(x) for function in MATH]

    actual = mlirpipe.compile(model, (x,), target="sm_80", emulate=True, fallback=False)(x)
    torch.testing.assert_close(actual, model(x), rtol=tolerance, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64])
def test_integer_arithmetic(dtype):
    def model(a, b):
        return a // b, a % b, a // 7, a * b - a, (a ^ b) >> 2, a.abs() < b, a.float().long()

    check(model, randn(70, dtype=dtype), randn(71, dtype=dtype)[1:].abs() % 9 + 1)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(
    ("model", "shape", "rereads"),
    [
        (F.gelu, (128, 3072), 0),
        (lambda x: x * 2 + 1, (197, 197), 0),
        (lambda x: x.softmax(-1), (96, 1024), 0),
        (lambda x: x.softmax(-1), (96, 197), 0),
        (lambda x: x.softmax(-1), (8, 8192), 0),
        (lambda x: x.permute(1, 2, 0).contiguous(), (256, 7, 7), 0),
        (lambda x: x.t().contiguous(), (256, 192), 0),
        (lambda x: torch.cat([x[:, 32:], x[:, :32]], 1), (128, 64), 1),
        (nn.LayerNorm(768), (128, 768), 2),
    ],
)
def test_memory_bound_kernels_move_few_sectors(model, shape, rereads, dtype):
    """`rereads` counts the loads that a cache serves, such as a norm's weights in every row."""
    model = model.to(dtype) if isinstance(model, nn.Module) else model
    x = randn(*shape, dtype=dtype)
    _, (step,) = check(model, x)
    assert step.counts.sectors <= 1.1 * step.counts.minimum_sectors
    assert step.counts.sectors <= 1.1 * (2 + rereads) * x.nbytes / 32


def test_accesses_are_sixteen_bytes_wide():
    compiled, _ = check(lambda x, y: x + y, randn(64, 96, dtype=HALF), randn(96, dtype=HALF))
    accesses = re.findall(r"(?:ld|st)\.global\S*", compiled.kernels[0].ir("ptx"))
    assert len(accesses) == 3
    assert all(access.endswith((".v4.b32", ".v2.b64")) for access in accesses)


@pytest.mark.parametrize("right_is_turned", [slow(False), True])
def test_a_large_matmul_has_no_bank_conflicts_in_its_main_loop(right_is_turned):
    def sampled(depth):
        shapes = (4096, depth), (4096, depth) if right_is_turned else (depth, 4096)
        args = tuple(torch.zeros(shape, dtype=HALF) for shape in shapes)
        model = F.linear if right_is_turned else torch.matmul
        (plan,) = mlirpipe.compile(model, args, target="sm_80")._first.program.plans
        (step,) = emulate_steps(plan, args, [torch.empty(4096, 4096, dtype=HALF)], sampled_blocks=2)
        assert (step.counts.mma_flops, step.spill_bytes) == (2 * 4096**2 * depth, 0)
        return step.counts

    whole, half = sampled(4096), sampled(2048)
    # Only the main loop grows with the depth.
    assert whole.shared_wavefronts > 1.9 * half.shared_wavefronts
    assert whole.bank_conflicts == half.bank_conflicts


@pytest.fixture
def restored_tf32():
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("turned", [False, True])
def test_tf32_is_used_only_where_torch_allows_it(turned, restored_tf32):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv2d(16, 24, 3, padding=1)

        def forward(self, a, b, image):
            return a @ (b.t() if turned else b), self.convolution(image)

    def on_tensor_cores(limit):
        args = randn(40, 72), randn(72, 72), randn(1, 16, 9, 9)
        _, steps = check(Model(), *args, limit=limit)
        return sorted(s.step.kernel for s in steps if s.counts.mma_instructions)

    assert on_tensor_cores(None) == []
    torch.backends.cuda.matmul.allow_tf32 = True
    assert on_tensor_cores(5e-4) == ["convolution_0", "matmul_0"]
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert on_tensor_cores(5e-4) == ["matmul_0"]


def test_a_skinny_matmul_splits_its_depth_among_blocks():
    compiled, _ = check(nn.Linear(4096, 40).half(), randn(8, 4096, dtype=HALF))
    assert compiled.kernels[0].ir("gpu").count("gpu.launch_func") == 2


@pytest.mark.parametrize("length", [70_000, 40_001])
def test_a_long_reduction_is_shared_among_blocks(length):
    compiled, _ = check(lambda x: (x - 9).amax(-1) * 2, randn(3, length))
    assert compiled.kernels[0].ir("gpu").count("gpu.launch_func") == 2


def test_three_neighbouring_loads_at_the_end_of_a_buffer():
    check(F.linear, randn(3), randn(4, 3))


def test_both_projections_of_a_gated_mlp_share_a_launch():
    def model(x, gate, up):
        return F.silu(x @ gate) * (x @ up)

    weights = randn(2, 48, 72, dtype=HALF)
    _, (step,) = check(model, randn(33, 48, dtype=HALF), weights[0], weights[1].clone())
    assert step.counts.mma_instructions


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_attention_is_one_launch_that_skips_what_a_causal_mask_hides(dtype):
    def work(is_causal):
        def model(x):
            return F.scaled_dot_product_attention(x[0], x[1], x[2], is_causal=is_causal)

        compiled, (step,) = check(model, randn(3, 1, 1, 500, 32, dtype=dtype))
        assert compiled.kernels[0].ir("gpu").count("gpu.launch_func") == 1
        return step.counts.mma_instructions or step.counts.fma_instructions

    assert work(is_causal=True) < 0.6 * work(is_causal=False)


def test_attention_written_by_hand_keeps_eagers_nan_for_a_hidden_row():
    def model(q, k, v, mask):
        return ((q @ k.mT) / 4).masked_fill(mask, -torch.inf).softmax(-1) @ v

    mask = randn(24, 40) > 0
    mask[3], mask[4, :39] = True, True
    mask[4, 39] = False
    compiled, _ = check(model, randn(2, 24, 16), randn(2, 40, 16), randn(2, 40, 20), mask)
    assert [mapping_of(kernel) for kernel in compiled.kernels] == ["map_attention"]


def test_attention_with_no_mapping_of_its_own_runs_in_several_launches():
    q, k, v = (randn(1, 2, 30, 24 + i // 2, dtype=torch.float64) for i in range(3))
    compiled, _ = check(F.scaled_dot_product_attention, q, k, v)
    assert compiled.kernels[0].ir("gpu").count("gpu.launch_func") > 1


@pytest.mark.parametrize(
    "model",
    [
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d(1),
        nn.Conv2d(16, 16, 5, padding=2, groups=16),
        nn.ConvTranspose2d(16, 8, 3, stride=2),
        nn.GroupNorm(4, 16),
        nn.ReplicationPad2d(4),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        lambda x: x.cumsum(-1),
        lambda x: x.var(),
    ],
)
def test_windows_and_other_shapes_of_work(model):
    check(model, randn(2, 16, 11, 8))


def test_an_index_out_of_range_is_reported_and_never_read():
    model = nn.Sequential(nn.Embedding(50, 24), nn.LayerNorm(24))
    tokens = torch.arange(10).reshape(2, 5)
    compiled, _ = check(model, tokens)
    for wrong in (50, -1, 2**32 + 1):
        with pytest.raises(OutOfRangeError, match=r"out of range.*kernel \w+ in [01]"):
            compiled(tokens.index_fill(1, torch.tensor([3]), wrong))


@pytest.mark.parametrize(
    ("model", "launches"),
    [(lambda a, b: a @ b.mT, 0), (lambda a, b: (a @ b.mT + 1).relu(), 1)],
)
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_a_matmul_can_be_left_to_cublas(model, launches, dtype):
    args = randn(3, 20, 33, dtype=dtype), randn(3, 17, 33, dtype=dtype)
    pipeline = mlirpipe.Pipeline("mlirpipe-to-gpu{cublas=always}")
    compiled, (step,) = check(model, *args, pipeline=pipeline)
    (kernel,) = compiled.kernels
    assert mapping_of(kernel) == "call_cublas"
    assert kernel.ir("gpu").count("gpu.launch_func") == launches
    assert re.search(rf"func private @\w+_cublas.*flops = {2 * 3 * 20 * 17 * 33}", kernel.ir("gpu"))
    assert step.counts.fma_instructions == step.counts.mma_instructions == 0


def test_a_pipeline_with_no_schedule_still_runs():
    pipeline = mlirpipe.Pipeline.default("sm_90").remove("mlirpipe-gpu-schedule")
    check(lambda x: (x @ x).softmax(0), randn(9, 9), arch="sm_90", pipeline=pipeline)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_code_compiles_but_is_never_emulated_silently():
    x = randn(8)
    compiled = mlirpipe.compile(torch.relu, (x,), target="sm_120")
    assert ".target sm_120" in compiled.kernels[0].ir("ptx")
    with pytest.raises(InputError, match=r"no CUDA GPU.*emulate=True"):
        compiled(x)
    with pytest.raises(InputError, match=r"no CUDA GPU.*sm_80"):
        mlirpipe.compile(torch.relu, (x,), target="cuda")
    with pytest.raises(InputError, match=r"unknown GPU architecture 'sm_70'.*sm_80"):
        mlirpipe.compile(torch.relu, (x,), target="sm_70")


def test_a_transposed_operand_goes_through_shared_memory_whichever_it_is():
    _, (step,) = check(lambda x, y: x + y.T, randn(96, 64), randn(64, 96))
    assert step.counts.sectors == step.counts.minimum_sectors
