"""Any setting of a CPU schedule's knobs gives eager's answer, on any number of threads."""

import copy
import random
import re

import models
import pytest
import torch
from eager import assert_near, check, poisoned
from random_kernels import DRAWS, FAMILIES, assert_matches, choose_at_random, randn, size
from slow_cases import slow, slow_after
from torch import nn
from torch.nn import functional as F

import mlirpipe
from mlirpipe.cpu.target import CpuTarget

WINOGRAD_LIMIT = 1e-5


def linear(rng):
    """Weights that are packed, for one row or for many."""
    depth, width = size(rng, 700), size(rng, 300)
    up, gate = nn.Linear(depth, width), nn.Linear(depth, width, bias=False)
    model = nn.ModuleList([up, gate])
    model.forward = rng.choice(
        [lambda x: F.gelu(up(x)), lambda x: F.silu(gate(x)) * up(x), lambda x: up(x) + x[..., :1]]
    )
    return model, (randn(rng.randint(1, 2), rng.choice((1, size(rng, 300))), depth),)


def window(rng):
    channels, side, stride = size(rng, 40), rng.choice((2, 3, 5)), rng.randint(1, 2)
    last = rng.choice(
        [
            nn.Conv2d(channels, channels, side, stride, side // 2, groups=channels),
            nn.MaxPool2d(side, stride, side // 2, ceil_mode=True),
            nn.AvgPool2d(side, stride, side // 2),
        ]
    )
    model = nn.Sequential(nn.Conv2d(3, channels, 1), last, nn.ReLU6(), nn.Conv2d(channels, 9, 1))
    return model, (randn(rng.randint(1, 2), 3, 4 + size(rng, 24), 4 + size(rng, 24)),)


def winograd(rng):
    channels, gap = [16 * rng.randint(1, 4) for _ in range(3)], rng.choice((1, 2, 7))
    model = nn.Sequential(
        nn.Conv2d(*channels[:2], 3, padding=gap, dilation=gap),
        nn.BatchNorm2d(channels[1]).eval(),
        nn.ReLU(),
        nn.Conv2d(*channels[1:], 3, padding=rng.randint(0, 2)),
    )
    return model, (randn(rng.randint(1, 2), channels[0], 3 + size(rng, 24), 3 + size(rng, 24)),)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("seed", slow_after(1, range(DRAWS)))
@pytest.mark.parametrize("family", [*FAMILIES, linear, window, winograd])
def test_any_setting_of_the_knobs_is_right(family, seed, monkeypatch, set_threads):
    rng = random.Random(f"cpu {family.__name__} {seed}")
    choose_at_random(monkeypatch, rng)
    model, args = family(rng)
    compiled = mlirpipe.compile(model, args, fallback=False)
    results = []
    for threads in (1, 2, rng.randint(3, 9)):
        set_threads(threads)
        with poisoned():
            results.append(compiled(*args))
    if family is linear:
        assert_near(results[0], model(*args), 2e-6)
    else:
        assert_matches(results[0], model, args, WINOGRAD_LIMIT if family is winograd else None)
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0, equal_nan=True)


def test_a_large_3x3_convolution_uses_winograd_within_the_error_bar():
    model, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 27, 30)
    compiled = mlirpipe.compile(model, (x,))
    assert any("mlirpipe.winograd" in kernel.schedule for kernel in compiled.kernels)
    assert_near(compiled(x), model(x), WINOGRAD_LIMIT)


@pytest.mark.parametrize("dynamic_shapes", [None, True])
@pytest.mark.parametrize(("gap", "padding"), [slow(2, 0), (3, 3), slow(6, 8)])
def test_a_dilated_convolution_uses_winograd(gap, padding, dynamic_shapes):
    model, x = nn.Conv2d(64, 64, 3, padding=padding, dilation=gap), torch.randn(2, 64, 35, 47)
    compiled = mlirpipe.compile(model, (x,), dynamic_shapes=dynamic_shapes)
    assert any("mlirpipe.winograd" in kernel.schedule for kernel in compiled.kernels)
    for image in (x, torch.randn(3, 64, 17, 22)) if dynamic_shapes else (x,):
        with poisoned():
            assert_near(compiled(image), model(image), WINOGRAD_LIMIT)


def test_unequal_dilations_are_convolved_directly():
    model, x = nn.Conv2d(64, 64, 3, dilation=(2, 3)), torch.randn(1, 64, 27, 30)
    compiled = mlirpipe.compile(model, (x,))
    assert not any("mlirpipe.winograd" in kernel.schedule for kernel in compiled.kernels)
    assert_near(compiled(x), model(x), 2e-6)


def test_a_convolution_after_a_group_norm_uses_winograd():
    layers = (nn.Conv2d(3, 64, 1), nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1))
    model, x = nn.Sequential(*layers), torch.randn(2, 3, 28, 33)
    compiled = mlirpipe.compile(model, (x,))
    assert any("mlirpipe.winograd" in kernel.schedule for kernel in compiled.kernels)
    assert_near(compiled(x), model(x), WINOGRAD_LIMIT)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("offset", [0, 1000])
def test_a_group_norm_by_bands_is_as_accurate_as_eager(layout, affine, offset):
    model = nn.GroupNorm(3, 15, affine=affine)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    x = (torch.randn(2, 15, 21, 45) + torch.arange(21)[:, None] + offset).to(memory_format=layout)
    compiled = mlirpipe.compile(model, (x,), fallback=False)
    exact = copy.deepcopy(model).double()(x.double())
    for _ in range(2):  # The second call takes the shortcut.
        with poisoned():
            assert (compiled(x) - exact).norm() <= 4 * (model(x) - exact).norm()


@pytest.mark.parametrize("kind", [nn.Conv3d, nn.ConvTranspose3d])
def test_a_grouped_convolution_in_three_dims_has_no_kernel_for_each_group(kind):
    model, x = kind(12, 18, (2, 3, 3), (1, 2, 1), 1, groups=6), torch.randn(2, 12, 5, 7, 9)
    compiled = mlirpipe.compile(model, (x,), fallback=False)
    with poisoned():
        assert_matches(compiled(x), model, (x,))
    assert compiled.profile(x).total.calls < 6


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_each_tile_of_a_stack_reads_one_part(dim):
    parts = tuple(torch.randn(11, 5, 67))
    compiled = mlirpipe.compile(lambda *xs: torch.stack(xs, dim), parts, fallback=False)
    assert dim == 2 or "peel" in compiled.kernels[0].schedule
    with poisoned():
        assert torch.equal(compiled(*parts), torch.stack(parts, dim))


def innermost_loops(assembly):
    """The instructions from each label to the jump back to it, where no other label intervenes."""
    blocks = re.split(r"^(\.LBB\w+):", assembly, flags=re.MULTILINE)[1:]
    for label, code in zip(blocks[::2], blocks[1::2], strict=True):
        if jump := re.search(rf"^\s+j\w+\s+{re.escape(label)}$", code, re.MULTILINE):
            yield code[: jump.start()]


@pytest.mark.parametrize("name", [pytest.param("resnet50", marks=pytest.mark.slow), "llama"])
@pytest.mark.parametrize(("cpu", "register"), [("x86-64-v3", "%ymm"), slow("x86-64-v4", "%zmm")])
def test_sums_of_products_stay_in_the_registers_of_each_cpu(name, cpu, register, monkeypatch):
    monkeypatch.setattr("mlirpipe.compiler.targets.resolve", lambda *_, **__: CpuTarget(cpu))
    monkeypatch.setattr(models, "PIXELS", 96)
    case = models.build(name, layers=1)
    kernels = mlirpipe.compile(case.model, case.args, fallback=False).kernels
    heavy = [k for k in kernels if k.name.startswith(("matmul", "convolution", "attention"))]
    assert len(heavy) >= 5
    for kernel in heavy:
        loops = [code for code in innermost_loops(kernel.ir("asm")) if "vbroadcastss" in code]
        products = [code for code in loops if code.count("vfmadd") > code.count("\n") / 3]
        assert any(register in code for code in products), kernel.name
        for code in products:
            assert not re.search(r"vmov\w+\s+%[xyz]mm\d+, -?\d*\(%r[sb]p\)", code), kernel.name


def test_operands_that_overflow_the_cache_are_fetched_ahead():
    model = nn.Sequential(
        nn.Conv2d(3, 40, 1), nn.Conv2d(40, 40, 3, 2, 1, groups=40), nn.Conv2d(40, 24, 1)
    )
    x = torch.randn(3, 3, 231, 229)
    compiled = mlirpipe.compile(model, (x,))
    assert sum("prefetch_ahead" in kernel.schedule for kernel in compiled.kernels) >= 2
    with poisoned():
        assert_near(compiled(x), model(x), 1e-6)


@pytest.mark.parametrize(
    "layer",
    [nn.Conv2d(1, 2, (3, 1), padding=1), nn.AvgPool2d((3, 1), 1, (1, 0)), nn.Conv2d(1, 2, 1, 1, 1)],
)
def test_padding_that_is_read_through_a_reshape(layer):
    """With a window of one column, rows and columns merge into one dim."""
    check(layer, torch.randn(3, 1, 4, 5))


def test_a_matmul_reads_its_rows_backwards():
    layer, x = nn.Linear(40, 33), torch.randn(21, 40)
    compiled = mlirpipe.compile(lambda x: layer(x.flip(0)), (x,), fallback=False)
    with poisoned():
        assert_near(compiled(x), layer(x.flip(0)), 1e-6)
