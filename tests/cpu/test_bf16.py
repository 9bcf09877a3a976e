"""Convolutions and attention in bf16, which use dot instructions where the CPU has them."""

import pytest
import torch
from eager import fenced, fenced_results, poisoned
from random_kernels import assert_matches, randn
from test_narrow_weights import HOST, assembly, codes, module, scales
from torch import nn
from torch.nn import functional as F

import mlirpipe

BF16 = torch.bfloat16
HAS_DOTS = bool(HOST.dots("bf16"))


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "is_causal", "is_dynamic"),
    [(50, 131, 24, False, False), (101, 101, 64, True, False), (40, 200, 34, False, True)],
)
def test_attention_is_as_accurate_as_eager(queries, keys, depth, is_causal, is_dynamic):
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=is_causal, enable_gqa=True)

    def operands(keys):
        shapes = (1, 4, queries, depth), (1, 2, keys, depth), (1, 2, keys, 40)
        return [fenced(randn(*shape, dtype=BF16)) for shape in shapes]

    varying = {2: torch.export.Dim.AUTO}
    sizes = ((None, varying, varying),) if is_dynamic else False
    compiled = mlirpipe.compile(attend, (*operands(keys),), dynamic_shapes=sizes, fallback=False)
    for args in map(operands, (keys, 97, 3) if is_dynamic else (keys,)):
        exact = attend(*(each.double() for each in args))
        with fenced_results():
            assert error(compiled(*args), exact) < 3e-3
    assert ("vdpbf16ps" in assembly(compiled)) == HAS_DOTS


def test_a_nan_among_the_keys_reaches_its_head_alone():
    query, key, value = (randn(1, 2, n, 16, dtype=BF16) for n in (20, 33, 33))
    key[0, 1, 32, 5] = torch.nan
    result = mlirpipe.compile(F.scaled_dot_product_attention, (query, key, value))(
        query, key, value
    )
    assert result[0, 0].isfinite().all() and result[0, 1].isnan().all()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_an_infinity_beside_an_odd_window_stays_outside_it(layout):
    torch.manual_seed(0)
    model, x = nn.Conv2d(3, 20, 5, stride=2, padding=2).to(BF16), randn(1, 3, 15, 17, dtype=BF16)
    x[0, 0, 6, 7] = torch.inf
    x = x.contiguous(memory_format=layout)
    compiled = mlirpipe.compile(model, (x,), fallback=False)
    with poisoned():
        assert_matches(compiled(x), model, (x,), limit=2e-3)
    assert ("vdpbf16ps" in assembly(compiled)) == HAS_DOTS


@pytest.mark.parametrize("exact", [False, True])
def test_winograd_rounds_little_more_and_can_be_turned_off(exact):
    torch.manual_seed(0)
    model, x = nn.Conv2d(64, 80, 3, padding=1).to(BF16), randn(1, 64, 17, 22, dtype=BF16)
    compiled = mlirpipe.compile(model, (x,), fallback=False, exact=exact)
    uses_winograd = any('"mlirpipe.winograd"' in kernel.schedule for kernel in compiled.kernels)
    assert uses_winograd == (HAS_DOTS and not exact)
    with torch.no_grad(), poisoned():
        truth = F.conv2d(x.double(), model.weight.double(), model.bias.double(), padding=1)
        assert error(compiled(x), truth) < (5e-3 if uses_winograd else 2e-3)
        x[0, 3, 8, 8] = torch.inf
        assert_matches(compiled(x), model, (x,))


def test_an_exact_product_keeps_denormal_results():
    x, w = torch.full((4, 16), -5.75, dtype=BF16), torch.ones(16, 16, dtype=BF16)
    model = module(lambda m, x: (x @ m.w).exp(), w=w)
    result = mlirpipe.compile(model, (x,), exact=True)(x)
    assert torch.equal(result, model(x)) and result.all()


@pytest.mark.parametrize("exact", [False, True])
def test_quantised_weights_are_rounded_to_16_bits_only_if_exact(exact):
    w, s, x = codes(40, 3, 32, bits=4), scales(40, 3, 1).to(BF16), torch.eye(96, dtype=BF16)[:3] * 3
    model = module(lambda m, x: F.linear(x, (m.w.to(BF16) * m.s).flatten(1)), w=w, s=s)
    unrounded = F.linear(x.float(), (w * s.float()).flatten(1)).to(BF16)
    assert not torch.equal(unrounded, model(x))
    result = mlirpipe.compile(model, (x,), exact=exact, fallback=False)(x)
    assert torch.equal(result, model(x) if exact else unrounded)


@pytest.mark.parametrize(("bits", "groups", "is_dynamic"), [(4, 3, False), (8, 1, True)])
def test_quantised_weights_of_a_bf16_model_use_its_dots(bits, groups, is_dynamic):
    def forward(m, x):
        gate, up = (F.linear(x, (w.to(x.dtype) * m.s).flatten(1)) for w in (m.w, m.v))
        return gate * up

    w, x = codes(75, groups, 90 // groups, bits=bits), randn(31, 90, dtype=BF16)
    model = module(forward, w=w, v=w.flip(0), s=scales(75, groups, 1).to(BF16))
    compiled = mlirpipe.compile(model, (x,), fallback=False, dynamic_shapes=is_dynamic)
    for given in (x, x[:1]) if is_dynamic else (x,):
        with fenced_results():
            assert_matches(compiled(fenced(given)), model, (given,))
    assert ("vdpbf16ps" in assembly(compiled)) == HAS_DOTS


def test_clamps_of_a_rounded_value_are_eagers():
    def model(x):
        return (x * 3).relu().clamp(max=6), (x * 5).clamp(min=0.1001)

    x = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(BF16)
    torch.testing.assert_close(
        mlirpipe.compile(model, (x,))(x), model(x), rtol=0, atol=0, equal_nan=True
    )


def test_a_gpu_multiplies_a_bf16_models_int4_on_tensor_cores():
    w, s, x = codes(64, 2, 32, bits=4), scales(64, 2, 1).to(BF16), randn(32, 64, dtype=BF16)
    model = module(lambda m, x: F.linear(x, (m.w.to(x.dtype) * m.s).flatten(1)), w=w, s=s)
    compiled = mlirpipe.compile(model, (x,), target="sm_80", emulate=True)
    assert_matches(compiled(x), model, (x,))
    assert "mma.sync" in compiled.kernels[-1].ir("ptx")


def test_a_cpu_with_no_instruction_for_f16_converts_every_one():
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    ties = (halves[:-1].float() + halves[1:].float()) / 2
    limits = torch.tensor([65519.996, 65520, 1e30, 1e-40])
    floats = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), limits])

    def convert(halves, floats):
        return halves.float(), floats.half(), floats.double().mul(1).bfloat16()

    compiled = mlirpipe.compile(convert, (halves, floats), target="x86-64-v2", fallback=False)
    for got, want in zip(compiled(halves, floats), convert(halves, floats), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
        assert got.signbit().eq(want.signbit())[~want.isnan()].all()


@pytest.mark.skipif(HAS_DOTS, reason="dot instructions read bf16 as it is")
def test_inputs_are_widened_once_for_live_weights():
    def operands(rows):
        return fenced(randn(rows, 37, dtype=BF16)), fenced(randn(131, 37, dtype=BF16))

    sizes = (({0: torch.export.Dim.AUTO}, None),)
    compiled = mlirpipe.compile(lambda *both: F.linear(*both), operands(30), dynamic_shapes=sizes)
    for x, weight in map(operands, (2, 53)):
        with fenced_results():
            assert error(compiled(x, weight), F.linear(x.double(), weight.double())) < 3e-3
    assert "widen" in str(compiled.kernels[0].schedule)


@pytest.mark.skipif(HAS_DOTS, reason="a dot instruction needs no wider inputs")
@pytest.mark.parametrize("copies", [1, 2])
def test_two_products_share_the_widened_copy_only_of_one_input(copies):
    def gated(gate, up, *inputs):
        return F.silu(inputs[0] @ gate) * (inputs[-1] @ up)

    args = [randn(*shape).to(BF16) for shape in [(40, 136)] * 2 + [(31, 40)] * copies]
    compiled = mlirpipe.compile(gated, tuple(args), fallback=False)
    with poisoned():
        assert error(compiled(*args), gated(*(each.double() for each in args))) < 1e-2
    stages = [str(kernel.schedule).count('inputs1"') for kernel in compiled.kernels]
    assert any(stages) == (copies == 2 and len(stages) == 1)
