"""Breaks generated kernels on purpose. Most still give right values, so only checks tell."""

import pytest
import torch
from random_kernels import randn
from torch import nn
from torch.nn import functional as F
from torch_mlir import ir

import mlirpipe
from mlirpipe.mlir.context import walk
from mlirpipe.runtime.gpu.emulator import Fault


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x)


KERNELS = {
    "tensor cores": (lambda: nn.Linear(200, 40).half(), randn(50, 200, dtype=torch.half)),
    "fma": (lambda: nn.Linear(100, 40), randn(50, 100)),
    "softmax": (lambda: nn.Softmax(-1), randn(9, 4000)),
    "attention": (Attention, randn(1, 1, 150, 16)),
    "elementwise": (nn.ReLU, randn(1000)),
}


def run_with(bug, kernel, is_lowered=True):
    def plant(module):
        bug(module)

    build, x = KERNELS[kernel]
    default = mlirpipe.Pipeline.default("sm_80")
    insert = default.insert_after if is_lowered else default.insert_before
    pipeline = insert("mlirpipe-gpu-lower", plant)
    options = {"target": "sm_80", "emulate": True, "fallback": False, "pipeline": pipeline}
    mlirpipe.compile(nn.Sequential(build()), (x,), **options)(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "positions"),
    # Attention's third barrier matters only where its results overlay the tile of values.
    [
        ("tensor cores", (0, 1, 2)),
        ("fma", (0, 1, 2)),
        ("softmax", (0, 1)),
        ("attention", (0, 1, 3)),
    ],
)
def test_a_dropped_barrier_is_caught(kernel, positions):
    for position in positions:
        with pytest.raises(Fault, match=r"kernel \w+ in 0: .*(race|unfinished cp.async)"):
            run_with(lambda module, at=position: walk(module, "gpu.barrier")[at].erase(), kernel)


def test_a_wait_for_too_few_copies_is_caught():
    def wait_less(module):
        wait = walk(module, "nvvm.cp.async.wait.group")[0]
        allowed = wait.attributes["n"]
        wait.attributes["n"] = ir.IntegerAttr.get(allowed.type, allowed.value + 1)

    with pytest.raises(Fault, match=r"unfinished cp\.async"):
        run_with(wait_less, "tensor cores")


@pytest.mark.parametrize("kernel", ["elementwise", "tensor cores"])
def test_a_bound_that_is_off_by_one_is_caught(kernel):
    def loosen(module):
        for comparison in walk(module, "arith.cmpi"):
            bound = comparison.operands[1].owner
            bound.attributes["value"] = ir.IntegerAttr.get(bound.result.type, -1)

    with pytest.raises(Fault, match=r"kernel \w+ in 0: .*out of bounds"):
        run_with(loosen, kernel, is_lowered=False)
