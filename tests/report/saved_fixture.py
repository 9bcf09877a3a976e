"""The model behind `fixtures/`. Run this to write the fixtures of a new format version."""

from pathlib import Path
from unittest import mock

import torch
from torch import nn

FOLDER = Path(__file__).parent / "fixtures"


class Fixture(nn.Module):
    """It has kernels, a check of indices, fallbacks, a buffer that changes and nested results."""

    def __init__(self):
        super().__init__()
        self.table, self.dense = nn.Embedding(7, 5), nn.Linear(5, 4)
        self.register_buffer("calls", torch.zeros(()))
        for weight in self.parameters():
            weight.data = torch.arange(weight.numel()).sin().view(weight.shape)

    def forward(self, ids, *, scale):
        self.calls += 1
        hidden = self.dense(self.table(ids)).relu() * scale
        return {"hidden": hidden + self.calls, "rest": (torch.fft.rfft(hidden).abs(), None)}


def inputs():
    return (torch.tensor([3, 0, 6]),), {"scale": 0.5}


if __name__ == "__main__":
    import mlirpipe
    from mlirpipe.cpu.target import CpuTarget
    from mlirpipe.runtime.archive import VERSION

    # Source lines are stored, and should not hold the path of whoever ran this.
    Fixture.forward.__code__ = Fixture.forward.__code__.replace(co_filename="saved_fixture.py")
    with mock.patch("mlirpipe.compiler.targets.resolve", return_value=CpuTarget("x86-64-v2")):
        mlirpipe.compile(Fixture(), *inputs()).save(FOLDER / f"v{VERSION}-cpu.mlp")
    mlirpipe.compile(Fixture(), *inputs(), target="sm_80").save(FOLDER / f"v{VERSION}-sm_80.mlp")
