"""Under `freeze`, every call answers from the weights that the model has now."""

import copy
import gc
import weakref

import pytest
import torch
from eager import assert_near, assert_same
from torch import nn

import mlirpipe
from mlirpipe.compiler import freezing


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def frozen(model, **options):
    return torch.compile(model, backend="mlirpipe", options={"freeze": True}, **options)


def network():
    model = nn.Sequential(nn.Linear(7, 13), nn.BatchNorm1d(13), nn.Linear(13, 5)).eval()
    model[1].running_mean.normal_()
    return model


def compiles(compiled, model, x):
    """Whether the call, which must give what eager gives, compiles."""
    before = mlirpipe.summaries()[-1:]
    assert_same(compiled(x), model(x))
    return not before or mlirpipe.summaries()[-1] is not before[0]


def step(model, **options):
    """It changes one element, which no sample holds."""
    model[0].weight.grad = torch.zeros(13, 7)
    model[0].weight.grad[0, 0] = 1
    torch.optim.SGD(model.parameters(), lr=1, **options).step()


def train_in_eager(model):
    model.train()(torch.randn(6, 7) + 3)
    model.eval()


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(network().state_dict()),
    "assigned state": lambda model: model.load_state_dict(network().state_dict(), assign=True),
    "one element": lambda model: model[0].weight[0, 0].add_(1),
    "step": step,
    "fused step": lambda model: step(model, fused=True),
    "assigned data": lambda model: setattr(model[0].weight, "data", torch.randn(13, 7)),
    "assigned parameter": lambda model: setattr(model[2], "bias", nn.Parameter(torch.randn(5))),
    "swapped layer": lambda model: model.__setitem__(2, nn.Linear(13, 5).eval()),
    "merged adapter": lambda model: model[0].weight.data.addmm_(
        torch.rand(13, 2), torch.rand(2, 7)
    ),
    "NumPy": lambda model: model[2].weight.numpy().fill(0.5),
    "batch norm's statistics": train_in_eager,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_reaches_every_graph(change):
    model, inputs = network(), [torch.randn(rows, 7) for rows in (1, 9)]
    compiled = frozen(model)
    assert all(compiles(compiled, model, x) for x in inputs)
    before = model(inputs[0])
    CHANGES[change](model)
    assert not torch.equal(model(inputs[0]), before)
    assert all(compiles(compiled, model, x) for x in inputs)
    assert not any(compiles(compiled, model, x) for x in inputs)


def test_a_model_made_under_inference_mode():
    with torch.inference_mode():
        model, x = network(), torch.randn(3, 7)
        compiled = frozen(model)
        assert compiles(compiled, model, x) and not compiles(compiled, model, x)
        model[1].running_mean[0] += 1
        assert_same(compiled(x), model(x))
        model.load_state_dict(network().state_dict())
        assert_same(compiled(x), model(x))


def test_a_compile_brings_in_a_write_that_nothing_else_shows():
    model, inputs = network(), [torch.randn(rows, 7) for rows in (1, 9)]
    compiled = frozen(model)
    compiled(inputs[0])
    model[0].weight.data[0, 0] += 1
    for x in reversed(inputs):
        assert_same(compiled(x), model(x))


def test_a_compiled_write_reaches_a_buffer_with_another_version_counter():
    class Model(nn.Module):
        def forward(self, x, writes):
            return self.whole[0, 0].add_(1) * x if writes else self.row * x

    model, x = Model(), torch.randn(8)
    model.whole = nn.Buffer(torch.zeros(2, 8))
    model.row = nn.Buffer(model.whole.data[0])
    eager, compiled = copy.deepcopy(model), frozen(model)
    for writes in (False, True, False):
        assert_same(compiled(x, writes), eager(x, writes))


@pytest.mark.parametrize("change", ["step", "assigned data", "assigned parameter"])
@pytest.mark.parametrize("calls_between", [0, 3])
def test_only_a_weight_that_keeps_changing_is_thawed(change, calls_between, monkeypatch):
    monkeypatch.setattr(freezing, "FEW_CALLS", 2)
    model, x = network(), torch.randn(3, 7)
    compiled, compiled_again = frozen(model), []
    for _ in range(5):
        compiled_again.append(compiles(compiled, model, x))
        assert not any(compiles(compiled, model, x) for _ in range(calls_between))
        CHANGES[change](model)
    assert compiled_again == [True] * 4 + [calls_between > 0]


def test_many_models_of_one_class_all_stay_frozen():
    models, x = [nn.Sequential(nn.Linear(7, 3)) for _ in range(5)], torch.randn(3, 7)
    compiled = list(map(frozen, models))
    assert all(compiles(*pair, x) for pair in zip(compiled, models, strict=True))
    assert not any(compiles(*pair, x) for pair in zip(compiled, models, strict=True))


def test_a_graph_that_is_not_called_lets_go_of_old_weights():
    model = network()
    compiled = frozen(model)
    for rows in (1, 9):
        compiled(torch.randn(rows, 7))
    old = weakref.ref(model[0].weight.untyped_storage())
    CHANGES["assigned data"](model)
    compiled(torch.randn(9, 7))
    gc.collect()
    assert old() is None


def test_a_quantised_checkpoint_is_seen_by_its_version():
    ao = pytest.importorskip("torchao.quantization")
    model, x = nn.Sequential(nn.Linear(64, 48, bias=False)), torch.randn(3, 64)
    other = copy.deepcopy(model)
    other[0].weight[0] += 1
    for each in (model, other):
        ao.quantize_(each, ao.Int8WeightOnlyConfig(version=2))
    compiled = frozen(model)
    compiled(x)
    model.load_state_dict(other.state_dict())
    assert_near(compiled(x), other(x), 1e-5)


def test_an_optimisers_step_still_compiles_whole():
    model, x = network(), torch.randn(3, 7)
    compiled, optimizer = frozen(model), torch.optim.SGD(model.parameters(), lr=0.5)
    compiled(x)
    model[0].weight.grad = torch.randn(13, 7)
    torch.compile(optimizer.step, backend="mlirpipe")()
    assert compiles(compiled, model, x)
