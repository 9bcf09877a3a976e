"""The process holds each packed weight once, for as long as a program reads it."""

import copy
import gc
import pickle

import pytest
import torch
from eager import assert_same
from torch import nn

import mlirpipe
from mlirpipe.compiler import weights
from mlirpipe.import_.graph import identity


@pytest.fixture
def new_bytes():
    """Counts the packed and the plain copies that have been made since the test began."""
    torch.compiler.reset()
    gc.collect()
    pools = weights._forms, identity._copies
    earlier = {id(tensor): tensor for pool in pools for tensor in pool.values()}

    def count():
        gc.collect()
        return sum(t.nbytes for pool in pools for t in pool.values() if id(t) not in earlier)

    return count


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.shape = nn.Linear(64, 128), nn.Parameter(torch.rand(128) + 1)

    def forward(self, x, flag):
        y = self.dense(x)
        return torch.igamma(self.shape, (y.relu() if flag else y.abs()) + 1)


def frozen(model):
    return torch.compile(model, backend="mlirpipe", dynamic=False, options={"freeze": True})


@torch.no_grad()
def test_dynamo_graphs_share_weights_which_go_with_the_model(new_bytes):
    model = Flagged()
    compiled = frozen(model)
    for rows, flag in ((3, True), (3, False), (5, False)):
        x = torch.randn(rows, 64)
        assert_same(compiled(x, flag), model(x, flag))
    assert new_bytes() == sum(weight.nbytes for weight in model.parameters())
    del model, compiled
    assert new_bytes() == 0


@torch.no_grad()
def test_a_new_graph_is_not_served_a_weight_that_has_changed(new_bytes):
    model, x = Flagged(), torch.randn(3, 64)
    compiled = frozen(model)
    compiled(x, True)
    for weight in model.parameters():
        weight.numpy().flat[-1] += 1  # No version counter sees this.
    assert_same(compiled(x, False), model(x, False))


@torch.no_grad()
def test_a_copy_has_the_weights_that_were_compiled():
    model, x = nn.Linear(64, 128), torch.randn(3, 64)
    expected, compiled = model(x), mlirpipe.compile(model, (x,))
    model.weight.zero_()
    assert_same(copy.deepcopy(compiled)(x), expected)
    pickled = pickle.dumps(compiled)
    del compiled
    gc.collect()
    assert_same(pickle.loads(pickled)(x), expected)


def test_the_constants_of_a_shape_go_with_its_program(new_bytes, monkeypatch):
    def add_table(x):
        return x + torch.arange(len(x) * 8.0).view(-1, 8).sin()

    monkeypatch.setattr("mlirpipe.api.compiled.CACHED_VARIANTS", 1)
    inputs = [torch.randn(rows, 8) for rows in (1000, 1001, 1002, 1003)]
    compiled = mlirpipe.compile(add_table, inputs[0])
    for x in inputs:
        assert_same(compiled(x), add_table(x))
    assert new_bytes() == inputs[0].nbytes + inputs[-1].nbytes


class Tied(nn.Embedding):
    def forward(self, ids):
        rows = super().forward(ids)
        return rows, rows.tanh() @ self.weight.t()


@pytest.mark.parametrize(("width", "target"), [(48, "cpu"), (37, "cpu"), (37, "x86-64-v3")])
@torch.no_grad()
def test_a_tied_table_in_bf16_is_held_once(width, target):
    model, ids = Tied(150, width).bfloat16(), torch.tensor([[149, 0, 64], [7, 7, 130]])
    model.weight[7, :2] = torch.tensor([1e-39, -0.0])
    compiled = mlirpipe.compile(model, (ids,), dynamic_shapes=True, target=target)
    (rows, logits), expected = compiled(ids), model(ids)
    assert torch.equal(rows.view(torch.int16), expected[0].view(torch.int16))
    assert_same(logits, expected[1], atol=0.1, rtol=0.02)
    (plan,) = compiled._first.program.plans
    assert len({form.data_ptr() for form in plan.weights}) == 1
    with pytest.raises(IndexError):
        compiled(ids + 1)
