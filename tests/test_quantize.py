"""`quantize=`: against a plain PyTorch account of the rounding, and against eager."""

import copy
import math

import pytest
import torch
from eager import assert_near, poisoned
from torch import nn
from torch.nn import functional as F

import mlirpipe
from mlirpipe.errors import InputError
from mlirpipe.precisions import Precisions
from mlirpipe.scopes import matches, pattern_for

pytestmark = pytest.mark.usefixtures("no_gradients")

# The least and most relative error of one layer on normal numbers.
ERRORS = {
    "bf16": (1e-3, 4e-3),
    "int8": (4e-3, 1e-2),
    "int8-channels": (4e-3, 1.2e-2),
    "int8-coarse": (4e-3, 1.5e-2),
    "int8-weights": (2e-3, 6e-3),
    "int4": (3e-2, 8e-2),
    "int4-weights": (3e-2, 8e-2),
}


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def run(model, *args, **options):
    compiled = mlirpipe.compile(model.eval(), args, fallback=False, **options)
    with poisoned():
        return compiled(*args)


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def in_bytes(x, block=None):
    """Along the last dim, with a scale for each block."""
    parts = x.split(block or x.shape[-1], -1)
    scales = [part.abs().amax(-1, keepdim=True) / 127 for part in parts]
    pairs = zip(parts, scales, strict=True)
    return torch.cat([(p / s).nan_to_num().round() * s for p, s in pairs], -1)


def weight_bytes(compiled):
    plans = compiled._first.program.plans
    return sum({each.data_ptr(): each.nbytes for plan in plans for each in plan.weights}.values())


class Block(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        normed = self.norm(x)
        heads = (f(normed).unflatten(-1, (2, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(256, 64), nn.Linear(64, 256, bias=False)
        self.layers = nn.Sequential(Block(), Block())
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.layers(self.table(ids)))


def test_a_pattern_takes_in_what_is_under_it():
    assert matches("layer.*.attention", "layer.11.attention.query@1")
    assert matches("", "any.scope")
    assert not matches("layer.1", "layer.10.fc")
    assert matches("fc@1", "fc@1")
    assert not matches("fc@1", "fc")
    assert matches(pattern_for("heads.[a]*"), "heads.[a]*")
    assert not matches(pattern_for("heads.[a]*"), "heads.a")
    rules = Precisions.parse(["int8", "a=b.*=bf16", "*.head=none"])
    assert list(map(rules.kind_of, ["x", "a=b.c", "a=b.head"])) == ["int8", "bf16", "none"]


@pytest.mark.parametrize(
    ("quantize", "message"),
    [
        ({"layers.*.quot": "int8"}, r"matches no scope.*did you mean 'layers\.\d\.out'"),
        ({"norm": "none"}, r"did you mean '\*\.norm'"),
        ("fp8", "unknown precision 'fp8'"),
        (["int8"], "must be a kind or a dict"),
    ],
)
def test_a_bad_request_is_an_error(quantize, message):
    with pytest.raises(InputError, match=message):
        mlirpipe.compile(Language(), (torch.zeros(1, 4, dtype=torch.long),), quantize=quantize)


@pytest.mark.parametrize("kind", ERRORS)
def test_each_kind_has_its_error_and_its_size(kind):
    layer, x = nn.Linear(256, 128, bias=False), torch.randn(19, 256)
    compiled = mlirpipe.compile(layer, (x,), quantize=kind, fallback=False)
    assert ERRORS[kind][0] < error(compiled(x), layer(x)) < ERRORS[kind][1]
    bits = 16 if kind == "bf16" else int(kind[3])
    assert bits <= weight_bytes(compiled) * 8 / layer.weight.numel() <= bits + 0.75


@pytest.mark.parametrize(("channels", "block"), [(96, 32), (41, 24)])
def test_int8_has_a_scale_for_each_block_at_any_size(channels, block):
    layer = nn.Linear(channels, 37)
    compiled = mlirpipe.compile(
        layer,
        (torch.randn(5, channels),),
        quantize="int8-channels",
        dynamic_shapes=True,
        fallback=False,
    )
    for rows in (1, 7, 50):
        x = torch.randn(rows, channels)
        x[:, 0], x[0, block : 2 * block] = 300 * x[:, 0], 0
        with poisoned():
            actual = compiled(x)
        assert_near(actual, F.linear(in_bytes(x, block), in_bytes(layer.weight), layer.bias), 1e-4)


@pytest.mark.parametrize("kind", ["int8", "int8-coarse", "int4"])
def test_what_is_not_finite_spoils_only_its_own_row_or_column(kind):
    layer, x = nn.Linear(64, 32), torch.randn(6, 64)
    layer.weight[0], layer.weight[1, 3], layer.weight[2, 40] = 0, math.inf, math.nan
    x[0], x[1, 5], x[2, 60], x[3], x[4] = 0, -math.inf, math.nan, x[3] * 1e25, x[4] * 1e-20
    actual, expected = run(layer, x, quantize=kind), layer(x)
    assert torch.equal(actual.isnan(), ~expected.isfinite())
    assert torch.equal(actual[0, 3:], layer.bias[3:])
    assert error(actual[3, 3:], expected[3, 3:]) < ERRORS[kind][1] * 1.5


@pytest.mark.parametrize("kind", ["int8", "int8-coarse", *slow("bf16", "int4")])
def test_convolutions(kind):
    model = nn.Sequential(
        nn.Conv2d(3, 24, 3, padding=1),
        nn.Conv2d(24, 64, 3, stride=2, padding=1),
        nn.Conv2d(64, 64, 3, padding=1, groups=64),
        nn.Conv2d(64, 32, 1, groups=2),
    )
    # Each image has scales of its own.
    x = torch.randn(2, 3, 9, 11) * torch.tensor([1, 1000]).view(2, 1, 1, 1)
    for actual, expected in zip(run(model, x, quantize=kind), model(x), strict=True):
        assert 2e-4 < error(actual, expected) < 2 * ERRORS[kind][1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, *slow(torch.float32, torch.float16)])
def test_int4_keeps_delicate_layers_wider(dtype):
    model, ids = Language().to(dtype), torch.randint(256, (2, 20))
    wider = {"": "int4"} | dict.fromkeys(["table", "head", "*.v"], "int8-channels")
    compiled = mlirpipe.compile(model, (ids,), quantize="int4", fallback=False)
    assert torch.equal(compiled(ids), run(model, ids, quantize=wider))
    assert error(compiled(ids), copy.deepcopy(model).float()(ids)) < 0.03
    # The table and the head share their bytes.
    assert weight_bytes(compiled) < 256 * 64 + 8 * 64 * 64 * 7 // 8


def test_scopes_choose_the_layers():
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(3))

        def forward(self, x):
            return [layer(x.sin().cumsum(0)) for layer in self.layers]

    model, x = Twins(), torch.randn(8, 64)
    quantize = {"layers": "int4-weights", "*.1": "none", "layers.2": "bf16"}
    errors = list(map(error, run(model, x, quantize=quantize), model(x)))
    assert errors[0] > 3e-2 > errors[2] > 1e-3 > 1e-5 > errors[1]
    assert max(map(error, run(model, x), model(x))) < 1e-5


@pytest.mark.parametrize("kind", ["int8", *slow("bf16", "int8-coarse", "int4")])
def test_a_gpu_multiplies_on_tensor_cores(kind):
    model, x = Block(), torch.randn(1, 32, 64)
    compiled = mlirpipe.compile(model, (x,), quantize=kind, target="sm_80", emulate=True)
    assert 1e-4 < error(compiled(x) - x, model(x) - x) < 2 * ERRORS[kind][1]
    products = [k for k in compiled.kernels if k.name.startswith(("matmul", "attention"))]
    assert products
    assert [kernel.name for kernel in products if "mma.sync" not in kernel.ir("ptx")] == []


def test_the_imported_module_carries_the_precision():
    layer, x = nn.Linear(64, 32, bias=False), torch.randn(4, 64)
    module = mlirpipe.import_model(layer, (x,), quantize="int8")
    again = mlirpipe.compile(module, (x, layer.weight))
    assert torch.equal(again(x, layer.weight), run(layer, x, quantize="int8"))


def test_torch_compile_follows_scopes_across_graph_breaks():
    class Broken(nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return F.linear(x, self.weight)

    class Several(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    def compiled(quantize):
        torch.compiler.reset()
        return torch.compile(model, backend="mlirpipe", options={"quantize": quantize})

    model, x = Several(Broken(64, 32) for _ in range(3)), torch.randn(4, 64)
    errors = list(map(error, compiled({"[02]": "int8-weights"})(x), model(x)))
    assert min(errors[0], errors[2]) > 1e-3 > 1e-5 > errors[1]
    with pytest.raises(Exception, match="matches no scope"):
        compiled({"3": "int8"})(x)
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        assert max(map(error, compiled("int8")(x), model(x))) < 1e-5


def test_int4_keeps_a_blocks_outlier():
    """Large weights meet large inputs in trained models, so they must not be clipped."""
    layer = nn.Linear(64, 256, bias=False)
    layer.weight.normal_()[:, 7] = 4 * layer.weight[:, 7].sign()
    rounded = run(layer, torch.eye(64), quantize="int4-weights")
    assert error(rounded[7], layer.weight[:, 7]) < 0.015


@pytest.mark.parametrize("kind", ["int8", *slow("int4-weights")])
def test_a_tied_table_is_stored_once(kind):
    model = nn.Sequential(nn.Embedding(256, 96), nn.Linear(96, 256, bias=False))
    model[1].weight, ids = model[0].weight, torch.randint(256, (2, 5))
    compiled = mlirpipe.compile(model, (ids,), quantize=kind, fallback=False)
    assert error(compiled(ids), model(ids)) < 2 * ERRORS[kind][1]
    assert weight_bytes(compiled) * 8 / (256 * 96) <= int(kind[3]) + 1
