"""The recipes of torchao and torch.ao compile whole, and give eager's results."""

import pytest
import torch
from eager import assert_near, poisoned
from slow_cases import slow
from torch import nn
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import mlirpipe
from mlirpipe.errors import CompileError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantiz")

GROUPS = ao.PerGroup(32)
RECIPES = {
    "int8 weights": (ao.Int8WeightOnlyConfig(), 0.3),
    "int4 weights": (ao.IntxWeightOnlyConfig(torch.int4, GROUPS), 0.2),
    "int8": (ao.Int8DynamicActivationInt8WeightConfig(), 0.3),
    "int8 by int4": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, GROUPS), 0.2),
}
"""With the most that their saved size may be, as a share of that in f32."""
WIDTH = 1024


def language_model(config):
    model = nn.Sequential(nn.Embedding(1024, WIDTH), nn.Linear(WIDTH, 1024), nn.Tanh()).eval()
    ao.quantize_(model, config)
    is_int4 = isinstance(config, ao.IntxWeightOnlyConfig | ao.Int8DynamicActivationIntxWeightConfig)
    table = RECIPES["int4 weights" if is_int4 else "int8 weights"][0]
    ao.quantize_(model, table, lambda layer, _: isinstance(layer, nn.Embedding))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
@torch.no_grad()
def test_torchao_compiles_saves_and_profiles_at_any_size(recipe, tmp_path):
    (config, share), path = RECIPES[recipe], tmp_path / "model.mlp"
    model, ids = language_model(config), torch.randint(1024, (9,))
    compiled = mlirpipe.compile(model, (ids,), fallback=False, dynamic_shapes=True)
    compiled.save(path)
    loaded = mlirpipe.load(path)
    for count in (2, 9, 31):
        ids = torch.randint(1024, (count,))
        with poisoned():
            assert_near(loaded(ids), model(ids), 1e-5)
    assert path.stat().st_size <= share * 2 * 1024 * WIDTH * 4
    assert "matmul" in str(compiled.profile(ids))


@pytest.mark.parametrize("freeze", [slow(False), True])
@pytest.mark.parametrize("recipe", RECIPES)
@torch.no_grad()
def test_torchao_under_torch_compile(recipe, freeze):
    torch._dynamo.reset()
    model = nn.Sequential(nn.Linear(64, 48)).eval()
    ao.quantize_(model, RECIPES[recipe][0])
    options = {"freeze": freeze, "fallback": False}
    compiled = torch.compile(model, backend="mlirpipe", options=options, fullgraph=True)
    for rows in (1, 20):
        x = torch.randn(rows, 64)
        assert_near(compiled(x), model(x), 1e-5)


@torch.no_grad()
def test_frozen_models_of_one_class_keep_their_own_recipes():
    torch._dynamo.reset()
    x = torch.randn(3, 64)
    for recipe in ("int8 weights", "int8", "int8 weights"):
        model = nn.Sequential(nn.Linear(64, 48)).eval()
        ao.quantize_(model, RECIPES[recipe][0])
        compiled = torch.compile(model, backend="mlirpipe", options={"freeze": True})
        assert_near(compiled(x), model(x), 1e-5)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16))
        self.body = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 1))
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = self.stem(x).relu()
        return self.head((self.body(x) + x).relu().mean((2, 3)))


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@torch.no_grad()
def test_pt2e_keeps_activations_in_bytes(is_dynamic):
    x, batch = torch.randn(2, 3, 9, 9), ({0: torch.export.Dim.AUTO},)
    exported = torch.export.export(Residual().eval(), (x,), dynamic_shapes=batch).module()
    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    observed = prepare_pt2e(exported, x86.X86InductorQuantizer().set_global(config))
    observed(x)
    model = convert_pt2e(observed)
    compiled = mlirpipe.compile(model, (x,), fallback=False, dynamic_shapes=batch)
    for given in (x, torch.randn(3, 3, 9, 9)):
        # A sum that lands on a tie may be quantised to either side.
        assert_near(compiled(given), model(given), 3e-3)
    products = [k.ir("linalg") for k in compiled.kernels if k.name.startswith(("conv", "matmul"))]
    assert is_dynamic or all("arith.muli" in text for text in products)


@pytest.mark.parametrize("kind", ["per_tensor", "per_channel", "float16"])
@torch.no_grad()
def test_quantize_dynamic(kind):
    configs = {
        "per_tensor": torch.ao.quantization.default_dynamic_qconfig,
        "per_channel": torch.ao.quantization.per_channel_dynamic_qconfig,
        "float16": torch.ao.quantization.float16_dynamic_qconfig,
    }
    model = torch.ao.quantization.quantize_dynamic(
        nn.Sequential(nn.Linear(50, 70)), {nn.Linear: configs[kind]}
    )
    x = torch.randn(7, 50)
    compiled = mlirpipe.compile(model, (x,), fallback=False)
    for given in (x, x.abs(), -x.abs(), x * 1e-4, x * 0):
        assert_near(compiled(given), model(given), 1e-5)


@torch.no_grad()
def test_an_embedding_of_torch_ao():
    config = {nn.Embedding: torch.ao.quantization.float_qparams_weight_only_qconfig}
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Embedding(30, 20)), config)
    ids = torch.randint(30, (2, 5))
    assert_near(mlirpipe.compile(model, (ids,), fallback=False)(ids), model(ids), 1e-5)


def test_other_packed_layers_are_refused_by_name():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(4, 4)))
    with pytest.raises(CompileError, match=r"0\..*holds packed weights"):
        mlirpipe.compile(model, (torch.randn(2, 1, 4),))
