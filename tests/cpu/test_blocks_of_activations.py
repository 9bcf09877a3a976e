"""Products of narrow weights and int8 activations that have a scale for each block."""

import random

import pytest
import torch
from eager import fenced, fenced_results, poisoned
from random_kernels import DRAWS, assert_matches, choose_at_random, randn, size
from test_narrow_weights import HOST, LEVELS, assembly, codes, module, scales
from torch.nn import functional as F

import mlirpipe
from mlirpipe.cpu.machines.machine import Machine


def scaled(values, factors, dim=-1):
    """`values` times one of `factors` for each block along `dim`."""
    blocks = values.unflatten(dim, (factors.shape[dim], -1)).to(factors.dtype)
    dim %= values.dim()
    return (blocks * factors.unsqueeze(dim + 1)).flatten(dim, dim + 1)


def linear(rng):
    block, count = rng.choice((8, 12, 24, 32, 32, 64)), 2 * rng.choice((1, 3, 5, 128))
    rows, width = rng.choice((1, 3, size(rng, 60))), size(rng, 200)
    w, is_gated = codes(width, block * count, bits=rng.choice((4, 8))), rng.random() < 0.3

    def forward(m, x, factors):
        x = scaled(x, factors)
        result = F.linear(x, scaled(m.w, m.s))
        return result * F.linear(x, scaled(m.v, m.s)) if is_gated else result.relu()

    s = scales(width, rng.choice((1, count // 2, count)))
    return module(forward, w=w, v=w.flip(0), s=s), codes(rows, block * count), scales(rows, count)


def convolution(rng):
    block, count, side = rng.choice((8, 24, 32)), rng.randint(1, 3), rng.choice((1, 3, 3))
    features, stride, padding = size(rng, 80), rng.randint(1, 2), rng.randint(0, 1)
    w = codes(features, block * count, side, side, bits=rng.choice((4, 8)))
    images, *sides = rng.randint(1, 2), 3 + size(rng, 12), 3 + size(rng, 12)

    def forward(m, x, factors):
        return F.conv2d(scaled(x, factors, 1), m.w * m.s, None, stride, padding)

    args = codes(images, block * count, *sides), scales(images, count, *sides)
    layout = rng.choice((torch.contiguous_format, torch.channels_last))
    model = module(forward, w=w, s=scales(features, 1, 1, 1))
    return model, *(each.contiguous(memory_format=layout) for each in args)


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("family", [linear, convolution])
def test_any_blocks_with_any_knobs_are_right(family, seed, monkeypatch):
    rng = random.Random(f"blocks {family.__name__} {seed}")
    torch.manual_seed(seed)
    choose_at_random(monkeypatch, rng)
    model, *args = family(rng)
    target = rng.choice(LEVELS[: 4 if "avx512f" in HOST.features else 3] + ("cpu",) * 2)
    is_dynamic = family is linear and len(args[0]) > 1 and rng.random() < 0.4
    rows = ({0: torch.export.Dim.AUTO},) * 2 if is_dynamic else False
    compiled = mlirpipe.compile(model, (*args,), target=target, fallback=False, dynamic_shapes=rows)
    for count in (len(args[0]), len(args[0]) // 2 + 1)[: 1 + is_dynamic]:
        given = [each[:count] for each in args]
        with fenced_results():
            actual = compiled(*(fenced(x) if x.is_contiguous() else x for x in given))
        assert_matches(actual, model, given, limit=4e-6)


@pytest.mark.parametrize("dot", HOST.dots("i8")[::2], ids=lambda dot: dot.name)
@pytest.mark.parametrize("bits", [4, 8])
def test_sums_of_blocks_are_exact_at_the_ends_of_their_range(dot, bits, monkeypatch):
    monkeypatch.setattr(Machine, "dots", lambda *_: [dot])
    monkeypatch.setattr("mlirpipe.compiler.cache.read", lambda *_: None)
    monkeypatch.setattr("mlirpipe.compiler.cache.write", lambda *_: None)
    w, x, factors = codes(21, 96, bits=bits), codes(5, 96), 2.0 ** torch.randint(2, (5, 3))
    w[0], w[1] = w.min(), w.max()
    x[0], x[1] = -128, 127
    model = module(lambda m, x, factors: F.linear(scaled(x, factors), m.w.float()), w=w)
    compiled = mlirpipe.compile(model, (x, factors), fallback=False)
    with poisoned():
        assert torch.equal(compiled(x, factors), model(x, factors))
    assert ("vpdpbusd" if dot.is_fused else "pmaddwd") in assembly(compiled)


@pytest.mark.parametrize("target", ["x86-64-v3", pytest.param("x86-64-v2", marks=pytest.mark.slow)])
def test_rounded_inputs_take_the_weights_signs_exactly(target):
    model, x = torch.nn.Linear(96, 150, bias=False), codes(7, 96).clamp(min=-127).float()
    model.weight.data = codes(150, 96).clamp(min=-127).float()
    for values in (x, model.weight.data):  # Every block's scale is then 1.
        values[:, ::32], values[0], values[1] = 127, -127, 127
    rows = ({0: torch.export.Dim.AUTO},)
    compiled = mlirpipe.compile(model, (x,), quantize="int8", target=target, dynamic_shapes=rows)
    for count in (7, 2, 1):
        with fenced_results():
            assert torch.equal(compiled(fenced(x[:count])), model(x[:count]))
    assert "psignb" in assembly(compiled)


@pytest.mark.parametrize(("rows", "knob"), [(1, "split_k"), (270, "k_block")])
@pytest.mark.parametrize(
    "kind", ["bf16", pytest.param("int8", marks=pytest.mark.slow), "int4 in blocks"]
)
def test_a_long_k_of_narrow_weights_is_cut_in_chunks(kind, rows, knob):
    depth, width = 1 << 15, 70
    if kind == "bf16":
        model = torch.nn.Linear(depth, width).bfloat16()
        args = (randn(rows, depth, dtype=torch.bfloat16),)
    else:
        count = 1 if kind == "int8" else depth // 32
        w, s = codes(width, depth, bits=int(kind[3])), scales(width, count)
        model = module(lambda m, x, each: F.linear(scaled(x, each), scaled(m.w, m.s)), w=w, s=s)
        args = codes(rows, depth), scales(rows, count)
    compiled = mlirpipe.compile(model, args, fallback=False)
    with poisoned():
        assert_matches(compiled(*args), model, args, limit=2e-3 if kind == "bf16" else 4e-6)
    assert any(f".{knob}" in kernel.schedule for kernel in compiled.kernels)


def test_the_largest_magnitude_of_a_block_keeps_nan_and_infinity():
    x = randn(6, 40)
    x[0], x[1, 39], x[2, 3], x[3, 20], x[3, 21] = -0.0, torch.nan, -torch.inf, -torch.nan, torch.inf
    result = mlirpipe.compile(lambda x: x.abs().amax(1), (x,))(x)
    torch.testing.assert_close(result, x.abs().amax(1), rtol=0, atol=0, equal_nan=True)
