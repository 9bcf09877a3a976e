"""A fused kernel's flops go to the scopes that did them."""

from collections import Counter

import pytest
import torch
from torch import nn

import mlirpipe
from mlirpipe.report import events


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(24, 40, bias=False), nn.Linear(24, 40)
        self.act, self.down = nn.SiLU(), nn.Linear(40, 24, bias=False)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def test_each_scope_has_the_flops_of_its_own_ops(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "_SECONDS", 0)
    model = nn.Sequential(*(Gated() for _ in range(4)))
    compiled = mlirpipe.compile(model, (torch.randn(9, 24),), dynamic_shapes=True)
    assert any({"1.gate", "1.up"} <= set(kernel.scopes) for kernel in compiled.kernels)
    compiled.save(tmp_path / "gated.mlp")
    for program in (compiled, mlirpipe.load(tmp_path / "gated.mlp")):
        profile, own = program.profile(torch.randn(13, 24)), Counter()
        for record in profile.summary.records:
            own[record.scope] += record.flops
        rows = profile.by_scope()
        assert {scope: row.flops for scope, row in rows.items()} == own
        assert rows["3.gate"].flops == 2 * 13 * 24 * 40
        assert sum(row.seconds for row in rows.values()) == pytest.approx(profile.total.seconds)
        assert sum(row.bytes for row in rows.values()) == profile.total.bytes
        assert profile.by_scope(1)["2"].calls == profile.total.calls / 4
