"""The operator sweep for Arm, under qemu. Several cases are one program, to share its start."""

import pytest
import torch
from eager import tensors_in
from operator_cases import CASES
from torch import nn
from under_qemu import CPUS, needs_qemu, results_of

import mlirpipe

pytestmark = [needs_qemu, pytest.mark.slow]
LEFT_TO_PYTORCH = ("topk", "sort", "embedding_bag", "scatter_add", "index_add")
"""On any CPU. A library for C has no PyTorch."""
NAMES = [name for name in CASES if name not in LEFT_TO_PYTORCH]
AT_A_TIME = 16


class Case(nn.Module):
    """C passes tensors row-major, so this takes each with its dims in the order of its memory."""

    def __init__(self, name):
        super().__init__()
        self.model, *args = CASES[name]()
        self.orders = [x.dim_order() for x in args]
        self.args = [x.permute(order) for x, order in zip(args, self.orders, strict=True)]

    def forward(self, args):
        pairs = zip(args, self.orders, strict=True)
        result = self.model(*(x.movedim(tuple(range(x.dim())), order) for x, order in pairs))
        return [x.contiguous() for x in tensors_in(result)]


class Several(nn.ModuleList):
    def forward(self, *args):
        supply = iter(args)
        return [case([next(supply) for _ in case.orders]) for case in self]


def error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if not expected.is_floating_point():
        return float(not torch.equal(actual, expected))
    return ((actual.double() - expected).abs().max() / expected.abs().max()).item()


@pytest.mark.parametrize("target", CPUS)
@pytest.mark.parametrize("first", range(0, len(NAMES), AT_A_TIME))
@torch.no_grad()
def test_operators_give_eagers_results(first, target, tmp_path):
    names = NAMES[first : first + AT_A_TIME]
    model = Several(map(Case, names)).eval()
    args = tuple(x for case in model for x in case.args)
    expected = model(*args)
    compiled = mlirpipe.compile(model, args, target=target, fallback=False)
    (results,) = results_of(compiled, target, [args], tmp_path, len(tensors_in(expected)))
    supply = iter(results)
    errors = [
        (name, error(next(supply), each))
        for name, outputs in zip(names, expected, strict=True)
        for each in outputs
    ]
    print(errors)
    assert not [(name, found) for name, found in errors if not found <= 5e-5]
