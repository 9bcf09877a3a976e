"""A cached program serves other weights, unless its code relies on what they change."""

import pytest
import torch
from eager import assert_same, check
from test_warm_start import compiles  # noqa: F401
from torch import nn

import mlirpipe

X = torch.arange(-8.0, 8.0).sin().repeat(3, 1)


@pytest.fixture
def count(compiles):  # noqa: F811
    return compiles.__len__


def trained(model):
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(*((0.5, 2) if "var" in name else (-0.3, 0.3)))
    return model.eval()


def images():
    blocks = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(4)]
    return trained(nn.Sequential(*(nn.Sequential(*block) for block in blocks)))


class Text(nn.Module):
    """A tied table, a norm, and a weight that PyTorch reads."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(70, 32), nn.LayerNorm(32)
        self.shift = nn.Parameter(torch.empty(70))

    def forward(self, ids):
        return torch.nextafter(self.norm(self.table(ids)) @ self.table.weight.t(), self.shift)


@pytest.mark.parametrize("options", [{}, {"quantize": "int8-weights"}, "freeze"])
@torch.no_grad()
def test_a_fine_tuned_checkpoint_is_only_packed(count, options):
    ids, limit = torch.tensor([[3, 69, 0]]), 2e-2 if options else 1e-5
    for _ in range(3):
        model = trained(Text())
        if options == "freeze":
            torch.compiler.reset()
            compiled = torch.compile(model, backend="mlirpipe", options={"freeze": True})
        else:
            compiled = mlirpipe.compile(model, (ids,), **options)
        assert_same(compiled(ids), model(ids), atol=limit, rtol=limit)
    assert count() == 1


@torch.no_grad()
def test_one_layer_that_must_be_exact_is_noticed_among_its_repeats(count):
    x = torch.randn(1, 32, 12, 12)
    for expected, layer in ((1, None), (1, None), (2, 2), (2, 2), (3, 1)):
        model = images()
        if layer is not None:
            model[layer][0].weight.abs_()
        check(model, x, atol=1e-3, rtol=1e-3)
        assert count() == expected


@torch.no_grad()
def test_weights_that_were_equal_may_differ(count):
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    model[2].load_state_dict(model[0].state_dict())
    check(model, X)
    check(trained(model), X)
    assert count() == 2


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.arange(16.0))
        self.register_buffer("angles", torch.randn(16))

    def forward(self, x):
        return (x + torch.arange(16.0)).sin() * self.scale + self.angles.cos()


@torch.no_grad()
def test_what_was_folded_or_equal_to_a_constant_is_not_served_to_others(count):
    check(model := Shifted(), X)
    for expected, tensor in ((2, model.scale), (2, model.scale), (3, model.angles)):
        tensor.normal_()
        check(model, X)
        assert count() == expected


class Codes(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.register_buffer("codes", torch.randint(-limit, limit, (64, 16), dtype=torch.int8))

    def forward(self, x):
        return x @ self.codes.float().t()


def test_integers_of_another_range_are_not_packed_as_before(count):
    for expected, limit in ((1, 8), (1, 8), (2, 100)):
        check(Codes(limit), X, atol=1e-3, rtol=1e-4)
        assert count() == expected


@torch.no_grad()
def test_an_infinite_filter_is_noticed(count):
    x = torch.rand(1, 2, 4, 4) + 1
    for expected, value in ((1, 0.5), (1, -0.5), (2, torch.inf)):
        model = nn.ConvTranspose2d(2, 2, 3, stride=2)
        model.weight[0, 0, 0, 0] = value
        check(model, x)
        assert count() == expected
