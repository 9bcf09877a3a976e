"""The models behind `fixtures/`. Run this to write the fixture of a new format version."""

from pathlib import Path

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


class DynamicFixture(Fixture):
    """It adds a size from the inputs, a guard, a size from data and an update in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(6, 4))

    def forward(self, ids, *, scale):
        result = super().forward(ids, scale=scale)
        self.seen.index_copy_(0, torch.arange(ids.shape[0]), result["hidden"])
        later = self.seen[(ids > 0).nonzero()[:, 0] + 1]
        return result, later.sum(0) + self.seen[: ids.shape[0]] * result["hidden"]


class DecodingFixture(nn.Module):
    """Attention over a partly filled cache, dropout, a branch, a loop and a view as result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, 1, 130, 4))

    def forward(self, new, at):
        self.keys.index_copy_(2, at, new)
        visible = torch.arange(130) <= at[:, None]
        mixed = nn.functional.scaled_dot_product_attention(new, self.keys, self.keys, visible)
        mixed = torch.cond(mixed.sum() > 0, torch.sin, torch.cos, (mixed,))
        _, mixed = torch.while_loop(
            lambda n, x: n < 3, lambda n, x: (n + 1, x * 2), (at[0] * 1, mixed)
        )
        return nn.functional.dropout(mixed, 0.25)[..., 1:]


if __name__ == "__main__":
    import mlirpipe
    from mlirpipe.runtime.files.archive import VERSION

    # Source lines are stored, and should not hold the path of whoever ran this.
    for forward in (Fixture.forward, DynamicFixture.forward, DecodingFixture.forward):
        forward.__code__ = forward.__code__.replace(co_filename="saved_fixture.py")
    compiled = mlirpipe.compile(
        DynamicFixture(), *inputs(), target="x86-64-v2", dynamic_shapes=True
    )
    compiled.save(FOLDER / f"v{VERSION}-cpu.mlp")
    args = torch.ones(1, 1, 1, 4), torch.tensor([0])
    compiled = mlirpipe.compile(DecodingFixture(), args, target="x86-64-v2")
    compiled.save(FOLDER / f"v{VERSION}-decoding.mlp")
