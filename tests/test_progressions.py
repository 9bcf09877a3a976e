"""A running sum over positions is folded only if it is zero at every size."""

import pytest
import torch

import mlirpipe


def breaks(positions, before=1, rise=1):
    return (torch.diff(positions, prepend=positions[:, :1] - before) != rise).cumsum(-1)


def spelt_out(positions):
    whole = torch.cat([positions[:, :1] - 1, positions], -1)
    return (whole[:, 1:] - whole[:, :-1] != 1).cumsum(-1)


COUNTS = {
    "rising": (breaks, True),
    "spelt out": (spelt_out, True),
    "from a size": (lambda at: breaks(at + at.shape[1]), True),
    "a jump at the start": (lambda at: breaks(at, before=2), False),
    "another rise": (lambda at: breaks(at, rise=2), False),
    "twice over": (lambda at: breaks(torch.cat([at, at], -1))[:, 1::2], False),
    "one position throughout": (lambda at: breaks(at[:, :1].expand(1, at.shape[1])), False),
    "down a column": (lambda at: breaks(at[0].unsqueeze(1).expand(-1, 3)).sum(1), False),
    "less the first": (lambda at: (at - at[:, :1] != 0).cumsum(-1), False),
}


@pytest.mark.parametrize("name", COUNTS)
def test_counts_of_breaks_in_positions(name):
    count, is_zero = COUNTS[name]

    def model(x):
        return x + count(torch.arange(x.shape[0]).unsqueeze(0))

    compiled = mlirpipe.compile(model, (torch.randn(9),), dynamic_shapes=True, fallback=False)
    for x in (torch.randn(9), torch.randn(2), torch.randn(40)):
        assert torch.equal(compiled(x), model(x))
    assert len(compiled.kernels) == 1 or not is_zero
