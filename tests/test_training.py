"""What a training step needs beyond inference: dropout, saved tensors and optimisers."""

import copy
import weakref
from types import SimpleNamespace

import pytest
import torch
from eager import assert_same
from torch import nn
from torch.nn import functional as F

import mlirpipe
from mlirpipe.compiler import variants
from mlirpipe.compiler.variants import Variant
from mlirpipe.import_.graph import partition
from mlirpipe.runtime.calls.entry import Entry
from mlirpipe.runtime.torch.adapter import TORCH
from mlirpipe.runtime.torch.executor import CpuExecutor

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def fresh_start():
    torch._dynamo.reset()
    variants._summaries.clear()


def assert_same_step(function, inputs, weights=()):
    found = []
    for each in (torch.compile(function, backend="mlirpipe"), function):
        torch.manual_seed(3)
        result = each(*inputs)
        wanted = [*(x for x in inputs if x.requires_grad), *weights]
        found.append((result, torch.autograd.grad(result.square().sum(), wanted), torch.rand(1)))
    assert_same(*found, **CLOSE)
    return found


def test_dropout_keeps_eagers_numbers_and_leaves_attention_compiled():
    def function(x):
        x = F.dropout(x.transpose(1, 2), 0.3)
        return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.2).tanh(), 0.5)

    assert_same_step(function, [torch.randn(2, 7, 3, 8, requires_grad=True)])
    forward, backward = mlirpipe.summaries()
    assert [record.op for record in forward.fallbacks] == ["aten.native_dropout.default"] * 3
    assert (forward.num_delegated_subgraphs, backward.fallbacks) == (1, [])


def test_images_are_saved_channels_last_but_returned_as_eager_does():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 4, 1))
    x, saved = torch.randn(2, 3, 11, 12, requires_grad=True), []
    actual, expected = assert_same_step(model, [x], list(model.parameters()))
    assert actual[0].stride() == expected[0].stride()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torch.compile(model, backend="mlirpipe")(x)
    images = [tensor for tensor in saved if tensor.shape[:2] == (2, 8)]
    assert images and all(t.is_contiguous(memory_format=torch.channels_last) for t in images)


def test_saved_tensors_are_freed_during_the_backward_pass(monkeypatch):
    monkeypatch.setattr(partition, "_LEAST_FREED_BYTES", 1)
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(6, 6), nn.Tanh())))
    x, seen, alive = torch.randn(50, 6), [], []

    def watching(plan):
        def run(inputs, outputs, sizes):
            alive.append(sum(storage() is not None for storage in seen))
            CpuExecutor(plan).run(inputs, outputs, sizes)
            if not seen:
                seen.extend(weakref.ref(t.untyped_storage()) for t in outputs if t.shape == x.shape)

        return SimpleNamespace(run=run)

    monkeypatch.setattr(Variant, "entry", lambda self: Entry(self.program, TORCH, watching))
    torch.compile(model, backend="mlirpipe")(x).sum().backward()
    assert alive[-1] < alive[1]
    assert_same_step(model, [x], list(model.parameters()))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_weighted_loss_that_ignores_a_class(reduction):
    weight, labels = torch.rand(5), torch.tensor([0, -100, 4, 2, 4, -100])

    def loss(x):
        return F.cross_entropy(x, labels, weight, reduction=reduction)

    assert_same_step(loss, [torch.randn(6, 5, requires_grad=True)])


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda w: torch.optim.AdamW(w, 0.1, foreach=True), id="AdamW"),
        pytest.param(lambda w: torch.optim.SGD(w, 0.1, 0.9, 0.1, 0.01, foreach=True), id="SGD"),
    ],
)
def test_a_foreach_optimiser_is_compiled(make):
    weights = [nn.Parameter(torch.randn(shape)) for shape in [(5, 7), (7,), (2, 3, 4)]]
    twins = copy.deepcopy(weights)
    steps = torch.compile(make(weights).step, backend="mlirpipe"), make(twins).step
    for _ in range(3):
        for weight, twin in zip(weights, twins, strict=True):
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.clone()
        for step in steps:
            step()
        assert_same(weights, twins, **CLOSE)
    operators = {op for summary in mlirpipe.summaries() for op in summary.by_operator()}
    assert any("_foreach_" in op for op in operators)
    assert not [record for summary in mlirpipe.summaries() for record in summary.fallbacks]
