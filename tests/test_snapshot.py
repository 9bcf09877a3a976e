"""`mlirpipe.compile` answers from the weights that it was given, or says that they have changed."""

import copy

import pytest
import torch
from eager import assert_same
from torch import nn

import mlirpipe


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(5, 7), nn.Linear(7, 3)
        self.shape, self.offset = nn.Parameter(torch.rand(7) + 1), torch.randn(7)
        self.unregistered = [nn.Linear(7, 3)]

    def forward(self, x, part):
        hidden = self.body(x).tanh()
        match part:
            case "head":
                return self.head(hidden)
            case "read by PyTorch":
                return torch.igamma(self.shape, hidden + 2)
            case "plain tensor":
                return hidden + self.offset
            case "unregistered":
                return self.unregistered[0](hidden)
        return hidden

    def weights(self):
        return [*self.parameters(), self.offset, *self.unregistered[0].parameters()]


@pytest.mark.parametrize("assigns_data", [False, True])
@pytest.mark.parametrize("part", ["head", "read by PyTorch", "plain tensor", "unregistered"])
@torch.no_grad()
def test_a_later_program_never_mixes_two_checkpoints(part, assigns_data):
    model, x = Headed(), torch.randn(4, 5)
    old, compiled = copy.deepcopy(model), mlirpipe.compile(model, (x, "body"))
    for weight in model.weights():
        if assigns_data:
            weight.data = weight + 1
        else:
            weight.add_(1)
    for each in (compiled, compiled, copy.deepcopy(compiled)):
        with pytest.raises(mlirpipe.Error, match="has changed since the model was compiled"):
            each(x, part)
    assert_same(compiled(x, "body"), old(x, "body"))
    for weight, before in zip(model.weights(), old.weights(), strict=True):
        weight.copy_(before)
    assert_same(compiled(x, part), old(x, part))


@torch.no_grad()
def test_only_the_weights_that_a_program_reads_matter():
    model, x = Headed(), torch.randn(4, 5)
    old, compiled = copy.deepcopy(model), mlirpipe.compile(model, (x, "body"))
    model.head.weight.zero_()
    assert_same(compiled(x, "plain tensor"), old(x, "plain tensor"))
    with pytest.raises(mlirpipe.Error, match=r"'head\.weight' has changed"):
        compiled(x, "head")
