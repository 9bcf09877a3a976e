"""Weights of 4, 8 and 16 bits stay narrow, and their kernels are right on every instruction."""

import random
from dataclasses import replace

import pytest
import torch
from eager import fenced, fenced_results, poisoned
from random_kernels import DRAWS, assert_matches, choose_at_random, randn, size
from torch import nn
from torch.nn import functional as F

import mlirpipe
from mlirpipe.cpu.machines.machine import NATIVE, Machine, machine_named

LEVELS = ("cpu", "x86-64-v2", "x86-64-v3", "x86-64-v4")
HOST = machine_named(NATIVE)


def module(forward, **buffers):
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, value in buffers.items():
        model.register_buffer(name, value)
    return model


def codes(*shape, bits=8, dtype=torch.int8):
    low = -(2 ** (bits - 1)) if dtype == torch.int8 else 0
    return torch.randint(low, low + 2**bits, shape, dtype=dtype)


def scales(*shape):
    return torch.rand(shape) / 100 + 0.001


def weight_bytes(compiled):
    forms = {w.data_ptr(): w for plan in compiled._first.program.plans for w in plan.weights}
    return sum(form.nbytes for form in forms.values())


def assembly(compiled):
    return "".join(kernel.ir("asm") for kernel in compiled.kernels)


def dequantized(rng, *shape):
    """Buffers, and a function that gives a weight from them: by tensor, by row or by group."""
    bits, dtype = rng.choice((4, 8)), rng.choice((torch.int8, torch.int8, torch.uint8))
    rows, depth = shape[0], torch.Size(shape[1:]).numel()
    groups = [depth // n for n in (8, 12, 32) if depth % n == 0 and len(shape) == 2]
    each = rng.choice([(1, 1, 1), (rows, 1, 1), *((rows, n, 1) for n in groups * 2)])
    zeros = codes(*each, bits=bits, dtype=dtype)
    if rng.random() < 0.7:
        zeros = torch.full_like(zeros, 0 if dtype == torch.int8 else 2 ** (bits - 1))

    def weight(w, s, z):
        return ((w.view(rows, each[1], -1).to(s.dtype) - z.to(s.dtype)) * s).view(shape)

    return (codes(*shape, bits=bits, dtype=dtype), scales(*each), zeros), weight


def activations(rng, *shape):
    """An input, and a function that dequantises it to the dtype of its second argument."""
    dtype = rng.choice((torch.float32, torch.uint8, torch.int8))
    if dtype == torch.float32:
        return randn(*shape), lambda x, _: x
    zero = int(codes(1, dtype=dtype)) * rng.randint(0, 1)
    return codes(*shape, dtype=dtype), lambda x, like: (x.to(like.dtype) - zero) * 0.03125


def linear(rng):
    depth, width = rng.choice((size(rng, 200), 96 * rng.randint(1, 4))), size(rng, 200)
    (w, s, z), weight = dequantized(rng, width, depth)
    x, inputs = activations(rng, rng.choice((1, 3, size(rng, 120))), depth)
    is_gated = rng.random() < 0.3

    def forward(m, x):
        x = inputs(x, m.s)
        result = F.linear(x, weight(m.w, m.s, m.z), m.b)
        return result * F.linear(x, weight(m.v, m.s, m.z)) if is_gated else result.relu()

    return module(forward, w=w, v=w.flip(0), s=s, z=z, b=randn(width)), x


def convolution(rng):
    groups, side, stride = rng.choice((1, 1, 1, 2, 8)), rng.choice((1, 3, 3, 5)), rng.randint(1, 2)
    channels, features = rng.choice(((1, 1), (3, 20), (size(rng, 40), size(rng, 80)), (16, 32)))
    (w, s, z), weight = dequantized(rng, features * groups, channels, side, side)
    x, inputs = activations(rng, rng.randint(1, 2), channels * groups, size(rng, 16), size(rng, 16))

    def forward(m, x):
        x = inputs(x, m.s)
        return F.conv2d(x, weight(m.w, m.s, m.z), None, stride, side // 2, 1, groups).relu()

    layout = rng.choice((torch.contiguous_format, torch.channels_last))
    return module(forward, w=w, s=s, z=z), x.contiguous(memory_format=layout)


def embedding(rng):
    rows, depth = size(rng, 200), rng.choice((size(rng, 100), 96))
    (w, s, z), weight = dequantized(rng, rows, depth)
    is_tied = rng.random() < 0.5

    def forward(m, ids):
        states = F.embedding(ids, weight(m.w, m.s, m.z))
        return F.linear(states.sin(), weight(m.w, m.s, m.z)) if is_tied else states

    return module(forward, w=w, s=s, z=z), torch.randint(rows, (size(rng, 40),))


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("family", [linear, convolution, embedding])
def test_any_dequantising_with_any_knobs_is_right(family, seed, monkeypatch):
    rng = random.Random(f"narrow {family.__name__} {seed}")
    choose_at_random(monkeypatch, rng)
    model, x = family(rng)
    target = rng.choice(LEVELS[: 4 if "avx512f" in HOST.features else 3] + ("cpu",) * 2)
    is_dynamic = family is not convolution and rng.random() < 0.3
    compiled = mlirpipe.compile(
        model, (x,), target=target, fallback=False, dynamic_shapes=is_dynamic
    )
    for given in (x, x[: len(x) // 2 + 1]) if is_dynamic else (x,):
        with fenced_results():
            actual = compiled(fenced(given) if given.is_contiguous() else given)
        assert_matches(actual, model, (given,), limit=4e-6)


@pytest.mark.parametrize("dot", HOST.dots("i8"), ids=lambda dot: dot.name)
@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.uint8), (4, torch.int8)])
def test_integer_sums_are_exact_at_the_ends_of_their_range(dot, bits, dtype, monkeypatch):
    monkeypatch.setattr(Machine, "dots", lambda *_: [dot])
    monkeypatch.setattr("mlirpipe.compiler.cache.read", lambda *_: None)
    monkeypatch.setattr("mlirpipe.compiler.cache.write", lambda *_: None)
    w, x = codes(21, 4099, bits=bits), codes(5, 4099, dtype=dtype)
    w[0], w[1] = w.min(), w.max()
    x[0], x[1] = x.min(), x.max()
    model = module(lambda m, x: x.int() @ m.w.int().t(), w=w)
    compiled = mlirpipe.compile(model, (x,), fallback=False)
    with poisoned():
        assert torch.equal(compiled(x).long(), x.long() @ w.long().t())
    assert ("vpdpbusd" if dot.is_fused else "pmaddwd") in assembly(compiled)


def test_a_sum_too_long_for_32_bits_does_not_wrap():
    w, x = torch.full((8, 70_000), -128, dtype=torch.int8), torch.full((2, 70_000), 255).byte()
    w[0, 0] = 127
    model = module(lambda m, x: F.linear(x.to(m.s.dtype) * 0.5, m.w * m.s), w=w, s=scales(8, 1))
    assert_matches(mlirpipe.compile(model, (x,), fallback=False)(x), model, (x,))


def test_only_a_program_with_a_dot_instruction_requires_it():
    model, x = module(lambda m, x: torch._int_mm(x, m.w), w=codes(32, 32)), codes(4, 32)
    (plan,) = mlirpipe.compile(model, (x,))._first.program.plans
    assert ("avx512vnni" in plan.features) == ("avx512vnni" in HOST.extras)
    (plan,) = mlirpipe.compile(nn.Linear(32, 32), (x.float(),))._first.program.plans
    assert plan.features == HOST.features


@pytest.mark.skipif("avxvnni" not in HOST.extras, reason="needs AVX-VNNI")
def test_avx_vnni_is_the_default_where_there_is_no_avx512(monkeypatch):
    alder_lake = replace(machine_named("x86-64-v3"), extras=("avxvnni",))
    for user in ("schedules.default", "target"):
        monkeypatch.setattr(f"mlirpipe.cpu.{user}.machine_named", lambda _: alder_lake)
    w, x = codes(360, 28), codes(41, 360)
    compiled = mlirpipe.compile(module(lambda m, x: torch._int_mm(x, m.w), w=w), (x,))
    with poisoned():
        assert torch.equal(compiled(x).long(), x.long() @ w.long())
    assert "{vex}\tvpdpbusd" in assembly(compiled) and "zmm" not in assembly(compiled)


def unpacked(pairs):
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).float() - 8


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    ("weight", "stored", "bits"),
    [
        (lambda m: m.w * m.s, lambda: codes(128, 256), 8),
        (lambda m: m.w * m.s, lambda: codes(128, 256, bits=4), 4),
        (lambda m: unpacked(m.w) * m.s, lambda: codes(128, 128, dtype=torch.uint8), 4),
        (
            lambda m: m.table[m.w.long()] * m.s,
            lambda: codes(128, 256, bits=4, dtype=torch.uint8),
            4,
        ),
        (lambda m: m.w.to(m.s.dtype) * m.s, lambda: randn(128, 256).half(), 16),
    ],
    ids=["int8", "int4", "two to a byte", "by a table", "float16"],
)
def test_a_weight_that_is_dequantised_by_hand_stays_narrow(weight, stored, bits, rows):
    x, buffers = randn(rows, 256), {"w": stored(), "s": scales(128, 1), "table": randn(16)}
    model = module(lambda m, x: F.linear(x, weight(m)), **buffers)
    compiled = mlirpipe.compile(model, (x,), fallback=False)
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-5)
    assert weight_bytes(compiled) <= 128 * 256 * bits // 8 + 1024
    assert compiled.kernels[-1].flops <= 2.1 * rows * 128 * 256 or bits == 16


def test_a_narrow_filter_is_not_folded_with_a_norm_or_transformed():
    norm, x = nn.BatchNorm2d(32).eval(), randn(1, 32, 20, 20)
    model = module(lambda m, x: m.norm(F.conv2d(x, m.w * m.s)), w=codes(32, 32, 3, 3))
    model.norm, model.s = norm, nn.Parameter(scales(32, 1, 1, 1))
    compiled = mlirpipe.compile(model, (x,), fallback=False)
    assert_matches(compiled(x), model, (x,))
    assert weight_bytes(compiled) <= model.w.nbytes + 1024


@pytest.mark.parametrize("bits", [4, 8])
def test_a_tied_embedding_and_every_batch_size_share_one_copy(bits, tmp_path):
    def forward(m, ids):
        return F.linear(F.embedding(ids, m.w * m.s).sin(), m.w * m.s)

    model = module(forward, w=codes(1000, 512, bits=bits), s=scales(1000, 1))
    compiled = mlirpipe.compile(model, (torch.tensor([7]),), fallback=False)
    for ids in (torch.tensor([999]), torch.arange(0, 1000, 25)):
        assert_matches(compiled(ids), model, (ids,))
    compiled.save(tmp_path / "model.mlp")
    assert (tmp_path / "model.mlp").stat().st_size < 1.5 * 1000 * 512 * bits // 8


@pytest.mark.parametrize("rows", [1, 3, 7, 20])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_weights_that_are_inputs(dtype, rows):
    model = F.linear if dtype.is_floating_point else lambda x, w: torch._int_mm(x, w.t())
    args = fenced(randn(rows, 70, dtype=dtype)), fenced(randn(75, 70, dtype=dtype))
    compiled = mlirpipe.compile(model, args, fallback=False)
    with fenced_results():
        actual = compiled(*args)
    assert_matches(actual, model, args, limit=2e-3)


@pytest.mark.parametrize("depth", [64, 37])
def test_bf16_products_are_added_in_f32(depth):
    model, x = nn.Linear(depth, 70).bfloat16(), randn(9, depth, dtype=torch.bfloat16)
    compiled = mlirpipe.compile(model, (x,), fallback=False)
    assert_matches(compiled(fenced(x)), model, (x,), limit=2e-3)
    assert ("vdpbf16ps" in assembly(compiled)) == bool(HOST.dots("bf16"))
