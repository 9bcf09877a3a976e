"""Conditions on sizes survive export and saving, and gradients are traced inside a model."""

import io
import warnings

import pytest
import torch
import transformers
from eager import assert_near, assert_same
from torch import nn
from torch.export import Dim

import mlirpipe


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Grouped(nn.Module):
    def forward(self, scale, *parts, named):
        x, y = parts[0]["frames"], named[1]
        return (x * 2 if x.shape[0] % 3 else x * scale), (y + 1 if y.shape[0] > x.shape[0] else y)


def grouped_call(frames, others):
    return (3, {"frames": torch.randn(frames)}), {"named": [torch.ones(1), torch.randn(others)]}


@pytest.mark.parametrize(("strict", "is_loaded"), [(False, False), (False, True), (True, True)])
def test_an_exported_program_keeps_its_conditions(strict, is_loaded, tmp_path):
    model, (args, kwargs) = Grouped(), grouped_call(6, 20)
    shapes = torch.export.ShapesCollection()
    shapes[args[1]["frames"]] = shapes[kwargs["named"][1]] = {0: Dim.DYNAMIC}
    program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=strict)
    if is_loaded:
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(file)
    compiled = mlirpipe.compile(program)
    compiled.save(tmp_path / "model")
    for run in (compiled, mlirpipe.load(tmp_path / "model")):
        args, kwargs = grouped_call(9, 11)
        assert_same(run(*args, **kwargs), model(*args, **kwargs))
        for args, kwargs in (grouped_call(7, 20), grouped_call(9, 5), grouped_call(1, 5)):
            with pytest.raises(mlirpipe.Error, match=r"needs|must"):
                run(*args, **kwargs)


def saved(model, example, folder):
    mlirpipe.compile(model, example, dynamic_shapes=True).save(folder / "model")
    return mlirpipe.load(folder / "model")


@pytest.mark.parametrize(
    ("model", "calls"),
    [
        (lambda *parts: [part * 2 for part in parts], [(5, 5, 5, 5), (5, 6, 1, 8)]),
        (lambda x, y: x - y if x.shape == y.shape else x + y[0], [(5, 5), (3, 7), (4, 1), (1, 2)]),
        (lambda x: x + 1 if x.shape[0] == 1 else x - 1, [(4,), (1,)]),
        (lambda x: x + 1 if x.shape[0] == 1 else x - 1, [(1,), (9,)]),
        (lambda x: x.view(-1, 4) + (1 if x.shape[0] > 301 else 2), [(8,), (304,), (1000,)]),
        (lambda x: x + 1 if x.shape[0] % 3 else x - 1, [(6,), (7,), (2,), (1,)]),
    ],
)
def test_save_compiles_the_other_sides_of_conditions(model, calls, tmp_path):
    calls = [tuple(map(torch.randn, sizes)) for sizes in calls]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mlirpipe")
        loaded = saved(model, calls[0], tmp_path)
    for args in calls:
        assert_same(loaded(*args), model(*args))


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (lambda x: x * len(x) if x.shape[0] > 5 else x + 1, 8),
        (lambda x: x + 1 if x.shape[0] < 6 or x.sum() > 0 else x, 6),
    ],
)
def test_save_names_the_sizes_that_it_leaves_out(model, size, tmp_path):
    with pytest.warns(UserWarning, match=rf"refuses some sizes.*float32\[{size}\]"):
        loaded = saved(model, (torch.randn(3),), tmp_path)
    with pytest.raises(mlirpipe.Error, match="called with"):
        loaded(torch.randn(size))


@pytest.mark.slow
def test_a_saved_t5_encoder_takes_one_token(tmp_path):
    widths = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2}
    config = transformers.T5Config(**widths, num_layers=1, vocab_size=20)
    model = transformers.T5EncoderModel(config).eval()
    loaded = saved(model, (torch.randint(20, (2, 5)),), tmp_path)
    for ids in (torch.randint(20, shape) for shape in [(1, 1), (3, 1), (1, 9)]):
        assert_near(loaded(ids), model(ids))


def test_transformers_wrapper_with_a_static_cache_decodes():
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 20}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
    model.eval().generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static"
    )
    wrapper, eager = (TorchExportableModuleWithStaticCache(model, 1, 8) for _ in range(2))
    steps = [
        {"input_ids": torch.randint(20, (1, 2)), "cache_position": torch.arange(start, start + 2)}
        for start in (0, 2, 4, 0)
    ]
    compiled = mlirpipe.compile(wrapper, (), steps[0])
    for step in steps:
        assert_near(compiled(**step), eager(**step))


class Differentiating(nn.Linear):
    def __init__(self, transform):
        super().__init__(3, 2)
        self.transform = transform

    def forward(self, x):
        return self.transform(lambda rows: nn.Linear.forward(self, rows).tanh().sum())(x)


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.grad_and_value,
        lambda loss: torch.func.vmap(torch.func.grad(loss)),
        lambda loss: lambda x: torch.func.vjp(loss, x)[1](x.sum())[0],
    ],
)
def test_gradients_inside_a_model(transform):
    model = Differentiating(transform)
    compiled = mlirpipe.compile(model, (torch.randn(4, 3),), fallback=False)
    for x in (torch.randn(4, 3), torch.randn(7, 3), torch.randn(5, 3)):
        assert_same(compiled(x), model(x))
