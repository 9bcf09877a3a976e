"""Shallow versions of the benchmark models. `benchmarks/gpu_models.py` runs the whole ones."""

import gpu_models
import models
import pytest
import torch


@pytest.mark.parametrize(
    ("name", "arch", "dtype"),
    [
        pytest.param("resnet50", "sm_80", torch.float32, marks=pytest.mark.slow),
        *((name, "sm_90a", torch.bfloat16) for name in ("bert", "llama")),
        pytest.param("gpt2", "sm_90a", torch.bfloat16, marks=pytest.mark.slow),
        pytest.param("mobilenet_v2", "sm_80", torch.float32, marks=pytest.mark.slow),
        pytest.param("bert", "sm_80", torch.float32, marks=pytest.mark.slow),
        pytest.param("vit", "sm_90a", torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_a_model_matches_eager_with_no_spills(name, arch, dtype, monkeypatch):
    if name != "vit":
        monkeypatch.setattr(models, "PIXELS", 64)
    outcome = gpu_models.check(models.build(name, layers=2, tokens=24), arch, dtype)
    assert outcome.error <= outcome.limit
    assert outcome.passes
    if dtype == torch.bfloat16 and name != "mobilenet_v2":
        assert outcome.tensor_core_share >= 0.95
