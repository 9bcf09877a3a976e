"""Code for AMX is right, with its instructions emulated if need be, and is used only if asked."""

import random
import re
import shutil
from unittest import mock

import emulated_xeon
import pytest
import test_blocks_of_activations as blocks
import test_experts as experts
import test_narrow_weights as narrow
import torch
from eager import assert_near, fenced, fenced_results
from emulated_xeon import LEVEL
from random_kernels import DRAWS, assert_matches, choose_at_random, randn, size
from serving.test_c_library import Program
from slow_cases import slow_after
from torch import nn
from torch.nn import functional as F

import mlirpipe
from mlirpipe.cpu.machines import machine
from mlirpipe.errors import InputError
from mlirpipe.runtime.cpu import architectures
from mlirpipe.runtime.cpu.native.c_host import Status

pytestmark = pytest.mark.skipif(
    not (emulated_xeon.HOST.get("avx2") and shutil.which("cc")), reason="needs AVX2 and cc"
)
without_amx = pytest.mark.skipif("amx-tile" not in emulated_xeon.MISSING, reason="has AMX")
AUTO = torch.export.Dim.AUTO


@pytest.fixture
def xeon(tmp_path_factory):
    with emulated_xeon.emulating(tmp_path_factory.getbasetemp()) as traps:
        yield traps


def products_in(compiled):
    return set(re.findall(r"\btdp\w+", narrow.assembly(compiled)))


def fenced_call(compiled, args):
    with fenced_results():
        return compiled(*(fenced(x) if x.is_contiguous() else x for x in args))


class Products(nn.Module):
    """Each kind of product, with ragged rows, columns and K. Every sum is exact."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bytes", narrow.codes(54, 160))
        self.register_buffer("nibbles", narrow.codes(54, 160, bits=4))
        self.register_buffer("halves", narrow.codes(54, 70, bits=4).bfloat16())

    def forward(self, unsigned, signed, factors):
        inputs = unsigned.float(), blocks.scaled(signed, factors)
        sums = [x @ w.float().T for x in inputs for w in (self.bytes, self.nibbles)]
        return *sums, (signed[:, :70] // 64).bfloat16() @ self.halves.T


def test_each_product_is_exact_at_the_ends_of_its_range(xeon):
    model, factors = Products(), torch.randint(1, 3, (61, 5)).float()
    args = narrow.codes(61, 160, dtype=torch.uint8), narrow.codes(61, 160), factors
    for values in (*args[:2], model.bytes, model.nibbles):
        values[0], values[1] = values.min(), values.max()
    compiled = mlirpipe.compile(model, args, target=LEVEL, fallback=False)
    torch.testing.assert_close(fenced_call(compiled, args), model(*args), rtol=0, atol=0)
    assert products_in(compiled) == {"tdpbusd", "tdpbssd", "tdpbf16ps"}


def test_a_row_is_the_same_among_any_rows_and_beside_nan(xeon):
    model, x = nn.Linear(70, 50).bfloat16(), randn(70, 70, dtype=torch.bfloat16)
    x[1::3, -1], x[2::3, 0] = torch.inf, torch.nan
    compiled = mlirpipe.compile(model, (x,), target=LEVEL, dynamic_shapes=({0: AUTO},))
    whole = fenced_call(compiled, (x,))
    assert_matches(whole, model, (x,))
    for rows in (49, 48, 33, 32, 17, 16, 2):
        part = fenced_call(compiled, (x[:rows],))
        torch.testing.assert_close(part, whole[:rows], rtol=0, atol=0, equal_nan=True)
    assert products_in(compiled) == {"tdpbf16ps"}


def in_bf16(rng):
    depths, width, rows = (size(rng, 300), size(rng, 100)), size(rng, 150), size(rng, 90)
    depths = (rng.choice((depths[0], 20_000)), depths[1]) if width < 60 else depths
    weights = [randn(width, depth, dtype=torch.bfloat16) for depth in depths]
    forward = rng.choice(
        [
            lambda m, x, y: F.gelu(F.linear(x, m.w)),
            lambda m, x, y: F.linear(x, m.w) + F.linear(y, m.v),
            lambda m, x, y: x[:, : y.shape[1]] @ y[:, : x.shape[1]].T,
            lambda m, x, y: F.linear(x, (m.codes * m.s).to(x.dtype)),
        ]
    )
    others = {"codes": narrow.codes(width, depths[0], bits=4), "s": narrow.scales(width, 1)}
    model = narrow.module(forward, w=weights[0], v=weights[1], **others)
    return model, *(randn(rows, depth, dtype=torch.bfloat16) for depth in depths)


def convolution_in_bf16(rng):
    side, groups = rng.choice((1, 3, 3)), rng.choice((1, 1, 2))
    channels = [groups * size(rng, 48) for _ in range(2)]
    model = nn.Conv2d(*channels, side, rng.randint(1, 2), side // 2, groups=groups).bfloat16()
    return model, randn(rng.randint(1, 2), channels[0], size(rng, 9), size(rng, 40)).bfloat16()


FAMILIES = {
    "linear in bf16": in_bf16,
    "linear in blocks": blocks.linear,
    "convolution": narrow.convolution,
    "linear": narrow.linear,
    "convolution in bf16": convolution_in_bf16,
    "convolution in blocks": blocks.convolution,
    "embedding": narrow.embedding,
}


@pytest.mark.parametrize("seed", slow_after(1, range(DRAWS)))
@pytest.mark.parametrize("family", slow_after(3, FAMILIES))
def test_narrow_weights_with_any_knobs(family, seed, monkeypatch, xeon):
    rng = random.Random(f"amx {family} {seed}")
    fixed = {"result.tiles": 1} if seed % 4 < 3 else {}
    choose_at_random(monkeypatch, rng, **emulated_xeon.KNOBS, **fixed)
    model, *args = FAMILIES[family](rng)
    is_dynamic = "convolution" not in family and len(args[0]) > 3 and rng.random() < 0.4
    rows = ({0: AUTO},) * len(args) if is_dynamic else False
    compiled = mlirpipe.compile(model, (*args,), target=LEVEL, fallback=False, dynamic_shapes=rows)
    for call in [args, [each[: len(each) // 2 + 1] for each in args]][: 1 + is_dynamic]:
        limit = None if "bf16" in family else 4e-6
        assert_matches(fenced_call(compiled, call), model, call, limit)


@pytest.mark.slow
@torch.no_grad()
def test_each_block_of_rows_reads_its_own_expert(xeon):
    model, inputs = experts.Experts(), experts.routed(410)
    compiled = mlirpipe.compile(model, inputs, target=LEVEL, fallback=False)
    assert experts.error(compiled(*inputs), model(*inputs)) < 0.005
    assert products_in(compiled) == {"tdpbf16ps"}


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("quantize", ["bf16", "int8", "int8-coarse", "int4"])
def test_an_encoder_gives_what_vectors_give(quantize, xeon):
    model = nn.TransformerEncoderLayer(96, 3, 160, 0.0, batch_first=True).eval()
    x = randn(2, 37, 96)
    compiled, usual = (
        mlirpipe.compile(model, (x,), quantize=quantize, target=target, fallback=False)
        for target in (LEVEL, "cpu")
    )
    assert (compiled(x) - model(x)).norm() < 1.5 * (usual(x) - model(x)).norm()
    assert products_in(compiled)


def test_the_host_leaves_amx_alone():
    features = dict.fromkeys(machine.LEVELS[LEVEL].features, True)
    with mock.patch.object(machine, "host_features", lambda: features):
        host = machine.machine_named.__wrapped__(machine.NATIVE)
    assert host.extras == ("avx512bf16", "avx512vnni")


def test_a_saved_program_takes_a_lower_level_if_linux_refuses_amx(xeon, tmp_path, monkeypatch):
    model, x = nn.Linear(64, 32).bfloat16(), randn(16, 64, dtype=torch.bfloat16)
    compiled = mlirpipe.compile(model, (x,), target=LEVEL)
    compiled.save(tmp_path / "alone.mlp")
    compiled.save(tmp_path / "both.mlp", also_for="x86-64-v3")
    assert torch.equal(mlirpipe.load(tmp_path / "both.mlp")(x), compiled(x))
    monkeypatch.setattr(architectures, "_may_use_tiles", lambda: False)
    if xeon:
        xeon.stop()
    assert_near(mlirpipe.load(tmp_path / "both.mlp")(x), model(x), 1e-2)
    with pytest.raises(InputError, match="AMX, which Linux does not let this process use"):
        mlirpipe.load(tmp_path / "alone.mlp")


@without_amx
def test_a_cpu_without_amx_is_refused_by_name(tmp_path):
    compiled = mlirpipe.compile(nn.ReLU(), (x := randn(7),), target=LEVEL)
    with pytest.raises(InputError, match="amx-tile, amx-int8, amx-bf16, which this one lacks"):
        compiled(x)
    done = Program(compiled, tmp_path).start([])
    assert done.returncode == Status.WRONG_CPU and "amx-tile" in done.stderr
    assert not architectures._may_use_tiles()
