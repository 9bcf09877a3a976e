"""`scan` is a loop in native code, for any length."""

import pytest
import torch
from eager import assert_same, check, poisoned
from torch import nn
from torch._higher_order_ops import associative_scan, scan

import mlirpipe

MIXING = torch.randn(3, 3) / 2


def recurrence(x):
    return scan(lambda state, row: ((state @ MIXING + row).tanh(), state * 2), torch.zeros(3), x)


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(16, 16), nn.Embedding(9, 16)

    def forward(self, x, tokens):
        def step(carry, inputs):
            state = (self.linear(carry[0]) + inputs[0] + self.table(inputs[1])).tanh()
            return (state, carry[1] + 1), (state.clone(), state.argmax(-1))

        first = x[:, 0] * 0, torch.zeros((), dtype=torch.long)
        return scan(step, first, (x, tokens), dim=1, reverse=True)


def sequences(batch, length):
    return torch.randn(batch, length, 16), torch.randint(9, (batch, length))


def test_one_program_serves_every_length(tmp_path):
    options = {"dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},)}
    check(recurrence, torch.randn(7, 3), options=options).save(tmp_path / "scan.mlirpipe")
    loaded = mlirpipe.load(tmp_path / "scan.mlirpipe")
    for length in (2, 7, 40):
        x = torch.randn(length, 3)
        with poisoned():
            assert_same(loaded(x), recurrence(x))


@pytest.mark.slow
def test_layers_several_sequences_and_a_call_that_fails():
    for model in (Backwards(), Backwards()):  # The second finds the first in the cache.
        compiled = check(model, *sequences(2, 5))
    x, tokens = sequences(2, 5)
    with pytest.raises(IndexError):
        compiled(x, tokens + 9)
    for args in ((x, tokens), sequences(3, 11), sequences(3, 1)):
        with poisoned(), torch.no_grad():
            assert_same(compiled(*args), model(*args))


@pytest.mark.slow
def test_a_scan_inside_a_scan():
    def outer(x):
        def step(total, rows):
            last, states = recurrence(rows + total)
            return last.clone(), states.clone()

        return scan(step, torch.ones(3), x)

    check(outer, torch.randn(4, 5, 3))


@pytest.mark.slow
def test_in_the_emulator():
    check(recurrence, torch.randn(3, 3), options={"target": "sm_80", "emulate": True})


@pytest.mark.slow
def test_gradients():
    linear = nn.Linear(3, 3)

    def loss(x):
        last, states = scan(lambda c, row: ((linear(c) + row).tanh(), c * 2), torch.zeros(3), x)
        return last.sum() + states.square().sum()

    compiled = torch.compile(loss, backend="mlirpipe", options={"fallback": False})
    wanted = torch.randn(6, 3, requires_grad=True), *linear.parameters()
    assert_same(*(torch.autograd.grad(each(wanted[0]), wanted) for each in (compiled, loss)))


@pytest.mark.slow
def test_associative_scan():
    def decay(gates, x):
        def combine(left, right):
            return left[0] * right[0], left[1] * right[0] + right[1]

        return associative_scan(combine, (gates, x), 0, combine_mode="generic")[1]

    check(decay, torch.rand(7, 3), torch.randn(7, 3))
